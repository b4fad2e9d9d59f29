"""Times contenders in turns, so that a noisy machine treats them alike."""

import os
import platform
import time
import tracemalloc

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather, sync_global_devices

import hostglobal as hg


def all_devices():
    return hg.make_mesh({"data": -1})


def machine():
    """What a report was measured on."""
    device = jax.devices()[0]
    return {
        "jax": jax.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "device": device.device_kind,
        "hosts": jax.process_count(),
        "devices a host": jax.local_device_count(),
    }


def per_call(function, calls):
    """A sampler of the seconds that `function` takes, with its result blocked on."""

    def sample():
        start = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(function())
        return (time.perf_counter() - start) / calls

    return sample


def in_turns(samplers, rounds, warm=1):
    """Each sampler's value in each round, on the slowest host, after `warm` rounds that warm up."""
    names = list(samplers)
    samples = np.zeros((warm + rounds, len(samplers)), np.float32)
    for number in range(warm + rounds):
        # Each round starts with another, so that none always inherits the same one's leftovers.
        for i in np.roll(np.arange(len(names)), number):
            sync_global_devices("sample")
            samples[number, i] = samplers[names[i]]()
    slowest = process_allgather(samples[None], tiled=True).max(0)
    return dict(zip(names, slowest[warm:].T.astype(float)))


def fastest(samplers):
    """The name and sampler of a peer's best setting, the same on every host."""
    samples = in_turns(samplers, rounds=2)
    medians = {name: np.median(seconds) for name, seconds in samples.items()}
    best = min(medians, key=medians.get)
    return best, samplers[best]


def compare(work, samples, targets, ours="hostglobal"):
    """A result for each peer in `targets`: its time over ours, round by round.

    A target is the least ratio that we aim for, or None. `ours` names our own samples.
    """
    results = []
    for peer, target in targets.items():
        low, median, high = np.percentile(samples[peer] / samples[ours], [25, 50, 75])
        results.append(
            {
                "work": work,
                "peer": peer,
                "ours_ms": 1e3 * np.median(samples[ours]),
                "peer_ms": 1e3 * np.median(samples[peer]),
                "ratio": median,
                "quartiles": [low, high],
                "target": target,
            }
        )
    return results


def resident_mib(field="RssAnon"):
    """A line of Linux's memory figures for this process."""
    with open("/proc/self/status") as status:
        line = next(line for line in status if line.startswith(field))
    _, kib, _ = line.split()
    return int(kib) / 1024


def allocated_mib(function):
    """The peak of what Python and numpy allocate during one call."""
    tracemalloc.start()
    function()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20
