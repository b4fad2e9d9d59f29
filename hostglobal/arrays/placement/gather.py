"""The whole values of global arrays, on one host or on all."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from hostglobal.arrays.lower import is_partial
from hostglobal.arrays.mesh import grid_of
from hostglobal.arrays.placement.blocks import collect
from hostglobal.arrays.placement.partial import reduced
from hostglobal.arrays.placement.scatter import check_root
from hostglobal.arrays.placement.wire import Wire
from hostglobal.arrays.plan.partitions import split_of
from hostglobal.base import trees
from hostglobal.base.errors import PartitionError, array_type
from hostglobal.base.trees import OnHost

Named = dict[str, Any]  # leaves by name


def to_numpy(tree: Any) -> Any:
    """The whole value of each global array, on every host. Partial sums are added up.

    Every host of an array's mesh must call it, unless the array is fully replicated.

    Args:
      tree: A pytree of global arrays.

    Raises:
      HostMismatchError: Hosts pass different trees or shapes.
    """
    leaves, treedef = trees.flatten(tree)
    named = dict(zip(trees.leaf_paths(tree, "tree"), leaves))
    by_hosts: dict[tuple[int, ...], Named] = {}
    for path, x in _on_meshes(named).items():
        hosts = grid_of(x.sharding.mesh).hosts
        if jax.process_index() not in hosts or is_partial(x) or not x.is_fully_replicated:
            by_hosts.setdefault(hosts, {})[path] = x
    for hosts in sorted(by_hosts):
        named |= _gather(by_hosts[hosts], None)
    return treedef.unflatten([_own(x, path) for path, x in named.items()])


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
    named = dict(zip(trees.leaf_paths(tree, "tree"), leaves))
    if arrays := _on_meshes(named):
        named |= _gather(arrays, host)
    else:
        check_root(host, range(jax.process_count()))
    if jax.process_index() != host:
        return None
    return treedef.unflatten([_own(x, path) for path, x in named.items()])


def _on_meshes(named: Named) -> Named:
    return {
        p: x for p, x in named.items() if isinstance(getattr(x, "sharding", None), NamedSharding)
    }


def _gather(arrays: Named, root: int | None) -> Named:
    """The arrays' values on `root`, or on every host if that is None, once hosts agree on them."""
    first = next(iter(arrays))
    wire = Wire(arrays[first].sharding.mesh)

    def announce() -> tuple[None, str]:
        if root is not None:
            check_root(root, wire.hosts)
        for path, x in arrays.items():
            if grid_of(x.sharding.mesh).hosts != wire.hosts:
                raise PartitionError(
                    f"{first} and {path} live on different hosts. Gather them in separate calls."
                )
        return None, ", ".join(f"{path} {describe_array(x)}" for path, x in arrays.items())

    call = "to_numpy" if root is None else f"gather_to_host(host={root})"
    wire.check_alike(wire.exchange(call, announce)[1], "what to gather")
    wholes = collect([reduced(x) for x in arrays.values()], wire, keep=root in (None, wire.host))
    return dict(zip(arrays, wholes))


def describe_array(x: Any) -> str:
    """The same text on every host, which a spec's own, with its sets, is not."""
    spec = x.sharding.spec
    summed = f", to be summed over {sorted(spec.unreduced)}" if spec.unreduced else ""
    return f"{array_type(x.dtype, x.shape)} over {list(map(list, split_of(spec, x.ndim)))}{summed}"


def _own(leaf: Any, path: str) -> Any:
    if isinstance(leaf, OnHost):
        return leaf.value
    if not isinstance(leaf, jax.Array):
        return leaf
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise PartitionError(f"{path} is not on a named mesh. Read it with hg.local_shards.")
    return np.array(leaf)
