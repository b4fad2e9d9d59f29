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
_WORTH_MAPPING = 8  # rows of one read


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
        return self._whole(self.handle(File._map))

    def mapped_if_cheap(self, rows: int) -> np.ndarray | None:
        """None for a few rows of a file that would take the place of another that is open."""
        if (mapping := handles.find(self._key)) is not None:
            return self._whole(mapping)
        return self.mapped() if rows >= _WORTH_MAPPING or handles.has_room() else None

    def _whole(self, mapping: tuple[mmap.mmap, np.ndarray]) -> np.ndarray:
        if mapping[0].size() < self.size:  # touching a page past the end would kill the process
            raise self._changed("it has been cut short")
        return mapping[1]

    def _map(self) -> tuple[mmap.mmap, np.ndarray]:
        with self.reading() as file:
            memory = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
        return memory, np.frombuffer(memory, np.uint8)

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
    if not len(numbers):
        return np.empty((0, size), np.uint8)
    if len(files) == 1 or (numbers == numbers[0]).all():
        file = files[numbers[0]]
        every = np.ndarray((file.size - size + 1, size), np.uint8, file.mapped(), 0, (1, 1))
        rows: np.ndarray = every[starts]
        file.check()
        return rows
    rows = np.empty((len(starts), size), np.uint8)
    places: dict[int, list[tuple[int, int]]] = {}
    for row, (number, start) in enumerate(zip(numbers.tolist(), starts.tolist())):
        places.setdefault(number, []).append((row, start))
    for number, wanted in places.items():
        file = files[number]
        if (whole := file.mapped_if_cheap(len(wanted))) is not None:
            for row, start in wanted:
                rows[row] = whole[start : start + size]
            file.check()
        else:
            found = file.read([start for _, start in wanted], [size] * len(wanted))
            for (row, _), data in zip(wanted, found):
                rows[row] = np.frombuffer(data, np.uint8)
    return rows
