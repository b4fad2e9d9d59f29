"""Single columns of pandas, polars and pyarrow, as numpy arrays with their rows in order.

None of them can be read as it is. pandas' `series[i]` looks up the label i, and `np.asarray` makes
floats of integers that are beside a null.
"""

import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import is_a, require
from hostglobal.data.formats.arrow.library import pa
from hostglobal.data.formats.arrow.values import objects_of
from hostglobal.data.formats.in_memory import ArrayDataset

_CLASSES = [
    ("pandas", "Series"),
    ("pandas", "Index"),
    ("pandas.api.extensions", "ExtensionArray"),
    ("polars", "Series"),
    ("pyarrow", "Array"),
    ("pyarrow", "ChunkedArray"),
]


def is_series(value: Any) -> bool:
    """Whether it is one column of a table library."""
    return any(is_a(value, module, name) for module, name in _CLASSES)


def is_frame(value: Any) -> bool:
    """Whether it is a `DataFrame` of pandas or of polars."""
    return is_a(value, "pandas", "DataFrame") or is_a(value, "polars", "DataFrame")


def polars_as_arrow(frame_or_series: Any) -> Any:
    """The same data as pyarrow has it."""
    require("pyarrow", extra="parquet")
    return frame_or_series.to_arrow()


class SeriesDataset(ArrayDataset):
    """A series that is a whole source. Example i is the value at position i."""

    def __init__(self, series: Any, label: str) -> None:
        values = _values(series)
        _refuse_nulls(values, label)
        super().__init__(values, label)

        # Release 0.1 read by label, and saved no digest. So its states must fit only where the
        # labels are the positions.
        is_labelled = is_a(series, "pandas", "Series")
        has_other_labels = is_labelled and not _counts_from_zero(series.index)
        self._metadata_digest = "by position" if has_other_labels else None


def _counts_from_zero(labels: Any) -> bool:
    return bool(labels.equals(sys.modules["pandas"].RangeIndex(len(labels))))


def _refuse_nulls(values: np.ndarray, label: str) -> None:
    if values.dtype != object:
        return
    for position, value in enumerate(values):
        if value is None:
            raise SourceError(
                f"{label} has a null at position {position}, and a null is no example. Drop or "
                "fill its nulls, or pass it as a column of a dict."
            )


def as_columns(columns: Mapping[Any, Any], label: str) -> dict[Any, Any]:
    """A mapping of columns, with an array in place of each series."""
    _refuse_reordered_labels(columns, label)
    return _with_arrays(columns)


def _with_arrays(columns: Mapping[Any, Any]) -> dict[Any, Any]:
    converted = dict(columns)
    for key, column in converted.items():
        if isinstance(column, Mapping):
            converted[key] = _with_arrays(column)
        elif is_series(column):
            converted[key] = _values(column)
    return converted


def _refuse_reordered_labels(columns: Mapping[Any, Any], label: str) -> None:
    """Refuses two of pandas' columns that have the same labels in different orders.

    pandas would pair their rows by label, and we by position, so either may be meant.
    """
    for (key, labels), (other_key, other_labels) in itertools.combinations(_labels(columns), 2):
        if labels.equals(other_labels) or len(labels) != len(other_labels):
            continue
        if labels.isin(other_labels).all() and other_labels.isin(labels).all():
            raise SourceError(
                f"in {label}, {key!r} and {other_key!r} have the same labels in different orders. "
                "To pair their rows by label, join them in one DataFrame. To pair them by "
                "position, call .reset_index(drop=True) on each."
            )


def _labels(columns: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """The key and the index of each of pandas' columns."""
    for key, column in columns.items():
        if isinstance(column, Mapping):
            yield from _labels(column)
        elif is_a(column, "pandas", "Series") or is_a(column, "pandas", "DataFrame"):
            yield key, column.index


def _values(series: Any) -> np.ndarray:
    """A series as an array. A null is None, unless its dtype has its own, as NaN and NaT are."""
    if is_a(series, "polars", "Series"):
        return _values_in_polars(series)
    if is_a(series, "pyarrow", "Array") or is_a(series, "pyarrow", "ChunkedArray"):
        return _values_in_arrow(series)
    if is_a(series.dtype, "pandas", "ArrowDtype"):
        return _values_in_arrow(pa.array(series))
    return _values_in_pandas(series)


def _values_in_pandas(series: Any) -> np.ndarray:
    is_numpy_typed = isinstance(series.dtype, np.dtype) and series.dtype != object
    has_own_null = is_numpy_typed or series.dtype.kind == "f"
    if has_own_null or is_a(series, "pandas", "MultiIndex") or not series.isna().any():
        return np.asarray(series)

    # pandas has several nulls, such as NA and NaN, and each becomes None.
    is_null = np.asarray(series.isna())
    return np.where(is_null, np.array(None), np.asarray(series.astype(object)))


def _values_in_polars(series: Any) -> np.ndarray:
    # Only what numpy would change goes through pyarrow. numpy also drops the names of fields.
    polars = sys.modules["polars"]
    may_be_uneven = isinstance(series.dtype, polars.Struct | polars.List)
    if may_be_uneven or (series.has_nulls() and not series.dtype.is_float()):
        return _values_in_arrow(polars_as_arrow(series))
    return np.asarray(series)


def _values_in_arrow(array: Any) -> np.ndarray:
    has_own_null = pa.types.is_floating(array.type) or pa.types.is_temporal(array.type)
    if has_own_null or not (array.null_count or pa.types.is_nested(array.type)):
        return np.asarray(array)
    return objects_of(array)
