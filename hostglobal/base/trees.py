"""What counts as a leaf of a batch or an example, and how its nodes are named.

These are JAX's pytrees, except that a list of numbers or strings is one leaf.

No function here loads JAX for a *plain* tree: one whose nodes are exactly dicts, lists, tuples and
None, with leaves of any kind. So `data/` may call them all. That is sound because a class can have
been registered as a pytree only once JAX is loaded, and from then on JAX does all the work. Until
then a plain tree's structure is a `PlainStructure`, so `data/` may use only `unflatten`, `str` and
`==` of a structure. It equals none of JAX's: compare structures that were taken together, and not
one that was kept. Named tuples, ordered dicts and default dicts load JAX.
"""

import enum
import json
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hostglobal.base import _jax
from hostglobal.base.extras import is_a

if TYPE_CHECKING:
    from jax.tree_util import PyTreeDef

IsLeaf = Callable[[Any], bool]

REGISTER = "Make its class a pytree, with jax.tree_util.register_dataclass."
_SCALARS = (bool, int, float, complex, str, bytes, np.generic)


@dataclass
class OnHost:
    """A leaf that stays on its host, as one with the partition `"host"` does.

    `jit` refuses it, since a value that differs by host would be silently wrong in there.

    Args:
      value: What it holds, which is also its attribute `value`.
    """

    value: Any


class HostText(str):
    """Text that a source has meant for the host, such as the name of a weather station."""

    __slots__ = ()


def stays_on_host(node: Any) -> bool:
    """Whether a leaf needs no partition, since it is times, `HostText` or an `OnHost`."""
    if isinstance(node, np.ndarray | np.generic):
        if node.dtype != object:
            return node.dtype.kind in "mM"
        return node.size > 0 and all(map(stays_on_host, node.flat))
    if isinstance(node, list) and type(node) is not list:  # a column that is not stacked yet
        return bool(node) and all(map(stays_on_host, node))
    return isinstance(node, OnHost | HostText) or is_a(node, "cftime", "datetime")


@dataclass(frozen=True)
class Child:
    """A node, and how its parent reaches it."""

    key: Hashable  # a mapping's key, a sequence's index or a field's name
    step: str  # as Python would reach it: ["tokens"], [0] or .tokens
    node: Any


def is_value_list(node: Any) -> bool:
    """Whether `node` is a list of numbers or strings, at any depth: one leaf, not a subtree."""
    if type(node) is not list:
        return False
    return not node or isinstance(node[0], _SCALARS) or is_value_list(node[0])


def is_leaf(node: Any) -> bool:
    """Whether `flatten` leaves `node` whole. None is no leaf, but a node without children."""
    return is_value_list(node) or not _jax.is_tree_node(type(node))


def flatten(tree: Any, is_leaf: IsLeaf = is_value_list) -> "tuple[list[Any], PyTreeDef]":
    """The leaves of a tree, with each dict's keys sorted, and the structure that rebuilds it."""
    if "jax" in sys.modules or not _is_plain(tree, is_leaf):
        return _jax.tree_util().tree_flatten(tree, is_leaf)  # type: ignore[no-any-return]

    leaves = []

    def take_out(leaf: Any) -> _Hole:
        leaves.append(leaf)
        return _HOLE

    outline = _map_plain(take_out, tree, (), is_leaf)
    return leaves, cast("PyTreeDef", PlainStructure(outline))


def tree_map(
    function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = is_value_list
) -> Any:
    """As `jax.tree.map`. The caller sees to it that `others` have the structure of `tree`."""
    if "jax" in sys.modules or not _is_plain(tree, is_leaf):
        return _jax.tree_util().tree_map(function, tree, *others, is_leaf=is_leaf)
    return _map_plain(function, tree, others, is_leaf)


def one_level(node: Any) -> "tuple[list[Any], PyTreeDef]":
    """The children of a node, and the structure that rebuilds it from them."""
    return flatten(node, lambda part: part is not node)


def children(node: Any) -> "tuple[list[Child], PyTreeDef]":
    """As `one_level`, with the name of each child."""

    def is_child(part: Any) -> bool:
        return part is not node

    if "jax" in sys.modules or not _is_plain(node, is_child):
        pairs, treedef = _jax.tree_util().tree_flatten_with_path(node, is_child)
        return [_child_at(path[0], part) for path, part in pairs], treedef

    parts, treedef = one_level(node)
    keys = sorted(node) if type(node) is dict else range(len(parts))
    return [Child(key, _subscript(key), part) for key, part in zip(keys, parts)], treedef


def leaf_paths(tree: Any, root: str = "batch") -> list[str]:
    """The name of each leaf, such as `batch["tokens"]`, in `flatten`'s order."""
    paths = []
    if "jax" in sys.modules:
        pairs, _ = _jax.tree_util().tree_flatten_with_path(tree, is_value_list)
        for entries, _ in pairs:
            steps = [_child_at(entry, None).step for entry in entries]
            paths.append(root + "".join(steps))
    elif is_leaf(tree):
        paths.append(root)
    else:
        for child in children(tree)[0]:
            paths += leaf_paths(child.node, root + child.step)
    return paths


def _child_at(entry: Any, node: Any) -> Child:
    """The child that one entry of a key path of JAX's leads to."""
    if isinstance(entry, _jax.tree_util().GetAttrKey):
        return Child(entry.name, f".{entry.name}", node)
    key = entry.idx if hasattr(entry, "idx") else entry.key
    return Child(key, _subscript(key), node)


def _subscript(key: Hashable) -> str:
    if isinstance(key, str):
        return f"[{json.dumps(key, ensure_ascii=False)}]"
    return f"[{key!r}]"


def attributes(value: Any) -> dict[str, Any]:
    """What an instance of a Python class holds, in its `__dict__` or in slots."""
    if isinstance(value, type):
        return {}
    # This is the `__dict__`, or a pair of that and the slots. Either is None if it is empty.
    state: Any = object.__getstate__(value)
    if isinstance(state, tuple):
        in_dict, in_slots = state
        return {**(in_dict or {}), **in_slots}
    return dict(state or {})


# The rest stands in for JAX while it is not loaded.


class _Hole(enum.Enum):
    """Where a leaf was taken out of a tree. As an enum, it stays itself through pickling."""

    HOLE = enum.auto()

    def __repr__(self) -> str:
        return "*"


_HOLE = _Hole.HOLE


class PlainStructure:
    """The structure of a plain tree, held as that tree with a hole for each leaf."""

    def __init__(self, outline: Any) -> None:
        self._outline = outline
        self._is_flat_dict = type(outline) is dict and all(
            part is _HOLE for part in outline.values()
        )

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """A tree of this structure, with those leaves."""
        if self._is_flat_dict:  # the usual example, and this is called for each
            return dict(zip(self._outline, leaves))
        remaining = iter(leaves)
        return _map_plain(lambda _: next(remaining), self._outline, (), _is_hole)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlainStructure) and self._outline == other._outline

    def __repr__(self) -> str:
        return f"PyTreeDef({self._outline!r})"  # as JAX writes it, since errors quote it


def _is_hole(node: Any) -> bool:
    return node is _HOLE


def _is_plain(node: Any, is_leaf: IsLeaf) -> bool:
    """Whether `_map_plain` makes of a tree what JAX would."""
    if node is None or is_leaf(node):
        return True
    if type(node) is dict:
        try:
            sorted(node)
        except TypeError:
            return False  # so that the error is JAX's
        return all(_is_plain(part, is_leaf) for part in node.values())
    if type(node) in (list, tuple):
        return all(_is_plain(part, is_leaf) for part in node)
    return not _jax.is_tree_node(type(node))


def _map_plain(
    function: Callable[..., Any], node: Any, others: Sequence[Any], is_leaf: IsLeaf
) -> Any:
    """A plain tree with `function` applied to each leaf, and to what `others` have there."""
    kind = type(node)
    if kind not in _jax.PLAIN_NODES or is_leaf(node):
        return function(node, *others)
    if node is None:
        return None

    keys: Iterable[Any] = sorted(node) if kind is dict else range(len(node))
    mapped = {}
    for key in keys:
        other_parts = [other[key] for other in others]
        mapped[key] = _map_plain(function, node[key], other_parts, is_leaf)
    return mapped if kind is dict else kind(mapped.values())
