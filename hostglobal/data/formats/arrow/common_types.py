"""The types that the columns of many files have in common.

A file may say less than others: what is always null in it has no type there, its structs may lack
fields, and its numbers may be narrower. Its rows are given the common types and fields, whichever
other files are read.
"""

import functools
import itertools
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.formats.arrow.values import AMONG_FLOATS, JSON_TYPE, VENDOR, is_list

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def type_name(kind: Any) -> str:
    """The same for types that give the same values. The cache keeps it, so it must not change."""
    if hasattr(kind, "value_type"):
        inner = type_name(kind.value_type)
        return inner if hasattr(kind, "index_type") else f"list<{inner}>"
    if str(kind).startswith("struct"):
        return "struct<" + ", ".join(f"{f.name}: {type_name(f.type)}" for f in kind) + ">"
    return str(kind).replace("large_", "")


def common_types(files: Sequence[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """The type of each column, from the name of each file and the types of its own columns."""
    # pandas writes its index only where that is not a plain range, so some files may lack it.
    shared = set.intersection(*(set(types) for _, types in files))
    files = [(name, _compared_types(types, shared)) for name, types in files]

    first_name, first_types = files[0]
    common = dict(first_types)
    for name, types in files[1:]:
        odd_columns = types.keys() ^ common.keys()
        if odd_columns:
            raise SourceError(
                f"{first_name} and {name} differ in the columns {sorted(odd_columns)}. Pass "
                "columns= with those that all files have."
            )
        for column, kind in types.items():
            if _conflict(common[column], kind):
                unlike = ((n, x[column]) for n, x in files if _conflict(x[column], kind))
                where, other = next(unlike, ("the files before", common[column]))
                raise SourceError(
                    f"column {column!r} is {type_name(_plain(other))} in {where}, but "
                    f"{type_name(_plain(kind))} in {name}. Write them alike, or leave it out with "
                    "columns=."
                )
            common[column] = _filled(common[column], kind)
    return common


def _compared_types(types: Mapping[str, Any], shared: set[str]) -> dict[str, Any]:
    """A file's types as they are read, without an index of pandas that is not `shared` by all."""
    return {
        name: _takeable(kind)
        for name, kind in types.items()
        if name in shared or not _PANDAS_INDEX.fullmatch(name)
    }


def filled(batch: Any, common: Mapping[str, Any]) -> Any:
    """A record batch, with whatever `common` says of its columns and its own types do not."""
    for place, field in enumerate(batch.schema if common else ()):
        kind = settled_type(field.type, common.get(field.name, field.type))
        if kind != field.type:
            batch = batch.set_column(place, field.name, batch.column(place).cast(kind))
    return batch


def settled_type(own: Any, common: Any) -> Any:
    """The type that a file's column is read as, where the files have `common` between them."""
    return _filled(own, common, within=())


def prints_as_released(kind: Any) -> bool:
    """Whether values of a settled type have the key order and the numbers of release 0.1."""
    if getattr(kind, "type_name", None) == AMONG_FLOATS:
        return False
    sort, parts = _parts(kind)
    if sort == "struct" and list(parts) != sorted(parts):
        return False
    return all(map(prints_as_released, parts.values()))


def _plain(kind: Any) -> Any:
    """Without a dictionary or an extension type around it."""
    if hasattr(kind, "storage_type"):
        return _plain(kind.storage_type)
    return kind.value_type if hasattr(kind, "index_type") else kind


def _parts(kind: Any) -> tuple[str, dict[str, Any]]:
    """What sort of type it is, and the types in it by name."""
    types, kind = sys.modules["pyarrow"].types, _plain(kind)
    if types.is_struct(kind):
        return "struct", {field.name: field.type for field in kind}
    if types.is_map(kind):
        return "map", {"key": kind.key_type, "item": kind.item_type}
    if is_list(kind):
        return "list", {"item": kind.value_type}
    # These give the same Python objects, whatever their units or digits.
    name = re.sub(
        r"^(time|date|decimal|duration|fixed_size_binary)(\d*[\[(].*)", r"\1", type_name(kind)
    )
    name = re.sub(r"^timestamp\[\w+", "timestamp[", name)
    return name.removeprefix("fixed_size_"), {}


def _wider(one: Any, other: Any) -> Any:
    """The type of number that holds every value of both, if there is one."""
    pyarrow, kinds = sys.modules["pyarrow"], (_plain(one), _plain(other))
    if not all(pyarrow.types.is_integer(x) or pyarrow.types.is_floating(x) for x in kinds):
        return None
    dtypes = [np.dtype(each.to_pandas_dtype()) for each in kinds]
    common = np.result_type(*dtypes)
    rounds = common.kind == "f" and any(x.kind != "f" and x.itemsize == 8 for x in dtypes)
    return None if rounds else pyarrow.from_numpy_dtype(common)


def _takeable(kind: Any, *, is_large: bool = False, keeps_json: bool = True) -> Any:
    """One with the same values, whose rows pyarrow can take. If `is_large`, it holds over 2 GiB."""
    pyarrow = sys.modules["pyarrow"]
    name = str(kind)
    inner = functools.partial(_takeable, is_large=is_large, keeps_json=keeps_json)
    if name in ("string_view", "binary_view") or (is_large and name in ("string", "binary")):
        return pyarrow.large_string() if name.startswith("string") else pyarrow.large_binary()
    if name == JSON_TYPE and keeps_json:
        return pyarrow.json_(inner(kind.storage_type))
    if hasattr(kind, "storage_type"):
        storage = inner(kind.storage_type)
        return kind if storage == kind.storage_type else storage
    if hasattr(kind, "index_type"):
        values = inner(kind.value_type)
        return kind if values == kind.value_type else pyarrow.dictionary(kind.index_type, values)
    sort, parts = _parts(kind)
    new = {key: inner(each) for key, each in parts.items()}
    if sort == "list" and is_large and name.startswith("list<"):
        return pyarrow.large_list(new["item"])
    return kind if new == parts else _rebuilt(kind, sort, new)


def as_one_batch(batches: Sequence[Any]) -> Any:
    """Record batches of one schema, joined, in types whose rows pyarrow can take."""
    pyarrow = sys.modules["pyarrow"]
    schema = batches[0].schema
    is_large = len(batches) > 1 and sum(each.nbytes for each in batches) >= 1 << 31
    kinds = [_takeable(each, is_large=is_large) for each in schema.types]
    if kinds != schema.types:
        # pyarrow casts one type of JSON to another only by way of plain text.
        as_text = [_takeable(each, is_large=is_large, keeps_json=False) for each in schema.types]
        for types in (as_text, kinds):
            batches = [each.cast(pyarrow.schema(zip(schema.names, types))) for each in batches]
    if len(batches) == 1:
        return batches[0]
    try:
        return pyarrow.concat_batches(batches)
    except pyarrow.ArrowInvalid:  # together they have more categories than their type can number
        plain = pyarrow.schema(zip(schema.names, map(_without_categories, kinds)))
        return pyarrow.concat_batches([each.cast(plain) for each in batches])


def _without_categories(kind: Any) -> Any:
    sort, parts = _parts(kind)
    new = {key: _without_categories(each) for key, each in parts.items()}
    return (
        _rebuilt(kind, sort, new)
        if new != parts
        else (kind.value_type if hasattr(kind, "index_type") else kind)
    )


def _conflict(one: Any, other: Any) -> bool:
    """Whether no one type holds the values of both."""
    sort, parts = _parts(one)
    other_sort, others = _parts(other)
    if sort != other_sort:
        is_alike = "null" in (sort, other_sort) or type_name(one) == type_name(other)
        return not is_alike and _wider(one, other) is None
    return any(_conflict(parts[name], others[name]) for name in parts.keys() & others.keys())


def _filled(own: Any, other: Any, within: tuple[str, ...] | None = None) -> Any:
    """`own`, with the fields and the wider numbers of `other`.

    `within` has the sorts of the types around it, outermost first. If that is given, integers that
    must stay as written are marked instead of being made floats.
    """
    sort, parts = _parts(own)
    other_sort, other_parts = _parts(other)
    if sort == "null" and other_sort != "null":
        return _takeable(other)
    if sort != other_sort:
        return _widened(own, other, within or ())

    inner = None if within is None else (*within, sort)
    new = dict(parts)
    for name, kind in other_parts.items():
        new[name] = _filled(parts.get(name, kind), kind, inner)
    return own if new == parts else _rebuilt(own, sort, new)


def _widened(own: Any, other: Any, within: tuple[str, ...]) -> Any:
    """The type of a file's numbers, by the rule that JSON has for nested integers."""
    pyarrow = sys.modules["pyarrow"]
    wider = _wider(own, other)
    if wider is None:
        return own
    becomes_float = pyarrow.types.is_integer(own) and pyarrow.types.is_floating(wider)
    is_field = within[-1:] == ("struct",)
    is_in_listed_struct = ("list", "struct") in itertools.pairwise(within)
    if becomes_float and (is_field or is_in_listed_struct):
        return pyarrow.opaque(own, AMONG_FLOATS, VENDOR)
    return wider


def _rebuilt(own: Any, sort: str, new: dict[str, Any]) -> Any:
    """With other types in it."""
    pyarrow = sys.modules["pyarrow"]
    if pyarrow.types.is_large_list(_plain(own)):
        return pyarrow.large_list(new["item"])
    if sort == "list":
        return pyarrow.list_(new["item"], getattr(_plain(own), "list_size", -1))
    return pyarrow.struct(new) if sort == "struct" else pyarrow.map_(new["key"], new["item"])
