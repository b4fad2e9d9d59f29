"""The stream of a loader that has a `Rolling` among its parts.

Making it builds no wave, since a restore may yet move it far from the first. So whatever needs a
wave is put off until it is asked for. That includes the turns of a mix that weighs by tokens, which
depend on each `Rolling`'s first wave, unless a state has its mean.
"""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from hostglobal.loader.mix import Size
from hostglobal.loader.mix_checks import REPEATED_DOCUMENTS, check_parts
from hostglobal.loader.parts import Part, shuffle_key
from hostglobal.loader.resumption import AT_THE_START, Resumption
from hostglobal.loader.rolling.building import Wait, WaitOptions
from hostglobal.loader.rolling.repeats import check_documents_differ
from hostglobal.loader.rolling.timeline import History, Timeline
from hostglobal.loader.rolling.waves import INDICES_PER_WAVE, Wave, Waves
from hostglobal.loader.spec import Figures, StreamSpec
from hostglobal.loader.steering.changes import NO_STEERING, Steering, WholeWeights

_LAID_OUT = ("stages", "total", "order")


class RollingSpec(StreamSpec):
    """A stream of which some parts come in waves. Any method may wait for one to be built.

    Attributes:
      timelines: By the part's number, the order of each `Rolling` that some stage reads.
    """

    wait_options = WaitOptions()
    _histories: Mapping[str | None, History] = {}  # from a state, by the part's name

    def _lay_out(self) -> None:
        self.timelines: dict[int, Timeline] = {}
        self._lay_out_again()

    def _with_options(self, **changes: Any) -> Self:
        changed = super()._with_options(**changes)
        changed._add_timelines()  # a change of weights may have brought in another part
        return changed

    def _add_timelines(self) -> None:
        self.timelines = {
            number: self.timelines.get(number) or self._timeline_of(part, part.dataset)
            for number, part in enumerate(self.parts)
            if isinstance(part.dataset, Waves) and part.name in self.mix.first_read
        }

    def with_weights(self, position: int, weights: WholeWeights) -> Self:
        steered = super().with_weights(position, weights)
        steered.order = steered.order.with_stages(steered.stages)  # a copy, to write to
        steered.order.own_orders = steered.timelines
        return steered

    def _lay_out_again(self) -> None:
        self._add_timelines()
        for name in _LAID_OUT:
            vars(self).pop(name, None)
        if self.mix.unit == "examples":
            self._lay_out_turns()
        elif not self.mix.max_epochs:
            self.total = None  # only caps could end it

    def _timeline_of(self, part: Part, waves: Waves) -> Timeline:
        first_epoch = self.resumption.new_epoch(part.name)
        return Timeline(
            waves,
            self._histories.get(part.name, History()),
            first_count=first_epoch.given_before,
            first_epoch=first_epoch.number,
            shuffle=self.shuffle,
            key=shuffle_key(part, self.seed),
        )

    def _lay_out_turns(self) -> None:
        """Sets `stages`, `total` and `order`. Two threads may do so at once, to the same effect."""
        self.stages, self.total, order = self._layout_for(self._sizes_for_turns())
        order.own_orders = self.timelines
        self.order = order

    if not TYPE_CHECKING:  # which would take this to mean that any attribute exists

        def __getattr__(self, name: str) -> Any:
            """Lays out what was put off. Python calls this only for an attribute that is unset."""
            if name not in _LAID_OUT:
                raise AttributeError(name)
            self._lay_out_turns()
            return vars(self)[name]

    @property
    def is_laid_out(self) -> bool:
        return "order" in vars(self)

    def _sizes_for_turns(self) -> dict[str | None, Size]:
        sizes = dict(self.part_sizes)
        if self.mix.unit != "examples":
            for part, timeline in self.timelines.items():
                sizes[self.parts[part].name] = Size(None, None, timeline.mean_tokens())
        return sizes

    def selecting(
        self,
        resumption: Resumption,
        exact: bool,
        steering: Steering,
        histories: Mapping[str | None, History] | None = None,
    ) -> Self:
        """As for any stream. Of the waves, the result knows only what `histories` says."""
        selected = self._with_options(exact=exact, steering=steering)
        selected.resumption = resumption
        selected._histories = histories or {}
        selected._lay_out()
        return selected

    # Its waves.

    @property
    def all_waves(self) -> list[Waves]:
        return [part.dataset for part in self.parts if isinstance(part.dataset, Waves)]

    def wait_as(self, options: WaitOptions) -> None:
        """Sets how every wave is waited for, in this stream and in those that it selects."""
        self.wait_options = options
        for waves in self.all_waves:
            waves.wait_options = options

    def open_present_waves(self, position: int, wait: Wait | None = None) -> dict[int, Wave]:
        """Each part's present wave at a position, by the part's number. They stay open a while."""
        counts = self.counts(position).tolist()

        # All parts start on theirs before any is waited for.
        started = [timeline.request(counts[part]) for part, timeline in self.timelines.items()]
        present = {}
        for part, timeline in self.timelines.items():
            number = timeline.present_visit(counts[part], wait).number
            present[part] = timeline.open(number, wait)
            timeline.waves.keep(number)
        del started
        return present

    def has_open_waves(self, start: int, stop: int) -> bool:
        first_counts = self.counts(start).tolist()
        last_counts = self.counts(stop).tolist()
        return all(
            timeline.is_ready(first_counts[part], last_counts[part])
            for part, timeline in self.timelines.items()
        )

    def parts_with(self, waves: Mapping[int, Wave]) -> list[Part]:
        """Its parts, with one wave in the place of each `Rolling`."""
        parts = list(self.parts)
        for number, wave in waves.items():
            parts[number] = parts[number]._replace(dataset=wave.dataset, block_rows=wave.block_rows)
        return parts

    def stand_in(self, position: int) -> Self:
        """A stream with the same turns, in which each `Rolling` only repeats its present wave.

        Any position of it can be read without a further build, so the checks that a loader makes
        before step 0 are made on it. It refuses parts that do not belong together.
        """
        stand_in = self._with_options(steering=NO_STEERING)
        stand_in.parts = self.parts_with(self.open_present_waves(position))
        if REPEATED_DOCUMENTS not in self.allowed:
            check_documents_differ(
                [part for part in self.parts if part.name in self.mix.first_read]
            )
        stand_in.resumption = AT_THE_START
        stand_in.timelines = {}
        stand_in.stages, stand_in.total, stand_in.order = stand_in._layout_for(
            self._sizes_for_turns()
        )
        read = [part for part in stand_in.parts if part.name in self.mix.first_read]
        check_parts(read, self.allowed)
        return stand_in

    def tokenizer_of(self, part: int) -> Any:
        timeline = self.timelines.get(part)
        if timeline is None:
            return super().tokenizer_of(part)
        if not any(facts.length for facts in timeline.waves.facts.values()):
            timeline.open(timeline.present_visit(timeline.first_count).number)
        return timeline.waves.tokenizer

    def waves_before(self, step: int) -> dict[int, list[int]]:
        """The numbers of the waves that the steps before this one read, by the part's number."""
        counts = self.counts(self._position_after(step)).tolist()
        numbers = {}
        for part, timeline in self.timelines.items():
            visits = timeline.visits(timeline.first_count, counts[part])
            of_one_epoch = itertools.islice(visits, timeline.waves.listing.wave_count)
            numbers[part] = list(dict.fromkeys(visit.number for visit in of_one_epoch))
        return numbers

    def first_indices(self, position: int) -> np.ndarray:
        indices = super().first_indices(position)
        counts = self.counts(position).tolist()
        for part, timeline in self.timelines.items():
            indices[part] = timeline.present_visit(counts[part]).number * INDICES_PER_WAVE
        return indices

    # From steps to records, and back.

    def describe(self, step: int) -> list[dict[str, Any]]:
        rolling_names = self.mix.rolling_names
        descriptions = super().describe(step)
        for description in descriptions:
            if description["part"] in rolling_names:
                wave, description["index"] = divmod(description["index"], INDICES_PER_WAVE)
                description["wave"] = wave
        return descriptions

    def _find_in_part(
        self, part: int, file: Any, record: int, steps: int
    ) -> list[dict[str, int]] | None:
        if not isinstance(self.parts[part].dataset, Waves):
            return super()._find_in_part(part, file, record, steps)
        timeline = self.timelines.get(part)
        if timeline is None:
            return None
        start = int(self.counts(self.first_position)[part])
        stop = int(self.counts(self._position_after(steps))[part])
        counts = timeline.counts_of(file, record, start, stop)
        if not len(counts):
            return None
        positions = self.stages.positions(part, counts)
        return self._steps_and_rows(self._as_trained_on(part, file, record, positions))

    # How much each part has given. None of this builds a wave at position 0.

    def counts(self, position: int) -> np.ndarray:
        if position == 0 and not self.resumption.position:
            return np.zeros(len(self.parts), np.int64)
        return super().counts(position)

    def rest_positions(self) -> Mapping[int, int]:
        return super().rest_positions() if self.is_laid_out else {}

    def _figures(self, number: int, count: int) -> Figures:
        figures = super()._figures(number, count)
        timeline = self.timelines.get(number)
        if timeline is None:
            return figures

        figures["epochs"] = timeline.epochs_at(count)
        figures["epochs_are_estimated"] = True
        tokens = timeline.tokens_at(count)
        if tokens is not None and self.mix.unit != "targets":
            figures["tokens"] = tokens
            figures["tokens_are_estimated"] = True
        return figures
