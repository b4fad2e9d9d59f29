"""Carries out requests, with as few reads as it can.

Windows overlap, and a padded one repeats a frame. So requests are grouped by readable, and those
that touch along the first dimension become one read. Readables that wait for a store are read side
by side, on other threads, while the caller goes on.
"""

import functools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError, array_type
from hostglobal.data.lazy.pieces import Request
from hostglobal.data.lazy.readable import Readable, Selection
from hostglobal.io.storage import spool
from hostglobal.io.storage.background import Pool

# These threads may wait for the shared ones, and so cannot be among them.
_pool = Pool(32, "hostglobal-lazy")


class _Read(NamedTuple):
    """One selection to read, and the numbers of the requests that lie in it."""

    selection: Selection
    numbers: list[int]


class Failed(NamedTuple):
    """An error, and the numbers of the requests that were being read together when it came."""

    error: Exception
    numbers: list[int]


def fill(requests: Sequence[Request]) -> None:
    """Copies each request's values to its target."""
    failed = Filling(requests).wait()
    if failed is not None:
        raise failed.error


class Filling:
    """Starts the reads that wait for a store, and makes all others at once."""

    def __init__(self, requests: Sequence[Request]) -> None:
        numbers_by_readable: dict[Readable, list[int]] = {}
        for number, request in enumerate(requests):
            numbers_by_readable.setdefault(request.readable, []).append(number)

        self._started: list[Future[Failed | None]] = []
        calls_here = []
        for readable, numbers in numbers_by_readable.items():
            reads = _merged(requests, numbers)
            reads_by_call = [reads] if readable.reads_many else [[read] for read in reads]
            for together in reads_by_call:
                call = functools.partial(_read_into, readable, together, requests)
                if readable.waits_for_store:
                    self._started.append(_pool.submit(spool.for_another_thread(call)))
                else:
                    calls_here.append(call)

        self._failed: Failed | None = None
        for call in calls_here:
            self._failed = self._failed or call()

    def wait(self) -> Failed | None:
        """Waits until every target is filled, or else gives the first failure."""
        for future in self._started:
            if self._failed is None:
                self._failed = future.result()
            else:
                future.cancel()
        return self._failed


def _merged(requests: Sequence[Request], numbers: Iterable[int]) -> list[_Read]:
    """The reads for some requests to one readable, in order of where they start."""
    # Only requests that are alike in all later dimensions can be joined.
    alike: dict[Selection, list[int]] = {}
    for number in numbers:
        selection = requests[number].selection
        is_joinable = bool(selection) and _has_no_gaps(selection[0])
        alike.setdefault(selection[1:] if is_joinable else selection, []).append(number)

    reads: list[_Read] = []
    for key, group in alike.items():
        if key == requests[group[0]].selection:
            reads.append(_Read(key, group))
        else:
            reads += _joined(requests, group, later_dims=key)
    return sorted(reads, key=lambda read: [indices[0] for indices in read.selection])


def _has_no_gaps(indices: range) -> bool:
    return indices.step == 1 or len(indices) == 1


def _joined(requests: Sequence[Request], numbers: list[int], later_dims: Selection) -> list[_Read]:
    """One read for each run of requests that overlap or touch in the first dimension."""
    reads: list[_Read] = []
    for number in sorted(numbers, key=lambda number: requests[number].selection[0][0]):
        indices = requests[number].selection[0]
        start = indices[0]
        stop = indices[-1] + 1
        members = []
        if reads and start <= reads[-1].selection[0].stop:
            last = reads.pop()
            start = last.selection[0].start
            stop = max(stop, last.selection[0].stop)
            members = last.numbers
        members.append(number)
        reads.append(_Read((range(start, stop), *later_dims), members))
    return reads


def _read_into(
    readable: Readable, reads: Sequence[_Read], requests: Sequence[Request]
) -> Failed | None:
    """Makes one call of a readable, and copies what it gives."""
    try:
        results = readable.read([read.selection for read in reads])
        for read, values in zip(reads, results, strict=True):
            _check(readable, read.selection, values)
            for number in read.numbers:
                _, selection, target = requests[number]
                if selection == read.selection:
                    target[...] = values
                else:
                    offset = selection[0][0] - read.selection[0].start
                    target[...] = values[offset : offset + len(target)]
    except Exception as error:
        return Failed(error, [number for read in reads for number in read.numbers])
    return None


def _check(readable: Readable, selection: Selection, values: np.ndarray) -> None:
    """Raises unless a read gave what was promised, since a copy would cast it or repeat it."""
    shape = tuple(map(len, selection))
    if values.shape != shape or not np.can_cast(values.dtype, readable.dtype, "equiv"):
        raise SourceError(
            f"{readable.name} gave {array_type(values.dtype, values.shape)} for a slice that its "
            f"shape and dtype make {array_type(readable.dtype, shape)}. Have them say what it "
            "gives, and do not resize it while it is read. For a packed variable of NetCDF, which "
            "is unpacked as it is read, open the file with hg.sources.xarray."
        )
