"""Random access to a TFRecord file, through an index of where its records start.

A record is its length (8 bytes), a checksum of that (4), the data, and a checksum of the data (4).
An index file is, in little-endian: 8 magic bytes, a version (uint32), a CRC-32 of the offsets
(uint32), then each record's offset and the file's size (uint64 each).
"""

import contextlib
import functools
import hashlib
import logging
import os
import struct
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from hostglobal.errors import SourceError
from hostglobal.extras import require
from hostglobal.sources.base import file_size

logger = logging.getLogger("hostglobal")

INDEX_VERSION = 1
_INDEX_MAGIC = b"HGTFRIDX"
_INDEX_HEADER = struct.Struct("<8sII")
_RECORD_HEADER = struct.Struct("<QI")
_FRAMING = _RECORD_HEADER.size + 4
_SAMPLED_BYTES = 4096


class TFRecordFile:
    """Keeps no file open, so any number can be in use, on any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._crc: Callable[[bytes], int] = require("google_crc32c", extra="tfds").value
        size = file_size(path)
        with self._opened() as file:
            # Named by contents, so that a copy or another mount of the file finds the same index.
            ends = os.pread(file, _SAMPLED_BYTES, 0)
            ends += os.pread(file, _SAMPLED_BYTES, max(0, size - _SAMPLED_BYTES))
            name = hashlib.sha256(os.fsencode(f"{path.name}/{size}/") + ends).hexdigest()[:32]
            self._index_path = index_folder() / f"{name}.idx"
            offsets = read_index(self._index_path)
            if offsets is None or offsets[-1] != size:
                offsets = self._scan(file, size)
                _write_index(self._index_path, offsets)
        self._offsets = offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, numbers: Sequence[int]) -> list[bytes]:
        wanted = np.asarray(numbers)
        spans = zip(numbers, self._offsets[wanted].tolist(), self._offsets[wanted + 1].tolist())
        records = []
        with self._opened() as file:
            for number, start, stop in spans:
                framed = os.pread(file, stop - start, start)
                data = framed[_RECORD_HEADER.size : -4]
                if self._length(framed, number, start) != stop - start - _FRAMING:
                    raise self._damaged(number, start, f"does not fit the index {self._index_path}")
                if self._checksum(data) != int.from_bytes(framed[-4:], "little"):
                    raise self._damaged(number, start, "fails its checksum")
                records.append(data)
        return records

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            with self.path.open("rb", buffering=0) as file:
                yield file.fileno()
        except OSError as error:
            raise SourceError(f"{self.path} cannot be read: {error.strerror}.") from None

    def _scan(self, file: int, size: int) -> np.ndarray:
        offsets = array("Q", [0])
        while (start := offsets[-1]) < size:
            number = len(offsets) - 1
            header = os.pread(file, _RECORD_HEADER.size, start)
            stop = start + _FRAMING + self._length(header, number, start)
            if stop > size:
                raise self._damaged(number, start, "is cut short")
            offsets.append(stop)
        return np.frombuffer(offsets, np.uint64)

    def _length(self, framed: bytes, number: int, start: int) -> int:
        if len(framed) < _RECORD_HEADER.size:
            raise self._damaged(number, start, "is cut short")
        length, checksum = _RECORD_HEADER.unpack_from(framed)
        if self._checksum(framed[:8]) != checksum:
            raise self._damaged(number, start, "has a length that fails its checksum")
        return int(length)

    def _checksum(self, data: bytes) -> int:
        crc = self._crc(data)
        return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF

    def _damaged(self, number: int, start: int, how: str) -> SourceError:
        return SourceError(
            f"{self.path} is damaged: record {number}, at byte {start}, {how}. "
            "Copy or prepare it again."
        )


def index_folder() -> Path:
    """Indexes live apart from the data, which may be read-only."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HOSTGLOBAL_CACHE") or Path(cache, "hostglobal")) / "tfrecord"


def read_index(path: Path) -> np.ndarray | None:
    """The offsets in an index file, or None if it is missing, damaged or of another version."""
    try:
        content = path.read_bytes()
        header, body = _INDEX_HEADER.unpack_from(content), content[_INDEX_HEADER.size :]
    except (OSError, struct.error):
        return None
    if header != (_INDEX_MAGIC, INDEX_VERSION, zlib.crc32(body)) or not body:
        return None
    return np.frombuffer(body, "<u8")


def _write_index(path: Path, offsets: np.ndarray) -> None:
    """Hosts that race write the same bytes, and a rename shows a file only when it is whole."""
    body = offsets.astype("<u8").tobytes()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(
                _INDEX_HEADER.pack(_INDEX_MAGIC, INDEX_VERSION, zlib.crc32(body)) + body
            )
            draft.replace(path)
    except OSError as error:
        _warn_once(path.parent, error.strerror)


@functools.cache
def _warn_once(folder: Path, reason: str | None) -> None:
    logger.warning(
        "Cannot keep TFRecord indexes in %s (%s), so each start builds them again. "
        "Point HOSTGLOBAL_CACHE at a folder that can be written.",
        *(folder, reason),
    )
