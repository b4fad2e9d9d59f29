"""Which part of a mix each position takes from. Saved states rely on this order."""

import bisect
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from hostglobal.grouping import rows_by_value

_FINE = 1 << 66  # beyond twice any position


class Interleaving:
    """Of the first n examples, the first half of the parts gets its exact share of n, rounded up
    from a half; and so on within each half. So no count is ever further from its share than half
    an example for each halving.
    """

    def __init__(self, weights: Sequence[Fraction | int]) -> None:
        self._parts = len(weights)
        # Each halving is known by the first part of its second half.
        shares = [Fraction(0)] * len(weights)

        def total(start: int, stop: int) -> Fraction:
            if stop - start == 1:
                return Fraction(weights[start])
            middle = (start + stop) // 2
            first, second = total(start, middle), total(middle, stop)
            shares[middle] = _shortened(first / (first + second))
            return first + second

        total(0, len(weights))
        self._above = np.array([2 * share.numerator for share in shares], object)
        self._below = np.array([share.denominator for share in shares], object)
        self._largest = max(share.denominator for share in shares)

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, which part it takes from, and the position in that part."""
        start, places = np.zeros(len(positions), np.int64), positions
        if self._parts == 1 or not positions.size:
            return start, places
        fits = (int(positions.max()) + 2) * self._largest < 1 << 62
        aboves, belows = (x.astype(np.int64) if fits else x for x in (self._above, self._below))
        stop = start + self._parts
        for _ in range((self._parts - 1).bit_length()):
            middle = (start + stop) // 2
            halving = np.where(middle > start, middle, 0)  # 0 has no share, and so changes nothing
            above, below = aboves[halving], belows[halving]
            scaled = places * above + below
            before = (scaled // (2 * below)).astype(np.int64, copy=False)
            first = ((scaled + above) // (2 * below)).astype(np.int64, copy=False) > before
            places = np.where(first, before, places - before)
            start, stop = np.where(first, start, middle), np.where(first, middle, stop)
        return start, places

    def counts(self, position: int) -> list[int]:
        """How many examples each part has given before `position`."""

        def shared(start: int, stop: int, count: int) -> list[int]:
            if stop - start == 1:
                return [count]
            middle = (start + stop) // 2
            first = (count * self._above[middle] + self._below[middle]) // (2 * self._below[middle])
            return shared(start, middle, first) + shared(middle, stop, count - first)

        return shared(0, self._parts, position)


class Stages:
    """Each stage interleaves its parts of positive weight, counting from its own start.

    A part goes on from its own count, so that nothing repeats and nothing is skipped.
    """

    def __init__(self, weights: Mapping[int, Sequence[Fraction | int]]) -> None:
        """`weights` has one for every part, by the position at which each stage starts."""
        self.starts = list(weights)
        self.active = [np.flatnonzero([w > 0 for w in each]) for each in weights.values()]
        self._interleavings = [Interleaving([w for w in each if w]) for each in weights.values()]
        self._counts = [np.zeros(len(weights[0]), np.int64)]  # at the start of each
        for stage, start in enumerate(self.starts[1:]):
            self._counts.append(self._counts_in(stage, start))

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, which part it takes from, and the position in that part."""
        parts, places = np.empty((2, len(positions)), np.int64)
        stages = np.searchsorted(self.starts, positions, side="right") - 1
        for stage, rows in rows_by_value(stages) if len(self.starts) > 1 else [(0, slice(None))]:
            own, counts = self._interleavings[stage].locate(positions[rows] - self.starts[stage])
            parts[rows] = own = self.active[stage][own]
            places[rows] = self._counts[stage][own] + counts
        return parts, places

    def counts(self, position: int) -> np.ndarray:
        """How many examples each part has given before `position`."""
        return self._counts_in(bisect.bisect(self.starts, position) - 1, position)

    def _counts_in(self, stage: int, position: int) -> np.ndarray:
        counts = self._counts[stage].copy()
        counts[self.active[stage]] += self._interleavings[stage].counts(
            position - self.starts[stage]
        )
        return counts


def _shortened(share: Fraction) -> Fraction:
    """A fraction of few digits that rounds every position's share as `share` does.

    Thousands of weights can add up to thousands of digits. Rounding tells two numbers apart only
    if a fraction with a denominator of at most twice the position lies between them.
    """
    near = share.limit_denominator(_FINE)
    return near if near <= share else near - Fraction(1, 4 * _FINE**2)
