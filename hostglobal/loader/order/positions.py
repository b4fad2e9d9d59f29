"""Where the example at each position of a stream lies.

A *position* counts examples from the start of the stream, over all epochs and parts of a mix.
An *index* is where an example lies in its part's source, and an *epoch* is that part's own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.grouping import rows_by_value
from hostglobal.base.permutations import epoch_keys, permute, unpermute
from hostglobal.loader.order.blocks import Lanes, turn_of
from hostglobal.loader.order.mix import Stages

_INVERTED_AT_ONCE = 4096  # epochs; a short source's permutation is made whole for each


class Located(NamedTuple):
    positions: np.ndarray
    parts: np.ndarray
    epochs: np.ndarray
    indices: np.ndarray

    def select(self, rows: Any) -> "Located":
        return Located(
            self.positions[rows], self.parts[rows], self.epochs[rows], self.indices[rows]
        )


class FirstEpochs(NamedTuple):
    """Where each part's epochs begin, in a run whose data has changed."""

    counts: np.ndarray  # the examples that each part had given before its first epoch
    numbers: np.ndarray  # of those epochs


class Order:
    """Each part has a length, and a key if the stream is shuffled."""

    def __init__(
        self,
        lengths: Sequence[int],
        keys: Sequence[int] | None,
        stages: Stages | None = None,
        first_epochs: FirstEpochs | None = None,
    ) -> None:
        self._lengths = np.array(lengths, np.int64)
        self._stages = stages or Stages(len(lengths), {0: dict.fromkeys(range(len(lengths)), 1)})
        self._keys = None if keys is None else np.array(keys, np.uint64)
        zeros = np.zeros(len(lengths), np.int64)
        self._first_epochs = first_epochs or FirstEpochs(zeros, zeros)

    def _places(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each position's part, that part's epoch, and the place in it."""
        parts, counts = self._stages.locate(positions)
        first = self._first_epochs
        epochs, places = np.divmod(counts - first.counts[parts], self._lengths[parts])
        return parts, epochs + first.numbers[parts], places

    def locate(self, positions: np.ndarray) -> Located:
        parts, epochs, places = self._places(positions)
        if self._keys is not None:
            places = permute(places, self._lengths[parts], epoch_keys(self._keys[parts], epochs))
        return Located(positions, parts, epochs, places)

    def find(self, part: int, indices: np.ndarray, stop: int) -> np.ndarray:
        """The positions before `stop` that have one of these distinct indices of a part."""
        length = int(self._lengths[part])
        given_before = int(self._first_epochs.counts[part])
        first_epoch = int(self._first_epochs.numbers[part])

        # The range of the part's examples to search, counted from the start of its first epoch.
        low = int(self._stages.counts(0)[part]) - given_before
        high = int(self._stages.counts(stop)[part]) - given_before
        epochs_begun = -(-high // length)

        found = [np.zeros(0, np.int64)]
        for first in range(low // length, epochs_begun, _INVERTED_AT_ONCE):
            chunk = np.arange(first, min(first + _INVERTED_AT_ONCE, epochs_begun))
            epochs = np.repeat(chunk, len(indices))
            places = self._places_of(part, first_epoch + epochs, np.tile(indices, len(chunk)))
            counts = epochs * length + places
            found.append(counts[(low <= counts) & (counts < high)])
        return self._stages.positions(part, given_before + np.concatenate(found))

    def _places_of(self, part: int, epochs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Where in its epoch each index is."""
        if self._keys is None:
            return indices
        parts = np.full(len(indices), part)
        return unpermute(indices, self._lengths[parts], epoch_keys(self._keys[parts], epochs))

    def rows_of(self, start: int, size: int, positions: np.ndarray) -> np.ndarray:
        """The row that has each of these positions, in the batch of `size` from `start`."""
        rows: np.ndarray = positions - start
        return rows

    def most_steps(self, size: int) -> int:
        """How many batches of this size are worth locating at once."""
        return 1024

    def positions_of(self, starts: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
        """The positions in these `rows` of each batch, which has `size` from one of `starts`."""
        positions: np.ndarray = starts[:, None] + rows
        return positions


class BlockOrder(Order):
    """Under `Blocks`: each part has the numbers of rows in its blocks."""

    def __init__(
        self,
        blocks: Sequence[np.ndarray],
        keys: Sequence[int],
        lanes: int,
        stages: Stages | None = None,
        first_epochs: FirstEpochs | None = None,
    ) -> None:
        super().__init__([int(rows.sum()) for rows in blocks], None, stages, first_epochs)
        self._lanes = lanes
        self._orders = [Lanes(rows, lanes, key) for rows, key in zip(blocks, keys)]

    def locate(self, positions: np.ndarray) -> Located:
        parts, epochs, places = self._places(positions)
        for part, own in rows_by_value(parts):
            for epoch, rows in rows_by_value(epochs[own]):
                places[own[rows]] = self._orders[part].indices(epoch, places[own[rows]])
        return Located(positions, parts, epochs, places)

    def _places_of(self, part: int, epochs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        places = np.empty_like(indices)
        for epoch, rows in rows_by_value(epochs):
            places[rows] = self._orders[part].places(epoch, indices[rows])
        return places

    def rows_of(self, start: int, size: int, positions: np.ndarray) -> np.ndarray:
        in_rows = self.positions_of(np.array([start]), size, np.arange(size))[0]
        rows: np.ndarray = np.argsort(in_rows)[positions - start]
        return rows

    def most_steps(self, size: int) -> int:
        return min(1024, (1 << 16) // size)  # every host sorts the whole of each

    def positions_of(self, starts: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
        whole = starts[:, None] + np.arange(size)
        turns = turn_of(self._places(whole.ravel())[2], self._lanes).reshape(whole.shape)
        positions: np.ndarray = starts[:, None] + np.argsort(turns, kind="stable")[:, rows]
        return positions
