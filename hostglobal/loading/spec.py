"""A loader's whole stream, as a pure function of its configuration. It needs no mesh."""

import functools
from typing import Any

import numpy as np

from hostglobal import arguments
from hostglobal.errors import ConfigError, StateError
from hostglobal.grouping import rows_by_value
from hostglobal.loading.mix import Mix, stages_for, weights_of
from hostglobal.loading.parts import Shuffle, epoch_length, open_parts, order_of
from hostglobal.order.blocks import Blocks
from hostglobal.order.positions import Located
from hostglobal.order.schedule import LAST_START, Steps


class StreamSpec:
    """Its opened `parts`, their `order`, and its `total` of examples, or None if it is endless."""

    def __init__(
        self,
        source: Any,
        steps: Steps,
        shuffle: Shuffle,
        seed: int,
        epochs: int | None,
        remainder: str,
    ) -> None:
        self.seed = arguments.whole_number("seed", seed, least=0)
        if epochs is not None:
            epochs = arguments.whole_number("epochs", epochs, least=1)
            if isinstance(source, Mix):
                raise ConfigError("a Mix never ends, so it has no epochs. Pass epochs=None.")
        if not isinstance(shuffle, Blocks) and shuffle not in (True, False):
            raise ConfigError(f"shuffle must be True, False or hg.Blocks, but is {shuffle!r}.")
        self.shuffle = shuffle if isinstance(shuffle, Blocks) else bool(shuffle)
        self.steps, self._remainder = steps, remainder
        self.parts = open_parts(source, shuffle=self.shuffle, repeats=epochs != 1)
        self.weights = weights_of(source)
        self.stages = stages_for([part.name for part in self.parts], self.weights)
        self.order = order_of(self.parts, self.stages, shuffle=self.shuffle, seed=self.seed)
        length = epoch_length(self.parts)
        self.total = None if length is None or epochs is None else length * epochs

    def end_from(self, position: int) -> int | None:
        """Where a loader that goes on from `position` stops."""
        if self.total is None or self._remainder != "drop":
            return self.total
        return Steps(self.steps.sizes, position).start_of_batch(self.total)

    def remainder_problem(self, position: int) -> str | None:
        if self.total is None or self._remainder != "error":
            return None
        last = Steps(self.steps.sizes, position).start_of_batch(self.total)
        if last == self.total:
            return None
        return (
            f"{self.total - position} examples leave {self.total - last} over in batches of "
            f'{self.steps.size_at(last)}. Set remainder to "drop" to lose them, or to "pad" to '
            "keep them (in code, together with with_valid=True)."
        )

    @functools.cached_property
    def step_count(self) -> int | None:
        end = self.end_from(0)
        return None if end is None else self.steps.steps_before(end)

    def step_at(self, position: int) -> int:
        """The number of the step that begins at `position`."""
        if position != self.total and self.steps.start_of_batch(position) != position:
            raise StateError(
                f"this loader was restored to position {position} or an earlier one, and no step "
                f"begins there under batch_size={self.steps.sizes}, so its steps have no numbers. "
                "Write the sizes that the run has had, each from the position where it began, as "
                f"in batch_size={self.steps.through(position)}. A state has no sizes, so the first "
                "there is a guess: put the real one, or the steps get other numbers than they had."
            )
        return self.steps.steps_before(position)

    def position_of(self, step: int) -> int:
        """Where a step begins. The one after the last is the end of the stream."""
        if np.shape(step) == () and hasattr(step, "dtype"):  # as a train state has it
            step = np.asarray(step).item()
        step, count = arguments.whole_number("step", step, least=0), self.step_count
        position = self.steps.position_of(step)
        if position > LAST_START or (count is not None and step > count):
            raise self._no_step(step)
        return position if self.total is None else min(position, self.total)

    def _no_step(self, step: int) -> ConfigError:
        if self.step_count is None:
            return ConfigError(f"step {step} lies past position 2**62. Give an earlier one.")
        return ConfigError(
            f"there is no step {step}: this stream has {self.step_count}, numbered from 0. Give an "
            "earlier one, or raise epochs."
        )

    def locate(self, step: int) -> Located:
        """The rows of a step's global batch, without any padding."""
        start = self.position_of(step)
        if step == self.step_count:
            raise self._no_step(step)
        size = self.steps.size_at(start)
        size = size if self.total is None else min(size, self.total - start)
        return self.order.locate(
            self.order.positions_of(np.array([start]), size, np.arange(size))[0]
        )

    def describe(self, step: int) -> list[dict[str, Any]]:
        where = self.locate(step)
        rows = [
            {"position": position, "part": self.parts[part].name, "epoch": epoch, "index": index}
            for position, part, epoch, index in zip(*(each.tolist() for each in where))
        ]
        for part, own in rows_by_value(where.parts):
            for row, records in zip(own, self.parts[part].reader.origins(where.indices[own])):
                rows[row]["records"] = records
        return rows

    def parts_at(self, position: int) -> dict[str | None, dict[str, float]]:
        return {
            part.name: {"examples": count, "epochs": count / len(part.reader)}
            for part, count in zip(self.parts, self.stages.counts(position).tolist())
        }

    def parts_that_meet(self, position: int) -> list[list[int]]:
        """Groups of parts whose examples must be alike, if batches go on from `position`."""
        steps, groups = Steps(self.steps.sizes, position), list[set[int]]()
        stops = [*self.stages.starts[1:], None]
        before: set[int] = set()
        for start, stop, active in zip(self.stages.starts, stops, self.stages.active):
            if stop is not None and stop <= position:
                continue
            joined = set(active.tolist())
            if start > position and steps.start_of_batch(start) != start:
                joined |= before
            apart = [group for group in groups if group.isdisjoint(joined)]
            before = joined.union(*(group for group in groups if group not in apart))
            groups = [*apart, before]
        return [sorted(group) for group in groups]
