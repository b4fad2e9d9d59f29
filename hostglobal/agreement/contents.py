"""Digests of a batch's values, to find replicas that differ and shards that do not."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.arrays.lifter import BatchPlan
from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.plan.grid import HostGrid
from hostglobal.plan.leaves import Region, block_shares, common_regions

_PERIOD = 64
# Hosts whose batches are the same at three such steps have the same data. There are two tries,
# since a step that is dropped or constant spoils one.
_OPENINGS = ((0, 1, 2), (4, 8, 16))
_SOON = 33  # steps until a dropped sample is made up for: odd, and beyond most prefetch depths


def is_sampled(number: int) -> bool:
    """Step 0, the powers of two up to 32, and every 64th."""
    return number % _PERIOD == 0 or number.bit_count() == 1


@functools.lru_cache(maxsize=128)
def _regions(plan: BatchPlan, grid: HostGrid, host: int) -> list[dict[int, list[Region]]]:
    return [common_regions(leaf.plan, grid, host) for leaf in plan.lifted]


class Contents:
    """Digests one host's batches, as often as `check` asks.

    Steps go by their *number*, which counts dropped ones too: a host that has not yet heard the
    verdict on an earlier step must still sample the same ones as its peers.
    """

    def __init__(self, check: str, grid: HostGrid, host: int, *, finds_copies: bool) -> None:
        self._check = check if len(grid.hosts) > 1 else "none"
        self._grid = grid
        self._host = host
        self._finds_copies = finds_copies
        self._made_up_at: tuple[int, ...] = ()
        self._share = ""
        self._openings: dict[int, str | None] = {}  # by number; None for a constant batch

    def is_due(self, number: int) -> bool:
        if self._check == "sampled":
            return is_sampled(number) or number in self._made_up_at
        return self._check == "all"

    def dropped(self, number: int) -> None:
        """Makes up for a sample, so that short batches in step with the samples hide nothing."""
        if self.is_due(number):
            self._made_up_at = (*self._made_up_at[-7:], number + _SOON)

    def unfinished_opening(self) -> tuple[str, ...]:
        """The digests of a stream that ended within its first three steps."""
        return self._opening(list(self._openings)) if 0 < len(self._openings) < 3 else ()

    def digest(
        self, number: int, plan: BatchPlan, leaves: Sequence[Any]
    ) -> tuple[tuple[tuple[str, int, str], ...], tuple[str, ...]]:
        """The `common` and `opening` parts of a step's report."""
        if not self.is_due(number):
            return (), ()
        arrays = [x for leaf, x in zip(plan.leaves, leaves) if leaf is not None]
        common = tuple(
            (
                leaf.plan.path,
                region,
                digest_of_arrays(array[part].astype(leaf.dtype, copy=False) for part in parts),
            )
            for leaf, array, regions in zip(
                plan.lifted, arrays, _regions(plan, self._grid, self._host)
            )
            for region, parts in regions.items()
        )
        for numbers in _OPENINGS if self._finds_copies else ():
            if number in numbers:
                self._openings[number] = self._own_digest(plan, arrays)
                return common, self._opening(numbers) if number == numbers[-1] else ()
        return common, ()

    def _opening(self, numbers: Sequence[int]) -> tuple[str, ...]:
        digests = [self._openings.get(number) for number in numbers]
        return (self._share, digest_of(digests)) if all(digests) else ()

    def _own_digest(self, plan: BatchPlan, arrays: Sequence[np.ndarray]) -> str | None:
        """Of the leaves in which this host should differ from some other."""
        share, own = [], []
        for leaf, array in zip(plan.lifted, arrays):
            shares = block_shares(leaf.plan.supplied, self._grid)
            if shares.crosses_hosts:
                share.append(shares.held(self._host).tolist())
                own.append(array)
        self._share = digest_of(share)
        return None if all(map(_is_constant, own)) else digest_of_arrays(own)


def _is_constant(array: np.ndarray) -> bool:
    if not array.size:
        return True
    first = array.flat[0]
    return bool(np.all(array == first if first == first else array != array))
