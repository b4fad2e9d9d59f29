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
_NEVER_LONG = 256  # bytes of a note
_LONG_OVER_MEAN = 4  # a note is long if it is more than so many times the mean
_CHECKED_AT_ONCE = 1 << 15  # rows, which then stay in the processor's cache


class Span(NamedTuple):
    """Where a record lies in its file's contents."""

    start: int
    size: int
    note: bytes = b""  # must not end in a zero


@dataclasses.dataclass
class Spans:
    """The spans of all of a file's records. `notes` has those that are not empty, by number."""

    starts: np.ndarray
    sizes: np.ndarray
    notes: dict[int, bytes]

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Spans":
        starts = array.array("q")
        sizes = array.array("q")
        notes = {}
        for number, (start, size, note) in enumerate(spans):
            starts.append(start)
            sizes.append(size)
            if note:
                notes[number] = note
        return cls(np.asarray(starts), np.asarray(sizes), notes)

    def at(self, number: int) -> Span:
        return Span(int(self.starts[number]), int(self.sizes[number]), self.notes.get(number, b""))

    def as_table(self) -> np.ndarray:
        """The index without the notes, as a row of bytes for each record."""
        rows = np.empty(len(self.starts), _COLUMNS)
        rows["start"] = self.starts
        rows["size"] = self.sizes

        # The check is taken with the row's number in its place, so a row that has moved fails it.
        rows["check"] = np.arange(len(rows))
        table = rows.view(np.uint8).reshape(-1, ROW.size)
        rows["check"] = crc_of_rows(table)
        return table

    def width(self) -> int:
        """The bytes of a row that holds any short note, or a pointer to a long one."""
        sizes = list(map(len, self.notes.values()))
        longest = max(_NEVER_LONG, _LONG_OVER_MEAN * sum(sizes) // max(len(self.starts), 1))
        sizes_in_row = (size if size <= longest else _POINTER.size for size in sizes)
        return ROW.size + max(sizes_in_row, default=0)

    def with_notes(self, width: int) -> tuple[bytes, int]:
        """The index with rows of that width, and how many long notes follow the rows."""
        table = self.as_table()
        if not self.notes:
            return table.tobytes(), 0

        room = width - ROW.size
        notes = [self.notes.get(number, b"") for number in range(len(table))]
        long_notes = {number: note for number, note in self.notes.items() if len(note) > room}
        start = len(table) * width
        for number, note in long_notes.items():
            notes[number] = _POINTER.pack(start, len(note), zlib.crc32(note)).rstrip(b"\0")
            start += len(note)

        # Each row's CRC goes on over its note.
        checks = table.view(_COLUMNS)[:, 0]["check"]
        checks[:] = list(map(zlib.crc32, notes, checks.tolist()))
        checks[list(long_notes)] ^= _INVERTED

        filled_notes = np.array(notes, f"S{room}")[:, None].view(np.uint8)
        rows = np.hstack([table, filled_notes]).tobytes()
        return b"".join([rows, *long_notes.values()]), len(long_notes)


def span_in(entry: File, table_start: int, row: bytes, number: int) -> Span:
    """Checks and reads a row of an entry's index."""
    if len(row) >= ROW.size:
        start, size, stored_crc = ROW.unpack_from(row)
        note = row[ROW.size :].rstrip(b"\0")
        crc = zlib.crc32(note, zlib.crc32(ROW.pack(start, size, number & 0xFFFFFFFF)))
        if crc == stored_crc:
            return Span(start, size, note)
        if crc == stored_crc ^ _INVERTED:
            long_note = _read_long_note(entry, table_start, pointer=note)
            if long_note is not None:
                return Span(start, size, long_note)
    raise entry.changed(f"row {number} of its index fails its checksum")


def _read_long_note(entry: File, table_start: int, pointer: bytes) -> bytes | None:
    """The note that a row points to, or None if it is damaged."""
    start, size, crc = _POINTER.unpack_from(pointer.ljust(_POINTER.size, b"\0"))
    if not size or table_start + start + size > entry.size:
        return None
    (note,) = entry.read([table_start + start], [size])
    return note if zlib.crc32(note) == crc else None


def spans_in(rows: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The starts and sizes in many rows without notes, and which rows fail their checksums.

    The rows are written to.
    """
    columns = rows.view(_COLUMNS)[:, 0]
    stored_crcs = columns["check"].copy()
    columns["check"] = numbers
    is_damaged = crc_of_rows(rows) != stored_crcs
    return columns["start"].astype(np.int64), columns["size"].astype(np.int64), is_damaged


def crc_of_rows(rows: np.ndarray) -> np.ndarray:
    """`zlib.crc32` of each row of bytes, with no call for each."""
    # A CRC is linear: a row's is that of a row of zeros, XORed with a part for each of its bytes.
    width = rows.shape[1]
    crcs = np.full(len(rows), zlib.crc32(bytes(width)), np.uint32)
    for first in range(0, len(rows), _CHECKED_AT_ONCE):
        piece = slice(first, first + _CHECKED_AT_ONCE)
        for column, parts in zip(rows[piece].T, _crc_parts(width)):
            crcs[piece] ^= parts.take(column)
    return crcs


@functools.cache
def _crc_parts(width: int) -> np.ndarray:
    """What each value of a byte adds to the CRC of a row, by its place and then by that value."""
    crcs = np.empty((width, 256), np.uint32)
    for place in range(width):
        row = bytearray(width)
        for value in range(256):
            row[place] = value
            crcs[place, value] = zlib.crc32(row)
    return crcs ^ np.uint32(zlib.crc32(bytes(width)))
