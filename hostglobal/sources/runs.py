"""Documents whose tokens lie end to end in each file, so that any run of them can be read."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hostglobal.sources.source import BuiltInSource
from hostglobal.storage.files import File
from hostglobal.storage.ranges import read_joined


class Runs(NamedTuple):
    """Of each: its extent's number, its first token's place in that, and how many it has."""

    extents: np.ndarray
    starts: np.ndarray
    counts: np.ndarray

    def select(self, rows: np.ndarray) -> "Runs":
        return Runs(self.extents[rows], self.starts[rows], self.counts[rows])


class Found(NamedTuple):
    """Values that are not to be written to, and where each run starts among them."""

    values: np.ndarray
    starts: np.ndarray


class FlatTokens(BuiltInSource):
    """Its examples have `"tokens"`, and if it `has_flags`, a `"loss_mask"`."""

    has_flags = False

    @abc.abstractmethod
    def lengths(self, extent: int) -> np.ndarray:
        """Of each document."""

    @abc.abstractmethod
    def read_runs(self, runs: Runs, *, flags: bool = False) -> Found:
        """Tokens, or their flags. There is a run, and none is empty."""


def read_runs(runs: Runs, file_of: Callable[[int], File], dtype: str | np.dtype) -> Found:
    width = np.dtype(dtype).itemsize
    data, places = read_joined(file_of, runs.extents, runs.starts * width, runs.counts * width)
    return Found(np.frombuffer(data, dtype), places // width)
