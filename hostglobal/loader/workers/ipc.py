"""How objects go between a host and its workers.

The shared memory is in files that have no name, so it is freed when its last user exits.
"""

import functools
import io
import mmap
import os
import pickle
import random
import select
import tempfile
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import IO, Any

import numpy as np

from hostglobal.base import buffers
from hostglobal.base.extras import is_a
from hostglobal.loader.workers.memmaps import MappedViews

SLOT_BYTES = 16 << 20
_GENERATORS = (np.random.BitGenerator, np.random.RandomState, random.Random)
_BYTE = np.dtype(np.uint8)


def shared_file() -> IO[bytes]:
    """An empty file with no name, in memory where the system allows it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("hostglobal"), "w+b")
    return tempfile.TemporaryFile()


@functools.cache
def _pickler() -> Any:
    """The pickler's class. It is made on first use, since cloudpickle is slow to import."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        has_generator = False
        views: MappedViews

        def reducer_override(self, x: Any) -> Any:
            if (by_reference := self.views.reduce(x)) is not None:
                return by_reference
            self.has_generator |= isinstance(x, _GENERATORS) or is_a(x, "torch", "Generator")
            return super().reducer_override(x)

    return Pickler


def pickled(value: Any) -> list[memoryview]:
    """A pickle that takes closures, and then the arrays in it, which are not copied."""
    return _pickle(value)[0]


def has_generator(value: Any) -> bool:
    """Whether a copy of `value` would have a copy of a random generator in it."""
    return bool(_pickle(value)[1].has_generator)


def _pickle(value: Any) -> tuple[list[memoryview], Any]:
    """What `pickled` gives, and the pickler, which knows what it has met."""
    text, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _pickler()(text, 5, buffer_callback=arrays.append)
    pickler.views = MappedViews()
    pickler.dump(value)
    return [memoryview(text.getvalue()), *(each.raw() for each in arrays)], pickler


def _spans(sizes: list[int]) -> Iterator[tuple[int, int]]:
    """Where each part of a pickle starts and stops, when the parts are laid end to end, aligned."""
    start = 0
    for size in sizes:
        yield start, start + size
        start += size + -size % buffers.ALIGNMENT


def _unpickled(memory: Any, sizes: list[int]) -> Any:
    text, *arrays = (memory[start:stop] for start, stop in _spans(sizes))
    return pickle.loads(text, buffers=arrays)


class Stored:
    """A value, pickled into a file that all workers `load`, so that they share its arrays."""

    def __init__(self, value: Any) -> None:
        parts, pickler = _pickle(value)
        self.value, self.sizes = value, [len(part) for part in parts]
        self.has_generator: bool = pickler.has_generator
        self._views = pickler.views  # for workers that start later
        self.file = shared_file()
        weakref.finalize(self, self.file.close)
        for (start, _), part in zip(_spans(self.sizes), parts):
            self.file.seek(start)
            self.file.write(part)
        self.file.flush()


def load(descriptor: int, sizes: list[int]) -> Any:
    """Unpickles a stored file. Its arrays are copy-on-write, so a worker's edits stay its own."""
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    os.close(descriptor)
    return _unpickled(memoryview(memory), sizes)


class Slot:
    """One end of a channel between host and worker, which carries one request at a time.

    Requests go through a socket. Answers go through shared memory, in chunks if they are large.
    """

    def __init__(self, connection: Connection, descriptor: int) -> None:
        self.connection = connection
        self._poller = select.poll()  # `Connection.poll` would build a selector for every task
        self._poller.register(connection, select.POLLIN)
        os.ftruncate(descriptor, SLOT_BYTES + 9)
        memory = np.frombuffer(mmap.mmap(descriptor, SLOT_BYTES + 9), _BYTE)
        self._memory = memory[:-9]
        self.request_number = memory[-9:-1].view(np.int64)  # set by the host, in order of sending
        self.is_at_work = memory[-1:]  # set by the worker, and still readable if it dies

    def send(self, message: Any) -> None:
        """Sends a message through the socket.

        `Connection.send` would leave a view of a `BytesIO` in the traceback of a failure, and
        Python 3.12 crashes when it collects that.
        """
        self.connection.send_bytes(pickle.dumps(message, 5))

    def answer(self, parts: list[memoryview]) -> None:
        """In the worker: sends what `pickled` gave. The host asks for each further chunk."""
        sizes = [len(part) for part in parts]
        spans = list(_spans(sizes))
        for first in range(0, spans[-1][1], SLOT_BYTES):
            if first:
                self.connection.recv_bytes()
            for (start, stop), part in zip(spans, parts):
                a, b = max(start, first), min(stop, first + SLOT_BYTES)
                if a < b:
                    self._memory[a - first : b - first] = np.frombuffer(
                        part[a - start : b - start], _BYTE
                    )
            self.send(None if first else sizes)

    def is_answered(self, seconds: float) -> bool:
        """In the host: waits up to `seconds` for an answer, or for the worker's death."""
        return bool(self._poller.poll(1e3 * seconds))

    def receive(self) -> Any:
        """In the host: copies an answer out of the shared memory, and unpickles it."""
        sizes = self.connection.recv()
        whole = buffers.empty((list(_spans(sizes))[-1][1],), _BYTE)
        for first in range(0, len(whole), SLOT_BYTES):
            if first:
                self.connection.send_bytes(b"")
                self.connection.recv()
            some = whole[first : first + SLOT_BYTES]
            some[...] = self._memory[: len(some)]
        return _unpickled(whole.data, sizes)
