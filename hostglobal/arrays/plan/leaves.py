"""From the shape that a host supplies to the global shape, and to a block for each device.

A *block* is the part of a leaf that one device stores.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jax.sharding import PartitionSpec

from hostglobal.arrays.plan.grid import HostGrid, Shares
from hostglobal.arrays.plan.partitions import Partition, Split, bare_spec, fit_spec, split_of
from hostglobal.arrays.plan.rows import check_same_rows
from hostglobal.base.errors import PartitionError, name_hosts, nearest_multiples

Shape = tuple[int, ...]
Region = tuple[slice, ...]

# The public `holds` values, and what stands for them inside:
#   "jax"       holds=None for one batch: blocks for a bare PartitionSpec, else examples
#   "ask"       holds=None for an iterator: examples, unless a bare spec makes that a guess
Holds = Literal["examples", "blocks", "jax", "ask"]


@dataclass(frozen=True, eq=False)
class LeafPlan:
    path: str
    spec: PartitionSpec
    split: Split
    local_shape: Shape
    global_shape: Shape
    block_shape: Shape
    blocks: tuple[Region, ...]  # the distinct blocks, as regions of the host's array
    device_blocks: tuple[int, ...]  # for each local device, in mesh order, an index into `blocks`
    supplied: Split  # the leading dimensions of which a host supplies only its own part


def plan_leaves(
    leaves: Sequence[tuple[str, Partition, Shape]],
    grid: HostGrid,
    host: int,
    holds: Holds,
    *,
    same_rows: bool = True,
) -> list[LeafPlan]:
    """Plans a host batch, given the name, partition and shape of each lifted leaf.

    Leaves that are whole examples must hold the `same_rows`, unless each was read for its own.
    """
    grid.devices_of(host)
    specs = [fit_spec(part, grid.axis_names, len(shape), path) for path, part, shape in leaves]
    splits = [split_of(spec, len(shape)) for spec, (_, _, shape) in zip(specs, leaves)]
    whole_rows = [
        _holds_examples(path, partition, split, grid, holds)
        for (path, partition, _), split in zip(leaves, splits)
    ]
    if any(whole_rows) and same_rows:
        check_same_rows(
            {path: grid.shares(split[0]) for (path, _, _), split in zip(leaves, splits) if split}
        )
    return [
        _plan_leaf(path, spec, split, split[:1] if examples else split, shape, grid, host)
        for (path, _, shape), spec, split, examples in zip(leaves, specs, splits, whole_rows)
    ]


def _holds_examples(
    path: str, partition: Partition, split: Split, grid: HostGrid, holds: Holds
) -> bool:
    spec = bare_spec(partition)
    bare = spec is not None
    if holds == "blocks" or (holds == "jax" and bare):
        check_product(path, split, grid)
        return False
    if holds == "ask" and bare:
        for dim, axes in enumerate(split[1:], start=1):
            if grid.shares(axes).crosses_hosts:
                raise PartitionError(
                    f"{spec} splits dimension {dim} of {path} across hosts, so its global "
                    'size depends on what each host supplies. Pass holds="examples" for whole '
                    'rows, or holds="blocks" for only the host\'s own piece of each dimension.'
                )
    return True


def block_shares(split: Split, grid: HostGrid) -> Shares:
    """Who holds which block, with blocks numbered in row-major order."""
    return grid.shares(tuple(name for axes in split for name in axes))


def check_product(path: str, split: Split, grid: HostGrid) -> None:
    """Raises, on every host alike, unless each host's blocks pack into one array."""
    product = np.prod([grid.shares(axes).held_counts for axes in split], axis=0)
    ragged = np.asarray(grid.hosts)[block_shares(split, grid).held_counts != product]
    if ragged.size:
        raise PartitionError(
            f"the blocks of {path} on {name_hosts(ragged.tolist())} are not a Cartesian product, "
            'so they do not pack into one array. Lift whole rows with holds="examples", and read '
            "them back with hg.local_shards; or give each host a rectangle of the mesh."
        )


def _plan_leaf(
    path: str,
    spec: PartitionSpec,
    split: Split,
    supplied: Split,
    shape: Shape,
    grid: HostGrid,
    host: int,
) -> LeafPlan:
    parts, corners, device_blocks = _layout(split, len(supplied), grid, host)
    for dim, (size, count) in enumerate(zip(shape, parts)):
        if size % count:
            what = f"{size} rows" if dim == 0 else f"size {size} in dimension {dim}"
            raise PartitionError(
                f"{path} has {what}, which does not divide into the {count} shards that it is cut "
                f"into here (over {list(split[dim])}). The nearest sizes that work are "
                f"{nearest_multiples(size, count)}."
            )
    block = tuple(size // count for size, count in zip(shape, parts))
    return LeafPlan(
        path=path,
        spec=spec,
        split=split,
        local_shape=shape,
        global_shape=tuple(size * grid.shares(axes).count for size, axes in zip(block, split)),
        block_shape=block,
        blocks=tuple(region_at(corner, block) for corner in corners),
        device_blocks=device_blocks,
        supplied=supplied,
    )


@functools.lru_cache(maxsize=256)
def _layout(
    split: Split, packed: int, grid: HostGrid, host: int
) -> tuple[Shape, tuple[Shape, ...], tuple[int, ...]]:
    """The host's array counted in blocks: its shape, its distinct blocks, and each device's.

    In the first `packed` dimensions the array has only the host's shards; in the rest, all.
    """
    devices = grid.devices_of(host)
    parts, columns = [], []
    for dim, axes in enumerate(split):
        shares = grid.shares(axes)
        present = shares.held(host) if dim < packed else np.arange(shares.count)
        parts.append(len(present))
        columns.append(np.searchsorted(present, shares.of_device[devices]).tolist())
    corners = list(zip(*columns)) or [()] * len(devices)
    distinct = sorted(set(corners))
    return tuple(parts), tuple(distinct), tuple(distinct.index(corner) for corner in corners)


def region_at(corner: Sequence[int], block: Shape) -> Region:
    """The slices of the block that is `corner` blocks from the origin."""
    return tuple(slice(i * size, (i + 1) * size) for i, size in zip(corner, block))


def common_regions(leaf: LeafPlan, grid: HostGrid, host: int) -> dict[int, list[Region]]:
    """The parts of the host's array that other hosts supply too.

    Every host that supplies a part lists it under the same number, cut in the same way.
    """
    dims = [grid.shares(axes) for axes in leaf.supplied]
    counts = [shares.count for shares in dims]

    def region(block: int) -> Region:
        shards = np.unravel_index(block, counts) if counts else ()
        corner = [int(np.searchsorted(d.held(host), s)) for d, s in zip(dims, shards)]
        return region_at(corner, leaf.block_shape)

    common = block_shares(leaf.supplied, grid).common(host)
    return {blocks[0]: [region(block) for block in blocks] for blocks in common}


def block_shape_of(path: str, shape: Shape, split: Split, grid: HostGrid) -> Shape:
    """The shape of each block of a global array."""
    for dim, (size, axes) in enumerate(zip(shape, split)):
        count = grid.shares(axes).count
        if size % count:
            raise PartitionError(
                f"{path} has size {size} in dimension {dim}, which does not divide into {count} "
                f"shards (over {list(axes)}). The nearest sizes that work are "
                f"{nearest_multiples(size, count)}."
            )
    return tuple(size // grid.shares(axes).count for size, axes in zip(shape, split))


def block_region(block: int, block_shape: Shape, split: Split, grid: HostGrid) -> Region:
    """Where a block, numbered as by `block_shares`, lies in the global array."""
    counts = [grid.shares(axes).count for axes in split]
    corner = np.unravel_index(block, counts) if counts else ()
    return region_at([int(i) for i in corner], block_shape)
