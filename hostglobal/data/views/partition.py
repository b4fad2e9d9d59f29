"""A reader's examples sorted into named groups, in one pass, with the result kept in the cache.

An entry's summary has `groups`: for each, its name and what it keeps of the shard (`Kept`). Its
table has a row for each example of each group in turn: its number in the shard (uint32), and a hash
of that, of the row's place and of the summary's `salt` (uint32).
"""

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import SourceError
from hostglobal.base.permutations import scramble
from hostglobal.data.dataset import Reader
from hostglobal.data.views.selected import Kept, Selected
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe, Summary
from hostglobal.io.storage.ranges import read_small

_KIND = Kind("views", 1, "selecting")
_ROW = np.dtype([("number", "<u4"), ("check", "<u4")])
_AT_ONCE = 1 << 15  # rows, which then stay in the processor's cache
_MOST_EXAMPLES = (1 << 32) - 1

# From a shard to each group's numbers in it, ascending, and any JSON-able facts about the pass.
Assign = Callable[[int], tuple[Mapping[str, np.ndarray], Summary]]


class Partition:
    """`keys` has JSON of all that `assign` depends on for each shard, or None for no caching."""

    def __init__(self, reader: Reader, keys: list[Any], assign: Assign) -> None:
        self._reader, layout = reader, reader.layout
        if (most := max(shard.examples for shard in layout.shards)) > _MOST_EXAMPLES:
            raise SourceError(
                f"a view takes at most 2**32 - 1 examples a file, but found {most:,}."
            )
        keys = [
            key and shard.key and [key, shard.key, layout.options, layout.block_cuts(number)]
            for number, (key, shard) in enumerate(zip(keys, layout.shards))
        ]
        make = functools.partial(_make, reader, assign)
        self._entries = build(Recipe(_KIND, keys, make, _verify))
        self.summaries = self._entries.summaries
        self._groups: dict[str, dict[int, tuple[int, Kept]]] = {}  # by shard: first row, and more
        for shard, summary in enumerate(self.summaries):
            first = 0
            for name, *kept in summary["groups"]:
                self._groups.setdefault(name, {})[shard] = first, Kept(*kept)
                first += kept[0]

    @property
    def names(self) -> list[str]:
        """Of the groups that have examples."""
        return sorted(self._groups)

    def view(self, name: str) -> Selected:
        layout = self._reader.layout
        firsts, kept = zip(
            *(
                self._groups[name].get(shard) or (0, describe(self._reader, shard, _NONE, None))
                for shard in range(len(layout.shards))
            )
        )
        rows = _Rows(self._entries, layout.starts, np.array(firsts), [x.examples for x in kept])
        return Selected(self._reader, kept, rows, is_remote=self._entries.is_remote)


_NONE = np.zeros(0, np.int64)


def describe(reader: Reader, shard: int, numbers: np.ndarray, lengths: np.ndarray | None) -> Kept:
    """`lengths` are those of all the shard's documents, if it has tokens."""
    count, cuts = reader.layout.shards[shard].examples, reader.layout.block_cuts(shard)
    is_all = len(numbers) == count and bool((np.diff(numbers) == 1).all())
    return Kept(
        len(numbers),
        None if is_all else hashlib.sha256(numbers.astype("<i8").data).hexdigest()[:32],
        None if cuts is None else np.diff(numbers.searchsorted([*cuts, count])).tolist(),
        None if lengths is None else int(lengths[numbers].sum()),
    )


def _make(reader: Reader, assign: Assign, shard: int, _: Job) -> Contents:
    groups, facts = assign(shard) if reader.layout.shards[shard].examples else ({}, {})
    groups = {name: groups[name] for name in sorted(groups) if len(groups[name])}
    lengths = reader.tokens.documents(shard)[1] if reader.tokens and groups else None
    described = [[name, *describe(reader, shard, x, lengths)] for name, x in groups.items()]
    salt = int(digest_of(described)[:15], 16)
    table = np.empty(sum(map(len, groups.values())), _ROW)
    table["number"] = np.concatenate([_NONE, *groups.values()])
    for first in range(0, len(table), _AT_ONCE):
        some = table[first : first + _AT_ONCE]
        some["check"] = _checks(some["number"], first + np.arange(len(some)), np.uint64(salt))
    return facts | {"groups": described, "salt": salt}, table.tobytes()


def _checks(numbers: np.ndarray, places: np.ndarray, salts: Any) -> np.ndarray:
    words = numbers.astype(np.uint64) << np.uint64(32) | places.astype(np.uint64)
    return np.asarray(scramble(words ^ salts) >> np.uint64(32))


def _read(entries: Entries, shards: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The numbers at these places of these shards' tables."""
    distinct, which = np.unique(shards, return_inverse=True)
    files, starts = zip(*map(entries.table, distinct.tolist()))
    salts = np.array([entries.summaries[n]["salt"] for n in distinct.tolist()], np.uint64)
    runs = np.flatnonzero((np.diff(places, prepend=-2) != 1) | (np.diff(which, prepend=-1) != 0))
    wanted = np.array(starts)[which[runs]] + places[runs] * _ROW.itemsize
    sizes = np.diff(runs, append=len(places)) * _ROW.itemsize
    rows = read_small(files, which[runs], wanted, sizes).view(_ROW)
    if (is_damaged := rows["check"] != _checks(rows["number"], places, salts[which])).any():
        raise files[which[is_damaged.argmax()]].changed("its index fails its checksum")
    return rows["number"].astype(np.int64)


def _verify(entries: Entries, shard: int) -> None:
    count = sum(group[1] for group in entries.summaries[shard]["groups"])
    for first in range(0, count, 16 * _AT_ONCE):
        places = np.arange(first, min(first + 16 * _AT_ONCE, count))
        _read(entries, np.full_like(places, shard), places)


class _Rows:
    """One group's rows of the tables: from its own indices to those of the reader."""

    def __init__(
        self, entries: Entries, inner_starts: np.ndarray, firsts: np.ndarray, counts: list[int]
    ) -> None:
        self._entries, self._inner_starts, self._firsts = entries, inner_starts, firsts
        self._starts = np.cumsum([0, *counts])

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        found = np.empty_like(indices)
        for first in range(0, len(indices), 16 * _AT_ONCE):
            some = slice(first, first + 16 * _AT_ONCE)
            found[some] = self._inner_indices(indices[some])
        return found

    def _inner_indices(self, indices: np.ndarray) -> np.ndarray:
        shards = self._starts.searchsorted(indices, side="right") - 1
        places, entries = self._firsts[shards] + indices - self._starts[shards], self._entries
        numbers = entries.read_or_rebuild(lambda x: _read(entries, shards[x], places[x]), shards)
        return np.asarray(self._inner_starts[shards] + numbers)
