"""Between a list of examples and a batch of stacked arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hostglobal.errors import SourceError, array_type
from hostglobal.plan import trees

_NUMBERS = (bool, int, float, complex, list)


def stack(examples: Sequence[Any], names: Sequence[object]) -> Any:
    """Stacks examples leaf by leaf. `names` says which index each has, for errors.

    A leaf of strings, or a ragged one, becomes an array of objects: fine on the host, and refused
    by `check_not_ragged` if it is to be lifted.
    """
    flat = [trees.flatten(example) for example in examples]
    treedef = flat[0][1]
    for name, (_, other) in zip(names, flat):
        if other != treedef:
            raise SourceError(
                f"examples differ in structure: index {names[0]} is {treedef}, but index {name} "
                f"is {other}. Give every example the same keys, with a transform if need be."
            )
    return treedef.unflatten([stack_column(column) for column in zip(*(f[0] for f in flat))])


def stack_column(values: Sequence[Any]) -> np.ndarray:
    # Python numbers have no dtype of their own, so numpy may choose one for the column.
    dtypes = {getattr(value, "dtype", None) for value in values}
    if len(dtypes) == 1 and not isinstance(values[0], str | bytes):
        try:
            column = np.asarray(values)
            if column.dtype.kind not in "OSU":
                return column
        except ValueError:
            pass
    elif all(isinstance(v, _NUMBERS) for v in values if not hasattr(v, "dtype")):
        arrays = [_as_array(value) for value in values]
        if len({(array.dtype, array.shape) for array in arrays}) == 1:
            return np.stack(arrays)
    return np.fromiter(values, object, len(values))


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        return np.fromiter(value, object, len(value))


def check_not_ragged(column: np.ndarray, path: str, names: Sequence[object]) -> None:
    """Raises if a column of objects is one only because its examples differ in shape or dtype."""
    arrays = [_as_array(value) for value in column]
    if any(array.dtype.kind in "OSU" for array in arrays[:1]):
        return
    types = [array_type(array.dtype, array.shape) for array in arrays]
    for name, found in zip(names, types):
        if found != types[0]:
            raise SourceError(
                f"examples are not alike: {path} is {types[0]} at index {names[0]}, but {found} at "
                f"index {name}. Make them alike with a transform, or give that leaf the partition "
                '"host" or "skip".'
            )


def unstack(batch: Any, rows: int) -> list[Any]:
    leaves, treedef = trees.flatten(batch)
    return [treedef.unflatten([leaf[i] for leaf in leaves]) for i in range(rows)]


def merge(batches: Sequence[Any], rows: Sequence[np.ndarray]) -> Any | None:
    """One batch in which each of `batches` fills its `rows`, or None if they are not alike."""
    flat = [trees.flatten(batch) for batch in batches]
    forms = [
        (treedef, [(x.dtype, x.shape[1:]) if isinstance(x, np.ndarray) else None for x in leaves])
        for leaves, treedef in flat
    ]
    if None in forms[0][1] or any(form != forms[0] for form in forms):
        return None

    def fill(*parts: np.ndarray) -> np.ndarray:
        merged = np.empty((sum(map(len, rows)), *parts[0].shape[1:]), parts[0].dtype)
        for part, where in zip(parts, rows):
            merged[where] = part
        return merged

    return jax.tree.map(fill, *batches)
