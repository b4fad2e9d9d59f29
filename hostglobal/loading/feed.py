"""The feed of a `Loader`: for each step, only the rows that this host's leaves need."""

import collections
import logging
from typing import Any

import numpy as np
from jax.tree_util import PyTreeDef

from hostglobal.errors import StateError
from hostglobal.loading.read import Reader
from hostglobal.loading.state import Identity
from hostglobal.order.positions import Located, Order
from hostglobal.plan.partitions import Axes, row_axes
from hostglobal.plan.rows import all_split
from hostglobal.plan.trees import OnHost
from hostglobal.streaming.feed import HostBatch, Place
from hostglobal.streaming.options import Options
from hostglobal.streaming.remainder import Rows

logger = logging.getLogger("hostglobal")

_LOCATED_AT_ONCE = 8192  # locating costs much the same for one row as for thousands


class LoaderFeed:
    """Its cursor is a position. `total` is where the stream ends, or None."""

    knows_rows = True

    def __init__(
        self,
        order: Order,
        read: Reader,
        identity: Identity,
        total: int | None,
        rows: Rows,
        options: Options,
    ) -> None:
        assert options.batch_size is not None
        self._order = order
        self._read = read
        self._identity = identity
        self._total = total
        self._options = options
        self._lifter = lifter = rows.lifter
        self.batch_size = size = options.batch_size
        held: dict[Axes | None, np.ndarray] = {
            shares.axes: shares.indices(lifter.host, size) for shares in rows.by_partition.values()
        }
        # A "host" leaf (None) has the rows of the row-split leaves, or else of any that is lifted.
        follows = [each for axes, each in held.items() if axes] or list(held.values())
        held[None] = _union(follows or [all_split(lifter.grid).indices(lifter.host, size)])
        self._rows = _union(list(held.values()))
        self._places = {axes: np.searchsorted(self._rows, each) for axes, each in held.items()}
        self._all_alike = all(len(each) == len(self._rows) for each in held.values())
        self.share = len(self._rows) / size  # of each batch, that this host reads
        self._has_compared_parts = False
        self.start = self.seek(None)

    def end_from(self, position: int) -> int | None:
        if self._total is None or self._options.remainder != "drop":
            return self._total
        return self._total - (self._total - position) % self.batch_size

    def seek(self, place: Place | None) -> Place:
        place = place or Place(0, 0)
        self._position, self._stop = place.cursor, self.end_from(place.cursor)
        self._ahead: collections.deque[Located] = collections.deque()  # of the next steps
        self._expected = 0  # how many of them the sources have been told of
        if self._total is not None and self._stop is not None and self._stop < self._total:
            name, dropped = self._options.name, self._total - self._stop
            logger.info('%s: remainder="drop" drops the last %d examples.', name, dropped)
        return place

    def fetch(self) -> HostBatch | None:
        start, size = self._position, self.batch_size
        real_rows = size if self._stop is None else min(size, self._stop - start)
        if real_rows <= 0:
            return None
        count = len(self._rows) if real_rows == size else int(self._rows.searchsorted(real_rows))
        where = self._next_located()
        self._position += real_rows
        with self._lifter.naming_host():
            if not self._has_compared_parts:
                self._read.check_parts_are_alike(where)
                self._has_compared_parts = True
            batch, loose = self._read(where)
            leaves, treedef = self._lifter.flatten(batch, copy=False)
        if count < len(where.indices) or not self._all_alike:
            leaves = self._own_rows(leaves, treedef, count)
        return HostBatch(leaves, treedef, self._position, True, real_rows, loose)

    def _next_located(self) -> Located:
        ahead, steps = self._ahead, self._read.steps_ahead
        while len(ahead) <= steps and (
            more := self._locate(self._position + len(ahead) * self.batch_size)
        ):
            ahead += more
        while self._expected < min(len(ahead), steps + bool(steps)):
            self._read.expect(ahead[self._expected])
            self._expected += 1
        self._expected = max(0, self._expected - 1)
        return ahead.popleft()

    def _locate(self, start: int) -> list[Located]:
        """This host's real rows of some steps from `start` on."""
        size, rows = self.batch_size, self._rows
        left = _LOCATED_AT_ONCE * size if self._stop is None else self._stop - start
        if left <= 0:
            return []
        if left < size:
            size, rows = left, rows[rows < left]
        if not len(rows):  # none is this host's, but it needs the shapes of one
            rows = np.zeros(1, np.int64)
        steps = max(
            1, min(_LOCATED_AT_ONCE // len(rows), left // size, self._order.most_steps(size))
        )
        positions = self._order.positions_of(start + size * np.arange(steps), size, rows)
        located = self._order.locate(positions.ravel())
        return [located.select(slice(i * len(rows), (i + 1) * len(rows))) for i in range(steps)]

    def _own_rows(self, leaves: list[Any], treedef: PyTreeDef, count: int) -> list[Any]:
        """Gives each leaf its own rows, among the `count` that are real."""
        names = self._lifter.grid.axis_names
        result = []
        for (path, partition), leaf in zip(self._lifter.partitions(leaves, treedef), leaves):
            on_host = isinstance(leaf, OnHost)
            places = self._places[None if on_host else row_axes(partition, names, path)]
            real = places[places < count]
            if not on_host:
                result.append(leaf[real])
            elif isinstance(leaf.value, list):
                result.append(OnHost([leaf.value[i] for i in real]))
            else:
                result.append(OnHost(leaf.value[real]))
        return result

    def settings(self, place: Place) -> dict[str, Any]:
        where = {"position to start at": place.cursor, "end, as epochs sets it": self._total}
        return self._identity.settings() | where

    def save(self, place: Place) -> dict[str, Any]:
        return self._identity.state_at(place.cursor)

    def load(self, state: Any) -> Place:
        position = self._identity.position_in(state)
        if self._total is not None and position > self._total:
            raise StateError(
                f"this state is at position {position}, but the stream ends at {self._total}. "
                "Raise epochs."
            )
        if problem := self.remainder_problem(position):
            raise StateError(problem)
        return Place(position, position // self.batch_size)

    def state_file(self) -> tuple[str, int]:
        return "loader.json", self._lifter.grid.hosts[0]

    def remainder_problem(self, position: int) -> str | None:
        if self._total is None or self._options.remainder != "error":
            return None
        left = (self._total - position) % self.batch_size
        if not left:
            return None
        return (
            f"{self._total - position} examples leave {left} over in batches of "
            f'{self.batch_size}. Set remainder to "drop" to lose them, or to "pad" to keep them '
            "(in code, together with with_valid=True)."
        )


def _union(rows: list[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate(rows))
