"""`Selection`: a view whose examples are those of its sources, unchanged.

Slices, `select`, `filter`, `split`, `groups`, `concat` and length buckets are all selections, and
differ only in their `IndexMap`. Since no example changes, every ability of the sources carries
over: reading by column, counting tokens, and reading any range of tokens.

`SubsetView` is the usual case, in which one source keeps its order and its shards. The other two
are in views/concat.py and views/select.py.
"""

import bisect
import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from hostglobal.base.digest import digest_of_json
from hostglobal.base.grouping import rows_by_value
from hostglobal.data import checks
from hostglobal.data.dataset import BlockLayout, Dataset, Lookup, RowLayout, Shard
from hostglobal.data.examples.columns import Column
from hostglobal.data.examples.combining import Gatherer
from hostglobal.data.examples.containers import Columns, Deferred
from hostglobal.data.examples.copying import copy_example
from hostglobal.data.identity import Identity
from hostglobal.data.index_map import NO_INDICES, IndexMap, Kept, Subset, digest_of_numbers
from hostglobal.data.keys import Key
from hostglobal.data.stored_tokens import StoredTokens, TokenBuffer, TokenRanges
from hostglobal.data.view import View, ViewShard
from hostglobal.io.cache.entries import Kind, Summary

_TOKEN_COUNTS = Kind("token_counts", 1, "counting tokens")
_FETCHED_RATHER_THAN_STREAMED = 50  # where fewer than one example in so many is kept
_NOTHING_KEPT = Kept(0, digest_of_numbers(NO_INDICES, out_of=1), tokens=0)
_NOTHING_TO_KEEP = Kept(0, None, tokens=0)  # of a shard that is empty already

Owner = TypeVar("Owner", bound="Selection", covariant=True)


class Side(NamedTuple):
    """Says that what a view leaves out went to other views: those of a split, or of `groups`."""

    by: str | None  # the column that decided, or None for a split by position
    seed: int | None  # None for `groups`


class SelectionShard(ViewShard[Owner]):
    """Some or all of the examples of one shard of a source, in their order."""

    __slots__ = ()

    @property
    def source(self) -> Shard[Dataset]:
        source, number = self.dataset.source_of_shard(self.number)
        return self.dataset.sources[source].shard(number)

    def source_numbers(self) -> np.ndarray:
        """The number that each of its examples has in the source's shard."""
        if not self.examples:
            return NO_INDICES
        (link,) = self.dataset.index_map.forward(self.start + np.arange(self.examples))
        return np.asarray(link.indices - self.source.start)

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        source = self.source
        is_sparse = self.examples * _FETCHED_RATHER_THAN_STREAMED < source.examples
        if not self.examples or (is_sparse and not self.dataset.storage.is_read_by_block):
            yield from super().stream(columns)
            return

        # The source is read no further than the last example that is kept.
        times_kept = np.bincount(self.source_numbers())
        for example, times in zip(source.stream(columns), times_kept):
            if times > 1:
                yield from [copy_example(example) for _ in range(times - 1)]
            if times:
                yield example

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        numbers = self.source_numbers()
        columns = self.source.read_columns(names)
        return {name: column.take(numbers) for name, column in columns.items()}

    def stream_column(self, name: str) -> Iterator[Column]:
        numbers = self.source_numbers()
        start = 0
        for piece in self.source.stream_column(name):
            stop = start + len(piece.values)
            first, last = numbers.searchsorted([start, stop])
            if first < last:
                yield piece.take(numbers[first:last] - start)
            # The source is read no further than the last example that is kept.
            if last == len(numbers):
                return
            start = stop

    def token_lengths(self) -> np.ndarray | None:
        lengths = self.source.token_lengths()
        return None if lengths is None else lengths[self.source_numbers()]


class Selection(View):
    """A view that only chooses among the examples of its sources. It has all their shards."""

    shard_type: ClassVar[type[Shard[Any]]] = SelectionShard

    def __init__(self, sources: Sequence[Dataset], index_map: IndexMap) -> None:
        super().__init__(sources, index_map)
        self.first_shards = np.cumsum([0, *(len(source.counts) for source in sources)]).tolist()
        self._gather = Gatherer()

    def source_of_shard(self, number: int) -> tuple[int, int]:
        """The number of the source that a shard comes from, and the shard's number there."""
        source = bisect.bisect_right(self.first_shards, number) - 1
        return source, number - self.first_shards[source]

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        links = self.index_map.forward(indices)
        if len(self.sources) == 1 and links:
            return self.sources[0].fetch(links[0].indices, epochs)
        if not links:
            raise IndexError("a concat cannot read an empty batch.")

        all_places = np.arange(len(indices))
        pieces = []
        for link in links:
            fetched = self.sources[link.source].fetch(link.indices, epochs[link.places])
            pieces.append((all_places[link.places], fetched))
        return self._gather(pieces, len(indices))

    def lookup(self, names: Sequence[str]) -> Lookup:
        lookups = [source.lookup(names) for source in self.sources]
        return functools.partial(_look_up, self.index_map, lookups)

    @property
    def every_token_is_a_target(self) -> bool:
        return all(source.every_token_is_a_target for source in self.sources)

    @functools.cached_property
    def row_layout(self) -> RowLayout | None:
        first, *others = (source.row_layout for source in self.sources)
        return first if all(layout == first for layout in others) else None

    @property
    def tokens(self) -> StoredTokens | None:
        of_sources = [source.tokens for source in self.sources]
        stored = [tokens for tokens in of_sources if tokens is not None]
        if len(stored) < len(of_sources) or len({tokens.has_loss_mask for tokens in stored}) > 1:
            return None
        return _SelectionTokens(self, stored)


def _look_up(index_map: IndexMap, lookups: Sequence[Lookup], indices: np.ndarray) -> list[Any]:
    values: list[Any] = [None] * len(indices)
    all_places = np.arange(len(indices))
    for link in index_map.forward(indices):
        for place, value in zip(
            all_places[link.places].tolist(), lookups[link.source](link.indices)
        ):
            values[place] = value
    return values


class _SelectionTokens:
    """The `StoredTokens` of a selection. Tokens stay where they lie in the sources' shards."""

    def __init__(self, selection: Selection, of_sources: Sequence[StoredTokens]) -> None:
        self._selection = selection
        self._of_sources = of_sources
        self.has_loss_mask = of_sources[0].has_loss_mask

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        source, number_in_source = self._selection.source_of_shard(shard)
        starts, lengths = self._of_sources[source].documents(number_in_source)
        kept = SelectionShard(self._selection, shard).source_numbers()
        return starts[kept], lengths[kept]

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        if len(self._of_sources) == 1:
            return self._of_sources[0].read(ranges, column)

        # Each source gives a buffer, and those are laid end to end.
        first_shards = self._selection.first_shards
        sources = np.searchsorted(first_shards, ranges.shards, side="right") - 1
        buffers: list[np.ndarray] = []
        starts = np.empty_like(ranges.starts)
        for source, rows in rows_by_value(sources):
            in_source = ranges.select(rows)
            in_source = in_source._replace(shards=in_source.shards - first_shards[source])
            buffer = self._of_sources[source].read(in_source, column)
            starts[rows] = buffer.starts + sum(map(len, buffers))
            buffers.append(buffer.values)
        return TokenBuffer(buffers[0] if len(buffers) == 1 else np.concatenate(buffers), starts)


class _SubsetShard(SelectionShard["SubsetView"]):
    __slots__ = ()

    @property
    def key(self) -> Key | None:
        key = self.source.key
        digest = self.dataset.kept_of(self.number).digest
        if key is None or digest is None:
            return key
        return key.keeping(digest)

    def block_cuts(self) -> list[int] | None:
        if self.dataset.storage.blocking is None:
            return None
        if not self.examples:
            return []
        rows = np.array(self.dataset.subset.kept_by_block(self.source))
        return list((np.cumsum(rows) - rows)[rows > 0].tolist())


class SubsetView(Selection):
    """Some examples of one source, in that source's order.

    Args:
      source: The dataset.
      subset: Which of its examples to keep.
      side: For a side of a split, or a group. Later steps refuse what would leak or lose data.
      is_remote: Whether following `subset` waits for a store.
    """

    shard_type = _SubsetShard

    def __init__(
        self, source: Dataset, subset: Subset, *, side: Side | None = None, is_remote: bool = False
    ) -> None:
        super().__init__([source], subset)
        self.source = source
        self.subset = subset
        self.side = side

        remote_bytes = source.storage.remote_bytes
        if is_remote and not remote_bytes:
            remote_bytes = sum(file.size for file in source.storage.files)
        if remote_bytes:
            remote_bytes = max(1, round(remote_bytes * (subset.length / len(source))))
        self.storage = dataclasses.replace(source.storage, remote_bytes=remote_bytes)

    def __len__(self) -> int:
        return self.subset.length

    def kept_of(self, shard: int) -> Kept:
        """What it keeps of the source's shard of that number."""
        kept = self.subset.kept.get(shard)
        if kept is not None:
            return kept
        return _NOTHING_KEPT if self.source.counts[shard] else _NOTHING_TO_KEEP

    @functools.cached_property
    def counts(self) -> list[int]:
        counts = [0] * len(self.source.counts)
        for shard, kept in self.subset.kept.items():
            counts[shard] = kept.examples
        return counts

    @property
    def identity(self) -> Identity:
        return self.source.identity.derived(self.digest)

    @functools.cached_property
    def digest(self) -> str:
        """The digest of a list that has the count and the digest of what each shard keeps."""
        # The JSON is put together by hand. Each of a thousand groups lists every shard, and most
        # of those rows are the same.
        rows = [json.dumps(_NOTHING_KEPT[:2])] * len(self.source.counts)
        empty_shards = np.flatnonzero(np.diff(self.source.starts) == 0).tolist()
        for shard in (*empty_shards, *self.subset.kept):
            examples, digest, _ = self.kept_of(shard)
            rows[shard] = f"[{examples}, null]" if digest is None else f'[{examples}, "{digest}"]'
        return digest_of_json(f"[{', '.join(rows)}]")

    @functools.cached_property
    def blocks(self) -> BlockLayout | None:
        blocks = self.source.blocks
        if blocks is None or blocks.rows is None:
            return blocks

        # For each block that keeps an example: its number among the source's, and how many.
        numbers = []
        rows = []
        for shard in map(self.source.shard, sorted(self.subset.kept)):
            if self.kept_of(shard.number).examples:
                kept_rows = np.array(self.subset.kept_by_block(shard))
                filled = np.flatnonzero(kept_rows)
                numbers.append(blocks.starts.searchsorted(shard.start) + filled)
                rows.append(kept_rows[filled])

        # The others are never fetched, and need no memory. That shows only where the source's units
        # are its decoded blocks, one for one.
        decoded = blocks.decoded
        if len(decoded.sizes) == len(blocks.rows) and blocks.spread == 1:
            decoded = decoded.only(np.concatenate(numbers))
        return BlockLayout(decoded, np.concatenate(rows), blocks.spread)

    @functools.cached_property
    def token_count(self) -> int | None:
        if self.source.token_count is None:
            return None
        counts = [kept.tokens for kept in self.subset.kept.values() if kept.examples]

        # Counting reads the length of every example, so the counts are cached.
        if None in counts:
            keys = [None if shard.key is None else shard.key.values for shard in self.shards]
            summaries = checks.findings(keys, self._count_tokens, _TOKEN_COUNTS)
            counts = [summary["tokens"] for summary in summaries]
        return None if None in counts else sum(filter(None, counts))

    def _count_tokens(self, shard: int) -> Summary:
        if not self.counts[shard]:
            return {"tokens": 0}
        lengths = self.shard(shard).token_lengths()
        return {"tokens": None if lengths is None else int(lengths.sum())}
