"""`ArrayDataset`: arrays of equal length, of which example i has row i of each.

It serves a user's array, dict of arrays or data frame, and also `.npy` files, which stand in for
arrays through a subclass of `Array`. A batch is gathered from each array in one call, and never
example by example.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base import buffers, trees
from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.dtypes import convert
from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Schema, Storage
from hostglobal.data.examples.columns import Column, column_of, value_in
from hostglobal.data.examples.containers import Columns
from hostglobal.data.examples.copying import copy_example
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.examples.stacking import stack_column
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.lazy.array import Lazy, sample_of
from hostglobal.data.root import Extent, Root, RootShard

_DIGESTED_VALUES = 256  # of each row that the metadata digest has


class Array:
    """An array that is only ever read by copying rows from it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Copies the rows at some indices."""
        return gather(self._array, indices)

    def read_all(self) -> np.ndarray:
        """Copies every row."""
        return self.take(np.arange(self.shape[0]))


class _LazyArray(Array):
    """A `Lazy` with a row for each example. The rows that it gives are not read yet."""

    def __init__(self, lazy: Lazy) -> None:
        self.lazy = lazy
        self.shape = lazy.shape
        self.dtype = lazy.dtype

    def take(self, indices: np.ndarray) -> Any:
        return self.lazy[indices] if len(indices) else self.lazy[:0]

    def read_all(self) -> np.ndarray:
        return np.asarray(self.lazy)


class _ArrayShard(RootShard):
    __slots__ = ()
    dataset: "ArrayDataset"

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        columns = self.dataset.flat_columns(names)
        other_names = [name for name in names if name not in columns]
        if other_names:
            columns |= super().read_columns(other_names)
        return columns


class ArrayDataset(Root):
    """A tree of arrays, as one shard.

    Args:
      arrays: The tree. Each leaf is an `Array`, or anything that numpy makes an array of.
      label: What errors call the data.
      schema: What is known of its examples.
      file: The file or folder that has the arrays. It, `key` and `storage` go together.
      key: The key of its shard. Data in memory has none, since nothing shows when it changes.
      storage: Its files.
    """

    shard_type = _ArrayShard

    def __init__(
        self,
        arrays: Any,
        label: str = "source",
        *,
        schema: Schema | None = None,
        file: str | None = None,
        key: Key | None = None,
        storage: Storage | None = None,
    ) -> None:
        tree = _with_plain_dicts(arrays)
        leaves, self._treedef = trees.flatten(tree)
        paths = trees.leaf_paths(tree, "")
        self._columns = [_as_array(leaf) for leaf in leaves]
        length = _common_length(self._columns, paths, label)

        outlines = [[path, _outline_of(column)] for path, column in zip(paths, self._columns)]
        self._metadata_digest: str | None = digest_of(outlines)
        super().__init__([Extent(length, file, key)], schema, storage)

    @property
    def identity(self) -> Identity:
        if self.storage.files:
            return Identity(self._metadata_digest, lambda: self._content_digest_of_files)
        # A user may write to their arrays between one loader and the next, so nothing is kept.
        return Identity(self._metadata_digest, self._content_digest)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        leaves = [column.take(indices) for column in self._columns]
        return Columns(self._treedef.unflatten(leaves), len(indices))

    def flat_columns(self, names: Sequence[str]) -> dict[str, Column]:
        """Reads those of the named arrays that have one value for each example, and no other."""
        tree = self._treedef.unflatten(self._columns)
        columns = {}
        for name in names:
            try:
                array = value_in(tree, name)
                if isinstance(array, Array) and len(array.shape) == 1:
                    columns[name] = _as_column(array.read_all())
            except (KeyError, SourceError):
                continue  # it is then read example by example, which reports what is wrong
        return columns

    @functools.cached_property
    def _content_digest_of_files(self) -> str:
        return self._content_digest()

    def _content_digest(self) -> str:
        rows = sampled_indices(len(self))
        return digest_of_examples(column.take(rows) for column in self._columns)


def gather(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Copies the rows at some indices, which the caller has checked, to a contiguous array."""
    # `take` would first copy the whole of an array that is not laid out in order.
    is_laid_out = array.flags.c_contiguous and array.flags.aligned
    if array.dtype.hasobject or not is_laid_out:
        rows = array[indices]
        if array.dtype == object:
            rows = copy_example(rows)  # or the caller could write to the objects of the source
        return np.ascontiguousarray(rows)

    out = buffers.empty((len(indices), *array.shape[1:]), array.dtype)
    return array.take(indices, axis=0, out=out, mode="clip")  # "raise" would copy `out`


def _with_plain_dicts(node: Any) -> Any:
    """A tree with a dict for each mapping, and an array for each list."""
    if isinstance(node, Mapping):
        return {key: _with_plain_dicts(value) for key, value in node.items()}
    if type(node) is list and node:
        # A list of arrays is a column too: it has one array for each example.
        return stack_column(node)
    return node


def _as_array(leaf: Any) -> Array:
    if np.ma.is_masked(leaf):
        raise SourceError("an array has masked values, which JAX cannot mask. Pass its .filled().")
    if isinstance(leaf, Array):
        return leaf
    if isinstance(leaf, Lazy):
        return _LazyArray(leaf)
    return Array(convert(leaf))


def _as_column(values: np.ndarray) -> Column:
    if values.dtype.kind in "biuf":  # numbers, of which none can be null
        return Column(values, np.zeros(len(values), bool))
    return column_of(list(values))


def _common_length(columns: Sequence[Array], paths: Sequence[str], label: str) -> int:
    """The number of rows, which must be the same in every array, and more than 0."""
    if not columns:
        raise SourceError(f"{label} has no arrays.")

    first = columns[0]
    for path, column in zip(paths, columns):
        if not column.shape:
            raise SourceError(f"{label}{path} is a scalar, not one row for each example.")
        if column.shape[0] != first.shape[0]:
            raise SourceError(
                f"{label}{paths[0]} has {first.shape[0]} rows, but {label}{path} has "
                f"{column.shape[0]}. Every array needs one row for each example."
            )

    if first.shape[0] == 0:
        raise SourceError(f"{label} has no rows.")
    return int(first.shape[0])


def _outline_of(column: Array) -> list[Any]:
    """JSON of an array's dtype and shape, and of the start of its first, middle and last rows."""
    if column.dtype.kind in "OSUT":  # objects and text, which only the content digest has
        return []
    length = column.shape[0]
    rows = column.take(np.array([0, length // 2, length - 1]))
    if isinstance(rows, Lazy):
        openings = [sample_of(row) for row in rows]
    else:
        openings = [rows[i : i + 1].flat[:_DIGESTED_VALUES] for i in range(len(rows))]
    return [column.dtype.name, column.shape, digest_of_arrays(openings)]
