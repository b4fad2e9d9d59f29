"""Formats that can only be decoded many rows at a time, as Arrow record batches.

A format is a `BlockFormat`. It lists the blocks of a `File` in a summary, and loads one of them.
`BlockDataset` adds the cache, reading ahead, the limit on memory, and digests.

A large corpus has tens of millions of blocks, and a run that trains on its cached tokens reads none
of them. So opening one takes only each file's totals. A file's list of blocks is read when that
file is, and all the lists are joined only if they are short, or for a loader that orders blocks.
"""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import NothingKeptError, SourceError
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import BlockLayout, Schema, Storage
from hostglobal.data.examples.columns import VALUES_IN_A_PIECE, Column, top_key
from hostglobal.data.examples.containers import Columns, one_by_one
from hostglobal.data.examples.digests import RowDigests
from hostglobal.data.formats.arrow.block_sizes import decoded_sizes
from hostglobal.data.formats.arrow.columns import columns_in_batches
from hostglobal.data.formats.arrow.folder_columns import (
    columns_in_path,
    partition_columns,
    with_folder_columns,
)
from hostglobal.data.formats.arrow.library import bytes_in
from hostglobal.data.formats.arrow.row_samples import row_digests
from hostglobal.data.formats.arrow.values import columns_of, joined, naming_columns
from hostglobal.data.formats.revisions import Revision, options_by_file, revised_digest, revised_key
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.io.cache import preparation
from hostglobal.io.cache.blocks import BlockCache, Picked
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe, Summary
from hostglobal.io.storage import spool
from hostglobal.io.storage.files import File

_EXAMPLES_AT_ONCE = 256  # rows that become Python's objects
_VALUES_AT_ONCE = 1 << 16  # rows that stay arrays
_MOST_UNABRIDGED_BLOCKS = 16  # of one file
_FEW_BLOCKS = 1 << 17  # joining the lists of so many takes about a tenth of a second


class BlockTable(NamedTuple):
    """The blocks of some consecutive files, numbered through."""

    files: range  # their numbers
    first_blocks: np.ndarray  # the number of each file's first block, and then the count of all

    # One value for each block.
    ids: np.ndarray  # within its file, where they ascend
    rows: np.ndarray
    sizes: np.ndarray  # once it is decoded

    def file_of(self, block: int) -> int:
        """The number of the file that has a block."""
        return self.files[int(self.first_blocks.searchsorted(block, side="right")) - 1]

    def of_file(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, the rows and the sizes of one file's blocks."""
        place = number - self.files.start
        blocks = slice(self.first_blocks[place], self.first_blocks[place + 1])
        return self.ids[blocks], self.rows[blocks], self.sizes[blocks]


class BlockFormat(abc.ABC):
    """How to list and load the blocks of some files. Methods take a file's number.

    A summary that a method is given may be abridged, so that its `"groups"` are merged into one.
    """

    name: str  # of its folder in the cache

    # These three are as for a `RecordFormat`.
    version = 1
    options: Any = None
    describes_itself = False

    wanted: Sequence[str] | None = None  # the columns that the user named, those of folders too
    has_folder_columns = True  # whether a folder such as `lang=en/` is a column by default

    # `settle` sets these. For the two about types, see `revisions.SettledFormat`.
    columns: Sequence[str]  # in the files
    settled_types: Any = None
    type_changes: Sequence[Any] = ()
    revisions: Sequence[Revision] = ()  # one for each file, or none

    # The arguments that spell an earlier release's reading of these files, if `settle` chose
    # another. Samples are of the stored values, so these enter the digest to show the change.
    earlier_defaults: tuple[str, ...] = ()

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

        # By number, the table that has a file's blocks. The dataset adds it before reading any.
        self.tables: dict[int, BlockTable] = {}

    @abc.abstractmethod
    def scan(self, number: int) -> Summary:
        """Finds the facts about a file that the cache keeps, as JSON.

        Among them are a `"sample"`, which is a digest of some rows, and `"groups"`, which has the
        id, the rows and the decoded bytes of each block that has rows.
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

    def choices(self) -> dict[str, Any]:
        """As `Identity.choices`, once it has settled."""
        return {}

    @abc.abstractmethod
    def load(self, number: int, group: int, rows: int) -> Any:
        """The block with the id `group` in a file, as one record batch of so many rows."""

    @abc.abstractmethod
    def stream(self, number: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        """A file's record batches, of at most so many `rows`. They need only have `columns`."""


class _Scans:
    """What `scan` finds of each of a format's files, from the cache if it is there."""

    def __init__(self, format: BlockFormat) -> None:
        self.keys = keys_of(format.files, format.options)
        self._entries: Entries | None = None
        summaries = format.released_summaries()
        if not summaries:
            recipe = Recipe(
                Kind(format.name, format.version),
                self.keys,
                make=functools.partial(_scan, format),
                is_network_bound=format.files[0].is_remote,
                abridge=_abridge,
            )
            self._entries = build(recipe)
            summaries = self._entries.summaries
        self.summaries = summaries
        self.has_added_files = self._entries is not None and self._entries.extends_another

    def block_count(self) -> int:
        """The blocks in all the files."""
        return sum(summary.get("block_count", len(summary["groups"])) for summary in self.summaries)

    def groups(self, number: int) -> list[list[int]]:
        """The id, the rows and the stated bytes of each of a file's blocks."""
        if self._entries is None:
            return list(self.summaries[number]["groups"])
        return list(self._entries.whole_summary(number)["groups"])


def _scan(format: BlockFormat, number: int, _: Job) -> Contents:
    return format.scan(number), b""


def _abridge(summary: Summary) -> Summary:
    """Merges a long list of blocks into one that has no id, and adds their `"block_count"`."""
    groups = summary["groups"]
    if len(groups) <= _MOST_UNABRIDGED_BLOCKS:
        return summary
    _, rows, sizes = zip(*groups)
    return summary | {"groups": [[None, sum(rows), sum(sizes)]], "block_count": len(groups)}


def _read_table(format: BlockFormat, scans: _Scans, numbers: range) -> BlockTable:
    """Joins the lists of some files' blocks. It may decode a few, to see how far they swell."""
    # Each file's list becomes an array at once, which takes a tenth of its memory.
    of_files = [np.array(scans.groups(number), np.int64).reshape(-1, 3) for number in numbers]
    first_blocks = np.cumsum([0, *map(len, of_files)])
    ids, rows, sizes = np.concatenate(of_files).T
    del of_files
    stated = BlockTable(numbers, first_blocks, ids=ids, rows=rows, sizes=sizes)

    def measure(block: int) -> int:
        number = stated.file_of(block)
        summary = scans.summaries[number]
        return format.measure(number, summary, int(ids[block]), int(rows[block]), int(sizes[block]))

    key = [format.name, scans.keys[numbers.start : numbers.stop]]
    return stated._replace(sizes=decoded_sizes(key, rows, sizes, measure))


def _load(
    format: BlockFormat, table: BlockTable, columns: Sequence[str], block: int
) -> tuple[Any, int]:
    """Loads a block of a table, with just these columns, and gives its bytes too."""
    number = table.file_of(block)
    batch = format.load(number, int(table.ids[block]), int(table.rows[block]))
    batch = with_folder_columns(batch, format.files[number], columns, columns).select(columns)
    return batch, bytes_in(batch)


class _BlockShard(RootShard):
    __slots__ = ()
    dataset: "BlockDataset"

    def block_cuts(self) -> list[int]:
        cuts = []
        start = 0
        for _, rows, _ in self.dataset.scans.groups(self.number):
            cuts.append(start)
            start += rows
        return cuts

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        file = self.dataset.format.files[self.number]
        for batch in self.dataset.batches(self.number, columns, _EXAMPLES_AT_ONCE):
            yield from one_by_one(naming_columns(columns_of, batch, file))

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        known = self._known_keys()
        keys = {name: top_key(name, known) for name in names}

        absent = Column(np.zeros(self.examples), np.ones(self.examples, bool), known)
        columns = dict.fromkeys(names, absent)
        present = [name for name in names if keys[name] is not None]
        if present:
            distinct_keys = list(dict.fromkeys(filter(None, keys.values())))
            batches = self.dataset.batches(self.number, distinct_keys, _VALUES_AT_ONCE)
            columns |= columns_in_batches(batches, present)
        return columns

    def stream_column(self, name: str) -> Iterator[Column]:
        key = top_key(name, self._known_keys())
        if key is None:
            yield self.read_columns([name])[name]
            return
        for batch in self.dataset.batches(self.number, [key], VALUES_IN_A_PIECE):
            if len(batch):
                yield columns_in_batches([batch], [name])[name]

    def _known_keys(self) -> list[str]:
        file = self.dataset.format.files[self.number]
        return [*(self.dataset.schema.columns or ()), *columns_in_path(file)]


class BlockDataset(Root):
    """The rows of the files of a `BlockFormat`, with a shard for each file."""

    shard_type = _BlockShard

    def __init__(self, format: BlockFormat) -> None:
        files = format.files
        self.format = format
        self._spool = spool.Spool(files)
        self.scans = _Scans(format)
        block_count = self.scans.block_count()
        if not block_count:
            raise NothingKeptError(
                f"{files[0].name} has no rows, and nor has any other file of this source. Check "
                f"paths."
            )
        format.settle(self.scans.summaries)

        self._own_columns = list(format.wanted or format.columns)
        self._added_columns = _added_by_folders(format)
        self._columns = [*self._own_columns, *self._added_columns]
        revisions = set(format.revisions)
        json_paths = frozenset().union(*(revision.json_paths for revision in revisions))
        super().__init__(
            _extents(format, self.scans.summaries, self._added_columns),
            Schema(self._columns, fills_nulls=True, json_paths=json_paths),
            Storage(files, is_read_by_block=True, blocking="its own"),
        )

        # Each file that is read has a cache of its own, until there is one for all of them.
        self._cache_of_all: BlockCache | None = None
        self._caches_by_file: dict[int, BlockCache] = {}
        self._has_few_blocks = block_count <= _FEW_BLOCKS
        if self._has_few_blocks and preparation.current() is not None:
            self._join_blocks()  # so that no run need measure them

    # Its blocks.

    @functools.cached_property
    def blocks(self) -> BlockLayout:
        cache = self._join_blocks()
        return BlockLayout(cache, cache.rows)

    def _join_blocks(self) -> BlockCache:
        """The one cache for the blocks of all its files, which is made at the first call."""
        if self._cache_of_all is None:
            self._cache_of_all = self._new_cache(range(len(self.extents)))
            self._caches_by_file = {}
        return self._cache_of_all

    def _cache_of(self, number: int) -> BlockCache:
        """The cache for the blocks of one file alone."""
        cache = self._caches_by_file.get(number)
        if cache is None:
            cache = self._new_cache(range(number, number + 1))
            self._caches_by_file[number] = cache
        return cache

    def _new_cache(self, numbers: range) -> BlockCache:
        table = self._add_table(numbers)
        load = functools.partial(_load, self.format, table, self._columns)
        return BlockCache(self.format.files[numbers.start].name, table.rows, table.sizes, load)

    def _add_table(self, numbers: range) -> BlockTable:
        """Reads the table of some files' blocks, and gives it to the format too."""
        table = _read_table(self.format, self.scans, numbers)
        self.format.tables.update(dict.fromkeys(numbers, table))
        return table

    # Reading.

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        try:
            pieces = [(block.take(rows), places) for block, places, rows in self._pick(indices)]
            return joined(pieces)
        except (SourceError, MemoryError):
            raise
        except Exception:
            self._raise_naming_the_column(indices)
            raise

    def _pick(self, indices: np.ndarray) -> Iterator[Picked]:
        """As `BlockCache.pick`, from whichever caches it has."""
        if self._cache_of_all is not None:
            return self._cache_of_all.pick(indices)
        if self._has_few_blocks:
            return self._join_blocks().pick(indices)
        return self._pick_by_file(indices)

    def _pick_by_file(self, indices: np.ndarray) -> Iterator[Picked]:
        shards, numbers = self.locate(indices)
        for shard, places in rows_by_value(shards):
            for block, places_in_shard, rows in self._cache_of(shard).pick(numbers[places]):
                yield block, places[places_in_shard], rows

    def _raise_naming_the_column(self, indices: np.ndarray) -> None:
        """Converts each block's rows alone, to find the file and the column that a fetch met."""
        for block, places, rows in self._pick(indices):
            shards, _ = self.locate(indices[places])
            convert = functools.partial(_columns_of_rows, rows)
            naming_columns(convert, block, self.format.files[shards[0]])

    def batches(self, shard: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        """One file's record batches, as `BlockFormat.stream` gives them, with folders' columns."""
        if shard not in self.format.tables:
            # Measuring a few blocks for all files is cheapest, unless only new files will be read.
            if self._has_few_blocks and not self.scans.has_added_files:
                self._join_blocks()
            else:
                self._add_table(range(shard, shard + 1))
        file = self.format.files[shard]
        for batch in self.format.stream(shard, columns, rows):
            yield with_folder_columns(batch, file, columns or self._columns, self._added_columns)

    # Its digests.

    @property
    def identity(self) -> Identity:
        earlier_defaults = self.format.earlier_defaults
        if self._added_columns:
            earlier_defaults += (f"columns={self._own_columns}",)
        return Identity(
            self._metadata_digest,
            lambda: self._content_digest,
            earlier_defaults=earlier_defaults,
            row_digests=lambda: self._row_digests,
            choices=self.format.choices,
        )

    @functools.cached_property
    def _metadata_digest(self) -> str:
        # The columns that folders add are in no digest. They change no row's place or values, so
        # a state that was saved without them still fits.
        outline = [self.counts, sorted(self._own_columns), *self.format.earlier_defaults]
        return revised_digest(digest_of(outline), self.format.revisions)

    @functools.cached_property
    def _content_digest(self) -> str:
        return digest_of([summary["sample"] for summary in self.scans.summaries])

    @functools.cached_property
    def _row_digests(self) -> RowDigests:
        options = [self.format.name, self.format.options]
        if self.format.settled_types:
            options.append(self.format.settled_types)
        if self._added_columns:
            options.append(self._added_columns)
        values = [extent.key.values for extent in self.extents if extent.key is not None]
        key = [values, options, self._own_columns]
        return row_digests(self._join_blocks, self._own_columns, key)


def _columns_of_rows(rows: np.ndarray, batch: Any) -> Columns:
    return columns_of(batch.take(rows))


def _added_by_folders(format: BlockFormat) -> list[str]:
    """The columns that examples get from the names of folders, though the user named none."""
    if format.wanted or not format.has_folder_columns:
        return []
    return [name for name in partition_columns(format.files) if name not in format.columns]


def _extents(
    format: BlockFormat, summaries: Sequence[Summary], added_columns: Sequence[str]
) -> list[Extent]:
    """Each file's extent, with its key."""
    how = [format.name, format.options]
    readings = options_by_file(format, how)
    options = options_by_file(format, how, [added_columns] if added_columns else [])

    extents = []
    for number, (file, summary) in enumerate(zip(format.files, summaries)):
        values: Any = file.stamp if format.describes_itself else [file.stamp, readings[number]]
        own_key = format.key_of(summary)
        if own_key is not None:
            values = [values, own_key]
        key = Key(values, options[number])
        if format.revisions:
            key = revised_key(key, format.revisions[number])
        examples = sum([rows for _, rows, _ in summary["groups"]])
        extents.append(Extent(examples, file.name, key))
    return extents
