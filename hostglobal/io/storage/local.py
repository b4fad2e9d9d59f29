"""A file on a local or mounted disk.

`read` and `reading` open the file each time, and so hold no descriptor in between. For many small
reads the file is mapped into memory, and `handles` limits how many are. Either way, a read is
followed by a `check`: if the file has not changed by then, the bytes were the right ones.
"""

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
from hostglobal.io.storage.files import File, MissingError, PathLike, Stamp, count_read
from hostglobal.io.storage.handles import handles

_BUFFER_BYTES = 1 << 16
_ROWS_WORTH_MAPPING = 8  # for fewer, `pread` is quicker than mapping a file only to drop it again


def local_path(path: PathLike) -> Path:
    """Makes a path absolute, so that a later change of directory does no harm."""
    refuse_nul(path)
    return Path(os.path.expanduser(path)).absolute()


def refuse_nul(path: PathLike) -> None:
    if "\0" in os.fspath(path):
        raise SourceError(f"{path} has a NUL character, which no path can. Retype it.")


@contextlib.contextmanager
def naming_errors(path: PathLike) -> Iterator[None]:
    """Turns the system's errors into a `SourceError` that names the path."""
    try:
        yield
    except FileNotFoundError:
        raise MissingError(f"{path} is missing. Check the path, on every host.") from None
    except OSError as error:
        if error.errno is None:  # it is not the system's but a decoder's, such as gzip's
            raise
        raise _unreadable(path, error) from None


def _unreadable(path: PathLike, error: OSError) -> SourceError:
    return SourceError(f"{path} cannot be read: {error.strerror}.")


class FileMapping(NamedTuple):
    """A whole file, mapped into memory."""

    memory: mmap.mmap
    bytes: np.ndarray
    address: int
    size: int


class LocalFile(File):
    """The file at `path`. A caller that has just asked for its `os.stat` passes it as `status`."""

    def __init__(
        self, path: PathLike, *, is_cached: bool = False, status: os.stat_result | None = None
    ) -> None:
        if status is None:
            with naming_errors(path):
                status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise SourceError(f"{path} is a folder, and not a file. Name the file in it.")
        super().__init__(Stamp(os.fspath(path), status.st_size, status.st_mtime_ns), is_cached)
        self.modified_ns = status.st_mtime_ns

        # These two are for `cache.replacements`, which tells apart data files of one size and time.
        self.changed_ns = status.st_ctime_ns
        self.is_restamped = is_cached

        self._handle_key: object | None = None  # made when the file first needs a handle

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle_key": None}

    def check(self) -> None:
        """Raises if the file has changed. Call it after reading, to vouch for what was read."""
        try:
            status = os.stat(self.name)
        except FileNotFoundError:
            raise self.changed("it is gone") from None
        except OSError as error:
            raise _unreadable(self.name, error) from None
        if status.st_size != self.size:
            raise self.changed(f"it had {self.size} bytes, and now has {status.st_size}")
        if status.st_mtime_ns != self.modified_ns and not self.is_cached:
            raise self.changed("it has been written or replaced")

    @contextlib.contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        try:
            with naming_errors(self.name), open(self.name, "rb", _BUFFER_BYTES) as stream:
                yield stream
                if not stream.closed:
                    count_read(stream.tell())
        finally:  # a change outranks whatever else goes wrong, being its likely cause
            self.check()

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        try:
            descriptor = os.open(self.name, os.O_RDONLY)
            try:
                contents = list(map(os.pread, itertools.repeat(descriptor), sizes, starts))
                nbytes = sum(map(len, contents))
                count_read(nbytes)
                if nbytes == sum(sizes):
                    return contents
                return [
                    _read_rest(descriptor, data, start, size)
                    for data, start, size in zip(contents, starts, sizes)
                ]
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _unreadable(self.name, error) from None
        finally:
            self.check()

    def handle(self, opener: Callable[["LocalFile"], Any]) -> Any:
        """What `opener` makes of the file, kept for as long as the limit on open files allows.

        A file has only one handle, so it must always be given the same `opener`.
        """
        if self._handle_key is None:
            # With the file itself as the key, `handles` would keep it alive, and so keep it open.
            key = object()
            self._handle_key = key
            weakref.finalize(self, handles.forget, key)
        return handles.open(self._handle_key, lambda: opener(self))

    def mapped(self) -> np.ndarray:
        """All its bytes, as an array. Copy what is wanted at once, and then `check`."""
        mapping: FileMapping = self.handle(LocalFile._map)
        if mapping.memory.size() < self.size:  # touching a page past the end would kill the process
            raise self.changed("it has been cut short")
        return mapping.bytes

    def mapping_if_cheap(self, row_count: int) -> FileMapping | None:
        """Its mapping, unless making one for only a few rows would close another file."""
        mapping: FileMapping | None = handles.find(self._handle_key)
        if mapping is None and (row_count >= _ROWS_WORTH_MAPPING or handles.has_room()):
            mapping = self.handle(LocalFile._map)
        return mapping

    def _map(self) -> FileMapping:
        with self.reading() as stream:
            memory = mmap.mmap(stream.fileno(), self.size, access=mmap.ACCESS_READ)
        if self.is_cached:  # or a few bytes of an index would bring in megabytes around them
            memory.madvise(mmap.MADV_RANDOM)
        array = np.frombuffer(memory, np.uint8)
        return FileMapping(memory, array, address=array.ctypes.data, size=self.size)


def _read_rest(descriptor: int, data: bytes, start: int, size: int) -> bytes:
    """Completes a read that came back short. One call of `pread` gives at most 2 GiB."""
    while len(data) < size:
        more = os.pread(descriptor, size - len(data), start + len(data))
        if not more:
            break
        data += more
    return data


# A batch may touch a thousand files. So in the usual case, the two functions below make no Python
# call for each file: `map` with these getters runs in C.
_handle_key_of = operator.attrgetter("_handle_key")
_name_of = operator.attrgetter("name")
_size_and_time_of_file = operator.attrgetter("size", "modified_ns")
_size_and_time_of_status = operator.attrgetter("st_size", "st_mtime_ns")


def mappings_if_cheap(
    files: Sequence[LocalFile], row_counts: Sequence[int]
) -> list[FileMapping | None]:
    """As `LocalFile.mapping_if_cheap`, for many files."""
    mappings = handles.find_all(map(_handle_key_of, files))
    if all(mappings):
        return mappings
    return [
        mapping or file.mapping_if_cheap(row_count)
        for mapping, file, row_count in zip(mappings, files, row_counts)
    ]


def check_all(files: Sequence[LocalFile]) -> None:
    """As `LocalFile.check`, for many files."""
    with contextlib.suppress(OSError):
        statuses = map(os.stat, map(_name_of, files))
        present = list(map(_size_and_time_of_status, statuses))
        if present == list(map(_size_and_time_of_file, files)):
            return

    # Something differs. Each file knows whether that matters, and how to say so.
    for file in files:
        file.check()
