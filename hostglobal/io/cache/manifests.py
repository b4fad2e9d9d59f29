"""Manifests: one entry that lists all of a recipe's entries, so that a warm start reads no other.

A manifest is named after its entries' kind and all their keys. Its summary has:

- `first_file` and `file_count`: the source, for `hostglobal cache list`.
- `names`: each entry's, as its key gives it.
- `stored_as`: by number, the name of each entry that lies under another, as a released one may.
- `summaries`, `table_starts` and `sizes`: one for each entry.
- `packed_sizes` and `packed_crcs`: one for each entry too, which is 0 unless its summary is
  abridged. The manifest's table has the whole summaries, one after another (long_summaries.py).

Adding one file to a source gives its manifest another name, and no host knows the old one. So a
*pointer* to the manifest is kept under each of the lowest two of its `names`. Names are hashes, so
the lowest are a sample that new files seldom displace, and a host that looks under its own lowest
names finds a manifest that has most of its entries.

Release 0.1 wrote version 1, whose summary is a list with a summary, a table's start and a size for
each entry. It has no names, no table and no pointers.
"""

import array
import contextlib
import hashlib
import heapq
import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from hostglobal.io.cache import long_summaries
from hostglobal.io.cache.drafts import CannotWriteError, Drafts
from hostglobal.io.cache.entries import (
    Entries,
    Entry,
    Kind,
    Recipe,
    Summary,
    read_entry,
    write_entry,
)
from hostglobal.io.cache.keys import stamps_in, text_of
from hostglobal.io.cache.long_summaries import Excerpt
from hostglobal.io.cache.store import Store

KIND = Kind("manifests", 2)
_RELEASED_KIND = Kind("manifests", 1)
POINTER_SUFFIX = ".latest"

_KEYS_AT_ONCE = 256
_POINTERS_WRITTEN = 2  # so that one is left if the other's file has changed
_POINTERS_TRIED = 4
_LEAST_POINTED_ON_DISK = 32  # entries. Looking for fewer costs less than writing a pointer

# A manifest's first read should have all of its summary, and little of its table.
_LEAST_FIRST_READ = 1 << 14
_USUAL_BYTES_AN_ENTRY = 640


class Manifest(NamedTuple):
    """What a manifest lists."""

    names: Sequence[str]  # as the entries' keys give them today
    stored_names: list[str]  # under which the entries lie
    entries: Sequence[Entry]
    summaries: list[Summary]  # those of the entries
    first_file: str | None = None
    file_count: int = 0
    is_released: bool = False


class _ListedEntries(Sequence[Entry]):
    """A manifest's entries. Each becomes an object only when it is asked for, as few ever are."""

    def __init__(self, store: Store, name: str, manifest: Entry) -> None:
        columns = manifest.summary
        self._summaries = columns["summaries"]
        self._table_starts = array.array("q", columns["table_starts"])
        self._sizes = array.array("q", columns["sizes"])
        self._packed_crcs = array.array("q", columns["packed_crcs"])
        edges = itertools.accumulate(columns["packed_sizes"], initial=manifest.table_start)
        self._packed_edges = array.array("q", edges)
        self._table = long_summaries.Table(store, name, manifest.size)

    def __len__(self) -> int:
        return len(self._summaries)

    def __getitem__(self, number: Any) -> Any:
        entry = Entry(self._summaries[number], self._table_starts[number], self._sizes[number])
        start, stop = self._packed_edges[number : number + 2]
        if start == stop:
            return entry
        excerpt = Excerpt(self._table, start, stop - start, self._packed_crcs[number])
        return entry._replace(whole_summary=excerpt)


def name_for(recipe: Recipe) -> str:
    """The name of a recipe's manifest."""
    # Encoding many keys in one call is several times quicker than naming each entry.
    keys = recipe.keys
    digest = hashlib.sha256()
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        digest.update(text_of(keys[first : first + _KEYS_AT_ONCE]).encode())
    return KIND.name_of([recipe.kind.folder, recipe.kind.version, digest.hexdigest()])


def read(store: Store, name: str, size: int | None = _LEAST_FIRST_READ) -> Manifest | None:
    """The manifest of that name, if it is there and is sound. `size` is as for `read_entry`."""
    stored = read_entry(store, name, KIND.version, size)
    if stored is None:
        return None
    summary = stored.summary

    stored_names = list(summary["names"])
    for number, stored_name in summary["stored_as"].items():
        stored_names[int(number)] = stored_name

    return Manifest(
        names=summary["names"],
        stored_names=stored_names,
        entries=_ListedEntries(store, name, stored),
        summaries=summary["summaries"],
        first_file=summary["first_file"],
        file_count=summary["file_count"],
    )


def find(entries: Entries) -> Manifest | None:
    """The manifest that lists just these entries, if there is one."""
    return read(entries.store, name_for(entries.recipe), _first_read_size(entries))


def find_similar(entries: Entries) -> Manifest | None:
    """A manifest that lists many of these entries, as one from before a file was added does."""
    names = set(entries.names)
    tried = set()
    best = None
    most_in_common = 0
    for pointer_name in _pointer_names(entries.store, entries.names, _POINTERS_TRIED):
        name = read_pointer(entries.store, pointer_name)
        if name is None or name in tried:
            continue
        tried.add(name)
        manifest = read(entries.store, name, _first_read_size(entries))
        if manifest is None:
            continue

        # A pointer may lead to an older manifest, or to that of a source with a few of our files.
        in_common = len(names.intersection(manifest.names))
        if in_common > most_in_common:
            best = manifest
            most_in_common = in_common
    return best


def read_pointer(store: Store, pointer_name: str) -> str | None:
    """The name of the manifest that a pointer leads to, if the pointer is there and is sound."""
    pointer = read_entry(store, pointer_name, KIND.version)
    return None if pointer is None else str(pointer.summary)


def _first_read_size(entries: Entries) -> int | None:
    if entries.recipe.abridge is None:  # then it has no table
        return None
    return _LEAST_FIRST_READ + _USUAL_BYTES_AN_ENTRY * len(entries.recipe.keys)


def _pointer_names(store: Store, names: Sequence[str], count: int) -> list[str]:
    """The names of so many pointers for a manifest, or of none if it is too short to need any."""
    if len(names) < (2 if store.is_remote else _LEAST_POINTED_ON_DISK):
        return []
    return [KIND.name_of(name) + POINTER_SUFFIX for name in heapq.nsmallest(count, set(names))]


def write(entries: Entries, names: Sequence[str]) -> None:
    """Writes a manifest and its pointers, or gives up quietly if the cache cannot be written.

    Args:
      entries: All have been found or built.
      names: Theirs, as their keys give them today.
    """
    numbers = range(len(names))
    packed = [entries.packed_summary(number) or b"" for number in numbers]
    listed = [entries.known(number) for number in numbers]
    stored_as = {
        number: stored_name
        for number, stored_name in enumerate(entries.names)
        if stored_name != names[number]
    }
    keys = entries.recipe.keys
    stamps = list(dict.fromkeys(stamps_in(keys)))
    summary = {
        "first_file": stamps[0].location if stamps else None,
        "file_count": len(stamps),
        "names": names,
        "stored_as": stored_as,
        "summaries": entries.summaries,
        "table_starts": [entry.table_start for entry in listed],
        "sizes": [entry.size for entry in listed],
        "packed_sizes": list(map(len, packed)),
        "packed_crcs": list(map(zlib.crc32, packed)),
    }

    name = name_for(entries.recipe)
    store = entries.store
    with contextlib.suppress(CannotWriteError), Drafts(store, is_kept=True, key=stamps) as drafts:
        write_entry(drafts, name, KIND.version, summary, packed)
        for pointer_name in _pointer_names(store, names, _POINTERS_WRITTEN):
            write_entry(drafts, pointer_name, KIND.version, name, b"")


def is_up_to_date(manifest: Manifest, entries: Entries) -> bool:
    """Whether a manifest is what `write` would write for these entries. It reads all of it."""
    if manifest.is_released or manifest.stored_names != entries.names:
        return False
    for number, listed in enumerate(manifest.entries):
        if listed.whole_summary is not None:
            listed = listed._replace(whole_summary=long_summaries.bytes_of(listed.whole_summary))
        if listed != entries.get(number):
            return False
    return True


# Version 1.


def find_released(entries: Entries) -> Manifest | None:
    """The manifest that release 0.1 wrote for just these entries, if it did."""
    recipe = entries.recipe
    released_names = list(map(recipe.kind.released_name_of, recipe.keys))
    listed = read_released(entries.store, released_names)
    if listed is None:
        return None
    abridged = list(map(entries.abridged, listed))
    return Manifest(
        names=entries.names,
        stored_names=released_names,
        entries=abridged,
        summaries=[entry.summary for entry in abridged],
        is_released=True,
    )


def read_released(store: Store, names: Sequence[str]) -> list[Entry] | None:
    """The entries of these names, if release 0.1 wrote a manifest for just those."""
    return entries_in_released(store, _RELEASED_KIND.name_of(names))


def entries_in_released(store: Store, name: str) -> list[Entry] | None:
    """What the manifest of that name lists, if it is of version 1 and is sound."""
    stored = read_entry(store, name, _RELEASED_KIND.version, size=None)
    if stored is None:
        return None
    return [Entry(*fields) for fields in stored.summary]
