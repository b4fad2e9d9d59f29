"""Makes one batch of a step's examples, treating each leaf as its partition says.

A skipped leaf is left out, and a `"host"` leaf may hold anything. Times stay on the host whatever
their partition is, since no device can hold them. A leaf that is lifted must have one shape and
dtype, and which dtype it gets must not depend on how the rows are split among hosts, threads or
workers. Where examples break these rules, the error names two that differ.

data/examples/stacking.py does the stacking itself, and explains `nodes` and `rows`.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.arrays.plan.keys import Keys, node_at
from hostglobal.arrays.plan.leaves import PartlyRead
from hostglobal.arrays.plan.rules import Branch, Rule, match
from hostglobal.base import trees
from hostglobal.base.dtypes import as_array, common_dtype, convert, device_dtype
from hostglobal.base.errors import DtypeError, SourceError, array_type
from hostglobal.data.examples import stacking
from hostglobal.data.examples.containers import Unstacked
from hostglobal.data.examples.json_types import stackable_values
from hostglobal.data.examples.stacking import UNTYPED, Piece, PieceRows
from hostglobal.data.text.images.slots import IMAGES
from hostglobal.loader.lazy_leaves import HeldPart


class Collated(NamedTuple):
    batch: Any  # with None for each skipped leaf
    untyped_leaves: set[str]  # the lifted leaves that are made of Python numbers alone
    partly_read: tuple[PartlyRead, ...]


def collate(
    pieces: Sequence[Piece],
    rule: Rule,
    name: Callable[[int], object],
    *,
    x64: bool,
    ragged: Collection[Keys],
) -> Collated:
    """Makes one batch from pieces that have each of its rows once between them.

    Args:
      pieces: The examples, with their rows.
      rule: The partition of each leaf.
      name: Gives what errors call the example in a row.
      x64: Whether 64 bits stay so on a device. If not, int32 and int64 are alike.
      ragged: The keys of the leaves that will be padded. Each is left as a list of its rows,
        unless it came stacked.
    """
    roots, rows = stacking.roots_of(pieces)
    for keys in ragged:
        node_at(roots[0], keys)  # raises for a misspelt key, the likely cause of any other error

    collator = _Collator(name, x64)
    batch = collator.stack(roots, rows, rule, "batch", ragged)
    return Collated(batch, collator.untyped_leaves, tuple(collator.partly_read))


class _Collator:
    """Walks the pieces' trees and the rule together."""

    def __init__(self, name: Callable[[int], object], x64: bool) -> None:
        self._name = name
        self._x64 = x64
        self.untyped_leaves: set[str] = set()
        self.partly_read: list[PartlyRead] = []

    def stack(
        self, nodes: Sequence[Any], rows: PieceRows, rule: Rule, path: str, ragged: Collection[Keys]
    ) -> Any:
        """The batch's node at `path`. The `ragged` keys start from there."""
        if rule == "skip":
            return None
        if () in ragged:
            merged = stacking.merged_column(nodes, rows)
            if merged is not None:
                return merged
            values = stacking.row_values(nodes, rows)
            if HeldPart in map(type, values):
                values = self._held_parts(values, path)
            return Unstacked(stackable_values(values))
        if not isinstance(rule, Branch) and all(map(_is_for_the_host, nodes)):
            return trees.OnHost(stacking.stack_nodes(nodes, rows))
        if rule == "host":
            return stacking.stack_nodes(nodes, rows)
        if stacking.has_unstacked_dicts(nodes, rows):
            return self.stack(stacking.row_values(nodes, rows), None, rule, path, ragged)

        first = nodes[0]
        if first is not None and (isinstance(rule, Branch) or not trees.is_leaf(first)):
            return self._stack_children(nodes, rows, rule, path, ragged)

        merged = stacking.merged_column(nodes, rows)
        if merged is not None and not merged.dtype.hasobject:
            return merged
        self._check_are_leaves(nodes, rows, path)
        if first is None:
            return None
        return self._stack_lifted(stacking.row_values(nodes, rows), path)

    def _stack_children(
        self, nodes: Sequence[Any], rows: PieceRows, rule: Rule, path: str, ragged: Collection[Keys]
    ) -> Any:
        if isinstance(rule, Branch):
            if type(nodes[0]) is dict:
                nodes = _without_skipped(nodes, rule)
            matches = match(nodes[0], rule, path)
        else:
            children, _ = trees.children(nodes[0])
            matches = [(child, rule) for child in children]

        nodes_by_child, treedef, odd_node = stacking.transposed(nodes)
        if odd_node is not None:
            raise self._structure_error(nodes, rows, odd_node, path)

        stacked = []
        for child_nodes, (child, child_rule) in zip(nodes_by_child, matches):
            ragged_below = [keys[1:] for keys in ragged if keys[0] == str(child.key)]
            child_path = path + child.step
            stacked.append(self.stack(child_nodes, rows, child_rule, child_path, ragged_below))
        return treedef.unflatten(stacked)

    def _check_are_leaves(self, nodes: Sequence[Any], rows: PieceRows, path: str) -> None:
        """Raises unless every node is a leaf, or every node is None."""
        if len(set(map(type, nodes))) == 1:
            return
        is_first_none = nodes[0] is None
        for number, node in enumerate(nodes):
            is_like_first = node is None if is_first_none else trees.is_leaf(node)
            if not is_like_first:
                raise self._structure_error(nodes, rows, number, path)

    def _stack_lifted(self, values: Sequence[Any], path: str) -> np.ndarray:
        """Stacks the rows' values for a leaf that goes to a device."""
        values = stackable_values(values)
        types = set(map(type, values))
        if type(None) in types:
            row = next(row for row, value in enumerate(values) if value is None)
            raise SourceError(
                f"{path} is None, a null, at index {self._name(row)}. Fill it in with a transform, "
                'or give that leaf the partition "host" or "skip".'
            )

        if HeldPart in types:
            values = self._held_parts(values, path)
            types = {np.ndarray}

        # Python's numbers, or numpy's scalars of one type, take only one call.
        is_untyped = types <= UNTYPED
        if is_untyped:
            self.untyped_leaves.add(path)
        if is_untyped or (len(types) == 1 and isinstance(values[0], np.generic)):
            try:
                return convert(list(values))
            except ValueError:  # lists of several lengths, which the error below puts into words
                pass

        arrays = values if types == {np.ndarray} else [as_array(value, path) for value in values]
        forms = {(array.dtype, array.shape) for array in arrays}
        if len(forms) == 1 and not arrays[0].dtype.hasobject:
            return stacking.stack_arrays(arrays, arrays[0].dtype)

        # Values of several dtypes are alike if they would have the same one on a device.
        on_device = set()
        try:
            for array, value in zip(arrays, values):
                dtype = device_dtype(array.dtype, self._x64, path)
                on_device.add((dtype.name, type(value) in UNTYPED))
        except DtypeError:  # strings or objects, which lifting refuses with advice
            return stacking.stack_objects(values)

        common = common_dtype(on_device)
        shapes = {shape for _, shape in forms}
        if common is None or len(shapes) > 1:
            raise self._unlike_error(arrays, path)
        dtypes = [dtype for dtype, _ in forms]
        return stacking.stack_arrays(arrays, np.result_type(*dtypes, common))

    def _held_parts(self, values: Sequence[Any], path: str) -> list[Any]:
        """This host's part of each row's value, where some were lazy and so have no more."""
        model_row, model = next(pair for pair in enumerate(values) if type(pair[1]) is HeldPart)
        self.partly_read.append(model.leaf)
        first_dim = model.leaf.first_dim - 1  # an example lacks the dimension of the rows

        parts = []
        for row, value in enumerate(values):
            whole = value if type(value) is HeldPart else as_array(value, path)
            is_blank_row = first_dim > 0 and whole.shape == (0,)
            if is_blank_row:
                parts.append(value)
            elif whole.shape[first_dim:] != model.leaf.sizes or len(whole.shape) < first_dim:
                raise self._unlike_error([model, whole], path, rows=[model_row, row])
            elif isinstance(whole, HeldPart):
                parts.append(whole.values)
            else:
                parts.append(model.same_part_of(whole))
        return parts

    def _unlike_error(
        self, arrays: Sequence[Any], path: str, rows: Sequence[int] | None = None
    ) -> SourceError:
        """The error for arrays that differ. They are those of `rows`, or else of all rows."""
        rows = rows or range(len(arrays))
        types = [array_type(array.dtype, array.shape) for array in arrays]
        odd = next(place for place, text in enumerate(types) if text != types[0])
        odd_row = rows[odd]
        return SourceError(
            f"examples are not alike: {path} is {types[0]} at index {self._name(rows[0])}, but "
            f"{types[odd]} at index {self._name(odd_row)}. Make them alike with a transform, "
            "or with pad=hg.Pad(...) if they differ in length; or give that leaf the partition "
            '"host" or "skip".'
        )

    def _structure_error(
        self, nodes: Sequence[Any], rows: PieceRows, odd_node: int, path: str
    ) -> SourceError:
        def describe(number: int) -> str:
            _, structure = trees.flatten(nodes[number])
            row = number if rows is None else int(rows[number][0])
            return f"{structure} at index {self._name(row)}"

        advice = (
            "Give every example the same keys and no None, with a transform if need be, or give "
            'what differs the partition "host" or "skip". A key that some lack can only be "skip".'
        )
        pair = (nodes[0], nodes[odd_node])
        if all(isinstance(node, list) for node in pair) and len(pair[0]) != len(pair[1]):
            advice = (
                "These lists differ in length. Have a transform make an array for each field of "
                "their items, and pass pad=hg.Pad(...); or give the list the partition "
                '"host" or "skip".'
            )
        if sum(isinstance(node, dict) and IMAGES in node for node in pair) == 1:
            advice += " To mix chats with and without images, give both parts the same images=."
        return SourceError(
            f"examples differ in structure: {path} is {describe(0)}, but {describe(odd_node)}. "
            + advice
        )


def _is_for_the_host(node: Any) -> bool:
    return type(node) is not trees.OnHost and trees.stays_on_host(node)


class _Skips(NamedTuple):
    """Which of a dict's keys a `Branch` skips. Keys match by their text."""

    skipped: dict[str, Any]  # each key as the rule has it, by its text
    kept: set[str]
    skips_others: bool


@functools.lru_cache(maxsize=64)
def _skips_of(rule: Branch) -> _Skips:
    named = [(key, child_rule) for key, child_rule in rule.entries if key != "*"]
    skipped = {str(key): key for key, child_rule in named if child_rule == "skip"}
    kept = {str(key) for key, _ in named} - set(skipped)
    return _Skips(skipped, kept, skips_others=("*", "skip") in rule.entries)


def _without_skipped(nodes: Sequence[Any], rule: Branch) -> Sequence[Any]:
    """Makes dicts alike in their skipped keys, which any example may have or lack.

    Each gets None for the keys that the rule skips by name, and loses those that its `"*"` skips.
    """
    skipped, kept, skips_others = _skips_of(rule)
    if not skipped and not skips_others:
        return nodes

    # The keys of one dict must be of one type, to be sorted.
    blanks_by_text = dict.fromkeys(skipped)
    blanks_as_written = dict.fromkeys(skipped.values())

    trimmed_nodes = []
    for node in nodes:
        if type(node) is not dict:
            trimmed_nodes.append(node)
            continue
        if skips_others:
            trimmed = {key: child for key, child in node.items() if str(key) in kept}
        else:
            trimmed = {key: child for key, child in node.items() if str(key) not in skipped}
        has_text_keys = isinstance(next(iter(node), ""), str)
        trimmed |= blanks_by_text if has_text_keys else blanks_as_written
        trimmed_nodes.append(trimmed)
    return trimmed_nodes
