"""A pytree's structure as plain data, for a host that has never seen the tree.

Nothing is imported or unpickled: a class is found by name among those already loaded.
"""

import ast
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from hostglobal.base import _jax
from hostglobal.base.digest import stable_repr
from hostglobal.base.errors import PartitionError

Skeleton = list[Any] | None  # None for a leaf, else [class name, repr of static data, children]


def to_skeleton(treedef: PyTreeDef) -> Skeleton:
    """Equal trees give equal skeletons in any process."""
    node = treedef.node_data()
    if node is None:
        return None
    return [*name_of_node(*node), [to_skeleton(child) for child in treedef.children()]]


def name_of_node(kind: type, static: Any) -> tuple[str, str]:
    return _class_name(kind), stable_repr(static)


def from_skeleton(skeleton: Skeleton) -> PyTreeDef:
    if skeleton is None:
        return jax.tree.structure(0)
    name, text, parts = skeleton
    advice = "Use dicts, tuples, or a registered class with literal static fields."
    try:
        static = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise PartitionError(
            f"cannot rebuild a peer's {name}: its static data {text} is not a literal. {advice}"
        ) from None
    kind = _loaded_class(name)
    if kind is None:
        raise PartitionError(f"cannot rebuild a peer's {name}: it is not defined here. {advice}")
    return PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, (kind, static), [from_skeleton(part) for part in parts]
    )


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _loaded_class(name: str) -> type | None:
    for common in (dict, list, tuple, type(None)):
        if name == _class_name(common):
            return common
    found = None
    seen: set[int] = set()
    stack: list[type] = [object]
    while stack:
        subclasses: list[type] = type.__subclasses__(stack.pop())
        for kind in subclasses:
            if id(kind) not in seen:
                seen.add(id(kind))
                stack.append(kind)
                if _class_name(kind) == name and _jax.is_tree_node(kind):
                    found = kind  # the newest, if a class was defined twice
    return found
