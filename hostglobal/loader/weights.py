"""A mix's weights, as exact fractions: those that are written, and those that sizes give."""

import decimal
import functools
import math
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.loader.order.schedule import stages_of

Weights = dict[str, Fraction]  # of the parts that do not rest, by name; the largest is 1


def weight_schedule(names: Collection[str], given: Any) -> dict[int, Weights]:
    """The checked weights, by the position at which each stage starts."""
    given = dict.fromkeys(names, 1) if given is None else given
    if isinstance(given, Mapping) and any(isinstance(each, Mapping) for each in given.values()):
        schedule = stages_of("weights", given, functools.partial(_stage, names))
        _check_all_are_named(names, given)
        return schedule
    if not isinstance(given, Mapping) or set(given) != set(names):
        raise ConfigError(
            f"weights must map each of {sorted(names)} to a number, which is 0 for a part that "
            f"is not read, but is {given!r}. The names are text."
        )
    return {0: _stage(names, 0, given)}


def _check_all_are_named(names: Collection[str], schedule: Mapping[int, Any]) -> None:
    """Refuses a part that no stage names, since its writer has most likely forgotten it."""
    forgotten = sorted(set(names).difference(*schedule.values()))
    if forgotten:
        raise ConfigError(
            f"no stage of weights names {forgotten!s:.200}, so the mix would never read that data. "
            "Give each part a weight in some stage, or the weight 0 if it is not to be read."
        )


def _stage(names: Collection[str], start: int, given: Any) -> Weights:
    where = f" at position {start}" * (start > 0)
    if not isinstance(given, Mapping):
        raise ConfigError(f"the weights{where} must map names to numbers, but are {given!r}.")
    for name in given:
        if name not in names:
            raise ConfigError(f"the weights{where} name no part {name!r}. {suggest(name, names)}")
    ratios = {
        name: _plain_ratio(given[name])
        or arguments.weight(f'the weight of "{name}"{where}', given[name]).as_integer_ratio()
        for name in sorted(given)
    }
    if not (weights := _relative(ratios)):
        raise ConfigError(
            f"no part has a weight above 0{where}. Give at least one a positive weight."
        )
    return weights


def _plain_ratio(value: Any) -> tuple[int, int] | None:
    """What `arguments.weight` gives for a usual value, but quick enough for a million of them."""
    if type(value) is int and 0 <= value < 1 << 64:
        return value, 1
    if not isinstance(value, float) or not 0 <= value < 1024:
        return None
    # A fraction of few digits that is this close to the value is one of its convergents.
    (top, bottom), before, denominator = (value % 1).as_integer_ratio(), 0, 1
    while top and (following := before + bottom // top * denominator) <= 10**6:
        top, bottom, before, denominator = bottom % top, top, denominator, following
    if (numerator := round(value * denominator)) / denominator == value:
        return numerator, denominator
    return decimal.Decimal(str(value)).as_integer_ratio()


def _relative(ratios: Mapping[str, tuple[int, int]]) -> Weights:
    """The positive ones of these numerators and denominators, as fractions of the largest."""
    most, per = 0, 1
    for top, bottom in ratios.values():
        if top * per > most * bottom:
            most, per = top, bottom
    return {name: _fraction(a * per, b * most) for name, (a, b) in ratios.items() if a}


_fraction = functools.lru_cache(maxsize=1024)(Fraction)  # stages tend to repeat their numbers


def by_temperature(sizes: Mapping[str, int], temperature: Fraction) -> Weights:
    """Each size to the power 1 / `temperature`. Saved states rely on these values.

    Platforms differ in the last bits of a float's power, but `decimal` rounds as its standard says.
    """
    if temperature.numerator == 1:
        return _relative({name: (size**temperature.denominator, 1) for name, size in sizes.items()})
    fine, coarse = (
        decimal.Context(digits, decimal.ROUND_HALF_EVEN, -9999, 9999, traps=[])
        for digits in (30, 12)
    )
    power = fine.divide(temperature.denominator, temperature.numerator)
    powers = {name: coarse.exp(fine.multiply(fine.ln(size), power)) for name, size in sizes.items()}
    return _relative({name: each.as_integer_ratio() for name, each in powers.items()})


def as_whole_numbers(weights: Mapping[str, Any]) -> list[int]:
    """The smallest that have these ratios."""
    exact = [Fraction(weight) for weight in weights.values()]
    scale = math.lcm(*(weight.denominator for weight in exact))
    return [int(weight * scale) for weight in exact]
