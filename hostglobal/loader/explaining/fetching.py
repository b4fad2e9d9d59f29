"""What a host would fetch of a `Lazy` leaf, and whether its chunks defeat its split.

A chunk is fetched whole, however little of it a host holds. So this counts the chunks that each
host's blocks touch, for one example that stands for all. It reads no values.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from hostglobal.arrays.plan.cutting import cutting_of
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.leaves import Region
from hostglobal.arrays.plan.partitions import Split
from hostglobal.data.examples.digests import sampled_indices
from hostglobal.data.lazy.array import Lazy, requests_for
from hostglobal.data.lazy.readable import Readable, Selection

_HOSTS_TRIED = 32
_TOLERATED_BY_SPLIT = 1.25  # times the host's share of what a whole example fetches
_TOLERATED_BY_EXAMPLE = 2.0  # times the example's own bytes


def facts(lazy: Lazy, path: str, split: Split, batch_size: int, grid: HostGrid) -> dict[str, Any]:
    """The bytes of a step, on the host that fetches most, if no two rows share a chunk."""
    row_shares = grid.shares(split[0])
    rows_in_shard = batch_size // row_shares.count

    bytes_by_host = []
    for number in sampled_indices(len(grid.hosts), _HOSTS_TRIED).tolist():
        host = grid.hosts[number]
        fetched_bytes = 0
        held_bytes = 0
        for row_shard in row_shares.held(host).tolist():
            cutting = cutting_of(grid, host, path, split, lazy.shape, row_shard, None)
            regions = [region for region, _ in cutting.regions]
            fetched_bytes += rows_in_shard * _fetched_bytes(_selections(lazy, regions))
            held_bytes += rows_in_shard * sum(lazy[region].nbytes for region in regions)
        bytes_by_host.append((fetched_bytes, held_bytes))
    fetched_bytes, held_bytes = max(bytes_by_host)

    of_example = _selections(lazy, [()])
    first_readable = next(iter(of_example), None)
    chunks = None if first_readable is None else first_readable.chunks
    return {
        "chunks": None if chunks is None else list(chunks),
        "held_bytes": held_bytes,
        "fetched_bytes": fetched_bytes,
        "example_bytes": lazy.nbytes,
        "example_fetched_bytes": _fetched_bytes(of_example),
        "stored_in": None if first_readable is None else first_readable.name,
    }


def notes(path: str, lazy: dict[str, Any]) -> list[str]:
    """Says, from those facts, which chunks make a host fetch much more than it holds."""
    if lazy["chunks"] is None or not lazy["held_bytes"] or not lazy["example_fetched_bytes"]:
        return []
    by_example = lazy["example_fetched_bytes"] / lazy["example_bytes"]
    by_split = lazy["fetched_bytes"] / lazy["held_bytes"] / by_example
    subject = f"The chunks of {path}, which are {lazy['chunks']} in {lazy['stored_in']},"

    found = []
    if by_split > _TOLERATED_BY_SPLIT:
        found.append(
            f"{subject} defeat its split: a host fetches {by_split:.3g} times its share. Write "
            "chunks whose sizes divide those that a host supplies, or split another dimension."
        )
    if by_example > _TOLERATED_BY_EXAMPLE:
        found.append(
            f"{subject} have {by_example:.3g} times the bytes that one example needs. If they have "
            "other examples too, shuffle with hg.Blocks and not at random."
        )
    return found


def _selections(lazy: Lazy, regions: Iterable[Region]) -> dict[Readable, list[Selection]]:
    """What reading these regions would ask of each readable."""
    selections: dict[Readable, list[Selection]] = {}
    for region in regions:
        part = lazy[region]
        no_memory = np.broadcast_to(np.uint8(0), part.shape)
        for readable, selection, _ in requests_for(part, no_memory):
            selections.setdefault(readable, []).append(selection)
    return selections


def _fetched_bytes(selections: dict[Readable, list[Selection]]) -> int:
    """As stored, where a readable knows that, and otherwise before any compression."""
    total = 0
    for readable, of_readable in selections.items():
        stored = readable.stored_bytes(of_readable)
        if stored is None:
            stored = _values_fetched(readable, of_readable) * readable.dtype.itemsize
        total += stored
    return total


def _values_fetched(readable: Readable, selections: list[Selection]) -> int:
    chunks = readable.chunks
    if chunks is None:
        return sum(math.prod(map(len, selection)) for selection in set(selections))

    # A chunk goes by where it starts. One at the end of a dimension has fewer values.
    starts: set[tuple[int, ...]] = set()
    for selection in selections:
        starts_by_dim = [
            np.unique(np.asarray(indices) // size * size).tolist()
            for indices, size in zip(selection, chunks)
        ]
        starts.update(itertools.product(*starts_by_dim))

    values = 0
    for start in starts:
        sizes = np.minimum(chunks, np.subtract(readable.shape, start))
        values += int(sizes.prod())
    return values
