"""Stacks examples into arrays. All the copying of examples into the rows of a batch is done here.

A batch is made of *pieces*. Each has some of the batch's rows, and comes from one task or one part
of a mix. The pieces' trees are walked in step, and most functions here take one place in that walk:

- `nodes`: the node that each tree has at that place.
- `rows`: if all pieces came as `Columns`, the rows of each, and a node is then a column of several
  values. Otherwise it is None, and there is one node for each example, in the order of the rows.

`stack_nodes` takes values of any kind, and makes an array of objects of those that are not alike.
A leaf that goes to a device has stricter rules, which loader/collate.py applies. `keep_stacked`
stacks a transform's results while they are being made.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base import buffers, trees
from hostglobal.base.dtypes import convert
from hostglobal.data.examples.containers import (
    Columns,
    Examples,
    Unstacked,
    key_order,
    map_leaves,
    one_by_one,
    rows_of,
)
from hostglobal.data.examples.copying import copy_each
from hostglobal.data.examples.json_types import (
    LEAST_INEXACT,
    has_inexact_integer,
    stackable_values,
)
from hostglobal.data.lazy.array import Lazy, stacked

Piece = tuple[np.ndarray, Examples | Columns]  # some rows of the batch, and their examples
PieceRows = Sequence[np.ndarray] | None

# Values that have no dtype of their own. A list that is a leaf has numbers or text in it.
UNTYPED = frozenset({bool, int, float, complex, list})

_SCALARS = frozenset({bool, int, float, complex, str, bytes, *np.sctypeDict.values()}) - {np.void}
_SMALL_COLUMN_BYTES = 1 << 14


def stack_examples(examples: Examples | Columns) -> Any:
    """One tree for some examples, with an array at each leaf."""
    if isinstance(examples, Columns):
        return stack_nodes([examples.tree], [np.arange(examples.rows)])
    return stack_nodes(examples, None)


def roots_of(pieces: Sequence[Piece]) -> tuple[list[Any], PieceRows]:
    """The `nodes` and `rows` with which a walk over some pieces starts."""
    rows = [piece_rows for piece_rows, _ in pieces]
    column_trees = [examples.tree for _, examples in pieces if isinstance(examples, Columns)]
    if len(column_trees) == len(pieces):
        return column_trees, rows
    return _in_row_order([one_by_one(examples) for _, examples in pieces], rows), None


def stack_nodes(nodes: Sequence[Any], rows: PieceRows) -> Any:
    """Stacks all that is under some nodes. Where their structures differ, it stacks them whole."""
    if has_unstacked_dicts(nodes, rows):
        return stack_nodes(row_values(nodes, rows), None)

    # An example's list is one value here, since its length may differ from the next one's.
    first = nodes[0]
    is_leaf = first is None or trees.is_leaf(first) or (type(first) is list and rows is None)
    if not is_leaf:
        children, treedef, odd_node = transposed(nodes)
        if odd_node is None:
            return treedef.unflatten([stack_nodes(child, rows) for child in children])
    elif rows is not None:
        if len(nodes) == 1 and not isinstance(first, Unstacked | None):
            return first
        merged = merged_column(nodes, rows)
        if merged is not None:
            return merged
    return stack_column(row_values(nodes, rows))


def transposed(nodes: Sequence[Any]) -> tuple[list[Sequence[Any]], Any, int | None]:
    """Goes one level down from some nodes.

    Returns:
      The nodes of each child; the structure that rebuilds a node from its children; and the number
      of the first node that has another structure, or None if they are all alike.
    """
    first = nodes[0]
    first_children, treedef = trees.one_level(first)
    if len(nodes) == 1:
        return [[child] for child in first_children], treedef, None

    # Most examples are dicts, whose keys are quicker to compare than their structures.
    if type(first) is dict:
        keys = first.keys()
        if all(type(node) is dict and node.keys() == keys for node in nodes):
            return [[node[key] for node in nodes] for key in sorted(keys)], treedef, None

    children_by_node = []
    for number, node in enumerate(nodes):
        children, structure = trees.one_level(node)
        if structure != treedef:
            return [], treedef, number
        children_by_node.append(children)
    return list(zip(*children_by_node)), treedef, None


def has_unstacked_dicts(nodes: Sequence[Any], rows: PieceRows) -> bool:
    """Whether every row has a dict here, and some piece has not made columns of its dicts."""
    if rows is None or Unstacked not in map(type, nodes):
        return False
    for node in nodes:
        is_unstacked_dicts = type(node) is Unstacked and all(type(row) is dict for row in node)
        if type(node) is not dict and not is_unstacked_dicts:
            return False
    return True


def row_values(nodes: Sequence[Any], rows: PieceRows) -> Sequence[Any]:
    """The value that each row of the batch has here."""
    if rows is None:
        return nodes
    values_by_piece = [rows_of(node, len(piece_rows)) for node, piece_rows in zip(nodes, rows)]
    return _in_row_order(values_by_piece, rows)


def _in_row_order(values_by_piece: Sequence[list[Any]], rows: Sequence[np.ndarray]) -> list[Any]:
    values = list(itertools.chain.from_iterable(values_by_piece))
    if len(rows) == 1:
        return values
    order = np.argsort(np.concatenate(rows))
    return [values[place] for place in order.tolist()]


# Pieces that are columns already.


def merged_column(nodes: Sequence[Any], rows: PieceRows) -> np.ndarray | None:
    """The pieces' columns as one, or None unless they are arrays of one dtype and shape of row."""
    if rows is None or not all(hasattr(node, "__array__") for node in nodes):
        return None
    if Lazy in map(type, nodes):
        return None
    columns = [node if isinstance(node, np.ndarray) else convert(node) for node in nodes]
    first = columns[0]
    if len(columns) == 1:
        return first
    if len({(column.dtype, column.shape[1:]) for column in columns}) > 1:
        return None

    count = sum(map(len, rows))
    merged = _empty((count, *first.shape[1:]), first.dtype)
    _scatter(merged, columns, rows)
    return merged


def merged_pieces(pieces: Sequence[tuple[np.ndarray, Any]], count: int) -> Columns | None:
    """Pieces with `count` rows in all as one, or None unless they are alike `Columns` of arrays."""
    forms = [_form_of(piece) for _, piece in pieces]
    if not forms or forms[0] is None or forms.count(forms[0]) != len(forms):
        return None
    rows = [piece_rows for piece_rows, _ in pieces]

    def merge(*columns: np.ndarray) -> np.ndarray:
        # This is often copied again on its way to a batch, and plain memory is quicker to get.
        merged = np.empty((count, *columns[0].shape[1:]), columns[0].dtype)
        _scatter(merged, columns, rows)
        return merged

    column_trees = [piece.tree for _, piece in pieces]
    return Columns(map_leaves(merge, *column_trees), count)


def _form_of(piece: Any) -> Any:
    """All but the values of a piece's examples, or None unless it is `Columns` of arrays."""
    if not isinstance(piece, Columns):
        return None
    leaves, treedef = trees.flatten(piece.tree)
    if not all(type(leaf) is np.ndarray for leaf in leaves):
        return None

    # The order of a nested dict's keys is a part of an example, though no structure records it.
    columns = piece.tree if type(piece.tree) is dict else {}
    nested_keys = {name: key_order(column) for name, column in columns.items()}
    return treedef, nested_keys, [(leaf.dtype, leaf.shape[1:]) for leaf in leaves]


def _scatter(target: np.ndarray, columns: Sequence[np.ndarray], rows: Sequence[np.ndarray]) -> None:
    """Copies each column to its rows of `target`."""
    # For many small columns, a call into numpy for each costs more than copying them twice.
    if len(columns) > 2 and columns[0].nbytes < _SMALL_COLUMN_BYTES:
        target[np.concatenate(rows)] = np.concatenate(columns)
    else:
        for column, piece_rows in zip(columns, rows):
            target[piece_rows] = column


# The values of one leaf.


def stack_arrays(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """As `np.stack`, but into aligned memory, which lifting need not copy."""
    stack = _empty((len(arrays), *arrays[0].shape), dtype)
    stack[...] = arrays
    return stack


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if dtype.hasobject:  # references cannot lie in memory that is reused
        return np.empty(shape, dtype)
    return buffers.empty(shape, dtype)


def stack_objects(values: Sequence[Any]) -> np.ndarray:
    """An array of one dimension that holds the values as they are."""
    return np.fromiter(values, object, len(values))


def stack_column(values: Sequence[Any]) -> Any:
    """Any values as one array: of numbers if they are alike, and otherwise of objects.

    If any is a `Lazy`, none is read, and those that are alike give a `Lazy`.
    """
    if Lazy.has_been_made and Lazy in map(type, values):
        lazy = stacked(values)
        return stack_objects(values) if lazy is None else lazy
    values = stackable_values(values)
    try:
        numbers = _stack_numbers(values)
    except (ValueError, TypeError):  # they differ in shape, or numpy cannot convert them
        numbers = None
    return stack_objects(values) if numbers is None else numbers


def _stack_numbers(values: Sequence[Any]) -> np.ndarray | None:
    """The values as an array of numbers, or None if that would change any."""
    dtypes = {getattr(value, "dtype", None) for value in values}
    if len(dtypes) == 1 and not isinstance(values[0], str | bytes):
        if None in dtypes:
            column = convert(list(values))  # numpy chooses one dtype for all of Python's numbers
        else:
            column = convert([convert(value) for value in values])
        if column.dtype.kind in "OSU" or _rounds_an_integer(values, column):
            return None
        return column

    # Arrays beside Python's numbers or tensors are alike if each converts to the same.
    if not all(hasattr(value, "dtype") or type(value) in UNTYPED for value in values):
        return None
    arrays = [convert(value) for value in values]
    if len({(array.dtype, array.shape) for array in arrays}) != 1:
        return None
    return np.stack(arrays)


def _rounds_an_integer(values: Sequence[Any], column: np.ndarray) -> bool:
    """Whether making floats of Python's numbers may have changed one, such as a long id."""
    if column.dtype != np.float64 or hasattr(values[0], "dtype"):
        return False
    has_large_value = bool((np.abs(column) >= LEAST_INEXACT).any())
    return has_large_value and has_inexact_integer(list(values))


# Results that are still being made.


def keep_stacked(first: Any, others: Iterator[Any], most: int) -> Examples | Columns:
    """As `copy_each`, but copies each result straight into its row, which saves a copy and a walk.

    That needs each result to be one array or a flat dict, and like the first.

    Args:
      first: The first result of a user's code.
      others: Runs that code for each further result.
      most: How many results there can be.
    """
    results = itertools.chain([first], others)
    is_bare_array = type(first) is np.ndarray
    leaves = {0: first} if is_bare_array else first
    if type(leaves) is not dict or not leaves or not all(map(_can_stack, leaves.values())):
        return copy_each(results)

    columns: dict[Any, Any] = {}
    for key, leaf in leaves.items():
        if type(leaf) is np.ndarray:
            columns[key] = buffers.empty((most, *leaf.shape), leaf.dtype)
        else:
            columns[key] = Unstacked()  # the dtype of scalars is chosen for the whole batch

    count, unlike = _fill(columns, results, is_bare_array)
    filled = Columns(columns[0] if is_bare_array else columns, most).part(0, count)
    if not unlike:
        return filled
    return Examples(one_by_one(filled) + copy_each(itertools.chain(unlike, results)))


def _can_stack(leaf: Any) -> bool:
    if type(leaf) is np.ndarray:
        return leaf.ndim > 0 and leaf.size > 0 and leaf.dtype.kind in "biufc"
    return type(leaf) in _SCALARS


def _fill(
    columns: dict[Any, Any], results: Iterator[Any], is_bare_array: bool
) -> tuple[int, list[Any]]:
    """Writes results into columns, until one does not fit.

    Returns:
      The number of whole rows, and a list of the result that did not fit, if one did not.
    """
    # The loop runs for every example, so all that it needs is looked up beforehand.
    arrays = []
    scalars = []
    for key, column in columns.items():
        if type(column) is Unstacked:
            scalars.append((key, column.append))
        else:
            arrays.append((key, column.shape[1:], column.dtype, column))

    row = 0
    for result in results:
        leaves = {0: result} if is_bare_array else result
        if type(leaves) is not dict or len(leaves) != len(columns):
            return row, [result]
        for key, shape, dtype, column in arrays:
            leaf = leaves.get(key)
            if type(leaf) is not np.ndarray or leaf.shape != shape or leaf.dtype != dtype:
                return row, [result]
            column[row] = leaf
        for key, append in scalars:
            leaf = leaves.get(key)
            if type(leaf) not in _SCALARS:
                return row, [result]
            append(leaf)
        row += 1
    return row, []
