"""Slices and `select`: the examples at some indices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.errors import SourceError
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import Identity, Input, Lookup, Reader, Shard, respelled_in
from hostglobal.data.examples import columns
from hostglobal.data.examples.columns import Column
from hostglobal.data.examples.containers import Columns, Deferred
from hostglobal.data.stored_tokens import StoredTokens, TokenBuffer, TokenRanges
from hostglobal.data.views.partition import describe
from hostglobal.data.views.selected import Kept, Selected, through


def sliced(reader: Reader, bounds: slice) -> Reader:
    """The view of a slice. It takes no memory, whatever its length, unless it runs backwards."""
    layout = reader.layout
    wanted = range(len(reader))[bounds]
    if not wanted:
        shown = ":".join("" if x is None else str(x) for x in (bounds.start, bounds.stop))
        raise SourceError(f"the slice [{shown}] keeps none of {len(reader):,} examples. Widen it.")
    if wanted.step < 0:
        return selected(reader, np.arange(wanted.start, wanted.stop, wanted.step))

    def count_below(indices: Any) -> np.ndarray:
        return np.asarray(np.clip(-((wanted.start - indices) // wanted.step), 0, len(wanted)))

    kept = []
    view_starts = count_below(layout.starts).tolist()
    for number, (shard, start) in enumerate(zip(layout.shards, layout.starts.tolist())):
        some = wanted[view_starts[number] : view_starts[number + 1]]
        cuts = layout.block_cuts(number)
        digest = digest_of([some.start - start if some else 0, len(some), some.step])
        ends = None if cuts is None else count_below(start + np.array([*cuts, shard.examples]))
        blocks = None if ends is None else np.diff(ends).tolist()
        kept.append(Kept(len(some), None if len(some) == shard.examples else digest, blocks, None))
    return Selected(reader, kept, functools.partial(_spaced, wanted.start, wanted.step))


def selected(reader: Reader, indices: np.ndarray) -> Reader:
    """The view of some indices, which are in range, and become its own."""
    if not len(indices):
        raise SourceError("select was given no indices, and a view cannot be empty.")
    if (np.diff(indices) < 0).any():
        return Reordered(reader, indices)
    starts = reader.layout.starts
    own = indices.searchsorted(starts).tolist()
    kept = [
        describe(reader, shard, indices[first:stop] - starts[shard], None)
        for shard, (first, stop) in enumerate(zip(own, own[1:]))  # noqa: RUF007
    ]
    view = Selected(reader, kept, indices.take)
    if not np.diff(indices).all():
        view.layout = dataclasses.replace(view.layout, has_repeats=True)
    return view


def _spaced(start: int, step: int, indices: np.ndarray) -> np.ndarray:
    return np.asarray(start + step * indices)


class Reordered(Reader):
    """One shard, which draws on all the files in any order."""

    def __init__(self, inner: Reader, indices: np.ndarray) -> None:
        self._inner = inner
        self._indices = indices
        self._digest = digest_of_arrays([indices.astype("<i8")])
        ascending = selected(inner, np.sort(indices)).layout
        if inner.tokens is not None:
            self.tokens = _ReorderedTokens(inner.tokens, *inner.layout.locate(indices))
        keys = [shard.key for shard in inner.layout.shards]
        key = None if None in keys else [keys, self._digest]
        blocks = ascending.blocks
        self.layout = dataclasses.replace(
            ascending,
            shards=[Shard(len(indices), key=key, respelled=respelled_in(inner.layout.shards))],
            block_rows=None,
            block_spread=1 if blocks is None else len(blocks.sizes),
            refuses_blocks="it is a select whose indices do not ascend, and so has no blocks",
        )

    @property
    def identity(self) -> Identity:
        return self._inner.identity.derived(self._digest)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        return self._inner.fetch(self._indices[indices], epochs)

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        self._inner.expect(self._indices[indices], epochs)

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        return self._inner.origins(self._indices[indices])

    def inputs(self, indices: np.ndarray) -> list[Input]:
        return [Input(self._inner, self._indices[indices])]

    def token_lengths(self, shard: int) -> np.ndarray | None:
        found = np.empty_like(self._indices)
        shards, numbers = self._inner.layout.locate(self._indices)
        for inner_shard, rows in rows_by_value(shards):
            lengths = self._inner.token_lengths(inner_shard)
            if lengths is None:
                return None
            found[rows] = lengths[numbers[rows]]
        return found

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        return np.flatnonzero(np.isin(self._indices, self._inner.indices_of(file, record)))

    def read_columns(self, shard: int, names: Sequence[str]) -> dict[str, Column]:
        order = np.argsort(self._indices, kind="stable")
        view, back = selected(self._inner, self._indices[order]), np.argsort(order)
        filled = [number for number, each in enumerate(view.layout.shards) if each.examples]
        pieces = [view.read_columns(number, names) for number in filled]
        found = {name: columns.joined([each[name] for each in pieces]) for name in names}
        return {
            k: Column(x.values[back], x.is_null[back], x.alternatives) for k, x in found.items()
        }

    def lookup(self, names: Sequence[str]) -> Lookup:
        return functools.partial(through, self._indices.take, self._inner.lookup(names))


class _ReorderedTokens:
    """The documents as if they lay end to end in one shard."""

    def __init__(self, inner: StoredTokens, shards: np.ndarray, numbers: np.ndarray) -> None:
        self._inner, self._shards, self.has_loss_mask = inner, shards, inner.has_loss_mask
        self._inner_starts, self._lengths = np.empty_like(numbers), np.empty_like(numbers)
        for shard, rows in rows_by_value(shards):
            starts, lengths = inner.documents(shard)
            self._inner_starts[rows], self._lengths[rows] = (
                starts[numbers[rows]],
                lengths[numbers[rows]],
            )
        self._starts = np.cumsum(self._lengths) - self._lengths

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        return self._starts, self._lengths

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        own = self._starts.searchsorted(ranges.starts, side="right") - 1
        starts = self._inner_starts[own] + ranges.starts - self._starts[own]
        return self._inner.read(TokenRanges(self._shards[own], starts, ranges.counts), column)
