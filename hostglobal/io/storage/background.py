"""Threads that work ahead.

`submit` and `in_parallel` use one pool that the whole process shares. A `ThreadPoolExecutor` would
not do: one of its threads that is stuck, as on a dead mount, keeps the process from exiting.
"""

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

from hostglobal.base import exit_hooks, progress

_SHARED_THREADS = 32  # more than there are cores, since they mostly wait for a store
_SECONDS_TO_FINISH = 3.0  # for the jobs that are under way when the process exits

Item = TypeVar("Item")
Result = TypeVar("Result")
_Task = tuple[Future[Any], Callable[[], Any]]  # a job, after the future for its result

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Pool:
    """Up to `max_threads` threads, started as they are needed. Jobs begin in order."""

    def __init__(self, max_threads: int, name: str) -> None:
        self._max_threads = max_threads
        self._name = name
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        # A None in the queue tells a thread to stop.
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle_threads = threading.Semaphore(0)
        self._is_closed = False

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        """Queues a job. It must not wait for another job, which may never get a thread."""
        # A job that is part of some watched work reports to the same watcher.
        watcher = progress.current_watcher()
        if watcher is not None:
            job = functools.partial(_run_watched, watcher, job)

        future: Future[Result] = Future()
        if self._is_closed:
            self._run_or_cancel(future, job)
            return future

        self._tasks.put((future, job))
        has_idle_thread = self._idle_threads.acquire(blocking=False)
        if not has_idle_thread and len(self._threads) < self._max_threads:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def close(self) -> None:
        """Cancels the jobs that have not begun. It takes no lock, so a finalizer may call it."""
        self._is_closed = True
        self._tasks.put(None)

    def _work(self) -> None:
        for task in iter(self._tasks.get, None):
            self._run_or_cancel(*task)
            del task  # or an idle thread would keep its last result in memory
            self._idle_threads.release()

        # A job that was submitted just as the pool closed lies behind the None.
        with contextlib.suppress(queue.Empty):
            for task in iter(self._tasks.get_nowait, None):
                self._run_or_cancel(*task)
        self._tasks.put(None)  # for the next thread

    def _run_or_cancel(self, future: Future[Any], job: Callable[[], Any]) -> None:
        if self._is_closed:
            future.cancel()
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def _run_watched(watcher: progress.Watcher, job: Callable[[], Result]) -> Result:
    with progress.watched_by(watcher):
        return job()


submit = Pool(_SHARED_THREADS, "read-ahead").submit


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], at_once: int
) -> Iterator[Result]:
    """Like `map`, but works on up to `at_once` items at a time."""
    if at_once == 1:
        yield from map(work, items)
        return

    futures: collections.deque[Future[Result]] = collections.deque()
    for item in items:
        futures.append(submit(functools.partial(work, item)))
        if len(futures) == at_once:
            yield futures.popleft().result()
    for future in futures:
        yield future.result()


def _close_all() -> None:
    """Closes every pool, and waits a little for the jobs that are under way.

    A thread that returns from native code while the interpreter finalizes crashes the process.
    """
    pools = list(_pools)
    for pool in pools:
        pool.close()

    deadline = time.monotonic() + _SECONDS_TO_FINISH
    for pool in pools:
        for thread in pool._threads:
            thread.join(max(0.0, deadline - time.monotonic()))


def _reset_all() -> None:
    """Starts every pool anew in a forked child, which has none of its parent's threads."""
    for pool in _pools:
        pool._reset()


exit_hooks.register(exit_hooks.Stage.THREAD_POOLS, _close_all)
os.register_at_fork(after_in_child=_reset_all)
