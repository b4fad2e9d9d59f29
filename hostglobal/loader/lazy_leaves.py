"""Reads the `Lazy` leaves of examples, and of each only the blocks that this host's devices hold.

It runs just after the transform, on whichever thread or worker ran that. A leaf's partition says
which blocks this host holds, and an example's *seat* says which of those have its row.

Usually no dimension but the rows is split across hosts, and a `Lazy` simply becomes an array.
Otherwise it becomes a `HeldPart`: the host's share of each dimension, with the gaps closed up. Here
a host holds shards 1 and 3 of 4:

    the Lazy      . . a b . . c d
    the HeldPart  a b c d

collate.py stacks those, and the lifter is told that the leaf is `PartlyRead`.

A padded dimension is the exception. Hosts agree on its length only later, and its shards move with
that. So it keeps its size, and whatever any of the `Pad`'s lengths would put on this host is read.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import NamedSharding

from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.keys import Keys, node_at
from hostglobal.arrays.plan.leaves import PartlyRead, Region, Shape, block_shape_of
from hostglobal.arrays.plan.partitions import Partition, Split, fit_spec, split_of
from hostglobal.arrays.plan.rows import host_leaf_rows, row_shares
from hostglobal.arrays.plan.rules import Branch, Rule, leaf_partitions
from hostglobal.base import buffers, trees
from hostglobal.data.examples.containers import Columns, Examples, has_lazy, one_by_one
from hostglobal.data.lazy.array import Lazy, requests_for
from hostglobal.data.lazy.pieces import Request
from hostglobal.data.lazy.reading import try_to_fill
from hostglobal.loader.processing import Failure, Processed, Seats
from hostglobal.stream.padding import PaddedTo

Span = tuple[int, int]  # a start and a stop


@dataclasses.dataclass
class HeldPart:
    """What a host holds of one example's leaf.

    Attributes:
      values: That part.
      shape: Of the whole leaf.
      leaf: What the lifter must know of a batch of these.
      indices: For each dimension that is cut, which of its indices `values` has.
    """

    values: np.ndarray
    shape: Shape
    leaf: PartlyRead
    indices: Mapping[int, np.ndarray]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def same_part_of(self, whole: np.ndarray) -> np.ndarray:
        """Cuts the leaf of an example that was not lazy in the same way."""
        for dim, indices in self.indices.items():
            whole = whole.take(indices, axis=dim)
        return whole


class Cutting(NamedTuple):
    """What to read of one example's leaf, and where to put it."""

    shape: Shape  # of what the host keeps
    regions: Sequence[tuple[Region, Region]]  # each of the leaf, with its place in what is kept
    leaf: PartlyRead | None = None  # None if it keeps the shape of the whole
    indices: Mapping[int, np.ndarray] = {}


class _Seat(NamedTuple):
    """One example's part of `Seats`."""

    row: int
    size: int
    length: int | None


class _Padded(NamedTuple):
    """The lengths that an example's first dimension may be padded to."""

    lengths: tuple[int, ...]
    is_left: bool


class LazyReader:
    """Reads the `Lazy` leaves of one host's examples. Workers get a copy of it.

    Args:
      rule: The partition of each leaf.
      grid: The mesh.
      host: This host.
      pads: What each padded leaf may be padded to, by its keys.
    """

    def __init__(
        self, rule: Rule, grid: HostGrid, host: int, pads: Mapping[Keys, PaddedTo]
    ) -> None:
        self._rule = _without_meshes(rule)
        self._grid = grid
        self._host = host
        self._pads = pads

    def read(self, processed: Processed, seats: Seats | None) -> None:
        """Replaces each `Lazy` in the examples, or adds a failure. No seats give zeros."""
        stored = processed.examples
        if not has_lazy(stored.tree if isinstance(stored, Columns) else list(stored)):
            return

        # An example that has failed has a seat, but is not among these.
        places = (place for place in itertools.count() if place not in processed.failures)
        examples = Examples()
        requests: list[Request] = []
        owners: list[tuple[int, str]] = []  # of each request: its example's place, and its leaf
        for example, place in zip(one_by_one(stored), places):
            leaves, treedef = trees.flatten(example)
            seat = None if seats is None else _Seat(int(seats.rows[place]), *seats[1:])
            for number, (path, cutting) in self.cuttings(example, leaves, seat).items():
                leaves[number], of_leaf = _to_fill(leaves[number], cutting)
                requests += of_leaf
                owners += [(place, path)] * len(of_leaf)
            examples.append(treedef.unflatten(leaves))
        processed.examples = examples

        failed = try_to_fill(requests)
        if failed is not None:
            suspects = sorted({owners[number] for number in failed.numbers})
            place, path = suspects[0]
            stage = f"reading {path} of"
            if len(suspects) > 1:
                stage += " several examples, among them"
            processed.failures[place] = Failure(failed.error, stage, is_on_every_host=False)

    def cuttings(
        self, example: Any, leaves: Sequence[Any], seat: _Seat | None
    ) -> dict[int, tuple[str, Cutting | None]]:
        """The path and the cutting of each `Lazy` among an example's leaves, by its number there.

        One that is skipped has no cutting.
        """
        if Lazy not in map(type, leaves):
            return {}
        pads = {node_at(example, keys)[1]: pad for keys, pad in self._pads.items()}

        cuttings: dict[int, tuple[str, Cutting | None]] = {}
        for number, (path, partition) in enumerate(leaf_partitions(example, self._rule)):
            lazy = leaves[number]
            if type(lazy) is not Lazy:
                continue
            is_in_a_padded_list = any(path.startswith(f"{padded}[") for padded in pads)
            is_blank_row = path in pads and lazy.shape == (0,)
            if partition == "skip":
                cutting = None
            elif partition == "host":
                cutting = _whole(lazy.shape, is_read=self._has_on_host(seat))
            elif is_in_a_padded_list or is_blank_row:
                cutting = _whole(lazy.shape, is_read=seat is not None)
            else:
                cutting = self._lifted(path, partition, lazy.shape, seat, pads.get(path))
            cuttings[number] = (path, cutting)
        return cuttings

    def _has_on_host(self, seat: _Seat | None) -> bool:
        """Whether this host's `"host"` leaves have a row."""
        if seat is None:
            return False
        lifted = tuple(row_shares(self._rule, self._grid).values())
        return seat.row in host_leaf_rows(lifted, self._grid, self._host, seat.size)

    def _lifted(
        self,
        path: str,
        partition: Partition,
        shape: Shape,
        seat: _Seat | None,
        pad: PaddedTo | None,
    ) -> Cutting:
        """The cutting of a leaf that goes to the devices."""
        ndim = len(shape) + 1
        split = split_of(fit_spec(partition, self._grid.axis_names, ndim, path), ndim)

        row_shard = None
        if seat is not None:
            row_shard = seat.row * self._grid.shares(split[0]).count // seat.size

        padded = None
        if pad is not None and shape:
            fixed_length = seat.length if seat is not None and pad.is_first else None
            lengths = pad.lengths if fixed_length is None else (fixed_length,)
            padded = _Padded(lengths, pad.is_left)
        return _cutting(self._grid, self._host, path, split, shape, row_shard, padded)


def _without_meshes(rule: Rule) -> Rule:
    """The same rule with bare specs, since a mesh cannot be sent to a worker."""
    if isinstance(rule, Branch):
        return Branch(tuple((key, _without_meshes(child)) for key, child in rule.entries))
    return rule.spec if isinstance(rule, NamedSharding) else rule


def _to_fill(lazy: Lazy, cutting: Cutting | None) -> tuple[Any, list[Request]]:
    """What takes the place of a `Lazy`, and the requests that will fill it."""
    if cutting is None:
        return None, []

    covered = sum(math.prod(cut.stop - cut.start for cut in kept) for _, kept in cutting.regions)
    if covered == math.prod(cutting.shape) and not lazy.dtype.hasobject:
        values = buffers.empty(cutting.shape, lazy.dtype)
    else:
        values = np.zeros(cutting.shape, lazy.dtype)

    requests: list[Request] = []
    for region, kept in cutting.regions:
        as_a_view: Any = (*kept, ...)  # even if it has no dimensions
        requests += requests_for(lazy[region], values[as_a_view])
    if cutting.leaf is None:
        return values, requests
    return HeldPart(values, lazy.shape, cutting.leaf, cutting.indices), requests


def _whole(shape: Shape, *, is_read: bool) -> Cutting:
    everything = tuple(slice(0, size) for size in shape)
    return Cutting(shape, [(everything, everything)] if is_read else [])


@functools.lru_cache(maxsize=1024)
def _cutting(
    grid: HostGrid,
    host: int,
    path: str,
    split: Split,
    shape: Shape,
    row_shard: int | None,
    padded: _Padded | None,
) -> Cutting:
    """The cutting of an example of this `shape`, whose row is in that shard of the batch's rows.

    `split` is the batch's, and so has one dimension more.
    """
    # These are the blocks of this host that have the row, each as its shard of every dimension.
    devices = grid.devices_of(host)
    devices = devices[grid.shares(split[0]).shard_of_device[devices] == row_shard]
    shares = [grid.shares(axes) for axes in split[1:]]
    if not any(share.crosses_hosts for share in shares):
        return _whole(shape, is_read=len(devices) > 0)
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


def _padded_spans(shards: Iterable[int], count: int, length: int, padded: _Padded) -> list[Span]:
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
