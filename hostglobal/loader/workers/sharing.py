"""The threads, or the processes, that share the work on a loader's examples, across batches.

A *job* is the work of one step. One thread fetches each job's data in turn, and cuts it into
*tasks* of a few examples. A pool of threads takes the tasks in order. Each thread runs its task,
or hands it to a worker process and waits for the answer.
"""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from hostglobal.data.examples.containers import Columns, Deferred
from hostglobal.data.examples.copying import is_unchanged
from hostglobal.io.storage.background import Pool
from hostglobal.loader.order.positions import Located
from hostglobal.loader.processing import Given, Prepared, ReuseCheck
from hostglobal.loader.read import BatchReader, Fetched, Read
from hostglobal.loader.workers.processes import SLOTS, Task, Workers
from hostglobal.loader.workers.turns import Turns
from hostglobal.stream import ambient
from hostglobal.stream.waiting import READER_GRACE

logger = logging.getLogger("hostglobal")

STEPS_AHEAD = 2
_TASK_SECONDS = 0.05  # the aim for a task, since handing it to a worker costs up to a millisecond

_Tasks = list[tuple[np.ndarray, "Future[Prepared]"]]  # each with its rows of the batch


class _Threads(NamedTuple):
    fetch: Pool
    prepare: Pool
    turns: Turns  # for the threads of `prepare` to hand their tasks to workers


class _Job:
    """One step's work. Once it is no longer wanted, its tasks that have not begun give None."""

    def __init__(self, where: Located) -> None:
        self.where, self.is_wanted = where, True
        self.settings = ambient.capture()
        self.fetch_seconds = 0.0
        self.tasks: Future[_Tasks]


class ParallelReader:
    """Reads steps as `BatchReader` does, but on several threads or workers.

    The threads start at the first step, and keep the dataset alive only while they have work.
    """

    def __init__(self, read: BatchReader, threads: int, workers: Workers | None) -> None:
        self._read, self._workers = read, workers
        self._parallelism = threads if workers is None else workers.count
        self._row_seconds = 1.0  # to decode and transform one example; a guess at first
        self._threads: _Threads | None = None
        self._jobs: list[_Job] = []  # replaced and never changed, since `stop` takes no lock
        # If a part of a mix has one row in a step, that step cannot show whether the part reuses a
        # buffer. So the first such row is prepared before any later one, and its checks are kept.
        self._reuse_checks: dict[int, list[ReuseCheck]] = {}

    def read(self, where: Located, coming: Sequence[Located]) -> Read | None:
        """Reads one step, and starts on the `coming` ones.

        Returns None if the user's code has turned out to reuse a buffer. The threads have then
        stopped, and the caller must read without them.
        """
        known = {id(job.where): job for job in self._jobs}
        is_out_of_turn = bool(known) and id(where) not in known  # as when a step's rows are all bad
        if not is_out_of_turn:
            known = {key: job for key, job in known.items() if job.is_wanted}
        self._jobs = [known.get(id(each)) or self._submit(each) for each in (where, *coming)]
        job = self._jobs[0]
        try:
            if is_out_of_turn:
                self._make_way_for(job)
            done = [(rows, task.result()) for rows, task in job.tasks.result()]
            checks = [*self._reuse_checks.values(), *(each.reuse_checks for _, each in done)]
            if not all(is_unchanged(*pair) for some in checks for pair in some):
                logger.warning(
                    "A source or a transform reuses one buffer for its results, which threads "
                    "would overwrite. Going on with read_threads=1; return new arrays to use more."
                )
                self.stop(None)  # even for a thread that is stuck, which may yet write to it
                return None
            read = self._read.assemble(where, done, job.fetch_seconds)
        except Exception:
            self.stop(READER_GRACE)
            raise
        self._jobs = self._jobs[1:]
        self._row_seconds = sum(read.seconds[1:3]) / len(where.indices)
        return read

    def _make_way_for(self, job: _Job) -> None:
        """Abandons the coming steps if they hold up a job that was submitted after them.

        One of them may be stuck, which must not fail an earlier step. They are redone later.
        """
        if self._workers is None:
            return
        if wait([task for _, task in job.tasks.result()], self._workers.brief_wait).not_done:
            for coming in self._jobs[1:]:
                coming.is_wanted = False

    def _submit(self, where: Located) -> _Job:
        if (threads := self._threads) is None:
            count = self._parallelism * (SLOTS if self._workers else 1)
            pools = Pool(1, "hostglobal-fetch"), Pool(count, "hostglobal-prepare")
            threads = self._threads = _Threads(*pools, Turns())
        job = _Job(where)
        job.tasks = _submit(threads.fetch, job, self._fetch_and_split, job, threads)
        return job

    def _fetch_and_split(self, job: _Job, threads: _Threads) -> _Tasks:
        """Fetches a step's data, and submits its tasks."""
        start, fetched = time.perf_counter(), self._read.fetch(job.where)
        job.fetch_seconds = time.perf_counter() - start
        evenly = -(-len(job.where.indices) // self._parallelism)
        size = min(evenly, max(1, evenly // 8, int(_TASK_SECONDS / (self._row_seconds or 1e-9))))
        return [task for each in fetched for task in self._tasks_of(job, each, size, threads)]

    def _tasks_of(self, job: _Job, fetched: Fetched, size: int, threads: _Threads) -> _Tasks:
        """Submits the rows that come from one part, in tasks of at most `size` examples."""
        part, rows, given = fetched
        if isinstance(given, Columns) and self._read.prepare.transform is None:
            ready: Future[Prepared] = Future()
            ready.set_result(Prepared(given))
            return [(rows, ready)]
        tasks, count = [], -(-len(rows) // size)
        for i in range(count):
            start, stop = len(rows) * i // count, len(rows) * (i + 1) // count
            some: Given
            if isinstance(given, Columns) or self._read.parts[part].dataset.storage.is_in_memory:
                some = given.part(start, stop)
            else:
                some = Deferred(given.make, given.items[start:stop])
            where = job.where.select(rows[start:stop])
            tasks.append((rows[start:stop], self._submit_task(job, part, some, where, threads)))
        is_first_alone = len(rows) == 1 and self._workers is None and part not in self._reuse_checks
        if is_first_alone and (first := tasks[0][1].result()) is not None:
            self._reuse_checks[part] = first.reuse_checks
        return tasks

    def _submit_task(
        self, job: _Job, part: int, given: Given, where: Located, threads: _Threads
    ) -> "Future[Prepared]":
        positions = where.positions.tolist()
        if self._workers is None:
            prepare = functools.partial(self._read.prepare, on_threads=True)
            return _submit(threads.prepare, job, prepare, given, positions)
        name, turn = functools.partial(self._read.name, where, 0), threads.turns.take()
        task = Task(part, given, positions, turn, name, lambda: job.is_wanted)
        done = _submit(threads.prepare, job, self._workers.prepare, task)
        done.add_done_callback(lambda _: turn.end())  # in case it never gets to use its turn
        return done

    def stop(self, seconds: float | None = 0) -> None:
        """Abandons all jobs, and waits up to `seconds` (None: for good) for work under way."""
        jobs = self._jobs
        for job in jobs:
            job.is_wanted = False
        if seconds == 0:
            return
        start, self._jobs = time.monotonic(), []
        begun = [job.tasks for job in jobs if not job.tasks.cancelled()]
        cut = [x for x in wait(begun, seconds).done if not x.cancelled() and not x.exception()]
        if self._workers is None:  # a worker's task touches nothing in this process
            tasks = [task for each in cut for _, task in each.result() or ()]
            wait(tasks, seconds and max(0.0, start + seconds - time.monotonic()))

    def restart(self) -> None:
        """Gets ready to read from another place in the stream, and replaces dead workers."""
        self.stop(READER_GRACE)
        if self._workers is not None:
            self._workers.start()

    def close(self) -> None:
        """Ends the threads and workers until `restart`. It takes no lock, for finalizers' sake."""
        self.stop()
        threads, self._threads = self._threads, None
        if self._workers is not None:
            self._workers.close()
        if threads is not None:
            threads.fetch.close()
            threads.prepare.close()


def _submit(pool: Pool, job: _Job, work: Callable[..., Any], *args: Any) -> "Future[Any]":
    """Runs `work` in `pool` with the job's JAX settings, if the job is still wanted by then."""

    def run() -> Any:
        if not job.is_wanted:
            return None
        with ambient.applied(job.settings):
            return work(*args)

    return pool.submit(run)
