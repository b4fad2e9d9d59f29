"""Shares the work on a loader's examples among threads or workers, across batches.

A *job* is the work of one step. One thread fetches each job's data in turn, and cuts it into
*tasks* of a few examples. A pool of threads takes the tasks in order. Each thread runs its task,
or hands it to a worker process and waits for the answer. The thread that asked for the step then
assembles the batch.

The jobs of the next steps are under way meanwhile, so one slow example idles nobody.
"""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from hostglobal.data.examples.containers import Columns, Deferred, has_lazy
from hostglobal.data.examples.copying import is_unchanged
from hostglobal.data.lazy.readable import UnsendableLazyError
from hostglobal.io.storage.background import Pool
from hostglobal.loader.host_rows import PlannedStep
from hostglobal.loader.processing import Processed, ReuseCheck, Unprocessed
from hostglobal.loader.read import BatchReader, Fetched, Read
from hostglobal.loader.workers.handle import SLOTS
from hostglobal.loader.workers.processes import Task, Workers
from hostglobal.loader.workers.turns import Turns
from hostglobal.stream import ambient
from hostglobal.stream.waiting import READER_GRACE

logger = logging.getLogger("hostglobal")

STEPS_AHEAD = 2
_TASK_SECONDS = 0.05  # the aim for a task, since handing it to a worker costs up to a millisecond
_MOST_TASKS_EACH = 8  # of one step, for each thread or worker

_Tasks = list[tuple[np.ndarray, Future[Processed]]]  # each after its rows of the batch


class _Threads(NamedTuple):
    fetch: Pool
    process: Pool
    turns: Turns  # for the threads of `process` to hand their tasks to workers


class _Job:
    """One step's work. Once it is no longer wanted, whatever has not begun gives None."""

    tasks: Future[_Tasks]  # done once the step is fetched, and its tasks are submitted

    def __init__(self, step: PlannedStep) -> None:
        self.where = step.where
        self.requests = step.requests
        self.blanks = step.blanks
        self.seats = step.seats()
        self.is_wanted = True
        self.fetch_seconds = 0.0
        self._settings = ambient.capture()

    def submit(self, pool: Pool, work: Callable[..., Any], *args: Any) -> Future[Any]:
        """Runs `work` in `pool` with the job's JAX settings, if the job is still wanted by then."""

        def run() -> Any:
            if not self.is_wanted:
                return None
            with ambient.applied(self._settings):
                return work(*args)

        return pool.submit(run)


class ParallelReader:
    """Reads steps as `BatchReader` does, but on several threads or workers.

    The threads start at the first step, and keep the dataset alive only while they have work.
    """

    def __init__(self, reader: BatchReader, threads: int, workers: Workers | None) -> None:
        self._reader = reader
        self._workers = workers
        self._parallelism = threads if workers is None else workers.count
        self._row_seconds = 1.0  # to decode and transform one example; a guess at first
        self._threads: _Threads | None = None
        self._jobs: list[_Job] = []  # replaced and never changed, since `stop` takes no lock
        self._kept_checks: dict[int, list[ReuseCheck]] = {}  # by part: see `_submit_tasks`
        self._parts_kept_here: set[int] = set()  # that workers cannot be sent
        self._processing_here = threading.Lock()

    def read(self, step: PlannedStep, coming: Iterable[PlannedStep]) -> Read | None:
        """Reads one step, and starts on the `coming` ones.

        Returns None if the user's code has turned out to reuse a buffer. The threads have then
        stopped, and the caller must read without them.
        """
        # A step is known by its very `Located`. One that was never said to be coming is out of
        # turn, as when all of a step's rows are bad and the feed looks further for their shapes.
        started = {id(job.where): job for job in self._jobs}
        is_out_of_turn = bool(started) and id(step.where) not in started
        if not is_out_of_turn:
            started = {key: job for key, job in started.items() if job.is_wanted}

        jobs = []
        for planned in (step, *coming):
            job = started.get(id(planned.where))
            jobs.append(self._start_job(planned) if job is None else job)
        self._jobs = jobs

        job = jobs[0]
        try:
            if is_out_of_turn:
                self._make_way_for(job)
            results = [(rows, task.result()) for rows, task in job.tasks.result()]
            if self._is_buffer_reused(results):
                logger.warning(
                    "A source or a transform reuses one buffer for its results, which threads "
                    "would overwrite. Going on with read_threads=1; return new arrays to use more."
                )
                self.stop(None)  # even for a thread that is stuck, which may yet write to it
                return None
            for _, processed in results:
                processed.finish()
            read = self._reader.assemble(job.where, results, job.fetch_seconds)
        except Exception:
            self.stop(READER_GRACE)
            raise

        self._jobs = self._jobs[1:]
        self._row_seconds = (read.seconds.decode + read.seconds.transform) / len(job.where.indices)
        return read

    def _is_buffer_reused(self, results: Sequence[tuple[np.ndarray, Processed]]) -> bool:
        """Whether a result of the user's code has changed since it was copied."""
        checks = []
        for checks_of_part in list(self._kept_checks.values()):  # the fetching thread may add one
            checks += checks_of_part
        for _, processed in results:
            checks += processed.reuse_checks
        return not all(is_unchanged(check.result, check.copy) for check in checks)

    def _make_way_for(self, job: _Job) -> None:
        """Abandons the coming steps if they hold up a job that was submitted after them.

        One of them may be stuck, which must not fail an earlier step. They are redone later.
        """
        if self._workers is None:
            return
        tasks = [task for _, task in job.tasks.result()]
        if wait(tasks, self._workers.brief_wait).not_done:
            for coming in self._jobs[1:]:
                coming.is_wanted = False

    def _start_job(self, step: PlannedStep) -> _Job:
        threads = self._threads  # read only once, since `close` takes no lock
        if threads is None:
            # Each slot of each worker has a thread that waits for its answer.
            count = self._parallelism if self._workers is None else self._parallelism * SLOTS
            threads = _Threads(
                fetch=Pool(1, "hostglobal-fetch"),
                process=Pool(count, "hostglobal-prepare"),
                turns=Turns(),
            )
            self._threads = threads

        job = _Job(step)
        job.tasks = job.submit(threads.fetch, self._fetch_and_split, job, threads)
        return job

    # These run on the fetching thread.

    def _fetch_and_split(self, job: _Job, threads: _Threads) -> _Tasks:
        """Fetches a step's data, and submits its tasks."""
        start = time.perf_counter()
        fetched_parts = self._reader.fetch(job.where, job.requests, job.blanks)
        job.fetch_seconds = time.perf_counter() - start

        task_size = self._task_size(len(job.where.indices))
        tasks = []
        for fetched in fetched_parts:
            tasks += self._submit_tasks(job, fetched, task_size, threads)
        return tasks

    def _task_size(self, step_rows: int) -> int:
        """How many examples a task may have. Small tasks even out the load, but each has a cost."""
        even_share = math.ceil(step_rows / self._parallelism)
        worth_a_task = int(_TASK_SECONDS / (self._row_seconds or 1e-9))
        smallest = max(1, even_share // _MOST_TASKS_EACH)
        return min(even_share, max(smallest, worth_a_task))

    def _submit_tasks(self, job: _Job, fetched: Fetched, size: int, threads: _Threads) -> _Tasks:
        """Submits the rows that come from one part, in tasks of at most `size` examples."""
        part, rows, examples = fetched
        is_ready = isinstance(examples, Columns) and not has_lazy(examples.tree)
        if is_ready and self._reader.processor.transform is None:
            nothing_to_do: Future[Processed] = Future()
            assert isinstance(examples, Columns)
            nothing_to_do.set_result(Processed(examples))
            return [(rows, nothing_to_do)]

        # Examples in memory are taken here, so that a worker is sent them and not their source.
        is_in_memory = self._reader.parts[part].dataset.storage.is_in_memory
        count = math.ceil(len(rows) / size)
        tasks = []
        for number in range(count):
            start = len(rows) * number // count
            stop = len(rows) * (number + 1) // count
            task_examples: Unprocessed
            if isinstance(examples, Columns) or is_in_memory:
                task_examples = examples.part(start, stop)
            else:
                task_examples = Deferred(examples.make, examples.items[start:stop])
            task_rows = rows[start:stop]
            task = self._submit_task(job, part, task_examples, task_rows, threads)
            tasks.append((task_rows, task))

        # If a part of a mix has one row in a step, that step cannot show whether the part reuses a
        # buffer. So the first such row is processed before any later one, and its checks are kept.
        if len(rows) == 1 and self._workers is None and part not in self._kept_checks:
            _, only_task = tasks[0]
            processed = only_task.result()
            if processed is not None:
                self._kept_checks[part] = processed.reuse_checks
        return tasks

    def _submit_task(
        self, job: _Job, part: int, examples: Unprocessed, rows: np.ndarray, threads: _Threads
    ) -> Future[Processed]:
        where = job.where.select(rows)
        positions = where.positions.tolist()
        seats = None if job.seats is None else job.seats.select(rows)
        if self._workers is None:
            process = functools.partial(self._reader.processor, on_threads=True)
            return job.submit(threads.process, process, examples, positions, seats)

        turn = threads.turns.take()
        task = Task(
            part=part,
            examples=examples,
            positions=positions,
            seats=seats,
            turn=turn,
            first_name=functools.partial(self._reader.name, where, 0),
            is_wanted=lambda: job.is_wanted,
        )
        future = job.submit(threads.process, self._process_in_worker, self._workers, task)
        future.add_done_callback(lambda _: turn.end())  # in case it never gets to use its turn
        return future

    def _process_in_worker(self, workers: Workers, task: Task) -> Processed:
        """Runs a task in a worker; or on this thread, if it has a `Lazy` that cannot be sent."""
        if task.part not in self._parts_kept_here:
            try:
                return workers.process(task)
            except UnsendableLazyError as error:
                with self._processing_here:  # several tasks may find it out at once
                    if not self._parts_kept_here:
                        logger.warning("%s", error)
                    self._parts_kept_here.add(task.part)

        task.turn.end()
        # The user's code has a process to itself in a worker, and need not be safe on threads.
        with self._processing_here:
            return self._reader.processor(task.examples, task.positions, task.seats)

    # Stopping.

    def stop(self, seconds: float | None = 0) -> None:
        """Abandons all jobs, and waits up to `seconds` (None: for good) for work under way."""
        jobs = self._jobs
        for job in jobs:
            job.is_wanted = False
        if seconds == 0:
            return

        start = time.monotonic()
        self._jobs = []
        fetches = [job.tasks for job in jobs if not job.tasks.cancelled()]
        finished_fetches = wait(fetches, seconds).done
        if self._workers is not None:  # a worker's task touches nothing in this process
            return

        tasks = []
        for fetch in finished_fetches:
            if not fetch.cancelled() and fetch.exception() is None and fetch.result() is not None:
                tasks += [task for _, task in fetch.result()]
        if seconds is not None:
            seconds = max(0.0, start + seconds - time.monotonic())
        wait(tasks, seconds)

    def restart(self) -> None:
        """Gets ready to read from another place in the stream, and replaces dead workers."""
        self.stop(READER_GRACE)
        if self._workers is not None:
            self._workers.start()

    def close(self) -> None:
        """Ends the threads and workers until `restart`. It takes no lock, for finalizers' sake."""
        self.stop()
        threads = self._threads
        self._threads = None
        if self._workers is not None:
            self._workers.close()
        if threads is not None:
            threads.fetch.close()
            threads.process.close()
