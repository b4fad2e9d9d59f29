"""Lifts a batch as a stack of micro-batches, in which each leaf has the shape `[K, rows / K, ...]`.

Each micro-batch is split among devices as a whole batch would be, and the stack's own dimension is
not split. So a host supplies its usual rows of the first micro-batch, then those of the second, and
so on. With 2 micro-batches of 4 rows, the second of 2 hosts supplies the rows 2, 3, 6 and 7.

On the host, a batch stays flat until it is lifted. So nothing that reads or pads rows has to know.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import BatchPlan, Lifter
from hostglobal.arrays.plan.leaves import PartlyRead, Shape
from hostglobal.arrays.staging import StagedLeaf
from hostglobal.base.trees import OnHost


class StackingLifter(Lifter):
    """As `lifter`, but it cuts the rows of every batch into so many micro-batches."""

    microbatches: int

    def __init__(self, lifter: Lifter, microbatches: int) -> None:
        super().__init__(lifter.rule, lifter.mesh, lifter.holds, lifter.x64, same_rows=False)
        self.microbatches = microbatches

    def for_rule(self, spec: PartitionSpec) -> Lifter:
        return StackingLifter(super().for_rule(spec), self.microbatches)

    def in_whole_batch(self, rows: np.ndarray, batch_size: int) -> np.ndarray:
        starts = np.arange(0, batch_size, batch_size // self.microbatches)
        return np.ravel(starts[:, None] + rows)

    def struct_for(self, struct: jax.ShapeDtypeStruct, batch_size: int) -> jax.ShapeDtypeStruct:
        shape = (self.microbatches, batch_size // self.microbatches, *struct.shape[1:])
        spec = PartitionSpec(None, *struct.sharding.spec)
        return _changed(struct, shape, spec)

    def flat_struct(self, struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (struct.shape[0] * struct.shape[1], *struct.shape[2:])
        spec = PartitionSpec(*tuple(struct.sharding.spec)[1:])
        return _changed(struct, shape, spec)

    def _make_plan(
        self, leaves: Sequence[Any], treedef: PyTreeDef, partly_read: tuple[PartlyRead, ...]
    ) -> BatchPlan:
        # The plan for one micro-batch says where each row goes.
        of_one = [leaf if type(leaf) is OnHost else self._one_of(leaf) for leaf in leaves]
        planned = super()._make_plan(of_one, treedef, partly_read).leaves
        count = self.microbatches
        stacked = [
            None if leaf is None else _StackedLeaf(leaf, count, self.mesh) for leaf in planned
        ]
        return BatchPlan(stacked)

    def _one_of(self, leaf: Any) -> np.ndarray:
        """Something with the shape and the dtype of one micro-batch of a leaf. It has no memory."""
        shape = (leaf.shape[0] // self.microbatches, *leaf.shape[1:])
        return np.broadcast_to(np.empty((), leaf.dtype), shape)


class _StackedLeaf(StagedLeaf):
    """Lifts the flat rows of `count` micro-batches, each of which `one` would lift."""

    def __init__(self, one: StagedLeaf, count: int, mesh: Mesh) -> None:
        plan = one.plan
        stacked = dataclasses.replace(
            plan,
            spec=PartitionSpec(None, *plan.spec),
            split=((), *plan.split),
            supplied=((), *plan.supplied),
            local_shape=(count, *plan.local_shape),
            global_shape=(count, *plan.global_shape),
            block_shape=(count, *plan.block_shape),
            blocks=tuple((slice(None), *region) for region in plan.blocks),
        )
        super().__init__(stacked, one.dtype, mesh, one.sharding.memory_kind)

    def lift(self, array: np.ndarray, copy: bool) -> jax.Array:
        return super().lift(array.reshape(self.plan.local_shape), copy)


def _changed(struct: Any, shape: Shape, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
    sharding = NamedSharding(struct.sharding.mesh, spec, memory_kind=struct.sharding.memory_kind)
    return jax.ShapeDtypeStruct(shape, struct.dtype, sharding=sharding)
