"""`Hdf5Bytes`: a `File` as the file object through which HDF5 reads.

h5py holds one lock for the whole process while it calls a file object. Waiting for a bucket there
would make requests go out one by one. It could also hang, since the thread that makes them may
collect a dead object of h5py's, which takes that lock too.

So a call into HDF5 is an *attempt*, which may read only what has been fetched for it. Asking for
anything else makes it fail. That range is then fetched, with no lock held, and the call is made
again. HDF5 keeps the metadata that it has read, so a chunk usually takes two attempts.
"""

import bisect
import io
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hostglobal.io.storage.files import File, FileObject

_LEAST_GAP_BYTES = 1 << 14  # ranges that are closer than this are fetched as one
_EXACT_ATTEMPTS = 8  # a call that needs more reads many small pieces, and is given long ones
_LONG_PIECE_BYTES = 1 << 20

Result = TypeVar("Result")
Span = tuple[int, int]  # a start and a stop


class _Call:
    """What has been fetched for one call, and what its latest attempt has lacked."""

    def __init__(self, values: Span | None) -> None:
        self.values = values
        self.pieces: list[tuple[int, bytes]] = []  # each after its start, in order of that
        self.lacking: list[Span] = []
        self.error: Exception | None = None  # of our storage, which HDF5 may hide

    def find(self, start: int, stop: int) -> memoryview | None:
        count = bisect.bisect_right(self.pieces, start, key=lambda piece: piece[0])
        for number in reversed(range(count)):
            first, content = self.pieces[number]
            if stop <= first + len(content):
                return memoryview(content)[start - first : stop - first]
        return None

    def add(self, start: int, content: bytes) -> None:
        bisect.insort(self.pieces, (start, content), key=lambda piece: piece[0])


class Hdf5Bytes(FileObject):
    """The bytes of a file. Whatever may read them must be called through `call`."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._is_remote = file.is_remote
        self._lock = threading.Lock()
        self._call = _Call(None)

    def call(
        self, function: Callable[[], Result], *, least_bytes: int = 0, values: Span | None = None
    ) -> Result:
        """Calls a function that reads the file, as often as it takes.

        Args:
          function: It must be harmless to repeat.
          least_bytes: The least to fetch at a time. Metadata comes in many small pieces.
          values: Where a variable lies that has no chunks. Its bytes point nowhere, so an attempt
            can go on with zeros in their place, and so find all that it needs at once.
        """
        call = _Call(values)
        attempts = 0
        while True:
            call.lacking = []
            with self._lock:
                self._call = call
                try:
                    result = function()
                    if not call.lacking and call.error is None:
                        return result
                except Exception:
                    if not call.lacking and call.error is None:
                        raise
                finally:
                    self._call = _Call(None)
            if call.error is not None:
                raise call.error

            attempts += 1
            if attempts > _EXACT_ATTEMPTS:
                least_bytes = least_bytes or _LONG_PIECE_BYTES
            self._fetch(call, _joined(call.lacking), least_bytes)

    def _fetch(self, call: _Call, spans: Sequence[Span], least_bytes: int) -> None:
        starts = [start for start, _ in spans]
        sizes = [max(stop - start, least_bytes) for start, stop in spans]
        for start, content in zip(starts, self._file.read(starts, sizes)):
            call.add(start, content)

    def readinto(self, buffer: Any) -> int:
        call = self._call
        target = memoryview(buffer).cast("B")
        start = self._position
        stop = min(start + len(target), self._file.size)
        if stop <= start:
            return 0

        content = call.find(start, stop)
        if content is None and not self._is_remote:
            content = self._read_from_disk(call, start, stop)
        if content is None:
            call.lacking.append((start, stop))
            is_of_values = call.values is not None and call.values[0] <= start < call.values[1]
            if not is_of_values:
                raise OSError("these bytes have not been fetched yet")
            content = memoryview(bytes(stop - start))

        target[: stop - start] = content
        self._position = stop
        return stop - start

    def _read_from_disk(self, call: _Call, start: int, stop: int) -> memoryview:
        """A disk needs no other thread, and so is read at once. Small pieces come from a page."""
        size = max(stop - start, io.DEFAULT_BUFFER_SIZE)
        try:
            (content,) = self._file.read([start], [size])
        except Exception as error:
            call.error = error
            raise
        call.pieces = [(start, content)]
        return memoryview(content)[: stop - start]


def _joined(spans: Sequence[Span]) -> list[Span]:
    """The same ranges in order, with those that lie close together made one."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] < _LEAST_GAP_BYTES:
            start, earlier_stop = joined.pop()
            stop = max(stop, earlier_stop)
        joined.append((start, stop))
    return joined
