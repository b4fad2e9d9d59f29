"""`windows`: consecutive examples, stacked.

runs.py finds the runs that no window may leave. A `Grouping` then keeps the examples with which a
window starts, and `Windowed` reads `size` examples from each of those on.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.base import arguments, trees
from hostglobal.base.arguments import Positive
from hostglobal.base.errors import ConfigError, NothingKeptError, SourceError
from hostglobal.base.grouping import pieces
from hostglobal.data.dataset import BlockLayout, Dataset, Shard
from hostglobal.data.examples.combining import Make, StableMake, as_deferred, renumbering
from hostglobal.data.examples.containers import Columns, Deferred, Examples, one_by_one
from hostglobal.data.examples.stacking import stack_examples
from hostglobal.data.identity import Identity
from hostglobal.data.index_map import IndexMap, Link, Subset
from hostglobal.data.keys import Key, all_known, joined_key
from hostglobal.data.selection import SubsetView
from hostglobal.data.step import Step
from hostglobal.data.view import View, ViewShard
from hostglobal.data.views import lineage
from hostglobal.data.views.grouping import Assignment, Grouping
from hostglobal.data.views.runs import SCATTERED_RUNS, Margins, Runs, refuse_if_dealt_out

_MOST_SIZE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Windows(Step):
    """A view whose examples are `size` consecutive ones, with each column stacked.

    No window crosses a gap that a view left. With `by`, records that `select` has sorted are
    consecutive in their new order.

    Args:
      size: The examples in a window.
      by: A column, such as an episode's id. No window crosses a change in it.
      stride: How far apart windows start.
      across_files: Whether a window may go on into the next file. By default it may not, and
        a value of `by` that goes on there is an error.
      allow: `"scattered-runs"` accepts a value of `by` that comes back after another's, and a
        source whose records a split, `groups` or `select` has scattered.

    Raises:
      ConfigError: Windows would be lost, and neither argument says that this is meant; or they
        would cross files whose numbers are out of order.
      SourceError: No run of examples is long enough.

    Example:
      >>> steps = hg.sources.of({"episode": np.arange(100) // 20, "time": np.arange(100) % 20})
      >>> clips = steps.windows(16, by="episode", stride=4)
    """

    size: Positive
    by: str | None = None
    stride: Positive = 1
    _: dataclasses.KW_ONLY
    across_files: bool | None = None
    allow: str | Sequence[str] | None = None

    name = "windows"
    joins_records = True

    def __post_init__(self) -> None:
        arguments.whole_number("size", self.size, least=1, most=_MOST_SIZE)
        arguments.whole_number("stride", self.stride, least=1)
        arguments.allowed(self.allow, [SCATTERED_RUNS])
        if not isinstance(self.by, str | None):
            raise ConfigError(f"by must be the name of a column, but is {self.by!r:.80}.")
        if not isinstance(self.across_files, bool | None):
            raise ConfigError(
                f"across_files must be True or False, but is {self.across_files!r:.80}."
            )

    @property
    def treats_files_alone(self) -> bool:
        return not self.across_files

    def apply(self, dataset: Dataset) -> Dataset:
        joined = lineage.joined_records(dataset)
        if joined:
            raise ConfigError(
                f"{joined} are not single records, so they have no windows. Take the windows of "
                "their source."
            )

        runs = Runs(dataset, self.by)
        if self.size > 1:  # no window of one example is lost, wherever runs end
            self._refuse_lost_windows(dataset, runs)
        if dataset.storage.is_in_memory:
            _refuse_masked_examples(dataset)

        size = int(self.size)
        across_files = bool(self.across_files)
        firsts = _first_examples(dataset, runs, size, self.by, int(self.stride), across_files)
        return Windowed(dataset, firsts, size, across_files)

    def _refuse_lost_windows(self, dataset: Dataset, runs: Runs) -> None:
        """Raises if the order of the records cuts runs short, and no argument says that it may."""
        across_files = bool(self.across_files)
        if across_files:
            runs.refuse_if_files_are_misordered()
        if SCATTERED_RUNS not in arguments.allowed(self.allow, [SCATTERED_RUNS]):
            refuse_if_dealt_out(dataset, self.by)
            runs.refuse_unclear_seams(across_files)
            if self.by is not None:
                runs.refuse_if_scattered(across_files)
        if self.by is not None and self.across_files is None:
            runs.refuse_if_cut_by_files()


class _Consecutive(IndexMap):
    """Each example is made from `size` consecutive ones, of which `firsts` has the first."""

    def __init__(self, firsts: Subset, size: int) -> None:
        self._firsts = firsts
        self._size = size

    def forward(self, indices: np.ndarray) -> list[Link]:
        members = self._firsts.to_source(indices)[:, None] + np.arange(self._size)
        return [Link(0, members.ravel(), places=np.repeat(np.arange(len(indices)), self._size))]

    def back(self, source: int, indices: np.ndarray) -> np.ndarray:
        return self._firsts.between(indices - self._size + 1, indices + 1)


class _WindowedShard(ViewShard["Windowed"]):
    """The windows that start in one shard."""

    __slots__ = ()

    @property
    def source(self) -> Shard[Dataset]:
        return self.dataset.firsts.shard(self.number)

    @property
    def key(self) -> Key | None:
        """It covers all the later shards that a window may reach into."""
        windowed = self.dataset
        reached = []
        if windowed.across_files:
            records = windowed.sources[0]
            furthest = records.starts[self.number + 1] + windowed.size - 1
            stop = min(int(records.starts.searchsorted(furthest)), len(records.counts))
            reached = [records.shard(number) for number in range(self.number + 1, stop)]

        keys = all_known(shard.key for shard in [self.source, *reached])
        if keys is None:
            return None
        values = [keys[0].values, "windows", windowed.size, *(key.values for key in keys[1:])]
        if windowed.across_files:
            values.append("across files")
        return joined_key(values, keys)


class Windowed(View):
    """Its example i stacks `size` examples of `source`, from example i of the view `firsts` on."""

    shard_type = _WindowedShard
    joined_name = "windows"

    def __init__(self, source: Dataset, firsts: SubsetView, size: int, across_files: bool) -> None:
        super().__init__([source], _Consecutive(firsts.subset, size))
        self.firsts = firsts
        self.size = size
        self.across_files = across_files
        self.storage = dataclasses.replace(
            firsts.storage, remote_bytes=firsts.storage.remote_bytes * size
        )

        # Files have no masks, and a list has been searched. A map or a class may give them.
        may_have_masks = source.schema.columns is None and not source.storage.is_in_memory
        self._make = StableMake(functools.partial(_Stack, may_have_masks=may_have_masks))

    @property
    def counts(self) -> Sequence[int]:
        return self.firsts.counts

    @property
    def identity(self) -> Identity:
        return self.firsts.identity.derived(["windows", self.size])

    @functools.cached_property
    def blocks(self) -> BlockLayout | None:
        of_source = self.sources[0].blocks
        of_firsts = self.firsts.blocks
        if of_source is None or of_source.rows is None or of_firsts is None:
            return of_source
        # A window may reach into blocks in which none starts.
        further_blocks = math.ceil(self.size / int(np.median(of_source.rows)))
        return BlockLayout(of_source.decoded, of_firsts.rows, of_firsts.spread + further_blocks)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        size = self.size
        (members,) = self.index_map.forward(indices)
        fetched = self.sources[0].fetch(members.indices, epochs[members.places])

        # Columns of numbers are stacked already, and only need another shape.
        if isinstance(fetched, Columns):
            leaves, treedef = trees.flatten(fetched.tree)
            if all(type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" for leaf in leaves):
                stacked = [leaf.reshape(len(indices), size, *leaf.shape[1:]) for leaf in leaves]
                return Columns(treedef.unflatten(stacked), len(indices))

        make, items = as_deferred(fetched)
        windows = [items[first : first + size] for first in range(0, len(items), size)]
        return Deferred(self._make.around(make), windows)


class _Stack:
    """The deferred work of windows: makes each one's examples, and stacks them."""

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
        return stack_examples(examples)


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


def _refuse_masked_examples(dataset: Dataset) -> None:
    """For a source that is cheap to go through. Any other's masks are found as they are read."""
    for shard in dataset.filled_shards:
        for number, example in enumerate(shard.stream()):
            if _has_masked_values([example]):
                raise _masked_error(shard.record_name(number))


def _first_examples(
    dataset: Dataset, runs: Runs, size: int, by: str | None, stride: int, across_files: bool
) -> SubsetView:
    """The view of the examples with which windows start."""
    key: list[Any] = ["windows", size, by, stride, *runs.sort_key]
    margins = [Margins()] * len(dataset.counts)
    keys = [key] * len(margins)
    if across_files:
        # Only this much of a margin decides where windows start, so more does not change a key.
        margins = [
            Margins(before % stride, min(after, size - 1)) for before, after in runs.margins()
        ]
        keys = [[*key, "across files", *margin] for margin in margins]

    assign = functools.partial(_starts, runs, size, stride, across_files, margins)
    grouping = Grouping(dataset, lambda shard: keys[shard.number], assign)
    if not grouping.names:
        longest = max(summary.get("longest", 0) for summary in grouping.summaries)
        where = "" if across_files else " in one file"
        if by is not None:
            where += f" with one {by!r}"
        raise NothingKeptError(
            f"there is no window of {size}: the longest run of consecutive records{where} has "
            f"{longest}. Lower size, or take the windows before any filter or slice, since none "
            "crosses a gap. None crosses the end of a file unless across_files=True."
        )
    return grouping.view("starts")


def _starts(
    runs: Runs,
    size: int,
    stride: int,
    across_files: bool,
    margins: list[Margins],
    shard: Shard[Dataset],
) -> Assignment:
    """A window starts at every `stride`-th example of a run that has `size` or more to go."""
    lengths = runs.lengths(shard, across_files)
    run_numbers, ranks = pieces(lengths)
    remaining = lengths[run_numbers] - ranks

    # The shard's first run may have begun in an earlier file, and its last may end in a later one.
    ranks[run_numbers == 0] += margins[shard.number].before
    remaining[run_numbers == len(lengths) - 1] += margins[shard.number].after

    is_start = (ranks % stride == 0) & (remaining >= size)
    return {"starts": np.flatnonzero(is_start)}, {"longest": int(remaining.max())}
