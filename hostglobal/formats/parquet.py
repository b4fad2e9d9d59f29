"""Parquet files, a row group at a time. pyarrow decodes them."""

import contextlib
import functools
import io
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hostglobal import arguments, settings
from hostglobal.cache.blocks import KEPT_SHARE
from hostglobal.cache.entries import Summary
from hostglobal.errors import SourceError, printable, suggest, summarise
from hostglobal.examples.containers import one_by_one
from hostglobal.examples.digests import digest_of_examples
from hostglobal.examples.reader import Reader
from hostglobal.extras import require, require_for
from hostglobal.formats.arrow import columns_of
from hostglobal.formats.by_block import BlockFormat, BlockReader
from hostglobal.formats.recognise import another_format
from hostglobal.storage.files import File, Paths, SeekableFile
from hostglobal.storage.listing import find

logger = logging.getLogger("hostglobal")

_HIVE_FOLDER = re.compile(r"/(\w+)=[^/]*(?=/)")
_DECODED_AT_ONCE = 1024  # rows, so that a row group which swells is stopped in time
_SAMPLED_ROWS = 8
_STREAMED_AT_ONCE, _STREAMED_ROWS = 4 << 20, 256


def parquet(paths: Paths, *, columns: Sequence[str] | None = None) -> Reader:
    """A source whose examples are the rows of Parquet files, as dicts by column.

    Args:
      paths: A file, a glob, or a list of those; local, or URLs.
      columns: Those to read; all by default. No other is ever fetched.
    """
    return BlockReader(ParquetFormat(find(paths), arguments.names("columns", columns)))


class ParquetFormat(BlockFormat):
    name = "parquet"

    def __init__(self, files: Sequence[File], columns: list[str] | None) -> None:
        super().__init__(files)
        _library(files[0])
        self._columns = self.options = columns

    def settle(self, summaries: Sequence[Summary]) -> None:
        files, columns, self._summaries = self.files, self._columns, summaries
        filled = [(file, each) for file, each in zip(files, summaries) if each["groups"]]
        self._types = _common_types(filled)
        in_path = set(_HIVE_FOLDER.findall(files[0].name))
        if columns is None and (unread := in_path - self._types.keys()):
            logger.warning(
                "%s is in a folder named KEY=VALUE, but %s will not be in its examples: only the "
                "files' own columns are read. Name those in columns= to silence this.",
                *(printable(files[0].name), sorted(unread)),
            )
        self.columns = list(self._types)

    def load(self, number: int, group: int, rows: int) -> Any:
        file, most = self.files[number], settings.memory() * KEPT_SHARE
        with _naming_errors(file, f"row group {group}"):
            metadata = _metadata(file, self._summaries[number]["footer"])
            spans = [_span(chunk) for chunk in self._chunks(metadata.row_group(group))]
            reader = _reader(file, metadata, 0, dict(zip(spans, file.read(*zip(*spans)))))
            batches, size = [], 0
            for batch in self._batches(reader, group, _DECODED_AT_ONCE):
                batches.append(batch)
                if (size := size + batch.nbytes) > most:
                    raise SourceError(
                        f"row group {group} of {file.name} decodes to more than {most:,.0f} bytes. "
                        "Name fewer columns, write smaller row groups, or raise "
                        f"{settings.name_of('memory')}."
                    )
            del reader
            pyarrow = require("pyarrow", extra="parquet")
            whole = pyarrow.concat_batches(batches)
            del batches, batch
            pyarrow.default_memory_pool().release_unused()  # it would keep more than the blocks
            if len(whole) != rows:
                raise ValueError(f"it has {len(whole)} rows, and not {rows}")
        return whole.select(list(self._types)).replace_schema_metadata()

    def _chunks(self, group: Any) -> list[Any]:
        chunks = [group.column(i) for i in range(group.num_columns)]
        if self._columns is None:
            return chunks
        wanted = tuple(f"{name}." for name in self._columns)
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(wanted)]

    def stream(self, number: int, columns: Sequence[str]) -> Iterator[Any]:
        file, summary = self.files[number], self._summaries[number]
        known = [name for name in columns if name in self._types] or list(self._types)
        for group, _, _ in summary["groups"]:
            with _naming_errors(file, f"row group {group}"):
                reader = _reader(file, _metadata(file, summary["footer"]), _STREAMED_AT_ONCE)
                yield from reader.iter_batches(_STREAMED_ROWS, [group], known, use_threads=False)

    def _batches(self, reader: Any, group: int, rows: int) -> Iterator[Any]:
        batches: Iterator[Any] = reader.iter_batches(
            rows, [group], self._columns, use_threads=False
        )
        return batches

    def scan(self, number: int) -> Summary:
        file = self.files[number]
        head, tail = file.read([0, max(0, file.size - 8)], [512, 8])
        footer = int.from_bytes(tail[:4], "little") + 8
        if not head.startswith(b"PAR1"):
            raise another_format(file.name, head, "Parquet")
        if tail[4:] != b"PAR1" or footer > file.size:
            raise SourceError(
                f"{file.name} is cut short: it has no footer. Write or copy it again."
            )
        with _naming_errors(file, "the footer"):
            metadata = _metadata(file, footer)
            types = {
                field.name: _type_name(field.type) for field in metadata.schema.to_arrow_schema()
            }
        for name in self._columns or ():
            if name not in types:
                raise SourceError(f"{file.name} has no column {name!r}. {suggest(name, types)}")
        groups = []
        for i in range(metadata.num_row_groups):
            if (group := metadata.row_group(i)).num_rows:
                groups.append([i, group.num_rows, sum(map(_decoded_size, self._chunks(group)))])
        sample = None
        if groups:
            with _naming_errors(file, f"row group {groups[0][0]}"):
                first = next(
                    self._batches(_reader(file, metadata, 1 << 14), groups[0][0], _SAMPLED_ROWS)
                )
            sample = digest_of_examples(one_by_one(columns_of(first)))
        types = {name: types[name] for name in self._columns or types}
        return {"footer": footer, "types": types, "groups": groups, "sample": sample}


def _library(file: File) -> Any:
    return require_for(file.name, "pyarrow.parquet", extra="parquet")


@functools.lru_cache(maxsize=128)
def _metadata(file: File, footer: int) -> Any:
    (data,) = file.read([file.size - footer], [footer])
    return _library(file).read_metadata(io.BytesIO(b"PAR1" + data))


def _reader(file: File, metadata: Any, buffer_size: int, fetched: Any = None) -> Any:
    """It asks for `buffer_size` bytes at a time, or with 0 for a column's whole chunk."""
    options = {"metadata": metadata, "page_checksum_verification": True, "pre_buffer": False}
    return _library(file).ParquetFile(
        SeekableFile(file, fetched), buffer_size=buffer_size, **options
    )


def _span(chunk: Any) -> tuple[int, int]:
    offsets = chunk.data_page_offset, chunk.dictionary_page_offset
    return min(offset for offset in offsets if offset), chunk.total_compressed_size


def _decoded_size(chunk: Any) -> int:
    """At least: a dictionary of long strings hides how large they are together."""
    width = {"BOOLEAN": 0, "INT64": 8, "DOUBLE": 8}.get(chunk.physical_type, 4)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))


def _type_name(kind: Any) -> str:
    """The same for types that give the same examples."""
    if hasattr(kind, "value_type"):
        inner = _type_name(kind.value_type)
        return inner if hasattr(kind, "index_type") else f"list<{inner}>"
    if str(kind).startswith("struct"):
        return "struct<" + ", ".join(f"{f.name}: {_type_name(f.type)}" for f in kind) + ">"
    return str(kind).replace("large_", "")


def _common_types(filled: Sequence[tuple[File, dict[str, Any]]]) -> dict[str, str]:
    """Each column's type. One that has only nulls in some file has no type there."""
    first, known = filled[0][0], dict[str, tuple[str, File]]()
    for file, summary in filled:
        if odd := summary["types"].keys() ^ filled[0][1]["types"].keys():
            raise SourceError(
                f"{first.name} and {file.name} differ in the columns {sorted(odd)}. Pass columns= "
                "with those that all files have."
            )
        for name, kind in summary["types"].items():
            other, where = known.setdefault(name, (kind, file))
            if "null" in other:
                known[name] = kind, file
            elif kind != other and "null" not in kind:
                raise SourceError(
                    f"column {name!r} is {other} in {where.name}, but {kind} in {file.name}. Write "
                    "them alike, or leave it out with columns=."
                )
    return {name: kind for name, (kind, _) in known.items()}


@contextlib.contextmanager
def _naming_errors(file: File, part: str) -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except Exception as error:
        raise SourceError(
            f"{part} of {file.name} is damaged ({summarise(error, most=300)}). Write or copy the "
            "file again."
        ) from None
