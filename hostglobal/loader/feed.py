"""The feed of a `Loader`: for each step, only the rows that this host's leaves need."""

import collections
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import PyTreeDef

from hostglobal.arrays.plan.grid import Shares
from hostglobal.arrays.plan.partitions import Axes, row_axes
from hostglobal.arrays.plan.rows import (
    check_batch_size,
    full_shares,
    host_leaf_rows,
)
from hostglobal.base.errors import PartitionError, SourceError, printable
from hostglobal.base.trees import OnHost
from hostglobal.loader.alike import check_untransformed
from hostglobal.loader.order.positions import Located
from hostglobal.loader.order.schedule import Steps
from hostglobal.loader.parts import name_part
from hostglobal.loader.read import BatchReader, Read
from hostglobal.loader.restoring import restored
from hostglobal.loader.resumption import AT_THE_START
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.state import StreamIdentity
from hostglobal.loader.workers.parallel import STEPS_AHEAD, ParallelReader
from hostglobal.stream.feed import HostBatch, Place
from hostglobal.stream.options import Options
from hostglobal.stream.padding import Padder
from hostglobal.stream.rows import Rows

logger = logging.getLogger("hostglobal")

_LOCATED_AT_ONCE = 8192  # locating costs much the same for one row as for thousands
_GOOD_WITHIN = 100  # examples, beyond those that may be skipped


class _Share:
    """The `rows` that this host reads of a batch of one size, and each leaf's `places` in those."""

    def __init__(self, rows: Rows, size: int) -> None:
        check_batch_size(size, rows.by_partition)
        host, self.size = rows.lifter.host, size
        held: dict[Axes | None, np.ndarray] = {
            shares.axes: shares.indices(host, size) for shares in rows.by_partition.values()
        }
        lifted = tuple(rows.by_partition.values())
        held[None] = host_leaf_rows(lifted, rows.lifter.grid, host, size)  # a "host" leaf
        self.rows = _union(list(held.values()))
        self.places = {axes: np.searchsorted(self.rows, each) for axes, each in held.items()}
        self.all_alike = all(len(each) == len(self.rows) for each in held.values())
        self._shares = list(rows.by_partition.values()) or [full_shares(rows.lifter.grid)]

    def readers_of(self, place: int) -> int:
        """How many hosts read one of `rows`."""
        row = int(self.rows[place])
        hosts = (x.pair_hosts[x.pair_shards == row * x.count // self.size] for x in self._shares)
        return len(_union(list(hosts)))


class _Planned(NamedTuple):
    share: _Share
    real_rows: int  # of the global batch
    stop: int  # the position after it
    length: int | None  # of the first `Pad`, under a `Budget`
    where: Located  # this host's real rows; or if it has none, one for its shapes


class RestoredPlace(Place):
    """The place in a state, with the stream that the state selects."""

    spec: StreamSpec


class LoaderFeed:
    """Its cursor is a position in `spec`, which a restore may replace."""

    knows_rows = True

    def __init__(
        self,
        spec: StreamSpec,
        read: BatchReader,
        identity: StreamIdentity,
        rows: Rows,
        options: Options,
        padder: Padder | None,
    ) -> None:
        self.spec = spec
        self._read = read
        self._identity = identity
        self._name = options.name
        self._skip_bad = options.skip_bad
        self._padder = padder
        self.parallel: ParallelReader | None = None
        self._jobs_ahead = min(STEPS_AHEAD, options.prefetch)
        self._rows = rows
        self._lifter = rows.lifter
        self._compares_parts = read.processor.transform is None  # at its first step
        self.start = self.seek(None)

    def seek(self, place: Place | None) -> Place:
        if place is None:
            self.spec = self.spec.selecting(AT_THE_START)
            place = Place(0, 0)
        elif isinstance(place, RestoredPlace):
            self.spec = place.spec
            place = Place(*place)

        total = self.spec.total
        stop = self.spec.end_from(place.cursor)
        self._position = place.cursor
        rests = ((at, part) for part, at in self.spec.stages.rests.items() if at > place.cursor)
        self._rests = sorted(rests, reverse=True)  # the next is last
        if self.parallel is not None:
            self.parallel.restart()
        self._plans = _plans(self.spec, self._rows, place.cursor, stop)
        self._ahead: collections.deque[_Planned] = collections.deque()  # the sources know of these
        if total is not None and stop is not None and stop < total:
            logger.info(
                '%s: remainder="drop" drops the last %d examples.', self._name, total - stop
            )
        return place

    def fetch(self) -> HostBatch | None:
        with self._lifter.naming_host():
            if not self._look_ahead():
                return None
            share, real_rows, stop, length, where = self._ahead.popleft()
            if self._compares_parts:
                check_untransformed(self.spec, self._read, self._position, where)
                self._compares_parts = False
            self._log_rests(stop)
            read = self._read_step(where)
            count = (
                len(share.rows) if real_rows == share.size else share.rows.searchsorted(real_rows)
            )
            lost = {row: fate for row, fate in read.lost.items() if row < count}
            seconds, found, width = read.seconds, where, length
            if read.batch is None:  # then an example of any bucket will do
                (found, read), width = self._any_good(stop - real_rows, read), None
            elif lost:
                found = where.select(np.delete(np.arange(count), list(lost)))
            batch, untyped_leaves, ragged = read.batch, read.untyped_leaves, None
            if self._padder is not None:
                name = functools.partial(self._read.name, found)
                batch, ragged = self._padder.dense(batch, lambda row: f"index {name(row)}", width)
                untyped_leaves |= ragged.untyped_leaves
            leaves, treedef = self._lifter.flatten(batch, copy=False)
        if lost or count < len(where.indices) or not share.all_alike:
            kept = np.delete(np.arange(count), list(lost))
            leaves = self._own_rows(share, leaves, treedef, kept)
            if self._padder is not None and ragged is not None and not len(kept):
                # The example that gave the shapes is in no row, so its length must not count.
                leaves = self._padder.resized(leaves, treedef, self._padder.shortest(length))
                ragged = ragged._replace(values=0)
        fates = {int(share.rows[i]): (share.readers_of(i), fate) for i, fate in lost.items()}
        return HostBatch(
            leaves,
            treedef,
            stop,
            True,
            real_rows,
            untyped_leaves,
            share.size,
            ragged,
            fates,
            seconds,
            length,
        )

    def _log_rests(self, stop: int) -> None:
        """Of the parts that give their last example before `stop`."""
        while self._rests and self._rests[-1][0] <= stop:
            position, part = self._rests.pop()
            logger.info(
                "%s: %s has reached its max_epochs, with %d examples, and rests from position %d.",
                *(self._name, printable(name_part(self.spec.parts[part].name))),
                *(self.spec.stages.caps[part], position),
            )

    def _look_ahead(self) -> bool:
        """Plans the coming steps, and tells the sources of them. False if there is none."""
        depth = max(self._read.steps_ahead, self._jobs_ahead if self.parallel else 0)
        while len(self._ahead) <= depth and (planned := next(self._plans, None)):
            if self._read.steps_ahead:
                self._read.expect(planned.where)
            self._ahead.append(planned)
        return bool(self._ahead)

    def _read_step(self, where: Located) -> Read:
        if self.parallel is not None:
            coming = [each.where for each in itertools.islice(self._ahead, self._jobs_ahead)]
            if (read := self.parallel.read(where, coming)) is not None:
                return read
            self.parallel.close()
            self.parallel = None
        return self._read(where)

    def _any_good(self, start: int, failed: Read) -> tuple[Located, Read]:
        """An example for its shapes, for a host whose own are all bad. All hosts find the same."""
        first = self.spec.resumption.position
        end = self.spec.end_from(first) if self.spec.length_at(start) else self.spec.total
        for position in range(start, start + self._skip_bad + _GOOD_WITHIN):
            wrapped = position if end is None else first + (position - first) % (end - first)
            where = self.spec.order.locate(np.array([wrapped]))
            read = self._read_step(where)
            if read.batch is not None:
                return where, read
        raise SourceError(
            f"on host {self._lifter.host}, the stream's next {self._skip_bad + _GOOD_WITHIN} "
            "examples are all bad. Mend the data or the transform. The first: "
            f"{next(iter(failed.lost.values()))}"
        )

    def _own_rows(
        self, share: _Share, leaves: list[Any], treedef: PyTreeDef, kept: np.ndarray
    ) -> list[Any]:
        """Gives each leaf its own rows, among those of the share that are `kept`."""
        names = self._lifter.grid.axis_names
        result = []
        for (path, partition), leaf in zip(self._lifter.partitions(leaves, treedef), leaves):
            on_host = isinstance(leaf, OnHost)
            places = share.places[None if on_host else row_axes(partition, names, path)]
            real = np.flatnonzero(np.isin(kept, places))
            if not on_host:
                result.append(leaf[real])
            elif isinstance(leaf.value, list):
                result.append(OnHost([leaf.value[i] for i in real]))
            else:
                result.append(OnHost(leaf.value[real]))
        return result

    def settings(self, place: Place) -> dict[str, Any]:
        return self._identity.settings(self.spec) | {
            "batch_size schedule": list(self.spec.steps.sizes.items()),
            "position to start at": place.cursor,
            "end, as epochs sets it": self.spec.total,
        }

    def save(self, place: Place) -> dict[str, Any]:
        return self._identity.state_at(self.spec, place.cursor)

    def load(self, state: Any) -> RestoredPlace:
        # A step may be under way, so the stream is replaced only by `seek`.
        position, spec = restored(state, self.spec, self._identity)
        place = RestoredPlace(position, spec.steps.step_at(position))
        place.spec = spec
        return place

    def state_file(self) -> tuple[str, int]:
        return "loader.json", self._lifter.grid.hosts[0]


def check_sizes(steps: Steps, shares: Mapping[str, Shares]) -> None:
    """Early ones need not divide, since they may be the history of a run on fewer devices."""
    unit = math.lcm(*(each.count for each in shares.values()))
    for size in itertools.dropwhile(lambda size: size % unit, steps.sizes.values()):
        check_batch_size(size, shares)
    check_batch_size(list(steps.sizes.values())[-1], shares)


def share_of_rows(spec: StreamSpec, rows: Rows) -> float:
    """How much of each batch this host reads, at the run's last batch size."""
    size = list(spec.steps.sizes.values())[-1]
    return len(_Share(rows, size).rows) / size


def first_rows(spec: StreamSpec, rows: Rows, count: int) -> Located:
    """Up to `count` rows of step 0. They are this host's own, whose blocks it will need anyway."""
    real_rows = spec.real_rows(0)
    try:
        own = _Share(rows, spec.steps.size_at(0)).rows
    except PartitionError:  # that step was taken on another mesh
        own = np.arange(min(count, real_rows))
    own = own[own < real_rows][:count]
    if not len(own):
        own = np.zeros(1, np.int64)
    return spec.order.locate(spec.order.positions_of(np.array([0]), real_rows, own)[0])


def _plans(spec: StreamSpec, rows: Rows, start: int, stop: int | None) -> Iterator[_Planned]:
    """Each step from the position `start` on."""
    order, share_of = spec.order, functools.lru_cache(64)(functools.partial(_Share, rows))
    while stop is None or start < stop:
        share = share_of(size := spec.steps.size_at(start))
        real_rows, length = spec.real_rows(start), spec.length_at(start)
        own = share.rows[share.rows < real_rows]
        own = own if len(own) else np.zeros(1, np.int64)
        bounds = [_LOCATED_AT_ONCE // len(own), order.most_steps(size)]
        if stop is not None:
            bounds.append((stop - start) // size)
        if (change := spec.steps.next_change(start)) is not None:
            bounds.append(-((start - change) // size))
        starts = start + size * np.arange(max(1, min(bounds)))
        located = order.locate(order.positions_of(starts, real_rows, own).ravel())
        for i in range(len(starts)):
            start += real_rows
            where = located.select(slice(i * len(own), (i + 1) * len(own)))
            yield _Planned(share, real_rows, start, length, where)


def _union(rows: list[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate(rows))
