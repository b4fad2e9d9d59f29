"""The threads between a host's feed and its consumer.

Reading and agreeing have a thread each, so that a stuck loader holds up neither the steps before
it nor the news of a timeout. Only the agreeing thread calls the store, whose calls have no time
limit, so the consumer can always be interrupted. A host that is alone agrees on the reading thread;
with `prefetch=0` the consumer does it all.
"""

import contextlib
import time
import weakref
from collections.abc import Callable
from typing import Any

from hostglobal.base.errors import StateError, summarise
from hostglobal.stream import ambient, waiting
from hostglobal.stream.agreement import messages
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.feed import Feed
from hostglobal.stream.options import Options
from hostglobal.stream.stats import Recorder
from hostglobal.stream.step_queue import StepQueue
from hostglobal.stream.steps import Step, StepMaker, failed_step

_HEAD_START = 0.001  # for the consumer to dispatch its step, when the reader has time to spare
_LINGER = 0.002  # for a fast reader to add a step to a round, which takes about as long


class Prefetcher:
    """One run of a stream, from its start or a restore to its end or `close`."""

    def __init__(
        self,
        feed: Feed,
        cursor: Any,
        maker: StepMaker,
        member: Member,
        options: Options,
        recorder: Recorder,
        settings: ambient.Ambient,
    ) -> None:
        # A feed often leads back to the stream's owner, which idle threads must not keep alive.
        self._feed = weakref.ref(feed)
        self._cursor = cursor
        self._maker = maker
        self._member = member
        self._settings = settings
        self.patience = waiting.Patience(member, options)
        self._queue = StepQueue(maker, member, self.patience, options, recorder, feed.knows_rows)
        self._room, self._work, self._news = (waiting.Bell() for _ in range(3))
        self._halt: BaseException | None = None  # the consumer's, raised in place of ready steps
        self._reading = self.agreeing = False
        self._tells_peers = True
        self.read_thread = self.agree_thread = None
        # Both start idle: a thread cannot be started later, from a finalizer or at exit.
        if options.prefetch:
            self.read_thread = waiting.start_thread(self._read_loop, "read", options.name)
        if options.prefetch and not member.alone:
            self.agree_thread = waiting.start_thread(self._agree_loop, "agree", options.name)
        waiting.close_at_exit(self)

    def _over(self) -> bool:
        return self._halt is not None or self._queue.outcome is not None

    # The consumer's side.

    def head(self, *, agreed: bool = True) -> Step:
        """The next step, which stays the next until it is released. Raises at the end."""
        pending, ready = self._queue.pending, self._queue.ready
        if not self._reading or (agreed and not self.agreeing):
            self._settings = ambient.capture(self._settings)
            self._reading, self.agreeing = True, agreed
            self._wake_threads()
        if not ready:
            self._await(lambda: bool(ready or (pending and not agreed)))
        # A step joins `ready` before it leaves `pending`, so in this order none is missed.
        own = None if agreed else next(iter(pending.copy()), None)
        step = ready[0] if ready else own
        if self._halt is None and step is not None and step.error is None:
            return step
        error = self._halt or (step.error if step else self._queue.outcome)
        assert error is not None
        raise StopIteration if isinstance(error, StopIteration) else error

    def release(self, step: Step) -> None:
        """Makes room for another step. Doing so twice is no harm."""
        ready = self._queue.ready
        if ready and ready[0] is step:
            ready.popleft()
        if self._queue.is_low():
            self._room.ring()

    def close(self, *, tell_peers: bool = True) -> None:
        """Stops both threads, without waiting for them or for peers."""
        self._tells_peers &= tell_peers
        if self._queue.ready or not self._over():
            self._stop(StateError("this iterator is closed. Make a new one."))
        if self.read_thread is None:
            self._finish()

    def _stop(self, error: BaseException) -> None:
        self._halt = self._halt or error
        self._queue.ready.clear()
        self._wake_threads()

    def _await(self, done: Callable[[], bool]) -> None:
        try:
            self.patience.start()
            if self.read_thread is None:
                self._do_it_all(done)
                return
            while not done() and not self._over():
                if self._news.wait(self.patience.tick):
                    continue
                self._wake_threads()  # in case Ctrl-C came between a change and its bell
                verdict = self.patience.watch() if self._member.alone else None
                if ending := verdict.ending if verdict else self.patience.unanswered():
                    self._stop(self._queue.outcomes.ended(ending, None))
        finally:
            self.patience.stop()

    def _do_it_all(self, done: Callable[[], bool]) -> None:
        try:
            while not self._over() and not done():
                if not self._queue.pending:
                    with ambient.applied(ambient.capture(self._settings)):
                        self._read()
                    continue
                if self._member.arrived:
                    time.sleep(self._queue.poll_interval())
                self._queue.agree(may_offer=True)
        except BaseException:  # Ctrl-C may have cut a read or a round in half
            self.close()
            raise
        if self._over():
            self._finish()

    # The threads.

    def _read(self) -> bool:
        """Adds a step to the pending ones. Returns whether more may follow."""
        if (feed := self._feed()) is None:
            return False
        step = self._maker.read(feed, self._cursor)
        self._cursor = step.cursor
        if not self._over():
            self._queue.add(step)
        return not self._maker.is_last(step)

    def _read_loop(self) -> None:
        queue, more = self._queue, True
        while not self._reading and not self._over():
            self._room.wait()
        with ambient.applied(self._settings):
            while more:
                idle_since = time.perf_counter()
                is_full = not queue.has_room()
                while is_full and not queue.is_low() and not self._over():
                    self._room.wait()
                if queue.ready and time.perf_counter() - idle_since > 5 * _HEAD_START:
                    time.sleep(_HEAD_START)
                if self._over():
                    break
                try:
                    more = self._read()
                except BaseException as error:  # SystemExit would end only this thread
                    queue.pending.append(failed_step(error))
                    more = False
                while self._member.alone and queue.pending and not self._over():
                    queue.agree(may_offer=True)
                (self._work if self.agreeing and not self._member.alone else self._news).ring()
        if self._member.alone:
            self._finish()

    def _agree_loop(self) -> None:
        queue, member = self._queue, self._member
        while not self._over():
            if member.arrived:
                self._work.wait_for(self._over, queue.poll_interval())
            elif not (self.agreeing and queue.pending):
                self._work.wait(member.pause(self.patience.tick))
            if queue.pending and not member.arrived:
                self._linger()
            if not self._over():
                queue.agree(may_offer=self.agreeing)
            if queue.ready:
                self._news.ring()
            if queue.is_low():
                self._room.ring()
        self._finish()

    def _linger(self) -> None:
        """Waits for further steps to join a round, for as long as they come quickly."""
        queue, count = self._queue, 0
        while count < (count := len(queue.pending)) and not queue.fills_a_round():
            self._work.wait_for(lambda: self._over() or len(queue.pending) > count, _LINGER)

    def _wake_threads(self) -> None:
        self._room.ring()
        self._work.ring()

    def _finish(self) -> None:
        """The last act of whichever thread agrees."""
        self._queue.pending.clear()
        if self._halt is not None:
            self._queue.ready.clear()
        self._room.ring()
        self._news.ring()
        tells, self._tells_peers = self._tells_peers, False
        if tells:
            member, error = self._member, self._queue.outcome
            why = messages.failed(member.step, {member.host: summarise(error)}) if error else None
            with contextlib.suppress(Exception):  # with no coordinator, there is nobody to tell
                member.leave(why)
