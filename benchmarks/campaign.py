"""Seeded faults, and healthy runs with the same jitter, beside a jitted collective."""

import collections
import random
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices

import hostglobal as hg

HOSTS, STEPS = 4, 6
MISMATCH, FAILED = hg.HostMismatchError, hg.HostFailedError
SPOILERS = {
    "short batch": lambda x: {"x": x[:1]},
    "longer rows": lambda x: {"x": np.tile(x, 2)},
    "other dtype": lambda x: {"x": x.astype(np.float32)},
    "renamed key": lambda x: {"y": x},
    "extra key": lambda x: {"x": x, "y": x},
    "unequal replica": lambda x: {"x": x + 1},
    "overflow": lambda x: {"x": x + 2**32},
}
# For each kind, what the victim raises and what the others do.
FAULTS = dict.fromkeys([*SPOILERS, "early end", "not sharded", "other option"], (MISMATCH,) * 2) | {
    "overflow": (hg.DtypeError, FAILED),
    "exception": (OSError, FAILED),
    "closed": (hg.StateError, FAILED),
    "stuck": (hg.HostTimeoutError,) * 2,
}


@jax.jit
def weighted_sum(x):
    return jnp.sum(x * jnp.arange(1, 1 + x.size).reshape(x.shape))


def one_run(seed, kind, mesh):
    """How this host fares: "as expected", or what went wrong."""
    shared, me = random.Random(seed), jax.process_index()
    victim, step = shared.randrange(HOSTS), shared.randrange(STEPS)
    step = {"not sharded": 2, "other option": 0, None: STEPS}.get(kind, step)
    own = kind if me == victim else None
    loader_jitter, loop_jitter = (random.Random(f"{seed}/{me}/{side}") for side in "ab")
    whole = np.random.default_rng(seed).integers(1000, size=(STEPS, 4, 3))
    if kind == "not sharded":
        whole[:, 2:] = whole[:, :2]
    rows, release = hg.host_shard(partition="batch", mesh=mesh).rows(4), threading.Event()

    def jitter(rng):
        time.sleep(rng.choice([0, 0, rng.random() / 500, rng.random() / 50]))

    def batches():
        for i, x in enumerate(whole[:, rows]):
            jitter(loader_jitter)
            fault = own if i == step else None
            if fault == "early end":
                return
            if fault == "exception":
                raise OSError("injected")
            if fault == "stuck":
                release.wait()
            yield SPOILERS.get(fault, lambda x: {"x": x})(x)

    prefetch = loop_jitter.choice([0, 1, 2, 4, 8])
    # A host cannot time out of its own thread, nor take back steps that it has agreed to.
    prefetch = {"stuck": prefetch or 1, "closed": 0}.get(own, prefetch)
    sync_global_devices("run")
    stream = hg.GlobalIterator(
        batches(),
        mesh=mesh,
        partition="batch",
        prefetch=prefetch,
        check="all" if kind == "unequal replica" else shared.choice(["all", "sampled"]),
        batch_size=4 if own == "other option" else None,
        timeout=1.0 if kind == "stuck" else 30.0,
    )
    sums, error = [], None
    try:
        while True:
            jitter(loop_jitter)
            if own == "closed" and len(sums) == step:
                stream.close()
            sums.append(int(weighted_sum(next(stream)["x"])))
    except Exception as raised:
        error = raised
    release.set()

    expected = StopIteration if kind is None else FAULTS[kind][me != victim]
    if sums != [int(x.ravel() @ np.arange(1, 13)) for x in whole[: len(sums)]] or len(sums) > step:
        return "wrong batch"
    if isinstance(error, hg.HostTimeoutError) and kind != "stuck":
        return "hang"
    blames_victim = kind != "stuck" or f"host {victim} had no batch" in str(error)
    if type(error) is expected and len(sums) == step and blames_victim:
        return "as expected"
    return f"{'false alarm' if kind is None else 'wrong error'}: seed {seed}, {kind}: {error!r}"


def on_host(kinds):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    return [one_run(seed, kind, mesh) for seed, kind in enumerate(kinds)]


def run(runs=520):
    """A hang inside a collective would end it with `run_hosts`'s timeout."""
    kinds = [list(FAULTS)[i % len(FAULTS)] for i in range(runs)] + [None] * runs
    by_host = hg.testing.run_hosts(on_host, hosts=HOSTS, args=(kinds,), timeout=120 + 2 * runs)
    worst = [max(found, key=lambda text: text != "as expected") for found in zip(*by_host)]
    outcomes = {"faults": worst[:runs], "healthy": worst[runs:]}
    return {
        "kinds": list(FAULTS),
        **{name: dict(collections.Counter(found)) for name, found in outcomes.items()},
        "passed": set(worst) == {"as expected"},
    }
