"""A step's bytes, from many files at once."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import buffers
from hostglobal.base.errors import SourceError
from hostglobal.base.grouping import pieces, rows_by_value
from hostglobal.io.storage.files import File
from hostglobal.io.storage.local import LocalFile, Mapping, check_all, mappings_if_cheap
from hostglobal.io.storage.mapped import copy_ranges
from hostglobal.io.storage.remote import read_together

Range = tuple[File, int, int]  # a start and a size
_BYTE = np.dtype(np.uint8)


def read_ranges(wanted: Sequence[Range]) -> list[bytes]:
    found = [b""] * len(wanted)
    remote: list[tuple[int, Any]] = []
    local: dict[File, list[int]] = {}
    for i, (file, start, size) in enumerate(wanted):
        if file.is_remote:
            remote.append((i, (file, start, size)))
        else:
            local.setdefault(file, []).append(i)
    for (i, _), data in zip(remote, read_together([each for _, each in remote]) if remote else ()):
        found[i] = data
    for file, rows in local.items():
        starts, sizes = [wanted[i][1] for i in rows], [wanted[i][2] for i in rows]
        for i, data in zip(rows, file.read(starts, sizes)):
            found[i] = data
    return found


class JoinedRanges(NamedTuple):
    """What was read for some ranges, of which those that touch make one run."""

    numbers: np.ndarray  # of their files
    starts: np.ndarray
    sizes: np.ndarray
    contents: list[bytes]
    places: np.ndarray  # of each of the ranges, if the contents are laid end to end


def read_runs(
    file_of: Callable[[int], File], numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> JoinedRanges:
    """Many small ranges of the files with those `numbers`."""
    order = np.lexsort((starts, numbers))
    numbers, starts = numbers[order], starts[order]
    # On one line, on which the files lie apart.
    shift = np.cumsum(np.diff(numbers, prepend=0) != 0) * (int((starts + sizes[order]).max()) + 1)
    stops = np.maximum.accumulate(starts + sizes[order] + shift) - shift
    is_first = starts + shift > np.append(-1, (stops + shift)[:-1])
    firsts, runs = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    begins, lengths = starts[firsts], np.append(stops[firsts[1:] - 1], stops[-1]) - starts[firsts]
    groups = [
        (file_of(number), begins[own].tolist(), lengths[own].tolist())
        for number, own in rows_by_value(numbers[firsts])
    ]
    if any(file.is_remote for file, _, _ in groups):
        found = read_ranges([(file, a, b) for file, *both in groups for a, b in zip(*both)])
    else:
        found = [data for file, *both in groups for data in file.read(*both)]
    if sum(map(len, found)) != lengths.sum():
        short = (file for file, a, b in groups if a[-1] + b[-1] > file.size)
        raise next(short, groups[0][0]).changed("it has been cut short")
    places = np.empty_like(starts)
    places[order] = (np.cumsum(lengths) - lengths - begins)[runs] + starts
    return JoinedRanges(numbers[firsts], begins, lengths, found, places)


def read_joined(
    file_of: Callable[[int], File], numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> tuple[bytes, np.ndarray]:
    """The same as one piece, and where each range lies in that."""
    runs = read_runs(file_of, numbers, starts, sizes)
    return b"".join(runs.contents), runs.places


def read_small(
    files: Sequence[File], numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Ranges of a few bytes each, end to end in the order given.

    It does not notice that a file has changed, so it is only for bytes that have checksums.
    """
    copied = np.empty(int(sizes.sum()), _BYTE)
    mappings = _mappings(files, [1] * len(files))
    if all(mappings) and _copy_mapped(mappings, numbers, starts, sizes, copied):
        return copied
    data, firsts = read_joined(files.__getitem__, numbers, starts, sizes)
    owners, ranks = pieces(sizes)
    joined: np.ndarray = np.frombuffer(data, np.uint8)[firsts[owners] + ranks]
    return joined


def read_rows(
    files: Sequence[File], numbers: np.ndarray, starts: np.ndarray, size: int
) -> np.ndarray:
    """A row of `size` bytes from each of `starts`, in the files with those `numbers`."""
    is_one = len(numbers) and (len(files) == 1 or (numbers == numbers[0]).all())
    if is_one and isinstance(local := files[numbers[0]], LocalFile):
        # Through the kernel, which risks no SIGBUS, a loader would take up to twice as long.
        every = np.ndarray((local.size - size + 1, size), _BYTE, local.mapped(), 0, (1, 1))
        gathered: np.ndarray = every[starts]
        local.check()
        return gathered
    rows, sizes = buffers.empty((len(starts), size), _BYTE), np.full(len(starts), size)
    distinct, which, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    used: list[Any] = list(map(files.__getitem__, distinct.tolist()))
    mappings = _mappings(used, counts.tolist())
    has_mapping = np.fromiter(map(bool, mappings), bool)
    is_copied = has_mapping[which]  # not all, if there are more files than may be open
    copied = rows if is_copied.all() else np.empty((is_copied.sum(), size), _BYTE)
    if _copy_mapped(mappings, which[is_copied], starts[is_copied], sizes[is_copied], copied):
        check_all(list(itertools.compress(used, mappings)))
        if copied is rows:
            return rows
        rows[is_copied] = copied
    else:
        is_copied[:] = False
    rest = np.flatnonzero(~is_copied)
    wanted = [
        (used[n], start, size) for n, start in zip(which[rest].tolist(), starts[rest].tolist())
    ]
    for row, data in zip(rest.tolist(), read_ranges(wanted)):
        rows[row] = np.frombuffer(data, _BYTE)
    return rows


def _mappings(files: Sequence[Any], counts: Sequence[int]) -> list[Mapping | None]:
    """Of the files that are worth mapping for their `counts` of ranges, and can be."""
    if set(map(type, files)) == {LocalFile}:
        with contextlib.suppress(SourceError):  # such as a mount that cannot map files
            return mappings_if_cheap(files, counts)
    return [None] * len(files)


def _copy_mapped(
    mappings: Sequence[Mapping | None],
    numbers: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Fills `out` from the mappings with those `numbers`, unless the kernel will not."""
    if not len(numbers):
        return False
    places = [(0, 0) if each is None else each[2:] for each in mappings]
    addresses, ends = np.fromiter(itertools.chain(*places), np.int64).reshape(-1, 2)[numbers].T
    is_inside = ((starts >= 0) & (starts + sizes <= ends)).all()
    return bool(is_inside) and copy_ranges(addresses + starts, sizes, out)
