"""Conditions on columns, as `filter` takes them."""

import contextlib
import datetime
import functools
import json
import math
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, SourceError, suggest
from hostglobal.data.examples.columns import Column, is_missing, missing_in
from hostglobal.data.views.text_values import Time, flag_in, starts_like_a_date, time_in
from hostglobal.io.storage.listing import one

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
_MOST_FILE_BYTES = 1 << 30
_ISO_TIME = re.compile(r"\d{4}(-\d\d){0,2}([T ][\d:.]+)?")
_SCALARS = (str, bytes, numbers.Real, Decimal, np.generic, datetime.date, datetime.time)


class Unparsed(str):
    """A value from YAML or from a file, which is parsed as its column's type."""


class Condition:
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
        self._is_list = self._operator.endswith("in")
        values = self._listed(value) if self._is_list else [value]
        self._is_negated = self._operator in ("!=", "not in")
        self._is_ordering = self._operator in ("<", "<=", ">", ">=")
        # NaN counts as a null, since pandas writes one as the other.
        self._values = [each for each in values if not is_missing(each)]
        self._has_null = len(self._values) < len(values)
        if self._has_null and self._is_ordering:
            raise ConfigError(f'{self}: nulls have no order. Find them with "==", or "!=".')
        for kind in set(map(type, self._values)):
            if not issubclass(kind, _SCALARS):
                fix = "Give a flat list" if self._is_list else 'For one of several, use "in"'
                raise ConfigError(f"{self}: a column cannot equal a {kind.__name__}. {fix}.")
        self._converted: dict[Any, Any] = {}

    def __str__(self) -> str:
        return self._text

    @property
    def may_mean_not_null(self) -> bool:
        """Whether it leaves out the text `None` or `nan`, written in YAML where a null may be."""
        return self._operator == "!=" and _spells_null(self._values)

    def _listed(self, value: Any) -> list[Any]:
        if isinstance(value, Mapping) and list(value) == ["file"]:
            return _lines_of(value["file"])
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise ConfigError(f"{self}: it needs a list of values, or {{'file': PATH}}.")
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuU":
            return list(value.tolist())
        return list(value.to_pylist() if hasattr(value, "to_pylist") else value)

    @functools.cached_property
    def key(self) -> list[Any]:
        """JSON of all that decides which values meet it."""
        values = sorted([f"{type(each).__name__} {each}" for each in self._values])
        key = [self.column, self._operator, self._has_null, digest_of(values)]

        # Release 0.1 told NaN from null, and compared all text by its spelling.
        names_a_null = self._has_null or _spells_null(self._values)
        spells_a_flag = any(isinstance(x, str) and flag_in(x) is not None for x in self._values)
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

    def test(self, column: Column, name: Any) -> np.ndarray:
        """Which values meet it. `name` gives what errors call the example of some number."""
        is_null = missing_in(column)
        rows = np.flatnonzero(~is_null)
        found = np.zeros(len(column.values), bool)
        if column.values.dtype == object:
            # The values of each type are tested together.
            values = column.values[rows]
            kinds = set(map(type, values))
            for kind in kinds:
                own = rows if len(kinds) == 1 else rows[[type(each) is kind for each in values]]
                test = self._test_text if issubclass(kind, str) else self._test
                found[own] = test(_typed(column.values[own]), own, name)
        elif len(rows):
            found = self._test(column.values, rows[:1], name)
        found[is_null] = self._has_null != self._is_negated
        return found

    def _test_text(self, texts: np.ndarray, rows: np.ndarray, name: Any) -> np.ndarray:
        """Which texts meet it. Flags and times are compared by value, and not by spelling."""
        names_only_flags = None not in self._flags and not self._is_ordering
        if names_only_flags and all(flag_in(text) is not None for text in texts):
            is_in = np.array([flag_in(text) in self._flags for text in texts])
            return np.asarray(is_in != self._is_negated)

        found = self._test(texts, rows, name)
        if self._times:
            for number, text in enumerate(texts):
                answer = self._test_as_time(text, functools.partial(name, int(rows[number])))
                if answer is not None:
                    found[number] = answer
        elif self._is_ordered_by_a_date and all(map(time_in, texts)):
            raise ConfigError(
                f"{self}: {self.column!r} has ISO times as text, and {self._values[0]!r} is not "
                f"one. Give an ISO time, such as {str(texts[0])!r}."
            )
        return found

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
        if not any(each.has_zone == time.has_zone for each in self._times):
            zone = "a time zone" if time.has_zone else "no time zone"
            raise ConfigError(
                f"{self}: {self.column!r} has {zone} in {record()}. Give a time with {zone}, such "
                f"as {str(text)!r}."
            )
        if self._is_ordering:
            (bound,) = self._times
            return bool(_COMPARISONS[self._operator](time, bound))
        return (time in self._times) != self._is_negated

    def _test(self, values: np.ndarray, rows: np.ndarray, name: Any) -> np.ndarray:
        """Which of some values of one type meet it."""
        if not self._values:
            return np.full(len(values), self._is_negated)
        sample = values[0]
        kind = type(sample), values.dtype, getattr(sample, "tzinfo", None) is None
        if kind not in self._converted:
            self._converted[kind] = self._convert(values, name(int(rows[0])))
        wanted = self._converted[kind]
        if not self._is_list:
            if values.dtype.kind in "iu" and isinstance(wanted[0], float):  # which is no integer
                values = np.where(values <= _floor(wanted[0]), -np.inf, np.inf)
                wanted = [0.0]
            found = np.asarray(_COMPARISONS[self._operator](values, wanted[0]), bool)
            if type(sample) is str and self._is_ordering:
                self._refuse_numbers_as_text(values, found, wanted[0])
            return found
        if isinstance(wanted, frozenset):
            is_in = np.fromiter(map(wanted.__contains__, values), bool, len(values))
        elif len(wanted):
            is_in = wanted.take(wanted.searchsorted(values), mode="clip") == values
        else:
            is_in = np.zeros(len(values), bool)
        return np.asarray(is_in != self._is_negated)

    def _refuse_numbers_as_text(self, values: np.ndarray, found: np.ndarray, bound: str) -> None:
        """As text, "10" is less than "6". A folder such as `month=10` gives such a column."""
        try:
            as_numbers = _COMPARISONS[self._operator](values.astype(float), float(bound))
        except ValueError:
            return
        for value in values[as_numbers != found][:1]:
            raise ConfigError(
                f"{self}: {self.column!r} is text, and {value!r} compares otherwise with "
                f'{str(bound)!r} as text than as a number. List the values with "in", or filter by '
                "a function that converts them."
            )

    def _convert(self, values: np.ndarray, name: str) -> Any:
        """Its values, in the form that compares with these."""
        sample = values[0]
        if self._is_list and type(sample) is str and {*map(type, self._values)} <= {str, Unparsed}:
            return frozenset(map(str.__str__, self._values))  # perhaps millions of ids
        converted = []
        for value in self._values:
            try:
                converted.append(_as_type_of(sample, value))
            except (TypeError, ValueError, ArithmeticError):
                raise ConfigError(
                    f"{self}: {self.column!r} is of type {type(sample).__name__} in {name}, so it "
                    f"cannot be compared with {_brief(value)}. {self._fix(sample, value)}"
                ) from None
        if not self._is_list:
            return converted
        if values.dtype == object:
            return frozenset(converted)
        if values.dtype.kind in "iu":
            limits = np.iinfo(values.dtype)
            least = limits.min
            most = limits.max
            converted = [x for x in converted if type(x) is int and least <= x <= most]
        if values.dtype.kind == "M":  # a time that the column's unit would round is not in it
            converted = [x for x in converted if x.astype(values.dtype) == x]
        return np.sort(np.array(converted, values.dtype))

    def _fix(self, sample: Any, value: Any) -> str:
        if _spells_null([value]):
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


def _is_day_and_more(text: str, bound: str) -> bool:
    """Whether a name such as `2024-01-02_b` is ordered against a day, as it can be by its text."""
    day_length = len("2024-01-02")
    return len(bound) == day_length and time_in(text[:day_length]) is not None


def _spells_null(values: list[Any]) -> bool:
    return any(type(each) is Unparsed and each.lower() in ("none", "nan") for each in values)


def parse(given: Any) -> list[list[Condition]]:
    """Alternatives, each of which is conditions that must all hold."""
    given = [given] if _is_condition(given) else given
    if not isinstance(given, list | tuple) or not given or not all(given):
        raise ConfigError(
            'filter takes a function, or a list of conditions such as [("score", ">=", 3)], but '
            f"was given {given!r:.100}."
        )
    if any(_is_condition(each) or not isinstance(each, list | tuple) for each in given):
        return [list(map(Condition, given))]
    return [list(map(Condition, each)) for each in given]


def _is_condition(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], str)


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple | set | frozenset | np.ndarray) and len(value) > 8:
        return f"a list of {len(value):,}"
    return f"{value!r:.80}"


def _lines_of(path: Any) -> list[Any]:
    file = one(path)
    if file.size > _MOST_FILE_BYTES:
        raise SourceError(f"{file.name} has more than 1 GiB. Filter by a column of flags instead.")
    try:
        text = file.head(file.size).decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError("it has NUL characters, as UTF-16 does")
    except UnicodeError as error:
        raise SourceError(f"{file.name} is not UTF-8 ({error}). Save it as UTF-8.") from None
    lines = text.rstrip("\x1a").replace("\r", "\n").split("\n")
    values = [Unparsed(line.strip()) for line in lines if line.strip()]

    # Read as bare values, such a file would match nothing, and `not in` would keep every example.
    other_form = _other_form(file.name, text, values)
    if other_form is not None:
        raise SourceError(
            f"{file.name} is {other_form}, but a file of values has one on each line, with no "
            "quotes, brackets or commas. Write it so; or read it yourself, and pass the list."
        )
    return values


def _other_form(name: str, text: str, lines: Sequence[str]) -> str | None:
    """What a file is, if it is not a bare value on each line."""
    if not lines:
        return None
    if _is_json(text):
        return "JSON"
    # One value may well be in quotes or brackets, as a title may. All of them will not be.
    if all(_is_json(line.removesuffix(",")) for line in lines):
        return "JSON Lines"
    delimiter = {"csv": ",", "tsv": "\t"}.get(name.lower().rpartition(".")[2])
    if delimiter is not None and delimiter in lines[0]:
        return "a table of several columns"
    return None


def _is_json(text: str) -> bool:
    """Whether it is a list, an object or quoted text. A number is a bare value too."""
    if not text.lstrip().startswith(("[", "{", '"')):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _floor(value: float) -> int:
    """An integer that divides all integers of 64 bits as `value` does."""
    return math.floor(min(max(value, -(2.0**65)), 2.0**65))


def _typed(values: np.ndarray) -> np.ndarray:
    """Objects of one type, as numbers or times if numpy has that type."""
    has_a_dtype = isinstance(values[0], np.number | np.datetime64 | float)
    return np.array(values.tolist()) if has_a_dtype else values


def _as_type_of(sample: Any, value: Any) -> Any:
    """`value` in the form that compares with `sample`; or else `TypeError` or `ValueError`."""
    is_text = type(value) is Unparsed
    is_flag = isinstance(value, bool | np.bool_)
    if isinstance(sample, str | bytes):
        if isinstance(value, str):
            return value.encode() if isinstance(sample, bytes) else str.__str__(value)
        if isinstance(value, bytes) and isinstance(sample, bytes):
            return value
    elif isinstance(sample, bool | np.bool_):
        if is_flag or (is_text and value.lower() in ("true", "false")):
            return value.lower() == "true" if is_text else bool(value)
    elif isinstance(sample, np.datetime64):
        if isinstance(value, datetime.date | np.datetime64 | str):
            return _as_datetime64(value)
    elif isinstance(sample, numbers.Real | Decimal):
        if is_text or (isinstance(value, numbers.Real | Decimal) and not is_flag):
            return _as_number(sample, _parse_number(value) if is_text else value)
    elif isinstance(sample, datetime.date | datetime.time):
        if isinstance(value, str):
            value = type(sample).fromisoformat(str(value))
        operator.lt(sample, value)  # raises for another type, or if only one has a time zone
        return value
    raise TypeError


def _as_datetime64(value: Any) -> np.datetime64:
    """Raises `ValueError` for text that is no ISO time, and for a time zone, which numpy lacks."""
    if isinstance(value, str):
        # numpy alone would also take "now" and "", and would drop a zone.
        if not _ISO_TIME.fullmatch(value):
            raise ValueError
        return np.datetime64(str(value))
    if getattr(value, "tzinfo", None) is not None:
        raise ValueError
    converted: np.datetime64 = np.datetime64(value)
    return converted


def _parse_number(text: str) -> int | Decimal:
    """Raises `ValueError` for `nan`, which would equal nothing."""
    with contextlib.suppress(ValueError):
        return int(text)
    number = Decimal(text.lower().replace(".inf", "inf"))
    if number.is_nan():
        raise ValueError
    return number


def _as_number(sample: Any, value: Any) -> Any:
    if isinstance(sample, Decimal):
        return Decimal(str(value))
    if isinstance(sample, float | np.floating):
        with np.errstate(over="ignore"):
            return type(sample)(value)
    return int(value) if math.isfinite(value) and value == int(value) else float(value)
