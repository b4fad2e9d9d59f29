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

# Batches by length.
COUNT = 10_000_000
FILES = 20
CAP = 4096  # the longest example
BUDGET = 262_144
STEPS = 300

# Writing results.
STEP_SECONDS = 0.05
ROWS = 1024
WIDTH = 1024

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
    source = hg.sources.parquet(folder / "*.parquet")
    pad = hg.Pad({"x": 0}, lengths=widths)
    options = {"shuffle": True, "epochs": None, "transform": frames, "prefetch": 0}
    return hg.Loader(source, batch_size=batch_size, pad=pad, **options)


def grouped_padding(folder, lengths, rows, widths):
    """Figures for the padding in `transformers`' batches of like length, if it is installed."""
    path = folder / "lengths.npy"
    np.save(path, lengths)
    command = [sys.executable, "-c", _GROUPED, path, str(rows)]
    if subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ORACLES)}).returncode != 0:
        return []

    batches = np.load(path).reshape(-1, rows)
    longest = batches.max(1)
    choices = {
        "those lengths": np.take(widths, np.searchsorted(widths, longest)),
        f"its {len(set(longest)):,} own shapes": longest,
    }
    figures = []
    for name, batch_widths in choices.items():
        share = 1 - batches.sum() / (rows * batch_widths.sum())
        figures.append(f"LengthGroupedSampler, with {name}: {share:.1%} padding")
    return figures


def padding(rounds, folder):
    import pyarrow
    from pyarrow import parquet

    lengths = np.random.default_rng(0).lognormal(np.log(270), 1.1, COUNT).astype(int).clip(1, CAP)
    for number, file_lengths in enumerate(np.split(lengths, FILES)):
        table = pyarrow.table({"length": file_lengths})
        parquet.write_table(table, folder / f"{number}.parquet", 50_000)

    # A user would start with 16 even lengths, and then take those that `explain` suggests.
    budget = hg.Budget(BUDGET, "length")
    guess = start(folder, range(CAP // 16, CAP + 1, CAP // 16), budget)
    widths = buckets.facts(guess._spec, 8)["best_lengths"]

    rows = BUDGET // CAP
    figures = []
    for name, size in (("a Budget", budget), (f"Pad alone, in batches of {rows}", rows)):
        with start(folder, widths, size) as loader:
            for _ in itertools.islice(loader, STEPS):
                pass
            figures.append(f"{name}: {loader.stats.padding:.1%} padding, with lengths {widths}")
    figures += grouped_padding(folder, lengths[: 10_000 * rows], rows, widths)

    warm = per_call(lambda: start(folder, widths, budget).describe(0), 1)
    samples = in_turns({"hostglobal": warm, "one second": lambda: 1.0}, rounds)
    work = f"a warm start on {COUNT:,} examples, by a Budget"
    return compare(work, samples, {"one second": 1}), figures


def embed(folder, steps, every):
    """Seconds a step, with the opening and the last commit. With no `every`, it writes nothing."""
    loader = hg.Loader(np.arange(steps * ROWS), batch_size=ROWS, with_valid=True)
    noise = hg.host_to_global_array(np.random.default_rng(0).random((ROWS, WIDTH), np.float32))
    with tempfile.TemporaryDirectory(dir=folder) as out:
        begun = time.perf_counter()
        if every is None:
            for _ in loader:
                time.sleep(STEP_SECONDS)
        else:
            results = hg.Results(out, loader, every, version=None)
            for ids, _ in results:
                time.sleep(STEP_SECONDS)
                results.write({"id": ids, "embedding": noise})
        return (time.perf_counter() - begun) / steps


def added_mib(folder, steps):
    """What so many steps with no commit add to a new process's peak memory."""
    jax.set_mesh(hg.make_mesh({"data": -1}))
    embed(folder, steps=1, every=1)  # loads libraries
    before = resident_mib("VmRSS")
    embed(folder, steps, every=10**9)
    return resident_mib("VmHWM") - before


def writing(rounds, folder):
    samplers = {
        "hostglobal": functools.partial(embed, folder, steps=200, every=100),
        "the loop alone": functools.partial(embed, folder, steps=200, every=None),
    }
    work = f"writing {ROWS:,} × {WIDTH:,} floats in each step of 50 ms"
    results = compare(work, in_turns(samplers, min(rounds, 3)), {"the loop alone": 0.95})
    (short_mib,) = hg.testing.run_hosts(added_mib, hosts=1, args=(folder, 100))
    (long_mib,) = hg.testing.run_hosts(added_mib, hosts=1, args=(folder, 500))
    figure = f"with no commit, 100 steps add {short_mib:.0f} MiB, and 500 add {long_mib:.0f}"
    return results, [figure]


def run(rounds, folder):
    jax.set_mesh(hg.make_mesh({"data": -1}))
    padding_results, padding_figures = padding(rounds, folder)
    writing_results, writing_figures = writing(rounds, folder)
    return padding_results + writing_results, padding_figures + writing_figures
