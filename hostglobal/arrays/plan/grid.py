"""A mesh as a grid of host numbers, and which shards each host holds.

When some mesh axes split a dimension, they cut it into equal *shards*, numbered in order. A device
stores one of them, which its place on those axes decides. A host *holds* the shards that its
devices store, and together they are its *share*.

Here is a `HostGrid` of 2 hosts with 3 devices each, and the `Shares` that two splits give:

               model
              0     1        split over     host 0 holds    host 1 holds
          0   0     0        ("data",)      shards 0, 1     shards 1, 2
    data  1   0     1        ("model",)     shards 0, 1     shards 0, 1
          2   1     1

Nothing is assumed about where a host's devices lie. Shares may be unequal, have gaps, or overlap
in part, as the first ones above do. All is done by numpy on every host at once, so that it stays
quick with thousands of them.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.arrays.plan.named_partitions import Axes
from hostglobal.base.errors import PartitionError, name_hosts


class HostGrid:
    """The host of each device of a mesh. Devices are numbered in the mesh's row-major order.

    Attributes:
      axis_names: The mesh's axes, in order.
      shape: The size of each axis.
      owners: The host of each device, flattened.
      hosts: The hosts that have a device, ascending. A mesh need not have every host of the job.
    """

    def __init__(self, axis_names: Sequence[str], owners: ArrayLike) -> None:
        self.axis_names: Axes = tuple(axis_names)
        self.shape: dict[str, int] = dict(zip(self.axis_names, np.shape(owners), strict=True))
        self.owners = np.asarray(owners, np.int64).ravel()
        self.hosts: tuple[int, ...] = tuple(np.unique(self.owners).tolist())
        self._shares: dict[Axes, Shares] = {}

    def shares(self, axes: Axes) -> "Shares":
        """Says who holds which shard of a dimension that `axes` split."""
        if axes not in self._shares:
            self._shares[axes] = Shares(self, axes)
        return self._shares[axes]

    def check_has_host(self, host: int) -> None:
        """Raises if a host has no device in the mesh."""
        if host not in self.hosts:
            raise PartitionError(
                f"host {host} has no device in this mesh, which belongs to "
                f"{name_hosts(self.hosts)}. Use the mesh only on those hosts."
            )

    def devices_of(self, host: int) -> np.ndarray:
        """Gives the numbers of a host's devices, ascending, or raises if it has none."""
        self.check_has_host(host)
        return np.flatnonzero(self.owners == host)


class Shares:
    """Who holds which shard, when `axes` split one dimension.

    With no axes there is one shard, which every host holds.

    Attributes:
      count: How many shards there are.
      shard_of_device: The shard that each device stores.
      pair_hosts: With `pair_shards`, a table that has a row (host, shard) for each shard that a
        host holds. It is sorted by host, and then by shard.
      pair_shards: That table's other column.
    """

    def __init__(self, grid: HostGrid, axes: Axes) -> None:
        self.grid = grid
        self.axes = axes
        self.count = math.prod(grid.shape[name] for name in axes)

        # A device's coordinates on `axes` are the digits of its shard's number, with the first axis
        # as the most significant. That is the order in which JAX deals out a dimension.
        mesh_shape = tuple(grid.shape.values())
        coordinates = dict(zip(grid.axis_names, np.indices(mesh_shape, sparse=True)))
        shard_numbers = np.zeros(mesh_shape, np.int64)
        for name in axes:
            shard_numbers = shard_numbers * grid.shape[name] + coordinates[name]
        self.shard_of_device = shard_numbers.ravel()

        # With each (host, shard) packed into one number, `unique` sorts them and drops repeats.
        packed_pairs = np.unique(grid.owners * self.count + self.shard_of_device)
        self.pair_hosts, self.pair_shards = np.divmod(packed_pairs, self.count)

    def held(self, host: int) -> np.ndarray:
        """Gives a host's share: the shards that it holds, ascending."""
        start, stop = np.searchsorted(self.pair_hosts, [host, host + 1])
        shards: np.ndarray = self.pair_shards[start:stop]
        return shards

    def indices(self, host: int, size: int) -> np.ndarray:
        """Gives the indices that a host holds of a dimension of this size, ascending."""
        shard_size, remainder = divmod(size, self.count)
        if remainder:
            # Only a leaf that stays on the host need not divide. Its shards differ by a row.
            shard_of_index = np.arange(size) * self.count // size
            return np.flatnonzero(np.isin(shard_of_index, self.held(host)))
        shard_starts = self.held(host) * shard_size
        return np.ravel(shard_starts[:, None] + np.arange(shard_size))

    @functools.cached_property
    def held_counts(self) -> np.ndarray:
        """How many shards each host holds, in the order of `grid.hosts`."""
        _, counts = np.unique(self.pair_hosts, return_counts=True)
        return counts

    @property
    def crosses_hosts(self) -> bool:
        """Whether the dimension is split across hosts, so that some host lacks a shard."""
        return bool(self.held_counts.min() < self.count)

    @functools.cached_property
    def hosts_by_share(self) -> dict[tuple[int, ...], list[int]]:
        """Each distinct share, in the order of its shards, with the replicas that have it."""
        host_boundaries = np.cumsum(self.held_counts)[:-1]
        share_of_each_host = np.split(self.pair_shards, host_boundaries)

        hosts_by_share: dict[tuple[int, ...], list[int]] = {}
        for host, share in zip(self.grid.hosts, share_of_each_host):
            hosts_by_share.setdefault(tuple(share.tolist()), []).append(host)
        return dict(sorted(hosts_by_share.items()))

    @property
    def overlaps(self) -> bool:
        """Whether two hosts have some of their shards in common, but not all."""
        # Every shard is in some share, so any excess is a shard that is in two distinct ones.
        shards_in_distinct_shares = sum(len(share) for share in self.hosts_by_share)
        return shards_in_distinct_shares > self.count

    def held_in_common(self, host: int) -> list[list[int]]:
        """Gives a host's shards that others hold too, in a list for each set of holders."""
        shards_by_holders: dict[bytes, list[int]] = {}
        for shard in self.held(host).tolist():
            holders = self.pair_hosts[self.pair_shards == shard]
            if len(holders) > 1:
                shards_by_holders.setdefault(holders.tobytes(), []).append(shard)
        return list(shards_by_holders.values())

    @functools.cached_property
    def runs(self) -> np.ndarray:
        """A row `(host, start, stop)` for each unbroken stretch that a host holds.

        They are measured on a dimension that has an index for each device of the mesh, since every
        split divides that. So two splits give every host the same part of a dimension exactly if
        their runs are equal, even if they cut it into different numbers of shards.
        """
        # A run ends where the next row of the table is another host's, or skips a shard.
        is_other_host = np.diff(self.pair_hosts) != 0
        skips_a_shard = np.diff(self.pair_shards) != 1
        breaks = np.flatnonzero(is_other_host | skips_a_shard)
        first_pairs = np.append(0, breaks + 1)
        last_pairs = np.append(breaks, len(self.pair_hosts) - 1)

        shard_size = len(self.grid.owners) // self.count
        hosts = self.pair_hosts[first_pairs]
        starts = self.pair_shards[first_pairs] * shard_size
        stops = (self.pair_shards[last_pairs] + 1) * shard_size
        return np.stack([hosts, starts, stops], axis=1)
