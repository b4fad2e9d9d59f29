"""`LoaderFeed`: what a loader's `Stream` takes its host batches from.

Each call of `fetch` does three things. It plans some steps ahead (host_rows.py), and starts their
reads (read_ahead.py). It reads the oldest planned step (read.py), alone or on threads or workers.
And it gives each leaf of that batch its own rows. A row that is padding or lost is simply absent,
and the stream fills it in.

With a `Rolling`, a step's waves are opened before it is planned (wave_keeper.py). Excluded records
are taken out of a step just after (excluded_rows.py).

Its cursor is a position. States are written and read by state.py and restoring.py.
"""

import collections
import contextlib
import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from jax.tree_util import PyTreeDef

from hostglobal.arrays.plan.partitions import row_axes
from hostglobal.base.errors import ConfigError, SourceError, StateError, printable
from hostglobal.base.trees import OnHost
from hostglobal.loader.alike import check_untransformed
from hostglobal.loader.excluded_rows import examples_from, without_excluded
from hostglobal.loader.host_rows import PlannedStep, Share, plan_steps, share_of_rows
from hostglobal.loader.mix import name_part
from hostglobal.loader.order.positions import Located
from hostglobal.loader.parts import share_out_memory
from hostglobal.loader.read import BatchReader, Read
from hostglobal.loader.read_ahead import start_reading, steps_ahead
from hostglobal.loader.restoring import restored
from hostglobal.loader.rolling.building import NoLongerWantedError, waiting_only_while
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.state import StreamIdentity
from hostglobal.loader.steering.steerer import check_can_exclude, with_standing_exclusions
from hostglobal.loader.traffic import TrafficMeter
from hostglobal.loader.wave_keeper import WaveKeeper, WaveNews
from hostglobal.loader.workers.parallel import STEPS_AHEAD, ParallelReader
from hostglobal.stream.feed import HostBatch, Place, Traffic
from hostglobal.stream.options import Options
from hostglobal.stream.padding import Padder
from hostglobal.stream.rows import Rows

logger = logging.getLogger("hostglobal")

_GOOD_WITHIN = 100  # examples, beyond those that may be skipped, of which one must be good


class RestoredPlace(Place):
    """The place in a state, with the stream that the state selects; or the same after a change."""

    spec: StreamSpec
    is_after_a_change = False

    @classmethod
    def at(cls, spec: StreamSpec, position: int, *, is_after_a_change: bool = False) -> Self:
        place = cls(position, spec.steps.step_at(position))
        place.spec = spec
        place.is_after_a_change = is_after_a_change
        return place


class LoaderFeed:
    """The `Feed` of a loader: for each step, only the rows that this host's leaves need.

    Attributes:
      spec: The stream in force. A restore may replace it.
      parallel: The threads or workers that read, or None if `fetch` does all the work itself.
      start: The place before step 0.
      reads_only_one_step: Whether the next fetch starts on no later step.
      checks_on_waves: The loader's checks that had to wait for a wave, until they have passed. They
        are given the stream, and the position at which it starts.
    """

    knows_rows = True

    def __init__(
        self,
        spec: StreamSpec,
        reader: BatchReader,
        identity: StreamIdentity,
        rows: Rows,
        options: Options,
        padder: Padder | None,
        meter: TrafficMeter,
    ) -> None:
        self.spec = spec
        self.parallel: ParallelReader | None = None
        self.checks_on_waves: Callable[[RollingSpec, int], None] | None = None
        self._keeper: WaveKeeper | None = None
        self.reader = reader
        self._options = options
        self._identity = identity
        self._rows = rows
        self._lifter = rows.lifter
        self._padder = padder
        self._name = options.name
        self._skip_bad = options.skip_bad
        self._steps_ahead = steps_ahead(spec.parts)
        self._jobs_ahead = min(STEPS_AHEAD, options.prefetch)
        self._meter = meter

        # With a transform, the parts were compared when the loader was made.
        self._must_compare_parts = reader.processor.transform is None
        self.start = self.seek(None)

    def seek(self, place: Place | None) -> Place:
        # After a change, the next may come with the very next step, and undo any reading ahead.
        self.reads_only_one_step = isinstance(place, RestoredPlace) and place.is_after_a_change
        if place is None:
            self.spec = self.spec.rewound()
            place = Place(cursor=0, step=0)
        elif isinstance(place, RestoredPlace):
            self.spec = place.spec
            place = Place(place.cursor, place.step)
        self._start_position = place.cursor
        if self.parallel is not None:
            self.parallel.restart()

        # A restore may yet replace this place, so no wave is built until the first fetch.
        self._has_begun = False
        if isinstance(self.spec, RollingSpec):
            self._keeper = WaveKeeper(
                self.spec,
                place.cursor,
                compares_samples=self._identity.has_samples,
                earlier=self._keeper,
            )
        else:
            self._begin()
        return place

    def stop_waiting(self) -> None:
        """Ends any wait for a wave, until `seek`."""
        if self._keeper is not None:
            self._keeper.stop_waiting()

    def release_waves(self) -> None:
        """Ends any wait for a wave, and stops any build, until `seek`. A finalizer may call it."""
        keeper = self._keeper
        if keeper is not None:
            keeper.close()

    def _begin(self) -> None:
        """Gets ready to read from the place that was sought."""
        start = self._start_position
        if self._keeper is not None:
            self._keeper.hold_present_waves()
            if self.checks_on_waves is not None:
                self.checks_on_waves(self._keeper.spec, start)
                self.checks_on_waves = None

        stop = self.spec.end_from(start)
        exhausted_at = self.spec.stages.exhausted_at
        coming_rests = [
            (position, part) for part, position in exhausted_at.items() if position > start
        ]
        self._coming_rests = sorted(coming_rests, reverse=True)  # so that `pop` gives the next

        self._later_steps = plan_steps(self.spec, self._rows, start, stop)
        if self.spec.steering.exclusions.calls:
            self._later_steps = without_excluded(self.spec, self._later_steps)
        self._ahead: collections.deque[PlannedStep] = collections.deque()

        total = self.spec.total
        if total is not None and stop is not None and stop < total:
            logger.info(
                '%s: remainder="drop" drops the last %d examples.', self._name, total - stop
            )
        self._has_begun = True

    def fetch(self) -> HostBatch | None:
        keeper = self._keeper
        if keeper is None:
            return self._fetch()

        # A close frees the waves of the step under way. To build them again would be a waste, and
        # the wait's signs of life would put off the timeouts of this host's other streams.
        try:
            with (
                contextlib.suppress(NoLongerWantedError),
                waiting_only_while(keeper.is_waiting_wanted),
            ):
                return self._fetch()
        finally:
            # A close may have come in the middle of the step, which then took hold of waves again.
            if keeper.is_closed:
                keeper.close()
        raise StateError("this loader was closed or moved while it waited for a wave.")

    def _fetch(self) -> HostBatch | None:
        with self._lifter.naming_host():
            if not self._has_begun:
                self._begin()
            self._plan_ahead()
            self.reads_only_one_step = False
            if not self._ahead:
                return None
            step = self._ahead.popleft()
            news = WaveNews() if self._keeper is None else self._keeper.begin_step()
            if self._must_compare_parts:
                check_untransformed(self.spec, self.reader, self._start_position, step.where)
                self._must_compare_parts = False
            self._log_rests(step.stop)
            batch = self._host_batch(step, self._read_step(step), news)

            # Only now, so that the first batch does not share the cores with the second wave.
            if self._keeper is not None:
                self._keeper.build_ahead()
            return batch

    def _host_batch(self, step: PlannedStep, read: Read, news: WaveNews) -> HostBatch:
        """Pads the examples that were read, and gives each leaf its own rows of them."""
        share = step.share
        read_slots = step.slots_to_read()
        lost = {
            int(read_slots[row]): fate for row, fate in read.lost.items() if row < len(read_slots)
        }

        # Padding needs to know which examples the batch has, and the width of their bucket.
        examples = read
        located = step.where
        width = step.length
        if read.batch is None:
            located, examples = self._any_good_example(step, read)
            width = None  # it may be of any bucket
        elif lost:
            located = step.where.select(np.flatnonzero(~np.isin(read_slots, list(lost))))
        elif step.excluded_slots and not len(read_slots):
            width = None  # and so may the one that stands in for excluded rows

        batch = examples.batch
        untyped_leaves = examples.untyped_leaves
        ragged = None
        if self._padder is not None:
            name_row = functools.partial(self._name_row, located)
            batch, ragged = self._padder.dense(batch, name_row, width)
            untyped_leaves |= ragged.untyped_leaves
        leaves, treedef = self._lifter.flatten(batch, copy=False)

        # Usually every leaf needs just the rows that were read, and nothing is copied.
        is_only_for_shapes = not len(read_slots)
        if lost or is_only_for_shapes or not share.suits_all_leaves:
            kept_slots = np.setdiff1d(read_slots, list(lost))
            leaves = self._rows_of_each_leaf(share, leaves, treedef, kept_slots)
            if self._padder is not None and ragged is not None and not len(kept_slots):
                # The example that gave the shapes is in no row, so its length must not count.
                leaves = self._padder.resized(leaves, treedef, self._padder.shortest(step.length))
                ragged = ragged._replace(values=0)

        lost_rows = {
            int(share.rows[slot]): (share.readers_of(slot), fate) for slot, fate in lost.items()
        }
        return HostBatch(
            leaves,
            treedef,
            cursor=self.spec.steering.first_unskipped(step.stop),
            owned=True,
            real_rows=step.real_rows,
            untyped_leaves=untyped_leaves,
            partly_read=examples.partly_read,
            size=share.size,
            ragged=ragged,
            lost=lost_rows,
            excluded=[int(share.rows[slot]) for slot in step.excluded_slots],
            seconds=read.seconds,
            length=step.length,
            waves=news.begun,
            wave_wait=news.wait,
        )

    def _plan_ahead(self) -> None:
        """Tops up the planned steps, and starts the reads of each new one."""
        jobs_ahead = self._jobs_ahead if self.parallel else 0
        while len(self._ahead) <= max(self._steps_ahead, jobs_ahead):
            if self._ahead and self.reads_only_one_step:
                return
            if self._keeper is not None and not self._hold_waves(self._keeper):
                return
            step = next(self._later_steps, None)
            if step is None:
                return
            if self._steps_ahead:
                start_reading(self.spec.parts, step)
            self._ahead.append(step)

    def _hold_waves(self, keeper: WaveKeeper) -> bool:
        """Opens the waves of the next step to plan. Only the step that is due waits for them."""
        if not keeper.hold_next_step(may_wait=not self._ahead):
            return False
        if keeper.has_new_waves:
            # A late wave that needs more memory is not refused. It is only slow, and says so.
            spec = keeper.spec
            parts = spec.parts_with(keeper.latest_waves)
            share_out_memory(parts, spec.stages, spec.shuffle, share_of_rows(spec, self._rows))
            self._steps_ahead = steps_ahead(parts)
            self._meter.add(parts)
        return True

    def _log_rests(self, stop: int) -> None:
        """Logs each part that gives its last example before the position `stop`."""
        while self._coming_rests and self._coming_rests[-1][0] <= stop:
            position, part = self._coming_rests.pop()
            logger.info(
                "%s: %s has reached its max_epochs, with %d examples, and rests from position %d.",
                self._name,
                printable(name_part(self.spec.parts[part].name)),
                self.spec.stages.caps[part],
                position,
            )

    def _read_step(self, step: PlannedStep) -> Read:
        """Reads a step's examples into a batch, on the threads or workers if there are any."""
        if self.parallel is not None:
            read = self.parallel.read(step, itertools.islice(self._ahead, self._jobs_ahead))
            if read is not None:
                return read
            # The user's code reuses a buffer, so the rest of the run does without threads.
            self.parallel.close()
            self.parallel = None
        return self.reader(step.where, step.requests, step.blanks, step.seats())

    def _name_row(self, where: Located, row: int) -> str:
        return f"index {self.reader.name(where, row)}"

    def _any_good_example(self, step: PlannedStep, failed: Read) -> tuple[Located, Read]:
        """Reads one example for its shapes, for a host whose own rows of a step are all bad.

        It tries the positions from the step's first on, so all such hosts find the same one.
        """
        tries = self._skip_bad + _GOOD_WITHIN
        for where in examples_from(self.spec, step, tries):
            for_shapes = PlannedStep(
                step.share, real_rows=0, stop=step.stop, length=None, where=where, requests={}
            )
            read = self._read_step(for_shapes)
            if read.batch is not None:
                return where, read

        first_fate = next(iter(failed.lost.values()))
        raise SourceError(
            f"on host {self._lifter.host}, the stream's next {tries} examples are all bad. Mend "
            f"the data or the transform. The first: {first_fate}"
        )

    def _rows_of_each_leaf(
        self, share: Share, leaves: list[Any], treedef: PyTreeDef, kept_slots: np.ndarray
    ) -> list[Any]:
        """Cuts each leaf down to the rows that it needs. They have a row for each kept slot."""
        axis_names = self._lifter.grid.axis_names
        cut_leaves = []
        for (path, partition), leaf in zip(self._lifter.partitions(leaves, treedef), leaves):
            is_on_host = isinstance(leaf, OnHost)
            axes = None if is_on_host else row_axes(partition, axis_names, path)
            needed = np.flatnonzero(np.isin(kept_slots, share.slots[axes]))
            if not is_on_host:
                cut_leaves.append(leaf[needed])
            elif isinstance(leaf.value, list):
                cut_leaves.append(OnHost([leaf.value[row] for row in needed]))
            else:
                cut_leaves.append(OnHost(leaf.value[needed]))
        return cut_leaves

    def traffic(self) -> Traffic | None:
        return self._meter.read()

    def settings(self, place: Place) -> dict[str, Any]:
        # Where a mix with a `Rolling` ends follows from the other settings, and may need a wave.
        end = None if isinstance(self.spec, RollingSpec) else self.spec.total
        return self._identity.settings(self.spec) | {
            "batch_size schedule": list(self.spec.steps.sizes.items()),
            "position to start at": place.cursor,
            "end, as epochs sets it": end,
        }

    def save(self, place: Place) -> dict[str, Any]:
        return self._identity.state_at(self.spec, place.cursor)

    def load(self, state: Any) -> RestoredPlace:
        # A step may be under way, so the stream is replaced only by `seek`.
        position, spec = restored(state, self.spec, self._identity)
        try:
            spec = with_standing_exclusions(self.spec, spec, position)
            check_can_exclude(spec, position, self._options)
        except ConfigError as error:
            raise StateError(f"this state cannot go on in this loader: {error}") from None
        return RestoredPlace.at(spec, position)

    def state_file(self) -> tuple[str, int]:
        return "loader.json", self._lifter.grid.hosts[0]
