"""How a stream's threads wait: for each other, for a step that is late, and at exit."""

import atexit
import contextlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from hostglobal.base.errors import name_hosts
from hostglobal.stream.agreement import messages
from hostglobal.stream.agreement.member import Member
from hostglobal.stream.agreement.reports import Ending, Verdict
from hostglobal.stream.options import Options

logger = logging.getLogger("hostglobal")

WARN_AFTER = 30.0  # seconds of waiting before the late hosts are logged, and again at each double
TICK = 0.25  # how often a long wait looks up
READER_GRACE = 1.0  # how long closing waits for a batch that is being read
_COORDINATOR_GRACE = 5.0


class Bell:
    """Wakes one waiter, now or when it next waits.

    Nobody ever holds it, unlike a condition's lock. So it can be rung from a finalizer, and
    Ctrl-C at any line leaves no other thread blocked.
    """

    def __init__(self) -> None:
        self._silent = threading.Lock()

    def ring(self) -> None:
        if self._silent.locked():
            with contextlib.suppress(RuntimeError):  # another thread has just rung
                self._silent.release()

    def wait(self, seconds: float = -1) -> bool:
        return self._silent.acquire(timeout=seconds)

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            self.wait(left)


class Patience:
    """The clock on the consumer's wait for a step. Time spent elsewhere does not count."""

    def __init__(self, member: Member, options: Options) -> None:
        self._member = member
        self._options = options
        self._since: float | None = None
        self._warn_after = WARN_AFTER
        self.tick = min(TICK, options.timeout / 4)
        self.grace = _COORDINATOR_GRACE + member.slack  # for the store to carry an ending

    def start(self) -> None:
        self._since, self._warn_after = time.monotonic(), WARN_AFTER

    def stop(self) -> None:
        self._since = None

    @property
    def waited(self) -> float:
        since = self._since
        return 0.0 if since is None else time.monotonic() - since

    def watch(self) -> Verdict | None:
        """Logs a long wait, and ends one that is too long on every host."""
        waited, options = self.waited, self._options
        if waited > options.timeout:
            return self._member.give_up(waited)
        if waited > self._warn_after:
            self._warn_after *= 2
            late = name_hosts(self._member.late())
            waits = f"step {self._member.step} has waited {waited:.0f} s for {late}"
            text = self._member.with_machines(f"{waits}; it times out at {options.timeout:g} s.")
            logger.warning("%s: %s", options.name, text)
        return None

    def unanswered(self) -> Ending | None:
        """An ending for this host alone, if even the timeout has not come through the store."""
        if (waited := self.waited) > self._options.timeout + self.grace:
            return messages.coordinator_silent(self._member.step, waited)
        return None


def start_thread(target: Callable[[], None], job: str, name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"hostglobal-{job}-{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread | None, seconds: float) -> bool:
    """Whether a thread has ended within so many seconds."""
    if thread is not None and thread is not threading.current_thread():
        thread.join(min(max(seconds, 0), threading.TIMEOUT_MAX))
    return thread is None or not thread.is_alive()


class _Run(Protocol):
    patience: Patience
    read_thread: threading.Thread | None
    agree_thread: threading.Thread | None

    def close(self) -> None: ...


_live: "weakref.WeakSet[_Run]" = weakref.WeakSet()
close_at_exit = _live.add
os.register_at_fork(after_in_child=_live.clear)


@atexit.register
def _close_all() -> None:
    """Runs before JAX's own hook, which takes the coordinator away once all hosts reach it.

    A thread that returns from the store or from JAX during finalization crashes the process.
    """
    runs = list(_live)
    for run in runs:
        run.close()
    deadline = time.monotonic() + max((run.patience.grace for run in runs), default=0.0)
    for run in runs:
        join(run.agree_thread, deadline - time.monotonic())
    deadline = time.monotonic() + 2 * READER_GRACE
    for run in runs:
        join(run.read_thread, deadline - time.monotonic())
