"""Conditions on columns, as `filter` takes them: `(column, operator, value)`.

A column's type is known only when it is read, and may differ between files. So a `Condition` keeps
its values as they were given, and converts them for each type that it meets (condition_values.py).
Nulls are set aside first. They meet a condition that names a null, or a negated one that does not.
"""

import datetime
import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.data.examples.columns import Column, is_missing, missing_in
from hostglobal.data.views.condition_values import (
    Time,
    Unparsed,
    as_type_of,
    flag_in,
    is_finer_than_a_month,
    is_year_or_month,
    spells_null,
    starts_like_a_date,
    time_in,
)
from hostglobal.data.views.value_files import values_in_file

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
OPERATORS = (*_COMPARISONS, "in", "not in")
FOR_NULL = "In YAML, write a null as null."
_SCALARS = (str, bytes, numbers.Real, Decimal, np.generic, datetime.date, datetime.time)

# Gives what errors call the example of some number.
RecordName = Callable[[int], str]


class Condition:
    """One condition, which is checked as far as that can be done without its column."""

    def __init__(self, given: Any) -> None:
        if not _is_condition(given) or len(given) != 3:
            raise ConfigError(
                f'a condition is (column, operator, value), as in ("score", ">=", 3), but found '
                f"{given!r:.100}."
            )
        column, written, value = given
        self.column = str(column)
        self._operator = "==" if written == "=" else " ".join(str(written).lower().split())
        if self._operator not in OPERATORS:
            raise ConfigError(f"{written!r} is no operator. {suggest(written, OPERATORS)}")
        self._text = f"({self.column!r}, {self._operator!r}, {_brief(value)})"
        self._is_list = self._operator in ("in", "not in")
        self._is_negated = self._operator in ("!=", "not in")
        self._is_ordering = self._operator in ("<", "<=", ">", ">=")

        # NaN counts as a null, since pandas writes one as the other.
        values = self._listed(value) if self._is_list else [value]
        self._values = [listed for listed in values if not is_missing(listed)]
        self._has_null = len(self._values) < len(values)
        if self._has_null and self._is_ordering:
            raise ConfigError(f'{self}: nulls have no order. Find them with "==", or "!=".')
        for kind in set(map(type, self._values)):
            if not issubclass(kind, _SCALARS):
                fix = "Give a flat list" if self._is_list else 'For one of several, use "in"'
                raise ConfigError(f"{self}: a column cannot equal a {kind.__name__}. {fix}.")
        self._converted_by_kind: dict[Any, Any] = {}

    def __str__(self) -> str:
        return self._text

    @property
    def may_mean_not_null(self) -> bool:
        """Whether it leaves out the text `None` or `nan`, written in YAML where a null may be."""
        return self._operator == "!=" and spells_null(self._values)

    @property
    def names_only_a_null(self) -> bool:
        return self._has_null and not self._values

    def _listed(self, value: Any) -> list[Any]:
        """The values of `in` or `not in`."""
        if isinstance(value, Mapping) and list(value) == ["file"]:
            return values_in_file(value["file"])
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise ConfigError(f"{self}: it needs a list of values, or {{'file': PATH}}.")
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuU":
            return list(value.tolist())
        return list(value.to_pylist() if hasattr(value, "to_pylist") else value)

    @functools.cached_property
    def key(self) -> list[Any]:
        """JSON of all that decides which values meet it."""
        values = sorted([f"{type(value).__name__} {value}" for value in self._values])
        key = [self.column, self._operator, self._has_null, digest_of(values)]

        # Release 0.1 told NaN from null, and compared all text by its spelling.
        names_a_null = self._has_null or spells_null(self._values)
        spells_a_flag = any(
            isinstance(value, str) and flag_in(value) is not None for value in self._values
        )
        if names_a_null or spells_a_flag or self._times or self._is_ordered_by_a_date:
            key.append("by value")
        return key

    @functools.cached_property
    def _times(self) -> frozenset[Time]:
        """The times that its values spell."""
        return frozenset(filter(None, map(time_in, self._values)))

    @functools.cached_property
    def _flags(self) -> frozenset[bool | None]:
        """The flags that its values stand for, with None for any that is no flag."""
        return frozenset(map(flag_in, self._values))

    @property
    def _is_ordered_by_a_date(self) -> bool:
        return self._is_ordering and starts_like_a_date(self._values[0])

    @functools.cached_property
    def _unclear_period(self) -> str | None:
        """A year or a month in it, if that would keep other times than its first instant does."""
        if self._operator in ("<", ">="):
            return None
        return next(filter(is_year_or_month, self._values), None)

    def _period_error(self) -> ConfigError:
        return ConfigError(
            f"{self}: {self._unclear_period!r} could be all of that period, or only its first "
            'instant. Compare by "<" and ">=", with the start of a period; or give a whole date.'
        )

    def test(self, column: Column, name: RecordName) -> np.ndarray:
        """Which of a column's values meet it."""
        is_null = missing_in(column)
        rows = np.flatnonzero(~is_null)
        is_met = np.zeros(len(column.values), bool)
        if column.values.dtype == object:
            # The values of each type are tested together.
            values = column.values[rows]
            kinds = set(map(type, values))
            for kind in kinds:
                rows_of_kind = rows
                if len(kinds) > 1:
                    rows_of_kind = rows[[type(value) is kind for value in values]]
                test = self._test_text if issubclass(kind, str) else self._test
                is_met[rows_of_kind] = test(_typed(column.values[rows_of_kind]), rows_of_kind, name)
        elif len(rows):
            # Numbers are tested where they lie, nulls and all, which saves a copy.
            is_met = self._test(column.values, rows[:1], name)
        is_met[is_null] = self._has_null != self._is_negated
        return is_met

    def _test_text(self, texts: np.ndarray, rows: np.ndarray, name: RecordName) -> np.ndarray:
        """Which texts meet it. Flags and times are compared by value, and not by spelling."""
        names_only_flags = None not in self._flags and not self._is_ordering
        if names_only_flags and all(flag_in(text) is not None for text in texts):
            is_in = np.array([flag_in(text) in self._flags for text in texts])
            return np.asarray(is_in != self._is_negated)

        if self._unclear_period and all(map(time_in, texts)):
            raise self._period_error()

        is_met = self._test(texts, rows, name)
        if self._times:
            for number, text in enumerate(texts):
                answer = self._test_as_time(text, functools.partial(name, int(rows[number])))
                if answer is not None:
                    is_met[number] = answer
        elif self._is_ordered_by_a_date and all(map(time_in, texts)):
            raise ConfigError(
                f"{self}: {self.column!r} has ISO times as text, and {self._values[0]!r} is not "
                f"one. Give an ISO time, such as {str(texts[0])!r}."
            )
        return is_met

    def _test_as_time(self, text: str, record: Callable[[], str]) -> bool | None:
        """Whether some text meets a condition on times; or None if it is to compare as text."""
        time = time_in(text)
        if time is None:
            if not self._is_ordering or _is_day_and_more(text, self._values[0]):
                return None
            raise ConfigError(
                f"{self}: {self.column!r} is {str(text)!r:.60} in {record()}, which is no ISO "
                "time. Leave such values out by an earlier filter, or filter by a function that "
                "parses them."
            )
        if not any(wanted.has_zone == time.has_zone for wanted in self._times):
            zone = "a time zone" if time.has_zone else "no time zone"
            raise ConfigError(
                f"{self}: {self.column!r} has {zone} in {record()}. Give a time with {zone}, such "
                f"as {str(text)!r}."
            )
        if self._is_ordering:
            (bound,) = self._times
            return bool(_COMPARISONS[self._operator](time, bound))
        return (time in self._times) != self._is_negated

    def _test(self, values: np.ndarray, rows: np.ndarray, name: RecordName) -> np.ndarray:
        """Which of some values of one type meet it. The first of `rows` is for errors."""
        if not self._values:
            return np.full(len(values), self._is_negated)

        sample = values[0]
        has_zone = getattr(sample, "tzinfo", None) is not None
        kind = (type(sample), values.dtype, has_zone)
        if kind not in self._converted_by_kind:
            self._converted_by_kind[kind] = self._convert(values, name(int(rows[0])))
        wanted = self._converted_by_kind[kind]

        if self._is_list:
            return np.asarray(_are_among(values, wanted) != self._is_negated)
        return self._compare(values, wanted[0])

    def _compare(self, values: np.ndarray, bound: Any) -> np.ndarray:
        # numpy would round large integers to floats. A bound that is still a float is no integer,
        # so all that matters is on which side of it each value lies.
        if values.dtype.kind in "iu" and isinstance(bound, float):
            values = np.where(values <= _floor(bound), -np.inf, np.inf)
            bound = 0.0
        is_met = np.asarray(_COMPARISONS[self._operator](values, bound), bool)
        if type(values[0]) is str and self._is_ordering:
            self._refuse_numbers_as_text(values, is_met, bound)
        return is_met

    def _refuse_numbers_as_text(self, values: np.ndarray, is_met: np.ndarray, bound: str) -> None:
        """Raises if text that is all numbers sorts otherwise as numbers, as "10" and "6" do.

        A folder such as `month=10` gives such a column.
        """
        try:
            as_numbers = _COMPARISONS[self._operator](values.astype(float), float(bound))
        except ValueError:
            return
        misplaced = values[as_numbers != is_met]
        if len(misplaced):
            raise ConfigError(
                f"{self}: {self.column!r} is text, and {misplaced[0]!r} compares otherwise with "
                f'{str(bound)!r} as text than as a number. List the values with "in", or filter by '
                "a function that converts them."
            )

    def _convert(self, values: np.ndarray, record: str) -> Any:
        """Its own values in the form that compares with these: a list, a set or a sorted array."""
        sample = values[0]
        is_all_text = set(map(type, self._values)) <= {str, Unparsed}
        if self._is_list and type(sample) is str and is_all_text:
            return frozenset(map(str.__str__, self._values))  # perhaps millions of ids

        if is_finer_than_a_month(sample) and self._unclear_period:
            raise self._period_error()

        converted = []
        for value in self._values:
            try:
                converted.append(as_type_of(sample, value))
            except (TypeError, ValueError, ArithmeticError):
                raise ConfigError(
                    f"{self}: {self.column!r} is of type {type(sample).__name__} in {record}, so "
                    f"it cannot be compared with {_brief(value)}. {self._fix(sample, value)}"
                ) from None
        if not self._is_list:
            return converted
        if values.dtype == object:
            return frozenset(converted)
        return _sorted_as(values.dtype, converted)

    def _fix(self, sample: Any, value: Any) -> str:
        """Advice on a value that cannot be compared with a column's `sample`."""
        if spells_null([value]):
            return f"{FOR_NULL} A file of values cannot list one."
        if isinstance(sample, list | dict | np.ndarray):
            return f'Filter by "len({self.column})", or by a function.'
        if isinstance(sample, datetime.datetime):
            zone = "no time zone" if sample.tzinfo is None else "a time zone"
            return f"Give a time with {zone}, such as {sample.isoformat()}."
        if isinstance(sample, str):
            return f"Give a value of that type, such as {sample[:40]!r}."
        example = str(sample).lower() if isinstance(sample, bool | np.bool_) else str(sample)
        return f"Give a value of that type, such as {example:.40}."


def _sorted_as(dtype: np.dtype, values: list[Any]) -> np.ndarray:
    """A sorted array of those values that the dtype can hold. No other is in such a column."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        held = range(limits.min, limits.max + 1)
        values = [value for value in values if type(value) is int and value in held]
    if dtype.kind == "M":
        values = [time for time in values if time.astype(dtype) == time]
    return np.sort(np.array(values, dtype))


def _are_among(values: np.ndarray, wanted: frozenset[Any] | np.ndarray) -> np.ndarray:
    """Which values are in a set, or in a sorted array."""
    if isinstance(wanted, frozenset):
        return np.fromiter(map(wanted.__contains__, values), bool, len(values))
    if not len(wanted):
        return np.zeros(len(values), bool)
    return np.asarray(wanted.take(wanted.searchsorted(values), mode="clip") == values)


def _is_day_and_more(text: str, bound: str) -> bool:
    """Whether a name such as `2024-01-02_b` is ordered against a day, as it can be by its text."""
    day_length = len("2024-01-02")
    return len(bound) == day_length and time_in(text[:day_length]) is not None


def parse(given: Any) -> list[list[Condition]]:
    """The argument of `filter` as alternatives, each of which is conditions that must all hold."""
    if _is_condition(given):
        given = [given]
    if not isinstance(given, list | tuple) or not given or not all(given):
        raise ConfigError(
            'filter takes a function, or a list of conditions such as [("score", ">=", 3)], but '
            f"was given {given!r:.100}."
        )

    # Anything odd is taken for a condition, so that its error says what one looks like.
    is_nested = all(isinstance(item, list | tuple) and not _is_condition(item) for item in given)
    alternatives = given if is_nested else [given]
    return [list(map(Condition, all_of)) for all_of in alternatives]


def _is_condition(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], str)


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple | set | frozenset | np.ndarray) and len(value) > 8:
        return f"a list of {len(value):,}"
    return f"{value!r:.80}"


def _floor(value: float) -> int:
    """An integer that divides all integers of 64 bits as `value` does."""
    return math.floor(min(max(value, -(2.0**65)), 2.0**65))


def _typed(values: np.ndarray) -> np.ndarray:
    """Objects of one type, as numbers or times if numpy has that type."""
    has_a_dtype = isinstance(values[0], np.number | np.datetime64 | float)
    return np.array(values.tolist()) if has_a_dtype else values
