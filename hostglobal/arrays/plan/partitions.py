"""The partitions that one leaf can have, and the mesh axes that each puts on its dimensions.

A partition takes four forms on its way to a plan. On a mesh with the axes "data" and "seq", and for
a leaf of three dimensions:

    what the user wrote            "batch"
    `parse_partition`              BatchAxes()
    `fit_spec`, by `to_spec`       PartitionSpec("data", "seq")
    `split_of`                     (("data",), ("seq",), ())

The named partitions fit themselves to each leaf. A *bare spec*, which the user wrote as a
`PartitionSpec` or a `NamedSharding`, is taken at its word.
"""

import enum
from collections.abc import Sequence
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from hostglobal.arrays.plan.named_partitions import KINDS, Axes, BatchAxes, batch_axes_in
from hostglobal.base import _jax
from hostglobal.base.errors import PartitionError, suggest

Split = tuple[Axes, ...]  # for each dimension of a leaf, the mesh axes that split it

# A parsed partition. The string is one of `KINDS`, but never "batch", which is a `BatchAxes`. None
# is the partition of a leaf that is itself None.
Partition = str | BatchAxes | PartitionSpec | NamedSharding | None


def parse_partition(value: Any, path: str) -> Partition:
    """Checks one leaf of a `partition=` argument, and gives it in its one canonical form."""
    # Any enum will do, so that AXLearn's `DataPartitionType` works as ours does.
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None or isinstance(value, BatchAxes | PartitionSpec | NamedSharding):
        return value
    if isinstance(value, str):
        kind = value.lower()
        if kind == "batch":
            return BatchAxes()
        if kind in KINDS:
            return kind
    raise PartitionError(
        f"{path} is {value!r}, which is not a partition. {suggest(value, KINDS)} "
        "To name mesh axes, pass a PartitionSpec or a NamedSharding."
    )


def is_lifted(partition: Partition) -> bool:
    """Whether a leaf with this partition goes to the devices."""
    return partition not in (None, "host", "skip")


def bare_spec(partition: Partition) -> PartitionSpec | None:
    """Gives the spec that the user wrote, or None if the partition is a named one."""
    if isinstance(partition, NamedSharding):
        return partition.spec
    if isinstance(partition, PartitionSpec):
        return partition
    return None


def memory_of(partition: Partition) -> str | None:
    """Gives the kind of memory that a partition asks for, or None for a device's default."""
    return partition.memory_kind if isinstance(partition, NamedSharding) else None


def to_spec(partition: Partition, axis_names: Axes, path: str) -> PartitionSpec:
    """Gives the spec of a lifted partition, on a mesh with these axes.

    The spec may have more dimensions than a leaf does. `fit_spec` gives that of one leaf.
    """
    spec = bare_spec(partition)
    if spec is not None:
        _check_bare_spec(spec, axis_names, path)
        return spec
    if isinstance(partition, BatchAxes):
        rows, seq = batch_axes_in(partition, axis_names, path)
        return PartitionSpec(rows, seq) if seq else PartitionSpec(rows)
    if partition == "full":
        # Every axis splits the rows, so no two devices get the same ones.
        return PartitionSpec(axis_names)
    return PartitionSpec()  # "replicated"


def _check_bare_spec(spec: PartitionSpec, axis_names: Axes, path: str) -> None:
    """Raises unless a spec says where the data goes, by axes of this mesh, each used once."""
    if spec.unreduced or spec.reduced or PartitionSpec.UNCONSTRAINED in _jax.entries(spec):
        raise PartitionError(
            f"the partition of {path}, {spec}, does not say where the data goes. Use only axis "
            "names and None; hg.to_partial makes a partial sum afterwards."
        )
    if Ellipsis in _jax.entries(spec):
        raise PartitionError(
            f"the partition of {path}, {spec}, has a `...`. Write None for each dimension that is "
            "not split. Those after the last axis may be left out."
        )
    used_axes = axes_in(split_of(spec))
    for name in used_axes:
        if name not in axis_names:
            raise PartitionError(
                f'the partition of {path} names the axis "{name}", which the mesh lacks. '
                + suggest(name, axis_names)
            )
        if used_axes.count(name) > 1:
            raise PartitionError(
                f'the partition of {path}, {spec}, names "{name}" twice. Use each axis once.'
            )


def fit_spec(partition: Partition, axis_names: Axes, ndim: int, path: str) -> PartitionSpec:
    """Gives the spec of a lifted leaf that has `ndim` dimensions."""
    if partition is None:
        raise PartitionError(
            f'{path} is an array, but its partition is None. Give it one, such as "replicated".'
        )
    spec = to_spec(partition, axis_names, path)

    # The spec is cut down to the leaf's dimensions. That is how "batch" suits both tokens and
    # labels. But what is cut off must not be a split that the user wrote, or that of the rows.
    if bare_spec(partition) is not None:
        for dim, axes in enumerate(split_of(spec)):
            if axes and dim >= ndim:
                raise PartitionError(
                    f"{spec} splits dimension {dim}, but {path} has only {ndim} dimension(s). "
                    'Give that leaf its own partition, or use "batch", which fits each leaf.'
                )
    elif ndim == 0 and partition != "replicated":
        raise PartitionError(
            f'{path} is a scalar, so it has no rows to split. Give it the partition "replicated" '
            'if it is the same on every host, or "host" if it is not.'
        )
    return PartitionSpec(*_jax.entries(spec)[:ndim])


def split_of(spec: PartitionSpec, ndim: int = 0) -> Split:
    """Gives the axes on each dimension, for at least `ndim` dimensions.

    A spec may write a dimension as None, as a name or as a tuple. A split always has a tuple.
    """
    split: list[Axes] = []
    for entry in _jax.entries(spec):
        if entry is None:
            split.append(())
        elif isinstance(entry, tuple):
            split.append(entry)
        else:
            split.append((entry,))
    unsplit_dims = ((),) * (ndim - len(split))
    return (*split, *unsplit_dims)


def spec_of(split: Sequence[Sequence[str]]) -> PartitionSpec:
    """Turns a split back into a spec, even after JSON has turned its tuples into lists."""
    return PartitionSpec(*map(tuple, split))


def axes_in(split: Split) -> Axes:
    """Gives all the axes that a split uses, dimension by dimension."""
    return tuple(name for axes in split for name in axes)


def row_axes(partition: Partition, axis_names: Axes, path: str = "the batch") -> Axes:
    """Gives the axes that split the rows, which are dimension 0, under a lifted partition."""
    spec = to_spec(partition, axis_names, path)
    return split_of(spec, ndim=1)[0]
