"""Parses one JSON value, and finds the parts of JSON text without parsing them.

Parsed JSON can take a hundred times the memory of its text. So a long text is first measured by its
*marks*: the brackets, commas and colons that are outside its strings. The marks also show where
the items of an array lie, which lets each be parsed alone.
"""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

MOST_PARSED_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 20
_QUOTE = ord('"')


def _table_of(values: dict[str, int]) -> np.ndarray:
    """A number for each byte, which is 0 but for these characters."""
    table = np.zeros(256, np.int16)
    for character, value in values.items():
        table[ord(character)] = value
    return table


# About how many bytes of memory the Python object takes that each mark opens or adds.
_COSTS = _table_of({"{": 224, "[": 96, ",": 32, ":": 64})
_DEPTH_CHANGES = _table_of({"{": 1, "[": 1, "}": -1, "]": -1})
_IS_MARK_OR_QUOTE = _table_of(dict.fromkeys('{}[],:"', 1)).astype(bool)
_ALWAYS_SMALL = MOST_PARSED_BYTES // int(_COSTS.max())  # bytes of text


class TooManyValuesError(ValueError):
    """A text would take too much memory once it is parsed."""


def parse_json(data: bytes) -> Any:
    """What `json.loads` gives or raises, unless that would take more than `MOST_PARSED_BYTES`."""
    if len(data) > _ALWAYS_SMALL:
        _check_size(data)
    # pydantic's parser is twice as fast. Python's takes what that refuses, and words the errors.
    try:
        return _fast_parser()(data, cache_strings="keys")
    except ValueError:
        return json.loads(data)


@functools.cache
def _fast_parser() -> Callable[..., Any]:
    # It is imported here, so that a program which reads no JSON does not wait for it.
    from pydantic_core import from_json

    return from_json


def _check_size(data: bytes) -> None:
    """Raises if a text has more values than can be parsed within the limit."""
    size = 0
    for _, marks in _marks(data, 0):
        size += int(_COSTS[marks].sum())
        if size > MOST_PARSED_BYTES:
            raise TooManyValuesError(
                "the record has millions of values, which would take more than 1 GiB of memory"
            )


def parts_of(data: bytes, opening: int) -> Iterator[tuple[int, int]]:
    """The start and the stop of each part of the array or object whose bracket is at `opening`.

    The parts are what lies between its own commas, and are not checked. The last one stops at the
    closing bracket, or at the end of `data` if there is none.
    """
    start = opening + 1
    depth = 0
    for places, marks in _marks(data, opening):
        # The depth after each mark is 1 within this array or object, and 0 once it has closed.
        depths = depth + np.cumsum(_DEPTH_CHANGES[marks])
        is_own_comma = (depths == 1) & (marks == ord(","))
        is_closed = depths == 0
        for number in np.flatnonzero(is_own_comma | is_closed).tolist():
            stop = int(places[number])
            yield start, stop
            if is_closed[number]:
                return
            start = stop + 1
        if len(depths):
            depth = int(depths[-1])
    yield start, len(data)


def _marks(data: bytes, start: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places of the marks from `start` on, and their bytes, a chunk at a time."""
    quotes_before = 0
    chunk_bytes = 1 << 10  # it grows, so that a small object in a large file is quick to find
    while start < len(data):
        # With the escapes blanked, every quote opens or closes a string.
        chunk = data[start : start + chunk_bytes]
        chunk = chunk.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        codes = np.frombuffer(chunk, np.uint8)
        places = np.flatnonzero(_IS_MARK_OR_QUOTE[codes])
        is_quote = codes[places] == _QUOTE

        # A mark is outside all strings if an even number of quotes come before it.
        is_outside = (quotes_before + np.cumsum(is_quote)) % 2 == 0
        places = places[is_outside & ~is_quote]
        yield start + places, codes[places]

        quotes_before += int(is_quote.sum())
        start += len(chunk)
        if chunk.endswith(b"\\"):  # it escapes the next chunk's first byte
            start += 1
        chunk_bytes = min(2 * chunk_bytes, _CHUNK_BYTES)
