"""Which parts of one example's leaf a host needs, and where it keeps them.

A host keeps its share of each dimension, with the gaps closed up. For shards 1 and 3 of 4:

    the leaf      . . a b . . c d
    what is kept  a b c d

Its blocks need not be a Cartesian product, and may differ from row to row. What is kept then has
places that are never filled.

A padded dimension is the exception. Hosts agree on its length only later, and its shards move with
that. So it keeps its size, and whatever any of the `Pad`'s lengths would put on this host is read.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.leaves import PartlyRead, Region, Shape, block_shape_of, block_shares
from hostglobal.arrays.plan.partitions import Split

Span = tuple[int, int]  # a start and a stop


class Cutting(NamedTuple):
    """What to read of one example's leaf, and where to put it."""

    shape: Shape  # of what the host keeps
    regions: Sequence[tuple[Region, Region]]  # each of the leaf, with its place in what is kept
    leaf: PartlyRead | None = None  # None if it keeps the shape of the whole
    indices: Mapping[int, np.ndarray] = {}


class Padded(NamedTuple):
    """The lengths that an example's first dimension may be padded to."""

    lengths: tuple[int, ...]
    is_left: bool


def uncut(shape: Shape, *, is_read: bool) -> Cutting:
    """The cutting that keeps the whole shape, and reads all of it or none."""
    everything = tuple(slice(0, size) for size in shape)
    return Cutting(shape, [(everything, everything)] if is_read else [])


@functools.lru_cache(maxsize=1024)
def cutting_of(
    grid: HostGrid,
    host: int,
    path: str,
    split: Split,
    shape: Shape,
    row_shard: int | None,
    padded: Padded | None,
) -> Cutting:
    """The cutting of an example of this `shape`, whose row is in that shard of the batch's rows.

    `split` is the batch's, and so has one dimension more.
    """
    devices = grid.devices_of(host)
    devices = devices[grid.shares(split[0]).shard_of_device[devices] == row_shard]

    # Usually every host holds the whole of each of its rows.
    shares = [grid.shares(axes) for axes in split[1:]]
    blocks_in_a_row = math.prod(share.count for share in shares)
    blocks_of_whole_rows = grid.shares(split[0]).held_counts * blocks_in_a_row
    if np.array_equal(block_shares(split, grid).held_counts, blocks_of_whole_rows):
        return uncut(shape, is_read=len(devices) > 0)

    # These are the blocks of this host that have the row, each as its shard of every dimension.
    blocks = {tuple(int(share.shard_of_device[device]) for share in shares) for device in devices}

    # It raises unless the sizes divide. The lengths of a `Pad` are known to.
    first_cut = 0 if padded is None else 1
    batch_shape = (0,) * (first_cut + 1) + shape[first_cut:]
    shard_sizes = block_shape_of(path, batch_shape, split, grid)[1:]

    def spans_of(dim: int, shards: Iterable[int]) -> list[tuple[slice, slice]]:
        """Where some shards of a dimension lie in the leaf, and in what is kept of it."""
        if padded is not None and dim == 0:
            spans = _padded_spans(shards, shares[0].count, shape[0], padded)
            return [(slice(*span), slice(*span)) for span in spans]

        size = shard_sizes[dim]
        pairs = []
        for first, stop in _joined((shard, shard + 1) for shard in shards):
            place = int(shares[dim].held(host).searchsorted(first))
            kept = slice(place * size, (place + stop - first) * size)
            pairs.append((slice(first * size, stop * size), kept))
        return pairs

    regions = []
    for rectangle in _rectangles(blocks):
        spans_by_dim = [spans_of(dim, shards) for dim, shards in enumerate(rectangle)]
        for pairs in itertools.product(*spans_by_dim):
            in_leaf, in_kept = zip(*pairs)
            regions.append((in_leaf, in_kept))

    indices = {}
    for dim in range(first_cut, len(shape)):
        if shares[dim].crosses_hosts:
            indices[dim] = shares[dim].indices(host, shape[dim])
    kept_shape = tuple(
        len(indices[dim]) if dim in indices else size for dim, size in enumerate(shape)
    )
    leaf = PartlyRead(path, first_dim=first_cut + 1, sizes=shape[first_cut:])
    return Cutting(kept_shape, regions, leaf, indices)


def _rectangles(blocks: set[tuple[int, ...]]) -> list[list[set[int]]]:
    """Covers some blocks exactly. A rectangle has the shards of each dimension that it takes in."""
    if not blocks:
        return []
    shards_by_dim = [set(shards) for shards in zip(*blocks)]
    if math.prod(map(len, shards_by_dim)) == len(blocks):
        return [shards_by_dim]

    # They are no Cartesian product, so each line along the first dimension is a rectangle.
    lines: dict[tuple[int, ...], set[int]] = {}
    for first, *others in sorted(blocks):
        lines.setdefault(tuple(others), set()).add(first)
    return [[firsts, *({shard} for shard in others)] for others, firsts in lines.items()]


def _padded_spans(shards: Iterable[int], count: int, length: int, padded: Padded) -> list[Span]:
    """The parts of a row of some length that lie in these of `count` shards, at any width."""
    spans = []
    for width, shard in itertools.product(padded.lengths, shards):
        if width < length:
            continue
        padding_before = width - length if padded.is_left else 0
        start = shard * width // count - padding_before
        stop = start + width // count
        if stop > 0 and start < length:
            spans.append((max(start, 0), min(stop, length)))
    return _joined(spans)


def _joined(spans: Iterable[Span]) -> list[Span]:
    """The same indices, in order, with spans that touch or overlap made one."""
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            start, earlier_stop = joined.pop()
            stop = max(stop, earlier_stop)
        joined.append((start, stop))
    return joined
