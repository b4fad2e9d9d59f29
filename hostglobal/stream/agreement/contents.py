"""Digests of a batch's values, to find replicas that differ and shards that do not.

Neither fault shows in a batch's shapes, and neither makes training fail. `Contents` picks the steps
that are worth the time of a digest, and digests the parts of them that other hosts supply too.
`Openings` keeps digests of the first steps, which show whether the data was sharded at all. The
digests go into the host's report, and `verdict` compares them.

Steps go by their *number* here, which counts dropped ones too: a host that has not yet heard the
verdict on an earlier step must still sample the same ones as its peers.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.arrays.lifter import BatchPlan
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.leaves import Region, block_shares, common_regions
from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.stream.agreement import variety
from hostglobal.stream.agreement.reports import Opening

_SAMPLE_PERIOD = 64

# How many steps after a dropped sample another is taken. It is odd, so that it is out of step with
# the period. It is beyond most prefetch depths, so that every host has heard of the drop by then.
_RETAKE_AFTER = 33
_MOST_RETAKES = 8  # that are remembered at once

# The opening steps, all of which are sampled. Hosts compare after each try. There are two, since a
# step that is dropped or constant spoils one.
_FIRST_TRY = (0, 1, 2)
_SECOND_TRY = (4, 8, 16)
_OPENING_STEPS = _FIRST_TRY + _SECOND_TRY

# How many distinct rows are too many for labels that go round in turn, or for chance.
_ROWS_WITH_REPEATS = 32
_ROWS_WITHOUT_REPEATS = 12
_WIDE_ROWS_WITHOUT_REPEATS = 6
_WIDE = 8  # values in a row


def is_sampled(number: int) -> bool:
    """Whether `check="sampled"` digests a step: 0, the powers of two up to 32, and every 64th."""
    is_power_of_two = number.bit_count() == 1
    return is_power_of_two or number % _SAMPLE_PERIOD == 0


class Contents:
    """Digests one host's batches, as often as `check` asks.

    With `finds_copies`, it also looks for data that was not sharded.
    """

    def __init__(self, check: str, grid: HostGrid, host: int, *, finds_copies: bool) -> None:
        self._check = check if len(grid.hosts) > 1 else "none"
        self._grid = grid
        self._host = host
        self._openings = Openings(grid, host) if finds_copies else None
        # One thread reads this while another adds to it, so it is replaced and never changed.
        self._retakes: tuple[int, ...] = ()

    def is_due(self, number: int) -> bool:
        """Whether a step's values are to be digested."""
        if self._check == "sampled":
            return is_sampled(number) or number in self._retakes
        return self._check == "all"

    def dropped(self, number: int) -> None:
        """Makes up for a sample, so that short batches in step with the samples hide nothing."""
        if self.is_due(number):
            retakes = (*self._retakes, number + _RETAKE_AFTER)
            self._retakes = retakes[-_MOST_RETAKES:]

    def digest(
        self, number: int, plan: BatchPlan, leaves: Sequence[Any], real_rows: int | None
    ) -> tuple[tuple[tuple[str, int, str], ...], Opening | None]:
        """Digests a step that is due. Gives the `replica_digests` and `opening` of its report.

        Only a short step has `real_rows`: how many of its rows come before the padding.
        """
        arrays = [leaf for staged, leaf in zip(plan.leaves, leaves) if staged is not None]

        # Replicas are compared on what their devices get, and so in the device's dtype.
        replica_digests = []
        regions_by_leaf = _replicated_regions(plan, self._grid, self._host)
        for staged, array, regions in zip(plan.lifted, arrays, regions_by_leaf):
            shaped = array.reshape(staged.plan.local_shape)  # micro-batches are flat until then
            for region, blocks in regions.items():
                values = (shaped[block].astype(staged.dtype, copy=False) for block in blocks)
                replica_digests.append((staged.plan.path, region, digest_of_arrays(values)))

        opening = None
        if self._openings is not None:
            opening = self._openings.add(number, plan, arrays, real_rows)
        return tuple(replica_digests), opening

    def opening_at_end(self, step_count: int) -> Opening | None:
        """The `opening` of the report that ends a stream of so many steps."""
        if self._openings is None:
            return None
        return self._openings.at_end(step_count)


@functools.lru_cache(maxsize=128)
def _replicated_regions(
    plan: BatchPlan, grid: HostGrid, host: int
) -> list[dict[int, list[Region]]]:
    """For each lifted leaf, the parts of this host's array that other hosts supply too."""
    return [common_regions(staged.plan, grid, host) for staged in plan.lifted]


class _LeafRecord(NamedTuple):
    """What is kept of one leaf at one step."""

    digest: str
    row_hashes: list[int]
    is_constant: bool
    is_wide: bool
    may_name_examples: bool  # hosts hold different rows of it, and it is no mask or the like


class Openings:
    """One host's record of the opening steps, from which to find data that was not sharded.

    Hosts that hold different rows should supply different values. The verdict looks for two signs
    that they do not:

    - Two hosts with different rows have the same batches, in every leaf.
    - All hosts have the same values in one leaf, while noise makes other leaves differ. Many leaves
      are alike by right, so a host reports only those that are too varied to be alike by chance.
    """

    def __init__(self, grid: HostGrid, host: int) -> None:
        self._grid = grid
        self._host = host
        self._share = ""
        self._steps: dict[int, dict[str, _LeafRecord]] = {}  # by number, and then by leaf

    def add(
        self, number: int, plan: BatchPlan, arrays: Sequence[np.ndarray], real_rows: int | None
    ) -> Opening | None:
        """Records a step if it is an opening one. Returns what to report, if it ends a try.

        Args:
          number: The step's number, which counts dropped steps too.
          plan: How the batch is lifted.
          arrays: Its lifted leaves.
          real_rows: How many of their rows come before the padding, if they have any padding.
        """
        if number not in _OPENING_STEPS:
            return None

        held_blocks = []
        leaves = {}
        for staged, array in zip(plan.lifted, arrays):
            shares = block_shares(staged.plan.supplied, self._grid)
            if not shares.crosses_hosts:
                continue  # every host supplies all of it
            held_blocks.append(shares.held(self._host).tolist())
            rows_differ = self._grid.shares(staged.plan.split[0]).crosses_hosts
            leaves[staged.plan.path] = _record_of(array[:real_rows], rows_differ)
        self._share = digest_of(held_blocks)
        self._steps[number] = leaves

        if number == _FIRST_TRY[-1]:
            numbers = _FIRST_TRY
        elif number == _SECOND_TRY[-1]:
            numbers = _SECOND_TRY
        else:
            return None
        none_dropped = self._steps.keys() >= set(numbers)
        batches = self._digest_of_batches(numbers) if none_dropped else ""
        return Opening(self._share, batches, self._varied_leaves(number))

    def at_end(self, step_count: int) -> Opening | None:
        """What to report of a stream that has ended, if that cut a try short."""
        if not self._steps or step_count > _OPENING_STEPS[-1]:
            return None

        # Whole batches are compared here only if there were too few of them for a try.
        batches = ""
        if len(self._steps) < len(_FIRST_TRY):
            batches = self._digest_of_batches(sorted(self._steps))
        return Opening(self._share, batches, self._varied_leaves(step_count))

    def _digest_of_batches(self, numbers: Sequence[int]) -> str:
        """A digest of those steps in all their leaves, or "" if they look made up."""
        steps = [list(self._steps[number].values()) for number in numbers]
        for leaves in steps:
            if all(leaf.is_constant for leaf in leaves):
                return ""

        # One example over and over is synthetic data or padding, as constant batches are.
        examples: set[tuple[int, ...]] = set()
        for leaves in steps:
            hashes_by_leaf = [leaf.row_hashes for leaf in leaves]
            examples.update(zip(*hashes_by_leaf))
        if len(examples) < 2:
            return ""
        return digest_of([[leaf.digest for leaf in leaves] for leaves in steps])

    def _varied_leaves(self, last_number: int) -> tuple[tuple[str, str], ...]:
        """The name and digest of each leaf that cannot be alike on all hosts by chance."""
        steps = [self._steps[number] for number in sorted(self._steps) if number <= last_number]
        varied = []
        for path in steps[0]:
            history = [leaves[path] for leaves in steps if path in leaves]
            if _names_examples(history):
                varied.append((path, digest_of([leaf.digest for leaf in history])))
        return tuple(varied)


def _record_of(array: np.ndarray, rows_differ: bool) -> _LeafRecord:
    return _LeafRecord(
        digest=digest_of_arrays([array]),
        row_hashes=variety.row_hashes(array),
        is_constant=variety.is_constant(array),
        is_wide=math.prod(array.shape[1:]) >= _WIDE,
        may_name_examples=rows_differ and not variety.is_layout(array),
    )


def _names_examples(history: Sequence[_LeafRecord]) -> bool:
    """Whether a leaf's values, over some steps, are varied enough to tell examples apart."""
    if not any(leaf.may_name_examples for leaf in history):
        return False

    # It must bring new rows. A row's number in its batch, as a contrastive loss has for a label,
    # brings none, even if it is shuffled, or if later batches are longer.
    first_rows = history[0].row_hashes
    later_rows = {row for leaf in history[1:] for row in leaf.row_hashes[: len(first_rows)]}
    if not later_rows.difference(first_rows):
        return False

    # Runs of equal rows do not count. Hosts that take turns at sorted data get the same runs of
    # labels or lengths, and a value of the whole step is one run.
    rows = [row for leaf in history for row in _outside_runs(leaf.row_hashes)]
    distinct = len(set(rows))
    if distinct < len(rows):
        return distinct >= _ROWS_WITH_REPEATS
    if history[0].is_wide:
        return distinct >= _WIDE_ROWS_WITHOUT_REPEATS
    return distinct >= _ROWS_WITHOUT_REPEATS


def _outside_runs(rows: Sequence[int]) -> list[int]:
    """The rows that differ from both of their neighbours."""
    runs = (list(run) for _, run in itertools.groupby(rows))
    return [run[0] for run in runs if len(run) == 1]
