"""Reading examples a block at a time."""

import collections
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from hostglobal.grouping import rows_by_value
from hostglobal.storage.blocks import blocks

BLOCK_STEPS_AHEAD = 64  # a block is large, and only memory limits how early it may come


class BlockReader:
    """The blocks of one source, through the process's cache. None of them is empty."""

    def __init__(
        self, rows: Sequence[int], sizes: Sequence[int], load: Callable[[int], tuple[Any, int]]
    ) -> None:
        self.rows = np.asarray(rows, np.int64)
        self.sizes = np.asarray(sizes, np.int64)  # in memory, as far as that is known ahead
        self.starts = np.cumsum(self.rows) - self.rows
        self.spare = 0  # how many bytes may be loaded ahead of need
        self._load = load
        self._key = uuid.uuid4().int

    def _request(self, block: int) -> tuple[Any, int, Any]:
        return (self._key, block), int(self.sizes[block]), functools.partial(self._load, block)

    def expect(self, indices: np.ndarray) -> None:
        for block in np.unique(self.starts.searchsorted(indices, side="right") - 1).tolist():
            blocks.expect(*self._request(block), self.spare)

    def pick(self, indices: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """Each block that has some of `indices`, with their places there and their rows in it."""
        groups = rows_by_value(self.starts.searchsorted(indices, side="right") - 1)
        coming: collections.deque[Future[Any]] = collections.deque()
        asked = ahead = 0
        for i, (block, places) in enumerate(groups):
            while asked < len(groups) and (
                asked == i or ahead + self.sizes[groups[asked][0]] <= self.spare
            ):
                coming.append(blocks.get(*self._request(groups[asked][0])))
                ahead, asked = ahead + self.sizes[groups[asked][0]], asked + 1
            ahead -= self.sizes[block]
            yield coming.popleft().result(), places, indices[places] - self.starts[block]

    def items(self, indices: np.ndarray) -> list[Any]:
        """For blocks that are lists of what cannot be written to."""
        found: list[Any] = [None] * len(indices)
        for block, places, rows in self.pick(indices):
            for place, row in zip(places.tolist(), rows.tolist()):
                found[place] = block[row]
        return found
