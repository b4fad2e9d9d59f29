"""`zip`: equally long datasets side by side, with their keys merged.

A key that several parts have must have one value. alignment.py checks at the start that rows line
up, and each example is checked again as it is merged.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import BlockLayout, Dataset, Shard
from hostglobal.data.examples import columns
from hostglobal.data.examples.columns import Column
from hostglobal.data.examples.combining import Make, StableMake, as_deferred, set_failed_row
from hostglobal.data.examples.containers import Columns, Deferred, Examples, one_by_one
from hostglobal.data.identity import Identity, joined_identity
from hostglobal.data.keys import Key, options_of_parts, respelled_in
from hostglobal.data.view import View
from hostglobal.data.views.alignment import (
    UNCHECKED_ROWS,
    Alignment,
    agree,
    difference,
    problem_with_results,
)
from hostglobal.data.views.concat import joined_schema, joined_storage
from hostglobal.data.views.grids import refuse_reordered_grids
from hostglobal.io.cache.blocks import BlockSet


class _ZippedShard(Shard["Zipped"]):
    """A shard of the first part, with whatever lies beside it in the others."""

    __slots__ = ()

    @property
    def file(self) -> str | None:
        return self.dataset.sources[0].shard(self.number).file

    @property
    def key(self) -> Key | None:
        keys = []
        spelled = []
        for shard in self._drawn_on():
            key = shard.key
            if key is None:
                return None
            keys.append(key)
            spelled.append([key.values, self.start - shard.start, key.options])
        return Key(["zip", self.examples, spelled], self.dataset.options, respelled_in(keys))

    @property
    def json_paths(self) -> frozenset[tuple[str, ...]]:
        return frozenset().union(*(shard.json_paths for shard in self._drawn_on()))

    @property
    def blocking(self) -> Any:
        if self.dataset.storage.blocking is None:
            return None
        return [shard.blocking for shard in self._drawn_on()]

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        """Each column is that of the first part which has it."""
        merged: dict[str, Column] = {}
        alternatives: dict[str, list[str]] = {name: [] for name in names}
        for part in self.dataset.sources:
            missing = [
                name
                for name in names
                if name not in merged or merged[name].alternatives is not None
            ]
            if not missing:
                break
            for name, column in columns_beside(part, self, missing).items():
                # If no part has it, the error suggests names from all of them.
                if column.alternatives is not None:
                    alternatives[name] += column.alternatives
                    column = column._replace(alternatives=alternatives[name])
                merged[name] = column
        return merged

    def token_lengths(self) -> np.ndarray | None:
        return self.dataset.sources[0].shard(self.number).token_lengths()

    def _drawn_on(self) -> list[Shard[Dataset]]:
        return [shard for part in self.dataset.sources for shard in _shards_beside(part, self)]


class Zipped(View):
    """Example i has the keys of example i of each part. Its shards are those of the first."""

    shard_type = _ZippedShard

    def __init__(self, parts: Sequence[Dataset], allow: Any = None) -> None:
        allows_unchecked = UNCHECKED_ROWS in arguments.allowed(allow, [UNCHECKED_ROWS])
        lengths = [len(part) for part in parts]
        if len(set(lengths)) > 1:
            advice = problem_with_results(parts) or "Zip them before any filter or split."
            raise SourceError(
                f"zip needs sources of one length, but they have {lengths} examples. {advice}"
            )
        refuse_reordered_grids(parts, "zip")
        super().__init__(parts)
        self.schema = joined_schema(parts)
        self.storage = joined_storage(parts)
        self.options = options_of_parts(part.shard(0).key for part in parts)
        self._make = StableMake(_Merge)
        Alignment(self, parts, columns_beside).check(allows_unchecked)

    @property
    def identity(self) -> Identity:
        lengths = [len(part) for part in self.sources]
        return joined_identity("zip", lengths, [part.identity for part in self.sources])

    @functools.cached_property
    def blocks(self) -> BlockLayout | None:
        of_parts = [part.blocks for part in self.sources if part.blocks is not None]
        if not of_parts:
            return None
        decoded = BlockSet.of(blocks.decoded for blocks in of_parts)
        cut = [blocks for blocks in of_parts if blocks.rows is not None]
        if not cut:
            return BlockLayout(decoded)

        # A block ends where those of all parts do, or where a shard does.
        common_starts = functools.reduce(np.intersect1d, (blocks.starts for blocks in cut))
        edges = np.union1d(common_starts, self.starts)
        spread = sum(_most_blocks_between(blocks, edges) * blocks.spread for blocks in cut)
        return BlockLayout(decoded, np.diff(edges), spread)

    @property
    def token_count(self) -> int | None:
        return self.sources[0].token_count

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        fetched = [part.fetch(indices, epochs) for part in self.sources]

        # Dicts of columns that share no key have nothing to compare, and are merged as they are.
        trees = [piece.tree for piece in fetched if isinstance(piece, Columns)]
        dicts = [tree for tree in trees if type(tree) is dict]
        merged = {key: leaf for tree in dicts for key, leaf in tree.items()}
        if len(dicts) == len(fetched) and len(merged) == sum(map(len, dicts)):
            return Columns(merged, len(indices))

        makes, items = zip(*map(as_deferred, fetched))
        return Deferred(self._make.around(*makes), list(zip(*items)))


def columns_beside(part: Dataset, shard: Shard[Dataset], names: Sequence[str]) -> dict[str, Column]:
    """Some columns of one part, at the indices that a shard of the zip has."""
    beside = _shards_beside(part, shard)
    pieces = [other.read_columns(names) for other in beside]
    first = shard.start - beside[0].start
    rows = slice(first, first + shard.examples)
    return {name: columns.joined([piece[name] for piece in pieces]).take(rows) for name in names}


def _shards_beside(part: Dataset, shard: Shard[Dataset]) -> list[Shard[Dataset]]:
    """The shards of one part that have any of the indices of a shard of the zip."""
    if not shard.examples:
        return []
    ends, _ = part.locate(np.array([shard.start, shard.start + shard.examples - 1]))
    first, last = ends.tolist()
    return [part.shard(number) for number in range(first, last + 1) if part.counts[number]]


def _most_blocks_between(blocks: BlockLayout, edges: np.ndarray) -> int:
    """How many of a part's blocks lie between two neighbouring `edges`, at most."""
    begun_by_the_end = blocks.starts.searchsorted(edges[1:])
    begun_by_the_start = blocks.starts.searchsorted(edges[:-1], side="right")
    return int((begun_by_the_end - begun_by_the_start).max()) + 1


class _Merge:
    """The deferred work of a zip: makes each part's examples, and merges them row by row."""

    def __init__(self, *makes: Make) -> None:
        self._makes = makes

    def __call__(self, items: Sequence[tuple[Any, ...]]) -> Examples:
        made = []
        for make, items_of_part in zip(self._makes, zip(*items)):
            made.append(one_by_one(make(list(items_of_part))))
        return Examples(_merged(examples, row) for row, examples in enumerate(zip(*made)))


def _merged(examples: Sequence[Any], row: int) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    for number, example in enumerate(examples):
        if not isinstance(example, Mapping):
            kind = type(example).__name__
            raise _cannot_merge(f"its source {number} gives a {kind}. Map that to a dict", row)
        for key in merged.keys() & example.keys():
            if not agree(merged[key], example[key]):
                raise _cannot_merge(difference(key, merged[key], example[key]), row)
        merged |= example
    return merged


def _cannot_merge(problem: str, row: int) -> SourceError:
    error = SourceError(f"zip merges dicts, but {problem}.")
    set_failed_row(error, row)
    return error
