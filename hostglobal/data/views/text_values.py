"""Times and flags that a column holds as text, as those of CSV files and of folders' names are.

Writers spell one value in several ways: `2024-01-02 00:00:00` or `2024-01-02T00:00`, and `true` or
`True`. A condition compares the values, so that it keeps what it would keep of a typed column.
"""

import datetime
import re
from typing import Any, NamedTuple

import numpy as np

_TIME = re.compile(
    r"(?P<seconds>\d{4}-\d\d-\d\d(?:[T ]\d\d(?::\d\d){0,2})?)"
    r"(?:\.(?P<fraction>\d+))? ?(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)?"
)
# Such as 20240102, 2024-1-2 and 01/02/2024. A year or a month alone sorts rightly as text.
_OTHER_DATE = re.compile(r"\d{8}|\d+[-/.]\d+[-/.]\d+|\d{4}[-/]\d$|\d{4}/")
_FLAGS = {"true": True, "false": False}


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


def starts_like_a_date(value: Any) -> bool:
    """Whether it is text that starts with a date, in ISO's form or in another."""
    return isinstance(value, str) and _OTHER_DATE.match(value) is not None


def flag_in(value: Any) -> bool | None:
    """The flag that a bool or its text stands for, or None for any other value."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return _FLAGS.get(value.lower()) if isinstance(value, str) else None
