"""Where windows lie in their source: the `IndexMap` of `windows`, for each kind of edge.

- `Fitting` windows never leave their run, so the cache need only keep where each starts.
- `Padded` windows are clamped to their run. The cache keeps where each run starts, and that is
  read into memory: 8 bytes for a run. With a stride of 1, nothing is kept for each example.

A window's *members* are the distinct examples that it holds, in any column.
"""

import abc
import functools
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import NothingKeptError
from hostglobal.base.grouping import pieces
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.index_map import IndexMap, Link, Spaced
from hostglobal.data.selection import SubsetView
from hostglobal.data.views.grouping import Assignment, Grouping
from hostglobal.data.views.runs import Margins, Runs
from hostglobal.data.views.window_offsets import Offsets

_AT_ONCE = 1 << 20


class Members(NamedTuple):
    """The members of some windows.

    Attributes:
      indices: In the source. Each window has a stretch of them to itself.
      windows: For each of those, the number of its window.
      rows: For each window and each of `Offsets.held`, a place in `indices`.
      is_pad: For the same, whether the offset lies outside the run.
    """

    indices: np.ndarray
    windows: np.ndarray
    rows: np.ndarray
    is_pad: np.ndarray


class Places(IndexMap):
    """Where the windows of one source lie.

    Attributes:
      marks: A view of the source that has one example for each window, in the windows' order.
      back_reach: How far a window may reach back from that example.
      onward_reach: How far it may reach on.
    """

    marks: SubsetView
    back_reach: int
    onward_reach: int

    def __init__(self, offsets: Offsets, stride: int) -> None:
        self.offsets = offsets
        self._stride = stride

    @abc.abstractmethod
    def members(self, indices: np.ndarray) -> Members: ...

    @abc.abstractmethod
    def count_members(self) -> int:
        """How many of the source's examples are in some window."""

    def forward(self, indices: np.ndarray) -> list[Link]:
        members = self.members(indices)
        return [Link(0, members.indices, places=members.windows)]


class Fitting(Places):
    """The windows that lie wholly in a run. Each is marked by the first example that it spans."""

    def __init__(
        self, dataset: Dataset, runs: Runs, offsets: Offsets, stride: int, across_files: bool
    ) -> None:
        super().__init__(offsets, stride)
        self.marks = _first_examples(dataset, runs, offsets.span, stride, across_files)
        self.back_reach = 0
        self.onward_reach = offsets.span - 1

    def members(self, indices: np.ndarray) -> Members:
        anchors = self.marks.subset.to_source(indices) + self.offsets.before
        held = anchors[:, None] + self.offsets.held
        return Members(
            indices=held.ravel(),
            windows=np.repeat(np.arange(len(indices)), held.shape[1]),
            rows=np.arange(held.size).reshape(held.shape),
            is_pad=np.zeros(held.shape, bool),
        )

    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        lowest, highest = self.offsets.stretches()
        firsts = indices[:, None] - self.offsets.before
        return self.marks.subset.between((firsts - highest).ravel(), (firsts - lowest + 1).ravel())

    def count_members(self) -> int:
        # Windows that start `stride` apart make a series, and no two series share an example. That
        # needs only the table of starts, which every release has stored.
        window_count = len(self.marks)
        edges = [np.array([0])]
        for first in range(0, window_count, _AT_ONCE):
            indices = np.arange(first, min(first + _AT_ONCE + 1, window_count))
            distances = np.diff(self.marks.subset.to_source(indices))
            edges.append(indices[1:][distances != self._stride])
        series_lengths = np.diff(np.concatenate(edges), append=window_count)

        everywhere = range(-self.offsets.before, len(self.marks.source))
        return sum(
            int(times) * self.offsets.count_held(windows, self._stride, everywhere)
            for windows, times in zip(*np.unique(series_lengths, return_counts=True))
        )


class Padded(Places):
    """A window for every `stride`-th example of each run. Each is marked by its anchor.

    Attributes:
      run_starts: The view of the examples with which runs start.
    """

    def __init__(
        self, dataset: Dataset, runs: Runs, offsets: Offsets, stride: int, across_files: bool
    ) -> None:
        super().__init__(offsets, stride)
        self.run_starts = _run_starts(dataset, runs, across_files)
        if stride == 1:
            self.marks = SubsetView(dataset, Spaced(dataset, range(len(dataset))))
        else:
            self.marks = _first_examples(dataset, runs, 1, stride, across_files)
        self.back_reach = offsets.before
        self.onward_reach = offsets.after

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        """The index at which each run starts, and then the source's length."""
        starts = self.run_starts.subset.to_source(np.arange(len(self.run_starts)))
        return np.append(starts, len(self.run_starts.source))

    def _ends_of_runs(self, in_source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last example of the run of each of these, as columns."""
        next_runs = self._edges.searchsorted(in_source, side="right")[:, None]
        return self._edges[next_runs - 1], self._edges[next_runs] - 1

    def members(self, indices: np.ndarray) -> Members:
        anchors = self.marks.subset.to_source(indices)
        wanted = anchors[:, None] + self.offsets.held
        held = np.clip(wanted, *self._ends_of_runs(anchors))

        # Offsets ascend, so the repeats of an example lie together.
        is_new = np.diff(held, prepend=-1) != 0
        return Members(
            indices=held[is_new],
            windows=np.nonzero(is_new)[0],
            rows=np.cumsum(is_new).reshape(held.shape) - 1,
            is_pad=held != wanted,
        )

    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        lowest, highest = self.offsets.stretches()
        firsts, lasts = self._ends_of_runs(indices)
        examples = indices[:, None]

        # The example at an end of its run also stands for all that lies beyond that end.
        earliest = np.where(examples == firsts, firsts, np.maximum(examples - highest, firsts))
        latest = np.where(examples == lasts, lasts, np.minimum(examples - lowest, lasts))
        return self.marks.subset.between(earliest.ravel(), latest.ravel() + 1)

    def count_members(self) -> int:
        lengths, counts = np.unique(np.diff(self._edges), return_counts=True)
        return sum(
            times * self._count_in_run(length)
            for length, times in zip(lengths.tolist(), counts.tolist())
        )

    def _count_in_run(self, length: int) -> int:
        if length == 1:
            return 1
        anchors = range(0, length, self._stride)
        has_first = int(self.offsets.held[0]) <= 0
        has_last = anchors[-1] + int(self.offsets.held[-1]) >= length - 1
        between = self.offsets.count_held(len(anchors), self._stride, range(1, length - 1))
        return has_first + between + has_last


def _first_examples(
    dataset: Dataset, runs: Runs, size: int, stride: int, across_files: bool
) -> SubsetView:
    """The view of the examples with which windows that span `size` examples start."""
    key: list[Any] = ["windows", size, runs.by, stride, *runs.sort_key]
    margins = [Margins()] * len(dataset.counts)
    keys = [key] * len(margins)
    if across_files:
        # Only this much of a margin decides where windows start, so more does not change a key.
        margins = [
            Margins(before % stride, min(after, size - 1)) for before, after in runs.margins()
        ]
        keys = [[*key, "across files", *margin] for margin in margins]

    assign = functools.partial(_assign_firsts, runs, size, stride, across_files, margins)
    grouping = Grouping(dataset, lambda shard: keys[shard.number], assign)
    if not grouping.names:
        longest = max(summary.get("longest", 0) for summary in grouping.summaries)
        where = "" if across_files else " in one file"
        if runs.by is not None:
            where += f" with one {runs.by!r}"
        raise NothingKeptError(
            f"there is no window of {size}: the longest run of consecutive records{where} has "
            f'{longest}. Lower size, or pass edge="pad"; or take the windows before any filter or '
            "slice, since none crosses a gap. For every second record, leave out the slice and "
            'give offsets, as in windows({"x": [0, 2]}). None crosses the end of a file unless '
            "across_files=True."
        )
    return grouping.view("starts")


def _assign_firsts(
    runs: Runs,
    size: int,
    stride: int,
    across_files: bool,
    margins: list[Margins],
    shard: Shard[Dataset],
) -> Assignment:
    """A window starts at every `stride`-th example of a run that has `size` or more to go."""
    lengths = runs.lengths(shard, across_files)
    run_numbers, ranks = pieces(lengths)
    remaining = lengths[run_numbers] - ranks

    # The shard's first run may have begun in an earlier file, and its last may end in a later one.
    ranks[run_numbers == 0] += margins[shard.number].before
    remaining[run_numbers == len(lengths) - 1] += margins[shard.number].after

    is_start = (ranks % stride == 0) & (remaining >= size)
    return {"starts": np.flatnonzero(is_start)}, {"longest": int(remaining.max())}


def _run_starts(dataset: Dataset, runs: Runs, across_files: bool) -> SubsetView:
    """The view of the examples with which runs start."""
    goes_on = [False] * len(dataset.counts)  # whether a shard's first run began in an earlier one
    if across_files:
        goes_on = [margins.before > 0 for margins in runs.margins()]

    def key_for(shard: Shard[Dataset]) -> Any:
        return ["run starts", runs.by, across_files, goes_on[shard.number], *runs.sort_key]

    assign = functools.partial(_assign_run_starts, runs, across_files, goes_on)
    return Grouping(dataset, key_for, assign).view("starts")


def _assign_run_starts(
    runs: Runs, across_files: bool, goes_on: list[bool], shard: Shard[Dataset]
) -> Assignment:
    lengths = runs.lengths(shard, across_files)
    starts = np.cumsum(lengths) - lengths
    return {"starts": starts[1:] if goes_on[shard.number] else starts}, {}
