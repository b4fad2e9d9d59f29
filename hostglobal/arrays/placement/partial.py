"""Partial sums: arrays whose value is the sum of what the devices along some mesh axes store.

JAX calls such an array *unreduced*, and lists those axes in its spec's `unreduced`. `to_partial`
makes one. `summed` adds one up, for the functions that read an array's value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from hostglobal.arrays.lower import is_partial
from hostglobal.arrays.plan.named_partitions import Axes
from hostglobal.arrays.plan.partitions import axes_in, split_of
from hostglobal.base import _jax
from hostglobal.base.errors import DtypeError, PartitionError, suggest


def to_partial(x: jax.Array, axis: str | Sequence[str]) -> jax.Array:
    """Makes an array a partial sum, which JAX calls unreduced.

    The first device along the axis keeps the value, and the others hold zeros.

    Args:
      x: An array on a mesh of Explicit axes, replicated over `axis`.
      axis: The name of a mesh axis.

    Raises:
      PartitionError: The axis is not Explicit, or `x` is split over it.
    """
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        raise PartitionError("to_partial needs an array on a mesh. Lift it first.")
    mesh: Any = sharding.mesh
    spec = sharding.spec
    new_axes = (axis,) if isinstance(axis, str) else tuple(axis)

    for name in new_axes:
        if name not in mesh.axis_names:
            raise PartitionError(f'the mesh has no axis "{name}". {suggest(name, mesh.axis_names)}')
        if name in spec.unreduced or name in axes_in(split_of(spec)):
            raise PartitionError(
                f'x has the spec {spec}, but must be replicated over "{name}" to become a partial '
                "sum over it. Choose another axis, or jax.reshard it first."
            )
    if any(axis_type != AxisType.Explicit for axis_type in mesh.axis_types):
        raise PartitionError(
            f"JAX keeps partial sums only on Explicit axes, but this mesh has {mesh.axis_types}. "
            'Pass axis_types="explicit" to hg.make_mesh, or write that key in YAML.'
        )
    if not jnp.issubdtype(x.dtype, jnp.number):
        raise DtypeError(f"x is {x.dtype}, which cannot be summed. Cast it to a number first.")

    # An array that is already a partial sum is added up, and made one over all the axes at once.
    all_axes = tuple(name for name in mesh.axis_names if name in new_axes or name in spec.unreduced)
    with jax.set_mesh(mesh):
        make_partial = _partial_maker(mesh, _jax.entries(spec), all_axes)
        return make_partial(summed(x))


@functools.lru_cache(maxsize=64)
def _partial_maker(
    mesh: Any, spec_entries: tuple[Any, ...], axes: Axes
) -> Callable[[jax.Array], jax.Array]:
    """Makes the function that turns an array into a partial sum over `axes`, to compile once."""

    def keep_on_first_device(block: jax.Array) -> Any:
        # A value and zeros add up to that value exactly, as equal fractions of it might not.
        is_first = jax.lax.axis_index(axes) == 0
        kept = jnp.where(is_first, block, jnp.zeros_like(block))
        return jax.lax.pcast(kept, axes, to="unreduced")

    mapped = jax.shard_map(
        keep_on_first_device,
        mesh=mesh,
        in_specs=PartitionSpec(*spec_entries),
        out_specs=PartitionSpec(*spec_entries, unreduced=set(axes)),
    )
    return jax.jit(mapped)


def summed_sharding(array: Any) -> NamedSharding:
    """Gives the sharding that a partial sum has once it is added up."""
    spec_without_unreduced = PartitionSpec(*_jax.entries(array.sharding.spec))
    return NamedSharding(array.sharding.mesh, spec_without_unreduced)


def summed(array: jax.Array) -> jax.Array:
    """Adds up a partial sum, by a collective. Any other array is given back as it is."""
    if not is_partial(array):
        return array
    sharding: Any = summed_sharding(array)
    with jax.set_mesh(sharding.mesh):
        total: jax.Array = jax.reshard(array, sharding)
    # Hosts may start independent collectives in different orders, so finish this before the next.
    return total.block_until_ready()
