"""Finds data that was not sharded, from the opening steps of a stream.

Hosts that hold different rows should supply different values. Each host digests its opening steps,
and the verdict looks for two signs that they do not:

- Two hosts with different rows have the same batches, in every leaf.
- All hosts have the same values in one leaf, while noise makes other leaves differ. Many leaves are
  alike by right, so a host reports only those that it finds too varied to be alike by chance.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.arrays.lifter import BatchPlan
from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.arrays.plan.leaves import block_shares
from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.stream.agreement import variety
from hostglobal.stream.agreement.reports import Opening

# Hosts compare after each try. There are two, since a step that is dropped or constant spoils one.
_FIRST_TRY = (0, 1, 2)
_SECOND_TRY = (4, 8, 16)
_STEPS = _FIRST_TRY + _SECOND_TRY

# How many distinct rows are too many for labels that go round in turn, or for chance.
_ROWS_WITH_REPEATS = 32
_ROWS_WITHOUT_REPEATS = 12
_WIDE_ROWS_WITHOUT_REPEATS = 6
_WIDE = 8  # values in a row


class _Leaf(NamedTuple):
    """What is kept of one leaf at one step."""

    digest: str
    row_hashes: list[int]
    is_constant: bool
    is_wide: bool
    may_name_examples: bool  # hosts hold different rows of it, and it is no mask or the like


class Openings:
    """One host's record of the opening steps."""

    def __init__(self, grid: HostGrid, host: int) -> None:
        self._grid = grid
        self._host = host
        self._share = ""
        self._steps: dict[int, dict[str, _Leaf]] = {}  # by number, and then by the leaf's name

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
        if number not in _STEPS:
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

        for numbers in (_FIRST_TRY, _SECOND_TRY):
            if number == numbers[-1]:
                is_complete = all(each in self._steps for each in numbers)
                batches = self._digest_of_batches(numbers) if is_complete else ""
                return Opening(self._share, batches, self._varied_leaves(number))
        return None

    def at_end(self, step_count: int) -> Opening | None:
        """What to report of a stream that has ended, if that cut a try short."""
        if not self._steps or step_count > _STEPS[-1]:
            return None
        batches = ""
        if len(self._steps) < len(_FIRST_TRY):
            batches = self._digest_of_batches(sorted(self._steps))
        return Opening(self._share, batches, self._varied_leaves(step_count))

    def _digest_of_batches(self, numbers: Sequence[int]) -> str:
        """A digest of those steps in all their leaves, or "" if they look made up."""
        steps = [list(self._steps[number].values()) for number in numbers]
        if any(all(leaf.is_constant for leaf in leaves) for leaves in steps):
            return ""

        # One example over and over is synthetic data or padding, as constant batches are.
        examples: set[tuple[int, ...]] = set()
        for leaves in steps:
            examples.update(zip(*(leaf.row_hashes for leaf in leaves)))
        if len(examples) < 2:
            return ""
        return digest_of([[leaf.digest for leaf in leaves] for leaves in steps])

    def _varied_leaves(self, last_number: int) -> tuple[tuple[str, str], ...]:
        """The name and digest of each leaf that cannot be alike on all hosts by chance."""
        numbers = [each for each in _STEPS if each <= last_number and each in self._steps]
        steps = [self._steps[number] for number in numbers]
        varied = []
        for path in steps[0]:
            history = [leaves[path] for leaves in steps if path in leaves]
            if _names_examples(history):
                varied.append((path, digest_of([leaf.digest for leaf in history])))
        return tuple(varied)


def _record_of(array: np.ndarray, rows_differ: bool) -> _Leaf:
    return _Leaf(
        digest=digest_of_arrays([array]),
        row_hashes=variety.row_hashes(array),
        is_constant=variety.is_constant(array),
        is_wide=math.prod(array.shape[1:]) >= _WIDE,
        may_name_examples=rows_differ and not variety.is_layout(array),
    )


def _names_examples(history: Sequence[_Leaf]) -> bool:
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
