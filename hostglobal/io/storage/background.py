"""Threads that work ahead. An executor would not do: a stuck thread of its blocks the exit."""

import atexit
import collections
import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

_EXIT_GRACE = 3.0
Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool:
    """Up to so many threads, started as they are needed. Jobs begin in order."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._start_anew()
        _pools.add(self)

    def _start_anew(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._is_closing = False

    def submit(self, job: Callable[[], Result]) -> "Future[Result]":
        """A job must not wait for another job."""
        future: Future[Result] = Future()
        if self._is_closing:
            self._run(future, job)  # which cancels it
            return future
        self._jobs.put((future, job))
        if not self._idle.acquire(blocking=False) and len(self._threads) < self._most:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            self._run(*item)
            del item
            self._idle.release()
        self._cancel_the_rest()
        self._jobs.put(None)  # for the next thread

    def _cancel_the_rest(self) -> None:
        """A job that was submitted just as it closed."""
        with contextlib.suppress(queue.Empty):
            while (item := self._jobs.get_nowait()) is not None:
                self._run(*item)

    def _run(self, future: "Future[Any]", job: Callable[[], Any]) -> None:
        if self._is_closing:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    def close(self) -> None:
        """Cancels the jobs that have not begun. It takes no lock, so a finalizer may call it."""
        self._is_closing = True
        self._jobs.put(None)


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], at_once: int
) -> Iterator[Result]:
    """Like `map`, but works on so many items at once."""
    if at_once == 1:
        yield from map(work, items)
        return
    started: collections.deque[Future[Result]] = collections.deque()
    for item in items:
        started.append(submit(functools.partial(work, item)))
        if len(started) == at_once:
            yield started.popleft().result()
    yield from (each.result() for each in started)


def _close_all() -> None:
    """A thread that returns from native code during finalization crashes the process."""
    pools, deadline = list(_pools), time.monotonic() + _EXIT_GRACE
    for pool in pools:
        pool.close()
    for thread in (thread for pool in pools for thread in pool._threads):
        thread.join(max(0.0, deadline - time.monotonic()))


def _after_fork() -> None:
    for pool in _pools:
        pool._start_anew()


_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
submit = Pool(32, "read-ahead").submit  # they mostly wait for a store
atexit.register(_close_all)
os.register_at_fork(after_in_child=_after_fork)
