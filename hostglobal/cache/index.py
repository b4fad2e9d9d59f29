"""An index of where records lie.

It has a row for each: its start (uint64) and size (uint32), a CRC-32 of those, its number and its
note (uint32), and the format's note on it, filled with zeros to the longest.
"""

import array
import dataclasses
import functools
import struct
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hostglobal.storage.files import File

ROW = struct.Struct("<QII")
_COLUMNS = np.dtype([("start", "<u8"), ("size", "<u4"), ("check", "<u4")])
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
        """The index, as a row of bytes for each."""
        rows = np.empty(len(self.starts), _COLUMNS)
        rows["start"], rows["size"], rows["check"] = self.starts, self.sizes, np.arange(len(rows))
        table = rows.view(np.uint8).reshape(-1, ROW.size)
        rows["check"] = crc_of_rows(table)
        if not self.notes:
            return table
        checks = rows["check"].tolist()
        notes = [self.notes.get(number, b"") for number in range(len(rows))]
        rows["check"] = list(map(zlib.crc32, notes, checks))
        return np.hstack([table, np.array(notes)[:, None].view(np.uint8)])


def span_in(entry: File, row: bytes, number: int) -> Span:
    """Checks and reads a row of an entry's index."""
    if len(row) >= ROW.size:
        start, size, crc = ROW.unpack_from(row)
        note = row[ROW.size :].rstrip(b"\0")
        if zlib.crc32(note, zlib.crc32(ROW.pack(start, size, number & 0xFFFFFFFF))) == crc:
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
