"""Where the example at each position of a stream lies.

`Stages` says which part a position takes from, and that part's count. Here the count is divided
into an epoch and a place, and the epoch's shuffle takes the place to an index. `Order` shuffles all
of a part's examples, or none, and `BlockOrder` shuffles by blocks. Saved states rely on both.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from hostglobal.base.grouping import rows_by_value
from hostglobal.base.permutations import epoch_keys, permute, unpermute
from hostglobal.loader.order.blocks import Lanes, turn_of
from hostglobal.loader.order.mix import Stages

_INVERTED_AT_ONCE = 4096  # epochs; a short source's permutation is made whole for each
_MOST_STEPS = 1024  # that are located at once
_MOST_SORTED_ROWS = 1 << 16  # in those steps, under `Blocks`


class Located(NamedTuple):
    """Some positions, and the example that the stream has at each."""

    positions: np.ndarray
    parts: np.ndarray
    epochs: np.ndarray
    indices: np.ndarray

    def select(self, rows: Any) -> "Located":
        """Some of them, chosen as the rows of an array are."""
        return Located(
            self.positions[rows], self.parts[rows], self.epochs[rows], self.indices[rows]
        )


class FirstEpochs(NamedTuple):
    """Where each part's epochs begin, in a run whose data has changed."""

    counts: np.ndarray  # the examples that each part had given before its first epoch
    numbers: np.ndarray  # of those epochs


class OwnOrder(Protocol):
    """The order of a part that has no length to divide its counts by, which is a `Rolling`."""

    def locate(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The epoch and the index of the example at each count."""


class Order:
    """A stream in which each epoch of each part is one permutation of its examples.

    Args:
      lengths: The number of examples in each part.
      keys: What picks each part's shuffles, or None for no shuffle.
      stages: How the parts take turns. By default they have equal weights.
      first_epochs: By default, each part begins with epoch 0, at a count of 0.

    Attributes:
      own_orders: By its number, the order of each part that has one of its own.
    """

    own_orders: Mapping[int, OwnOrder] = {}

    def __init__(
        self,
        lengths: Sequence[int],
        keys: Sequence[int] | None,
        stages: Stages | None = None,
        first_epochs: FirstEpochs | None = None,
    ) -> None:
        self._lengths = np.array(lengths, np.int64)
        self._keys = None if keys is None else np.array(keys, np.uint64)
        if stages is None:
            equal_weights = dict.fromkeys(range(len(lengths)), 1)
            stages = Stages(len(lengths), {0: equal_weights})
        self._stages = stages
        if first_epochs is None:
            zeros = np.zeros(len(lengths), np.int64)
            first_epochs = FirstEpochs(counts=zeros, numbers=zeros)
        self._first_epochs = first_epochs

    def with_stages(self, stages: Stages) -> Self:
        """The same parts, taking other turns."""
        order = copy.copy(self)
        order._stages = stages
        return order

    def _places(self, parts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The epoch that each of these counts is in, and its place there."""
        first = self._first_epochs
        epochs, places = np.divmod(counts - first.counts[parts], self._lengths[parts])
        return epochs + first.numbers[parts], places

    def locate(self, positions: np.ndarray) -> Located:
        """The example at each of these positions."""
        parts, counts = self._stages.locate(positions)
        epochs, places = self._places(parts, counts)
        if not self.own_orders:
            return Located(positions, parts, epochs, self._indices(parts, epochs, places))

        indices = np.empty_like(places)
        for part, rows in rows_by_value(parts):
            if part in self.own_orders:
                epochs[rows], indices[rows] = self.own_orders[part].locate(counts[rows])
            else:
                indices[rows] = self._indices(parts[rows], epochs[rows], places[rows])
        return Located(positions, parts, epochs, indices)

    def _indices(self, parts: np.ndarray, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        """What each epoch's shuffle has at these places, which it may overwrite."""
        if self._keys is None:
            return places
        return permute(places, self._lengths[parts], epoch_keys(self._keys[parts], epochs))

    def find(self, part: int, indices: np.ndarray, stop: int) -> np.ndarray:
        """The positions before `stop` that have one of these distinct indices of a part."""
        length = int(self._lengths[part])
        given_before = int(self._first_epochs.counts[part])
        first_epoch = int(self._first_epochs.numbers[part])

        # The counts to search. Here counts and epochs both start from the part's first epoch.
        low = int(self._stages.counts(0)[part]) - given_before
        high = int(self._stages.counts(stop)[part]) - given_before
        epochs_begun = -(-high // length)

        # Each index comes once in every epoch, and undoing that epoch's shuffle says where.
        matching_counts = [np.zeros(0, np.int64)]
        for first in range(low // length, epochs_begun, _INVERTED_AT_ONCE):
            chunk = np.arange(first, min(first + _INVERTED_AT_ONCE, epochs_begun))
            epochs = np.repeat(chunk, len(indices))
            places = self._places_of(part, first_epoch + epochs, np.tile(indices, len(chunk)))
            counts = epochs * length + places
            matching_counts.append(counts[(low <= counts) & (counts < high)])
        return self._stages.positions(part, given_before + np.concatenate(matching_counts))

    def times_given(
        self, part: int, indices: np.ndarray, ranges: Sequence[tuple[int, int]]
    ) -> np.ndarray:
        """How often a part gives each of some indices, within these ranges of its counts."""
        length = int(self._lengths[part])
        given_before = int(self._first_epochs.counts[part])
        first_epoch = int(self._first_epochs.numbers[part])

        # Before any count, an index has come once in each whole epoch, and once more if its place
        # in the last epoch is earlier. A range has the difference between its two ends.
        times = np.zeros(len(indices), np.int64)
        latest_places = (-1, times)
        for start, stop in ranges:
            for count, sign in ((start, -1), (stop, 1)):
                epoch, place = divmod(count - given_before, length)
                times += sign * epoch
                if not place:
                    continue
                if latest_places[0] != epoch:
                    epochs = np.full(len(indices), first_epoch + epoch)
                    latest_places = (epoch, self._places_of(part, epochs, indices))
                times += sign * (latest_places[1] < place)
        return times

    def _places_of(self, part: int, epochs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Where in its epoch each index is."""
        if self._keys is None:
            return indices
        parts = np.full(len(indices), part)
        return unpermute(indices, self._lengths[parts], epoch_keys(self._keys[parts], epochs))

    # A batch has consecutive positions. Here they fill its rows in order, but not in `BlockOrder`.

    def positions_of(self, starts: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
        """The positions in some `rows` of several batches, with the shape (batches, rows).

        Each batch has `size` positions, from one of `starts`.
        """
        positions: np.ndarray = starts[:, None] + rows
        return positions

    def most_steps(self, size: int) -> int:
        """How many batches of this size are worth locating at once."""
        return _MOST_STEPS


class BlockOrder(Order):
    """A stream that is shuffled by blocks, as blocks.py describes.

    `blocks` has, for each part, the number of examples in each of its blocks.
    """

    def __init__(
        self,
        blocks: Sequence[np.ndarray],
        keys: Sequence[int],
        lanes: int,
        stages: Stages | None = None,
        first_epochs: FirstEpochs | None = None,
    ) -> None:
        lengths = [int(block_rows.sum()) for block_rows in blocks]
        super().__init__(lengths, keys=None, stages=stages, first_epochs=first_epochs)
        self._lanes = lanes
        self._part_orders = [Lanes(block_rows, lanes, key) for block_rows, key in zip(blocks, keys)]

    def _indices(self, parts: np.ndarray, epochs: np.ndarray, places: np.ndarray) -> np.ndarray:
        indices = places  # each place is read once, and then overwritten with its index
        for part, part_rows in rows_by_value(parts):
            for epoch, epoch_rows in rows_by_value(epochs[part_rows]):
                rows = part_rows[epoch_rows]
                indices[rows] = self._part_orders[part].indices(epoch, places[rows])
        return indices

    def _places_of(self, part: int, epochs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        places = np.empty_like(indices)
        for epoch, rows in rows_by_value(epochs):
            places[rows] = self._part_orders[part].places(epoch, indices[rows])
        return places

    def positions_of(self, starts: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
        # Each batch is sorted by its lanes' turns, so that a lane's examples have neighbouring
        # rows, and so one host. With 2 lanes, positions 0 to 3 fill the rows as 0, 2, 1, 3.
        # A `Rolling` has one endless epoch here, so that no wave is needed to sort a batch. Within
        # a wave, that only renumbers the lanes.
        batches = starts[:, None] + np.arange(size)
        _, places = self._places(*self._stages.locate(batches.ravel()))
        turns = turn_of(places, self._lanes).reshape(batches.shape)
        offsets = np.argsort(turns, kind="stable")
        positions: np.ndarray = starts[:, None] + offsets[:, rows]
        return positions

    def most_steps(self, size: int) -> int:
        # Every host sorts the whole of each batch, and not just its own rows.
        return min(_MOST_STEPS, _MOST_SORTED_ROWS // size)
