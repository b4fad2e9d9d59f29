"""Digests of what is in the files that have excluded records, which a state keeps as `contents`.

A record's number means the same only in the same file. These digests tell that, under any name,
once the part around the file has changed. Saved states rely on how they are made.

A state must stay small, and a call must not read a hundred thousand files. So the files, in the
order in which the state first names them, are cut into at most `MOST_GROUPS` *groups*, each with
one digest. Up to that many files, each is a group by itself. A digest has two halves:

- the *outline*, of each file's size and number of records, which costs no read;
- the *sample*, of some bytes from the start, the middle and the end of the group's first file.
"""

import copy
import hashlib
from collections.abc import Sequence
from typing import TypeVar

from hostglobal.base.digest import digest_of
from hostglobal.io.storage.ranges import read_ranges
from hostglobal.loader.steering.exclusions import Exclusions, Holder
from hostglobal.loader.steering.holders import Holders

MOST_GROUPS = 1024

_OUTLINE_LENGTH = 4
_SAMPLE_LENGTH = 8
_PIECE_BYTES = 4096
_PIECES = 3
_FILES_AT_ONCE = 1024

Item = TypeVar("Item")


def in_groups(files: Sequence[Item]) -> list[Sequence[Item]]:
    # The size only ever doubles, so as a run excludes more, few new files come first in a group.
    size = 1
    while size * MOST_GROUPS < len(files):
        size *= 2
    return [files[first : first + size] for first in range(0, len(files), size)]


def of_exclusions(exclusions: Exclusions, holders: Holders) -> list[str]:
    """The digest of each group of the files that have these records."""
    files: dict[Holder, None] = {}
    for call in exclusions.calls:
        files |= dict.fromkeys(sorted(call.records, key=holders.number_of))
    return of_groups(in_groups(list(files)), holders)


def of_groups(groups: Sequence[Sequence[Holder]], holders: Holders) -> list[str]:
    _take_samples([group[0] for group in groups], holders)
    return [outline_of(group, holders) + holders.samples[group[0]] for group in groups]


def outline_of(group: Sequence[Holder], holders: Holders) -> str:
    facts = []
    for holder in group:
        file = holders.stored_file(holder)
        facts.append([None if file is None else file.size, holders.record_count(holder)])
    return digest_of(facts)[:_OUTLINE_LENGTH]


def outline_in(digest: str) -> str:
    return digest[:_OUTLINE_LENGTH]


def _take_samples(wanted: Sequence[Holder], holders: Holders) -> None:
    """Adds to `holders.samples` those that it lacks."""
    unread = []
    for holder in dict.fromkeys(wanted):
        if holder in holders.samples:
            continue
        file = holders.stored_file(holder)
        if file is not None:
            unread.append((holder, file))
            continue

        # What is in memory has no bytes, and goes by the digests of its source.
        identities = [root.identity for root in holders.roots_with(holder)]
        digests = [[identity.metadata_digest, identity.content_digest()] for identity in identities]
        holders.samples[holder] = digest_of(digests)[:_SAMPLE_LENGTH]

    for first in range(0, len(unread), _FILES_AT_ONCE):
        some = unread[first : first + _FILES_AT_ONCE]
        ranges = []
        for _, listed in some:
            file = copy.copy(listed)  # so that whatever it opens is freed with it
            size = min(file.size, _PIECE_BYTES)
            last_start = file.size - size
            ranges += [(file, start, size) for start in (0, last_start // 2, last_start)]

        pieces = read_ranges(ranges)
        for number, (holder, _) in enumerate(some):
            sample = b"".join(pieces[number * _PIECES : (number + 1) * _PIECES])
            holders.samples[holder] = hashlib.sha256(sample).hexdigest()[:_SAMPLE_LENGTH]
