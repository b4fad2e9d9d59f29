"""JSON's integers, where other records have floats in the same place.

JSON writes 3.0 as `3` as readily as `3.0`. Such a number must stay an integer when an example is
printed, and must be a float when examples are stacked. Readers mark it as an `IntegerAmongFloats`,
and stacking calls `stackable_values`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

LEAST_INEXACT = 1 << 53  # from this size on, several integers round to one float64


class IntegerAmongFloats(int):
    """A nested integer in a place where other records have floats.

    A tool call's `8080` must not become `8080.0`. But a leaf needs one dtype in every batch, so
    this stacks as a float64, even if its batch has only integers.
    """

    __slots__ = ()


def stackable_values(values: Sequence[Any]) -> Sequence[Any]:
    """The values of one leaf, with floats in place of integers among floats."""
    if {IntegerAmongFloats, list}.isdisjoint(map(type, values)):
        return values
    return [as_stackable(value) for value in values]


def as_stackable(value: Any) -> Any:
    """An example's leaf, with the dtype that other examples have if it is integers among floats."""
    # A list that starts with a float becomes floats anyway, so its first number tells enough.
    first = value
    while type(first) is list and first:
        first = first[0]
    if type(first) is not IntegerAmongFloats:
        return value

    try:
        numbers = np.array(value)
    except ValueError:  # its lists differ in length
        return value
    if numbers.dtype.kind not in "if" or has_inexact_integer(value):
        return value
    return numbers.astype(np.float64)[()]  # a scalar, if it has no dimensions


def has_inexact_integer(value: Any) -> bool:
    """Whether a number, or lists of them, has an integer that a float64 might round."""
    if type(value) is list:
        return any(map(has_inexact_integer, value))
    return isinstance(value, int | np.integer) and abs(int(value)) >= LEAST_INEXACT


def with_plain_integers(value: Any) -> Any:
    """A copy of lists and dicts, with an `int` in place of each `IntegerAmongFloats`."""
    if type(value) is list:
        return [with_plain_integers(item) for item in value]
    if type(value) is dict:
        return {key: with_plain_integers(child) for key, child in value.items()}
    return int(value) if type(value) is IntegerAmongFloats else value
