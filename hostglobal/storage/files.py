"""A file as it was when a source opened it. Reading one that has changed since is an error."""

import contextlib
import mmap
import os
import stat
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hostglobal.errors import SourceError
from hostglobal.storage.handles import handles

PathLike = str | os.PathLike[str]
_WORTH_MAPPING = 8  # rows of one read, for which a file takes the place of another that is open


class Stamp(NamedTuple):
    """What changes when a file does. It never enters a state: a copy has another."""

    location: str
    size: int
    modified: int  # in nanoseconds


def local_path(path: PathLike) -> Path:
    """An absolute path, so that a later change of directory does no harm."""
    if "://" in os.fspath(path):
        raise SourceError(f"{path} is a URL. Sources read local files: copy or mount it first.")
    if "\0" in os.fspath(path):
        raise SourceError(f"{path} has a NUL character, which no path can. Retype it.")
    return Path(os.path.expanduser(path)).absolute()


class File:
    """It must exist and have something in it. Any thread may read it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._naming_errors():
            found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            raise SourceError(f"{path} is a folder. Name a file in it.")
        if not found.st_size:
            raise SourceError(f"{path} is empty. Write or copy it again.")
        self.stamp = Stamp(str(path), found.st_size, found.st_mtime_ns)
        self.size = found.st_size
        self._key: object | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_key": None}

    def check(self) -> None:
        """Raises if the file has changed. Call it after reading, to vouch for what was read."""
        location, size, modified = self.stamp
        try:
            found = os.stat(location)
        except FileNotFoundError:
            raise self._changed("it is gone") from None
        except OSError as error:
            raise self._unreadable(error) from None
        if found.st_size != size:
            raise self._changed(f"it had {size} bytes, and now has {found.st_size}")
        if found.st_mtime_ns != modified:
            raise self._changed("it has been written or replaced")

    @contextlib.contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        """The open file. A change outranks whatever else goes wrong, being its likely cause."""
        try:
            with self._naming_errors(), open(self.path, "rb", buffering=0) as file:
                yield file
        finally:
            self.check()

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Ranges of bytes. One that passes the end comes back short."""
        try:
            descriptor = os.open(self.stamp.location, os.O_RDONLY)
            try:
                return [os.pread(descriptor, size, start) for start, size in zip(starts, sizes)]
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._unreadable(error) from None
        finally:
            self.check()

    def handle(self, opener: Callable[["File"], Any]) -> Any:
        """What `opener` makes of the file, kept for as long as the limit on open files allows."""
        if self._key is None:
            self._key = key = object()
            weakref.finalize(self, handles.forget, key)
        return handles.open(self._key, lambda: opener(self))

    def mapped(self) -> np.ndarray:
        """All its bytes. Copy what is wanted at once, and then `check`."""
        memory, array = handles.find(self._key) or self.handle(File._map)
        if memory.size() < self.size:  # touching a page past the end would kill the process
            self.check()
            raise self._changed("it has been cut short")
        return array  # type: ignore[no-any-return]

    def _map(self) -> tuple[mmap.mmap, np.ndarray]:
        with self.reading() as file:
            memory = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
        return memory, np.frombuffer(memory, np.uint8)

    def is_worth_mapping(self, rows: int) -> bool:
        return rows >= _WORTH_MAPPING or handles.find(self._key) is not None or handles.has_room()

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise SourceError(f"{self.path} is missing. Check the path, on every host.") from None
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> SourceError:
        return SourceError(f"{self.path} cannot be read: {error.strerror or error}.")

    def _changed(self, how: str) -> SourceError:
        return SourceError(
            f"{self.path} has changed since the source was opened: {how}. Leave data alone while "
            "a run reads it, and write a new version to new files."
        )


def read_rows(
    files: Sequence[File], numbers: np.ndarray, starts: np.ndarray, size: int
) -> np.ndarray:
    """A row of `size` bytes from each of `starts`, in the files with those `numbers`."""
    distinct, counts = np.unique(numbers, return_counts=True) if len(files) > 1 else ([0], None)
    if len(distinct) == 1:
        file = files[distinct[0]]
        rows: np.ndarray = np.ndarray(
            (file.size - size + 1, size), np.uint8, file.mapped(), 0, (1, 1)
        )[starts]
        file.check()
        return rows
    assert counts is not None
    rows = np.empty((len(starts), size), np.uint8)
    order = np.argsort(numbers, kind="stable")
    places, offsets, stop = order.tolist(), starts[order].tolist(), 0
    for number, count in zip(np.asarray(distinct).tolist(), counts.tolist()):
        file, start, stop = files[number], stop, stop + count
        if file.is_worth_mapping(count):
            whole = file.mapped()
            for i in range(start, stop):
                rows[places[i]] = whole[offsets[i] : offsets[i] + size]
            file.check()
        else:
            for i, data in enumerate(file.read(offsets[start:stop], [size] * count), start):
                rows[places[i]] = np.frombuffer(data, np.uint8)
    return rows
