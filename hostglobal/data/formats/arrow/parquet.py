"""Parquet files, a row group at a time. pyarrow decodes them, from the bytes that we fetch.

A file ends with a *footer*, which lists its *row groups*. Each of those has a *chunk* of bytes for
each column, so a column that nobody wants is never fetched.

Beside what every `BlockFormat` notes, a file's summary has the size of its `footer`, the names of
its columns' `types`, and a digest of the `classes` that its labels stand for.
"""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hostglobal.base import arguments, settings
from hostglobal.base.errors import SourceError, suggest
from hostglobal.base.extras import require_for
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.data.formats.arrow import class_labels, named_dtypes
from hostglobal.data.formats.arrow.block_sizes import measured_size
from hostglobal.data.formats.arrow.by_block import BlockDataset, BlockFormat
from hostglobal.data.formats.arrow.common_types import (
    as_one_batch,
    common_types,
    filled,
    revision_of_types,
    type_changes,
    type_name,
)
from hostglobal.data.formats.arrow.errors import check_names, naming_errors
from hostglobal.data.formats.arrow.folder_columns import columns_in_path
from hostglobal.data.formats.arrow.footers import Overhead, metadata_of
from hostglobal.data.formats.arrow.int96 import far_columns
from hostglobal.data.formats.arrow.library import bytes_in, pa
from hostglobal.data.formats.arrow.values import JSON_TYPE, naming_columns, rows_for_digest
from hostglobal.data.formats.recognise import another_format
from hostglobal.data.formats.revisions import Revision
from hostglobal.io.cache.blocks import KEPT_SHARE
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage import spool
from hostglobal.io.storage.files import File, Paths, SeekableFile
from hostglobal.io.storage.listing import find

_MAGIC = b"PAR1"  # starts and ends a file
_ENCRYPTED_MAGIC = b"PARE"
_TAIL_BYTES = 8  # the size of the footer's metadata, and the magic bytes
_HEAD_BYTES = 512  # enough to recognise another format

# The rows that are decoded at once. They are fewer if so many would take over `_BATCH_BYTES`.
_DECODED_ROWS = 1024  # so that a row group which swells is stopped in time
_SAMPLED_ROWS = 8
_MEASURED_ROWS = 64
_BATCH_BYTES = 1 << 24

# The bytes that pyarrow asks for at once.
_WHOLE_CHUNKS = 0
_SMALL_READS = 1 << 14  # where only the first rows are wanted
_STREAMING_READS = 4 << 20

_FETCHED_TOGETHER = 16 << 20  # bytes of a remote file, when it is streamed

_BYTES_A_VALUE = {"BOOLEAN": 0, "INT64": 8, "DOUBLE": 8}  # any other type takes at least 4

Span = tuple[int, int]  # the start and the size of a chunk


def parquet(paths: Paths, *, columns: Sequence[str] | None = None) -> Dataset:
    """A source whose examples are the rows of Parquet files, as dicts by column.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs.
      columns: Those to read; all by default. No other is ever fetched.

    Raises:
      SourceError: A file is missing, damaged or encrypted, or the files' columns conflict.

    Example:
      >>> texts = hg.sources.parquet("data/docs/*.parquet", columns=["id", "score", "text"])
    """
    return BlockDataset(ParquetFormat(files_of(paths), arguments.names("columns", columns)))


def files_of(paths: Paths) -> list[File]:
    """The Parquet files that `paths` names."""
    return find(paths, r"\.(parquet|pq)$")


class ParquetFormat(BlockFormat):
    """Each row group is a block, whose id is its number in its file."""

    name = "parquet"
    describes_itself = True

    def __init__(self, files: Sequence[File], columns: list[str] | None) -> None:
        super().__init__(files)
        _library(files[0])  # a missing package shows at once, even with a warm cache
        self.wanted = columns
        self.options = columns
        self._overhead = Overhead()

    # What the cache keeps of a file.

    def scan(self, number: int) -> Summary:
        file = self.files[number]
        footer_size = _footer_size(spool.through(file))
        with naming_errors(file, "the footer"):
            metadata = metadata_of(file, footer_size)
            schema = metadata.schema.to_arrow_schema()
        types = self._wanted_types(file, schema)
        columns = list(types)
        _check_not_encrypted(file, footer_size, metadata, columns)

        groups = []
        for group in range(metadata.num_row_groups):
            rows = metadata.row_group(group).num_rows
            if rows:
                groups.append([group, rows, _least_size(_chunks(metadata, group, columns))])

        sample = None
        if groups:
            first_group, _, size = groups[0]
            sample = _digest_of_first_rows(file, metadata, first_group, size, columns)

        class_names = class_labels.class_names_in(schema, self.wanted)
        return {
            "footer": footer_size,
            "types": types,
            "groups": groups,
            "sample": sample,
            "classes": class_labels.digest_of_classes(class_names),
        }

    def _wanted_types(self, file: File, schema: Any) -> dict[str, str]:
        """The name of the type of each wanted column that a file has. Folders may give others."""
        check_names(file, schema.names, self.wanted)
        types = {field.name: type_name(field.type) for field in schema}
        if not self.wanted:
            return types
        for name in self.wanted:
            if name not in types and name not in columns_in_path(file):
                raise SourceError(f"{file.name} has no column {name!r}. {suggest(name, types)}")
        return {name: types[name] for name in self.wanted if name in types}

    def measure(self, number: int, summary: Summary, group: int, rows: int, size: int) -> int:
        file = self.files[number]
        with naming_errors(file, "the footer"):
            metadata = metadata_of(file, summary["footer"])
            reader = _reader(spool.through(file), metadata, _SMALL_READS)
            types = {field.name: str(field.type) for field in reader.schema_arrow}

        # Categories stay a dictionary in memory, and so do not swell.
        columns = [name for name in summary["types"] if "dictionary<" not in types[name]]
        if not columns:
            return size

        at_once = _rows_at_once(_MEASURED_ROWS, rows, size)
        try:
            batches = reader.iter_batches(at_once, [group], columns, use_threads=False)
            return measured_size(batches, rows, size)
        except SourceError:
            raise
        except Exception:  # damage is reported if that row group is ever read
            return size

    # What depends on all the files.

    def choices(self) -> dict[str, Any]:
        return class_labels.name_of_each_class(self._summaries, self.wanted, self._schema_of)

    def settle(self, summaries: Sequence[Summary]) -> None:
        self._summaries = summaries
        class_labels.refuse_different_classes(self.files, summaries, self.wanted, self._schema_of)

        # One file stands for all whose types have the same names, so only its footer is fetched.
        stand_ins = _stand_ins(summaries)
        distinct = [number for number in dict.fromkeys(stand_ins) if number is not None]
        self.columns = list(summaries[distinct[0]]["types"])
        self._common: dict[str, Any] = {}
        if len(distinct) > 1:
            types = {number: self._types_in(number) for number in distinct}
            self._common = common_types([(self.files[n].name, types[n]) for n in distinct])
            self.columns = list(self._common)
            self.settled_types = {name: str(kind) for name, kind in self._common.items()}
            changes: dict[int | None, Any] = {
                number: type_changes(types[number], self._common) for number in distinct
            }
            self.type_changes = [changes.get(stand_in) for stand_in in stand_ins]

        revisions: dict[int | None, Revision] = {None: Revision()}
        revisions.update((number, self._revision_of(number)) for number in distinct)
        self.revisions = [revisions[stand_in] for stand_in in stand_ins]

    def _revision_of(self, number: int) -> Revision:
        # The names of the types mostly show that nothing is revised, which saves fetching a footer.
        names = self._summaries[number]["types"].values()
        if not any("struct<" in name or JSON_TYPE in name for name in names):
            return Revision()
        return revision_of_types(self._types_in(number), self._common)

    def _schema_of(self, number: int) -> Any:
        """The Arrow schema of all of a file's columns."""
        file = self.files[number]
        with naming_errors(file, "the footer"):
            metadata = metadata_of(file, self._summaries[number]["footer"])
            return _reader(file, metadata, _WHOLE_CHUNKS).schema_arrow

    def _types_in(self, number: int) -> dict[str, Any]:
        """The Arrow type of each of a file's wanted columns."""
        wanted = self._summaries[number]["types"]
        return {field.name: field.type for field in self._schema_of(number) if field.name in wanted}

    # Reading.

    def load(self, number: int, group: int, rows: int) -> Any:
        file = self.files[number]
        with naming_errors(file, f"row group {group}"):
            batch = as_one_batch(self._decode(number, group, rows))
            pa.default_memory_pool().release_unused()  # it would keep more than the blocks
            if len(batch) != rows:
                raise ValueError(f"it has {len(batch)} rows, and not {rows}")
        return filled(batch.select(self.columns).replace_schema_metadata(), self._common)

    def _decode(self, number: int, group: int, rows: int) -> list[Any]:
        """Fetches a row group, and decodes it to record batches. Its raw bytes are then freed."""
        file = self.files[number]
        footer_size = self._summaries[number]["footer"]
        metadata = metadata_of(file, footer_size)
        row_group = _RowGroup(file, metadata, group, self.columns)
        spans = list(map(_span, row_group.chunks))

        # With all columns, one reading of the footer is only part of reading the file.
        footer_share = 0 if self.wanted is None else footer_size // metadata.num_row_groups
        self._overhead.count(file, sum(size for _, size in spans), footer_share)

        # All the chunks are requested together, where pyarrow would ask for one after another.
        fetched = {}
        if spans:
            starts, sizes = zip(*spans)
            fetched = dict(zip(spans, spool.if_in_pass(file).read(starts, sizes)))

        groups, _, group_sizes = self.tables[number].of_file(number)
        expected_size = int(group_sizes[groups.searchsorted(group)])
        at_once = _rows_at_once(_DECODED_ROWS, rows, expected_size)
        most_bytes = settings.memory() * KEPT_SHARE
        batches = []
        decoded_bytes = 0
        for batch in row_group.batches(at_once, _WHOLE_CHUNKS, fetched):
            batches.append(batch)
            decoded_bytes += bytes_in(batch)
            if decoded_bytes > most_bytes:
                raise SourceError(
                    f"row group {group} of {file.name} decodes to more than {most_bytes:,.0f} "
                    "bytes. Name fewer columns, write smaller row groups, or raise "
                    f"{settings.name_of('memory')}."
                )
        return batches

    def stream(self, number: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        file = self.files[number]
        footer_size = self._summaries[number]["footer"]
        known = [name for name in columns if name in self.columns] or list(self.columns)
        groups, row_counts, sizes = self.tables[number].of_file(number)
        unfetched = collections.deque(groups.tolist() if file.is_remote else ())
        for group, row_count, size in zip(groups.tolist(), row_counts.tolist(), sizes.tolist()):
            with naming_errors(file, f"row group {group}"):
                metadata = metadata_of(file, footer_size)
                if unfetched and unfetched[0] == group:
                    _fetch_next_groups(file, metadata, unfetched, known)
                row_group = _RowGroup(spool.through(file), metadata, group, known)
                # The size is that of all the columns. Without text or bytes, ours is known better.
                if all(chunk.physical_type != "BYTE_ARRAY" for chunk in row_group.chunks):
                    size = _least_size(row_group.chunks)
                at_once = _rows_at_once(rows, row_count, size)
                for batch in row_group.batches(at_once, _STREAMING_READS):
                    yield filled(as_one_batch([batch]), self._common)


def _fetch_next_groups(
    file: File, metadata: Any, groups: collections.deque[int], columns: Sequence[str]
) -> None:
    """Takes some of `groups` from the left, and fetches their chunks into the file's spool.

    pyarrow would wait for one request after another. Of a large chunk, only the start is fetched.
    """
    spans: list[Span] = []
    total = 0
    while groups and total < _FETCHED_TOGETHER:
        for start, size in map(_span, _chunks(metadata, groups.popleft(), columns)):
            spans.append((start, min(size, _STREAMING_READS)))
            total += min(size, _STREAMING_READS)
    spool.fetch_together(file, spans)


def _stand_ins(summaries: Sequence[Summary]) -> list[int | None]:
    """For each file, the number of the first whose types have the same names; None if no rows."""
    first_by_types: dict[frozenset[Any], int] = {}
    stand_ins: list[int | None] = []
    types = None
    stand_in = None
    for number, summary in enumerate(summaries):
        if not summary["groups"]:
            stand_ins.append(None)
            continue
        if summary["types"] != types:  # mostly they are those of the file before
            types = summary["types"]
            stand_in = first_by_types.setdefault(frozenset(types.items()), number)
        stand_ins.append(stand_in)

        # The types are most of a summary's memory, so files that have them in one order share them.
        if types is not None and list(summary["types"]) == list(types):
            summary["types"] = types
    return stand_ins


class _RowGroup:
    """Some columns of one row group."""

    def __init__(self, file: File, metadata: Any, group: int, columns: Sequence[str]) -> None:
        self._file = file
        self._metadata = metadata
        self._group = group
        self._columns = columns
        self.chunks = _chunks(metadata, group, columns)

    def batches(
        self, rows: int, buffer_size: int, fetched: Mapping[Span, bytes] | None = None
    ) -> Iterator[Any]:
        """Decodes it, so many rows at a time. The other arguments are as for `_reader`."""
        open_reader = functools.partial(_reader, self._file, self._metadata, buffer_size, fetched)

        def decode(columns: Sequence[str], int96_unit: str) -> Any:
            reader = open_reader(int96_unit)
            return reader.iter_batches(rows, [self._group], columns, use_threads=False)

        # Spark's timestamps are read in nanoseconds, but those cannot hold far dates. Columns that
        # have one are decoded a second time, in microseconds.
        far_names = []
        if any(chunk.physical_type == "INT96" for chunk in self.chunks):
            far = far_columns(open_reader, self._group, self._columns, self._file.name)
            far_names = sorted(far)
        far_batches = decode(far_names, "us") if far_names else None

        for batch in decode(self._columns, "ns"):
            if far_batches is not None:
                far_batch = next(far_batches)
                for name in far_names:
                    place = batch.schema.get_field_index(name)
                    batch = batch.set_column(place, name, far_batch.column(name))
            yield named_dtypes.restored(batch)


def _library(file: File) -> Any:
    return require_for(file.name, "pyarrow.parquet", extra="parquet")


def _reader(
    file: File,
    metadata: Any,
    buffer_size: int,
    fetched: Mapping[Span, bytes] | None = None,
    int96_unit: str = "ns",
) -> Any:
    """Opens a file with pyarrow.

    Args:
      file: The file.
      metadata: Its footer, so that pyarrow does not fetch that again.
      buffer_size: The bytes that pyarrow asks for at a time, or 0 for a whole chunk.
      fetched: Chunks that have been read already.
      int96_unit: The unit for Spark's timestamps.
    """
    # A column has the type that `scan` noted, so JSON is text unless Arrow's schema says so.
    # Before version 21, pyarrow always reads it that way, and has no such option.
    has_option = pa.cpp_version_info.major >= 21
    options = {"arrow_extensions_enabled": False} if has_option else {}
    return _library(file).ParquetFile(
        SeekableFile(file, fetched),
        metadata=metadata,
        buffer_size=buffer_size,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
        **options,
    )


def _rows_at_once(most: int, rows: int, size: int) -> int:
    """How many rows to decode at once, of a row group with so many `rows` and bytes."""
    return max(1, min(most, _BATCH_BYTES * rows // max(size, 1)))


def _chunks(metadata: Any, group: int, columns: Sequence[str]) -> list[Any]:
    """The metadata of the chunks of some columns. A nested column has a chunk for each leaf.

    It touches no others, since pyarrow aborts the process at one that is encrypted.
    """
    prefixes = tuple(f"{name}." for name in columns)
    row_group = metadata.row_group(group)
    chunks = []
    for leaf in range(row_group.num_columns):
        if f"{metadata.schema.column(leaf).path}.".startswith(prefixes):
            chunks.append(row_group.column(leaf))
    return chunks


def _span(chunk: Any) -> Span:
    # A chunk starts with its dictionary, if it has one.
    offsets = (chunk.data_page_offset, chunk.dictionary_page_offset)
    return min(offset for offset in offsets if offset), chunk.total_compressed_size


def _least_size(chunks: Sequence[Any]) -> int:
    """The least that some chunks decode to. A dictionary of long strings hides much more."""
    size = 0
    for chunk in chunks:
        width = _BYTES_A_VALUE.get(chunk.physical_type, 4)
        size += max(chunk.total_uncompressed_size, chunk.num_values * width)
    return size


# Scanning a file.


def _footer_size(file: File) -> int:
    """The bytes of a file's footer, with its tail. It raises unless the file is whole Parquet."""
    head, tail = file.read([0, max(0, file.size - _TAIL_BYTES)], [_HEAD_BYTES, _TAIL_BYTES])
    if head.startswith(_ENCRYPTED_MAGIC):
        raise SourceError(f"{file.name} is encrypted. Write a copy that is not.")
    if not head.startswith(_MAGIC):
        raise another_format(file.name, head, "Parquet")

    size = int.from_bytes(tail[:4], "little") + _TAIL_BYTES
    if tail[4:] != _MAGIC or size > file.size:
        raise SourceError(f"{file.name} is cut short: it has no footer. Write or copy it again.")
    return size


def _check_not_encrypted(
    file: File, footer_size: int, metadata: Any, columns: Sequence[str]
) -> None:
    """Raises if some of these columns are encrypted, though the footer is not."""
    # A footer is longer than its metadata only if it is signed, because of encrypted columns.
    is_signed = footer_size > metadata.serialized_size + _TAIL_BYTES
    if not is_signed or not metadata.num_rows:
        return

    def is_encrypted(name: str) -> bool:
        try:
            reader = _reader(file, metadata, _SMALL_READS)
            next(reader.iter_batches(1, None, [name], use_threads=False))
        except OSError as error:
            return "crypt" in str(error)
        return False

    encrypted = list(filter(is_encrypted, columns))
    if encrypted:
        plain = [name for name in columns if name not in encrypted]
        raise SourceError(
            f"the columns {encrypted} of {file.name} are encrypted. Read only the others, with "
            f"columns={plain or '[...]'}."
        )


def _digest_of_first_rows(
    file: File, metadata: Any, group: int, size: int, columns: Sequence[str]
) -> str:
    """A digest of the first few rows of a row group, which has so many bytes."""
    with naming_errors(file, f"row group {group}"):
        if file.is_remote:  # pyarrow starts on each chunk in turn
            spans = map(_span, _chunks(metadata, group, columns))
            spool.fetch_together(file, [(start, min(size, _SMALL_READS)) for start, size in spans])
        reader = _reader(spool.through(file), metadata, _SMALL_READS)
        batch = next(reader.iter_batches(_SAMPLED_ROWS, [group], columns, use_threads=False))

    # A row may be huge, so each copy of it goes once the next is made.
    del reader
    _release_if_large(size)
    examples = naming_columns(rows_for_digest, as_one_batch([batch]), file)
    del batch
    _release_if_large(size)
    return digest_of_examples(examples)


def _release_if_large(size: int) -> None:
    if size > _BATCH_BYTES:
        pa.default_memory_pool().release_unused()
