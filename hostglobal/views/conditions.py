"""Conditions on columns, as `filter` takes them."""

import contextlib
import datetime
import functools
import json
import math
import numbers
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.errors import ConfigError, SourceError, suggest
from hostglobal.examples.columns import Column
from hostglobal.formats.listing import one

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
        self._has_null = any(each is None for each in values)
        self._values = [each for each in values if each is not None]
        if self._has_null and self._operator not in ("==", "!=", "in", "not in"):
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
        values = sorted([f"{type(each).__name__} {each}" for each in self._values])
        return [self.column, self._operator, self._has_null, digest_of(values)]

    def test(self, column: Column, name: Any) -> np.ndarray:
        """Which values meet it. `name` gives what errors call the example of some number."""
        found, rows = np.zeros(len(column.values), bool), np.flatnonzero(~column.is_null)
        if column.values.dtype != object:
            found = self._test(column.values, rows[:1], name) if len(rows) else found
        elif len(kinds := set(map(type, values := column.values[rows]))) == 1:
            found[rows] = self._test(_typed(values), rows, name)
        else:
            for kind in kinds:
                own = rows[[type(each) is kind for each in values]]
                found[own] = self._test(_typed(column.values[own]), own, name)
        found[column.is_null] = self._has_null != (self._operator in ("!=", "not in"))
        return found

    def _test(self, values: np.ndarray, rows: np.ndarray, name: Any) -> np.ndarray:
        """Which of some values of one type meet it."""
        is_negated = self._operator in ("!=", "not in")
        if not self._values:
            return np.full(len(values), is_negated)
        sample = values[0]
        kind = type(sample), values.dtype, getattr(sample, "tzinfo", None) is None
        if kind not in self._converted:
            self._converted[kind] = self._convert(values, name(int(rows[0])))
        wanted = self._converted[kind]
        if not self._is_list:
            if values.dtype.kind in "iu" and isinstance(wanted[0], float):  # which is no integer
                values = np.where(values <= _floor(wanted[0]), -np.inf, np.inf)
                wanted = [0.0 if wanted[0] == wanted[0] else np.nan]
            found = np.asarray(_COMPARISONS[self._operator](values, wanted[0]), bool)
            if type(sample) is str and self._operator not in ("==", "!="):
                self._refuse_numbers_as_text(values, found, wanted[0])
            return found
        if isinstance(wanted, frozenset):
            is_in = np.fromiter(map(wanted.__contains__, values), bool, len(values))
        elif len(wanted):
            is_in = wanted.take(wanted.searchsorted(values), mode="clip") == values
        else:
            is_in = np.zeros(len(values), bool)
        return np.asarray(is_in != is_negated)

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
            return FOR_NULL
        if isinstance(sample, list | dict | np.ndarray):
            return f'Filter by "len({self.column})", or by a function.'
        if isinstance(sample, datetime.datetime):
            zone = "no time zone" if sample.tzinfo is None else "a time zone"
            return f"Give a time with {zone}, such as {sample.isoformat()}."
        if isinstance(sample, str):
            return f"Give a value of that type, such as {sample[:40]!r}."
        example = str(sample).lower() if isinstance(sample, bool | np.bool_) else str(sample)
        return f"Give a value of that type, such as {example:.40}."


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
    return math.floor(min(max(value, -(2.0**65)), 2.0**65)) if value == value else 0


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
    with contextlib.suppress(ValueError):
        return int(text)
    return Decimal(text.lower().replace(".inf", "inf"))


def _as_number(sample: Any, value: Any) -> Any:
    if isinstance(sample, Decimal):
        return Decimal(str(value))
    if isinstance(sample, float | np.floating):
        with np.errstate(over="ignore"):
            return type(sample)(value)
    return int(value) if math.isfinite(value) and value == int(value) else float(value)
