"""Rows of Arrow data as examples: numbers and lists of them are numpy, and a null is None.

Each array is converted whole, into a *column*: a numpy array if its rows are alike, a dict of
columns for a struct, or else `Unstacked`, with a value for each row. An example depends only on its
own values and their types, and never on the rows that are read with it.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from hostglobal.base.dtypes import dtype_named
from hostglobal.base.errors import SourceError, summarise
from hostglobal.data.examples.containers import Columns, Unstacked, key_order, one_by_one, rows_of
from hostglobal.data.examples.json_types import IntegerAmongFloats
from hostglobal.data.formats.arrow.library import pa
from hostglobal.data.formats.json_parser import parse_json
from hostglobal.io.storage.files import File

# Our own opaque types mark numbers that examples get in another form than Arrow holds them in.
VENDOR = "hostglobal"  # of such a type, whose name is the dtype that its numbers had
AMONG_FLOATS = "integer among floats"  # the name of one whose place has floats in another file
JSON_TYPE = "extension<arrow.json>"  # as Hugging Face's `Json()` is stored
_NUMPY_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}

Result = TypeVar("Result")
Piece = tuple[Any, np.ndarray]  # a record batch, and its rows' places among all that are read


# Record batches.


def columns_of(batch: Any) -> Columns:
    """The rows of a record batch, as examples that lie side by side."""
    return Columns(dict(zip(batch.schema.names, map(_column, batch.columns))), len(batch))


def rows_for_digest(batch: Any) -> list[Any]:
    """The rows of a record batch, in the form of which digests are made.

    Saved states and the cache have such digests, so this form must never change.
    """
    columns = [_column(array, for_digest=True) for array in batch.columns]
    return one_by_one(Columns(dict(zip(batch.schema.names, columns)), len(batch)))


def naming_columns(convert: Callable[[Any], Result], batch: Any, file: File) -> Result:
    """What `convert` makes of a record batch, or an error for the column that it fails on."""
    try:
        return convert(batch)
    except MemoryError:
        raise
    except Exception as error:
        # pyarrow does not say which column it was. Tried alone, that one raises.
        if batch.num_columns > 1:
            for name in batch.schema.names:
                naming_columns(convert, batch.select([name]), file)
        field = batch.schema[0]
        raise SourceError(
            f"column {field.name!r} of {file.name}, of type {field.type}, cannot be read "
            f"({summarise(error, most=200)}). Leave it out with columns=, or write it otherwise."
        ) from None


def joined(pieces: Sequence[Piece]) -> Columns:
    """The rows of several record batches, each in its place.

    The pieces have the same columns, but may store them in different ways.
    """
    if not pieces:
        raise IndexError("a source of columns cannot read an empty batch.")
    batches, places = zip(*pieces)
    if len(batches) == 1:
        return columns_of(batches[0])

    # It is quickest to join them in Arrow: all columns at once, or else each that can be.
    order = np.argsort(np.concatenate(places))
    schema = batches[0].schema
    if all(batch.schema == schema for batch in batches):
        with contextlib.suppress(pa.ArrowException):  # too many categories for their type
            return columns_of(pa.concat_batches(batches).take(order))
    columns = {}
    for name in schema.names:
        columns[name] = _joined_arrays([batch[name] for batch in batches], order)
    return Columns(columns, len(order))


def _joined_arrays(arrays: Sequence[Any], order: np.ndarray) -> Any:
    """One column of several arrays. None is cast to another's type, which could change its rows."""
    first_type = arrays[0].type
    if all(array.type == first_type for array in arrays):
        with contextlib.suppress(pa.ArrowException):
            return _column(pa.concat_arrays(arrays).take(order))
    return _joined_columns([Columns(_column(array), len(array)) for array in arrays], order)


def _joined_columns(parts: Sequence[Columns], order: np.ndarray) -> Any:
    """One column of several that are converted already."""
    trees = [part.tree for part in parts]
    # Structs whose fields are in different orders give their rows one by one, each as written.
    if all(type(tree) is dict and key_order(tree) == key_order(trees[0]) for tree in trees):
        fields = {}
        for name in trees[0]:
            of_field = [Columns(part.tree[name], part.rows) for part in parts]
            fields[name] = _joined_columns(of_field, order)
        return fields

    are_arrays = all(isinstance(tree, np.ndarray) for tree in trees)
    if are_arrays and _have_one_shape([tree[0] for tree in trees]):
        return np.concatenate(trees)[order]
    rows = [row for part in parts for row in rows_of(part.tree, part.rows)]
    return Unstacked(rows[place] for place in order.tolist())


# Types.


def json_paths_in(types: Mapping[str, Any]) -> frozenset[tuple[str, ...]]:
    """The names down to each value of JSON in columns of these types. Lists add no name."""
    paths: set[tuple[str, ...]] = set()
    for name, arrow_type in types.items():
        while is_list(arrow_type):
            arrow_type = arrow_type.value_type
        if str(arrow_type) == JSON_TYPE:
            paths.add((name,))
        elif pa.types.is_struct(arrow_type):
            inner_paths = json_paths_in({field.name: field.type for field in arrow_type})
            paths.update((name, *path) for path in inner_paths)
    return frozenset(paths)


def is_dictionary(arrow_type: Any) -> bool:
    return isinstance(arrow_type, pa.DictionaryType)


def is_extension(arrow_type: Any) -> bool:
    return isinstance(arrow_type, pa.BaseExtensionType)


def is_list(arrow_type: Any) -> bool:
    types = pa.types
    return bool(
        types.is_list(arrow_type)
        or types.is_large_list(arrow_type)
        or types.is_fixed_size_list(arrow_type)
    )


def _is_number(arrow_type: Any) -> bool:
    types = pa.types
    return bool(
        types.is_integer(arrow_type)
        or types.is_floating(arrow_type)
        or types.is_boolean(arrow_type)
    )


def _is_tensor(arrow_type: Any) -> bool:
    return isinstance(arrow_type, pa.FixedShapeTensorType)


# Arrays.


def objects_of(array: Any) -> np.ndarray:
    """The values of an array or a chunked array, as a numpy array of objects."""
    values = []
    for chunk in getattr(array, "chunks", [array]):
        if len(chunk):
            values += _values_of(chunk)
    return np.fromiter(values, object, len(array))


def numbers_of(array: Any) -> np.ndarray:
    """A copy of an array of numbers or booleans. Where it has a null, there may be anything."""
    # `to_numpy` imports pandas if that is installed, which takes longer than a small cold start.
    _, data = array.buffers()
    if pa.types.is_boolean(array.type):
        return _bits(data, array.offset, len(array))
    name = str(array.type)
    dtype = np.dtype(_NUMPY_NAMES.get(name, name))
    if not len(array):
        return np.zeros(0, dtype)
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize).copy()


def nulls_of(array: Any) -> np.ndarray:
    """Whether each value is null, in an array of numbers, text or bytes."""
    if not array.null_count:
        return np.zeros(len(array), bool)
    return ~_bits(array.buffers()[0], array.offset, len(array))


def _bits(buffer: Any, start: int, count: int) -> np.ndarray:
    """So many of a buffer's bits, as booleans. Arrow starts with the lowest of each byte."""
    if not count:
        return np.zeros(0, bool)
    first_byte, first_bit = divmod(start, 8)
    packed = np.frombuffer(buffer, np.uint8, offset=first_byte)
    bits = np.unpackbits(packed, count=first_bit + count, bitorder="little")
    return bits[first_bit:].astype(bool)


def _values_of(array: Any, for_digest: bool = False) -> list[Any]:
    """An array's values, one by one."""
    return rows_of(_column(array, for_digest), len(array))


def _column(array: Any, for_digest: bool = False) -> Any:
    """An array as a column, which shares no memory with it.

    A digest takes extension types as they are stored, and gives empty lists the shape of their
    neighbours.
    """
    arrow_type = array.type
    if is_dictionary(arrow_type):
        return _column(array.dictionary_decode(), for_digest)
    if is_extension(arrow_type):
        return _extension_for_digest(array) if for_digest else _extension_column(array)
    if array.null_count:
        return _with_nulls(array, for_digest)
    if _is_number(arrow_type):
        return numbers_of(array)
    if pa.types.is_struct(arrow_type) and arrow_type.num_fields:
        fields = zip(arrow_type, array.flatten())
        return {field.name: _column(values, for_digest) for field, values in fields}
    if is_list(arrow_type):
        return _lists(array, for_digest)
    return Unstacked(array.to_pylist())


def _with_nulls(array: Any, for_digest: bool) -> Unstacked:
    """A column with None for each null. Converted with the nulls, integers would become floats."""
    if array.null_count == len(array):
        return Unstacked([None] * len(array))
    values = iter(_values_of(array.drop_null(), for_digest))
    are_valid = array.is_valid().to_pylist()
    return Unstacked(next(values) if is_valid else None for is_valid in are_valid)


def _extension_column(array: Any) -> Any:
    arrow_type = array.type
    if _is_tensor(arrow_type):
        return _tensors(_column(array.storage), arrow_type)
    if getattr(arrow_type, "vendor_name", None) == VENDOR:
        if arrow_type.type_name == AMONG_FLOATS:
            return _converted(array, IntegerAmongFloats)
        return _with_dtype(_column(array.storage), dtype_named(arrow_type.type_name))
    if arrow_type.extension_name == "arrow.json":
        return _converted(array, lambda text: parse_json(text.encode()))
    return _column(array.storage)  # such as Hugging Face's Array2D


def _extension_for_digest(array: Any) -> Any:
    """The stored values of an extension type, in the shape that it states if they are flat."""
    column = _column(array.storage, for_digest=True)
    is_flat = isinstance(column, np.ndarray) and column.ndim == 2
    shape = getattr(array.type, "shape", None)
    return column.reshape(len(column), *shape) if is_flat and shape else column


def _converted(array: Any, convert: Callable[[Any], Any]) -> Unstacked:
    """What `convert` makes of each stored value of an extension type, but for the nulls."""
    stored = array.storage.to_pylist()
    return Unstacked(None if value is None else convert(value) for value in stored)


def _with_dtype(column: Any, dtype: np.dtype) -> Any:
    """A column, or a value in one, with its numbers cast to `dtype`."""
    if isinstance(column, list):
        return type(column)(_with_dtype(row, dtype) for row in column)
    return None if column is None else column.astype(dtype)


def _lists(array: Any, for_digest: bool) -> Any:
    """A column of lists: one array if they are numbers of one shape, or else each row alone."""
    # The items of all the lists are converted together, and then cut into rows.
    flat = array.flatten()
    items = _column(flat, for_digest)
    lengths = numbers_of(array.value_lengths())
    are_stacked = isinstance(items, np.ndarray)
    if are_stacked and len(lengths) and (lengths == lengths[0]).all():
        return items.reshape(len(lengths), lengths[0], *items.shape[1:])

    stops = np.cumsum(lengths).tolist()
    bounds = zip([0, *stops], stops)
    if are_stacked:
        rows = Unstacked(items[start:stop] for start, stop in bounds)
        if items.ndim == 1:
            return rows
    else:
        values = rows_of(items, len(flat))
        rows = Unstacked(_one_list(values[start:stop]) for start, stop in bounds)

    # An empty list has no items to take a shape from, and must not take that of its neighbours.
    if not for_digest and not lengths.all():
        empty = _empty_list(array.type.value_type)
        for row in np.flatnonzero(lengths == 0).tolist():
            rows[row] = empty.copy()
    return rows


def _one_list(items: Sequence[Any]) -> Any:
    """One row's list, as an array if it would be one among other rows."""
    return np.stack(items) if _have_one_shape(items) else list(items)


def _have_one_shape(items: Sequence[Any]) -> bool:
    """Whether there are some, and they are all numpy's values of the same shape."""
    shapes = {item.shape if isinstance(item, np.ndarray | np.generic) else None for item in items}
    return len(shapes) == 1 and None not in shapes


def _empty_list(item_type: Any) -> np.ndarray | list[Any]:
    """A list with no items. It is an array if their type settles their dtype and shape."""
    if is_dictionary(item_type):
        return _empty_list(item_type.value_type)
    if is_extension(item_type):
        empty = _empty_list(item_type.storage_type)
        if _is_tensor(item_type) and isinstance(empty, np.ndarray):
            empty = _tensors(empty, item_type)
        return empty
    if pa.types.is_fixed_size_list(item_type):
        empty = _empty_list(item_type.value_type)
        if isinstance(empty, np.ndarray):
            empty = empty.reshape(0, item_type.list_size, *empty.shape[1:])
        return empty
    return _column(pa.array([], item_type)) if _is_number(item_type) else []


def _tensors(flat: Any, tensor_type: Any) -> Any:
    """Gives their shape to a column of tensors, which are stored flat."""
    if not isinstance(flat, np.ndarray):
        return Unstacked(_one_tensor(row, tensor_type) for row in flat)

    # The type's `shape` is that before its `permutation`.
    stored = flat.reshape(len(flat), *tensor_type.shape)
    axes = tensor_type.permutation or range(len(tensor_type.shape))
    return np.ascontiguousarray(stored.transpose(0, *(axis + 1 for axis in axes)))


def _one_tensor(flat: Any, tensor_type: Any) -> Any:
    if flat is None:
        return None
    if type(flat) is list:  # it has nulls, or its values are not numbers
        objects = np.fromiter(flat, object, len(flat))
        return _tensors(objects[None], tensor_type)[0].tolist()
    return _tensors(flat[None], tensor_type)[0]
