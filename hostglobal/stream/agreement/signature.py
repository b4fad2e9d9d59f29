"""What hosts compare about a batch on every step: its tree, global shapes, dtypes and specs.

If those match, every host calls the same compiled step, and their collectives pair up. Hosts
normally exchange only a signature's `digest`. Its whole `layout` is sent to word an error, or to
show a host with no batch what padding to make.
"""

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
    """The structure of a global batch, without its values."""

    treedef: PyTreeDef
    structs: Sequence[jax.ShapeDtypeStruct | None]  # None for a leaf that stays on the host

    @functools.cached_property
    def layout(self) -> list[Any]:
        """The signature as plain data: the tree's skeleton, and a list of its leaves' layouts."""
        return [to_skeleton(self.treedef), [_layout_of(struct) for struct in self.structs]]

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the lifted leaves and their tree. What stays on the host may differ."""
        is_lifted = (struct is not None for struct in self.structs)
        tree = _lifted_skeleton(self.treedef, is_lifted)
        _, leaf_layouts = self.layout
        return digest_of([tree, [leaf for leaf in leaf_layouts if leaf is not None]])

    @functools.cached_property
    def rows(self) -> int:
        """The rows of the first leaf whose rows are split, or else of the first that has any."""
        with_rows = [struct for struct in self.structs if struct is not None and struct.shape]
        for struct in with_rows:
            row_axes = split_of(struct.sharding.spec, 1)[0]
            if row_axes:
                return int(struct.shape[0])
        return int(with_rows[0].shape[0]) if with_rows else 0

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the global batch."""
        lifted = [struct for struct in self.structs if struct is not None]
        return sum(struct.size * struct.dtype.itemsize for struct in lifted)

    @classmethod
    def from_layout(cls, layout: Sequence[Any], mesh: Mesh) -> "Signature":
        """Rebuilds a peer's signature from its `layout`."""
        skeleton, leaf_layouts = layout
        treedef = from_skeleton(skeleton)
        signature = cls(treedef, [_struct_of(leaf, mesh) for leaf in leaf_layouts])

        # A skeleton cannot hold all that a custom node may have, so the result is checked. The
        # digests are compared because JSON has turned the peer's tuples into lists.
        if digest_of(signature.layout) != digest_of(layout):
            raise PartitionError(
                "this host has no batch, and cannot make padding like the other hosts' batches. "
                "Use dicts for batches."
            )
        return signature

    def element_spec(self) -> Any:
        """The batch's tree, with a `ShapeDtypeStruct` for each lifted leaf."""
        leaves = [OnHost(None) if struct is None else struct for struct in self.structs]
        return self.treedef.unflatten(leaves)


@functools.lru_cache(maxsize=128)
def signature_of(plan: BatchPlan, treedef: PyTreeDef) -> Signature:
    """The signature of a plan's batches. It is cached, so that a step computes no digest."""
    return Signature(treedef, [None if leaf is None else leaf.struct for leaf in plan.leaves])


def _layout_of(struct: jax.ShapeDtypeStruct | None) -> list[Any] | None:
    """One leaf as plain data: its dtype, shape, split and kind of memory."""
    if struct is None:
        return None
    sharding = struct.sharding
    return [struct.dtype.name, struct.shape, split_of(sharding.spec), sharding.memory_kind]


def _struct_of(leaf_layout: list[Any] | None, mesh: Mesh) -> jax.ShapeDtypeStruct | None:
    """The inverse of `_layout_of`."""
    if leaf_layout is None:
        return None
    dtype, shape, split, memory_kind = leaf_layout
    sharding = NamedSharding(mesh, spec_of(split), memory_kind=memory_kind)
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=sharding)


def _lifted_skeleton(treedef: PyTreeDef, is_lifted: Iterator[bool]) -> Any:
    """A tree's skeleton, with False for each subtree that has no lifted leaf.

    `is_lifted` has an answer for each leaf, in order.
    """
    node = treedef.node_data()
    if node is None:  # a leaf
        return next(is_lifted)
    children = [_lifted_skeleton(child, is_lifted) for child in treedef.children()]
    if not any(children):
        return False
    return [*name_of_node(*node), children]
