"""Digests of a batch's values, to find replicas that differ and shards that do not."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.arrays.lifter import BatchPlan
from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.plan.grid import HostGrid
from hostglobal.plan.leaves import Region, block_shares, common_regions

_OPENING_STEPS = 3
_PERIOD = 64


def is_sampled(index: int) -> bool:
    """The first three steps, then 4, 8, 16 and 32, then every 64th."""
    return index < _OPENING_STEPS or index % _PERIOD == 0 or index.bit_count() == 1


@functools.lru_cache(maxsize=128)
def _regions(plan: BatchPlan, grid: HostGrid, host: int) -> list[dict[int, list[Region]]]:
    return [common_regions(leaf.plan, grid, host) for leaf in plan.lifted]


class Contents:
    """Digests one host's batches in turn, as often as `check` asks."""

    def __init__(self, check: str, grid: HostGrid, host: int, *, finds_copies: bool) -> None:
        self._check = check if len(grid.hosts) > 1 else "none"
        self._grid = grid
        self._host = host
        self._index = -1
        # Digests of the host's share and of its batches so far, while they can show a copy.
        self._opening: tuple[str, ...] | None = () if finds_copies else None

    def unfinished_opening(self) -> tuple[str, ...]:
        """The digests of a stream that ended within its first three steps."""
        return self._opening or ()

    def digest(
        self, plan: BatchPlan, leaves: Sequence[Any]
    ) -> tuple[tuple[tuple[str, int, str], ...], tuple[str, ...]]:
        """The `common` and `opening` parts of the next step's report."""
        self._index += 1
        if self._check != "all" and not (self._check == "sampled" and is_sampled(self._index)):
            return (), ()
        arrays = [x for leaf, x in zip(plan.leaves, leaves) if leaf is not None]
        common = tuple(
            (
                leaf.plan.path,
                number,
                digest_of_arrays(array[part].astype(leaf.dtype, copy=False) for part in parts),
            )
            for leaf, array, regions in zip(
                plan.lifted, arrays, _regions(plan, self._grid, self._host)
            )
            for number, parts in regions.items()
        )
        if self._opening is not None:
            self._opening = self._extend_opening(self._opening, plan, arrays)
        if self._index < _OPENING_STEPS - 1:
            return common, ()
        opening, self._opening = self._opening, None
        return common, opening or ()

    def _extend_opening(
        self, opening: tuple[str, ...], plan: BatchPlan, arrays: Sequence[np.ndarray]
    ) -> tuple[str, ...] | None:
        share, own = [], []
        for leaf, array in zip(plan.lifted, arrays):
            shares = block_shares(leaf.plan.supplied, self._grid)
            if shares.crosses_hosts:
                share.append(shares.held(self._host).tolist())
                own.append(array)
        if all(_is_constant(array) for array in own):
            return None
        return digest_of(share), digest_of([opening[1:], digest_of_arrays(own)])


def _is_constant(array: np.ndarray) -> bool:
    if not array.size:
        return True
    first = array.flat[0]
    return bool(np.all(array == first if first == first else array != array))
