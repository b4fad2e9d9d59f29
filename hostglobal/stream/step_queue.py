"""The steps that are read but not consumed, and what each verdict does to them.

    read --> pending --> agreed --> ready --> consumed

Each queue has one thread that adds to it and one that takes from it, so nothing is locked.
"""

import collections
import time

from jax.profiler import TraceAnnotation

from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.reports import DELIVER, Verdict
from hostglobal.stream.options import Options
from hostglobal.stream.outcome import Outcomes
from hostglobal.stream.stats import Recorder
from hostglobal.stream.steps import Step, StepMaker
from hostglobal.stream.waiting import TICK, Patience

_DEEPEST, _DEEP_BYTES = 12, 32 << 20  # steps, and their size on this host


class StepQueue:
    def __init__(
        self,
        maker: StepMaker,
        member: Member,
        patience: Patience,
        options: Options,
        recorder: Recorder,
        may_deepen: bool,
    ) -> None:
        self._may_deepen, self._depth = may_deepen and not member.alone, options.prefetch
        self._maker = maker
        self._member = member
        self._patience = patience
        self._options = options
        self._recorder = recorder
        self._arrived_at = 0.0
        self.outcomes = Outcomes(options)
        self.pending: collections.deque[Step] = collections.deque()
        self.ready: collections.deque[Step] = collections.deque()
        self.outcome: BaseException | None = None  # raised once the ready steps are consumed

    def add(self, step: Step) -> None:
        """Small steps go deeper than `prefetch`, so that a round covers several."""
        if self._may_deepen and step.batch is not None:
            size = sum(getattr(leaf, "nbytes", 0) for leaf in step.batch.leaves)
            self._depth = max(self._options.prefetch, min(_DEEPEST, _DEEP_BYTES // max(size, 1)))
        self.pending.append(step)

    def has_room(self) -> bool:
        return len(self.pending) + len(self.ready) < self._depth

    def fills_a_round(self) -> bool:
        """Half of the depth, so that the other half is read while hosts agree."""
        return not self.has_room() or len(self.pending) >= max(2, self._depth // 2)

    def is_low(self) -> bool:
        """Whether an idle reader should start again: for a few steps, which then share a round."""
        held = len(self.pending) + len(self.ready)
        return held < max(self._options.prefetch, self._depth * 3 // 4 + 1)

    def poll_interval(self) -> float:
        """Among few hosts, it adds at most a twentieth to the wait so far."""
        return self._member.pause(min((time.perf_counter() - self._arrived_at) / 20, TICK))

    def agree(self, *, may_offer: bool) -> None:
        """Does one bounded piece of work: a report, or a look for the verdict."""
        start, member = time.perf_counter(), self._member
        try:
            if member.arrived:
                with TraceAnnotation("hostglobal.agree"):
                    verdict = member.poll() or self._patience.watch()
            elif self.pending and may_offer:
                self._arrived_at = start
                with TraceAnnotation("hostglobal.agree"):
                    verdict = self._offer()
            elif self._patience.waited > self._patience.tick:  # on this host's own loader
                self._arrived_at = start
                verdict = member.poll() or self._patience.watch()
            else:
                return
            if verdict is not None:
                self._recorder.agree_seconds += time.perf_counter() - self._arrived_at
                self._follow(verdict)
        except Exception as error:
            self.outcome = error

    def _offer(self) -> Verdict | None:
        steps = self.pending.copy()
        if self._options.remainder == "pad" and steps[-1].report.kind == "dry":
            for i in range(len(steps)):
                if steps[i].report.kind == "dry":
                    self.pending[i] = steps[i] = self._maker.fill(steps[i])
        detail = self._maker.detail(steps[0]) if self._member.latest.wants_detail else None
        return self._member.offer([step.report for step in steps], detail)

    def _follow(self, verdict: Verdict) -> None:
        if verdict.last_host is not None:
            self._recorder.last_hosts[verdict.last_host] += 1
        for i, action in enumerate(verdict.actions):
            step = self.pending[0]
            if action == DELIVER:
                if verdict.terms is not None:
                    self._maker.settle(step, *verdict.terms[i])
                step.batch = step.padded = None
                self.outcomes.delivered(step)
                self.ready.append(step)  # first, so that the reader never counts a step too few
            else:
                self._maker.contents.dropped(step.number)
                self.outcomes.skipped(step)
            self.pending.popleft()
        if verdict.layout is not None:
            self._maker.learn(verdict.layout)
        if verdict.forms is not None:
            self.pending[0] = self._maker.reform(self.pending[0], verdict.forms)
        if verdict.dtypes is not None:
            self.pending[0] = self._maker.widen(self.pending[0], verdict.dtypes)
        if verdict.ending is not None:
            own = self.pending[0] if self.pending else None
            self.outcome = self.outcomes.ended(verdict.ending, own)
