"""Rows of Arrow data as examples: numbers and lists of them are numpy, and a null is None."""

import sys
from typing import Any

import numpy as np

from hostglobal.grouping import rows_by_value
from hostglobal.sources.examples import Deferred, Examples
from hostglobal.sources.fingerprints import digest_of_examples, sampled_indices
from hostglobal.sources.source import Source


class TableSource(Source):
    """A pyarrow `Table` or `RecordBatch`."""

    def __init__(self, table: Any) -> None:
        # `take` on a whole table would first join its chunks.
        self._batches = table.to_batches() if hasattr(table, "to_batches") else [table]
        self._starts = np.cumsum([0, *map(len, self._batches)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        return Deferred(self._read, indices)

    def sample(self) -> str:
        return digest_of_examples(self._read(sampled_indices(len(self))))

    def _read(self, indices: np.ndarray) -> Examples:
        examples = Examples([None] * len(indices))
        numbers = np.searchsorted(self._starts, indices, side="right") - 1
        for number, rows in rows_by_value(numbers):
            taken = self._batches[number].take(indices[rows] - self._starts[number])
            for row, example in zip(rows.tolist(), examples_of(taken)):
                examples[row] = example
        return examples


def examples_of(batch: Any) -> list[dict[str, Any]]:
    names, columns = batch.schema.names, map(_values, batch.columns)
    return [dict(zip(names, row)) for row in zip(*columns)]


def _values(column: Any) -> list[Any]:
    """Each row of an Arrow array, with nothing in common with it."""
    types, kind = sys.modules["pyarrow"].types, column.type
    if column.null_count:
        present = iter(_values(column.drop_null()))
        return [next(present) if valid else None for valid in column.is_valid().to_pylist()]
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return list(column.to_numpy(zero_copy_only=False))
    if types.is_struct(kind) and kind.num_fields:
        names = [field.name for field in kind]
        return [dict(zip(names, row)) for row in zip(*map(_values, column.flatten()))]
    if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
        return list(column.to_pylist())
    items, stops = column.flatten(), np.cumsum(column.value_lengths().to_numpy()).tolist()
    spans, inner = zip([0, *stops], stops), items.type
    is_number = types.is_integer(inner) or types.is_floating(inner) or types.is_boolean(inner)
    if is_number and not items.null_count:
        numbers = items.to_numpy(zero_copy_only=False)
        return [numbers[start:stop].copy() for start, stop in spans]
    values = _values(items)
    return [_stacked_if_alike(values[start:stop]) for start, stop in spans]


def _stacked_if_alike(rows: list[Any]) -> Any:
    shapes = {row.shape if isinstance(row, np.ndarray) else None for row in rows}
    return np.stack(rows) if len(shapes) == 1 and None not in shapes else rows
