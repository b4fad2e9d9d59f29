"""Carries the blocks of global arrays to or from a host that has the whole of them.

`distribute` is the data path of a scatter, and `collect` is that of a gather. Every host can work
out from the shardings which blocks each host sends or gets, and in which order: array by array, and
within an array by number. So only the blocks' bytes go over the wire, with nothing to label them.
"""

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

# Some blocks of several arrays: for each array, the numbers of those blocks, ascending.
_Selection = list[list[int]]


class ArrayBlocks:
    """Where the blocks of one global array lie, and who holds them. It has none of the values.

    Blocks are numbered in row-major order.
    """

    def __init__(self, path: str, shape: Sequence[int], dtype: np.dtype, sharding: Any) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.sharding = sharding
        self._grid = grid_of(sharding.mesh)
        self._split = split_of(sharding.spec, len(shape))
        self.block_shape = block_shape_of(path, self.shape, self._split, self._grid)
        self.block_bytes = math.prod(self.block_shape) * dtype.itemsize
        self._shares = block_shares(self._split, self._grid)

    def view(self, whole: np.ndarray, number: int) -> np.ndarray:
        """Gives one block of the whole value, as a view."""
        region = block_region(number, self.block_shape, self._split, self._grid)
        # The ellipsis makes it a view even of a scalar.
        index: Any = (*region, ...)
        return np.asarray(whole[index])

    def held(self, host: int) -> list[int]:
        """Lists the blocks that a host holds, ascending."""
        numbers: list[int] = self._shares.held(host).tolist()
        return numbers

    def block_of_each_device(self, host: int) -> list[int]:
        """Lists the block that each of a host's devices stores, in mesh order."""
        numbers: list[int] = self._shares.shard_of_device[self._grid.devices_of(host)].tolist()
        return numbers

    def blocks_by_sender(self) -> dict[int, list[int]]:
        """Gives each block to one host to send: the lowest that holds it."""
        # The table of (host, block) is sorted by host, so a block's first row has its lowest host.
        numbers, first_rows = np.unique(self._shares.pair_shards, return_index=True)
        senders = self._shares.pair_hosts[first_rows]

        blocks: dict[int, list[int]] = {host: [] for host in self._grid.hosts}
        for number, sender in zip(numbers.tolist(), senders.tolist()):
            blocks[sender].append(number)
        return blocks


def distribute(
    layouts: Sequence[ArrayBlocks], wholes: Sequence[np.ndarray], wire: Wire
) -> list[jax.Array]:
    """Makes global arrays from the `wholes` that one host has. The others pass an empty list."""
    held_by_host = {host: [layout.held(host) for layout in layouts] for host in wire.hosts}
    held_here = held_by_host[wire.host]
    size = max(_byte_count(layouts, held) for held in held_by_host.values())

    # If every host gets the same blocks, one stream is broadcast. Otherwise each has its own.
    if all(held == held_here for held in held_by_host.values()):
        streams = [_views(layouts, wholes, held_here)]
    else:
        streams = [_views(layouts, wholes, held) for held in held_by_host.values()]

    # For each array, the memory of each block that this host gets, by number.
    received = []
    targets: list[np.ndarray] = []
    for layout, numbers in zip(layouts, held_here):
        blocks = {number: buffers.empty(layout.block_shape, layout.dtype) for number in numbers}
        received.append(blocks)
        targets.extend(blocks.values())

    inbox = Inbox(targets)
    for chunk in wire.scatter(streams, size):
        inbox.write(chunk)

    arrays = []
    for layout, blocks in zip(layouts, received):
        put = _jax.make_put(layout.sharding, layout.shape, layout.dtype)
        arrays.append(put([blocks[number] for number in layout.block_of_each_device(wire.host)]))
    return arrays


def collect(arrays: Sequence[Any], wire: Wire, *, keep: bool) -> list[np.ndarray]:
    """Gives the whole value of each global array, on the hosts that pass `keep`.

    The other hosts send their blocks, drop each chunk as it arrives, and get an empty list.
    """
    if len(wire.hosts) == 1:
        return [np.array(array) for array in arrays]

    layouts = [ArrayBlocks("x", array.shape, array.dtype, array.sharding) for array in arrays]
    sent_by_host: dict[int, _Selection] = {host: [] for host in wire.hosts}
    for layout in layouts:
        for host, numbers in layout.blocks_by_sender().items():
            sent_by_host[host].append(numbers)
    size = max(_byte_count(layouts, sent) for sent in sent_by_host.values())

    # Each host's bytes are poured straight into the places of its blocks in the wholes.
    wholes = []
    inboxes = []
    if keep:
        wholes = [np.empty(layout.shape, layout.dtype) for layout in layouts]
        inboxes = [Inbox(_views(layouts, wholes, sent)) for sent in sent_by_host.values()]

    outgoing = _stored_blocks(layouts, arrays, sent_by_host[wire.host], wire.host)
    for chunk in wire.gather(outgoing, size):
        for inbox, row in zip(inboxes, chunk):
            inbox.write(row)
    return wholes


def _views(
    layouts: Sequence[ArrayBlocks], wholes: Sequence[np.ndarray], selection: _Selection
) -> Iterator[np.ndarray]:
    """Yields the selected blocks as views of the whole values, or nothing if there are none."""
    for layout, whole, numbers in zip(layouts, wholes, selection):
        for number in numbers:
            yield layout.view(whole, number)


def _stored_blocks(
    layouts: Sequence[ArrayBlocks], arrays: Sequence[Any], selection: _Selection, host: int
) -> Iterator[np.ndarray]:
    """Yields the selected blocks from this host's devices, reading one array at a time."""
    for layout, array, numbers in zip(layouts, arrays, selection):
        block_on_device = device_blocks(array)
        local_devices = layout.sharding.mesh.local_devices
        device_of_block = dict(zip(layout.block_of_each_device(host), local_devices))
        for number in numbers:
            yield block_on_device[device_of_block[number]]


def _byte_count(layouts: Sequence[ArrayBlocks], selection: _Selection) -> int:
    return sum(layout.block_bytes * len(numbers) for layout, numbers in zip(layouts, selection))
