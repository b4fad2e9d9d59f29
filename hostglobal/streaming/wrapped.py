"""The feed of a `GlobalIterator`: the user's iterator, and its state."""

import copy
from collections.abc import Iterable
from typing import Any

from hostglobal.arrays.lifter import Lifter
from hostglobal.errors import PartitionError, StateError
from hostglobal.plan.rows import HostShard, row_shares
from hostglobal.streaming.feed import HostBatch, Place, check_state, count_in

STATE_VERSION = 1


class WrappedFeed:
    """Its cursor is the iterator's own state, or None if it has none."""

    knows_rows = False

    def __init__(self, host_batches: Iterable[Any], lifter: Lifter) -> None:
        self._lifter = lifter
        self._batches: Any = iter(host_batches)
        self._type = type(self._batches).__name__
        self._has_state = all(hasattr(self._batches, m) for m in ("get_state", "set_state"))
        self.start = Place(self._cursor(self._batches), 0)

    def _cursor(self, batches: Any) -> Any:
        return copy.deepcopy(batches.get_state()) if self._has_state else None

    def fetch(self) -> HostBatch | None:
        batches = self._batches
        try:
            batch = next(batches)
        except StopIteration:
            return None
        cursor = self._cursor(batches)
        with self._lifter.naming_host():
            return HostBatch(*self._lifter.flatten(batch, copy=True), cursor)

    def seek(self, place: Place) -> None:
        self._batches.set_state(copy.deepcopy(place.cursor))

    def close(self) -> None:
        self._batches = None  # Grain stops its workers once nothing refers to the iterator

    def settings(self, place: Place) -> dict[str, Any]:
        return {"step to start at": place.step}

    def save(self, place: Place) -> dict[str, Any]:
        self._require_state()
        index, count = self._shard()
        return {
            "version": STATE_VERSION,
            "shard_index": index,
            "shard_count": count,
            "step": place.step,
            "iterator": copy.deepcopy(place.cursor),
        }

    def load(self, state: Any) -> Place:
        keys = ("shard_index", "shard_count", "step", "iterator")
        check_state(state, keys, STATE_VERSION, "GlobalIterator")
        saved, own = (count_in(state, "shard_index"), count_in(state, "shard_count")), self._shard()
        if saved != own:
            raise StateError(
                f"this state is from shard {saved[0]} of {saved[1]}, but host {self._lifter.host} "
                f"reads shard {own[0]} of {own[1]}. Restore each host's own state on the same "
                "topology, or use hg.Loader, whose state restores on any."
            )
        return Place(copy.deepcopy(state["iterator"]), count_in(state, "step"))

    def check_restorable(self) -> None:
        self._require_state()
        if self._batches is None:
            raise StateError("this iterator is closed. Make a new one, and restore that.")

    def _require_state(self) -> None:
        if not self._has_state:
            raise StateError(
                f"the wrapped {self._type} has no get_state and set_state. Wrap an iterator that "
                "has them, such as Grain's, or use hg.Loader."
            )

    def _shard(self) -> tuple[int, int]:
        rule, grid, host = self._lifter.rule, self._lifter.grid, self._lifter.host
        try:
            shard = HostShard(rule, grid, host)
            if self._lifter.holds != "blocks":
                # States of version 1 say 0 of 1 where nothing is lifted.
                return (shard.index, shard.count) if row_shares(rule, grid) else (0, 1)
        except PartitionError:
            pass
        return grid.hosts.index(host), len(grid.hosts)  # no index describes the host's part
