"""A file as it was when a source opened it. Reading one that has changed since is an error."""

import abc
import contextlib
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from hostglobal.base.errors import SourceError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class Stamp(NamedTuple):
    """What changes when a file does. It never enters a state: a copy has another."""

    location: str
    size: int
    version: int | str  # the time of modification in nanoseconds, or an ETag


class MissingError(SourceError):
    """There is no such file."""


class LostEntryError(SourceError):
    """A file of the cache is missing or corrupt. No other error makes the cache build again."""


class File(abc.ABC):
    """A file that is not empty. Any thread may read it, and its `name` is fit to be shown.

    A file that `is_cached` may be replaced by one with the same bytes, so its time is not checked.
    """

    is_remote = False

    def __init__(self, stamp: Stamp, is_cached: bool) -> None:
        self.stamp, self.is_cached = stamp, is_cached
        self.name, self.size = stamp.location, stamp.size
        if not self.size and not is_cached:
            raise SourceError(f"{self.name} is empty. Write or copy it again, or leave it out.")

    @abc.abstractmethod
    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Ranges of bytes. One that passes the end comes back short."""

    @abc.abstractmethod
    def reading(self) -> contextlib.AbstractContextManager[BinaryIO]:
        """The open file, buffered for going through it from start to end."""

    def head(self, size: int = 2048) -> bytes:
        return self.read([0], [size])[0]

    def changed(self, how: str) -> SourceError:
        if self.is_cached:
            return LostEntryError(f"{self.name} is damaged: {how}.")
        return SourceError(
            f"{self.name} has changed since the source was opened: {how}. Leave data alone while "
            "a run reads it, and write a new version to new files."
        )


class SeekableFile(io.RawIOBase):
    """A `File` for libraries that seek and read. `fetched` has ranges by start and size."""

    def __init__(self, file: File, fetched: Mapping[tuple[int, int], bytes] | None = None) -> None:
        self._file, self._fetched, self._at = file, fetched or {}, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        size = self._file.size if size < 0 else size
        data = self._fetched.get((self._at, size)) or self._file.read([self._at], [size])[0]
        self._at += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
