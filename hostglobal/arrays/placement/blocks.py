"""Carries the blocks of global arrays to or from a host that has the whole of them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hostglobal.arrays.lower import device_blocks
from hostglobal.arrays.mesh import grid_of
from hostglobal.arrays.placement.wire import Inbox, Wire
from hostglobal.arrays.plan.leaves import block_region, block_shape_of, block_shares
from hostglobal.arrays.plan.partitions import split_of
from hostglobal.base import _jax, buffers


class Blocks:
    """The blocks of one global array, numbered in row-major order."""

    def __init__(self, path: str, shape: Sequence[int], dtype: np.dtype, sharding: Any) -> None:
        mesh, spec = sharding.mesh, sharding.spec
        self.shape, self.dtype = tuple(shape), dtype
        self.sharding = sharding
        self._grid = grid_of(mesh)
        self._split = split_of(spec, len(shape))
        self._devices = mesh.local_devices
        self.block_shape = block_shape_of(path, self.shape, self._split, self._grid)
        self.block_bytes = math.prod(self.block_shape) * dtype.itemsize
        self._shares = block_shares(self._split, self._grid)

    def view(self, whole: np.ndarray, number: int) -> np.ndarray:
        index: Any = (*block_region(number, self.block_shape, self._split, self._grid), ...)
        return np.asarray(whole[index])

    def held(self, host: int) -> list[int]:
        numbers: list[int] = self._shares.held(host).tolist()
        return numbers

    def local(self, host: int) -> dict[Any, int]:
        """The block of each of this host's devices, in mesh order."""
        numbers = self._shares.of_device[self._grid.devices_of(host)].tolist()
        return dict(zip(self._devices, numbers))

    def senders(self) -> dict[int, list[int]]:
        """For each host, the blocks of which it is the first holder."""
        numbers, first = np.unique(self._shares.pair_shards, return_index=True)
        sent: dict[int, list[int]] = {host: [] for host in self._grid.hosts}
        for number, host in zip(numbers.tolist(), self._shares.pair_hosts[first].tolist()):
            sent[host].append(number)
        return sent


def distribute(
    leaves: Sequence[Blocks], wholes: Sequence[np.ndarray] | None, wire: Wire
) -> list[jax.Array]:
    """Global arrays from the `wholes` that one host has."""
    held = {host: [leaf.held(host) for leaf in leaves] for host in wire.hosts}
    size = max(_size(leaves, numbers) for numbers in held.values())

    def stream(host: int) -> Iterator[np.ndarray]:
        for leaf, whole, numbers in zip(leaves, wholes or (), held[host]):
            yield from (leaf.view(whole, number) for number in numbers)

    alike = all(numbers == held[wire.host] for numbers in held.values())
    streams = [stream(host) for host in (wire.hosts[:1] if alike else wire.hosts)]
    mine = [
        {number: buffers.empty(leaf.block_shape, leaf.dtype) for number in numbers}
        for leaf, numbers in zip(leaves, held[wire.host])
    ]
    inbox = Inbox(block for blocks in mine for block in blocks.values())
    for chunk in wire.scatter(streams, size):
        inbox.write(chunk)
    return [
        _jax.make_put(leaf.sharding, leaf.shape, leaf.dtype)(
            [blocks[number] for number in leaf.local(wire.host).values()]
        )
        for leaf, blocks in zip(leaves, mine)
    ]


def collect(arrays: Sequence[Any], wire: Wire, *, keep: bool) -> list[np.ndarray]:
    """The whole of each global array where `keep` is set. Other hosts only send their blocks."""
    if len(wire.hosts) == 1:
        return [np.array(x) for x in arrays]
    leaves = [Blocks("x", x.shape, x.dtype, x.sharding) for x in arrays]
    senders = [leaf.senders() for leaf in leaves]
    size = max(_size(leaves, [sent[host] for sent in senders]) for host in wire.hosts)
    wholes = [np.empty(leaf.shape, leaf.dtype) for leaf in leaves] if keep else []

    def outgoing() -> Iterator[np.ndarray]:
        for leaf, x, sent in zip(leaves, arrays, senders):
            stored = device_blocks(x)
            device_of = {number: device for device, number in leaf.local(wire.host).items()}
            yield from (stored[device_of[number]] for number in sent[wire.host])

    def targets(host: int) -> Iterator[np.ndarray]:
        for leaf, whole, sent in zip(leaves, wholes, senders):
            yield from (leaf.view(whole, number) for number in sent[host])

    inboxes = [Inbox(targets(host)) for host in wire.hosts] if keep else []
    for rows in wire.gather(outgoing(), size):
        for inbox, row in zip(inboxes, rows):
            inbox.write(row)
    return wholes


def _size(leaves: Sequence[Blocks], numbers: Sequence[list[int]]) -> int:
    return sum(leaf.block_bytes * len(each) for leaf, each in zip(leaves, numbers))
