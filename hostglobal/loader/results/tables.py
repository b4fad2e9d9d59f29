"""From a step's rows to Arrow, and on to Parquet.

A step's values may say less than the whole run's: a column may be all None so far, or a dict may
lack a key. So the schema grows from step to step, but a number never changes its dtype.
"""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import ConfigError, DtypeError, summarise
from hostglobal.base.extras import require
from hostglobal.data.formats.arrow import named_dtypes
from hostglobal.data.formats.arrow.library import pa
from hostglobal.data.formats.arrow.values import VENDOR, is_list


def parquet() -> Any:
    """Imports pyarrow's module for Parquet."""
    return require("pyarrow.parquet", extra="parquet")


def stated_types(types: Any) -> dict[str, Any]:
    """Checks the argument `types`, and gives an Arrow type for each column that it names."""
    require("pyarrow", extra="parquet")  # a missing extra shows here, before the first step
    try:
        schema = pa.schema(dict(types or {}))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f'types must map columns to pyarrow\'s types, or to their names, such as "string", '
            f"but is {types!r:.200} ({summarise(error, most=100)})."
        ) from None
    if "position" in schema.names:
        raise ConfigError('types cannot name "position", which Results adds itself.')
    return dict(zip(schema.names, schema.types))


def batch_of(columns: Mapping[str, Any], types: Mapping[str, Any]) -> Any:
    """A step's columns as a record batch. Those in `types` have that type, even if absent."""
    arrays = {name: _column(rows, name) for name, rows in columns.items()}
    nulls = pa.nulls(len(columns["position"]))
    for name, stated in types.items():
        arrays[name] = _as_stated(arrays.get(name, nulls), stated, name)
    return pa.record_batch(arrays)


def _column(rows: Any, name: str) -> Any:
    """One column as an Arrow array. `rows` is an array, a list, or a dict of further columns."""
    if isinstance(rows, Mapping):
        fields = [_column(field_rows, f"{name}.{key}") for key, field_rows in rows.items()]
        return pa.StructArray.from_arrays(fields, list(rows))
    try:
        if _is_numeric(rows):
            return _numbers(rows)
        present = [row for row in rows if row is not None]
        if present and all(map(_is_numeric, present)):
            # Each row may have a shape of its own, and a row that is None becomes a null.
            joined = pa.concat_arrays([_numbers(np.asarray(row)[None]) for row in present])
            is_null = np.array([row is None for row in rows])
            places_in_joined = np.cumsum(~is_null) - 1
            return joined.take(pa.array(places_in_joined, mask=is_null))
        return pa.array(rows.tolist() if isinstance(rows, np.ndarray) else rows)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise DtypeError(
            f"the result {name!r} cannot be written ({summarise(error, most=200)}). Give each row "
            "real numbers, text, bytes, or lists or dicts of those, and all rows the same."
        ) from None


def _is_numeric(value: Any) -> bool:
    """Whether it is numpy's, and has neither objects nor text."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUS"


def _numbers(rows: np.ndarray) -> Any:
    """An array as Arrow's nested lists.

    Arrow lacks bfloat16 and its kin. They are stored as float32, in a type that has their name.
    """
    is_foreign = rows.dtype.type.__module__.startswith("ml_dtypes")
    values = rows.astype(np.float32) if is_foreign else rows

    # The flat values are wrapped in lists once for each dimension, from the innermost out.
    array = pa.array(values.reshape(-1))
    for dimension in reversed(range(1, rows.ndim)):
        list_count = np.prod(rows.shape[:dimension])
        offsets = np.arange(list_count + 1) * rows.shape[dimension]
        array = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), array)
    if not is_foreign:
        return array
    named_type = pa.opaque(array.type, rows.dtype.name, VENDOR)
    return pa.ExtensionArray.from_storage(named_type, array)


def _as_stated(array: Any, stated: Any, name: str) -> Any:
    """Casts a column to the type that the user has stated for it."""
    # A cast would drop the keys that the stated type lacks, and say nothing.
    lost_keys = sorted(set(_keys_in(array.type)) - set(_keys_in(stated)))
    if lost_keys:
        raise DtypeError(
            f"the result {name!r} has the keys {lost_keys}, which its type in types= lacks. Add "
            "them there."
        )
    try:
        return _cast(array, stated)
    except pa.ArrowException as error:
        raise DtypeError(
            f"the result {name!r} is {array.type}, and cannot be written as {stated} "
            f"({summarise(error, most=200)}). Change it in types=."
        ) from None


def _cast(array: Any, wanted: Any) -> Any:
    """An array in another type. Keys of dicts are matched by name, and missing ones are null.

    Dicts are rebuilt here, since pyarrow cannot reorder their keys before version 21.
    """
    # pyarrow's cast to the same type is not harmless: it cuts short a list that has only nulls.
    if array.type == wanted:
        return array

    if pa.types.is_struct(array.type) and pa.types.is_struct(wanted):
        present = {field.name: array.field(field.name) for field in array.type}
        nulls = pa.nulls(len(array))
        fields = [_cast(present.get(field.name, nulls), field.type) for field in wanted]
        names = [field.name for field in wanted]
        array = pa.StructArray.from_arrays(fields, names, mask=array.is_null())
    elif pa.types.is_list(array.type) and is_list(wanted):
        items = _cast(array.flatten(), wanted.value_type)
        lengths = array.value_lengths().fill_null(0).to_numpy()
        offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
        array = pa.ListArray.from_arrays(offsets, items, mask=array.is_null())
    return array if array.type == wanted else array.cast(wanted)


def _keys_in(arrow_type: Any) -> Iterator[str]:
    """The dotted path of every key of every dict in a value of this type."""
    if pa.types.is_struct(arrow_type):
        for field in arrow_type:
            yield field.name
            for key in _keys_in(field.type):
                yield f"{field.name}.{key}"
    elif hasattr(arrow_type, "value_type"):
        yield from _keys_in(arrow_type.value_type)


def common_schema(schemas: Mapping[str, Any]) -> Any:
    """The schema that can hold the values of all of these. Their keys are what errors call them."""
    fields: dict[str, Any] = {}
    first_seen_in: dict[str, str] = {}
    # Columns are unified one at a time, so that an error can name the one that is at fault.
    for origin, schema in schemas.items():
        for field in schema:
            earlier = fields.get(field.name, field)
            first_seen_in.setdefault(field.name, origin)
            try:
                both = pa.unify_schemas([pa.schema([earlier]), pa.schema([field])])
            except pa.ArrowException:
                raise DtypeError(
                    f"the result {field.name!r} is {earlier.type} in {first_seen_in[field.name]}, "
                    f"but {field.type} in {origin}. Write one dtype throughout, or state it in "
                    "types=."
                ) from None
            fields[field.name] = both.field(0)
    return pa.schema(fields.values())


def to_text(schema: Any) -> str | None:
    """A schema in a form that JSON can hold. Results have none until their first row."""
    if schema is None:
        return None
    return base64.b64encode(schema.serialize()).decode()


def from_text(text: str | None) -> Any:
    """The inverse of `to_text`."""
    if text is None:
        return None
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def parquet_of(batches: Sequence[Any], schema: Any) -> Any:
    """The bytes of a file with these batches' rows, and with nulls for whatever they lack."""
    stored = named_dtypes.schema_in_file(schema)
    cast_batches = []
    for batch in batches:
        arrays = dict(zip(batch.schema.names, batch.columns))
        nulls = pa.nulls(len(batch))
        columns = [_cast(arrays.get(field.name, nulls), field.type) for field in stored]
        cast_batches.append(pa.record_batch(columns, schema=stored))

    sink = pa.BufferOutputStream()
    table = pa.Table.from_batches(cast_batches, stored)
    try:
        parquet().write_table(table, sink, use_dictionary=False, write_page_checksum=True)
    except pa.ArrowNotImplementedError as error:
        raise DtypeError(
            f"Parquet cannot hold these results ({summarise(error, most=200)}). State the "
            "column's type in types=, or write None in place of an empty dict."
        ) from None
    return sink.getvalue()
