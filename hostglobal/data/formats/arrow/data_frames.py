"""A pandas `DataFrame`, with the values that its records would have in any other format."""

from typing import Any

import numpy as np

from hostglobal.base.extras import is_a
from hostglobal.data.dataset import Schema
from hostglobal.data.formats.arrow.values import JSON_TYPE, json_paths_in, objects_of
from hostglobal.data.formats.in_memory import ArrayDataset


class DataFrameDataset(ArrayDataset):
    """Example i is row i, as a dict by column."""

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
