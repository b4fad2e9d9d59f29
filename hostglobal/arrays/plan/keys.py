"""Reads and replaces the nodes of a batch that a `Pad` names.

A `Pad` names a node by its keys from the root, as text: `("inputs", "0")` stands for
`batch["inputs"][0]`, and as well for `batch.inputs[0]`.
"""

from typing import Any

from jax.tree_util import PyTreeDef

from hostglobal.arrays.plan.rules import Branch, Rule
from hostglobal.base import trees
from hostglobal.base.errors import PartitionError, suggest

Keys = tuple[str, ...]


def node_at(node: Any, keys: Keys) -> tuple[Any, str]:
    """Gives the node that the keys lead to, and its path."""
    path = "batch"
    for key in keys:
        children, _, index = _find_child(node, key, path)
        child = children[index]
        node = child.node
        path += child.step
    return node, path


def replaced(node: Any, keys: Keys, value: Any) -> Any:
    """Gives a tree like `node`, with `value` where the keys lead. `node` is not changed."""
    if not keys:
        return value
    key = keys[0]
    deeper_keys = keys[1:]

    # Most batches are plain dicts, which need not be taken apart by JAX.
    if type(node) is dict and key in node:
        return node | {key: replaced(node[key], deeper_keys, value)}

    children, treedef, index = _find_child(node, key, "batch")
    child_nodes = [child.node for child in children]
    child_nodes[index] = replaced(child_nodes[index], deeper_keys, value)
    return treedef.unflatten(child_nodes)


def rule_at(rule: Rule, keys: Keys) -> Rule:
    """The part of a partition that applies to the node at `keys`."""
    for key in keys:
        if isinstance(rule, Branch):
            children = {str(child_key): child for child_key, child in rule.entries}
            rule = children.get(key, children.get("*"))
    return rule


def _find_child(node: Any, key: str, path: str) -> tuple[list[trees.Child], PyTreeDef, int]:
    """Gives a node's children, the structure that rebuilds it, and which child has the key."""
    child_keys = []
    if not trees.is_leaf(node):
        children, treedef = trees.children(node)
        child_keys = [str(child.key) for child in children]
        if key in child_keys:
            return children, treedef, child_keys.index(key)
    raise PartitionError(
        f"pad names the key {key!r}, which {path} lacks. {suggest(key, child_keys)}"
    )
