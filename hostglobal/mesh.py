"""JAX meshes: the ambient one, building one, and splitting devices into groups."""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from hostglobal import _jax, arguments
from hostglobal.errors import ConfigError, PartitionError
from hostglobal.plan.grid import HostGrid
from hostglobal.plan.layout import MeshLayout


def resolve_mesh(mesh: Mesh | None) -> Mesh:
    """`mesh`, or else the calling thread's ambient mesh."""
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


def slices_of(devices: Sequence[Any]) -> list[list[Any]]:
    """Devices by slice. Where the platform reports only one, each host stands for a slice."""
    slices = _grouped(devices, lambda device: getattr(device, "slice_index", 0))
    return slices if len(slices) > 1 else _grouped(devices, lambda device: device.process_index)


def build_mesh(layout: MeshLayout, axis_types: Sequence[AxisType]) -> Mesh:
    """A mesh of all devices, each slice's in the order that JAX picks for the hardware."""
    slices = slices_of(jax.devices()) if layout.slices > 1 else [jax.devices()]
    if len(set(map(len, slices))) > 1:
        raise ConfigError(
            f"slices have {sorted(set(map(len, slices)))} devices, but dcn_mesh needs equal ones. "
            "Build the mesh in code."
        )
    parts = [
        mesh_utils.create_device_mesh(layout.within, devices, allow_split_physical_axes=True)
        for devices in slices
    ]
    return Mesh(layout.join(parts), layout.axis_names, axis_types=tuple(axis_types))


def device_groups(
    weights: Sequence[float],
    *,
    devices: Sequence[Any] | None = None,
    unit: str = "device",
    axis: str = "data",
) -> list[Mesh]:
    """Splits devices, in order, into a one-axis mesh for each weight.

    Sizes go by largest remainder, with ties to the earlier group. `unit="host"` counts hosts
    instead of devices, and so never splits one.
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
