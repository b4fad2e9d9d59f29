"""A `partition=` argument as a hashable prefix tree, and how it is matched to a batch."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import jax
import numpy as np

from hostglobal.arrays.plan.partitions import Partition, parse_partition
from hostglobal.base import _jax
from hostglobal.base.errors import PartitionError, suggest
from hostglobal.base.trees import REGISTER, Child, OnHost, children, is_leaf, leaf_paths


@dataclass(frozen=True)
class Branch:
    """Rules for a node's children, by key, index or field name. `"*"` covers the others."""

    entries: tuple[tuple[Hashable, "Rule"], ...]

    @functools.cached_property
    def sets_aside(self) -> bool:
        return any(sets_aside(rule) for _, rule in self.entries)


Rule = Partition | Branch


def parse_rule(
    tree: Any, path: str = "partition", leaf: Callable[[Any, str], Any] = parse_partition
) -> Rule:
    if isinstance(tree, Mapping):
        return Branch(tuple((k, parse_rule(v, f"{path}[{k!r}]", leaf)) for k, v in tree.items()))
    if tree is None or not _jax.is_tree_node(type(tree)):
        partition: Partition = leaf(tree, path)
        return partition
    parts = children(tree)[0]
    return Branch(tuple((c.key, parse_rule(c.node, path + c.step, leaf)) for c in parts))


def partitions_in(rule: Rule, path: str = "partition") -> Iterator[tuple[str, Partition]]:
    """Every partition that a rule mentions, with where it does."""
    if isinstance(rule, Branch):
        for key, part in rule.entries:
            yield from partitions_in(part, f"{path}[{key!r}]")
    else:
        yield path, rule


def sets_aside(rule: Rule) -> bool:
    """Whether a rule has a `"host"` or a `"skip"`."""
    return rule.sets_aside if isinstance(rule, Branch) else rule in ("host", "skip")


def assign(tree: Any, rule: Rule, path: str = "batch") -> list[tuple[str, Partition]]:
    """The name and partition of each leaf, in `flatten`'s order."""
    if tree is None:
        return []
    if not isinstance(rule, Branch):
        return [(name, rule) for name in leaf_paths(tree, path)]
    # `set_aside` has removed the skipped keys, after checking that they were there.
    pairs = match(tree, rule, path, optional="skip")
    return [leaf for c, part in pairs for leaf in assign(c.node, part, path + c.step)]


def set_aside(tree: Any, rule: Rule, *, copy: bool, path: str = "batch") -> Any:
    """`tree` with its `"host"` leaves wrapped, and its `"skip"` ones gone (None in a tuple)."""
    if tree is None or rule == "skip":
        return None
    if not sets_aside(rule):
        return tree
    if not isinstance(rule, Branch):
        # A list is one value here, since its length differs from host to host.
        return jax.tree.map(lambda x: _on_host(x, copy), tree, is_leaf=lambda x: type(x) is list)
    pairs = match(tree, rule, path)
    kept = [set_aside(c.node, part, copy=copy, path=path + c.step) for c, part in pairs]
    result = children(tree)[1].unflatten(kept)
    if isinstance(result, dict):
        for child, part in pairs:
            if part == "skip":
                del result[child.key]
    return result


def _on_host(value: Any, copy: bool) -> OnHost:
    if isinstance(value, OnHost):
        value = value.value
    if copy:
        value = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, value)
    return OnHost(value)


def match(node: Any, rule: Branch, path: str, optional: str = "") -> list[tuple[Child, Rule]]:
    """Each child of `node` with its rule."""
    if is_leaf(node):
        advice = REGISTER if is_dataclass(node) else "Give it one partition."
        raise PartitionError(
            f"the partition has the keys {[key for key, _ in rule.entries]} for {path}, which is "
            f"a single {type(node).__name__}. {advice}"
        )
    parts = children(node)[0]
    # Keys match by their text, since YAML cannot tell 0 from "0". Any tuple also goes by position.
    position = {str(i): i for i in range(len(parts))} if isinstance(node, tuple) else {}
    position |= {str(child.key): i for i, child in enumerate(parts)}
    named: dict[int, Rule] = {}
    rest: list[Rule] = []
    for key, part in rule.entries:
        if key == "*":
            rest = [part]
        elif str(key) in position:
            named[position[str(key)]] = part
        elif part != optional:
            raise PartitionError(
                f"the partition names the key {key!r}, which {path} lacks. "
                + suggest(key, [child.key for child in parts])
            )
    for i, child in enumerate(parts):
        if i not in named and not rest and child.node is not None:
            raise PartitionError(
                f'{path}{child.step} has no partition. Name it, or add a "*" key for the rest.'
            )
    return [(c, named.get(i, rest[0] if rest else None)) for i, c in enumerate(parts)]
