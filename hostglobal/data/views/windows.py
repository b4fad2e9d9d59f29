"""`windows`: consecutive examples, stacked."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments, trees
from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.grouping import pieces
from hostglobal.data.dataset import Identity, Reader, Shard, record_name, respelled_in
from hostglobal.data.examples.collate import collate
from hostglobal.data.examples.combining import Make, StableMake, as_deferred, renumbering
from hostglobal.data.examples.containers import Columns, Deferred, Examples, one_by_one
from hostglobal.data.views.partition import Partition
from hostglobal.data.views.runs import SCATTERED_RUNS, Margins, Runs, refuse_if_dealt_out
from hostglobal.data.views.selected import Selected
from hostglobal.io.cache.entries import Summary

_MOST_SIZE = 1 << 20


class Windows(Reader):
    """Its example i stacks `size` examples of `inner`, from example i of the view `_firsts` on."""

    def __init__(
        self,
        inner: Reader,
        size: int,
        by: str | None,
        stride: int,
        across_files: bool | None,
        allow: Any,
    ) -> None:
        size = arguments.whole_number("size", size, least=1, most=_MOST_SIZE)
        stride = arguments.whole_number("stride", stride, least=1)
        allows_scattered = SCATTERED_RUNS in arguments.allowed(allow, [SCATTERED_RUNS])
        if not isinstance(by, str | None):
            raise ConfigError(f"by must be the name of a column, but is {by!r:.80}.")
        if not isinstance(across_files, bool | None):
            raise ConfigError(f"across_files must be True or False, but is {across_files!r:.80}.")
        if inner.layout.shares_data:
            raise ConfigError(
                f"{inner.layout.shares_data} are not single records, so they have no windows. Take "
                f"the windows of their source."
            )

        # No window of one example is lost, wherever runs end.
        runs = Runs(inner, by)
        if size > 1 and across_files:
            runs.refuse_if_files_are_misordered()
        if size > 1 and not allows_scattered:
            refuse_if_dealt_out(inner, by)
            runs.refuse_unclear_seams(bool(across_files))
            if by is not None:
                runs.refuse_if_scattered(bool(across_files))
        if size > 1 and by is not None and across_files is None:
            runs.refuse_if_cut_by_files()
        if inner.layout.is_in_memory:
            _refuse_masked_examples(inner)

        self._inner = inner
        self._size = size
        self._firsts = _first_examples(inner, runs, size, by, stride, bool(across_files))
        # Files have no masks, and a list has been searched. A map or a class may give them.
        may_have_masks = inner.layout.columns is None and not inner.layout.is_in_memory
        self._make = StableMake(functools.partial(_Stack, may_have_masks=may_have_masks))

        layout = self._firsts.layout
        block_rows = inner.layout.block_rows
        further_blocks = 0 if block_rows is None else math.ceil(size / int(np.median(block_rows)))
        self.layout = dataclasses.replace(
            layout,
            shards=[self._shard(n, bool(across_files)) for n in range(len(layout.shards))],
            remote_bytes=layout.remote_bytes * size,
            blocks=inner.layout.blocks,
            block_spread=layout.block_spread + further_blocks,
            token_count=None,
            shares_data="windows",
        )

    def _shard(self, number: int, across_files: bool) -> Shard:
        """The windows that start in a shard, with a key for all the shards that they may reach."""
        shard = self._firsts.layout.shards[number]
        reached: Sequence[Shard] = []
        if across_files:
            inner = self._inner.layout
            furthest = inner.starts[number + 1] + self._size - 1
            reached = inner.shards[number + 1 : inner.starts.searchsorted(furthest)]

        reached_keys = [each.key for each in reached]
        key = [shard.key, "windows", self._size, *reached_keys]
        if across_files:
            key.append("across files")
        return shard._replace(
            key=None if None in key else key, respelled=respelled_in([shard, *reached])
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
    def __init__(self, make: Make, *, may_have_masks: bool) -> None:
        self._make = make
        self._may_have_masks = may_have_masks

    def __call__(self, windows: Sequence[Any]) -> Examples:
        return Examples(self._window(row, items) for row, items in enumerate(windows))

    def _window(self, row: int, items: Any) -> Any:
        with renumbering(lambda _: row):
            examples = Examples(one_by_one(self._make(items)))
        if self._may_have_masks and _has_masked_values(examples):
            raise _masked_error("an example of a window")
        return collate([(np.arange(len(examples)), examples)], "host", int).batch


def _has_masked_values(examples: list[Any]) -> bool:
    leaves, _ = trees.flatten(list(examples))
    may_have_masks = any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, leaves)))
    return may_have_masks and any(map(np.ma.is_masked, leaves))


def _masked_error(where: str) -> SourceError:
    """Stacking would drop the mask, and leave whatever lies under it as data."""
    return SourceError(
        f"{where} has masked values, and windows keep no mask. Before windows, map each masked "
        "array to its .filled(...), with its mask as another key if you need that."
    )


def _refuse_masked_examples(reader: Reader) -> None:
    """For a source that is cheap to go through. Any other's masks are found as they are read."""
    for shard in reader.layout.filled_shards:
        for number, example in enumerate(reader.stream(shard, ())):
            if _has_masked_values([example]):
                raise _masked_error(record_name(reader, shard, number))


def _first_examples(
    reader: Reader, runs: Runs, size: int, by: str | None, stride: int, across_files: bool
) -> Selected:
    """The view of the examples with which windows start."""
    key: list[Any] = ["windows", size, by, stride, *runs.sort_key]
    margins = [Margins()] * len(reader.layout.shards)
    keys = [key] * len(margins)
    if across_files:
        # Only this much of a margin decides where windows start, so more does not change a key.
        margins = [Margins(x.before % stride, min(x.after, size - 1)) for x in runs.margins()]
        keys = [[*key, "across files", *each] for each in margins]

    assign = functools.partial(_starts, runs, size, stride, across_files, margins)
    found = Partition(reader, keys, assign)
    if not found.names:
        longest = max(each.get("longest", 0) for each in found.summaries)
        where = "" if across_files else " in one file"
        if by is not None:
            where += f" with one {by!r}"
        raise SourceError(
            f"there is no window of {size}: the longest run of consecutive records{where} has "
            f"{longest}. Lower size, or take the windows before any filter or slice, since none "
            "crosses a gap. None crosses the end of a file unless across_files=True."
        )
    return found.view("starts")


def _starts(
    runs: Runs, size: int, stride: int, across_files: bool, margins: list[Margins], shard: int
) -> tuple[dict[str, np.ndarray], Summary]:
    """A window starts at every `stride`-th example of a run that has `size` or more to go."""
    lengths = runs.lengths(shard, across_files)
    run_numbers, ranks = pieces(lengths)
    remaining = lengths[run_numbers] - ranks

    # The shard's first run may have begun in an earlier file, and its last may end in a later one.
    ranks[run_numbers == 0] += margins[shard].before
    remaining[run_numbers == len(lengths) - 1] += margins[shard].after

    is_start = (ranks % stride == 0) & (remaining >= size)
    return {"starts": np.flatnonzero(is_start)}, {"longest": int(remaining.max())}
