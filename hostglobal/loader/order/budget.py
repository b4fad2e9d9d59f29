"""Batches by length: which bucket each step takes from. Saved states rely on this order.

Each bucket is a stream of its own, in which the parts take turns and are shuffled as usual. That
stream is cut into batches, and the buckets' batches take turns as the parts of a mix do. A bucket's
weight is its share of the examples, divided by its rows, so that each example keeps its share.

Say that a budget of 16 has half of the examples in a bucket of length 4, and half in one of 8.
Their batches have 4 and 2 rows, so the long bucket has two steps for each of the short one's:

    step       0      1      2      3      4      5
    bucket     long   short  long   long   short  long
    position   0      2      6      8      10     14

`BudgetSteps` gives each step's batch, and `BudgetOrder` the examples in it. loader/budget.py makes
the buckets from the data.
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
    """The rows of a batch whose examples are padded to this length."""
    most_rows = budget.budget // length
    rows = most_rows - most_rows % budget.multiple
    if not rows:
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
    """The examples that are padded to one length, as a stream of their own."""

    length: int
    rows: int  # in each of its batches
    share: Fraction  # of the stream's examples
    members: Sequence[Members]  # for each part that has any
    stages: Stages  # how those take turns
    order: Order  # of their ranks


class Batch(NamedTuple):
    """What one step takes, and from where."""

    bucket: int
    first: int  # the position of its first example in the bucket's own stream
    start: int  # and in the whole stream
    real_rows: int  # fewer than the bucket's rows in its last batch, and 0 past the end


class BudgetSteps(Steps):
    """Converts between steps and positions, where each step's size is that of its bucket.

    Args:
      buckets: Those that take turns.
      totals: How many examples each bucket gives in all, or None if they never end.
      first_step: The step at which the buckets begin. It is 0 unless the data has changed.
      first_position: The position of that step.

    Attributes:
      turns: The buckets as the parts of a mix. Its positions are *turns*: steps, counted from
        `first_step`. Its counts are batches.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        totals: Sequence[int] | None,
        first_step: int = 0,
        first_position: int = 0,
    ) -> None:
        self.buckets = buckets
        self.first_step = first_step
        self._first_position = first_position
        self._totals = totals
        self._rows = [bucket.rows for bucket in buckets]
        self.sizes = {0: max(self._rows)}

        weights = {number: bucket.share / bucket.rows for number, bucket in enumerate(buckets)}
        caps = {}
        for number, total in enumerate(totals or ()):
            if total:
                caps[number] = -(-total // self._rows[number])  # a short last batch counts too
        if caps:
            # A bucket with nothing to give takes no turns.
            weights = {number: weights[number] for number in caps}
        self.turns = Stages(len(buckets), {0: weights}, caps)

        self.batch = functools.lru_cache(maxsize=256)(self._batch)
        self._recent_step = first_step  # where the last search ended

    def _turn(self, step: int) -> int:
        return min(max(step - self.first_step, 0), LAST_START)

    def given(self, step: int) -> list[int]:
        """How many examples each bucket has given before a step."""
        batch_counts = self.turns.counts(self._turn(step)).tolist()
        if_all_full = [batches * rows for batches, rows in zip(batch_counts, self._rows)]
        if self._totals is None:
            return if_all_full
        return list(map(min, if_all_full, self._totals))

    def _batch(self, step: int) -> Batch:
        given = self.given(step)
        start = self._first_position + sum(given)
        turn = self._turn(step)
        if self.turns.end is not None and turn >= self.turns.end:
            return Batch(bucket=0, first=given[0], start=start, real_rows=0)

        buckets, _ = self.turns.locate(np.array([turn]))
        bucket = int(buckets[0])
        real_rows = self._rows[bucket]
        if self._totals is not None:
            real_rows = min(real_rows, self._totals[bucket] - given[bucket])
        return Batch(bucket=bucket, first=given[bucket], start=start, real_rows=real_rows)

    def position_of(self, step: int) -> int:
        if step > LAST_START:
            return step  # it is out of range as a position too, which is all that matters
        return self.batch(step).start

    def step_at(self, position: int) -> int:
        # A loader asks for the same step or the next, nearly always, and a search is slow.
        recent_step = self._recent_step
        for step in (recent_step, recent_step + 1):
            batch = self.batch(step)
            if 0 <= position - batch.start < batch.real_rows:
                break
        else:
            step = self._search(position)
        self._recent_step = step
        return step

    def _search(self, position: int) -> int:
        """The last step that begins at or before a position."""
        examples = position - self._first_position
        # Each turn gives at least one example.
        last_turn = min(examples, LAST_START if self.turns.end is None else self.turns.end)
        steps = range(self.first_step, self.first_step + last_turn + 1)
        steps_begun = bisect.bisect(steps, examples, key=lambda step: sum(self.given(step)))
        return self.first_step + steps_begun - 1

    def batch_at(self, position: int) -> Batch:
        """The batch that has a position."""
        return self.batch(self.step_at(position))

    def size_at(self, position: int) -> int:
        return self._rows[self.batch_at(position).bucket]

    def next_change(self, position: int) -> int | None:
        return position + 1  # any step may be another bucket's

    def steps_before(self, position: int) -> int:
        if position <= self._first_position:
            return self.first_step
        return self.step_at(position - 1) + 1


class BudgetOrder(Order):
    """The order under a `Budget`. It finds a position's bucket, and asks that bucket's order."""

    def __init__(self, steps: BudgetSteps) -> None:
        self._steps = steps

    def locate(self, positions: np.ndarray) -> Located:
        parts, epochs, indices = np.empty((3, len(positions)), np.int64)

        # Each round locates all the positions that lie in one batch.
        waiting = np.arange(len(positions))
        while len(waiting):
            batch = self._steps.batch_at(int(positions[waiting[0]]))
            bucket = self._steps.buckets[batch.bucket]
            offsets = positions[waiting] - batch.start
            is_in_batch = (offsets >= 0) & (offsets < batch.real_rows)
            assert is_in_batch[0], "a position past the end"
            rows = waiting[is_in_batch]
            waiting = waiting[~is_in_batch]

            # To the bucket's order, its members are the parts, and their ranks the indices.
            in_bucket = bucket.order.locate(batch.first + offsets[is_in_batch])
            epochs[rows] = in_bucket.epochs
            for number, member_rows in rows_by_value(in_bucket.parts):
                members = bucket.members[number]
                parts[rows[member_rows]] = members.part
                indices[rows[member_rows]] = members.to_indices(in_bucket.indices[member_rows])
        return Located(positions, parts, epochs, indices)

    def find(self, part: int, indices: np.ndarray, stop: int) -> np.ndarray:
        steps = self._steps
        positions: list[int] = []
        for bucket_number, given in enumerate(steps.given(steps.steps_before(stop))):
            bucket = steps.buckets[bucket_number]
            for number, members in enumerate(bucket.members):
                if members.part != part:
                    continue
                ranks = members.to_ranks(indices)
                if len(ranks):
                    in_bucket = bucket.order.find(number, ranks, given)
                    positions += self._in_whole_stream(bucket_number, in_bucket)
        return np.array(positions, np.int64)

    def _in_whole_stream(self, bucket: int, positions: np.ndarray) -> list[int]:
        """Converts positions in a bucket's own stream to those in the whole stream."""
        steps = self._steps
        batches, rows = np.divmod(positions, steps.buckets[bucket].rows)
        step_numbers = steps.first_step + steps.turns.positions(bucket, batches)
        starts = map(steps.position_of, step_numbers.tolist())
        return [start + row for start, row in zip(starts, rows.tolist())]


def best_lengths(lengths: np.ndarray, weights: np.ndarray, count: int, unit: int) -> list[int]:
    """At most `count` multiples of `unit` that pad the least, for examples with these weights.

    For one example each of 1, 2, 3 and 8, the best two are 3 and 8, which take 3 * 3 + 8 places.
    """
    # Only an example's own length, rounded up, is worth trying. A coarser unit keeps those few.
    longest = int(lengths.max(initial=1))
    unit *= -(-longest // (unit * _MOST_CANDIDATES))
    rounded = np.maximum(1, -(-lengths // unit)) * unit
    candidates, candidate_of = np.unique(rounded, return_inverse=True)

    # cost[i, j] is the size of a bucket that pads the examples of candidates i to j to length j.
    weight_below = np.append(0, np.cumsum(np.bincount(candidate_of, weights)))
    cost = (weight_below[1:] - weight_below[:-1, None]) * candidates
    cost[np.tril_indices(len(candidates), -1)] = np.inf

    # Dynamic programming, with one more bucket in each round. least_cost[j] is that of all
    # candidates up to j, and the round's `firsts[j]` is where the last bucket then begins.
    least_cost = cost[0]
    firsts_by_round = []
    for _ in range(min(count, len(candidates)) - 1):
        cost_before = np.append(np.inf, least_cost[:-1])
        choices = cost_before[:, None] + cost
        least_cost = choices.min(0)
        firsts_by_round.append(choices.argmin(0))

    # The last bucket ends with the longest candidate, and each other just before the next begins.
    lasts = [len(candidates) - 1]
    for firsts in reversed(firsts_by_round):
        lasts.append(int(firsts[lasts[-1]]) - 1)
    return list(candidates[lasts[::-1]].tolist())
