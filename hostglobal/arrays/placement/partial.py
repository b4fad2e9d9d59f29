"""Partial sums."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from hostglobal.arrays.lower import is_partial
from hostglobal.arrays.plan.partitions import split_of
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
    axes = (axis,) if isinstance(axis, str) else tuple(axis)
    for name in axes:
        if name not in mesh.axis_names:
            raise PartitionError(f'the mesh has no axis "{name}". {suggest(name, mesh.axis_names)}')
        if name in spec.unreduced or any(name in used for used in split_of(spec)):
            raise PartitionError(
                f'x has the spec {spec}, but must be replicated over "{name}" to become a partial '
                "sum over it. Choose another axis, or jax.reshard it first."
            )
    if any(kind != AxisType.Explicit for kind in mesh.axis_types):
        raise PartitionError(
            f"JAX keeps partial sums only on Explicit axes, but this mesh has {mesh.axis_types}. "
            'Pass axis_types="explicit" to hg.make_mesh, or write that key in YAML.'
        )
    if not jnp.issubdtype(x.dtype, jnp.number):
        raise DtypeError(f"x is {x.dtype}, which cannot be summed. Cast it to a number first.")
    unreduced = tuple(name for name in mesh.axis_names if name in (*axes, *spec.unreduced))
    with jax.set_mesh(mesh):
        return _partial_maker(mesh, _jax.entries(spec), unreduced)(reduced(x))


@functools.lru_cache(maxsize=64)
def _partial_maker(
    mesh: Any, partitions: tuple[Any, ...], axes: tuple[str, ...]
) -> Callable[[jax.Array], jax.Array]:
    def keep_first(block: jax.Array) -> Any:
        kept = jnp.where(jax.lax.axis_index(axes) == 0, block, jnp.zeros_like(block))
        return jax.lax.pcast(kept, axes, to="unreduced")

    before, after = PartitionSpec(*partitions), PartitionSpec(*partitions, unreduced=set(axes))
    return jax.jit(jax.shard_map(keep_first, mesh=mesh, in_specs=before, out_specs=after))


def summed_sharding(x: Any) -> NamedSharding:
    """The sharding that a partial sum has once it is summed."""
    return NamedSharding(x.sharding.mesh, PartitionSpec(*_jax.entries(x.sharding.spec)))


def reduced(x: jax.Array) -> jax.Array:
    """`x`, summed if it is a partial sum.

    It waits for the sum, since hosts may start independent collectives in different orders.
    """
    if not is_partial(x):
        return x
    summed: Any = summed_sharding(x)
    with jax.set_mesh(summed.mesh):
        result: jax.Array = jax.reshard(x, summed)
    return result.block_until_ready()
