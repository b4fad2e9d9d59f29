"""The order of examples, and each example's random numbers.

Saved states rely on every value here, so none may change. That is why it is all plain integer
arithmetic, with no use of numpy's samplers.
"""

import hashlib
import math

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


def shuffled(positions: np.ndarray, length: int, key: int) -> np.ndarray:
    """The index at each position of a stream that permutes `length` records anew in each epoch."""
    epochs, places = np.divmod(positions, length)
    if length <= _SORTED_UP_TO:
        distinct, which = np.unique(epochs, return_inverse=True)
        counters = np.arange(1, length + 1, dtype=np.uint64) * _GOLDEN
        ranks = scramble(_epoch_keys(key, distinct)[:, None] + counters)
        order: np.ndarray = np.argsort(ranks, axis=1, kind="stable")[which, places]
        return order
    keys = _epoch_keys(key, epochs)
    indices = _feistel(places.astype(np.uint64), length, keys)
    # The network permutes slightly more than `length` values; step on from those past the end.
    while (outside := np.flatnonzero(indices >= length)).size:
        indices[outside] = _feistel(indices[outside], length, keys[outside])
    return indices.astype(np.int64)


def scramble(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser: a bijection in which each input bit affects every output bit."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def _epoch_keys(key: int, epochs: np.ndarray) -> np.ndarray:
    return scramble(np.uint64(key) + epochs.astype(np.uint64) * _GOLDEN)


def _feistel(values: np.ndarray, length: int, keys: np.ndarray) -> np.ndarray:
    """A keyed permutation of the smallest square that has at least `length` cells."""
    side = np.uint64(math.isqrt(length - 1) + 1)
    left = values // side
    right = values - left * side
    for _ in range(_ROUNDS):
        keys = keys + _GOLDEN
        left += ((scramble(right + keys) >> _HALF) * side) >> _HALF
        left, right = right, np.minimum(left, left - side)  # modulo side, by unsigned wrap-around
    result: np.ndarray = left * side + right
    return result
