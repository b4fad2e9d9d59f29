"""Why two examples that are next to each other in a view were not so in their files.

Such a place is a *seam*. One that a filter or a slice left is a gap, and ends a run of `windows`.
One that a sort made does not, since no record is missing there. Others could be meant either way,
and `windows` refuses them.
"""

import enum

import numpy as np

from hostglobal.data.dataset import Dataset
from hostglobal.data.selection import SubsetView
from hostglobal.data.views import lineage
from hostglobal.data.views.select import Reordered


class Seam(enum.IntEnum):
    """What made a seam. Where the parts of a zip differ, the greatest counts."""

    NONE = 0
    SORT = 1  # a select that reorders records, and has each of them once
    GAP = 2
    GROUPING = 3  # the records between the two went to other groups, or to other sides
    PARTIAL_SORT = 4  # a select that reorders records, some of which are missing or repeated


def seam_makers(dataset: Dataset, by: str | None) -> list[str]:
    """Names the kind of each view in a chain; or nothing, if all its seams are plain gaps.

    Shards' keys say which examples are kept and not why, so what depends on seams adds this.
    """
    kinds = [_kind_of(view, by) for view in lineage.chain_of(dataset)]
    if all(kind == Seam.GAP for kind in kinds):
        return []
    return [kind.name for kind in kinds]


def is_reordered(dataset: Dataset) -> bool:
    """Whether a select has changed the order of its records."""
    return any(isinstance(view, Reordered) for view in lineage.chain_of(dataset))


def seams_after(dataset: Dataset, indices: np.ndarray, by: str | None) -> np.ndarray:
    """The `Seam` between each of these examples and the next.

    Each pair is followed down the chain, as far as the view beneath which its examples lie apart.
    """
    seams = np.full(len(indices), Seam.NONE.value)
    if not len(indices):
        return seams

    for before, after in zip(
        lineage.inputs_of(dataset, indices), lineage.inputs_of(dataset, indices + 1)
    ):
        # An example of another part of a concat has no index in this one, and is no seam.
        earlier = np.full(len(indices), -1)
        earlier[before.places] = before.indices
        later = np.full(len(indices), -1)
        later[after.places] = after.indices
        is_inside = (earlier >= 0) & (later >= 0)
        is_together = is_inside & (later == earlier + 1)
        is_apart = is_inside & ~is_together

        in_source = np.zeros_like(seams)
        in_source[is_together] = seams_after(before.dataset, earlier[is_together], by)
        if is_apart.any():
            kind = _kind_of(dataset, by)
            if kind == Seam.SORT and not lineage.has_each_record_once(dataset):
                kind = Seam.PARTIAL_SORT
            in_source[is_apart] = kind
        seams = np.maximum(seams, in_source)
    return seams


def _kind_of(view: Dataset, by: str | None) -> Seam:
    """The kind of the seams that a view itself makes."""
    if isinstance(view, Reordered):
        return Seam.SORT
    if isinstance(view, SubsetView) and view.side is not None:
        is_group = view.side.seed is None
        # A split by another column, such as the day, leaves true gaps in a user's records.
        is_split_by_run = by is not None and view.side.by == by
        if is_group or is_split_by_run:
            return Seam.GROUPING
    return Seam.GAP
