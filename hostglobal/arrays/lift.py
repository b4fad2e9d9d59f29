"""The public functions that lift one batch, or say how it would be lifted.

Start at `host_to_global_array`. The words (leaf, shard, block...) are explained in
`hostglobal/arrays/__init__.py`.
"""

from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import lifter_for
from hostglobal.arrays.mesh import grid_of, resolve_mesh, stated_mesh
from hostglobal.arrays.plan.host_shard import HostShard
from hostglobal.arrays.plan.partitions import bare_spec, is_lifted, parse_partition, to_spec
from hostglobal.arrays.plan.rules import leaf_partitions, parse_rule
from hostglobal.base.errors import DtypeError


def host_to_global_array(
    host_arrays: Any,
    *,
    partition: Any = "full",
    mesh: Mesh | None = None,
    holds: str | None = None,
    copy: bool = True,
) -> Any:
    """Lifts this host's batch: turns its numpy arrays into parts of global `jax.Array`s.

    It does not communicate, so it cannot see that another host has a different batch.
    `GlobalIterator` can. `host_to_global_device_array` is another name for it.

    Args:
      host_arrays: A pytree of numpy arrays, or of anything that converts to them.
      partition: How each leaf is split among devices: `"full"`, `"batch"`, `"replicated"`, a
        `PartitionSpec`, `"host"` or `"skip"`; or a prefix tree of those.
      mesh: By default that of a `NamedSharding` in `partition`, or else that of `jax.set_mesh`.
      holds: `"examples"` if the host supplies whole rows, or `"blocks"` if only its own piece of
        every dimension. By default, blocks for a bare `PartitionSpec` and otherwise examples.
      copy: False promises that you will never write to these arrays again, which may save a copy.

    Raises:
      PartitionError: The batch, the partition and the mesh do not fit each other.
      DtypeError: A leaf is text or objects, or has a value that 32 bits cannot hold, such as an id
        that is stored as float64.

    Example:
      >>> lifted = hg.host_to_global_array({"x": np.zeros((4, 3))}, mesh=mesh)
    """
    lifter = lifter_for(partition, mesh, holds, default_holds="jax")
    with lifter.naming_host():
        leaves, treedef = lifter.flatten(host_arrays, copy=copy)
        if jax.ShapeDtypeStruct in map(type, leaves):
            raise DtypeError("a ShapeDtypeStruct has no values. Use hg.host_to_global_specs.")

        plan = lifter.plan(leaves, treedef)
        plan.check_whole_numbers(leaves)
        global_leaves = plan.lift(leaves, copy)
        return treedef.unflatten(global_leaves)


# AXLearn's name for it.
host_to_global_device_array = host_to_global_array


def host_to_global_specs(
    host_arrays: Any, *, partition: Any = "full", mesh: Mesh | None = None, holds: str | None = None
) -> Any:
    """The `ShapeDtypeStruct`s of what `host_to_global_array` would return, to compile ahead.

    Args:
      host_arrays: As for `host_to_global_array`. Leaves may also be `ShapeDtypeStruct`s.
      partition: As for `host_to_global_array`.
      mesh: The same.
      holds: The same.

    Raises:
      PartitionError: The batch, the partition and the mesh do not fit each other.
      DtypeError: A leaf is text or objects.
    """
    lifter = lifter_for(partition, mesh, holds, default_holds="jax")
    with lifter.naming_host():
        leaves, treedef = lifter.flatten(host_arrays, copy=False)
        plan = lifter.plan(leaves, treedef)
        return treedef.unflatten(plan.structs(leaves))


def data_partition_type_to_spec(partition: Any, *, mesh: Mesh | None = None) -> Any:
    """The `PartitionSpec` that a partition stands for. It is None for `"host"` and `"skip"`.

    Args:
      partition: A partition, or a tree of them.
      mesh: The mesh whose axes `"full"` and `"batch"` use. By default, that of `jax.set_mesh`.

    Raises:
      PartitionError: It is no partition, or it needs a mesh and there is none.

    Example:
      >>> assert hg.data_partition_type_to_spec("full", mesh=mesh) == jax.P("data")
    """
    return jax.tree.map(lambda value: _spec_of_one_partition(value, mesh), partition)


def _spec_of_one_partition(value: Any, mesh: Mesh | None) -> PartitionSpec | None:
    partition = parse_partition(value, "partition")
    if not is_lifted(partition):
        return None

    # Neither of these needs a mesh, so neither fails for want of an ambient one.
    if partition == "replicated":
        return PartitionSpec()
    spec = bare_spec(partition)
    if spec is not None and mesh is None:
        return spec

    # A spec is used with a mesh of the caller's, so it cannot have the names of a made-up one.
    return to_spec(partition, stated_mesh(mesh).axis_names, "the batch")


def complete_partition_spec_tree(treedef: PyTreeDef, partition_spec_tree: Any) -> Any:
    """Repeats the values of a prefix tree, so that each leaf of a tree has one.

    Args:
      treedef: The structure of the whole tree.
      partition_spec_tree: A prefix of that tree. A None in it stays None.

    Raises:
      PartitionError: It is no prefix of the tree.
    """
    # The values are repeated as they are, whether or not they are partitions.
    rule = parse_rule(partition_spec_tree, parse_leaf=lambda value, path: value)
    placeholders = treedef.unflatten([object()] * treedef.num_leaves)
    specs = [spec for _, spec in leaf_partitions(placeholders, rule, "tree")]
    return treedef.unflatten(specs)


def host_shard(*, partition: Any, mesh: Mesh | None = None) -> HostShard:
    """Says which part of the data this host should read, if you split the data yourself.

    Use it in place of `jax.process_index()` and `jax.process_count()`, which are wrong when several
    hosts hold the same rows.

    Args:
      partition: The partition that the batches will be lifted with.
      mesh: By default, that of `jax.set_mesh`.

    Returns:
      An object with `index`, `count`, `batch_size(n)`, `rows(n)` and `slices(shape)`.

    Raises:
      PartitionError: The partition does not fit the mesh, or this host is not in the mesh.

    Example:
      >>> shard = hg.host_shard(partition="full", mesh=mesh)
      >>> own_records = np.arange(100)[shard.index :: shard.count]
    """
    rule = parse_rule(partition)
    grid = grid_of(resolve_mesh(mesh, partition))
    return HostShard(rule, grid, jax.process_index())
