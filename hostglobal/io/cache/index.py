"""An index of where records lie.

It has a row for each: its start (uint64) and size (uint32), a CRC-32 of those, its number and its
note (uint32), and the format's note on it, filled with zeros to the longest.

A note far longer than the rest would make every row that wide, so it lies after the last row
instead. Its own row has the CRC-32 inverted, and as its note the long one's start in the table
(uint64), size and CRC-32 (uint32 each). A reader that does not know of these sees a damaged row.
"""

import array
import dataclasses
import functools
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hostglobal.io.storage.files import File

ROW = struct.Struct("<QII")
_COLUMNS = np.dtype([("start", "<u8"), ("size", "<u4"), ("check", "<u4")])
_POINTER = struct.Struct("<QII")
_INVERTED = 0xFFFFFFFF
_NEVER_LONG, _LONG_OVER_MEAN = 256, 4  # bytes of a note, and times the mean
_CHECKED_AT_ONCE = 1 << 15  # rows, which then stay in the processor's cache


class Span(NamedTuple):
    """Where a record lies in its file's contents."""

    start: int
    size: int
    note: bytes = b""  # must not end in a zero


@dataclasses.dataclass
class Spans:
    starts: np.ndarray
    sizes: np.ndarray
    notes: dict[int, bytes]

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Spans":
        starts, sizes, notes = array.array("q"), array.array("q"), dict[int, bytes]()
        for number, (start, size, note) in enumerate(spans):
            starts.append(start)
            sizes.append(size)
            if note:
                notes[number] = note
        return cls(np.asarray(starts), np.asarray(sizes), notes)

    def at(self, number: int) -> Span:
        return Span(int(self.starts[number]), int(self.sizes[number]), self.notes.get(number, b""))

    def as_table(self) -> np.ndarray:
        """The index without the notes, as a row of bytes for each."""
        rows = np.empty(len(self.starts), _COLUMNS)
        rows["start"], rows["size"], rows["check"] = self.starts, self.sizes, np.arange(len(rows))
        table = rows.view(np.uint8).reshape(-1, ROW.size)
        rows["check"] = crc_of_rows(table)
        return table

    def width(self) -> int:
        """Of a row that holds all but the long notes."""
        sizes = list(map(len, self.notes.values()))
        most = max(_NEVER_LONG, _LONG_OVER_MEAN * sum(sizes) // max(len(self.starts), 1))
        return ROW.size + max((n if n <= most else _POINTER.size for n in sizes), default=0)

    def with_notes(self, width: int) -> tuple[bytes, int]:
        """The index with rows of that width, and how many long notes follow the rows."""
        table = self.as_table()
        if not self.notes:
            return table.tobytes(), 0
        notes = [self.notes.get(number, b"") for number in range(len(table))]
        long = {number: note for number, note in self.notes.items() if ROW.size + len(note) > width}
        start = len(table) * width
        for number, note in long.items():
            notes[number] = _POINTER.pack(start, len(note), zlib.crc32(note)).rstrip(b"\0")
            start += len(note)
        checks = table.view(_COLUMNS)[:, 0]["check"]
        checks[:] = list(map(zlib.crc32, notes, checks.tolist()))
        checks[list(long)] ^= _INVERTED
        filled = np.array(notes, f"S{width - ROW.size}")[:, None].view(np.uint8)
        return b"".join([np.hstack([table, filled]).tobytes(), *long.values()]), len(long)


def span_in(entry: File, table_start: int, row: bytes, number: int) -> Span:
    """Checks and reads a row of an entry's index."""
    if len(row) >= ROW.size:
        start, size, crc = ROW.unpack_from(row)
        note = row[ROW.size :].rstrip(b"\0")
        found = zlib.crc32(note, zlib.crc32(ROW.pack(start, size, number & 0xFFFFFFFF)))
        if found == crc:
            return Span(start, size, note)
        if found == crc ^ _INVERTED:
            at, length, crc = _POINTER.unpack_from(note.ljust(_POINTER.size, b"\0"))
            if length and table_start + at + length <= entry.size:
                (note,) = entry.read([table_start + at], [length])
                if zlib.crc32(note) == crc:
                    return Span(start, size, note)
    raise entry.changed(f"row {number} of its index fails its checksum")


def spans_in(rows: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The starts and sizes in many rows without notes, and which rows fail their checksums.

    The rows are written to.
    """
    columns = rows.view(_COLUMNS)[:, 0]
    crcs, columns["check"] = columns["check"].copy(), numbers
    is_damaged = crc_of_rows(rows) != crcs
    return columns["start"].astype(np.int64), columns["size"].astype(np.int64), is_damaged


def crc_of_rows(rows: np.ndarray) -> np.ndarray:
    """`zlib.crc32` of each row of bytes. It is linear, so each byte's part can be looked up."""
    crcs = np.full(len(rows), zlib.crc32(bytes(rows.shape[1])), np.uint32)
    for first in range(0, len(rows), _CHECKED_AT_ONCE):
        some = slice(first, first + _CHECKED_AT_ONCE)
        for column, parts in zip(rows[some].T, _crc_parts(rows.shape[1])):
            crcs[some] ^= parts.take(column)
    return crcs


@functools.cache
def _crc_parts(width: int) -> np.ndarray:
    alone = np.eye(width, dtype=np.uint8)[:, None] * np.arange(256, dtype=np.uint8)[:, None]
    crcs = np.array([[zlib.crc32(row) for row in place] for place in alone], np.uint32)
    parts: np.ndarray = crcs ^ crcs[0, 0]
    return parts
