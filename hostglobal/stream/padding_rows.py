"""Rows of padding, for a batch that is short, an example that is bad, or a host that is dry."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.arrays.lifter import Lifter
from hostglobal.arrays.plan.partitions import split_of
from hostglobal.base.trees import OnHost
from hostglobal.stream.agreement.signature import Signature


def pad_rows(
    leaves: Sequence[Any], masks: Sequence[np.ndarray | None], fills: Mapping[int, Any]
) -> list[Any]:
    """Each leaf with its rows where its mask is True, and zeros or its fill elsewhere.

    A leaf with None for a mask is left alone.
    """
    padded = list(leaves)
    for i, (leaf, mask) in enumerate(zip(leaves, masks)):
        if mask is not None and len(leaf) != len(mask):
            padded[i] = np.full((len(mask), *leaf.shape[1:]), fills.get(i, 0), leaf.dtype)
            padded[i][mask] = leaf
    return padded


def without_rows(signature: Signature, lifter: Lifter) -> list[Any]:
    """The leaves that this host would supply to such a batch, if it had no rows."""

    def leaf(struct: Any) -> np.ndarray:
        shape = list(struct.shape)
        if lifter.holds == "blocks":
            for dim, axes in enumerate(split_of(struct.sharding.spec)):
                shape[dim] = len(lifter.grid.shares(axes).indices(lifter.host, shape[dim]))
        return np.zeros([0, *shape[1:]] if shape else (), struct.dtype)

    return [OnHost([]) if struct is None else leaf(struct) for struct in signature.structs]
