"""Data that starts on one host, the root."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from numpy.typing import DTypeLike

from hostglobal.arrays.lifter import Lifter, lifter_for
from hostglobal.arrays.mesh import resolve_mesh
from hostglobal.arrays.placement.blocks import Blocks, distribute
from hostglobal.arrays.placement.wire import Wire
from hostglobal.arrays.plan.partitions import fit_spec, memory_of, spec_of, split_of
from hostglobal.arrays.plan.skeleton import from_skeleton, to_skeleton
from hostglobal.base.dtypes import check_whole_numbers, device_dtype, narrow
from hostglobal.base.errors import PartitionError, name_hosts
from hostglobal.base.trees import OnHost


def empty_on_host(
    shape: int | Sequence[int], dtype: DTypeLike, *, host: int = 0
) -> np.ndarray | None:
    """An uninitialised array on one host, and None on the others, for `scatter_from_host`.

    Args:
      shape: The array's shape.
      dtype: Its dtype.
      host: The host that gets it.

    Raises:
      PartitionError: There is no such host.
    """
    check_root(host, range(jax.process_count()))
    return np.empty(shape, dtype) if jax.process_index() == host else None


def scatter_from_host(
    tree: Any, *, host: int = 0, mesh: Mesh | None = None, partition: Any = "full"
) -> Any:
    """Makes global arrays from the whole values that one host has.

    Args:
      tree: On `host`, the whole values; on the others, None. If it is None on `host` too, every
        host gets None.
      host: The host that has the values.
      mesh: By default, that of `jax.set_mesh`.
      partition: How to split each leaf. `"replicated"` makes it a broadcast.

    Raises:
      PartitionError: The values do not fit the partition, or that host is not in the mesh.

    Example:
      >>> rows = hg.scatter_from_host(np.ones((8, 3)) if jax.process_index() == 0 else None,
      mesh=mesh)
    """
    mesh = resolve_mesh(mesh, partition)
    wire, call = Wire(mesh), f"scatter_from_host(host={host})"

    def announce() -> tuple[list[Any], Any]:
        check_root(host, wire.hosts)
        if tree is None:
            return [], None
        if wire.host != host:
            raise PartitionError(
                f"host {wire.host} passed data, but the data is scattered from host {host}. Pass "
                f"None here."
            )
        lifter = lifter_for(partition, mesh, None, "examples")
        with lifter.naming_host():
            return _describe(tree, lifter)

    leaves, notes = wire.exchange(call, announce)
    if notes[host] is None:
        return None
    skeleton, described = notes[host]

    def plan() -> tuple[Any, None]:
        blocks = [
            Blocks(
                path,
                shape,
                np.dtype(dtype),
                NamedSharding(mesh, spec_of(split), memory_kind=memory),
            )
            for path, dtype, shape, split, memory in filter(None, described)
        ]
        treedef = from_skeleton(skeleton)
        return (treedef, blocks), None

    (treedef, blocks), _ = wire.exchange(call, plan)
    wholes = [x for x in leaves if not isinstance(x, OnHost)] if wire.host == host else None
    arrays = iter(distribute(blocks, wholes, wire))
    aside = leaves or [OnHost(None) for _ in described]
    return treedef.unflatten([next(arrays) if leaf else x for leaf, x in zip(described, aside)])


def _describe(tree: Any, lifter: Lifter) -> tuple[list[Any], Any]:
    """The root's leaves in their device dtypes, and what the others need to receive them."""
    leaves, treedef = lifter.flatten(tree, copy=True)
    described: list[Any] = []
    for i, (path, partition) in enumerate(lifter.partitions(leaves, treedef)):
        leaf = leaves[i]
        if isinstance(leaf, OnHost):
            described.append(None)
            continue
        dtype = device_dtype(leaf.dtype, lifter.x64, path)
        if dtype != leaf.dtype:
            check_whole_numbers([leaf], dtype, path)
            leaves[i] = np.empty(leaf.shape, dtype)
            narrow(leaves[i], leaf, path)
        spec = fit_spec(partition, lifter.grid.axis_names, leaf.ndim, path)
        described.append([path, dtype.name, leaf.shape, split_of(spec), memory_of(partition)])
    return leaves, [to_skeleton(treedef), described]


def check_root(host: int, hosts: Sequence[int]) -> None:
    if host not in hosts:
        raise PartitionError(
            f"host={host!r} is not a host of this mesh. Pass the index of one of "
            f"{name_hosts(hosts)}."
        )
