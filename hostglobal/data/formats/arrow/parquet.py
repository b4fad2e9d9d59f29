"""Parquet files, a row group at a time. pyarrow decodes them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hostglobal.base import arguments, settings
from hostglobal.base.errors import SourceError, suggest
from hostglobal.base.extras import require, require_for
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
    type_name,
)
from hostglobal.data.formats.arrow.errors import check_names, naming_errors
from hostglobal.data.formats.arrow.folder_columns import columns_in_path
from hostglobal.data.formats.arrow.footers import Overhead, metadata_of
from hostglobal.data.formats.arrow.int96 import far_columns
from hostglobal.data.formats.arrow.values import JSON_TYPE, naming_columns, rows_for_digest
from hostglobal.data.formats.recognise import another_format
from hostglobal.data.formats.revisions import Revision
from hostglobal.io.cache.blocks import KEPT_SHARE
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.files import File, Paths, SeekableFile
from hostglobal.io.storage.listing import find

_DECODED_ROWS = 1024  # at once, so that a row group which swells is stopped in time
_SAMPLED_ROWS, _MEASURED_ROWS = 8, 64
_STREAMED_AT_ONCE = 4 << 20
_BATCH_BYTES = 1 << 24  # fewer rows than those are decoded at once if they are large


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
    return find(paths, r"\.(parquet|pq)$")


class ParquetFormat(BlockFormat):
    name, describes_itself = "parquet", True

    def __init__(self, files: Sequence[File], columns: list[str] | None) -> None:
        super().__init__(files)
        _library(files[0])
        self.wanted = self.options = columns
        self._overhead = Overhead()

    def measure(self, number: int, summary: Summary, group: int, rows: int, size: int) -> int:
        file = self.files[number]
        with naming_errors(file, "the footer"):
            reader = _reader(file, metadata_of(file, summary["footer"]), 1 << 14)
            # Categories stay a dictionary in memory.
            plain = {x.name for x in reader.schema_arrow if "dictionary<" not in str(x.type)}
        if not (columns := [name for name in summary["types"] if name in plain]):
            return size
        at_once = _rows_at_once(_MEASURED_ROWS, rows, size)
        try:
            batches = reader.iter_batches(at_once, [group], columns, use_threads=False)
            return measured_size(batches, rows, size)
        except SourceError:
            raise
        except Exception:  # damage is reported if that row group is ever read
            return size

    def settle(self, summaries: Sequence[Summary]) -> None:
        files = self.files
        self._summaries = summaries
        class_labels.refuse_different_classes(files, summaries, self.wanted, self._schema_of)

        # One file stands for all whose types have the same names. Mostly that is all of them.
        distinct: dict[frozenset[Any], int] = {}
        for number, summary in enumerate(summaries):
            if summary["groups"]:
                distinct.setdefault(frozenset(summary["types"].items()), number)
        numbers = list(distinct.values())
        self.columns = list(summaries[numbers[0]]["types"])
        self._sizes = [{group: size for group, _, size in each["groups"]} for each in summaries]
        self._common = {}
        if len(numbers) > 1:
            self._common = common_types([(files[n].name, self._types_in(n)) for n in numbers])
            self.columns = list(self._common)
            self.settled_types = {name: str(kind) for name, kind in self._common.items()}

        revisions = {names: self._revision_of(number) for names, number in distinct.items()}
        self.revisions = [
            revisions.get(frozenset(summary["types"].items()), Revision()) for summary in summaries
        ]

    def _revision_of(self, number: int) -> Revision:
        # The names of the types mostly show that nothing is revised, which saves fetching a footer.
        names = self._summaries[number]["types"].values()
        if not any("struct<" in name or JSON_TYPE in name for name in names):
            return Revision()
        return revision_of_types(self._types_in(number), self._common)

    def _schema_of(self, number: int) -> Any:
        file = self.files[number]
        with naming_errors(file, "the footer"):
            metadata = metadata_of(file, self._summaries[number]["footer"])
            return _reader(file, metadata, 0).schema_arrow

    def _types_in(self, number: int) -> dict[str, Any]:
        chosen = self._summaries[number]["types"]
        return {field.name: field.type for field in self._schema_of(number) if field.name in chosen}

    def load(self, number: int, group: int, rows: int) -> Any:
        file, most = self.files[number], settings.memory() * KEPT_SHARE
        with naming_errors(file, f"row group {group}"):
            metadata = metadata_of(file, footer := self._summaries[number]["footer"])
            chunks = _chunks(metadata, group, self.columns)
            spans = list(map(_span, chunks))
            # With all columns, one reading of the footer is only part of reading the file.
            share = 0 if self.wanted is None else footer // metadata.num_row_groups
            self._overhead.count(file, sum(size for _, size in spans), share)
            fetched = dict(zip(spans, file.read(*zip(*spans)))) if spans else {}
            opener = functools.partial(_reader, file, metadata, 0, fetched)
            at_once = _rows_at_once(_DECODED_ROWS, rows, self._sizes[number][group])
            batches, size = [], 0
            for batch in _batches(file, opener, chunks, group, self.columns, at_once):
                batches.append(batch)
                if (size := size + batch.nbytes) > most:
                    raise SourceError(
                        f"row group {group} of {file.name} decodes to more than {most:,.0f} bytes. "
                        "Name fewer columns, write smaller row groups, or raise "
                        f"{settings.name_of('memory')}."
                    )
            del opener, fetched
            pyarrow = require("pyarrow", extra="parquet")
            whole = as_one_batch(batches)
            del batches, batch
            pyarrow.default_memory_pool().release_unused()  # it would keep more than the blocks
            if len(whole) != rows:
                raise ValueError(f"it has {len(whole)} rows, and not {rows}")
        return filled(whole.select(self.columns).replace_schema_metadata(), self._common)

    def stream(self, number: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        file, summary = self.files[number], self._summaries[number]
        known = [name for name in columns if name in self.columns] or list(self.columns)
        for group, count, size in summary["groups"]:
            with naming_errors(file, f"row group {group}"):
                metadata = metadata_of(file, summary["footer"])
                opener = functools.partial(_reader, file, metadata, _STREAMED_AT_ONCE, None)
                chunks = _chunks(metadata, group, known)
                if all(chunk.physical_type != "BYTE_ARRAY" for chunk in chunks):  # none can swell
                    size = sum(map(_decoded_size, chunks))
                at_once = _rows_at_once(rows, count, size)
                for batch in _batches(file, opener, chunks, group, known, at_once):
                    yield filled(as_one_batch([batch]), self._common)

    def scan(self, number: int) -> Summary:
        file = self.files[number]
        head, tail = file.read([0, max(0, file.size - 8)], [512, 8])
        footer = int.from_bytes(tail[:4], "little") + 8
        if head.startswith(b"PARE"):
            raise SourceError(f"{file.name} is encrypted. Write a copy that is not.")
        if not head.startswith(b"PAR1"):
            raise another_format(file.name, head, "Parquet")
        if tail[4:] != b"PAR1" or footer > file.size:
            raise SourceError(
                f"{file.name} is cut short: it has no footer. Write or copy it again."
            )
        with naming_errors(file, "the footer"):
            metadata = metadata_of(file, footer)
            schema = metadata.schema.to_arrow_schema()
        check_names(file, schema.names, self.wanted)
        types = {field.name: type_name(field.type) for field in schema}
        for name in self.wanted or ():
            if name not in types and name not in columns_in_path(file):
                raise SourceError(f"{file.name} has no column {name!r}. {suggest(name, types)}")
        types = {name: types[name] for name in self.wanted or types if name in types}
        _check_not_encrypted(file, footer, metadata, list(types))
        groups = []
        for i in range(metadata.num_row_groups):
            if (group := metadata.row_group(i)).num_rows:
                size = sum(map(_decoded_size, _chunks(metadata, i, list(types))))
                groups.append([i, group.num_rows, size])
        sample = None
        if groups:
            with naming_errors(file, f"row group {groups[0][0]}"):
                reader, wanted = _reader(file, metadata, 1 << 14), ([groups[0][0]], list(types))
                first = next(reader.iter_batches(_SAMPLED_ROWS, *wanted, use_threads=False))
            del reader  # a row may be huge, so each copy of it goes once the next is made
            _release_if_large(groups[0][2])
            examples = naming_columns(rows_for_digest, as_one_batch([first]), file)
            del first
            _release_if_large(groups[0][2])
            sample = digest_of_examples(examples)
        class_names = class_labels.class_names_in(schema, self.wanted)
        return {
            "footer": footer,
            "types": types,
            "groups": groups,
            "sample": sample,
            "classes": class_labels.digest_of_classes(class_names),
        }


def _library(file: File) -> Any:
    return require_for(file.name, "pyarrow.parquet", extra="parquet")


def _reader(
    file: File, metadata: Any, buffer_size: int, fetched: Any = None, int96_unit: str = "ns"
) -> Any:
    """It asks for `buffer_size` bytes at a time, or with 0 for a column's whole chunk."""
    options = {"metadata": metadata, "page_checksum_verification": True, "pre_buffer": False}
    return _library(file).ParquetFile(
        SeekableFile(file, fetched),
        buffer_size=buffer_size,
        coerce_int96_timestamp_unit=int96_unit,
        # A column has the type that `scan` noted, so JSON is text unless Arrow's schema says so.
        arrow_extensions_enabled=False,
        **options,
    )


def _batches(
    file: File,
    opener: Callable[[str], Any],
    chunks: Sequence[Any],
    group: int,
    columns: Sequence[str] | None,
    rows: int,
) -> Iterator[Any]:
    """A row group's `columns`, so many rows at a time. `opener` is `_reader` but for its unit."""
    has_int96 = any(chunk.physical_type == "INT96" for chunk in chunks)
    far = sorted(far_columns(opener, group, columns, file.name)) if has_int96 else []
    exact = opener("us").iter_batches(rows, [group], far, use_threads=False) if far else None
    for batch in opener("ns").iter_batches(rows, [group], columns, use_threads=False):
        for name, column in zip(far, next(exact).select(far).columns) if exact else ():
            batch = batch.set_column(batch.schema.get_field_index(name), name, column)
        yield named_dtypes.restored(batch)


def _release_if_large(size: int) -> None:
    if size > _BATCH_BYTES:
        require("pyarrow", extra="parquet").default_memory_pool().release_unused()


def _rows_at_once(most: int, rows: int, size: int) -> int:
    return max(1, min(most, _BATCH_BYTES * rows // max(size, 1)))


def _chunks(metadata: Any, group: int, columns: Sequence[str]) -> list[Any]:
    """It touches no others, since pyarrow aborts the process at one that is encrypted."""
    wanted, own = tuple(f"{name}." for name in columns), metadata.row_group(group)
    paths = (metadata.schema.column(i).path for i in range(own.num_columns))
    return [own.column(i) for i, path in enumerate(paths) if f"{path}.".startswith(wanted)]


def _check_not_encrypted(file: File, footer: int, metadata: Any, columns: Sequence[str]) -> None:
    """A footer is longer than what it says only if it is signed, because of encrypted columns."""
    if metadata.serialized_size + 8 >= footer or not metadata.num_rows:
        return

    def is_encrypted(name: str) -> bool:
        try:
            next(_reader(file, metadata, 1 << 14).iter_batches(1, None, [name], use_threads=False))
        except OSError as error:
            return "crypt" in str(error)
        return False

    if encrypted := list(filter(is_encrypted, columns)):
        plain = [name for name in columns if name not in encrypted]
        raise SourceError(
            f"the columns {encrypted} of {file.name} are encrypted. Read only the others, with "
            f"columns={plain or '[...]'}."
        )


def _span(chunk: Any) -> tuple[int, int]:
    offsets = chunk.data_page_offset, chunk.dictionary_page_offset
    return min(offset for offset in offsets if offset), chunk.total_compressed_size


def _decoded_size(chunk: Any) -> int:
    """At least: a dictionary of long strings hides how large they are together."""
    width = {"BOOLEAN": 0, "INT64": 8, "DOUBLE": 8}.get(chunk.physical_type, 4)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))
