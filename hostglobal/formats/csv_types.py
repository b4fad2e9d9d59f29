"""Whether a column of CSV is numbers or text. Nothing that a cell says may be lost by that."""

import functools
import importlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from hostglobal.errors import ConfigError, SourceError

TEXT, STRAY = "text", "text among numbers"
_NAMES = {"str": "str", "string": "str", "text": "str", "int": "int64", "float": "float64"}
_WHOLE = r"^-?(0|[1-9]\d*)$"
_FRACTION = r"^-?((0|[1-9]\d*)(\.\d+)?|\.\d+)([eE][-+]?\d+)?$"
_NOT_FINITE = r"(?i)^(nan|-?inf(inity)?)$"


def _libraries() -> tuple[Any, Any]:
    return importlib.import_module("pyarrow"), importlib.import_module("pyarrow.compute")


def checked(types: Any) -> dict[str, str]:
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


def kinds_in(cells: Any) -> set[str]:
    pyarrow, compute = _libraries()

    def take_out(pattern: str) -> Any:
        nonlocal cells
        is_match = compute.match_substring_regex(cells, pattern)
        found, cells = cells.filter(is_match), cells.filter(compute.invert(is_match))
        return found

    cells = cells.filter(compute.not_equal(cells, ""))
    whole = take_out(_WHOLE)
    fractions = take_out(_FRACTION)
    found = {"fraction": len(fractions), "not finite": len(take_out(_NOT_FINITE))}
    if compute.any(compute.is_inf(fractions.cast(pyarrow.float64()))).as_py():  # such as 12e345
        return {TEXT}
    try:
        most = compute.min_max(whole.cast(pyarrow.int64())).as_py()
    except pyarrow.ArrowInvalid:  # beyond 64 bits
        return {TEXT}
    is_large = len(whole) and max(most["max"], -most["min"]) > 1 << 53
    found |= {"whole": len(whole), "large": is_large, TEXT: len(cells)}
    take_out(r"^\d+$")  # codes such as 007 are text, and no surprise
    found[STRAY] = 0 < len(cells) <= len(whole) + found["fraction"]
    return {kind for kind, count in found.items() if count}


def has_empty_row(batch: Any) -> bool:
    compute = _libraries()[1]
    empties = [compute.equal(cells, "") for cells in batch.columns]
    return len(empties) > 1 and bool(compute.any(functools.reduce(compute.and_, empties)).as_py())


def has_rows_in_a_cell(batch: Any, columns: int) -> bool:
    """Whether a cell has line breaks, and just the tabs that rows would have between them."""
    compute = _libraries()[1]
    for cells in batch.columns if columns > 1 else ():
        breaks, tabs = (np.asarray(compute.count_substring(cells, x)) for x in "\n\t")
        if ((breaks > 0) & (tabs == breaks * (columns - 1))).any():
            return True
    return False


def type_for(kinds: Set[str]) -> str:
    """A `large` whole number would lose digits as a float."""
    is_float = bool(kinds & {"fraction", "not finite"})
    if TEXT in kinds or not kinds & {"whole", "fraction"} or (is_float and "large" in kinds):
        return "str"
    return "float64" if is_float else "int64"


def cast(cells: Any, kind: str) -> Any:
    if kind == "str":
        return cells
    pyarrow, compute = _libraries()
    cells = compute.utf8_trim_whitespace(cells)
    present = compute.if_else(compute.equal(cells, ""), None, cells)
    values = present.cast(pyarrow.from_numpy_dtype(np.dtype(kind)))
    if np.dtype(kind).kind == "f":
        infinite = cells.filter(compute.is_inf(values.cast(pyarrow.float64())))
        if compute.any(compute.match_substring_regex(infinite, r"\d")).as_py():
            raise pyarrow.ArrowInvalid(f"a number is too large for {kind}")
    return values


def check(cells: Any, kind: str, column: str, file: str, first: int) -> None:
    """`first` is the number of the first cell's record."""
    try:
        cast(cells, kind)
    except _libraries()[0].ArrowInvalid:
        if len(cells) > 1:
            half = len(cells) // 2
            check(cells[:half], kind, column, file, first)
            check(cells[half:], kind, column, file, first + half)
        raise SourceError(
            f"{column!r} is {cells[0].as_py()!r:.60} in record {first} of {file}, which is no "
            f"{kind}. Mend that cell, or change types=."
        ) from None
