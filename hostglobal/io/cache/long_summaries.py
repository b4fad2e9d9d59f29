"""Summaries that are too long to parse at every start, such as one with a row for each block.

A recipe may *abridge* such a summary to the little that a start needs. The whole one is then kept
compressed, and is parsed only when that one file is used. It lies either in memory, as bytes, or in
the table of a manifest, as an `Excerpt`.
"""

import json
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from hostglobal.io.cache.store import Store
from hostglobal.io.storage.files import LostEntryError

_WINDOW_BYTES = 1 << 20
_FASTEST = 1


def pack(summary: Any) -> bytes:
    return zlib_ng.compress(json.dumps(summary, separators=(",", ":")).encode(), _FASTEST)


def unpack(packed: bytes) -> Any:
    return json.loads(zlib_ng.decompress(packed))


class Table:
    """The packed summaries in one manifest, which has that `name` and `size`.

    It is read a window at a time, so that going through all the files takes few requests.
    """

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store = store
        self._name = name
        self._size = size
        self._window = (0, b"")  # its start and its bytes, together since threads share them
        self._is_lost = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_window": (0, b"")}

    def read(self, start: int, size: int) -> bytes | None:
        """Some bytes of the manifest, or None if it is gone or has been replaced."""
        if self._is_lost:
            return None

        window_start, window = self._window
        if not window_start <= start <= start + size <= window_start + len(window):
            try:
                file = self._store.open(self._name, self._size)
                (window,) = file.read([start], [max(size, _WINDOW_BYTES)])
            except LostEntryError:
                self._is_lost = True
                return None
            window_start = start
            self._window = (window_start, window)

        offset = start - window_start
        return window[offset : offset + size]


class Excerpt(NamedTuple):
    """Where one packed summary lies in a manifest."""

    table: Table
    start: int
    size: int
    crc: int


def bytes_of(packed: bytes | Excerpt) -> bytes | None:
    """A packed summary, wherever it lies, or None if that place is damaged."""
    if isinstance(packed, bytes):
        return packed
    content = packed.table.read(packed.start, packed.size)
    if content is None or zlib_ng.crc32(content) != packed.crc:
        return None
    return content
