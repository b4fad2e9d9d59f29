"""A loader's whole stream, as a pure function of its configuration. It needs no mesh."""

import copy
import dataclasses
import functools
import os
from typing import Any, Self

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, StateError, suggest
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.identity import MIXED_TOKENIZERS
from hostglobal.io.storage.listing import shown
from hostglobal.loader.mix import Size, options_of
from hostglobal.loader.mix_checks import REPEATED_DOCUMENTS, check_parts, warn_of_drift
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.mix import Stages
from hostglobal.loader.order.positions import Located
from hostglobal.loader.order.schedule import LAST_START, Steps
from hostglobal.loader.parts import Shuffle, open_parts, order_of
from hostglobal.loader.resumption import AT_THE_START, Resumption

RANDOM_TRANSFORM = "random-transform"
ALLOW_NAMES = (MIXED_TOKENIZERS, REPEATED_DOCUMENTS, RANDOM_TRANSFORM, "changed-data:DIGEST")


class StreamSpec:
    """Its opened `parts`, their `order`, and its `total` of examples, or None if it is endless.

    It never changes. A state may select another order of the same parts, which `selecting` makes.
    """

    def __init__(
        self,
        source: Any,
        steps: Steps,
        shuffle: Shuffle,
        seed: int,
        epochs: int | None,
        remainder: str,
        *,
        allow: Any = None,
    ) -> None:
        self.allowed = arguments.allowed(allow, ALLOW_NAMES)
        self.seed = arguments.whole_number("seed", seed, least=0)
        if epochs is not None:
            epochs = arguments.whole_number("epochs", epochs, least=1)
        if not isinstance(shuffle, Blocks) and shuffle not in (True, False):
            raise ConfigError(f"shuffle must be True, False or hg.Blocks, but is {shuffle!r}.")
        self.shuffle = shuffle if isinstance(shuffle, Blocks) else bool(shuffle)
        self.steps = steps
        self.epochs = epochs
        self._remainder = remainder
        self.mix = mix = options_of(source)
        if mix is not None and epochs is not None and (epochs > 1 or not mix.max_epochs):
            raise _no_epochs(epochs)
        self.parts = open_parts(source, shuffle=self.shuffle, repeats=bool(mix) or epochs != 1)
        self.part_sizes = {part.name: Size.of(part.dataset) for part in self.parts}
        self.weights = None if mix is None else mix.weights(self.part_sizes)
        if mix is not None:
            check_parts([part for part in self.parts if part.name in mix.first_read], self.allowed)

        self.resumption = AT_THE_START
        self._lay_out()
        if epochs is not None and mix is not None and self.total is None:
            raise _no_epochs(epochs)
        if mix is not None and not mix.exact:
            warn_of_drift(self.parts, self.stages)

    def _lay_out(self) -> None:
        """Sets `stages`, `total` and `order`: all that `selecting` may change."""
        names = list(self.part_sizes)
        self.total: int | None = None
        if self.mix is not None:
            self.stages = self.mix.stages(self.part_sizes, self.resumption)
            self.total = self.stages.end
        else:
            self.stages = Stages(1, {0: {0: 1}}, origin=self.resumption.origin(names))
            length = self.part_sizes[None].examples
            if self.epochs is not None and length is not None:
                self.total = self.resumption.limit(None, self.epochs * length, length)

        first_epochs = self.resumption.first_epochs(names)
        self.order = order_of(
            self.parts, self.stages, first_epochs, shuffle=self.shuffle, seed=self.seed
        )

    def selecting(self, resumption: Resumption, exact: bool | None = None) -> Self:
        """The stream of the same parts from that resumption on, perhaps with another `exact`."""
        mix = self.mix
        if mix is not None and exact is not None and exact != mix.exact:
            mix = dataclasses.replace(mix, exact=exact)
        if mix is self.mix and resumption == self.resumption:
            return self
        selected = copy.copy(self)
        selected.mix = mix
        selected.resumption = resumption
        vars(selected).pop("step_count", None)
        selected._lay_out()
        return selected

    @property
    def end_setting(self) -> str:
        """The argument to raise for a longer stream."""
        return "epochs" if self.mix is None else "max_epochs"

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
        step = arguments.whole_number("step", step, least=0)
        count = self.step_count
        position = self.steps.position_of(step)
        if position > LAST_START or (count is not None and step > count):
            raise self._no_step(step)
        first_step = self.steps.steps_before(self.resumption.position)
        if step < first_step:
            raise ConfigError(
                f"step {step} had the data from before a change, which this loader lacks. Give "
                f"step {first_step} or a later one, or restore a state from before the change."
            )
        return position if self.total is None else min(position, self.total)

    def _no_step(self, step: int) -> ConfigError:
        if self.step_count is None:
            return ConfigError(f"step {step} lies past position 2**62. Give an earlier one.")
        return ConfigError(
            f"there is no step {step}: this stream has {self.step_count}, numbered from 0. Give an "
            f"earlier one, or raise {self.end_setting}."
        )

    def locate(self, step: int) -> Located:
        """The rows of a step's global batch, without any padding."""
        start = self.position_of(step)
        if step == self.step_count:
            raise self._no_step(step)
        size = self.real_rows(start)
        return self.order.locate(
            self.order.positions_of(np.array([start]), size, np.arange(size))[0]
        )

    def real_rows(self, start: int) -> int:
        size = self.steps.size_at(start)
        return size if self.total is None else min(size, self.total - start)

    def length_at(self, start: int) -> int | None:
        """That of the first `Pad` in the batch at `start`, unless its rows decide that."""
        return None

    def shapes(self) -> list[tuple[int, int | None]]:
        """The rows that a batch may have, each with its `length_at`."""
        return [(size, None) for size in dict.fromkeys(self.steps.sizes.values())]

    def budget_at(self, position: int) -> dict[str, Any] | None:
        """What a state has of a `Budget`."""
        return None

    def counts(self, position: int) -> np.ndarray:
        """How many examples each part has given before `position`."""
        return self.stages.counts(position)

    def describe(self, step: int) -> list[dict[str, Any]]:
        where = self.locate(step)
        rows = [
            {"position": position, "part": self.parts[part].name, "epoch": epoch, "index": index}
            for position, part, epoch, index in zip(*(each.tolist() for each in where))
        ]
        for part, own in rows_by_value(where.parts):
            for row, records in zip(own, self.parts[part].dataset.origins(where.indices[own])):
                rows[row]["records"] = records
        return rows

    def find(self, file: Any, record: int, steps: int) -> list[dict[str, int]]:
        """The step and row of each example that is made from a record, in the first `steps`."""
        file = shown(file) if isinstance(file, str | os.PathLike) else file
        record = arguments.whole_number("record", record, least=0)
        indices = [part.dataset.indices_of(file, record) for part in self.parts]
        if not any(map(len, indices)):
            datasets = [part.dataset for part in self.parts]
            known = dict.fromkeys(shard.file for each in datasets for shard in each.shards)
            known |= dict.fromkeys(file.name for each in datasets for file in each.storage.files)
            if file not in known:
                raise ConfigError(
                    f"this loader reads no file {file!r}. Give its path or its URL, or None "
                    f"for a source without files. {suggest(file, known)}"
                )
        found = [x for part, own in enumerate(indices) for x in self.find_indices(part, own, steps)]
        return sorted(found, key=lambda each: (each["step"], each["row"]))

    def find_indices(self, part: int, indices: np.ndarray, steps: int) -> list[dict[str, int]]:
        """Where the part of that number gives these indices, in the first `steps`; in order."""
        stop = self.steps.position_of(arguments.whole_number("steps", steps, least=0))
        stop = min(stop, LAST_START if (end := self.end_from(0)) is None else end)
        if not len(indices):
            return []
        positions = self.order.find(part, np.unique(np.asarray(indices, np.int64)), stop)
        numbers = np.array([self.steps.step_at(position) for position in positions.tolist()])
        found = []
        for step, own in rows_by_value(numbers):
            start = self.steps.position_of(step)
            rows = self.order.rows_of(start, self.real_rows(start), positions[own])
            found += [{"step": step, "row": row} for row in sorted(rows.tolist())]
        return found

    def parts_at(self, position: int) -> dict[str | None, dict[str, float]]:
        """Each part's figures before `position`, as `stats.parts` has them."""
        figures_by_part = {}
        for number, count in enumerate(self.counts(position).tolist()):
            name, dataset, _, label = self.parts[number]
            length = len(dataset)
            epoch = self.resumption.new_epoch(name)
            epochs = epoch.epochs_used + (count - epoch.given_before) / length
            figures: dict[str, float] = {"examples": count, "epochs": epochs}

            # Counting tokens would take the length of every example so far, so this is the count
            # times the mean. That is exact for whole epochs of the present data.
            tokens = dataset.token_count
            if tokens is not None:
                figures["tokens"] = (2 * count * tokens + length) // (2 * length)
                had_other_data = self.resumption.counts.get(name, 0) > 0
                figures["tokens_are_estimated"] = had_other_data or not self._is_whole(
                    number, count
                )

            if number in self.stages.rests:
                figures["rests_at"] = self.stages.rests[number]
            if label is not None:
                figures["label"] = label
            figures_by_part[name] = figures
        return figures_by_part

    def _is_whole(self, part: int, count: int) -> bool:
        """Whether so many examples of a part are each of its examples equally often."""
        return count % len(self.parts[part].dataset) == 0


def _no_epochs(epochs: int) -> ConfigError:
    return ConfigError(
        f"epochs is {epochs}, but a Mix has no epochs of its own. Pass epochs=None, and to end it, "
        f"give the Mix max_epochs={epochs}."
    )
