"""Columns of Arrow data for views, with no Python object for a number or a length."""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hostglobal.data.examples.columns import Column, columns_in, first_key, inside_len, joined
from hostglobal.data.examples.containers import one_by_one
from hostglobal.data.formats.arrow.values import columns_of


def columns_in_batches(batches: Iterable[Any], names: Sequence[str]) -> dict[str, Column]:
    pieces: dict[str, list[Column]] = {name: [] for name in names}
    for batch in batches:
        for name in names:
            found = _simple_column(dict(zip(batch.schema.names, batch.columns)), name)
            pieces[name].append(found or columns_in(one_by_one(columns_of(batch)), [name])[name])
    return {name: joined(each) for name, each in pieces.items()}


def _simple_column(arrays: dict[str, Any], name: str) -> Column | None:
    """None for what is rare, and is left to the examples."""
    pyarrow, compute = map(importlib.import_module, ("pyarrow", "pyarrow.compute"))
    inner = None if name in arrays else inside_len(name)
    if (array := _array_at(arrays, inner or name)) is None:
        return None
    kind = str(array.type).removeprefix("large_")
    if inner is not None:
        lengths = {"string": compute.utf8_length, "binary": compute.binary_length}
        if (length := lengths.get(kind)) is None and not kind.startswith("list<"):
            return None
        array = (length or compute.list_value_length)(array).cast(pyarrow.int64())
        kind = "int64"
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    if kind in ("string", "binary"):
        return Column(array.to_numpy(zero_copy_only=False), is_null)
    if kind.startswith(("int", "uint", "float", "double", "bool")):
        zero = pyarrow.scalar(0).cast(array.type)
        return Column(np.asarray(array.fill_null(zero) if array.null_count else array), is_null)
    return None


def _array_at(arrays: dict[str, Any], name: str) -> Any:
    if (found := first_key(name, arrays)) is None:
        return None
    array, rest = arrays[found[0]], found[1]
    array = array.dictionary_decode() if hasattr(array, "dictionary_decode") else array
    if rest is None:
        return array
    if not str(array.type).startswith("struct<"):
        return None
    return _array_at(dict(zip((field.name for field in array.type), array.flatten())), rest)
