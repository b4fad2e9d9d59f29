"""The loader's stream, restated in plain Python for sources of up to 1,024 examples."""

import functools
import hashlib
import math
from fractions import Fraction

import numpy as np

WORD = (1 << 64) - 1
GOLDEN = 0x9E3779B97F4A7C15


def key(seed, purpose):
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little")


def scramble(x):
    x &= WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & WORD
    return x ^ x >> 31


@functools.lru_cache(maxsize=256)
def permutation(seed, name, length, epoch):
    start = scramble(key(seed, "order" if name is None else f"order/{name}") + epoch * GOLDEN)
    return sorted(range(length), key=lambda i: scramble(start + (i + 1) * GOLDEN))


def part_at(position, weights):
    """Which part of a mix a position takes from, and how many that part has given before."""
    if len(weights) == 1:
        return 0, position
    half = len(weights) // 2
    share = Fraction(sum(weights[:half])) / sum(weights)
    before = math.floor(position * share + Fraction(1, 2))
    after = math.floor((position + 1) * share + Fraction(1, 2))
    if after > before:
        return part_at(before, weights[:half])
    part, place = part_at(position - before, weights[half:])
    return half + part, place


def locate(position, parts, seed, shuffle):
    """The part and index at a position. Each of `parts` is a name, a length and a weight."""
    part, place = part_at(position, [weight for _, _, weight in parts])
    name, length, _ = parts[part]
    epoch, index = divmod(place, length)
    if shuffle:
        index = permutation(seed, name, length, epoch)[index]
    return part, index


def generator(seed, position):
    words = np.array([key(seed, "transform"), position], np.uint64)
    return np.random.Generator(np.random.Philox(key=words))
