"""What prefetching costs the main thread."""

import contextlib
import functools
import threading
import time

import jax
import numpy as np

import hostglobal as hg
from benchmarks.loaders import Rows, bare_gather, ours, with_grain
from benchmarks.timing import compare, in_turns

STEP = 0.010  # seconds
RESIDENT = "the same loop on a resident batch"


def training_loop(rounds):
    """The step is a sleep: it stands for an accelerator, which leaves the cores free."""
    data = Rows()
    return _beside_resident("a loop with a 10 ms step", lambda: ours(data.source), rounds)


def accelerator_loop(rounds):
    """The step is real, and is dispatched while the one before it runs."""
    if jax.default_backend() == "cpu":
        return []

    @jax.jit
    def step(x, batch):
        x += sum(leaf.mean() for leaf in jax.tree.leaves(batch)).astype(x.dtype)
        return jax.lax.fori_loop(0, 24, lambda _, x: jax.numpy.tanh(x @ x), x, unroll=True)

    def loop(source, rows, resident):
        with ours(source, batch_size=rows) as loader:
            batch = next(loader)
            x = step(jax.random.normal(jax.random.key(0), (6144, 6144), "bfloat16"), batch)
            x.block_until_ready()
            start = time.perf_counter()
            for _ in range(40):
                before = x
                x = step(x, batch if resident else next(loader))
                before.block_until_ready()
            x.block_until_ready()
            return (time.perf_counter() - start) / 40

    results = []
    images = {"x": np.ones((2048, 224, 224, 3), np.uint8)}
    for name, source, rows in [
        ("2 MB of rows", Rows().source, 1024),
        ("39 MB of images", images, 256),
    ]:
        samplers = {
            "hostglobal": functools.partial(loop, source, rows, resident=False),
            RESIDENT: functools.partial(loop, source, rows, resident=True),
        }
        work = f"a loop of matrix products on {name}"
        results += compare(work, in_turns(samplers, rounds), {RESIDENT: 1 / 1.02})
    return results


def _beside_resident(work, make, rounds):
    def loop(resident):
        with make() as loader:
            batch = next(loader)
            time.sleep(0.05)
            start = time.perf_counter()
            for _ in range(40):
                jax.block_until_ready(batch if resident else next(loader))
                time.sleep(STEP)
            return (time.perf_counter() - start) / 40

    samplers = {"hostglobal": lambda: loop(resident=False), RESIDENT: lambda: loop(resident=True)}
    return compare(work, in_turns(samplers, rounds), {RESIDENT: 1 / 1.02})


def ragged_loop(rounds):
    """Each host has 64 rows a step, of which the longest is 128 to 2,048 tokens."""
    lengths = np.minimum(np.random.default_rng(0).lognormal(4, 0.9, 20_000).astype(int), 2048)
    source = {"tokens": [np.arange(n, dtype=np.int32) for n in lengths]}
    pad = hg.Pad({"tokens": 0}, lengths=(128, 256, 512, 1024, 2048))
    compiled = []

    def make():
        return ours(source, batch_size=64 * jax.process_count(), pad=pad)

    @jax.jit
    def step(batch):
        compiled.append(batch["tokens"].shape[1])  # this runs only while it is being traced
        return batch["tokens"] + 1

    with make() as loader:
        widths = {step(next(loader)).shape[1] for _ in range(200)}
    assert sorted(compiled) == sorted(widths)
    work = f"a ragged loop with a 10 ms step ({len(widths)} lengths, {len(compiled)} compilations)"
    return _beside_resident(work, make, rounds)


def failing_together(rounds):
    """Steps that keep the GIL and the store busy, so that any cost would show."""
    data = Rows()
    small = jax.jit(lambda batch: batch["x"][0, 0])

    def loop(block):
        with block(), ours(data.source, batch_size=jax.device_count()) as loader:
            small(next(loader))
            start = time.perf_counter()
            for _ in range(100):
                small(next(loader)).block_until_ready()
            return (time.perf_counter() - start) / 100

    peer = "the same outside it"
    samplers = {
        "hostglobal": lambda: loop(hg.fail_together),
        peer: lambda: loop(contextlib.nullcontext),
    }
    samples = in_turns(samplers, rounds)
    return compare("a loop of tiny steps in fail_together", samples, {peer: None})


def latency(rounds):
    """The mean time of a small jitted call. A median would hide stalls, which count only once."""
    data = Rows()
    small = jax.jit(lambda x: x + 1)
    x = jax.device_put(np.ones(8, np.float32))

    def calls(seconds=0.05):
        count = 0
        start = time.perf_counter()
        while True:
            elapsed = time.perf_counter() - start
            if elapsed >= seconds:
                return elapsed / max(count, 1)
            small(x).block_until_ready()
            count += 1

    def when_idle():
        time.sleep(0.3)  # so that the threads of the sampler before have ended
        return calls()

    def beside(make, steps, seconds):
        means = []
        with contextlib.closing(make()) as batches:
            next(batches)
            for _ in range(steps):
                next(batches)
                means.append(calls(seconds))
            next(batches)
        # Each mean is over the same time, so that of all the calls is their harmonic mean.
        return 1 / np.mean(np.reciprocal(means))

    def beside_gather():
        stop = threading.Event()

        def gather_until_stopped():
            for _ in bare_gather(data):
                if stop.is_set():
                    return

        thread = threading.Thread(target=gather_until_stopped)
        thread.start()
        seconds = calls()
        stop.set()
        thread.join()
        return seconds

    idle = "an idle process"
    grain = "the same beside Grain's default 16 threads"
    gather = "the same beside one thread that only gathers"
    samplers = {
        "steady": lambda: beside(lambda: ours(data.source), steps=10, seconds=STEP),
        "filling": lambda: beside(lambda: ours(data.source, prefetch=256), steps=1, seconds=0.05),
        idle: when_idle,
        grain: lambda: beside(lambda: with_grain(data, 16), steps=1, seconds=0.05),
        gather: beside_gather,
    }
    samples = in_turns(samplers, rounds)
    steady = "a small jitted call, with a batch taken every 10 ms"
    filling = "a small jitted call, while a deep buffer fills"
    return [
        *compare(steady, samples, {idle: 0.5}, ours="steady"),
        *compare(filling, samples, {idle: 0.5, gather: None, grain: None}, ours="filling"),
    ]


def run(rounds, _):
    return [
        *training_loop(rounds),
        *accelerator_loop(rounds),
        *ragged_loop(rounds),
        *failing_together(rounds),
        *latency(rounds),
    ]
