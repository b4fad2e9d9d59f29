"""JSON records: one to a line, or the items of one array."""

import codecs
import functools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from hostglobal import arguments, settings
from hostglobal.cache.entries import Summary
from hostglobal.cache.index import Span
from hostglobal.errors import SourceError, printable, suggest
from hostglobal.examples.reader import Reader
from hostglobal.formats.by_record import (
    MOST_RECORD_BYTES,
    Record,
    RecordFormat,
    RecordReader,
    too_large,
)
from hostglobal.formats.listing import COMPRESSED, find
from hostglobal.formats.recognise import another_format, recognise
from hostglobal.storage.files import File, Paths

logger = logging.getLogger("hostglobal")

_MOST_COLUMNS = 10_000
_SPACE = re.compile(r"[ \t\r\n]*")
_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}
_MAY_HAVE_FLOATS = {float, dict, list}
_IGNORED = b" \t\r\n\x1a"  # the last is DOS's mark for the end of a file


def jsonl(paths: Paths, *, columns: Sequence[str] | None = None) -> Reader:
    """A source whose examples are the files' objects. They may be plain, `.gz` or `.zst`.

    A key that a record lacks is None. Numbers that are floats anywhere are floats everywhere.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs.
      columns: The keys to read; all by default.

    Raises:
      SourceError: A file is missing or damaged, or a line is no JSON object.
    """
    return RecordReader(JsonFormat(files_of(paths), arguments.names("columns", columns)))


def files_of(paths: Paths) -> list[File]:
    return find(paths, rf"(?<!dataset_info)(?<!dataset_infos)\.(jsonl?|ndjson){COMPRESSED}")


class JsonFormat(RecordFormat):
    name = "jsonl"
    columns: list[str]

    def __init__(self, files: Sequence[File], columns: list[str] | None) -> None:
        super().__init__(files)
        self._wanted = columns

    def settle(self, summaries: Sequence[Summary]) -> None:
        files, columns = self.files, self._wanted
        known = dict.fromkeys(key for summary in summaries for key in summary["keys"])
        for name in columns or ():
            if name not in known:
                raise SourceError(
                    f"no record of {files[0].name}, or of the other files, has the key {name!r}. "
                    + suggest(name, known)
                )
        if all(summary.get("may_be_a_table") for summary in summaries):
            logger.warning(
                "%s has one JSON object, and so is one example. If that is a whole table, write "
                'one record to a line, as pandas does with orient="records", lines=True.',
                printable(files[0].name),
            )
        self.columns = columns or list(known)
        self._floats = {tuple(path) for summary in summaries for path in summary["floats"]}
        if any(each["count"] and len(each["floats"]) < len(self._floats) for each in summaries):
            self.settled_types = sorted(self._floats)

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Iterator[Span]:
        file, head = self.files[number], stream.read(2048)
        start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        if json.detect_encoding(head) not in ("utf-8", "utf-8-sig") and not recognise(
            head, text_too=True
        ):
            raise SourceError(f"{file.name} is not in UTF-8, but perhaps UTF-16. Save it as UTF-8.")
        if recognise(head, text_too=True) not in (None, "JSON text"):
            raise another_format(file.name, head, "JSON in UTF-8")
        stream.seek(start)
        is_array = head[start:].lstrip().startswith(b"[")
        count, keys = 0, dict[str, None]()
        floats: set[tuple[str, ...]] = set()
        for span, value, line in (_items if is_array else _lines)(file, stream, start):
            if type(value) is not dict:
                raise SourceError(
                    f"{file.name}, line {line()}: found {json.dumps(value):.40}, but a record is "
                    'an object, such as {"text": ...}.'
                )
            if not value.keys() <= keys.keys():
                keys |= dict.fromkeys(value)
            _note_floats(value, (), floats)
            if len(keys) + len(floats) > _MOST_COLUMNS:
                raise SourceError(
                    f"{file.name}, line {line()}: more than {_MOST_COLUMNS:,} different keys. "
                    "Write one record to a line, with the same keys."
                )
            yield span
            count += 1
        summary |= {"keys": list(keys), "floats": sorted(floats)}
        if count == 1 and any(type(part) in (dict, list) for part in value.values()):
            summary["may_be_a_table"] = True

    def stored(self, record: Record) -> Any:
        return json.dumps(json.loads(record.data), sort_keys=True)

    def decode(self, record: Record) -> dict[str, Any]:
        return self._decode(self.columns, record)

    def decoder_of(self, columns: Sequence[str]) -> Callable[[Record], Any]:
        are_known = columns and set(columns) <= set(self.columns)
        return functools.partial(self._decode, columns) if are_known else self.decode

    def _decode(self, columns: Sequence[str], record: Record) -> dict[str, Any]:
        found = _parser()(record.data)
        return {name: self._as_numpy(found.get(name), (name,)) for name in columns}

    def _as_numpy(self, value: Any, path: tuple[str, ...]) -> Any:
        kind = type(value)
        if kind is dict:
            return {key: self._as_numpy(part, (*path, key)) for key, part in value.items()}
        if kind is not list and kind not in _DTYPES:
            return value
        kinds = set(map(type, value)) if kind is list else {kind}
        if kinds <= {int, float} or kinds == {bool}:
            dtype = np.bool_ if kinds == {bool} else _DTYPES[float if path in self._floats else int]
            try:
                return np.array(value, dtype)[()]
            except OverflowError:  # too large for 64 bits
                return value
        items = [self._as_numpy(item, path) for item in value]
        forms = {(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in items}
        return np.stack(items) if len(forms) == 1 and None not in forms else items


@functools.cache
def _parser() -> Callable[[bytes], Any]:
    """pydantic's is twice as fast as Python's. That takes what it refuses, and words the errors."""
    from pydantic_core import from_json

    def parse(data: bytes) -> Any:
        try:
            return from_json(data, cache_strings="keys")
        except ValueError:
            return json.loads(data)

    return parse


def _note_floats(value: Any, path: tuple[str, ...], floats: set[tuple[str, ...]]) -> None:
    if type(value) is float:
        floats.add(path)
    elif type(value) is dict:
        for key, part in value.items():
            if type(part) in _MAY_HAVE_FLOATS:
                _note_floats(part, (*path, key), floats)
    elif type(value) is list and not set(map(type, value)) <= {int, str}:
        for item in value:
            _note_floats(item, path, floats)


def _lines(file: File, stream: BinaryIO, start: int) -> Iterator[tuple[Span, Any, Any]]:
    """Each record's span and value, and a function that gives its line."""
    number, parse = 0, _parser()
    while line := stream.readline(MOST_RECORD_BYTES + 1):
        number += 1
        if len(line) > MOST_RECORD_BYTES:
            raise too_large(file, f"on line {number}")
        if text := line.rstrip(_IGNORED):
            try:
                value = parse(text)
            except (ValueError, RecursionError) as error:
                raise _broken(file, number, error, text) from None
            yield Span(start, len(text)), value, lambda: number  # noqa: B023
        start += len(line)


def _items(file: File, stream: BinaryIO, start: int) -> Iterator[tuple[Span, Any, Any]]:
    most, data = settings.memory() // 2, bytearray()
    while len(data) <= most and (more := stream.read(1 << 20)):
        data += more
    if len(data) > most:
        raise SourceError(
            f"{file.name} is one JSON array of more than {most:,} bytes, half of "
            f"{settings.name_of('memory')}. Write one record to a line."
        )
    # In Latin-1 a character's place is its byte's, and JSON's own marks are what they were.
    text, decoder = data.decode("latin-1"), json.JSONDecoder()
    del data
    text = text.rstrip(_IGNORED.decode())

    def after_space(place: int) -> int:
        return _SPACE.match(text, place).end()  # type: ignore[union-attr]

    def line() -> int:
        return text.count("\n", 0, at) + 1

    at = after_space(after_space(0) + 1)
    try:
        while text[at : at + 1] != "]":
            stop = decoder.raw_decode(text, at)[1]
            if stop - at > MOST_RECORD_BYTES:
                raise too_large(file, f"on line {line()}")
            yield Span(start + at, stop - at), json.loads(text[at:stop].encode("latin-1")), line
            at = after_space(stop)
            if text[at : at + 1] not in (",", "]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            at = after_space(at + (text[at] == ","))
        if after_space(at + 1) != len(text):
            raise json.JSONDecodeError("Extra data after the array", text, at + 1)
    except (ValueError, RecursionError) as error:
        raise _broken(file, getattr(error, "lineno", line()), error, b"") from None


def _broken(file: File, line: int, error: Exception, text: bytes) -> SourceError:
    if isinstance(error, UnicodeDecodeError):
        found, fix = f"the byte {error.object[error.start]:#x} is not UTF-8", "Save it as UTF-8."
    elif isinstance(error, json.JSONDecodeError):
        found = f"not valid JSON at column {error.colno}: {error.msg}"
        fix = "Write each record whole on a line of its own, or all in one array."
        if b"\r" in text:
            fix = "Its lines end in a carriage return alone; save it with LF or CRLF."
    else:
        found, fix = f"{error!s:.100}", "Mend or remove that record."
    return SourceError(f"{file.name}, line {line}: {found}. {fix}")
