"""Several sources as one endless stream, interleaved evenly by weight."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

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
        self._parts = [
            (name, sources[name], arguments.weight(f'the weight of "{name}"', weights[name]))
            for name in sorted(sources)
        ]


def parts_of(source: Any) -> list[tuple[str | None, Any, Fraction]]:
    """The name, source and weight of each part, by name. A bare source is one with no name."""
    return list(source._parts) if isinstance(source, Mix) else [(None, source, Fraction(1))]
