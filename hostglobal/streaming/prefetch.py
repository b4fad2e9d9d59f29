"""The threads between a host's reader and its consumer.

    reader thread --pending--> agreeing thread --ready--> consumer

Reading and agreeing have a thread each, so that a stuck loader holds up neither the steps before
it nor the news of a timeout. Only the agreeing thread calls the store, whose calls have no time
limit, so the consumer can always be interrupted. A host that is alone agrees on the reader thread;
with `prefetch=0` the consumer does it all.
"""

import atexit
import collections
import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable

from jax.profiler import TraceAnnotation

from hostglobal.errors import HostFailedError, StateError, name_hosts, summarise
from hostglobal.streaming import faults
from hostglobal.streaming.agreement import Agreement
from hostglobal.streaming.options import Options
from hostglobal.streaming.outcome import Outcomes
from hostglobal.streaming.reports import DELIVER, Ending, Verdict
from hostglobal.streaming.stats import Recorder
from hostglobal.streaming.steps import Step, StepReader, failed_step

logger = logging.getLogger("hostglobal")

WARN_AFTER = 30.0  # seconds of waiting before the late hosts are logged, and again at each double
_TICK = 0.25  # how often a long wait looks up
_COORDINATOR_GRACE = 5.0
_HEAD_START = 0.001  # for the consumer to dispatch its step, when the reader has time to spare
_LINGER = 0.002  # for a fast reader to add steps to a round, which takes about as long


class Prefetcher:
    """One run of a stream, from its start or a restore to its end or `close`."""

    def __init__(
        self, reader: StepReader, agreement: Agreement, options: Options, recorder: Recorder
    ) -> None:
        self._reader: StepReader | None = reader
        self._agreement = agreement
        self._options = options
        self._recorder = recorder
        self._outcomes = Outcomes(options)
        lock = threading.RLock()  # reentrant, since the garbage collector can call `close`
        self._room, self._work, self._news = (threading.Condition(lock) for _ in range(3))
        self._pending: collections.deque[Step] = collections.deque()
        self._ready: collections.deque[Step] = collections.deque()
        self._outcome: BaseException | None = None  # raised once the ready steps are consumed
        self._reading = False
        self._tells_peers = True
        self._waiting_since: float | None = None
        self._warn_after = WARN_AFTER
        self._arrived_at = 0.0
        self.agreeing = False
        self.grace = _COORDINATOR_GRACE + agreement.slack  # for the store to carry an ending
        # Both start idle: a thread cannot be started later, from a finalizer or at exit.
        self._read_thread = self._start(self._read_loop, "read") if options.prefetch else None
        shared = options.prefetch and not agreement.alone
        self._agree_thread = self._start(self._agree_loop, "agree") if shared else None
        _live.add(self)

    # The consumer's side.

    def take(self) -> Step:
        """The next agreed step. Raises StopIteration at the end, or the stream's fault."""
        self._await_ready()
        with self._room:
            if not self._ready:
                assert self._outcome is not None
                raise StopIteration if isinstance(self._outcome, StopIteration) else self._outcome
            self._room.notify()
            return self._ready.popleft()

    def peek(self, *, with_peers: bool) -> Step | None:
        """The next step, or None at the end. Without peers, it is this host's own, not agreed."""
        if with_peers:
            self._await_ready()
        else:
            self._await(lambda: bool(self._pending or self._ready))
        with self._room:
            step = next(iter(self._ready or self._pending), None)
            error = self._outcome if step is None else step.error
        if error is not None and not isinstance(error, StopIteration):
            raise error
        return step

    def close(self, *, tell_peers: bool = True) -> None:
        """Stops both threads, without waiting for them or for peers."""
        with self._room:
            self._tells_peers &= tell_peers
            if self._ready:
                self._outcome = None
                self._ready.clear()
            self._end(StateError("this iterator is closed. Make a new one."))
        if self._agree_thread is None:
            self._leave()

    def join(self, seconds: float, *, reader: bool) -> bool:
        """Whether that thread has ended within so many seconds."""
        thread = self._read_thread if reader else self._agree_thread
        if thread is not None:
            thread.join(min(max(seconds, 0), threading.TIMEOUT_MAX))
        return thread is None or not thread.is_alive()

    def _await_ready(self) -> None:
        if not self.agreeing:
            with self._work:
                self.agreeing = True
                self._work.notify()
        if not self._ready:
            self._await(lambda: bool(self._ready))

    def _await(self, done: Callable[[], bool]) -> None:
        self._waiting_since, self._warn_after = time.monotonic(), WARN_AFTER
        try:
            if self._read_thread is None:
                self._do_it_all(done)
                return
            with self._news:
                if not self._reading:
                    self._reading = True
                    self._room.notify()
                while not done() and self._outcome is None:
                    if self._news.wait(min(_TICK, self._options.timeout)):
                        continue
                    if self._agree_thread is None:
                        self._follow(self._watch())
                    elif (waited := self._waited()) > self._options.timeout + self.grace:
                        self._end_with(faults.coordinator_silent(self._agreement.step, waited))
        finally:
            self._waiting_since = None

    def _do_it_all(self, done: Callable[[], bool]) -> None:
        try:
            while (reader := self._reader) is not None and not done():
                if not self._pending:
                    self._pending.append(reader.read())
                    continue
                if self._agreement.arrived:
                    time.sleep(self._poll_interval())
                self._agree()
        except BaseException:  # Ctrl-C may have cut a round in half
            self.close()
            raise
        if self._outcome is not None:
            self._leave()

    # The threads.

    def _start(self, target: Callable[[], None], job: str) -> threading.Thread:
        name = f"hostglobal-{job}-{self._options.name}"
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        return thread

    def _read_loop(self) -> None:
        last = False
        while not last:
            idle_since = time.perf_counter()
            with self._room:
                while self._reader is not None and not (self._reading and self._has_room()):
                    self._room.wait()
            if self._ready and time.perf_counter() - idle_since > 5 * _HEAD_START:
                time.sleep(_HEAD_START)
            if (reader := self._reader) is None:
                return
            try:
                step = reader.read()
            except BaseException as error:  # SystemExit would end only this thread
                step = failed_step(error)
            last = reader.is_last(step)
            with self._work:
                if self._outcome is not None:
                    return
                self._pending.append(step)
                if self._agreement.alone:
                    self._agree()
                else:
                    (self._work if self.agreeing else self._news).notify()
            del step

    def _has_room(self) -> bool:
        return len(self._pending) + len(self._ready) < self._options.prefetch

    def _agree_loop(self) -> None:
        while True:
            with self._work:
                if self._outcome is None and self._agreement.arrived:
                    self._work.wait(self._poll_interval())
                elif self._outcome is None and not (self.agreeing and self._pending):
                    self._work.wait(self._agreement.pause(min(_TICK, self._options.timeout / 4)))
                if self._pending and not self._agreement.arrived:
                    self._work.wait_for(
                        lambda: self._outcome is not None or not self._has_room(), _LINGER
                    )
                if self._outcome is not None:
                    break
            self._agree()
        self._leave()

    # Agreement, on whichever thread has that job.

    def _agree(self) -> None:
        """Does one bounded piece of work: a report, or a look for the verdict."""
        start = time.perf_counter()
        agreement = self._agreement
        try:
            if agreement.arrived:
                with TraceAnnotation("hostglobal.agree"):
                    verdict = agreement.poll() or self._watch()
            elif self._pending and (self.agreeing or agreement.alone):
                self._arrived_at = start
                with TraceAnnotation("hostglobal.agree"):
                    verdict = self._offer()
            elif self._waited() > min(_TICK, self._options.timeout):  # on this host's own loader
                self._arrived_at = start
                verdict = agreement.poll() or self._watch()
            else:
                return
        except Exception as cause:
            error = HostFailedError(
                f"at step {agreement.step}, lost the coordinator on host 0: {summarise(cause)}"
            )
            error.__cause__ = cause
            self._end(error)
            return
        if verdict is not None:
            self._recorder.agree_seconds += time.perf_counter() - self._arrived_at
            self._follow(verdict)

    def _offer(self) -> Verdict | None:
        with self._work:
            steps, reader = list(self._pending), self._reader
        if reader is None:
            return None
        if self._options.remainder == "pad" and steps[-1].report.kind == "dry":
            steps = [reader.fill(step) if step.report.kind == "dry" else step for step in steps]
            with self._work:
                for i, step in zip(range(len(self._pending)), steps):
                    self._pending[i] = step
        detail = steps[0].detail() if self._agreement.latest.wants_detail else None
        return self._agreement.offer([step.report for step in steps], detail)

    def _poll_interval(self) -> float:
        """Among few hosts, it adds at most a twentieth to the wait so far."""
        return self._agreement.pause(min((time.perf_counter() - self._arrived_at) / 20, _TICK))

    def _waited(self) -> float:
        since = self._waiting_since
        return 0.0 if since is None else time.monotonic() - since

    def _watch(self) -> Verdict | None:
        """Logs a long wait of the consumer's, and ends one that is too long."""
        waited = self._waited()
        if waited > self._options.timeout:
            return self._agreement.give_up(waited)
        if waited > self._warn_after:
            self._warn_after *= 2
            late = name_hosts(self._agreement.late())
            logger.warning(
                "%s: step %d has waited %.0f s for %s; it times out at %g s.",
                *(self._options.name, self._agreement.step, waited, late, self._options.timeout),
            )
        return None

    def _follow(self, verdict: Verdict | None) -> None:
        with self._news:
            if verdict is None or self._reader is None:
                return
            if verdict.last_host is not None:
                self._recorder.last_hosts[verdict.last_host] += 1
            if verdict.layout is not None:
                self._reader.learn(verdict.layout)
            for action in verdict.actions:
                if self._outcome is not None:  # by too many skips, or by a finalizer's `close`
                    return
                step = self._pending.popleft()
                if action == DELIVER:
                    self._outcomes.delivered()
                    self._ready.append(step)
                elif error := self._outcomes.skipped(step):
                    self._end(error)
                else:
                    self._room.notify()
            if verdict.ending is not None:
                self._end_with(verdict.ending)
            self._news.notify()

    def _end_with(self, ending: Ending) -> None:
        self._end(self._outcomes.ended(ending, self._pending[0] if self._pending else None))

    def _end(self, outcome: BaseException) -> None:
        with self._news:
            if self._outcome is None:
                self._outcome = outcome
            self._reader = None
            self._pending.clear()
            for condition in (self._room, self._work, self._news):
                condition.notify_all()

    def _leave(self) -> None:
        with self._work:
            tells, self._tells_peers = self._tells_peers, False
        if tells:
            with contextlib.suppress(Exception):  # with no coordinator, there is nobody to tell
                self._agreement.leave()


_live: "weakref.WeakSet[Prefetcher]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Runs before JAX's own hook, which takes the coordinator away once all hosts reach it.

    A thread that returns from the store or from JAX during finalization crashes the process.
    """
    runs = list(_live)
    for run in runs:
        run.close()
    grace = max((run.grace for run in runs), default=0.0)
    for reader, seconds in ((False, grace), (True, 2.0)):
        deadline = time.monotonic() + seconds
        for run in runs:
            run.join(deadline - time.monotonic(), reader=reader)
