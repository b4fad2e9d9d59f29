"""A shard's values for one column, which views filter and split by.

A column is named by a key, by a dotted path into nested values, or as `len(name)`. A key that is
spelt just so wins over both.
"""

import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence, Sized
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError, suggest

_ABSENT: Any = object()
_AT_ONCE = 4096


class Column(NamedTuple):
    values: np.ndarray  # numbers, bools or objects; anything where the value is null
    is_null: np.ndarray
    # If no example has the column: the names that were found in its place.
    alternatives: list[str] | None = None

    def take(self, rows: np.ndarray | slice) -> "Column":
        return Column(self.values[rows], self.is_null[rows], self.alternatives)


class NoColumnError(SourceError):
    """No example has a column of some name."""


def no_column(name: str, choices: Sequence[str]) -> NoColumnError:
    return NoColumnError(
        f"no example has the column {name!r}. {suggest(name, choices)} If the source was opened "
        "with columns=, it must be among those."
    )


def is_missing(value: Any) -> bool:
    """Whether it is None, or what numpy and pandas have in place of a null: NaN, NaT or NA."""
    if isinstance(value, str | int):
        return False
    if isinstance(value, float | np.floating | Decimal):
        return math.isnan(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    return value is None or type(value).__name__ in ("NaTType", "NAType")


def missing_in(column: Column) -> np.ndarray:
    """Which of a column's values are missing."""
    values = column.values
    if values.dtype.kind == "f":
        return np.asarray(column.is_null | np.isnan(values))
    if values.dtype != object or set(map(type, values)) <= {str, type(None)}:
        return column.is_null
    return np.asarray(column.is_null | np.fromiter(map(is_missing, values), bool, len(values)))


def inside_len(name: str) -> str | None:
    """`text` for `len(text)`."""
    return name[4:-1].strip() if name.startswith("len(") and name.endswith(")") else None


def first_key(name: str, keys: Container[str]) -> tuple[str, str | None] | None:
    """The longest of `keys` that a dotted name starts with, and the rest of the name."""
    if name in keys:
        return name, None
    for at in reversed(range(len(name))):
        if name[at] == "." and name[:at] in keys:
            return name[:at], name[at + 1 :]
    return None


def top_key(name: str, keys: Container[str]) -> str | None:
    """Which of an example's keys a column needs."""
    found = first_key(name, keys) or first_key(inside_len(name) or name, keys)
    return found and found[0]


def value_in(example: Any, name: str) -> Any:
    """None for a null; it raises `KeyError` if the example has no such column."""
    if (found := _value(example, name)) is _ABSENT:
        raise KeyError(name)
    return found


def _value(node: Any, name: str) -> Any:
    if not isinstance(node, Mapping):
        return _ABSENT
    if name in node:
        return node[name]
    if (inner := inside_len(name)) is not None:
        value = _value(node, inner)
        if value is None or value is _ABSENT:
            return value
        if not isinstance(value, Sized) or (isinstance(value, np.ndarray) and not value.ndim):
            raise SourceError(f"{name} needs text or a list, but {inner!r} is {value!r:.60}.")
        return len(value)
    found = first_key(name, node)
    return _ABSENT if found is None else _value(node[found[0]], found[1] or "")


def columns_in(examples: Iterable[Any], names: Sequence[str]) -> dict[str, Column]:
    pieces: dict[str, list[Column]] = {name: [] for name in names}
    rest = iter(examples)
    while rows := [
        ([_value(example, name) for name in names], paths_in(example) if not i else [])
        for i, example in enumerate(itertools.islice(rest, _AT_ONCE))
    ]:
        for name, values in zip(names, zip(*(row for row, _ in rows))):
            column = column_of([None if each is _ABSENT else each for each in values])
            is_absent = all(each is _ABSENT for each in values)
            pieces[name].append(column._replace(alternatives=rows[0][1] if is_absent else None))
    return {name: joined(each) for name, each in pieces.items()}


def paths_in(example: Any, depth: int = 3) -> list[str]:
    found = []
    for key, value in example.items() if isinstance(example, Mapping) and depth else ():
        found += [str(key), *(f"{key}.{path}" for path in paths_in(value, depth - 1))]
    return found[:200]


def column_of(values: Sequence[Any]) -> Column:
    """An array of one number counts as that number, since TFRecord's features are all arrays."""
    kinds = set(map(type, values))
    if np.ndarray in kinds:
        values = [x.flat[0] if type(x) is np.ndarray and x.size == 1 else x for x in values]
        kinds = set(map(type, values))
    is_null = np.fromiter((each is None for each in values), bool, len(values))
    kinds.discard(type(None))
    if len(kinds) == 1 and issubclass(kind := kinds.pop(), int | float | np.number | np.bool_):
        filled = [kind(0) if each is None else each for each in values]
        if (numbers := np.array(filled)).dtype.kind == np.array(kind(0)).dtype.kind:
            return Column(numbers, is_null)
    return Column(np.fromiter(values, object, len(values)), is_null)


def joined(pieces: Sequence[Column]) -> Column:
    if not pieces:
        return Column(np.zeros(0, object), np.zeros(0, bool), [])
    dtypes = {each.values.dtype for each in pieces if not each.is_null.all()}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(object)

    def values_of(piece: Column) -> np.ndarray:
        if piece.values.dtype == dtype:
            return piece.values
        if piece.is_null.all():
            return np.zeros(len(piece.values), dtype)
        return np.fromiter(piece.values, object, len(piece.values))  # each keeps its own type

    is_absent = all(each.alternatives is not None for each in pieces)
    return Column(
        np.concatenate([values_of(each) for each in pieces]),
        np.concatenate([each.is_null for each in pieces]),
        pieces[0].alternatives if is_absent else None,
    )
