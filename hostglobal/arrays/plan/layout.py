"""The shape of a mesh from the sizes that a user gave, with no devices at hand."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MOST_AXES = 32  # numpy's limit on dimensions
# Makes the error for a problem with "sizes" or with "dcn", which a file has other names for.
Refuse = Callable[[str, str], Exception]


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


def pretended_slices(dcn: Mapping[str, int], hosts: int, devices: int) -> int:
    """Where the platform has one slice, as many as `dcn` asks for; with a -1, one for each host."""
    asked = math.prod(dcn.values())
    count = asked if asked > 0 else math.lcm(hosts, -asked)
    return hosts if devices % count else count


def lay_out(
    sizes: Mapping[str, int], dcn: Mapping[str, int], devices: int, slices: int, refuse: Refuse
) -> MeshLayout:
    if not dcn:
        whole = _fitted(sizes, devices, "devices", functools.partial(refuse, "sizes"))
        across = _spread(slices, whole)
        return _combined(across, {name: size // across[name] for name, size in whole.items()})
    unit = "slices (where there are none, any number that divides the devices)"
    across = _fitted(dcn, slices, unit, functools.partial(refuse, "dcn"))
    unit = "devices in a slice"
    return _combined(
        across, _fitted(sizes, devices // slices, unit, functools.partial(refuse, "sizes"))
    )


def _spread(slices: int, sizes: Mapping[str, int]) -> dict[str, int]:
    """As many slices as fit on each axis in turn, so that the last axes stay within a slice."""
    across = {}
    for name in sizes:
        across[name] = math.gcd(slices, sizes[name])
        slices //= across[name]
    return across


def _combined(across: Mapping[str, int], within: Mapping[str, int]) -> MeshLayout:
    """An axis that only `across` has comes first."""
    names = (*(name for name in across if name not in within), *within)
    return MeshLayout(
        names, tuple(across.get(n, 1) for n in names), tuple(within.get(n, 1) for n in names)
    )


def _fitted(
    sizes: Mapping[str, int], total: int, unit: str, refuse: Callable[[str], Exception]
) -> dict[str, int]:
    """Fills in a size of -1, so that the sizes multiply to `total`."""
    fixed = math.prod(size for size in sizes.values() if size != -1)
    if -1 in sizes.values() and total % fixed:
        raise refuse(
            f"{dict(sizes)} needs a multiple of {fixed} {unit}, but there are {total}. "
            f"Choose sizes whose product divides {total}."
        )
    if -1 not in sizes.values() and fixed != total:
        raise refuse(
            f"{dict(sizes)} needs {fixed} {unit}, but there are {total}. "
            "Give one axis the size -1, and it takes what remains."
        )
    return {name: total // fixed if size == -1 else size for name, size in sizes.items()}
