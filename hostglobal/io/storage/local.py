"""A file on a local or mounted disk."""

import contextlib
import itertools
import mmap
import operator
import os
import stat
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.io.storage.files import File, MissingError, PathLike, Stamp
from hostglobal.io.storage.handles import handles

_BUFFER = 1 << 16
_WORTH_MAPPING = 8  # rows of one read


def local_path(path: PathLike) -> Path:
    """An absolute path, so that a later change of directory does no harm."""
    if "\0" in os.fspath(path):
        raise SourceError(f"{path} has a NUL character, which no path can. Retype it.")
    return Path(os.path.expanduser(path)).absolute()


@contextlib.contextmanager
def naming_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingError(f"{path} is missing. Check the path, on every host.") from None
    except OSError as error:
        if error.errno is None:  # a decoder's, such as gzip's
            raise
        raise _unreadable(path, error) from None


def _unreadable(path: PathLike, error: OSError) -> SourceError:
    return SourceError(f"{path} cannot be read: {error.strerror}.")


class Mapping(NamedTuple):
    memory: mmap.mmap
    bytes: np.ndarray
    address: int
    size: int


class LocalFile(File):
    def __init__(self, path: PathLike, *, is_cached: bool = False) -> None:
        with naming_errors(path):
            found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            raise SourceError(f"{path} is a folder, and not a file. Name the file in it.")
        super().__init__(Stamp(os.fspath(path), found.st_size, found.st_mtime_ns), is_cached)
        self.modified_ns = found.st_mtime_ns
        # For `cache.replacements`, which tells apart data files of one size and time.
        self.changed_ns = found.st_ctime_ns
        self.is_restamped = is_cached
        self._key: object | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_key": None}

    def check(self) -> None:
        """Raises if the file has changed. Call it after reading, to vouch for what was read."""
        try:
            found = os.stat(self.name)
        except FileNotFoundError:
            raise self.changed("it is gone") from None
        except OSError as error:
            raise _unreadable(self.name, error) from None
        if found.st_size != self.size:
            raise self.changed(f"it had {self.size} bytes, and now has {found.st_size}")
        if found.st_mtime_ns != self.modified_ns and not self.is_cached:
            raise self.changed("it has been written or replaced")

    @contextlib.contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        try:
            with naming_errors(self.name), open(self.name, "rb", _BUFFER) as file:
                yield file
        finally:  # a change outranks whatever else goes wrong, being its likely cause
            self.check()

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        try:
            descriptor = os.open(self.name, os.O_RDONLY)
            try:
                found = list(map(os.pread, itertools.repeat(descriptor), sizes, starts))
                if sum(map(len, found)) == sum(sizes):
                    return found
                return [_read_rest(descriptor, *each) for each in zip(found, starts, sizes)]
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _unreadable(self.name, error) from None
        finally:
            self.check()

    def handle(self, opener: Callable[["LocalFile"], Any]) -> Any:
        """What `opener` makes of the file, kept for as long as the limit on open files allows."""
        if self._key is None:
            self._key = key = object()
            weakref.finalize(self, handles.forget, key)
        return handles.open(self._key, lambda: opener(self))

    def mapped(self) -> np.ndarray:
        """All its bytes. Copy what is wanted at once, and then `check`."""
        mapping: Mapping = self.handle(LocalFile._map)
        if mapping.memory.size() < self.size:  # touching a page past the end would kill the process
            raise self.changed("it has been cut short")
        return mapping.bytes

    def mapping_if_cheap(self, rows: int) -> Mapping | None:
        """None for a few rows of a file that would take the place of another that is open."""
        mapping: Mapping | None = handles.find(self._key)
        if mapping is None and (rows >= _WORTH_MAPPING or handles.has_room()):
            mapping = self.handle(LocalFile._map)
        return mapping

    def _map(self) -> Mapping:
        with self.reading() as file:
            memory = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
        if self.is_cached:  # or a few bytes of an index would bring in megabytes around them
            memory.madvise(mmap.MADV_RANDOM)
        whole = np.frombuffer(memory, np.uint8)
        return Mapping(memory, whole, whole.ctypes.data, self.size)


# A batch may touch a thousand files, so these two make no Python call for each.


def mappings_if_cheap(files: Sequence[LocalFile], rows: Sequence[int]) -> list[Mapping | None]:
    found = handles.find_all(map(operator.attrgetter("_key"), files))
    if all(found):
        return found
    return [each or file.mapping_if_cheap(n) for each, file, n in zip(found, files, rows)]


def check_all(files: Sequence[LocalFile]) -> None:
    with contextlib.suppress(OSError):
        found = map(os.stat, map(operator.attrgetter("name"), files))
        now = map(operator.attrgetter("st_size", "st_mtime_ns"), found)
        if list(now) == list(map(operator.attrgetter("size", "modified_ns"), files)):
            return
    for file in files:
        file.check()


def _read_rest(descriptor: int, data: bytes, start: int, size: int) -> bytes:
    while len(data) < size and (more := os.pread(descriptor, size - len(data), start + len(data))):
        data += more  # one call gives at most 2 GiB
    return data
