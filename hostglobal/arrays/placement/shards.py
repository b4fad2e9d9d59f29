"""A global array as pieces, each with its place, and back. Nothing here communicates."""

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
    if len(shape) != x.ndim or not all(0 <= n <= size for n, size in zip(shape, x.shape)):
        raise PartitionError(f"shape {shape} does not lie within the array's own, {x.shape}.")
    if isinstance(x, np.ndarray):
        whole = tuple(slice(0, n) for n in shape)
        return [(whole, x[_within(whole, whole)])]
    sharding: Any = x.sharding
    if is_partial(x):
        if unique:
            raise PartitionError(
                "x is a partial sum, whose pieces for one region differ, so none can stand for it. "
                "Leave out unique=True, or take the sum with hg.to_numpy."
            )
        sharding = summed_sharding(x)
    stored = device_blocks(x)
    pairs, seen = [], set()
    for device, index in sharding.devices_indices_map(x.shape).items():
        bounds = tuple(part.indices(size)[:2] for part, size in zip(index, x.shape))
        repeated = bounds in seen
        seen.add(bounds)
        padding = any(start >= n and stop > start for (start, stop), n in zip(bounds, shape))
        if device in stored and not padding and not (unique and repeated):
            region = tuple(slice(start, min(stop, n)) for (start, stop), n in zip(bounds, shape))
            pairs.append((region, stored[device][_within(region, region)]))
    return pairs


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
    counts = [grid.shares(axes).count for axes in split]
    block = tuple(-(-size // count) for size, count in zip(shape, counts))
    pieces = [_checked(pair, f"pairs[{i}] on host {host}", shape) for i, pair in enumerate(pairs)]
    dtypes = {data.dtype.name for _, data in pieces}
    if len(dtypes) != 1:
        raise DtypeError(
            f"the pairs on host {host} must have one dtype, but have {sorted(dtypes)}. A host that "
            "stores only padding can pass any pair, even one of size zero."
        )
    dtype = device_dtype(pieces[0][1].dtype, x64_enabled(), "pairs[0]")
    check_whole_numbers([data for _, data in pieces], dtype, f"the array on host {host}")
    numbers = block_shares(split, grid).of_device[grid.devices_of(host)].tolist()
    blocks = {
        number: _assemble(block_region(number, block, split, grid), pieces, shape, dtype, host)
        for number in set(numbers)
    }
    padded = tuple(size * count for size, count in zip(block, counts))
    return _jax.make_put(NamedSharding(mesh, spec, memory_kind=memory_of(parsed)), padded, dtype)(
        [blocks[n] for n in numbers]
    )


def _checked(pair: Pair, name: str, shape: Shape) -> Pair:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise PartitionError(f"{name} is not a pair. Pass a list of (tuple of slices, array).")
    index, data = pair[0] if isinstance(pair[0], tuple) else (pair[0],), as_array(pair[1], name)
    index += (slice(None),) * (len(shape) - len(index))
    if len(index) == len(shape) and all(
        isinstance(part, slice) and part.step in (None, 1) for part in index
    ):
        region = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape))
        if data.shape == tuple(part.stop - part.start for part in region):
            return region, data
    raise PartitionError(
        f"{name} has data of shape {data.shape} for {index}, which does not fit an array of shape "
        f"{shape}. Give a plain slice for each dimension, and trim padding by passing shape= to "
        "local_shards."
    )


def _assemble(
    block: Region, pieces: Sequence[Pair], shape: Shape, dtype: np.dtype, host: int
) -> np.ndarray:
    values = np.zeros([part.stop - part.start for part in block], dtype)
    source = np.full(values.shape, -1, np.min_scalar_type(-len(pieces)))  # which pair filled each
    for number, (region, data) in enumerate(pieces):
        if (shared := _overlap(block, region)) is None:
            continue
        here = _within(shared, block)
        new = np.empty(values[here].shape, dtype)
        narrow(new, data[_within(shared, region)], f"pairs[{number}] on host {host}")
        differs = (new != values[here]) & ((new == new) | (values[here] == values[here]))
        if (clash := differs & (source[here] >= 0)).any():
            at = tuple(np.argwhere(clash)[0])
            raise PartitionError(
                f"on host {host}, pairs[{source[here][at]}] and pairs[{number}] overlap but differ "
                f"at {[int(i + part.start) for i, part in zip(at, shared)]}: {values[here][at]} "
                f"and {new[at]}. Pass the shards of one array, and not of a partial sum."
            )
        values[here], source[here] = new, number
    real = _overlap(block, tuple(slice(0, size) for size in shape))
    if real is not None and (gap := source[_within(real, block)] < 0).any():
        missing = np.argwhere(gap) + [part.start for part in real]
        box = ", ".join(f"{a}:{b + 1}" for a, b in zip(missing.min(0), missing.max(0)))
        raise PartitionError(
            f"on host {host}, the pairs leave a gap within [{box}], which its devices store. "
            "Pass the pairs that cover it; those of every host will do."
        )
    return values


def _overlap(a: Region, b: Region) -> Region | None:
    shared = tuple(slice(max(p.start, q.start), min(p.stop, q.stop)) for p, q in zip(a, b))
    return shared if all(part.start < part.stop for part in shared) else None


def _within(inner: Region, outer: Region) -> tuple[Any, ...]:
    """An index for `inner` in an array that starts where `outer` does. It always gives a view."""
    return (*(slice(p.start - q.start, p.stop - q.start) for p, q in zip(inner, outer)), ...)
