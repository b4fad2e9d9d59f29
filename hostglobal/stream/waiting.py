"""How a stream's threads wait: for each other, for a step that is late, and at exit.

A `Bell` is how one thread wakes another. `Patience` times the consumer's wait, and turns a long
one into a warning and then a timeout. The hook at the end stops the threads of every stream that
is still open when Python exits.
"""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from hostglobal.base import exit_hooks
from hostglobal.base.errors import name_hosts
from hostglobal.stream.agreement import heartbeats, messages, store
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.reports import Ending, Verdict
from hostglobal.stream.options import Options

logger = logging.getLogger("hostglobal")

# All are in seconds.
WARN_AFTER = 30.0  # of waiting before the late hosts are logged, and again at each double
TICK = 0.25  # how often a long wait looks up
READER_GRACE = 1.0  # how long closing waits for a batch that is being read
_COORDINATOR_GRACE = 5.0  # how long the store may take to answer, before it counts as gone


class Bell:
    """Wakes one waiter, now or when it next waits.

    It is a lock used backwards: waiting acquires it, and ringing releases it. Nobody ever holds it
    on another's behalf, unlike a condition's lock. So it can be rung from a finalizer, and Ctrl-C
    at any line leaves no other thread blocked.

    A wait may end for a ring that is out of date, so a waiter must always test its condition again.
    """

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        if self._silent.locked():
            with contextlib.suppress(RuntimeError):  # another thread has just rung
                self._silent.release()

    def wait(self, seconds: float = -1) -> bool:
        """Waits for a ring, by default for ever. Returns whether one came."""
        return self._silent.acquire(timeout=seconds)

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        """Waits until `condition` holds, or for `seconds`. It is tested at each ring."""
        deadline = time.monotonic() + seconds
        while not condition():
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return
            self.wait(seconds_left)


class Patience:
    """The clock on the consumer's wait for a step.

    It runs only while the consumer is blocked, so a loop that spends an hour on a checkpoint does
    not time out. The consumer starts and stops it, and the agreeing thread reads it.

    It starts again whenever each late host has shown that it waits for a wave which is getting on.
    """

    def __init__(self, member: Member, options: Options) -> None:
        self._member = member
        self._options = options
        self._started_at: float | None = None
        self._warn_after = WARN_AFTER
        self._heartbeats = heartbeats.Listener()
        self._listened_at = 0.0
        self._excused_until = 0.0  # the time up to which the wait does not count
        self.tick = min(TICK, options.timeout / 4)
        self.grace = _COORDINATOR_GRACE + member.slack  # for the store to carry an ending

    def start(self) -> None:
        self._warn_after = WARN_AFTER
        self._started_at = time.monotonic()

    def stop(self) -> None:
        self._started_at = None

    @property
    def waited(self) -> float:
        """The seconds for which the consumer has been blocked, or 0 if it is not."""
        started_at = self._started_at  # read once, since the consumer may clear it at any time
        return 0.0 if started_at is None else time.monotonic() - started_at

    @property
    def _overdue(self) -> float:
        """As much of that as counts toward the timeout."""
        return min(self.waited, time.monotonic() - self._excused_until)

    def _excuse_building(self) -> None:
        """Takes off the clock the time in which all the late hosts were waiting for waves."""
        if self._member.alone:
            self._excused_until = heartbeats.own_last_beat()
            return

        # Listening costs calls to the store, so it is done only a few times within a timeout.
        now = time.monotonic()
        pause = min(self._options.timeout, WARN_AFTER) / 2
        if self._overdue < pause or now - self._listened_at < pause / 2:
            return
        self._listened_at = now
        if self._heartbeats.listen():
            heard_since = self._heartbeats.all_heard_since(self._member.late())
            self._excused_until = max(self._excused_until, heard_since)

    def watch(self) -> Verdict | None:
        """Logs a long wait, and ends one that is too long on every host."""
        self._excuse_building()
        waited = self._overdue
        if waited > self._options.timeout:
            return self._member.give_up(waited)
        if waited > self._warn_after:
            self._warn_after *= 2
            self._warn(waited)
        return None

    def _warn(self, waited: float) -> None:
        late_hosts = name_hosts(self._member.late())
        message = (
            f"step {self._member.step} has waited {waited:.0f} s for {late_hosts}; it times out at "
            f"{self._options.timeout:g} s."
        )
        logger.warning("%s: %s", self._options.name, self._member.with_machines(message))

    def unanswered(self) -> Ending | None:
        """An ending for this host alone, if even the timeout has not come through the store."""
        waited = self._overdue
        if waited > self._options.timeout + self.grace:
            return messages.coordinator_silent(store.name_coordinator(), self._member.step, waited)
        return None


def start_thread(target: Callable[[], None], job: str, name: str) -> threading.Thread:
    """Starts a thread for the stream of that name."""
    # It is a daemon, so that a loader that is stuck for ever cannot keep the process alive.
    thread = threading.Thread(target=target, name=f"hostglobal-{job}-{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread | None, seconds: float) -> bool:
    """Waits up to `seconds` for a thread to end, and returns whether it has."""
    if thread is None:
        return True
    # A user's iterator may close its own stream, and so call this on the reading thread.
    if thread is not threading.current_thread():
        seconds = min(max(seconds, 0), threading.TIMEOUT_MAX)
        thread.join(seconds)
    return not thread.is_alive()


class _Run(Protocol):
    """What the exit hook needs of a `Prefetcher`."""

    patience: Patience
    read_thread: threading.Thread | None
    agree_thread: threading.Thread | None

    def close(self) -> None: ...


_live_runs: "weakref.WeakSet[_Run]" = weakref.WeakSet()


def close_at_exit(run: _Run) -> None:
    """Has a run closed when Python exits, without keeping it alive until then."""
    _live_runs.add(run)


def _close_all() -> None:
    """Closes every run, and waits a little for its threads.

    A thread that returns from the store or from JAX during finalization crashes the process. This
    runs before JAX's own hook, which takes the coordinator away once all hosts reach it.
    """
    runs = list(_live_runs)
    for run in runs:
        run.close()

    longest_grace = max((run.patience.grace for run in runs), default=0.0)
    deadline = time.monotonic() + longest_grace
    for run in runs:
        join(run.agree_thread, deadline - time.monotonic())

    # A reader is in the user's code, which may never return, so it gets less time.
    deadline = time.monotonic() + 2 * READER_GRACE
    for run in runs:
        join(run.read_thread, deadline - time.monotonic())


exit_hooks.register(exit_hooks.Stage.STREAMS, _close_all)

# A forked child has none of the threads, and must not tell its parent's peers that it has left.
os.register_at_fork(after_in_child=_live_runs.clear)
