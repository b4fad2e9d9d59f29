"""Rows of padding, for a batch that is short, an example that is bad, or a host that is dry.

A global batch always has its full size, so that `jit` compiles once. `pad_rows` adds the rows that
a host batch lacks, and `valid_mask` tells the user which those are. A dry host has no batch to
pad, and starts from the empty one that `without_rows` makes.

Here `lost` is always the indices, in the global batch, of the bad and the excluded examples.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import Lifter
from hostglobal.arrays.plan.partitions import is_lifted, row_axes, split_of
from hostglobal.base.trees import OnHost
from hostglobal.stream.agreement.signature import Signature
from hostglobal.stream.rows import Rows


def pad_rows(
    leaves: Sequence[Any],
    treedef: PyTreeDef,
    rows: Rows,
    *,
    lost: Collection[int],
    fills: Mapping[int, Any],
) -> list[Any]:
    """Gives each lifted leaf all of this host's rows of a full batch.

    The new rows are zeros, unless `fills` has a value for the leaf's index.
    """
    assert rows.batch_size is not None
    lifter = rows.lifter
    padded = list(leaves)
    for index, (path, partition) in enumerate(lifter.partitions(leaves, treedef)):
        leaf = leaves[index]
        if not is_lifted(partition) or isinstance(leaf, OnHost) or not leaf.ndim:
            continue

        # Leaves may be split in different ways, so each has its own rows of the global batch.
        shares = lifter.grid.shares(row_axes(partition, lifter.grid.axis_names, path))
        own_rows = rows.own(shares, rows.batch_size)
        if len(leaf) == len(own_rows):
            continue

        shape = (len(own_rows), *leaf.shape[1:])
        padded[index] = np.full(shape, fills.get(index, 0), leaf.dtype)
        padded[index][_is_real(own_rows, len(leaf), lost)] = leaf
    return padded


def valid_mask(rows: Rows, real_count: int, lost: Collection[int]) -> jax.Array:
    """The global array `valid`, given that this host has so many rows that are not padding."""
    if rows.indices is None:
        is_real = np.ones(real_count, bool)
    else:
        is_real = _is_real(rows.indices, real_count, lost)
    leaves, treedef = jax.tree.flatten(is_real)
    valid: jax.Array = rows.mask_lifter.plan(leaves, treedef).lift(leaves, copy=False)[0]
    return valid


def _is_real(own_rows: np.ndarray, real_count: int, lost: Collection[int]) -> np.ndarray:
    """A mask over `own_rows`, which is True for the first `real_count` that are not lost."""
    if not lost:
        return np.arange(len(own_rows)) < real_count
    is_kept = ~np.isin(own_rows, list(lost))
    is_real: np.ndarray = is_kept & (np.cumsum(is_kept) <= real_count)
    return is_real


def without_rows(signature: Signature, lifter: Lifter) -> list[Any]:
    """The leaves that this host would supply to such a batch, if it had no rows."""
    return [_empty_leaf(struct, lifter) for struct in signature.structs]


def _empty_leaf(struct: jax.ShapeDtypeStruct | None, lifter: Lifter) -> Any:
    if struct is None:
        return OnHost([])
    if not struct.shape:
        return np.zeros((), struct.dtype)

    shape = list(struct.shape)
    if lifter.holds == "blocks":  # then the host has only its part of the other dimensions too
        for dim, axes in enumerate(split_of(struct.sharding.spec)):
            shape[dim] = len(lifter.grid.shares(axes).indices(lifter.host, shape[dim]))
    return np.zeros([0, *shape[1:]], struct.dtype)
