"""The partitions that have names, such as `"batch"`. partitions.py turns them into JAX's specs.

Nothing here needs JAX, so a YAML file can be checked without loading it.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from hostglobal.base.errors import PartitionError, suggest

KINDS = ("full", "batch", "replicated", "host", "skip")

Axes = tuple[str, ...]  # names of mesh axes, the one that varies slowest first

_DEFAULT_ROW_AXES = ("data", "fsdp")
_DEFAULT_SEQ_AXES = ("seq",)


class DataPartitionType(enum.StrEnum):
    """The named partitions `FULL`, `BATCH` and `REPLICATED`. Each equals its lower-case string."""

    FULL = "full"
    BATCH = "batch"
    REPLICATED = "replicated"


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

    rows: Sequence[str] = _DEFAULT_ROW_AXES
    seq: Sequence[str] = _DEFAULT_SEQ_AXES
    # The axes that the user named, which the mesh must have.
    _given: Axes = field(default=(), init=False, repr=False)

    def __post_init__(self) -> None:
        # A default is told by its identity, since a user may name the very same axes.
        if self.rows is not _DEFAULT_ROW_AXES:
            self._set_given_axes("rows", self.rows)
        if self.seq is not _DEFAULT_SEQ_AXES:
            self._set_given_axes("seq", self.seq)

    def _set_given_axes(self, attribute: str, axes: Sequence[str]) -> None:
        """Stores axes that the user named as a tuple, since a partition must be hashable."""
        names = (axes,) if isinstance(axes, str) else tuple(axes)
        object.__setattr__(self, attribute, names)
        object.__setattr__(self, "_given", self._given + names)


def batch_axes_in(partition: BatchAxes, axis_names: Axes, path: str) -> tuple[Axes, Axes]:
    """Gives the axes of `"batch"` that a mesh has, in its order: for `rows`, and for `seq`."""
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
    return rows, seq
