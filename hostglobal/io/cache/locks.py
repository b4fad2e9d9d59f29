"""Locks by name, which hold among a process's threads and among processes that share a folder.

Between processes, a name is one byte of one file, locked with `lockf`. Every release agrees on
which byte, so processes of different releases wait for each other too.

The system gives such a lock to the process, and drops all that a process has on a file as soon as
it closes any descriptor of that file. So all threads share one descriptor, which stays open until
the last of them is done, and they take turns among themselves by ordinary locks.
"""

import collections
import contextlib
import dataclasses
import errno
import fcntl
import os
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

_SECONDS_BETWEEN_TRIES = 0.05


@dataclasses.dataclass
class _LockFile:
    """A file of locks that this process has open."""

    descriptor: int
    users: int = 0  # that hold a byte of it, or wait for one

    # How many times each byte is held. A thread may take a lock that it has already.
    depths: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)


class _Locks:
    """All that this process holds or waits for."""

    def __init__(self) -> None:
        self._guard = threading.Lock()  # for the two dicts, and never held while waiting
        self._turns = weakref.WeakValueDictionary[int, "threading.RLock"]()
        self._files: dict[str, _LockFile] = {}

    def turn_for(self, byte: int) -> "threading.RLock":
        """The lock by which threads take turns at a byte."""
        with self._guard:
            return self._turns.setdefault(byte, threading.RLock())

    @contextlib.contextmanager
    def opened(self, path: Path) -> Iterator[_LockFile]:
        """The process's one opening of a file of locks."""
        real_path = os.path.realpath(path)
        with self._guard:
            if real_path not in self._files:
                descriptor = os.open(real_path, os.O_WRONLY | os.O_CREAT, 0o666)
                self._files[real_path] = _LockFile(descriptor)
            file = self._files[real_path]
            file.users += 1
        try:
            yield file
        finally:
            with self._guard:
                file.users -= 1
                if not file.users:
                    self._files.pop(real_path, None)
                    os.close(file.descriptor)


_locks = _Locks()

# A forked child has neither its parent's threads nor its parent's locks on files.
os.register_at_fork(after_in_child=lambda: _Locks.__init__(_locks))


@contextlib.contextmanager
def locked(name: str, path: Path | None) -> Iterator[None]:
    """Holds the lock of a name against other threads, and against processes that use `path`.

    Locks only save work from being done twice. So if the file cannot be locked, as on a read-only
    mount, it goes on without.
    """
    byte = zlib.crc32(name.encode()) >> 1
    with _locks.turn_for(byte), contextlib.ExitStack() as stack:
        if path is not None:
            with contextlib.suppress(OSError):
                file = stack.enter_context(_locks.opened(path))
                stack.enter_context(_holding(file, byte))
        yield


@contextlib.contextmanager
def _holding(file: _LockFile, byte: int) -> Iterator[None]:
    """Holds one byte against other processes. It must be this thread's turn at that byte."""
    _wait_for(file.descriptor, byte)
    file.depths[byte] += 1
    try:
        yield
    finally:
        file.depths[byte] -= 1
        if not file.depths[byte]:
            with contextlib.suppress(OSError):
                fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1, byte)


def _wait_for(descriptor: int, byte: int) -> None:
    while True:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, byte)
            return
        except OSError as error:
            # The system knows nothing of threads. It sees a deadlock whenever two processes each
            # wait for the other, though the threads that hold the locks are busy and will finish.
            if error.errno != errno.EDEADLK:
                raise
        time.sleep(_SECONDS_BETWEEN_TRIES)
