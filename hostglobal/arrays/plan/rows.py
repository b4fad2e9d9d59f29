"""Which rows of the global batch a host supplies."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from hostglobal.arrays.plan.grid import HostGrid, Shares
from hostglobal.arrays.plan.partitions import is_lifted, row_axes
from hostglobal.arrays.plan.rules import Rule, partitions_in
from hostglobal.base.arguments import whole_number
from hostglobal.base.errors import PartitionError, nearest_multiples, ranges


def row_shares(rule: Rule, grid: HostGrid) -> dict[str, Shares]:
    """How rows are shared out under each lifted partition that `rule` mentions."""
    return {
        path: grid.shares(row_axes(partition, grid.axis_names, path))
        for path, partition in partitions_in(rule)
        if is_lifted(partition)
    }


def check_same_rows(leaves: Mapping[str, Shares]) -> None:
    """Raises, on every host alike, unless the row-split leaves give each host the same rows."""
    split = [(path, shares) for path, shares in leaves.items() if shares.axes]
    for (path, shares), (other_path, other) in itertools.pairwise(split):
        if shares is other or np.array_equal(shares.runs, other.runs):
            continue
        size = math.lcm(shares.count, other.count)
        for host in shares.grid.hosts:
            mine, theirs = shares.indices(host, size), other.indices(host, size)
            if not np.array_equal(mine, theirs):
                raise PartitionError(
                    f"{path} and {other_path} hold different rows, so an example's parts would "
                    f"go to different rows. Of every {size} rows, host {host} holds "
                    f"{ranges(mine.tolist())} of the first (split over {list(shares.axes)}) and "
                    f"{ranges(theirs.tolist())} of the second (over {list(other.axes)}). Split "
                    "their rows over the same axes, or use hg.Loader, which reads what each needs."
                )


def check_batch_size(batch_size: int, leaves: Mapping[str, Shares]) -> None:
    unit = math.lcm(*(shares.count for shares in leaves.values()))
    if whole_number("batch_size", batch_size, least=0) % unit:
        raise PartitionError(
            f"a global batch of {batch_size} rows does not divide into the mesh's {unit} row "
            f"shards. Use a batch_size of {nearest_multiples(batch_size, unit)}."
        )


class HostShard:
    """The part of the data that one host reads. Made by `host_shard`."""

    def __init__(self, rule: Rule, grid: HostGrid, host: int) -> None:
        grid.devices_of(host)
        self._host = host
        self._leaves = row_shares(rule, grid)
        check_same_rows(self._leaves)
        self._shares = leading_shares(self._leaves, grid) if self._leaves else all_split(grid)

    @property
    def index(self) -> int:
        """Which of `count` parts to read. Replicas share one; parts are numbered in row order."""
        return self._parts().index(tuple(self._shares.held(self._host).tolist()))

    @property
    def count(self) -> int:
        """Into how many parts to split the data."""
        return len(self._parts())

    def batch_size(self, global_batch_size: int) -> int:
        """How many rows of each batch this host supplies.

        Args:
          global_batch_size: The rows of the global batch.

        Raises:
          PartitionError: They do not divide among the devices.
        """
        return len(self.rows(global_batch_size))

    def rows(self, global_batch_size: int) -> np.ndarray:
        """Which rows of each global batch this host supplies, in ascending order.

        Args:
          global_batch_size: The rows of the global batch.

        Raises:
          PartitionError: They do not divide among the devices.
        """
        check_batch_size(global_batch_size, self._leaves)
        return self._shares.indices(self._host, global_batch_size)

    def _parts(self) -> list[tuple[int, ...]]:
        shares = self._shares
        if shares.overlaps or len(set(map(len, shares.groups))) > 1:
            how = "overlap in part" if shares.overlaps else "are unequal"
            raise PartitionError(
                f"hosts' shares of the rows {how} (host {self._host} holds row shards "
                f"{ranges(shares.held(self._host).tolist())} of {shares.count}), so no index and "
                "count describe them. Read by .rows(global_batch_size), or use hg.Loader."
            )
        return list(shares.groups)

    def __repr__(self) -> str:
        held = ranges(self._shares.held(self._host).tolist())
        return f"HostShard(host {self._host}, row shards {held} of {self._shares.count})"


def leading_shares(leaves: Mapping[str, Shares], grid: HostGrid) -> Shares:
    """The shares of the first row-split leaf; if there is none, every host holds every row."""
    return next((shares for shares in leaves.values() if shares.axes), grid.shares(()))


def all_split(grid: HostGrid) -> Shares:
    """How hosts share out the rows when no leaf is lifted: as under `"full"`."""
    return grid.shares(grid.axis_names)


def first_replica(shard: HostShard) -> int:
    """The lowest of the hosts that read this part."""
    return list(shard._shares.groups.values())[shard.index][0]
