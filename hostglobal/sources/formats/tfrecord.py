"""Random access to a TFRecord file, through an index of where its records start.

A record is its length (8 bytes), a checksum of that (4), the data, and a checksum of the data (4).
An index file is, in little-endian: 8 magic bytes, a version (uint32), a CRC-32 of the offsets
(uint32), then each record's offset and the file's size (uint64 each).
"""

import hashlib
import os
import struct
import zlib
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from hostglobal.errors import SourceError
from hostglobal.extras import require
from hostglobal.sources.formats.magic import mask
from hostglobal.storage import cache
from hostglobal.storage.files import File

INDEX_VERSION = 1
_INDEX_MAGIC = b"HGTFRIDX"
_INDEX_HEADER = struct.Struct("<8sII")
_RECORD_HEADER = struct.Struct("<QI")
_FRAMING = _RECORD_HEADER.size + 4
_SAMPLED_BYTES = 4096


class TFRecordFile:
    """Keeps no file open. A cached index that has other than `expected` records is built again."""

    def __init__(self, file: File, expected: int | None = None) -> None:
        self.file = file
        self._crc: Callable[[bytes], int] = require("google_crc32c", extra="tfds").value
        # No folder is in the name, so that another mount of the file finds the same index.
        ends = file.read([0, max(0, file.size - _SAMPLED_BYTES)], [_SAMPLED_BYTES] * 2)
        key = os.fsencode(f"{file.path.name}/{file.size}/") + b"".join(ends)
        self._index_path = _index_path(key + b"/%d" % file.stamp.modified)
        offsets = _read_index(self._index_path)
        if offsets is None and _is_younger(unstamped := _index_path(key), file):
            offsets = _read_index(unstamped)  # as the first release named it
        self._is_from_cache = True
        if offsets is None or offsets[-1] != file.size or expected not in (None, len(offsets) - 1):
            offsets = self._build_index()
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, numbers: Sequence[int]) -> list[bytes]:
        is_from_cache = self._is_from_cache
        try:
            return self._read(numbers)
        except SourceError:  # it may have been rewritten, and given its old time
            if not is_from_cache or len(offsets := self._build_index()) != len(self._offsets):
                raise
            self._offsets = offsets
            return self._read(numbers)

    def _read(self, numbers: Sequence[int]) -> list[bytes]:
        wanted, offsets = np.asarray(numbers), self._offsets
        starts, sizes = offsets[wanted].tolist(), (offsets[wanted + 1] - offsets[wanted]).tolist()
        records = []
        for number, start, framed in zip(numbers, starts, self.file.read(starts, sizes)):
            data = framed[_RECORD_HEADER.size : -4]
            if self._length(framed, number, start) != len(framed) - _FRAMING:
                raise self._damaged(number, start, f"does not fit the index {self._index_path}")
            if mask(self._crc(data)) != int.from_bytes(framed[-4:], "little"):
                raise self._damaged(number, start, "fails its checksum")
            records.append(data)
        return records

    def _build_index(self) -> np.ndarray:
        offsets = self._scan()
        body = offsets.astype("<u8").tobytes()
        header = _INDEX_HEADER.pack(_INDEX_MAGIC, INDEX_VERSION, zlib.crc32(body))
        cache.write(self._index_path, header + body)
        self._is_from_cache = False
        return offsets

    def _scan(self) -> np.ndarray:
        offsets = array("Q", [0])
        with self.file.reading() as opened:
            while (start := offsets[-1]) < self.file.size:
                number = len(offsets) - 1
                header = os.pread(opened.fileno(), _RECORD_HEADER.size, start)
                stop = start + _FRAMING + self._length(header, number, start)
                if stop > self.file.size:
                    raise self._damaged(number, start, "is cut short")
                offsets.append(stop)
        return np.frombuffer(offsets, np.uint64)

    def _length(self, framed: bytes, number: int, start: int) -> int:
        if len(framed) < _RECORD_HEADER.size:
            raise self._damaged(number, start, "is cut short")
        length, checksum = _RECORD_HEADER.unpack_from(framed)
        if mask(self._crc(framed[:8])) != checksum:
            raise self._damaged(number, start, "has a length that fails its checksum")
        return int(length)

    def _damaged(self, number: int, start: int, how: str) -> SourceError:
        return SourceError(
            f"{self.file.path} is damaged: record {number}, at byte {start}, {how}. "
            "Copy or prepare it again."
        )


def _index_path(key: bytes) -> Path:
    return cache.entry_path("tfrecord", f"{hashlib.sha256(key).hexdigest()[:32]}.idx")


def _is_younger(index: Path, file: File) -> bool:
    """Whether an index came after the file's last change, by a time that no copy preserves."""
    try:
        return index.stat().st_ctime_ns >= file.path.stat().st_ctime_ns
    except OSError:
        return False


def _read_index(path: Path) -> np.ndarray | None:
    """The offsets in an index file, or None if it is missing, damaged or of another version."""
    try:
        content = path.read_bytes()
        header, body = _INDEX_HEADER.unpack_from(content), content[_INDEX_HEADER.size :]
    except (OSError, struct.error):
        return None
    if header != (_INDEX_MAGIC, INDEX_VERSION, zlib.crc32(body)) or not body:
        return None
    return np.frombuffer(body, "<u8")
