"""What counts as a leaf of a batch, and how its nodes are named."""

import json
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey, PyTreeDef

from hostglobal.base import _jax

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


def is_value_list(node: Any) -> bool:
    """Whether `node` is a list of numbers or strings, at any depth: one leaf, not a subtree."""
    if type(node) is not list:
        return False
    return not node or isinstance(node[0], _SCALARS) or is_value_list(node[0])


def flatten(tree: Any) -> tuple[list[Any], PyTreeDef]:
    return jax.tree_util.tree_flatten(tree, is_value_list)


def is_leaf(node: Any) -> bool:
    return is_value_list(node) or not _jax.is_tree_node(type(node))


@dataclass(frozen=True)
class Child:
    key: Hashable  # a mapping's key, a sequence's index or a field's name
    step: str  # as Python would reach it: ["tokens"], [0] or .tokens
    node: Any


def _child(entry: Any, node: Any) -> Child:
    if isinstance(entry, GetAttrKey):
        return Child(entry.name, f".{entry.name}", node)
    key = entry.idx if hasattr(entry, "idx") else entry.key
    text = json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)
    return Child(key, f"[{text}]", node)


def children(node: Any) -> tuple[list[Child], PyTreeDef]:
    """One level of a pytree node, and the structure that rebuilds it."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(node, lambda part: part is not node)
    return [_child(path[0], part) for path, part in pairs], treedef


def one_level(node: Any) -> tuple[list[Any], PyTreeDef]:
    """As `children`, without their names."""
    return jax.tree_util.tree_flatten(node, lambda part: part is not node)


def attributes(value: Any) -> dict[str, Any]:
    """What an instance of a Python class holds, in its `__dict__` or in slots."""
    if isinstance(value, type):
        return {}
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: each for part in parts if part for name, each in part.items()}


def leaf_paths(tree: Any, root: str = "batch") -> list[str]:
    """The name of each leaf, in `flatten`'s order."""
    pairs, _ = jax.tree_util.tree_flatten_with_path(tree, is_value_list)
    return [root + "".join(_child(entry, None).step for entry in path) for path, _ in pairs]
