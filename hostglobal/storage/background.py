"""Threads that read ahead. An executor would not do: a stuck thread of its blocks the exit."""

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_THREADS = 32  # they mostly wait for a store
_EXIT_GRACE = 3.0
Result = TypeVar("Result")


class _Pool:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._is_closing = False

    def submit(self, job: Callable[[], Result]) -> "Future[Result]":
        """A job must not wait for another job."""
        future: Future[Result] = Future()
        self._jobs.put((future, job))
        if not self._idle.acquire(blocking=False) and len(self._threads) < _THREADS:
            self._threads.append(
                threading.Thread(target=self._work, name="read-ahead", daemon=True)
            )
            self._threads[-1].start()
        return future

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            self._run(*item)
            del item
            self._idle.release()

    def _run(self, future: "Future[Any]", job: Callable[[], Any]) -> None:
        if self._is_closing:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    def close(self) -> None:
        """A thread that returns from native code during finalization crashes the process."""
        self._is_closing, deadline = True, time.monotonic() + _EXIT_GRACE
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))


_pool = _Pool()
submit = _pool.submit
atexit.register(_pool.close)
os.register_at_fork(after_in_child=lambda: _Pool.__init__(_pool))
