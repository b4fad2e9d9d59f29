"""The views that a loader may put around a part's dataset. Neither moves an example.

- `RequestsByBlock` gives blocks to a dataset in a bucket that has none, for a shuffle by `Blocks`.
- `Labelled` adds a mix's `label` to each example.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import BlockLayout, Dataset, Lookup, RowLayout
from hostglobal.data.examples.columns import Column
from hostglobal.data.examples.combining import Gatherer, Make, StableMake
from hostglobal.data.examples.containers import Columns, Deferred, Examples, Unstacked, map_leaves
from hostglobal.data.examples.copying import copy_example
from hostglobal.data.formats.records.by_record import RECORD_OVERHEAD
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.view import View, ViewShard
from hostglobal.io.cache.blocks import BlockCache


class _TransparentShard(ViewShard["_Transparent"]):
    __slots__ = ()

    @property
    def key(self) -> Key | None:
        return self.source.key

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        return self.source.read_columns(names)

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        return self.source.stream(columns) if columns else super().stream()

    def token_lengths(self) -> np.ndarray | None:
        return self.source.token_lengths()


class _Transparent(View):
    """A view that states and the cache cannot tell from its `inner` dataset."""

    shard_type = _TransparentShard

    def __init__(self, inner: Dataset) -> None:
        super().__init__([inner])
        self.inner = inner

    @property
    def identity(self) -> Identity:
        return self.inner.identity

    @property
    def token_count(self) -> int | None:
        return self.inner.token_count

    @property
    def every_token_is_a_target(self) -> bool:
        return self.inner.every_token_is_a_target

    @property
    def row_layout(self) -> RowLayout | None:
        return self.inner.row_layout

    def lookup(self, names: Sequence[str]) -> Lookup:
        return self.inner.lookup(names)


class RequestsByBlock(_Transparent):
    """A remote dataset, read a block to a request and kept in the cache of blocks.

    Args:
      inner: The dataset, which has no blocks of its own.
      block_rows: How many consecutive examples make each block.
      name: What warnings call it.
    """

    def __init__(self, inner: Dataset, block_rows: np.ndarray, name: str) -> None:
        super().__init__(inner)
        self.storage = dataclasses.replace(inner.storage, is_read_by_block=True)

        # Until a block is loaded, its examples are taken to be of the mean size.
        mean_bytes = math.ceil(inner.storage.remote_bytes / len(inner))
        sizes = block_rows * (mean_bytes + RECORD_OVERHEAD)
        load = functools.partial(_load_block, inner, np.append(0, np.cumsum(block_rows)))
        self._blocks = BlockCache(name, block_rows, sizes, load)
        self._gather = Gatherer()

    @property
    def blocks(self) -> BlockLayout:
        return BlockLayout(self._blocks)

    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        self._blocks.prefetch(indices)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        pieces = [
            (places, _rows_of(block, rows)) for block, places, rows in self._blocks.pick(indices)
        ]
        return self._gather(pieces, len(indices))


def _load_block(dataset: Dataset, edges: np.ndarray, number: int) -> tuple[Columns | Deferred, int]:
    """Fetches the examples between two `edges`, and says how much memory they take."""
    indices = np.arange(edges[number], edges[number + 1])
    block = dataset.fetch(indices, np.zeros_like(indices))
    return block, _bytes_in(block.tree if isinstance(block, Columns) else block.items)


def _bytes_in(value: Any) -> int:
    """Roughly the memory that a tree of arrays, bytes and text takes."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, bytes | str):
        return len(value) + RECORD_OVERHEAD // 2  # a record has two: its data and its note
    if isinstance(value, dict):
        return sum(map(_bytes_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return 0


def _rows_of(block: Columns | Deferred, rows: np.ndarray) -> Columns | Deferred:
    """Some examples of a block. They are copies, since the block may be read again."""
    if isinstance(block, Deferred):
        return Deferred(block.make, [block.items[row] for row in rows.tolist()])

    def take(column: Any) -> Any:
        if isinstance(column, np.ndarray):
            return column[rows]
        return Unstacked(copy_example(column[row]) for row in rows)

    return Columns(map_leaves(take, block.tree), len(rows))


@dataclasses.dataclass(frozen=True)
class Label:
    """The `key` to add to each example of one part, with that part's `number` as its value."""

    key: str
    number: int
    part: str  # its name, for errors

    def added_to(self, examples: Examples | Columns) -> Examples | Columns:
        if isinstance(examples, Columns):
            column = np.full(examples.rows, self.number, np.int32)
            return Columns({**self._checked(examples.tree), self.key: column}, examples.rows)

        label = {self.key: np.int32(self.number)}
        labelled = Examples({**self._checked(example), **label} for example in examples)
        first_as_given = getattr(examples, "first_as_given", None)
        if first_as_given is not None:
            # A view, so that threads still notice a source which reuses its dict.
            labelled.first_as_given = collections.ChainMap(label, first_as_given)
        return labelled

    def _checked(self, example: Any) -> Mapping[Any, Any]:
        """The example itself, if it can take the label."""
        if not isinstance(example, Mapping):
            raise SourceError(
                f'label adds a key to each example, but those of part "{self.part}" are not dicts: '
                f'found {type(example).__name__}. Give them keys, as in {{"x": array}}.'
            )
        if self.key in example:
            raise SourceError(
                f'the examples of part "{self.part}" have a key {self.key!r} already, which the '
                "mix's label would overwrite. Choose another label."
            )
        return example


class Labelled(_Transparent):
    """A dataset whose examples have a label added."""

    def __init__(self, inner: Dataset, label: Label) -> None:
        super().__init__(inner)
        self._label = label
        self._make = StableMake(functools.partial(_MakeLabelled, label))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        fetched = self.inner.fetch(indices, epochs)
        if isinstance(fetched, Deferred):
            return Deferred(self._make.around(fetched.make), fetched.items)
        labelled = self._label.added_to(fetched)
        assert isinstance(labelled, Columns)
        return labelled


class _MakeLabelled:
    """A `Deferred.make` that labels what another makes. It is a class so that it can be pickled."""

    def __init__(self, label: Label, make: Make) -> None:
        self._label = label
        self._make = make

    def __call__(self, items: Any) -> Examples | Columns:
        return self._label.added_to(self._make(items))
