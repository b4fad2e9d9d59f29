"""TFRecord's framing, and random access to a local file through an index of version 1.

A record is its length (8 bytes), a checksum of that (4), the data, and a checksum of the data (4).
An index file is, in little-endian: 8 magic bytes, a version (uint32), a CRC-32 of the offsets
(uint32), then each record's offset and the file's size (uint64 each).
"""

import functools
import hashlib
import os
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require
from hostglobal.data.formats.recognise import another_format, mask, recognise
from hostglobal.data.formats.records.by_record import MOST_RECORD_BYTES, too_large
from hostglobal.io.cache import preparation
from hostglobal.io.cache.builder import keep_file
from hostglobal.io.cache.store import Store
from hostglobal.io.storage.files import File

INDEX_VERSION = 1
_INDEX_MAGIC = b"HGTFRIDX"
_INDEX_HEADER = struct.Struct("<8sII")
_RECORD_HEADER = struct.Struct("<QI")
_FRAMING = _RECORD_HEADER.size + 4
_SAMPLED_BYTES = 4096


@functools.cache
def _crc() -> Callable[[bytes], int]:
    return require("google_crc32c", extra="tfds").value  # type: ignore[no-any-return]


def spans(file: File, stream: BinaryIO) -> Iterator[tuple[int, int]]:
    """Where each record starts, and its size with its framing."""
    head = stream.read(2048)
    if recognise(head, text_too=True) not in (None, "a TFRecord file"):
        raise another_format(file.name, head, "TFRecord")
    stream.seek(0)
    start = number = 0
    while header := stream.read(_RECORD_HEADER.size):
        size = _FRAMING + _length(file, header, number)
        if size > MOST_RECORD_BYTES:
            raise too_large(file, f"at byte {start}")
        stream.seek(start + size - 1)
        if not stream.read(1):
            raise _damaged(file, number, "is cut short")
        yield start, size
        start, number = start + size, number + 1


def unframed(file: File, framed: bytes, number: int) -> bytes:
    data = framed[_RECORD_HEADER.size : -4]
    if _length(file, framed, number) != len(framed) - _FRAMING:
        raise _damaged(file, number, "does not fit the index in the cache")
    if mask(_crc()(data)) != int.from_bytes(framed[-4:], "little"):
        raise _damaged(file, number, "fails its checksum")
    return data


def _length(file: File, framed: bytes, number: int) -> int:
    if len(framed) < _RECORD_HEADER.size:
        raise _damaged(file, number, "is cut short")
    length, checksum = _RECORD_HEADER.unpack_from(framed)
    if mask(_crc()(framed[:8])) != checksum:
        raise _damaged(file, number, "has a length that fails its checksum")
    return int(length)


def _damaged(file: File, number: int, how: str) -> SourceError:
    return SourceError(f"{file.name} is damaged: record {number} {how}. Copy or prepare it again.")


class TFRecordFile:
    """Keeps no file open. A cached index that has other than `expected` records is built again."""

    def __init__(self, file: File, expected: int | None = None) -> None:
        self.file = file
        self._store = Store()
        # No folder is in the name, so that another mount of the file finds the same index.
        ends = file.read([0, max(0, file.size - _SAMPLED_BYTES)], [_SAMPLED_BYTES] * 2)
        key = os.fsencode(f"{os.path.basename(file.name)}/{file.size}/") + b"".join(ends)
        self._index = _index_name(key + f"/{file.stamp.version}".encode())
        self._is_from_cache = True

        def cached(name: str) -> np.ndarray | None:
            found = self._read_index(name)
            if found is None or found[-1] != file.size or expected not in (None, len(found) - 1):
                return None
            return found

        offsets = cached(self._index)
        if offsets is None and self._is_younger(unstamped := _index_name(key)):
            offsets = cached(unstamped)  # as the first release named it
        if offsets is None:
            with self._store.locked(self._index):  # another thread may be building it
                offsets = cached(self._index)
                offsets = self._build_index() if offsets is None else offsets
        self._offsets: np.ndarray = offsets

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
        return [unframed(self.file, *each) for each in zip(self.file.read(starts, sizes), numbers)]

    def _build_index(self) -> np.ndarray:
        problem = f"{self._store.place(self._index)} is missing or damaged."
        preparation.refuse_if_checking(preparation.current(), problem)
        offsets = self._scan()
        body = offsets.astype("<u8").tobytes()
        header = _INDEX_HEADER.pack(_INDEX_MAGIC, INDEX_VERSION, zlib.crc32(body))
        keep_file(self._store, self._index, header + body, key=self.file.stamp)
        self._is_from_cache = False
        return offsets

    def _scan(self) -> np.ndarray:
        with self.file.reading() as stream:
            offsets = array("Q", (start for start, _ in spans(self.file, stream)))
        offsets.append(self.file.size)
        return np.frombuffer(offsets, np.uint64)

    def _is_younger(self, index: str) -> bool:
        """Whether an index came after the file's last change, by a time that no copy preserves."""
        try:
            made = os.stat(f"{self._store.root}/{index}").st_ctime_ns
            return made >= os.stat(self.file.name).st_ctime_ns
        except OSError:
            return False

    def _read_index(self, name: str) -> np.ndarray | None:
        """Its offsets, or None if it is missing, damaged or of another version."""
        content, _ = self._store.read(name) or (b"", 0)
        body = content[_INDEX_HEADER.size :]
        if not body or content[: -len(body)] != _INDEX_HEADER.pack(
            _INDEX_MAGIC, INDEX_VERSION, zlib.crc32(body)
        ):
            return None
        return np.frombuffer(body, "<u8")


def _index_name(key: bytes) -> str:
    return f"tfrecord/{hashlib.sha256(key).hexdigest()[:32]}.idx"
