"""Slices and `select`: the examples at some indices."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.base.digest import digest_of_arrays
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import BlockLayout, Dataset, Shard
from hostglobal.data.examples import columns
from hostglobal.data.examples.columns import Column
from hostglobal.data.identity import Identity
from hostglobal.data.index_map import AnyOrder, Listed, Spaced
from hostglobal.data.keys import Key, all_known, joined_key
from hostglobal.data.selection import Selection, SubsetView
from hostglobal.data.step import Step
from hostglobal.data.stored_tokens import StoredTokens, TokenBuffer, TokenRanges


@dataclasses.dataclass(frozen=True)
class Slice(Step):
    """A slice of the examples. In Python it is written `source[start:stop:step]`.

    Args:
      start: The index of the first. A negative one counts from the end.
      stop: The index at which to stop, which is left out.
      step: How far apart they are.
    """

    start: int | None = None
    stop: int | None = None
    step: int | None = None

    name = "select"
    is_method = False
    chooses_records = True

    def __post_init__(self) -> None:
        if self.step == 0:
            raise ConfigError("step cannot be 0. Leave it out to take every example.")

    def apply(self, dataset: Dataset) -> Dataset:
        wanted = range(len(dataset))[self.start : self.stop : self.step]
        if not wanted:
            bounds = ["" if bound is None else str(bound) for bound in (self.start, self.stop)]
            raise SourceError(
                f"the slice [{':'.join(bounds)}] keeps none of {len(dataset):,} examples. Widen it."
            )
        if wanted.step < 0:
            return _at_indices(dataset, np.arange(wanted.start, wanted.stop, wanted.step))
        return SubsetView(dataset, Spaced(dataset, wanted))


@dataclasses.dataclass(frozen=True)
class Select(Step):
    """A view of the examples at these indices, which may repeat.

    Args:
      indices: Integers from 0. If they ever descend, the view has no blocks.

    Raises:
      IndexError: One is outside the source.

    Example:
      >>> each_four_times = texts.select(np.repeat(np.arange(len(texts)), 4))
    """

    indices: ArrayLike

    name = "select"
    is_in_yaml = False
    chooses_records = True

    def apply(self, dataset: Dataset) -> Dataset:
        indices = checked_indices(self.indices, len(dataset))
        if not len(indices):
            raise SourceError("select was given no indices, and a view cannot be empty.")
        return _at_indices(dataset, indices.copy())  # the caller may go on to change its array


def checked_indices(given: ArrayLike, length: int) -> np.ndarray:
    """A user's indices as an array of int64, if all lie in a source of that length."""
    indices = np.asarray(given)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(f"indices must be a sequence of integers, not {given!r}.")
    if indices.size:
        for index in (indices.min(), indices.max()):
            if not 0 <= index < length:
                raise IndexError(f"index {index} is outside a source of {length} examples.")
    return indices.astype(np.int64, copy=False)


def _at_indices(dataset: Dataset, indices: np.ndarray) -> Dataset:
    if (np.diff(indices) < 0).any():
        return Reordered(dataset, indices)
    return SubsetView(dataset, Listed(dataset, indices))


class _ReorderedShard(Shard["Reordered"]):
    """The one shard of a `Reordered`. It is read in the order of the files, and then put back."""

    __slots__ = ()

    @property
    def key(self) -> Key | None:
        keys = all_known(shard.key for shard in self.dataset.source.shards)
        if keys is None:
            return None
        return joined_key([[key.values for key in keys], self.dataset.digest], keys)

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        pieces = [shard.read_columns(names) for shard in self.dataset.ascending.filled_shards]
        ranks = self.dataset.ranks()
        return {
            name: columns.joined([piece[name] for piece in pieces]).take(ranks) for name in names
        }

    def token_lengths(self) -> np.ndarray | None:
        pieces = []
        for shard in self.dataset.ascending.filled_shards:
            lengths = shard.token_lengths()
            if lengths is None:
                return None
            pieces.append(lengths)
        return np.asarray(np.concatenate(pieces)[self.dataset.ranks()])


class Reordered(Selection):
    """The examples at indices that descend somewhere. It is one shard, which draws on all files.

    Attributes:
      ascending: A view of the same examples in the source's order, whose facts it shares.
    """

    shard_type = _ReorderedShard

    def __init__(self, source: Dataset, indices: np.ndarray) -> None:
        super().__init__([source], AnyOrder(indices))
        self.source = source
        self.digest = digest_of_arrays([indices.astype("<i8")])
        self.ascending = SubsetView(source, Listed(source, np.sort(indices)))
        self._indices = indices
        self.storage = dataclasses.replace(
            self.ascending.storage,
            blocking=None,
            refuses_blocks="it is a select whose indices do not ascend, and so has no blocks",
        )

    def ranks(self) -> np.ndarray:
        """The index in `ascending` of each of its examples."""
        return np.argsort(np.argsort(self._indices, kind="stable"))

    @property
    def counts(self) -> list[int]:
        return [len(self._indices)]

    @property
    def identity(self) -> Identity:
        return self.source.identity.derived(self.digest)

    @property
    def blocks(self) -> BlockLayout | None:
        blocks = self.ascending.blocks
        if blocks is None:
            return None
        return BlockLayout(blocks.decoded, rows=None, spread=len(blocks.decoded.sizes))

    @property
    def token_count(self) -> int | None:
        return self.ascending.token_count

    @functools.cached_property
    def tokens(self) -> StoredTokens | None:
        stored = self.source.tokens
        if stored is None:
            return None
        return _ReorderedTokens(stored, *self.source.locate(self._indices))


class _ReorderedTokens:
    """The documents with these numbers in these shards, as if they lay end to end in one shard."""

    def __init__(self, stored: StoredTokens, shards: np.ndarray, numbers: np.ndarray) -> None:
        self._stored = stored
        self._shards = shards
        self.has_loss_mask = stored.has_loss_mask

        self._real_starts = np.empty_like(numbers)
        self._lengths = np.empty_like(numbers)
        for shard, rows in rows_by_value(shards):
            starts, lengths = stored.documents(shard)
            self._real_starts[rows] = starts[numbers[rows]]
            self._lengths[rows] = lengths[numbers[rows]]
        self._starts = np.cumsum(self._lengths) - self._lengths

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        return self._starts, self._lengths

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        # No range crosses a document, so each moves as its document does.
        documents = self._starts.searchsorted(ranges.starts, side="right") - 1
        real_starts = self._real_starts[documents] + ranges.starts - self._starts[documents]
        real_ranges = TokenRanges(self._shards[documents], real_starts, ranges.counts)
        return self._stored.read(real_ranges, column)
