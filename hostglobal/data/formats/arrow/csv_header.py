"""Tells whether the first row of a CSV file is data, which would be lost if taken for a header.

Each cell of that row is compared with the cells below it. A word above numbers, file names or
dates is a name, and one such name makes the row a header. Failing that, one cell that resembles its
column makes the row data. A row of which nothing can be said is a header, as most are.
"""

import enum
import itertools
import re
from collections.abc import Sequence

from hostglobal.data.formats.arrow.csv_types import BOOLEANS, MISSING

_COMPARED_ROWS = 200
_FEW_LABELS = 20
_YEARS = range(1800, 2101)
_NUMBER = re.compile(r" *[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)? *")
_SCHEME_OR_SUFFIX = re.compile(r"^\w+://|(?<=\w)\.[a-z][a-z\d]{1,4}$", re.IGNORECASE)
_NO_VALUE = {"", "nan", "NaN", *MISSING}
_USUAL_NAMES = {"id", "name", "label", "class", "target", "text", "word", "path", "file", "key"}


class _Verdict(enum.Enum):
    NAME = enum.auto()
    VALUE = enum.auto()
    UNKNOWN = enum.auto()


def starts_with_number(names: Sequence[str]) -> bool:
    """Whether a first row starts with a number, as a header seldom does."""
    are_numbers = [_is_number(name) for name in names]
    # pandas numbers the columns that have no names, and a user may add a named one.
    is_from_pandas = list(names[:2]) == ["0", "1"] and not all(are_numbers)
    return are_numbers[0] and not is_from_pandas


def starts_with_data(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first of a file's opening rows resembles those below it."""
    stripped = [[cell.strip() for cell in row] for row in rows[:_COMPARED_ROWS]]
    if not stripped:
        return False
    first = stripped[0]
    below = [row for row in stripped[1:] if len(row) == len(first)]
    if len(first) > 1:
        # Files that were joined repeat their header, which does not make it data.
        below = [row for row in below if row != first]
    if not below:
        return False

    numbers_are_names = _are_numbers_names(first, below)
    verdicts = set()
    for cell, column in zip(first, zip(*below)):
        if not (numbers_are_names and _is_number(cell)):
            verdicts.add(_verdict_on(cell, column))
    return _Verdict.VALUE in verdicts and _Verdict.NAME not in verdicts


def is_word(cell: str) -> bool:
    """Whether a cell is neither a number nor a mark of a missing one."""
    return cell.strip() not in _NO_VALUE and not _is_number(cell)


def _verdict_on(cell: str, column: Sequence[str]) -> _Verdict:
    """What a cell of the first row seems to be, given the cells below it."""
    values = [value for value in column if value not in _NO_VALUE]
    if cell in _NO_VALUE or not values:
        return _Verdict.UNKNOWN
    if cell.lower() in _USUAL_NAMES:
        return _Verdict.NAME

    # A cell is a value if half of its column has its form, and a name if all of it has another.
    own_form = _form_of(cell)
    forms = [_form_of(value) for value in values]
    if own_form is not None and 2 * forms.count(own_form) >= len(forms):
        return _Verdict.VALUE
    are_all_numbers = set(forms) == {"number"}
    have_one_form = len(forms) > 1 and len(set(forms)) == 1 and forms[0] is not None
    if are_all_numbers or (have_one_form and own_form is None):
        return _Verdict.NAME

    # A label comes again further down. In a column of all kinds of words, so may a name.
    are_labels = len(set(values)) <= max(_FEW_LABELS, len(values) // 2)
    return _Verdict.VALUE if are_labels and cell in values else _Verdict.UNKNOWN


def _form_of(cell: str) -> str | None:
    """What values like this one share, such as `.jpg` or `img_0`. Plain words have no form."""
    if _is_number(cell):
        return "number"
    if cell in BOOLEANS:
        return "boolean"
    mark = _SCHEME_OR_SUFFIX.search(cell)
    if mark:
        return mark[0].lower()
    if re.search(r"\d", cell):  # a date, a time or an id
        return re.sub(r"\d+", "0", cell)
    return None


def _are_numbers_names(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether the numbers in a first row name their columns, as years and pandas' 0, 1, 2 do."""
    places = [place for place, cell in enumerate(first) if _is_number(cell)]
    names = [first[place] for place in places]
    if not names:
        return False
    # pandas counts from the first column, or from the one after its index, which has no name.
    is_counted = names == [str(number) for number in range(len(names))]
    if is_counted and (first[0] == "" or list(first[:2]) == ["0", "1"]):
        return True

    # A rising first row is no scale if every row rises, as sorted measurements do.
    numbers_by_row = []
    for row in below:
        numbers_by_row.append([row[place] for place in places if _is_number(row[place])])
    if _is_a_scale(names):
        return not all(map(_is_a_scale, numbers_by_row))

    # Whole numbers that rise, above measurements that all have fractions.
    cells = [cell for numbers in numbers_by_row for cell in numbers]
    are_whole = all(name.isdecimal() for name in names)
    if len(names) > 1 and are_whole and min(_steps_between(names)) > 0:
        return all("." in cell or "," in cell for cell in cells)

    # One year, above numbers that are all of other sizes.
    if len(names) == 1 and _is_year(names[0]):
        return not any(1000 <= _value_of(cell) < 10_000 for cell in cells)
    return False


def _is_a_scale(numbers: Sequence[str]) -> bool:
    """Whether they are years in order, at least three even steps, or a long rise."""
    steps = _steps_between(numbers)
    if not steps:
        return False
    is_rising = min(steps) > 0
    if all(map(_is_year, numbers)):
        return is_rising or max(steps) < 0
    is_even = len(steps) > 1 and max(steps) - min(steps) < 1e-9
    return is_rising and (is_even or len(steps) > 4)


def _steps_between(numbers: Sequence[str]) -> list[float]:
    values = map(_value_of, numbers)
    return [after - before for before, after in itertools.pairwise(values)]


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_year(number: str) -> bool:
    return len(number) == 4 and number.isdecimal() and int(number) in _YEARS


def _value_of(number: str) -> float:
    return float(number.replace(",", "."))
