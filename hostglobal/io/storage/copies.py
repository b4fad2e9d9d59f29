"""A copy of the parts of a remote file that have been read, so that none is fetched twice."""

import bisect
import contextlib
import io
import threading
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from hostglobal.io.storage.files import File, SeekableFile, count_read
from hostglobal.io.storage.scratch import Scratch

_STREAM_BUFFER_BYTES = 8 << 20

Range = tuple[int, int]  # a start and a stop


class Copy:
    """Room for all of a file, at `place` in a scratch file. What is not fetched takes no disk."""

    def __init__(self, scratch: Scratch, place: int, ranges: Sequence[Range] = ()) -> None:
        self.scratch = scratch
        self.place = place
        self._lock = threading.Lock()

        # The start and the stop of each range that it has, in turn. So a byte is here if an odd
        # number of edges lie at or before it.
        self._edges = [edge for bounds in ranges for edge in bounds]

    def __reduce__(self) -> tuple[Any, ...]:
        return Copy, (self.scratch, self.place, self.ranges())

    def ranges(self) -> list[Range]:
        """The parts of the file that it has."""
        with self._lock:
            return list(zip(self._edges[::2], self._edges[1::2]))

    def gaps(self, start: int, stop: int) -> list[Range]:
        """The parts of a range that it lacks."""
        if start >= stop:
            return []
        with self._lock:
            first = bisect.bisect_right(self._edges, start)
            last = bisect.bisect_left(self._edges, stop)
            edges = [start, *self._edges[first:last], stop]
        has_start = first % 2 == 1
        if has_start:
            del edges[0]
        return list(zip(edges[::2], edges[1::2]))

    def note(self, start: int, stop: int) -> None:
        """Notes that a range has been written, by this process or by another."""
        with self._lock:
            first = bisect.bisect_left(self._edges, start)
            last = bisect.bisect_right(self._edges, stop)

            # The edges within it go. Each of its own stays, unless it touches another range.
            new_edges = []
            if first % 2 == 0:
                new_edges.append(start)
            if last % 2 == 0:
                new_edges.append(stop)
            self._edges[first:last] = new_edges


class CopiedFile(File):
    """A remote file that is read from its copy. What that lacks is fetched, and added to it."""

    def __init__(self, original: File, copy: Copy) -> None:
        super().__init__(original.stamp, original.is_cached)
        self._original = original
        self._copy = copy

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        ranges = [(start, min(start + size, self.size)) for start, size in zip(starts, sizes)]
        fetched = self.fill(ranges)
        return [fetched.get(bounds) or self._read_range(*bounds) for bounds in ranges]

    def fill(self, ranges: Sequence[Range]) -> dict[Range, bytes]:
        """Fetches what the copy lacks of some ranges, and gives those parts too."""
        gaps = [
            gap for start, stop in ranges for gap in self._copy.gaps(start, min(stop, self.size))
        ]
        fetched = dict(zip(gaps, self._fetch(gaps)))
        for (start, stop), data in fetched.items():
            if self._copy.scratch.write(self._copy.place + start, data):
                self._copy.note(start, stop)
        return fetched

    def _fetch(self, ranges: Sequence[Range]) -> list[bytes]:
        if not ranges:
            return []
        starts = [start for start, _ in ranges]
        sizes = [stop - start for start, stop in ranges]
        return self._original.read(starts, sizes)

    def _read_range(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        if self._copy.gaps(start, stop):  # the disk is full
            return self._fetch([(start, stop)])[0]
        count_read(stop - start)
        return self._copy.scratch.read(self._copy.place + start, stop - start)

    @contextlib.contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        buffer_size = min(self.size, _STREAM_BUFFER_BYTES)
        with io.BufferedReader(SeekableFile(self), buffer_size) as stream:
            yield stream
