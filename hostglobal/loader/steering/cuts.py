"""Refuses an exclusion from a file that a `Rolling` reads, if the file is cut in two ways.

A record's number must mean the same wherever its file is read. That shows in how many records each
part makes of the file, which holders.py compares. A `Rolling` has opened few of its files, so here
its function is asked to make a source of the one file.

A call may name thousands of files, and each such *look* may tokenize one. But a function cuts all
its files in the same way, and the larger the file, the more surely two cuts differ in their counts.
So a file needs no look once the same parts have agreed on one that is at least as large.
"""

import collections
from collections.abc import Iterable, Sequence

from hostglobal.data.dataset import Dataset
from hostglobal.io.storage.files import File
from hostglobal.loader.rolling.waves import Waves
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.steering.exclusions import Holder
from hostglobal.loader.steering.holders import Holders, cut_in_two_ways, record_counts

# A part's number, and the file as that part names it.
_Reader = tuple[int, Holder]


class Cuts:
    """Makes that check for one loader, and remembers what it has seen."""

    def __init__(self) -> None:
        # By the names of some parts, the size of the largest file that they all cut alike.
        self._largest_alike: dict[tuple[str | None, ...], int] = {}
        self._cut_once: set[str | None] = set()  # parts of which a wave had no file in two cuts

    def check(self, spec: RollingSpec, position: int, named: Iterable[Holder]) -> None:
        holders = spec.holders
        files = [file for file in map(holders.stored_file, named) if file is not None]
        files.sort(key=lambda file: (-file.size, file.name))

        for file in files:
            readers = _readers_of(file, holders)
            parts = [spec.parts[number] for number, _ in readers]
            if not any(isinstance(part.dataset, Waves) for part in parts):
                continue

            # A part that shares the file with no other need only agree with itself.
            first_number, _ = readers[0]
            if len(readers) == 1 and first_number in spec.timelines:
                self._check_present_wave(spec, position, first_number, file)
                continue

            names = tuple(part.name for part in parts)
            if file.size > self._largest_alike.get(names, -1):
                all_were_seen = _look_at(file, readers, spec)
                if all_were_seen:
                    self._largest_alike[names] = file.size

    def _check_present_wave(self, spec: RollingSpec, position: int, part: int, file: File) -> None:
        """The next step needs that wave anyway, so this costs no look."""
        name = spec.parts[part].name
        if name in self._cut_once:
            return
        wave = spec.open_present_waves(position)[part]
        if any(len(counts) > 1 for counts in _counts_by_file(wave.dataset).values()):
            raise cut_in_two_ways(file.name)
        self._cut_once.add(name)


def _readers_of(file: File, holders: Holders) -> list[_Reader]:
    aliases = holders.aliases_of(Holder(file.name))
    return [(part, alias) for alias in aliases for part in holders.parts_with([alias])]


def _look_at(file: File, readers: Sequence[_Reader], spec: RollingSpec) -> bool:
    """Raises if their counts differ. It returns False if one of them kept nothing of the file."""
    counts: set[int | None] = set()
    all_were_seen = True
    for part, alias in readers:
        dataset = spec.parts[part].dataset
        if not isinstance(dataset, Waves):
            counts.add(spec.holders.of_part(part)[alias])
            continue

        source = dataset.source_of_one(spec.holders.stored_file(alias) or file)
        counts |= _counts_by_file(source).get(alias.file, set())
        if not len(source):
            all_were_seen = False

    if len(counts - {None}) > 1:
        raise cut_in_two_ways(file.name)
    return all_were_seen


def _counts_by_file(dataset: Dataset) -> dict[str | None, set[int]]:
    """For each file, every known number of records that a dataset makes of it."""
    counts: dict[str | None, set[int]] = collections.defaultdict(set)
    for file, count in record_counts(dataset):
        if file is not None and count is not None:
            counts[file].add(count)
    return counts
