"""A stream times each stage of its input, and its advice names the one that the loop waits on.

No real time counts here. The slow code says how long it takes, and a `Clock` reports that.
"""

import itertools
import threading
import time

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.stream.step_queue import StepQueue
from tests.helpers import eventually, make_mesh

ROWS = 8
STEPS = 8  # the fewest that get advice


class Clock:
    """Stands in for `time.perf_counter`.

    Each thread sees the time that it has spent itself. The loop's thread, which made the clock,
    also sees that of the others. Their work on a step is held back until the loop has asked for
    that step, so that the loop really waits for it.
    """

    def __init__(self, monkeypatch, parallelism=1):
        self._parallelism = parallelism
        self._loop_thread = threading.current_thread()
        self._seconds = {self._loop_thread: 0.0}
        self._changed = threading.Condition()
        self._loops_step = -1
        self._asked_step = -1
        monkeypatch.setattr(time, "perf_counter", self._read)

    def _read(self):
        thread = threading.current_thread()
        with self._changed:
            if thread is self._loop_thread:  # the first thing that `next` does is to read the clock
                self._asked_step = self._loops_step
                self._changed.notify_all()
            return self._seconds.get(thread, 0.0)

    def work_on(self, step):
        """Spends a second on a step."""
        thread = threading.current_thread()
        with self._changed:
            if thread is not self._loop_thread:
                assert self._changed.wait_for(lambda: self._asked_step >= step, timeout=60)
                self._seconds[self._loop_thread] += 1 / self._parallelism
            self._seconds[thread] = self._seconds.get(thread, 0.0) + 1

    def stats_of(self, stream, *, is_loop_slow=False):
        """Runs a loop over a stream of `STEPS` steps."""
        with stream:
            for step in range(STEPS):
                self._loops_step = step
                next(stream)
                if is_loop_slow:
                    self.work_on(step)
            return stream.stats


def load(source=range(ROWS * STEPS), **options):
    mesh = make_mesh(data=2)
    return hg.Loader(source, mesh=mesh, batch_size=ROWS, allow="random-transform", **options)


class SlowExamples:
    fingerprint = "slow"

    def __init__(self, clock):
        self.clock = clock

    def __len__(self):
        return ROWS * STEPS

    def __getitem__(self, index):
        self.clock.work_on(index // ROWS)
        return index


class SlowBatches(SlowExamples):
    def read_batch(self, indices):
        self.clock.work_on(indices[0] // ROWS)
        return indices


def slow_decoding(clock):
    return load(SlowExamples(clock))


def slow_fetching(clock):
    return load(SlowBatches(clock))


def slow_transform(clock):
    examples = SlowExamples(clock)
    return load(transform=lambda index, rng: examples[index], read_threads=2)


def slow_iterator(clock):
    batches = np.arange(ROWS * STEPS).reshape(STEPS, ROWS)
    return hg.GlobalIterator(map(SlowBatches(clock).read_batch, batches), mesh=make_mesh())


@pytest.mark.parametrize(
    ("make", "parallelism", "words"),
    [
        (slow_decoding, 1, "on decoding: try more workers"),
        (slow_fetching, 1, "on fetching"),
        (slow_transform, 2, "on the transform"),
        (slow_iterator, 1, "on the wrapped iterator"),
    ],
)
def test_stats_name_the_stage_that_the_loop_waits_on(monkeypatch, make, parallelism, words):
    clock = Clock(monkeypatch, parallelism)
    stats = clock.stats_of(make(clock))
    assert words in stats.advice
    assert words in str(stats)


def test_stats_say_nothing_if_the_loop_is_what_is_slow(monkeypatch):
    assert Clock(monkeypatch).stats_of(load(prefetch=8), is_loop_slow=True).advice is None


def test_stats_name_a_slow_peer(run_hosts, tmp_path):
    def fast_host(monkeypatch, clock):
        rounds = itertools.count()
        offer = StepQueue._offer

        def offer_and_wait(queue):
            verdict = offer(queue)
            step = next(rounds)  # the slow host has only one step for each round
            if step < STEPS:
                clock.work_on(step)
            (tmp_path / f"offered {step}").touch()
            return verdict

        monkeypatch.setattr(StepQueue, "_offer", offer_and_wait)
        return load()

    def slow_host(monkeypatch, clock):
        def transform(index, rng):
            step = index // ROWS
            eventually((tmp_path / f"offered {step}").exists)
            clock.work_on(step)
            return index

        return load(transform=transform)

    def host():
        with pytest.MonkeyPatch.context() as monkeypatch:
            clock = Clock(monkeypatch)
            make = slow_host if jax.process_index() else fast_host
            return clock.stats_of(make(monkeypatch, clock)).advice

    fast, slow = run_hosts(host)
    assert "slow peer: look at the stats of host 1" in fast
    assert "on the transform" in slow
