"""A file as it was when a source opened it. Reading one that has changed since is an error."""

import abc
import contextlib
import io
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from hostglobal.errors import SourceError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class Stamp(NamedTuple):
    """What changes when a file does. It never enters a state: a copy has another."""

    location: str
    size: int
    version: int | str  # the time of modification in nanoseconds, or an ETag


class MissingError(SourceError):
    """There is no such file."""


def is_url(path: PathLike) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]*://", os.fspath(path)))


class File(abc.ABC):
    """It has something in it, and any thread may read it. `name` is fit to be shown."""

    is_remote = False

    def __init__(self, stamp: Stamp) -> None:
        self.stamp = stamp
        self.name, self.size = stamp.location, stamp.size
        if not self.size:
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
        return SourceError(
            f"{self.name} has changed since the source was opened: {how}. Leave data alone while "
            "a run reads it, and write a new version to new files."
        )


class View(io.RawIOBase):
    """A `File` for libraries that seek and read. Ranges `at_hand` go by start and size."""

    def __init__(self, file: File, at_hand: Mapping[tuple[int, int], bytes] | None = None) -> None:
        self._file, self._at_hand, self._at = file, at_hand or {}, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        size = self._file.size if size < 0 else size
        data = self._at_hand.get((self._at, size)) or self._file.read([self._at], [size])[0]
        self._at += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
