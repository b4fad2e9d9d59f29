"""Lowering: from global arrays back to what this host holds of them, as numpy.

It is lifting in reverse, and uses the same plan. Where lifting copies each region of the host's
array to a device, lowering copies each device's block to its region. `device_blocks`, which reads
those blocks, also serves `placement/`.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from hostglobal.arrays.mesh import grid_of
from hostglobal.arrays.plan.leaves import plan_leaves
from hostglobal.arrays.plan.partitions import Partition, fit_spec, is_lifted, split_of
from hostglobal.arrays.plan.rules import leaf_partitions, parse_rule
from hostglobal.base import trees
from hostglobal.base.errors import PartitionError
from hostglobal.base.trees import OnHost


def global_to_host_array(global_arrays: Any, *, partition: Any = None) -> Any:
    """This host's part of each global array, as numpy. It does not communicate.

    It undoes `host_to_global_array` with `holds="blocks"`.

    Args:
      global_arrays: A pytree of `jax.Array`s.
      partition: The partition that you expect the arrays to have. They know their own, so this is
        only checked against it.

    Raises:
      PartitionError: An array is not split as `partition` says, or this host's pieces of it do not
        make one rectangle.
    """
    leaves, treedef = trees.flatten(global_arrays)
    if partition is not None:
        partitions = leaf_partitions(global_arrays, parse_rule(partition))
        for leaf, (path, expected) in zip(leaves, partitions):
            _check_partition(leaf, expected, path)

    paths = trees.leaf_paths(global_arrays)
    host_leaves = [_lower(leaf, path) for leaf, path in zip(leaves, paths)]
    return treedef.unflatten(host_leaves)


def _check_partition(leaf: Any, partition: Partition, path: str) -> None:
    """Raises, on every host alike, if an array is not split as the caller expects."""
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or leaf.ndim == 0 or not is_lifted(partition):
        return
    mesh: Any = sharding.mesh
    expected_spec = fit_spec(partition, mesh.axis_names, leaf.ndim, path)
    expected_split = split_of(expected_spec, leaf.ndim)
    actual_split = split_of(sharding.spec, leaf.ndim)

    for dim in range(leaf.ndim):
        # An axis of size 1 splits nothing, and the compiler may leave it out of a spec.
        actual = tuple(name for name in actual_split[dim] if mesh.shape[name] > 1)
        expected = tuple(name for name in expected_split[dim] if mesh.shape[name] > 1)
        if actual == expected:
            continue
        # The compiler may split a later dimension as it likes, if each host still gets all of it.
        if dim > 0 and not grid_of(mesh).shares(actual).crosses_hosts:
            continue
        raise PartitionError(
            f"dimension {dim} of {path} is split over {list(actual)}, and not over "
            f"{list(expected)} as partition= says, so a host may not get the part that it "
            "supplied. Give the step out_shardings with that partition, or jax.device_put the "
            "array to it. To take whichever part this host holds, leave partition= out."
        )


def _lower(leaf: Any, path: str) -> Any:
    """Gives this host's part of one leaf, which need not be a global array."""
    if isinstance(leaf, OnHost):
        return leaf.value
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf)
    if is_partial(leaf):
        raise PartitionError(
            f"{path} is a partial sum. hg.to_numpy gives its value, and hg.local_shards its pieces."
        )
    if leaf.is_fully_addressable:
        return np.array(leaf)
    if not isinstance(leaf.sharding, NamedSharding):
        raise PartitionError(f"{path} is not on a named mesh. Read it with hg.local_shards.")
    return _pack_blocks(leaf, leaf.sharding, path)


def _pack_blocks(array: jax.Array, sharding: NamedSharding, path: str) -> np.ndarray:
    """Joins the blocks that this host holds into one array."""
    mesh: Any = sharding.mesh
    grid = grid_of(mesh)
    host = jax.process_index()

    # The result has this host's share of each dimension.
    local_sizes = []
    for size, axes in zip(array.shape, split_of(sharding.spec, array.ndim)):
        shares = grid.shares(axes)
        local_sizes.append(len(shares.held(host)) * size // shares.count)
    local_shape = tuple(local_sizes)

    # The plan by which an array of that shape would be lifted says where each block belongs.
    (plan,) = plan_leaves([(path, sharding.spec, local_shape)], grid, host, "blocks")

    # Several devices may store the same block, and any one of them will do.
    device_of_block = dict(zip(plan.device_blocks, mesh.local_devices))
    block_on_device = device_blocks(array)
    packed = np.empty(local_shape, array.dtype)
    for block, device in device_of_block.items():
        packed[plan.blocks[block]] = block_on_device[device]
    return packed


def is_partial(array: jax.Array) -> bool:
    """Whether an array is a partial sum: one whose value is the sum of several devices' blocks."""
    return isinstance(array.sharding, NamedSharding) and bool(array.sharding.spec.unreduced)


def device_blocks(array: jax.Array) -> dict[Any, np.ndarray]:
    """Reads the block that each of this host's devices stores."""
    # Versions of JAX differ on partial sums. Some give no `addressable_shards` of one. Older ones
    # take it for a replicated array, and their `addressable_data` is always the first device's.
    if is_partial(array) and not array.is_fully_replicated:
        device_count = len(array.sharding.addressable_devices)
        pieces = [array.addressable_data(index) for index in range(device_count)]
        return {next(iter(piece.devices())): np.asarray(piece) for piece in pieces}
    return {shard.device: np.asarray(shard.data) for shard in array.addressable_shards}
