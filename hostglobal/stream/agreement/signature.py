"""What hosts compare about a batch on every step: its tree, global shapes, dtypes and specs."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import BatchPlan
from hostglobal.arrays.plan.partitions import spec_of, split_of
from hostglobal.arrays.plan.skeleton import from_skeleton, name_of_node, to_skeleton
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import PartitionError
from hostglobal.base.trees import OnHost


@dataclass(frozen=True, eq=False)
class Signature:
    treedef: PyTreeDef
    structs: Sequence[jax.ShapeDtypeStruct | None]  # None for a leaf that stays on the host

    @functools.cached_property
    def layout(self) -> list[Any]:
        """The signature as plain data: the skeleton, and each leaf's dtype, shape and split."""
        leaves = [
            None
            if x is None
            else [x.dtype.name, x.shape, split_of(x.sharding.spec), x.sharding.memory_kind]
            for x in self.structs
        ]
        return [to_skeleton(self.treedef), leaves]

    @functools.cached_property
    def digest(self) -> str:
        tree = _lifted_part(self.treedef, (x is not None for x in self.structs))
        return digest_of([tree, [leaf for leaf in self.layout[1] if leaf is not None]])

    @functools.cached_property
    def rows(self) -> int:
        """Of the first row-split leaf, or else of the first that has any."""
        arrays = [x for x in self.structs if x is not None and x.shape]
        split = [x for x in arrays if split_of(x.sharding.spec, 1)[0]]
        return int((split or arrays)[0].shape[0]) if arrays else 0

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in self.structs if x is not None)

    @classmethod
    def from_layout(cls, layout: Sequence[Any], mesh: Mesh) -> "Signature":
        def struct(
            dtype: str, shape: list[int], split: list[list[str]], memory: str
        ) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(mesh, spec_of(split), memory_kind=memory)
            return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=sharding)

        skeleton, leaves = layout
        signature = cls(from_skeleton(skeleton), [leaf and struct(*leaf) for leaf in leaves])
        if digest_of(signature.layout) != digest_of(layout):
            raise PartitionError(
                "this host has no batch, and cannot make padding like the other hosts' batches. "
                "Use dicts for batches."
            )
        return signature

    def element_spec(self) -> Any:
        return self.treedef.unflatten([OnHost(None) if x is None else x for x in self.structs])


@functools.lru_cache(maxsize=128)
def signature_of(plan: BatchPlan, treedef: PyTreeDef) -> Signature:
    return Signature(treedef, [leaf.struct if leaf else None for leaf in plan.leaves])


def _lifted_part(treedef: PyTreeDef, lifted: Iterator[bool]) -> Any:
    """A skeleton without the subtrees that stay on the host, where hosts may differ by right."""
    if (node := treedef.node_data()) is None:
        return next(lifted)
    parts = [_lifted_part(child, lifted) for child in treedef.children()]
    return any(parts) and [*name_of_node(*node), parts]
