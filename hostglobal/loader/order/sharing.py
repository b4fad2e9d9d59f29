"""How many hosts read each block under `Blocks`, estimated from a sample of the order.

A block is fetched by more than one host if two lanes share it, or if its lane's rows do not always
fall to the same host. In a mix they wander, since a batch has now more and now fewer rows of the
lanes before them.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hostglobal.loader.order.blocks import turn_of
from hostglobal.loader.order.mix import Stages

_SAMPLED_ROWS = 1 << 16
_LEAST_STEPS, _MOST_ROWS = 8, 1 << 20


class Fetched(NamedTuple):
    """A part that is fetched a block at a time."""

    block_rows: np.ndarray
    bytes: int
    cut: int = 1  # into how many each block is supposed to be cut


class Sample:
    """Some consecutive batches of about `size` rows, from `start` on."""

    def __init__(
        self, stages: Stages, lengths: np.ndarray, start: int, stop: int, size: int
    ) -> None:
        rows = min(max(_SAMPLED_ROWS, _LEAST_STEPS * size), _MOST_ROWS, stop - start)
        parts, counts = stages.locate(np.arange(start, start + rows))
        self.rows = rows
        self._places = counts % lengths[parts]
        self._shares = np.bincount(parts, minlength=len(lengths)) / rows
        # Of each part, while the mix gives as many examples as all parts have.
        self._epochs = self._shares * lengths.sum(dtype=float) / lengths

    def amplification(
        self, parts: Mapping[int, Fetched], lanes: int, size: int, owners: np.ndarray
    ) -> float:
        """The bytes that all hosts fetch, over those of the blocks that they read.

        `owners` numbers the host of each shard of a batch's rows, from 0, with one for replicas.
        """
        hosts, steps = int(owners.max()) + 1, self.rows // size
        turns = turn_of(self._places[: steps * size], lanes).reshape(steps, size)
        in_rows = np.sort(turns, axis=1) * hosts + owners[np.arange(size) * len(owners) // size]
        pairs, counts = np.unique(in_rows, return_counts=True)
        lane_of = np.unique(pairs // hosts, return_inverse=True)[1]
        in_lane = np.bincount(lane_of, counts)
        # How likely a row of a lane is to miss a host that has some of that lane's rows.
        misses, repeats = np.unique(1 - counts / in_lane[lane_of], return_counts=True)
        fetched = read = 0.0
        for part, (block_rows, nbytes, cut) in parts.items():
            rows, pieces = _pieces(block_rows, lanes, cut)
            each = float(repeats @ (1 - misses ** (rows / pieces))) / len(in_lane)
            # A block that is used up within a batch has neighbouring rows.
            batches = rows / pieces * lanes / max(size * self._shares[part], 1e-9)
            each = min(each, 1 + batches * len(pairs) / len(in_lane))
            # A part with many epochs is small, and so stays in memory.
            weight = nbytes * min(1.0, self._epochs[part])
            fetched, read = fetched + weight * min(hosts, pieces * each), read + weight
        return fetched / read if read else 1.0


def _pieces(block_rows: np.ndarray, lanes: int, cut: int) -> tuple[float, float]:
    """The rows in a typical example's block, and the number of lanes that share that block."""
    length = int(block_rows.sum())
    rows = max(1.0, float(np.square(block_rows, dtype=float).sum()) / length / cut)
    # Where sizes have a common divisor, some lanes end just where a block does.
    is_even = cut == 1 and length % lanes == 0
    common = math.gcd(length // lanes, int(np.gcd.reduce(block_rows))) if is_even else 1
    return rows, min(1 + (lanes - 1) * (rows - common) / length, rows)
