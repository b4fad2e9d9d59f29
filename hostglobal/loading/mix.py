"""Several sources as one endless stream, interleaved evenly by weight."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal import arguments
from hostglobal.errors import ConfigError


class Mix:
    """Takes a source's place in a `Loader`, which then needs `epochs=None`.

    Each part has its own shuffle and epochs. Weights count examples and are equal by default.
    The order in which the parts are written does not matter, but their names do.
    """

    def __init__(
        self, sources: Mapping[str, Any], *, weights: Mapping[str, float] | None = None
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise ConfigError("a Mix needs a mapping from names to sources, with at least one.")
        for name, source in sources.items():
            if not isinstance(name, str):
                raise ConfigError(f"the parts of a Mix are named by strings, not by {name!r}.")
            if isinstance(source, Mix):
                raise ConfigError(f'part "{name}" is a Mix. List its parts in the outer one.')
        weights = dict.fromkeys(sources, 1) if weights is None else weights
        if not isinstance(weights, Mapping) or set(weights) != set(sources):
            raise ConfigError(
                f"weights must map each of {sorted(sources)} to a number, but is {weights!r}."
            )
        self._sources = {name: sources[name] for name in sorted(sources)}
        exact = [arguments.weight(f'the weight of "{n}"', weights[n]) for n in self._sources]
        scale = math.lcm(*(weight.denominator for weight in exact))
        whole = [int(weight * scale) for weight in exact]
        self._weights = [weight // math.gcd(*whole) for weight in whole]


def parts_of(mix: Mix) -> list[tuple[str, Any, int]]:
    """The name, source and weight of each part, by name. The weights are coprime integers."""
    return [(*part, weight) for part, weight in zip(mix._sources.items(), mix._weights)]


def interleave(positions: np.ndarray, weights: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """For each position of a mix, which part it takes from, and the position in that part.

    Of the first n examples, the first half of the parts gets its exact share of n, rounded, and
    so on within each half. So no count is ever further from its share than half an example for
    each halving. Saved states rely on this order.
    """
    if len(weights) == 1 or not positions.size:
        return np.zeros(len(positions), np.int64), positions
    half = len(weights) // 2
    share, total = sum(weights[:half]), sum(weights)
    fits = (int(positions.max()) + 2) * total < 1 << 63
    scaled = (positions if fits else positions.astype(object)) * share + total // 2
    before = (scaled // total).astype(np.int64)
    first = ((scaled + share) // total).astype(np.int64) > before
    parts, places = np.empty_like(positions), np.empty_like(positions)
    parts[first], places[first] = interleave(before[first], weights[:half])
    later, places[~first] = interleave((positions - before)[~first], weights[half:])
    parts[~first] = later + half
    return parts, places
