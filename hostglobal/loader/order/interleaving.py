"""How the parts of a mix take turns under one set of weights. Saved states rely on this order.

With two parts, the first has its exact share of the first n examples, rounded to the nearest, and
up from a half. A position is its turn if that number grows there. For the weights 1 and 2:

    n                 0  1  2  3  4  5  6
    n / 3, rounded    0  0  1  1  1  2  2
    part at n         1  0  1  1  0  1

More parts are cut into two halves, which take turns in that way, and each half is cut again. So the
weights 2, 1 and 1 give 0 1 0 2 0 1 0 2. No count is ever further from its share than half an
example for each cut above it, and any position is located in one step for each level of cuts.

A *run* is some consecutive parts. A *split* cuts a run in two, and is known by the number of the
first part in its second half. So there are the splits 1 to `parts - 1`, and one array holds a value
for each. Arithmetic is on Python's integers, in arrays of objects, so it is exact everywhere.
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
    """The turns of some parts, from position 0 on, with no end.

    Of its first n examples, a split gives its first half

        (2 * n * numerator + offset) // (2 * denominator)

    An offset that equals the denominator adds the half that rounds to the nearest.

    Args:
      weights: One for each part. All are positive.
      debts: What each part is owed from before, or has had in excess if negative. A split pays them
        first, by way of its offset.
    """

    def __init__(self, weights: Sequence[Fraction | int], debts: np.ndarray | None = None) -> None:
        self._parts = len(weights)
        self._levels = _levels(self._parts)
        self._has_debts = debts is not None
        self._numerators, self._denominators = self._shares(weights)
        self._offsets = self._denominators if debts is None else self._offsets_that_pay(debts)

    def _shares(self, weights: Sequence[Fraction | int]) -> tuple[np.ndarray, np.ndarray]:
        """The numerator and denominator of each split's share for its first half."""
        numerators = np.zeros(self._parts, object)
        denominators = np.ones(self._parts, object)

        # From the bottom up, each run's weight is the sum of its halves'. It is kept as a fraction,
        # at the number of the run's first part.
        tops = np.array([weight.numerator for weight in weights], object)
        bottoms = np.array([weight.denominator for weight in weights], object)
        for starts, splits in reversed(self._levels):
            common_bottoms = np.lcm(bottoms[starts], bottoms[splits])
            first_tops = tops[starts] * (common_bottoms // bottoms[starts])
            run_tops = first_tops + tops[splits] * (common_bottoms // bottoms[splits])
            numerators[splits] = first_tops
            denominators[splits] = run_tops
            tops[starts] = run_tops
            bottoms[starts] = common_bottoms

        divisors = np.gcd(numerators, denominators)
        numerators //= divisors
        denominators //= divisors
        for split in np.flatnonzero(denominators > _LONG):
            share = _shortened(Fraction(numerators[split], denominators[split]))
            numerators[split] = share.numerator
            denominators[split] = share.denominator
        return numerators, denominators

    def _offsets_that_pay(self, debts: np.ndarray) -> np.ndarray:
        """Each split's offset, moved by what its first half is owed beyond its share."""
        # What the parts are owed in all is the excess of some that rest. All bear it equally.
        owed = debts - debts.sum() // self._parts
        offsets = self._denominators.copy()
        for starts, splits in reversed(self._levels):
            run_owed = owed[starts] + owed[splits]
            lead = owed[starts] * self._denominators[splits] - run_owed * self._numerators[splits]
            offsets[splits] += (2 * lead) >> DEBT_BITS
            owed[starts] = run_owed
        return offsets

    def _terms(self) -> tuple[np.ndarray, ...]:
        """The multiplier, divisor and offset in each split's formula."""
        return 2 * self._numerators, 2 * self._denominators, self._offsets

    @functools.cached_property
    def _int64_terms(self) -> tuple[int, tuple[np.ndarray, ...]]:
        """Below which position int64 cannot overflow, and `_terms` in that far quicker type."""
        reach = ((1 << 62) - np.abs(self._offsets).max()) // self._denominators.max() - 2
        if reach <= 0:
            return reach, ()
        return reach, tuple(term.astype(np.int64) for term in self._terms())

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, which part it takes from, and that part's count."""
        # Each position begins in the run of all parts, and goes down into one half at each level.
        # `counts` has how many examples its present run has given before it.
        starts = np.zeros(len(positions), np.int64)
        counts = positions
        if self._parts == 1 or not positions.size:
            return starts, counts
        stops = starts + self._parts

        reach, terms = self._int64_terms
        if int(positions.max()) >= reach:
            terms = self._terms()
        multipliers, divisors, offsets = terms

        for _ in self._levels:
            middles = (starts + stops) // 2
            # A run that is down to one part uses split 0, which has no share and changes nothing.
            splits = np.where(middles > starts, middles, 0)
            multiplier = multipliers[splits]
            divisor = divisors[splits]

            # The first half's count, before this example and after it.
            scaled = counts * multiplier + offsets[splits]
            before = (scaled // divisor).astype(np.int64, copy=False)
            after = ((scaled + multiplier) // divisor).astype(np.int64, copy=False)
            if self._has_debts:
                # While a debt is being paid, one half has all of the examples, but no more.
                before = before.clip(0, counts)
                after = after.clip(0, counts + 1)

            is_first_half = after > before
            counts = np.where(is_first_half, before, counts - before)
            starts = np.where(is_first_half, starts, middles)
            stops = np.where(is_first_half, middles, stops)
        return starts, counts

    def counts(self, position: int) -> np.ndarray:
        """How many examples each part has given before `position`."""
        # From the top down, each run's count is divided between its halves.
        counts = np.full(self._parts, position, object)
        for starts, splits in self._levels:
            run_counts = counts[starts]
            scaled = 2 * run_counts * self._numerators[splits] + self._offsets[splits]
            first_counts = scaled // (2 * self._denominators[splits])
            if self._has_debts:
                first_counts = first_counts.clip(0, run_counts)
            counts[starts] = first_counts
            counts[splits] = run_counts - first_counts
        return counts.astype(np.int64)

    def dues(self, position: int) -> np.ndarray:
        """Each part's unrounded share of the examples before `position`, in the units of debts."""
        dues = np.full(self._parts, position << DEBT_BITS, object)
        for starts, splits in self._levels:
            run_dues = dues[starts]
            first_dues = run_dues * self._numerators[splits] // self._denominators[splits]
            dues[starts] = first_dues
            dues[splits] = run_dues - first_dues
        return dues

    def positions(self, part: int, counts: np.ndarray) -> np.ndarray:
        """The positions at which a part has its turn with these counts: the inverse of `locate`."""
        splits_above = []
        start = 0
        stop = self._parts
        while stop - start > 1:
            split = (start + stop) // 2
            splits_above.append(split)
            if part < split:
                stop = split
            else:
                start = split

        # A count in a half gives the count in its run. In the run of all parts, that is a position.
        counts = counts.astype(object)
        for split in reversed(splits_above):
            if part < split:
                counts = self._from_first_half(split, counts)
            else:
                counts = self._from_second_half(split, counts)
        return counts.astype(np.int64)

    def first_beyond(self, limits: np.ndarray) -> int:
        """The first position at which a part would give more examples than its limit."""
        # From the bottom up, a run's limit is where the first of its halves reaches its own.
        limits = limits.copy()
        for starts, splits in reversed(self._levels):
            limits[starts] = np.minimum(
                self._from_first_half(splits, limits[starts]),
                self._from_second_half(splits, limits[splits]),
            )
        return int(limits[0])

    # These two solve the class's formula for n. Debts could make the solution less than the half's
    # own count, which a run's count never is.

    def _from_first_half(self, split: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
        """A run's count, when its first half has its turn with each of these counts."""
        scaled = 2 * self._denominators[split] * (counts + 1) - self._offsets[split] - 1
        run_counts: np.ndarray = np.maximum(counts, scaled // (2 * self._numerators[split]))
        return run_counts

    def _from_second_half(self, split: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
        """A run's count, when its second half has its turn with each of these counts."""
        second_numerator = self._denominators[split] - self._numerators[split]
        scaled = 2 * self._denominators[split] * counts + self._offsets[split]
        run_counts: np.ndarray = np.maximum(counts, scaled // (2 * second_numerator))
        return run_counts


@functools.lru_cache(maxsize=64)
def _levels(parts: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """From the top down, the first part of each run of two or more, and the run's split.

    For 4 parts, that is `([0], [2])` and then `([0, 2], [1, 3])`.
    """
    levels: list[tuple[np.ndarray, np.ndarray]] = []
    starts = np.array([0])
    stops = np.array([parts])
    while True:
        can_split = stops - starts > 1
        if not can_split.any():
            return levels
        starts = starts[can_split]
        stops = stops[can_split]
        splits = (starts + stops) // 2
        levels.append((starts, splits))
        starts = np.append(starts, splits)
        stops = np.append(splits, stops)


def _shortened(share: Fraction) -> Fraction:
    """A fraction of few digits, between 0 and 1, that rounds every position's share as this does.

    Thousands of weights can add up to thousands of digits. Rounding tells two numbers apart only
    if a fraction with a denominator of at most twice the position lies between them.
    """
    tiny = Fraction(1, 4 * _FINE**2)  # less than the gap between any two such fractions
    nearest = share.limit_denominator(_FINE)
    if nearest > share:
        nearest -= tiny  # a half rounds up, so it must be on the share's side of that fraction
    return max(nearest, tiny)
