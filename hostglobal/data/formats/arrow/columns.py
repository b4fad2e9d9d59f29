"""Reads the columns that views filter and split by, straight from Arrow's record batches.

Numbers, text and lengths are read as whole arrays, with no Python object for a number or a length.
Anything rarer is taken from the examples, as it is for other formats.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hostglobal.data.examples.columns import Column, columns_in, first_key, inside_len, joined
from hostglobal.data.examples.containers import one_by_one
from hostglobal.data.formats.arrow.library import pa, pc
from hostglobal.data.formats.arrow.values import columns_of, is_dictionary, nulls_of, numbers_of

_NUMBERS = ("int", "uint", "float", "double", "bool")  # how the names of their types start


def columns_in_batches(batches: Iterable[Any], names: Sequence[str]) -> dict[str, Column]:
    """All the values that some record batches have for each of these columns."""
    pieces: dict[str, list[Column]] = {name: [] for name in names}
    for batch in batches:
        arrays = dict(zip(batch.schema.names, batch.columns))
        for name in names:
            column = _simple_column(arrays, name)
            if column is None:
                examples = one_by_one(columns_of(batch))
                column = columns_in(examples, [name])[name]
            pieces[name].append(column)
    return {name: joined(of_name) for name, of_name in pieces.items()}


def _simple_column(arrays: dict[str, Any], name: str) -> Column | None:
    """A column of numbers, text, bytes or lengths; or None if it is anything else."""
    measured_name = None if name in arrays else inside_len(name)
    array = _array_at(arrays, measured_name or name)
    if array is not None and measured_name is not None:
        array = _lengths(array)
    if array is None:
        return None

    kind = _kind_of(array)
    if kind in ("string", "binary"):
        return Column(np.fromiter(array.to_pylist(), object, len(array)), nulls_of(array))
    if not kind.startswith(_NUMBERS):
        return None
    values = numbers_of(array)
    is_null = nulls_of(array)
    values[is_null] = 0
    return Column(values, is_null)


def _array_at(arrays: dict[str, Any], name: str) -> Any:
    """The array of a column, or of the field that a dotted name leads to; or else None."""
    split_name = first_key(name, arrays)
    if split_name is None:
        return None
    key, inner_name = split_name
    array = arrays[key]
    if is_dictionary(array.type):
        array = array.dictionary_decode()
    if inner_name is None:
        return array

    if not pa.types.is_struct(array.type):
        return None
    fields = {field.name: values for field, values in zip(array.type, array.flatten())}
    return _array_at(fields, inner_name)


def _lengths(array: Any) -> Any:
    """The `len` of each value, or None if they are not text, bytes or lists."""
    kind = _kind_of(array)
    if kind == "string":
        lengths = pc.utf8_length(array)
    elif kind == "binary":
        lengths = pc.binary_length(array)
    elif kind.startswith("list<"):
        lengths = pc.list_value_length(array)
    else:
        return None
    return lengths.cast(pa.int64())


def _kind_of(array: Any) -> str:
    return str(array.type).removeprefix("large_")
