"""What a run has had of each part: exact counts, worked out from its order and its changes.

Nothing is counted while a run goes on, and nothing is stepped through here. The *spans* of the
stream that were trained on are all before the position, less the skips. For any example, undoing
an epoch's shuffle says how often those spans gave it.

Most packed rows are full. So tokens are the number of rows times the usual length, and only the
rows of another length need be looked for. Then what the exclusions took is subtracted.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.data import targets
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.loader.budget import BudgetSpec
from hostglobal.loader.rolling.timeline import Timeline, Visit
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.steering.exclusions import Mark

_READ_AT_ONCE = 1024

Seen = dict[str, int | float | None]  # of one part
Span = tuple[Mark, Mark]
CountRanges = list[tuple[int, int]]


class _Reading(NamedTuple):
    """A dataset that a part has read: its only one, or one of its waves."""

    dataset: Dataset
    examples: int  # how many of its examples the spans gave, with repeats
    times: Callable[[np.ndarray, list[Span]], np.ndarray]  # how often some spans gave each index


@dataclasses.dataclass
class _Tally:
    """Counts that become None once any piece of them is unknown."""

    examples: int | None = 0
    tokens: int | None = 0
    targets: int | None = 0

    def add(self, name: str, amount: int | None) -> None:
        total = getattr(self, name)
        setattr(self, name, None if total is None or amount is None else total + amount)


def seen_before(spec: StreamSpec, position: int) -> dict[str | None, Seen]:
    """What `Loader.seen` gives, for a loader at that position."""
    spans = []
    start = Mark(0, counts={})
    for skip in spec.steering.skips:
        if skip.start.position < position:
            spans.append((start, skip.start))
            start = skip.stop
    spans.append((start, Mark(position)))

    counter = _Counter(spec)
    return {part.name: counter.seen_of(number, spans) for number, part in enumerate(spec.parts)}


def _from(mark: Mark, spans: Sequence[Span]) -> list[Span]:
    """What is left of some spans from a mark on."""
    return [
        (mark if start.position < mark.position else start, stop)
        for start, stop in spans
        if stop.position > mark.position
    ]


class _Counter:
    def __init__(self, spec: StreamSpec) -> None:
        self._spec = spec
        self._counts: dict[int, list[int]] = {}  # by position

    def seen_of(self, part: int, spans: list[Span]) -> Seen:
        spec = self._spec
        name = spec.parts[part].name
        given = sum(stop - start for start, stop in self._count_ranges(part, spans))
        tally = _Tally(examples=given)

        # What the part gave before its data changed can be counted, but no longer be looked at.
        had_other_data = spec.resumption.counts.get(name, 0) > 0
        if had_other_data:
            tally.tokens = tally.targets = None
            spans = _from(Mark(spec.resumption.position), spans)
            if self._may_have_lost_rows_earlier(part):
                tally.examples = None

        if given and name in spec.steering.uncounted:
            tally.tokens = tally.targets = None
            if spec.parts[part].dataset.row_layout is None:
                tally.examples = None

        if isinstance(spec, RollingSpec) and part in spec.timelines:
            self._add_waves(tally, part, spec.timelines[part], spans)
        else:
            self._add(tally, self._reading_of(part, spans), name, spans)

        length = self._length_of(part)
        epochs = None
        if length and tally.examples is not None and name not in spec.resumption.new_epochs:
            epochs = tally.examples / length
        return dataclasses.asdict(tally) | {"epochs": 0.0 if tally.examples == 0 else epochs}

    def _may_have_lost_rows_earlier(self, part: int) -> bool:
        spec = self._spec
        earlier = spec.steering.exclusions.up_to(spec.resumption.position - 1)
        is_affected = part in spec.holders.parts_with(earlier.marks)
        return is_affected and spec.parts[part].dataset.row_layout is None

    def _length_of(self, part: int) -> int | None:
        spec = self._spec
        if isinstance(spec, RollingSpec) and part in spec.timelines:
            return spec.timelines[part].epoch_length()
        return spec.part_sizes[spec.parts[part].name].examples

    def _count_ranges(self, part: int, spans: Sequence[Span]) -> CountRanges:
        """The counts that a part had at the two ends of each span."""
        name = self._spec.parts[part].name

        def count_at(mark: Mark) -> int:
            if mark.counts is not None:
                return mark.counts.get(name, 0)
            if mark.position not in self._counts:
                self._counts[mark.position] = self._spec.counts(mark.position).tolist()
            return self._counts[mark.position][part]

        return [(count_at(start), count_at(stop)) for start, stop in spans]

    # How often each example was given, in each kind of order.

    def _reading_of(self, part: int, spans: list[Span]) -> _Reading:
        spec = self._spec

        def times(indices: np.ndarray, some_spans: list[Span]) -> np.ndarray:
            if isinstance(spec, BudgetSpec):
                return _times_by_search(spec, part, indices, some_spans)
            return spec.order.times_given(part, indices, self._count_ranges(part, some_spans))

        examples = sum(stop - start for start, stop in self._count_ranges(part, spans))
        return _Reading(spec.parts[part].dataset, examples, times)

    def _add_waves(self, tally: _Tally, part: int, timeline: Timeline, spans: list[Span]) -> None:
        # How many examples the spans have of each visit, by the number of its wave.
        given: dict[int, dict[Visit, int]] = collections.defaultdict(collections.Counter)
        for start, stop in self._count_ranges(part, spans):
            for visit in timeline.visits(start, stop):
                given[visit.number][visit] += min(stop, visit.stop) - max(start, visit.start)

        waves = timeline.waves
        holders = self._spec.steering.exclusions.marks
        with_exclusions = {waves.listing.wave_of(holder.file) for holder in holders}
        for number, visits in given.items():
            # Most waves were read whole, and need not be opened again.
            totals = waves.totals_of(number)
            may_lack_records = number in with_exclusions or (holders and waves.reads_other_files)
            is_whole = all(count == visit.stop - visit.start for visit, count in visits.items())
            if is_whole and not may_lack_records:
                for unit, total in zip(("tokens", "targets"), totals):
                    tally.add(unit, None if total is None else total * len(visits))
                continue

            times = functools.partial(self._times_in_visits, part, timeline, list(visits))
            reading = _Reading(timeline.open(number).dataset, sum(visits.values()), times)
            self._add(tally, reading, self._spec.parts[part].name, spans)

    def _times_in_visits(
        self,
        part: int,
        timeline: Timeline,
        visits: list[Visit],
        indices: np.ndarray,
        spans: list[Span],
    ) -> np.ndarray:
        ranges = self._count_ranges(part, spans)
        times = np.zeros(len(indices), np.int64)
        for visit in visits:
            times += timeline.times_given(visit, indices, ranges)
        return times

    # Tokens, targets and exclusions.

    def _add(self, tally: _Tally, reading: _Reading, name: str | None, spans: list[Span]) -> None:
        self._add_lengths(tally, reading, spans)
        self._subtract_excluded(tally, reading, name, spans)

    def _add_lengths(self, tally: _Tally, reading: _Reading, spans: list[Span]) -> None:
        dataset = reading.dataset
        if tally.tokens is None or dataset.token_count is None:
            tally.tokens = tally.targets = None
            return

        tokens = _sum_of_lengths(reading, spans, lambda shard: shard.token_lengths())
        tally.add("tokens", tokens)
        if dataset.every_token_is_a_target:
            tally.add("targets", tokens)
        else:
            tally.add("targets", _sum_of_lengths(reading, spans, targets.in_shard))

    def _subtract_excluded(
        self, tally: _Tally, reading: _Reading, name: str | None, spans: list[Span]
    ) -> None:
        dataset = reading.dataset
        losses_by_position = collections.defaultdict(list)
        marks = {}
        for mark, loss in _losses(self._spec, dataset, name):
            marks[mark.position] = mark
            losses_by_position[mark.position].append(loss)

        # A record counts as seen wherever the stream gave it before it was excluded.
        for position, losses in losses_by_position.items():
            indices, *amounts = np.array(losses).T
            distinct, inverse = np.unique(indices, return_inverse=True)
            times = reading.times(distinct, _from(marks[position], spans))[inverse]
            for unit, amount in zip(("examples", "tokens", "targets"), amounts):
                tally.add(unit, -int(times @ amount))


def _times_by_search(
    spec: StreamSpec, part: int, indices: np.ndarray, spans: list[Span]
) -> np.ndarray:
    """How often some spans gave each of these ascending indices, by finding every occurrence."""
    if not spans:
        return np.zeros(len(indices), np.int64)
    edges = np.array([mark.position for span in spans for mark in span])
    positions = spec.order.find(part, indices, int(edges[-1]))
    is_in_a_span = edges.searchsorted(positions, side="right") % 2 == 1

    # A `Budget` locates one batch at a time, so it is given few positions at once.
    in_order = np.sort(positions[is_in_a_span])
    times = np.zeros(len(indices), np.int64)
    for piece in np.array_split(in_order, len(in_order) // 1024 + 1):
        np.add.at(times, indices.searchsorted(spec.order.locate(piece).indices), 1)
    return times


def _sum_of_lengths(
    reading: _Reading, spans: list[Span], lengths_in: Callable[[Shard[Dataset]], np.ndarray | None]
) -> int | None:
    """The sum of some length, over the examples that the spans gave."""
    if not reading.examples:
        return 0

    usual = None
    total = 0
    for shard in reading.dataset.filled_shards:
        lengths = lengths_in(shard)
        if lengths is None:
            return None
        if usual is None:
            usual = int(np.median(lengths))
            total = usual * reading.examples
        unusual = np.flatnonzero(lengths != usual)
        if len(unusual):
            total += int(reading.times(shard.start + unusual, spans) @ (lengths[unusual] - usual))
    return total


class _Loss(NamedTuple):
    """What an exclusion takes from the example at an index, each time that it is given."""

    index_: int
    examples: int
    tokens: int
    targets: int


def _losses(spec: StreamSpec, dataset: Dataset, name: str | None) -> Iterator[tuple[Mark, _Loss]]:
    """Yields each loss in a dataset of the named part, after the mark from which it holds."""
    exclusions = spec.steering.exclusions
    records = {
        holder.file: np.fromiter(marks, np.int64)
        for holder, marks in exclusions.marks.items()
        if holder.file is not None or holder.part == name
    }
    affected = np.unique(dataset.indices_of(records)) if records else np.zeros(0, np.int64)

    for first in range(0, len(affected), _READ_AT_ONCE):
        indices = affected[first : first + _READ_AT_ONCE]
        excluded = [list(exclusions.among(origins, name)) for origins in dataset.origins(indices)]
        if dataset.row_layout is None:
            for index, in_example, lengths in zip(indices, excluded, targets.at(dataset, indices)):
                first_mark = min((mark for _, mark in in_example), key=lambda mark: mark.position)
                yield first_mark, _Loss(int(index), 1, *lengths)
            continue

        # Only these are read, since a damaged image may be why a record was excluded.
        rows = dataset.lookup(["segment_ids", "loss_mask"])(indices)
        for index, in_row, (segment_ids, loss_mask) in zip(indices, excluded, rows):
            for segment, mark in in_row:
                is_in_segment = segment_ids == segment + 1
                target_count = int(loss_mask[is_in_segment].sum())
                yield mark, _Loss(int(index), 0, int(is_in_segment.sum()), target_count)
