"""Formats whose files are records, which an index in the cache lets us read one by one.

A format is a `RecordFormat`. It finds the `Span` of each record in a `File`, and decodes a
`Record`. `RecordDataset` adds the index, compression, buckets, blocks, digests and errors.
"""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import BadRecordError, SourceError, summarise
from hostglobal.data.dataset import (
    BlockLayout,
    Schema,
    Storage,
)
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.revisions import Revision, revised_digest, revised_key
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.data.stored_tokens import StoredTokens
from hostglobal.io.cache.blocks import BlockCache
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe, Summary
from hostglobal.io.cache.index import ROW, Span, Spans, span_in, spans_in
from hostglobal.io.storage.compression import contents
from hostglobal.io.storage.files import File
from hostglobal.io.storage.ranges import read_ranges

MOST_RECORD_BYTES = 1 << 28
_SPANS_AT_ONCE, _INDEX_BYTES_AT_ONCE = 1 << 14, 1 << 23
RECORD_OVERHEAD = 200  # in memory, beyond its bytes


class Record(NamedTuple):
    file: int
    number: int
    data: bytes
    note: bytes


def too_large(file: File, where: str) -> SourceError:
    return SourceError(
        f"{file.name} has a record of more than 256 MiB, {where}. It is damaged or of another "
        "format; if not, split that record."
    )


class RecordFormat(abc.ABC):
    """Where the records of some files lie, and what they mean. Workers get a copy of it."""

    name: str  # of its folder in the cache
    version = 1  # of what `scan` finds
    # JSON of whatever else `scan` or `stored` depends on. Tokens are cached by the file alone, so
    # it may choose among a record's columns, but must not change their values.
    options: Any = None
    companions: Sequence[File] = ()  # for each file, another that it depends on
    may_be_compressed = True
    columns: Sequence[str] | None = None  # its examples' keys, if they can be chosen
    token_count: int | None = None  # if its examples are tokens
    settled_types: Any = None  # JSON of what `settle` decided, if the files differ in their types
    selection: Any = None  # JSON of which of a file's contents are its records, if that is chosen
    revisions: Sequence[Revision] = ()  # for each file, once it is settled; or none

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

    @abc.abstractmethod
    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Iterable[Span] | Spans:
        """The records in a file's contents, in order. It may add JSON-able data to `summary`."""

    @abc.abstractmethod
    def decode(self, record: Record) -> Any:
        """An example, whose arrays are new."""

    def decoder_of(self, columns: Sequence[str]) -> Callable[[Record], Any]:
        """One whose examples need only have `columns`, if there are any."""
        return self.decode

    def settle(self, summaries: Sequence[Summary]) -> None:  # noqa: B027
        """Decides what depends on all the files, such as columns, before any is decoded."""

    @property
    def tokens(self) -> StoredTokens | None:
        """A way to read any range of its tokens, if its examples are tokens."""
        return None

    def stored(self, record: Record) -> Any:
        """What a record holds, for a digest. It is called before `settle`."""
        return self.decode(record)

    def decode_all(self, records: Iterable[Record]) -> Examples:
        return Examples(_naming_errors(self, self.decode, record) for record in records)


class _RecordShard(RootShard):
    __slots__ = ()
    dataset: "RecordDataset"

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        format = self.dataset.format
        decode = format.decoder_of(columns)
        for record in _all_records(format, self.dataset.entries, self.number, is_kept=False):
            yield _naming_errors(format, decode, record)


class RecordDataset(Root):
    """Reads by range; or if any file is compressed, a whole file at a time."""

    shard_type = _RecordShard

    def __init__(self, format: RecordFormat) -> None:
        self.format = format
        files = format.files
        self.entries = entries = build(_recipe(format))
        counts = [summary["count"] for summary in entries.summaries]
        if not any(counts):
            raise SourceError(
                f"{files[0].name} has no records, and nor has any other file of this source. Check "
                f"paths."
            )
        format.settle(entries.summaries)

        options = [format.name, format.options, format.columns]
        if format.settled_types:
            options.append(format.settled_types)
        extents = [
            Extent(count, file.name, _key_of(format, number, options))
            for number, (file, count) in enumerate(zip(files, counts))
        ]
        self._blocks = _whole_files(format, entries)
        is_remote = entries.is_remote or any(file.is_remote for file in files)
        storage = Storage(
            files,
            remote_bytes=sum(file.size for file in files) if is_remote else 0,
            is_read_by_block=self._blocks is not None,
            blocking=None if self._blocks is None else "whole files",
        )
        super().__init__(extents, Schema(format.columns), storage)

    @functools.cached_property
    def blocks(self) -> BlockLayout | None:
        return None if self._blocks is None else BlockLayout(self._blocks, self._blocks.rows)

    @property
    def token_count(self) -> int | None:
        return self.format.token_count

    @property
    def tokens(self) -> StoredTokens | None:
        return self.format.tokens

    @property
    def identity(self) -> Identity:
        digest = digest_of(self.counts)
        if self.format.columns is not None:
            digest = digest_of([digest, sorted(self.format.columns)])
        digest = revised_digest(digest, self.format.revisions)
        return Identity(digest, lambda: digest_of([x["sample"] for x in self.entries.summaries]))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        return Deferred(self.format.decode_all, self.records(indices))

    def records(self, indices: np.ndarray) -> list[Record]:
        if self._blocks is not None:
            return self._blocks.items(indices)
        files = self.format.files
        shards, numbers = self.locate(indices)
        places = list(zip(shards.tolist(), numbers.tolist()))
        spans = _spans_at(self.entries, places)
        found = read_ranges([(files[f], s.start, s.size) for (f, _), s in zip(places, spans)])
        return [Record(*place, data, span.note) for place, span, data in zip(places, spans, found)]


def _key_of(format: RecordFormat, number: int, options: Any) -> Key:
    """The key of one file's examples."""
    stamp = format.files[number].stamp
    key = Key(stamp if format.selection is None else [stamp, format.selection], options)
    if format.revisions:
        key = revised_key(key, format.revisions[number])
    if format.companions:
        key = Key([key.values, format.companions[number].stamp], options, key.respelled)
    return key


def _naming_errors(format: RecordFormat, decode: Callable[[Record], Any], record: Record) -> Any:
    try:
        return decode(record)
    except SourceError:
        raise
    except Exception as error:
        raise BadRecordError(
            f"record {record.number} of {format.files[record.file].name} cannot be decoded "
            f"({summarise(error, most=300)}). Write or copy the file again."
        ) from error


# Reading through the index.


def _spans_at(entries: Entries, places: Sequence[tuple[int, int]]) -> list[Span]:
    """The index's rows for these files and records."""

    def read(rows: np.ndarray) -> list[Span]:
        wanted, own = [], [places[row] for row in rows.tolist()]
        for file, number in own:
            (entry, start), width = entries.table(file), entries.summaries[file]["width"]
            wanted.append((entry, start + number * width, width))
        found = zip(wanted, read_ranges(wanted), own)
        return [span_in(entry, at - n * width, row, n) for (entry, at, width), row, (_, n) in found]

    return entries.read_or_rebuild(read, [file for file, _ in places])


def _span_batches(entries: Entries, file: int) -> Iterator[Callable[..., list[Span]]]:
    """Functions that each read some of a file's index, and between them all of it."""
    count, width = (entries.summaries[file][key] for key in ("count", "width"))
    at_once = max(1, min(_SPANS_AT_ONCE, _INDEX_BYTES_AT_ONCE // width))

    def read(first: int, *_: object) -> list[Span]:
        entry, start = entries.table(file)
        rows = min(at_once, count - first)
        (data,) = entry.read([start + first * width], [rows * width])
        if width == ROW.size and len(data) == rows * width:  # no notes, so numpy can check them
            table = np.frombuffer(data, np.uint8).reshape(rows, width).copy()
            starts, sizes, is_damaged = spans_in(table, first + np.arange(rows))
            if not is_damaged.any():
                return list(map(Span, starts.tolist(), sizes.tolist()))
        return [
            span_in(entry, start, data[i * width : (i + 1) * width], first + i) for i in range(rows)
        ]

    return (functools.partial(read, first) for first in range(0, count, at_once))


def _all_records(
    format: RecordFormat, entries: Entries, file: int, *, is_kept: bool
) -> Iterator[Record]:
    batches = (entries.read_or_rebuild(read, [file]) for read in _span_batches(entries, file))
    with contents(format.files[file], format.may_be_compressed, is_kept=is_kept) as (stream, _):
        yield from _read_in_order(stream, file, enumerate(x for some in batches for x in some))
        while stream.read(1 << 16):  # a checksum is at the end
            pass


def _read_in_order(
    stream: BinaryIO, file: int, spans: Iterable[tuple[int, Span]]
) -> Iterator[Record]:
    for number, span in spans:
        stream.seek(span.start)
        yield Record(file, number, stream.read(span.size), span.note)


def _whole_files(format: RecordFormat, entries: Entries) -> BlockCache | None:
    if not any(summary["compressed"] for summary in entries.summaries):
        return None
    filled = {number: each for number, each in enumerate(entries.summaries) if each["count"]}
    counts = [each["count"] for each in filled.values()]
    sizes = [each["bytes"] + RECORD_OVERHEAD * each["count"] for each in filled.values()]
    load = functools.partial(_load, format, entries, list(filled))
    return BlockCache(format.files[0].name, counts, sizes, load)


def _load(format: RecordFormat, entries: Entries, files: list[int], block: int) -> tuple[Any, int]:
    records = list(_all_records(format, entries, files[block], is_kept=True))
    return records, sum(len(r.data) + len(r.note) + RECORD_OVERHEAD for r in records)


# Making the index.


def _recipe(format: RecordFormat) -> Recipe:
    return Recipe(
        Kind(format.name, format.version),
        keys_of(format.files, format.options, format.companions),
        functools.partial(_index, format),
        _verify,
        is_network_bound=format.files[0].is_remote,
    )


def _index(format: RecordFormat, number: int, job: Job) -> Contents:
    file, summary = format.files[number], Summary()
    with contents(file, format.may_be_compressed) as (stream, compressed):
        found = format.scan(number, stream, summary)
        spans = found if isinstance(found, Spans) else Spans.of(_bounded(found))
        for start in spans.starts[spans.sizes > MOST_RECORD_BYTES][:1]:
            raise too_large(file, f"at byte {start}")
        picked = [(i, spans.at(i)) for i in sampled_indices(len(spans.starts), 8).tolist()]
        if compressed:
            sampled = list(_read_in_order(stream, number, picked))
        else:
            read = file.read([s.start for _, s in picked], [s.size for _, s in picked])
            sampled = [Record(number, i, data, s.note) for (i, s), data in zip(picked, read)]
    # A lost entry comes back with the rows that it had, which other hosts may still be reading.
    width = (job.previous or {}).get("width") or spans.width()
    table, long_notes = spans.with_notes(width)
    summary |= {
        "count": len(spans.starts),
        "bytes": int(spans.sizes.sum()) + sum(map(len, spans.notes.values())),
        "compressed": compressed,
        "width": width,
        "sample": digest_of_examples(_naming_errors(format, format.stored, x) for x in sampled),
    }
    return summary | ({"long_notes": long_notes} if long_notes else {}), table


def _verify(entries: Entries, number: int) -> None:
    for read in _span_batches(entries, number):
        read()


def _bounded(spans: Iterable[Span]) -> Iterator[Span]:
    """Up to the first that is too large, which is then refused with no more reading."""
    for span in spans:
        yield span
        if span.size > MOST_RECORD_BYTES:
            return
