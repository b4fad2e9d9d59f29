"""TensorFlow's files of records, read without TensorFlow.

A record is *framed*: its length (8 bytes), a checksum of that (4), the data, and a checksum of the
data (4). A file is only such frames, so it must be scanned to find them.

`TFRecordFormat` does that for the record index. `TFRecordFile` reads one local file through that
same index, for TFDS, which opens each file only when it is first read.
"""

import array
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.base.extras import require, require_for
from hostglobal.data.formats.recognise import TFRECORD, another_format, masked, recognise
from hostglobal.data.formats.records.by_record import (
    MOST_RECORD_BYTES,
    Record,
    RecordFormat,
    record_starts,
    too_large,
)
from hostglobal.data.formats.records.released_tfrecord_index import released_offsets
from hostglobal.io.cache.entries import Summary
from hostglobal.io.cache.index import Spans
from hostglobal.io.storage.files import File

_HEADER = struct.Struct("<QI")  # the length, and its checksum
_FRAME_BYTES = _HEADER.size + 4
_HEAD_BYTES = 2048


class TFRecordFormat(RecordFormat):
    """Its examples are the records' bytes. A span takes in the frame, so each read is checked."""

    name = "records"
    describes_itself = True
    has_columns = False
    options = True  # that the examples are raw, which the sample in an entry depends on

    def __init__(self, files: Sequence[File]) -> None:
        super().__init__(files)
        require_for(files[0].name, "google_crc32c", extra="tfds")

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Spans:
        file = self.files[number]
        head = stream.read(_HEAD_BYTES)
        if recognise(head, text_too=True) not in (None, TFRECORD):
            raise another_format(file.name, head, "TFRecord")
        stream.seek(0)

        # Records lie end to end, so their starts say it all.
        starts = array.array("q")
        start = 0
        header = stream.read(_HEADER.size)
        while header:
            size = _FRAME_BYTES + _length_in(file, header, number=len(starts))
            if size > MOST_RECORD_BYTES:
                raise too_large(file, f"at byte {start}")

            # The data is skipped. Seeking past the end is no error, so its last byte is read.
            stream.seek(start + size - 1)
            if not stream.read(1):
                raise _damaged(file, len(starts), "is cut short")

            starts.append(start)
            start += size
            header = stream.read(_HEADER.size)
        return Spans(np.asarray(starts), np.diff(starts, append=start), notes={})

    def decode(self, record: Record) -> Any:
        return _unframed(self.files[record.file], record.data, record.number)


class TFRecordFile:
    """One local, uncompressed file, with its offsets in memory. It keeps no file open.

    `expected_count` is the number of records that it should have.
    """

    def __init__(self, file: File, expected_count: int) -> None:
        self.file = file
        released = released_offsets(file, expected_count)
        self._has_released_offsets = released is not None
        self._offsets = _indexed_offsets(file) if released is None else released

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, numbers: Sequence[int]) -> list[bytes]:
        """Reads and checks the data of some records."""
        has_released_offsets = self._has_released_offsets  # another thread may replace them
        try:
            return self._read(numbers)
        except SourceError:
            if not has_released_offsets:
                raise

            # A released index may be that of an earlier file, which had the same size and time.
            offsets = _indexed_offsets(self.file)
            if len(offsets) != len(self._offsets):
                raise
            self._offsets = offsets
            self._has_released_offsets = False
            return self._read(numbers)

    def _read(self, numbers: Sequence[int]) -> list[bytes]:
        offsets = self._offsets
        wanted = np.asarray(numbers)
        starts = offsets[wanted]
        sizes = offsets[wanted + 1] - starts
        frames = self.file.read(starts.tolist(), sizes.tolist())
        return [_unframed(self.file, frame, number) for frame, number in zip(frames, numbers)]


def _indexed_offsets(file: File) -> np.ndarray:
    """Where each record starts, and then the file's size, from the record index."""
    starts = record_starts(TFRecordFormat([file]))
    if starts is None:
        raise another_format(file.name, file.head(), "TFRecord")
    return np.append(starts, file.size)


def _unframed(file: File, frame: bytes, number: int) -> bytes:
    """Checks a record's frame, and gives the data within it."""
    data = frame[_HEADER.size : -4]
    if _length_in(file, frame, number) != len(frame) - _FRAME_BYTES:
        raise _damaged(file, number, "does not fit the index in the cache")
    if masked(_crc32c()(data)) != int.from_bytes(frame[-4:], "little"):
        raise _damaged(file, number, "fails its checksum")
    return data


def _length_in(file: File, frame: bytes, number: int) -> int:
    """Reads and checks the length of the data, from the start of a frame."""
    if len(frame) < _HEADER.size:
        raise _damaged(file, number, "is cut short")
    length, checksum = _HEADER.unpack_from(frame)
    if masked(_crc32c()(frame[:8])) != checksum:
        raise _damaged(file, number, "has a length that fails its checksum")
    return int(length)


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    checksum: Callable[[bytes], int] = require("google_crc32c", extra="tfds").value
    return checksum


def _damaged(file: File, number: int, how: str) -> SourceError:
    return SourceError(f"{file.name} is damaged: record {number} {how}. Copy or prepare it again.")
