"""Sizes at which a loader might suddenly slow down: many parts, many files, large batches."""

import contextlib
import functools
import io
import time

import jax
import numpy as np

import hostglobal as hg
from benchmarks.loaders import ROWS, WIDTH, ours, per_batch
from benchmarks.timing import compare, in_turns


def many_parts(rounds):
    """Weights like 1/size have no small common denominator."""

    def start(parts, weigh):
        sizes = {f"part {i}": 100_003 + 17 * i for i in range(parts)}
        column = np.arange(max(sizes.values()), dtype=np.int32)

        def sample():
            begun = time.perf_counter()
            sources = {name: column[:size] for name, size in sizes.items()}
            weights = {name: weigh(size) for name, size in sizes.items()}
            with ours(hg.Mix(sources, weights=weights)) as loader:
                for _ in range(10):
                    next(loader)
            return (time.perf_counter() - begun) / parts

        return sample

    equal = "the same with equal weights"
    tenth = "the same with 1,000 parts"
    samplers = {
        "hostglobal": start(10_000, lambda size: 1 / size),
        equal: start(10_000, lambda size: 1),
        tenth: start(1_000, lambda size: 1 / size),
    }
    work = "a mix of 10,000 parts weighted 1/size: its start and 10 steps, for each part"
    return compare(work, in_turns(samplers, min(rounds, 3)), {equal: None, tenth: None})


def large_batches(rounds):
    rows = np.ones((64, 1 << 20), np.uint8)

    def per_mib(mib):
        make = functools.partial(ours, rows, batch_size=mib * jax.process_count())
        sampler = per_batch(make, steps=6, warm=6)
        return lambda: sampler() / mib

    small = "the same with 32 MiB"
    samples = in_turns({"hostglobal": per_mib(704), small: per_mib(32)}, min(rounds, 3))
    return compare("batches of 704 MiB a host, for each MiB", samples, {small: None})


def many_token_files(rounds, folder):
    windows = 40_000
    samplers = {}
    for count in (100, 1_000, 10_000):
        files = folder / str(count)
        files.mkdir()
        for i in range(count):
            np.full(windows // count * WIDTH + 1, i, np.uint16).tofile(files / f"{i:05}.bin")
        source = hg.sources.tokens(files / "*.bin", seq_len=WIDTH, dtype="uint16")
        samplers[f"{count:,}"] = per_batch(functools.partial(ours, source), 40)
    samples = in_turns(samplers, rounds)
    few = "the same tokens in 100 files"
    samples[few] = samples["100"]
    results = []
    for count in ("1,000", "10,000"):
        results += compare(f"tokens in {count} files", samples, {few: None}, ours=count)
    return results


def many_shards(rounds, folder):
    from tests.tfds_builder import prepare

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        builder = prepare(folder, {"id": np.int64}, lambda i: {"id": i}, count=6000, shards=3000)
    theirs = builder.as_data_source("train")
    own = hg.sources.tfds(builder.data_dir, split="train")
    rng = np.random.default_rng(0)

    def per_read(read):
        def sample():
            indices = rng.integers(len(own), size=ROWS)
            start = time.perf_counter()
            assert len(read(indices)) == ROWS
            return time.perf_counter() - start

        read(np.arange(len(own)))  # both open every file first
        return sample

    peer = "TFDS's source, with all its files open"
    samplers = {
        "hostglobal": per_read(lambda indices: own.read_batch(indices)["id"]),
        peer: per_read(lambda indices: theirs.__getitems__(indices.tolist())),
    }
    samples = in_turns(samplers, rounds)
    return compare("1,024 records of 3,000 ArrayRecord files", samples, {peer: None})


def run(rounds, folder):
    return [
        *many_parts(rounds),
        *large_batches(rounds),
        *many_token_files(rounds, folder),
        *many_shards(rounds, folder),
    ]
