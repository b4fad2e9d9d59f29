"""Checksums with which any range of a file can be checked.

For each page of 256 bytes, a table has the CRC-32 of the file up to the end of that page, as a
little-endian uint32, and it starts with a 0. A CRC goes on from where another left off, so a range
of pages is checked by one call, from the value before it to the value after it.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32  # zlib's, several times as fast

from hostglobal.io.cache.entries import Entries, Job
from hostglobal.io.storage.files import File
from hostglobal.io.storage.ranges import read_runs, read_small

PAGE = 256
CHUNK = 1 << 22  # of a file that is read from start to end


class CheckedFile(NamedTuple):
    file: File
    table: File
    table_start: int


def table_size(file_size: int) -> int:
    return 4 * (1 - (-file_size // PAGE))


def chunks_of(file: File) -> Iterator[bytes]:
    return (file.read([start], [CHUNK])[0] for start in range(0, file.size, CHUNK))


def write_table(table: BinaryIO, chunks: Iterable[bytes]) -> int:
    """Appends the table of a file, which comes in whole pages. Returns the file's CRC-32."""
    crcs = np.zeros(1, "<u4")
    table.write(crcs.data)
    for chunk in chunks:
        crcs = _page_crcs(chunk, int(crcs[-1]))
        table.write(crcs[1:].data)
    return int(crcs[-1])


def read_checked(
    files: Sequence[CheckedFile], numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> tuple[bytes, np.ndarray]:
    """As `read_joined`, but raises `LostEntryError` for a range that has changed. None is empty."""
    begins, ends = starts & -PAGE, np.array([each.file.size for each in files])[numbers]
    lengths = np.minimum((starts + sizes + (PAGE - 1)) & -PAGE, ends) - begins
    runs = read_runs(lambda number: files[number].file, numbers, begins, lengths)
    numbers, firsts, counts = runs.numbers, runs.starts // PAGE, 1 - (-runs.sizes // PAGE)

    # Each run's CRC starts from the value before its first page, and must end at that of its last.
    tables = [each.table for each in files]
    at = np.array([each.table_start for each in files])[numbers] + 4 * firsts
    crcs = read_small(tables, numbers, at, 4 * counts).view("<u4")
    stops = counts.cumsum()
    found = list(map(crc32, runs.contents, crcs[stops - counts].tolist()))
    expected = crcs[stops - 1].tolist()
    if found != expected:
        row = np.not_equal(found, expected).argmax()
        place = firsts[row] * PAGE
        raise files[numbers[row]].file.changed(f"it fails its checksum, after byte {place}")
    return b"".join(runs.contents), runs.places + starts - begins


def verify(checked: CheckedFile) -> None:
    """Checks every byte of a file, and every value in its table."""
    file, table, table_start = checked
    crcs = np.zeros(1, "<u4")
    for start, chunk in zip(itertools.count(0, CHUNK), chunks_of(file)):
        crcs = _page_crcs(chunk, int(crcs[-1]))
        if table.read([table_start + start // PAGE * 4], [crcs.nbytes]) != [crcs.tobytes()]:
            raise file.changed(f"it fails its checksum, after byte {start}")


def _page_crcs(chunk: bytes, crc: int) -> np.ndarray:
    """`crc`, and then its value after each page."""
    whole = len(chunk) // PAGE
    pages = np.frombuffer(chunk, f"V{PAGE}", whole).tolist()
    pages += [rest] if (rest := chunk[whole * PAGE :]) else []
    return np.array([crc] + [crc := crc32(page, crc) for page in pages], "<u4")


# Sidecars whose tables lie, one after another, in a sidecar `.crc`. `sizes` has them in that order.


def write_sidecar_tables(job: Job, suffixes: Iterable[str]) -> list[int]:
    """Reads a job's drafts back. Returns the CRC-32 of each."""
    table, crcs = job.sidecar(".crc"), []
    for draft in map(job.sidecars.__getitem__, suffixes):
        draft.seek(0)
        crcs.append(write_table(table, iter(functools.partial(draft.read, 512 * PAGE), b"")))
    return crcs


def read_sidecars(
    entries: Entries,
    sizes_of: Callable[[int], Mapping[str, int]],
    suffix: str,
    numbers: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
) -> tuple[bytes, np.ndarray]:
    """As `read_checked`, from the entries of those `numbers`. A lost one is rebuilt."""

    def read(rows: np.ndarray) -> tuple[bytes, np.ndarray]:
        distinct, which = np.unique(numbers[rows], return_inverse=True)
        files = [
            _sidecar(entries, number, sizes_of(number), suffix) for number in distinct.tolist()
        ]
        return read_checked(files, which, starts[rows], sizes[rows])

    return entries.read_or_rebuild(read, numbers)


def verify_sidecars(entries: Entries, number: int, sizes: Mapping[str, int]) -> None:
    for suffix in sizes:
        verify(_sidecar(entries, number, sizes, suffix))


def _sidecar(entries: Entries, number: int, sizes: Mapping[str, int], suffix: str) -> CheckedFile:
    start = total = 0
    for each, size in sizes.items():
        start = total if each == suffix else start
        total += table_size(size)
    table = entries.sidecar(number, ".crc", total)
    return CheckedFile(entries.sidecar(number, suffix, sizes[suffix]), table, start)
