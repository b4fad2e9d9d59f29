"""`windows`: consecutive examples, stacked."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal import arguments
from hostglobal.cache.entries import Summary
from hostglobal.errors import ConfigError, SourceError
from hostglobal.examples.collate import collate
from hostglobal.examples.combining import Make, StableMake, as_deferred, renumbering
from hostglobal.examples.containers import Columns, Deferred, Examples, one_by_one
from hostglobal.examples.reader import Identity, Reader
from hostglobal.plan import trees
from hostglobal.views.partition import Partition
from hostglobal.views.split import texts_of

_MOST_SIZE = 1 << 20
_AT_ONCE = 1 << 14


class Windows(Reader):
    def __init__(
        self,
        inner: Reader,
        size: int,
        by: str | None,
        stride: int,
        across_files: bool | None,
        allow: Any,
    ) -> None:
        arguments.allowed(allow, ["scattered-runs"])
        self._size = size = arguments.whole_number("size", size, least=1, most=_MOST_SIZE)
        stride = arguments.whole_number("stride", stride, least=1)
        if not isinstance(by, str | None):
            raise ConfigError(f"by must be the name of a column, but is {by!r:.80}.")
        if inner.layout.shares_data:
            raise ConfigError(
                f"{inner.layout.shares_data} are not single records, so they have no windows. Take "
                f"the windows of their source."
            )
        keys = [["windows", size, by, stride]] * len(inner.layout.shards)
        found = Partition(inner, keys, functools.partial(_starts, inner, size, by, stride))
        if not found.names:
            longest = max(each.get("longest", 0) for each in found.summaries)
            raise SourceError(
                f"there is no window of {size}: the longest run of consecutive records in one file"
                f"{f' with one {by!r}' if by else ''} has {longest}. Lower size, or take the "
                "windows before any filter or slice, since none crosses a gap."
            )
        self._inner, self._firsts, self._make = inner, found.view("starts"), StableMake(_Stack)
        layout, least = self._firsts.layout, inner.layout.block_rows
        self.layout = dataclasses.replace(
            layout,
            shards=[x._replace(key=x.key and [x.key, "windows", size]) for x in layout.shards],
            remote_bytes=layout.remote_bytes * size,
            blocks=inner.layout.blocks,
            block_spread=layout.block_spread
            + (0 if least is None else -(-size // int(np.median(least)))),
            token_count=None,
            shares_data="windows",
        )

    @property
    def identity(self) -> Identity:
        return self._firsts.identity.derived(["windows", self._size])

    def _members(self, indices: np.ndarray) -> np.ndarray:
        return np.ravel(self._firsts.to_inner(indices)[:, None] + np.arange(self._size))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        size = self._size
        fetched = self._inner.fetch(self._members(indices), np.repeat(epochs, size))
        if isinstance(fetched, Columns):
            leaves, treedef = trees.flatten(fetched.tree)
            if all(type(x) is np.ndarray and x.dtype.kind in "biufc" for x in leaves):
                stacked = [x.reshape(len(indices), size, *x.shape[1:]) for x in leaves]
                return Columns(treedef.unflatten(stacked), len(indices))
        make, items = as_deferred(fetched)
        windows = [items[first : first + size] for first in range(0, len(items), size)]
        return Deferred(self._make.around(make), windows)

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        if self.layout.blocks is not None:
            self._inner.expect(self._members(indices), np.repeat(epochs, self._size))

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        found, size = self._inner.origins(self._members(indices)), self._size
        return [
            [x for each in found[i : i + size] for x in each] for i in range(0, len(found), size)
        ]

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        wanted = self._inner.indices_of(file, record)
        return self._firsts.indices_between(wanted - self._size + 1, wanted + 1)


class _Stack:
    def __init__(self, make: Make) -> None:
        self._make = make

    def __call__(self, windows: Sequence[Any]) -> Examples:
        return Examples(self._window(row, items) for row, items in enumerate(windows))

    def _window(self, row: int, items: Any) -> Any:
        with renumbering(lambda _: row):
            examples = Examples(one_by_one(self._make(items)))
        return collate([(np.arange(len(examples)), examples)], "host", int).batch


def _starts(
    reader: Reader, size: int, by: str | None, stride: int, shard: int
) -> tuple[dict[str, np.ndarray], Summary]:
    """A run ends where `by` changes, or where the next example is not from the next record."""
    start, stop = reader.layout.starts[shard : shard + 2].tolist()
    is_first = np.ones(stop - start, bool)
    for first in range(start, stop - 1, _AT_ONCE):
        origins = reader.origins(np.arange(first, min(first + _AT_ONCE + 1, stop)))
        follows = list(map(_follows, origins, origins[1:]))
        is_first[first - start + 1 :][: len(follows)] = np.logical_not(follows)
    if by is not None:
        texts = np.array([x for some in texts_of(reader, shard, by) for x in some], object)
        is_first[1:] |= texts[1:] != texts[:-1]
    firsts = np.flatnonzero(is_first)
    lengths = np.diff(firsts, append=len(is_first))
    ranks = np.arange(len(is_first)) - np.repeat(firsts, lengths)
    fits = (ranks % stride == 0) & (ranks + size <= np.repeat(lengths, lengths))
    return {"starts": np.flatnonzero(fits)}, {"longest": int(lengths.max())}


def _follows(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> bool:
    return all(
        a["file"] == b["file"] and a["record"] + 1 == b["record"] for a, b in zip(before, after)
    )
