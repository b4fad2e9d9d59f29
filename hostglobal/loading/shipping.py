"""How objects go between a host and its workers.

Shared memory is a file with no name, so it is gone when the last process that has it is.
"""

import functools
import io
import mmap
import os
import pickle
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import IO, Any

import numpy as np

from hostglobal.arrays import buffers

SLOT_BYTES = 16 << 20
_BYTE = np.dtype(np.uint8)


def shared_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("hostglobal"), "w+b")
    return tempfile.TemporaryFile()


@functools.cache
def _pickler() -> Any:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, x: Any) -> Any:
            base: Any = x.base if type(x) is np.memmap else None
            if type(base) is mmap.mmap and x.filename and x.mode != "c":
                order = "C" if x.flags.c_contiguous else "F"
                return np.memmap, (x.filename, x.dtype, "r", x.offset, x.shape, order)
            return super().reducer_override(x)

    return Pickler


def pickled(value: Any) -> list[memoryview]:
    """A pickle that takes closures, and then the arrays in it, which are not copied."""
    text, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
    _pickler()(text, 5, buffer_callback=arrays.append).dump(value)
    return [memoryview(text.getvalue()), *(each.raw() for each in arrays)]


def _laid_out(sizes: list[int]) -> Iterator[tuple[int, int]]:
    """Where each part starts and stops, if they follow each other, aligned."""
    start = 0
    for size in sizes:
        yield start, start + size
        start += size + -size % buffers.ALIGNMENT


def _unpickled(memory: Any, sizes: list[int]) -> Any:
    text, *arrays = (memory[start:stop] for start, stop in _laid_out(sizes))
    return pickle.loads(text, buffers=arrays)


def store(value: Any) -> tuple[IO[bytes], list[int]]:
    """A file that all workers can `load`, so that they share the arrays in it; and its layout."""
    parts, file = pickled(value), shared_file()
    sizes = [len(part) for part in parts]
    for (start, _), part in zip(_laid_out(sizes), parts):
        file.seek(start)
        file.write(part)
    file.flush()
    return file, sizes


def load(descriptor: int, sizes: list[int]) -> Any:
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    os.close(descriptor)
    return _unpickled(memoryview(memory), sizes)


class Slot:
    """One end of a channel. A worker's answers pass through memory, in turns if they are large."""

    def __init__(self, connection: Connection, descriptor: int) -> None:
        self.connection = connection
        os.ftruncate(descriptor, SLOT_BYTES + 1)
        memory = np.frombuffer(mmap.mmap(descriptor, SLOT_BYTES + 1), _BYTE)
        self._memory, self.is_at_work = memory[:-1], memory[-1:]  # the worker writes both

    def answer(self, parts: list[memoryview]) -> None:
        sizes = [len(part) for part in parts]
        spans = list(_laid_out(sizes))
        for first in range(0, spans[-1][1], SLOT_BYTES):
            if first:
                self.connection.recv_bytes()
            for (start, stop), part in zip(spans, parts):
                a, b = max(start, first), min(stop, first + SLOT_BYTES)
                if a < b:
                    self._memory[a - first : b - first] = np.frombuffer(
                        part[a - start : b - start], _BYTE
                    )
            self.connection.send(None if first else sizes)

    def receive(self) -> Any:
        sizes = self.connection.recv()
        whole = buffers.empty((list(_laid_out(sizes))[-1][1],), _BYTE)
        for first in range(0, len(whole), SLOT_BYTES):
            if first:
                self.connection.send_bytes(b"")
                self.connection.recv()
            some = whole[first : first + SLOT_BYTES]
            some[...] = self._memory[: len(some)]
        return _unpickled(whole.data, sizes)
