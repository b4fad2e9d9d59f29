"""JAX meshes: the ambient one, building one, and splitting devices into groups."""

import functools
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.layout import MOST_AXES, Refuse, lay_out, pretended_slices
from hostglobal.arrays.plan.rules import Rule, parse_rule, partitions_in
from hostglobal.base import _jax, arguments
from hostglobal.base.errors import ConfigError, PartitionError


def resolve_mesh(mesh: Mesh | None, partition: Any = None) -> Mesh:
    """`mesh`; or else that of a `NamedSharding` in `partition`, or this thread's ambient mesh.

    Whatever else is wrong with `partition` is left for when hosts can tell each other.
    """
    return mesh_for(parse_rule(partition, leaf=_sharding_or_none), mesh)


def _sharding_or_none(value: Any, _: str) -> NamedSharding | None:
    return value if isinstance(value, NamedSharding) else None


def mesh_for(rule: Rule, mesh: Mesh | None) -> Mesh:
    """As `resolve_mesh`, for a partition that has been parsed."""
    for path, part in partitions_in(rule):
        if isinstance(part, NamedSharding) and isinstance(part.mesh, Mesh):
            if mesh is not None and part.mesh != mesh:
                raise PartitionError(
                    f"{path} is on {part.mesh}, but the batch is to go on {mesh}, or on its "
                    "devices in another order. Use one mesh, or pass the sharding's .spec."
                )
            mesh = part.mesh
    if mesh is None:
        ambient = jax.sharding.get_mesh()
        mesh = _jax.context_manager_mesh() if ambient.empty else ambient
    if not isinstance(mesh, Mesh) or mesh.empty:
        found = "there is no mesh" if mesh is None else f"{mesh!r} is not a mesh of devices"
        raise PartitionError(
            f"{found}. Pass a jax.sharding.Mesh as mesh=, or call this under jax.set_mesh(mesh) "
            "on the same thread."
        )
    return mesh


@functools.lru_cache(maxsize=32)
def grid_of(mesh: Mesh) -> HostGrid:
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
    sizes, dcn = _checked("sizes", sizes), _checked("dcn", dcn) if dcn else {}
    return build_mesh(sizes, dcn, axis_types, lambda key, problem: ConfigError(f"{key} {problem}"))


def _checked(name: str, sizes: Any) -> dict[str, int]:
    if not isinstance(sizes, Mapping) or not 0 < len(sizes) <= MOST_AXES:
        raise ConfigError(
            f'{name} must map from 1 to {MOST_AXES} axes to their sizes, as {{"data": -1}} does, '
            f"but is {sizes!r:.200}."
        )
    if list(sizes.values()).count(-1) > 1:
        raise ConfigError(f"only one axis of {name} can be -1. Give the others their sizes.")
    for axis in sizes:
        if not isinstance(axis, str):
            raise ConfigError(f"axes are named by strings, but {name} has the key {axis!r}.")
    return {
        axis: -1 if size == -1 else arguments.whole_number(f"{name}[{axis!r}]", size, least=1)
        for axis, size in sizes.items()
    }


def build_mesh(
    sizes: Mapping[str, int], dcn: Mapping[str, int], axis_types: str, refuse: Refuse
) -> Mesh:
    """Within a slice, devices are in the order that JAX picks for the hardware."""
    devices = list(jax.devices())
    slices = _grouped(sorted(devices, key=_slice_of), _slice_of)
    is_even = len(set(map(len, slices))) == 1
    if not dcn:
        slices = slices if is_even else [devices]
        layout = lay_out(sizes, {}, len(devices), len(slices), refuse)
    else:
        are_real = len(slices) > 1
        slices = slices if are_real else _grouped(devices, lambda device: device.process_index)
        if len(set(map(len, slices))) > 1:
            found = sorted(set(map(len, slices)))
            raise refuse("dcn", f"needs equal slices, but they have {found} devices.")
        count = len(slices) if are_real else pretended_slices(dcn, len(slices), len(devices))
        layout = lay_out(sizes, dcn, len(devices), count, refuse)
    if layout.slices == len(slices):
        parts = [
            mesh_utils.create_device_mesh(layout.within, each, allow_split_physical_axes=True)
            for each in slices
        ]
    else:  # slices that are only pretended have no wiring of their own
        in_order = np.array([device for each in slices for device in each])
        parts = list(in_order.reshape(layout.slices, *layout.within))
    kind = AxisType.Explicit if axis_types == "explicit" else AxisType.Auto
    return Mesh(layout.join(parts), layout.axis_names, axis_types=(kind,) * len(layout.axis_names))


def _slice_of(device: Any) -> int:
    return getattr(device, "slice_index", None) or 0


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
    exact = [arguments.weight(f"weights[{i}]", weight) for i, weight in enumerate(weights)]
    if not exact:
        raise ConfigError("weights is empty. Give a weight for each group.")
    devices = jax.devices() if devices is None else list(np.ravel(devices))
    units = _grouped(devices, lambda d: d.process_index if unit == "host" else d.id)
    sizes = _apportion(len(units), exact)
    if 0 in sizes:
        raise ConfigError(
            f"weights {list(weights)} split {len(units)} {unit}(s) into {sizes}, which leaves "
            f"group {sizes.index(0)} empty. Raise its weight, or use fewer groups."
        )
    stops = np.cumsum(sizes).tolist()
    return [
        Mesh(np.array([d for part in units[stop - size : stop] for d in part]), (axis,))
        for size, stop in zip(sizes, stops)
    ]


def _apportion(total: int, weights: Sequence[Fraction]) -> list[int]:
    quotas = [total * weight / sum(weights) for weight in weights]
    sizes = [int(quota) for quota in quotas]
    by_remainder = sorted(range(len(quotas)), key=lambda i: sizes[i] - quotas[i])
    for i in by_remainder[: total - sum(sizes)]:
        sizes[i] += 1
    return sizes


def _grouped(devices: Sequence[Any], key: Callable[[Any], int]) -> list[list[Any]]:
    groups: dict[int, list[Any]] = {}
    for device in devices:
        groups.setdefault(key(device), []).append(device)
    return list(groups.values())
