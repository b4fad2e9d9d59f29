"""Brings the whole values of global arrays to one host, or to all.

Both public functions pick out the leaves that need other hosts' blocks, and hand them to `_gather`.
That checks that every host has the same arrays, and then moves the blocks (`blocks.collect`).
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from hostglobal.arrays.lower import is_partial
from hostglobal.arrays.mesh import grid_of
from hostglobal.arrays.placement.blocks import collect
from hostglobal.arrays.placement.partial import summed
from hostglobal.arrays.placement.wire import Wire, check_root
from hostglobal.arrays.plan.partitions import split_of
from hostglobal.base import trees
from hostglobal.base.errors import PartitionError, array_type
from hostglobal.base.trees import OnHost

LeavesByPath = dict[str, Any]


def to_numpy(tree: Any) -> Any:
    """The whole value of each global array, on every host. Partial sums are added up.

    Every host of an array's mesh must call it, unless the array is fully replicated.

    Args:
      tree: A pytree of global arrays.

    Raises:
      HostMismatchError: Hosts pass different trees or shapes.
    """
    leaves, treedef = trees.flatten(tree)
    leaves_by_path = dict(zip(trees.leaf_paths(tree, "tree"), leaves))

    # Arrays may be on meshes of different hosts. Each set of hosts gathers its own.
    arrays_by_hosts: dict[tuple[int, ...], LeavesByPath] = {}
    for path, array in _arrays_on_meshes(leaves_by_path).items():
        hosts = grid_of(array.sharding.mesh).hosts
        is_whole_here = (
            jax.process_index() in hosts and not is_partial(array) and array.is_fully_replicated
        )
        if not is_whole_here:
            arrays_by_hosts.setdefault(hosts, {})[path] = array

    # A host may be in several sets, so all take the sets in one order, or they could deadlock.
    for hosts in sorted(arrays_by_hosts):
        leaves_by_path |= _gather(arrays_by_hosts[hosts], root=None)
    return treedef.unflatten([_host_value(leaf, path) for path, leaf in leaves_by_path.items()])


def gather_to_host(tree: Any, *, host: int = 0) -> Any:
    """The whole value of each global array on one host, and None on the mesh's other hosts.

    Args:
      tree: A pytree of global arrays. Partial sums are added up, and other leaves keep the value
        that they have on `host`.
      host: The host that gets the values.

    Raises:
      PartitionError: That host is not in the arrays' mesh.
      HostMismatchError: Hosts pass different trees or shapes.
    """
    leaves, treedef = trees.flatten(tree)
    leaves_by_path = dict(zip(trees.leaf_paths(tree, "tree"), leaves))

    arrays = _arrays_on_meshes(leaves_by_path)
    if arrays:
        leaves_by_path |= _gather(arrays, root=host)
    else:
        check_root(host, range(jax.process_count()))

    if jax.process_index() != host:
        return None
    return treedef.unflatten([_host_value(leaf, path) for path, leaf in leaves_by_path.items()])


def _arrays_on_meshes(leaves: LeavesByPath) -> LeavesByPath:
    return {
        path: leaf
        for path, leaf in leaves.items()
        if isinstance(getattr(leaf, "sharding", None), NamedSharding)
    }


def _gather(arrays: LeavesByPath, root: int | None) -> LeavesByPath:
    """Gives the arrays' whole values on `root`, and an empty dict on the other hosts.

    If `root` is None, every host gets the values.
    """
    first_array = next(iter(arrays.values()))
    wire = Wire(first_array.sharding.mesh)

    call = "to_numpy" if root is None else f"gather_to_host(host={root})"
    _, descriptions = wire.exchange(call, lambda: _announce(arrays, root, wire))
    wire.check_alike(descriptions, "what to gather")

    summed_arrays = [summed(array) for array in arrays.values()]
    wholes = collect(summed_arrays, wire, keep=root is None or root == wire.host)
    return dict(zip(arrays, wholes))


def _announce(arrays: LeavesByPath, root: int | None, wire: Wire) -> tuple[None, str]:
    """Checks this host's arguments, and describes its arrays for the other hosts to compare."""
    if root is not None:
        check_root(root, wire.hosts)
    first_path = next(iter(arrays))
    for path, array in arrays.items():
        if grid_of(array.sharding.mesh).hosts != wire.hosts:
            raise PartitionError(
                f"{first_path} and {path} live on different hosts. Gather them in separate calls."
            )
    return None, describe_arrays(arrays)


def describe_arrays(arrays: LeavesByPath) -> str:
    """Describes each array's type and split, in text that is equal on hosts that agree.

    A spec's own text will not do, since it has sets, whose order differs between processes.
    """
    descriptions = []
    for path, array in arrays.items():
        spec = array.sharding.spec
        split = [list(axes) for axes in split_of(spec, array.ndim)]
        description = f"{path} {array_type(array.dtype, array.shape)} over {split}"
        if spec.unreduced:
            description += f", to be summed over {sorted(spec.unreduced)}"
        descriptions.append(description)
    return ", ".join(descriptions)


def _host_value(leaf: Any, path: str) -> Any:
    """Gives the value of a leaf that has been gathered, or that did not need to be."""
    if isinstance(leaf, OnHost):
        return leaf.value
    if not isinstance(leaf, jax.Array):
        return leaf
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise PartitionError(f"{path} is not on a named mesh. Read it with hg.local_shards.")
    return np.array(leaf)
