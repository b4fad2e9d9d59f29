"""What hosts compare about a batch on every step: its tree, global shapes, dtypes and specs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from hostglobal import _jax
from hostglobal.arrays.lifter import BatchPlan
from hostglobal.digest import digest_of
from hostglobal.errors import PartitionError, array_type
from hostglobal.plan import trees
from hostglobal.plan.partitions import split_of
from hostglobal.plan.skeleton import from_skeleton, to_skeleton
from hostglobal.plan.trees import OnHost
from hostglobal.streaming.reports import Detail


@dataclass(frozen=True, eq=False)
class Signature:
    treedef: PyTreeDef
    structs: Sequence[jax.ShapeDtypeStruct | None]  # None for a leaf that stays on the host

    @functools.cached_property
    def layout(self) -> list[Any]:
        """The signature as plain data: the skeleton, and each leaf's dtype, shape and split."""
        leaves = [
            None if x is None else [x.dtype.name, x.shape, split_of(x.sharding.spec)]
            for x in self.structs
        ]
        return [to_skeleton(self.treedef), leaves]

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.layout)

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
        def struct(dtype: str, shape: list[int], split: list[list[str]]) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(mesh, PartitionSpec(*map(tuple, split)))
            return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=sharding)

        skeleton, leaves = layout
        signature = cls(from_skeleton(skeleton), [leaf and struct(*leaf) for leaf in leaves])
        if signature.digest != digest_of(layout):
            raise PartitionError("cannot rebuild a peer's batch in order to pad it. Use dicts.")
        return signature

    def element_spec(self) -> Any:
        return self.treedef.unflatten([OnHost(None) if x is None else x for x in self.structs])

    def zeros(self) -> Any:
        """A global batch in which this host's part is all padding."""
        return self.treedef.unflatten(
            [OnHost([]) if x is None else _zeros(x) for x in self.structs]
        )


def _zeros(x: jax.ShapeDtypeStruct) -> jax.Array:
    block = np.zeros(x.sharding.shard_shape(x.shape), x.dtype)
    put = _jax.make_put(x.sharding, x.shape, x.dtype)
    return put([block] * len(x.sharding.addressable_devices))


@functools.lru_cache(maxsize=128)
def signature_of(plan: BatchPlan, treedef: PyTreeDef) -> Signature:
    return Signature(treedef, [leaf.struct if leaf else None for leaf in plan.leaves])


def describe(
    found: Sequence[tuple[np.dtype, tuple[int, ...]] | None],
    treedef: PyTreeDef,
    signature: Signature | None,
) -> Detail:
    """A host batch in words, from the dtype and shape of each of its leaves."""
    paths = trees.leaf_paths(treedef.unflatten([object()] * treedef.num_leaves))
    leaves = {
        path: array_type(*leaf) if leaf else "on the host" for path, leaf in zip(paths, found)
    }
    return Detail(str(treedef), leaves, signature.layout if signature else None)
