"""A mix's weights, as exact fractions: those that are written, and those that sizes give.

The order of a mix follows from its weights, and must be the same on every machine and in every
release. So no float takes part in it. Weights are also scaled so that the largest is 1, which makes
3 : 1 and 0.75 : 0.25 the same mix to a state.
"""

import decimal
import functools
import math
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.loader.order.schedule import stages_of

Weights = dict[Any, Fraction]  # the positive ones of one stage, by the part's name
_Ratio = tuple[int, int]  # a numerator and a denominator, which cost far less than a `Fraction`

_LARGEST_DENOMINATOR = 10**6  # of the fraction that a float is taken for, as in `arguments.weight`

_fraction = functools.lru_cache(maxsize=1024)(Fraction)  # stages tend to repeat their numbers
_LARGEST_WHOLE_WEIGHT = 10**12


def weight_schedule(names: Collection[str], given: Any) -> dict[int, Weights]:
    """Checks a mix's `weights`, and gives them by the position at which each stage starts."""
    if given is None:
        given = dict.fromkeys(names, 1)

    is_mapping = isinstance(given, Mapping)
    if is_mapping and any(isinstance(value, Mapping) for value in given.values()):
        schedule = stages_of("weights", given, functools.partial(_checked_stage, names))
        _check_all_are_named(names, given)
        return schedule

    if not is_mapping or set(given) != set(names):
        raise ConfigError(
            f"weights must map each of {sorted(names)} to a number, which is 0 for a part that "
            f"is not read, but is {given!r}. The names are text."
        )
    return {0: _checked_stage(names, 0, given)}


def _check_all_are_named(names: Collection[str], schedule: Mapping[int, Any]) -> None:
    """Refuses a part that no stage names, since its writer has most likely forgotten it."""
    forgotten = sorted(set(names).difference(*schedule.values()))
    if forgotten:
        raise ConfigError(
            f"no stage of weights names {forgotten!s:.200}, so the mix would never read that data. "
            "Give each part a weight in some stage, or the weight 0 if it is not to be read."
        )


def _checked_stage(names: Collection[str], start: int, given: Any) -> Weights:
    """The weights of the stage that starts at a position."""
    where = f" at position {start}" if start > 0 else ""
    if not isinstance(given, Mapping):
        raise ConfigError(f"the weights{where} must map names to numbers, but are {given!r}.")
    for name in given:
        if name not in names:
            raise ConfigError(f"the weights{where} name no part {name!r}. {suggest(name, names)}")

    ratios = {}
    for name in sorted(given):
        ratio = _quick_ratio(given[name])
        if ratio is None:
            weight = arguments.weight(f'the weight of "{name}"{where}', given[name])
            ratio = weight.as_integer_ratio()
        ratios[name] = ratio

    weights = _relative(ratios)
    if not weights:
        raise ConfigError(
            f"no part has a weight above 0{where}. Give at least one a positive weight."
        )
    return weights


def checked_whole_weights(names: Collection[Any], given: Any) -> dict[str, int]:
    """Checks the argument of `set_weights`. It gives the positive ones, as whole numbers."""
    if isinstance(given, Mapping):
        # A loop works its weights out from losses, so they may be arrays with one value.
        given = {
            name: np.asarray(value)[()] if getattr(value, "shape", None) == () else value
            for name, value in given.items()
        }
    weights = _checked_stage(names, 0, given)
    whole = as_whole_numbers(weights)

    # A state keeps a thousand of these, so each has at most 12 digits. No run could tell.
    largest = max(whole)
    if largest > _LARGEST_WHOLE_WEIGHT:
        rounded = [max(1, weight * _LARGEST_WHOLE_WEIGHT // largest) for weight in whole]
        divisor = math.gcd(*rounded)
        whole = [weight // divisor for weight in rounded]
    return dict(zip(weights, whole))


def _quick_ratio(value: Any) -> _Ratio | None:
    """What `arguments.weight` makes of a usual value, or None for any other.

    A schedule may have a million weights, for which that function is too slow.
    """
    if type(value) is int and 0 <= value < 1 << 64:
        return value, 1
    if not isinstance(value, float) or not 0 <= value < 1024:
        return None

    # If a fraction of few digits rounds to the value, it is a convergent of the value's continued
    # fraction. Euclid's algorithm gives their denominators, and we want the last that is small.
    remainder, divisor = (value % 1).as_integer_ratio()
    previous_denominator = 0
    denominator = 1
    while remainder:
        next_denominator = previous_denominator + divisor // remainder * denominator
        if next_denominator > _LARGEST_DENOMINATOR:
            break
        previous_denominator = denominator
        denominator = next_denominator
        next_remainder = divisor % remainder
        divisor = remainder
        remainder = next_remainder

    numerator = round(value * denominator)
    if numerator / denominator == value:
        return numerator, denominator
    return decimal.Decimal(str(value)).as_integer_ratio()


def _relative(ratios: Mapping[str, _Ratio]) -> Weights:
    """The positive ones of these ratios, as fractions of the largest."""
    largest_top = 0
    largest_bottom = 1
    for top, bottom in ratios.values():
        if top * largest_bottom > largest_top * bottom:
            largest_top = top
            largest_bottom = bottom
    return {
        name: _fraction(top * largest_bottom, bottom * largest_top)
        for name, (top, bottom) in ratios.items()
        if top
    }


def by_temperature(sizes: Mapping[str, int], temperature: Fraction) -> Weights:
    """Each size to the power 1 / `temperature`. Saved states rely on these values."""
    if temperature.numerator == 1:  # then the power is whole
        return _relative({name: (size**temperature.denominator, 1) for name, size in sizes.items()})

    # Platforms differ in the last bits of a float's power, but `decimal` rounds as its standard
    # says. The results are cut to 12 digits, which keeps the fractions short.
    fine = _decimal_context(digits=30)
    coarse = _decimal_context(digits=12)
    power = fine.divide(temperature.denominator, temperature.numerator)
    ratios = {}
    for name, size in sizes.items():
        weight = coarse.exp(fine.multiply(fine.ln(size), power))
        ratios[name] = weight.as_integer_ratio()
    return _relative(ratios)


def _decimal_context(digits: int) -> decimal.Context:
    """A context that takes nothing which affects a result from the user's default one."""
    return decimal.Context(digits, decimal.ROUND_HALF_EVEN, Emin=-9999, Emax=9999, traps=[])


def as_whole_numbers(weights: Mapping[str, Any]) -> list[int]:
    """The smallest whole numbers in the ratio of these weights, of which the largest is 1."""
    exact = [Fraction(weight) for weight in weights.values()]
    scale = math.lcm(*(weight.denominator for weight in exact))
    return [int(weight * scale) for weight in exact]
