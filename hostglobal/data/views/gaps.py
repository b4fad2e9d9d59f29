"""Gaps that the data itself has, such as a missing day, which no window may cross unnoticed.

A gap that a view has left shows in the records' numbers. Only a root can know of these others.
"""

import numpy as np

from hostglobal.data.dataset import Dataset
from hostglobal.data.root import Root
from hostglobal.data.views import lineage


def without_gaps(dataset: Dataset, indices: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    """Given whether a run goes on after each of these examples, the same with gaps ending it."""
    roots = lineage.roots_of(dataset)
    if not any(map(_may_have_gaps, roots)):
        return goes_on

    # Only places that a window could cross are asked about, since a root may refuse its gaps.
    rows = np.flatnonzero(goes_on)
    has_gap = np.zeros(len(goes_on), bool)
    has_gap[rows] = _has_gap_between(dataset, indices[rows], indices[rows] + 1)
    return np.asarray(goes_on & ~has_gap)


def _may_have_gaps(root: Dataset) -> bool:
    return isinstance(root, Root) and type(root).has_gap_after is not Root.has_gap_after


def _has_gap_between(dataset: Dataset, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """For pairs of examples, whether some root has them side by side, with a gap between."""
    has_gap = np.zeros(len(earlier), bool)
    if isinstance(dataset, Root):
        are_adjacent = later == earlier + 1
        has_gap[are_adjacent] = dataset.has_gap_after(earlier[are_adjacent])
        return has_gap

    pairs = np.arange(len(earlier))
    inputs = zip(lineage.inputs_of(dataset, earlier), lineage.inputs_of(dataset, later))
    for before, after in inputs:
        # In a concat, only some pairs have both of their examples in this source.
        shared, in_before, in_after = np.intersect1d(
            pairs[before.places], pairs[after.places], return_indices=True
        )
        in_source = (before.indices[in_before], after.indices[in_after])
        has_gap[shared] |= _has_gap_between(before.dataset, *in_source)
    return has_gap
