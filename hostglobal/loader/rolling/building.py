"""A wave's build, on a thread of its own, and the wait for it.

A `Build` goes on for as long as somebody holds it. So a loader that is closed, dropped or moved
stops the builds that it no longer needs, just by letting go of them.

A build may rightly take longer than any timeout. So a `Wait` gives up only once the build has
shown no sign of life for that long. Meanwhile it logs how far the build has come, and passes each
sign on, for the other hosts.
"""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from hostglobal.base import exit_hooks
from hostglobal.base.errors import HostTimeoutError, StateError, printable
from hostglobal.base.progress import Abandoned, Watcher, watched_by
from hostglobal.io.storage.background import Pool

logger = logging.getLogger("hostglobal")

# All are in seconds.
LOG_AFTER = 5.0
_BETWEEN_LOG_LINES = 30.0
_TICK = 0.05

_MOST_BUILDS = 256  # at once. Each part of a mix may have one, and none must queue behind another
_threads = Pool(_MOST_BUILDS, "wave-builder")
_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()

Result = TypeVar("Result")


class Build(Generic[Result]):
    """Some work in the background, which begins at once. `name` is what messages call it."""

    def __init__(self, name: str, work: Callable[[], Result]) -> None:
        self.name = name
        self._work = work
        self.start()

    def start(self) -> None:
        """Begins the work, perhaps for a second time."""
        self.watcher = Watcher()
        _watchers.add(self.watcher)
        weakref.finalize(self, _abandon, self.watcher)

        # The work must see the caller's context, which says whether this is `hostglobal prepare`.
        job = functools.partial(_run, self.watcher, self._work)
        self.future = _threads.submit(functools.partial(contextvars.copy_context().run, job))

    @property
    def has_succeeded(self) -> bool:
        future = self.future
        return future.done() and not future.cancelled() and future.exception() is None


def _run(watcher: Watcher, work: Callable[[], Result]) -> Result:
    with watched_by(watcher):
        return work()


def _abandon(watcher: Watcher) -> None:
    watcher.is_abandoned = True


def _abandon_all() -> None:
    """Stops every build, so that its thread has ended before Python does."""
    for watcher in list(_watchers):
        _abandon(watcher)


exit_hooks.register(exit_hooks.Stage.REQUESTS, _abandon_all)


@dataclasses.dataclass
class WaitOptions:
    """How to wait for builds. The defaults are for a command, which has no peers and no timeout."""

    timeout: float = math.inf
    on_sign_of_life: Callable[[], None] = lambda: None


class NoLongerWantedError(Exception):
    """Ends a wait that is not wanted. Do not keep it, since its traceback holds the build."""


class _ThisThread(threading.local):
    """No context variable would do, since a build inherits those, and may outlive its reader."""

    def __init__(self) -> None:
        self.is_wanted: Callable[[], bool] = lambda: True


_this_thread = _ThisThread()


@contextlib.contextmanager
def waiting_only_while(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """Has each wait that this thread makes inside ask `is_wanted` again and again.

    Once it says no, the wait raises `NoLongerWantedError`.
    """
    outer = _this_thread.is_wanted
    _this_thread.is_wanted = is_wanted
    try:
        yield
    finally:
        _this_thread.is_wanted = outer


class Wait:
    """One wait, for one build or for several in turn.

    Args:
      options: The timeout, and whom to tell of progress.

    Attributes:
      seconds: How long it has been blocked.
      last_name: That of the latest build that it was blocked by.
    """

    def __init__(self, options: WaitOptions) -> None:
        self._options = options
        self._log_after = LOG_AFTER
        self.seconds = 0.0
        self.last_name = ""

    def result_of(self, build: Build[Result]) -> Result:
        """Waits for a build, and gives its result or raises its error."""
        if not build.future.done():
            self._wait_for(build)
        try:
            return build.future.result()
        except (Abandoned, concurrent.futures.CancelledError):
            raise StateError(f"{build.name} was not built, since the process is exiting.") from None

    def _wait_for(self, build: Build[Result]) -> None:
        self.last_name = build.name
        signs_seen = build.watcher.signs_of_life
        silent_seconds = 0.0
        while not build.future.done():
            if not _this_thread.is_wanted():
                raise NoLongerWantedError
            started_at = time.monotonic()
            concurrent.futures.wait([build.future], _TICK)
            passed = time.monotonic() - started_at
            self.seconds += passed
            silent_seconds += passed

            signs = build.watcher.signs_of_life
            if signs != signs_seen or build.future.done():
                signs_seen = signs
                silent_seconds = 0.0
                self._options.on_sign_of_life()
            if silent_seconds > self._options.timeout:
                raise HostTimeoutError(
                    f"{build.name} has made no progress for {silent_seconds:.1f} s "
                    f"({build.watcher}). Look at its function and its store for what is stuck, or "
                    "raise timeout."
                )

            if self.seconds > self._log_after:
                self._log_after = self.seconds + _BETWEEN_LOG_LINES
                name = printable(build.name)
                logger.warning("Waiting for %s, for %.0f s: %s.", name, self.seconds, build.watcher)
