"""Keeps open the waves that a running stream needs, and has the next ones built meanwhile.

A feed plans some steps ahead of the one that it reads. It calls `hold_next_step` before it plans
each, and `begin_step` as it reads each. So the waves that are held are those of the planned steps,
and one more for each part, which is being built. All others are freed.

Every host builds every wave that a global batch draws on, even one of which it reads no row. So
hosts begin each wave in the same step, and can compare it there.
"""

import collections
import functools
import logging
from concurrent.futures import Future
from typing import NamedTuple

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import printable, summarise
from hostglobal.base.progress import Watcher
from hostglobal.loader.rolling.building import Build, NoLongerWantedError, Wait
from hostglobal.loader.rolling.timeline import Timeline, Visit
from hostglobal.loader.rolling.waves import Facts, Wave
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.stream.feed import WaveWait

logger = logging.getLogger("hostglobal")

_TOLERATED_DIFFERENCE = 0.1


class WaveNews(NamedTuple):
    """What the stream must know of one step's waves."""

    begun: tuple[tuple[str, str], ...] = ()  # the name of each, and what hosts compare of it
    wait: WaveWait | None = None


class _HeldStep(NamedTuple):
    builds: list[Build[Wave]]
    last_waves: dict[int, int]  # for each part that has rows in it, the number of its last wave
    news: WaveNews


class WaveKeeper:
    """The waves of one run of a stream. Only its reading thread may call it, but for `close`.

    Args:
      spec: The stream.
      start: The position at which the run begins.
      compares_samples: Whether hosts compare the waves' contents, and not only their outlines.
      earlier: The keeper of the run before, whose builds go on until this one has begun its own.
    """

    def __init__(
        self, spec: RollingSpec, start: int, *, compares_samples: bool, earlier: "WaveKeeper | None"
    ) -> None:
        self.spec = spec
        self._start = start
        self._held_until = start  # the position after the last step that is held
        self._compares_samples = compares_samples
        self._has_stopped_waiting = False
        self.is_closed = False

        self._steps: collections.deque[_HeldStep] = collections.deque()  # planned, but not begun
        self._step_begun: _HeldStep | None = None
        # These are by the part's number.
        self._latest_visits: dict[int, Visit] = {}
        self._latest_builds: dict[int, Build[Wave]] = {}
        self._next_builds: dict[int, Build[Wave]] = {}
        self._inherited: list[Build[Wave]] = []
        if earlier is not None:
            self._next_builds = dict(earlier._next_builds)
            self._inherited = list(earlier._latest_builds.values()) or earlier._inherited
        self._unreported: dict[str, str] = {}  # the waves that begin in the next step to be held

    def stop_waiting(self) -> None:
        """Ends any wait, for good."""
        self._has_stopped_waiting = True

    def close(self) -> None:
        """Ends any wait, and lets go of every wave. It takes no lock, for finalizers' sake."""
        self.is_closed = True
        self.stop_waiting()
        self._steps = collections.deque()
        self._step_begun = None
        self._latest_builds = {}
        self._next_builds = {}
        self._inherited = []
        for waves in self.spec.all_waves:
            waves.release()

    def hold_present_waves(self) -> None:
        """Opens each part's present wave, as a run's first act."""
        spec = self.spec
        wait = Wait(spec.wait_options)
        spec.open_present_waves(self._held_until, wait)
        counts = spec.counts(self._held_until).tolist()
        for part, timeline in spec.timelines.items():
            self._hold(part, timeline.present_visit(counts[part], wait), wait)

    def hold_next_step(self, *, may_wait: bool) -> bool:
        """Opens the waves of one more step. Returns False at the end, or in place of a wait."""
        spec = self.spec
        start = self._held_until
        if start == spec.end_from(self._start):
            return False
        stop = start + spec.real_rows(start)
        if not may_wait and not spec.has_open_waves(start, stop):
            return False

        wait = Wait(spec.wait_options)
        first_counts = spec.counts(start).tolist()
        last_counts = spec.counts(stop).tolist()
        builds = []
        last_waves = {}
        for part, timeline in spec.timelines.items():
            for visit in timeline.visits(first_counts[part], last_counts[part], wait):
                builds.append(self._hold(part, visit, wait))
                last_waves[part] = visit.number

        wave_wait = WaveWait(wait.seconds, wait.last_name) if wait.seconds else None
        news = WaveNews(tuple(self._unreported.items()), wave_wait)
        self._unreported = {}
        self._steps.append(_HeldStep(builds, last_waves, news))
        self._held_until = spec.steering.first_unskipped(stop)
        return True

    def is_waiting_wanted(self) -> bool:
        """Whether this run still has a use for a wave that is not open. The feed's waits ask it."""
        return not self._has_stopped_waiting

    def _hold(self, part: int, visit: Visit, wait: Wait) -> Build[Wave]:
        """Opens a visit's wave, and gives what keeps it open."""
        timeline = self.spec.timelines[part]
        build = timeline.waves.request(visit.number)
        if visit == self._latest_visits.get(part):
            return build

        facts = timeline.open(visit.number, wait).facts
        timeline.waves.release()
        self._latest_visits[part] = visit
        self._latest_builds[part] = build
        if self.spec.mix.unit != "examples":
            _warn_of_other_lengths(build.name, facts, timeline)

        # Where the wave lies matters too, since a host may have only the lengths of earlier ones.
        if not self._compares_samples:
            facts = facts._replace(sample=None)
        digest = digest_of([facts, visit, str(timeline.known_mean_tokens())])
        finding = f"{facts.length:,} examples after {visit.start:,}, with the digest {digest}"
        # If a step comes round to a wave again, that visit could differ by another wave's fault.
        self._unreported.setdefault(build.name, finding)
        return build

    @property
    def latest_waves(self) -> dict[int, Wave]:
        """Each part's wave in the last step that is held, by the part's number."""
        return {part: build.future.result() for part, build in self._latest_builds.items()}

    @property
    def has_new_waves(self) -> bool:
        """Whether the last step that is held begins a wave."""
        return bool(self._steps and self._steps[-1].news.begun)

    def begin_step(self) -> WaveNews:
        """Takes the oldest step that is held, and lets go of the one before it."""
        if self._has_stopped_waiting:
            raise NoLongerWantedError
        self._step_begun = self._steps.popleft()
        return self._step_begun.news

    def build_ahead(self) -> None:
        """Starts on the wave that follows each of the step that was begun last."""
        step = self._step_begun
        if step is None:
            return
        self._inherited = []
        for part, number in step.last_waves.items():
            timeline = self.spec.timelines[part]
            build = timeline.waves.request(timeline.wave_after(number))
            if build is not self._next_builds.get(part):
                self._next_builds[part] = build
                log = functools.partial(_log_any_failure, timeline, build.name, build.watcher)
                build.future.add_done_callback(log)


def _warn_of_other_lengths(name: str, facts: Facts, timeline: Timeline) -> None:
    """Says if a wave's examples are unlike those by which a mix weighs its part's tokens."""
    assumed = timeline.known_mean_tokens()
    if not assumed or not facts.tokens:
        return
    mean = facts.tokens / facts.length
    if abs(mean / assumed - 1) > _TOLERATED_DIFFERENCE:
        logger.warning(
            "%s has %.1f tokens to an example, but the mix counts on the first wave's %.1f. So the "
            "part now gives %.2f times its share, as `seen` will show. Pack it, give each wave "
            "more files, or make up for it with set_weights.",
            printable(name),
            mean,
            assumed,
            mean / assumed,
        )


def _log_any_failure(timeline: Timeline, name: str, watcher: Watcher, built: Future[Wave]) -> None:
    """Says at once that a wave has failed, which may be hours before the run comes to it."""
    if watcher.is_abandoned or built.cancelled():
        return
    try:
        timeline.check_length(built.result())
    except BaseException as error:
        logger.error(
            "%s has failed. It is tried again when the run comes to it, and the run ends there if "
            "it still fails. If you replace a file, restart from a checkpoint. %s",
            printable(name),
            printable(summarise(error).replace("\n", " ")),
        )
