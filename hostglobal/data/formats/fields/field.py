"""`Field`: one variable over all of a source's files, with the examples' dimension first.

A selection is cut into *parts*, one for each chunk that it touches. Each chunk is fetched and
decoded whole, on a background thread, and then kept among the process's decoded blocks. So the
examples and the windows that share it fetch it once, for as long as memory allows, and a chunk that
no selection touches is never fetched.

A call of xarray and zarr costs more than a small chunk does. So small chunks that are wanted
together, and follow each other along the examples' dimension, are read by one call, as a *run*.

A variable that has no chunks is read just where it is selected, and nothing of it is kept.
"""

import bisect
import collections
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import buffers, settings
from hostglobal.base.errors import printable, size_of
from hostglobal.data.formats.fields.outlines import Form
from hostglobal.data.formats.fields.stored import Place, Region, Stored, grid_of
from hostglobal.data.lazy.array import Lazy
from hostglobal.data.lazy.pieces import Slab
from hostglobal.data.lazy.readable import Readable, Selection, as_slices
from hostglobal.io.cache.blocks import BlockCache, memory
from hostglobal.io.cache.traffic import BlockTraffic
from hostglobal.io.storage import background

logger = logging.getLogger("hostglobal")

_MOST_COMING = 64  # chunks that one read has asked for, and has not yet copied from
_COMING_SHARE = 1 / 16  # of the limit on memory, that those may take
_CHUNK_OVERHEAD = 2048  # bytes that it takes to keep account of one
_MOST_RUN_BYTES = 4 << 20
_MOST_RUN_CHUNKS = 8  # zarr fetches up to 10 at a time
_TOLERATED_WASTE = 4  # bytes that are decoded for each that is used


class _InFile(NamedTuple):
    """The variable in one file. Its shapes have the examples' dimension first."""

    stored: Stored
    axis: int  # where that dimension is, as it is stored
    shape: tuple[int, ...]
    chunks: tuple[int, ...] | None


class _Part(NamedTuple):
    """What one selection takes from one chunk."""

    selection: int  # its number
    in_chunk: Region
    in_selection: Region


class _Chunks(BlockCache):
    """A field's decoded chunks. They may be millions, so it has no table with a row for each."""

    def __init__(self, field: "Field", count: int, chunk_bytes: int) -> None:
        super().__init__(field.name, rows=[], sizes=[], load=self._load_alone)
        self._field = field
        self.sizes = np.broadcast_to(np.int64(chunk_bytes), count)
        self.traffic = field.traffic
        self.decoded_bytes = 0
        self.used_bytes = 0

    def _load_alone(self, number: int) -> tuple[np.ndarray, int]:
        return self.load_together([number])[0]

    def load_together(self, numbers: Sequence[int]) -> list[tuple[np.ndarray, int]]:
        # They were one run, but another thread may have started on some of it meanwhile.
        chunks: dict[int, np.ndarray] = {}
        for run in self._field.runs_of(numbers):
            chunks.update(zip(run, self._field.read_run(run)))
        return [(chunks[number], chunks[number].nbytes + _CHUNK_OVERHEAD) for number in numbers]

    def count_load(self, number: int, nbytes: int) -> None:
        self.traffic.fetched_bytes += nbytes
        self.traffic.used_bytes += nbytes
        self.decoded_bytes += int(self.sizes[number])

        # Until memory has filled, a chunk that is little used may yet serve later examples.
        wasted_bytes = self.decoded_bytes - _TOLERATED_WASTE * self.used_bytes
        if wasted_bytes > 2 * settings.memory() and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: %s of chunks have been decoded, for %s that were used. Shuffle with "
                "hg.Blocks(lanes) and few lanes, raise %s, or write smaller chunks.",
                printable(self.name),
                size_of(self.decoded_bytes),
                size_of(self.used_bytes),
                settings.name_of("memory"),
            )


class Field(Readable):
    """A variable of files that follow each other along `dim`.

    Args:
      variable: Its name.
      dim: The examples' dimension.
      files: Each file, with the variable's form there. None is empty.
      traffic: Which counts the bytes that it fetches.
    """

    def __init__(
        self, variable: str, dim: str, files: Sequence[tuple[Stored, Form]], traffic: BlockTraffic
    ) -> None:
        self._variable = variable
        self._files = [_in_file(stored, form, dim) for stored, form in files]
        self.traffic = traffic

        # The index of each file's first example, and the number of its first chunk.
        self._starts = [0, *itertools.accumulate(file.shape[0] for file in self._files)]
        self._first_chunks = [0, *itertools.accumulate(map(_chunk_count, self._files))]

        first = self._files[0]
        self.name = f"{variable!r} of {first.stored.name}"
        self.shape = (self._starts[-1], *first.shape[1:])
        self.dtype = np.result_type(*{form.dtype for _, form in files})
        self.chunks = first.chunks
        is_remote = first.stored.file is not None and first.stored.file.is_remote
        self.waits_for_store = is_remote or first.chunks is not None
        self._kept = self._no_chunks()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._kept = self._no_chunks()

    def _no_chunks(self) -> _Chunks:
        return _Chunks(self, self._first_chunks[-1], self.chunk_bytes)

    @property
    def chunk_bytes(self) -> int:
        """Of its largest chunk, once that is decoded."""
        values = max(math.prod(map(min, file.chunks or (), file.shape)) for file in self._files)
        return int(values * self.dtype.itemsize)

    def example(self, index: int) -> Lazy:
        """As `Lazy(self)[index]`, at a fraction of the cost."""
        ranges = (range(index, index + 1), *map(range, self.shape[1:]))
        return Lazy(Slab(self, ranges, kept=tuple(range(1, len(ranges)))))

    def read(self, selections: Sequence[Selection]) -> list[np.ndarray]:
        # Memory that is reused is quicker to fill, but cannot hold objects.
        empty = np.empty if self.dtype.hasobject else buffers.empty
        results = [empty(tuple(map(len, selection)), self.dtype) for selection in selections]
        parts_by_chunk, unchunked = self._cut(selections)

        def read_unchunked(pair: tuple[_InFile, _Part]) -> None:
            file, part = pair
            results[part.selection][part.in_selection] = self._read_from(file, part.in_chunk)

        at_once = _MOST_COMING if self.waits_for_store else 1
        for _ in background.in_parallel(read_unchunked, unchunked, at_once):
            pass

        for number, chunk in self._in_turn(list(parts_by_chunk)):
            for part in parts_by_chunk[number]:
                values = chunk[part.in_chunk]
                results[part.selection][part.in_selection] = values
                self._kept.used_bytes += values.nbytes
        return results

    def _in_turn(self, numbers: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each of some chunks after its number, while the next ones load."""
        if not numbers:
            return
        room = settings.memory() * _COMING_SHARE
        at_once = int(np.clip(room // self._kept.sizes[0], 2, _MOST_COMING))

        # Those that are here go first, or loading the others might push them out.
        missing = [number for number in numbers if number not in self._kept.held]
        here = [[number] for number in sorted(set(numbers).difference(missing))]
        coming: collections.deque[tuple[int, Future[np.ndarray]]] = collections.deque()
        for run in [*here, *self.runs_of(missing)]:
            coming.extend(zip(run, memory.get_together(self._kept, run)))
            while coming and (len(coming) >= at_once or coming[0][1].done()):
                oldest, future = coming.popleft()
                yield oldest, future.result()
        while coming:
            oldest, future = coming.popleft()
            yield oldest, future.result()

    def runs_of(self, numbers: Sequence[int]) -> list[list[int]]:
        """Puts each of some chunks into a run."""
        most_bytes = min(_MOST_RUN_BYTES, settings.memory() * _COMING_SHARE)
        longest = min(_MOST_RUN_CHUNKS, most_bytes // int(self._kept.sizes[0]))

        runs: list[list[int]] = []
        open_runs: dict[tuple[int, Place], list[int]] = {}  # by the file and place that would go on
        for number in sorted(numbers):
            file, place = self._locate(number)
            run = open_runs.pop((id(file), place), None)
            if run is None:
                run = []
                runs.append(run)
            run.append(number)
            if file.stored.reads_runs and len(run) < longest:
                open_runs[id(file), (place[0] + 1, *place[1:])] = run
        return runs

    def read_run(self, numbers: Sequence[int]) -> list[np.ndarray]:
        """Fetches and decodes the chunks of one run."""
        file, place = self._locate(numbers[0])
        assert file.chunks is not None
        counts = (len(numbers), *[1] * (len(place) - 1))
        region = tuple(
            slice(index * chunk, min((index + count) * chunk, size))
            for index, count, chunk, size in zip(place, counts, file.chunks, file.shape)
        )
        values = self._read_from(file, region)
        if len(numbers) == 1:
            return [values]

        # Each gets memory of its own, since each is freed in its own time.
        starts = range(0, len(values), file.chunks[0])
        return [values[start : start + file.chunks[0]].copy() for start in starts]

    def stored_bytes(self, selections: Sequence[Selection]) -> int | None:
        parts_by_chunk, unchunked = self._cut(selections)
        total = 0
        for file, place in map(self._locate, parts_by_chunk):
            size = file.stored.stored_bytes(self._variable, _as_stored(place, file.axis))
            if size is None:
                return None
            total += size
        return None if unchunked else total

    def _read_from(self, file: _InFile, region: Region) -> np.ndarray:
        values = file.stored.read(self._variable, _as_stored(region, file.axis))
        return np.moveaxis(values, file.axis, 0)

    def _locate(self, number: int) -> tuple[_InFile, Place]:
        """The file that has a chunk, and the chunk's place in it."""
        file_number = bisect.bisect_right(self._first_chunks, number) - 1
        file = self._files[file_number]
        assert file.chunks is not None
        in_file = number - self._first_chunks[file_number]
        return file, tuple(map(int, np.unravel_index(in_file, grid_of(file.shape, file.chunks))))

    def _cut(
        self, selections: Sequence[Selection]
    ) -> tuple[dict[int, list[_Part]], list[tuple[_InFile, _Part]]]:
        """The parts of some selections: by their chunk's number, and those that are in no chunk."""
        parts_by_chunk: dict[int, list[_Part]] = {}
        unchunked = []
        for number, (examples, *others) in enumerate(selections):
            for file_number, in_file, offset in self._by_file(examples):
                file = self._files[file_number]
                if file.chunks is None:
                    rows = slice(offset, offset + len(in_file))
                    unchunked.append((file, _Part(number, as_slices((in_file, *others)), (rows,))))
                    continue

                cuts_by_dim = [_cuts(in_file, file.chunks[0], offset)]
                cuts_by_dim += map(_cuts, others, file.chunks[1:])
                grid = grid_of(file.shape, file.chunks)
                for cuts in itertools.product(*cuts_by_dim):
                    place, in_chunk, in_selection = zip(*cuts)
                    chunk = self._first_chunks[file_number] + _number_in(grid, place)
                    parts = parts_by_chunk.setdefault(chunk, [])
                    parts.append(_Part(number, in_chunk, in_selection))
        return parts_by_chunk, unchunked

    def _by_file(self, examples: range) -> Iterator[tuple[int, range, int]]:
        """Yields each file's number, the examples' indices there, and how many came before."""
        offset = 0
        while offset < len(examples):
            number = bisect.bisect_right(self._starts, examples[offset]) - 1
            start = self._starts[number]
            stop = min(self._starts[number + 1], examples[-1] + 1)
            in_file = range(examples[offset] - start, stop - start, examples.step)
            yield number, in_file, offset
            offset += len(in_file)


def _in_file(stored: Stored, form: Form, dim: str) -> _InFile:
    axis = form.dims.index(dim)

    def with_dim_first(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return (sizes[axis], *sizes[:axis], *sizes[axis + 1 :])

    chunks = None if form.chunks is None else with_dim_first(form.chunks)
    return _InFile(stored, axis, with_dim_first(form.shape), chunks)


def _as_stored(by_dim: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    """Moves the first item back to where the examples' dimension is stored."""
    return (*by_dim[1 : axis + 1], by_dim[0], *by_dim[axis + 1 :])


def _chunk_count(file: _InFile) -> int:
    return 0 if file.chunks is None else math.prod(grid_of(file.shape, file.chunks))


def _number_in(grid: Sequence[int], place: Sequence[int]) -> int:
    number = 0
    for size, index in zip(grid, place):
        number = number * size + index
    return number


@functools.lru_cache(maxsize=256)
def _cuts(indices: range, chunk: int, offset: int = 0) -> list[tuple[int, slice, slice]]:
    """Cuts some indices of one dimension where chunks end.

    Gives for each chunk that has any: its number, their slice of it, and their slice of the result,
    in which the first of all lies at `offset`.
    """
    cuts = []
    taken = 0
    while taken < len(indices):
        number, first = divmod(indices[taken], chunk)
        in_chunk = range(first, chunk, indices.step)[: len(indices) - taken]
        in_result = slice(offset + taken, offset + taken + len(in_chunk))
        cuts.append((number, slice(first, in_chunk[-1] + 1, indices.step), in_result))
        taken += len(in_chunk)
    return cuts
