"""A step's bytes, from many files at once."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostglobal.errors import SourceError
from hostglobal.grouping import pieces, rows_by_value
from hostglobal.storage.files import File
from hostglobal.storage.local import LocalFile
from hostglobal.storage.mapped import copy_ranges
from hostglobal.storage.remote import read_together

Range = tuple[File, int, int]  # a start and a size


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


def read_joined(
    file_of: Callable[[int], File], numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> tuple[bytes, np.ndarray]:
    """Many small ranges of the files with those `numbers`, and where each lies in the result.

    Ranges that touch are read as one.
    """
    order = np.lexsort((starts, numbers))
    numbers, starts = numbers[order], starts[order]
    # On one line, on which the files lie apart.
    shift = np.cumsum(np.diff(numbers, prepend=0) != 0) * (int((starts + sizes[order]).max()) + 1)
    stops = np.maximum.accumulate(starts + sizes[order] + shift) - shift
    is_first = starts + shift > np.append(-1, (stops + shift)[:-1])
    firsts, spans = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    begins, lengths = starts[firsts], np.append(stops[firsts[1:] - 1], stops[-1]) - starts[firsts]
    groups = [
        (file_of(number), begins[own].tolist(), lengths[own].tolist())
        for number, own in rows_by_value(numbers[firsts])
    ]
    if any(file.is_remote for file, _, _ in groups):
        found = read_ranges([(file, a, b) for file, *both in groups for a, b in zip(*both)])
    else:
        found = [data for file, *both in groups for data in file.read(*both)]
    if len(joined := b"".join(found)) != lengths.sum():
        short = (file for file, a, b in groups if a[-1] + b[-1] > file.size)
        raise next(short, groups[0][0]).changed("it has been cut short")
    places = np.empty_like(starts)
    places[order] = (np.cumsum(lengths) - lengths - begins)[spans] + starts
    return joined, places


def read_small(
    files: Sequence[File], numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Ranges of a few bytes each, end to end in the order given.

    It does not notice that a file has changed, so it is only for bytes that have checksums.
    """
    with contextlib.suppress(SourceError):  # such as a mount that cannot map files
        mappings = [isinstance(file, LocalFile) and file.mapping_if_cheap(1) for file in files]
        places = [(each.address, len(each.bytes)) for each in mappings if each]
        if len(places) == len(files):
            addresses, ends = np.array(places)[numbers].T
            is_inside = ((starts >= 0) & (starts + sizes <= ends)).all()
            if is_inside and (copied := copy_ranges(addresses + starts, sizes)) is not None:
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
    if is_one and isinstance(file := files[numbers[0]], LocalFile):
        every = np.ndarray((file.size - size + 1, size), np.uint8, file.mapped(), 0, (1, 1))
        rows: np.ndarray = every[starts]
        file.check()
        return rows
    rows = np.empty((len(starts), size), np.uint8)
    places: dict[int, list[tuple[int, int]]] = {}
    for row, (number, start) in enumerate(zip(numbers.tolist(), starts.tolist())):
        places.setdefault(number, []).append((row, start))
    unmapped = []
    for number, wanted in places.items():
        file = files[number]
        if isinstance(file, LocalFile) and (mapping := file.mapping_if_cheap(len(wanted))):
            whole = file.bytes_of(mapping)
            for row, start in wanted:
                rows[row] = whole[start : start + size]
            file.check()
        else:
            unmapped += [(row, (file, start, size)) for row, start in wanted]
    for (row, _), data in zip(unmapped, read_ranges([each for _, each in unmapped])):
        rows[row] = np.frombuffer(data, np.uint8)
    return rows
