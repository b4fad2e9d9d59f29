"""Arrow's own files and streams, and the folders that Hugging Face's `save_to_disk` writes.

Arrow's IPC has two forms. A *file* has a footer that lists its record batches, so any one can be
read alone. A *stream* has its schema and then its batches, and nothing else. So a scan notes where
each block of a stream lies, and a block is read as a small stream that is put together from the
schema, any dictionaries that it needs, and its own bytes.
"""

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
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.data.formats.arrow import class_labels
from hostglobal.data.formats.arrow.by_block import BlockDataset, BlockFormat
from hostglobal.data.formats.arrow.common_types import (
    Types,
    as_one_batch,
    common_types,
    filled,
    revision_of_types,
    type_changes,
)
from hostglobal.data.formats.arrow.errors import check_names, naming_errors
from hostglobal.data.formats.arrow.folder_columns import columns_in_path
from hostglobal.data.formats.arrow.library import bytes_in, pa, require_pyarrow
from hostglobal.data.formats.arrow.values import is_dictionary, is_extension, rows_for_digest
from hostglobal.data.formats.recognise import another_format, is_early_arrow_stream
from hostglobal.data.formats.revisions import Revision
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage import spool
from hostglobal.io.storage.compression import contents
from hostglobal.io.storage.files import File, Paths, SeekableFile
from hostglobal.io.storage.listing import COMPRESSED, find

BLOCK_BYTES = 8 << 20  # of record batches that make one block. Saved states of `Blocks` rely on it
_MOST_DICTIONARIES = 16  # of a stream whose blocks are each read after those that came before
_SAMPLED_ROWS = 8
_HEAD_BYTES = 2048  # enough to recognise a format by
_STATE = "state.json"  # in which `save_to_disk` lists a dataset's files
_MOST_STATE_BYTES = 1 << 26
_SPLITS = "dataset_dict.json"  # which it writes above the folders of several splits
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
    """The files of data. In a folder from `save_to_disk`, they are those that its state lists."""
    files = find(paths, rf"\.(arrows?|ipc|feather){COMPRESSED}|/({_STATE}|{_SPLITS})$")
    by_path = {file.name: file for file in files}
    for file in files:
        folder, name = os.path.split(file.name)
        if name == _SPLITS:
            raise SourceError(
                f"{folder} has several splits. Name the folder of one, as in {folder}/train."
            )
        if name == _STATE:
            listed = _listed_in_state(file, by_path)
            elsewhere = [path for path in by_path if os.path.dirname(path) != folder]
            by_path = {path: by_path[path] for path in [*elsewhere, *listed]}
    refuse_caches_beside_data(list(by_path))
    return list(by_path.values())


def _listed_in_state(state: File, by_path: dict[str, File]) -> list[str]:
    """The paths of a saved dataset's own files, in their order. They must all be in `by_path`."""
    folder = os.path.dirname(state.name)
    try:
        entries = json.loads(state.head(_MOST_STATE_BYTES))["_data_files"]
        return [by_path[f"{folder}/{entry['filename']}"].name for entry in entries]
    except (ValueError, TypeError, KeyError) as error:
        raise SourceError(
            f"{state.name} does not list the files beside it ({error!r:.200}). Copy the whole "
            "folder again, or name its .arrow files by a glob."
        ) from None


def refuse_caches_beside_data(paths: Sequence[str]) -> None:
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


class _Layout:
    """The blocks of a file or a stream, as a scan finds them, one record batch after another."""

    def __init__(self, start: int) -> None:
        self.position = start
        self._blocks: list[_Block] = []
        self._dictionaries: list[list[int]] = []

    def add(self, batch: Any, stop: int, *, has_new_dictionary: bool) -> None:
        """Adds the next batch, which ends at `stop`."""
        start = self.position
        self.position = stop
        if not self._blocks or self._blocks[-1].nbytes >= BLOCK_BYTES:
            self._blocks.append(_Block(start, stop, dictionaries_before=len(self._dictionaries)))
        block = self._blocks[-1]
        block.stop = stop
        block.rows += len(batch)
        block.nbytes += bytes_in(batch)
        if has_new_dictionary:
            self._dictionaries.append([start, stop])

    def summary(self, *, is_compressed: bool) -> Summary:
        """The `groups`, `places` and `dictionaries` of the file's summary."""
        blocks = self._blocks
        if is_compressed or len(self._dictionaries) > _MOST_DICTIONARIES:
            rows = sum(block.rows for block in blocks)
            nbytes = sum(block.nbytes for block in blocks)
            groups = [[0, rows, nbytes]] if rows else []
            return {"groups": groups, "places": [], "dictionaries": []}

        groups = []
        places = []
        for number, block in enumerate(blocks):
            places.append([block.start, block.stop, block.dictionaries_before])
            if block.rows:
                groups.append([number, block.rows, block.nbytes])
        return {"groups": groups, "places": places, "dictionaries": self._dictionaries}


class ArrowFormat(BlockFormat):
    """A block is some consecutive record batches. A file's summary has:

    - `schema`, of the wanted columns, in base 64;
    - `places`, the start and the stop of each block, and how many `dictionaries` come before it.
      One that can only be read whole, as a compressed one can, has no places and is one block;
    - `head`, the size of a stream's schema, or 0 for a file;
    - `dictionaries`, the start and the stop of each batch of a stream that came with a new one;
    - `has_end`, unless it is a stream with no end marker.
    """

    name = "arrow"
    describes_itself = True

    def __init__(
        self, files: Sequence[File], columns: list[str] | None, *, may_be_cut: bool
    ) -> None:
        super().__init__(files)
        require_pyarrow(files[0])
        self.wanted = columns
        self.options = columns
        self._may_be_cut = may_be_cut

    # Scanning a file.

    def scan(self, number: int) -> Summary:
        file = self.files[number]
        sample: list[Any] = []
        dictionaries_seen = 0
        with _opened(file) as (reader, stream, is_compressed):
            is_stream = not _has_footer(reader)
            schema = self._wanted_schema(file, reader)
            class_names = class_labels.class_names_in(reader.schema, self.wanted)
            head = stream.tell() if is_stream else 0
            layout = _Layout(start=head)

            for count, batch in enumerate(self._batches(reader), 1):
                batch.validate(full=True)

                # A stream may replace a dictionary between batches, and later blocks depend on it.
                dictionary_count = reader.stats.num_dictionary_batches if is_stream else 0
                has_new_dictionary = dictionary_count > dictionaries_seen
                dictionaries_seen = dictionary_count

                stop = stream.tell() if is_stream else count
                layout.add(batch, stop, has_new_dictionary=has_new_dictionary)
                if len(batch) and len(sample) < _SAMPLED_ROWS:
                    first_rows = batch[: _SAMPLED_ROWS - len(sample)]
                    sample += rows_for_digest(as_one_batch([first_rows]))

            # pyarrow reads a stream's end marker, and does not mind if there is none.
            has_end = not is_stream or stream.tell() > layout.position

        return {
            "schema": base64.b64encode(schema.serialize()).decode(),
            **layout.summary(is_compressed=is_compressed),
            "head": head,
            "has_end": has_end,
            "sample": digest_of_examples(sample),
            "classes": class_labels.digest_of_classes(class_names),
        }

    def _wanted_schema(self, file: File, reader: Any) -> Any:
        """The schema of the wanted columns, but for those that the file's folders give."""
        schema = reader.schema.remove_metadata()
        check_names(file, schema.names, self.wanted)
        for name in self.wanted or ():
            if name not in schema.names and name not in columns_in_path(file):
                raise SourceError(
                    f"{file.name} has no column {name!r}. {suggest(name, schema.names)}"
                )
        return pa.schema([schema.field(name) for name in self._wanted_names(schema)])

    def _wanted_names(self, schema: Any) -> list[str]:
        names: list[str] = schema.names
        if not self.wanted:
            return names
        return [name for name in self.wanted if name in names]

    def _batches(self, reader: Any, numbers: Sequence[int] | None = None) -> Iterator[Any]:
        """The wanted columns of each record batch; or in a file, of those with these `numbers`."""
        names = self._wanted_names(reader.schema)
        has_unions = any(map(_has_union, reader.schema.types))
        batches = reader
        if _has_footer(reader):
            batches = map(reader.get_batch, numbers or range(reader.num_record_batches))

        for batch in batches:
            batch = batch.select(names).replace_schema_metadata()
            if has_unions:
                # A union with no values is read without buffers, and then `nbytes` crashes the
                # process. A copy has them.
                batch.validate(full=True)
                batch = pa.concat_batches([batch])
            yield batch

    # Settling what all the files have.

    def choices(self) -> dict[str, Any]:
        return class_labels.name_of_each_class(self._summaries, self.wanted, self._whole_schema_of)

    def settle(self, summaries: Sequence[Summary]) -> None:
        self._summaries = summaries
        if not self._may_be_cut:
            _refuse_cut_streams(self.files, summaries)
        class_labels.refuse_different_classes(
            self.files, summaries, self.wanted, self._whole_schema_of
        )

        # One file stands for all that have the same schema.
        file_by_schema = {}
        for file, summary in zip(self.files, summaries):
            if summary["groups"]:
                file_by_schema[summary["schema"]] = file.name
        types_by_schema = {schema: _types_in(schema) for schema in file_by_schema}
        self._common = common_types(list(zip(file_by_schema.values(), types_by_schema.values())))
        self.columns = list(self._common)

        revisions = {}
        changes = {}
        for schema, types in types_by_schema.items():
            revisions[schema] = revision_of_types(types, self._common)
            changes[schema] = type_changes(types, self._common)
        unrevised = Revision()
        self.revisions = [revisions.get(summary["schema"], unrevised) for summary in summaries]
        if len(types_by_schema) > 1:
            self.type_changes = [changes.get(summary["schema"]) for summary in summaries]
            self.settled_types = {name: str(common) for name, common in self._common.items()}

    def _whole_schema_of(self, number: int) -> Any:
        with _opened(self.files[number]) as (reader, _, _):
            return reader.schema

    # Reading.

    def load(self, number: int, group: int, rows: int) -> Any:
        file = self.files[number]
        with naming_errors(file, f"block {group}"):
            batches = self._batches_of_block(file, self._summaries[number], group)
            return filled(as_one_batch(batches).select(self.columns), self._common)

    def _batches_of_block(self, file: File, summary: Summary, group: int) -> list[Any]:
        if not summary["places"]:
            with _opened(file, is_for_fetch=True) as (reader, _, _):
                return list(self._batches(reader))

        file = spool.if_in_pass(file)
        start, stop, dictionaries_before = summary["places"][group]
        is_stream = summary["head"] > 0
        if not is_stream:
            reader = pa.ipc.open_file(SeekableFile(file))
            return list(self._batches(reader, range(start, stop)))

        # Each earlier dictionary comes with a batch of another block, which is read and dropped.
        ranges = [[0, summary["head"]], *summary["dictionaries"][:dictionaries_before]]
        ranges.append([start, stop])
        starts = [first for first, _ in ranges]
        sizes = [end - first for first, end in ranges]
        reader = pa.ipc.open_stream(b"".join(file.read(starts, sizes)))
        return list(itertools.islice(self._batches(reader), dictionaries_before, None))

    def stream(self, number: int, columns: Sequence[str], rows: int) -> Iterator[Any]:
        names = [name for name in columns if name in self.columns] or self.columns
        with _opened(self.files[number]) as (reader, _, _):
            for batch in filter(len, self._batches(reader)):
                batch = filled(as_one_batch([batch.select(names)]), self._common)
                for start in range(0, len(batch), rows):
                    yield batch.slice(start, rows)


@contextlib.contextmanager
def _opened(file: File, *, is_for_fetch: bool = False) -> Iterator[tuple[Any, Any, bool]]:
    """pyarrow's reader, the stream of bytes that it reads, and whether that is decompressed."""
    with (
        naming_errors(file, "the data"),
        contents(file, may_be_compressed=True, is_for_fetch=is_for_fetch) as opened,
    ):
        stream, is_compressed = opened
        head = stream.read(_HEAD_BYTES)
        stream.seek(0)
        if head.startswith(b"ARROW1"):
            # A file's footer comes last, and seeking back in a compressed one is slow.
            reader = pa.ipc.open_file(io.BytesIO(stream.read()) if is_compressed else stream)
        elif head.startswith(b"\xff\xff\xff\xff") or is_early_arrow_stream(head):
            reader = pa.ipc.open_stream(stream)
        else:
            raise another_format(file.name, head, "an Arrow file or stream")
        yield reader, stream, is_compressed


def _has_footer(reader: Any) -> bool:
    """Whether pyarrow's reader is that of a file, and not of a stream."""
    return isinstance(reader, pa.ipc.RecordBatchFileReader)


def _types_in(encoded_schema: str) -> Types:
    """The type of each column in the `schema` of a summary."""
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded_schema)))
    return {field.name: field.type for field in schema}


def _refuse_cut_streams(files: Sequence[File], summaries: Sequence[Summary]) -> None:
    for file, summary in zip(files, summaries):
        if not summary["has_end"]:
            raise SourceError(
                f"{file.name} lacks the marker that ends an Arrow stream, so it may be cut short. "
                "Write or copy it again; or if its writer leaves that marker out, pass "
                f'allow="{_CUT_STREAM}".'
            )


def _has_union(arrow_type: Any) -> bool:
    """Whether an Arrow type is a union, or has one at any depth."""
    if pa.types.is_union(arrow_type):
        return True
    if is_extension(arrow_type):
        return _has_union(arrow_type.storage_type)
    if is_dictionary(arrow_type):
        return _has_union(arrow_type.value_type)
    fields = [arrow_type.field(number) for number in range(arrow_type.num_fields)]
    return any(_has_union(field.type) for field in fields)
