"""Random access to an ArrayRecord file, whose own reader checks its checksums."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hostglobal.errors import SourceError
from hostglobal.extras import require
from hostglobal.sources.base import file_size

_MOST_OPEN_FILES = 256


class ArrayRecordFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        file_size(path)
        self._version = path.stat().st_mtime_ns
        self._length = int(self._reader().num_records())

    def __len__(self) -> int:
        return self._length

    def read(self, numbers: Sequence[int]) -> list[bytes]:
        try:
            records: list[bytes] = self._reader().read(list(numbers))
        except RuntimeError as error:
            raise self._damaged(error) from None
        return records

    def _reader(self) -> Any:
        try:
            return _open(str(self.path), self._version)
        except RuntimeError as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> SourceError:
        return SourceError(
            f"{self.path} is cut short or damaged ({error}). Copy or prepare it again."
        )


@functools.lru_cache(_MOST_OPEN_FILES)
def _open(path: str, version: int) -> Any:
    module = require("array_record.python.array_record_module", extra="tfds")
    options = "readahead_buffer_size:0,max_parallelism:0"  # random access, on the calling thread
    reader = module.ArrayRecordReader(path, options, file_reader_buffer_size=32768)
    if not reader.ok():
        reader.close()  # raises the reason
    return reader
