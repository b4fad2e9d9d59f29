"""Batches by length, and writing results, on one host."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import hostglobal as hg
from benchmarks.chats import ORACLES
from benchmarks.timing import compare, in_turns, per_call, resident_mib
from hostglobal.loader.explaining import buckets

COUNT, FILES, CAP, BUDGET, STEPS = 10_000_000, 20, 4096, 262_144, 300
STEP_SECONDS, ROWS, WIDTH = 0.05, 1024, 1024
# `transformers` has its sampler behind PyTorch, and needs an older `tokenizers`.
_GROUPED = """
import sys, numpy as np, torch
from transformers.trainer_pt_utils import LengthGroupedSampler
lengths, rows = np.load(sys.argv[1]), int(sys.argv[2])
sampler = LengthGroupedSampler(rows, lengths=lengths.tolist(), generator=torch.manual_seed(0))
np.save(sys.argv[1], lengths[list(sampler)])
"""


def frames(record, rng):
    return {"x": np.ones(record["length"], np.int8)}


def start(folder, widths, batch_size):
    source, pad = hg.sources.parquet(folder / "*.parquet"), hg.Pad({"x": 0}, lengths=widths)
    options = {"shuffle": True, "epochs": None, "transform": frames, "prefetch": 0}
    return hg.Loader(source, batch_size=batch_size, pad=pad, **options)


def padding(rounds, folder):
    import pyarrow
    from pyarrow import parquet

    lengths = np.random.default_rng(0).lognormal(np.log(270), 1.1, COUNT).astype(int).clip(1, CAP)
    for number, own in enumerate(np.split(lengths, FILES)):
        parquet.write_table(pyarrow.table({"length": own}), folder / f"{number}.parquet", 50_000)
    budget, rows = hg.Budget(BUDGET, "length"), BUDGET // CAP
    guess = start(folder, range(CAP // 16, CAP + 1, CAP // 16), budget)
    widths, lines = buckets.facts(guess._spec, 8)["best_lengths"], []  # as `explain` prints them
    for name, size in (("a Budget", budget), (f"Pad alone, in batches of {rows}", rows)):
        with start(folder, widths, size) as loader:
            for _ in itertools.islice(loader, STEPS):
                pass
            lines.append(f"{name}: {loader.stats.padding:.1%} padding, with lengths {widths}")
    np.save(path := folder / "lengths.npy", lengths[: 10_000 * rows])
    command = [sys.executable, "-c", _GROUPED, path, str(rows)]
    if subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ORACLES)}).returncode == 0:
        grouped = np.load(path).reshape(-1, rows)
        longest = grouped.max(1)
        choices = {"those lengths": np.take(widths, np.searchsorted(widths, longest))}
        for name, own in (choices | {f"its {len(set(longest)):,} own shapes": longest}).items():
            share = 1 - grouped.sum() / (rows * own.sum())
            lines.append(f"LengthGroupedSampler, with {name}: {share:.1%} padding")
    warm = per_call(lambda: start(folder, widths, budget).describe(0), 1)
    samples = in_turns({"hostglobal": warm, "one second": lambda: 1.0}, rounds)
    return compare(
        f"a warm start on {COUNT:,} examples, by a Budget", samples, {"one second": 1}
    ), lines


def embed(folder, steps, every):
    """Seconds a step, with the opening and the last commit. With no `every`, it writes nothing."""
    options = {"batch_size": ROWS, "with_valid": True}
    loader = hg.Loader(np.arange(steps * ROWS), **options)
    noise = hg.host_to_global_array(np.random.default_rng(0).random((ROWS, WIDTH), np.float32))
    with tempfile.TemporaryDirectory(dir=folder) as out:
        begun = time.perf_counter()
        results = hg.Results(out, loader, every, version=None) if every else None
        for ids, _ in results or loader:
            time.sleep(STEP_SECONDS)
            if results:
                results.write({"id": ids, "embedding": noise})
        return (time.perf_counter() - begun) / steps


def added_mib(folder, steps):
    jax.set_mesh(hg.make_mesh({"data": -1}))
    embed(folder, 1, 1)
    before = resident_mib("VmRSS")
    embed(folder, steps, 10**9)
    return resident_mib("VmHWM") - before


def writing(rounds, folder):
    loops = {"hostglobal": 100, "the loop alone": None}
    samplers = {name: functools.partial(embed, folder, 200, every) for name, every in loops.items()}
    work = f"writing {ROWS:,} × {WIDTH:,} floats in each step of 50 ms"
    results = compare(work, in_turns(samplers, min(rounds, 3)), {"the loop alone": 0.95})
    peaks = [hg.testing.run_hosts(added_mib, hosts=1, args=(folder, n))[0] for n in (100, 500)]
    return results, "with no commit, 100 steps add {:.0f} MiB, and 500 add {:.0f}".format(*peaks)


def run(rounds, folder):
    jax.set_mesh(hg.make_mesh({"data": -1}))
    (padded, lines), (written, line) = padding(rounds, folder), writing(rounds, folder)
    return padded + written, [*lines, line]
