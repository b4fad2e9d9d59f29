"""`Grouping`: a dataset's examples sorted into named groups, in one pass that the cache keeps.

A filter, a split, `groups`, length buckets and the starts of windows are all groupings. Each gives
only a function that sorts one shard, and gets a view for each group.

There is an entry for each shard. Its summary has `groups`, with a row for each: the group's name,
its examples, the digest of their numbers, its examples in each block, and its tokens. Its table has
a row for each example of each group in turn: the example's number in the shard (uint32), and a hash
of that, of the row's place and of the summary's `salt` (uint32).

The counts by block are needed only to shuffle by blocks, so where they are long, a start leaves
them unread.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import NothingKeptError, SourceError, array_type
from hostglobal.base.permutations import scramble
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.index_map import NO_INDICES, Kept, Subset, count_by_block, digest_of_numbers
from hostglobal.data.selection import Side, SubsetView
from hostglobal.data.step import Step
from hostglobal.data.views import lineage
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe, Summary
from hostglobal.io.cache.keys import Reworded
from hostglobal.io.storage.ranges import read_small

_KIND = Kind("views", 1, "selecting")
_ROW = np.dtype([("number", "<u4"), ("check", "<u4")])
_HASHED_AT_ONCE = 1 << 15  # rows, which then stay in the processor's cache
_READ_AT_ONCE = 1 << 19
_MOST_UNABRIDGED_BLOCKS = 16
_MOST_EXAMPLES = (1 << 32) - 1

# The ascending numbers of each group's examples in one shard, and any JSON facts about the pass.
Assignment = tuple[Mapping[str, np.ndarray], Summary]
Assign = Callable[[Shard[Dataset]], Assignment]


class _Group(NamedTuple):
    """A row of a summary's `groups`."""

    name: str
    examples: int
    digest: str | None
    blocks: list[int] | None  # None if the shard has no blocks, or the summary is abridged
    tokens: int | None


@dataclasses.dataclass
class _Members:
    """Where one group's examples lie. It lists only the shards that have some, by number."""

    kept: dict[int, Kept] = dataclasses.field(default_factory=dict)
    first_rows: list[int] = dataclasses.field(default_factory=list)  # in each of those tables
    blocks: dict[int, list[int]] = dataclasses.field(default_factory=dict)  # if not abridged


class Grouping:
    """Sorts a dataset's examples into groups, or finds that in the cache.

    Args:
      dataset: The examples.
      key: JSON of all that `assign` depends on, beside the shard; or a function that gives that for
        a shard. With None, the result is not kept.
      assign: Sorts one shard, which has examples.

    Attributes:
      summaries: For each shard, the facts that `assign` gave. An empty shard has none of them.
    """

    def __init__(self, dataset: Dataset, key: Any, assign: Assign) -> None:
        most = max(dataset.counts)
        if most > _MOST_EXAMPLES:
            raise SourceError(
                f"a view takes at most 2**32 - 1 examples a file, but found {most:,}."
            )

        keys = [_entry_key(shard, key(shard) if callable(key) else key) for shard in dataset.shards]
        make = functools.partial(_make_entry, dataset, assign)
        self._dataset = dataset
        recipe = Recipe(_KIND, keys, make, _verify_entry, abridge=_abridge)
        roots = lineage.deepest_of(dataset)
        is_never_cached = None in keys and any(map(lineage.is_never_cached, roots))
        self._entries = build(recipe, is_never_cached=is_never_cached)
        self.summaries = list(self._entries.summaries)
        self._members = _members_by_name(self.summaries)

        # Views outlast the grouping, and need no more of a summary than its salt.
        self._salts = np.array([summary["salt"] for summary in self.summaries], np.uint64)
        self._entries.free_summaries("salt")
        _forget_released_cuts(keys)

    @property
    def names(self) -> list[str]:
        """Those of the groups that have examples, sorted."""
        return sorted(self._members)

    def view(self, name: str, side: Side | None = None) -> SubsetView:
        """The view of a group that has examples."""
        subset = _Stored(
            self._entries, self._salts, self._dataset.starts, name, self._members[name]
        )
        return SubsetView(self._dataset, subset, side=side, is_remote=self._entries.is_remote)


def _members_by_name(summaries: Sequence[Summary]) -> dict[str, _Members]:
    members_by_name: dict[str, _Members] = collections.defaultdict(_Members)
    for shard, summary in enumerate(summaries):
        first_row = 0
        for name, examples, digest, blocks, tokens in summary["groups"]:
            members = members_by_name[name]
            members.kept[shard] = Kept(examples, digest, tokens)
            members.first_rows.append(first_row)
            if blocks is not None:
                members.blocks[shard] = blocks
            first_row += examples
    return dict(members_by_name)


def keep_where(
    dataset: Dataset, step: Step, is_kept: Callable[[Shard[Dataset]], ArrayLike]
) -> SubsetView:
    """The view of the examples that a step keeps. `is_kept` gives a bool for each of a shard's."""
    step_key = step.key_on(dataset)

    def key_for(shard: Shard[Dataset]) -> Any:
        if step_key is None or step.treats_files_alone:
            return step_key
        return [step_key, shard.number]  # a concat may have one file twice, with two results

    grouping = Grouping(dataset, key_for, functools.partial(_assign_kept, step, is_kept))
    if not grouping.names:
        raise NothingKeptError(f"{step.name} keeps none of {len(dataset):,} examples. Loosen it.")
    return grouping.view("kept")


def _assign_kept(
    step: Step, is_kept: Callable[[Shard[Dataset]], ArrayLike], shard: Shard[Dataset]
) -> Assignment:
    flags = np.asarray(is_kept(shard))
    if flags.dtype != bool or flags.shape != (shard.examples,):
        raise TypeError(
            f"{step.name} must give a bool for each of the {shard.examples:,} examples from "
            f"{shard.record_name(0)} on, but gave {array_type(flags.dtype, flags.shape)}."
        )
    return {"kept": np.flatnonzero(flags)}, {}


def _entry_key(shard: Shard[Dataset], step: Any) -> Any:
    key = shard.derived_key(step)
    if key is None:
        return None

    # An entry counts examples by block. Naming how the shard is cut says as much as listing its
    # cuts, which a warm start then need not load.
    blocking = shard.blocking
    return [*key, None if blocking is None else Reworded(blocking, released=shard.block_cuts)]


def _forget_released_cuts(keys: Sequence[Any]) -> None:
    """Frees what only finding the entries needed, which is half of the memory of their keys."""
    for key in keys:
        if key is not None and isinstance(key[-1], Reworded):
            key[-1] = key[-1].now


def _make_entry(dataset: Dataset, assign: Assign, number: int, _: Job) -> Contents:
    shard = dataset.shard(number)
    assigned, facts = assign(shard) if shard.examples else ({}, {})
    filled = {name: assigned[name] for name in sorted(assigned) if len(assigned[name])}

    lengths = None
    if filled and dataset.tokens is not None:
        lengths = shard.token_lengths()
    groups = [
        _Group(
            name=name,
            examples=len(numbers),
            digest=digest_of_numbers(numbers, out_of=shard.examples),
            blocks=count_by_block(numbers, shard),
            tokens=None if lengths is None else int(lengths[numbers].sum()),
        )
        for name, numbers in filled.items()
    ]

    # The salt makes a table fail its checks under any other summary.
    salt = int(digest_of(groups)[:15], 16)
    table = np.empty(sum(group.examples for group in groups), _ROW)
    table["number"] = np.concatenate([NO_INDICES, *filled.values()])
    for first in range(0, len(table), _HASHED_AT_ONCE):
        rows = table[first : first + _HASHED_AT_ONCE]
        rows["check"] = _checks(rows["number"], first + np.arange(len(rows)), np.uint64(salt))
    return facts | {"groups": groups, "salt": salt}, table.tobytes()


def _abridge(summary: Summary) -> Summary:
    """Leaves out each group's counts by block, if they are long."""
    groups = list(map(_Group._make, summary["groups"]))
    if not groups or len(groups[0].blocks or ()) <= _MOST_UNABRIDGED_BLOCKS:
        return summary
    return summary | {"groups": [list(group._replace(blocks=None)) for group in groups]}


def _checks(numbers: np.ndarray, places: np.ndarray, salts: Any) -> np.ndarray:
    """The hash that goes with each of some numbers, at these places of their tables."""
    words = numbers.astype(np.uint64) << np.uint64(32) | places.astype(np.uint64)
    return np.asarray(scramble(words ^ salts) >> np.uint64(32))


def _read_numbers(
    entries: Entries, shards: np.ndarray, places: np.ndarray, salts: Any
) -> np.ndarray:
    """The numbers at these places of these shards' tables, each checked with its table's salt."""
    distinct_shards, table_of = np.unique(shards, return_inverse=True)
    files, table_starts = zip(*map(entries.table, distinct_shards.tolist()))

    # Consecutive rows of one table are read as one range.
    skips_a_row = np.diff(places, prepend=-2) != 1
    changes_table = np.diff(table_of, prepend=-1) != 0
    run_starts = np.flatnonzero(skips_a_row | changes_table)
    offsets = np.array(table_starts)[table_of[run_starts]] + places[run_starts] * _ROW.itemsize
    sizes = np.diff(run_starts, append=len(places)) * _ROW.itemsize
    rows = read_small(files, table_of[run_starts], offsets, sizes).view(_ROW)

    expected = _checks(rows["number"], places, salts)
    is_damaged = rows["check"] != expected
    if is_damaged.any():
        raise files[table_of[is_damaged.argmax()]].changed("its index fails its checksum")
    return rows["number"].astype(np.int64)


def _verify_entry(entries: Entries, shard: int) -> None:
    summary = entries.summaries[shard]
    groups = map(_Group._make, summary["groups"])
    row_count = sum(group.examples for group in groups)
    for first in range(0, row_count, _READ_AT_ONCE):
        places = np.arange(first, min(first + _READ_AT_ONCE, row_count))
        _read_numbers(entries, np.full_like(places, shard), places, np.uint64(summary["salt"]))


class _Stored(Subset):
    """One group's examples. Their numbers stay in the cache, and are read as they are needed."""

    def __init__(
        self,
        entries: Entries,
        salts: np.ndarray,
        source_starts: np.ndarray,
        name: str,
        members: _Members,
    ) -> None:
        self._entries = entries
        self._salts = salts
        self._source_starts = source_starts
        self._name = name
        self._blocks = members.blocks
        self.kept = members.kept

        # The group is a stretch of rows in each of some shards' tables. For each stretch in turn:
        # its shard, its first row there, and its first index in the view.
        self._shards = np.array(list(members.kept))
        self._first_rows = np.array(members.first_rows)
        self._starts = np.cumsum([0, *(kept.examples for kept in self.kept.values())])

    def to_source(self, indices: np.ndarray) -> np.ndarray:
        in_source = np.empty_like(indices)
        for first in range(0, len(indices), _READ_AT_ONCE):
            piece = slice(first, first + _READ_AT_ONCE)
            in_source[piece] = self._read(indices[piece])
        return in_source

    def _read(self, indices: np.ndarray) -> np.ndarray:
        stretches = self._starts.searchsorted(indices, side="right") - 1
        shards = self._shards[stretches]
        places = self._first_rows[stretches] + indices - self._starts[stretches]
        salts = self._salts[shards]

        def read_rows(rows: np.ndarray) -> np.ndarray:
            return _read_numbers(self._entries, shards[rows], places[rows], salts[rows])

        numbers = self._entries.read_or_rebuild(read_rows, shards)
        return np.asarray(self._source_starts[shards] + numbers)

    def kept_by_block(self, shard: Shard[Dataset]) -> list[int]:
        if shard.number in self._blocks:
            return self._blocks[shard.number]
        groups = map(_Group._make, self._entries.whole_summary(shard.number)["groups"])
        return next(group.blocks or [] for group in groups if group.name == self._name)
