"""Formats that can only be decoded many rows at a time, as Arrow record batches.

A format is a `BlockFormat`. It lists the blocks of a `File` in a summary, and loads one of them.
`BlockReader` adds the cache, reading ahead, the limit on memory, and digests.
"""

import abc
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.cache.blocks import BlockCache
from hostglobal.cache.builder import build, keys_of
from hostglobal.cache.entries import Contents, Job, Kind, Recipe, Summary
from hostglobal.digest import digest_of
from hostglobal.errors import SourceError, printable
from hostglobal.examples.columns import Column, top_key
from hostglobal.examples.containers import Columns, one_by_one
from hostglobal.examples.reader import Identity, Layout, Reader, shards_of
from hostglobal.formats.arrow import columns_of, joined, naming_columns
from hostglobal.formats.arrow_columns import columns_in_batches
from hostglobal.formats.block_sizes import decoded_sizes
from hostglobal.formats.folder_columns import columns_in_path, with_folder_columns
from hostglobal.storage.files import File

logger = logging.getLogger("hostglobal")

_EXAMPLES_AT_ONCE, _VALUES_AT_ONCE = 256, 1 << 16  # rows: as Python's objects, and as arrays


class BlockFormat(abc.ABC):
    name: str  # of its folder in the cache
    version = 1  # of what `scan` finds
    options: Any = None  # JSON of whatever else `scan` depends on
    describes_itself = False  # so that a file has the same values however it is opened
    wanted: Sequence[str] | None = None  # the columns that the user named, those of folders too
    columns: Sequence[str]  # in the files, once it is settled
    settled_types: Any = None  # JSON of what `settle` decided, if the files differ in their types

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

    @abc.abstractmethod
    def scan(self, number: int) -> Summary:
        """JSON-able facts about a file, among them a `"sample"`, which is a digest of some rows,
        and `"groups"`: the id, the rows and the decoded bytes of each block that has rows.
        """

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


class BlockReader(Reader):
    def __init__(self, format: BlockFormat) -> None:
        self.format, files = format, format.files
        kind, keys = Kind(format.name, format.version), keys_of(files, format.options)
        scan = functools.partial(_scan, format)
        recipe = Recipe(kind, keys, scan, is_network_bound=files[0].is_remote)
        self._summaries = summaries = build(recipe).summaries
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
        self._columns = _with_those_of_folders(format)
        load = functools.partial(_load, format, groups)
        self._blocks = blocks = BlockCache(files[0].name, rows, sizes, load)
        counts = [sum(rows for _, rows, _ in each["groups"]) for each in summaries]
        options = [format.name, format.options, *filter(None, [format.settled_types])]
        shards = shards_of(files, counts, None if format.describes_itself else options)
        self.layout = Layout(
            shards,
            files,
            self._columns,
            blocks=blocks,
            block_rows=blocks.rows,
            fills_nulls=True,
            options=options,
        )

    @property
    def identity(self) -> Identity:
        counts = [shard.examples for shard in self.layout.shards]
        digest = digest_of([counts, sorted(self._columns)])
        return Identity(digest, lambda: digest_of([each["sample"] for each in self._summaries]))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        try:
            return joined(
                [(block.take(rows), at) for block, at, rows in self._blocks.pick(indices)]
            )
        except (SourceError, MemoryError):
            raise
        except Exception:
            for block, at, rows in self._blocks.pick(indices):
                file = self.format.files[self.layout.locate(indices[at])[0][0]]
                naming_columns(functools.partial(_taken, rows), block, file)
            raise

    def _batches(self, shard: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        names, file = columns or self._columns, self.format.files[shard]
        return (
            with_folder_columns(x, file, names) for x in self.format.stream(shard, columns, rows)
        )

    def stream(self, shard: int, columns: Sequence[str]) -> Iterator[Any]:
        for batch in self._batches(shard, columns, _EXAMPLES_AT_ONCE):
            yield from one_by_one(naming_columns(columns_of, batch, self.format.files[shard]))

    def read_columns(self, shard: int, names: Sequence[str]) -> dict[str, Column]:
        known = [*self._columns, *columns_in_path(self.format.files[shard])]
        keys = [top_key(name, known) for name in names]
        if None in keys:
            count, others = self.layout.shards[shard].examples, known
            absent = Column(np.zeros(count), np.ones(count, bool), others)
            rest = [name for name, key in zip(names, keys) if key is not None]
            return dict.fromkeys(names, absent) | (self.read_columns(shard, rest) if rest else {})
        distinct = [*dict.fromkeys(filter(None, keys))]
        return columns_in_batches(self._batches(shard, distinct, _VALUES_AT_ONCE), names)


def _taken(rows: np.ndarray, batch: Any) -> Columns:
    return columns_of(batch.take(rows))


def _with_those_of_folders(format: BlockFormat) -> Sequence[str]:
    file = format.files[0]
    if not format.wanted and (unread := columns_in_path(file).keys() - set(format.columns)):
        logger.warning(
            "%s is in a folder named KEY=VALUE, but %s will not be in its examples unless columns= "
            "names them. A view may name them either way.",
            *(printable(file.name), sorted(unread)),
        )
    return format.wanted or format.columns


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


def _load(format: BlockFormat, groups: Sequence[Any], block: int) -> tuple[Any, int]:
    batch, file = format.load(*groups[block][:3]), format.files[groups[block][0]]
    if format.wanted:
        batch = with_folder_columns(batch, file, format.wanted).select(format.wanted)
    return batch, batch.nbytes
