"""`Root`: a dataset that reads files or memory itself, at the bottom of every chain of views.

A root lists an `Extent` for each of its shards, and gives `fetch` and `identity`. The rest of the
protocol follows from those.

Every view of a root, and every part of a mix, asks for its `identity` again. So a root of files
works out each digest once, and keeps it in a `cached_property`. It does not keep the `Identity`,
whose functions could not be sent to workers.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.data.dataset import Dataset, Origin, Records, Schema, Shard, Storage
from hostglobal.data.keys import Key
from hostglobal.io.cache.blocks import BlockCache


class Extent(NamedTuple):
    """The records that make one shard of a root. Data in memory is one shard, with no file."""

    examples: int
    file: str | None = None
    key: Key | None = None
    first_record: int = 0  # where the shard is only a part of its file


class RootShard(Shard[Any]):
    """A shard whose facts are those of its `Extent`."""

    __slots__ = ()
    dataset: "Root"

    @property
    def file(self) -> str | None:
        return self.dataset.extents[self.number].file

    @property
    def key(self) -> Key | None:
        return self.dataset.extents[self.number].key


class Root(Dataset):
    """A dataset of files, or of a user's object."""

    shard_type = RootShard
    has_fixed_records = True  # whether each example has one number, and the same in every epoch

    def __init__(
        self,
        extents: Sequence[Extent],
        schema: Schema | None = None,
        storage: Storage | None = None,
    ) -> None:
        self.extents = extents
        self.schema = schema or Schema()
        self.storage = storage or Storage()

    @functools.cached_property
    def counts(self) -> list[int]:
        return [extent.examples for extent in self.extents]

    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        blocks = self.blocks
        if blocks is not None and isinstance(blocks.decoded, BlockCache):
            blocks.decoded.prefetch(indices)

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        shards, numbers = self.locate(indices)
        origins = []
        for shard, number in zip(shards.tolist(), numbers.tolist()):
            extent = self.extents[shard]
            origins.append([{"file": extent.file, "record": extent.first_record + number}])
        return origins

    def indices_of(self, records: Records) -> np.ndarray:
        pieces = [np.zeros(0, np.int64)]
        for extent, start in zip(self.extents, self.starts.tolist()):
            if extent.file in records:
                numbers = records[extent.file] - extent.first_record
                pieces.append(start + numbers[(numbers >= 0) & (numbers < extent.examples)])
        return np.concatenate(pieces)

    def record_counts(self) -> Iterator[tuple[str | None, int | None]]:
        """Yields each file that `origins` may name, with its number of records if it knows that."""
        for extent in self.extents:
            yield extent.file, extent.examples

    def forget_stale_keys(self) -> None:
        """A root's keys have its files' stamps, which are checked whenever a file is read."""
