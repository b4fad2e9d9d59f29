"""Several sources as one endless stream, interleaved evenly by weight."""

import functools
import logging
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from hostglobal import arguments
from hostglobal.errors import ConfigError, printable, suggest
from hostglobal.order.mix import Stages
from hostglobal.order.schedule import stages_of

logger = logging.getLogger("hostglobal")

Weights = dict[str, Fraction]  # of the parts that do not rest, by name; the largest is 1


class Mix:
    """Takes a source's place in a `Loader`, which then needs `epochs=None`.

    Each part has its own shuffle and epochs. Weights count examples and are equal by default. They
    may be a schedule: a mapping from positions, starting with 0, to the weights from there on. A
    part with weight 0 rests, as does one that a stage leaves out.

    The order in which the parts are written does not matter, but their names do.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        *,
        weights: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise ConfigError("a Mix needs a mapping from names to sources, with at least one.")
        for name, source in sources.items():
            if not isinstance(name, str):
                raise ConfigError(f"the parts of a Mix are named by strings, not by {name!r}.")
            if isinstance(source, Mix):
                raise ConfigError(f'part "{name}" is a Mix. List its parts in the outer one.')
        self._sources = {name: sources[name] for name in sorted(sources)}
        self._weights = weight_schedule(sources, weights)
        if idle := sorted(set(sources).difference(*self._weights.values())):
            logger.warning("No stage of the mix reads %s.", printable(f"{idle!s:.200}"))


def weight_schedule(names: Collection[str], given: Any) -> dict[int, Weights]:
    given = dict.fromkeys(names, 1) if given is None else given
    if isinstance(given, Mapping) and any(isinstance(each, Mapping) for each in given.values()):
        return stages_of("weights", given, functools.partial(_stage, names))
    if not isinstance(given, Mapping) or set(given) != set(names):
        raise ConfigError(
            f"weights must map each of {sorted(names)} to a number, which is 0 for a part that "
            f"rests, but is {given!r}."
        )
    return {0: _stage(names, 0, given)}


def _stage(names: Collection[str], start: int, given: Any) -> Weights:
    where = f" at position {start}" * (start > 0)
    if not isinstance(given, Mapping):
        raise ConfigError(f"the weights{where} must map names to numbers, but are {given!r}.")
    for name in given:
        if name not in names:
            raise ConfigError(f"the weights{where} name no part {name!r}. {suggest(name, names)}")
    exact = {n: arguments.weight(f'the weight of "{n}"{where}', given[n]) for n in sorted(given)}
    if not (largest := max(exact.values(), default=0)):
        raise ConfigError(f"every part rests{where}. Give at least one a positive weight.")
    return {name: weight / largest for name, weight in exact.items() if weight}


def parts_of(source: Any) -> list[tuple[str | None, Any]]:
    """The name and source of each part, by name. A bare source is one with no name."""
    return list(source._sources.items()) if isinstance(source, Mix) else [(None, source)]


def weights_of(source: Any) -> dict[int, Weights] | None:
    """None for a bare source."""
    return source._weights if isinstance(source, Mix) else None


def stages_for(names: Collection[Any], weights: Mapping[int, Weights] | None) -> Stages:
    if weights is None:
        return Stages({0: [1]})
    return Stages({at: [each.get(name, 0) for name in names] for at, each in weights.items()})
