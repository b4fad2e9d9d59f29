"""A step's bytes, from many files at once.

A *range* is a file, a start and a size. There is one way to read for each kind of need:

- `read_ranges` gives each range its own bytes. It suits records, which are few and large.
- `read_runs` and `read_joined` read ranges that touch as one *run*. They suit many small ranges.
- `read_rows` gives ranges of one size as the rows of an array.
- `read_small` suits the rows of an index.

All but the first take their ranges as arrays: `numbers` says which file each is in, and `starts`
and `sizes` are in bytes. The last two copy from mapped files where they can.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import buffers
from hostglobal.base.errors import SourceError
from hostglobal.base.grouping import pieces, rows_by_value
from hostglobal.io.storage.files import File
from hostglobal.io.storage.local import FileMapping, LocalFile, check_all, mappings_if_cheap
from hostglobal.io.storage.mapped import copy_ranges
from hostglobal.io.storage.remote import read_together

Range = tuple[File, int, int]  # with a start and a size
_RangesOfFile = tuple[File, list[int], list[int]]  # with starts and sizes
_BYTE = np.dtype(np.uint8)


def read_ranges(ranges: Sequence[Range]) -> list[bytes]:
    """Reads each range. All the remote ones go out together, and each local file opens once."""
    remote_indices = []
    indices_by_local_file: dict[File, list[int]] = {}
    for i, (file, _, _) in enumerate(ranges):
        if file.is_remote:
            remote_indices.append(i)
        else:
            indices_by_local_file.setdefault(file, []).append(i)

    contents = [b""] * len(ranges)
    if remote_indices:
        remote_ranges: list[Any] = [ranges[i] for i in remote_indices]
        for i, data in zip(remote_indices, read_together(remote_ranges)):
            contents[i] = data
    for file, indices in indices_by_local_file.items():
        starts = [ranges[i][1] for i in indices]
        sizes = [ranges[i][2] for i in indices]
        for i, data in zip(indices, file.read(starts, sizes)):
            contents[i] = data
    return contents


class Runs(NamedTuple):
    """What `read_runs` has read. The first four fields have an item for each run."""

    numbers: np.ndarray  # of their files
    starts: np.ndarray
    sizes: np.ndarray
    contents: list[bytes]
    places: np.ndarray  # where each of the ranges starts, if the contents are laid end to end


def read_runs(
    file_of: Callable[[int], File], numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> Runs:
    """Reads many small ranges, with one read for all those that touch or overlap."""
    order = np.lexsort((starts, numbers))
    numbers = numbers[order]
    starts = starts[order]
    stops = starts + sizes[order]

    # To treat all files in one pass, lay them on one line, so far apart that no ranges of two
    # files can touch.
    is_new_file = np.diff(numbers, prepend=0) != 0
    shifts = np.cumsum(is_new_file) * (int(stops.max()) + 1)

    # A range opens a run if it starts beyond the furthest that any range before it reaches.
    reaches = np.maximum.accumulate(stops + shifts)
    opens_run = starts + shifts > np.append(-1, reaches[:-1])
    first_ranges = np.flatnonzero(opens_run)
    last_ranges = np.append(first_ranges[1:], len(starts)) - 1
    run_numbers = numbers[first_ranges]
    run_starts = starts[first_ranges]
    run_sizes = (reaches - shifts)[last_ranges] - run_starts

    runs_by_file = [
        (file_of(number), run_starts[runs].tolist(), run_sizes[runs].tolist())
        for number, runs in rows_by_value(run_numbers)
    ]
    contents = _read_by_file(runs_by_file)
    if sum(map(len, contents)) != run_sizes.sum():
        raise _file_cut_short(runs_by_file).changed("it has been cut short")

    # A range lies as far into its run's contents as it does into the run in the file.
    run_places = np.cumsum(run_sizes) - run_sizes
    run_of_range = np.cumsum(opens_run) - 1
    places = np.empty_like(starts)
    places[order] = (run_places - run_starts)[run_of_range] + starts
    return Runs(run_numbers, run_starts, run_sizes, contents=contents, places=places)


def _read_by_file(groups: Sequence[_RangesOfFile]) -> list[bytes]:
    """Reads ranges that are grouped by file already, and gives their contents in one list."""
    if any(file.is_remote for file, _, _ in groups):
        ranges: list[Range] = []
        for file, starts, sizes in groups:
            ranges += zip(itertools.repeat(file), starts, sizes)
        return read_ranges(ranges)

    contents = []
    for file, starts, sizes in groups:
        contents += file.read(starts, sizes)
    return contents


def _file_cut_short(groups: Sequence[_RangesOfFile]) -> File:
    """The file to blame for a short read: one whose last range passes its end, or the first."""
    for file, starts, sizes in groups:
        if starts[-1] + sizes[-1] > file.size:
            return file
    return groups[0][0]


def read_joined(
    file_of: Callable[[int], File], numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> tuple[bytes, np.ndarray]:
    """Reads many small ranges into one piece of bytes, and says where each starts in that."""
    runs = read_runs(file_of, numbers, starts, sizes)
    return b"".join(runs.contents), runs.places


def read_small(
    files: Sequence[File], numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Reads ranges of a few bytes each, and lays them end to end in the order given.

    It does not notice that a file has changed, so it is only for bytes that have checksums.
    """
    copied = np.empty(int(sizes.sum()), _BYTE)
    mappings = _mappings(files, [1] * len(files))
    if all(mappings) and _copy_mapped(mappings, numbers, starts, sizes, copied):
        return copied

    # The runs are in the order of the files, so each byte is picked from where it lies in them.
    data, places = read_joined(files.__getitem__, numbers, starts, sizes)
    range_of_byte, offset_in_range = pieces(sizes)
    picked: np.ndarray = np.frombuffer(data, _BYTE)[places[range_of_byte] + offset_in_range]
    return picked


def read_rows(
    files: Sequence[File], numbers: np.ndarray, starts: np.ndarray, size: int
) -> np.ndarray:
    """Reads `size` bytes from each of `starts`, as the rows of an array."""
    is_one_file = len(numbers) > 0 and (len(files) == 1 or (numbers == numbers[0]).all())
    file = files[numbers[0]] if is_one_file else None
    if not isinstance(file, LocalFile):
        return _read_rows_of_any_files(files, numbers, starts, size)

    # With a stride of one byte, this view has a row for every possible start. Copying through the
    # kernel would risk no SIGBUS, but a loader would take up to twice as long.
    shape = (file.size - size + 1, size)
    every_row = np.ndarray(shape, _BYTE, file.mapped(), strides=(1, 1))
    rows: np.ndarray = every_row[starts]
    file.check()
    return rows


def _read_rows_of_any_files(
    files: Sequence[File], numbers: np.ndarray, starts: np.ndarray, size: int
) -> np.ndarray:
    rows = buffers.empty((len(starts), size), _BYTE)
    sizes = np.full(len(starts), size)

    # From here on, `numbers` counts only the files that these rows are in.
    used_numbers, numbers, row_counts = np.unique(numbers, return_inverse=True, return_counts=True)
    used_files: list[Any] = list(map(files.__getitem__, used_numbers.tolist()))
    mappings = _mappings(used_files, row_counts.tolist())

    # Usually every file is mapped, and the kernel copies straight into `rows`. Only some are if
    # there are more files than may be open.
    is_mapped = np.fromiter(map(bool, mappings), bool)[numbers]
    are_all_mapped = is_mapped.all()
    copied = rows if are_all_mapped else np.empty((is_mapped.sum(), size), _BYTE)
    if _copy_mapped(mappings, numbers[is_mapped], starts[is_mapped], sizes[is_mapped], copied):
        check_all(list(itertools.compress(used_files, mappings)))
        if are_all_mapped:
            return rows
        rows[is_mapped] = copied
        unread_rows = np.flatnonzero(~is_mapped)
    else:
        unread_rows = np.arange(len(rows))

    ranges = [
        (used_files[number], start, size)
        for number, start in zip(numbers[unread_rows].tolist(), starts[unread_rows].tolist())
    ]
    for row, data in zip(unread_rows.tolist(), read_ranges(ranges)):
        rows[row] = np.frombuffer(data, _BYTE)
    return rows


def _mappings(files: Sequence[Any], range_counts: Sequence[int]) -> list[FileMapping | None]:
    """Each file's mapping, or None if it cannot be mapped, or is not worth it for so few ranges."""
    if set(map(type, files)) == {LocalFile}:
        with contextlib.suppress(SourceError):  # such as a mount that cannot map files
            return mappings_if_cheap(files, range_counts)
    return [None] * len(files)


def _copy_mapped(
    mappings: Sequence[FileMapping | None],
    numbers: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Fills `out` with ranges of mapped files, and says whether that worked."""
    if len(numbers) == 0:
        return False

    extents = [
        (0, 0) if mapping is None else (mapping.address, mapping.size) for mapping in mappings
    ]
    extent_table = np.fromiter(itertools.chain(*extents), np.int64).reshape(-1, 2)
    file_addresses, file_sizes = extent_table[numbers].T

    # Beyond a mapping may lie other memory of this process, which the kernel would gladly copy.
    is_inside = (starts >= 0) & (starts + sizes <= file_sizes)
    if not is_inside.all():
        return False
    return copy_ranges(file_addresses + starts, sizes, out)
