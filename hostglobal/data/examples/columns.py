"""A shard's values for one column, which views filter and split by.

A column is named by a key, by a dotted path into nested values, or as `len(name)`. A key that is
spelt just so wins over both.

The first half of this module finds a named value in one example. The second half gathers those of
many examples into a `Column`, which unlike a leaf of a batch may have nulls.
"""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Sized
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError, suggest
from hostglobal.data.lazy.array import Lazy

_ABSENT: Any = object()  # the value of a column that an example lacks, whereas a null is None
_EXAMPLES_AT_ONCE = 4096  # whose values are held as Python objects
_MOST_PATHS = 200
VALUES_IN_A_PIECE = 2048  # of a column that is streamed


class Column(NamedTuple):
    """The values of one column, for some examples.

    Attributes:
      values: Numbers, bools or objects. Where a value is null, there may be anything.
      is_null: Which are null.
      alternatives: If no example has the column, the names that were found in its place.
      dimensions: If some values stand for arrays of one item, the dimensions that each had.
    """

    values: np.ndarray
    is_null: np.ndarray
    alternatives: list[str] | None = None
    dimensions: np.ndarray | None = None

    def take(self, rows: np.ndarray | slice) -> "Column":
        dimensions = None if self.dimensions is None else self.dimensions[rows]
        return Column(self.values[rows], self.is_null[rows], self.alternatives, dimensions)


class NoColumnError(SourceError):
    """No example has a column of some name."""


def no_column(name: str, choices: Sequence[str]) -> NoColumnError:
    """The error for a column that no example has, which suggests one of `choices`."""
    return NoColumnError(
        f"no example has the column {name!r}. {suggest(name, choices)} If the source was opened "
        "with columns=, it must be among those. After tokenizing, a map sees only those in keep=."
    )


# Names.


def inside_len(name: str) -> str | None:
    """Gives `text` for `len(text)`, and None for a name of any other form."""
    if name.startswith("len(") and name.endswith(")"):
        return name[len("len(") : -1].strip()
    return None


def first_key(name: str, keys: Container[str]) -> tuple[str, str | None] | None:
    """The longest of `keys` that a dotted name starts with, and the rest of the name."""
    if name in keys:
        return name, None
    dot = name.rfind(".")
    while dot >= 0:
        if name[:dot] in keys:
            return name[:dot], name[dot + 1 :]
        dot = name.rfind(".", 0, dot)
    return None


def top_key(name: str, keys: Container[str]) -> str | None:
    """Which of an example's keys a column needs, or None if it is under none of them."""
    split = first_key(name, keys)
    measured_name = inside_len(name)
    if split is None and measured_name:
        split = first_key(measured_name, keys)
    return None if split is None else split[0]


def paths_in(example: Any, levels: int = 3) -> list[str]:
    """The names of an example's columns, nested ones too, for an error to suggest."""
    if levels == 0 or not isinstance(example, Mapping):
        return []
    paths = []
    for key, value in example.items():
        paths.append(str(key))
        paths += [f"{key}.{path}" for path in paths_in(value, levels - 1)]
    return paths[:_MOST_PATHS]


# One example's value.


def value_in(example: Any, name: str) -> Any:
    """An example's value for a column, or None for a null. It raises `KeyError` if it has none."""
    value = _value(example, name)
    if value is _ABSENT:
        raise KeyError(name)
    return value


def _value(node: Any, name: str) -> Any:
    """As `value_in`, but it gives `_ABSENT` and does not raise."""
    if not isinstance(node, Mapping):
        return _ABSENT
    if name in node:
        return node[name]

    measured_name = inside_len(name)
    if measured_name is not None:
        value = _value(node, measured_name)
        if value is None or value is _ABSENT:
            return value
        if not isinstance(value, Sized) or (isinstance(value, np.ndarray) and value.ndim == 0):
            raise SourceError(
                f"{name} needs text or a list, but {measured_name!r} is {value!r:.60}."
            )
        return len(value)

    split = first_key(name, node)
    if split is None:
        return _ABSENT
    key, nested_name = split
    assert nested_name is not None  # since the whole name is no key
    return _value(node[key], nested_name)


def is_missing(value: Any) -> bool:
    """Whether it is None, or what numpy and pandas have in place of a null: NaN, NaT or NA."""
    if isinstance(value, str | int):
        return False
    if isinstance(value, float | np.floating | Decimal):
        return math.isnan(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    return value is None or type(value).__name__ in ("NaTType", "NAType")


# Many examples' values.


def missing_in(column: Column) -> np.ndarray:
    """Which of a column's values are missing."""
    values = column.values
    if values.dtype.kind == "f":
        return np.asarray(column.is_null | np.isnan(values))
    # Only objects that are not text need to be asked one by one.
    if values.dtype != object or set(map(type, values)) <= {str, type(None)}:
        return column.is_null
    return np.asarray(column.is_null | np.fromiter(map(is_missing, values), bool, len(values)))


def columns_in(examples: Iterable[Any], names: Sequence[str]) -> dict[str, Column]:
    """Gathers some columns of any number of examples, without keeping the examples."""
    pieces: dict[str, list[Column]] = {name: [] for name in names}
    remaining = iter(examples)
    while True:
        rows: list[list[Any]] = []
        paths: list[str] = []
        for example in itertools.islice(remaining, _EXAMPLES_AT_ONCE):
            if not rows:
                paths = paths_in(example)
            rows.append([_value(example, name) for name in names])
        if not rows:
            return {name: joined(pieces[name]) for name in pieces}

        for name, values in zip(names, zip(*rows)):
            # An example that lacks a column has a null there, unless all of them do.
            piece = column_of([None if value is _ABSENT else value for value in values])
            if all(value is _ABSENT for value in values):
                piece = piece._replace(alternatives=paths)
            pieces[name].append(piece)


def column_in_pieces(examples: Iterable[Any], name: str) -> Iterator[Column]:
    """One column of any number of examples, as consecutive pieces that are not empty."""
    remaining = iter(examples)
    while True:
        piece = columns_in(itertools.islice(remaining, VALUES_IN_A_PIECE), [name])[name]
        if not len(piece.values):
            return
        yield piece


def column_of(values: Sequence[Any]) -> Column:
    """Makes a column of values, in which None is a null. It has numbers if all are of one type."""
    types = set(map(type, values))
    if Lazy in types:
        values = [np.asarray(value)[()] if type(value) is Lazy else value for value in values]
        types = set(map(type, values))

    dimensions = None
    if np.ndarray in types:
        # An array of one number counts as that number, since TFRecord's features are all arrays.
        values = list(values)
        dimensions = np.zeros(len(values), np.int8)
        for row, value in enumerate(values):
            if type(value) is np.ndarray and value.size == 1:
                values[row] = value.flat[0]
                dimensions[row] = value.ndim
        types = set(map(type, values))
    is_null = np.fromiter((value is None for value in values), bool, len(values))
    types.discard(type(None))

    only_type = types.pop() if len(types) == 1 else object
    if issubclass(only_type, int | float | np.number | np.bool_):
        zero = only_type(0)
        numbers = np.array([zero if value is None else value for value in values])
        # numpy makes floats or objects of integers that are too large, and those stay as they are.
        if numbers.dtype.kind == np.array(zero).dtype.kind:
            return Column(numbers, is_null, dimensions=dimensions)
    return Column(np.fromiter(values, object, len(values)), is_null, dimensions=dimensions)


def joined(pieces: Sequence[Column]) -> Column:
    """One column from consecutive pieces. If their dtypes differ, its values are objects."""
    if not pieces:
        return Column(np.zeros(0, object), np.zeros(0, bool), alternatives=[])

    # A piece that has only nulls has no say in the dtype.
    dtypes = {piece.values.dtype for piece in pieces if not piece.is_null.all()}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(object)

    def values_of(piece: Column) -> np.ndarray:
        if piece.values.dtype == dtype:
            return piece.values
        if piece.is_null.all():
            return np.zeros(len(piece.values), dtype)
        return np.fromiter(piece.values, object, len(piece.values))  # each keeps its own type

    def dimensions_of(piece: Column) -> np.ndarray:
        if piece.dimensions is None:
            return np.zeros(len(piece.values), np.int8)
        return piece.dimensions

    dimensions = None
    if any(piece.dimensions is not None for piece in pieces):
        dimensions = np.concatenate([dimensions_of(piece) for piece in pieces])

    is_absent = all(piece.alternatives is not None for piece in pieces)
    return Column(
        values=np.concatenate([values_of(piece) for piece in pieces]),
        is_null=np.concatenate([piece.is_null for piece in pieces]),
        alternatives=pieces[0].alternatives if is_absent else None,
        dimensions=dimensions,
    )
