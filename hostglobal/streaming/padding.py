"""Rows of zeros, for a batch that is short and for a host that has run dry."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.agreement.signature import Signature
from hostglobal.arrays.lifter import Lifter
from hostglobal.plan.partitions import split_of
from hostglobal.plan.trees import OnHost


def pad_rows(leaves: Sequence[Any], rows: Sequence[int | None]) -> list[Any]:
    """Each leaf with zeros after its rows, up to its number of them. None leaves it alone."""
    padded = list(leaves)
    for i, (leaf, count) in enumerate(zip(leaves, rows)):
        if count is not None and len(leaf) != count:
            padded[i] = np.zeros((count, *leaf.shape[1:]), leaf.dtype)
            padded[i][: len(leaf)] = leaf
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
