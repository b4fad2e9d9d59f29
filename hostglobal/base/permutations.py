"""The order of examples, and each example's random numbers.

Saved states rely on every value here, so none may change. That is why it is all plain integer
arithmetic, with no use of numpy's samplers.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

LONGEST = 1 << 60
_SORTED_UP_TO = 1024  # a Feistel network on so few values is measurably biased
_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def derive_key(seed: int, purpose: str) -> int:
    """64 bits that are unrelated to those of any other seed or purpose."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little")


def example_rng(key: int, position: int) -> np.random.Generator:
    return np.random.Generator(np.random.Philox(key=np.array([key, position], np.uint64)))


def example_rngs(key: int, positions: Iterable[int]) -> Iterator[np.random.Generator]:
    """As `example_rng`, ten times as fast: one that nobody has kept is set anew and given again."""
    words, zeros = [key, 0], [0] * 4
    state: Any = {"bit_generator": "Philox", "state": {"counter": zeros, "key": words}}
    state |= {"buffer": zeros, "buffer_pos": 4, "has_uint32": 0, "uinteger": 0}
    rng = example_rng(key, 0)
    bits = rng.bit_generator
    unkept = sys.getrefcount(rng) + sys.getrefcount(bits)
    for words[1] in positions:
        if sys.getrefcount(rng) + sys.getrefcount(bits) != unkept:
            rng = example_rng(key, 0)
            bits = rng.bit_generator
        bits.state = state
        yield rng


def epoch_keys(keys: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    return scramble(keys + epochs.astype(np.uint64) * _GOLDEN)


def permute(places: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """What lies at each place, in the permutation of that length which that key picks."""
    return _permute(places, lengths, keys, backwards=False)


def unpermute(indices: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The place of each index: the inverse of `permute`."""
    return _permute(indices, lengths, keys, backwards=True)


def _permute(
    places: np.ndarray, lengths: np.ndarray, keys: np.ndarray, *, backwards: bool
) -> np.ndarray:
    lengths, network = lengths.astype(np.uint64), _feistel_backwards if backwards else _feistel
    is_short = lengths <= _SORTED_UP_TO
    if not is_short.any():
        return _walk(places, lengths, keys, network)
    indices, long = np.empty(len(places), np.int64), ~is_short
    indices[long] = _walk(places[long], lengths[long], keys[long], network)
    for length in np.unique(lengths[is_short]).tolist():
        rows = np.flatnonzero(lengths == length)
        distinct, which = np.unique(keys[rows], return_inverse=True)
        ranks = scramble(distinct[:, None] + np.arange(1, length + 1, dtype=np.uint64) * _GOLDEN)
        # No two ranks of a permutation are equal, so every way of sorting gives one order.
        orders = np.argsort(ranks, axis=1)
        indices[rows] = (np.argsort(orders, axis=1) if backwards else orders)[which, places[rows]]
    return indices


def scramble(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser: a bijection in which each input bit affects every output bit."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def _walk(
    places: np.ndarray, lengths: np.ndarray, keys: np.ndarray, network: Callable[..., np.ndarray]
) -> np.ndarray:
    # The side of the smallest square with so many cells. A float's root is within one of it.
    sides = np.sqrt(lengths).astype(np.uint64) - np.uint64(1)
    for _ in range(3):
        sides += sides * sides < lengths
    indices = network(places.astype(np.uint64), sides, keys)
    # The network permutes slightly more than `length` values; step on from those past the end.
    while (outside := np.flatnonzero(indices >= lengths)).size:
        indices[outside] = network(indices[outside], sides[outside], keys[outside])
    return indices.astype(np.int64)


def _feistel(values: np.ndarray, side: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """A keyed permutation of the cells of a square."""
    left = values // side
    right = values - left * side
    for _ in range(_ROUNDS):
        keys = keys + _GOLDEN
        left += ((scramble(right + keys) >> _HALF) * side) >> _HALF
        left, right = right, np.minimum(left, left - side)  # modulo side, by unsigned wrap-around
    result: np.ndarray = left * side + right
    return result


def _feistel_backwards(values: np.ndarray, side: np.ndarray, keys: np.ndarray) -> np.ndarray:
    left, right = np.divmod(values, side)
    for step in np.arange(_ROUNDS, 0, -1, dtype=np.uint64) * _GOLDEN:
        added = ((scramble(left + keys + step) >> _HALF) * side) >> _HALF
        left, right = (right + side - added) % side, left
    result: np.ndarray = left * side + right
    return result
