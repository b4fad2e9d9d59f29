"""Which part of a mix each position takes from. Saved states rely on this order.

The stream is cut into stretches, each of which has an `Interleaving` of its own. A new stretch
begins with each stage, and also where a part that has reached its cap would have its next turn. So
a cap changes nothing before the first example that it withholds.

Say that the weights are 1:1, and 3:1 from position 4, and that part 1 has a cap of 3:

    position    0  1  2  3 | 4  5  6  7  8  9 | 10  11
    part        0  1  0  1 | 0  0  1  0  0  0 |  0   0
    count       0  0  1  1 | 2  3  2  4  5  6 |  7   8

Part 1 rests from position 7, but the third stretch begins only at 10, which would have been its
turn. All stretches are laid out at the start, with the counts at which they begin. A position then
needs only a search for its stretch, and that stretch's interleaving.
"""

import bisect
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hostglobal.base.grouping import rows_by_value
from hostglobal.loader.order.interleaving import DEBT_BITS, NEVER, Interleaving
from hostglobal.loader.order.schedule import LAST_START

Weights = Mapping[int, Fraction | int]  # the positive ones, by the part's number


class Totals(NamedTuple):
    """What each part has given before a position, and what its weights have asked for."""

    position: int
    given: np.ndarray
    due: np.ndarray


class Origin(NamedTuple):
    """Where the parts begin to take turns. It is past 0 if the turns before it are forgotten.

    A run whose data has changed begins with no debts. An origin that has them goes on with the very
    turns of the stages that it was taken from.
    """

    position: int
    counts: Sequence[int]  # how many examples each part has given before it
    exhausted_at: Mapping[int, int]  # as in `Stages`, for the parts that had reached their caps
    debts: Sequence[int] | None = None
    withheld: Mapping[int, int] = {}  # as in `Stages`


class _Stretch(NamedTuple):
    """What a stretch's interleaving is made from, and where it takes up each part."""

    weights: Weights  # of its stage
    debts: np.ndarray | None  # of its parts, if it makes up for earlier rounding
    counts: np.ndarray  # of all parts, at its start
    carried: np.ndarray  # the debts of all parts there, without those that were forgiven


class Stages:
    """The turns of a mix's parts, through all its stages and caps.

    Each stretch interleaves its parts anew, counting from its own start. But a part goes on from
    its own count, so that nothing repeats and nothing is skipped.

    Args:
      parts: How many there are.
      weights: By the position at which each stage starts.
      caps: The most examples that some parts may give, 1 or more, by the part's number.
      exact: Whether what rounding leaves a part owed is carried into the next stage. It is always
        carried from one stretch of a stage to the next.
      origin: Nothing before it is laid out. No cap may be below its part's count there.
      carrying: The starts of the stages into which debts are carried, whatever `exact` is.

    Attributes:
      starts: The position at which each stretch begins.
      active: The numbers of the parts that take turns in each stretch, ascending.
      end: The position at which no part of the stage in force can go on, or None.
      withheld: For a part whose cap changes the stream, the first position that it changes.
      totals: One for the end of each stage but the last.
    """

    def __init__(
        self,
        parts: int,
        weights: Mapping[int, Weights],
        caps: Mapping[int, int] | None = None,
        exact: bool = False,
        origin: Origin | None = None,
        carrying: Collection[int] = (),
    ) -> None:
        self._origin = origin or Origin(position=0, counts=[0] * parts, exhausted_at={})
        self.caps = caps or {}
        self.starts: list[int] = []
        self.active: list[np.ndarray] = []
        self.end: int | None = None
        self.withheld = dict(self._origin.withheld)
        self.totals: list[Totals] = []
        self._stretches: list[_Stretch] = []
        # Thousands of caps make thousands of stretches, so only a few interleavings are kept.
        self._interleaving = functools.lru_cache(maxsize=16)(
            functools.partial(_interleaving_of, self._stretches, self.active)
        )

        # The stage that is in force at the origin begins anew there.
        first = self._origin.position
        in_force = max(start for start in weights if start <= first)
        later = {start: stage for start, stage in weights.items() if start > first}
        self._lay_out(parts, {first: weights[in_force]} | later, exact, carrying)

    def _lay_out(
        self, parts: int, stages: Mapping[int, Weights], exact: bool, carrying: Collection[int]
    ) -> None:
        """Goes through the stream a stretch at a time, keeping each part's count and debt."""
        caps = np.array([self.caps.get(part, NEVER) for part in range(parts)], object)
        counts = np.array(self._origin.counts, np.int64)
        has_earlier_debts = self._origin.debts is not None
        debts = np.array(self._origin.debts or [0] * parts, object)
        forgiven = np.zeros(parts, object)
        stops = [*list(stages)[1:], LAST_START + 1]

        for (start, weights), stop in zip(stages.items(), stops):
            is_last_stage = stop > LAST_START
            active = np.array(sorted(weights.keys() - self.withheld.keys()), np.int64)
            # Debts that are not to be paid still add up, since `totals` reports them.
            carries = exact or start in carrying
            if not carries:
                forgiven = debts.copy()
            pays_debts = carries and (start > self._origin.position or has_earlier_debts)

            while start < stop:
                if not len(active):
                    self.end = start
                    return
                carried = debts - forgiven
                owed = carried[active] if pays_debts else None
                turns = self._add_stretch(start, active, _Stretch(weights, owed, counts, carried))
                if is_last_stage and not self.caps:
                    return

                # The stretch runs to the end of its stage, unless a cap cuts it short.
                length = stop - start
                given = turns.counts(length)
                allowed = caps[active] - counts[active]
                is_cut_short = (given > allowed).any()
                if is_cut_short:
                    length = turns.first_beyond(allowed)
                    given = turns.counts(length)

                counts = counts.copy()  # the stretch keeps those of its start
                counts[active] += given
                debts[active] += turns.dues(length) - (given.astype(object) << DEBT_BITS)
                start += length

                if is_cut_short:
                    # The part whose turn it would be leaves the mix for good.
                    leaving = (turns.counts(length + 1) - given).argmax()
                    self.withheld[int(active[leaving])] = start
                    active = np.delete(active, leaving)
                    pays_debts = True

            if not is_last_stage:
                due = counts + debts.astype(float) / 2**DEBT_BITS
                self.totals.append(Totals(position=stop, given=counts, due=due))

    def _add_stretch(self, start: int, active: np.ndarray, stretch: _Stretch) -> Interleaving:
        """Adds a stretch, and gives its interleaving."""
        if self.starts and self.starts[-1] == start:
            # The one before has turned out to be empty, so this one takes its place.
            self.starts.pop()
            self.active.pop()
            self._stretches.pop()
            self._interleaving.cache_clear()
        self.starts.append(start)
        self.active.append(active)
        self._stretches.append(stretch)
        return self._interleaving(len(self.starts) - 1)

    # A running loader may add a stage at every step, so that must not lay out the past again.

    def origin_at(self, position: int) -> Origin:
        """All that the turns depend on, if a stage begins at a position."""
        if position == self._origin.position:
            return self._origin

        # The stretch that has the position before is cut short there.
        number = bisect.bisect_left(self.starts, position) - 1
        stretch = self._stretches[number]
        active = self.active[number]
        turns = self._interleaving(number)
        length = position - self.starts[number]
        given = turns.counts(length)

        counts = stretch.counts.copy()
        counts[active] += given
        debts = stretch.carried.copy()
        debts[active] += turns.dues(length) - (given.astype(object) << DEBT_BITS)
        exhausted = [part for part, cap in self.caps.items() if counts[part] == cap]
        return Origin(
            position,
            counts=counts.tolist(),
            exhausted_at={part: self.exhausted_at[part] for part in exhausted},
            debts=debts.tolist(),
            withheld={part: first for part, first in self.withheld.items() if first < position},
        )

    def take_past_of(self, earlier: "Stages", origin: Origin) -> None:
        """Puts the stretches of `earlier` before its own, from an origin among those on."""
        first = bisect.bisect_left(earlier.starts, origin.position)
        stop = bisect.bisect_left(earlier.starts, self._origin.position)
        self.starts[:0] = earlier.starts[first:stop]
        self.active[:0] = earlier.active[first:stop]
        self._stretches[:0] = earlier._stretches[first:stop]
        self._interleaving.cache_clear()
        self._origin = origin

    @property
    def origin(self) -> Origin:
        return self._origin

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, which part it takes from, and that part's count."""
        rows_by_stretch: Iterable[tuple[int, np.ndarray | slice]]
        if len(self.starts) == 1:
            rows_by_stretch = [(0, slice(None))]
        else:
            stretches = np.searchsorted(self.starts, positions, side="right") - 1
            rows_by_stretch = rows_by_value(stretches)

        parts, counts = np.empty((2, len(positions)), np.int64)
        for stretch, rows in rows_by_stretch:
            # An interleaving knows only the active parts, and counts from the stretch's start.
            offsets = positions[rows] - self.starts[stretch]
            among_active, counts_in_stretch = self._interleaving(stretch).locate(offsets)
            stretch_parts = self.active[stretch][among_active]
            parts[rows] = stretch_parts
            counts[rows] = self._stretches[stretch].counts[stretch_parts] + counts_in_stretch
        return parts, counts

    def counts(self, position: int) -> np.ndarray:
        """How many examples each part has given before `position`."""
        position = max(position, self._origin.position)
        if self.end is not None:
            position = min(position, self.end)
        stretch = bisect.bisect(self.starts, position) - 1
        counts = self._stretches[stretch].counts.copy()
        offset = position - self.starts[stretch]
        if offset > 0:
            counts[self.active[stretch]] += self._interleaving(stretch).counts(offset)
        return counts

    def positions(self, part: int, counts: np.ndarray) -> np.ndarray:
        """The positions at which a part has its turn with these counts, which it must reach."""
        first_counts = np.array([stretch.counts[part] for stretch in self._stretches])
        stretches = first_counts.searchsorted(counts, side="right") - 1
        positions = np.empty(len(counts), np.int64)
        for stretch, rows in rows_by_value(stretches):
            among_active = int(self.active[stretch].searchsorted(part))
            counts_in_stretch = counts[rows] - first_counts[stretch]
            offsets = self._interleaving(stretch).positions(among_active, counts_in_stretch)
            positions[rows] = self.starts[stretch] + offsets
        return positions

    @functools.cached_property
    def exhausted_at(self) -> dict[int, int]:
        """For each part that reaches its cap, the position after its last example."""
        if not self.caps:
            return {}
        final_counts = self.counts(LAST_START)
        exhausted_at = {}
        for part, cap in self.caps.items():
            if final_counts[part] == cap:
                exhausted_at[part] = self.position_after(part, cap)
        return exhausted_at

    def position_after(self, part: int, count: int) -> int:
        """The position after the example with which a part reaches that count."""
        if count == self._origin.counts[part]:
            # That example lies before the origin, where nothing is laid out.
            return self._origin.exhausted_at.get(part, self._origin.position)
        (position,) = self.positions(part, np.array([count - 1]))
        return int(position) + 1


def _interleaving_of(
    stretches: list[_Stretch], active: list[np.ndarray], number: int
) -> Interleaving:
    """A stretch's interleaving. As a cached method, it would make `Stages` refer to itself."""
    stretch = stretches[number]
    weights = [stretch.weights[part] for part in active[number].tolist()]
    return Interleaving(weights, stretch.debts)
