"""The runs of examples that `windows` cuts its windows from, and the checks on them.

A *run* is consecutive records with one value of `by`. It ends at a gap that a view left, and at the
end of a file unless windows may go across files. Records that a select has sorted are consecutive
in their new order. Records whose order cuts runs short would lose most of their windows without a
sign, so the checks here refuse them.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError
from hostglobal.data import checks
from hostglobal.data.dataset import Dataset, Origin, Shard
from hostglobal.data.views import file_order, gaps, lineage, seams, time_order
from hostglobal.data.views.seams import Seam
from hostglobal.data.views.split import texts_in
from hostglobal.io.cache.entries import Summary

SCATTERED_RUNS = "scattered-runs"
_AT_ONCE = 1 << 14
_HOW_TO_SORT = 'in the files or with select(np.argsort(values, kind="stable"))'
_OR_ALLOW = f'or pass allow="{SCATTERED_RUNS}" if each stretch is a run of its own.'

_Pair = tuple[Shard[Dataset], Shard[Dataset]]  # an earlier shard, and the next that has examples


class Margins(NamedTuple):
    """How many examples of a shard's first and last run lie in other shards."""

    before: int = 0
    after: int = 0


class Runs:
    """The runs of a dataset, by the column `by` if there is one."""

    def __init__(self, dataset: Dataset, by: str | None) -> None:
        self._dataset = dataset
        self.by = by
        self._filled = dataset.filled_shards
        self._seam_makers = seams.seam_makers(dataset, by)
        # Without `by`, nothing tells sorted records from whole episodes that were shuffled.
        self._follows_sorts = by is not None and seams.is_reordered(dataset)

    @property
    def sort_key(self) -> list[str]:
        """What a cache key must add if runs follow a sort. In release 0.1 they did not."""
        return self._seam_makers if self._follows_sorts else []

    def lengths(self, shard: Shard[Dataset], across_files: bool) -> np.ndarray:
        """The length of each run within a shard, which is not empty."""
        is_linked, is_file_end = self._links(shard)
        if across_files:
            is_linked |= is_file_end
        values = self._values(shard)
        return _lengths_in(shard, is_linked & (values[1:] == values[:-1]))

    def margins(self) -> list[Margins]:
        """Each shard's, by its number, where runs go on across files."""
        joints = self._joints()
        facts = {shard.number: facts for shard, facts in zip(self._filled, self._facts)}

        # A shard that is all one run passes on what it was given, so a run may span many.
        before = [0] * len(self._dataset.counts)
        for earlier, later in joints:
            tail = facts[earlier.number]["tail"]
            before[later.number] = tail
            if tail == earlier.examples:
                before[later.number] += before[earlier.number]

        after = [0] * len(self._dataset.counts)
        for earlier, later in reversed(joints):
            head = facts[later.number]["head"]
            after[earlier.number] = head
            if head == later.examples:
                after[earlier.number] += after[later.number]
        return list(map(Margins, before, after))

    def refuse_if_cut_by_files(self) -> None:
        """Raises if a value of `by` goes on from the end of one file into the next."""
        places = [(later.number, 0) for _, later in self._joints()]
        for shard, facts in zip(self._filled, self._facts):
            if facts["goes_on_at"] is not None:
                places.append((shard.number, facts["goes_on_at"]))
        if places:
            raise ConfigError(
                f"{self._describe(*min(places))}, as it is at the end of the file before. Pass "
                "across_files=True if that is one run, so that its windows go on into the next "
                "file; or across_files=False if each file starts anew."
            )

    def refuse_if_a_series_is_cut_by_files(self) -> None:
        """Raises if a coordinate, such as the time, goes on evenly from one file into the next."""
        if not gaps.has_series(self._dataset):
            return
        index = gaps.first_that_goes_on(self._dataset, np.array(self._file_ends(), np.int64))
        if index is not None:
            raise ConfigError(
                f"{self._dataset.record_name(index + 1)} is the next step after "
                f"{self._dataset.record_name(index)}. Pass across_files=True if they are one "
                "series, so that its windows go on into the next file; or across_files=False if "
                "each file starts anew."
            )

    def refuse_if_time_goes_back(self) -> None:
        """Raises if a run would go on in a file whose times are earlier."""
        if not self._file_ends():
            return
        find = functools.partial(time_order.first_jump_back, self._dataset, self._links_back)
        jump = checks.of_whole(self._dataset, ["time order", self.by, *self.sort_key], find)
        if jump["index"] is not None:
            raise ConfigError(
                f"{self._dataset.record_name(jump['index'])} follows "
                f"{self._dataset.record_name(jump['index'] - 1)}, but its {jump['column']!r} is "
                "earlier, so a window there would go back in time. Open the files by a list, in "
                f'the order of their times; or pass allow="{SCATTERED_RUNS}" if that is meant.'
            )

    def refuse_if_scattered(self, across_files: bool) -> None:
        """Raises if a value of `by` comes back after another.

        Files that no window crosses may each number their runs anew, so each is judged alone.
        """
        place = self._return_in_any_file() if across_files else self._return_within_a_file()
        if place is not None:
            raise ConfigError(
                f"{self._describe(*place)}, and comes back there after another value. Windows are "
                "of consecutive records, so those that span the other values would be lost. "
                f"Sort the records by {self.by!r}, {_HOW_TO_SORT}; {_OR_ALLOW}"
            )

    def refuse_unclear_seams(self, across_files: bool) -> None:
        """Raises if a group or a select has made a seam that may or may not end a run."""
        if not self._seam_makers:
            return
        what = ["seams", self.by, across_files, self._seam_makers]
        find = functools.partial(self._find_unclear_seam, across_files)
        summary = checks.of_whole(self._dataset, what, find)
        if summary["index"] is None:
            return

        earlier = self._dataset.record_name(summary["index"])
        later = self._dataset.record_name(summary["index"] + 1)
        if summary["seam"] == Seam.GROUPING.name:
            cause = "the records between them are in other groups or sides"
            fix = f"first sort the source by that column, {_HOW_TO_SORT}, and give windows its by="
        elif self.by is None:
            cause = "a select has reordered them"
            fix = "give by= a column that has one value in each run, or write them in this order"
        else:
            cause = "a select has reordered records of which some are missing or repeated"
            fix = "sort the whole source first, and filter or split it after that"
        raise ConfigError(
            f"{later} follows {earlier} here, since {cause}. The windows that span such places "
            f"would be lost. To keep them, {fix}; {_OR_ALLOW}"
        )

    def refuse_if_files_are_misordered(self) -> None:
        """Raises if runs would be joined or parted by files whose numbers are sorted as text."""
        misordered = file_order.misordered_files(self._dataset)
        if not misordered:
            return
        for earlier, later in self._files_within_runs():
            stem = file_order.common_stem(earlier, later)
            if stem in misordered:
                raise file_order.misordered_error(*misordered[stem])
        # A run that goes on from part-9 into part-10 is found in two pieces.
        if self._return_in_any_file() is not None:
            raise file_order.misordered_error(*min(misordered.values()))

    def changes_at_every_record(self) -> bool:
        """Whether no two examples in a row have one value of `by`, as with an id for each."""
        has_pairs = any(shard.examples > 1 for shard in self._dataset.shards)
        return has_pairs and not any(facts["has_equal_pair"] for facts in self._facts)

    @functools.cached_property
    def _facts(self) -> list[Summary]:
        """What `_find_facts` gives for each shard that has examples."""
        return checks.of_shards(self._filled, ["runs", self.by, *self.sort_key], self._find_facts)

    def _find_facts(self, shard: Shard[Dataset]) -> Summary:
        """All that the checks need of one shard's runs.

        That is its `first` and `last` values; the lengths of its first and last runs, as `head` and
        `tail`; and the numbers of the examples at which a run first goes on into another file, and
        at which a value first comes back.
        """
        is_linked, is_file_end = self._links(shard)
        values = self._values(shard)
        is_equal = values[1:] == values[:-1]
        lengths = _lengths_in(shard, (is_linked | is_file_end) & is_equal)
        # One shard may draw on several files, as a zip's does.
        crossings = np.flatnonzero(is_file_end & is_equal) + 1
        return {
            "first": digest_of(values[0]),
            "last": digest_of(values[-1]),
            "head": int(lengths[0]),
            "tail": int(lengths[-1]),
            "has_equal_pair": bool(is_equal.any()),
            "goes_on_at": int(crossings[0]) if len(crossings) else None,
            "returns_at": _first_return(values, seen=set(), previous=None),
        }

    def _find_unclear_seam(self, across_files: bool) -> Summary:
        """The first example that has such a seam after it, with one value of `by` on both sides."""
        unclear = [Seam.GROUPING, Seam.PARTIAL_SORT]
        if not self._follows_sorts:
            unclear.append(Seam.SORT)

        previous = None
        for shard in self._filled:
            start = shard.start
            values = self._values(shard)
            indices = start + np.flatnonzero(values[1:] == values[:-1])
            if across_files and values[0] == previous:
                indices = np.append(start - 1, indices)
            previous = values[-1]

            # A second select may have undone the first.
            indices = indices[~lineage.are_neighbours(self._dataset, indices)]
            seam_kinds = seams.seams_after(self._dataset, indices, self.by)
            is_unclear = np.isin(seam_kinds, unclear)
            if is_unclear.any():
                first = is_unclear.argmax()
                return {"index": int(indices[first]), "seam": Seam(seam_kinds[first]).name}
        return {"index": None}

    def _files_within_runs(self) -> Iterator[tuple[str, str]]:
        """The pairs of files that follow each other with no change in `by`."""
        for index in self._file_ends():
            for before, after in zip(*self._dataset.origins(index + np.arange(2))):
                if before["file"] and after["file"]:
                    yield before["file"], after["file"]

    def _file_ends(self) -> list[int]:
        """The examples after which another file follows, with no change in `by`."""
        last_examples = [later.start - 1 for _, later in self._alike_shards()]
        for shard, facts in zip(self._filled, self._facts):
            if facts["goes_on_at"] is not None:
                _, is_file_end = self._links(shard)
                values = self._values(shard)
                numbers = np.flatnonzero(is_file_end & (values[1:] == values[:-1]))
                last_examples.extend(shard.start + numbers)
        return last_examples

    def _links_back(self, shard: Shard[Dataset]) -> tuple[np.ndarray, np.ndarray]:
        """For each example, whether its run comes to it within a file; and from another file."""
        is_linked, is_file_end = self._links(shard)
        values = self._values(shard)
        is_equal = values[1:] == values[:-1]
        is_joined = shard.number in self._joined_shards
        return np.append(False, is_linked & is_equal), np.append(is_joined, is_file_end & is_equal)

    @functools.cached_property
    def _joined_shards(self) -> set[int]:
        """The numbers of the shards in which a run goes on from the one before."""
        return {later.number for _, later in self._joints()}

    def _return_within_a_file(self) -> list[int] | None:
        """The shard and the number at which a value first comes back in its own shard, if any."""
        for shard, facts in zip(self._filled, self._facts):
            if facts["returns_at"] is not None:
                return [shard.number, facts["returns_at"]]
        return None

    def _return_in_any_file(self) -> list[int] | None:
        """The shard and the number at which a value first comes back, if one does."""
        summary = checks.of_whole(self._dataset, ["returns", self.by], self._find_return)
        place: list[int] | None = summary["place"]
        return place

    def _find_return(self) -> Summary:
        seen: set[str] = set()
        previous = None
        for shard in self._filled:
            values = self._values(shard)
            number = _first_return(values, seen, previous)
            if number is not None:
                return {"place": [shard.number, number]}
            previous = values[-1]
        return {"place": None}

    def _alike_shards(self) -> list[_Pair]:
        """The pairs of shards of which one ends with the value that the next starts with."""
        pairs = zip(itertools.pairwise(self._filled), itertools.pairwise(self._facts))
        return [pair for pair, (earlier, later) in pairs if earlier["last"] == later["first"]]

    def _joints(self) -> list[_Pair]:
        """The pairs of shards in which a run goes on from one into the other."""
        alike = self._alike_shards()
        if not alike:
            return []

        def find() -> Summary:
            last_examples = np.array([later.start - 1 for _, later in alike])
            are_neighbours = lineage.are_neighbours(self._dataset, last_examples)
            has_no_gap = gaps.without_gaps(self._dataset, last_examples, are_neighbours)
            return {"has_no_gap": has_no_gap.tolist()}

        summary = checks.of_whole(self._dataset, ["joints", self.by], find)
        return list(itertools.compress(alike, summary["has_no_gap"]))

    def _links(self, shard: Shard[Dataset]) -> tuple[np.ndarray, np.ndarray]:
        """For each example of a shard but the last, how the next one follows it.

        Returns:
          Whether that is the next record of the same file; and whether it is the first record of
          the next file, with nothing left out between them.
        """
        start = shard.start
        stop = start + shard.examples
        is_linked = np.zeros(stop - start - 1, bool)
        stays_in_file = np.zeros_like(is_linked)
        for first in range(start, stop - 1, _AT_ONCE):
            indices = np.arange(first, min(first + _AT_ONCE, stop - 1))
            numbers = indices - start
            is_linked[numbers], stays_in_file[numbers] = _how_next_lies(self._dataset, indices)

        is_file_end = np.zeros_like(is_linked)
        breaks = np.flatnonzero(~is_linked)
        is_file_end[breaks] = lineage.are_neighbours(self._dataset, start + breaks)

        # A sort decides which record is next. Files may still number their runs anew.
        if self._follows_sorts:
            seam_kinds = seams.seams_after(self._dataset, np.arange(start, stop - 1), self.by)
            is_sorted = seam_kinds == Seam.SORT
            is_linked[is_sorted] = stays_in_file[is_sorted]
            is_file_end[is_sorted] = ~is_linked[is_sorted]

            # Neighbours in a file are none here, if a filter took what the sort put between them.
            is_linked[seam_kinds == Seam.GAP] = False
            is_file_end[seam_kinds == Seam.GAP] = False
        return is_linked, is_file_end

    def _values(self, shard: Shard[Dataset]) -> np.ndarray:
        """Each example's value of `by`, as text. Without a column they are all alike."""
        if self.by is None:
            return np.full(shard.examples, "", object)
        column = shard.read_columns([self.by])[self.by]

        # Most ids are integers, and one text then serves for a whole run.
        ids = column.values
        if ids.dtype.kind in "iu" and not column.is_null.any():
            lengths = _run_lengths(ids[1:] == ids[:-1])
            of_runs = ids[np.cumsum(lengths) - 1].tolist()
            return np.array(list(map(str, of_runs)), object).repeat(lengths)

        pieces = texts_in(column, shard, self.by)
        return np.array([text for texts in pieces for text in texts], object)

    def _describe(self, shard_number: int, number: int) -> str:
        shard = self._dataset.shard(shard_number)
        value = self._values(shard)[number]
        return f"{self.by!r} is {value!r:.60} in {shard.record_name(number)}"


def refuse_if_dealt_out(dataset: Dataset, by: str | None) -> None:
    """Raises if a split has sent each record to a side of its own, and so left gaps everywhere."""
    for view, (column, _) in lineage.sides_of_splits(dataset):
        if column is None:
            how = "by position"
        elif column != by and Runs(view, column).changes_at_every_record():
            how = f"by {column!r}, which changes at every record"
        else:
            continue
        raise ConfigError(
            f"this source is a side of a split {how}. That left gaps all through it, and no window "
            "crosses a gap. Split by a column such as an episode's id, or take slices; or pass "
            f'allow="{SCATTERED_RUNS}" to keep only the windows that happen to be whole.'
        )


def _how_next_lies(dataset: Dataset, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of these examples, whether the next has the next records; and the same files."""
    follows = lineage.are_plainly_consecutive(dataset, indices)
    stays_in_file = follows.copy()

    # Origins are slow, so only the other pairs are asked for them.
    rows = np.flatnonzero(~follows)
    if len(rows):
        asked = np.union1d(indices[rows], indices[rows] + 1)
        origins = dataset.origins(asked)
        places = asked.searchsorted(indices[rows]).tolist()
        follows[rows] = [_follows(origins[at], origins[at + 1]) for at in places]
        stays_in_file[rows] = [_have_same_files(origins[at], origins[at + 1]) for at in places]
    return follows, stays_in_file


def _follows(before: list[Origin], after: list[Origin]) -> bool:
    """Whether each record of one example is the next in its file after that of another."""
    return all(
        earlier["file"] == later["file"] and earlier["record"] + 1 == later["record"]
        for earlier, later in zip(before, after)
    )


def _have_same_files(before: list[Origin], after: list[Origin]) -> bool:
    return all(earlier["file"] == later["file"] for earlier, later in zip(before, after))


def _lengths_in(shard: Shard[Dataset], goes_on: np.ndarray) -> np.ndarray:
    """The lengths of a shard's runs, which also end at any gap that its data has."""
    indices = shard.start + np.arange(len(goes_on))
    return _run_lengths(gaps.without_gaps(shard.dataset, indices, goes_on))


def _run_lengths(goes_on: np.ndarray) -> np.ndarray:
    """The lengths of the runs, given for each example but the last whether its run goes on."""
    stops = np.append(np.flatnonzero(~goes_on), len(goes_on)) + 1
    return np.asarray(np.diff(stops, prepend=0))


def _first_return(values: np.ndarray, seen: set[str], previous: str | None) -> int | None:
    """Where a value first comes back after another. It adds those that it passes to `seen`."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    for number in [0, *changes.tolist()]:
        value = values[number]
        if value != previous and value in seen:
            return number
        seen.add(value)
        previous = value
    return None
