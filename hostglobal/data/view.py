"""`View`: a dataset whose examples are made from those of other datasets, its *sources*.

A view states its sources and an `IndexMap`, and gives `fetch` and `identity`. Origins and reading
ahead follow from the map, here and nowhere else. Most steps need no class of their own: those that
choose examples have views/grouping.py, and those that change them have views/changing.py.

By default a view has its first source's shards, schema, storage and blocks, so one that changes
columns must replace `schema`. It has no count of tokens, and no key. Until its `shard_type` gives
one, such as `self.source.key.then(step.key)`, nothing that is made from it is cached.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from hostglobal.data.dataset import BlockLayout, Dataset, Origin, Records, Shard
from hostglobal.data.index_map import NO_INDICES, IndexMap, SameIndices

Owner = TypeVar("Owner", bound="View", covariant=True)


class ViewShard(Shard[Owner]):
    """A shard of a view, which is made from one shard of a source."""

    __slots__ = ()

    @property
    def source(self) -> Shard[Dataset]:
        """The shard that it is made from."""
        return self.dataset.sources[0].shard(self.number)

    @property
    def file(self) -> str | None:
        return self.source.file

    @property
    def fills_nulls(self) -> bool:
        return self.source.fills_nulls

    @property
    def json_paths(self) -> frozenset[tuple[str, ...]]:
        return self.source.json_paths

    @property
    def blocking(self) -> Any:
        if self.dataset.storage.blocking is None:
            return None
        return self.source.blocking

    def block_cuts(self) -> list[int] | None:
        if self.dataset.storage.blocking is None:
            return None
        return self.source.block_cuts()


class View(Dataset):
    """A dataset made from `sources`. Without an `index_map`, its example i is made from theirs."""

    shard_type: ClassVar[type[Shard[Any]]] = ViewShard

    # What errors call its examples, if each is made from several records that others may have too.
    joined_name = ""

    def __init__(self, sources: Sequence[Dataset], index_map: IndexMap | None = None) -> None:
        self.sources = sources
        self.index_map = index_map or SameIndices(len(sources))
        self.schema = sources[0].schema
        self.storage = sources[0].storage
        self.is_endless = sources[0].is_endless

    @property
    def counts(self) -> Sequence[int]:
        return self.sources[0].counts

    @property
    def blocks(self) -> BlockLayout | None:
        return self.sources[0].blocks if self.storage.is_read_by_block else None

    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        # Only blocks are read ahead, and following the map may itself cost a read.
        if self.storage.is_read_by_block:
            for link in self.index_map.forward(indices):
                self.sources[link.source].prefetch(link.indices, epochs[link.places])

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        origins: list[list[Origin]] = [[] for _ in indices]
        all_places = np.arange(len(indices))
        for link in self.index_map.forward(indices):
            in_source = self.sources[link.source].origins(link.indices)
            for place, records in zip(all_places[link.places].tolist(), in_source):
                origins[place] += records
        return origins

    def indices_of(self, records: Records) -> np.ndarray:
        pieces = [NO_INDICES]
        for number, source in enumerate(self.sources):
            pieces.append(self.index_map.back(number, source.indices_of(records)))
        return np.unique(np.concatenate(pieces))

    def forget_stale_keys(self) -> None:
        for source in self.sources:
            source.forget_stale_keys()
