"""From global arrays back to what this host holds of them."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from hostglobal.arrays.mesh import grid_of
from hostglobal.arrays.plan.leaves import plan_leaves
from hostglobal.arrays.plan.partitions import Partition, fit_spec, is_lifted, split_of
from hostglobal.arrays.plan.rules import assign, parse_rule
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
        for (path, expected), leaf in zip(assign(global_arrays, parse_rule(partition)), leaves):
            _check_partition(leaf, expected, path)
    paths = trees.leaf_paths(global_arrays)
    return treedef.unflatten([_lower(leaf, path) for leaf, path in zip(leaves, paths)])


def _check_partition(leaf: Any, partition: Partition, path: str) -> None:
    """Raises, on every host alike, if an array is not split as the caller expects."""
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not leaf.ndim or not is_lifted(partition):
        return
    mesh: Any = sharding.mesh
    expected_spec = fit_spec(partition, mesh.axis_names, leaf.ndim, path)
    found_split = split_of(sharding.spec, leaf.ndim)
    expected_split = split_of(expected_spec, leaf.ndim)

    for dim in range(leaf.ndim):
        found = tuple(name for name in found_split[dim] if mesh.shape[name] > 1)
        expected = tuple(name for name in expected_split[dim] if mesh.shape[name] > 1)
        if found == expected:
            continue
        # The compiler may split a later dimension as it likes, if each host still gets all of it.
        if dim > 0 and not grid_of(mesh).shares(found).crosses_hosts:
            continue
        raise PartitionError(
            f"dimension {dim} of {path} is split over {list(found)}, and not over {list(expected)} "
            "as partition= says, so a host may not get the part that it supplied. Give the step "
            "out_shardings with that partition, or jax.device_put the array to it. To take "
            "whichever part this host holds, leave partition= out."
        )


def is_partial(x: jax.Array) -> bool:
    return isinstance(x.sharding, NamedSharding) and bool(x.sharding.spec.unreduced)


def device_blocks(x: jax.Array) -> dict[Any, np.ndarray]:
    """What each local device stores."""
    # Some versions give no shards of a partial sum; older ones take it for a replicated array,
    # and so give its first piece for every device.
    if not is_partial(x) or x.is_fully_replicated:
        return {shard.device: np.asarray(shard.data) for shard in x.addressable_shards}
    pieces = [x.addressable_data(i) for i in range(len(x.sharding.addressable_devices))]
    return {next(iter(piece.devices())): np.asarray(piece) for piece in pieces}


def _lower(x: Any, path: str) -> Any:
    if isinstance(x, OnHost):
        return x.value
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    if is_partial(x):
        raise PartitionError(
            f"{path} is a partial sum. hg.to_numpy gives its value, and hg.local_shards its pieces."
        )
    if x.is_fully_addressable:
        return np.array(x)
    if not isinstance(x.sharding, NamedSharding):
        raise PartitionError(f"{path} is not on a named mesh. Read it with hg.local_shards.")
    mesh: Any = x.sharding.mesh
    grid, host, spec = grid_of(mesh), jax.process_index(), x.sharding.spec
    dims = [grid.shares(axes) for axes in split_of(spec, x.ndim)]
    shape = tuple(len(shares.held(host)) * n // shares.count for n, shares in zip(x.shape, dims))
    (plan,) = plan_leaves([(path, spec, shape)], grid, host, "blocks")
    stored = device_blocks(x)
    packed = np.empty(shape, x.dtype)
    for block, device in dict(zip(plan.device_blocks, mesh.local_devices)).items():
        packed[plan.blocks[block]] = stored[device]
    return packed
