"""`Blocks`: a shuffle that reads few blocks at a time. Saved states rely on this order."""

import dataclasses
import functools

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError
from hostglobal.base.permutations import epoch_keys, permute, scramble, unpermute

MOST_LANES = 1 << 30
_INSIDE = np.uint64(0xD1B54A32D192ED03)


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
            below = min(1 << lanes.bit_length() - 1, MOST_LANES // 2)
            raise ConfigError(
                f"lanes must be a power of two up to 2**30, such as {below} or {2 * below}, but is "
                f"{lanes}."
            )
        object.__setattr__(self, "lanes", lanes)
        if self.size is not None:
            object.__setattr__(self, "size", arguments.whole_number("size", self.size, least=1))


def turn_of(places: np.ndarray, lanes: int) -> np.ndarray:
    """Where in a batch the rows at these places of an epoch go: their lane, with its bits reversed.

    So any run of consecutive places spreads evenly, and a host keeps meeting the same lanes.
    """
    turns = np.zeros_like(places)
    for bit in range(lanes.bit_length() - 1):
        turns = turns << 1 | places >> bit & 1
    return turns


class Lanes:
    """The order of one source, whose blocks have so many `rows`."""

    def __init__(self, rows: np.ndarray, lanes: int, key: int) -> None:
        self._rows = rows
        self._starts = np.cumsum(rows) - rows
        self._lanes = lanes
        self._key = key
        self._piece, self._longer = divmod(int(rows.sum()), lanes)
        self._line = functools.lru_cache(maxsize=2)(self._lay_out)

    def __reduce__(self) -> tuple[object, ...]:
        return Lanes, (self._rows, self._lanes, self._key)

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An epoch's blocks in order, where each begins in the line, and the epoch's key."""
        count, key = (
            len(self._rows),
            epoch_keys(np.array([self._key], np.uint64), np.array([epoch])),
        )
        blocks = permute(np.arange(count), np.full(count, count), np.repeat(key, count))
        return blocks, np.cumsum(self._rows[blocks]) - self._rows[blocks], key

    def indices(self, epoch: int, places: np.ndarray) -> np.ndarray:
        order, begins, key = self._line(epoch)
        items, lanes = np.divmod(places, self._lanes)
        in_line = lanes * self._piece + np.minimum(lanes, self._longer) + items
        turns = begins.searchsorted(in_line, side="right") - 1
        blocks = order[turns]
        found: np.ndarray = self._starts[blocks] + permute(
            in_line - begins[turns], self._rows[blocks], _block_keys(key, blocks)
        )
        return found

    def places(self, epoch: int, indices: np.ndarray) -> np.ndarray:
        """The inverse of `indices`."""
        order, begins, key = self._line(epoch)
        blocks = self._starts.searchsorted(indices, side="right") - 1
        in_line = begins[np.argsort(order)[blocks]] + unpermute(
            indices - self._starts[blocks], self._rows[blocks], _block_keys(key, blocks)
        )
        in_longer = self._longer * (self._piece + 1)  # the first lanes have one more example
        lanes = np.where(
            in_line < in_longer,
            in_line // (self._piece + 1),
            (in_line - self._longer) // max(self._piece, 1),
        )
        items = in_line - lanes * self._piece - np.minimum(lanes, self._longer)
        found: np.ndarray = items * self._lanes + lanes
        return found


def _block_keys(epoch_key: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    return scramble(epoch_key ^ (blocks.astype(np.uint64) + np.uint64(1)) * _INSIDE)
