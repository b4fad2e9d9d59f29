"""The messages between a host and its workers, and how they travel.

- A request (`Install`, `Call` or `Process`) goes through the socket of a `Slot`.
- Its answer, a result or a `Raised`, comes back through that slot's shared memory.
- What workers keep, such as the transform, is `Stored` in a file that all of them map.

Values are pickled in *parts*: the pickle itself, and then the memory of each array in it. So an
array is never copied into a pickle, and is used where it lies when it is unpickled.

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
from collections.abc import Hashable, Sequence
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple

import numpy as np

from hostglobal.base import buffers
from hostglobal.base.errors import summarise
from hostglobal.base.extras import is_a
from hostglobal.data.lazy.readable import UnsendableLazyError, Wrapped
from hostglobal.loader.processing import Seats
from hostglobal.loader.workers.memmaps import MappedViews
from hostglobal.stream.ambient import Ambient

SLOT_BYTES = 16 << 20
_PROTOCOL = 5  # the first that leaves arrays out of the pickle
_GENERATORS = (np.random.BitGenerator, np.random.RandomState, random.Random)
_BYTE = np.dtype(np.uint8)

# The keys under which a worker keeps values. Each part's `make` is under that part's number.
PROCESSOR = "processor"
FUNCTION = "function"


class Install(NamedTuple):
    """Asks a worker to keep a `Stored` value. The descriptor of its file follows on the socket."""

    key: Hashable
    sizes: list[int]
    import_path: list[str]
    settings: dict[str, Any]  # those given to `hg.configure`


class Call(NamedTuple):
    """Asks a worker to call its `FUNCTION` with its `PROCESSOR`, and then forget the function."""

    jax_settings: Ambient


class Process(NamedTuple):
    """Asks a worker to process some examples."""

    part: int | None  # whose `make` makes them, or None if they are made already
    pickled: list[bytearray]  # the examples, or the items for that `make`
    positions: list[int]
    seats: Seats | None
    jax_settings: Ambient


Request = Install | Call | Process


class Raised(NamedTuple):
    """The answer to a request that failed."""

    error: BaseException
    traceback: str  # as text, since pickling an error drops its own


# Pickling.


class _Pickle(NamedTuple):
    parts: list[memoryview]
    has_generator: bool
    views: MappedViews


def pickled(value: Any) -> list[memoryview]:
    """The parts of a value's pickle. It may have closures in it, and its arrays are not copied."""
    return _pickle(value).parts


def unpickled(parts: Sequence[Any]) -> Any:
    """The value that was `pickled`. Its arrays are views of those parts."""
    return pickle.loads(parts[0], buffers=parts[1:])


def has_generator(value: Any) -> bool:
    """Whether a copy of `value` would have a copy of a random generator in it."""
    return _pickle(value).has_generator


def _pickle(value: Any) -> _Pickle:
    stream = io.BytesIO()
    arrays: list[pickle.PickleBuffer] = []
    pickler = _pickler_class()(stream, _PROTOCOL, buffer_callback=arrays.append)
    pickler.views = MappedViews()
    try:
        pickler.dump(value)
    except Exception:
        if pickler.last_wrapped is not None:
            _check_can_be_sent(pickler.last_wrapped)
        raise
    parts = [memoryview(stream.getvalue()), *(array.raw() for array in arrays)]
    return _Pickle(parts, pickler.has_generator, pickler.views)


def _check_can_be_sent(wrapped: Wrapped) -> None:
    try:
        _pickle(wrapped.given)
    except Exception as error:
        raise UnsendableLazyError(
            f"{wrapped.name} cannot be pickled ({summarise(error, most=200)}), so the host does "
            "the workers' work on it. To use them, open its file in the source's __getitem__."
        ) from error


@functools.cache
def _pickler_class() -> Any:
    """Makes the pickler's class on first use, since cloudpickle is slow to import."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """Pickles views of mapped files by reference, and notices random generators."""

        has_generator = False
        last_wrapped: Wrapped | None = None  # the one to suspect, if pickling fails
        views: MappedViews

        def reducer_override(self, value: Any) -> Any:
            by_reference = self.views.reduce(value)
            if by_reference is not None:
                return by_reference
            if type(value) is Wrapped:
                self.last_wrapped = value
            if isinstance(value, _GENERATORS) or is_a(value, "torch", "Generator"):
                self.has_generator = True
            return super().reducer_override(value)

    return Pickler


def _spans(sizes: list[int]) -> list[slice]:
    """Where each part of a pickle lies, when the parts are laid end to end, aligned."""
    spans = []
    start = 0
    for size in sizes:
        spans.append(slice(start, start + size))
        padding = -size % buffers.ALIGNMENT
        start += size + padding
    return spans


# Shared memory.


def shared_file() -> IO[bytes]:
    """An empty file with no name, in memory where the system allows it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("hostglobal"), "w+b")
    return tempfile.TemporaryFile()


class Stored:
    """A value, pickled into a file that all workers `load`, so that they share its arrays."""

    def __init__(self, value: Any) -> None:
        parts, has_generator, views = _pickle(value)
        self.value = value
        self.sizes = [len(part) for part in parts]
        self.has_generator = has_generator
        self._views = views  # kept for workers that start later

        self.file = shared_file()
        weakref.finalize(self, self.file.close)
        for span, part in zip(_spans(self.sizes), parts):
            self.file.seek(span.start)
            self.file.write(part)
        self.file.flush()


def load(descriptor: int, sizes: list[int]) -> Any:
    """Unpickles a stored file. Its arrays are copy-on-write, so a worker's edits stay its own."""
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    os.close(descriptor)
    return unpickled([memory[span] for span in _spans(sizes)])


class Slot:
    """One end of a channel between host and worker, which carries one request at a time.

    An answer that is larger than the shared memory goes through it in chunks.

    Attributes:
      connection: The socket.
      request_number: One shared number, which the host sets to tell the order of its requests.
      is_at_work: One shared flag, which the worker sets. The host can read it after a death.
    """

    def __init__(self, connection: Connection, descriptor: int) -> None:
        self.connection = connection
        self._poller = select.poll()  # `Connection.poll` would build a selector for every task
        self._poller.register(connection, select.POLLIN)

        # The memory has a chunk of an answer, then 8 bytes for the number, and 1 for the flag.
        flag_offset = SLOT_BYTES + 8
        size = flag_offset + 1
        os.ftruncate(descriptor, size)
        memory = np.frombuffer(mmap.mmap(descriptor, size), _BYTE)
        self._chunk = memory[:SLOT_BYTES]
        self.request_number = memory[SLOT_BYTES:flag_offset].view(np.int64)
        self.is_at_work = memory[flag_offset:]

    def send(self, message: Any) -> None:
        """Sends a message through the socket."""
        # `Connection.send` would leave a view of a `BytesIO` in the traceback of a failure, and
        # Python 3.12 crashes when it collects that.
        self.connection.send_bytes(pickle.dumps(message, _PROTOCOL))

    def answer(self, parts: list[memoryview]) -> None:
        """In the worker: sends what `pickled` gave."""
        sizes = [len(part) for part in parts]
        spans = _spans(sizes)
        self._write_chunk(parts, spans, 0)
        self.send(sizes)
        for offset in range(SLOT_BYTES, spans[-1].stop, SLOT_BYTES):
            self.connection.recv_bytes()  # the host has copied the chunk before
            self._write_chunk(parts, spans, offset)
            self.send(None)

    def _write_chunk(self, parts: list[memoryview], spans: list[slice], offset: int) -> None:
        """Fills the shared memory with the bytes of an answer from `offset` on."""
        for part, span in zip(parts, spans):
            start = max(span.start, offset)
            stop = min(span.stop, offset + SLOT_BYTES)
            if start < stop:
                in_chunk = part[start - span.start : stop - span.start]
                self._chunk[start - offset : stop - offset] = np.frombuffer(in_chunk, _BYTE)

    def is_answered(self, seconds: float) -> bool:
        """In the host: waits up to `seconds` for an answer, or for the worker's death."""
        milliseconds = 1e3 * seconds
        return bool(self._poller.poll(milliseconds))

    def receive(self) -> Any:
        """In the host: copies an answer out of the shared memory, and unpickles it."""
        spans = _spans(self.connection.recv())
        answer = buffers.empty((spans[-1].stop,), _BYTE)
        for offset in range(0, len(answer), SLOT_BYTES):
            if offset > 0:
                self.connection.send_bytes(b"")  # asks for the next chunk
                self.connection.recv()
            target = answer[offset : offset + SLOT_BYTES]
            target[...] = self._chunk[: len(target)]

        memory = answer.data
        return unpickled([memory[span] for span in spans])
