"""`hostglobal run` streams a configuration's data, and reports its speed and a digest of it.

The digest is a weighted sum of every value of every batch. Each host adds up what its devices hold,
so it costs no gathering, and it is the same on every topology.
"""

import argparse
import functools
import itertools
import sys
import time
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from hostglobal.arrays.placement.reduce import all_reduce
from hostglobal.arrays.placement.shards import local_shards
from hostglobal.base import trees
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import HostGlobalError
from hostglobal.base.permutations import derive_key, scramble
from hostglobal.cli import options
from hostglobal.cli.options import ConfigChoice
from hostglobal.config.config import Config, assumed_grid
from hostglobal.config.overlap import check_overlap
from hostglobal.loader.loader import Loader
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
    choice = options.choice_of(args)
    if args.hosts is None and args.devices is None:
        stats, summary = _stream(choice, args.steps)
        print(stats, summary, sep="\n")
        return

    # Mistakes show once here, rather than on every host.
    hosts = args.hosts or 1
    devices = args.devices or 1
    section = choice.load()
    assumed_grid(section, hosts, devices)
    check_overlap(section)
    section.open()

    results = run_hosts(
        _stream_on_host, hosts=hosts, devices=devices, args=(choice, args.steps), timeout=None
    )
    stats, summary = results[0]
    print(stats)
    # Only the host that the others waited for knows what held it up.
    slowest_host = next(iter(stats.last_hosts), 0)
    slowest_stats, _ = results[slowest_host]
    if slowest_host != 0 and slowest_stats.advice:
        print(f"on host {slowest_host}, {slowest_stats.advice}")
    print(summary)


def _stream_on_host(choice: ConfigChoice, most_steps: int | None) -> tuple[Stats, str]:
    try:
        return _stream(choice, most_steps)
    except HostGlobalError as error:  # whose message says all, so that a traceback would be noise
        sys.exit(f"{type(error).__name__}: {error}")


def _stream(choice: ConfigChoice, most_steps: int | None) -> tuple[Stats, str]:
    """Runs the loader on this host, and gives its `stats` and the lines to print after those."""
    section = choice.load()
    config = Config(section)
    with_valid = section.settings.remainder == "pad" or section.settings.skip_bad > 0
    checksum = 0
    with config.loader(with_valid=with_valid) as loader:
        steps = _step_count(loader, most_steps)
        batches = itertools.islice(loader, steps)
        is_quiet = jax.process_index() != 0
        start = time.perf_counter()
        for step, batch in enumerate(tqdm(batches, total=steps, unit="step", disable=is_quiet)):
            checksum += _checksum(batch, step)
        seconds = time.perf_counter() - start
        stats = loader.stats

    speed = (
        f"{stats.rows / seconds:,.0f} rows/s and {stats.bytes / seconds / 1e6:,.1f} MB/s, on "
        f"{jax.process_count()} host(s) with {jax.device_count()} device(s), digesting included"
    )
    last_batch = batch[0] if with_valid else batch
    return stats, f"{speed}\n{_about_digest(_digest(checksum, config.mesh), last_batch)}"


def _step_count(loader: Loader, most_steps: int | None) -> int:
    try:
        length = len(loader)
    except TypeError:  # it never ends
        return most_steps or _ENDLESS_STEPS
    return min(most_steps or length, length)


def _digest(checksum: int, mesh: Mesh) -> str:
    """Adds up the hosts' checksums, modulo 2**64. They travel in halves, which cannot overflow."""
    halves = np.array(divmod(checksum & _WORD, 1 << 32), np.int64)
    high, low = all_reduce(halves, mesh=mesh).tolist()
    return digest_of(((high << 32) + low) & _WORD)


def _about_digest(digest: str, batch: Any) -> str:
    """Gives the digest's line, and says if it does not cover all of such a batch."""
    leaves, _ = trees.flatten(batch)
    are_lifted = [isinstance(leaf, jax.Array) for leaf in leaves]
    if not any(are_lifted):
        return "no digest, since no leaf is lifted"
    if not all(are_lifted):
        return f"leaves on the host are not digested\ndigest {digest}"
    return f"digest {digest}"


def _checksum(batch: Any, step: int) -> int:
    """Gives this host's part of a sum over all values, each weighted by its step, leaf and index.

    Every value counts once, wherever it is stored, so the sum is the same on every topology.
    """
    leaves, _ = trees.flatten(batch)
    total = 0
    for path, leaf in zip(trees.leaf_paths(batch), leaves):
        if isinstance(leaf, jax.Array):
            weight = derive_key(step, f"{path} {leaf.dtype} {leaf.shape}") | 1
            for region, data in local_shards(leaf, unique=True):
                total += weight * _weighted_sum(data, region)
    return total


def _weighted_sum(data: np.ndarray, region: tuple[slice, ...]) -> int:
    """Sums the bits of one region of an array, with weights that go by their place in the whole."""
    # A value's bits make one more dimension, of one or more unsigned words.
    words = np.ascontiguousarray(data)[..., None].view(f"<u{min(data.itemsize, 4)}")
    bounds = [(part.start, part.stop) for part in region] + [(0, words.shape[-1])]

    # A word's weight is a product of one for each dimension, so those are summed out in turn.
    sums = words.astype(np.uint64) + np.uint64(1)  # so that a zero counts too
    for dim in reversed(range(len(bounds))):
        sums = sums @ _weights(dim, *bounds[dim])
    return int(sums)


@functools.lru_cache(maxsize=1024)
def _weights(dim: int, start: int, stop: int) -> np.ndarray:
    """Gives the weights of some indices. They are odd, so a product with one loses no bit."""
    indices = np.arange(start, stop, dtype=np.uint64) + np.uint64(derive_key(dim, "digest"))
    odd: np.ndarray = scramble(indices) | np.uint64(1)
    return odd
