"""Whether a column of CSV is numbers, booleans or text. Nothing that a cell says may be lost.

While a file is scanned, `count_cells` keeps a *census* of each column, as JSON. Once all the files
have been seen, `type_for` settles each column's type from those, and `cast` applies it to cells.

A census has the `kinds` of cell that occur, and the count of `numbers`. Its `words` are the other
cells and their counts, for as long as they are few. Its `comma` is one number that has a comma.
It `is_padded` if some cell has spaces around it.
"""

import collections
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import ConfigError, SourceError

Census = dict[str, Any]

TEXT = "text"  # the kind of a column that is text whatever its other cells are
DECIMAL_COMMAS = " with decimal commas"  # follows the name of a settled type

_NAMES = {"str": "str", "string": "str", "text": "str", "int": "int64", "float": "float64"}
_MOST_WORDS = 6
BOOLEANS = {"True", "TRUE", "true", "False", "FALSE", "false"}
MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", r"\N", "?", "-", ".")

_WHOLE = r"^-?(0|[1-9]\d*)$"
_FRACTION = r"^-?((0|[1-9]\d*)(\.\d+)?|\.\d+)([eE][-+]?\d+)?$"
_NOT_FINITE = r"(?i)^(nan|-?inf(inity)?)$"
_CODE = r"^\d+$"  # if it is no whole number, as 007 is not
# In 1,234 and 1.234, the mark may be a decimal one or one of thousands. The others are plain.
_EITHER_COMMA = r"^-?[1-9]\d{0,2},\d{3}$"
_EITHER_POINT = r"^-?[1-9]\d{0,2}\.\d{3}$"
_THOUSANDS_COMMA = r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$"
_DECIMAL_COMMA = (
    r"^-?((0|[1-9]\d*|[1-9]\d{0,2}(\.\d{3})+),\d+([eE][-+]?\d+)?|[1-9]\d{0,2}(\.\d{3}){2,})$"
)


class Seen(NamedTuple):
    """The census of a column in one file."""

    file: str
    census: Census
    has_semicolons: bool  # between its cells, as it has where the comma is the decimal mark


def _libraries() -> tuple[Any, Any]:
    return importlib.import_module("pyarrow"), importlib.import_module("pyarrow.compute")


def checked(types: Any) -> dict[str, str]:
    """The argument `types`, with each type by the name of its dtype."""
    if not isinstance(types, Mapping | None):
        raise ConfigError(f'types must be like {{"id": "str"}}, but is {types!r:.80}.')
    return {column: _name_of(column, kind) for column, kind in sorted((types or {}).items())}


def _name_of(column: str, kind: Any) -> str:
    try:
        dtype = np.dtype(_NAMES.get(kind.lower(), kind.lower()) if isinstance(kind, str) else kind)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "Ubiuf":
        raise ConfigError(
            f'the type of {column!r} must be "str", "int", "float", "bool" or a dtype such as '
            f'"float32", but is {kind!r}.'
        )
    return "str" if dtype.kind == "U" else dtype.name


# Counting.


def new_census(kinds: Sequence[str] = ()) -> Census:
    return {"kinds": list(kinds), "numbers": 0, "words": {}, "comma": None, "is_padded": False}


def count_cells(census: Census, cells: Any) -> None:
    """Adds some cells of a column to its census."""
    pyarrow, compute = _libraries()
    rest = compute.ascii_trim(cells, " ")
    if not rest.equals(cells):
        census["is_padded"] = True
    rest = rest.filter(compute.not_equal(rest, ""))
    filled_count = len(rest)

    # Each pattern takes its cells out of the rest, so the order matters.
    found = {}
    for kind, pattern in [
        ("whole", _WHOLE),
        ("either point", _EITHER_POINT),
        ("fraction", _FRACTION),
        ("not finite", _NOT_FINITE),
        ("either comma", _EITHER_COMMA),
        ("thousands comma", _THOUSANDS_COMMA),
        ("decimal comma", _DECIMAL_COMMA),
        (TEXT, _CODE),
    ]:
        if kind == "either point" and "fraction" in census["kinds"]:
            continue  # this column's points are known to be decimal
        is_match = compute.match_substring_regex(rest, pattern)
        found[kind] = rest.filter(is_match)
        rest = rest.filter(compute.invert(is_match))
        if kind.endswith("comma") and len(found[kind]):
            census["comma"] = census["comma"] or found[kind][0].as_py()
    kinds = {kind for kind, matches in found.items() if len(matches)}
    census["numbers"] += filled_count - len(rest)

    # What 64 bits cannot hold is text, as an id such as 12e345 is.
    if compute.any(compute.is_inf(found["fraction"].cast(pyarrow.float64()))).as_py():
        kinds.add(TEXT)
    try:
        bounds = compute.min_max(found["whole"].cast(pyarrow.int64())).as_py()
        if "whole" in kinds and max(bounds["max"], -bounds["min"]) > 1 << 53:
            kinds.add("large")
    except pyarrow.ArrowInvalid:
        kinds.add(TEXT)

    words = collections.Counter[str](census["words"])
    for each in compute.value_counts(rest)[: _MOST_WORDS + 1].to_pylist():
        words[each["values"]] += each["counts"]
    if len(words) > _MOST_WORDS or any(len(word) > 40 for word in words):
        kinds.add(TEXT)
        words.clear()
    census["words"] = dict(words)
    census["kinds"] = sorted(kinds.union(census["kinds"]))


def is_empty(census: Census) -> bool:
    return not census["kinds"] and not census["words"]


def is_surely_text(census: Census, *, has_numbers: bool) -> bool:
    """Whether the census of a few cells proves a column to be text.

    `has_numbers` says whether the rest of the column has plain numbers.
    """
    has_numbers = has_numbers or bool(census["kinds"])
    has_plain_word = bool(census["words"].keys() - BOOLEANS)
    return TEXT in census["kinds"] or (has_plain_word and not has_numbers)


# Settling.


def type_for(column: str, seen: Sequence[Seen], stated: str | None) -> str:
    """The name of a column's type, from what was seen of it in each file, and from `types`.

    Raises:
      SourceError: Its cells may be meant in two ways, and `types` does not say which.
    """
    kinds = {kind for each in seen for kind in each.census["kinds"]}
    with_commas = [each for each in seen if each.census["comma"]]
    if stated is not None:
        is_float = np.dtype(stated).kind == "f"
        if is_float and with_commas and _are_commas_decimal(column, kinds, with_commas):
            return stated + DECIMAL_COMMAS
        return stated

    if TEXT in kinds:
        return "str"
    words = {word for each in seen for word in each.census["words"]}
    if words:
        if not kinds:
            return "bool" if words <= BOOLEANS else "str"
        _refuse_stray_words(column, seen, words)
        return "str"

    # A `large` whole number would lose digits as a float.
    is_float = bool(kinds - {"whole", "large"})
    if kinds <= {"not finite"} or (is_float and "large" in kinds):
        return "str"
    if with_commas:
        _refuse_doubtful_commas(column, kinds, with_commas)
        return "float64" + DECIMAL_COMMAS
    return "float64" if is_float else "int64"


def was_once_text(kind: str, seen: Sequence[Seen]) -> bool:
    """Whether earlier releases gave text for a column in which `type_for` found values."""
    if kind in ("int64", "float64"):
        return any(each.census["is_padded"] for each in seen)
    return kind != "str"


def refuse_doubtful_points(column: str, seen: Sequence[Seen]) -> None:
    """For a table with decimal commas, where 1.234 more likely means 1234."""
    kinds = {kind for each in seen for kind in each.census["kinds"]}
    if "either point" in kinds and "fraction" not in kinds:
        raise SourceError(
            f"every point in the column {column!r} of {seen[0].file} may mark thousands, since "
            f"other columns have decimal commas. If they are decimal, pass types="
            f"{ {column: 'float'} }; if not, save the file without them."
        )


def _refuse_stray_words(column: str, seen: Sequence[Seen], words: set[str]) -> None:
    """Refuses numbers with a rare word among them, such as NA, a total or a second header."""
    number_count = sum(each.census["numbers"] for each in seen)
    word_count = sum(sum(each.census["words"].values()) for each in seen)
    are_missing_values = words <= set(MISSING)
    are_rare = word_count <= max(len(seen), number_count // 100)
    if number_count <= word_count or not (are_missing_values or are_rare):
        return

    first = next(each for each in seen if each.census["words"])
    word = next(iter(first.census["words"]))
    if are_missing_values:
        as_numbers = f"Pass types={ {column: 'float'} } or 'int' to read such cells as nulls"
    else:
        as_numbers = "Mend that cell or delete its row"
    raise SourceError(
        f"the column {column!r} is numbers, but has {word!r} in {first.file}. {as_numbers}, or "
        f"pass types={ {column: 'str'} } to read the column as text."
    )


def _refuse_doubtful_commas(column: str, kinds: set[str], with_commas: Sequence[Seen]) -> None:
    """Commas are surely decimal only between semicolons. Elsewhere 1,5 may be a list of labels."""
    are_decimal = "decimal comma" in kinds and not kinds & {"thousands comma", "fraction"}
    if are_decimal and all(each.has_semicolons for each in with_commas):
        return

    first = with_commas[0]
    choices = []
    if are_decimal or (kinds <= {"whole", "either comma"} and first.has_semicolons):
        choices.append("'float' if the comma is decimal")
    if "decimal comma" not in kinds:
        choices.append("'int' if it marks thousands in whole numbers")
        if kinds & {"thousands comma", "fraction", "either point"}:
            choices.append("'float' if it marks thousands in any numbers")
    raise SourceError(
        f"the column {column!r} has {first.census['comma']!r} in {first.file}, which can be read "
        f"in several ways. Pass types={{{column!r}: ...}} with "
        + ", or ".join([*choices, "'str' if it is text."])
    )


def _are_commas_decimal(column: str, kinds: set[str], with_commas: Sequence[Seen]) -> bool:
    """Whether the commas in a column of floats are decimal, as opposed to marks of thousands."""
    shows_thousands = bool(kinds & {"thousands comma", "fraction"})
    if "decimal comma" in kinds and not shows_thousands:
        return True
    if "decimal comma" not in kinds and shows_thousands:
        return False
    has_semicolons = all(each.has_semicolons for each in with_commas)
    if has_semicolons and not kinds & {"decimal comma", "either point"}:
        return True
    first = with_commas[0]
    raise SourceError(
        f"the column {column!r} has {first.census['comma']!r} in {first.file}, and its other cells "
        f"do not settle what a comma means. If it marks thousands, pass types={ {column: 'int'} }; "
        "if not, save the file with decimal points."
    )


# Casting.


def cast(cells: Any, kind: str) -> Any:
    """Cells of text as values of a type that `type_for` named. An empty one is a null."""
    if kind == "str":
        return cells
    pyarrow, compute = _libraries()
    dtype = np.dtype(kind.removesuffix(DECIMAL_COMMAS))
    cells = compute.utf8_trim_whitespace(cells)
    if kind.endswith(DECIMAL_COMMAS):
        cells = _without_marks(cells, f"{_DECIMAL_COMMA}|{_EITHER_POINT}", ".")
        cells = compute.replace_substring(cells, ",", ".")

    arrow_type = pyarrow.from_numpy_dtype(dtype)
    cells = compute.if_else(compute.equal(cells, ""), None, cells)
    try:
        values = cells.cast(arrow_type)
    except pyarrow.ArrowInvalid:  # which is rare, so plain numbers pay for none of this
        is_missing = compute.is_in(cells, pyarrow.array(MISSING, cells.type))
        cells = _without_marks(compute.if_else(is_missing, None, cells), _THOUSANDS_COMMA, ",")
        values = cells.cast(arrow_type)

    if dtype.kind == "f":
        infinite = cells.filter(compute.is_inf(values.cast(pyarrow.float64())))
        if compute.any(compute.match_substring_regex(infinite, r"\d")).as_py():
            raise pyarrow.ArrowInvalid(f"a number is too large for {dtype}")
    return values


def _without_marks(cells: Any, pattern: str, mark: str) -> Any:
    """Removes a mark of thousands from the cells that match `pattern`."""
    compute = _libraries()[1]
    is_match = compute.match_substring_regex(cells, pattern)
    return compute.if_else(is_match, compute.replace_substring(cells, mark, ""), cells)


def check(cells: Any, kind: str, column: str, file: str, first: int) -> None:
    """Raises for the first cell that is not of a stated type. `first` is the number of cell 0."""
    # What a float's commas mean is settled later, from the whole column.
    readings = [kind, kind + DECIMAL_COMMAS] if np.dtype(kind).kind == "f" else [kind]
    for reading in readings:
        try:
            cast(cells, reading)
        except _libraries()[0].ArrowInvalid:
            continue
        return

    if len(cells) == 1:
        raise SourceError(
            f"{column!r} is {cells[0].as_py()!r:.60} in record {first} of {file}, which is no "
            f"{kind}. Mend that cell, or change types=."
        )
    half = len(cells) // 2
    check(cells[:half], kind, column, file, first)
    check(cells[half:], kind, column, file, first + half)
