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
_READ_BACK_AT_ONCE = 512 * PAGE
_CRC_BYTES = 4


class CheckedFile(NamedTuple):
    """A file, and where its table of checksums lies."""

    file: File
    table: File
    table_start: int


def table_size(file_size: int) -> int:
    """The bytes in the table for a file of that size."""
    page_count = -(-file_size // PAGE)  # rounded up
    return _CRC_BYTES * (1 + page_count)


def chunks_of(file: File) -> Iterator[bytes]:
    """All of a file, in whole pages but for its end."""
    for start in range(0, file.size, CHUNK):
        yield file.read([start], [CHUNK])[0]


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
    """Reads ranges of the files with those `numbers`, and checks them. No range may be empty.

    Returns:
      Bytes that have all the ranges in them, and where each range starts there.

    Raises:
      LostEntryError: A range has changed.
    """
    # Only whole pages can be checked, so each range is widened. Those that then touch make a run.
    file_sizes = np.array([checked.file.size for checked in files])[numbers]
    wide_starts = starts & -PAGE
    wide_stops = np.minimum((starts + sizes + (PAGE - 1)) & -PAGE, file_sizes)
    runs = read_runs(
        lambda number: files[number].file, numbers, wide_starts, wide_stops - wide_starts
    )

    # A run's values in its table are the one before its first page, and one for each page.
    first_pages = runs.starts // PAGE
    value_counts = 1 + (runs.sizes + (PAGE - 1)) // PAGE
    tables = [checked.table for checked in files]
    table_starts = np.array([checked.table_start for checked in files])[runs.numbers]
    offsets = table_starts + _CRC_BYTES * first_pages
    values = read_small(tables, runs.numbers, offsets, _CRC_BYTES * value_counts).view("<u4")

    # Each run's CRC starts from the first of its values, and must end at the last.
    value_stops = value_counts.cumsum()
    crcs = list(map(crc32, runs.contents, values[value_stops - value_counts].tolist()))
    expected = values[value_stops - 1].tolist()
    if crcs != expected:
        run = np.not_equal(crcs, expected).argmax()
        file = files[runs.numbers[run]].file
        raise file.changed(f"it fails its checksum, after byte {first_pages[run] * PAGE}")
    return b"".join(runs.contents), runs.places + starts - wide_starts


def verify(checked: CheckedFile) -> None:
    """Checks every byte of a file, and every value in its table."""
    file, table, table_start = checked
    crcs = np.zeros(1, "<u4")
    for start, chunk in zip(itertools.count(0, CHUNK), chunks_of(file)):
        crcs = _page_crcs(chunk, int(crcs[-1]))
        (stored,) = table.read([table_start + start // PAGE * _CRC_BYTES], [crcs.nbytes])
        if stored != crcs.tobytes():
            raise file.changed(f"it fails its checksum, after byte {start}")


def _page_crcs(chunk: bytes, crc: int) -> np.ndarray:
    """`crc`, and then its value after each page."""
    # numpy cuts the pages faster than a slice for each would.
    whole_pages = len(chunk) // PAGE
    pages = np.frombuffer(chunk, f"V{PAGE}", whole_pages).tolist()
    if len(chunk) % PAGE:
        pages.append(chunk[whole_pages * PAGE :])

    crcs = [crc]
    for page in pages:
        crc = crc32(page, crc)
        crcs.append(crc)
    return np.array(crcs, "<u4")


# An entry's sidecars have their tables one after another, in one more sidecar, `.crc`. The
# functions below take the size of each sidecar by its suffix, in that order.


def write_sidecar_tables(job: Job, suffixes: Iterable[str]) -> list[int]:
    """Makes the `.crc` of a job's sidecars, by reading them back. Returns the CRC-32 of each."""
    table = job.sidecar(".crc")
    crcs = []
    for suffix in suffixes:
        draft = job.sidecars[suffix]
        draft.seek(0)
        chunks = iter(functools.partial(draft.read, _READ_BACK_AT_ONCE), b"")
        crcs.append(write_table(table, chunks))
    return crcs


def read_sidecars(
    entries: Entries,
    sizes_of: Callable[[int], Mapping[str, int]],
    suffix: str,
    numbers: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
) -> tuple[bytes, np.ndarray]:
    """As `read_checked`, from one sidecar of the entries with those `numbers`.

    An entry that is lost is built again.
    """

    def read(rows: np.ndarray) -> tuple[bytes, np.ndarray]:
        distinct, file_numbers = np.unique(numbers[rows], return_inverse=True)
        files = [
            _sidecar(entries, number, sizes_of(number), suffix) for number in distinct.tolist()
        ]
        return read_checked(files, file_numbers, starts[rows], sizes[rows])

    return entries.read_or_rebuild(read, numbers)


def verify_sidecars(entries: Entries, number: int, sizes: Mapping[str, int]) -> None:
    """Checks every byte of an entry's sidecars."""
    for suffix in sizes:
        verify(_sidecar(entries, number, sizes, suffix))


def _sidecar(entries: Entries, number: int, sizes: Mapping[str, int], suffix: str) -> CheckedFile:
    """Opens one sidecar of an entry, with its table."""
    table_start = 0
    total = 0
    for other_suffix, size in sizes.items():
        if other_suffix == suffix:
            table_start = total
        total += table_size(size)
    table = entries.sidecar(number, ".crc", total)
    return CheckedFile(entries.sidecar(number, suffix, sizes[suffix]), table, table_start)
