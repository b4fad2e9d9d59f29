"""A host's pool of worker processes.

`Workers` gives each task to the least busy worker, after sending it whatever it lacks for that. A
worker that dies or is stuck fails only the task that it was at work on. It is replaced, and the
task that was queued behind is run again.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeVar

from hostglobal.base.errors import ConfigError, summarise
from hostglobal.data.examples.combining import Make, is_same_make
from hostglobal.data.examples.containers import Deferred
from hostglobal.data.lazy.readable import UnsendableLazyError
from hostglobal.io.cache import blocks
from hostglobal.loader.processing import ExampleProcessor, Processed, Seats, Unprocessed
from hostglobal.loader.workers import handle, ipc
from hostglobal.loader.workers.handle import WorkerHandle
from hostglobal.loader.workers.turns import Turn
from hostglobal.stream import ambient

logger = logging.getLogger("hostglobal")

_SHARE_OF_TIMEOUT = 0.8  # for one task, so that the error names the worker and not only its host
_LONGEST_TIME_LIMIT = 1e6  # seconds; `poll` takes no infinite wait

Result = TypeVar("Result")


class Task(NamedTuple):
    """Some examples for a worker to process."""

    part: int  # of the mix
    examples: Unprocessed
    positions: list[int]
    seats: Seats | None
    turn: Turn  # to be given a worker
    first_name: Callable[[], str]  # what errors call its first example
    is_wanted: Callable[[], bool]

    def describe(self) -> str:
        """What a worker that has this task is doing, for errors."""
        count = len(self.positions)
        return f"at work on {count} example(s), the first at index {self.first_name()}"


class Workers:
    """Starts some workers. Up to `handle.SLOTS` threads for each may call `process` at once.

    Args:
      count: How many.
      processor: What each runs.
      timeout: The stream's, of which a task may take most.
      may_be_random: Whether the loader lets the user's code have a random generator of its own.
        Then that is only warned of, here.

    Attributes:
      brief_wait: The seconds that a worker may spend on a task that is no longer wanted.
    """

    def __init__(
        self, count: int, processor: ExampleProcessor, timeout: float, *, may_be_random: bool
    ) -> None:
        self.count = count
        self._time_limit = min(timeout * _SHARE_OF_TIMEOUT, _LONGEST_TIME_LIMIT)
        self.brief_wait = self._time_limit * handle.ABANDONED_SHARE
        self._may_be_random = may_be_random
        self._processor = _store(processor, "the transform", warns=may_be_random)
        self._makes: dict[int, ipc.Stored] = {}  # each part's latest `Deferred.make`
        self._choosing = threading.RLock()  # held to choose a worker, or to start some
        self._workers: dict[int, WorkerHandle] = {}  # replaced and never changed, for `close`
        self._is_closed = False
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def start(self) -> None:
        """Starts the workers that are not running, even after `close`."""
        with self._choosing:
            self._is_closed = False
            self._start_missing()

    def _start_missing(self) -> None:
        """Replaces the workers that have ended, and waits until the new ones have the transform."""
        running = {
            number: worker for number, worker in self._workers.items() if worker.is_running()
        }
        missing = [number for number in range(self.count) if number not in running]
        started = {number: WorkerHandle(number) for number in missing}
        self._workers = running | started

        # `close` may have been called meanwhile, and has then missed the new ones.
        if self._is_closed:
            self.close()
            return
        for worker in started.values():
            slot = worker.free_slots[0]
            worker.install(slot, ipc.PROCESSOR, self._processor, lambda: "as it started")

    def close(self) -> None:
        """Ends the workers. It takes no lock, so a finalizer may call it."""
        self._is_closed = True
        for worker in self._workers.values():
            worker.close()

    def call(self, function: Callable[[ExampleProcessor], Result]) -> Result:
        """Calls a function in a worker, with its `ExampleProcessor`. No task may be under way."""

        def describe() -> str:
            return "trying examples before the first step"

        worker = self._workers[0]
        slot = worker.free_slots[0]
        try:
            stored = _store(function, "the source", warns=False)
            worker.install(slot, ipc.FUNCTION, stored, describe)
            worker.send(slot, ipc.Call(_jax_settings()), describe)
            result: Result = worker.receive(slot, self._time_limit)
            return result
        finally:
            worker.forget(ipc.FUNCTION)
            self.start()  # in case it has died

    def process(self, task: Task) -> Processed:
        """Runs a task in a worker.

        Tasks reach the workers in the order of their turns. Otherwise a task that is stuck could
        hold up one of an earlier step.
        """
        request = _request_for(task)
        make = None
        while True:
            with task.turn, self._choosing:
                if self._is_closed or not task.is_wanted():  # then no worker is started for it
                    raise CancelledError
                if make is None and isinstance(task.examples, Deferred):
                    make = self._stored_make(task.part, task.examples.make)
                worker = self._least_busy_worker()
                slot = worker.free_slots.pop()
                turn_to_send = worker.turns.take()

            # Sending may wait for the worker, so the lock is not held for it.
            try:
                with turn_to_send:
                    if make is not None:
                        worker.install(slot, task.part, make, task.describe)
                    worker.send(slot, request, task.describe)
                processed: Processed = worker.receive(slot, self._time_limit, task.is_wanted)
                break
            except Exception:
                is_another_task_to_blame = worker.failed_slot not in (None, slot)
                if not is_another_task_to_blame:
                    raise
            finally:
                if worker.failed_slot is not slot:
                    worker.free_slots.append(slot)

        for failure in processed.failures.values():
            if failure.error is not None:
                worker.mark_as_own(failure.error, failure.worker_traceback)
        blocks.memory.wasted_loads += processed.wasted_loads
        return processed

    def _least_busy_worker(self) -> WorkerHandle:
        # A worker that died between tasks is not replaced here, so that some task reports it.
        if any(worker.failed_slot is not None for worker in self._workers.values()):
            self._start_missing()
        return max(self._workers.values(), key=lambda worker: len(worker.free_slots))

    def _stored_make(self, part: int, make: Make) -> ipc.Stored:
        """Pickles a part's `make`, unless it is the same as in that part's task before."""
        last = self._makes.get(part)
        if last is None or not is_same_make(make, last.value):
            warns = self._may_be_random and last is None
            self._makes[part] = _store(make, "the source", warns=warns)
        return self._makes[part]


def _request_for(task: Task) -> ipc.Process:
    """The request for a task. A worker keeps each part's `make`, so only the items are in it."""
    if isinstance(task.examples, Deferred):
        part = task.part
        pickled = ipc.pickled(task.examples.items)
    else:
        part = None
        pickled = ipc.pickled(task.examples)
    # As bytearrays, so that the arrays in them can be written to in the worker.
    parts = list(map(bytearray, pickled))
    return ipc.Process(part, parts, task.positions, task.seats, _jax_settings())


def _jax_settings() -> ambient.Ambient:
    """This thread's settings of JAX, without its default device, which a worker does not have."""
    x64, _, matmul_precision = ambient.capture()
    return x64, None, matmul_precision


def _store(value: Any, what: str, *, warns: bool) -> ipc.Stored:
    """Pickles `value`, which errors call `what`. With `warns`, a generator in it is warned of."""
    try:
        stored = ipc.Stored(value)
    except UnsendableLazyError:
        raise
    except Exception as error:
        reason = summarise(error, most=300)
        raise ConfigError(
            f"workers need a copy of {what}, but it cannot be pickled ({reason}). Have it refer to "
            "no open file, lock, loader or global array; or use read_threads."
        ) from error
    if warns and stored.has_generator:
        logger.warning(
            "A transform or a source has a random generator of its own. Each worker gets a copy, "
            "so they draw the same numbers, and no run repeats. Use the transform's `rng` argument."
        )
    return stored
