"""What must not grow: with the hosts, with the step, or with the dataset."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import hostglobal as hg
from benchmarks.loaders import ROWS, WIDTH, ours
from benchmarks.timing import all_devices, compare, in_turns, per_call, resident_mib
from hostglobal.arrays.lifter import BatchPlan
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.leaves import plan_leaves
from hostglobal.arrays.staging import StagedLeaf
from hostglobal.io.cache import manifests, replacements
from hostglobal.io.cache.entries import Entries


def many_hosts(rounds):
    """Plans on a made-up grid, then copies by that plan onto this host's real devices."""
    local = jax.sharding.Mesh(np.array(jax.local_devices()), ("data",))
    arrays = [np.ones((4 * local.size, 2048), np.int32) for _ in range(6)]
    leaves = [(f"leaf {i}", "full", x.shape) for i, x in enumerate(arrays)]

    def plan(hosts):
        grid = HostGrid(["data"], np.repeat(np.arange(hosts), local.size))
        return plan_leaves(leaves, grid, hosts // 2, "examples")

    def lift(hosts):
        here = [dataclasses.replace(leaf, global_shape=leaf.local_shape) for leaf in plan(hosts)]
        staged = BatchPlan([StagedLeaf(leaf, arrays[0].dtype, local) for leaf in here])
        return per_call(lambda: staged.lift(arrays, copy=True), 30)

    few = "the same on 8"
    second = "one second"
    samplers = {
        "hostglobal": lift(4096),
        few: lift(8),
        "plan": per_call(lambda: len(plan(4096)), 1),
    }
    samples = in_turns(samplers, rounds) | {second: np.ones(rounds)}
    return [
        *compare("lift on one of 4,096 simulated hosts", samples, {few: 0.9}),
        *compare("plan for 4,096 simulated hosts", samples, {second: 1}, ours="plan"),
    ]


def token_file(path, windows):
    """Writes so many windows of tokens, and gives a function that opens them."""
    with path.open("wb") as file:
        for _ in range(windows // 4096):
            np.ones(4096 * WIDTH, np.uint16).tofile(file)
    return functools.partial(hg.sources.tokens, path, seq_len=WIDTH, dtype="uint16")


def restore_and_start(rounds, folder):
    """Restoring far into a run beside near its start, and opening much data beside little."""
    small = token_file(folder / "small.bin", 1 << 15)
    large = token_file(folder / "large.bin", 10 << 15)
    loader = ours(small(), prefetch=0)

    def restore(step):
        loader.set_state(loader.get_state() | {"position": step * ROWS * jax.process_count()})
        return next(loader)

    def start(open_source):
        with ours(open_source(), prefetch=0) as fresh:
            return next(fresh)

    near = "the same at step 1"
    tenth = "the same on a tenth of the data"
    samplers = {
        "far": per_call(lambda: restore(10**9), 3),
        near: per_call(lambda: restore(1), 3),
        "large": per_call(lambda: start(large), 3),
        tenth: per_call(lambda: start(small), 3),
    }
    samples = in_turns(samplers, rounds)
    return [
        *compare("restore at step 10^9, and the next batch", samples, {near: 0.8}, ours="far"),
        *compare(
            "open 320 MiB of tokens, and the first batch", samples, {tenth: 0.8}, ours="large"
        ),
    ]


def peak_memory(path, rows):
    """MiB that 30 steps add, in a process of their own."""
    mesh = all_devices()
    hg.host_to_global_array(np.ones(mesh.size), mesh=mesh)
    assert hg.Loader and hg.sources  # which imports them, so that their code is not counted
    tracemalloc.start()
    before = resident_mib()
    peak = 0
    source = hg.sources.tokens(path, seq_len=WIDTH, dtype="uint16")
    with ours(source, batch_size=rows) as loader:
        for _ in range(30):
            batch = next(loader)
            time.sleep(0.02)
            peak = max(peak, resident_mib() - before)
    return {
        "dataset_mib": path.stat().st_size / 2**20,
        "batch_mib": sum(x.nbytes for x in batch.values()) / 2**20,
        "peak_resident_mib": peak,
        "peak_allocated_mib": tracemalloc.get_traced_memory()[1] / 2**20,
    }


def memory(folder):
    """Peak memory for a small file, for ten times the data, and for ten times the batch."""
    small = folder / "small.bin"
    large = folder / "large.bin"
    token_file(small, 1 << 15)
    token_file(large, 10 << 15)
    cases = [(small, ROWS), (large, ROWS), (large, 10 * ROWS)]
    return [hg.testing.run_hosts(peak_memory, hosts=1, devices=8, args=case)[0] for case in cases]


# A warm start on a corpus of FineWeb's shape.

FILES = 27_000
ROW_GROUPS = 1_000
ROWS_A_GROUP = 8
TOKENIZER = Path(__file__).parent.parent / "tests/fixtures/text_v1/tokenizer.json"

# It is a script, so that the measured process imports nothing that a user's would not.
WARM_START = """
import json, sys, time
import jax
import hostglobal as hg

def figures():
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return {"processor_s": round(time.process_time(), 2), "peak_mb": round(peak * 1024 / 1e6)}

mesh = hg.make_mesh({"data": -1})
report = {"before opening": figures()}

texts = hg.sources.parquet(sys.argv[1] + "/*.parquet").filter([("score", ">=", 1)])
train = texts.split({"train": 0.99, "eval": 0.01}, by="id")["train"]
rows = hg.Pack(hg.sources.tokenized(train, tokenizer=sys.argv[2], eos=0), seq_len=128)

if __name__ == "__main__":
    with hg.Loader(rows, batch_size=8, mesh=mesh, shuffle=True) as loader:
        next(loader)
        print(json.dumps(report | {"at the first batch": figures()}))
"""


def write_parquet(path, row_groups):
    import pyarrow as pa
    from pyarrow import parquet

    numbers = np.arange(row_groups * ROWS_A_GROUP)
    columns = {
        "id": [f"doc{number}" for number in numbers],
        "score": numbers % 5,
        "text": [f"This is the text of document {number}." for number in numbers],
    }
    parquet.write_table(pa.table(columns), path, row_group_size=ROWS_A_GROUP)


def open_pipeline(data):
    """Opens the pipeline of `WARM_START` in this process."""
    with mock.patch.object(sys, "argv", ["", str(data), str(TOKENIZER)]):
        exec(WARM_START, {"__name__": "seeding"})


def seed_cache(data, cache, files, row_groups):
    """Leaves `cache` as if the pipeline had run on so many copies of one Parquet file.

    The first file is real, and goes through every step. The others have one byte, so a start that
    opened one would fail. Each of their entries is a hard link to that of the first file for the
    same step, as are its tokens. The names and the manifests are made by the library itself.
    """
    data.mkdir()
    write_parquet(data / "00000.parquet", row_groups)

    # Each step is known by the name of its entry for the first file.
    first_entries = {}
    real_build = Entries.build

    def noting_build(entries, *args):
        entry = real_build(entries, *args)
        name = entries.names[0]
        suffixes = [path.suffix for path in cache.glob(f"{name}*")]
        first_entries[name] = (entry, suffixes)
        return entry

    hg.configure(cache=cache)
    with mock.patch.object(Entries, "build", noting_build):
        open_pipeline(data)

    def linking_find(entries, number):
        first_name = entries.names[0]
        name = entries.names[number]
        entry, suffixes = first_entries[first_name]
        if name != first_name:
            for suffix in suffixes:
                os.link(cache / f"{first_name}{suffix}", cache / f"{name}{suffix}")
        return entry

    for number in range(1, files):
        (data / f"{number:05}.parquet").write_bytes(b"?")
    with (
        mock.patch.object(Entries, "find", linking_find),
        # These two only save time. Neither leaves anything that a warm start reads.
        mock.patch.object(manifests, "find_released", lambda *_: None),
        mock.patch.object(replacements, "_keep_original", lambda *_: None),
    ):
        open_pipeline(data)
    hg.configure(cache="")


def warm_start(folder, files=FILES, row_groups=ROW_GROUPS):
    """The processor time and peak memory of a new process that starts on a seeded cache.

    Both count from the start of that process, and so include importing JAX. The targets are 5 s and
    400 MB.
    """
    data = folder / "data"
    cache = folder / "cache"
    seed_cache(data, cache, files, row_groups)
    output = subprocess.check_output(
        [sys.executable, "-c", WARM_START, data, TOKENIZER],
        env=os.environ | {"HOSTGLOBAL_CACHE": str(cache)},
    )
    work = f"a warm start of filter, split, tokenize and pack on {files:,} Parquet files"
    return [{"work": work, "row groups a file": row_groups} | json.loads(output)]
