"""Parquet files, a row group at a time. pyarrow decodes them."""

import contextlib
import functools
import io
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal import arguments
from hostglobal.digest import digest_of
from hostglobal.errors import SourceError, printable, suggest, summarise
from hostglobal.examples.containers import Columns, one_by_one
from hostglobal.examples.digests import digest_of_examples
from hostglobal.extras import require, require_for
from hostglobal.formats.magic import another_format
from hostglobal.sources.arrow import columns_of, joined
from hostglobal.sources.blocks import BLOCK_STEPS_AHEAD, BlockReader
from hostglobal.sources.source import BuiltInSource, extents_of
from hostglobal.storage import blocks
from hostglobal.storage.catalog import catalog_of
from hostglobal.storage.files import File, Paths, View
from hostglobal.storage.listing import find

logger = logging.getLogger("hostglobal")

_HIVE_FOLDER = re.compile(r"/(\w+)=[^/]*(?=/)")
_DECODED_AT_ONCE = 1024  # rows, so that a row group which swells is stopped in time
_SAMPLED_ROWS = 8
_STREAMED_AT_ONCE, _STREAMED_ROWS = 4 << 20, 256


def parquet(paths: Paths, *, columns: Sequence[str] | None = None) -> BuiltInSource:
    """A source whose examples are dicts by column. Only `columns`, if given, are ever fetched."""
    return ParquetSource(find(paths), arguments.names("columns", columns))


class ParquetSource(BuiltInSource):
    steps_ahead = BLOCK_STEPS_AHEAD
    blocks: BlockReader

    def __init__(self, files: Sequence[File], columns: list[str] | None) -> None:
        _library(files[0])
        self.files = files
        self._columns = columns
        self._summaries = summaries = catalog_of("parquet", columns, files, self._scan).summaries
        filled = [(file, each) for file, each in zip(files, summaries) if each["groups"]]
        if not filled:
            raise SourceError(f"{files[0].name} has no rows, and nor has any other of its files.")
        self._types = _common_types(filled)
        in_path = set(_HIVE_FOLDER.findall(files[0].name))
        if columns is None and (unread := in_path - self._types.keys()):
            logger.warning(
                "%s is in a folder named KEY=VALUE, but %s will not be in its examples: only the "
                "files' own columns are read. Name those in columns= to silence this.",
                *(printable(files[0].name), sorted(unread)),
            )
        self._groups = [(n, *group) for n, each in enumerate(summaries) for group in each["groups"]]
        _, _, rows, sizes = zip(*self._groups)
        self.blocks = BlockReader(rows, sizes, self._load)
        counts = [sum(rows for _, rows, _ in each["groups"]) for each in summaries]
        self.extents = extents_of(files, counts)
        self.columns = list(self._types)
        self._length = sum(counts)
        self.outline = digest_of([counts, sorted(self._types)])

    def __len__(self) -> int:
        return self._length

    def sample(self) -> str:
        return digest_of([summary["sample"] for summary in self._summaries])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        return joined([(block.take(rows), at) for block, at, rows in self.blocks.pick(indices)])

    def _load(self, block: int) -> tuple[Any, int]:
        number, group, rows, _ = self._groups[block]
        file, most = self.files[number], blocks.memory() * blocks.KEPT_SHARE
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
                        "Name fewer columns, write smaller row groups, or raise HOSTGLOBAL_MEMORY."
                    )
            del reader
            pyarrow = require("pyarrow", extra="parquet")
            whole = pyarrow.concat_batches(batches)
            del batches, batch
            pyarrow.default_memory_pool().release_unused()  # it would keep more than the blocks
            if len(whole) != rows:
                raise ValueError(f"it has {len(whole)} rows, and not {rows}")
        return whole.select(list(self._types)).replace_schema_metadata(), whole.nbytes

    def _chunks(self, group: Any) -> list[Any]:
        chunks = [group.column(i) for i in range(group.num_columns)]
        if self._columns is None:
            return chunks
        wanted = tuple(f"{name}." for name in self._columns)
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(wanted)]

    def in_order(self, extent: int, columns: Sequence[str]) -> Iterator[Any]:
        file, summary = self.files[extent], self._summaries[extent]
        known = [name for name in columns if name in self._types] or list(self._types)
        for group, _, _ in summary["groups"]:
            with _naming_errors(file, f"row group {group}"):
                reader = _reader(file, _metadata(file, summary["footer"]), _STREAMED_AT_ONCE)
                for batch in reader.iter_batches(_STREAMED_ROWS, [group], known, use_threads=False):
                    yield from one_by_one(columns_of(batch))

    def _batches(self, reader: Any, group: int, rows: int) -> Iterator[Any]:
        batches: Iterator[Any] = reader.iter_batches(
            rows, [group], self._columns, use_threads=False
        )
        return batches

    def _scan(self, number: int) -> tuple[dict[str, Any], bytes]:
        file = self.files[number]
        head, tail = file.read([0, max(0, file.size - 8)], [512, 8])
        footer = int.from_bytes(tail[:4], "little") + 8
        if not head.startswith(b"PAR1"):
            raise another_format(file, head, "Parquet")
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
        return {"footer": footer, "types": types, "groups": groups, "sample": sample}, b""


def _library(file: File) -> Any:
    return require_for(file.name, "pyarrow.parquet", extra="parquet")


@functools.lru_cache(maxsize=128)
def _metadata(file: File, footer: int) -> Any:
    (data,) = file.read([file.size - footer], [footer])
    return _library(file).read_metadata(io.BytesIO(b"PAR1" + data))


def _reader(file: File, metadata: Any, buffer_size: int, at_hand: Any = None) -> Any:
    """It asks for `buffer_size` bytes at a time, or with 0 for a column's whole chunk."""
    options = {"metadata": metadata, "page_checksum_verification": True, "pre_buffer": False}
    return _library(file).ParquetFile(View(file, at_hand), buffer_size=buffer_size, **options)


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
