"""Checks on arguments, made when they are passed rather than when they are first used.

Each check takes the argument's name, for its error, and most give the value back in one plain form.
The limits here are shared with the schema of YAML files, which must load without JAX.
"""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any

from hostglobal.base.errors import ConfigError, suggest

MOST_ROWS = 1 << 28
MOST_WORKERS = 1024
_LONGEST_SIDE = 1 << 14  # of a picture that is resized
ITERATOR_ALLOW_NAMES = ("equal-leaves", "changed-data:DIGEST")  # what a `GlobalIterator` can waive

# For the arguments of sources and steps, from whose annotations the schema of YAML files is made.
Count = Annotated[int, "0 or more"]
Positive = Annotated[int, "1 or more"]
Tokenizer = Annotated[Any, "a tokenizer, its path, or its name on the hub"]
Template = Annotated[Any, "a chat template, or its path"]
Token = Annotated[Any, "a token's text or id, or None"]
AnyColumns = Annotated[Sequence[str], "any number of names, even 0"]
WindowSize = Annotated[int | Mapping[str, Sequence[int]], "a number, or offsets by column"]


def whole_number(name: str, value: object, *, least: int, most: int | None = None) -> int:
    """Gives `value` as an int, if it is a whole number within the bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, but is {value!r}.")
    if most is not None and int(value) > most:
        raise ConfigError(f"{name} can be at most {most:,}, but is {value!r:.40}.")
    return int(value)


def height_and_width(size: Any) -> tuple[int, int]:
    """Checks a `size` argument, which is one side or two."""
    is_pair = isinstance(size, tuple | list) and len(size) == 2
    height, width = size if is_pair else (size, size)
    return (
        whole_number("size", height, least=1, most=_LONGEST_SIDE),
        whole_number("size", width, least=1, most=_LONGEST_SIDE),
    )


def batch_size(value: object) -> int:
    """Gives one batch size as an int."""
    rows = whole_number("batch_size", value, least=1)
    if rows > MOST_ROWS:
        raise ConfigError(f"batch_size can be at most 2**28, but is {rows:.3g}. It counts rows.")
    return rows


def names(name: str, value: object) -> list[str] | None:
    """Gives one name or several as a list that has each once. None stays None."""
    if value is None:
        return None
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not listed or not all(isinstance(item, str) for item in listed):
        raise ConfigError(f"{name} must be a list of names, or None for all, but is {value!r}.")
    return list(dict.fromkeys(map(str, listed)))


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    """Raises unless `value` is among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} cannot be {value!r}. {suggest(value, choices)}")


def allowed(allow: object, known: Sequence[str]) -> frozenset[str]:
    """Gives the names in an `allow=` argument, each of which waives one refusal.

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
    """Gives a finite weight as the exact number that its writer meant: 0.1 is a tenth."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= float(value) < math.inf
    ):
        raise ConfigError(f"{name} must be a finite number, 0 or more, but is {value!r}.")

    # A float such as 1 / 3 stands for the simple fraction that rounds to it, if there is one.
    written = Fraction(str(value))
    simple = written.limit_denominator(10**6)
    return simple if float(simple) == float(value) else written
