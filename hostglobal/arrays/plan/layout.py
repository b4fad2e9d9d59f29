"""The shape of a mesh from the sizes that a user gave, with no devices at hand.

Devices come in *slices*, such as a TPU slice or one machine's GPUs. Links within a slice are fast,
and those between slices (the data centre network, or *dcn*) are slow. So each axis of a mesh has
two sizes: how many slices it runs across, and how many devices within each.

`lay_out` works those out, for `make_mesh` and for `hostglobal explain` alike. Reading a YAML file
imports this module, so it must not import JAX.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MOST_AXES = 32  # numpy's limit on dimensions

# Makes an error from the argument at fault, "sizes" or "dcn", and what is wrong with it. The caller
# words it, since a YAML file has other names for those arguments.
Refuse = Callable[[str, str], Exception]


@dataclass(frozen=True)
class MeshLayout:
    """The axes of a mesh. Each is `across` slices long, times `within` devices of a slice."""

    axis_names: tuple[str, ...]
    across: tuple[int, ...]
    within: tuple[int, ...]

    @property
    def slices(self) -> int:
        return math.prod(self.across)

    def join(self, slices: Sequence[np.ndarray]) -> np.ndarray:
        """Joins an array of the shape `within` for each slice into one of the mesh's shape."""
        stacked = np.stack(slices).reshape(self.across + self.within)

        # Put each axis's two dimensions side by side, (across 0, within 0, across 1, within 1...),
        # so that a reshape merges each pair, and a slice's devices stay neighbours on that axis.
        axis_count = len(self.axis_names)
        paired_dims = []
        for axis in range(axis_count):
            paired_dims += [axis, axis_count + axis]
        mesh_shape = [across * within for across, within in zip(self.across, self.within)]
        return stacked.transpose(paired_dims).reshape(mesh_shape)

    def hosts_in_order(self, hosts: int, devices: int) -> np.ndarray:
        """Gives the host of each device, if `hosts` of `devices` each fill the slices in order."""
        owners = np.repeat(np.arange(hosts), devices)
        owners_by_slice = np.split(owners, self.slices)
        return self.join([in_slice.reshape(self.within) for in_slice in owners_by_slice])


def pretended_slices(dcn: Mapping[str, int], hosts: int, devices: int) -> int:
    """Says how many slices to pretend that there are, on a platform that has only one."""
    count = math.prod(size for size in dcn.values() if size != -1)
    if -1 in dcn.values():
        # The choice is ours: a slice for each host, or more if the other sizes need that.
        count = math.lcm(hosts, count)
    if devices % count:
        # No such slices can be made. With one for each host, `lay_out` says what does not fit.
        return hosts
    return count


def lay_out(
    sizes: Mapping[str, int], dcn: Mapping[str, int], devices: int, slices: int, refuse: Refuse
) -> MeshLayout:
    """Works out the size of each axis across slices and within one.

    Args:
      sizes: The size of each axis: within a slice if there is a `dcn`, and otherwise in all.
      dcn: The size of each axis across slices. If it is empty, those are chosen here.
      devices: How many devices there are in all.
      slices: Into how many equal slices they fall.
      refuse: Makes the error if the sizes do not fit.
    """
    if dcn:
        slices_unit = "slices (where there are none, any number that divides the devices)"
        across = _fit_sizes("dcn", dcn, slices, slices_unit, refuse)
        within = _fit_sizes("sizes", sizes, devices // slices, "devices in a slice", refuse)
    else:
        whole_sizes = _fit_sizes("sizes", sizes, devices, "devices", refuse)
        across = _spread_slices(slices, whole_sizes)
        within = {name: size // across[name] for name, size in whole_sizes.items()}

    # An axis that only `dcn` names comes first.
    only_across = [name for name in across if name not in within]
    axis_names = (*only_across, *within)
    return MeshLayout(
        axis_names=axis_names,
        across=tuple(across.get(name, 1) for name in axis_names),
        within=tuple(within.get(name, 1) for name in axis_names),
    )


def _spread_slices(slices: int, sizes: Mapping[str, int]) -> dict[str, int]:
    """Chooses how many slices each axis runs across.

    Each axis in turn takes as many as it can. The last axes, which by custom carry the most
    traffic, then stay within a slice.
    """
    across = {}
    slices_left = slices
    for name, size in sizes.items():
        across[name] = math.gcd(slices_left, size)
        slices_left //= across[name]
    return across


def _fit_sizes(
    argument: str, sizes: Mapping[str, int], total: int, unit: str, refuse: Refuse
) -> dict[str, int]:
    """Fills in a size of -1 so that the sizes multiply to `total`, or raises if they cannot."""
    known_product = math.prod(size for size in sizes.values() if size != -1)

    if -1 not in sizes.values():
        if known_product != total:
            raise refuse(
                argument,
                f"{dict(sizes)} needs {known_product} {unit}, but there are {total}. "
                "Give one axis the size -1, and it takes what remains.",
            )
        return dict(sizes)

    if total % known_product:
        raise refuse(
            argument,
            f"{dict(sizes)} needs a multiple of {known_product} {unit}, but there are {total}. "
            f"Choose sizes whose product divides {total}.",
        )
    remaining = total // known_product
    return {name: remaining if size == -1 else size for name, size in sizes.items()}
