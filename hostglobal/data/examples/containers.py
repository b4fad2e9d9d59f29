"""The forms in which a dataset hands examples over, and the ways from one form to another.

- `Examples` is a list of them.
- `Columns` is one tree, whose leaves have a row for each. Arrays and tables give this form, and it
  becomes a batch without ever being taken apart.
- `Deferred` is the work of making them, which is left to a thread or a worker.

JAX sorts the keys of a dict whenever it rebuilds one. A nested dict may be printed, as a tool
call's arguments are, so the functions here keep its keys in their order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import trees
from hostglobal.data.lazy.array import Lazy

_PLAIN_VALUES = (str, bytes, int, float, np.ndarray, np.generic)


class Examples(list[Any]):
    """Examples one by one."""

    # The object of which `copy_each` made the first example a copy. Threads watch it, to notice a
    # user's code that reuses a buffer.
    first_as_given: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Examples, (list(self),)  # without `first_as_given`


class Unstacked(list[Any]):
    """A column whose values are not stacked yet. To a pytree it is one leaf."""

    def __getitem__(self, index: Any) -> Any:
        selected = super().__getitem__(index)
        return Unstacked(selected) if isinstance(index, slice) else selected


class Columns(NamedTuple):
    """Examples that lie side by side already: example i is row i of every leaf."""

    tree: Any
    rows: int

    def part(self, start: int, stop: int) -> "Columns":
        """Some consecutive examples, as views."""
        if start == 0 and stop == self.rows:
            return self
        return Columns(map_leaves(lambda leaf: leaf[start:stop], self.tree), stop - start)


class Deferred(NamedTuple):
    """Examples that take work to make, which threads or workers can share.

    Attributes:
      make: Gives the examples for any slice of `items`. Workers are sent each distinct `make` once,
        so it is best the same function or method at every step.
      items: What it needs for each example, such as an index or a record's bytes.
    """

    make: Callable[[Any], Examples | Columns]
    items: Any

    def part(self, start: int, stop: int) -> Examples | Columns:
        """Makes some consecutive examples."""
        return self.make(self.items[start:stop])


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """As `trees.tree_map`, but dicts keep the order that their keys have in `tree`."""
    if type(tree) is dict:
        mapped = {}
        for key, child in tree.items():
            other_children = [other[key] for other in others]
            mapped[key] = map_leaves(function, child, *other_children)
        return mapped
    if type(tree) is np.ndarray:
        return function(tree, *others)
    return trees.tree_map(function, tree, *others)


def has_lazy(tree: Any) -> bool:
    """Whether an example has a `Lazy` among its leaves, or the tree of some `Columns` has."""
    if not Lazy.has_been_made:
        return False
    leaves, _ = trees.flatten(tree)
    for leaf in leaves:
        has_objects = type(leaf) is Unstacked or (type(leaf) is np.ndarray and leaf.dtype == object)
        if type(leaf) is Lazy or (has_objects and _has_lazy_row(leaf)):
            return True
    return False


def _has_lazy_row(column: Any) -> bool:
    values = column.flat if isinstance(column, np.ndarray) else column
    return any(has_lazy(value) for value in values if not isinstance(value, _PLAIN_VALUES))


def key_order(tree: Any) -> list[Any]:
    """The keys of a dict and of the dicts in it, as lists that compare by their order."""
    if type(tree) is not dict:
        return []
    return [(key, key_order(child)) for key, child in tree.items()]


def example_at(fetched: Columns | Deferred, row: int) -> Any:
    """One example, made alone so that no other's failure is its own."""
    (example,) = one_by_one(fetched.part(row, row + 1))
    return example


def one_by_one(examples: Examples | Columns) -> list[Any]:
    """Each example. Those from `Columns` have their own keys sorted, but not their nested ones."""
    if not isinstance(examples, Columns):
        return examples
    if type(examples.tree) is not dict:
        return _rows_of_pytree(examples.tree, examples.rows)

    # A nested dict is made into one leaf, so that nothing sorts its keys.
    columns = {}
    for key, column in examples.tree.items():
        if type(column) is dict:
            column = Unstacked(rows_of(column, examples.rows))
        columns[key] = column
    return _rows_of_pytree(columns, examples.rows)


def rows_of(column: Any, count: int) -> list[Any]:
    """The `count` values of a column, which may be a dict of further columns."""
    if type(column) in (Unstacked, np.ndarray):
        return list(column)
    if type(column) is not dict:
        return _rows_of_pytree(column, count)

    rows: list[Any] = [{} for _ in range(count)]
    for key, child in column.items():
        for row, value in zip(rows, rows_of(child, count)):
            row[key] = value
    return rows


def _rows_of_pytree(tree: Any, count: int) -> list[Any]:
    leaves, treedef = trees.flatten(tree)
    leaves_by_row = zip(*leaves) if leaves else [()] * count
    return list(map(treedef.unflatten, leaves_by_row))
