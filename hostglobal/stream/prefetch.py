"""The threads between a host's feed and its consumer.

Reading and agreeing have a thread each, so that a stuck loader holds up neither the steps before
it nor the news of a timeout. A host that is alone agrees on the reading thread. With `prefetch=0`
there are no threads, and the consumer does it all.

The consumer can be interrupted at any line by Ctrl-C, and any thread can be entered at any line
by a finalizer that closes the stream. These rules make that safe:

- No lock is shared. Threads pass steps through the deques of a `StepQueue`, and wake each other
  with a `Bell`.
- A change is made first, and its bell is rung second. Ctrl-C may come between the two, so a
  waiting consumer rings the bells again at each tick.
- Only the agreeing thread calls the store, whose calls have no time limit. So the consumer can
  always be interrupted, and `close` never blocks.
- No thread refers to the stream, nor while it is idle to the feed. So dropping a stream closes it.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from hostglobal.base.errors import StateError, summarise
from hostglobal.stream import ambient, waiting
from hostglobal.stream.agreement import messages
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.reports import Ending
from hostglobal.stream.feed import Feed
from hostglobal.stream.options import Options
from hostglobal.stream.stats import Recorder
from hostglobal.stream.step_queue import StepQueue
from hostglobal.stream.steps import Step, StepMaker, failed_step

# All are in seconds.
_HEAD_START = 0.001  # for the consumer to dispatch its step, when the reader has time to spare
_TIME_TO_SPARE = 5 * _HEAD_START  # a reader that was idle for longer can afford the head start
_LINGER = 0.002  # for a fast reader to add a step to a round, which takes about as long


class Prefetcher:
    """One run of a stream, from its start or a restore to its end or `close`."""

    def __init__(
        self,
        *,
        feed: Feed,
        cursor: Any,
        maker: StepMaker,
        member: Member,
        options: Options,
        recorder: Recorder,
        jax_settings: ambient.Ambient,
    ) -> None:
        # A feed often leads back to the stream's owner, which idle threads must not keep alive.
        self._feed = weakref.ref(feed)
        self._cursor = cursor  # after the last step that was read
        self._maker = maker
        self._member = member
        self._jax_settings = jax_settings
        self.patience = waiting.Patience(member, options)
        self._queue = StepQueue(
            maker=maker,
            member=member,
            patience=self.patience,
            options=options,
            recorder=recorder,
            may_deepen=feed.knows_rows,
        )

        # Each bell has one thread that waits on it.
        self._reader_bell = waiting.Bell()  # there is room for a step
        self._agreer_bell = waiting.Bell()  # there is a step to report
        self._consumer_bell = waiting.Bell()  # there is a step to take

        # A run does nothing until it is asked for a step, because a restore may still replace it.
        # `element_spec` may start the reading alone. Once on, neither is ever turned off.
        self._is_reading = False
        self.is_agreeing = False

        # While it holds back, it reads no further than its first step.
        self._holds_back = False
        self._has_read = False
        self._has_released = False

        self._halt: BaseException | None = None  # set by `_stop`, and raised ahead of ready steps
        self._tells_peers = True  # whether they are still to be told when this run ends

        # Both start idle: a thread cannot be started later, from a finalizer or at exit.
        self.read_thread: threading.Thread | None = None
        self.agree_thread: threading.Thread | None = None
        if options.prefetch:
            self.read_thread = waiting.start_thread(self._read_loop, "read", options.name)
        if options.prefetch and not member.alone:
            self.agree_thread = waiting.start_thread(self._agree_loop, "agree", options.name)
        waiting.close_at_exit(self)

    def _is_over(self) -> bool:
        """Whether no more steps will become ready. Once true, it stays true."""
        return self._halt is not None or self._queue.outcome is not None

    def _wake_threads(self) -> None:
        self._reader_bell.ring()
        self._agreer_bell.ring()

    # The consumer's side.

    def begin_with_one_step(self) -> None:
        """Starts on the first step before it is asked for, and on no other until the second is."""
        self._holds_back = True
        self._begin(agreed=True)

    def _begin(self, *, agreed: bool) -> None:
        # The settings come first, since the reader uses them as soon as it sees the flag.
        self._jax_settings = ambient.capture(self._jax_settings)
        self._is_reading = True
        self.is_agreeing = agreed
        self._wake_threads()

    def head(self, *, agreed: bool = True) -> Step:
        """Waits for the next step and returns it, or raises whatever has ended the run.

        The step stays the next until it is released, so an interrupted call loses nothing.

        Args:
          agreed: If False, a step that only this host has seen will do, and peers hear nothing.
        """
        pending = self._queue.pending
        ready = self._queue.ready
        if not self._is_reading or (agreed and not self.is_agreeing):
            self._begin(agreed=agreed)
        if self._holds_back and self._has_released:
            self._holds_back = False
            self._reader_bell.ring()
        if not ready:
            self._await(lambda: bool(ready or (pending and not agreed)))

        # A step joins `ready` before it leaves `pending`, so in this order none is missed.
        unagreed = None if agreed else next(iter(pending.copy()), None)
        step = ready[0] if ready else unagreed

        if self._halt is not None:
            raise self._halt
        if step is not None and step.error is None:
            return step
        error = self._queue.outcome if step is None else step.error
        assert error is not None
        if isinstance(error, StopIteration):
            raise StopIteration  # a new one, so that the stored one gathers no traceback
        raise error

    def release(self, step: Step) -> None:
        """Lets go of the step that `head` gave, which makes room for another.

        Doing so twice is no harm, and a `next` that follows an interrupted one does.
        """
        ready = self._queue.ready
        if ready and ready[0] is step:
            ready.popleft()
        self._has_released = True
        if self._queue.is_low():
            self._reader_bell.ring()

    def close(self, *, tell_peers: bool = True) -> None:
        """Stops both threads, without waiting for them or for peers. A finalizer may call it."""
        if not tell_peers:
            self._tells_peers = False
        # A run that has been consumed to its end goes on raising what ended it.
        if self._queue.ready or not self._is_over():
            self._stop(StateError("this iterator is closed. Make a new one."))
        if self.read_thread is None:
            self._finish()

    def close_with(self, error: BaseException) -> None:
        """As `close`. From now on `head` raises this error, whatever may have ended the run."""
        self._halt = error
        self._stop(error)
        self.close(tell_peers=self.is_agreeing)

    def _stop(self, error: BaseException) -> None:
        """Ends the run on this host at once. If it is stopped twice, the first error stands."""
        if self._halt is None:
            self._halt = error
        self._queue.ready.clear()
        self._wake_threads()

    def _await(self, is_done: Callable[[], bool]) -> None:
        """Blocks until `is_done`, or until the run is over."""
        try:
            self.patience.start()
            if self.read_thread is None:
                self._work_without_threads(is_done)
                return
            while not is_done() and not self._is_over():
                if self._consumer_bell.wait(self.patience.tick):
                    continue
                self._wake_threads()  # in case Ctrl-C came between a change and its bell
                ending = self._overdue_ending()
                if ending is not None:
                    self._stop(self._queue.outcomes.error_for(ending, None))
        finally:
            self.patience.stop()

    def _overdue_ending(self) -> Ending | None:
        """The end of a wait that is too long, where the agreeing thread cannot bring it.

        A host that is alone has no such thread. On any other, it may be stuck in the store.
        """
        if self._member.alone:
            verdict = self.patience.watch()
            if verdict is not None:
                return verdict.ending
        return self.patience.unanswered()

    def _work_without_threads(self, is_done: Callable[[], bool]) -> None:
        """Reads and agrees on the consumer's own thread, for `prefetch=0`."""
        try:
            while not self._is_over() and not is_done():
                if not self._queue.pending:
                    with ambient.applied(ambient.capture(self._jax_settings)):
                        self._read()
                    continue
                if self._member.arrived:
                    time.sleep(self._queue.poll_interval())
                self._queue.agree(may_offer=True)
        except BaseException:
            # Ctrl-C may have cut a read or a round in half, and neither can be taken up again.
            self.close()
            raise
        if self._is_over():
            self._finish()

    # The reading thread.

    def _read_loop(self) -> None:
        queue = self._queue
        is_alone = self._member.alone
        while not self._is_reading and not self._is_over():
            self._reader_bell.wait()

        with ambient.applied(self._jax_settings):
            has_more = True
            while has_more:
                self._wait_for_room()
                if self._is_over():
                    break
                try:
                    has_more = self._read()
                except BaseException as error:  # SystemExit would end only this thread
                    queue.pending.append(failed_step(error))
                    has_more = False

                while is_alone and queue.pending and not self._is_over():
                    queue.agree(may_offer=True)
                if self.is_agreeing and not is_alone:
                    self._agreer_bell.ring()
                else:
                    self._consumer_bell.ring()
        if is_alone:
            self._finish()

    def _wait_for_room(self) -> None:
        """If the queue is full, waits until it is low."""
        queue = self._queue
        while self._holds_back and self._has_read and not self._is_over():
            self._reader_bell.wait()
        self._has_read = True

        idle_since = time.perf_counter()
        if not queue.has_room():
            while not queue.is_low() and not self._is_over():
                self._reader_bell.wait()

        # The consumer wakes this thread as it takes a step, and then has to dispatch that step to
        # the devices. Reading at once would compete with it for the GIL, and leave them idle.
        if queue.ready and time.perf_counter() - idle_since > _TIME_TO_SPARE:
            time.sleep(_HEAD_START)

    def _read(self) -> bool:
        """Adds a step to the pending ones. Returns whether more may follow."""
        feed = self._feed()  # held only for this call
        if feed is None:
            return False
        step = self._maker.read(feed, self._cursor)
        self._cursor = step.cursor
        if not self._is_over():
            self._queue.add(step)
        return not self._maker.is_last(step)

    # The agreeing thread.

    def _agree_loop(self) -> None:
        queue = self._queue
        member = self._member
        while not self._is_over():
            if member.arrived:
                # More steps cannot join a report that has been sent, so only the end cuts this.
                self._agreer_bell.wait_for(self._is_over, queue.poll_interval())
            elif not (self.is_agreeing and queue.pending):
                # With nothing to report it still looks up, in case the consumer's wait is long.
                self._agreer_bell.wait(member.pause(self.patience.tick))

            if queue.pending and not member.arrived and not self._holds_back:
                self._linger()
            if not self._is_over():
                queue.agree(may_offer=self.is_agreeing)

            if queue.ready:
                self._consumer_bell.ring()
            if queue.is_low():  # a dropped step makes room too
                self._reader_bell.ring()
        self._finish()

    def _linger(self) -> None:
        """Waits for further steps to join a round, for as long as they come quickly."""
        queue = self._queue
        steps_seen = 0

        def has_news() -> bool:
            return self._is_over() or len(queue.pending) > steps_seen

        while len(queue.pending) > steps_seen:
            steps_seen = len(queue.pending)
            if queue.fills_a_round():
                return
            self._agreer_bell.wait_for(has_news, _LINGER)

    def _finish(self) -> None:
        """Frees the steps that nobody will take, and tells peers that this host has left.

        It is the last act of whichever thread agrees. With no threads it may run more than once.
        """
        self._queue.pending.clear()
        if self._halt is not None:
            self._queue.ready.clear()  # a verdict may have added to it since `_stop`
        self._reader_bell.ring()
        self._consumer_bell.ring()

        if not self._tells_peers:
            return
        self._tells_peers = False
        member = self._member
        error = self._queue.outcome
        why = None
        if error is not None:
            why = messages.failed(member.step, {member.host: summarise(error)})
        with contextlib.suppress(Exception):  # with no coordinator, there is nobody to tell
            member.leave(why)
