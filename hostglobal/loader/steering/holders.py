"""Which files a loader's parts read: to check the records that a user names, and to number them.

A state names a file by its number within a part, so that it holds no path, and fits a copy of the
data. A digest of the file's name, from the part's common folder on, goes with the number. It helps
to find the file again if the run goes on with other files around it.
"""

import collections
import functools
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from hostglobal.base import arguments
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.data.dataset import Dataset
from hostglobal.data.index_map import SameIndices
from hostglobal.data.root import Root
from hostglobal.data.view import View
from hostglobal.io.storage.files import File, common_folder
from hostglobal.io.storage.listing import shown
from hostglobal.io.storage.local import LocalFile
from hostglobal.loader.mix import name_part
from hostglobal.loader.parts import Part
from hostglobal.loader.steering.exclusions import MOST_RECORDS, Holder

_DIGEST_LENGTH = 8


class Holders:
    """The files of some parts. They may be millions, so nothing is listed until it is needed.

    Attributes:
      samples: The digests that contents.py has taken so far, since each costs a read.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._record_counts: dict[int, dict[Holder, int | None]] = {}
        self._cut_in_two_ways: set[Holder] = set()  # within one part
        self._numbers: dict[int, dict[Holder, int]] = {}
        self._folders: dict[int, str] = {}
        self._name_digests: dict[Holder, str] = {}
        self.samples: dict[Holder, str] = {}

    def of_part(self, part: int) -> dict[Holder, int | None]:
        """What a part reads, in order, with how many records each has if that is known."""
        if part not in self._record_counts:
            name = self._parts[part].name
            counts: dict[Holder, int | None] = {}
            for file, count in record_counts(self._parts[part].dataset):
                holder = Holder(None, name) if file is None else Holder(file)
                if counts.setdefault(holder, count) != count:
                    self._cut_in_two_ways.add(holder)
            self._record_counts[part] = counts
        return self._record_counts[part]

    def parts_with(self, holders: Iterable[Holder]) -> list[int]:
        """The numbers of the parts that read any of these."""
        wanted = set(holders)
        if not wanted:
            return []
        numbers = range(len(self._parts))
        return [part for part in numbers if not self.of_part(part).keys().isdisjoint(wanted)]

    # Numbers.

    def number_of(self, holder: Holder) -> tuple[int, int, str]:
        """The first part that reads a file, the file's number there, and the digest of its name."""
        part = self._first_part_with(holder)
        if part not in self._numbers:
            self._numbers[part] = {held: number for number, held in enumerate(self.of_part(part))}
            self._folders[part] = _folder_of(self.of_part(part))
        if holder not in self._name_digests:
            name = (holder.file or "").removeprefix(self._folders[part])
            self._name_digests[holder] = _name_digest(name)
        return part, self._numbers[part][holder], self._name_digests[holder]

    def _first_part_with(self, holder: Holder) -> int:
        return next(part for part in range(len(self._parts)) if holder in self.of_part(part))

    # What is in them.

    def record_count(self, holder: Holder) -> int | None:
        return self.of_part(self._first_part_with(holder))[holder]

    def stored_file(self, holder: Holder) -> File | None:
        """The file with its bytes. Memory has none, and nor has a commit of results."""
        return None if holder.file is None else self._stored_files.get(holder.file)

    @functools.cached_property
    def _stored_files(self) -> dict[str, File]:
        roots = [root for part in self._parts for root in _roots(part.dataset)]
        return {file.name: file for root in roots for file in root.storage.files}

    def roots_with(self, holder: Holder) -> list[Dataset]:
        """The datasets, below any views, by which the first part that has a holder reads it."""
        roots = _roots(self._parts[self._first_part_with(holder)].dataset)
        return [root for root in roots if holder.file in dict(record_counts(root))]

    # What a user names.

    def parse(self, records: Any) -> dict[Holder, set[int]]:
        """Checks the argument of `exclude`, and gives the numbers of the records in each file."""
        if isinstance(records, Mapping):
            records = [records]
        if isinstance(records, str | bytes) or not isinstance(records, Iterable):
            raise _not_a_record(records)

        numbers_by_holder = collections.defaultdict(set)
        holder_of: dict[tuple[Any, Any], Holder] = {}
        for count, record in enumerate(records, start=1):
            if count > MOST_RECORDS:
                raise too_many_records()
            if not isinstance(record, Mapping) or not {"file", "record"} <= record.keys():
                raise _not_a_record(record)
            file = record["file"]
            part = record.get("part", getattr(record, "part", None))
            if not isinstance(file, str | os.PathLike | None) or not isinstance(part, str | None):
                raise _not_a_record(record)
            if (file, part) not in holder_of:
                holder_of[file, part] = self._holder_named(file, part)
            number = arguments.whole_number("record", record["record"], least=0)
            numbers_by_holder[holder_of[file, part]].add(number)

        for holder, numbers in list(numbers_by_holder.items()):
            aliases = self.aliases_of(holder)
            self._check_numbers_name_records(holder, aliases)
            self._check_has(holder, max(numbers))
            for alias in aliases:
                numbers_by_holder[alias] |= numbers
        return dict(numbers_by_holder)

    def aliases_of(self, holder: Holder) -> list[Holder]:
        """All by which the parts read the same thing: links to a file, or one object in memory."""
        if holder.file is not None:
            return [Holder(name) for name in self._links.get(holder.file, [holder.file])]
        in_memory = {part.name: _roots_in_memory(part.dataset) for part in self._parts}
        roots = in_memory[holder.part]
        return [Holder(None, name) for name, others in in_memory.items() if others == roots]

    @functools.cached_property
    def _links(self) -> dict[str, list[str]]:
        """For each local file that has several names, all of them."""
        # Only files of one size and time may be links, so few paths need to be followed.
        names_by_version = collections.defaultdict(set)
        for part in self._parts:
            for file in part.dataset.storage.files:
                if isinstance(file, LocalFile):
                    names_by_version[file.size, file.modified_ns].add(file.name)

        names_by_target = collections.defaultdict(list)
        for names in names_by_version.values():
            if len(names) == 1:
                continue
            for name in sorted(names):
                if self.parts_with([Holder(name)]):
                    names_by_target[os.path.realpath(name)].append(name)
        return {name: names for names in names_by_target.values() for name in names}

    def _counts_of(self, holder: Holder) -> list[int | None]:
        return [self.of_part(part)[holder] for part in self.parts_with([holder])]

    def _check_numbers_name_records(self, holder: Holder, aliases: list[Holder]) -> None:
        """Refuses what has no one record for each number, since others would be excluded.

        A `Rolling`'s counts are not known here, so cuts.py checks those.
        """
        if holder.file is not None:
            counts = {count for alias in aliases for count in self._counts_of(alias)} - {None}
            if len(counts) > 1 or holder in self._cut_in_two_ways:
                raise cut_in_two_ways(holder.file)
            return

        (part,) = (part for part in self._parts if part.name == holder.part)
        if len(_numberings_in_memory(part.dataset)) > 1:
            raise ConfigError(
                f"{name_part(part.name)} joins several sources that have no files, so a number "
                "names a record in each. Pass only the records that have a file, or make those "
                "sources the parts of a Mix."
            )
        if not all(root.has_fixed_records for root in _roots_in_memory(part.dataset)):
            raise ConfigError(
                f"{name_part(part.name)} is shuffled, repeated or mixed by Grain, so a number is "
                "not the same record each time. Leave those to the loader and to hg.Mix."
            )

    def _holder_named(self, file: Any, part: str | None) -> Holder:
        if file is not None:
            holder = Holder(shown(file))
            if not self.parts_with([holder]):
                known = [held.file for n in range(len(self._parts)) for held in self.of_part(n)]
                raise ConfigError(
                    f"this loader reads no file {holder.file!r}. Give its path or its URL, as "
                    f"`describe` does. {suggest(holder.file, filter(None, known))}"
                )
            return holder

        # Several parts may each have a record of that number in memory.
        in_memory = [
            other.name
            for number, other in enumerate(self._parts)
            if Holder(None, other.name) in self.of_part(number)
        ]
        if part is None and len(in_memory) == 1:
            return Holder(None, in_memory[0])
        if part is not None and part in in_memory:
            return Holder(None, part)
        if not in_memory:
            raise ConfigError("a record has no file, but this loader reads only files. Name one.")
        raise ConfigError(
            f'a record that has no file must name its part, as in {{"part": {in_memory[0]!r}, '
            f'"file": None, "record": 7}}, but has {part!r}. {suggest(part, in_memory)}'
        )

    def _check_has(self, holder: Holder, record: int) -> None:
        counts = self._counts_of(holder)
        known = [count for count in counts if count is not None]
        if len(known) == len(counts) and record >= max(known):
            raise ConfigError(
                f"{holder.file or name_part(holder.part)} has no record {record:,}. It has "
                f"{max(known):,}, numbered from 0. Give the `record` that `describe` gives, and "
                "not the `index`."
            )


class Finder:
    """Finds a part's files again, from what `number_of` gave for them."""

    def __init__(self, holders: list[Holder]) -> None:
        self._holders = holders

    def by_number(self, number: int) -> list[Holder]:
        """The file that has a number, if there is one."""
        return self._holders[number : number + 1]

    def by_name(self, digest: str) -> list[Holder]:
        """The file whose name has a digest, if there is just one."""
        found = self._by_name.get(digest) or self._by_ending.get(digest, [])
        return found if len(found) == 1 else []

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Holder]]:
        folder = _folder_of(self._holders)
        names = [(holder.file or "").removeprefix(folder) for holder in self._holders]
        return {_name_digest(name): [holder] for name, holder in zip(names, self._holders)}

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[Holder]]:
        """For when the files' common folder is another than it was."""
        by_ending = collections.defaultdict(list)
        for holder in self._holders:
            pieces = (holder.file or "").split("/")
            for first in range(len(pieces)):
                by_ending[_name_digest("/".join(pieces[first:]))].append(holder)
        return by_ending


def _folder_of(holders: Iterable[Holder]) -> str:
    names = [holder.file for holder in holders if holder.file is not None]
    return common_folder(names) if names else ""


def _name_digest(name: str) -> str:
    return digest_of(name)[:_DIGEST_LENGTH]


def _roots(dataset: Dataset) -> list[Dataset]:
    if isinstance(dataset, View):
        return [root for source in dataset.sources for root in _roots(source)]
    return [dataset]


def _roots_in_memory(dataset: Dataset) -> list[Root]:
    """Those that a dataset draws on, and that have no files."""
    if isinstance(dataset, View):
        return [root for source in dataset.sources for root in _roots_in_memory(source)]
    if isinstance(dataset, Root) and any(file is None for file, _ in dataset.record_counts()):
        return [dataset]
    return []


def _numberings_in_memory(dataset: Dataset) -> frozenset[Hashable]:
    """One value for each thing that a number may name, among a dataset's records with no file."""
    if not isinstance(dataset, View):
        return frozenset(map(id, _roots_in_memory(dataset)))
    of_sources = [_numberings_in_memory(source) for source in dataset.sources]
    numberings = frozenset[Hashable]().union(*of_sources)

    # The sources of a zip make one example together.
    is_zip = isinstance(dataset.index_map, SameIndices)
    if is_zip and len(numberings) > 1 and max(map(len, of_sources)) == 1:
        return frozenset([numberings])
    return numberings


def record_counts(dataset: Dataset) -> Iterator[tuple[str | None, int | None]]:
    """Yields each file that a dataset draws on, and its number of records if that is known."""
    if isinstance(dataset, View):
        for source in dataset.sources:
            yield from record_counts(source)
    elif isinstance(dataset, Root):
        yield from dataset.record_counts()
    else:  # the waves of a `Rolling`, most of whose files have not been opened
        yield from ((file.name, None) for file in dataset.storage.files)


def _not_a_record(found: Any) -> ConfigError:
    advice = ""
    if isinstance(found, Mapping) and "records" in found:
        advice = ' That is a row of `describe`: pass its "records".'
    return ConfigError(
        'exclude takes a list of records, each like {"file": "data/0.parquet", "record": 57}, but '
        f"found {found!r:.120}.{advice}"
    )


def cut_in_two_ways(file: str) -> ConfigError:
    return ConfigError(
        f"this loader cuts {file} into records in two ways, as by two values of seq_len, so a "
        "number names no one record. To exclude from it, read documents, and Pack those."
    )


def too_many_records() -> ConfigError:
    return ConfigError(
        f"a run can exclude at most {MOST_RECORDS:,} records. For more, filter the source, and go "
        "on with the changed data."
    )
