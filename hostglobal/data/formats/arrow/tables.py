"""Tables that are in memory: pyarrow's, and pandas' `DataFrame`.

Their examples have the values that the same records would have in a file.
"""

from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.extras import is_a
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import Schema
from hostglobal.data.examples.containers import Columns
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.arrow.library import pa
from hostglobal.data.formats.arrow.values import (
    JSON_TYPE,
    Piece,
    joined,
    json_paths_in,
    objects_of,
    rows_for_digest,
)
from hostglobal.data.formats.in_memory import ArrayDataset
from hostglobal.data.identity import Identity
from hostglobal.data.root import Extent, Root


class TableDataset(Root):
    """The rows of a pyarrow `Table` or `RecordBatch`."""

    def __init__(self, table: Any) -> None:
        # Rows are taken from each batch, since `take` on a whole table would first join its chunks.
        self._batches = table.to_batches() if hasattr(table, "to_batches") else [table]
        self._batch_starts = np.cumsum([0, *map(len, self._batches)])
        json_paths = json_paths_in({field.name: field.type for field in table.schema})
        super().__init__([Extent(len(table))], Schema(fills_nulls=True, json_paths=json_paths))

    @property
    def identity(self) -> Identity:
        return Identity(None, self._content_digest)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        return joined(self._pieces(indices))

    def _content_digest(self) -> str:
        pieces = self._pieces(sampled_indices(len(self)))
        sample = pa.concat_batches([batch for batch, _ in pieces])
        digest = digest_of_examples(rows_for_digest(sample))

        # Release 0.1 gave JSON as text, so its states are of other examples.
        return digest_of([digest, "parsed JSON"]) if self.schema.json_paths else digest

    def _pieces(self, indices: np.ndarray) -> list[Piece]:
        batch_numbers = self._batch_starts.searchsorted(indices, side="right") - 1
        pieces = []
        for number, places in rows_by_value(batch_numbers):
            rows = indices[places] - self._batch_starts[number]
            pieces.append((self._batches[number].take(rows), places))
        return pieces


class DataFrameDataset(ArrayDataset):
    """The rows of a pandas `DataFrame`, each as a dict by column."""

    def __init__(self, frame: Any) -> None:
        columns = {}
        nested_types = {}
        for name in frame.columns:
            series = frame[name]
            if _is_nested_arrow(series.dtype):
                nested_types[name] = series.dtype.pyarrow_dtype
                # pandas itself would make floats of a field's integers beside a null.
                columns[name] = objects_of(series.array.__arrow_array__())
            else:
                columns[name] = _values_in_pandas(series)

        schema = None
        if nested_types:
            schema = Schema(fills_nulls=True, json_paths=json_paths_in(nested_types))
        super().__init__(columns, schema=schema)


def _is_nested_arrow(dtype: Any) -> bool:
    """Whether a column is held by Arrow, and has structs or JSON in it."""
    if not is_a(dtype, "pandas", "ArrowDtype"):
        return False
    name = str(dtype.pyarrow_dtype)
    return "struct<" in name or JSON_TYPE in name


def _values_in_pandas(series: Any) -> Any:
    """A column with None for its nulls, unless it is numpy's numbers, which can only have NaN."""
    is_numbers = isinstance(series.dtype, np.dtype) and series.dtype != object
    if not is_numbers and series.hasnans:
        return series.to_numpy(object, na_value=None)
    return series.to_numpy()
