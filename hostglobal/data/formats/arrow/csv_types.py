"""Whether a column of CSV is numbers, booleans or text. Nothing that a cell says may be lost.

While a file is scanned, `count_cells` keeps a *census* of each column, as JSON. Once all the files
have been seen, `settle` gives each column a type from those, and `cast` applies it to cells.

A census has the `kinds` of cell that occur, and the count of `numbers`. Its `words` are the other
cells and their counts, for as long as they are few. Its `comma` is one number that has a comma.
It `is_padded` if some cell has spaces around it.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.data import schema
from hostglobal.data.formats.arrow.library import pa, pc

Census = dict[str, Any]

TEXT = "text"  # the kind of a column that is text whatever its other cells are
DECIMAL_COMMAS = " with decimal commas"  # follows the name of a settled type

_BOOLEAN = schema.plain_type("bool")
_LONG_INTEGER = schema.plain_type("int64")

_NAMES = {"str": "str", "string": "str", "text": "str", "int": "int64", "float": "float64"}
_MOST_WORDS = 6  # that a census lists. A column with more is text
_LONGEST_WORD = 40
BOOLEANS = {"True", "TRUE", "true", "False", "FALSE", "false"}
MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", r"\N", "?", "-", ".")

# The kinds of cell that are numbers, or look like them.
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
# A cell is of the first of these kinds that it matches.
_PATTERNS = {
    "whole": _WHOLE,
    "either point": _EITHER_POINT,
    "fraction": _FRACTION,
    "not finite": _NOT_FINITE,
    "either comma": _EITHER_COMMA,
    "thousands comma": _THOUSANDS_COMMA,
    "decimal comma": _DECIMAL_COMMA,
    TEXT: _CODE,
}


class Seen(NamedTuple):
    """The census of a column in one file."""

    file: str
    census: Census
    has_semicolons: bool  # between its cells, as it has where the comma is the decimal mark


SeenInFile = tuple[str, Mapping[str, Seen]]  # the name of a file, and each of its columns


def checked(types: Any) -> dict[str, str]:
    """The argument `types`, with each type by the name of its dtype."""
    if types is None:
        return {}
    if not isinstance(types, Mapping):
        raise ConfigError(f'types must be like {{"id": "str"}}, but is {types!r:.80}.')
    return {column: _dtype_name(column, types[column]) for column in sorted(types)}


def _dtype_name(column: str, stated: Any) -> str:
    spelling = stated
    if isinstance(stated, str):
        spelling = _NAMES.get(stated.lower(), stated.lower())
    try:
        dtype = np.dtype(spelling)
    except TypeError:
        dtype = None
    if dtype is None or dtype.kind not in "Ubiuf":
        raise ConfigError(
            f'the type of {column!r} must be "str", "int", "float", "bool" or a dtype such as '
            f'"float32", but is {stated!r}.'
        )
    return "str" if dtype.kind == "U" else dtype.name


# Counting.


def new_census(kinds: Sequence[str] = ()) -> Census:
    return {"kinds": list(kinds), "numbers": 0, "words": {}, "comma": None, "is_padded": False}


def count_cells(census: Census, cells: Any) -> None:
    """Adds some cells of a column to its census."""
    trimmed = pc.ascii_trim(cells, " ")
    if not trimmed.equals(cells):
        census["is_padded"] = True
    filled = trimmed.filter(pc.not_equal(trimmed, ""))

    # Each pattern takes its cells out, and those that are left at the end are words.
    unmatched = filled
    cells_by_kind = {}
    for kind, pattern in _PATTERNS.items():
        if kind == "either point" and "fraction" in census["kinds"]:
            continue  # this column's points are known to be decimal
        is_match = pc.match_substring_regex(unmatched, pattern)
        matches = unmatched.filter(is_match)
        unmatched = unmatched.filter(pc.invert(is_match))
        if len(matches):
            cells_by_kind[kind] = matches
            if kind.endswith("comma") and census["comma"] is None:
                census["comma"] = matches[0].as_py()
    census["numbers"] += len(filled) - len(unmatched)

    kinds = {*census["kinds"], *cells_by_kind, *_kinds_by_size(cells_by_kind)}
    words = collections.Counter[str](census["words"])
    for count in pc.value_counts(unmatched)[: _MOST_WORDS + 1].to_pylist():
        words[count["values"]] += count["counts"]
    if len(words) > _MOST_WORDS or any(len(word) > _LONGEST_WORD for word in words):
        kinds.add(TEXT)
        words.clear()
    census["words"] = dict(words)
    census["kinds"] = sorted(kinds)


def _kinds_by_size(cells_by_kind: Mapping[str, Any]) -> set[str]:
    """The kinds that the size of some numbers adds.

    What 64 bits cannot hold is text, as an id such as 12e345 is. A whole number is `large` if a
    float would round it.
    """
    kinds = set()
    if "fraction" in cells_by_kind:
        floats = cells_by_kind["fraction"].cast(pa.float64())
        if pc.any(pc.is_inf(floats)).as_py():
            kinds.add(TEXT)

    if "whole" in cells_by_kind:
        try:
            bounds = pc.min_max(cells_by_kind["whole"].cast(pa.int64())).as_py()
        except pa.ArrowInvalid:
            return {TEXT}
        if max(bounds["max"], -bounds["min"]) > 1 << 53:
            kinds.add("large")
    return kinds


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


def settle(files: Sequence[SeenInFile], stated: Mapping[str, str]) -> dict[str, str]:
    """The name of each column's type, from what was seen in each file, and the `stated` types.

    Raises:
      SourceError: The files differ in their columns, or a column's cells may be meant in two ways.
    """
    own_types = []
    for file, columns in files:
        own_types.append((file, {name: _own_type(seen.census) for name, seen in columns.items()}))
    common = schema.settle(own_types, conflicts="text")

    types = {}
    seen_by_column = {name: [columns[name] for _, columns in files] for name in common}
    for name, seen in seen_by_column.items():
        if name in stated:
            types[name] = _stated_reading(name, stated[name], seen)
        else:
            types[name] = _sure_reading(name, common[name].kind, seen)

    if any(settled_type.endswith(DECIMAL_COMMAS) for settled_type in types.values()):
        for name, settled_type in types.items():
            if settled_type == "float64" and name not in stated:
                _refuse_doubtful_points(name, seen_by_column[name])
    return types


def _own_type(census: Census) -> schema.ColumnType:
    """The type that a column's cells in one file call for."""
    kinds = set(census["kinds"])
    if is_empty(census):
        return schema.NULL
    if not kinds and census["words"].keys() <= BOOLEANS:
        return _BOOLEAN
    if census["words"] or TEXT in kinds:
        return schema.TEXT
    if kinds <= {"whole", "large"}:
        return _LONG_INTEGER if "large" in kinds else schema.SMALL_INTEGER
    return schema.TEXT if "large" in kinds else schema.FLOAT


def _sure_reading(column: str, common: str, seen: Sequence[Seen]) -> str:
    """How to read a column whose files have the kind of type `common`. It refuses any doubt."""
    kinds = _kinds_in(seen)
    if common == "str":
        words = {word for in_file in seen for word in in_file.census["words"]}
        if words and kinds and TEXT not in kinds:
            _refuse_stray_words(column, seen, words)
        return "str"
    if common == "bool":
        return "bool"

    # With no number beside them, empty cells and words such as "nan" are text.
    if kinds <= {"not finite"}:
        return "str"
    with_commas = [in_file for in_file in seen if in_file.census["comma"]]
    if with_commas:
        _refuse_doubtful_commas(column, kinds, with_commas)
        return common + DECIMAL_COMMAS
    return common


def _stated_reading(column: str, stated: str, seen: Sequence[Seen]) -> str:
    """How to read a column whose type the user gave. That leaves open only what a comma means."""
    with_commas = [in_file for in_file in seen if in_file.census["comma"]]
    is_float = np.dtype(stated).kind == "f"
    if is_float and with_commas and _are_commas_decimal(column, _kinds_in(seen), with_commas):
        return stated + DECIMAL_COMMAS
    return stated


def _kinds_in(seen: Sequence[Seen]) -> set[str]:
    return {kind for in_file in seen for kind in in_file.census["kinds"]}


def was_once_text(settled_type: str, seen: Sequence[Seen]) -> bool:
    """Whether release 0.1 gave text for a column in which `settle` found values."""
    if settled_type in ("int64", "float64"):
        return any(in_file.census["is_padded"] for in_file in seen)
    return settled_type != "str"


def _refuse_doubtful_points(column: str, seen: Sequence[Seen]) -> None:
    """Refuses a column such as 1.234 in a table with decimal commas, where it may mean 1234."""
    kinds = _kinds_in(seen)
    if "either point" in kinds and "fraction" not in kinds:
        raise SourceError(
            f"every point in the column {column!r} of {seen[0].file} may mark thousands, since "
            f"other columns have decimal commas. If they are decimal, pass types="
            f"{ {column: 'float'} }; if not, save the file without them."
        )


def _refuse_stray_words(column: str, seen: Sequence[Seen], words: set[str]) -> None:
    """Refuses numbers with a rare word among them, such as NA, a total or a second header."""
    number_count = sum(in_file.census["numbers"] for in_file in seen)
    word_count = sum(sum(in_file.census["words"].values()) for in_file in seen)
    are_missing_values = words <= set(MISSING)
    # A total or a repeated header comes once in a file.
    are_rare = word_count <= max(len(seen), number_count // 100)
    if number_count <= word_count or not (are_missing_values or are_rare):
        return

    first = next(in_file for in_file in seen if in_file.census["words"])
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
    """Refuses numbers with commas, unless those are surely decimal.

    They are so only between semicolons. Elsewhere 1,5 may be a list of labels.
    """
    are_decimal = "decimal comma" in kinds and not kinds & {"thousands comma", "fraction"}
    if are_decimal and all(in_file.has_semicolons for in_file in with_commas):
        return

    # The error offers only the readings that every cell allows.
    first = with_commas[0]
    choices = []
    if are_decimal or (kinds <= {"whole", "either comma"} and first.has_semicolons):
        choices.append("'float' if the comma is decimal")
    if "decimal comma" not in kinds:
        choices.append("'int' if it marks thousands in whole numbers")
        if kinds & {"thousands comma", "fraction", "either point"}:
            choices.append("'float' if it marks thousands in any numbers")
    choices.append("'str' if it is text")
    raise SourceError(
        f"the column {column!r} has {first.census['comma']!r} in {first.file}, which can be read "
        f"in several ways. Pass types={{{column!r}: ...}} with {', or '.join(choices)}."
    )


def _are_commas_decimal(column: str, kinds: set[str], with_commas: Sequence[Seen]) -> bool:
    """Whether the commas in a column of floats are decimal, as opposed to marks of thousands."""
    shows_thousands = bool(kinds & {"thousands comma", "fraction"})
    if "decimal comma" in kinds and not shows_thousands:
        return True
    if "decimal comma" not in kinds and shows_thousands:
        return False
    has_semicolons = all(in_file.has_semicolons for in_file in with_commas)
    if has_semicolons and not kinds & {"decimal comma", "either point"}:
        return True
    first = with_commas[0]
    raise SourceError(
        f"the column {column!r} has {first.census['comma']!r} in {first.file}, and its other cells "
        f"do not settle what a comma means. If it marks thousands, pass types={ {column: 'int'} }; "
        "if not, save the file with decimal points."
    )


# Casting.


def cast(cells: Any, settled_type: str) -> Any:
    """Cells of text as values of a type that `settle` named. An empty one is a null."""
    if settled_type == "str":
        return cells
    dtype = np.dtype(settled_type.removesuffix(DECIMAL_COMMAS))
    cells = pc.utf8_trim_whitespace(cells)
    if settled_type.endswith(DECIMAL_COMMAS):
        cells = _without_marks(cells, f"{_DECIMAL_COMMA}|{_EITHER_POINT}", ".")
        cells = pc.replace_substring(cells, ",", ".")

    arrow_type = pa.from_numpy_dtype(dtype)
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    try:
        values = cells.cast(arrow_type)
    except pa.ArrowInvalid:  # which is rare, so plain numbers pay for none of this
        is_missing = pc.is_in(cells, pa.array(MISSING, cells.type))
        cells = pc.if_else(is_missing, None, cells)
        cells = _without_marks(cells, _THOUSANDS_COMMA, ",")
        values = cells.cast(arrow_type)

    # pyarrow makes infinity of a number that is too large. A cell that says "inf" has no digit.
    if dtype.kind == "f":
        infinite = cells.filter(pc.is_inf(values.cast(pa.float64())))
        if pc.any(pc.match_substring_regex(infinite, r"\d")).as_py():
            raise pa.ArrowInvalid(f"a number is too large for {dtype}")
    return values


def _without_marks(cells: Any, pattern: str, mark: str) -> Any:
    """Removes a mark of thousands from the cells that match `pattern`."""
    is_match = pc.match_substring_regex(cells, pattern)
    return pc.if_else(is_match, pc.replace_substring(cells, mark, ""), cells)


def check(cells: Any, stated: str, *, column: str, file: str, first: int) -> None:
    """Raises for the first cell that is not of a stated type. `first` is the number of cell 0."""
    # What a float's commas mean is settled later, from the whole column.
    is_float = np.dtype(stated).kind == "f"
    if _can_cast(cells, stated) or (is_float and _can_cast(cells, stated + DECIMAL_COMMAS)):
        return
    if len(cells) == 1:
        raise SourceError(
            f"{column!r} is {cells[0].as_py()!r:.60} in record {first} of {file}, which is no "
            f"{stated}. Mend that cell, or change types=."
        )

    # pyarrow does not say which cell it was, so that is found by halving.
    half = len(cells) // 2
    check(cells[:half], stated, column=column, file=file, first=first)
    check(cells[half:], stated, column=column, file=file, first=first + half)


def _can_cast(cells: Any, settled_type: str) -> bool:
    try:
        cast(cells, settled_type)
    except pa.ArrowInvalid:
        return False
    return True
