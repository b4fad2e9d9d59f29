"""Where the example at each position of a stream lies.

A *position* counts examples from the start of the stream, over all epochs and parts of a mix.
An *index* is where an example lies in its part's source, and an *epoch* is that part's own.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from hostglobal.order.mix import Interleaving
from hostglobal.order.shuffle import Shuffles


class Located(NamedTuple):
    positions: np.ndarray
    parts: np.ndarray
    epochs: np.ndarray
    indices: np.ndarray

    def select(self, rows: Any) -> "Located":
        return Located(
            self.positions[rows], self.parts[rows], self.epochs[rows], self.indices[rows]
        )


class Order:
    """Each part has a length and a weight, and a key if the stream is shuffled."""

    def __init__(
        self, lengths: Sequence[int], weights: Sequence[Fraction], keys: Sequence[int] | None
    ) -> None:
        self._lengths = np.array(lengths, np.int64)
        self._interleaving = Interleaving(weights)
        self._shuffles = None if keys is None else Shuffles(lengths, keys)

    def locate(self, positions: np.ndarray) -> Located:
        parts, places = self._interleaving.locate(positions)
        epochs, indices = np.divmod(places, self._lengths[parts])
        if self._shuffles is not None:
            indices = self._shuffles.indices(parts, epochs, indices)
        return Located(positions, parts, epochs, indices)
