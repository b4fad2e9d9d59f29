"""`StreamSpec`: a loader's whole stream, as a pure function of its configuration.

It needs no mesh and reads no example, so `explain` makes one too. It puts together three things:

- `stages`, which say whose turn each position is;
- `order`, which says which example of that part it is;
- `steps`, which cut the positions into batches.

Under a `Budget`, the subclass in budget.py replaces the last two. With a `Rolling`, the one in
rolling_spec.py puts off whatever needs a wave.
"""

import bisect
import copy
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, StateError, suggest
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import Origin, one_record
from hostglobal.data.identity import MIXED_TOKENIZERS
from hostglobal.io.storage.listing import shown
from hostglobal.loader.mix import Size, Sizes, as_mix
from hostglobal.loader.mix_checks import REPEATED_DOCUMENTS, check_parts, warn_of_drift
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.mix import Stages
from hostglobal.loader.order.positions import Located, Order
from hostglobal.loader.order.schedule import LAST_START, Steps
from hostglobal.loader.parts import Shuffle, open_parts, order_of
from hostglobal.loader.resumption import AT_THE_START, Resumption
from hostglobal.loader.steering.changes import MOST_WEIGHT_CHANGES, Fold, Steering, WholeWeights
from hostglobal.loader.steering.exclusions import RecordOfPart
from hostglobal.loader.steering.finding import FORGET_EXCLUSIONS, KEEP_EXCLUSIONS
from hostglobal.loader.steering.holders import Holders
from hostglobal.loader.weights import as_whole_numbers

RANDOM_TRANSFORM = "random-transform"
ALLOW_NAMES = (
    MIXED_TOKENIZERS,
    REPEATED_DOCUMENTS,
    RANDOM_TRANSFORM,
    "changed-data:DIGEST",
    f"{KEEP_EXCLUSIONS}:DIGEST",
    f"{FORGET_EXCLUSIONS}:DIGEST",
)

Figures = dict[str, float]  # of one part, as `stats.parts` has them


class StreamSpec:
    """Which example each row of each step has. The arguments are those of `Loader`.

    It never changes. A state may select another order of the same parts, which `selecting` makes.
    So may a change to the running loader, by way of `with_weights` or `with_steering`.

    Attributes:
      mix: What it reads. A bare source is a mix of one.
      parts: The mix's sources, opened.
      weights: Each stage's weights, as states and `explain` show them. A bare source shows none.
      total: Its number of examples, or None if it is endless.
      resumption: Where it begins, which is past position 0 only if the run's data has changed.
      holders: The files that its parts read.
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
        microbatches: int | None = None,
    ) -> None:
        self.microbatches = microbatches
        self.allowed = arguments.allowed(allow, ALLOW_NAMES)
        self.seed = arguments.whole_number("seed", seed, least=0)
        if epochs is not None:
            epochs = arguments.whole_number("epochs", epochs, least=1)
        if not isinstance(shuffle, Blocks) and shuffle not in (True, False):
            raise ConfigError(f"shuffle must be True, False or hg.Blocks, but is {shuffle!r}.")
        self.shuffle = shuffle if isinstance(shuffle, Blocks) else bool(shuffle)
        self.steps = steps
        self._remainder = remainder

        self.mix = as_mix(source, epochs)
        self.mix.check_epochs()
        self.parts = open_parts(self.mix, self.shuffle)
        self.part_sizes = {part.name: Size.of(part.dataset, self.mix.unit) for part in self.parts}
        self.holders = Holders(self.parts)
        self.weights = None if self.mix.is_bare else self.mix.weights(self.part_sizes)
        check_parts([part for part in self.parts if part.name in self.mix.first_read], self.allowed)

        self.resumption = AT_THE_START
        self._lay_out()
        if not self.mix.exact:
            warn_of_drift(self.parts, self.stages)

    def _lay_out(self) -> None:
        """Sets `stages`, `total` and `order`: all that `selecting` may change."""
        self.stages, self.total, self.order = self._layout_for(self.part_sizes)

    def _layout_for(self, sizes: Sizes) -> tuple[Stages, int | None, Order]:
        stages = self.mix.stages(sizes, self.resumption)
        total = self.mix.end(stages, sizes, self.resumption)
        first_epochs = self.resumption.first_epochs(list(sizes))
        order = order_of(self.parts, stages, first_epochs, shuffle=self.shuffle, seed=self.seed)
        return stages, total, order

    def selecting(self, resumption: Resumption, exact: bool, steering: Steering) -> Self:
        """The stream of the same parts from that resumption on, with that `exact` and steering."""
        is_the_same = exact == self.mix.exact and resumption == self.resumption
        if is_the_same and steering is self.steering:
            return self
        selected = self._with_options(exact=exact, steering=steering)
        selected.resumption = resumption
        selected._lay_out()
        return selected

    def _with_options(self, **changes: Any) -> Self:
        """A copy whose mix has other options. It is still laid out as this one is."""
        changed = copy.copy(self)
        changed.mix = dataclasses.replace(self.mix, **changes)
        vars(changed).pop("step_count", None)  # the copy has this stream's cached value
        return changed

    def rewound(self) -> Self:
        """The stream for `reset`. If its past cannot be repeated, it is a new run of its parts."""
        steering = self.steering
        if self.first_position or self.misplaced_change(steering, 0):
            steering = steering.only_exclusions()
        return self.selecting(AT_THE_START, self.mix.exact, steering.reading_from(0))

    def misplaced_change(self, steering: Steering, start: int) -> str | None:
        """What to tell the user, if a run from `start` would meet a change inside a batch."""
        marks = [mark for skip in steering.skips for mark in skip]
        marks += [call.at for call in steering.exclusions.calls]
        for position in (mark.position for mark in marks if mark.position > start):
            is_inside = Steps(self.steps.sizes, start).start_of_batch(position) != position
            if is_inside and position != self.total:
                return (
                    f"the run has a skip or an exclusion at position {position}, where no batch "
                    "begins now. Keep the batch size that it had, up to there."
                )
        return None

    # Changes to the running loader.

    @property
    def steering(self) -> Steering:
        return self.mix.steering

    @property
    def first_position(self) -> int:
        """The earliest position whose example it still knows."""
        fold = self.steering.fold
        return self.resumption.position if fold is None else fold.position

    def weights_at(self, position: int) -> Mapping[str, Any]:
        """The positive weights that are in force at a position of a mix, by name."""
        assert self.weights is not None
        written_start = max(start for start in self.weights if start <= position)
        changes = self.steering.weights
        earlier = bisect.bisect_right(changes, position, key=lambda change: change.position)
        if earlier and changes[earlier - 1].position >= written_start:
            return changes[earlier - 1].weights
        return self.weights[written_start]

    def with_steering(self, steering: Steering) -> Self:
        """The stream under another record of changes."""
        steered = self._with_options(steering=steering)
        if steering.weights != self.steering.weights:
            steered._lay_out_again()
        return steered

    def _lay_out_again(self) -> None:
        """As `_lay_out`, where the parts' own orders stay as they are."""
        self._lay_out()

    def with_weights(self, position: int, weights: WholeWeights) -> Self:
        """The stream after a call of `set_weights` at a position."""
        steering = self.steering.without_weights_from(position)

        # Weights that are in force anyway begin no stage, just as in a written schedule.
        in_force = self._with_options(steering=steering).weights_at(position)
        in_force_as_whole = dict(zip(in_force, as_whole_numbers(in_force)))
        if in_force_as_whole == weights and (not position or position > self.first_position):
            return self.with_steering(steering)

        steering = steering.with_weights(position, weights)
        first_origin = self.stages.origin
        if len(steering.weights) > MOST_WEIGHT_CHANGES:
            first_origin = self.stages.origin_at(steering.weights[1].position)
            fold = Fold.of(first_origin, list(self.part_sizes))
            steering = steering.folded(fold, self.counts_by_name)

        # Only the turns from here on are laid out.
        steered = self._with_options(steering=steering)
        sizes = steered._sizes_for_turns()
        stages = steered.mix.stages(sizes, self.resumption, self.stages.origin_at(position))
        stages.take_past_of(self.stages, first_origin)
        steered.stages = stages
        steered.total = steered.mix.end(stages, sizes, self.resumption)
        steered.order = self.order.with_stages(stages)
        return steered

    def _sizes_for_turns(self) -> Sizes:
        return self.part_sizes

    # Where it ends.

    def end_from(self, position: int) -> int | None:
        """Where a loader that goes on from `position` stops, or None if it never does."""
        if self.total is None or self._remainder != "drop":
            return self.total
        return Steps(self.steps.sizes, position).start_of_batch(self.total)

    def remainder_problem(self, position: int) -> str | None:
        """What to tell the user, if going on from `position` ends in a forbidden short batch."""
        if self.total is None or self._remainder != "error":
            return None
        last_start = Steps(self.steps.sizes, position).start_of_batch(self.total)
        if last_start == self.total:
            return None
        return (
            f"{self.total - position} examples leave {self.total - last_start} over in batches of "
            f'{self.steps.size_at(last_start)}. Set remainder to "drop" to lose them, or to "pad" '
            "to keep them (in code, together with with_valid=True)."
        )

    @functools.cached_property
    def step_count(self) -> int | None:
        """Its number of steps, or None if it is endless."""
        end = self.end_from(0)
        return None if end is None else self.steps.steps_before(end)

    # Steps and positions.

    def check_has_step_at(self, position: int) -> None:
        """Refuses a position inside a batch, as a state that had other batch sizes may give."""
        if position != self.total and self.steps.start_of_batch(position) != position:
            raise StateError(
                f"this loader was restored to position {position} or an earlier one, and no step "
                f"begins there under batch_size={self.steps.sizes}, so its steps have no numbers. "
                "Write the sizes that the run has had, each from the position where it began, as "
                f"in batch_size={self.steps.through(position)}. A state has no sizes, so the first "
                "there is a guess: put the real one, or the steps get other numbers than they had."
            )

    def step_at(self, position: int) -> int:
        """The number of the step that begins at `position`."""
        self.check_has_step_at(position)
        return self.steps.steps_before(position)

    def position_of(self, step: int) -> int:
        """Where a step begins. The one after the last is the end of the stream."""
        if np.shape(step) == () and hasattr(step, "dtype"):  # as a train state has it
            step = np.asarray(step).item()
        step = arguments.whole_number("step", step, least=0)

        position = self.steps.position_of(step)
        is_past_the_end = self.step_count is not None and step > self.step_count
        if is_past_the_end or position > LAST_START:
            raise self._no_step(step)
        first_step = self.steps.steps_before(self.resumption.position)
        if step < first_step:
            raise ConfigError(
                f"step {step} had the data from before a change, which this loader lacks. Give "
                f"step {first_step} or a later one, or restore a state from before the change."
            )
        if position < self.first_position:
            raise ConfigError(
                f"step {step} is older than the last {MOST_WEIGHT_CHANGES:,} calls of set_weights, "
                f"which are all that a loader keeps. Give step "
                f"{self.steps.steps_before(self.first_position)} or a later one, or restore a "
                "state from that time."
            )
        return position if self.total is None else min(position, self.total)

    def _no_step(self, step: int) -> ConfigError:
        if self.step_count is None:
            return ConfigError(f"step {step} lies past position 2**62. Give an earlier one.")
        return ConfigError(
            f"there is no step {step}: this stream has {self.step_count}, numbered from 0. Give an "
            f"earlier one, or raise {self.mix.end_setting}."
        )

    # What a batch is like.

    def real_rows(self, start: int) -> int:
        """The rows that have examples, in the batch that begins at the position `start`."""
        size = self.steps.size_at(start)
        return size if self.total is None else min(size, self.total - start)

    def length_at(self, start: int) -> int | None:
        """The length of the first `Pad` in the batch at `start`, or None if its rows decide it."""
        return None

    def shapes(self) -> list[tuple[int, int | None]]:
        """Each number of rows that a batch may have, with its `length_at`."""
        return [(size, None) for size in dict.fromkeys(self.steps.sizes.values())]

    def budget_at(self, position: int) -> dict[str, Any] | None:
        """What a state at `position` has of the stream's `Budget`, if there is one."""
        return None

    def tokenizer_of(self, part: int) -> Any:
        """The tokenizer that made a part's tokens, or None if that is not known."""
        return self.parts[part].dataset.identity.tokenizer

    def has_open_waves(self, start: int, stop: int) -> bool:
        """Whether the positions from `start` up to `stop` can be read without building a wave."""
        return True

    def first_indices(self, position: int) -> np.ndarray:
        """For each part, the index of some example that a loader at `position` can read at once."""
        return np.zeros(len(self.parts), np.int64)

    # From steps to records, and back.

    def positions_of(self, starts: np.ndarray, real_rows: int, rows: np.ndarray) -> np.ndarray:
        """As `Order.positions_of`, for ascending rows. Each micro-batch is ordered by itself."""
        size = self.steps.size_at(int(starts[0]))
        if self.microbatches is None or size % self.microbatches:  # as an earlier size may not
            return self.order.positions_of(starts, real_rows, rows)

        size_of_one = size // self.microbatches
        pieces = []
        for number, in_one in rows_by_value(rows // size_of_one):
            offset = number * size_of_one
            real_in_one = min(size_of_one, real_rows - offset)
            pieces.append(
                self.order.positions_of(starts + offset, real_in_one, rows[in_one] - offset)
            )
        return np.concatenate(pieces, axis=1)

    def locate(self, step: int) -> Located:
        """The examples of a step's global batch, row by row, without any padding."""
        start = self.position_of(step)
        if step == self.step_count:
            raise self._no_step(step)
        size = self.real_rows(start)
        (positions,) = self.positions_of(np.array([start]), size, np.arange(size))
        return self.order.locate(positions)

    def describe(self, step: int) -> list[dict[str, Any]]:
        """Where each row of a step comes from, as `Loader.describe` gives it."""
        where = self.locate(step)
        columns = [column.tolist() for column in where]
        descriptions = [
            {"position": position, "part": self.parts[part].name, "epoch": epoch, "index": index}
            for position, part, epoch, index in zip(*columns)
        ]
        for part, rows in rows_by_value(where.parts):
            origins = self.parts[part].dataset.origins(where.indices[rows])
            for row, records in zip(rows, origins):
                descriptions[row]["records"] = records

        for description in descriptions:
            records = description["records"]
            for place, record in enumerate(records):
                if record["file"] is None and not self.mix.is_bare:
                    records[place] = RecordOfPart(record)
                    records[place].part = description["part"]
            for place in self._excluded_in(records, description["part"], description["position"]):
                records[place]["excluded"] = True
        return descriptions

    def _excluded_in(self, records: list[Origin], name: str | None, position: int) -> list[int]:
        return self.steering.exclusions.in_force(records, name, position)

    def find(self, file: Any, record: int, steps: int) -> list[dict[str, int]]:
        """The step and row of each example that is made from a record, in the first `steps`."""
        if isinstance(file, str | os.PathLike):
            file = shown(file)
        record = arguments.whole_number("record", record, least=0)
        by_part = [self._find_in_part(part, file, record, steps) for part in range(len(self.parts))]
        if all(matches is None for matches in by_part):
            self._check_reads(file)

        matches = [match for matches in by_part for match in matches or ()]
        return sorted(matches, key=lambda match: (match["step"], match["row"]))

    def _find_in_part(
        self, part: int, file: Any, record: int, steps: int
    ) -> list[dict[str, int]] | None:
        """As `find`, for one part. It gives None if that part is not seen to have the record."""
        stop = self._position_after(steps)
        indices = self.parts[part].dataset.indices_of(one_record(file, record))
        if not len(indices):
            return None
        positions = self.order.find(part, np.unique(np.asarray(indices, np.int64)), stop)
        return self._steps_and_rows(self._as_trained_on(part, file, record, positions))

    def _as_trained_on(
        self, part: int, file: Any, record: int, positions: np.ndarray
    ) -> np.ndarray:
        """Those of a record's positions that were not skipped, and at which nothing excluded it."""
        steering = self.steering
        if steering.is_empty:
            return positions
        is_kept = np.array([steering.skip_at(at) is None for at in positions.tolist()], bool)

        # A row that is not packed is lost with any one of its records.
        name, dataset = self.parts[part][:2]
        if steering.exclusions.calls and len(positions):
            all_origins = dataset.origins(self.order.locate(positions).indices)
            for row, (position, origins) in enumerate(zip(positions.tolist(), all_origins)):
                if dataset.row_layout is not None:
                    origins = [{"file": file, "record": record}]
                is_kept[row] &= not self._excluded_in(origins, name, position)
        return np.asarray(positions[is_kept])

    def _check_reads(self, file: Any) -> None:
        """Refuses the name of a file that no part draws on."""
        datasets = [part.dataset for part in self.parts]
        names = dict.fromkeys(shard.file for dataset in datasets for shard in dataset.shards)
        for dataset in datasets:
            names |= dict.fromkeys(stored.name for stored in dataset.storage.files)
        if file not in names:
            raise ConfigError(
                f"this loader reads no file {file!r}. Give its path or its URL, or None for a "
                f"source without files. {suggest(file, names)}"
            )

    def _position_after(self, steps: int) -> int:
        """Where the first `steps` end, or the stream does if it has fewer."""
        stop = self.steps.position_of(arguments.whole_number("steps", steps, least=0))
        end = self.end_from(0)
        return min(stop, LAST_START if end is None else end)

    def _steps_and_rows(self, positions: np.ndarray) -> list[dict[str, int]]:
        """The step and the row that have each of these positions."""
        step_of_each = np.array([self.steps.step_at(position) for position in positions.tolist()])
        matches = []
        for step, in_step in rows_by_value(step_of_each):
            start = self.steps.position_of(step)
            size = self.real_rows(start)
            (position_by_row,) = self.positions_of(np.array([start]), size, np.arange(size))
            rows = np.flatnonzero(np.isin(position_by_row, positions[in_step]))
            matches += [{"step": step, "row": row} for row in rows.tolist()]
        return matches

    # How much each part has given.

    def counts(self, position: int) -> np.ndarray:
        """How many examples each part has given before `position`."""
        return self.stages.counts(position)

    def counts_by_name(self, position: int) -> dict[str | None, int]:
        return dict(zip(self.part_sizes, self.counts(position).tolist()))

    def rest_positions(self) -> Mapping[int, int]:
        """For each part that reaches its cap, the position after its last example."""
        return self.stages.exhausted_at

    def parts_at(self, position: int) -> dict[str | None, Figures]:
        """Each part's figures before `position`, by its name."""
        return {
            self.parts[number].name: self._figures(number, count)
            for number, count in enumerate(self.counts(position).tolist())
        }

    def _figures(self, number: int, count: int) -> Figures:
        """The figures of a part that has given `count` examples."""
        part = self.parts[number]
        length = len(part.dataset)
        new_epoch = self.resumption.new_epoch(part.name)
        epochs = new_epoch.epochs_used + (count - new_epoch.given_before) / length
        figures: Figures = {"examples": count, "epochs": epochs}

        # Counting tokens would take the length of every example so far, so this is the count times
        # the mean, rounded. That is exact for whole epochs of the present data.
        tokens = part.dataset.token_count
        if tokens is not None:
            figures["tokens"] = (2 * count * tokens + length) // (2 * length)
            had_other_data = self.resumption.counts.get(part.name, 0) > 0
            figures["tokens_are_estimated"] = had_other_data or not self._is_whole(number, count)

        rest_positions = self.rest_positions()
        if number in rest_positions:
            figures["rests_at"] = rest_positions[number]
        if part.label is not None:
            figures["label"] = part.label
        return figures

    def _is_whole(self, part: int, count: int) -> bool:
        """Whether so many examples of a part are each of its examples equally often."""
        return count % len(self.parts[part].dataset) == 0
