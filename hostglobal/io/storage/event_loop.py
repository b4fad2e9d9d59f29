"""The one thread that makes all of a process's requests, many at once.

The rest of the package is synchronous. Any thread hands `run` some coroutine functions, and waits
while they run on this thread's event loop. The thread starts at the first request.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from hostglobal.base import exit_hooks
from hostglobal.base.errors import SourceError

_REQUESTS_AT_ONCE = 128  # for the whole process
_SECONDS_TO_SETTLE = 0.05  # for obstore's threads to notice that their requests were cancelled
_SECONDS_TO_CLOSE = 2.0

Result = TypeVar("Result")
Job = Callable[[], Awaitable[Result]]


class _LoopThread:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._process_id: int | None = None  # of the process that started the thread
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._is_closed = False

    def refuse_if_forked(self) -> None:
        """Raises in a fork, which has neither this thread nor obstore's to make its requests."""
        if self._process_id not in (None, os.getpid()):
            raise SourceError(
                "this process was forked from one that had read a URL, and so would hang on its "
                "own. Start workers by spawning them."
            )

    def run(self, jobs: Sequence[Job[Result]]) -> list[Result]:
        """Runs jobs together, and gives their results in order. One that fails cancels the rest."""
        future = self._submit(functools.partial(self._run_all, jobs))
        try:
            return future.result()
        finally:
            future.cancel()  # in case the wait was interrupted, as by Ctrl-C

    async def run_for_another_loop(self, job: Job[Result]) -> Result:
        """Runs one job, for a library that has an event loop of its own."""
        return await asyncio.wrap_future(self._submit(functools.partial(self._run_in_turn, job)))

    def _submit(
        self, work: Callable[[], Coroutine[Any, Any, Result]]
    ) -> concurrent.futures.Future[Result]:
        self.refuse_if_forked()
        with self._lock:
            if self._is_closed:
                raise concurrent.futures.CancelledError
            if self._loop is None:
                self._loop = self._start()
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    def _start(self) -> asyncio.AbstractEventLoop:
        self._process_id = os.getpid()
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="requests", daemon=True).start()
        return loop

    async def _run_all(self, jobs: Sequence[Job[Result]]) -> list[Result]:
        tasks = [asyncio.ensure_future(self._run_in_turn(job)) for job in jobs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _run_in_turn(self, job: Job[Result]) -> Result:
        async with self._slots:
            return await job()

    def close(self) -> None:
        """Cancels all requests, so that obstore does not call into an interpreter that exits."""
        if self._loop is None or self._process_id != os.getpid():
            return
        with self._lock:
            self._is_closed = True
        cancelling = asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), self._loop)
        with contextlib.suppress(TimeoutError):
            cancelling.result(_SECONDS_TO_CLOSE)


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    if not tasks:
        return
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await asyncio.sleep(_SECONDS_TO_SETTLE)


_thread = _LoopThread()
run = _thread.run
run_for_another_loop = _thread.run_for_another_loop
refuse_if_forked = _thread.refuse_if_forked
exit_hooks.register(exit_hooks.Stage.REQUESTS, _thread.close)
