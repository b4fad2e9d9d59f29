"""Batches by length: which bucket each step takes from. Saved states rely on this order.

A *bucket* has the examples that are padded to one length. Each is a stream of its own, which is cut
into batches, and the buckets' batches take turns as the parts of a mix do.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError
from hostglobal.base.grouping import rows_by_value
from hostglobal.loader.order.mix import Stages
from hostglobal.loader.order.positions import Located, Order
from hostglobal.loader.order.schedule import LAST_START, Steps

_MOST_CANDIDATES = 1024  # for `best_lengths`, whose time grows with their square


class Budget:
    """A loader's `batch_size` in tokens or frames, for batches of examples of like length.

    The lengths of the loader's first `Pad` are the length buckets. Each batch comes from one of
    them, and has as many rows as the budget holds.

    Args:
      budget: The most places in a global batch: its rows times its length.
      by: An integer column that has each example's length. Give it if the transform makes the
        padded leaf. By default the length is that of the longest leaf that the `Pad` names.
      multiple: A batch's rows are rounded down to a multiple of this. It cannot change within a
        run, so choose the most devices that you will ever split rows among.

    Raises:
      ConfigError: An argument is invalid.

    Example:
      >>> batch_size = hg.Budget(65_536, multiple=64)
    """

    def __init__(self, budget: int, by: str | None = None, multiple: int = 8) -> None:
        self.budget = arguments.whole_number("budget", budget, least=1, most=LAST_START)
        self.multiple = arguments.whole_number("multiple", multiple, least=1)
        if by is not None and not (isinstance(by, str) and by):
            raise ConfigError(f'by must name a column, such as "frames", but is {by!r}.')
        self.by = by

    def __repr__(self) -> str:
        return f"Budget({self.budget}, by={self.by!r}, multiple={self.multiple})"


def rows_for(budget: Budget, length: int) -> int:
    if not (rows := budget.budget // length // budget.multiple * budget.multiple):
        raise ConfigError(
            f"a budget of {budget.budget} has no room for multiple={budget.multiple} rows of "
            f"length {length}. Raise it to {length * budget.multiple}, or lower multiple or that "
            f"length."
        )
    return arguments.batch_size(rows)


class Members(NamedTuple):
    """One part's examples in one bucket."""

    part: int
    examples: int
    to_indices: Callable[[np.ndarray], np.ndarray]  # from their ranks in the bucket
    to_ranks: Callable[[np.ndarray], np.ndarray]  # from any indices, for those that are in it


class Bucket(NamedTuple):
    length: int
    rows: int
    share: Fraction  # of the stream's examples
    members: Sequence[Members]
    stages: Stages  # how those take turns
    order: Order  # of their ranks


class Batch(NamedTuple):
    bucket: int
    first: int  # the position of its first example in the bucket's own stream
    start: int  # and in the whole stream
    real_rows: int


class BudgetSteps(Steps):
    """Each bucket gives its number of `totals`; with None, they never end.

    The buckets begin at `first_step` and `first_position`, which are 0 unless the data has changed.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        totals: Sequence[int] | None,
        first_step: int = 0,
        first_position: int = 0,
    ) -> None:
        self.sizes = {0: max(each.rows for each in buckets)}
        self.buckets = buckets
        self.first_step = first_step
        self._first_position = first_position
        self._totals = totals
        self._rows = [each.rows for each in buckets]
        weights = {number: each.share / each.rows for number, each in enumerate(buckets)}
        caps = {n: -(-total // self._rows[n]) for n, total in enumerate(totals or ()) if total}
        # A *turn* is a step, counted from the first.
        self.turns = Stages(len(buckets), {0: {n: weights[n] for n in caps or weights}}, caps)
        self.batch = functools.lru_cache(maxsize=256)(self._batch)
        self._recent = first_step  # a step near which the next search is likely to end

    def _turn(self, step: int) -> int:
        return min(max(step - self.first_step, 0), LAST_START)

    def given(self, step: int) -> list[int]:
        """How many examples each bucket has given before a step."""
        counts = self.turns.counts(self._turn(step)).tolist()
        full = [count * rows for count, rows in zip(counts, self._rows)]
        return full if self._totals is None else list(map(min, full, self._totals))

    def _batch(self, step: int) -> Batch:
        given = self.given(step)
        start = self._first_position + sum(given)
        turn = self._turn(step)
        if self.turns.end is not None and turn >= self.turns.end:
            return Batch(0, given[0], start, 0)
        number = int(self.turns.locate(np.array([turn]))[0][0])
        left = LAST_START if self._totals is None else self._totals[number] - given[number]
        return Batch(number, given[number], start, min(self._rows[number], left))

    def position_of(self, step: int) -> int:
        return self.batch(step).start if step <= LAST_START else step

    def step_at(self, position: int) -> int:
        recent = self._recent
        for step in (recent, recent + 1):
            batch = self.batch(step)
            if 0 <= position - batch.start < batch.real_rows:
                break
        else:
            step = self._search(position)
        self._recent = step
        return step

    def _search(self, position: int) -> int:
        """The last step that begins at or before a position."""
        given = position - self._first_position
        last_turn = min(given, LAST_START if self.turns.end is None else self.turns.end)
        steps = range(self.first_step, self.first_step + last_turn + 1)
        begun = bisect.bisect(steps, given, key=lambda step: sum(self.given(step)))
        return self.first_step + begun - 1

    def batch_at(self, position: int) -> Batch:
        return self.batch(self.step_at(position))

    def size_at(self, position: int) -> int:
        return self._rows[self.batch_at(position).bucket]

    def next_change(self, position: int) -> int | None:
        return position + 1

    def steps_before(self, position: int) -> int:
        if position <= self._first_position:
            return self.first_step
        return self.step_at(position - 1) + 1


class BudgetOrder(Order):
    def __init__(self, steps: BudgetSteps) -> None:
        self._steps = steps

    def locate(self, positions: np.ndarray) -> Located:
        found = Located(positions, *np.empty((3, len(positions)), np.int64))
        left = np.arange(len(positions))
        while len(left):
            batch = self._steps.batch_at(int(positions[left[0]]))
            offsets, bucket = positions[left] - batch.start, self._steps.buckets[batch.bucket]
            is_in = (offsets >= 0) & (offsets < batch.real_rows)
            assert is_in[0], "a position past the end"
            own, rows = bucket.order.locate(batch.first + offsets[is_in]), left[is_in]
            found.epochs[rows], left = own.epochs, left[~is_in]
            for number, some in rows_by_value(own.parts):
                found.parts[rows[some]] = (members := bucket.members[number]).part
                found.indices[rows[some]] = members.to_indices(own.indices[some])
        return found

    def find(self, part: int, indices: np.ndarray, stop: int) -> np.ndarray:
        steps = self._steps
        found: list[int] = []
        for number, given in enumerate(steps.given(steps.steps_before(stop))):
            bucket = steps.buckets[number]
            for own, members in enumerate(bucket.members):
                if members.part != part:
                    continue
                ranks = members.to_ranks(indices)
                if len(ranks):
                    batches, rows = np.divmod(bucket.order.find(own, ranks, given), bucket.rows)
                    turns = steps.turns.positions(number, batches)
                    starts = map(steps.position_of, (steps.first_step + turns).tolist())
                    found += [start + row for start, row in zip(starts, rows.tolist())]
        return np.array(found, np.int64)


def best_lengths(lengths: np.ndarray, weights: np.ndarray, count: int, unit: int) -> list[int]:
    """At most `count` multiples of `unit` that pad the least, for examples with these weights."""
    unit *= -(-int(lengths.max(initial=1)) // (unit * _MOST_CANDIDATES))
    rounded, which = np.unique(np.maximum(1, -(-lengths // unit)) * unit, return_inverse=True)
    below = np.append(0, np.cumsum(np.bincount(which, weights)))
    # The places that a bucket takes, if it has the candidates from a row's on to a column's.
    places = (below[1:] - below[:-1, None]) * rounded
    places[np.tril_indices(len(rounded), -1)] = np.inf
    least, firsts = places[0], []
    for _ in range(min(count, len(rounded)) - 1):
        choices = np.append(np.inf, least[:-1])[:, None] + places
        least = choices.min(0)
        firsts.append(choices.argmin(0))
    lasts = [len(rounded) - 1]
    for first in reversed(firsts):
        lasts.append(int(first[lasts[-1]]) - 1)
    return list(rounded[lasts[::-1]].tolist())
