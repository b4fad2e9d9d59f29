"""Digests of a batch's values, to find replicas that differ and shards that do not."""

import functools
from collections.abc import Sequence
from typing import Any

from hostglobal.arrays.lifter import BatchPlan
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.leaves import Region, common_regions
from hostglobal.base.digest import digest_of_arrays
from hostglobal.stream.agreement.openings import Openings
from hostglobal.stream.agreement.reports import Opening

_PERIOD = 64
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
        self._openings = Openings(grid, host) if finds_copies else None
        self._made_up_at: tuple[int, ...] = ()

    def is_due(self, number: int) -> bool:
        if self._check == "sampled":
            return is_sampled(number) or number in self._made_up_at
        return self._check == "all"

    def dropped(self, number: int) -> None:
        """Makes up for a sample, so that short batches in step with the samples hide nothing."""
        if self.is_due(number):
            self._made_up_at = (*self._made_up_at[-7:], number + _SOON)

    def opening_at_end(self, step_count: int) -> Opening | None:
        """The `opening` of the report that ends a stream of so many steps."""
        return None if self._openings is None else self._openings.at_end(step_count)

    def digest(
        self, number: int, plan: BatchPlan, leaves: Sequence[Any], real_rows: int | None
    ) -> tuple[tuple[tuple[str, int, str], ...], Opening | None]:
        """The `common` and `opening` of a step that is due. Only a short one has `real_rows`."""
        arrays = [x for leaf, x in zip(plan.leaves, leaves) if leaf is not None]

        # Replicas are compared on what their devices get, and so in the device's dtype.
        common = []
        all_regions = _regions(plan, self._grid, self._host)
        for leaf, array, regions in zip(plan.lifted, arrays, all_regions):
            for region, parts in regions.items():
                values = (array[part].astype(leaf.dtype, copy=False) for part in parts)
                common.append((leaf.plan.path, region, digest_of_arrays(values)))

        if self._openings is None:
            return tuple(common), None
        return tuple(common), self._openings.add(number, plan, arrays, real_rows)
