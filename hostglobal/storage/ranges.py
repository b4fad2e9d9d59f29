"""A step's bytes, from many files at once."""

from collections.abc import Sequence

import numpy as np

from hostglobal.storage.files import File
from hostglobal.storage.local import LocalFile
from hostglobal.storage.remote import RemoteFile, read_together

Range = tuple[File, int, int]  # a start and a size


def read_ranges(wanted: Sequence[Range], *, often: bool = False) -> list[bytes]:
    """Local files that are read `often`, in small pieces, are worth mapping."""
    found = [b""] * len(wanted)
    remote: list[tuple[int, tuple[RemoteFile, int, int]]] = []
    local: dict[File, list[int]] = {}
    for i, (file, start, size) in enumerate(wanted):
        if isinstance(file, RemoteFile):
            remote.append((i, (file, start, size)))
        else:
            local.setdefault(file, []).append(i)
    for (i, _), data in zip(remote, read_together([each for _, each in remote]) if remote else ()):
        found[i] = data
    for file, rows in local.items():
        read = file.read_mapped if often and isinstance(file, LocalFile) else file.read
        for i, data in zip(rows, read([wanted[i][1] for i in rows], [wanted[i][2] for i in rows])):
            found[i] = data
    return found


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
        if isinstance(file, LocalFile) and (whole := file.mapped_if_cheap(len(wanted))) is not None:
            for row, start in wanted:
                rows[row] = whole[start : start + size]
            file.check()
        else:
            unmapped += [(row, (file, start, size)) for row, start in wanted]
    for (row, _), data in zip(unmapped, read_ranges([each for _, each in unmapped])):
        rows[row] = np.frombuffer(data, np.uint8)
    return rows
