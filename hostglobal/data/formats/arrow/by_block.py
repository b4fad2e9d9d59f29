"""Formats that can only be decoded many rows at a time, as Arrow record batches.

A format is a `BlockFormat`. It lists the blocks of a `File` in a summary, and loads one of them.
`BlockDataset` adds the cache, reading ahead, the limit on memory, and digests.
"""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import (
    BlockLayout,
    Schema,
    Storage,
)
from hostglobal.data.examples.columns import Column, top_key
from hostglobal.data.examples.containers import Columns, one_by_one
from hostglobal.data.examples.digests import RowDigests
from hostglobal.data.formats.arrow.block_sizes import decoded_sizes
from hostglobal.data.formats.arrow.columns import columns_in_batches
from hostglobal.data.formats.arrow.folder_columns import (
    columns_in_path,
    partition_columns,
    with_folder_columns,
)
from hostglobal.data.formats.arrow.row_samples import row_digests
from hostglobal.data.formats.arrow.values import columns_of, joined, naming_columns
from hostglobal.data.formats.revisions import Revision, revised_digest, revised_key
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.io.cache.blocks import BlockCache
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe, Summary
from hostglobal.io.storage.files import File

_EXAMPLES_AT_ONCE, _VALUES_AT_ONCE = 256, 1 << 16  # rows: as Python's objects, and as arrays


class BlockFormat(abc.ABC):
    name: str  # of its folder in the cache
    version = 1  # of what `scan` finds
    options: Any = None  # JSON of whatever else `scan` depends on
    describes_itself = False  # so that a file has the same values however it is opened
    wanted: Sequence[str] | None = None  # the columns that the user named, those of folders too
    columns: Sequence[str]  # in the files, once it is settled
    settled_types: Any = None  # JSON of what `settle` decided, if the files differ in their types
    revisions: Sequence[Revision] = ()  # for each file, once it is settled; or none
    has_folder_columns = True  # whether a folder such as `lang=en/` is a column by default
    # The arguments that spell an earlier release's reading of these files, if `settle` chose
    # another. Samples are of the stored values, so these enter the digest to show the change.
    earlier_defaults: tuple[str, ...] = ()

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

    @abc.abstractmethod
    def scan(self, number: int) -> Summary:
        """JSON-able facts about a file, among them a `"sample"`, which is a digest of some rows,
        and `"groups"`: the id, the rows and the decoded bytes of each block that has rows.
        """

    def released_summaries(self) -> list[Summary] | None:
        """What an earlier release's `scan` found of each file, if the cache has it and it holds."""
        return None

    def key_of(self, summary: Summary) -> Any:
        """JSON of whatever else one file's rows depend on, or None if there is nothing."""
        return None

    def measure(self, number: int, summary: Summary, group: int, rows: int, size: int) -> int:
        """The decoded bytes of a block, for a format whose `scan` may find too small a `size`."""
        return size

    @abc.abstractmethod
    def settle(self, summaries: Sequence[Summary]) -> None:
        """Decides what depends on all the files, such as `columns`, before any block is loaded."""

    @abc.abstractmethod
    def load(self, number: int, group: int, rows: int) -> Any:
        """The block with the id `group` in a file, as one record batch of so many rows."""

    @abc.abstractmethod
    def stream(self, number: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        """A file's record batches, of at most so many `rows`. They need only have `columns`."""


class _BlockShard(RootShard):
    __slots__ = ()
    dataset: "BlockDataset"

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        file = self.dataset.format.files[self.number]
        for batch in self.dataset.batches(self.number, columns, _EXAMPLES_AT_ONCE):
            yield from one_by_one(naming_columns(columns_of, batch, file))

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        file = self.dataset.format.files[self.number]
        known = [*(self.dataset.schema.columns or ()), *columns_in_path(file)]
        keys = {name: top_key(name, known) for name in names}

        absent = Column(np.zeros(self.examples), np.ones(self.examples, bool), known)
        columns = dict.fromkeys(names, absent)
        present = [name for name in names if keys[name] is not None]
        if present:
            distinct_keys = list(dict.fromkeys(filter(None, keys.values())))
            batches = self.dataset.batches(self.number, distinct_keys, _VALUES_AT_ONCE)
            columns |= columns_in_batches(batches, present)
        return columns


class BlockDataset(Root):
    shard_type = _BlockShard

    def __init__(self, format: BlockFormat) -> None:
        self.format = format
        files = format.files
        keys = keys_of(files, format.options)
        self._summaries = summaries = format.released_summaries() or _scanned(format, keys)

        # A block is its file's number, its id in that file, its rows and its bytes.
        groups = [(n, *group) for n, each in enumerate(summaries) for group in each["groups"]]
        if not groups:
            raise SourceError(
                f"{files[0].name} has no rows, and nor has any other file of this source. Check "
                f"paths."
            )
        _, _, rows, stated = zip(*groups)
        measure = functools.partial(_measure, format, summaries, groups)
        sizes = decoded_sizes([format.name, keys], rows, stated, measure)
        format.settle(_with_sizes(summaries, iter(sizes)))

        self._added_columns = _added_by_folders(format)
        self._columns = [*(format.wanted or format.columns), *self._added_columns]
        load = functools.partial(_load, format, groups, self._columns)
        self._blocks = BlockCache(files[0].name, rows, sizes, load)

        options = [format.name, format.options]
        if format.settled_types:
            options.append(format.settled_types)
        self._options = [*options, self._added_columns] if self._added_columns else options
        json_paths = frozenset().union(*(revision.json_paths for revision in format.revisions))
        super().__init__(
            _extents(format, summaries, options, self._options),
            Schema(self._columns, fills_nulls=True, json_paths=json_paths),
            Storage(files, is_read_by_block=True, blocking="its own"),
        )

    @functools.cached_property
    def blocks(self) -> BlockLayout:
        return BlockLayout(self._blocks, self._blocks.rows)

    @property
    def identity(self) -> Identity:
        # The columns that folders add are in no digest. They change no row's place or values, so
        # a state that was saved without them still fits.
        counts = self.counts
        own_columns = list(self.format.wanted or self.format.columns)
        earlier_defaults = self.format.earlier_defaults
        digest = digest_of([counts, sorted(own_columns), *earlier_defaults])
        if self._added_columns:
            earlier_defaults += (f"columns={own_columns}",)
        return Identity(
            revised_digest(digest, self.format.revisions),
            lambda: digest_of([each["sample"] for each in self._summaries]),
            earlier_defaults=earlier_defaults,
            row_digests=lambda: self._row_digests,
        )

    @functools.cached_property
    def _row_digests(self) -> RowDigests:
        own_columns = list(self.format.wanted or self.format.columns)
        values = [extent.key.values for extent in self.extents if extent.key is not None]
        key = [values, self._options, own_columns]
        return row_digests(self._blocks, own_columns, key)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        try:
            return joined(
                [(block.take(rows), at) for block, at, rows in self._blocks.pick(indices)]
            )
        except (SourceError, MemoryError):
            raise
        except Exception:
            for block, at, rows in self._blocks.pick(indices):
                file = self.format.files[self.locate(indices[at])[0][0]]
                naming_columns(functools.partial(_taken, rows), block, file)
            raise

    def batches(self, shard: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        file = self.format.files[shard]
        for batch in self.format.stream(shard, columns, rows):
            yield with_folder_columns(batch, file, columns or self._columns, self._added_columns)


def _taken(rows: np.ndarray, batch: Any) -> Columns:
    return columns_of(batch.take(rows))


def _added_by_folders(format: BlockFormat) -> list[str]:
    """The columns that examples get from the names of folders, though the user named none."""
    if format.wanted or not format.has_folder_columns:
        return []
    return [name for name in partition_columns(format.files) if name not in format.columns]


def _extents(
    format: BlockFormat, summaries: Sequence[Summary], reading: Any, options: Any
) -> list[Extent]:
    """Each file's extent. `reading` is JSON of how it is read, and `options` that of its `Key`."""
    extents = []
    for number, (file, summary) in enumerate(zip(format.files, summaries)):
        values: Any = file.stamp if format.describes_itself else [file.stamp, reading]
        own_key = format.key_of(summary)
        if own_key is not None:
            values = [values, own_key]
        key = Key(values, options)
        if format.revisions:
            key = revised_key(key, format.revisions[number])
        extents.append(Extent(sum(rows for _, rows, _ in summary["groups"]), file.name, key))
    return extents


def _scanned(format: BlockFormat, keys: Sequence[Any]) -> list[Summary]:
    """Each file's summary, from the cache or else from a scan."""
    kind = Kind(format.name, format.version)
    scan = functools.partial(_scan, format)
    return build(Recipe(kind, keys, scan, is_network_bound=format.files[0].is_remote)).summaries


def _scan(format: BlockFormat, number: int, _: Job) -> Contents:
    return format.scan(number), b""


def _measure(
    format: BlockFormat, summaries: Sequence[Summary], groups: Sequence[Any], block: int
) -> int:
    number, *group = groups[block]
    return format.measure(number, summaries[number], *group)


def _with_sizes(summaries: Sequence[Summary], sizes: Iterator[int]) -> list[Summary]:
    return [
        each | {"groups": [[group, rows, next(sizes)] for group, rows, _ in each["groups"]]}
        for each in summaries
    ]


def _load(
    format: BlockFormat, groups: Sequence[Any], columns: Sequence[str], block: int
) -> tuple[Any, int]:
    number, group, rows, _ = groups[block]
    batch = format.load(number, group, rows)
    batch = with_folder_columns(batch, format.files[number], columns, columns).select(columns)
    return batch, batch.nbytes
