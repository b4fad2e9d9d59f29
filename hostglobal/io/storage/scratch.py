"""Room in the folder for temporary files, for bytes that only save time.

A `Scratch` is a file with no name, so no other user can open it, and the system frees it however
the process ends. Its `Allowance` limits how much all such files take together. Whoever is refused
room, or meets a full disk, does without.
"""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import reduction
from typing import Any

_MOST_FILES = 64  # of one allowance, since each holds a descriptor


class Allowance:
    """A limit on some scratch files: `most_bytes`, and a share of the space that is still free.

    The free space shrinks as any process uses it, so even many together cannot fill the disk.
    """

    def __init__(self, most_bytes: int, share_of_free: float) -> None:
        self.most_bytes = most_bytes
        self._share_of_free = share_of_free
        self._start_anew()
        os.register_at_fork(after_in_child=self._start_anew)

    def _start_anew(self) -> None:
        self.lock = threading.RLock()
        self._files = weakref.WeakSet[Scratch]()

    def has_room(self, size: int) -> bool:
        """Whether its files may grow by so many bytes."""
        try:
            free = shutil.disk_usage(tempfile.gettempdir()).free
        except OSError:  # a machine may have no folder for temporary files
            return False
        with self.lock:
            taken = sum(file.size for file in self._files)
        return taken + size <= min(self.most_bytes, self._share_of_free * free)

    def new_file(self) -> "Scratch | None":
        """An empty scratch file, if one can be had."""
        with self.lock:
            if len(self._files) >= _MOST_FILES:
                return None
            try:
                with tempfile.TemporaryFile() as temporary:
                    file = Scratch(os.dup(temporary.fileno()), self)
            except OSError:
                return None
            self._files.add(file)
            return file


class Scratch:
    """A file with no name, which is freed with this object. Any thread may use it.

    A process that is being started may be given one. It can read and write there, but only the
    process that made the file can `reserve`.
    """

    def __init__(self, descriptor: int, allowance: Allowance | None) -> None:
        self.size = 0  # that has been reserved
        self._descriptor = descriptor
        self._allowance = allowance
        closing = weakref.finalize(self, os.close, descriptor)
        closing.atexit = False  # a background thread may still be reading then

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (reduction.DupFd(self._descriptor),)

    def reserve(self, size: int) -> int | None:
        """The place of so many new bytes, or None if there is no room for them."""
        assert self._allowance is not None
        with self._allowance.lock:
            if not self._allowance.has_room(size):
                return None
            self.size += size
            return self.size - size

    def write(self, place: int, data: bytes) -> bool:
        """Writes to reserved bytes, and says whether the disk took them all."""
        try:
            return os.pwrite(self._descriptor, data, place) == len(data)
        except OSError:
            return False

    def read(self, place: int, size: int) -> bytes:
        """Reads bytes that have been written."""
        data = os.pread(self._descriptor, size, place)
        while len(data) < size:  # one call gives at most 2 GiB
            more = os.pread(self._descriptor, size - len(data), place + len(data))
            if not more:
                raise OSError(f"a temporary file in {tempfile.gettempdir()} has been cut short.")
            data += more
        return data


def _inherited(duplicate: Any) -> Scratch:
    return Scratch(duplicate.detach(), allowance=None)


class Tape:
    """A list of pieces of bytes, kept in a scratch file that other tapes may share."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._pieces: list[tuple[int, int]] = []  # the place and the size of each
        self.size = 0

    def append(self, piece: bytes) -> bool:
        """Adds a piece, and says whether there was room."""
        place = self._scratch.reserve(len(piece))
        if place is None or not self._scratch.write(place, piece):
            return False
        self._pieces.append((place, len(piece)))
        self.size += len(piece)
        return True

    def __iter__(self) -> Iterator[bytes]:
        return (self._scratch.read(place, size) for place, size in self._pieces)

    def read(self, number: int, start: int, most: int) -> bytes:
        """Some bytes of the piece with that number. They stop at its end."""
        place, size = self._pieces[number]
        return self._scratch.read(place + start, min(most, size - start))
