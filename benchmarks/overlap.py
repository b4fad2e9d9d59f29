"""What prefetching costs the main thread."""

import contextlib
import time

import jax
import numpy as np

from benchmarks.loaders import Rows, ours, with_grain
from benchmarks.timing import compare, in_turns

STEP = 0.010


def training_loop(rounds):
    """The step is a sleep: it stands for an accelerator, which leaves the cores free."""
    data = Rows()

    def loop(resident):
        with ours(data.source) as loader:
            batch = next(loader)
            time.sleep(0.05)
            start = time.perf_counter()
            for _ in range(40):
                jax.block_until_ready(batch if resident else next(loader))
                time.sleep(STEP)
            return (time.perf_counter() - start) / 40

    peer = "the same loop on a resident batch"
    samples = in_turns({"hostglobal": lambda: loop(False), peer: lambda: loop(True)}, rounds)
    return compare("a loop with a 10 ms step", samples, {peer: 1 / 1.02})


def latency(rounds):
    """The median time of a small jitted call, while a deep buffer fills as fast as it can."""
    data, small, x = Rows(), jax.jit(lambda x: x + 1), jax.device_put(np.ones(8, np.float32))

    def calls():
        times, stop = [], time.perf_counter() + 0.05
        while (start := time.perf_counter()) < stop:
            small(x).block_until_ready()
            times.append(time.perf_counter() - start)
        return np.median(times)

    def beside(make):
        with contextlib.closing(make()) as batches:
            next(batches)
            seconds = calls()
            next(batches)
        return seconds

    idle, grain = "an idle process", "beside Grain's default 16 threads"
    samplers = {
        "hostglobal": lambda: beside(lambda: ours(data.source, prefetch=256)),
        idle: lambda: time.sleep(0.3) or calls(),
        grain: lambda: beside(lambda: with_grain(data, 16)),
    }
    work = "a small jitted call while prefetching"
    return compare(work, in_turns(samplers, rounds), {idle: 0.5, grain: None})
