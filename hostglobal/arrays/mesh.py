"""JAX meshes: finding the one that a call means, building one, and making one for each group.

`resolve_mesh` settles what `mesh=None` means, and `grid_of` turns a mesh into the grid of host
numbers that `plan/` works on. `make_mesh` puts real devices into the shape that `plan/layout.py`
works out. `device_groups` splits the devices among several meshes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.layout import MOST_AXES, MeshLayout, Refuse, lay_out, pretended_slices
from hostglobal.arrays.plan.rules import Rule, parse_rule, partitions_in
from hostglobal.base import _jax, arguments
from hostglobal.base.errors import ConfigError, PartitionError

Devices = list[Any]


def resolve_mesh(mesh: Mesh | None, partition: Any = None) -> Mesh:
    """Gives `mesh`, or else that of a `NamedSharding` in `partition`, or else the ambient mesh.

    With none of those, and one device in all, it gives a mesh of that device, with the axis "data".

    It does not check the rest of `partition`. A mistake there may be one host's alone, and is
    raised later, once the mesh is known and that host can tell the others.
    """
    shardings = parse_rule(partition, parse_leaf=_sharding_or_none)
    return mesh_for(shardings, mesh)


def _sharding_or_none(value: Any, path: str) -> NamedSharding | None:
    return value if isinstance(value, NamedSharding) else None


def mesh_for(rule: Rule, mesh: Mesh | None) -> Mesh:
    """Does what `resolve_mesh` does, for a partition that has been parsed."""
    for path, partition in partitions_in(rule):
        # A sharding may be on an `AbstractMesh`, which names no devices.
        if isinstance(partition, NamedSharding) and isinstance(partition.mesh, Mesh):
            if mesh is not None and partition.mesh != mesh:
                raise PartitionError(
                    f"{path} is on {partition.mesh}, but the batch is to go on {mesh}, or on its "
                    "devices in another order. Use one mesh, or pass the sharding's .spec."
                )
            mesh = partition.mesh

    # One device can be laid out in only one way. With more, any guess could be the wrong one.
    if mesh is None and _ambient_mesh() is None and jax.device_count() == 1:
        return Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Auto,))
    return stated_mesh(mesh)


def _ambient_mesh() -> Mesh | None:
    """That of `jax.set_mesh(mesh)`, or else of the older `with mesh:`."""
    mesh = jax.sharding.get_mesh()
    return _jax.context_manager_mesh() if mesh.empty else mesh


def stated_mesh(mesh: Mesh | None) -> Mesh:
    """Gives `mesh`, or else the ambient mesh. It makes none up, even for one device."""
    if mesh is None:
        mesh = _ambient_mesh()
    if not isinstance(mesh, Mesh) or mesh.empty:
        problem = "there is no mesh" if mesh is None else f"{mesh!r} is not a mesh of devices"
        raise PartitionError(
            f"{problem}. Pass a jax.sharding.Mesh as mesh=, or call this under jax.set_mesh(mesh) "
            "on the same thread."
        )
    return mesh


@functools.lru_cache(maxsize=32)
def grid_of(mesh: Mesh) -> HostGrid:
    """Gives the mesh with each device replaced by the number of its host."""
    owners = [device.process_index for device in mesh.devices.flat]
    return HostGrid(mesh.axis_names, np.reshape(owners, mesh.devices.shape))


def make_mesh(
    sizes: Mapping[str, int], *, dcn: Mapping[str, int] | None = None, axis_types: str = "auto"
) -> Mesh:
    """A mesh of all devices. Unlike `jax.make_mesh`, it works across TPU slices or GPU machines.

    Args:
      sizes: Each axis's size, in order. One may be -1, and takes the devices that remain.
      dcn: The axes that run across slices or machines; `sizes` is then within one. Without it,
        slices fill the outermost axes first.
      axis_types: `"auto"` or `"explicit"`, as JAX's `AxisType`.

    Raises:
      ConfigError: The sizes do not fit the devices.

    Example:
      >>> mesh = hg.make_mesh({"data": -1})
    """
    arguments.one_of("axis_types", axis_types, ("auto", "explicit"))
    sizes = _checked_sizes("sizes", sizes)
    dcn = _checked_sizes("dcn", dcn) if dcn else {}
    return build_mesh(sizes, dcn, axis_types, refuse=_argument_error)


def _argument_error(argument: str, problem: str) -> ConfigError:
    return ConfigError(f"{argument} {problem}")


def _checked_sizes(argument: str, sizes: Any) -> dict[str, int]:
    """Checks that an argument maps the names of axes to sizes, and gives it as a dict."""
    if not isinstance(sizes, Mapping) or not 0 < len(sizes) <= MOST_AXES:
        raise ConfigError(
            f"{argument} must map from 1 to {MOST_AXES} axes to their sizes, "
            f'as {{"data": -1}} does, but is {sizes!r:.200}.'
        )
    if list(sizes.values()).count(-1) > 1:
        raise ConfigError(f"only one axis of {argument} can be -1. Give the others their sizes.")
    for axis in sizes:
        if not isinstance(axis, str):
            raise ConfigError(f"axes are named by strings, but {argument} has the key {axis!r}.")

    checked = {}
    for axis, size in sizes.items():
        if size == -1:
            checked[axis] = -1
        else:
            checked[axis] = arguments.whole_number(f"{argument}[{axis!r}]", size, least=1)
    return checked


def build_mesh(
    sizes: Mapping[str, int], dcn: Mapping[str, int], axis_types: str, refuse: Refuse
) -> Mesh:
    """Builds a mesh of all devices, from the checked arguments of `make_mesh` or of a YAML file."""
    devices = list(jax.devices())
    slices = _grouped(sorted(devices, key=_slice_of), _slice_of)
    slice_count = len(slices)

    if not dcn:
        # Slices of different sizes cannot be laid side by side, so they are taken as one.
        if len(_distinct_sizes(slices)) > 1:
            slices = [devices]
            slice_count = 1
    else:
        # A platform with one slice can still try out a `dcn` that was written for several.
        if slice_count == 1:
            slices = _grouped(devices, _host_of)
            slice_count = pretended_slices(dcn, hosts=len(slices), devices=len(devices))
        slice_sizes = _distinct_sizes(slices)
        if len(slice_sizes) > 1:
            raise refuse("dcn", f"needs equal slices, but they have {slice_sizes} devices.")

    layout = lay_out(sizes, dcn, devices=len(devices), slices=slice_count, refuse=refuse)
    axis_type = AxisType.Explicit if axis_types == "explicit" else AxisType.Auto
    return Mesh(
        _arrange_devices(slices, layout),
        layout.axis_names,
        axis_types=(axis_type,) * len(layout.axis_names),
    )


def _arrange_devices(slices: Sequence[Devices], layout: MeshLayout) -> np.ndarray:
    """Puts the devices into an array of the mesh's shape."""
    if layout.slices == len(slices):
        # JAX knows which order suits the wiring within a slice.
        arranged = [
            mesh_utils.create_device_mesh(layout.within, devices, allow_split_physical_axes=True)
            for devices in slices
        ]
    else:
        # Slices that are only pretended have no wiring of their own.
        in_order = np.array([device for devices in slices for device in devices])
        arranged = list(in_order.reshape(layout.slices, *layout.within))
    return layout.join(arranged)


def device_groups(
    weights: Sequence[float],
    *,
    devices: Sequence[Any] | None = None,
    unit: str = "device",
    axis: str = "data",
) -> list[Mesh]:
    """Splits the devices, in order, into several meshes of one axis each.

    Args:
      weights: Each group's share. Sizes go by largest remainder, with ties to the earlier group.
      devices: Those to split; all by default.
      unit: `"device"`, or `"host"` to keep each host's devices together.
      axis: The name of each mesh's axis.

    Raises:
      ConfigError: A weight is invalid, or a group would be empty.

    Example:
      >>> (everyone,) = hg.device_groups([1], unit="host")
    """
    arguments.one_of("unit", unit, ("device", "host"))
    exact_weights = [arguments.weight(f"weights[{i}]", weight) for i, weight in enumerate(weights)]
    if not exact_weights:
        raise ConfigError("weights is empty. Give a weight for each group.")

    # A unit is a list of devices that stay together: one device, or all of one host's.
    devices = jax.devices() if devices is None else list(np.ravel(devices))
    if unit == "host":
        units = _grouped(devices, _host_of)
    else:
        units = _grouped(devices, lambda device: device.id)

    sizes = _apportion(len(units), exact_weights)
    if 0 in sizes:
        raise ConfigError(
            f"weights {list(weights)} split {len(units)} {unit}(s) into {sizes}, which leaves "
            f"group {sizes.index(0)} empty. Raise its weight, or use fewer groups."
        )

    meshes = []
    start = 0
    for size in sizes:
        group = [device for members in units[start : start + size] for device in members]
        meshes.append(Mesh(np.array(group), (axis,)))
        start += size
    return meshes


def _apportion(total: int, weights: Sequence[Fraction]) -> list[int]:
    """Splits `total` into whole numbers that are as nearly in proportion to `weights` as can be."""
    quotas = [total * weight / sum(weights) for weight in weights]
    sizes = [int(quota) for quota in quotas]
    remainders = [quota - size for quota, size in zip(quotas, sizes)]

    # What rounding down left over goes to the largest remainders. The sort is stable, so a tie goes
    # to the earlier group.
    left_over = total - sum(sizes)
    by_remainder = sorted(range(len(sizes)), key=lambda group: -remainders[group])
    for group in by_remainder[:left_over]:
        sizes[group] += 1
    return sizes


def _grouped(devices: Sequence[Any], key: Callable[[Any], int]) -> list[Devices]:
    """Gathers the devices that have the same key, in the order in which each key first appears."""
    groups: dict[int, Devices] = {}
    for device in devices:
        groups.setdefault(key(device), []).append(device)
    return list(groups.values())


def _distinct_sizes(groups: Sequence[Devices]) -> list[int]:
    return sorted({len(group) for group in groups})


def _slice_of(device: Any) -> int:
    """Gives the number of a device's slice, which is 0 on a platform that has none."""
    slice_index: int | None = getattr(device, "slice_index", None)
    return 0 if slice_index is None else slice_index


def _host_of(device: Any) -> int:
    return int(device.process_index)
