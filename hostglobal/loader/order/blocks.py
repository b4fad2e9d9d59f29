"""`Blocks`: a shuffle that reads few blocks at a time. Saved states rely on this order.

Each epoch shuffles the blocks, and the examples within each block, and lays them end to end in a
*line*. The line is cut into lanes of equal length, and the epoch takes one example from each lane
in turn. With 2 lanes, and blocks A to D of 2 examples each:

    line     C1 C0 A0 A1 | D0 D1 B1 B0
    epoch    C1 D0 C0 D1 A0 B1 A1 B0

So only one block of each lane is in use at a time. A batch's rows are then sorted by lane
(`turn_of`), so that each lane's examples go to one host, which alone fetches that lane's blocks.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError
from hostglobal.base.permutations import epoch_keys, permute, scramble, unpermute

MOST_LANES = 1 << 30
_BLOCK_KEY_STEP = np.uint64(0xD1B54A32D192ED03)  # odd, so no two blocks get the same key


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A loader's `shuffle` for data that is read a block at a time, such as Parquet.

    Each block is then fetched about once an epoch, by one host.

    Args:
      lanes: How many blocks a batch draws on, as a power of two. Choose four times the largest
        number of hosts that the run may have.
      size: The examples in a block, for a source that has no blocks of its own.

    Raises:
      ConfigError: An argument is invalid.

    Example:
      >>> shuffle = hg.Blocks(lanes=256)
    """

    lanes: int
    size: int | None = None

    def __post_init__(self) -> None:
        lanes = arguments.whole_number("lanes", self.lanes, least=1)
        if lanes.bit_count() != 1 or lanes > MOST_LANES:
            power_below = 1 << (lanes.bit_length() - 1)
            below = min(power_below, MOST_LANES // 2)
            raise ConfigError(
                f"lanes must be a power of two up to 2**30, such as {below} or {2 * below}, but is "
                f"{lanes}."
            )
        object.__setattr__(self, "lanes", lanes)
        if self.size is not None:
            object.__setattr__(self, "size", arguments.whole_number("size", self.size, least=1))


def turn_of(places: np.ndarray, lanes: int) -> np.ndarray:
    """The key by which examples at these places are sorted into a batch's rows.

    It is their lane, with its bits reversed: of 4 lanes, 0, 1, 2 and 3 have the turns 0, 2, 1 and
    3. So any run of consecutive places spreads evenly over the turns, even one that is shorter than
    the number of lanes, and a host keeps meeting the same lanes.
    """
    turns = np.zeros_like(places)
    for bit in range(lanes.bit_length() - 1):
        turns = (turns << 1) | ((places >> bit) & 1)
    return turns


class _Line(NamedTuple):
    """One epoch's blocks, end to end."""

    blocks: np.ndarray  # their numbers, in the line's order
    starts: np.ndarray  # where in the line each of those begins
    key: np.ndarray  # the epoch's


class Lanes:
    """The order of one part under `Blocks`.

    Args:
      block_rows: The number of examples in each of its blocks.
      lanes: How many lanes there are.
      key: Picks the shuffle.
    """

    def __init__(self, block_rows: np.ndarray, lanes: int, key: int) -> None:
        self._block_rows = block_rows
        self._block_starts = np.cumsum(block_rows) - block_rows
        self._lanes = lanes
        self._key = key
        # If the examples do not divide evenly, the first lanes each have one more.
        self._lane_length, self._long_lanes = divmod(int(block_rows.sum()), lanes)
        # Two are kept, since a batch may cross from one epoch into the next.
        self._line = functools.lru_cache(maxsize=2)(self._lay_out)

    def __reduce__(self) -> tuple[object, ...]:
        # The cache of lines cannot be pickled.
        return Lanes, (self._block_rows, self._lanes, self._key)

    def _lay_out(self, epoch: int) -> _Line:
        block_count = len(self._block_rows)
        key = epoch_keys(np.array([self._key], np.uint64), np.array([epoch]))
        blocks = permute(
            places=np.arange(block_count),
            lengths=np.full(block_count, block_count),
            keys=np.repeat(key, block_count),
        )
        rows = self._block_rows[blocks]
        return _Line(blocks, np.cumsum(rows) - rows, key)

    def indices(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """The index of the example at each of these places of an epoch."""
        line = self._line(epoch)
        in_lane, lanes = np.divmod(places, self._lanes)
        lane_starts = lanes * self._lane_length + np.minimum(lanes, self._long_lanes)
        in_line = lane_starts + in_lane

        slots = line.starts.searchsorted(in_line, side="right") - 1
        blocks = line.blocks[slots]
        in_block = permute(
            in_line - line.starts[slots], self._block_rows[blocks], _block_keys(line.key, blocks)
        )
        indices: np.ndarray = self._block_starts[blocks] + in_block
        return indices

    def places(self, epoch: int, indices: np.ndarray) -> np.ndarray:
        """The place that each of these indices has in an epoch: the inverse of `indices`."""
        line = self._line(epoch)
        blocks = self._block_starts.searchsorted(indices, side="right") - 1
        in_block = indices - self._block_starts[blocks]
        slots = np.argsort(line.blocks)[blocks]
        in_line = line.starts[slots] + unpermute(
            in_block, self._block_rows[blocks], _block_keys(line.key, blocks)
        )

        end_of_long_lanes = self._long_lanes * (self._lane_length + 1)
        lanes = np.where(
            in_line < end_of_long_lanes,
            in_line // (self._lane_length + 1),
            (in_line - self._long_lanes) // max(self._lane_length, 1),
        )
        lane_starts = lanes * self._lane_length + np.minimum(lanes, self._long_lanes)
        places: np.ndarray = (in_line - lane_starts) * self._lanes + lanes
        return places


def _block_keys(epoch_key: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """The key of the shuffle within each of these blocks."""
    steps = (blocks.astype(np.uint64) + np.uint64(1)) * _BLOCK_KEY_STEP
    return scramble(epoch_key ^ steps)
