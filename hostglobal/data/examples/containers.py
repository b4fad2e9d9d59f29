"""The forms in which a dataset hands examples over.

JAX sorts the keys of a dict whenever it rebuilds one. A nested dict may be printed, as a tool
call's arguments are, so the functions here keep its keys in their order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from hostglobal.base import trees


class Examples(list[Any]):
    """Examples one by one."""

    first_as_given: Any = None  # from `keep`

    def __reduce__(self) -> tuple[Any, ...]:
        return Examples, (list(self),)


class Unstacked(list[Any]):
    """A column whose values are not stacked yet. To a pytree it is one leaf."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Unstacked(found) if isinstance(index, slice) else found


class Columns(NamedTuple):
    """Examples that lie side by side already: example i is row i of every leaf."""

    tree: Any
    rows: int

    def part(self, start: int, stop: int) -> "Columns":
        if (start, stop) == (0, self.rows):
            return self
        return Columns(map_leaves(lambda leaf: leaf[start:stop], self.tree), stop - start)


class Deferred(NamedTuple):
    """Examples that take work to make, which threads can share: `make` is given some `items`.

    Workers are sent each distinct `make` once, so it is best the same method at every step.
    """

    make: Callable[[Any], Examples | Columns]
    items: Any

    def part(self, start: int, stop: int) -> Examples | Columns:
        return self.make(self.items[start:stop])


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """As `jax.tree.map`, but dicts keep the order that their keys have in `tree`."""
    if type(tree) is dict:
        return {
            key: map_leaves(function, part, *(other[key] for other in others))
            for key, part in tree.items()
        }
    if type(tree) is np.ndarray:
        return function(tree, *others)
    return jax.tree.map(function, tree, *others, is_leaf=trees.is_value_list)


def key_order(tree: Any) -> list[Any]:
    """The keys of a dict and of the dicts in it, as lists that compare by their order."""
    if type(tree) is not dict:
        return []
    return [(key, key_order(part)) for key, part in tree.items()]


def one_by_one(examples: Examples | Columns) -> list[Any]:
    """Each example. Those from `Columns` have their own keys sorted, but not their nested ones."""
    if not isinstance(examples, Columns):
        return examples
    tree = examples.tree
    if type(tree) is dict:
        tree = {
            key: Unstacked(rows_of(part, examples.rows)) if type(part) is dict else part
            for key, part in tree.items()
        }
    return _rows_of_pytree(tree, examples.rows)


def rows_of(column: Any, count: int) -> list[Any]:
    """The `count` values of a column, which may be a dict of further columns."""
    if type(column) in (Unstacked, np.ndarray):
        return list(column)
    if type(column) is not dict:
        return _rows_of_pytree(column, count)
    rows: list[Any] = [{} for _ in range(count)]
    for key, part in column.items():
        for row, value in zip(rows, rows_of(part, count)):
            row[key] = value
    return rows


def _rows_of_pytree(tree: Any, count: int) -> list[Any]:
    leaves, treedef = trees.flatten(tree)
    rows = zip(*leaves) if leaves else [()] * count
    return list(map(treedef.unflatten, rows))
