"""What must not grow: with the hosts, with the step, or with the dataset."""

import dataclasses
import functools
import time
import tracemalloc

import jax
import numpy as np

import hostglobal as hg
from benchmarks.loaders import ROWS, WIDTH, ours
from benchmarks.timing import all_devices, compare, in_turns, per_call, resident_mib
from hostglobal.arrays.lifter import BatchPlan
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.leaves import plan_leaves
from hostglobal.arrays.staging import StagedLeaf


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

    few, second = "the same on 8", "one second"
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
    with path.open("wb") as file:
        for _ in range(windows // 4096):
            np.ones(4096 * WIDTH, np.uint16).tofile(file)
    return functools.partial(hg.sources.tokens, path, seq_len=WIDTH, dtype="uint16")


def restore_and_start(rounds, folder):
    small, large = (
        token_file(folder / "small.bin", 1 << 15),
        token_file(folder / "large.bin", 10 << 15),
    )
    loader = ours(small(), prefetch=0)

    def restore(step):
        loader.set_state(loader.get_state() | {"position": step * ROWS * jax.process_count()})
        return next(loader)

    def start(open_source):
        with ours(open_source(), prefetch=0) as fresh:
            return next(fresh)

    near, tenth = "the same at step 1", "the same on a tenth of the data"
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
    tracemalloc.start()
    before, peak = resident_mib(), 0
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
    token_file(small := folder / "small.bin", 1 << 15)
    token_file(large := folder / "large.bin", 10 << 15)
    cases = [(small, ROWS), (large, ROWS), (large, 10 * ROWS)]
    return [hg.testing.run_hosts(peak_memory, hosts=1, devices=8, args=case)[0] for case in cases]
