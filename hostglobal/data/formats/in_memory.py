"""A dataset of arrays of equal length, in memory or in files."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base import buffers, trees
from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.dtypes import convert
from hostglobal.base.errors import SourceError
from hostglobal.data.examples.collate import stack_column
from hostglobal.data.examples.columns import Column, column_of, value_in
from hostglobal.data.examples.containers import Columns
from hostglobal.data.examples.copying import own
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.identity import Identity
from hostglobal.data.root import Extent, Root, RootShard

_DIGESTED_VALUES = 256


class Array:
    """An array that is only ever read by copying from it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.shape, self.dtype = array.shape, array.dtype

    def take(self, indices: np.ndarray) -> np.ndarray:
        return gather(self._array, indices)


class _ArrayShard(RootShard):
    __slots__ = ()
    dataset: "ArrayDataset"

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        columns = self.dataset.flat_columns(names)
        others = [name for name in names if name not in columns]
        return columns | super().read_columns(others) if others else columns


class ArrayDataset(Root):
    """Example i is row i of every leaf. `origin` names the data in errors."""

    shard_type = _ArrayShard

    def __init__(self, arrays: Any, origin: str = "source") -> None:
        tree = _with_plain_dicts(arrays)
        leaves, self._treedef = trees.flatten(tree)
        paths = trees.leaf_paths(tree, "")
        self._columns = [_array(leaf) for leaf in leaves]
        if not leaves:
            raise SourceError(f"{origin} has no arrays.")
        length = self._columns[0].shape[0] if self._columns[0].shape else 0
        for path, column in zip(paths, self._columns):
            if not column.shape:
                raise SourceError(f"{origin}{path} is a scalar, not one row for each example.")
            if column.shape[0] != length:
                raise SourceError(
                    f"{origin}{paths[0]} has {length} rows, but {origin}{path} has "
                    f"{column.shape[0]}. Every array needs one row for each example."
                )
        if not length:
            raise SourceError(f"{origin} has no rows.")
        self._digest = digest_of([[p, _metadata(c)] for p, c in zip(paths, self._columns)])
        super().__init__([Extent(length)])

    @property
    def identity(self) -> Identity:
        return Identity(self._digest, self._content_digest)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        leaves = [column.take(indices) for column in self._columns]
        return Columns(self._treedef.unflatten(leaves), len(indices))

    def flat_columns(self, names: Sequence[str]) -> dict[str, Column]:
        """Those of the named arrays that have one value for an example. It reads no other."""
        tree, found = self._treedef.unflatten(self._columns), {}
        for name in names:
            with contextlib.suppress(KeyError, SourceError):
                if isinstance(array := value_in(tree, name), Array) and len(array.shape) == 1:
                    values = array.take(np.arange(len(self)))
                    is_plain = values.dtype.kind in "biuf"
                    found[name] = (
                        Column(values, np.zeros(len(self), bool))
                        if is_plain
                        else column_of(list(values))
                    )
        return found

    def _content_digest(self) -> str:
        rows = sampled_indices(len(self))
        return digest_of_examples(column.take(rows) for column in self._columns)


def _with_plain_dicts(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _with_plain_dicts(value) for key, value in node.items()}
    # A list of arrays is a column too: one array for each example.
    return stack_column(node) if type(node) is list and node else node


def _array(leaf: Any) -> Array:
    if np.ma.is_masked(leaf):
        raise SourceError("an array has masked values, which JAX cannot mask. Pass its .filled().")
    return leaf if isinstance(leaf, Array) else Array(convert(leaf))


def _metadata(column: Array) -> list[Any]:
    if column.dtype.kind in "OSUT":
        return []
    rows = column.take(np.array([0, column.shape[0] // 2, column.shape[0] - 1]))
    values = digest_of_arrays(rows[i : i + 1].flat[:_DIGESTED_VALUES] for i in range(3))
    return [column.dtype.name, column.shape, values]


def gather(column: np.ndarray, indices: np.ndarray) -> np.ndarray:
    # `take` would first copy the whole of a column that is not laid out in order.
    if column.dtype.hasobject or not (column.flags.c_contiguous and column.flags.aligned):
        rows: np.ndarray = own(column[indices]) if column.dtype == object else column[indices]
        return np.ascontiguousarray(rows)
    out = buffers.empty((len(indices), *column.shape[1:]), column.dtype)
    return column.take(indices, axis=0, out=out, mode="clip")  # "raise" would copy `out`
