"""Which part of a mix each position takes from. Saved states rely on this order.

A *stage* has one set of weights. A *stretch* is as much of a stage as has the same parts: a new
one begins where a part that has reached its cap would have its next turn. So a cap changes nothing
before the first example that it withholds.
"""

import bisect
import functools
from collections.abc import Mapping, Sequence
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
    """Where the parts begin to take turns. It is past 0 for a run whose data has changed."""

    position: int
    counts: Sequence[int]  # how many examples each part has given before it
    rests: Mapping[int, int]  # as `Stages.rests`, for the parts that had reached their caps


class _Stretch(NamedTuple):
    weights: Weights  # of its stage
    debts: np.ndarray | None  # of its parts, if it makes up for earlier rounding
    counts: np.ndarray  # of all parts, at its start


class Stages:
    """Each stretch interleaves its parts, counting from its own start.

    A part goes on from its own count, so that nothing repeats and nothing is skipped.

    Args:
      parts: How many there are.
      weights: By the position at which each stage starts.
      caps: The most examples that some parts may give, 1 or more, by the part's number.
      exact: Whether what rounding leaves a part owed is carried into the next stage. It is always
        carried from one stretch of a stage to the next.
      origin: Nothing before it is laid out. No cap may be below its part's count there.
    """

    def __init__(
        self,
        parts: int,
        weights: Mapping[int, Weights],
        caps: Mapping[int, int] | None = None,
        exact: bool = False,
        origin: Origin | None = None,
    ) -> None:
        self._origin = origin or Origin(0, [0] * parts, {})
        self.caps = caps or {}
        self.starts: list[int] = []  # of the stretches
        self.active: list[np.ndarray] = []  # the parts of each
        self.end: int | None = None  # where no part of the stage in force can go on
        self.withheld: dict[int, int] = {}  # by part, the first position that its cap changes
        self.totals: list[Totals] = []  # after each stage but the last
        self._stretches: list[_Stretch] = []
        self._interleaving = functools.lru_cache(maxsize=16)(
            functools.partial(_interleaving_of, self._stretches, self.active)
        )

        # The stage that is in force at the origin begins anew there.
        first = self._origin.position
        in_force = max(start for start in weights if start <= first)
        later = {start: stage for start, stage in weights.items() if start > first}
        self._lay_out(parts, {first: weights[in_force]} | later, exact)

    def _lay_out(self, parts: int, stages: Mapping[int, Weights], exact: bool) -> None:
        caps = np.array([self.caps.get(part, NEVER) for part in range(parts)], object)
        counts = np.array(self._origin.counts, np.int64)
        debts = np.zeros(parts, object)
        stops = [*list(stages)[1:], LAST_START + 1]
        for (start, weights), stop in zip(stages.items(), stops):
            active = np.array(sorted(weights.keys() - self.withheld.keys()), np.int64)
            forgiven = 0 * debts if exact else debts.copy()
            carries = exact and start > self._origin.position
            while start < stop:
                if not len(active):
                    self.end = start
                    return
                owed = (debts - forgiven)[active] if carries else None
                turns = self._begin(start, active, _Stretch(weights, owed, counts))
                if stop > LAST_START and not self.caps:
                    return

                # The stretch runs to the end of its stage, unless a cap cuts it short.
                length = stop - start
                given = turns.counts(length)
                left = caps[active] - counts[active]
                is_cut = (given > left).any()
                if is_cut:
                    length = turns.first_beyond(left)
                    given = turns.counts(length)

                counts = counts.copy()
                counts[active] += given
                debts[active] += turns.dues(length) - (given.astype(object) << DEBT_BITS)
                start += length
                if is_cut:
                    resting = (turns.counts(length + 1) - given).argmax()
                    self.withheld[int(active[resting])] = start
                    active = np.delete(active, resting)
                    carries = True
            if stop <= LAST_START:
                self.totals.append(
                    Totals(stop, counts, counts + debts.astype(float) / 2**DEBT_BITS)
                )

    def _begin(self, start: int, active: np.ndarray, stretch: _Stretch) -> Interleaving:
        """Adds a stretch. It takes the place of one that has turned out to be empty."""
        if self.starts[-1:] == [start]:
            del self.starts[-1], self.active[-1], self._stretches[-1]
            self._interleaving.cache_clear()
        self.starts.append(start)
        self.active.append(active)
        self._stretches.append(stretch)
        return self._interleaving(len(self.starts) - 1)

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, which part it takes from, and the position in that part."""
        parts, places = np.empty((2, len(positions)), np.int64)
        numbers = np.searchsorted(self.starts, positions, side="right") - 1
        for number, rows in rows_by_value(numbers) if len(self.starts) > 1 else [(0, slice(None))]:
            own, counts = self._interleaving(number).locate(positions[rows] - self.starts[number])
            parts[rows] = own = self.active[number][own]
            places[rows] = self._stretches[number].counts[own] + counts
        return parts, places

    def counts(self, position: int) -> np.ndarray:
        """How many examples each part has given before `position`."""
        position = max(position, self._origin.position)
        if self.end is not None:
            position = min(position, self.end)
        number = bisect.bisect(self.starts, position) - 1
        counts = self._stretches[number].counts.copy()
        if position > self.starts[number]:
            given = self._interleaving(number).counts(position - self.starts[number])
            counts[self.active[number]] += given
        return counts

    def positions(self, part: int, places: np.ndarray) -> np.ndarray:
        """Where a part gives its examples of these numbers, which it must reach."""
        begun = np.array([stretch.counts[part] for stretch in self._stretches])
        found = np.empty(len(places), np.int64)
        for number, rows in rows_by_value(begun.searchsorted(places, side="right") - 1):
            own = int(self.active[number].searchsorted(part))
            within = self._interleaving(number).positions(own, places[rows] - begun[number])
            found[rows] = self.starts[number] + within
        return found

    @functools.cached_property
    def rests(self) -> dict[int, int]:
        """For each part that reaches its cap, the position after its last example."""
        final_counts = self.counts(LAST_START if self.caps else 0)
        rests = {}
        for part, cap in self.caps.items():
            if final_counts[part] == cap:
                rests[part] = self.position_after(part, cap)
        return rests

    def position_after(self, part: int, count: int) -> int:
        """The position after the example with which a part reaches that count."""
        if count == self._origin.counts[part]:
            return self._origin.rests.get(part, self._origin.position)
        return int(self.positions(part, np.array([count - 1]))[0]) + 1


def _interleaving_of(
    stretches: list[_Stretch], active: list[np.ndarray], number: int
) -> Interleaving:
    weights, debts, _ = stretches[number]
    return Interleaving([weights[part] for part in active[number].tolist()], debts)
