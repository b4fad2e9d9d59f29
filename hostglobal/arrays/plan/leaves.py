"""From the shape that a host supplies to the global shape, and to a block for each device.

This is the arithmetic of lifting, and it is the same for each dimension of a leaf:

1. Count the shards that the host's array has: those that the host holds, if it supplies only its
   own share of that dimension, and otherwise all.
2. Divide the array's size by that, which gives the size of a block.
3. Multiply by the number of all shards, which gives the global size.

So if rows are split into 8 shards and this host holds 2, its 16 rows are cut into blocks of 8, and
become a global batch of 64. `plan_leaves` does this for a batch. The functions at the end locate
blocks in a global array whose shape is already known.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jax.sharding import PartitionSpec

from hostglobal.arrays.plan.grid import HostGrid, Shares
from hostglobal.arrays.plan.partitions import (
    Partition,
    Split,
    axes_in,
    bare_spec,
    fit_spec,
    split_of,
)
from hostglobal.arrays.plan.rows import check_same_rows
from hostglobal.base.errors import PartitionError, name_hosts, nearest_multiples

Shape = tuple[int, ...]
Region = tuple[slice, ...]  # a part of an array
Position = tuple[int, ...]  # where a block lies in an array, counted in blocks along each dimension

# What a host supplies of each leaf. A user can pass the first two, and the others stand for None:
#   "examples"  Whole rows: its share of dimension 0, and all of every other dimension.
#   "blocks"    Its share of every dimension.
#   "jax"       For one batch. Blocks if the partition is a bare spec, as in JAX; else examples.
#   "ask"       For an iterator. Examples, but it is an error if a bare spec makes that a guess.
Holds = Literal["examples", "blocks", "jax", "ask"]


class PartlyRead(NamedTuple):
    """A leaf of which a host has read only the blocks that it holds, as it does a `Lazy`.

    From `first_dim` on, its array has only the host's share of each dimension. Whatever else lies
    in it, outside those blocks, means nothing.
    """

    path: str
    first_dim: int  # 1; or 2 if dimension 1 is padded, since its shards move with its length
    sizes: Shape  # of those dimensions in the global array


@dataclass(frozen=True, eq=False)
class LeafPlan:
    """How one host's array is cut into blocks, and what global array those are part of.

    Attributes:
      path: The leaf's name in errors.
      spec: The spec of the global array.
      split: The same, as the axes on each of its dimensions.
      supplied: The start of `split`, for the dimensions of which a host supplies only its share.
        That is the first one for whole rows, and all of them for blocks. A dimension in between
        that is supplied whole has no axes here.
      local_shape: The shape of the host's array.
      global_shape: The shape of the global array.
      block_shape: The shape of what each device stores.
      blocks: The distinct blocks that this host's devices store, as regions of the host's array.
      device_blocks: For each of those devices, in mesh order, an index into `blocks`.
      is_partly_read: Whether the host's array has true values only in those blocks.
    """

    path: str
    spec: PartitionSpec
    split: Split
    supplied: Split
    local_shape: Shape
    global_shape: Shape
    block_shape: Shape
    blocks: tuple[Region, ...]
    device_blocks: tuple[int, ...]
    is_partly_read: bool = False


@dataclass
class _FittedLeaf:
    """A leaf whose partition has been fitted to its dimensions."""

    path: str
    local_shape: Shape
    spec: PartitionSpec
    split: Split
    has_bare_spec: bool
    has_whole_rows: bool


def plan_leaves(
    leaves: Sequence[tuple[str, Partition, Shape]],
    grid: HostGrid,
    host: int,
    holds: Holds,
    *,
    same_rows: bool = True,
    partly_read: Collection[PartlyRead] = (),
) -> list[LeafPlan]:
    """Plans how one host lifts a batch.

    Args:
      leaves: The path, the partition and the local shape of each leaf that is lifted.
      grid: The mesh.
      host: The host that supplies them.
      holds: What it supplies of each.
      same_rows: Whether to insist that a host holds the same rows of every leaf. It need not, if
        each leaf's rows were read for that leaf.
      partly_read: Those of the leaves that have less than whole rows, whatever `holds` is.
    """
    grid.check_has_host(host)
    fitted = [_fit(path, partition, shape, grid, holds) for path, partition, shape in leaves]

    # These checks look at the whole mesh and at no size, so they fail on every host or on none.
    for leaf in fitted:
        if not leaf.has_whole_rows:
            check_product(leaf.path, leaf.split, grid)
        elif holds == "ask" and leaf.has_bare_spec:
            _check_holds_makes_no_difference(leaf, grid)
    if same_rows and any(leaf.has_whole_rows for leaf in fitted):
        # A scalar has an empty split, and no rows to compare.
        check_same_rows({leaf.path: grid.shares(leaf.split[0]) for leaf in fitted if leaf.split})

    first_dims = {leaf.path: leaf.first_dim for leaf in partly_read}
    return [_plan_leaf(leaf, grid, host, first_dims.get(leaf.path)) for leaf in fitted]


def _fit(
    path: str, partition: Partition, local_shape: Shape, grid: HostGrid, holds: Holds
) -> _FittedLeaf:
    ndim = len(local_shape)
    spec = fit_spec(partition, grid.axis_names, ndim, path)
    has_bare_spec = bare_spec(partition) is not None
    has_blocks = holds == "blocks" or (holds == "jax" and has_bare_spec)
    return _FittedLeaf(
        path=path,
        local_shape=local_shape,
        spec=spec,
        split=split_of(spec, ndim),
        has_bare_spec=has_bare_spec,
        has_whole_rows=not has_blocks,
    )


def _check_holds_makes_no_difference(leaf: _FittedLeaf, grid: HostGrid) -> None:
    """Raises if whole rows and blocks would give different global shapes."""
    for dim, axes in enumerate(leaf.split[1:], start=1):
        if grid.shares(axes).crosses_hosts:
            raise PartitionError(
                f"{leaf.spec} splits dimension {dim} of {leaf.path} across hosts, so its global "
                'size depends on what each host supplies. Pass holds="examples" for whole '
                'rows, or holds="blocks" for only the host\'s own piece of each dimension.'
            )


def check_product(path: str, split: Split, grid: HostGrid) -> None:
    """Raises, on every host alike, unless each host's blocks pack into one array.

    They do if the host holds a block for every combination of the shards that it holds. One that
    holds only the top left and the bottom right of a 2 by 2 array has 2 blocks of those 4.
    """
    combinations = np.prod([grid.shares(axes).held_counts for axes in split], axis=0)
    blocks_held = block_shares(split, grid).held_counts
    hosts_with_gaps = np.asarray(grid.hosts)[blocks_held != combinations].tolist()
    if hosts_with_gaps:
        raise PartitionError(
            f"the blocks of {path} on {name_hosts(hosts_with_gaps)} are not a Cartesian product, "
            'so they do not pack into one array. Lift whole rows with holds="examples", and read '
            "them back with hg.local_shards; or give each host a rectangle of the mesh."
        )


def _plan_leaf(leaf: _FittedLeaf, grid: HostGrid, host: int, first_dim: int | None) -> LeafPlan:
    """Plans one leaf. Only one that is `PartlyRead` has a `first_dim`."""
    if first_dim is not None:
        whole_dims = [()] * (first_dim - 1)
        supplied = (leaf.split[0], *whole_dims, *leaf.split[first_dim:])
    elif leaf.has_whole_rows:
        supplied = leaf.split[:1]
    else:
        supplied = leaf.split
    layout = _block_layout(leaf.split, supplied, grid, host)

    block_sizes = []
    global_sizes = []
    for dim, axes in enumerate(leaf.split):
        size = leaf.local_shape[dim]
        shards_here = layout.shard_counts[dim]
        if size % shards_here:
            has = f"{size} rows" if dim == 0 else f"size {size} in dimension {dim}"
            raise PartitionError(
                f"{leaf.path} has {has}, which does not divide into the {shards_here} shards that "
                f"it is cut into here (over {list(axes)}). The nearest sizes that work are "
                f"{nearest_multiples(size, shards_here)}."
            )
        block_size = size // shards_here
        block_sizes.append(block_size)
        global_sizes.append(block_size * grid.shares(axes).count)
    block_shape = tuple(block_sizes)

    return LeafPlan(
        path=leaf.path,
        spec=leaf.spec,
        split=leaf.split,
        supplied=supplied,
        local_shape=leaf.local_shape,
        global_shape=tuple(global_sizes),
        block_shape=block_shape,
        blocks=tuple(_region_at(position, block_shape) for position in layout.positions),
        device_blocks=layout.device_blocks,
        is_partly_read=first_dim is not None,
    )


@dataclass(frozen=True)
class _BlockLayout:
    """A host's array counted in blocks, which is the same whatever the array's sizes."""

    shard_counts: tuple[int, ...]  # how many shards the array has, along each dimension
    positions: tuple[Position, ...]  # the distinct blocks of the host's devices, in row-major order
    device_blocks: tuple[int, ...]  # for each of those devices, an index into `positions`


@functools.lru_cache(maxsize=256)
def _block_layout(split: Split, supplied: Split, grid: HostGrid, host: int) -> _BlockLayout:
    """Finds the block of each of a host's devices in the array that the host supplies.

    Where `supplied` has axes, that array has only the host's share, with any gaps closed up. In the
    other dimensions it has every shard.
    """
    devices = grid.devices_of(host)
    shard_counts = []
    device_positions = np.zeros((len(devices), len(split)), np.int64)
    for dim, axes in enumerate(split):
        shares = grid.shares(axes)
        shards_in_array = _shards_in_array(shares, host, supplied, dim)
        shard_counts.append(len(shards_in_array))
        # If the array has shards 2, 3 and 6, a device that stores shard 6 is at position 2.
        device_positions[:, dim] = np.searchsorted(shards_in_array, shares.shard_of_device[devices])

    # Devices that differ only on axes which split nothing store the same block. It is staged once.
    positions = [tuple(position) for position in device_positions.tolist()]
    distinct_positions = sorted(set(positions))
    return _BlockLayout(
        shard_counts=tuple(shard_counts),
        positions=tuple(distinct_positions),
        device_blocks=tuple(distinct_positions.index(position) for position in positions),
    )


def _shards_in_array(shares: Shares, host: int, supplied: Split, dim: int) -> np.ndarray:
    """The shards of one dimension that a host's array has, in order."""
    has_only_share = dim < len(supplied) and bool(supplied[dim])
    return shares.held(host) if has_only_share else np.arange(shares.count)


def common_regions(leaf: LeafPlan, grid: HostGrid, host: int) -> dict[int, list[Region]]:
    """Finds the parts of a host's array that other hosts supply too, so that they can be compared.

    There is an entry for each set of hosts that supply the same blocks. Every host of the set lists
    it under the same number, which is that of its first block, and with its regions in one order.
    """
    # Usually only the supplied dimensions count. In the others, every host supplies everything.
    split = leaf.split if leaf.is_partly_read else leaf.supplied
    shards_by_dim = [
        _shards_in_array(grid.shares(axes), host, leaf.supplied, dim)
        for dim, axes in enumerate(split)
    ]

    regions_by_number = {}
    for blocks in block_shares(split, grid).held_in_common(host):
        regions = []
        for block in blocks:
            shards = _position_of_block(block, split, grid)
            position_in_host_array = tuple(
                int(np.searchsorted(in_array, shard))
                for in_array, shard in zip(shards_by_dim, shards)
            )
            regions.append(_region_at(position_in_host_array, leaf.block_shape))

        # In a mix, another host may have read the leaf whole, and then numbers other regions.
        number = -1 - blocks[0] if leaf.is_partly_read else blocks[0]
        regions_by_number[number] = regions
    return regions_by_number


def block_shares(split: Split, grid: HostGrid) -> Shares:
    """Says who holds which block of a global array, with blocks numbered in row-major order.

    That numbering is the one that the shards of a single dimension would have if all the axes
    split it. So `Shares` serves for blocks too.
    """
    return grid.shares(axes_in(split))


def block_shape_of(path: str, shape: Shape, split: Split, grid: HostGrid) -> Shape:
    """Gives the shape of each block of a global array, or raises if the array does not divide."""
    block_sizes = []
    for dim, (size, axes) in enumerate(zip(shape, split)):
        count = grid.shares(axes).count
        if size % count:
            raise PartitionError(
                f"{path} has size {size} in dimension {dim}, which does not divide into {count} "
                f"shards (over {list(axes)}). The nearest sizes that work are "
                f"{nearest_multiples(size, count)}."
            )
        block_sizes.append(size // count)
    return tuple(block_sizes)


def block_region(block: int, block_shape: Shape, split: Split, grid: HostGrid) -> Region:
    """Says where a block, numbered as by `block_shares`, lies in the global array."""
    return _region_at(_position_of_block(block, split, grid), block_shape)


def _position_of_block(block: int, split: Split, grid: HostGrid) -> Position:
    """Gives a block's position in the global array, which is its shard of each dimension."""
    if not split:
        return ()
    shard_counts = [grid.shares(axes).count for axes in split]
    return tuple(int(shard) for shard in np.unravel_index(block, shard_counts))


def _region_at(position: Position, block_shape: Shape) -> Region:
    """Gives the slices of the block at a position."""
    return tuple(
        slice(index * size, (index + 1) * size) for index, size in zip(position, block_shape)
    )
