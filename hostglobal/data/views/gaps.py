"""Gaps that the data itself has, such as a missing day, which no window may cross unnoticed.

A gap that a view has left shows in the records' numbers. Only a `Series` can know of these others.
So each pair of examples is followed down to the series that they come from.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hostglobal.data.dataset import Dataset
from hostglobal.data.series import Series
from hostglobal.data.views import lineage

_ELSEWHERE = -1


class _Use(NamedTuple):
    """One way down to a series, with each example's index there, or `_ELSEWHERE`."""

    series: Series
    indices: np.ndarray


def has_series(dataset: Dataset) -> bool:
    return any(isinstance(view, Series) for view in lineage.chain_of(dataset))


def first_that_goes_on(dataset: Dataset, indices: np.ndarray) -> int | None:
    """The first of these examples that some series shows to be one step before the next."""
    uses_before = list(_uses(dataset, indices))
    uses_after = list(_uses(dataset, indices + 1))
    for row, index in enumerate(indices.tolist()):
        for before, after in itertools.product(_at(uses_before, row), _at(uses_after, row)):
            series, series_index = before
            if series.goes_on_in(series_index, *after):
                return int(index)
    return None


def _at(uses: list[_Use], row: int) -> list[tuple[Series, int]]:
    """The series that one example comes from, each with its index there."""
    return [(use.series, int(use.indices[row])) for use in uses if use.indices[row] != _ELSEWHERE]


def without_gaps(dataset: Dataset, indices: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    """Given whether a run goes on after each of these examples, the same with gaps ending it."""
    if not has_series(dataset):
        return goes_on

    # Only places that a window could cross are asked about, since a series may refuse its gaps.
    rows = np.flatnonzero(goes_on)
    has_gap = np.zeros(len(goes_on), bool)
    has_gap[rows] = _has_gap_after(dataset, indices[rows])
    return np.asarray(goes_on & ~has_gap)


def _has_gap_after(dataset: Dataset, indices: np.ndarray) -> np.ndarray:
    """For each of these examples, whether some series has a gap between it and the next."""
    has_gap = np.zeros(len(indices), bool)
    left = collections.defaultdict(list)  # by row, the series that a concat leaves there
    entered = collections.defaultdict(list)

    for (series, earlier), (_, later) in zip(_uses(dataset, indices), _uses(dataset, indices + 1)):
        has_earlier = earlier != _ELSEWHERE
        has_later = later != _ELSEWHERE
        has_both = has_earlier & has_later
        has_gap[has_both] |= series.has_gap_between(earlier[has_both], later[has_both])
        for row in np.flatnonzero(has_earlier & ~has_later).tolist():
            left[row].append((series, int(earlier[row])))
        for row in np.flatnonzero(has_later & ~has_earlier).tolist():
            entered[row].append((series, int(later[row])))

    # Where zips are joined, the parts of one go on in those of the next, in their order.
    for row in sorted(left.keys() | entered.keys()):
        for before, after in itertools.zip_longest(left[row], entered[row]):
            if before is None or after is None:
                series, index = before or after
                has_gap[row] |= series.has_gap_at_joint(index, None, _ELSEWHERE)
            else:
                series, index = before
                has_gap[row] |= series.has_gap_at_joint(index, *after)
    return has_gap


def _uses(dataset: Dataset, indices: np.ndarray) -> Iterator[_Use]:
    """The series behind some examples. They are the same series whatever the indices."""
    if isinstance(dataset, Series):
        yield _Use(dataset, indices)
        return
    for source, source_indices, places in lineage.inputs_of(dataset, indices):
        for series, in_series in _uses(source, source_indices):
            by_example = np.full(len(indices), _ELSEWHERE)
            by_example[places] = in_series
            yield _Use(series, by_example)
