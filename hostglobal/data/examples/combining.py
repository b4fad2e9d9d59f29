"""One dataset's result from those of others, with any work that they defer still deferred."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base import trees
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.examples.containers import (
    Columns,
    Deferred,
    Examples,
    key_order,
    map_leaves,
    one_by_one,
)
from hostglobal.data.examples.copying import keep

_MOST_MAKES = 1024

Make = Callable[[Any], Examples | Columns]


def as_deferred(fetched: Columns | Deferred) -> Deferred:
    """Examples that are ready become items that `make` copies, since it may be tried twice."""
    return fetched if isinstance(fetched, Deferred) else Deferred(keep, one_by_one(fetched))


@contextlib.contextmanager
def renumbering(row_of: Callable[[int], int]) -> Iterator[None]:
    """A `make` may give its error a `failed_row`, by which the loader names the example."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "failed_row"):
            error.failed_row = row_of(error.failed_row)
        raise


def is_same_make(one: Make, other: Make) -> bool:
    """Each lookup of a method gives a new object. Any other callable's `==` may mean anything."""
    return one is other or (type(one) is types.MethodType and one == other)


class StableMake:
    """Gives the same `make` for as long as those inside are the same, so workers get it once."""

    def __init__(self, wrap: Callable[..., Make]) -> None:
        self._wrap = wrap
        self._last: tuple[Sequence[Make], Make] | None = None

    def around(self, *inner: Make) -> Make:
        last = self._last
        if last is None or len(last[0]) != len(inner) or not all(map(is_same_make, last[0], inner)):
            last = self._last = inner, self._wrap(*inner)
        return last[1]


class Gatherer:
    """Puts together the pieces of a step, each of which has some of its places."""

    def __init__(self) -> None:
        self._makes: list[Make] = []  # all so far, so that the `make` of the whole soon stays
        self._make = StableMake(_Dispatch)

    def __call__(
        self, pieces: Sequence[tuple[np.ndarray, Columns | Deferred]], count: int
    ) -> Columns | Deferred:
        if (columns := _as_columns(pieces, count)) is not None:
            return columns
        makes, items = self._makes[-_MOST_MAKES:], list[Any]([None] * count)
        for places, (make, own) in ((places, as_deferred(each)) for places, each in pieces):
            number = next((i for i, x in enumerate(makes) if is_same_make(x, make)), len(makes))
            makes[number : number + 1] = [make]
            for place, item in zip(places.tolist(), own):
                items[place] = number, item
        self._makes = makes
        return Deferred(self._make.around(*makes), items)


class _Dispatch:
    def __init__(self, *makes: Make) -> None:
        self._makes = makes

    def __call__(self, items: Sequence[tuple[int, Any]]) -> Examples | Columns:
        groups = rows_by_value(np.array([make for make, _ in items]))
        examples = Examples([None] * len(items))
        for make, rows in groups:
            with renumbering(rows.tolist().__getitem__):
                made = self._makes[make]([items[row][1] for row in rows.tolist()])
            if len(groups) == 1:
                return made
            for row, example in zip(rows.tolist(), one_by_one(made)):
                examples[row] = example
        return examples


def _as_columns(pieces: Sequence[tuple[np.ndarray, Any]], count: int) -> Columns | None:
    """The pieces as one, if all are arrays that give alike examples."""
    forms = [_form_of(piece) for _, piece in pieces]
    if not forms or forms[0] is None or forms.count(forms[0]) != len(forms):
        return None

    def merged(*leaves: np.ndarray) -> np.ndarray:
        column = np.empty((count, *leaves[0].shape[1:]), leaves[0].dtype)
        for (places, _), leaf in zip(pieces, leaves):
            column[places] = leaf
        return column

    return Columns(map_leaves(merged, *(piece.tree for _, piece in pieces)), count)


def _form_of(piece: Columns | Deferred) -> Any:
    """All but the values of a piece's examples; or None, unless it is made of arrays."""
    if not isinstance(piece, Columns):
        return None
    leaves, treedef = trees.flatten(piece.tree)
    if not all(type(leaf) is np.ndarray for leaf in leaves):
        return None
    columns = piece.tree if type(piece.tree) is dict else {}
    nested_keys = {name: key_order(column) for name, column in columns.items()}
    return treedef, nested_keys, [(leaf.dtype, leaf.shape[1:]) for leaf in leaves]
