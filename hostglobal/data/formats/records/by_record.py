"""Formats whose files are records, which an index in the cache lets us read one by one.

A format is a `RecordFormat`, and has two jobs. `scan` goes through a file once, and finds the
`Span` of each record. `decode` turns a `Record` into an example.

`RecordDataset` does the rest for every such format. It keeps each file's spans in the cache, as
the *record index* (io/cache/index.py), and fetches a record by reading its row there and then its
bytes. A compressed file cannot be read by range, so it is decompressed whole, as one block.

Files go by their numbers here, since a format is sent to workers without its dataset.
"""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import BadRecordError, NothingKeptError, SourceError, summarise
from hostglobal.base.progress import show_sign_of_life
from hostglobal.data.dataset import BlockLayout, Schema, Storage
from hostglobal.data.examples.columns import Column, column_in_pieces, columns_in, inside_len
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.revisions import Revision, options_by_file, revised_digest, revised_key
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root, RootShard
from hostglobal.data.stored_tokens import StoredTokens
from hostglobal.io.cache import preparation
from hostglobal.io.cache.blocks import BlockCache
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe, Summary
from hostglobal.io.cache.index import ROW, Span, Spans, span_in, spans_in
from hostglobal.io.storage import spool
from hostglobal.io.storage.compression import contents
from hostglobal.io.storage.files import File
from hostglobal.io.storage.ranges import read_ranges

MOST_RECORD_BYTES = 1 << 28
RECORD_OVERHEAD = 200  # the bytes that a record takes in memory, beyond its data
_SAMPLED_RECORDS = 8  # of each file, for the content digest
_SPANS_AT_ONCE = 1 << 14
_INDEX_BYTES_AT_ONCE = 1 << 23
_SKIPPED_AT_ONCE = 1 << 16

Value = TypeVar("Value")


class Record(NamedTuple):
    """The bytes of one `Span`, and where they come from."""

    file: int  # its number among the format's `files`
    number: int  # within that file
    data: bytes
    note: bytes  # whatever `scan` put in the span


def too_large(file: File, where: str) -> SourceError:
    """The error for a record of more than `MOST_RECORD_BYTES`."""
    return SourceError(
        f"{file.name} has a record of more than 256 MiB, {where}. It is damaged or of another "
        "format; if not, split that record."
    )


class RecordFormat(abc.ABC):
    """Where the records of some files lie, and what they mean. Workers get a copy of it.

    A subclass needs only `name`, `scan` and `decode`.

    Attributes:
      name: That of its folder in the cache.
      version: Of the index. Raising it scans every file again, but keeps what was made from them.
      options: JSON of whatever else `scan` or `decode` depends on. With other options, a file is
        scanned again, and its tokens and views are made again.
      describes_itself: Whether a file has the same values however it is opened. Its tokens are
        then cached by the file alone, and outlast a change of `options` or of `columns`.
      has_columns: For such a format, False if its examples are bare bytes, as they are not with
        other `options`.
      selection: For such a format, JSON of which of a file's contents the user takes as records.
      companions: For each file, another that it depends on; or none.
      may_be_compressed: False if its own bytes could be mistaken for compression.
      columns: Its examples' keys, if they can be chosen.
      token_count: Of all its files, if its examples are tokens.
      settled_types: JSON of what `settle` decided, if the files differ in their types.
      type_changes: For each file, JSON of how the settled types change its values; or none.
      revisions: For each file, how its values differ from those of release 0.1; or none.
    """

    name: str
    version = 1
    options: Any = None
    describes_itself = False
    has_columns = True
    selection: Any = None
    companions: Sequence[File] = ()
    may_be_compressed = True

    # `settle` may set these.
    columns: Sequence[str] | None = None
    token_count: int | None = None
    settled_types: Any = None
    type_changes: Sequence[Any] = ()
    revisions: Sequence[Revision] = ()

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files

    @abc.abstractmethod
    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Iterable[Span] | Spans:
        """Finds the records of one file, in order.

        Args:
          number: The file's, among `files`.
          stream: Its contents, decompressed.
          summary: For any JSON about the file that the cache should keep, and hand to `settle`.
        """

    @abc.abstractmethod
    def decode(self, record: Record) -> Any:
        """Makes an example of a record. Its arrays must be new, since the caller may edit them."""

    def decoder_of(self, columns: Sequence[str]) -> Callable[[Record], Any]:
        """A `decode` whose examples need only have `columns`, if there are any."""
        return self.decode

    def scanned_examples(self, number: int, columns: Sequence[str]) -> Iterator[Any] | None:
        """A file's examples in order, as `decoder_of` gives them, if `scan` has kept its work."""
        return None

    def settle(self, summaries: Sequence[Summary]) -> None:  # noqa: B027
        """Decides what depends on all the files, such as columns, before any is decoded."""

    def stored(self, record: Record) -> Any:
        """What a record holds, for a digest. It is called before `settle`."""
        return self.decode(record)

    @property
    def tokens(self) -> StoredTokens | None:
        """A way to read any range of its tokens, if its examples are tokens."""
        return None

    def decode_all(self, records: Iterable[Record]) -> Examples:
        return Examples(_decode_or_name(self, self.decode, record) for record in records)


def _decode_or_name(format: RecordFormat, decode: Callable[[Record], Any], record: Record) -> Any:
    """Decodes a record. Whatever goes wrong becomes an error that names its file and its number."""
    try:
        return decode(record)
    except SourceError:
        raise
    except Exception as error:
        raise undecodable(format.files[record.file], record.number, error) from error


def undecodable(file: File, number: int, error: Exception) -> BadRecordError:
    """The error for the record of that number, whose decoding has raised `error`."""
    return BadRecordError(
        f"record {number} of {file.name} cannot be decoded ({summarise(error, most=300)}). Write "
        "or copy the file again."
    )


class _RecordShard(RootShard):
    __slots__ = ()
    dataset: "RecordDataset"

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        format = self.dataset.format
        examples = format.scanned_examples(self.number, columns)
        if examples is not None:
            return examples
        decode = functools.partial(_decode_or_name, format, format.decoder_of(columns))
        return map(decode, self.dataset.index.records_of_file(self.number, is_kept=False))

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        return columns_in(self._stream_with(names), names)

    def stream_column(self, name: str) -> Iterator[Column]:
        return column_in_pieces(self._stream_with([name]), name)

    def _stream_with(self, names: Sequence[str]) -> Iterator[Any]:
        """Its examples, with at least the keys that these columns need."""
        # A nested name may be absent, and its error then suggests others from whole examples.
        known = self.dataset.schema.columns or ()
        keys = [name if name in known else inside_len(name) or name for name in names]
        are_all_known = all(key in known for key in keys)
        return self.stream(keys if are_all_known else ())


class RecordDataset(Root):
    """The records of a format's files. Making it indexes those files that the cache lacks.

    It reads by range; or, if any file is compressed, a whole file at a time.
    """

    shard_type = _RecordShard

    def __init__(self, format: RecordFormat) -> None:
        files = format.files
        self._spool = spool.Spool(files)
        entries = build(_recipe(format))
        counts = [summary["count"] for summary in entries.summaries]
        if not any(counts):
            raise NothingKeptError(
                f"{files[0].name} has no records, and nor has any other file of this source. Check "
                "paths."
            )
        format.settle(entries.summaries)

        self.format = format
        self.index = _RecordIndex(format, entries)
        self._summaries = entries.summaries
        self._whole_files = None
        if any(summary["compressed"] for summary in entries.summaries):
            self._whole_files = self.index.files_as_blocks()

        extents = [
            Extent(count, file.name, key)
            for count, file, key in zip(counts, files, _shard_keys(format))
        ]
        is_remote = entries.is_remote or any(file.is_remote for file in files)
        is_read_by_block = self._whole_files is not None
        storage = Storage(
            files,
            remote_bytes=sum(file.size for file in files) if is_remote else 0,
            is_read_by_block=is_read_by_block,
            blocking="whole files" if is_read_by_block else None,
        )
        super().__init__(extents, Schema(format.columns), storage)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        return Deferred(self.format.decode_all, self.records(indices))

    def records(self, indices: np.ndarray) -> list[Record]:
        """Reads the records at some indices, without decoding them."""
        if self._whole_files is not None:
            return self._whole_files.items(indices)
        file_numbers, record_numbers = self.locate(indices)
        return self.index.records_at(file_numbers.tolist(), record_numbers.tolist())

    @functools.cached_property
    def blocks(self) -> BlockLayout | None:
        if self._whole_files is None:
            return None
        return BlockLayout(self._whole_files, self._whole_files.rows)

    @property
    def token_count(self) -> int | None:
        return self.format.token_count

    @property
    def tokens(self) -> StoredTokens | None:
        return self.format.tokens

    @property
    def identity(self) -> Identity:
        return Identity(self._metadata_digest, lambda: self._content_digest)

    @functools.cached_property
    def _metadata_digest(self) -> str:
        digest = digest_of(self.counts)
        if self.format.columns is not None:
            digest = digest_of([digest, sorted(self.format.columns)])
        return revised_digest(digest, self.format.revisions)

    @functools.cached_property
    def _content_digest(self) -> str:
        return digest_of([summary["sample"] for summary in self._summaries])


def _shard_keys(format: RecordFormat) -> Iterator[Key]:
    """The key of each file's examples, once the format is settled."""
    options_of_files = options_by_file(format, [format.name, format.options, format.columns])
    for number, (file, options) in enumerate(zip(format.files, options_of_files)):
        values: Any = file.stamp
        if not format.describes_itself:
            values = [file.stamp, options]
        elif format.selection is not None:
            values = [file.stamp, format.selection]
        key = Key(values, options, has_columns=format.has_columns)
        if format.revisions:
            key = revised_key(key, format.revisions[number])
        if format.companions:
            key = Key([key.values, format.companions[number].stamp], options, key.respelled)
        yield key


# Reading through the index.


class _RecordIndex:
    """Reads a format's records, by the spans that the cache has. A lost entry is built again."""

    def __init__(self, format: RecordFormat, entries: Entries) -> None:
        self._format = format
        self._entries = entries

    def records_at(self, file_numbers: list[int], record_numbers: list[int]) -> list[Record]:
        """Reads any records of plain files, in two rounds: all their rows, and all their bytes."""
        files = {file: spool.if_in_pass(self._format.files[file]) for file in set(file_numbers)}
        places = list(zip(file_numbers, record_numbers))

        def read_spans(rows: np.ndarray) -> list[Span]:
            return self._spans_at([places[row] for row in rows.tolist()])

        spans = self._entries.read_or_rebuild(read_spans, file_numbers)
        ranges = [(files[file], span.start, span.size) for file, span in zip(file_numbers, spans)]
        return [
            Record(file, number, data, span.note)
            for (file, number), span, data in zip(places, spans, read_ranges(ranges))
        ]

    def _spans_at(self, places: list[tuple[int, int]]) -> list[Span]:
        """Reads the span for each pair of a file's number and a record's."""
        entries = self._entries
        ranges = []
        lookups = []
        for file, number in places:
            entry, table_start = entries.table(file)
            width = entries.summaries[file]["width"]
            ranges.append((entry, table_start + number * width, width))
            lookups.append((entry, table_start, number))

        return [
            span_in(entry, table_start, row, number)
            for (entry, table_start, number), row in zip(lookups, read_ranges(ranges))
        ]

    def records_of_file(self, file: int, *, is_kept: bool) -> Iterator[Record]:
        """Reads all of a file's records in order. `is_kept` says that the caller holds them all."""
        format = self._format
        with contents(format.files[file], format.may_be_compressed, is_kept=is_kept) as (stream, _):
            yield from _read_in_order(stream, file, enumerate(self._spans_of_file(file)))

            # A compressed file's checksum is checked only when its end is reached.
            while stream.read(_SKIPPED_AT_ONCE):
                pass

    def _spans_of_file(self, file: int) -> Iterator[Span]:
        for numbers in _batches_of_rows(self._entries.summaries[file]):
            read = functools.partial(_read_spans, self._entries, file, numbers)
            yield from _read_one_entry(self._entries, file, read)

    def files_as_blocks(self) -> BlockCache:
        """A cache in memory, in which each file that has records is one block."""
        file_of_block = []
        counts = []
        sizes = []
        for file, summary in enumerate(self._entries.summaries):
            if summary["count"]:
                file_of_block.append(file)
                counts.append(summary["count"])
                sizes.append(summary["bytes"] + RECORD_OVERHEAD * summary["count"])
        load = functools.partial(self._load_block, file_of_block)
        return BlockCache(self._format.files[0].name, counts, sizes, load)

    def _load_block(self, file_of_block: list[int], block: int) -> tuple[list[Record], int]:
        """Reads a block's records, and says how much memory they take."""
        records = list(self.records_of_file(file_of_block[block], is_kept=True))
        size = sum(len(record.data) + len(record.note) + RECORD_OVERHEAD for record in records)
        return records, size


def _read_one_entry(entries: Entries, file: int, read: Callable[[], Value]) -> Value:
    """Calls a function that reads a file's entry. If that is lost, builds it and calls again."""
    return entries.read_or_rebuild(lambda _: read(), [file])


def _batches_of_rows(summary: Summary) -> Iterator[range]:
    """The numbers of a file's records, in batches whose rows of the index take little memory."""
    count = summary["count"]
    at_once = max(1, min(_SPANS_AT_ONCE, _INDEX_BYTES_AT_ONCE // summary["width"]))
    for first in range(0, count, at_once):
        yield range(first, min(first + at_once, count))


def _read_spans(entries: Entries, file: int, numbers: range) -> list[Span]:
    """Reads and checks the spans of some consecutive records."""
    width = entries.summaries[file]["width"]
    if width == ROW.size:
        starts, sizes = _read_rows_without_notes(entries, file, numbers)
        return list(map(Span, starts.tolist(), sizes.tolist()))

    entry, table_start = entries.table(file)
    (rows,) = entry.read([table_start + numbers.start * width], [len(numbers) * width])
    return [
        span_in(entry, table_start, rows[i * width : (i + 1) * width], number)
        for i, number in enumerate(numbers)
    ]


def _read_rows_without_notes(
    entries: Entries, file: int, numbers: range
) -> tuple[np.ndarray, np.ndarray]:
    """Reads the starts and sizes of some consecutive records. numpy checks them all at once."""
    entry, table_start = entries.table(file)
    (data,) = entry.read([table_start + numbers.start * ROW.size], [len(numbers) * ROW.size])

    # A row that has been cut off becomes zeros, and fails its checksum like any other damage.
    rows = np.zeros(len(numbers) * ROW.size, np.uint8)
    rows[: len(data)] = np.frombuffer(data, np.uint8)
    row_numbers = np.arange(numbers.start, numbers.stop)
    starts, sizes, is_damaged = spans_in(rows.reshape(-1, ROW.size), row_numbers)
    if is_damaged.any():
        raise entry.changed(f"row {numbers[is_damaged.argmax()]} of its index fails its checksum")
    return starts, sizes


def _read_in_order(
    stream: BinaryIO, file: int, numbered_spans: Iterable[tuple[int, Span]]
) -> Iterator[Record]:
    for number, span in numbered_spans:
        stream.seek(span.start)
        yield Record(file, number, stream.read(span.size), span.note)


def record_starts(format: RecordFormat) -> np.ndarray | None:
    """Where each record starts in a format's only file, or None if that file is compressed.

    It is for a dataset that knows its counts already, and indexes each file when it first reads
    it. The entry is the one that a `RecordDataset` would use. Its spans must have no notes.
    """
    entries = Entries(_recipe(format))
    entry = entries.look(0)
    if entry is None:
        (name,) = entries.names
        problem = f"{entries.store.place(name)} is missing or damaged."
        preparation.refuse_if_checking(preparation.current(), problem)  # before a lock is made
        with entries.store.locked(name):
            entry = entries.look(0)  # which another thread or host may have built by now
            if entry is None:
                entry = entries.build(0, previous=None, problem=problem)
    entries.put(0, entry)

    if entry.summary["compressed"]:
        return None
    read = functools.partial(_read_rows_without_notes, entries, 0, range(entry.summary["count"]))
    starts, _ = _read_one_entry(entries, 0, read)
    return starts


# Making the index.


def _recipe(format: RecordFormat) -> Recipe:
    return Recipe(
        kind=Kind(format.name, format.version),
        keys=keys_of(format.files, format.options, format.companions),
        make=functools.partial(_index, format),
        verify=_verify,
        is_network_bound=format.files[0].is_remote,
    )


def _index(format: RecordFormat, number: int, job: Job) -> Contents:
    """Scans one file, and gives the summary and the table of its entry."""
    file = format.files[number]
    summary = Summary()
    with contents(file, format.may_be_compressed) as (stream, is_compressed):
        spans = _checked_spans(file, format.scan(number, stream, summary))
        count = len(spans.starts)

        # The digest of a few records goes in the summary, so that a warm start reads no data.
        sampled_numbers = sampled_indices(count, _SAMPLED_RECORDS).tolist()
        sampled_spans = [(i, spans.at(i)) for i in sampled_numbers]
        if is_compressed:
            sample = list(_read_in_order(stream, number, sampled_spans))
        else:
            sample = _read_by_range(spool.through(file), number, sampled_spans)
    stored_values = (_decode_or_name(format, format.stored, record) for record in sample)

    # A lost entry comes back with the rows that it had, which other hosts may still be reading.
    previous = job.previous or {}
    width = previous.get("width") or spans.width()
    table, long_notes = spans.with_notes(width)

    summary |= {
        "count": count,
        "bytes": int(spans.sizes.sum()) + sum(map(len, spans.notes.values())),
        "compressed": is_compressed,
        "width": width,
        "sample": digest_of_examples(stored_values),
    }
    if long_notes:
        summary["long_notes"] = long_notes
    return summary, table


def _checked_spans(file: File, scanned: Iterable[Span] | Spans) -> Spans:
    """Gathers what `scan` gives, and refuses a record that is too large."""
    spans = scanned if isinstance(scanned, Spans) else Spans.of(_up_to_one_too_large(scanned))
    is_too_large = spans.sizes > MOST_RECORD_BYTES
    if is_too_large.any():
        raise too_large(file, f"at byte {spans.starts[is_too_large.argmax()]}")
    return spans


def _up_to_one_too_large(spans: Iterable[Span]) -> Iterator[Span]:
    """Ends a scan at the first span that will be refused, so that no more of the file is read."""
    for span in spans:
        yield span
        if span.size > MOST_RECORD_BYTES:
            return
        show_sign_of_life()


def _read_by_range(
    file: File, file_number: int, numbered_spans: Sequence[tuple[int, Span]]
) -> list[Record]:
    starts = [span.start for _, span in numbered_spans]
    sizes = [span.size for _, span in numbered_spans]
    return [
        Record(file_number, number, data, span.note)
        for (number, span), data in zip(numbered_spans, file.read(starts, sizes))
    ]


def _verify(entries: Entries, file: int) -> None:
    """Reads all of a file's index, since reading a row checks it."""
    for numbers in _batches_of_rows(entries.summaries[file]):
        _read_spans(entries, file, numbers)
