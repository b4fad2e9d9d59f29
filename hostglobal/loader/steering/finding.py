"""Finds the files that a state's exclusions are in, among those that a loader reads now.

In a part that is unchanged, a file is the one with its number. Otherwise it must have the contents
that it had (contents.py), under whichever name. Any other file is *in doubt*: its numbers may mean
other records, or its records may be elsewhere. The state is then refused, until `allow` says
whether the numbers still hold or are to be forgotten.
"""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from hostglobal.base.digest import digest_of
from hostglobal.loader.mix import name_part
from hostglobal.loader.steering import contents
from hostglobal.loader.steering.exclusions import Holder
from hostglobal.loader.steering.holders import Finder, Holders

KEEP_EXCLUSIONS = "same-record-numbers"
FORGET_EXCLUSIONS = "lost-exclusions"

_FILES_NAMED = 4
_RECORDS_NAMED = 8


class SavedFile(NamedTuple):
    """A file, as a state names it."""

    part: str | None
    number: int
    name_digest: str


_Group = Sequence[SavedFile]


class PartChanges(NamedTuple):
    """The names of a state's parts. One that its run has not read yet is in none of these."""

    unchanged: Collection[str | None]
    changed: Collection[str | None]
    alike_in_sizes: Collection[str | None]  # each a `Rolling`, of which one wave was compared


class FoundFiles:
    """What each of a state's files is now.

    Args:
      records: The excluded records of each file, in the order in which the state first names them.
      digests: The state's `contents`, or None if it is of version 6.
      names: Those of the loader's parts.
      holders: Their files.
      parts: What is known of their data.
    """

    def __init__(
        self,
        records: Mapping[SavedFile, Sequence[int]],
        digests: Sequence[str] | None,
        names: Sequence[str | None],
        holders: Holders,
        parts: PartChanges,
    ) -> None:
        self._records = records
        self._digests = digests
        self._numbers = {name: number for number, name in enumerate(names)}
        self._holders = holders
        self._parts = parts
        self._finders: dict[str | None, Finder] = {}

        self._found: dict[SavedFile, list[Holder]] = {}
        if digests is None:
            self._find_without_contents()
        else:
            self._find_by_contents(digests)
        for file in records:
            if file.part in parts.unchanged:
                self._found[file] = self._by_number(file)
                if not self._found[file]:
                    raise ValueError("there is no such file")

        # Each file in doubt, with the one that has its name now, if there is one.
        self.doubts = {file: self._by_name(file) for file in records if not self._found.get(file)}

    def _finder(self, file: SavedFile) -> Finder:
        if file.part not in self._finders:
            part = self._numbers.get(file.part)
            listed = [] if part is None else list(self._holders.of_part(part))
            self._finders[file.part] = Finder(listed)
        return self._finders[file.part]

    def _by_number(self, file: SavedFile) -> list[Holder]:
        return self._finder(file).by_number(file.number)

    def _by_name(self, file: SavedFile) -> list[Holder]:
        return self._finder(file).by_name(file.name_digest)

    def _find_without_contents(self) -> None:
        """A name is all that there is to go by, so it counts unless the part is seen to differ."""
        for file in self._records:
            if file.part not in self._parts.changed:
                self._found[file] = self._by_name(file)

    def _find_by_contents(self, digests: Sequence[str]) -> None:
        groups = contents.in_groups(list(self._records))
        wanted = [
            (group, digest)
            for group, digest in zip(groups, digests, strict=True)
            if any(file.part not in self._parts.unchanged for file in group)
        ]

        # The likeliest guesses come first, so that usually no other file is read.
        self._found = self._matching(wanted, self._of_the_same_names)
        if all(group[0] in self._found for group, _ in wanted):
            return

        # Shards often have equal sizes, and only a group's first is sampled. So numbers are
        # trusted only if they fit every group, which shows that no file has come between.
        by_number = self._matching(wanted, self._of_the_same_numbers)
        if all(group[0] in by_number for group, _ in wanted):
            self._found = by_number | self._found
            return

        unfound = [(group, digest) for group, digest in wanted if group[0] not in self._found]
        self._found |= self._matching(unfound, self._of_any_name)

    def _matching(
        self,
        groups: Sequence[tuple[_Group, str]],
        guesses_for: Callable[[_Group, str], list[list[Holder]]],
    ) -> dict[SavedFile, list[Holder]]:
        """The files of each guess that has its group's digest."""
        guesses = [
            (group, digest, guess)
            for group, digest in groups
            for guess in guesses_for(group, digest)
            if contents.outline_of(guess, self._holders) == contents.outline_in(digest)
        ]
        digests_now = contents.of_groups([guess for _, _, guess in guesses], self._holders)

        found: dict[SavedFile, list[Holder]] = {}
        for (group, digest, guess), digest_now in zip(guesses, digests_now):
            if digest_now == digest and all(map(self._digest_tells, group, guess)):
                for file, holder in zip(group, guess):
                    found.setdefault(file, []).append(holder)
        return found

    # Each of these gives guesses. A guess has a file for each one of the group.

    def _of_the_same_names(self, group: _Group, _: str) -> list[list[Holder]]:
        guess = [holder for file in group for holder in self._by_name(file)]
        return [guess] if len(guess) == len(group) else []

    def _of_the_same_numbers(self, group: _Group, _: str) -> list[list[Holder]]:
        guess = [holder for file in group for holder in self._by_number(file)]
        return [guess] if len(guess) == len(group) else []

    def _of_any_name(self, group: _Group, digest: str) -> list[list[Holder]]:
        if len(group) > 1:
            return []
        return [[holder] for holder in self._by_outline.get(contents.outline_in(digest), [])]

    @functools.cached_property
    def _by_outline(self) -> dict[str, list[Holder]]:
        parts = self._numbers.values()
        every_file = dict.fromkeys(held for part in parts for held in self._holders.of_part(part))
        by_outline = collections.defaultdict(list)
        for holder in every_file:
            by_outline[contents.outline_of([holder], self._holders)].append(holder)
        return by_outline

    def _digest_tells(self, file: SavedFile, holder: Holder) -> bool:
        """Whether an equal digest shows the same records. A user's class may have only a length."""
        if holder.file is not None:
            return True
        if holder.part == file.part and file.part not in self._parts.changed:
            return True
        roots = self._holders.roots_with(holder)
        return all(root.identity.content_digest() is not None for root in roots)

    # The files in doubt.

    def _allow_name(self, prefix: str) -> str:
        """What `allow` must have for just these doubts."""
        facts: list[Any] = [self._digests]
        for file, namesakes in self.doubts.items():
            facts.append([file, contents.outline_of(namesakes, self._holders)])
        return f"{prefix}:{digest_of(facts)}"

    def settled(self, allowed: Collection[str]) -> dict[SavedFile, list[Holder]] | None:
        """What each file is now; or None, if `allowed` does not say what to do about the doubts."""
        if not self.doubts:
            return self._found
        if self._allow_name(KEEP_EXCLUSIONS) in allowed:
            return self._found | self.doubts
        if self._allow_name(FORGET_EXCLUSIONS) in allowed:
            return self._found | {file: [] for file in self.doubts}
        return None

    def refusal(self) -> str:
        """Sentences on the doubts, with each way on."""
        lists = []
        for file, namesakes in list(self.doubts.items())[:_FILES_NAMED]:
            subject = f"file {file.number} of {name_part(file.part)}, whose name is gone"
            if namesakes:
                subject = namesakes[0].file or name_part(file.part)
            records = sorted(self._records[file])
            more = ", ..." if len(records) > _RECORDS_NAMED else ""
            lists.append(f"{', '.join(map(str, records[:_RECORDS_NAMED]))}{more} in {subject}")
        if len(self.doubts) > _FILES_NAMED:
            lists.append(f"and others in {len(self.doubts) - _FILES_NAMED:,} more files")

        count = sum(len(self._records[file]) for file in self.doubts)
        text = (
            f"Its run has excluded {count:,} record(s) of files that are not known to be here as "
            f"they were: number {'; '.join(lists)}. Put those files back as they were. Or add "
            f'"{self._allow_name(FORGET_EXCLUSIONS)}" to the loader\'s allow, which forgets these '
            "exclusions, and exclude any records that are still there by their present numbers."
        )
        nameless = sum(len(self._records[file]) for file, now in self.doubts.items() if not now)
        if nameless < count:
            text += (
                " Or, if every record has kept its place in its file, add "
                f'"{self._allow_name(KEEP_EXCLUSIONS)}", which keeps them'
            )
            text += (
                f", but for the {nameless:,} in files whose names are gone." if nameless else "."
            )
        return text
