"""The calls that change a running loader: what each refuses, and how hosts compare them.

Each call works out the stream that it would lead to, and changes nothing until all hosts have met
and found that they made the same call. So a call that is refused, on any host, has no effect.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import (
    ConfigError,
    HostMismatchError,
    SourceError,
    host_table,
)
from hostglobal.loader.budget import BudgetSpec
from hostglobal.loader.host_rows import share_of_rows
from hostglobal.loader.mix import name_part
from hostglobal.loader.mix_checks import check_parts
from hostglobal.loader.order.positions import Located
from hostglobal.loader.parts import Part, check_memory
from hostglobal.loader.read import BatchReader
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.steering import contents, saved
from hostglobal.loader.steering.changes import Steering, WholeWeights
from hostglobal.loader.steering.cuts import Cuts
from hostglobal.loader.steering.exclusions import MOST_RECORDS, Exclusion, Holder, Mark
from hostglobal.loader.steering.holders import too_many_records
from hostglobal.loader.weights import checked_whole_weights
from hostglobal.stream.agreement.channel import Channel
from hostglobal.stream.agreement.meetings import Meetings
from hostglobal.stream.options import Options
from hostglobal.stream.rows import Rows

_MOST_CHARACTERS = 200  # of a call, in the error for hosts that differ


class Change(NamedTuple):
    """What a call leads to."""

    spec: StreamSpec
    position: int
    call: str  # in words, such as: skip(3)


class Steerer:
    """Makes the changes to one loader. Only the thread that takes its steps may use it."""

    def __init__(self, reader: BatchReader, rows: Rows, options: Options, channel: Channel) -> None:
        self._reader = reader
        self._rows = rows
        self._options = options
        self._channel = channel
        self._alike: set[str | None] = set()  # the names of parts that are known to stack together
        self._cuts = Cuts()

    def agree_on(self, spec: StreamSpec, position: int, make: Callable[[], Change]) -> Change:
        """Gives the change that `make` works out, once every host has the same; or all raise."""
        made: list[Change] = []

        def work() -> list[str]:
            spec.check_has_step_at(position)
            change = make()
            made.append(change)
            words = f"{change.call[:_MOST_CHARACTERS]} before step {spec.steps.step_at(position)}"
            return [words, digest_of([change.spec.steering.digest, change.position])]

        # Each call ends a run, whether or not it is refused, and so has keys of its own.
        options = self._options
        rounds = self._channel.rounds_after_run(options.timeout)
        meeting = Meetings(rounds, f"a change to {options.name!r}", options.timeout)
        try:
            meeting.hold(work, _check_calls_are_equal)
        finally:
            meeting.leave()

        (change,) = made
        return change

    # Each of these gives a `Change`, or raises.

    def set_weights(self, spec: StreamSpec, position: int, given: Any) -> Change:
        if spec.mix.is_bare:
            raise ConfigError(
                "set_weights needs a Mix, but this loader reads one source. A source that may need "
                "other parts later starts as a Mix of one."
            )
        if isinstance(spec, BudgetSpec):
            raise ConfigError(
                "set_weights cannot go with a Budget, whose buckets each have a mix of their own. "
                "Give batch_size a number of rows."
            )
        weights = checked_whole_weights(spec.part_sizes, given)
        _check_some_part_can_give(spec, position, weights)

        steered = spec.with_weights(position, weights)
        problem = steered.remainder_problem(position)
        if problem:
            raise ConfigError(f"with these weights the mix would end, and its last {problem}")
        self._check_parts_go_together(spec, steered, position, weights)
        if not spec.mix.first_read.keys() >= weights.keys():
            check_can_exclude(steered, position, self._options)
        return Change(steered, position, f"set_weights({weights})")

    def skip(self, spec: StreamSpec, position: int, steps: Any) -> Change:
        steps = arguments.whole_number("steps", steps, least=0)
        if not steps:
            return Change(spec, position, "skip(0)")

        # Later changes are dropped first, since they may decide where the stream ends.
        first_step = spec.steps.steps_before(position)
        steered = spec.with_steering(spec.steering.with_skip(position, position + 1))
        if steered.step_count is not None and first_step + steps > steered.step_count:
            raise ConfigError(
                f"{steps} steps cannot be skipped, since only {steered.step_count - first_step} "
                "are left."
            )
        stop = steered.position_of(first_step + steps)
        steered = steered.with_steering(spec.steering.with_skip(position, stop))
        return Change(steered, stop, f"skip({steps})")

    def exclude(self, spec: StreamSpec, position: int, given: Any) -> Change:
        records = spec.holders.parse(given)
        if not records:
            return Change(spec, position, "exclude([])")
        if isinstance(spec, RollingSpec):
            self._cuts.check(spec, position, records)

        digest = _digest_of_records(spec, records)
        steering = spec.steering.with_exclusion(Exclusion(Mark(position), records), digest)
        steered = _with_exclusions_of(steering, spec)
        check_can_exclude(steered, position, self._options)
        count = sum(map(len, records.values()))
        return Change(steered, position, f"exclude({count:,} record(s), with the digest {digest})")

    def _check_parts_go_together(
        self, spec: StreamSpec, steered: StreamSpec, position: int, weights: WholeWeights
    ) -> None:
        """Makes a loader's checks on the parts that the new weights bring in."""
        in_force = spec.weights_at(position).keys()
        if not self._alike.issuperset(in_force):
            self._alike = set(in_force)
        if self._alike.issuperset(weights):
            return

        parts = _with_present_waves(steered, position)
        check_parts([part for part in parts if part.name in steered.mix.first_read], spec.allowed)
        check_memory(parts, steered.stages, spec.shuffle, share_of_rows(spec, self._rows))

        # One example of each part is stacked with one of a part that is being read.
        numbers = {part.name: number for number, part in enumerate(parts)}
        reader = copy.copy(self._reader)
        reader.parts = parts
        known = numbers[min(in_force)]
        for name in weights.keys() - self._alike:
            zeros = np.zeros(2, np.int64)
            pair = Located(zeros + position, np.array([known, numbers[name]]), zeros, zeros)
            try:
                reader(pair, is_strict=reader.processor.transform is None)
            except SourceError as error:
                error.add_note(
                    f"So set_weights cannot bring in {name_part(name)}. A part of another shape "
                    "needs a written stage, which begins with a batch."
                )
                raise
        self._alike |= weights.keys()


def check_can_exclude(spec: StreamSpec, position: int, options: Options) -> None:
    """Refuses exclusions that would make rows of padding, if the loop is not told which."""
    affected = spec.holders.parts_with(spec.steering.exclusions.marks)
    if options.with_valid or not affected:
        return
    parts = _with_present_waves(spec, position)
    for number in affected:
        part = parts[number]
        if part.name in spec.mix.first_read and part.dataset.row_layout is None:
            raise ConfigError(
                f"an excluded record turns an example of {name_part(part.name)} into a row of "
                "padding, which a loss or a metric must leave out. Pass with_valid=True, and loop "
                "over (batch, valid). Only the rows of a Pack, with no map after it, need none."
            )


def with_standing_exclusions(before: StreamSpec, restored: StreamSpec, position: int) -> StreamSpec:
    """A restored stream, which from `position` on also lacks all that the loader had excluded.

    A run is rolled back to get away from those records, and a program may have its own list.
    """
    in_state = restored.steering.exclusions.marks
    carried: dict[Holder, list[int]] = {}
    for holder, marks in before.steering.exclusions.marks.items():
        saved_marks = in_state.get(holder, {})
        for record, mark in marks.items():
            # A state that was saved after a seek back may have it, but only from a later step on.
            saved_mark = saved_marks.get(record)
            if saved_mark is None or saved_mark.position > max(position, mark.position):
                carried.setdefault(holder, []).append(record)

    steering = restored.steering
    if carried:
        digest = _digest_of_records(restored, carried)
        steering = steering.carrying(Exclusion(Mark(position), carried), digest)
    return _with_exclusions_of(steering, restored) if steering.exclusions.calls else restored


def _digest_of_records(spec: StreamSpec, records: Mapping[Holder, Collection[int]]) -> str:
    return digest_of(saved.files_as_json(records, spec.holders))


def _with_exclusions_of(steering: Steering, spec: StreamSpec) -> StreamSpec:
    """The stream under a record with other exclusions, if a state can hold that."""
    if len(steering.exclusions) > MOST_RECORDS:
        raise too_many_records()
    # The files are sampled now, so that saving a checkpoint reads none, and cannot fail on one.
    contents.of_exclusions(steering.exclusions, spec.holders)
    return spec.with_steering(steering)


def _with_present_waves(spec: StreamSpec, position: int) -> list[Part]:
    if isinstance(spec, RollingSpec):
        return spec.parts_with(spec.open_present_waves(position))
    return spec.parts


def _check_some_part_can_give(spec: StreamSpec, position: int, weights: WholeWeights) -> None:
    if not spec.mix.max_epochs.keys() >= weights.keys():
        return
    counts = spec.counts(position).tolist()
    resting = {
        spec.parts[part].name for part, cap in spec.stages.caps.items() if counts[part] >= cap
    }
    if resting >= weights.keys():
        raise ConfigError(
            f"set_weights gives weight only to {sorted(weights)}, which have reached their "
            "max_epochs, so the mix would end here. Give another part a weight."
        )


def _check_calls_are_equal(calls: Mapping[int, Any]) -> None:
    """Raises unless each host has reported the same words and the same digest."""
    if len({tuple(call) for call in calls.values()}) == 1:
        return
    findings = {host: words for host, (words, _) in calls.items()}
    if len(set(findings.values())) == 1:
        findings = {host: f"{words}, giving {digest}" for host, (words, digest) in calls.items()}
    raise HostMismatchError(
        f"hosts disagree on a change to the loader, so none is made:\n{host_table(findings)}\n"
        "Make the same call on every host, before the same step. Take its values from something "
        "that all hosts have alike, such as a replicated array."
    )
