"""Makes one dataset's result from those of others, with any work that they defer still deferred.

A view wraps its source's `Deferred.make` in one of its own. `StableMake` keeps that wrapper the
same from step to step, and `Gatherer` joins what several sources have fetched for one step.

A `make` is given many items at once, so its error says which of them failed: see `set_failed_row`.
"""

import contextlib
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.grouping import rows_by_value
from hostglobal.data.examples.containers import Columns, Deferred, Examples, one_by_one
from hostglobal.data.examples.copying import copy_each
from hostglobal.data.examples.stacking import merged_pieces

_MOST_MAKES = 1024  # that a `Gatherer` remembers, in case a source gives a new one at each step

Make = Callable[[Any], Examples | Columns]


def as_deferred(fetched: Columns | Deferred) -> Deferred:
    """Gives any fetched examples as a `Deferred`.

    Those that are ready become items that `make` copies, since it may be tried twice.
    """
    if isinstance(fetched, Deferred):
        return fetched
    return Deferred(copy_each, one_by_one(fetched))


def set_failed_row(error: BaseException, row: int) -> None:
    """Records which item a `make` failed on, so that its caller can name the example.

    The row is a field of the error itself, because a user's error must keep its own class.
    """
    vars(error)["failed_row"] = row


def pop_failed_row(error: BaseException) -> int | None:
    """Takes from an error the row that `set_failed_row` gave it, if it has one."""
    row: int | None = vars(error).pop("failed_row", None)
    return row


@contextlib.contextmanager
def renumbering(outer_row: Callable[[int], int]) -> Iterator[None]:
    """Turns the row that an inner `make` failed on into a row of the `make` that called it."""
    try:
        yield
    except Exception as error:
        inner_row = pop_failed_row(error)
        if inner_row is not None:
            set_failed_row(error, outer_row(inner_row))
        raise


def is_same_make(first: Make, second: Make) -> bool:
    """Whether two are the same function, or the same method of the same object."""
    # Each lookup of a method gives a new object. Any other callable's `==` may mean anything.
    return first is second or (type(first) is types.MethodType and first == second)


class StableMake:
    """Gives the same `make` for as long as those inside are the same, so workers get it once."""

    def __init__(self, wrap: Callable[..., Make]) -> None:
        self._wrap = wrap
        # The inner makes and their wrapper are one value, since several threads may fetch.
        self._last: tuple[Sequence[Make], Make] | None = None

    def around(self, *inner: Make) -> Make:
        """`wrap(*inner)`, or what that gave the last time."""
        last = self._last
        if last is not None:
            last_inner, wrapper = last
            if len(last_inner) == len(inner) and all(map(is_same_make, last_inner, inner)):
                return wrapper
        wrapper = self._wrap(*inner)
        self._last = (inner, wrapper)
        return wrapper


class Gatherer:
    """Puts together the pieces of a step, each of which has some of its rows."""

    def __init__(self) -> None:
        # Those of earlier steps are kept, so that the `make` of the whole soon stops changing.
        self._makes: list[Make] = []
        self._dispatch = StableMake(_Dispatch)

    def __call__(
        self, pieces: Sequence[tuple[np.ndarray, Columns | Deferred]], count: int
    ) -> Columns | Deferred:
        """The `count` examples of all the pieces, in the order of their rows."""
        columns = merged_pieces(pieces, count)
        if columns is not None:
            return columns

        makes = self._makes[-_MOST_MAKES:]
        numbers = {_key_of(make): number for number, make in enumerate(makes)}
        items: list[Any] = [None] * count
        for rows, fetched in pieces:
            piece = as_deferred(fetched)
            number = numbers.setdefault(_key_of(piece.make), len(makes))
            if number == len(makes):
                makes.append(piece.make)
            for row, item in zip(rows.tolist(), piece.items):
                items[row] = (number, item)
        self._makes = makes
        return Deferred(self._dispatch.around(*makes), items)


def with_own_item(item: Any, change: Callable[[Any], Any]) -> Any:
    """Changes a dataset's own item, which is no tuple, inside what gatherers put around it."""
    if type(item) is not tuple:
        return change(item)
    number, inner = item
    return number, with_own_item(inner, change)


def _key_of(make: Make) -> Hashable:
    """A value that is equal for two makes just if `is_same_make` says so, while both are alive."""
    if type(make) is types.MethodType:
        return id(make.__self__), id(make.__func__)
    return id(make)


class _Dispatch:
    """The deferred work of several pieces. Each item is the number of a `make`, and its item."""

    def __init__(self, *makes: Make) -> None:
        self._makes = makes

    def __call__(self, items: Sequence[tuple[int, Any]]) -> Examples | Columns:
        groups = rows_by_value(np.array([number for number, _ in items]))
        examples = Examples([None] * len(items))
        for number, group in groups:
            rows = group.tolist()
            with renumbering(rows.__getitem__):
                made = self._makes[number]([items[row][1] for row in rows])
            if len(groups) == 1:
                return made  # which may be stacked already
            for row, example in zip(rows, one_by_one(made)):
                examples[row] = example
        return examples
