"""The nodes of a batch that `Pad` names, by the text of their keys."""

from typing import Any

from jax.tree_util import PyTreeDef

from hostglobal.base import trees
from hostglobal.base.errors import PartitionError, suggest

Keys = tuple[str, ...]


def _step(node: Any, key: str, path: str) -> tuple[list[trees.Child], PyTreeDef, int]:
    """A node's children, its structure, and which child has that key."""
    children, treedef = ([], None) if trees.is_leaf(node) else trees.children(node)
    keys = [str(child.key) for child in children]
    if treedef is None or key not in keys:
        raise PartitionError(f"pad names the key {key!r}, which {path} lacks. {suggest(key, keys)}")
    return children, treedef, keys.index(key)


def node_at(node: Any, keys: Keys) -> tuple[Any, str]:
    path = "batch"
    for key in keys:
        children, _, place = _step(node, key, path)
        node, path = children[place].node, path + children[place].step
    return node, path


def replaced(node: Any, keys: Keys, value: Any) -> Any:
    if not keys:
        return value
    if type(node) is dict and keys[0] in node:
        return node | {keys[0]: replaced(node[keys[0]], keys[1:], value)}
    children, treedef, place = _step(node, keys[0], "batch")
    nodes = [child.node for child in children]
    nodes[place] = replaced(nodes[place], keys[1:], value)
    return treedef.unflatten(nodes)
