"""`IndexMap`: from a view's indices to those of its sources, and back.

A view states its map, and `View` (view.py) works out the rest from that: which records an example
has, which examples have a record, and what to read ahead. Overlap between views is computed from
their maps too, in views/lineage.py.

The maps here need nothing but arithmetic. One whose indices are kept in the cache is in
views/grouping.py.
"""

import abc
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import Dataset, Shard

NO_INDICES = np.zeros(0, np.int64)
ALL_PLACES = slice(None)


class Link(NamedTuple):
    """Examples of one source, and which of some examples of the view each goes into."""

    source: int  # its number among the view's sources
    indices: np.ndarray  # in that source
    places: np.ndarray | slice = ALL_PLACES  # among the view's indices that were asked for


class IndexMap(abc.ABC):
    """Which examples of a view's sources each of its examples is made from."""

    has_repeats = False  # whether it may give one example of a source to several of the view's

    @abc.abstractmethod
    def forward(self, indices: np.ndarray) -> list[Link]:
        """The examples behind these. There is at most one link for each source, in their order."""

    @abc.abstractmethod
    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        """The view's indices that draw on some examples of one source, in any order."""


class SameIndices(IndexMap):
    """Example i is made from example i of each source, as in a map or a zip."""

    def __init__(self, source_count: int = 1) -> None:
        self._source_count = source_count

    def forward(self, indices: np.ndarray) -> list[Link]:
        return [Link(source, indices) for source in range(self._source_count)]

    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        return indices


class EndToEnd(IndexMap):
    """The examples of one source after another, as in a concat."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._starts = np.cumsum([0, *lengths])

    def forward(self, indices: np.ndarray) -> list[Link]:
        sources = self._starts.searchsorted(indices, side="right") - 1
        return [
            Link(source, indices[places] - self._starts[source], places)
            for source, places in rows_by_value(sources)
        ]

    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        return np.asarray(indices + self._starts[source])


class AnyOrder(IndexMap):
    """Some examples of one source, in any order."""

    def __init__(self, indices: np.ndarray) -> None:
        self.indices = indices
        self.has_repeats = not np.diff(np.sort(indices)).all()

    def forward(self, indices: np.ndarray) -> list[Link]:
        return [Link(0, self.indices[indices])]

    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.indices, indices))


class Kept(NamedTuple):
    """What a `Subset` keeps of one shard."""

    examples: int
    digest: str | None  # of their numbers; None if they are all the shard's, each once
    tokens: int | None = None  # if they have been counted already


def digest_of_numbers(numbers: np.ndarray, out_of: int) -> str | None:
    """The `Kept.digest` of some ascending numbers, in a shard of so many examples."""
    if len(numbers) == out_of and (np.diff(numbers) == 1).all():
        return None
    return hashlib.sha256(numbers.astype("<i8").data).hexdigest()[:32]


def count_by_block(numbers: np.ndarray, shard: Shard[Dataset]) -> list[int] | None:
    """How many of some ascending numbers lie in each of a shard's blocks, if it has blocks."""
    cuts = shard.block_cuts()
    if cuts is None:
        return None
    return list(np.diff(numbers.searchsorted([*cuts, shard.examples])).tolist())


class Subset(IndexMap):
    """Some examples of one source, in the source's order. Its view has the source's shards.

    Attributes:
      kept: What it keeps of each shard, by the shard's number. A shard of which it keeps nothing
        may be left out, so that a group which lies in one file costs nothing for the others.
    """

    kept: Mapping[int, Kept]

    @abc.abstractmethod
    def to_source(self, indices: np.ndarray) -> np.ndarray:
        """The source's index for each of the view's."""

    @abc.abstractmethod
    def kept_by_block(self, shard: Shard[Dataset]) -> list[int]:
        """How many examples it keeps of each block of a source's shard, which has blocks."""

    @functools.cached_property
    def length(self) -> int:
        return sum(kept.examples for kept in self.kept.values())

    def forward(self, indices: np.ndarray) -> list[Link]:
        return [Link(0, self.to_source(indices))]

    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        return self.between(indices, indices + 1)

    def between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The view's indices whose source's indices lie in one of these ranges, ascending."""
        bounds = first_at_least(self.to_source, self.length, np.concatenate([starts, stops]))
        ranges = map(np.arange, bounds[: len(starts)], bounds[len(starts) :])
        return np.unique(np.concatenate([NO_INDICES, *ranges]))


class Spaced(Subset):
    """A slice that runs forwards. It takes no memory, whatever its length."""

    def __init__(self, source: Dataset, wanted: range) -> None:
        self._wanted = wanted
        view_starts = self._count_below(source.starts).tolist()
        kept = {}
        for shard in source.shards:
            in_shard = wanted[view_starts[shard.number] : view_starts[shard.number + 1]]
            digest = None
            if len(in_shard) != shard.examples:
                first_number = in_shard.start - shard.start if in_shard else 0
                digest = digest_of([first_number, len(in_shard), in_shard.step])
            kept[shard.number] = Kept(len(in_shard), digest)
        self.kept = kept

    def to_source(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(self._wanted.start + self._wanted.step * indices)

    def kept_by_block(self, shard: Shard[Dataset]) -> list[int]:
        edges = shard.start + np.array([*(shard.block_cuts() or ()), shard.examples])
        return list(np.diff(self._count_below(edges)).tolist())

    def _count_below(self, indices: np.ndarray) -> np.ndarray:
        """How many of the wanted indices are less than each of these."""
        steps_up_to = -((self._wanted.start - indices) // self._wanted.step)  # rounded up
        return np.asarray(np.clip(steps_up_to, 0, len(self._wanted)))


class Listed(Subset):
    """Indices that never descend, in an array."""

    def __init__(self, source: Dataset, indices: np.ndarray) -> None:
        self._indices = indices
        self.has_repeats = not np.diff(indices).all()
        kept = {}
        for shard in source.shards:
            numbers = self._numbers_in(shard)
            kept[shard.number] = Kept(len(numbers), digest_of_numbers(numbers, shard.examples))
        self.kept = kept

    def to_source(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(self._indices.take(indices))

    def kept_by_block(self, shard: Shard[Dataset]) -> list[int]:
        return count_by_block(self._numbers_in(shard), shard) or []

    def _numbers_in(self, shard: Shard[Dataset]) -> np.ndarray:
        first, stop = self._indices.searchsorted([shard.start, shard.start + shard.examples])
        return np.asarray(self._indices[first:stop] - shard.start)


def first_at_least(
    values_at: Callable[[np.ndarray], np.ndarray], length: int, wanted: np.ndarray
) -> np.ndarray:
    """As `np.searchsorted`, on so many ascending values that are read only as they are needed."""
    # A binary search for each wanted value, all in step, so that each round is one read.
    low = np.zeros_like(wanted)
    high = np.full_like(wanted, length)
    while True:
        open_rows = np.flatnonzero(low < high)
        if not len(open_rows):
            return low
        middle = (low[open_rows] + high[open_rows]) // 2
        is_below = values_at(middle) < wanted[open_rows]
        low[open_rows[is_below]] = middle[is_below] + 1
        high[open_rows[~is_below]] = middle[~is_below]
