"""Values that change along a stream, and the steps that changing batch sizes cut it into."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError

LAST_START = 1 << 62
Value = TypeVar("Value")


def stages_of(
    name: str, schedule: Mapping[Any, Any], check: Callable[[int, Any], Value]
) -> dict[int, Value]:
    """Each checked value by its position, in order. Equal consecutive ones are one."""
    starts = [arguments.whole_number(f"a position in {name}", key, least=0) for key in schedule]
    if 0 not in starts or max(starts) > LAST_START:
        raise ConfigError(
            f"{name} is a schedule, whose keys are positions in examples from 0 to 2**62, and "
            f"include 0; but they are {sorted(starts)!s:.200}. Give the value to start with at 0."
        )
    values = [(start, check(start, schedule[start])) for start in sorted(starts)]
    return dict(next(run) for _, run in itertools.groupby(values, key=lambda stage: stage[1]))


class Steps:
    """A batch has the size in force at its first position. Steps count from `origin`."""

    def __init__(self, batch_size: Any, origin: int = 0) -> None:
        given = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
        self.sizes = stages_of("batch_size", given, lambda _, size: arguments.batch_size(size))
        self._starts = list(self.sizes)
        # Where each run of equal batches begins. A size may be passed over within one batch.
        self._positions, self._steps = [origin], [0]
        while (stop := self.next_change(self._positions[-1])) is not None:
            position, size = self._positions[-1], self.size_at(self._positions[-1])
            count = -((position - stop) // size)
            self._positions.append(position + count * size)
            self._steps.append(self._steps[-1] + count)

    def size_at(self, position: int) -> int:
        return self.sizes[self._starts[bisect.bisect(self._starts, position) - 1]]

    def next_change(self, position: int) -> int | None:
        later = bisect.bisect(self._starts, position)
        return self._starts[later] if later < len(self._starts) else None

    def position_of(self, step: int) -> int:
        run = bisect.bisect(self._steps, step) - 1
        start = self._positions[run]
        return start + (step - self._steps[run]) * self.size_at(start)

    def step_at(self, position: int) -> int:
        """The step whose batch has that position."""
        run = bisect.bisect(self._positions, position) - 1
        start = self._positions[run]
        return self._steps[run] + (position - start) // self.size_at(start)

    def steps_before(self, position: int) -> int:
        """How many steps begin before that position."""
        return self.step_at(position - 1) + 1 if position > self._positions[0] else 0

    def start_of_batch(self, position: int) -> int:
        return self.position_of(self.step_at(position))

    def through(self, position: int) -> dict[int, int]:
        """A schedule that has a step at `position`, and is this one from there on."""
        size = self.size_at(position)
        later = {start: each for start, each in self.sizes.items() if start > position}
        return {0: math.gcd(position, size), position: size} | later
