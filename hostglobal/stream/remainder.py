"""Counts a host batch's rows against a full one's, and makes the mask of valid rows."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import Lifter
from hostglobal.arrays.plan.partitions import is_lifted, row_axes
from hostglobal.arrays.plan.rows import check_batch_size, leading_shares, row_shares
from hostglobal.base.errors import PartitionError
from hostglobal.base.trees import OnHost

_SIZES_KEPT = 64


class Rows:
    """The rows that one host supplies to a stream."""

    def __init__(self, lifter: Lifter, batch_size: int | None) -> None:
        self.lifter = lifter
        self.batch_size = batch_size
        self.by_partition = row_shares(lifter.rule, lifter.grid)
        self.shares = leading_shares(self.by_partition, lifter.grid)
        self.indices: np.ndarray | None = None  # of a full batch
        if batch_size is not None:
            check_batch_size(batch_size, self.by_partition)
            self.indices = self.shares.indices(lifter.host, batch_size)
        self._masks = Lifter(PartitionSpec(self.shares.axes), lifter.mesh, "examples", lifter.x64)
        self._others: dict[int, Rows] = {}

    def sized(self, batch_size: int | None) -> "Rows":
        """The same, for a stage or a bucket with another batch size."""
        if batch_size is None or batch_size == self.batch_size:
            return self
        if (rows := self._others.get(batch_size)) is None:
            rows = Rows(self.lifter, batch_size)
            self._others = dict([*self._others.items(), (batch_size, rows)][-_SIZES_KEPT:])
        return rows

    def check_can_pad(self) -> None:
        whole = [path for path, shares in self.by_partition.items() if not shares.axes]
        if whole and self.shares.axes:
            raise PartitionError(
                f'remainder="pad" cannot be used with {whole[0]}, whose rows are not split: a host '
                'that has run out of data could only supply zeros for it. Make that leaf "host" or '
                '"skip", '
                "and lift it apart from the iterator."
            )

    def count(self, leaves: Sequence[Any], treedef: PyTreeDef) -> int:
        """How many rows a host batch has."""
        names = self.lifter.grid.axis_names
        found: dict[int, str] = {}
        for (path, partition), leaf in zip(self.lifter.partitions(leaves, treedef), leaves):
            has_rows = is_lifted(partition) and not isinstance(leaf, OnHost) and leaf.ndim
            if has_rows and (not self.shares.axes or row_axes(partition, names, path)):
                found.setdefault(len(leaf), path)
        if len(found) != 1:
            if not found:
                self.lifter.plan(leaves, treedef)  # its error, if it has one, is nearer the cause
            lengths = ", ".join(f"{path} has {rows}" for rows, path in found.items())
            raise PartitionError(
                "batch_size, remainder and with_valid need one number of rows, but "
                f"{lengths or 'no lifted leaf has rows'}. Give a leaf that is not one row to an "
                'example the partition "replicated" or "host".'
            )
        return next(iter(found))

    def is_short(self, rows: int, *, allowed: bool) -> bool:
        if self.indices is None or rows == len(self.indices):
            return False
        found = (
            f"the batch has {rows} rows, but this host's part of batch_size={self.batch_size} is "
            f"{len(self.indices)}."
        )
        if rows > len(self.indices):
            raise PartitionError(
                f"{found} batch_size is global: batch each host's data by "
                "hg.host_shard(partition=...).batch_size(batch_size)."
            )
        if not allowed:
            raise PartitionError(
                f'{found} Pass remainder="drop" to skip a short batch, or remainder="pad" and '
                "with_valid=True to keep its rows."
            )
        return True

    def own_among(self, real_rows: int, lost: Collection[int]) -> int:
        """How many of the first `real_rows` rows of the global batch this host supplies."""
        assert self.indices is not None
        missing = int(np.isin(list(lost), self.indices).sum()) if lost else 0
        return int(self.indices.searchsorted(real_rows)) - missing

    def masks(
        self, leaves: Sequence[Any], treedef: PyTreeDef, lost: Collection[int]
    ) -> list[np.ndarray | None]:
        """Which rows of a full batch each leaf has; None for one that is never padded."""
        grid, host, size = self.lifter.grid, self.lifter.host, self.batch_size
        assert size is not None
        return [
            _mask(
                grid.shares(row_axes(part, grid.axis_names, path)).indices(host, size), len(x), lost
            )
            if is_lifted(part) and x.ndim
            else None
            for (path, part), x in zip(self.lifter.partitions(leaves, treedef), leaves)
        ]

    def valid(self, real: int, lost: Collection[int]) -> jax.Array:
        """The global mask, where this host has `real` rows that are not padding."""
        own = np.ones(real, bool) if self.indices is None else _mask(self.indices, real, lost)
        leaves, treedef = jax.tree.flatten(own)
        mask: jax.Array = self._masks.plan(leaves, treedef).lift(leaves, copy=False)[0]
        return mask


def _mask(indices: np.ndarray, real: int, lost: Collection[int]) -> np.ndarray:
    """The first `real` of those rows of the global batch that are not lost."""
    if not lost:
        return np.arange(len(indices)) < real
    kept = ~np.isin(indices, list(lost))
    mask: np.ndarray = kept & (np.cumsum(kept) <= real)
    return mask
