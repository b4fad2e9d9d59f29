"""Stream a configuration's data, and report its speed and a digest of its batches."""

import argparse
import functools
import itertools
import sys
import time
from typing import Any

import jax
import numpy as np

from hostglobal.arrays.placement.reduce import all_reduce
from hostglobal.arrays.placement.shards import local_shards
from hostglobal.base import trees
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import HostGlobalError
from hostglobal.base.permutations import derive_key, scramble
from hostglobal.cli import options
from hostglobal.config.objects import assumed_grid, open_source, setting
from hostglobal.stream.stats import Stats
from hostglobal.testing import run_hosts

_ENDLESS_STEPS = 100
_WORD = (1 << 64) - 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_topology(parser, required=False)
    parser.add_argument(
        "--steps",
        type=options.positive,
        metavar="N",
        help=f"stop after N steps (default: all, or {_ENDLESS_STEPS} of an endless stream)",
    )


def main(args: argparse.Namespace) -> None:
    job = (args.config, args.set, args.loader, args.steps)
    if args.hosts is None and args.devices is None:
        print(*_stream(*job), sep="\n")
        return
    hosts, devices = args.hosts or 1, args.devices or 1
    config = options.config_of(*job[:3])
    assumed_grid(config, hosts, devices)  # mistakes show once here, rather than on every host
    open_source(config)
    found = run_hosts(_stream_on_host, hosts=hosts, devices=devices, args=job, timeout=None)
    stats, summary = found[0]
    print(stats)
    if (last := next(iter(stats.last_hosts), 0)) and (advice := found[last][0].advice):
        print(f"on host {last}, {advice}")
    print(summary)


def _stream_on_host(*job: Any) -> tuple[Stats, str]:
    try:
        return _stream(*job)
    except HostGlobalError as error:
        sys.exit(f"{type(error).__name__}: {error}")


def _stream(
    path: str, overrides: list[str], which: str | None, steps: int | None
) -> tuple[Stats, str]:
    from tqdm import tqdm

    config = options.config_of(path, overrides, which)
    total, with_valid = 0, setting(config, "remainder") == "pad" or setting(config, "skip_bad") > 0
    with config.loader(with_valid=with_valid) as loader:
        try:
            steps = min(steps or len(loader), len(loader))
        except TypeError:  # it never ends
            steps = steps or _ENDLESS_STEPS
        batches = itertools.islice(loader, steps)
        start = time.perf_counter()
        quiet = jax.process_index() != 0
        for step, batch in enumerate(tqdm(batches, total=steps, unit="step", disable=quiet)):
            total += _checksum(batch, step)
        seconds, stats = time.perf_counter() - start, loader.stats
    lifted = {isinstance(x, jax.Array) for x in trees.flatten(batch[0] if with_valid else batch)[0]}
    halves = np.array(divmod(total & _WORD, 1 << 32), np.int64)
    high, low = all_reduce(halves, mesh=config.mesh).tolist()
    digest = f"digest {digest_of(((high << 32) + low) & _WORD)}"
    if True not in lifted:
        digest = "no digest, since no leaf is lifted"
    elif False in lifted:
        digest = f"leaves on the host are not digested\n{digest}"
    return stats, (
        f"{stats.rows / seconds:,.0f} rows/s and {stats.bytes / seconds / 1e6:,.1f} MB/s, on "
        f"{jax.process_count()} host(s) with {jax.device_count()} device(s), digesting included\n"
        f"{digest}"
    )


def _checksum(batch: Any, step: int) -> int:
    """This host's part of a sum over all values, each weighted by its step, leaf and index.

    Every value counts once, wherever it is stored, so the sum is the same on every topology.
    """
    total = 0
    for path, leaf in zip(trees.leaf_paths(batch), trees.flatten(batch)[0]):
        if isinstance(leaf, jax.Array):
            weight = derive_key(step, f"{path} {leaf.dtype} {leaf.shape}") | 1
            for region, data in local_shards(leaf, unique=True):
                words = np.ascontiguousarray(data)[..., None].view(f"<u{min(data.itemsize, 4)}")
                sums = words.astype(np.uint64) + np.uint64(1)
                bounds = [(part.start, part.stop) for part in region] + [(0, words.shape[-1])]
                for dim in reversed(range(len(bounds))):
                    sums = sums @ _weights(dim, *bounds[dim])
                total += weight * int(sums)
    return total


@functools.lru_cache(maxsize=1024)
def _weights(dim: int, start: int, stop: int) -> np.ndarray:
    indices = np.arange(start, stop, dtype=np.uint64) + np.uint64(derive_key(dim, "digest"))
    odd: np.ndarray = scramble(indices) | np.uint64(1)
    return odd
