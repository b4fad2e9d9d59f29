"""A file as it was when a source opened it. Reading one that has changed since is an error.

`File` is all that a format needs to know of where its bytes lie. `local`, `remote` and `hub`
implement it. Each file has a `Stamp`, by which reads notice a change, and by which the cache finds
what it has made from the file.
"""

import abc
import contextlib
import contextvars
import dataclasses
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, Protocol

from hostglobal.base import progress
from hostglobal.base.errors import SourceError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class Stamp(NamedTuple):
    """What changes when a file does. It never enters a state, since a copy has another."""

    location: str
    size: int
    version: int | str  # the time of modification in nanoseconds, or an ETag


class MissingError(SourceError):
    """There is no such file."""


class LostEntryError(SourceError):
    """A file of the cache is missing or corrupt. No other error makes the cache build again."""


class File(abc.ABC):
    """A file that any thread may read. Its `name` has no secrets, so errors may show it.

    A user's file is never empty. One that `is_cached` belongs to the cache. It may be empty, and
    another host may replace it with the same bytes, so only its size is checked.
    """

    is_remote = False

    def __init__(self, stamp: Stamp, is_cached: bool) -> None:
        self.stamp = stamp
        self.is_cached = is_cached
        self.name = stamp.location
        self.size = stamp.size
        if self.size == 0 and not is_cached:
            raise SourceError(f"{self.name} is empty. Write or copy it again, or leave it out.")

    @abc.abstractmethod
    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Reads ranges of bytes. One that passes the end comes back short."""

    @abc.abstractmethod
    def reading(self) -> contextlib.AbstractContextManager[BinaryIO]:
        """Opens the file, buffered for going through it from start to end."""

    def head(self, size: int = 2048) -> bytes:
        """Reads its first bytes."""
        return self.read([0], [size])[0]

    def changed(self, how: str) -> SourceError:
        """The error to raise on finding that the file has changed, in the way that `how` says."""
        if self.is_cached:
            return LostEntryError(f"{self.name} is damaged: {how}.")
        return SourceError(
            f"{self.name} has changed since the source was opened: {how}. Leave data alone while "
            "a run reads it, and write a new version to new files."
        )


class ListedPath(str):
    """The name of a file that a listing has found. Users' code may treat it as any other path.

    A source that is given one takes that very `file`. So it makes no request to find it again, and
    it reads the version that was listed, with whatever signs its URL.
    """

    file: File

    @classmethod
    def of(cls, file: File) -> "ListedPath":
        path = cls(file.name)
        path.file = file
        return path


@dataclasses.dataclass
class Meter:
    """How many bytes have come from disks and stores. Those of mapped files are not counted."""

    nbytes: int = 0


# Each kind of file adds what it reads to the meter of the calling thread, if that has one.
_current_meter = contextvars.ContextVar[Meter | None]("meter", default=None)


@contextlib.contextmanager
def metering() -> Iterator[Meter]:
    """Counts the bytes that this thread reads inside, from any file."""
    meter = Meter()
    token = _current_meter.set(meter)
    try:
        yield meter
    finally:
        _current_meter.reset(token)


def count_read(nbytes: int) -> None:
    progress.show_sign_of_life()
    meter = _current_meter.get()
    if meter is not None:
        meter.nbytes += nbytes


# A folder's files: for each one's name from the folder on, a function that opens it.
Listing = dict[str, Callable[[], File]]


class Ranges(Protocol):
    """Bytes that are read by ranges, as those of a `File` are."""

    @property
    def size(self) -> int: ...

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]: ...


class FileObject(io.RawIOBase):
    """A file object that has a position in some bytes. A subclass says how they are read."""

    def __init__(self, file: Ranges) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._file.size
        self._position = offset
        return offset


class SeekableFile(FileObject):
    """A `File` for libraries that seek and read, such as pyarrow.

    `fetched` has ranges that were read beforehand, by their start and size. A library that asks
    for one of those gets it without a request.
    """

    def __init__(
        self, file: Ranges, fetched: Mapping[tuple[int, int], bytes] | None = None
    ) -> None:
        super().__init__(file)
        self._fetched = fetched or {}

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            size = self._file.size
        data = self._fetched.get((self._position, size))
        if not data:
            data = self._file.read([self._position], [size])[0]
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def common_folder(names: Sequence[str]) -> str:
    """The deepest folder that has all these files. Their names from there on fit any copy of it."""
    # A folder that has the first name and the last has every name that sorts between them.
    last = max(names)
    folder = ""
    for part in min(names).split("/")[:-1]:
        if not last.startswith(f"{folder}{part}/"):
            break
        folder += f"{part}/"
    return folder
