"""The partitions that a leaf can have, and the mesh axes that each puts on its dimensions."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec

from hostglobal.base import _jax
from hostglobal.base.errors import PartitionError, suggest

KINDS = ("full", "batch", "replicated", "host", "skip")

Axes = tuple[str, ...]
Split = tuple[Axes, ...]  # for each dimension of a leaf, the mesh axes that split it


class DataPartitionType(enum.StrEnum):
    """The named partitions `FULL`, `BATCH` and `REPLICATED`. Each equals its lower-case string."""

    FULL = "full"
    BATCH = "batch"
    REPLICATED = "replicated"


_ROWS, _SEQ = ("data", "fsdp"), ("seq",)


@dataclass(frozen=True)
class BatchAxes:
    """The partition `"batch"`, for a mesh whose axes have other names.

    Axes are used in the mesh's order. The mesh must have each one that you name. Of the defaults,
    those that it has are used.

    Args:
      rows: The axes that split dimension 0.
      seq: The axes that split dimension 1.

    Example:
      >>> partition = hg.BatchAxes(rows=("dp",), seq=("sp",))
    """

    rows: Sequence[str] = _ROWS
    seq: Sequence[str] = _SEQ
    _given: Axes = field(default=(), init=False, repr=False)

    def __post_init__(self) -> None:
        for key, default in (("rows", _ROWS), ("seq", _SEQ)):
            if (given := getattr(self, key)) is not default:
                names = (given,) if isinstance(given, str) else tuple(given)
                object.__setattr__(self, key, names)
                object.__setattr__(self, "_given", self._given + names)


Partition = str | BatchAxes | PartitionSpec | NamedSharding | None


def parse_partition(value: Any, path: str) -> Partition:
    """One leaf of a `partition=` argument, in its one canonical form."""
    if isinstance(value, enum.Enum):  # ours or AXLearn's
        value = value.value
    if value is None or isinstance(value, BatchAxes | PartitionSpec | NamedSharding):
        return value
    if isinstance(value, str) and value.lower() in KINDS:
        return BatchAxes() if value.lower() == "batch" else value.lower()
    raise PartitionError(
        f"{path} is {value!r}, which is not a partition. {suggest(value, KINDS)} "
        "To name mesh axes, pass a PartitionSpec or a NamedSharding."
    )


def is_lifted(partition: Partition) -> bool:
    return partition not in (None, "host", "skip")


def bare_spec(partition: Partition) -> PartitionSpec | None:
    """The spec of a partition that names the axes of each dimension itself."""
    if isinstance(partition, NamedSharding):
        return partition.spec
    return partition if isinstance(partition, PartitionSpec) else None


def memory_of(partition: Partition) -> str | None:
    """None for a device's default memory."""
    return partition.memory_kind if isinstance(partition, NamedSharding) else None


def to_spec(partition: Partition, axis_names: Axes, path: str) -> PartitionSpec:
    """The spec of a lifted partition on a mesh with these axes, for a leaf of enough dimensions."""
    spec = bare_spec(partition)
    if spec is not None:
        _check_spec(spec, axis_names, path)
        return spec
    if isinstance(partition, BatchAxes):
        rows = tuple(name for name in axis_names if name in partition.rows)
        seq = tuple(name for name in axis_names if name in partition.seq and name not in rows)
        if not rows:
            raise PartitionError(
                f'"batch" splits the rows of {path} over {list(partition.rows)}, but the mesh has '
                f"only {list(axis_names)}. Name its batch axes with hg.BatchAxes(rows=...), or "
                "with batch_axes in YAML."
            )
        missing = [name for name in partition._given if name not in axis_names]
        if missing:
            raise PartitionError(
                f'the BatchAxes of {path} names the axis "{missing[0]}", which the mesh lacks. '
                f"{suggest(missing[0], axis_names)} Leave it out if nothing is split over it."
            )
        return PartitionSpec(rows, seq) if seq else PartitionSpec(rows)
    return PartitionSpec(axis_names) if partition == "full" else PartitionSpec()


def fit_spec(partition: Partition, axis_names: Axes, ndim: int, path: str) -> PartitionSpec:
    """The spec of a leaf with `ndim` dimensions."""
    if partition is None:
        raise PartitionError(
            f'{path} is an array, but its partition is None. Give it one, such as "replicated".'
        )
    spec = to_spec(partition, axis_names, path)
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
    """The axes on each dimension, for at least `ndim` dimensions."""
    split = tuple(
        () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        for entry in _jax.entries(spec)
    )
    return split + ((),) * (ndim - len(split))


def spec_of(split: Sequence[Sequence[str]]) -> PartitionSpec:
    """The inverse of `split_of`, also once the split has been through JSON."""
    return PartitionSpec(*map(tuple, split))


def row_axes(partition: Partition, axis_names: Axes, path: str = "the batch") -> Axes:
    """The axes that split dimension 0 under a lifted partition."""
    return split_of(to_spec(partition, axis_names, path), 1)[0]


def _check_spec(spec: PartitionSpec, axis_names: Axes, path: str) -> None:
    if spec.unreduced or spec.reduced or PartitionSpec.UNCONSTRAINED in _jax.entries(spec):
        raise PartitionError(
            f"the partition of {path}, {spec}, does not say where the data goes. Use only axis "
            "names and None; hg.to_partial makes a partial sum afterwards."
        )
    used = [name for axes in split_of(spec) for name in axes]
    for name in used:
        if name not in axis_names:
            raise PartitionError(
                f'the partition of {path} names the axis "{name}", which the mesh lacks. '
                + suggest(name, axis_names)
            )
        if used.count(name) > 1:
            raise PartitionError(
                f'the partition of {path}, {spec}, names "{name}" twice. Use each axis once.'
            )
