"""The forms in which a reader hands examples over."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hostglobal.plan import trees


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
        leaves, treedef = trees.flatten(self.tree)
        return Columns(treedef.unflatten([leaf[start:stop] for leaf in leaves]), stop - start)


class Deferred(NamedTuple):
    """Examples that take work to make, which threads can share: `make` is given some `items`.

    Workers are sent each distinct `make` once, so it is best the same method at every step.
    """

    make: Callable[[Any], Examples | Columns]
    items: Any

    def part(self, start: int, stop: int) -> Examples | Columns:
        return self.make(self.items[start:stop])


def one_by_one(examples: Examples | Columns) -> list[Any]:
    if not isinstance(examples, Columns):
        return examples
    leaves, treedef = trees.flatten(examples.tree)
    rows = zip(*leaves) if leaves else [()] * examples.rows
    return list(map(treedef.unflatten, rows))
