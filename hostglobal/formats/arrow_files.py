"""Arrow's own files and streams, and the folders that Hugging Face's `save_to_disk` writes."""

import base64
import contextlib
import io
import itertools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

from hostglobal import arguments
from hostglobal.cache.entries import Summary
from hostglobal.errors import SourceError, printable, suggest
from hostglobal.examples.digests import digest_of_examples
from hostglobal.examples.reader import Reader
from hostglobal.extras import require_for
from hostglobal.formats.arrow import rows_for_digest
from hostglobal.formats.arrow_errors import check_names, naming_errors
from hostglobal.formats.arrow_types import as_one_batch, common_types, filled
from hostglobal.formats.by_block import BlockFormat, BlockReader
from hostglobal.formats.listing import COMPRESSED, find
from hostglobal.formats.recognise import another_format
from hostglobal.storage.compression import contents
from hostglobal.storage.files import File, Paths, SeekableFile

logger = logging.getLogger("hostglobal")

BLOCK_BYTES = 8 << 20  # of record batches that make one block. Saved states of `Blocks` rely on it
_MOST_DICTIONARIES = 16  # of a stream whose blocks are each read after those that came before
_SAMPLED_ROWS = 8
_STATE, _SPLITS = "state.json", "dataset_dict.json"


def arrow(paths: Paths, *, columns: Sequence[str] | None = None) -> Reader:
    """A source whose examples are the rows of Arrow IPC files or streams, as dicts by column.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs. Of a folder from
        `save_to_disk`, the dataset's own files are read, in their order.
      columns: Those to read; all by default.

    Raises:
      SourceError: A file is missing or damaged, or the files' columns conflict.
    """
    return BlockReader(ArrowFormat(files_of(paths), arguments.names("columns", columns)))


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
    return list(found.values())


class ArrowFormat(BlockFormat):
    """A block is some consecutive record batches.

    Its place is their numbers in a file. In a stream, it is their bytes, and how many of the
    `dictionaries` come before them. A compressed file has no places, and is one block.
    """

    name, describes_itself = "arrow", True

    def __init__(self, files: Sequence[File], columns: list[str] | None) -> None:
        super().__init__(files)
        _library(files[0])
        self._columns = self.options = columns

    def scan(self, number: int) -> Summary:
        file, sampled = self.files[number], list[Any]()
        groups, places, dictionaries = (list[list[int]]() for _ in range(3))
        with self._opened(file) as (reader, stream, is_compressed):
            is_file, schema = hasattr(reader, "get_batch"), self._schema_of(file, reader)
            head = at = 0 if is_file else stream.tell()
            seen = 0  # dictionaries
            for count, batch in enumerate(self._batches(reader), 1):
                batch.validate(full=True)
                start, at = at, count if is_file else stream.tell()
                if not groups or groups[-1][2] >= BLOCK_BYTES:
                    groups.append([len(groups), 0, 0])
                    places.append([start, at, len(dictionaries)])
                groups[-1][1:] = groups[-1][1] + len(batch), groups[-1][2] + batch.nbytes
                places[-1][1] = at
                if not is_file and seen < (seen := reader.stats.num_dictionary_batches):
                    dictionaries.append([start, at])
                if len(batch) and len(sampled) < _SAMPLED_ROWS:
                    sampled += rows_for_digest(
                        as_one_batch([batch[: _SAMPLED_ROWS - len(sampled)]])
                    )
            has_end = is_file or stream.tell() > at
        if is_compressed or len(dictionaries) > _MOST_DICTIONARIES:
            groups, places = [[0, *(sum(each[n] for each in groups) for n in (1, 2))]], []
        return {
            "schema": base64.b64encode(schema.serialize()).decode(),
            "groups": [each for each in groups if each[1]],
            "places": places,
            "head": head,
            "dictionaries": dictionaries if places else [],
            "has_end": has_end,
            "sample": digest_of_examples(sampled),
        }

    @contextlib.contextmanager
    def _opened(self, file: File) -> Iterator[tuple[Any, Any, bool]]:
        with naming_errors(file, "the data"), contents(file, True) as (stream, is_compressed):
            head = stream.read(2048)
            stream.seek(0)
            if not head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
                raise another_format(file.name, head, "an Arrow file or stream")
            ipc, is_file = _library(file).ipc, head.startswith(b"ARROW1")
            whole = io.BytesIO(stream.read()) if is_file and is_compressed else stream
            yield (ipc.open_file if is_file else ipc.open_stream)(whole), stream, is_compressed

    def _schema_of(self, file: File, reader: Any) -> Any:
        schema = reader.schema.remove_metadata()
        check_names(file, schema.names, self._columns)
        for name in self._columns or ():
            if name not in schema.names:
                raise SourceError(
                    f"{file.name} has no column {name!r}. {suggest(name, schema.names)}"
                )
        return _library(file).schema(map(schema.field, self._columns or schema.names))

    def _batches(self, reader: Any, numbers: Sequence[int] | None = None) -> Iterator[Any]:
        if hasattr(reader, "get_batch"):
            reader = map(reader.get_batch, numbers or range(reader.num_record_batches))
        for batch in reader:
            yield batch.select(self._columns or batch.schema.names).replace_schema_metadata()

    def settle(self, summaries: Sequence[Summary]) -> None:
        self._summaries, pyarrow = summaries, _library(self.files[0])
        distinct = {x["schema"]: file for file, x in zip(self.files, summaries) if x["groups"]}
        schemas = (
            pyarrow.ipc.read_schema(pyarrow.py_buffer(base64.b64decode(x))) for x in distinct
        )
        types = [
            (file.name, dict(zip(x.names, x.types))) for file, x in zip(distinct.values(), schemas)
        ]
        self._common = common_types(types)
        self.columns = list(self._common)
        if len(distinct) > 1:
            self.settled_types = {name: str(kind) for name, kind in self._common.items()}
        for file in [x for x, summary in zip(self.files, summaries) if not summary["has_end"]][:1]:
            logger.warning(
                "%s lacks the mark that ends an Arrow stream, so it may be cut short. Older "
                "writers left that out.",
                printable(file.name),
            )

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


def _library(file: File) -> Any:
    return require_for(file.name, "pyarrow", extra="parquet")
