"""The steps that are read but not consumed, and what each verdict does to them.

    the reader --> pending --> the agreeing thread --> ready --> the consumer

`StepQueue` holds the two deques, reports the pending steps to peers, and follows the verdicts.
Each deque has one thread that appends to it and one that pops from it, so nothing is locked.
`Outcomes` puts the verdicts in the user's terms: what is logged, and what is raised.
"""

import collections
import logging
import time

from jax.profiler import TraceAnnotation

from hostglobal.base.errors import (
    HostFailedError,
    HostMismatchError,
    HostTimeoutError,
    PartitionError,
    SourceError,
    printable,
)
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.reports import DELIVER, Ending, Verdict
from hostglobal.stream.options import Options
from hostglobal.stream.stats import Recorder
from hostglobal.stream.steps import Step, StepMaker
from hostglobal.stream.waiting import TICK, Patience

logger = logging.getLogger("hostglobal")

# How far a queue of small steps may grow beyond `prefetch`: in steps, and in bytes on this host.
_MOST_STEPS = 12
_MOST_BYTES = 32 << 20

_MOST_SKIPS_IN_A_ROW = 100
_ERROR_TYPES = {
    "mismatch": HostMismatchError,
    "failed": HostFailedError,
    "closed": HostFailedError,
    "timeout": HostTimeoutError,
    "lost": SourceError,
}


class StepQueue:
    """The steps of one run, on their way from the reader to the consumer.

    Args:
      may_deepen: Whether the feed may be read further ahead than `prefetch`. A user's own iterator
        may not, since they can see it.
    """

    def __init__(
        self,
        *,
        maker: StepMaker,
        member: Member,
        patience: Patience,
        options: Options,
        recorder: Recorder,
        may_deepen: bool,
    ) -> None:
        self._maker = maker
        self._member = member
        self._patience = patience
        self._options = options
        self._recorder = recorder
        self._may_deepen = may_deepen and not member.alone
        self._depth = options.prefetch  # the most steps that both deques may hold together
        self._round_started_at = 0.0

        self.pending: collections.deque[Step] = collections.deque()  # read, but not yet agreed
        self.ready: collections.deque[Step] = collections.deque()  # agreed, but not yet consumed
        self.outcomes = Outcomes(options)
        # What ends the run, once the ready steps are consumed. It is set after the last of them is
        # added, so a consumer that sees it and then finds none ready has missed none.
        self.outcome: BaseException | None = None

    def add(self, step: Step) -> None:
        """Adds a step that has just been read."""
        # A round costs much the same however many steps it covers. So small steps go deeper than
        # `prefetch`, and share one.
        if self._may_deepen and step.batch is not None:
            nbytes = sum(getattr(leaf, "nbytes", 0) for leaf in step.batch.leaves)
            steps_that_fit = min(_MOST_STEPS, _MOST_BYTES // max(nbytes, 1))
            self._depth = max(self._options.prefetch, steps_that_fit)
        self.pending.append(step)

    def has_room(self) -> bool:
        return len(self.pending) + len(self.ready) < self._depth

    def is_low(self) -> bool:
        """Whether an idle reader should start again.

        In a deepened queue it waits until a quarter is free, so that it reads a few steps together,
        which then share a round.
        """
        held = len(self.pending) + len(self.ready)
        return held < max(self._options.prefetch, self._depth * 3 // 4 + 1)

    def fills_a_round(self) -> bool:
        """Whether enough steps are pending that a round should wait for no more.

        Half of the depth is enough, so that the other half is read while hosts agree.
        """
        return not self.has_room() or len(self.pending) >= max(2, self._depth // 2)

    def poll_interval(self) -> float:
        """How long to wait before looking for the verdict again.

        Among few hosts, that adds at most a twentieth to the wait so far.
        """
        waited = time.perf_counter() - self._round_started_at
        return self._member.pause(min(waited / 20, TICK))

    def agree(self, *, may_offer: bool) -> None:
        """Does one bounded piece of agreeing: it sends a report, or looks for the verdict.

        An exception becomes the run's outcome, for the consumer to raise.
        """
        now = time.perf_counter()
        try:
            if self._member.arrived:
                with TraceAnnotation("hostglobal.agree"):
                    verdict = self._poll()
            elif self.pending and may_offer:
                self._round_started_at = now
                with TraceAnnotation("hostglobal.agree"):
                    verdict = self._offer()
            elif self._patience.waited > self._patience.tick:
                # The consumer is waiting on this host's own loader. A peer may have ended the
                # stream meanwhile, or it may be time for this host to.
                self._round_started_at = now
                verdict = self._poll()
            else:
                return
            if verdict is not None:
                self._recorder.agree_seconds += time.perf_counter() - self._round_started_at
                self._follow(verdict)
        except Exception as error:
            self.outcome = error

    def _poll(self) -> Verdict | None:
        """The verdict if it has come, or else a timeout if one is due."""
        verdict = self._member.poll()
        if verdict is None:
            return self._patience.watch()
        return verdict

    def _offer(self) -> Verdict | None:
        """Reports every pending step. Returns the verdict, if it comes soon."""
        # The reader may append meanwhile, which would break a loop over the deque itself. It never
        # pops, so an index into the copy holds for the deque too.
        steps = self.pending.copy()

        # Dry steps come last. They are filled only now, with the latest news of the peers' shapes.
        if self._options.remainder == "pad" and steps[-1].report.kind == "dry":
            for index in range(len(steps)):
                if steps[index].report.kind == "dry":
                    steps[index] = self._maker.fill_dry(steps[index])
                    self.pending[index] = steps[index]

        detail = self._maker.detail(steps[0]) if self._member.latest.wants_detail else None
        return self._member.offer([step.report for step in steps], detail)

    def _follow(self, verdict: Verdict) -> None:
        """Delivers or drops the steps that a verdict settles, and does what it asks of the next."""
        if verdict.last_host is not None:
            self._recorder.last_hosts[verdict.last_host] += 1

        for index, action in enumerate(verdict.actions):
            step = self.pending[0]
            if action == DELIVER:
                if verdict.terms is not None:
                    lengths, lost_rows = verdict.terms[index]
                    self._maker.settle(step, lengths, lost_rows)
                # It cannot be lifted again now, so its arrays on the host are freed.
                step.batch = None
                step.padded = None
                self.outcomes.delivered(step)
                self.ready.append(step)
            else:
                self._maker.contents.dropped(step.number)
                self.outcomes.skipped(step)
            # This comes last, so that no other thread ever finds the step in neither deque.
            self.pending.popleft()

        # The rest is about the first step that is not settled, which the next round reports again.
        if verdict.layout is not None:
            self._maker.learn_layout(verdict.layout)
        if verdict.forms is not None:
            self.pending[0] = self._maker.with_forms(self.pending[0], verdict.forms)
        if verdict.dtypes is not None:
            self.pending[0] = self._maker.with_dtypes(self.pending[0], verdict.dtypes)
        if verdict.ending is not None:
            unsettled = self.pending[0] if self.pending else None
            self.outcome = self.outcomes.error_for(verdict.ending, unsettled)


class Outcomes:
    """What the verdicts mean for one host: what it logs, and the exception that ends its run."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._skips_in_a_row = 0
        self._dropped_rows = 0

    def delivered(self, step: Step) -> None:
        """Takes note of an agreed step, and logs the rows that this host lost from it."""
        self._skips_in_a_row = 0
        for _row, _readers, fate in step.report.lost:
            logger.warning("%s: a row is left out, since %s", self._options.name, printable(fate))

    def skipped(self, step: Step) -> None:
        """Counts a dropped step. Raises once the stream seems to have no full ones."""
        logger.info("%s: dropped a short step, with %d rows here.", self._options.name, step.rows)
        self._dropped_rows += step.rows
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise PartitionError(
                f"{_MOST_SKIPS_IN_A_ROW} steps in a row were dropped as short; in the last, this "
                f"host had {step.rows} rows. Batch each host's data by "
                f"hg.host_shard(partition=...).batch_size({self._options.batch_size})."
            )

    def error_for(self, ending: Ending, step: Step | None) -> BaseException:
        """The exception for an ending. `step` is this host's at that point, if it has read one."""
        if ending.kind == "end":
            self._log_dropped_rows(step)
            return StopIteration()

        # The host that failed raises its own exception, with its type and its traceback.
        own_error = None if step is None else step.error
        if ending.kind == "failed" and own_error is not None:
            return own_error

        message = ending.message
        if self._options.name != "input":
            message = f"in {self._options.name!r}, {message}"
        error = _ERROR_TYPES[ending.kind](message)
        error.__cause__ = own_error
        return error

    def _log_dropped_rows(self, last_step: Step | None) -> None:
        dropped_rows = self._dropped_rows
        if last_step is not None:
            dropped_rows += last_step.rows
        if not dropped_rows:
            return

        may_have_more = last_step is not None and last_step.report.kind != "dry"
        if may_have_more:
            message = (
                '%s: remainder="drop" dropped %d rows here, and left unread whatever followed them.'
            )
        else:
            message = '%s: remainder="drop" dropped %d rows here.'
        logger.warning(message, self._options.name, dropped_rows)
