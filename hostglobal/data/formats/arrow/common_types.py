"""Arrow's types across the files of a source, which Parquet and Arrow files share.

data/schema.py has the rule that settles them. This module translates Arrow's types into its words
and back, casts record batches to the result, and says what that changes in each file. It also puts
batches into types whose rows pyarrow can take.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.data import schema
from hostglobal.data.formats.arrow.library import bytes_in, pa
from hostglobal.data.formats.arrow.values import (
    AMONG_FLOATS,
    JSON_TYPE,
    VENDOR,
    is_dictionary,
    is_extension,
    is_list,
    json_paths_in,
)
from hostglobal.data.formats.revisions import Revision

Types = Mapping[str, Any]  # the Arrow type of each column, or of each part of a type

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_WITH_UNITS = re.compile(r"^(time|date|decimal|duration|fixed_size_binary)\d*[\[(].*")
_TIMESTAMP_UNIT = re.compile(r"^timestamp\[\w+")
_MOST_SMALL_BYTES = 1 << 31  # of an array whose offsets have 32 bits


def type_name(arrow_type: Any) -> str:
    """A name that is the same for types that give the same values.

    The cache keeps it, so it must not change.
    """
    if is_dictionary(arrow_type):
        return type_name(arrow_type.value_type)
    if hasattr(arrow_type, "value_type"):  # for Hugging Face's arrays, it is a dtype's name
        return f"list<{type_name(arrow_type.value_type)}>"
    if isinstance(arrow_type, pa.StructType):
        fields = ", ".join(f"{field.name}: {type_name(field.type)}" for field in arrow_type)
        return f"struct<{fields}>"
    return str(arrow_type).replace("large_", "")


# Settling.


def common_types(files: Sequence[tuple[str, Types]]) -> dict[str, Any]:
    """The type of each column, from the name of each file and the types of its own columns."""
    in_every_file = set.intersection(*(set(types) for _, types in files))
    stated = []
    for file, types in files:
        columns = {}
        for name, arrow_type in types.items():
            # pandas writes its index only where that is not a plain range, so files may lack it.
            if name in in_every_file or not _PANDAS_INDEX.fullmatch(name):
                columns[name] = _from_arrow(_takeable(arrow_type))
        stated.append((file, columns))
    return {name: _to_arrow(common) for name, common in schema.settle(stated).items()}


def filled(batch: Any, common: Types) -> Any:
    """A record batch, with whatever `common` says of its columns and its own types do not."""
    if not common:
        return batch
    for place, field in enumerate(batch.schema):
        wanted = _read_as(field.name, field.type, common)
        if wanted != field.type:
            batch = batch.set_column(place, field.name, batch.column(place).cast(wanted))
    return batch


def type_changes(own: Types, common: Types) -> dict[str, str | None]:
    """JSON of how `common` changes the values of a file whose columns have the types `own`.

    It has the new type of each column that changes, or None for one that is left out.
    """
    changes: dict[str, str | None] = {}
    for name, own_type in own.items():
        if name not in common:
            changes[name] = None
        elif not pa.types.is_null(own_type):  # a null is None, whatever its type
            new_type = _read_as(name, own_type, common)
            if type_name(new_type) != type_name(own_type):
                changes[name] = str(new_type)
    return changes


def revision_of_types(own: Types, common: Types) -> Revision:
    """How the values of a file with the types `own` differ from those that release 0.1 gave."""
    json_paths = json_paths_in(own)
    changed = {path[0] for path in json_paths}
    respelled = []
    for name, own_type in own.items():
        if not _prints_as_released(_read_as(name, own_type, common)):
            respelled.append(name)
    return Revision(
        changed=tuple(sorted(changed)), respelled=tuple(sorted(respelled)), json_paths=json_paths
    )


def _read_as(name: str, own_type: Any, common: Types) -> Any:
    """The type that a file's column is read as."""
    common_type = common.get(name, own_type)
    if common_type == own_type:
        return own_type
    return _to_arrow(schema.read_as(_from_arrow(own_type), _from_arrow(common_type)))


def _prints_as_released(arrow_type: Any) -> bool:
    """Whether values of a settled type have the key order and the numbers of release 0.1."""
    if getattr(arrow_type, "type_name", None) == AMONG_FLOATS:
        return False
    parts = _parts_of(arrow_type)
    if pa.types.is_struct(_unwrapped(arrow_type)) and list(parts) != sorted(parts):
        return False
    return all(_prints_as_released(part) for part in parts.values())


# Translating.


def _from_arrow(arrow_type: Any) -> schema.ColumnType:
    unwrapped = _unwrapped(arrow_type)
    parts = {name: _from_arrow(part) for name, part in _parts_of(unwrapped).items()}
    return schema.ColumnType(
        kind=_kind_of(unwrapped), name=type_name(unwrapped), parts=parts, stored=arrow_type
    )


def _to_arrow(column_type: schema.ColumnType) -> Any:
    """The Arrow type for a settled one. It is the stored one wherever nothing has changed."""
    stored = column_type.stored
    # Only plain integers can be marked. Categories of them become floats.
    if column_type.stays_as_written and pa.types.is_integer(stored):
        return pa.opaque(stored, AMONG_FLOATS, VENDOR)
    if column_type.stays_as_written or stored is None:
        return pa.from_numpy_dtype(np.dtype(column_type.kind))
    parts = {name: _to_arrow(part) for name, part in column_type.parts.items()}
    return _with_parts(stored, parts)


def _kind_of(unwrapped: Any) -> str:
    """The `ColumnType.kind` of a type that is neither a dictionary nor an extension."""
    if pa.types.is_struct(unwrapped):
        return "struct"
    if pa.types.is_map(unwrapped):
        return "map"
    if is_list(unwrapped):
        return "list"
    if pa.types.is_integer(unwrapped):
        return str(unwrapped)  # which is numpy's name too
    if pa.types.is_floating(unwrapped):
        return f"float{unwrapped.bit_width}"

    # These give the same Python objects, whatever their units or digits. A time zone counts.
    kind = _WITH_UNITS.sub(r"\1", type_name(unwrapped))
    kind = _TIMESTAMP_UNIT.sub("timestamp[", kind)
    return kind.removeprefix("fixed_size_")


def _unwrapped(arrow_type: Any) -> Any:
    """A type without a dictionary or an extension type around it."""
    if is_extension(arrow_type):
        return _unwrapped(arrow_type.storage_type)
    return arrow_type.value_type if is_dictionary(arrow_type) else arrow_type


def _parts_of(arrow_type: Any) -> dict[str, Any]:
    """The types within a struct, a map or a list, by name."""
    unwrapped = _unwrapped(arrow_type)
    if pa.types.is_struct(unwrapped):
        return {field.name: field.type for field in unwrapped}
    if pa.types.is_map(unwrapped):
        return {"key": unwrapped.key_type, "item": unwrapped.item_type}
    if is_list(unwrapped):
        return {"item": unwrapped.value_type}
    return {}


def _with_parts(arrow_type: Any, parts: dict[str, Any]) -> Any:
    """The inverse of `_parts_of`: the same kind of type, with these types within it."""
    if parts == _parts_of(arrow_type):
        return arrow_type
    unwrapped = _unwrapped(arrow_type)
    if pa.types.is_struct(unwrapped):
        return pa.struct(parts)
    if pa.types.is_map(unwrapped):
        return pa.map_(parts["key"], parts["item"])
    if pa.types.is_large_list(unwrapped):
        return pa.large_list(parts["item"])
    if pa.types.is_fixed_size_list(unwrapped):
        return pa.list_(parts["item"], unwrapped.list_size)
    return pa.list_(parts["item"])


# Types whose rows can be taken.


def as_one_batch(batches: Sequence[Any]) -> Any:
    """Record batches of one schema, joined, in types whose rows pyarrow can take."""
    names = batches[0].schema.names
    own_types = batches[0].schema.types
    is_large = len(batches) > 1 and sum(map(bytes_in, batches)) >= _MOST_SMALL_BYTES
    types = [_takeable(own, is_large=is_large) for own in own_types]
    if types != own_types:
        # pyarrow casts one type of JSON to another only by way of plain text.
        as_text = [_takeable(own, is_large=is_large, keeps_json=False) for own in own_types]
        batches = _cast(batches, names, as_text)
        batches = _cast(batches, names, types)

    if len(batches) == 1:
        return batches[0]
    try:
        return pa.concat_batches(batches)
    except pa.ArrowInvalid:  # together they have more categories than their type can number
        plain_types = [_without_categories(arrow_type) for arrow_type in types]
        return pa.concat_batches(_cast(batches, names, plain_types))


def _cast(batches: Sequence[Any], names: Sequence[str], types: Sequence[Any]) -> list[Any]:
    new_schema = pa.schema(zip(names, types))
    return [batch.cast(new_schema) for batch in batches]


def _takeable(arrow_type: Any, *, is_large: bool = False, keeps_json: bool = True) -> Any:
    """A type with the same values, whose rows pyarrow can take, as it cannot those of a view.

    If it `is_large`, it can hold over 2 GiB. Unless it `keeps_json`, JSON becomes text.
    """

    def inner(part: Any) -> Any:
        return _takeable(part, is_large=is_large, keeps_json=keeps_json)

    name = str(arrow_type)
    if name == "string_view" or (is_large and name == "string"):
        return pa.large_string()
    if name == "binary_view" or (is_large and name == "binary"):
        return pa.large_binary()
    if name == JSON_TYPE and keeps_json:
        return pa.json_(inner(arrow_type.storage_type))

    if is_extension(arrow_type):
        storage = inner(arrow_type.storage_type)
        return arrow_type if storage == arrow_type.storage_type else storage
    if is_dictionary(arrow_type):
        values = inner(arrow_type.value_type)
        if values == arrow_type.value_type:
            return arrow_type
        return pa.dictionary(arrow_type.index_type, values)

    parts = {key: inner(part) for key, part in _parts_of(arrow_type).items()}
    if is_large and pa.types.is_list(arrow_type):
        return pa.large_list(parts["item"])
    return _with_parts(arrow_type, parts) if parts else arrow_type


def _without_categories(arrow_type: Any) -> Any:
    """A type with the values of each dictionary in place of that dictionary, at any depth."""
    if is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    parts = {name: _without_categories(part) for name, part in _parts_of(arrow_type).items()}
    return _with_parts(arrow_type, parts)
