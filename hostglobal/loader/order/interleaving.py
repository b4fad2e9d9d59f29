"""How the parts of a mix take turns under one set of weights. Saved states rely on this order.

The parts are cut into two halves, and each half again. Such a *split* is known by the number of
the first part in its second half. Arithmetic is on Python's integers, so it is exact everywhere.
"""

import functools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

NEVER = 1 << 64  # beyond any position
DEBT_BITS = 32  # a debt counts examples in units of 2**-32
_FINE = 1 << 66  # beyond twice any position
_LONG = 1 << 256  # a denominator that is worth shortening


class Interleaving:
    """Of the first n examples, the first half of the parts gets its exact share of n, rounded up
    from a half; and so on within each half. So no count is ever further from its share than half
    an example for each split above it.

    `debts` is what each part is owed from before, or has had in excess if negative. A split pays
    them first.
    """

    def __init__(self, weights: Sequence[Fraction | int], debts: np.ndarray | None = None) -> None:
        self._parts, self._levels = len(weights), _levels(len(weights))
        self._has_debts = debts is not None
        # Of n examples, a split gives its first half (2 * n * above + offset) // (2 * below).
        self._above, self._below = self._shares(weights)
        self._offset = self._below if debts is None else self._offsets(debts)

    def _shares(self, weights: Sequence[Fraction | int]) -> tuple[np.ndarray, np.ndarray]:
        """The numerator and denominator of each split's share for its first half."""
        # The weight of each run of parts, at the number of its first.
        tops = np.array([weight.numerator for weight in weights], object)
        bottoms = np.array([weight.denominator for weight in weights], object)
        above, below = np.zeros(self._parts, object), np.ones(self._parts, object)
        for starts, splits in reversed(self._levels):
            common = np.lcm(bottoms[starts], bottoms[splits])
            above[splits] = tops[starts] * (common // bottoms[starts])
            below[splits] = above[splits] + tops[splits] * (common // bottoms[splits])
            tops[starts], bottoms[starts] = below[splits], common
        divisors = np.gcd(above, below)
        above, below = above // divisors, below // divisors
        for split in np.flatnonzero(below > _LONG):
            above[split], below[split] = _shortened(above[split], below[split]).as_integer_ratio()
        return above, below

    def _offsets(self, debts: np.ndarray) -> np.ndarray:
        # What the parts are owed in all is the excess of some that rest. All bear it equally.
        owed, offsets = debts - debts.sum() // self._parts, self._below.copy()
        for starts, splits in reversed(self._levels):
            both = owed[starts] + owed[splits]
            lead = owed[starts] * self._below[splits] - both * self._above[splits]
            offsets[splits] += 2 * lead >> DEBT_BITS
            owed[starts] = both
        return offsets

    @functools.cached_property
    def _as_int64(self) -> tuple[int, tuple[np.ndarray, ...]]:
        """Below which position int64 is enough, and the splits' numbers in that type."""
        reach = ((1 << 62) - np.abs(self._offset).max()) // self._below.max() - 2
        numbers = 2 * self._above, 2 * self._below, self._offset
        return reach, tuple(x.astype(np.int64) for x in numbers if reach > 0)

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, which part it takes from, and the position in that part."""
        start, places = np.zeros(len(positions), np.int64), positions
        if self._parts == 1 or not positions.size:
            return start, places
        reach, numbers = self._as_int64
        if int(positions.max()) >= reach:
            numbers = 2 * self._above, 2 * self._below, self._offset
        stop = start + self._parts
        for _ in self._levels:
            middle = (start + stop) // 2
            split = np.where(middle > start, middle, 0)  # 0 has no share, and so changes nothing
            above, below, offset = (each[split] for each in numbers)
            scaled = places * above + offset
            before = (scaled // below).astype(np.int64, copy=False)
            after = ((scaled + above) // below).astype(np.int64, copy=False)
            if self._has_debts:
                before, after = before.clip(0, places), after.clip(0, places + 1)
            first = after > before
            places = np.where(first, before, places - before)
            start, stop = np.where(first, start, middle), np.where(first, middle, stop)
        return start, places

    def counts(self, position: int) -> np.ndarray:
        """How many examples each part has given before `position`."""
        counts = np.full(self._parts, position, object)
        for starts, splits in self._levels:
            both = counts[starts]
            first = (2 * both * self._above[splits] + self._offset[splits]) // (
                2 * self._below[splits]
            )
            first = first.clip(0, both) if self._has_debts else first
            counts[starts], counts[splits] = first, both - first
        return counts.astype(np.int64)

    def dues(self, position: int) -> np.ndarray:
        """Each part's unrounded share of the examples before `position`, in the units of debts."""
        dues = np.full(self._parts, position << DEBT_BITS, object)
        for starts, splits in self._levels:
            first = dues[starts] * self._above[splits] // self._below[splits]
            dues[starts], dues[splits] = first, dues[starts] - first
        return dues

    def positions(self, part: int, places: np.ndarray) -> np.ndarray:
        """Where a part gives its examples of these numbers: the inverse of `locate`."""
        path, start, stop = [], 0, self._parts
        while stop - start > 1:
            path.append(split := (start + stop) // 2)
            start, stop = (start, split) if part < split else (split, stop)
        found = places.astype(object)
        for split in reversed(path):
            found = (self._from_first if part < split else self._from_second)(split, found)
        return found.astype(np.int64)

    def first_beyond(self, limits: np.ndarray) -> int:
        """The first position at which a part would give more examples than its limit."""
        found = limits.copy()
        for starts, splits in reversed(self._levels):
            first, second = found[starts], found[splits]
            found[starts] = np.minimum(
                self._from_first(splits, first), self._from_second(splits, second)
            )
        return int(found[0])

    def _from_first(self, split: np.ndarray | int, places: np.ndarray) -> np.ndarray:
        """Where a split has the examples of these numbers in its first half."""
        above, below, offset = self._above[split], self._below[split], self._offset[split]
        found: np.ndarray = np.maximum(
            places, (2 * below * (places + 1) - offset - 1) // (2 * above)
        )
        return found

    def _from_second(self, split: np.ndarray | int, places: np.ndarray) -> np.ndarray:
        above, below, offset = self._above[split], self._below[split], self._offset[split]
        found: np.ndarray = np.maximum(
            places, (2 * below * places + offset) // (2 * (below - above))
        )
        return found


@functools.lru_cache(maxsize=64)
def _levels(parts: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """From the top down, the first part of each run of two or more, and the run's split."""
    levels, starts, stops = [], np.array([0]), np.array([parts])
    while (is_run := stops - starts > 1).any():
        starts, stops = starts[is_run], stops[is_run]
        levels.append((starts, splits := (starts + stops) // 2))
        starts, stops = np.append(starts, splits), np.append(splits, stops)
    return levels


def _shortened(above: int, below: int) -> Fraction:
    """A fraction of few digits, between 0 and 1, that rounds every position's share as this does.

    Thousands of weights can add up to thousands of digits. Rounding tells two numbers apart only
    if a fraction with a denominator of at most twice the position lies between them.
    """
    share, least = Fraction(above, below), Fraction(1, 4 * _FINE**2)
    near = share.limit_denominator(_FINE)
    return max(near if near <= share else near - least, least)
