"""From a `Column` to the one numpy array that `Source.column` gives.

Item i of that array is what example i has. It is an array of numbers only where that holds every
value exactly. Anything else is an array of objects, on which arithmetic fails if it meets a null.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.data.examples.columns import Column


def array_of(column: Column) -> np.ndarray:
    """A column's values, with None for each null. It must have some."""
    values = column.values
    dimensions = column.dimensions
    if dimensions is None:
        dimensions = np.zeros(len(values), np.int8)

    # The usual case, numbers with no null, needs no object for each value.
    has_one_shape = (dimensions == dimensions[0]).all()
    if values.dtype != object and has_one_shape and not column.is_null.any():
        return values.reshape(len(values), *[1] * int(dimensions[0]))

    objects = np.fromiter(values, object, len(values))
    for row in np.flatnonzero(dimensions).tolist():
        objects[row] = np.array(objects[row], ndmin=dimensions[row])
    objects[column.is_null] = None
    stacked = _stacked(objects)
    return objects if stacked is None else stacked


def _stacked(objects: np.ndarray) -> np.ndarray | None:
    """Numbers, times or arrays of one shape, as one array; or None if that would change any."""
    for kind in set(map(type, objects)):
        is_text = issubclass(kind, str | bytes)  # as numpy's own text is too
        if is_text or not issubclass(kind, int | float | np.generic | np.ndarray):
            return None
        if issubclass(kind, np.ma.MaskedArray):
            return None

    arrays = [np.asarray(value) for value in objects]
    if len({array.shape for array in arrays}) > 1:
        return None
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return np.array(arrays)

    # Files may differ in their types, and JSON has 3 beside 2.5.
    if any(dtype.kind not in "iuf" for dtype in dtypes):
        return None
    stacked = np.array(arrays, np.result_type(*dtypes))
    return stacked if _has_exact_integers(stacked, arrays) else None


def _has_exact_integers(stacked: np.ndarray, arrays: Sequence[Any]) -> bool:
    """Whether stacking has rounded no integer, as a float64 would round a long id."""
    for row, array in zip(stacked, arrays):
        # Python compares an integer with a float exactly, and numpy does not.
        if array.dtype.kind in "iu" and row.tolist() != array.tolist():
            return False
    return True
