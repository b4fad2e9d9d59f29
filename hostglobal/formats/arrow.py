"""Rows of Arrow data as examples: numbers and lists of them are numpy, and a null is None."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.examples.containers import Columns, Unstacked, one_by_one
from hostglobal.examples.digests import digest_of_examples, sampled_indices
from hostglobal.examples.reader import Identity, Layout, Reader, Shard, examples_at
from hostglobal.grouping import rows_by_value


class TableReader(Reader):
    """A pyarrow `Table` or `RecordBatch`."""

    def __init__(self, table: Any) -> None:
        # `take` on a whole table would first join its chunks.
        self._batches = table.to_batches() if hasattr(table, "to_batches") else [table]
        self._starts = np.cumsum([0, *map(len, self._batches)])
        self.layout = Layout([Shard(len(table))])

    @property
    def identity(self) -> Identity:
        indices = sampled_indices(len(self))
        return Identity(None, lambda: digest_of_examples(examples_at(self, indices)))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns:
        groups = rows_by_value(self._starts.searchsorted(indices, side="right") - 1)
        return joined(
            [(self._batches[n].take(indices[at] - self._starts[n]), at) for n, at in groups]
        )


def joined(pieces: Sequence[tuple[Any, np.ndarray]]) -> Columns:
    """Each piece is a record batch, and its rows' places in the result."""
    if not pieces:
        raise IndexError("a source of columns cannot read an empty batch.")
    pyarrow, (batches, places) = sys.modules["pyarrow"], zip(*pieces)
    if len(pieces) == 1:
        return columns_of(batches[0])
    if any(batch.schema != batches[0].schema for batch in batches):  # nulls alone have no type
        schema = pyarrow.unify_schemas([b.schema for b in batches], promote_options="permissive")
        batches = tuple(batch.cast(schema) for batch in batches)
    return columns_of(pyarrow.concat_batches(batches).take(np.argsort(np.concatenate(places))))


def columns_of(batch: Any) -> Columns:
    return Columns(dict(zip(batch.schema.names, map(_column, batch.columns))), len(batch))


def _column(array: Any) -> Any:
    """Stacked where its rows are alike, and with nothing in common with `array`."""
    types, kind = sys.modules["pyarrow"].types, array.type
    if types.is_dictionary(kind):
        return _column(array.dictionary_decode())
    if hasattr(array, "storage"):  # an extension type, such as Hugging Face's Array2D
        rows = _column(array.storage)
        shape = getattr(kind, "shape", None) if isinstance(rows, np.ndarray) else None
        return rows.reshape(len(rows), *shape) if shape and rows.ndim == 2 else rows
    if array.null_count:
        present = iter(_rows(array.drop_null()) if array.null_count < len(array) else ())
        return Unstacked(next(present) if valid else None for valid in array.is_valid().to_pylist())
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False, writable=True)
    if types.is_struct(kind) and kind.num_fields:
        return {field.name: _column(part) for field, part in zip(kind, array.flatten())}
    if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
        return Unstacked(array.to_pylist())
    items, lengths = array.flatten(), array.value_lengths().to_numpy()
    column, stops = _column(items), np.cumsum(lengths).tolist()
    if isinstance(column, np.ndarray):
        if len(lengths) and (lengths == lengths[0]).all():
            return column.reshape(len(lengths), lengths[0], *column.shape[1:])
        return Unstacked(column[start:stop] for start, stop in zip([0, *stops], stops))
    values = one_by_one(Columns(column, len(items)))
    return Unstacked(_listed(values[start:stop]) for start, stop in zip([0, *stops], stops))


def _rows(array: Any) -> list[Any]:
    return one_by_one(Columns(_column(array), len(array)))


def _listed(items: Sequence[Any]) -> Any:
    """One row's list, as an array if it would be one among other rows."""
    shapes = {np.shape(x) if isinstance(x, np.ndarray | np.generic) else None for x in items}
    return np.stack(items) if len(shapes) == 1 and None not in shapes else list(items)
