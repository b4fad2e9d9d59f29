"""The order of examples, and each example's random numbers.

A shuffle is a permutation that is computed for any place on its own, so no host stores it, and a
run can resume anywhere at once. A key picks the permutation. A short one sorts hashes of its
indices. A long one is a Feistel network on the smallest square that holds the indices, which is
applied again to any result that falls past the end (*cycle walking*).

Saved states rely on every value here, so none may change. That is why it is all plain integer
arithmetic, with no use of numpy's samplers.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

LONGEST = 1 << 60  # so that the square around a permutation fits 64 bits
_SORTED_UP_TO = 1024  # a Feistel network on so few values is measurably biased
_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's step: 2**64 over the golden ratio
_HALF = np.uint64(32)  # of a word's bits


def derive_key(seed: int, purpose: str) -> int:
    """64 bits that are unrelated to those of any other seed or purpose."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little")


def example_rng(key: int, position: int) -> np.random.Generator:
    """The generator of the example at a position. Philox gives each key a stream of its own.

    Its bits must never change, or a resumed run would get other batches. numpy may still change how
    a method such as `normal` uses them. It has no seed sequence, and so cannot `spawn`.
    """
    return np.random.Generator(np.random.Philox(key=np.array([key, position], np.uint64)))


def example_rngs(key: int, positions: Iterable[int]) -> Iterator[np.random.Generator]:
    """The `example_rng` of each position, ten times as fast.

    Making a generator is slow, and setting one's state is not. So the same one is set anew and
    given again, unless its reference counts show that someone has kept it.
    """
    key_words = [key, 0]
    fresh_state: Any = {
        "bit_generator": "Philox",
        "state": {"counter": [0, 0, 0, 0], "key": key_words},
        "buffer": [0, 0, 0, 0],
        "buffer_pos": 4,
        "has_uint32": 0,
        "uinteger": 0,
    }
    rng = example_rng(key, 0)
    bits = rng.bit_generator
    our_references = sys.getrefcount(rng) + sys.getrefcount(bits)
    for position in positions:
        if sys.getrefcount(rng) + sys.getrefcount(bits) != our_references:
            rng = example_rng(key, 0)
            bits = rng.bit_generator
        key_words[1] = position
        bits.state = fresh_state
        yield rng


def epoch_keys(keys: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    """An unrelated key for each epoch, so that every epoch has another order."""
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
    """`permute` or its inverse. Each row has its own place, length and key."""
    lengths = lengths.astype(np.uint64)
    network = _feistel_backwards if backwards else _feistel
    is_short = lengths <= _SORTED_UP_TO
    if not is_short.any():
        return _walk(places, lengths, keys, network)

    indices = np.empty(len(places), np.int64)
    is_long = ~is_short
    indices[is_long] = _walk(places[is_long], lengths[is_long], keys[is_long], network)

    # Each short permutation is made whole, once for all the rows that share its length and key.
    for length in np.unique(lengths[is_short]).tolist():
        rows = np.flatnonzero(lengths == length)
        distinct_keys, key_of_row = np.unique(keys[rows], return_inverse=True)
        steps = np.arange(1, length + 1, dtype=np.uint64) * _GOLDEN
        ranks = scramble(distinct_keys[:, None] + steps)
        # No two ranks of a permutation are equal, so every way of sorting gives one order.
        orders = np.argsort(ranks, axis=1)
        if backwards:
            orders = np.argsort(orders, axis=1)  # sorting a permutation gives its inverse
        indices[rows] = orders[key_of_row, places[rows]]
    return indices


def scramble(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser: a bijection in which each input bit affects every output bit."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def _walk(
    places: np.ndarray, lengths: np.ndarray, keys: np.ndarray, network: Callable[..., np.ndarray]
) -> np.ndarray:
    """Permutes `range(length)` with a network that permutes a square of a few more cells."""
    # The side of the smallest square with so many cells. A float's root is within one of it.
    sides = np.sqrt(lengths).astype(np.uint64) - np.uint64(1)
    for _ in range(3):
        is_too_small = sides * sides < lengths
        sides += is_too_small

    indices = network(places.astype(np.uint64), sides, keys)
    # The network permutes slightly more than `length` values; step on from those past the end.
    outside = np.flatnonzero(indices >= lengths)
    while outside.size:
        indices[outside] = network(indices[outside], sides[outside], keys[outside])
        outside = np.flatnonzero(indices >= lengths)
    return indices.astype(np.int64)


def _feistel(values: np.ndarray, side: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """A keyed permutation of the cells of a square.

    Each round shifts one coordinate by a hash of the other, and swaps the two. That can be undone
    whatever the hash is, which makes it a permutation.
    """
    left = values // side
    right = values - left * side
    for _ in range(_ROUNDS):
        keys = keys + _GOLDEN
        # The hash's upper half, as a fraction of `side`: quicker than a division.
        left += ((scramble(right + keys) >> _HALF) * side) >> _HALF
        shifted = np.minimum(left, left - side)  # modulo side, by unsigned wrap-around
        left = right
        right = shifted
    result: np.ndarray = left * side + right
    return result


def _feistel_backwards(values: np.ndarray, side: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """The inverse of `_feistel`: it undoes the rounds from last to first."""
    left, right = np.divmod(values, side)
    for step in np.arange(_ROUNDS, 0, -1, dtype=np.uint64) * _GOLDEN:
        added = ((scramble(left + keys + step) >> _HALF) * side) >> _HALF
        unshifted = (right + side - added) % side
        right = left
        left = unshifted
    result: np.ndarray = left * side + right
    return result
