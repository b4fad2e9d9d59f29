"""The public functions that lift one batch, or say how it would be lifted."""

from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import lifter_for
from hostglobal.errors import DtypeError
from hostglobal.mesh import grid_of, resolve_mesh
from hostglobal.plan.partitions import bare_spec, is_lifted, parse_partition, to_spec
from hostglobal.plan.rows import HostShard
from hostglobal.plan.rules import assign, parse_rule


def host_to_global_array(
    host_arrays: Any,
    *,
    partition: Any = "full",
    mesh: Mesh | None = None,
    holds: str | None = None,
    copy: bool = True,
) -> Any:
    """Lifts this host's batch to a pytree of global `jax.Array`s, with no communication.

    Args:
      host_arrays: A pytree of numpy arrays, or of anything that converts to them.
      partition: A partition, or a prefix tree of them.
      mesh: By default that of a `NamedSharding` in `partition`, or else the ambient one.
      holds: `"examples"` if the host supplies whole rows, or `"blocks"` if only its own piece of
        every dimension. By default, blocks for a bare `PartitionSpec` and otherwise examples.
      copy: False promises that the caller will never write to these arrays again.
    """
    lifter = lifter_for(partition, mesh, holds, "jax")
    with lifter.naming_host():
        leaves, treedef = lifter.flatten(host_arrays, copy=copy)
        if jax.ShapeDtypeStruct in map(type, leaves):
            raise DtypeError("a ShapeDtypeStruct has no values. Use hg.host_to_global_specs.")
        return treedef.unflatten(lifter.plan(leaves, treedef).lift(leaves, copy))


host_to_global_device_array = host_to_global_array


def host_to_global_specs(
    host_arrays: Any, *, partition: Any = "full", mesh: Mesh | None = None, holds: str | None = None
) -> Any:
    """The `ShapeDtypeStruct`s of what `host_to_global_array` returns. Leaves may be structs too."""
    lifter = lifter_for(partition, mesh, holds, "jax")
    with lifter.naming_host():
        leaves, treedef = lifter.flatten(host_arrays, copy=False)
        return treedef.unflatten(lifter.plan(leaves, treedef).structs(leaves))


def data_partition_type_to_spec(partition: Any, *, mesh: Mesh | None = None) -> Any:
    """The `PartitionSpec` of a partition, or a tree of them. None for `"host"` and `"skip"`."""

    def convert(leaf: Any) -> PartitionSpec | None:
        parsed = parse_partition(leaf, "partition")
        if not is_lifted(parsed):
            return None
        if (spec := bare_spec(parsed)) is not None and mesh is None:
            return spec
        names = () if parsed == "replicated" else resolve_mesh(mesh).axis_names
        return to_spec(parsed, names, "the batch")

    return jax.tree.map(convert, partition)


def complete_partition_spec_tree(treedef: PyTreeDef, partition_spec_tree: Any) -> Any:
    """Broadcasts a prefix tree over the leaves of `treedef`. None stays None."""
    rule = parse_rule(partition_spec_tree, leaf=lambda value, _: value)
    tree = treedef.unflatten([object()] * treedef.num_leaves)
    return treedef.unflatten([spec for _, spec in assign(tree, rule, "tree")])


def host_shard(*, partition: Any, mesh: Mesh | None = None) -> HostShard:
    """Which part of the data this host should read."""
    return HostShard(
        parse_rule(partition), grid_of(resolve_mesh(mesh, partition)), jax.process_index()
    )
