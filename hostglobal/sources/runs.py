"""Documents whose tokens lie end to end in each file, so that any run of them can be read."""

import abc
from collections.abc import Callable, Sequence

import numpy as np

from hostglobal.sources.source import BuiltInSource
from hostglobal.storage.files import File
from hostglobal.storage.ranges import read_ranges

Run = tuple[int, int, int]  # an extent's number, a token's place in that, and how many to read


class FlatTokens(BuiltInSource):
    """Its examples have `"tokens"`, and if it `has_flags`, a `"loss_mask"`."""

    has_flags = False

    @abc.abstractmethod
    def lengths(self, extent: int) -> np.ndarray:
        """Of each document."""

    @abc.abstractmethod
    def read_runs(self, runs: Sequence[Run], *, flags: bool = False) -> list[np.ndarray]:
        """Tokens as they are stored, or their flags, not to be written to."""


def read_runs(
    runs: Sequence[Run], file_of: Callable[[int], File], dtype_of: Callable[[int], str]
) -> list[np.ndarray]:
    files = {n: (file_of(n), np.dtype(dtype_of(n))) for n in {run[0] for run in runs}}
    wanted = []
    for number, start, count in runs:
        file, dtype = files[number]
        wanted.append((file, start * dtype.itemsize, count * dtype.itemsize))
    found = read_ranges(wanted, often=True)
    return [np.frombuffer(data, files[run[0]][1]) for data, run in zip(found, runs)]
