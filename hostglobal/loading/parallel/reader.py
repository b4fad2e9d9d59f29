"""The threads, or the processes, that share the work on a loader's examples, across batches.

One thread fetches the steps in turn, and cuts each into tasks. The others take those in order.
"""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from hostglobal.examples.containers import Columns, Deferred
from hostglobal.examples.copying import is_same
from hostglobal.loading.parallel.workers import SLOTS, Workers
from hostglobal.loading.prepare import Given, Prepared, Witness
from hostglobal.loading.read import BatchReader, Fetched, Read
from hostglobal.order.positions import Located
from hostglobal.storage.background import Pool
from hostglobal.streaming import ambient
from hostglobal.streaming.waiting import READER_GRACE

logger = logging.getLogger("hostglobal")

STEPS_AHEAD = 2
_TASK_SECONDS = 0.05  # handing one to a worker costs up to a millisecond

_Tasks = list[tuple[np.ndarray, "Future[Prepared]"]]


class _Job:
    """One step's work."""

    def __init__(self, where: Located) -> None:
        self.where, self.is_wanted = where, True
        self.settings = ambient.capture()
        self.fetch_seconds = 0.0
        self.tasks: Future[_Tasks]


class ParallelReader:
    """Its threads start at the first step, and refer to it only while they have work."""

    def __init__(self, read: BatchReader, threads: int, workers: Workers | None) -> None:
        self._read, self._workers = read, workers
        self._parallelism = threads if workers is None else workers.count
        self._row_seconds = 1.0  # until it is known
        self._pools: tuple[Pool, Pool] | None = None
        self._jobs: list[_Job] = []  # replaced and never changed, since `stop` takes no lock
        # A part that has one row in a step shows no reuse within it. So the first such row is made
        # while no later one is, and its witnesses are kept.
        self._witnesses: dict[int, list[Witness]] = {}

    def read(self, where: Located, coming: Sequence[Located]) -> Read | None:
        """It starts on the `coming` steps too.

        None means that threads have turned out to be unsafe, and have stopped.
        """
        known = {id(job.where): job for job in self._jobs if job.is_wanted}
        self._jobs = [known.get(id(each)) or self._submit(each) for each in (where, *coming)]
        job = self._jobs[0]
        try:
            done = [(rows, task.result()) for rows, task in job.tasks.result()]
            witnesses = [*self._witnesses.values(), *(each.witnesses for _, each in done)]
            if not all(is_same(*pair) for some in witnesses for pair in some):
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

    def _submit(self, where: Located) -> _Job:
        if (pools := self._pools) is None:
            threads = self._parallelism * (SLOTS if self._workers else 1)
            pools = self._pools = Pool(1, "hostglobal-fetch"), Pool(threads, "hostglobal-prepare")
        job = _Job(where)
        job.tasks = _submit(pools[0], job, self._share_out, job, pools[1])
        return job

    def _share_out(self, job: _Job, pool: Pool) -> _Tasks:
        start, fetched = time.perf_counter(), self._read.fetch(job.where)
        job.fetch_seconds = time.perf_counter() - start
        evenly = -(-len(job.where.indices) // self._parallelism)
        size = min(evenly, max(1, evenly // 8, int(_TASK_SECONDS / (self._row_seconds or 1e-9))))
        return [task for each in fetched for task in self._tasks_of(job, each, size, pool)]

    def _tasks_of(self, job: _Job, fetched: Fetched, size: int, pool: Pool) -> _Tasks:
        part, rows, given = fetched
        if isinstance(given, Columns) and self._read.prepare.transform is None:
            ready: Future[Prepared] = Future()
            ready.set_result(Prepared(given))
            return [(rows, ready)]
        tasks, count = [], -(-len(rows) // size)
        for i in range(count):
            start, stop = len(rows) * i // count, len(rows) * (i + 1) // count
            some: Given
            if isinstance(given, Columns) or self._read.parts[part].reader.layout.is_in_memory:
                some = given.part(start, stop)
            else:
                some = Deferred(given.make, given.items[start:stop])
            where = job.where.select(rows[start:stop])
            tasks.append((rows[start:stop], _submit(pool, job, self._prepare, part, some, where)))
        is_first_alone = len(rows) == 1 and self._workers is None and part not in self._witnesses
        if is_first_alone and (first := tasks[0][1].result()) is not None:
            self._witnesses[part] = first.witnesses
        return tasks

    def _prepare(self, part: int, given: Given, where: Located) -> Prepared:
        if self._workers is None:
            return self._read.prepare(given, where.positions.tolist(), is_shared=True)
        name = functools.partial(self._read.name, where, 0)
        return self._workers.prepare(part, given, where.positions.tolist(), name)

    def stop(self, seconds: float | None = 0) -> None:
        """Gives up its steps, and waits so long for the work that is under way."""
        jobs = self._jobs
        for job in jobs:
            job.is_wanted = False
        if seconds == 0:
            return
        start, self._jobs = time.monotonic(), []
        begun = [job.tasks for job in jobs if not job.tasks.cancelled()]
        cut = [x for x in wait(begun, seconds).done if not x.cancelled() and not x.exception()]
        if self._workers is None:  # whose work the host cannot see
            tasks = [task for each in cut for _, task in each.result() or ()]
            wait(tasks, seconds and max(0.0, start + seconds - time.monotonic()))

    def restart(self) -> None:
        """For another place in the stream. It replaces the workers that have died."""
        self.stop(READER_GRACE)
        if self._workers is not None:
            self._workers.start()

    def close(self) -> None:
        """It takes no lock, so a finalizer may call it. `restart` undoes it."""
        self.stop()
        pools, self._pools = self._pools or (), None
        if self._workers is not None:
            self._workers.close()
        for pool in pools:
            pool.close()


def _submit(pool: Pool, job: _Job, work: Callable[..., Any], *args: Any) -> "Future[Any]":
    def run() -> Any:
        if not job.is_wanted:
            return None
        with ambient.applied(job.settings):
            return work(*args)

    return pool.submit(run)
