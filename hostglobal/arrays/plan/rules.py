"""A `partition=` argument as a *rule*, and how a rule is matched to a batch.

The argument is a prefix tree: one partition for the whole batch, or a container with a prefix tree
for each child. `parse_rule` turns it into a `Rule`, which is hashable and so can be a cache's key.

    {"ids": "host", "*": "full"}   ->   Branch((("ids", "host"), ("*", "full")))

A `Branch` does not record which container it was, so a dict in YAML can describe a tuple or a
dataclass. `match` pairs one node of a batch with one `Branch`, and two walks are built on it.
`set_aside` deals with the leaves that are not lifted, and `leaf_partitions` then gives each its
partition.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import jax
import numpy as np

from hostglobal.arrays.plan.partitions import Partition, parse_partition
from hostglobal.base import _jax
from hostglobal.base.errors import PartitionError, suggest
from hostglobal.base.trees import (
    REGISTER,
    Child,
    OnHost,
    children,
    is_leaf,
    leaf_paths,
    stays_on_host,
)


@dataclass(frozen=True)
class Branch:
    """Rules for a node's children, by key, index or field name. `"*"` covers the others."""

    entries: tuple[tuple[Hashable, "Rule"], ...]

    @functools.cached_property
    def sets_aside(self) -> bool:
        """Whether there is a `"host"` or a `"skip"` anywhere below. Every step asks."""
        return any(_sets_aside(rule) for _, rule in self.entries)


Rule = Partition | Branch


def parse_rule(
    tree: Any, path: str = "partition", parse_leaf: Callable[[Any, str], Any] = parse_partition
) -> Rule:
    """Turns a prefix tree into a rule. `parse_leaf` is given each of its values, with the path."""
    entries = []
    # A mapping is not flattened by JAX, which would need its keys to sort, as 0 and "*" do not.
    if isinstance(tree, Mapping):
        for key, subtree in tree.items():
            entries.append((key, parse_rule(subtree, f"{path}[{key!r}]", parse_leaf)))
        return Branch(tuple(entries))

    if tree is None or not _jax.is_tree_node(type(tree)):
        partition: Partition = parse_leaf(tree, path)
        return partition

    tree_children, _ = children(tree)
    for child in tree_children:
        entries.append((child.key, parse_rule(child.node, path + child.step, parse_leaf)))
    return Branch(tuple(entries))


def partitions_in(rule: Rule, path: str = "partition") -> Iterator[tuple[str, Partition]]:
    """Yields every partition that a rule mentions, after its path in the rule."""
    if isinstance(rule, Branch):
        for key, child_rule in rule.entries:
            yield from partitions_in(child_rule, f"{path}[{key!r}]")
    else:
        yield path, rule


def set_aside(tree: Any, rule: Rule, *, copy: bool, path: str = "batch") -> Any:
    """Wraps the `"host"` leaves of a tree in `OnHost`, and removes the `"skip"` ones.

    A dict loses its skipped keys. Any other container cannot lose a child, and gets None for it.
    `tree` is not changed. With `copy`, the arrays in `"host"` leaves are copied.
    """
    if tree is None or rule == "skip":
        return None
    # Most rules set nothing aside, and then the batch is not walked at all.
    if not _sets_aside(rule):
        return tree
    if not isinstance(rule, Branch):
        # The rule is "host". A list is one value here, since its length differs from host to host.
        return jax.tree.map(
            lambda leaf: _on_host(leaf, copy), tree, is_leaf=lambda node: type(node) is list
        )

    matches = match(tree, rule, path)
    new_children = [
        set_aside(child.node, child_rule, copy=copy, path=path + child.step)
        for child, child_rule in matches
    ]
    _, treedef = children(tree)
    new_tree = treedef.unflatten(new_children)
    if isinstance(new_tree, dict):
        for child, child_rule in matches:
            if child_rule == "skip":
                del new_tree[child.key]
    return new_tree


def _sets_aside(rule: Rule) -> bool:
    if isinstance(rule, Branch):
        return rule.sets_aside
    return rule in ("host", "skip")


def _on_host(value: Any, copy: bool) -> OnHost:
    if isinstance(value, OnHost):
        value = value.value
    if copy:
        value = jax.tree.map(_copy_if_array, value)
    return OnHost(value)


def _copy_if_array(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def leaf_partitions(tree: Any, rule: Rule, path: str = "batch") -> list[tuple[str, Partition]]:
    """Gives the path and the partition of each leaf, in the order of `trees.flatten`."""
    if tree is None:
        return []
    if not isinstance(rule, Branch):
        return [(leaf_path, rule) for leaf_path in leaf_paths(tree, path)]

    # `set_aside` may have removed the skipped keys, after checking that they were there.
    partitions = []
    for child, child_rule in match(tree, rule, path, may_lack_skipped=True):
        partitions += leaf_partitions(child.node, child_rule, path + child.step)
    return partitions


def match(
    node: Any, rule: Branch, path: str, *, may_lack_skipped: bool = False
) -> list[tuple[Child, Rule]]:
    """Pairs each child of a node with its rule.

    Raises:
      PartitionError: A child has no rule, or the rule names a key that the node lacks. With
        `may_lack_skipped`, the node may lack a key whose rule is `"skip"`.
    """
    if is_leaf(node):
        advice = REGISTER if is_dataclass(node) else "Give it one partition."
        raise PartitionError(
            f"the partition has the keys {[key for key, _ in rule.entries]} for {path}, which is "
            f"a single {type(node).__name__}. {advice}"
        )
    node_children, _ = children(node)

    # Keys match by their text, since YAML cannot tell 0 from "0". The fields of a named tuple go
    # by their positions as well as by their names.
    index_of_key = {}
    if isinstance(node, tuple):
        index_of_key = {str(index): index for index in range(len(node_children))}
    for index, child in enumerate(node_children):
        index_of_key[str(child.key)] = index

    rule_of_index: dict[int, Rule] = {}
    has_wildcard = False
    wildcard_rule: Rule = None
    for key, child_rule in rule.entries:
        if key == "*":
            has_wildcard = True
            wildcard_rule = child_rule
        elif str(key) in index_of_key:
            rule_of_index[index_of_key[str(key)]] = child_rule
        elif not (may_lack_skipped and child_rule == "skip"):
            raise PartitionError(
                f"the partition names the key {key!r}, which {path} lacks. "
                + suggest(key, [child.key for child in node_children])
            )

    matches = []
    for index, child in enumerate(node_children):
        # A child that is None has no leaves, and so needs no rule. Times can have only one.
        if index not in rule_of_index and not has_wildcard and child.node is not None:
            if not stays_on_host(child.node):
                raise PartitionError(
                    f'{path}{child.step} has no partition. Name it, or add a "*" key for the rest.'
                )
            rule_of_index[index] = "host"
        matches.append((child, rule_of_index.get(index, wildcard_rule)))
    return matches
