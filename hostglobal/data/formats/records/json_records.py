"""Finds the records in a file of JSON.

They are one to a line, or the items of one array, or objects that each take several lines. With a
`field`, they are the items of that array in the file's one object. Lines are streamed, and the
other forms are read whole.
"""

import functools
import io
import json
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, BinaryIO

from hostglobal.base import settings, utf8
from hostglobal.base.errors import SourceError, suggest
from hostglobal.data.formats.json_parser import TooManyValuesError, parse_json, parts_of
from hostglobal.data.formats.recognise import another_format, recognise
from hostglobal.data.formats.records.by_record import MOST_RECORD_BYTES, too_large
from hostglobal.io.cache.index import Span
from hostglobal.io.storage.files import File

# A record's span and value, and a function that gives its line until the next record is found.
JsonRecord = tuple[Span, Any, Callable[[], int]]

_IGNORED = b" \t\r\n\x1a"  # the last is DOS's mark for the end of a file
_HEAD_BYTES = 2048  # enough to recognise a format by
_SPACE = re.compile(rb"[ \t\r\n]*")
# A key and its colon, with the space around them.
_KEY = re.compile(rb'[ \t\r\n]*("(?:[^"\\]|\\.)*+")[ \t\r\n]*:[ \t\r\n]*')
# An object whose first line ends where more must follow, as that of an indented one does.
_UNFINISHED_LINE = re.compile(rb"\{(?:[^\r\n]*[{\[,:])?[ \t]*[\r\n]")


def records_in(file: File, stream: BinaryIO, field: str | None) -> Iterator[JsonRecord]:
    """Each record of a file, which may be any JSON value."""
    head = stream.read(_HEAD_BYTES)
    _check_is_json(file, head)
    start = utf8.bom_size(head)
    stream.seek(start)

    opening = head[start:].lstrip()
    if field is not None:
        return _Document(file, stream, start).items_of_field(field)
    if opening.startswith(b"["):
        return _Document(file, stream, start).items()
    if _UNFINISHED_LINE.match(opening):
        return _Document(file, stream, start).objects()
    return _lines(file, stream, start)


def is_one_array(stream: BinaryIO) -> bool:
    """Whether a file is one array, whose items are records however few they are."""
    stream.seek(0)
    head = stream.read(_HEAD_BYTES)
    return head[utf8.bom_size(head) :].lstrip().startswith(b"[")


def _check_is_json(file: File, head: bytes) -> None:
    """Raises if a file's first bytes are those of another format or encoding."""
    recognised = recognise(head, text_too=True)
    if recognised is None:
        # JSON starts with ASCII, so in UTF-16 one of its first two bytes is a NUL.
        utf8.refuse_utf16(head[:4], file.name)
    elif recognised != "JSON text":
        raise another_format(file.name, head, "JSON in UTF-8")


def _lines(file: File, stream: BinaryIO, start: int) -> Iterator[JsonRecord]:
    """The value on each line that is not blank. The stream is at the byte `start`."""
    number = 0

    def current_line() -> int:
        return number

    read_line = functools.partial(stream.readline, MOST_RECORD_BYTES + 1)
    for line in iter(read_line, b""):
        number += 1
        if len(line) > MOST_RECORD_BYTES:
            raise too_large(file, f"on line {number}")
        text = line.rstrip(_IGNORED)
        if text:
            try:
                value = parse_json(text)
            except (ValueError, RecursionError) as error:
                raise _broken(file, number, error, has_lone_returns=b"\r" in text) from None
            yield Span(start, len(text)), value, current_line
        start += len(line)


class _Document:
    """A file whose records are not lines. Places count its bytes from `offset`, after any BOM."""

    def __init__(self, file: File, stream: BinaryIO, offset: int) -> None:
        self._file = file
        self._offset = offset
        self._data = _read_whole(file, stream)

    def items(self) -> Iterator[JsonRecord]:
        """The items of the file's one array."""
        opening = self._after_space(0)
        end = yield from self._items_at(opening)
        self._check_ends_at(end)

    def items_of_field(self, field: str) -> Iterator[JsonRecord]:
        """The items of the array that the file's one object has for a key."""
        name = self._file.name
        opening = self._after_space(0)
        if not self._data.startswith(b"{", opening):
            raise SourceError(f"{name} is not one JSON object, so leave out field={field!r}.")

        # The other values are passed over unparsed, however large they are.
        value_spans: dict[str, tuple[int, int]] = {}
        for start, stop in parts_of(self._data, opening):
            key = _KEY.match(self._data, start, stop)
            if key is None:
                raise self._invalid("Expecting a key in quotes", self._after_space(start))
            key_text = self._parsed(key.start(1), key.end(1))
            value_spans[key_text] = (key.end(), stop)
        self._check_ends_at(self._after_bracket(stop, "}"))

        if field not in value_spans:
            raise SourceError(f"{name} has no field {field!r}. {suggest(field, value_spans)}")
        start, stop = value_spans[field]
        if not self._data.startswith(b"[", start):
            raise SourceError(f"{field!r} of {name} is not a list. As field=, name one of records.")
        end = yield from self._items_at(start)
        if self._after_space(end) != stop:
            raise self._invalid("Expecting ','", self._after_space(end))

    def objects(self) -> Iterator[JsonRecord]:
        """Objects that follow one another, as `jq` prints them. Mostly there is only one."""
        start = self._after_space(0)
        while start < len(self._data):
            if not self._data.startswith(b"{", start):
                raise self._invalid("Expecting '{'", start)
            closing = max(stop for _, stop in parts_of(self._data, start))
            yield self._record(start, closing + 1)
            start = self._after_space(closing + 1)

    def _items_at(self, opening: int) -> Generator[JsonRecord, None, int]:
        """The items of an array. It returns the place after the array."""
        for start, stop in parts_of(self._data, opening):
            first = self._after_space(start)
            # Nothing is lost by an empty array, or by a comma after the last item.
            is_blank_end = first == stop and not self._data.startswith(b",", stop)
            if not is_blank_end:
                yield self._record(first, stop)
        return self._after_bracket(stop, "]")

    def _record(self, start: int, stop: int) -> JsonRecord:
        # Counting lines reads all that comes before, so it is left until an error needs it.
        line = functools.partial(self._line_at, start)
        if stop - start > MOST_RECORD_BYTES:
            raise too_large(self._file, f"on line {line()}")
        size = len(self._data[start:stop].rstrip())
        return Span(self._offset + start, size), self._parsed(start, start + size), line

    def _parsed(self, start: int, stop: int) -> Any:
        """The value that lies between two places."""
        text = self._data[start:stop]
        try:
            return parse_json(text)
        except json.JSONDecodeError as error:
            # Its place counts the record's characters, and the user needs a place in the file.
            place = start + len(error.doc[: error.pos].encode(errors="surrogatepass"))
            problem = "Expecting ','" if error.msg == "Extra data" else error.msg
            raise self._invalid(problem, place) from None
        except UnicodeDecodeError as error:
            raise _broken(self._file, self._line_at(start + error.start), error) from None
        except (ValueError, RecursionError) as error:
            raise _broken(self._file, self._line_at(start), error) from None

    def _after_space(self, place: int) -> int:
        space = _SPACE.match(self._data, place)
        return space.end() if space else place

    def _after_bracket(self, place: int, bracket: str) -> int:
        """The place after a closing bracket, which must be at `place`."""
        if not self._data.startswith(bracket.encode(), place):
            raise self._invalid(f"Expecting ',' or '{bracket}'", place)
        return place + 1

    def _check_ends_at(self, place: int) -> None:
        if place < len(self._data):
            raise self._invalid("Extra data after its one value", self._after_space(place))

    def _line_at(self, place: int) -> int:
        return self._data.count(b"\n", 0, place) + 1

    def _invalid(self, problem: str, place: int) -> SourceError:
        """The error for a fault at some place, worded as one that Python's parser found is."""
        line_start = self._data.rfind(b"\n", 0, place) + 1
        before = self._data[line_start:place].decode(errors="replace")
        after = self._data[place : place + 80].decode(errors="replace")
        error = json.JSONDecodeError(problem, before + after, len(before))
        return _broken(self._file, self._line_at(place), error)


def _read_whole(file: File, stream: BinaryIO) -> bytes:
    """The rest of a stream, without the space at its end."""
    most = settings.memory() // 2
    data = io.BytesIO()
    read_chunk = functools.partial(stream.read, 1 << 20)
    for chunk in iter(read_chunk, b""):
        data.write(chunk)
        if data.tell() > most:
            raise SourceError(
                f"{file.name} is one JSON array or object of more than {most:,} bytes, half of "
                f"{settings.name_of('memory')}. Write one record to a line."
            )
    return data.getvalue().rstrip(_IGNORED)


def _broken(
    file: File, line: int, error: Exception, *, has_lone_returns: bool = False
) -> SourceError:
    """The error for a record that cannot be parsed."""
    if isinstance(error, UnicodeDecodeError):
        return utf8.bad_byte(file.name, line, error)

    if isinstance(error, json.JSONDecodeError):
        problem = f"not valid JSON at column {error.colno}: {error.msg}"
        rest_of_line = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        if rest_of_line:
            problem += f" (at {rest_of_line!r})"
        fix = "Write each record whole on a line of its own, or all in one array."
        if has_lone_returns:
            fix = "Its lines end in a carriage return alone; save it with LF or CRLF."
    elif isinstance(error, TooManyValuesError):
        problem = str(error)
        fix = "If it holds a list of records, name that as field=. Otherwise split or remove it."
    else:
        problem = f"{error!s:.100}"
        fix = "Mend or remove that record."
    return SourceError(f"{file.name}, line {line}: {problem}. {fix}")
