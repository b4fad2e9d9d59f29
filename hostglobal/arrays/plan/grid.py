"""A mesh as a grid of host numbers, and which shards each host's devices hold.

A *shard* is one of the equal parts into which some axes split a dimension, numbered in order.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.arrays.plan.partitions import Axes
from hostglobal.base.errors import PartitionError, name_hosts


class HostGrid:
    """The host of each device of a mesh. Devices are numbered in mesh order."""

    def __init__(self, axis_names: Sequence[str], owners: ArrayLike) -> None:
        self.axis_names: Axes = tuple(axis_names)
        self.shape: dict[str, int] = dict(zip(self.axis_names, np.shape(owners), strict=True))
        self.owners = np.asarray(owners, np.int64).ravel()
        self.hosts: tuple[int, ...] = tuple(np.unique(self.owners).tolist())
        self._shares: dict[Axes, Shares] = {}

    def shares(self, axes: Axes) -> "Shares":
        if axes not in self._shares:
            self._shares[axes] = Shares(self, axes)
        return self._shares[axes]

    def devices_of(self, host: int) -> np.ndarray:
        devices = np.flatnonzero(self.owners == host)
        if not devices.size:
            raise PartitionError(
                f"host {host} has no device in this mesh, which belongs to "
                f"{name_hosts(self.hosts)}. Use the mesh only on those hosts."
            )
        return devices


class Shares:
    """Who holds which shard, when `axes` split one dimension."""

    def __init__(self, grid: HostGrid, axes: Axes) -> None:
        self.grid = grid
        self.axes = axes
        self.count = math.prod(grid.shape[name] for name in axes)
        sizes = tuple(grid.shape.values())
        coordinates = dict(zip(grid.axis_names, np.indices(sizes, sparse=True)))
        shard = np.zeros(sizes, np.int64)
        for name in axes:
            shard = shard * grid.shape[name] + coordinates[name]
        self.of_device = shard.ravel()
        # One entry for each shard that a host holds, sorted by host and then by shard.
        pairs = np.unique(grid.owners * self.count + self.of_device)
        self.pair_hosts, self.pair_shards = np.divmod(pairs, self.count)

    def held(self, host: int) -> np.ndarray:
        """The shards that `host` holds, ascending."""
        start, stop = np.searchsorted(self.pair_hosts, [host, host + 1])
        shards: np.ndarray = self.pair_shards[start:stop]
        return shards

    def indices(self, host: int, size: int) -> np.ndarray:
        """The indices that `host` holds of a dimension of this size, ascending."""
        each, rest = divmod(size, self.count)
        if rest:  # only for leaves that stay on the host, whose shards may differ by a row
            return np.flatnonzero(np.isin(np.arange(size) * self.count // size, self.held(host)))
        return np.ravel(self.held(host)[:, None] * each + np.arange(each))

    @functools.cached_property
    def held_counts(self) -> np.ndarray:
        """How many shards each host holds, in the order of `grid.hosts`."""
        return np.unique(self.pair_hosts, return_counts=True)[1]

    @property
    def crosses_hosts(self) -> bool:
        """Whether some host lacks a shard."""
        return bool(self.held_counts.min() < self.count)

    @functools.cached_property
    def groups(self) -> dict[tuple[int, ...], list[int]]:
        """Each distinct set of held shards, in shard order, with the replicas that hold it."""
        groups: dict[tuple[int, ...], list[int]] = {}
        held = np.split(self.pair_shards, np.cumsum(self.held_counts)[:-1])
        for host, shards in zip(self.grid.hosts, held):
            groups.setdefault(tuple(shards.tolist()), []).append(host)
        return dict(sorted(groups.items()))

    @property
    def overlaps(self) -> bool:
        """Whether two hosts have some of their shards in common, but not all."""
        return sum(map(len, self.groups)) > self.count

    def common(self, host: int) -> list[list[int]]:
        """The shards that `host` has in common with others, in a list for each set of holders."""
        by_holders: dict[bytes, list[int]] = {}
        for shard in self.held(host).tolist():
            holders = self.pair_hosts[self.pair_shards == shard]
            if len(holders) > 1:
                by_holders.setdefault(holders.tobytes(), []).append(shard)
        return list(by_holders.values())

    @functools.cached_property
    def runs(self) -> np.ndarray:
        """`(host, start, stop)` of each unbroken stretch, in a dimension as long as the mesh.

        Two splits give every host the same part of a dimension exactly if their runs are equal.
        """
        hosts, shards = self.pair_hosts, self.pair_shards
        breaks = np.flatnonzero((np.diff(hosts) != 0) | (np.diff(shards) != 1))
        first, last = np.append(0, breaks + 1), np.append(breaks, len(hosts) - 1)
        scale = len(self.grid.owners) // self.count
        return np.stack([hosts[first], shards[first] * scale, (shards[last] + 1) * scale], axis=1)
