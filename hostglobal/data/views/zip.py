"""`zip`: equally long readers side by side, with their keys merged."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Identity, Input, Layout, Reader, Shard, respelled_in
from hostglobal.data.examples import columns
from hostglobal.data.examples.columns import Column
from hostglobal.data.examples.combining import Make, StableMake, as_deferred
from hostglobal.data.examples.containers import Columns, Deferred, Examples, one_by_one
from hostglobal.data.views.alignment import UNCHECKED_ROWS, Alignment, agree, difference
from hostglobal.data.views.concat import common_layout


class Zipped(Reader):
    """Its shards are those of the first part."""

    def __init__(self, parts: Sequence[Reader], allow: Any = None) -> None:
        allows_unchecked = UNCHECKED_ROWS in arguments.allowed(allow, [UNCHECKED_ROWS])
        if len({*map(len, parts)}) > 1:
            raise SourceError(
                f"zip needs sources of one length, but they have {list(map(len, parts))} examples. "
                "Zip them before any filter or split."
            )
        self._parts = parts
        self._make = StableMake(_Merge)
        layouts = [part.layout for part in parts]
        first = layouts[0]
        shards = [
            _zipped_shard(shard, start, layouts)
            for shard, start in zip(first.shards, first.starts.tolist())
        ]

        # A block ends where those of all parts do, or where a shard does.
        blocked = [layout for layout in layouts if layout.block_rows is not None]
        rows = None
        spread = 1
        if blocked:
            common = functools.reduce(np.intersect1d, (each.block_starts for each in blocked))
            edges = np.union1d(common, first.starts)
            rows = np.diff(edges)
            spread = sum(_most_blocks(each, edges) * each.block_spread for each in blocked)

        self.layout = common_layout(
            parts, shards, block_rows=rows, block_spread=spread, token_count=first.token_count
        )
        Alignment(self, parts, self._columns_of).check(allows_unchecked)

    @property
    def identity(self) -> Identity:
        return Identity.of_all("zip", [(len(x), x.identity) for x in self._parts])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        fetched = [part.fetch(indices, epochs) for part in self._parts]
        trees = [x.tree for x in fetched if isinstance(x, Columns) and type(x.tree) is dict]
        merged = {key: leaf for tree in trees for key, leaf in tree.items()}
        if len(trees) == len(fetched) and len(merged) == sum(map(len, trees)):
            return Columns(merged, len(indices))
        makes, items = zip(*map(as_deferred, fetched))
        return Deferred(self._make.around(*makes), list(zip(*items)))

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        for part in self._parts:
            part.expect(indices, epochs)

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        found = zip(*(part.origins(indices) for part in self._parts))
        return [[record for records in each for record in records] for each in found]

    def inputs(self, indices: np.ndarray) -> list[Input]:
        return [Input(part, indices) for part in self._parts]

    def token_lengths(self, shard: int) -> np.ndarray | None:
        return self._parts[0].token_lengths(shard)

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        return np.unique(np.concatenate([part.indices_of(file, record) for part in self._parts]))

    def read_columns(self, shard: int, names: Sequence[str]) -> dict[str, Column]:
        """Each column is that of the first part which has it."""
        found: dict[str, Column] = {}
        for part in self._parts:
            if wanted := [x for x in names if x not in found or found[x].alternatives is not None]:
                for name, column in self._columns_of(part, shard, wanted).items():
                    if column.alternatives is not None and name in found:
                        column.alternatives[:0] = found[name].alternatives or ()
                    found[name] = column
        return found

    def _columns_of(self, part: Reader, shard: int, names: Sequence[str]) -> dict[str, Column]:
        start, stop = self.layout.starts[shard : shard + 2].tolist()
        own = _shards_between(part.layout, start, stop)
        pieces, skip = [part.read_columns(n, names) for n in own], part.layout.starts[own[0]]
        some, found = slice(start - skip, stop - skip), {}
        for name in names:
            values, is_null, others = columns.joined([each[name] for each in pieces])
            found[name] = Column(values[some], is_null[some], others and list(others))
        return found


def _shards_between(layout: Layout, start: int, stop: int) -> list[int]:
    if start == stop:
        return []
    first, last = layout.locate(np.array([start, stop - 1]))[0].tolist()
    return [number for number in range(first, last + 1) if layout.shards[number].examples]


def _zipped_shard(shard: Shard, start: int, layouts: Sequence[Layout]) -> Shard:
    """A shard of the first part, with a key that covers what lies beside it in every part."""
    drawn_on = []
    keys = []
    for layout in layouts:
        for number in _shards_between(layout, start, start + shard.examples):
            drawn_on.append(layout.shards[number])
            offset = start - int(layout.starts[number])
            keys.append([layout.shards[number].key, offset, layout.options])
    has_keys = all(each.key is not None for each in drawn_on)
    key = ["zip", shard.examples, keys] if has_keys else None
    return shard._replace(key=key, respelled=respelled_in(drawn_on), fills_nulls=None)


def _most_blocks(layout: Layout, edges: np.ndarray) -> int:
    """How many of a part's blocks lie between two of `edges`, at most."""
    starts = layout.block_starts
    return (
        int((starts.searchsorted(edges[1:]) - starts.searchsorted(edges[:-1], "right")).max()) + 1
    )


class _Merge:
    def __init__(self, *makes: Make) -> None:
        self._makes = makes

    def __call__(self, items: Sequence[tuple[Any, ...]]) -> Examples:
        made = [one_by_one(make(list(own))) for make, own in zip(self._makes, zip(*items))]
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
    error.failed_row = row  # type: ignore[attr-defined]
    return error
