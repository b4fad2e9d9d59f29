"""A view of only some of a dataset's files, by which `prepare` shares a source among processes.

Its shards are the dataset's own, with the same keys. So what a step caches for them is what it
would cache for the whole dataset.
"""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.columns import Column
from hostglobal.data.identity import Identity
from hostglobal.data.index_map import IndexMap, Link
from hostglobal.data.keys import Key
from hostglobal.data.selection import Selection, SelectionShard
from hostglobal.io.storage.files import File


class ShardsByFile:
    """Gives views of some files of one dataset, each at a cost that does not grow with the rest."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._numbers = collections.defaultdict(list)
        for shard in dataset.shards:
            self._numbers[shard.file].append(shard.number)

    def view_of(self, files: Sequence[File]) -> Dataset:
        numbers = {number for file in files for number in self._numbers[file.name]}
        return _SomeShards(self._dataset, sorted(numbers))


class _Stretches(IndexMap):
    """Stretches of one source, laid end to end."""

    def __init__(self, source_starts: np.ndarray, lengths: Sequence[int]) -> None:
        self._source_starts = source_starts
        self._lengths = np.array(lengths)
        self._starts = np.cumsum(lengths) - self._lengths

    def forward(self, indices: np.ndarray) -> list[Link]:
        stretches = self._starts.searchsorted(indices, side="right") - 1
        return [Link(0, self._source_starts[stretches] + indices - self._starts[stretches])]

    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        stretches = self._source_starts.searchsorted(indices, side="right") - 1
        offsets = indices - self._source_starts[stretches]
        is_inside = (stretches >= 0) & (offsets < self._lengths[stretches])
        return np.asarray((self._starts[stretches] + offsets)[is_inside])


class _WholeShard(SelectionShard["_SomeShards"]):
    __slots__ = ()

    @property
    def key(self) -> Key | None:
        return self.source.key

    def stream(self, columns: Sequence[str] = ()) -> Iterator[object]:
        return self.source.stream(columns)

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        return self.source.read_columns(names)


class _SomeShards(Selection):
    """The shards of a dataset that have these ascending numbers. No loader reads it."""

    shard_type = _WholeShard

    def __init__(self, source: Dataset, numbers: list[int]) -> None:
        self._numbers = numbers
        self._counts = [source.counts[number] for number in numbers]
        super().__init__([source], _Stretches(source.starts[numbers], self._counts))

    @property
    def counts(self) -> list[int]:
        return self._counts

    def source_of_shard(self, number: int) -> tuple[int, int]:
        return 0, self._numbers[number]

    @property
    def identity(self) -> Identity:
        return self.sources[0].identity.derived(["shards", self._numbers])

    # The source has these two by the numbers of its own shards, and no table has stored tokens.

    @property
    def blocks(self) -> None:
        return None

    @property
    def tokens(self) -> None:
        return None
