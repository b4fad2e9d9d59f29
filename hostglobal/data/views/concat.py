"""`concat`: several readers, one after another."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import Identity, Input, Layout, Lookup, Reader, Shard
from hostglobal.data.examples.columns import Column
from hostglobal.data.examples.combining import Gatherer
from hostglobal.data.examples.containers import Columns, Deferred
from hostglobal.data.stored_tokens import StoredTokens, TokenBuffer, TokenRanges
from hostglobal.data.vocabularies import MIXED_TOKENIZERS, vocabulary_clash
from hostglobal.io.cache.blocks import BlockSet

_PLAIN_BLOCK = 1024  # examples of a part that has no blocks, beside one that has


def common_layout(parts: Sequence[Reader], shards: Sequence[Shard], **rest: Any) -> Layout:
    """What holds for a reader that draws on all these parts."""
    layouts = [part.layout for part in parts]
    blocks = [each.blocks for each in layouts if each.blocks is not None]
    return Layout(
        shards,
        list({file.stamp: file for each in layouts for file in each.files}.values()),
        text_columns=sorted({name for each in layouts for name in each.text_columns}),
        remote_bytes=sum(each.remote_bytes for each in layouts),
        blocks=BlockSet.of(blocks) if blocks else None,
        refuses_blocks=max(each.refuses_blocks for each in layouts),
        fills_nulls=any(each.fills_nulls for each in layouts),
        json_paths=frozenset().union(*(each.json_paths for each in layouts)),
        options=[each.options for each in layouts],
        splits=frozenset().union(*(each.splits for each in layouts)),
        shares_data=max(each.shares_data for each in layouts),
        has_repeats=any(each.has_repeats for each in layouts),
        versioned_maps=tuple(x for each in layouts for x in each.versioned_maps),
        **rest,
    )


class Concatenated(Reader):
    def __init__(self, parts: Sequence[Reader], allow: Any = None) -> None:
        if MIXED_TOKENIZERS not in arguments.allowed(allow, [MIXED_TOKENIZERS]):
            _refuse_mixed_tokenizers(parts)
        self._parts = parts
        self._gather = Gatherer()
        layouts = [part.layout for part in parts]
        self._starts = np.cumsum([0, *map(len, parts)])
        self._first_shards = np.cumsum([0, *(len(each.shards) for each in layouts)])
        shards = [_shard_of_part(shard, each) for each in layouts for shard in each.shards]
        has_blocks = any(each.block_rows is not None for each in layouts)
        counts = [each.token_count for each in layouts]
        self.layout = common_layout(
            parts,
            shards,
            block_rows=np.concatenate(list(map(_block_rows, layouts))) if has_blocks else None,
            block_spread=max(each.block_spread for each in layouts),
            token_count=None if None in counts else sum(filter(None, counts)),
        )
        stored = [part.tokens for part in parts if part.tokens is not None]
        if len(stored) == len(parts) and len({each.has_loss_mask for each in stored}) == 1:
            self.tokens = _ConcatenatedTokens(stored, self._first_shards)

    @property
    def identity(self) -> Identity:
        return Identity.of_all("concat", [(len(x), x.identity) for x in self._parts])

    def _by_part(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each part that has some of `indices`, with their places and their indices in it."""
        for part, places in rows_by_value(self._starts.searchsorted(indices, side="right") - 1):
            yield part, places, indices[places] - self._starts[part]

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        if not len(indices):
            raise IndexError("a concat cannot read an empty batch.")
        pieces = [(at, self._parts[n].fetch(x, epochs[at])) for n, at, x in self._by_part(indices)]
        return self._gather(pieces, len(indices))

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        for part, places, own in self._by_part(indices):
            self._parts[part].expect(own, epochs[places])

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        return self._ask([part.origins for part in self._parts], indices)

    def inputs(self, indices: np.ndarray) -> list[Input]:
        found = [Input(part, indices[:0], slice(0)) for part in self._parts]
        if len(indices):
            for part, places, own in self._by_part(indices):
                found[part] = Input(self._parts[part], own, places)
        return found

    def token_lengths(self, shard: int) -> np.ndarray | None:
        part, own = _part_of(self._first_shards, shard)
        return self._parts[part].token_lengths(own)

    def _ask(self, functions: Sequence[Any], indices: np.ndarray) -> list[Any]:
        found: list[Any] = [None] * len(indices)
        for part, places, own in self._by_part(indices):
            for place, answer in zip(places.tolist(), functions[part](own)):
                found[place] = answer
        return found

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        found = [x.indices_of(file, record) + start for x, start in zip(self._parts, self._starts)]
        return np.concatenate(found)

    def stream(self, shard: int, columns: Sequence[str]) -> Iterator[Any]:
        part, own = _part_of(self._first_shards, shard)
        return self._parts[part].stream(own, columns)

    def read_columns(self, shard: int, names: Sequence[str]) -> dict[str, Column]:
        part, own = _part_of(self._first_shards, shard)
        return self._parts[part].read_columns(own, names)

    def lookup(self, names: Sequence[str]) -> Lookup:
        return functools.partial(self._ask, [part.lookup(names) for part in self._parts])


def _refuse_mixed_tokenizers(parts: Sequence[Reader]) -> None:
    identities = {f"source {number}": part.identity for number, part in enumerate(parts)}
    clash = vocabulary_clash(identities)
    if clash is not None:
        raise ConfigError(
            f"in this concat, {clash} Give every source the same tokenizer, or pass "
            f'allow="{MIXED_TOKENIZERS}".'
        )


def _shard_of_part(shard: Shard, layout: Layout) -> Shard:
    """The shard, carrying what its part's layout says of it, since other parts may differ."""
    key = None if shard.key is None else [shard.key, layout.options]
    fills_nulls = layout.fills_nulls if shard.fills_nulls is None else shard.fills_nulls
    return shard._replace(key=key, fills_nulls=fills_nulls)


def _part_of(first_shards: np.ndarray, shard: int) -> tuple[int, int]:
    part = int(first_shards.searchsorted(shard, side="right")) - 1
    return part, shard - int(first_shards[part])


def _block_rows(layout: Layout) -> np.ndarray:
    if layout.block_rows is not None:
        return layout.block_rows
    counts = [shard.examples for shard in layout.shards]
    return np.concatenate([np.diff([*range(0, n, _PLAIN_BLOCK), n]) for n in counts]).astype(int)


class _ConcatenatedTokens:
    def __init__(self, parts: Sequence[StoredTokens], first_shards: np.ndarray) -> None:
        self._parts, self._first_shards = parts, first_shards
        self.has_loss_mask = parts[0].has_loss_mask

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        part, own = _part_of(self._first_shards, shard)
        return self._parts[part].documents(own)

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        pieces, starts = list[np.ndarray](), np.empty_like(ranges.starts)
        for part, rows in rows_by_value(
            self._first_shards.searchsorted(ranges.shards, "right") - 1
        ):
            own = ranges.select(rows)
            own = own._replace(shards=own.shards - self._first_shards[part])
            values, places = self._parts[part].read(own, column)
            starts[rows] = places + sum(map(len, pieces))
            pieces.append(values)
        return TokenBuffer(pieces[0] if len(pieces) == 1 else np.concatenate(pieces), starts)
