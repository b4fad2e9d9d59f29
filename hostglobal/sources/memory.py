"""A source over arrays of equal length, in memory or memory-mapped."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.arrays import buffers
from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.errors import SourceError
from hostglobal.plan import trees
from hostglobal.sources.base import BatchSource
from hostglobal.sources.batches import stack_column

_SAMPLED_VALUES = 256


class ArraySource(BatchSource):
    """Example i is row i of every leaf. `origin` names the data in errors."""

    def __init__(self, arrays: Any, origin: str = "source") -> None:
        tree = _with_plain_dicts(arrays)
        leaves, self._treedef = trees.flatten(tree)
        paths = trees.leaf_paths(tree, "")
        self._columns = [_column(leaf) for leaf in leaves]
        if not leaves:
            raise SourceError(f"{origin} has no arrays.")
        for path, column in zip(paths, self._columns):
            if not column.ndim:
                raise SourceError(f"{origin}{path} is a scalar, not one row for each example.")
            if len(column) != len(self):
                raise SourceError(
                    f"{origin}{paths[0]} has {len(self)} rows, but {origin}{path} has "
                    f"{len(column)}. Every array needs one row for each example."
                )
        if not len(self):
            raise SourceError(f"{origin} has no rows.")
        self.fingerprint = digest_of([[p, _sample(c)] for p, c in zip(paths, self._columns)])

    def __len__(self) -> int:
        return len(self._columns[0])

    def _read(self, indices: np.ndarray) -> Any:
        return self._treedef.unflatten([_gather(column, indices) for column in self._columns])


def _with_plain_dicts(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _with_plain_dicts(value) for key, value in node.items()}
    # A list of arrays is a column too: one array for each example.
    return stack_column(node) if type(node) is list and node else node


def _column(leaf: Any) -> np.ndarray:
    if np.ma.is_masked(leaf):
        raise SourceError("an array has masked values, which JAX cannot mask. Pass its .filled().")
    return np.asarray(leaf)


def _sample(column: np.ndarray) -> list[Any]:
    """A column's type and a few values: enough to tell most datasets apart, in constant time."""
    if column.dtype.kind in "OSUT":
        return []
    rows = (0, len(column) // 2, len(column) - 1)
    values = digest_of_arrays(column[row : row + 1].flat[:_SAMPLED_VALUES] for row in rows)
    return [column.dtype.name, column.shape, values]


def _gather(column: np.ndarray, indices: np.ndarray) -> np.ndarray:
    # `take` would first copy the whole of a column that is not laid out in order.
    if column.dtype.hasobject or not (column.flags.c_contiguous and column.flags.aligned):
        rows: np.ndarray = column[indices]
        return rows
    out = buffers.empty((len(indices), *column.shape[1:]), column.dtype)
    return column.take(indices, axis=0, out=out, mode="clip")  # "raise" would copy `out`
