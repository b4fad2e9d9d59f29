"""Values that change along a stream, and the steps that changing batch sizes cut it into.

A *schedule* maps positions to values, each of which is in force until the next position. Users
give batch sizes and the weights of a mix in that form.
"""

import bisect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError

LAST_START = 1 << 62  # the last position at which anything may begin, with room left in an int64
Value = TypeVar("Value")


def stages_of(
    name: str, schedule: Mapping[Any, Any], check: Callable[[int, Any], Value]
) -> dict[int, Value]:
    """Checks a user's schedule, and gives it in order, without values that repeat the one before.

    Args:
      name: What errors call it.
      schedule: Values by their positions.
      check: Takes a position and its value, and gives the value to keep.
    """
    starts = [arguments.whole_number(f"a position in {name}", key, least=0) for key in schedule]
    if 0 not in starts or max(starts) > LAST_START:
        raise ConfigError(
            f"{name} is a schedule, whose keys are positions in examples from 0 to 2**62, and "
            f"include 0; but they are {sorted(starts)!s:.200}. Give the value to start with at 0."
        )

    stages: list[tuple[int, Value]] = []
    for start in sorted(starts):
        value = check(start, schedule[start])
        if not stages or value != stages[-1][1]:
            stages.append((start, value))
    return dict(stages)


class Steps:
    """Converts between steps and positions, for one batch size or a schedule of them.

    A batch has the size that is in force at its first position. So under `{0: 4, 10: 8}`, steps
    begin at 0, 4, 8, 12, 20 and 28: the batch at 8 still has 4 rows.

    Args:
      batch_size: A number, or a schedule.
      origin: The position of step 0.

    Attributes:
      sizes: The checked schedule.
    """

    def __init__(self, batch_size: Any, origin: int = 0) -> None:
        schedule = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
        self.sizes = stages_of("batch_size", schedule, lambda _, size: arguments.batch_size(size))
        self._size_starts = list(self.sizes)

        # Where each run of equal batches begins. A size gets no run if one batch passes over it.
        self._run_positions = [origin]
        self._run_steps = [0]
        while True:
            position = self._run_positions[-1]
            change = self.next_change(position)
            if change is None:
                break
            size = self.size_at(position)
            batches = -((position - change) // size)  # rounded up
            self._run_positions.append(position + batches * size)
            self._run_steps.append(self._run_steps[-1] + batches)

    def size_at(self, position: int) -> int:
        """The rows of a batch that begins at this position."""
        stage = bisect.bisect(self._size_starts, position) - 1
        return self.sizes[self._size_starts[stage]]

    def next_change(self, position: int) -> int | None:
        """The first later position at which another size may be in force, if there is one."""
        next_stage = bisect.bisect(self._size_starts, position)
        if next_stage == len(self._size_starts):
            return None
        return self._size_starts[next_stage]

    def position_of(self, step: int) -> int:
        """The position at which a step begins."""
        run = bisect.bisect(self._run_steps, step) - 1
        start = self._run_positions[run]
        return start + (step - self._run_steps[run]) * self.size_at(start)

    def step_at(self, position: int) -> int:
        """The step whose batch has that position."""
        run = bisect.bisect(self._run_positions, position) - 1
        start = self._run_positions[run]
        return self._run_steps[run] + (position - start) // self.size_at(start)

    def steps_before(self, position: int) -> int:
        """How many steps begin before that position."""
        if position <= self._run_positions[0]:
            return 0
        return self.step_at(position - 1) + 1

    def start_of_batch(self, position: int) -> int:
        """The first position of the batch that has this one."""
        return self.position_of(self.step_at(position))

    def through(self, position: int) -> dict[int, int]:
        """A schedule in which a step begins at `position`, and which is this one from there on."""
        size = self.size_at(position)
        size_before = math.gcd(position, size)  # whole batches of it end just at the position
        later = {start: self.sizes[start] for start in self._size_starts if start > position}
        return {0: size_before, position: size} | later
