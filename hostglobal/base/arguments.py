"""Checks on arguments, made when they are passed rather than when they are first used."""

import math
import numbers
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Annotated, Any

from hostglobal.base.errors import ConfigError, suggest

MOST_ROWS = 1 << 28

# For the arguments of sources, from whose signatures the schema of YAML files is made.
Count = Annotated[int, "0 or more"]
Positive = Annotated[int, "1 or more"]


def whole_number(name: str, value: object, *, least: int, most: int | None = None) -> int:
    """`value` as an int, if it is a whole number from `least` up."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, but is {value!r}.")
    if most is not None and int(value) > most:
        raise ConfigError(f"{name} can be at most {most:,}, but is {value!r:.40}.")
    return int(value)


def batch_size(value: object) -> int:
    rows = whole_number("batch_size", value, least=1)
    if rows > MOST_ROWS:
        raise ConfigError(f"batch_size can be at most 2**28, but is {rows:.3g}. It counts rows.")
    return rows


def names(name: str, value: object) -> list[str] | None:
    """One name or several, each once."""
    if value is None:
        return None
    listed = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not listed or not all(isinstance(each, str) for each in listed):
        raise ConfigError(f"{name} must be a list of names, or None for all, but is {value!r}.")
    return list(dict.fromkeys(map(str, listed)))


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} cannot be {value!r}. {suggest(value, choices)}")


def allowed(allow: object, known: Sequence[str]) -> frozenset[str]:
    """The names in an `allow=` argument, each of which waives one refusal.

    Args:
      allow: A name, a list of names, or None.
      known: The names that this call takes. One such as `changed-data:DIGEST` stands for that
        prefix with any value after the colon.
    """
    if allow is None:
        return frozenset()
    given: list[Any] = list(allow) if isinstance(allow, list | tuple | set | frozenset) else [allow]

    prefixes = tuple(name.partition(":")[0] + ":" for name in known if ":" in name)
    for name in given:
        if not isinstance(name, str):
            raise ConfigError(f"allow must be a name or a list of names, but is {allow!r}.")
        has_a_value = name.startswith(prefixes) and name not in prefixes
        if name not in known and not has_a_value:
            raise ConfigError(f"allow cannot have {name!r} here. {suggest(name, known)}")
    return frozenset(given)


def weight(name: str, value: object) -> Fraction:
    """A finite weight as the exact number that its writer meant: 0.1 is a tenth."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= float(value) < math.inf
    ):
        raise ConfigError(f"{name} must be a finite number, 0 or more, but is {value!r}.")
    written = Fraction(str(value))
    simple = written.limit_denominator(10**6)
    return simple if float(simple) == float(value) else written
