"""Which part of a mix each position takes from. Saved states rely on this order."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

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


def _shortened(share: Fraction) -> Fraction:
    """A fraction of few digits that rounds every position's share as `share` does.

    Thousands of weights can add up to thousands of digits. Rounding tells two numbers apart only
    if a fraction with a denominator of at most twice the position lies between them.
    """
    near = share.limit_denominator(_FINE)
    return near if near <= share else near - Fraction(1, 4 * _FINE**2)
