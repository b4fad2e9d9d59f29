"""From global arrays back to what this host holds of them."""

import contextlib
import functools
import logging
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from hostglobal.errors import PartitionError, printable
from hostglobal.mesh import grid_of
from hostglobal.plan import trees
from hostglobal.plan.leaves import plan_leaves
from hostglobal.plan.partitions import Axes, is_lifted, row_axes, split_of
from hostglobal.plan.rules import assign, parse_rule
from hostglobal.plan.trees import OnHost

logger = logging.getLogger("hostglobal")


def global_to_host_array(global_arrays: Any, *, partition: Any = None) -> Any:
    """This host's part of each global array, as numpy. It does not communicate.

    It undoes `host_to_global_array` with `holds="blocks"`.

    Args:
      global_arrays: A pytree of `jax.Array`s.
      partition: The arrays know their own, so this is only compared with it, and a difference gets
        a warning.

    Raises:
      PartitionError: This host's pieces of an array do not make one rectangle.
    """
    if partition is not None:
        _warn_of_other_rows(global_arrays, partition)
    leaves, treedef = trees.flatten(global_arrays)
    paths = trees.leaf_paths(global_arrays)
    return treedef.unflatten([_lower(leaf, path) for leaf, path in zip(leaves, paths)])


def _warn_of_other_rows(arrays: Any, partition: Any) -> None:
    with contextlib.suppress(PartitionError):  # one that does not fit says nothing of the rows
        for (path, part), x in zip(assign(arrays, parse_rule(partition)), trees.flatten(arrays)[0]):
            sharding: Any = getattr(x, "sharding", None)
            if isinstance(sharding, NamedSharding) and x.ndim and is_lifted(part):
                sizes = sharding.mesh.shape
                both = split_of(sharding.spec, 1)[0], row_axes(part, sharding.mesh.axis_names)
                found, expected = (tuple(n for n in axes if sizes[n] > 1) for axes in both)
                if found != expected:
                    _warn_once(path, x.shape, found, expected)


@functools.lru_cache(maxsize=256)
def _warn_once(path: str, shape: tuple[int, ...], found: Axes, expected: Axes) -> None:
    logger.warning(
        "global_to_host_array: the rows of %s, of shape %s, are split over %s, and not over %s as "
        "partition= says. So these may not be the rows that this host supplied. Give the step "
        "out_shardings with that partition, or jax.device_put the array to it.",
        *(printable(path), shape, list(found), list(expected)),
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
