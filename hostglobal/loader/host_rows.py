"""Which rows of each global batch this host reads, and which examples those are.

A host reads only the rows that its own devices hold. Leaves may be split in different ways, so its
`Share` of a batch is every row that some leaf needs. `plan_steps` then locates that share for one
step after another. Nothing here reads an example.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.arrays.plan.grid import Shares
from hostglobal.arrays.plan.named_partitions import Axes
from hostglobal.arrays.plan.rows import check_batch_size, full_shares
from hostglobal.base.errors import PartitionError
from hostglobal.loader.order.positions import Located
from hostglobal.loader.order.schedule import Steps
from hostglobal.loader.processing import Seats
from hostglobal.loader.read import Blanks, Requests
from hostglobal.loader.spec import StreamSpec
from hostglobal.stream.rows import Rows

_LOCATED_AT_ONCE = 8192  # rows, since locating costs much the same for one as for thousands
_SHARES_KEPT = 64  # one for each batch size, of which a `Budget` has several in turn


class Share:
    """The rows that this host reads of a global batch of one size.

    Attributes:
      size: The rows of the global batch.
      size_of_one: The rows of each of its micro-batches, or else the same.
      rows: Those that this host reads, ascending. A row's *slot* is its number among these.
      slots: The slots that a leaf needs, by the mesh axes that split its rows. A `"host"` leaf has
        the key None.
      suits_all_leaves: Whether every leaf needs every slot, as is usual.
    """

    def __init__(self, rows: Rows, size: int) -> None:
        self.size_of_one = rows.size_of_one(size)
        splits = tuple(rows.by_partition.values())

        needed: dict[Axes | None, np.ndarray] = {
            split.axes: rows.own(split, size) for split in splits
        }
        needed[None] = rows.of_host_leaves(size)

        self.size = size
        self.rows = _union(needed.values())
        self.slots = {axes: self.rows.searchsorted(leaf_rows) for axes, leaf_rows in needed.items()}
        self.suits_all_leaves = all(len(slots) == len(self.rows) for slots in self.slots.values())
        self._splits = splits or (full_shares(rows.lifter.grid),)

    def readers_of(self, slot: int) -> int:
        """How many hosts read the row in one of this host's slots."""
        row = int(self.rows[slot]) % self.size_of_one
        readers = []
        for split in self._splits:
            shard = row * split.count // self.size_of_one
            readers.append(split.pair_hosts[split.pair_shards == shard])
        return len(_union(readers))


def _union(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate(list(arrays)))


class PlannedStep(NamedTuple):
    """All that is known of a step before it is read."""

    share: Share
    real_rows: int  # of the global batch
    stop: int  # the position after it
    length: int | None  # of the first `Pad`, under a `Budget`
    where: Located  # this host's real rows; or if it has none, one for its shapes
    requests: Requests  # it starts empty, and read_ahead.py may add to it
    # Exclusions take some slots out of `where`, and blank some segments of its packed rows.
    excluded_slots: Sequence[int] = ()
    blanks: Blanks | None = None

    def slots_to_read(self) -> np.ndarray:
        """The slot of each row of `where`. There is none if that is only for its shapes."""
        # The real rows come first in a batch, and so in this host's slots.
        real_slots = np.arange(self.share.rows.searchsorted(self.real_rows))
        return np.delete(real_slots, self.excluded_slots) if self.excluded_slots else real_slots

    def seats(self) -> Seats | None:
        """Where each row of `where` will lie, or None if that is only for its shapes."""
        slots = self.slots_to_read()
        if not len(slots):
            return None
        size = self.share.size_of_one
        return Seats(self.share.rows[slots] % size, size, self.length)


def plan_steps(spec: StreamSpec, rows: Rows, start: int, stop: int | None) -> Iterator[PlannedStep]:
    """Each step from the position `start` up to `stop`, or for ever, but for those skipped."""
    share_of = functools.lru_cache(_SHARES_KEPT)(functools.partial(Share, rows))
    # A run may last only one step, if its loader is changed at each. So it begins with few.
    most_steps = 1
    while stop is None or start < stop:
        size = spec.steps.size_at(start)
        share = share_of(size)
        real_rows = spec.real_rows(start)
        length = spec.length_at(start)
        rows_to_read = _real_or_first(share.rows, real_rows)
        row_count = len(rows_to_read)

        # A run of steps that are alike is located in one call.
        step_count = _steps_in_run(
            spec, start, stop, size, min(most_steps, _LOCATED_AT_ONCE // row_count)
        )
        most_steps = min(16 * most_steps, _LOCATED_AT_ONCE)
        starts = start + size * np.arange(step_count)
        positions = spec.positions_of(starts, real_rows, rows_to_read)
        located = spec.order.locate(positions.ravel())
        for first in range(0, step_count * row_count, row_count):
            start += real_rows
            where = located.select(slice(first, first + row_count))
            yield PlannedStep(share, real_rows, start, length, where, requests={})
        start = spec.steering.first_unskipped(start)


def _steps_in_run(spec: StreamSpec, start: int, stop: int | None, size: int, most: int) -> int:
    """How many steps from `start` to locate at once: full ones of this `size`, or a short one."""
    count = min(most, spec.order.most_steps(size))
    if stop is not None:
        count = min(count, (stop - start) // size)
    for change in (spec.steps.next_change(start), spec.steering.next_skip(start)):
        if change is not None:
            count = min(count, (change - start + size - 1) // size)
    # Locating a step builds its waves, which must not hold up the steps before it.
    while count > 1 and not spec.has_open_waves(start, start + count * size):
        count //= 2
    return max(count, 1)


def _real_or_first(rows: np.ndarray, real_rows: int) -> np.ndarray:
    """Those of a host's rows that are real. If none is, row 0, from which it learns the shapes."""
    real: np.ndarray = rows[rows < real_rows]
    return real if len(real) else np.zeros(1, np.int64)


def check_sizes(
    steps: Steps, shares: Mapping[str, Shares], microbatches: int | None = None
) -> None:
    """Refuses a schedule of batch sizes that do not divide among the devices.

    The first sizes need not, since they may be the history of a run on fewer devices. From the
    first that does, all must; and the last must in any case.
    """
    sizes = list(steps.sizes.values())
    unit = math.lcm(*(split.count for split in shares.values())) * (microbatches or 1)
    for size in itertools.dropwhile(lambda size: size % unit != 0, sizes):
        check_batch_size(size, shares, microbatches)
    check_batch_size(sizes[-1], shares, microbatches)


def share_of_rows(spec: StreamSpec, rows: Rows) -> float:
    """The fraction of each batch that this host reads, at the run's last batch size."""
    size = list(spec.steps.sizes.values())[-1]
    return len(Share(rows, size).rows) / size


def first_rows(spec: StreamSpec, rows: Rows, count: int) -> Located:
    """Up to `count` rows of step 0. They are this host's own, whose blocks it will need anyway."""
    real_rows = spec.real_rows(0)
    try:
        own_rows = Share(rows, spec.steps.size_at(0)).rows
    except PartitionError:  # that step was taken on another mesh
        own_rows = np.arange(min(count, real_rows))
    own_rows = _real_or_first(own_rows, real_rows)[:count]
    (positions,) = spec.positions_of(np.array([0]), real_rows, own_rows)
    return spec.order.locate(positions)
