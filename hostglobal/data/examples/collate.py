"""From examples to one batch, leaf by leaf, in a way that no split among hosts can change."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.arrays.plan.keys import node_at
from hostglobal.arrays.plan.rules import Branch, Rule, match
from hostglobal.base import buffers, trees
from hostglobal.base.dtypes import as_array, common_dtype, convert, device_dtype
from hostglobal.base.errors import DtypeError, SourceError, array_type
from hostglobal.data.examples.containers import Columns, Examples, Unstacked, one_by_one, rows_of
from hostglobal.data.examples.json_types import (
    LEAST_INEXACT,
    IntegerAmongFloats,
    as_stackable,
    has_inexact_integer,
)

Piece = tuple[np.ndarray, Examples | Columns]  # some rows of the batch, and their examples
_WORTH_A_CALL = 1 << 14  # bytes of a piece
Ragged = Collection[tuple[str, ...]]
_NUMBERS = frozenset({bool, int, float, complex, list})


class Collated(NamedTuple):
    batch: Any  # with None for each skipped leaf
    untyped_leaves: set[str]  # the lifted leaves that are made of Python numbers alone


def collate(
    pieces: Sequence[Piece],
    rule: Rule,
    name: Callable[[int], object],
    *,
    x64: bool = True,
    ragged: Ragged = (),
) -> Collated:
    """One batch from pieces that have each row once between them. `name` is for errors.

    Leaves that `rule` skips or keeps on the host may differ in any way; the others must be alike,
    except that those with the `ragged` keys are left as lists of rows if they are not.
    """
    collator = _Collator(pieces, name, x64)
    for keys in ragged:  # a misspelt key is the likely cause of whatever else is wrong
        node_at(collator.roots[0], keys)
    return Collated(collator.node(collator.roots, rule, "batch", ragged), collator.untyped_leaves)


class _Collator:
    """Walks all pieces' trees in step. A piece is one example, unless all came as columns."""

    def __init__(self, pieces: Sequence[Piece], name: Callable[[int], object], x64: bool) -> None:
        self._name = name
        self._x64 = x64
        self.untyped_leaves: set[str] = set()
        self._rows: list[np.ndarray] | None = None
        if all(isinstance(examples, Columns) for _, examples in pieces):
            self._rows = [rows for rows, _ in pieces]
            self.roots = [examples.tree for _, examples in pieces]  # type: ignore[union-attr]
        else:
            self.roots = _in_row_order([(rows, one_by_one(each)) for rows, each in pieces])

    def node(self, nodes: Sequence[Any], rule: Rule, path: str, ragged: Ragged) -> Any:
        if rule == "skip":
            return None
        if () in ragged:
            merged = self._merged(nodes)
            return Unstacked(_stackable(self._values(nodes))) if merged is None else merged
        if rule == "host":
            return self._on_host(nodes, path)
        if self._has_unstacked_dicts(nodes):
            return self._by_example().node(self._values(nodes), rule, path, ragged)
        first = nodes[0]
        if first is None or (trees.is_leaf(first) and not isinstance(rule, Branch)):
            merged = self._merged(nodes)
            if merged is not None and not merged.dtype.hasobject:
                return merged
            for i, node in enumerate(nodes if len(set(map(type, nodes))) > 1 else ()):
                if (node is None) != (first is None) or not (node is None or trees.is_leaf(node)):
                    raise self._unlike_structure(nodes, i, path)
            return None if first is None else self._lifted(self._values(nodes), path)
        if isinstance(rule, Branch) and type(first) is dict:
            nodes = _without_skipped(nodes, rule)
        if isinstance(rule, Branch):
            pairs = match(nodes[0], rule, path)
        else:
            pairs = [(child, rule) for child in trees.children(first)[0]]
        columns, treedef, odd = _transposed(nodes)
        if odd is not None:
            raise self._unlike_structure(nodes, odd, path)
        return treedef.unflatten(
            [
                self.node(each, part, path + c.step, [k[1:] for k in ragged if k[0] == str(c.key)])
                for each, (c, part) in zip(columns, pairs)
            ]
        )

    def _on_host(self, nodes: Sequence[Any], path: str) -> Any:
        if self._has_unstacked_dicts(nodes):
            return self._by_example()._on_host(self._values(nodes), path)
        first = nodes[0]
        # An example's list is one value here, since its length may differ from the next one's.
        is_value = first is None or trees.is_leaf(first) or (type(first) is list and not self._rows)
        if not is_value:
            columns, treedef, odd = _transposed(nodes)
            if odd is None:
                return treedef.unflatten([self._on_host(each, path) for each in columns])
        elif self._rows is not None and len(nodes) == 1 and not isinstance(first, Unstacked | None):
            return first
        else:
            merged = self._merged(nodes)
            if merged is not None:
                return merged
        return stack_column(self._values(nodes))

    def _has_unstacked_dicts(self, nodes: Sequence[Any]) -> bool:
        """Whether every row is a dict, and some piece has not made columns of its dicts."""
        if self._rows is None or Unstacked not in map(type, nodes):
            return False
        return all(
            type(node) is dict
            or (type(node) is Unstacked and all(type(row) is dict for row in node))
            for node in nodes
        )

    def _by_example(self) -> "_Collator":
        """One that walks a node for each row. It adds to the same `untyped_leaves`."""
        collator = copy.copy(self)
        collator._rows = None
        return collator

    def _merged(self, nodes: Sequence[Any]) -> np.ndarray | None:
        """The pieces' columns as one, if they are columns and are alike."""
        if self._rows is None or not all(hasattr(node, "__array__") for node in nodes):
            return None
        nodes = [node if isinstance(node, np.ndarray) else convert(node) for node in nodes]
        first: np.ndarray = nodes[0]
        if len(nodes) == 1:
            return first
        if len({(node.dtype, node.shape[1:]) for node in nodes}) > 1:
            return None
        merged = _empty((sum(map(len, self._rows)), *first.shape[1:]), first.dtype)
        if first.nbytes < _WORTH_A_CALL:
            merged[np.concatenate(self._rows)] = np.concatenate(nodes)
        else:
            for rows, node in zip(self._rows, nodes):
                merged[rows] = node
        return merged

    def _values(self, nodes: Sequence[Any]) -> Sequence[Any]:
        """Each row's value."""
        if self._rows is None:
            return nodes
        pieces = zip(self._rows, nodes)
        return _in_row_order([(rows, rows_of(column, len(rows))) for rows, column in pieces])

    def _lifted(self, values: Sequence[Any], path: str) -> np.ndarray:
        values = _stackable(values)
        kinds = set(map(type, values))
        if type(None) in kinds:
            row = next(row for row, value in enumerate(values) if value is None)
            raise SourceError(
                f"{path} is None, a null, at index {self._name(row)}. Fill it in with a transform, "
                'or give that leaf the partition "host" or "skip".'
            )
        if kinds <= _NUMBERS:
            self.untyped_leaves.add(path)
        if kinds <= _NUMBERS or (len(kinds) == 1 and isinstance(values[0], np.generic)):
            try:
                return convert(list(values))
            except ValueError:  # ragged, which is put into words below
                pass
        arrays = values if kinds == {np.ndarray} else [as_array(value, path) for value in values]
        forms = {(array.dtype, array.shape) for array in arrays}
        if len(forms) == 1 and not arrays[0].dtype.hasobject:
            return _stacked(arrays, arrays[0].dtype)
        try:
            found = [
                (device_dtype(array.dtype, self._x64, path).name, type(value) in _NUMBERS)
                for array, value in zip(arrays, values)
            ]
        except DtypeError:  # strings or objects, which lifting refuses with the fix
            return np.fromiter(values, object, len(values))
        common = common_dtype(set(found))
        if len({shape for _, shape in forms}) == 1 and common:
            return _stacked(arrays, np.result_type(*(dtype for dtype, _ in forms), common))
        types = [array_type(array.dtype, array.shape) for array in arrays]
        odd = next(row for row, each in enumerate(types) if each != types[0])
        raise SourceError(
            f"examples are not alike: {path} is {types[0]} at index {self._name(0)}, but "
            f"{types[odd]} at index {self._name(odd)}. Make them alike with a transform, or "
            'with pad=hg.Pad(...) if they differ in length; or give that leaf the partition "host" '
            'or "skip".'
        )

    def _unlike_structure(self, nodes: Sequence[Any], odd: int, path: str) -> SourceError:
        def example(i: int) -> str:
            row = i if self._rows is None else int(self._rows[i][0])
            return f"{trees.flatten(nodes[i])[1]} at index {self._name(row)}"

        return SourceError(
            f"examples differ in structure: {path} is {example(0)}, but {example(odd)}. Give "
            "every example the same keys and no None, with a transform if need be, or give what "
            'differs the partition "host" or "skip". A key that some lack can only be "skip".'
        )


def _stackable(values: Sequence[Any]) -> Sequence[Any]:
    """A leaf's values, with JSON's integers as floats where other records have floats."""
    if {IntegerAmongFloats, list}.isdisjoint(map(type, values)):
        return values
    return [as_stackable(value) for value in values]


def _transposed(nodes: Sequence[Any]) -> tuple[list[Sequence[Any]], Any, int | None]:
    """Each child across all nodes, and their structure; or the first node that has another."""
    first = nodes[0]
    parts, treedef = trees.one_level(first)
    if len(nodes) == 1:
        return [[part] for part in parts], treedef, None
    if type(first) is dict and all(type(n) is dict and n.keys() == first.keys() for n in nodes):
        keys = treedef.node_data()[1]
        return [[node[key] for node in nodes] for key in keys], treedef, None
    levels = [trees.one_level(node) for node in nodes]
    odd = next((i for i, (_, other) in enumerate(levels) if other != treedef), None)
    return list(zip(*(level for level, _ in levels))), treedef, odd


def _without_skipped(nodes: Sequence[Any], rule: Branch) -> Sequence[Any]:
    """Dicts in which the skipped keys, which any example may have or lack, are all None."""
    skipped, kept, skips_rest = _skipped_keys(rule)
    if not skipped and not skips_rest:
        return nodes

    def is_kept(key: Any) -> bool:
        return str(key) in kept or not (skips_rest or str(key) in skipped)

    return [
        {k: v for k, v in node.items() if is_kept(k)} | _as_keys_of(node, skipped)
        if type(node) is dict
        else node
        for node in nodes
    ]


def _as_keys_of(node: dict[Any, Any], skipped: dict[str, Any]) -> dict[Any, None]:
    """Keys match by their text, but those of one dict must be of one type, to be sorted."""
    by_text = isinstance(next(iter(node), ""), str)
    return dict.fromkeys(skipped if by_text else skipped.values())


@functools.lru_cache(maxsize=64)
def _skipped_keys(rule: Branch) -> tuple[dict[str, Any], set[str], bool]:
    named = [(key, part) for key, part in rule.entries if key != "*"]
    skipped = {str(key): key for key, part in named if part == "skip"}
    return skipped, {str(key) for key, _ in named} - set(skipped), ("*", "skip") in rule.entries


def _in_row_order(groups: Sequence[tuple[np.ndarray, list[Any]]]) -> list[Any]:
    values = [value for _, group in groups for value in group]
    if len(groups) == 1:
        return values
    return [values[i] for i in np.argsort(np.concatenate([r for r, _ in groups])).tolist()]


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.empty(shape, dtype) if dtype.hasobject else buffers.empty(shape, dtype)


def _stacked(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    stacked = _empty((len(arrays), *arrays[0].shape), dtype)
    stacked[...] = arrays
    return stacked


def stack_column(values: Sequence[Any]) -> np.ndarray:
    """Any values as one array: of numbers if they are alike, and otherwise of objects."""
    values = _stackable(values)
    # Python numbers have no dtype of their own, so numpy may choose one for the column.
    dtypes = {getattr(value, "dtype", None) for value in values}
    try:
        if len(dtypes) == 1 and not isinstance(values[0], str | bytes):
            column = convert(list(values if None in dtypes else map(convert, values)))
            if column.dtype.kind not in "OSU" and not _rounds_an_integer(values, column):
                return column
        elif all(type(value) in _NUMBERS for value in values if not hasattr(value, "dtype")):
            arrays = [convert(value) for value in values]
            if len({(array.dtype, array.shape) for array in arrays}) == 1:
                return np.stack(arrays)
    except (ValueError, TypeError):
        pass
    return np.fromiter(values, object, len(values))


def _rounds_an_integer(values: Sequence[Any], column: np.ndarray) -> bool:
    """Whether making floats of Python's numbers may have changed one, such as a long id."""
    if column.dtype != np.float64 or hasattr(values[0], "dtype"):
        return False
    return bool((np.abs(column) >= LEAST_INEXACT).any()) and has_inexact_integer(list(values))
