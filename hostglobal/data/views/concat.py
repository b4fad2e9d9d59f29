"""`concat`: several datasets, one after another."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError
from hostglobal.data.dataset import BlockLayout, Dataset, Schema, Storage
from hostglobal.data.examples.columns import Column
from hostglobal.data.identity import MIXED_TOKENIZERS, Identity, joined_identity, vocabulary_clash
from hostglobal.data.index_map import EndToEnd
from hostglobal.data.keys import Key, options_of_parts
from hostglobal.data.selection import Selection, SelectionShard
from hostglobal.data.views.grids import refuse_reordered_grids
from hostglobal.io.cache.blocks import BlockSet

_PLAIN_BLOCK = 1024  # examples of a part that has no blocks, beside one that has


def joined_schema(parts: Sequence[Dataset]) -> Schema:
    """What is known of examples that draw on all these parts."""
    schemas = [part.schema for part in parts]
    return Schema(
        text_columns=sorted({name for schema in schemas for name in schema.text_columns}),
        fills_nulls=any(schema.fills_nulls for schema in schemas),
        json_paths=frozenset().union(*(schema.json_paths for schema in schemas)),
    )


def joined_storage(parts: Sequence[Dataset]) -> Storage:
    """Where examples lie that draw on all these parts."""
    storages = [part.storage for part in parts]
    files_by_stamp = {file.stamp: file for storage in storages for file in storage.files}
    has_blocks = any(storage.blocking is not None for storage in storages)
    return Storage(
        files=list(files_by_stamp.values()),
        remote_bytes=sum(storage.remote_bytes for storage in storages),
        is_read_by_block=any(storage.is_read_by_block for storage in storages),
        blocking="by part" if has_blocks else None,
        refuses_blocks=max(storage.refuses_blocks for storage in storages),
    )


class _PartShard(SelectionShard["Concatenated"]):
    """A whole shard of one part."""

    __slots__ = ()

    @property
    def key(self) -> Key | None:
        key = self.source.key
        if key is None:
            return None
        return Key([key.values, key.options], self.dataset.options, key.respelled)

    @property
    def blocking(self) -> Any:
        if self.dataset.storage.blocking is None:
            return None
        source = self.source
        if source.blocking is not None:
            return source.blocking

        # It names what is cut, since to cut before a filter is not the same as to cut after it.
        key = source.key
        return ["plain", None if key is None else key.values]

    def block_cuts(self) -> list[int] | None:
        if self.dataset.storage.blocking is not None and self.source.blocking is None:
            return list(range(0, self.examples, _PLAIN_BLOCK))
        return self.source.block_cuts()

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        return self.source.stream(columns)

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        return self.source.read_columns(names)

    def stream_column(self, name: str) -> Iterator[Column]:
        return self.source.stream_column(name)


class Concatenated(Selection):
    """The examples of each part in turn. `allow` is as for `hg.sources.concat`."""

    shard_type = _PartShard

    def __init__(self, parts: Sequence[Dataset], allow: Any = None) -> None:
        if MIXED_TOKENIZERS not in arguments.allowed(allow, [MIXED_TOKENIZERS]):
            _refuse_mixed_tokenizers(parts)
        refuse_reordered_grids(parts, "concat")
        super().__init__(parts, EndToEnd([len(part) for part in parts]))
        self.schema = joined_schema(parts)
        self.storage = joined_storage(parts)
        self.options = options_of_parts(part.shard(0).key for part in parts)

    @functools.cached_property
    def counts(self) -> list[int]:
        return [count for part in self.sources for count in part.counts]

    @property
    def identity(self) -> Identity:
        lengths = [len(part) for part in self.sources]
        return joined_identity("concat", lengths, [part.identity for part in self.sources])

    @functools.cached_property
    def blocks(self) -> BlockLayout | None:
        of_parts = [part.blocks for part in self.sources if part.blocks is not None]
        if not of_parts:
            return None
        rows = None
        if self.storage.blocking is not None:
            rows = np.concatenate([_block_rows(part) for part in self.sources])
        return BlockLayout(
            decoded=BlockSet.of(blocks.decoded for blocks in of_parts),
            rows=rows,
            spread=max(blocks.spread for blocks in of_parts),
        )

    @property
    def token_count(self) -> int | None:
        counts = [part.token_count for part in self.sources]
        return None if None in counts else sum(filter(None, counts))


def _refuse_mixed_tokenizers(parts: Sequence[Dataset]) -> None:
    identities = {f"source {number}": part.identity for number, part in enumerate(parts)}
    clash = vocabulary_clash(identities)
    if clash is not None:
        raise ConfigError(
            f"in this concat, {clash} Give every source the same tokenizer, or pass "
            f'allow="{MIXED_TOKENIZERS}".'
        )


def _block_rows(part: Dataset) -> np.ndarray:
    """The examples in each of a part's blocks. One that has none is cut into plain ones."""
    if part.blocks is not None and part.blocks.rows is not None:
        return part.blocks.rows
    by_shard = [np.diff([*range(0, count, _PLAIN_BLOCK), count]) for count in part.counts]
    return np.concatenate(by_shard).astype(int)
