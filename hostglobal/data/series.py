"""What a dataset may know of its own data, and views cannot work out from indices.

A `Series` knows where its examples do not follow on, and views/gaps.py keeps windows from crossing
such places. One that is `OnGrid` knows its coordinates, which views/grids.py compares.
"""

import abc
from collections.abc import Mapping

import numpy as np


class Series(abc.ABC):
    """A dataset whose data may have gaps, such as a missing day or the end of an episode.

    Only `windows` asks, so a method may raise if the user must first say what a gap means.
    """

    @abc.abstractmethod
    def has_gap_between(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """For pairs of its examples, whether the later does not follow on from the earlier."""

    @abc.abstractmethod
    def has_gap_at_joint(self, index: int, other: "Series | None", other_index: int) -> bool:
        """The same, where a concat goes from its example to one of another dataset.

        `other` is None if that dataset is no series.
        """

    def goes_on_in(self, index: int, other: "Series", other_index: int) -> bool:
        """Whether its data shows an example of `other`, perhaps itself, to be the next step."""
        return False


class OnGrid:
    """A dataset whose arrays have named dimensions.

    Attributes:
      grid: The values of each dimension of an example that has any.
      grid_name: What errors call the dataset.
    """

    grid: Mapping[str, np.ndarray]
    grid_name: str
