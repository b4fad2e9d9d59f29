"""Makes global arrays from data that starts on one host, the *root*.

The other hosts know nothing of that data beforehand, so a scatter has three steps:

1. The root describes it: its tree, and each leaf's dtype, shape and split.
2. Every host works out the blocks from that description.
3. The root sends each host its blocks (`blocks.distribute`).

The first two can fail on some hosts alone, so each runs in a `Wire.exchange`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import PyTreeDef
from numpy.typing import DTypeLike

from hostglobal.arrays.lifter import Lifter, lifter_for
from hostglobal.arrays.mesh import resolve_mesh
from hostglobal.arrays.placement.blocks import ArrayBlocks, distribute
from hostglobal.arrays.placement.wire import Wire, check_root
from hostglobal.arrays.plan.partitions import fit_spec, memory_of, spec_of, split_of
from hostglobal.arrays.plan.skeleton import Skeleton, from_skeleton, to_skeleton
from hostglobal.base.dtypes import check_whole_numbers, device_dtype, narrow
from hostglobal.base.errors import PartitionError
from hostglobal.base.trees import OnHost

# What the root says about its data travels as JSON, in which these named tuples become lists.


class _LeafDescription(NamedTuple):
    path: str
    dtype: str
    shape: Sequence[int]
    split: Sequence[Sequence[str]]
    memory_kind: str | None


class _TreeDescription(NamedTuple):
    skeleton: Skeleton
    leaves: list[_LeafDescription | None]  # None for a leaf that stays on the root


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
    if jax.process_index() != host:
        return None
    return np.empty(shape, dtype)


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
    wire = Wire(mesh)
    call = f"scatter_from_host(host={host})"

    # `root_leaves` is empty on the other hosts.
    root_leaves, notes = wire.exchange(call, lambda: _announce(tree, host, mesh, partition, wire))
    if notes[host] is None:
        return None
    description = _TreeDescription(*notes[host])

    # This exchange has no note. It is there in case only some hosts can rebuild the tree.
    (treedef, layouts), _ = wire.exchange(call, lambda: (_read(description, mesh), None))

    wholes = [leaf for leaf in root_leaves if not isinstance(leaf, OnHost)]
    global_arrays = iter(distribute(layouts, wholes, wire))

    # A "host" leaf is not sent, so it has its value only on the root.
    leaves: list[Any] = []
    for index, leaf_description in enumerate(description.leaves):
        if leaf_description is not None:
            leaves.append(next(global_arrays))
        elif wire.host == host:
            leaves.append(root_leaves[index])
        else:
            leaves.append(OnHost(None))
    return treedef.unflatten(leaves)


def _announce(
    tree: Any, root: int, mesh: Mesh, partition: Any, wire: Wire
) -> tuple[list[Any], _TreeDescription | None]:
    """Checks this host's arguments, and gives its leaves and their description if it has data."""
    check_root(root, wire.hosts)
    if tree is None:
        return [], None
    if wire.host != root:
        raise PartitionError(
            f"host {wire.host} passed data, but the data is scattered from host {root}. Pass "
            "None here."
        )
    lifter = lifter_for(partition, mesh, holds=None, default_holds="examples")
    with lifter.naming_host():
        return _describe(tree, lifter)


def _describe(tree: Any, lifter: Lifter) -> tuple[list[Any], _TreeDescription]:
    """Gives the root's leaves in their device dtypes, and what the others need to receive them."""
    leaves, treedef = lifter.flatten(tree, copy=True)
    descriptions: list[_LeafDescription | None] = []
    for index, (path, partition) in enumerate(lifter.partitions(leaves, treedef)):
        leaf = leaves[index]
        if isinstance(leaf, OnHost):
            descriptions.append(None)
            continue

        # A leaf is narrowed now, while a value that does not fit can still be told to every host.
        dtype = device_dtype(leaf.dtype, lifter.x64, path)
        if dtype != leaf.dtype:
            check_whole_numbers([leaf], dtype, path)
            leaves[index] = np.empty(leaf.shape, dtype)
            narrow(leaves[index], leaf, path)

        spec = fit_spec(partition, lifter.grid.axis_names, leaf.ndim, path)
        descriptions.append(
            _LeafDescription(
                path=path,
                dtype=dtype.name,
                shape=leaf.shape,
                split=split_of(spec),
                memory_kind=memory_of(partition),
            )
        )
    return leaves, _TreeDescription(to_skeleton(treedef), descriptions)


def _read(description: _TreeDescription, mesh: Mesh) -> tuple[PyTreeDef, list[ArrayBlocks]]:
    """Works out the tree that the root described, and the blocks of each leaf that it sends."""
    layouts = []
    for fields in description.leaves:
        if fields is None:
            continue
        leaf = _LeafDescription(*fields)
        sharding = NamedSharding(mesh, spec_of(leaf.split), memory_kind=leaf.memory_kind)
        layouts.append(ArrayBlocks(leaf.path, leaf.shape, np.dtype(leaf.dtype), sharding))
    return from_skeleton(description.skeleton), layouts
