"""Arrow's own files and streams, and the folders that Hugging Face's `save_to_disk` writes."""

import base64
import contextlib
import dataclasses
import io
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hostglobal.base import arguments
from hostglobal.base.errors import SourceError, suggest
from hostglobal.base.extras import require_for
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.data.formats.arrow import class_labels
from hostglobal.data.formats.arrow.by_block import BlockDataset, BlockFormat
from hostglobal.data.formats.arrow.common_types import (
    as_one_batch,
    common_types,
    filled,
    revision_of_types,
)
from hostglobal.data.formats.arrow.errors import check_names, naming_errors
from hostglobal.data.formats.arrow.folder_columns import columns_in_path
from hostglobal.data.formats.arrow.values import rows_for_digest
from hostglobal.data.formats.recognise import another_format, is_early_arrow_stream
from hostglobal.data.formats.revisions import Revision
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage.compression import contents
from hostglobal.io.storage.files import File, Paths, SeekableFile
from hostglobal.io.storage.listing import COMPRESSED, find

BLOCK_BYTES = 8 << 20  # of record batches that make one block. Saved states of `Blocks` rely on it
_MOST_DICTIONARIES = 16  # of a stream whose blocks are each read after those that came before
_SAMPLED_ROWS = 8
_STATE, _SPLITS = "state.json", "dataset_dict.json"
_CUT_STREAM = "cut-stream"
_CACHE_OF_A_MAP = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def arrow(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    allow: str | Sequence[str] | None = None,
) -> Dataset:
    """A source whose examples are the rows of Arrow IPC files or streams, as dicts by column.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs. Of a folder from
        `save_to_disk`, the dataset's own files are read, in their order.
      columns: Those to read; all by default.
      allow: `"cut-stream"` reads a stream that has no end marker, and so may be cut short.

    Raises:
      SourceError: A file is missing, cut short or damaged, or the files' columns conflict.
    """
    wanted = arguments.names("columns", columns)
    may_be_cut = _CUT_STREAM in arguments.allowed(allow, [_CUT_STREAM])
    return BlockDataset(ArrowFormat(files_of(paths), wanted, may_be_cut=may_be_cut))


def files_of(paths: Paths) -> list[File]:
    """`datasets` leaves the caches of its maps beside a dataset's files."""
    files = find(paths, rf"\.(arrows?|ipc|feather){COMPRESSED}|/({_STATE}|{_SPLITS})$")
    found = {file.name: file for file in files}
    for file in files:
        folder, name = os.path.split(file.name)
        if name == _SPLITS:
            raise SourceError(
                f"{folder} has several splits. Name the folder of one, as in {folder}/train."
            )
        if name == _STATE:
            try:
                names = [each["filename"] for each in json.loads(file.head(1 << 26))["_data_files"]]
                own = {x: found[x] for x in (f"{folder}/{name}" for name in names)}
            except (ValueError, TypeError, KeyError) as error:
                raise SourceError(
                    f"{file.name} does not list the files beside it ({error!r:.200}). Copy the "
                    "whole folder again, or name its .arrow files by a glob."
                ) from None
            found = {x: each for x, each in found.items() if os.path.dirname(x) != folder} | own
    _refuse_caches_beside_data(list(found))
    return list(found.values())


def _refuse_caches_beside_data(paths: Sequence[str]) -> None:
    """Refuses what a map left together with the files that it was made from. Alone, it is read."""
    caches = {path for path in paths if _CACHE_OF_A_MAP.fullmatch(os.path.basename(path))}
    cache_by_folder = {os.path.dirname(path): path for path in sorted(caches)}
    for path in paths:
        folder, name = os.path.split(path)
        if path in caches or folder not in cache_by_folder:
            continue
        # As `save_to_disk` names them, and as `load_dataset` does in its own cache.
        data_glob = re.sub(r"-\d+-of-\d+", "-*", name)
        raise SourceError(
            f"{cache_by_folder[folder]} is what a map or a filter of `datasets` left beside "
            f"{name}, so rows would come twice. Name only the dataset's own files, as in "
            f"{os.path.join(folder, data_glob)!r}. To read what the map made, save that with "
            "save_to_disk."
        )


@dataclasses.dataclass
class _Block:
    """Consecutive record batches, from `start` to `stop`: numbers in a file, bytes in a stream."""

    start: int
    stop: int
    dictionaries_before: int
    rows: int = 0
    nbytes: int = 0


class ArrowFormat(BlockFormat):
    """A block is some consecutive record batches.

    Its place is their numbers in a file. In a stream, it is their bytes, and how many of the
    `dictionaries` come before them. A compressed file has no places, and is one block.
    """

    name = "arrow"
    describes_itself = True

    def __init__(
        self, files: Sequence[File], columns: list[str] | None, *, may_be_cut: bool
    ) -> None:
        super().__init__(files)
        _library(files[0])
        self.wanted = self.options = columns
        self._may_be_cut = may_be_cut

    def scan(self, number: int) -> Summary:
        file = self.files[number]
        blocks: list[_Block] = []
        dictionaries: list[list[int]] = []  # the bytes of each batch that came with a new one
        dictionaries_seen = 0
        sampled: list[Any] = []

        with self._opened(file) as (reader, stream, is_compressed):
            is_file = hasattr(reader, "get_batch")
            schema = self._schema_of(file, reader)
            class_names = class_labels.class_names_in(reader.schema, self.wanted)
            head = position = 0 if is_file else stream.tell()
            for count, batch in enumerate(self._batches(reader), 1):
                batch.validate(full=True)
                start = position
                position = count if is_file else stream.tell()

                if not blocks or blocks[-1].nbytes >= BLOCK_BYTES:
                    blocks.append(_Block(start, position, len(dictionaries)))
                block = blocks[-1]
                block.stop = position
                block.rows += len(batch)
                block.nbytes += batch.nbytes

                # A stream may replace a dictionary between batches, and later blocks depend on it.
                if not is_file and reader.stats.num_dictionary_batches > dictionaries_seen:
                    dictionaries_seen = reader.stats.num_dictionary_batches
                    dictionaries.append([start, position])

                if len(batch) and len(sampled) < _SAMPLED_ROWS:
                    first_rows = batch[: _SAMPLED_ROWS - len(sampled)]
                    sampled += rows_for_digest(as_one_batch([first_rows]))
            has_end = is_file or stream.tell() > position

        groups = [[group, block.rows, block.nbytes] for group, block in enumerate(blocks)]
        places = [[block.start, block.stop, block.dictionaries_before] for block in blocks]
        if is_compressed or len(dictionaries) > _MOST_DICTIONARIES:
            groups = [[0, sum(x.rows for x in blocks), sum(x.nbytes for x in blocks)]]
            places = []
        return {
            "schema": base64.b64encode(schema.serialize()).decode(),
            "groups": [[group, rows, size] for group, rows, size in groups if rows],
            "places": places,
            "head": head,
            "dictionaries": dictionaries if places else [],
            "has_end": has_end,
            "sample": digest_of_examples(sampled),
            "classes": class_labels.digest_of_classes(class_names),
        }

    @contextlib.contextmanager
    def _opened(self, file: File) -> Iterator[tuple[Any, Any, bool]]:
        """pyarrow's reader, the stream of bytes that it reads, and whether that is decompressed."""
        ipc = _library(file).ipc
        with naming_errors(file, "the data"), contents(file, True) as (stream, is_compressed):
            head = stream.read(2048)
            stream.seek(0)
            if head.startswith(b"ARROW1"):
                # A file's footer comes last, and seeking back in a compressed one is slow.
                reader = ipc.open_file(io.BytesIO(stream.read()) if is_compressed else stream)
            elif head.startswith(b"\xff\xff\xff\xff") or is_early_arrow_stream(head):
                reader = ipc.open_stream(stream)
            else:
                raise another_format(file.name, head, "an Arrow file or stream")
            yield reader, stream, is_compressed

    def _schema_of(self, file: File, reader: Any) -> Any:
        """The schema of the wanted columns, but for those that the file's folders give."""
        schema = reader.schema.remove_metadata()
        check_names(file, schema.names, self.wanted)
        for name in self.wanted or ():
            if name not in schema.names and name not in columns_in_path(file):
                raise SourceError(
                    f"{file.name} has no column {name!r}. {suggest(name, schema.names)}"
                )
        return _library(file).schema(map(schema.field, self._stored_names(schema)))

    def _whole_schema_of(self, number: int) -> Any:
        with self._opened(self.files[number]) as (reader, _, _):
            return reader.schema

    def _stored_names(self, schema: Any) -> list[str]:
        names: list[str] = schema.names
        return [name for name in self.wanted if name in names] if self.wanted else names

    def _batches(self, reader: Any, numbers: Sequence[int] | None = None) -> Iterator[Any]:
        names = self._stored_names(reader.schema)
        has_unions = any(map(_has_union, reader.schema.types))
        if hasattr(reader, "get_batch"):
            reader = map(reader.get_batch, numbers or range(reader.num_record_batches))
        for batch in reader:
            batch = batch.select(names).replace_schema_metadata()
            if has_unions:
                # A union with no values is read without buffers, and then `nbytes` crashes the
                # process. A copy has them.
                batch.validate(full=True)
                batch = _library(self.files[0]).concat_batches([batch])
            yield batch

    def settle(self, summaries: Sequence[Summary]) -> None:
        self._summaries = summaries
        for file, summary in zip(self.files, summaries):
            if not summary["has_end"] and not self._may_be_cut:
                raise SourceError(
                    f"{file.name} lacks the marker that ends an Arrow stream, so it may be cut "
                    "short. Write or copy it again; or if its writer leaves that marker out, pass "
                    f'allow="{_CUT_STREAM}".'
                )
        class_labels.refuse_different_classes(
            self.files, summaries, self.wanted, self._whole_schema_of
        )

        # One file stands for all that have the same schema.
        pyarrow = _library(self.files[0])
        distinct = {x["schema"]: file for file, x in zip(self.files, summaries) if x["groups"]}
        types = []
        for encoded, file in distinct.items():
            schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(base64.b64decode(encoded)))
            types.append((file.name, dict(zip(schema.names, schema.types))))
        self._common = common_types(types)
        self.columns = list(self._common)
        if len(distinct) > 1:
            self.settled_types = {name: str(kind) for name, kind in self._common.items()}

        revisions = {
            encoded: revision_of_types(own_types, self._common)
            for encoded, (_, own_types) in zip(distinct, types)
        }
        self.revisions = [revisions.get(summary["schema"], Revision()) for summary in summaries]

    def load(self, number: int, group: int, rows: int) -> Any:
        file, summary = self.files[number], self._summaries[number]
        with naming_errors(file, f"block {group}"):
            if not summary["places"]:
                with self._opened(file) as (reader, _, _):
                    return self._settled(list(self._batches(reader)))
            (start, stop, count), ipc = summary["places"][group], _library(file).ipc
            if not summary["head"]:
                reader = ipc.open_file(SeekableFile(file))
                return self._settled(list(self._batches(reader, range(start, stop))))
            starts, stops = zip(
                [0, summary["head"]], *summary["dictionaries"][:count], [start, stop]
            )
            data = b"".join(file.read(starts, [b - a for a, b in zip(starts, stops)]))
            batches = itertools.islice(self._batches(ipc.open_stream(data)), count, None)
            return self._settled(list(batches))

    def _settled(self, batches: list[Any]) -> Any:
        return filled(as_one_batch(batches).select(self.columns), self._common)

    def stream(self, number: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        known = [name for name in columns if name in self.columns] or self.columns
        with self._opened(self.files[number]) as (reader, _, _):
            for batch in filter(len, self._batches(reader)):
                batch = filled(as_one_batch([batch.select(known)]), self._common)
                yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _has_union(kind: Any) -> bool:
    """Whether an Arrow type is a union, or has one at any depth."""
    if hasattr(kind, "storage_type"):
        return _has_union(kind.storage_type)
    if hasattr(kind, "index_type"):
        return _has_union(kind.value_type)
    inner = [kind.field(number).type for number in range(kind.num_fields)]
    return hasattr(kind, "type_codes") or any(map(_has_union, inner))


def _library(file: File) -> Any:
    return require_for(file.name, "pyarrow", extra="parquet")
