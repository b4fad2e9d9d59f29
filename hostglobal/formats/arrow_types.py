"""The types that the columns of many files have in common.

A file may say less than others: what is always null in it has no type there, and its structs may
lack fields. Its rows are given those types and fields, whichever other files are read.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.errors import SourceError
from hostglobal.formats.arrow import is_list


def type_name(kind: Any) -> str:
    """The same for types that give the same values. The cache keeps it, so it must not change."""
    if hasattr(kind, "value_type"):
        inner = type_name(kind.value_type)
        return inner if hasattr(kind, "index_type") else f"list<{inner}>"
    if str(kind).startswith("struct"):
        return "struct<" + ", ".join(f"{f.name}: {type_name(f.type)}" for f in kind) + ">"
    return str(kind).replace("large_", "")


def common_types(files: Sequence[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """From the name of each file, and the type of each of its columns."""
    first, common = files[0][0], dict(files[0][1])
    for name, types in files[1:]:
        if odd := types.keys() ^ common.keys():
            raise SourceError(
                f"{first} and {name} differ in the columns {sorted(odd)}. Pass columns= with those "
                "that all files have."
            )
        for column, kind in types.items():
            if _conflict(common[column], kind):
                where, other = next((n, x[column]) for n, x in files if _conflict(x[column], kind))
                raise SourceError(
                    f"column {column!r} is {type_name(_plain(other))} in {where}, but "
                    f"{type_name(_plain(kind))} in {name}. Write them alike, or leave it out with "
                    "columns=."
                )
            common[column] = _filled(common[column], kind)
    return common


def filled(batch: Any, common: Mapping[str, Any]) -> Any:
    """A record batch, with whatever `common` says of its columns and its own types do not."""
    for place, field in enumerate(batch.schema if common else ()):
        if (kind := _filled(field.type, common.get(field.name, field.type))) != field.type:
            batch = batch.set_column(place, field.name, batch.column(place).cast(kind))
    return batch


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
    return ("list", {"item": kind.value_type}) if is_list(kind) else (type_name(kind), {})


def _conflict(one: Any, other: Any) -> bool:
    (sort, parts), (other_sort, others) = _parts(one), _parts(other)
    if sort != other_sort:
        return "null" not in (sort, other_sort) and type_name(one) != type_name(other)
    return any(_conflict(parts[name], others[name]) for name in parts.keys() & others.keys())


def _filled(own: Any, other: Any) -> Any:
    pyarrow, (sort, parts), (other_sort, others) = (
        sys.modules["pyarrow"],
        _parts(own),
        _parts(other),
    )
    if sort != other_sort:
        return other if sort == "null" else own
    new = parts | {name: _filled(parts.get(name, kind), kind) for name, kind in others.items()}
    if new == parts:
        return own
    if sort == "list":
        return pyarrow.list_(new["item"], getattr(_plain(own), "list_size", -1))
    return pyarrow.struct(new) if sort == "struct" else pyarrow.map_(new["key"], new["item"])
