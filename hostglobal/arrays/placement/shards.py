"""A global array as pieces that each say where they belong, and back. Nothing here communicates.

A piece is a *pair*: a region of the global array, and the data in it. `local_shards` gives a pair
for each device's block, and "shard" in its name is JAX's word for a block. `from_shards` takes
pairs of any sizes, and builds each device's block from the ones that overlap it. So an array can be
saved on one mesh and rebuilt on another, and need not divide evenly on either.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from hostglobal.arrays.lower import device_blocks, is_partial
from hostglobal.arrays.mesh import grid_of, resolve_mesh
from hostglobal.arrays.placement.partial import summed_sharding
from hostglobal.arrays.plan.leaves import Region, Shape, block_region, block_shares
from hostglobal.arrays.plan.partitions import (
    fit_spec,
    is_lifted,
    memory_of,
    parse_partition,
    split_of,
)
from hostglobal.base import _jax
from hostglobal.base.dtypes import as_array, check_whole_numbers, device_dtype, narrow, x64_enabled
from hostglobal.base.errors import DtypeError, PartitionError

Pair = tuple[Region, np.ndarray]
Bounds = tuple[tuple[int, int], ...]  # a region as each (start, stop), which unlike a slice hashes

_UNFILLED = -1  # in place of the number of a pair, for an element that none has filled


def bounds_of(index: Sequence[slice], shape: Shape) -> Bounds:
    """Gives the start and the stop of each slice in an array of this shape, with no None."""
    return tuple(dim_slice.indices(size)[:2] for dim_slice, size in zip(index, shape))


def local_shards(x: Any, *, shape: Sequence[int] | None = None, unique: bool = False) -> list[Pair]:
    """For each of this host's devices, in mesh order: slices of a global array, and their data.

    Args:
      x: A `jax.Array`. A partial sum gives its pieces, and a numpy array one pair.
      shape: The shape without padding. Pairs are trimmed to it, and those outside it are dropped.
      unique: Whether to give each region only once in the whole job, which suits writing an array.

    Raises:
      PartitionError: `shape` does not fit within the array.
    """
    if not isinstance(x, jax.Array):
        x = as_array(x, "x")
    shape = x.shape if shape is None else tuple(shape)
    if len(shape) != x.ndim or not all(0 <= size <= most for size, most in zip(shape, x.shape)):
        raise PartitionError(f"shape {shape} does not lie within the array's own, {x.shape}.")
    if isinstance(x, np.ndarray):
        region = _whole_region(shape)
        return [(region, x[_index_within(region, region)])]

    sharding: Any = x.sharding
    if is_partial(x):
        if unique:
            raise PartitionError(
                "x is a partial sum, whose pieces for one region differ, so none can stand for it. "
                "Leave out unique=True, or take the sum with hg.to_numpy."
            )
        # The pieces lie where the blocks of the sum would.
        sharding = summed_sharding(x)

    # Every host walks all the devices of the job in the same order. So all agree, without a word,
    # on which device is the first to store each region.
    block_on_device = device_blocks(x)
    pairs = []
    seen_bounds = set()
    for device, index in sharding.devices_indices_map(x.shape).items():
        bounds = bounds_of(index, x.shape)
        is_repeat = bounds in seen_bounds
        seen_bounds.add(bounds)
        if device not in block_on_device or (unique and is_repeat):
            continue
        trimmed = _without_padding(bounds, shape)
        if trimmed is not None:
            pairs.append((trimmed, block_on_device[device][_index_within(trimmed, trimmed)]))
    return pairs


def _without_padding(block: Bounds, shape: Shape) -> Region | None:
    """Gives the part of a block that lies within `shape`, or None if it is all padding."""
    region = []
    for (start, stop), size in zip(block, shape):
        # A dimension of size 0 is no padding: an empty array still has its pairs.
        if start >= size and stop > start:
            return None
        region.append(slice(start, min(stop, size)))
    return tuple(region)


def from_shards(
    pairs: Iterable[Pair],
    *,
    shape: Sequence[int],
    mesh: Mesh | None = None,
    partition: Any = "full",
) -> jax.Array:
    """Makes a global array from pairs of slices and data, like those of `local_shards`.

    Args:
      pairs: Pieces of any sizes. They must cover what this host's devices store; more do no harm.
      shape: The shape of the whole. A dimension that does not divide among its devices is padded
        with zeros at its end.
      mesh: By default, that of `jax.set_mesh`.
      partition: How to split the array.

    Raises:
      PartitionError: The pieces leave a gap, or overlap with different values.
    """
    mesh = resolve_mesh(mesh, partition)
    shape = tuple(map(int, shape))
    host = jax.process_index()
    grid = grid_of(mesh)

    parsed = parse_partition(partition, "partition")
    if not is_lifted(parsed):
        raise PartitionError(f"from_shards builds a device array, so it cannot be {partition!r}.")
    spec = fit_spec(parsed, grid.axis_names, len(shape), "the array")
    split = split_of(spec, len(shape))

    # JAX needs equal blocks, so each dimension is rounded up to a multiple of its shards.
    shard_counts = [grid.shares(axes).count for axes in split]
    block_shape = tuple((size + count - 1) // count for size, count in zip(shape, shard_counts))
    padded_shape = tuple(size * count for size, count in zip(block_shape, shard_counts))

    checked_pairs = [
        _checked_pair(pair, f"pairs[{number}] on host {host}", shape)
        for number, pair in enumerate(pairs)
    ]
    dtype = _device_dtype_of(checked_pairs, host)

    # A block that several devices store is built once.
    block_of_each_device = block_shares(split, grid).shard_of_device[grid.devices_of(host)].tolist()
    blocks = {}
    for number in set(block_of_each_device):
        region = block_region(number, block_shape, split, grid)
        blocks[number] = _build_block(region, checked_pairs, shape, dtype, host)

    sharding = NamedSharding(mesh, spec, memory_kind=memory_of(parsed))
    put = _jax.make_put(sharding, padded_shape, dtype)
    return put([blocks[number] for number in block_of_each_device])


def _checked_pair(pair: Pair, name: str, shape: Shape) -> Pair:
    """Checks a user's pair, and gives it with a start and a stop for every dimension."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise PartitionError(f"{name} is not a pair. Pass a list of (tuple of slices, array).")
    data = as_array(pair[1], name)

    # As in numpy, one slice needs no tuple, and the dimensions that are left out are whole.
    index = pair[0] if isinstance(pair[0], tuple) else (pair[0],)
    index += (slice(None),) * (len(shape) - len(index))

    has_plain_slices = all(isinstance(entry, slice) and entry.step in (None, 1) for entry in index)
    if len(index) == len(shape) and has_plain_slices:
        region = tuple(slice(start, stop) for start, stop in bounds_of(index, shape))
        if data.shape == _shape_of(region):
            return region, data
    raise PartitionError(
        f"{name} has data of shape {data.shape} for {index}, which does not fit an array of shape "
        f"{shape}. Give a plain slice for each dimension, and trim padding by passing shape= to "
        "local_shards."
    )


def _device_dtype_of(pairs: Sequence[Pair], host: int) -> np.dtype:
    """Gives the dtype that the pairs' data has on a device, or raises if there is no one such."""
    pieces = [data for _, data in pairs]
    dtype_names = {piece.dtype.name for piece in pieces}
    if len(dtype_names) != 1:
        raise DtypeError(
            f"the pairs on host {host} must have one dtype, but have {sorted(dtype_names)}. A host "
            "that stores only padding can pass any pair, even one of size zero."
        )
    dtype = device_dtype(pieces[0].dtype, x64_enabled(), "pairs[0]")
    check_whole_numbers(pieces, dtype, f"the array on host {host}")
    return dtype


def _build_block(
    block: Region, pairs: Sequence[Pair], shape: Shape, dtype: np.dtype, host: int
) -> np.ndarray:
    """Fills one block from the pairs that overlap it. What lies beyond `shape` stays zero."""
    values = np.zeros(_shape_of(block), dtype)
    # Which pair filled each element, to name both sides of a conflict and to find gaps. It has the
    # smallest signed dtype that can number the pairs, since it is as large as the block.
    filled_by = np.full(values.shape, _UNFILLED, np.min_scalar_type(-len(pairs)))

    for number, (region, data) in enumerate(pairs):
        overlap = _overlap(block, region)
        if overlap is None:
            continue
        # These two are views, so to write to them is to write to the block.
        in_block = _index_within(overlap, block)
        old_values = values[in_block]
        old_filled_by = filled_by[in_block]

        new_values = np.empty(old_values.shape, dtype)
        narrow(new_values, data[_index_within(overlap, region)], f"pairs[{number}] on host {host}")

        conflicts = _differ(new_values, old_values) & (old_filled_by != _UNFILLED)
        if conflicts.any():
            first = tuple(np.argwhere(conflicts)[0])
            in_array = [int(offset + extent.start) for offset, extent in zip(first, overlap)]
            raise PartitionError(
                f"on host {host}, pairs[{old_filled_by[first]}] and pairs[{number}] overlap but "
                f"differ at {in_array}: {old_values[first]} and {new_values[first]}. Pass the "
                "shards of one array, and not of a partial sum."
            )
        old_values[...] = new_values
        old_filled_by[...] = number

    _check_no_gap(block, filled_by, shape, host)
    return values


def _differ(first: np.ndarray, second: np.ndarray) -> Any:
    """Says where two arrays differ. Two NaNs count as equal."""
    # Only a NaN is unequal to itself, and this test works for every dtype.
    either_is_a_number = (first == first) | (second == second)
    return (first != second) & either_is_a_number


def _check_no_gap(block: Region, filled_by: np.ndarray, shape: Shape, host: int) -> None:
    """Raises unless some pair filled each element of a block that is not padding."""
    unpadded = _overlap(block, _whole_region(shape))
    if unpadded is None:
        return
    is_unfilled = filled_by[_index_within(unpadded, block)] == _UNFILLED
    if not is_unfilled.any():
        return

    # The error names the smallest box of the global array that has all the gaps in it.
    unfilled = np.argwhere(is_unfilled) + [extent.start for extent in unpadded]
    starts = unfilled.min(axis=0)
    stops = unfilled.max(axis=0) + 1
    box = ", ".join(f"{start}:{stop}" for start, stop in zip(starts, stops))
    raise PartitionError(
        f"on host {host}, the pairs leave a gap within [{box}], which its devices store. "
        "Pass the pairs that cover it; those of every host will do."
    )


def _whole_region(shape: Shape) -> Region:
    return tuple(slice(0, size) for size in shape)


def _shape_of(region: Region) -> Shape:
    return tuple(extent.stop - extent.start for extent in region)


def _overlap(first: Region, second: Region) -> Region | None:
    """Gives the region that two have in common, or None if that is empty."""
    overlap = []
    for first_extent, second_extent in zip(first, second):
        start = max(first_extent.start, second_extent.start)
        stop = min(first_extent.stop, second_extent.stop)
        if start >= stop:
            return None
        overlap.append(slice(start, stop))
    return tuple(overlap)


def _index_within(inner: Region, outer: Region) -> tuple[Any, ...]:
    """Gives the index of the region `inner` in an array that starts where `outer` does."""
    slices = [
        slice(extent.start - origin.start, extent.stop - origin.start)
        for extent, origin in zip(inner, outer)
    ]
    # The ellipsis makes the result of indexing a view even of a scalar.
    return (*slices, ...)
