"""Reads a loader's state, and works out the stream with which the run goes on.

A state fits if the stream before its position is unchanged. What differs is of two kinds. Another
*setting*, such as the seed or a past stage, is always refused. Other *data* is refused with a
digest of the change, and `allow="changed-data:DIGEST"` goes on with it. If the change alters how
parts take turns, their counts are worked out from the state's sizes, and become a `Resumption`.

stage_history.py compares the stages, data_changes.py the data, and wave_changes.py that of a
`Rolling`. released_states.py has what is peculiar to states of version 1.
"""

import dataclasses
import sys
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from hostglobal.base.errors import ConfigError, StateError
from hostglobal.loader.budget import BudgetSpec
from hostglobal.loader.data_changes import DataChanges
from hostglobal.loader.mix import Size, Sizes, first_origin, name_part, steered_stages
from hostglobal.loader.mix_checks import warn_of_drift
from hostglobal.loader.order.mix import Stages
from hostglobal.loader.released_states import differences_from_one_stage
from hostglobal.loader.resumption import AT_THE_START, NewEpoch, Resumption
from hostglobal.loader.rolling.timeline import History
from hostglobal.loader.rolling.waves import Waves, is_from_a_wave
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.stage_history import TO_ADD_A_STAGE, StageHistory
from hostglobal.loader.state import NEWEST_VERSION, StreamIdentity, caps_before
from hostglobal.loader.steering import saved as saved_steering
from hostglobal.loader.steering.changes import NO_STEERING, Steering
from hostglobal.loader.steering.finding import PartChanges
from hostglobal.loader.wave_changes import SavedWaves
from hostglobal.loader.weights import Weights
from hostglobal.stream.state_checks import check_state, count_in

_MOST_DIFFERENCES = 4
_BUDGET_ADVICE = " A state needs the same Budget and lengths."
_TO_REPEAT_NOTHING = (
    " To repeat nothing, keep the files and filters as they were. Drop records with loader.exclude."
)
_TO_ADD_FILES = " Add new files as another part, in a stage at position {}."


def restored(state: Any, spec: StreamSpec, identity: StreamIdentity) -> tuple[int, StreamSpec]:
    """The position in a saved state, and the order of `spec`'s parts that the state selects.

    Raises:
      StateError: The state is damaged, or is not of this stream.
    """
    version = check_state(state, ("position", "fingerprint"), NEWEST_VERSION, "Loader")
    position = count_in(state, "position")
    try:
        saved = _SavedRun(state["fingerprint"], version, position, spec, identity)
        selected = saved.stream_from_here()
    except (LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        if is_from_a_wave(error):
            raise
        if isinstance(error, ConfigError):
            raise StateError(f"this state cannot go on in this loader: {error}") from None
        # A state is the user's JSON, so any of its values may be absent or of any type.
        raise StateError(
            f"this state is damaged: {state!r:.300}. Pass what get_state gave."
        ) from None

    if selected.total is not None and position > selected.total:
        raise StateError(
            f"this state is at position {position}, but the stream ends at {selected.total}. "
            f"Raise {selected.mix.end_setting}."
        )
    problem = selected.remainder_problem(position)
    if problem:
        raise StateError(problem)

    identity.warn_if_unknown()
    if spec.mix.exact and not selected.mix.exact:
        warn_of_drift(selected.parts, selected.stages)
    return position, selected


class _SavedRun:
    """A state's fingerprint, beside the loader that is to go on from it."""

    def __init__(
        self,
        saved: Mapping[str, Any],
        version: int,
        position: int,
        spec: StreamSpec,
        identity: StreamIdentity,
    ) -> None:
        self._saved = saved
        self._version = version
        self._position = position
        self._spec = spec
        self._identity = identity

        # Before version 3, every mix counted examples, and rounded each stage anew.
        self._unit = saved.get("unit", "examples")
        self._exact = saved.get("exact", False)
        self._resumption = AT_THE_START
        if "resumed" in saved:
            self._resumption = Resumption.from_json(saved["resumed"])
        if not isinstance(self._exact, bool) or self._resumption.position > position:
            raise ValueError("no loader saves this")
        self._parts = {} if version == 1 else {part["name"]: part for part in saved["parts"]}
        self._saved_waves = {
            name: SavedWaves(part["waves"]) for name, part in self._parts.items() if "waves" in part
        }
        # The parts that were a `Rolling` and still are, and those of them whose data has changed.
        self._waves = {
            part.name: part.dataset
            for part in spec.parts
            if isinstance(part.dataset, Waves) and part.name in self._saved_waves
        }
        self._with_other_waves: set[str | None] = set()

    def stream_from_here(self) -> StreamSpec:
        """The stream with which the run goes on. It raises if the state does not fit."""
        changes = self._data_changes()
        self._check_settings(changes)
        self._compare_waves(changes)  # only now, since it builds some
        reader = self._reader_of_steering(changes)
        if changes.sentences and changes.allow_name not in self._spec.allowed:
            # One error names all that must be allowed, since each restart of a job is costly.
            advice = self._advice_on_data(changes)
            if reader is not None and reader.files.settled(self._spec.allowed) is None:
                advice += f" {reader.files.refusal()}"
            raise _another_stream(changes.sentences, advice)

        steering = NO_STEERING if reader is None else self._steering(reader)
        histories = {name: self._saved_waves[name].history for name in self._waves}
        if changes.alters_turns or self._with_other_waves:
            resumption, steering, new_histories = self._resumption_here(steering)
            selected = self._selecting(resumption, steering, histories | new_histories)
        else:
            selected = self._selecting(self._resumption, steering, histories)
            self._check_limits(selected)
        if isinstance(selected, RollingSpec) and self._position:
            self._open_waves(selected)
        return selected

    def _reader_of_steering(self, changes: DataChanges) -> saved_steering.Reader | None:
        if "steered" not in self._saved:
            return None
        names = list(self._spec.part_sizes)
        changed = changes.parts | self._with_other_waves
        alike = (self._parts.keys() & names) - changed
        parts = PartChanges(
            unchanged=alike - self._waves.keys(),
            changed=changed,
            alike_in_sizes=alike & self._waves.keys(),
        )
        return saved_steering.Reader(self._saved["steered"], names, self._spec.holders, parts)

    def _steering(self, reader: saved_steering.Reader) -> Steering:
        """The changes that were made to the running loader."""
        spec = self._spec
        found = reader.files.settled(spec.allowed)
        if found is None:
            raise StateError(f"this state cannot go on in this loader. {reader.files.refusal()}")
        steering = reader.read(found)

        fold = steering.fold
        if fold is not None and not steering.weights[0].position == fold.position <= self._position:
            raise ValueError("a fold lies at the first change that is kept, in the past")
        if steering.weights and (spec.mix.is_bare or isinstance(spec, BudgetSpec)):
            raise ConfigError(
                "its run has had calls of set_weights, which need a Mix and no Budget."
            )

        # After a seek back, a state has changes that are yet to come. They lie between its batches.
        problem = spec.misplaced_change(steering, self._position)
        if problem:
            raise ConfigError(problem)
        return steering

    def _selecting(
        self, resumption: Resumption, steering: Steering, histories: Mapping[str | None, History]
    ) -> StreamSpec:
        if isinstance(self._spec, RollingSpec):
            return self._spec.selecting(resumption, self._exact, steering, histories)
        return self._spec.selecting(resumption, self._exact, steering)

    def _open_waves(self, selected: RollingSpec) -> None:
        """Opens the present waves, once they are known to be the ones that the state says."""
        counts = selected.counts(self._position).tolist()
        for part, timeline in selected.timelines.items():
            name = selected.parts[part].name
            if name in self._waves and name not in self._with_other_waves:
                self._saved_waves[name].check_is_at(timeline, counts[part])
        selected.open_present_waves(self._position)

    # What differs.

    def _data_changes(self) -> DataChanges:
        """How the data differs, in the parts that both the state and the loader have."""
        changes = DataChanges()
        if self._version == 1:
            changes.compare_version_1(self._saved, self._spec)
        for part in self._spec.parts:
            if part.name in self._parts and part.name not in self._waves:
                now = self._identity.descriptions[part.name]
                changes.compare_part(part, self._parts[part.name], now)
                changes.alters_turns |= self._has_changed_its_kind(part.name)
        if self._has_lost_its_tokens():
            changes.add_lost_tokens()
        changes.compare_buckets(self._saved.get("budget"), self._spec)
        return changes

    def _has_changed_its_kind(self, name: str | None) -> bool:
        """Whether a part has become a `Rolling`, or has ceased to be one."""
        return (name in self._saved_waves) != (name in self._spec.mix.rolling_names)

    def _compare_waves(self, changes: DataChanges) -> None:
        # All parts start on their present waves before any is waited for.
        started = [self._saved_waves[name].request(waves) for name, waves in self._waves.items()]
        for name, waves in self._waves.items():
            saved = self._saved_waves[name]
            of_part = saved.changes(waves, name_part(name), with_sample=self._identity.has_samples)
            changes.add_waves(of_part)
            if of_part or saved.has_an_allowed_length(waves, self._spec.allowed):
                self._with_other_waves.add(name)
        del started

    def _has_lost_its_tokens(self) -> bool:
        """Whether the run weighed by tokens, which a part no longer knows; so now it cannot."""
        sizes = self._spec.part_sizes
        if self._unit == "examples" or not self._parts.keys() <= sizes.keys():
            return False
        with_counts = self._parts.keys() - set(self._spec.mix.rolling_names)
        return any(sizes[name].tokens is None for name in with_counts)

    def _check_settings(self, changes: DataChanges) -> None:
        """Refuses whatever is different, other than the data."""
        then = dict(self._saved) | {"unit": self._unit}
        now = self._identity.order | {"unit": self._spec.mix.unit}
        subjects = {"seed": "the seed", "shuffle": "shuffle"}
        if not self._has_lost_its_tokens():
            subjects["unit"] = "the mix's unit"
        differences = [
            f"{subject} was {then.get(key)!r} and is now {now[key]!r}"
            for key, subject in subjects.items()
            if then.get(key) != now[key]
        ]

        for name, waves in self._waves.items():
            differences += self._saved_waves[name].differences_in_settings(waves, name_part(name))

        in_stages, advice = self._differences_in_stages()
        differences += in_stages
        if not differences:
            differences = self._differences_in_budget()
            advice = _BUDGET_ADVICE
        if differences:
            raise _another_stream(differences + changes.sentences, advice)

    def _differences_in_stages(self) -> tuple[list[str], str]:
        """How the stages that have begun differ, and the advice for that."""
        if self._version == 1:
            return differences_from_one_stage(self._saved, self._position, self._spec)
        stages = self._saved["stages"]
        if self._has_lost_its_tokens() and all("weights" in stage for stage in stages):
            return [], ""  # the state has the whole past, and weights in another unit cannot match

        # A temperature's weights follow the sizes, so they are compared as they were.
        history = self._identity.history
        mix = self._spec.mix
        if mix.temperature is not None:
            history = StageHistory(mix.weights(self._earlier_sizes()))
        return history.differences(stages, self._position), history.advice(stages, self._position)

    def _differences_in_budget(self) -> list[str]:
        then = self._saved.get("budget")
        now = self._spec.budget_at(self._spec.resumption.position)
        if then is None:
            return [] if now is None else ["it was saved without a Budget"]
        if now is None:
            return ["it was saved with a Budget"]
        if then["rows"] != now["rows"]:
            return [f"the rows for each length were {then['rows']} and are now {now['rows']}"]
        return []

    def _advice_on_data(self, changes: DataChanges) -> str:
        advice = changes.advice(self._version)
        if changes.alters_turns:
            advice += _TO_REPEAT_NOTHING
            if not self._spec.mix.is_bare:
                advice += _TO_ADD_FILES.format(self._position)
        if self._version == 1 and not self._spec.mix.is_bare:
            # Such a state has one digest for both, so it is for the user to know which has changed.
            stage_advice = TO_ADD_A_STAGE.format(self._position)
            return f" Either the weights or the data have changed.{stage_advice}{advice}"
        return advice

    def _check_limits(self, selected: StreamSpec) -> None:
        """Refuses epochs that would have ended some part or bucket elsewhere."""
        budget = selected.budget_at(self._position)
        if budget is not None and list(self._saved["budget"]["given"]) != budget["given"]:
            difference = "with other epochs or another remainder, a bucket has had its last batch"
            raise _another_stream([difference], _BUDGET_ADVICE)

        then = self._saved_caps()
        now = caps_before(selected, self._position)
        if then != now:
            raise _another_stream(
                _differences_in_caps(then, now, selected),
                " A part's max_epochs can change only until it has withheld an example.",
            )

    # The run as it was, and where that leaves each part.

    def _saved_caps(self) -> dict[str | None, int]:
        return {name: part["cap"] for name, part in self._parts.items() if "cap" in part}

    def _earlier_sizes(self) -> dict[str | None, Size]:
        """The parts' sizes as the state has them, and else as they are now."""
        sizes = dict(self._spec.part_sizes)
        if self._version == 1 and self._spec.mix.is_bare:
            return {None: Size(self._saved["length"], None)}
        for name in sizes.keys() & self._parts.keys():
            part = self._parts[name]
            sizes[name] = Size(part["length"], part.get("tokens", sizes[name].tokens))
            if name in self._saved_waves:
                sizes[name] = Size(None, None, self._saved_waves[name].history.mean_tokens)
        return sizes

    def _earlier_weights(self, sizes: Sizes) -> dict[int, Weights]:
        """The weights of the stages that have begun, given the parts' earlier sizes."""
        mix = self._spec.mix
        if self._version == 1:
            return {0: mix.written[0]}

        schedule = {}
        for stage in self._saved["stages"]:
            start = stage["start"]
            texts = stage.get("weights")
            if texts is None:  # the state has not written them out, but was found to match these
                schedule[start] = mix.weights(sizes)[start]
            else:
                schedule[start] = {name: Fraction(text) for name, text in texts.items()}
        return schedule

    def _earlier_stages(self, sizes: Sizes, steering: Steering) -> Stages:
        """The turns that the parts have taken. They hold only up to the state's position."""
        numbers = {name: number for number, name in enumerate(sizes)}
        caps = {numbers[name]: cap for name, cap in self._saved_caps().items()}
        past = [change for change in steering.weights if change.position < self._position]
        return steered_stages(
            self._earlier_weights(sizes),
            dataclasses.replace(steering, weights=tuple(past)),
            first_origin(steering, self._resumption, list(sizes)),
            unit=self._unit,
            sizes=sizes,
            caps=caps,
            exact=self._exact,
        )

    def _resumption_here(
        self, steering: Steering
    ) -> tuple[Resumption, Steering, dict[str | None, History]]:
        """Where the run goes on with changed data, its changes, and each new timeline of waves.

        Each part goes on from its count, or starts a new epoch if its length has changed.
        """
        histories = dict.fromkeys(self._with_other_waves, History())
        if not self._position:
            return AT_THE_START, steering, histories
        spec = self._spec
        sizes = self._earlier_sizes()
        stages = self._earlier_stages(sizes, steering)
        counts_so_far = stages.counts(self._position).tolist()

        counts = {}
        new_epochs = dict(self._resumption.new_epochs)
        exhausted_at = {}
        for number, (name, count) in enumerate(zip(sizes, counts_so_far)):
            if not count:
                continue
            counts[name] = count
            has_reached_its_cap = self._has_reached_its_cap(name, sizes[name], count)
            if has_reached_its_cap:
                exhausted_at[name] = stages.position_after(number, count)
            # Under a Budget, examples may now be in other buckets, each with an order of its own.
            has_another_length = sizes[name].examples != spec.part_sizes[name].examples
            if name in self._with_other_waves:
                restart = self._saved_waves[name].restart(self._waves[name], count)
                new_epochs[name], histories[name] = restart
            elif (
                has_another_length
                or isinstance(spec, BudgetSpec)
                or self._has_changed_its_kind(name)
            ):
                new_epochs[name] = self._new_epoch(name, sizes[name], count, has_reached_its_cap)

        step = 0
        if isinstance(spec, BudgetSpec):
            step = self._resumption.step + spec.steps_taken(self._saved["budget"]["given"])
        resumption = Resumption(
            self._position,
            counts=counts,
            new_epochs=new_epochs,
            exhausted_at=exhausted_at,
            step=step,
        )

        def counts_at(position: int) -> dict[str | None, int]:
            return dict(zip(sizes, stages.counts(position).tolist()))

        written_start = max(start for start in spec.mix.written if start <= self._position)
        return resumption, steering.resumed_at(self._position, counts_at, written_start), histories

    def _has_reached_its_cap(self, name: str | None, size: Size, count: int) -> bool:
        """Whether `count` examples use up the `max_epochs` of a part of this earlier size."""
        mix = self._spec.mix
        if name not in mix.max_epochs or size.examples is None:
            return False
        allowed = int(mix.max_epochs[name] * size.examples)
        return count >= self._resumption.limit(name, allowed, size.examples)

    def _new_epoch(self, name: str | None, size: Size, count: int, is_finished: bool) -> NewEpoch:
        """The epoch that follows `count` examples of a part of this earlier size."""
        if self._spec.part_sizes[name].examples is None:
            return NewEpoch(given_before=count)  # an infinite source has only its first epoch
        latest = self._resumption.new_epoch(name)
        whole_epochs, left_over = divmod(count - latest.given_before, size.examples or sys.maxsize)
        epochs_begun = whole_epochs + (1 if left_over else 0)

        # An epoch that is cut short uses up no limit, so that the new data is all read. But if the
        # limit itself cut it short, the part must not begin again.
        epochs_used = epochs_begun if is_finished else whole_epochs
        return NewEpoch(count, latest.number + epochs_begun, latest.epochs_used + epochs_used)


def _another_stream(differences: list[str], advice: str) -> StateError:
    return StateError(
        f"this state belongs to another stream: {'; '.join(differences[:_MOST_DIFFERENCES])}. Use "
        f"the source, seed and shuffle that it was saved with, or start anew without it.{advice}"
    )


def _differences_in_caps(
    then: Mapping[str | None, int], now: Mapping[str | None, int], spec: StreamSpec
) -> list[str]:
    """Says how the caps differ. `then` and `now` are those that have withheld an example."""
    changed = []
    for number, part in enumerate(spec.parts):
        cap = then.get(part.name)
        if cap is not None and cap != spec.stages.caps.get(number):
            length = len(part.dataset)
            allowed = cap - spec.resumption.limit(part.name, 0, length)
            changed.append(
                f"{name_part(part.name)} has rested since it gave {cap} examples, so its "
                f"max_epochs must stay {_epochs_for(allowed, length)}"
            )
    if changed:
        return changed

    too_low = [
        f"{name_part(name)} has given more than the {cap} examples that its max_epochs allows"
        for name, cap in now.items()
        if name not in then
    ]
    # Only the first of those is sure, since the stream is another from there on.
    return too_low[:1] or ["other parts had reached their max_epochs"]


def _epochs_for(examples: int, length: int) -> str:
    """A short `max_epochs` that allows exactly so many examples."""
    # Round the exact number up, to ever more decimals, until that adds no example.
    scale = 1
    while True:
        scaled = (examples * scale + length - 1) // length
        if scaled * length // scale == examples:
            return str(scaled if scale == 1 else scaled / scale)
        scale *= 10
