"""Some of a reader's examples, in its order. It keeps that reader's files, blocks and abilities."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.data.dataset import Identity, Input, Lookup, Reader
from hostglobal.data.examples.columns import Column
from hostglobal.data.examples.containers import Columns, Deferred
from hostglobal.data.examples.copying import own
from hostglobal.data.stored_tokens import StoredTokens, TokenBuffer, TokenRanges
from hostglobal.data.views import checks
from hostglobal.io.cache.blocks import BlockSet
from hostglobal.io.cache.entries import Kind, Summary

_COUNTS = Kind("token_counts", 1, "counting tokens")
_FETCHED_RATHER_THAN_STREAMED = 50  # where fewer than one example in so many is kept


class Kept(NamedTuple):
    """What a view keeps of one shard."""

    examples: int
    digest: str | None  # of their numbers; None if they are all the shard's, each once
    blocks: list[int] | None  # the examples in each of its blocks, if it has those
    tokens: int | None  # if they have been counted already


class Selected(Reader):
    """`to_inner` gives the index in `inner` of each example, and those never descend."""

    # Why it leaves examples out, where that matters to `windows`.
    is_group = False
    split_by: str | None = None

    def __init__(
        self,
        inner: Reader,
        kept: Sequence[Kept],
        to_inner: Callable[[np.ndarray], np.ndarray],
        *,
        is_remote: bool = False,
    ) -> None:
        self.inner = inner
        self.to_inner = to_inner
        layout = inner.layout
        self.digest = digest_of([[each.examples, each.digest] for each in kept])
        # A shard's key says what is kept, and not why, so equal results share their tokens.
        shards = [
            shard._replace(examples=x.examples, key=shard.key and [shard.key, x.digest])
            if x.digest
            else shard
            for shard, x in zip(layout.shards, kept)
        ]
        self._numbers_in = _Numbering(inner, shards, to_inner)
        share = sum(each.examples for each in kept) / len(inner)
        remote_bytes = layout.remote_bytes or sum(x.size for x in layout.files if is_remote)
        if inner.tokens is not None:
            self.tokens = _SelectedTokens(inner.tokens, self._numbers_in)

        # A block with no kept example is never fetched, and needs no memory.
        blocks = layout.blocks
        rows = None
        if layout.block_rows is not None:
            rows = np.array([count for each in kept for count in each.blocks or ()])
            if blocks is not None and len(blocks.sizes) == len(rows) and layout.block_spread == 1:
                blocks = BlockSet.of([blocks]).only(np.flatnonzero(rows))
        self.layout = dataclasses.replace(
            layout,
            shards=shards,
            remote_bytes=remote_bytes and max(1, round(remote_bytes * share)),
            blocks=blocks,
            block_rows=None if rows is None else rows[rows > 0],
        )
        if layout.token_count is not None:
            self.layout = dataclasses.replace(self.layout, token_count=self._count_tokens(kept))

    def _count_tokens(self, kept: Sequence[Kept]) -> int | None:
        """Counting reads the length of every example, so the counts are cached."""
        counts = [each.tokens if each.examples else 0 for each in kept]
        if None in counts:
            keys = [shard.key for shard in self.layout.shards]
            counts = [each["tokens"] for each in checks.findings(keys, self._tokens_in, _COUNTS)]
        return None if None in counts else sum(filter(None, counts))

    def _tokens_in(self, shard: int) -> Summary:
        if not self.layout.shards[shard].examples:
            return {"tokens": 0}
        lengths = self.token_lengths(shard)
        return {"tokens": None if lengths is None else int(lengths.sum())}

    def token_lengths(self, shard: int) -> np.ndarray | None:
        lengths = self.inner.token_lengths(shard)
        return None if lengths is None else lengths[self._numbers_in(shard)]

    @property
    def identity(self) -> Identity:
        return self.inner.identity.derived(self.digest)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        return self.inner.fetch(self.to_inner(indices), epochs)

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        if self.layout.blocks is not None:
            self.inner.expect(self.to_inner(indices), epochs)

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        return self.inner.origins(self.to_inner(indices))

    def inputs(self, indices: np.ndarray) -> list[Input]:
        return [Input(self.inner, self.to_inner(indices))]

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        wanted = self.inner.indices_of(file, record)
        return self.indices_between(wanted, wanted + 1)

    def indices_between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Of the examples whose indices in `inner` lie in one of these ranges."""
        bounds = first_at_least(self.to_inner, len(self), np.concatenate([starts, stops]))
        found = map(np.arange, bounds[: len(starts)], bounds[len(starts) :])
        return np.unique(np.concatenate([np.zeros(0, np.int64), *found]))

    def stream(self, shard: int, columns: Sequence[str]) -> Iterator[Any]:
        count = self.inner.layout.shards[shard].examples
        if not (kept := self.layout.shards[shard].examples):
            return
        if self.layout.blocks is None and kept * _FETCHED_RATHER_THAN_STREAMED < count:
            yield from super().stream(shard, columns)
            return
        numbers = self._numbers_in(shard)
        for example, times in zip(self.inner.stream(shard, columns), np.bincount(numbers)):
            if times:
                yield from [*(own(example) for _ in range(times - 1)), example]

    def read_columns(self, shard: int, names: Sequence[str]) -> dict[str, Column]:
        numbers, found = self._numbers_in(shard), self.inner.read_columns(shard, names)
        return {
            name: Column(each.values[numbers], each.is_null[numbers], each.alternatives)
            for name, each in found.items()
        }

    def lookup(self, names: Sequence[str]) -> Lookup:
        return functools.partial(through, self.to_inner, self.inner.lookup(names))


def through(to_inner: Callable[[np.ndarray], np.ndarray], lookup: Lookup, indices: Any) -> Any:
    return lookup(to_inner(indices))


def first_at_least(
    values_at: Callable[[np.ndarray], np.ndarray], length: int, wanted: np.ndarray
) -> np.ndarray:
    """As `searchsorted`, on values that are read only as they are needed."""
    low, high = np.zeros_like(wanted), np.full_like(wanted, length)
    while len(rows := np.flatnonzero(low < high)):
        middle = (low[rows] + high[rows]) // 2
        is_below = values_at(middle) < wanted[rows]
        low[rows[is_below]], high[rows[~is_below]] = middle[is_below] + 1, middle[~is_below]
    return low


class _Numbering:
    """Gives the numbers, in a shard of the inner reader, of all that is kept there."""

    def __init__(self, inner: Reader, shards: Sequence[Any], to_inner: Any) -> None:
        self._inner_starts, self._to_inner = inner.layout.starts, to_inner
        self._starts = np.cumsum([0, *(shard.examples for shard in shards)])

    def __call__(self, shard: int) -> np.ndarray:
        indices = np.arange(*self._starts[shard : shard + 2])
        found = self._to_inner(indices) if len(indices) else indices
        return np.asarray(found - self._inner_starts[shard])


class _SelectedTokens:
    def __init__(self, inner: StoredTokens, numbers_in: _Numbering) -> None:
        self._inner, self._numbers_in, self.has_loss_mask = inner, numbers_in, inner.has_loss_mask

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        numbers, (starts, lengths) = self._numbers_in(shard), self._inner.documents(shard)
        return starts[numbers], lengths[numbers]

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        return self._inner.read(ranges, column)
