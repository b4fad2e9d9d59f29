"""A pytree's structure as plain data, for a host that has never seen the tree.

A host that receives a scatter, or that has to make padding before it has had a batch, learns the
tree from a peer. A *skeleton* is the tree's structure in a form that JSON can carry. That of
`{"x": 1}` is `["builtins.dict", "['x']", [None]]`.

A skeleton comes from another machine, so nothing in it is imported, unpickled or run. A class is
found by name among those already loaded, and static data must be a literal.
"""

import ast
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from hostglobal.base import _jax
from hostglobal.base.digest import stable_repr
from hostglobal.base.errors import PartitionError

# None for a leaf. For a node, [the name of its class, its static data as text, its children].
# Static data is what JAX keeps of a node besides its children, such as a dict's keys.
Skeleton = list[Any] | None

_ADVICE = "Use dicts, tuples, or a registered class with literal static fields."


def to_skeleton(treedef: PyTreeDef) -> Skeleton:
    """Describes a tree's structure. Equal trees give equal skeletons in any process."""
    node_data = treedef.node_data()
    if node_data is None:
        return None
    class_name, static_text = name_of_node(*node_data)
    children = [to_skeleton(child) for child in treedef.children()]
    return [class_name, static_text, children]


def name_of_node(kind: type, static: Any) -> tuple[str, str]:
    """Gives a node's class and its static data as text that is the same in every process."""
    return _class_name(kind), stable_repr(static)


def from_skeleton(skeleton: Skeleton) -> PyTreeDef:
    """Rebuilds the structure that `to_skeleton` described."""
    if skeleton is None:
        return jax.tree.structure(0)  # that of any single leaf
    class_name, static_text, child_skeletons = skeleton

    try:
        static = ast.literal_eval(static_text)
    except (ValueError, SyntaxError):
        raise PartitionError(
            f"cannot rebuild a peer's {class_name}: its static data {static_text} is not a "
            f"literal. {_ADVICE}"
        ) from None
    kind = _loaded_class(class_name)
    if kind is None:
        raise PartitionError(
            f"cannot rebuild a peer's {class_name}: it is not defined here. {_ADVICE}"
        )

    children = [from_skeleton(child) for child in child_skeletons]
    registry = jax.tree_util.default_registry
    return PyTreeDef.from_node_data_and_children(registry, (kind, static), children)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _loaded_class(name: str) -> type | None:
    """Finds the pytree class of this name, if this process has defined one."""
    for builtin in (dict, list, tuple, type(None)):
        if name == _class_name(builtin):
            return builtin

    # Every class descends from `object`, so this walk reaches even one that was defined inside a
    # function. It does not stop at a match: if a class was defined twice, as happens in a notebook,
    # the later one is meant.
    latest_match = None
    seen_ids: set[int] = set()
    to_visit: list[type] = [object]
    while to_visit:
        subclasses: list[type] = type.__subclasses__(to_visit.pop())
        for kind in subclasses:
            if id(kind) in seen_ids:
                continue
            seen_ids.add(id(kind))
            to_visit.append(kind)
            if _class_name(kind) == name and _jax.is_tree_node(kind):
                latest_match = kind
    return latest_match
