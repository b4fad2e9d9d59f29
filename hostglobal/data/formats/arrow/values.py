"""Rows of Arrow data as examples: numbers and lists of them are numpy, and a null is None.

An example depends only on its own values and their types, and never on the rows read with it.
"""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.dtypes import dtype_named
from hostglobal.base.errors import SourceError, summarise
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import (
    Schema,
)
from hostglobal.data.examples.containers import Columns, Unstacked, key_order, one_by_one, rows_of
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.examples.json_types import IntegerAmongFloats
from hostglobal.data.formats.json_parser import parse_json
from hostglobal.data.identity import Identity
from hostglobal.data.root import Extent, Root
from hostglobal.io.storage.files import File

VENDOR = "hostglobal"  # of an opaque type, whose name is the dtype that its numbers had
AMONG_FLOATS = "integer among floats"  # the name of one whose place has floats in another file
JSON_TYPE = "extension<arrow.json>"  # as Hugging Face's `Json()` is stored

Result = TypeVar("Result")
Piece = tuple[Any, np.ndarray]  # a record batch, and its rows' places among all that are read


class TableDataset(Root):
    """A pyarrow `Table` or `RecordBatch`."""

    def __init__(self, table: Any) -> None:
        # `take` on a whole table would first join its chunks.
        self._batches = table.to_batches() if hasattr(table, "to_batches") else [table]
        self._starts = np.cumsum([0, *map(len, self._batches)])
        json_paths = json_paths_in(dict(zip(table.schema.names, table.schema.types)))
        super().__init__([Extent(len(table))], Schema(fills_nulls=True, json_paths=json_paths))

    @property
    def identity(self) -> Identity:
        return Identity(None, self._content_digest)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        return joined(self._pieces(indices))

    def _content_digest(self) -> str:
        batches = [batch for batch, _ in self._pieces(sampled_indices(len(self)))]
        sampled = sys.modules["pyarrow"].concat_batches(batches)
        digest = digest_of_examples(rows_for_digest(sampled))

        # Release 0.1 gave JSON as text, so its states are of other examples.
        return digest_of([digest, "parsed JSON"]) if self.schema.json_paths else digest

    def _pieces(self, indices: np.ndarray) -> list[Piece]:
        groups = rows_by_value(self._starts.searchsorted(indices, side="right") - 1)
        return [(self._batches[n].take(indices[at] - self._starts[n]), at) for n, at in groups]


def rows_for_digest(batch: Any) -> list[Any]:
    """Saved states and the cache have digests of these, so they must never change."""
    columns = (_column(array, for_digest=True) for array in batch.columns)
    return one_by_one(Columns(dict(zip(batch.schema.names, columns)), len(batch)))


def columns_of(batch: Any) -> Columns:
    return Columns(dict(zip(batch.schema.names, map(_column, batch.columns))), len(batch))


def naming_columns(convert: Callable[[Any], Result], batch: Any, file: File) -> Result:
    """What `convert` makes of a record batch, or an error for the column that it fails on."""
    try:
        return convert(batch)
    except MemoryError:
        raise
    except Exception as error:
        for name in batch.schema.names if batch.num_columns > 1 else ():
            naming_columns(convert, batch.select([name]), file)
        field = batch.schema[0]
        raise SourceError(
            f"column {field.name!r} of {file.name}, of type {field.type}, cannot be read "
            f"({summarise(error, most=200)}). Leave it out with columns=, or write it otherwise."
        ) from None


def joined(pieces: Sequence[Piece]) -> Columns:
    """The pieces have the same columns, but may store them in different ways."""
    if not pieces:
        raise IndexError("a source of columns cannot read an empty batch.")
    pyarrow, (batches, places) = sys.modules["pyarrow"], zip(*pieces)
    if len(pieces) == 1:
        return columns_of(batches[0])
    order, schema = np.argsort(np.concatenate(places)), batches[0].schema
    if all(batch.schema == schema for batch in batches):
        with contextlib.suppress(pyarrow.ArrowException):  # too many categories for their type
            return columns_of(pyarrow.concat_batches(batches).take(order))
    columns = {name: _joined([batch[name] for batch in batches], order) for name in schema.names}
    return Columns(columns, len(order))


def _joined(arrays: Sequence[Any], order: np.ndarray) -> Any:
    """No array is cast to another's type, since that could change its rows."""
    pyarrow, kind = sys.modules["pyarrow"], arrays[0].type
    if all(array.type == kind for array in arrays):
        with contextlib.suppress(pyarrow.ArrowException):
            return _column(pyarrow.concat_arrays(arrays).take(order))
    return _stacked([Columns(_column(array), len(array)) for array in arrays], order)


def _stacked(parts: Sequence[Columns], order: np.ndarray) -> Any:
    trees = [part.tree for part in parts]
    # Structs whose fields are in different orders give their rows one by one, each as written.
    if all(type(tree) is dict and key_order(tree) == key_order(trees[0]) for tree in trees):
        return {
            name: _stacked([Columns(tree[name], rows) for tree, rows in parts], order)
            for name in trees[0]
        }
    if _are_alike([tree[0] if isinstance(tree, np.ndarray) else None for tree in trees]):
        return np.concatenate(trees)[order]
    rows = [row for part in parts for row in rows_of(part.tree, part.rows)]
    return Unstacked(rows[i] for i in order.tolist())


def json_paths_in(types: Mapping[str, Any]) -> frozenset[tuple[str, ...]]:
    """The names down to each value of JSON in columns of these types. Lists add no name."""
    paths: set[tuple[str, ...]] = set()
    for name, kind in types.items():
        while is_list(kind):
            kind = kind.value_type
        if str(kind) == JSON_TYPE:
            paths.add((name,))
        elif sys.modules["pyarrow"].types.is_struct(kind):
            inner_paths = json_paths_in({field.name: field.type for field in kind})
            paths.update((name, *path) for path in inner_paths)
    return frozenset(paths)


def is_dictionary(arrow_type: Any) -> bool:
    return hasattr(arrow_type, "index_type")


def is_extension(arrow_type: Any) -> bool:
    return hasattr(arrow_type, "storage_type")


def is_list(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_number(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _is_tensor(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor"


def _column(array: Any, for_digest: bool = False) -> Any:
    """Stacked where its rows are alike, and with nothing in common with `array`.

    A digest takes tensors as they are stored, and gives empty lists the shape of their neighbours.
    """
    types = sys.modules["pyarrow"].types
    kind = array.type
    if types.is_dictionary(kind):
        return _column(array.dictionary_decode(), for_digest)
    if _is_tensor(kind) and not for_digest:
        return _tensors(_column(array.storage), kind)
    if getattr(kind, "vendor_name", None) == VENDOR and not for_digest:
        if kind.type_name == AMONG_FLOATS:
            return _converted(array, IntegerAmongFloats)
        return _cast(_column(array.storage), dtype_named(kind.type_name))
    if getattr(kind, "extension_name", None) == "arrow.json" and not for_digest:
        return _converted(array, lambda text: parse_json(text.encode()))
    if hasattr(array, "storage"):  # an extension type, such as Hugging Face's Array2D
        rows = _column(array.storage, for_digest)
        is_flat = for_digest and isinstance(rows, np.ndarray) and rows.ndim == 2
        shape = getattr(kind, "shape", None) if is_flat else None
        return rows.reshape(len(rows), *shape) if shape else rows
    if array.null_count:
        present = iter(
            values_of(array.drop_null(), for_digest) if array.null_count < len(array) else ()
        )
        return Unstacked(next(present) if valid else None for valid in array.is_valid().to_pylist())
    if _is_number(kind):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if types.is_struct(kind) and kind.num_fields:
        return {field.name: _column(x, for_digest) for field, x in zip(kind, array.flatten())}
    return _lists(array, for_digest) if is_list(kind) else Unstacked(array.to_pylist())


def _converted(array: Any, convert: Callable[[Any], Any]) -> Unstacked:
    """What `convert` makes of each stored value of an extension type, but for the nulls."""
    stored = array.storage.to_pylist()
    return Unstacked(None if value is None else convert(value) for value in stored)


def _cast(rows: Any, dtype: np.dtype) -> Any:
    if isinstance(rows, list):
        return type(rows)(_cast(row, dtype) for row in rows)
    return rows if rows is None else rows.astype(dtype)


def _lists(array: Any, for_digest: bool) -> Any:
    """A column of lists: one array if they are numbers of one shape, or else each row alone."""
    items = array.flatten()
    lengths = array.value_lengths().to_numpy()
    stops = np.cumsum(lengths).tolist()
    column = _column(items, for_digest)
    if isinstance(column, np.ndarray):
        if len(lengths) and (lengths == lengths[0]).all():
            return column.reshape(len(lengths), lengths[0], *column.shape[1:])
        rows = Unstacked(column[start:stop] for start, stop in zip([0, *stops], stops))
        if column.ndim == 1:
            return rows
    else:
        values = rows_of(column, len(items))
        rows = Unstacked(_listed(values[start:stop]) for start, stop in zip([0, *stops], stops))
    if not for_digest and not lengths.all():
        empty = _empty_list(array.type.value_type)
        for row in np.flatnonzero(lengths == 0).tolist():
            rows[row] = empty.copy()
    return rows


def _empty_list(item: Any) -> np.ndarray | list[Any]:
    """An array if the type of the items settles their dtype and shape."""
    if _is_tensor(item):
        empty = _empty_list(item.storage_type)
        return _tensors(empty, item) if isinstance(empty, np.ndarray) else []
    if hasattr(item, "storage_type") or hasattr(item, "index_type"):
        return _empty_list(item.storage_type if hasattr(item, "storage_type") else item.value_type)
    if hasattr(item, "list_size"):
        empty = _empty_list(item.value_type)
        if isinstance(empty, np.ndarray):
            return empty.reshape(0, item.list_size, *empty.shape[1:])
    return _column(sys.modules["pyarrow"].array([], item)) if _is_number(item) else []


def _tensors(flat: Any, kind: Any) -> Any:
    """Gives their shape to rows that are flat. The type's `shape` is that before `permutation`."""
    axes = kind.permutation or range(len(kind.shape))
    if isinstance(flat, np.ndarray):
        stored = flat.reshape(len(flat), *kind.shape)
        return np.ascontiguousarray(stored.transpose(0, *(axis + 1 for axis in axes)))

    def shaped(row: Any) -> Any:
        if type(row) is list:  # it has nulls, or its values are not numbers
            return _tensors(np.fromiter(row, object, len(row))[None], kind)[0].tolist()
        return None if row is None else _tensors(row[None], kind)[0]

    return Unstacked(map(shaped, flat))


def objects_of(array: Any) -> np.ndarray:
    """The values of an array or a chunked array, as a numpy array of objects."""
    chunks = getattr(array, "chunks", [array])
    values = (value for chunk in chunks if len(chunk) for value in values_of(chunk))
    return np.fromiter(values, object, len(array))


def values_of(array: Any, for_digest: bool = False) -> list[Any]:
    """An array's values, one by one."""
    return rows_of(_column(array, for_digest), len(array))


def _listed(items: Sequence[Any]) -> Any:
    """One row's list, as an array if it would be one among other rows."""
    return np.stack(items) if _are_alike(items) else list(items)


def _are_alike(items: Sequence[Any]) -> bool:
    shapes = {x.shape if isinstance(x, np.ndarray | np.generic) else None for x in items}
    return len(shapes) == 1 and None not in shapes
