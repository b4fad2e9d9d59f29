"""The statistics that a LeRobot dataset keeps of each column, by which users normalize it.

Version 2.1 has them for each episode, and they are pooled here. The others have them for the whole.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.base.errors import summarise
from hostglobal.data.formats.robots.metadata import Metadata, json_in, json_lines_in, malformed
from hostglobal.io.storage.files import MissingError

Stats = dict[str, dict[str, np.ndarray]]  # by column, and then by a name such as "mean"


class StoredStats:
    """A dataset's statistics. They may be hundreds of megabytes, and so are read only if wanted."""

    def __init__(self, metadata: Metadata) -> None:
        self._are_by_episode = metadata.version == "v2.1"
        name = "meta/episodes_stats.jsonl" if self._are_by_episode else "meta/stats.json"
        self._name = f"{metadata.folder}/{name}"
        self._file = metadata.file(name) if name in metadata.listing else None

    @functools.cached_property
    def values(self) -> Stats:
        file = self._file
        if file is None:
            raise MissingError(f"{self._name} is missing, so the dataset has no stats. Copy it.")
        try:
            if not self._are_by_episode:
                return {column: _as_arrays(stats) for column, stats in json_in(file).items()}
            pooled: Stats = {}
            for episode in json_lines_in(file):
                for column, stats in episode["stats"].items():
                    pooled[column] = _pooled(pooled.get(column), _as_arrays(stats))
            return pooled
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise malformed(file, summarise(error, most=200)) from None


def _as_arrays(stats: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.array(value) for name, value in stats.items()}


def _pooled(
    earlier: dict[str, np.ndarray] | None, later: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The statistics of two sets of frames together."""
    if earlier is None:
        return later
    count = earlier["count"] + later["count"]
    later_share = later["count"].item() / count.item()
    earlier_share = 1 - later_share

    # The variance is that within the sets, and that between their means.
    difference = later["mean"] - earlier["mean"]
    within = earlier_share * earlier["std"] ** 2 + later_share * later["std"] ** 2
    between = earlier_share * later_share * difference**2
    return {
        "min": np.minimum(earlier["min"], later["min"]),
        "max": np.maximum(earlier["max"], later["max"]),
        "mean": earlier["mean"] + later_share * difference,
        "std": np.sqrt(within + between),
        "count": count,
    }
