"""The shape of a mesh from the sizes that a user gave, with no devices at hand."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hostglobal.errors import ConfigError


@dataclass(frozen=True)
class MeshLayout:
    """Each axis is `across` slices long, times `within` devices of a slice."""

    axis_names: tuple[str, ...]
    across: tuple[int, ...]
    within: tuple[int, ...]

    @property
    def slices(self) -> int:
        return math.prod(self.across)

    def join(self, slices: Sequence[np.ndarray]) -> np.ndarray:
        """One array from each slice's, which have the shape `within`."""
        rank = len(self.axis_names)
        stacked = np.stack(slices).reshape(self.across + self.within)
        order = [dim for axis in range(rank) for dim in (axis, rank + axis)]
        return stacked.transpose(order).reshape([a * w for a, w in zip(self.across, self.within)])

    def hosts_in_order(self, hosts: int, devices: int) -> np.ndarray:
        """The host of each device, if hosts' devices fill each slice in order."""
        owners = np.repeat(np.arange(hosts), devices)
        return self.join([part.reshape(self.within) for part in np.split(owners, self.slices)])


def combine(across: Mapping[str, int], within: Mapping[str, int]) -> MeshLayout:
    """An axis that only `across` has comes first."""
    names = (*(name for name in across if name not in within), *within)
    return MeshLayout(
        names, tuple(across.get(n, 1) for n in names), tuple(within.get(n, 1) for n in names)
    )


def fit_sizes(sizes: Mapping[str, int], total: int, unit: str) -> dict[str, int]:
    """Fills in a size of -1, so that the sizes multiply to `total`."""
    fixed = math.prod(size for size in sizes.values() if size != -1)
    if -1 in sizes.values() and total % fixed:
        raise ConfigError(
            f"{dict(sizes)} needs a multiple of {fixed} {unit}, but there are {total}. "
            f"Choose sizes whose product divides {total}."
        )
    if -1 not in sizes.values() and fixed != total:
        raise ConfigError(
            f"{dict(sizes)} needs {fixed} {unit}, but there are {total}. "
            "Give one axis the size -1, and it takes what remains."
        )
    return {name: total // fixed if size == -1 else size for name, size in sizes.items()}
