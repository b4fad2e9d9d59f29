"""How the value in a condition is made comparable with a column's.

A value is converted to the column's type, or refused if it has no such form. Text needs more care.
CSV files and folders' names hold times and flags as text, and writers spell one value in several
ways: `2024-01-02 00:00:00` or `2024-01-02T00:00`, and `true` or `True`. A condition compares the
values, so that it keeps what it would keep of a typed column.
"""

import contextlib
import datetime
import math
import numbers
import operator
import re
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.extras import is_a

_TIME_WITHOUT_ZONE = re.compile(r"\d{4}(-\d\d){0,2}([T ][\d:.]+)?")
_TIME = re.compile(
    r"(?P<seconds>\d{4}-\d\d-\d\d(?:[T ]\d\d(?::\d\d){0,2})?)"
    r"(?:\.(?P<fraction>\d+))? ?(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)?"
)
_TIME_IN_PARTS = re.compile(
    r"(?P<year>\d{4})(?:-(?P<month>\d\d)(?:-(?P<day>\d\d)"
    r"(?:[T ](?P<hour>\d\d)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.0+)?)?)?)?)?)?"
)
# Such as 20240102, 2024-1-2 and 01/02/2024. A year or a month alone sorts rightly as text.
_OTHER_DATE = re.compile(r"\d{8}|\d+[-/.]\d+[-/.]\d+|\d{4}[-/]\d$|\d{4}/")
_YEAR_OR_MONTH = re.compile(r"\d{4}(-\d\d)?")
_FLAGS = {"true": True, "false": False}


class Unparsed(str):
    """A value from YAML or from a file, which is parsed as its column's type."""


class Time(NamedTuple):
    """A time that compares exactly, even in nanoseconds, which `datetime` lacks."""

    whole_seconds: datetime.datetime
    fraction: str  # its digits without the last zeros, which sort as the fractions do

    @property
    def has_zone(self) -> bool:
        return self.whole_seconds.tzinfo is not None


def time_in(value: Any) -> Time | None:
    """The time that ISO text spells, or None for any other value. A date is its midnight."""
    match = _TIME.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        return None
    zone = (match["zone"] or "").replace("UTC", "Z")
    if zone and len(match["seconds"]) == len("2024-01-02"):
        return None  # such as the name 2024-01-02-03
    try:
        whole_seconds = datetime.datetime.fromisoformat(match["seconds"] + zone)
    except ValueError:
        return None
    return Time(whole_seconds, (match["fraction"] or "").rstrip("0"))


def is_year_or_month(value: Any) -> bool:
    """Whether it is text such as `2020` or `2020-02`."""
    return isinstance(value, str) and _YEAR_OR_MONTH.fullmatch(value) is not None


def is_finer_than_a_month(sample: Any) -> bool:
    """Whether one of a column's values is numpy's or cftime's time, and can tell days apart."""
    if isinstance(sample, np.datetime64):
        unit, _ = np.datetime_data(sample.dtype)
        return unit not in ("Y", "M")
    return is_a(sample, "cftime", "datetime")


def starts_like_a_date(value: Any) -> bool:
    """Whether it is text that starts with a date, in ISO's form or in another."""
    return isinstance(value, str) and _OTHER_DATE.match(value) is not None


def flag_in(value: Any) -> bool | None:
    """The flag that a bool or its text stands for, or None for any other value."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return _FLAGS.get(value.lower()) if isinstance(value, str) else None


def spells_null(values: list[Any]) -> bool:
    """Whether one of them is `None` or `nan` as YAML reads it, which is as text."""
    return any(type(value) is Unparsed and value.lower() in ("none", "nan") for value in values)


def as_type_of(sample: Any, value: Any) -> Any:
    """`value` in the form that compares with `sample`, which is one of a column's values.

    Raises:
      TypeError: It is of another kind.
      ValueError: It is text that spells no such value.
    """
    if isinstance(sample, str | bytes):
        return _as_text(sample, value)
    if isinstance(sample, bool | np.bool_):
        return _as_flag(value)
    if isinstance(sample, np.datetime64):
        return _as_datetime64(value)
    if is_a(sample, "cftime", "datetime"):
        return _in_calendar_of(sample, value)
    if isinstance(sample, numbers.Real | Decimal):
        return _as_number(sample, value)
    if isinstance(sample, datetime.date | datetime.time):
        if isinstance(value, str):
            value = type(sample).fromisoformat(str(value))
        # Python refuses to order values of other types, or times of which only one has a zone.
        operator.lt(sample, value)
        return value
    raise TypeError


def _as_text(sample: str | bytes, value: Any) -> str | bytes:
    if isinstance(value, str):
        return value.encode() if isinstance(sample, bytes) else str.__str__(value)
    if isinstance(value, bytes) and isinstance(sample, bytes):
        return value
    raise TypeError


def _as_flag(value: Any) -> bool:
    flag = flag_in(value)
    is_quoted = isinstance(value, str) and type(value) is not Unparsed
    if flag is None or is_quoted:
        raise TypeError
    return flag


def _as_datetime64(value: Any) -> np.datetime64:
    if not isinstance(value, datetime.date | np.datetime64 | str):
        raise TypeError
    # numpy alone would also take "now" and "", and would drop a time zone.
    if isinstance(value, str):
        if not _TIME_WITHOUT_ZONE.fullmatch(value):
            raise ValueError
        return np.datetime64(str(value))
    if getattr(value, "tzinfo", None) is not None:
        raise ValueError
    converted: np.datetime64 = np.datetime64(value)
    return converted


def _in_calendar_of(sample: Any, value: Any) -> Any:
    """A time of cftime's, as climate models write them. February may have 30 days there."""
    if is_a(value, "cftime", "datetime"):
        operator.lt(sample, value)  # which refuses another calendar
        return value
    if not isinstance(value, datetime.date | np.datetime64 | str):
        raise TypeError

    match = _TIME_IN_PARTS.fullmatch(str(value))
    if match is None:
        raise ValueError
    parts = {"month": 1, "day": 1, "hour": 0, "minute": 0, "second": 0}
    parts |= {name: int(digits) for name, digits in match.groupdict().items() if digits}
    return sample.replace(microsecond=0, **parts)


def _as_number(sample: Any, value: Any) -> Any:
    if type(value) is Unparsed:
        value = _parse_number(value)
    elif not isinstance(value, numbers.Real | Decimal) or isinstance(value, bool):
        raise TypeError

    if isinstance(sample, Decimal):
        return Decimal(str(value))
    if isinstance(sample, float | np.floating):
        # It is rounded as the column's values were, so that a float32's 0.1 equals 0.1.
        with np.errstate(over="ignore"):
            return type(sample)(value)
    is_whole = math.isfinite(value) and value == int(value)
    return int(value) if is_whole else float(value)


def _parse_number(text: str) -> int | Decimal:
    """The number that some text spells, exactly. `nan` is refused, since it would equal nothing."""
    with contextlib.suppress(ValueError):
        return int(text)
    number = Decimal(text.lower().replace(".inf", "inf"))
    if number.is_nan():
        raise ValueError
    return number
