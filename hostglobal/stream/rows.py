"""Which rows of the global batch a host supplies, and whether a host batch has them all.

A batch that has too few is *short*. The `remainder` option says what becomes of it, and
`padding_rows.py` fills it up.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import Lifter
from hostglobal.arrays.plan.grid import Shares
from hostglobal.arrays.plan.partitions import is_lifted, row_axes
from hostglobal.arrays.plan.rows import check_batch_size, host_leaf_rows, leading_shares, row_shares
from hostglobal.base.errors import PartitionError
from hostglobal.base.trees import OnHost

_SIZES_KEPT = 64


class Rows:
    """The rows that one host supplies to a stream, at one global batch size.

    Attributes:
      by_partition: For each partition that lifts leaves, how their rows are shared among hosts.
      shares: The one of those by which a batch's rows are counted.
      indices: This host's rows of a full global batch, if its size is known.
      mask_lifter: Lifts a leaf with one value for each row, split as `shares` is.
    """

    def __init__(self, lifter: Lifter, batch_size: int | None) -> None:
        self.lifter = lifter
        self.batch_size = batch_size
        self.by_partition = row_shares(lifter.rule, lifter.grid)
        self.shares = leading_shares(self.by_partition, lifter.grid)
        self.indices: np.ndarray | None = None
        if batch_size is not None:
            self.indices = self.own(self.shares, batch_size)
        self.mask_lifter = lifter.for_rule(PartitionSpec(self.shares.axes))
        self._by_size: dict[int, Rows] = {}

    def size_of_one(self, batch_size: int) -> int:
        """The rows of each micro-batch, or else of the batch. It raises unless they divide."""
        check_batch_size(batch_size, self.by_partition, self.lifter.microbatches)
        return batch_size // (self.lifter.microbatches or 1)

    def own(self, shares: Shares, batch_size: int) -> np.ndarray:
        """This host's rows of a full batch, for a leaf whose rows are shared out in that way."""
        of_one = shares.indices(self.lifter.host, self.size_of_one(batch_size))
        return self.lifter.in_whole_batch(of_one, batch_size)

    def of_host_leaves(self, batch_size: int) -> np.ndarray:
        """The same, for a leaf that stays on the host."""
        lifter = self.lifter
        splits = tuple(self.by_partition.values())
        of_one = host_leaf_rows(splits, lifter.grid, lifter.host, self.size_of_one(batch_size))
        return lifter.in_whole_batch(of_one, batch_size)

    def sized(self, batch_size: int | None) -> "Rows":
        """The same, for a stage or a bucket with another batch size."""
        if batch_size is None or batch_size == self.batch_size:
            return self
        rows = self._by_size.get(batch_size)
        if rows is None:
            rows = Rows(self.lifter, batch_size)
            # Two threads may be here, so the dict is replaced and never changed.
            entries = [*self._by_size.items(), (batch_size, rows)]
            self._by_size = dict(entries[-_SIZES_KEPT:])
        return rows

    def check_can_pad(self) -> None:
        """Raises if a dry host's padding would stand in for rows that its peers really have."""
        unsplit = [path for path, shares in self.by_partition.items() if not shares.axes]
        if unsplit and self.shares.axes:
            raise PartitionError(
                f'remainder="pad" cannot be used with {unsplit[0]}, whose rows are not split: a '
                "host that has run out of data could only supply zeros for it. Make that leaf "
                '"host" or "skip", and lift it apart from the iterator.'
            )

    def count(self, leaves: Sequence[Any], treedef: PyTreeDef) -> int:
        """How many rows a host batch has. Raises unless its leaves agree on one number."""
        axis_names = self.lifter.grid.axis_names
        first_path_with: dict[int, str] = {}  # by number of rows
        for (path, partition), leaf in zip(self.lifter.partitions(leaves, treedef), leaves):
            if not is_lifted(partition) or isinstance(leaf, OnHost) or not leaf.ndim:
                continue
            # Beside leaves that are split by rows, one that is not holds no examples.
            if self.shares.axes and not row_axes(partition, axis_names, path):
                continue
            first_path_with.setdefault(len(leaf), path)
        if len(first_path_with) == 1:
            return next(iter(first_path_with))

        if first_path_with:
            problem = ", ".join(f"{path} has {rows}" for rows, path in first_path_with.items())
        else:
            # If the batch cannot be lifted at all, the planner's error is nearer the cause.
            self.lifter.plan(leaves, treedef)
            problem = "no lifted leaf has rows"
        raise PartitionError(
            f"batch_size, remainder and with_valid need one number of rows, but {problem}. Give a "
            'leaf that is not one row to an example the partition "replicated" or "host".'
        )

    def is_short(self, rows: int, *, allowed: bool) -> bool:
        """Whether a host batch of so many rows is short.

        It raises if the batch is too long, or is short and that is not `allowed`.
        """
        if self.indices is None or rows == len(self.indices):
            return False
        problem = (
            f"the batch has {rows} rows, but this host's part of batch_size={self.batch_size} is "
            f"{len(self.indices)}."
        )
        if rows > len(self.indices):
            raise PartitionError(
                f"{problem} batch_size is global: batch each host's data by "
                "hg.host_shard(partition=...).batch_size(batch_size)."
            )
        if not allowed:
            raise PartitionError(
                f'{problem} Pass remainder="drop" to skip a short batch, or remainder="pad" and '
                "with_valid=True to keep its rows."
            )
        return True

    def own_among(self, real_rows: int, lost: Collection[int]) -> int:
        """How many of the global batch's first `real_rows` this host supplies, but for the lost."""
        assert self.indices is not None
        count = int(self.indices.searchsorted(real_rows))
        if lost:
            count -= int(np.isin(list(lost), self.indices).sum())
        return count
