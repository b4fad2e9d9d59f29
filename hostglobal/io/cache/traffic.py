"""How many bytes a source's blocks have cost, and how many of those were of use.

A block is fetched whole, though a host may need few of its rows. So each of its rows is taken to be
worth an equal share of the bytes that loading it read. Every byte that is fetched is then *used*,
or lies *ahead* since a coming step wants its block, or was wasted.
"""

import collections
import dataclasses
from collections.abc import Iterable

import numpy as np


@dataclasses.dataclass(slots=True)
class _Unused:
    """What is left of the latest load of a block."""

    rows: int
    bytes_per_row: float


class BlockTraffic:
    """The counts of one `BlockCache`, in bytes as they are stored.

    They are only for stats, and so take no lock.
    """

    def __init__(self) -> None:
        self.fetched_bytes = 0
        self.used_bytes = 0.0
        self._unused: dict[int, _Unused] = {}  # by the block's number
        self._coming_uses = collections.Counter[int]()  # the steps that expect each block

    def count_load(self, number: int, rows: int, nbytes: int) -> None:
        """Notes that loading a block of so many rows has read `nbytes`."""
        self.fetched_bytes += nbytes
        self._unused[number] = _Unused(rows, nbytes / rows)

    def count_expected(self, numbers: list[int]) -> None:
        """Notes the blocks that one coming step will want."""
        self._coming_uses.update(numbers)

    def count_use(self, places_by_block: Iterable[tuple[int, np.ndarray]]) -> None:
        """Notes the examples that one step has taken from each block."""
        for number, places in places_by_block:
            coming_uses = self._coming_uses.pop(number, 0)
            if coming_uses > 1:
                self._coming_uses[number] = coming_uses - 1

            # A load is used up once, however many epochs its block then stays in memory for.
            unused = self._unused.get(number)
            if unused is not None:
                rows = min(len(places), unused.rows)
                self.used_bytes += rows * unused.bytes_per_row
                unused.rows -= rows
                if not unused.rows:
                    self._unused.pop(number, None)

    @property
    def ahead_bytes(self) -> float:
        """The bytes that are not yet used, of the blocks that some coming step wants."""
        wanted = map(self._unused.get, list(self._coming_uses))  # a copy, as it may be changing
        return sum(unused.rows * unused.bytes_per_row for unused in wanted if unused is not None)
