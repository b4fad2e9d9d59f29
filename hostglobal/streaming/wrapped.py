"""The feed of a `GlobalIterator`: the user's iterable, and its state.

Version 2 of the state adds `encoding`, for a wrapped state that is bytes, and tells shards apart
even if no leaf is lifted. A state that needs neither is still written as version 1.
"""

import base64
import binascii
import copy
from collections.abc import Iterable
from typing import Any

from hostglobal.arrays import buffers
from hostglobal.arrays.lifter import Lifter
from hostglobal.errors import PartitionError, StateError
from hostglobal.plan.rows import HostShard, first_replica, row_shares
from hostglobal.streaming.cursors import Cursor, Iteration, iterate
from hostglobal.streaming.feed import HostBatch, Place, check_state, count_in
from hostglobal.streaming.ragged import Padder

STATE_VERSION = 2


class WrappedFeed:
    """Its cursor is the iterable's own state, or None if it has none."""

    knows_rows = False

    def __init__(self, host_batches: Iterable[Any], lifter: Lifter, padder: Padder | None) -> None:
        self._lifter, self._padder = lifter, padder
        self._lifts_nothing = not row_shares(lifter.rule, lifter.grid)
        self._iteration: Iteration | None = iterate(host_batches)
        self._type = type(host_batches).__name__
        self._has_state = self._iteration.has_state
        self.start = Place(Cursor.START, 0)

    @property
    def iteration(self) -> Iteration:
        if self._iteration is None:
            raise StateError("this iterator is closed. Make a new one.")
        return self._iteration

    def fetch(self) -> HostBatch | None:
        iteration = self.iteration
        try:
            batch = iteration.next()
        except StopIteration:
            return None
        cursor = iteration.cursor()
        with self._lifter.naming_host():
            if self._padder is None:
                return HostBatch(*self._lifter.flatten(batch, copy=True), cursor)
            batch, ragged = self._padder.dense(batch)
            leaves, treedef = self._lifter.flatten(batch, copy=True)
        # It may be lifted again once hosts agree, and by then the iterable has moved on.
        new = self._padder.fills(treedef)
        leaves = [x if i in new else buffers.copied(x) for i, x in enumerate(leaves)]
        return HostBatch(leaves, treedef, cursor, True, ragged=ragged)

    def seek(self, place: Place | None) -> Place:
        if place is None:
            self.iteration.rewind()
            return self.start
        self.iteration.seek(self._cursor_at(place))
        return place

    def _cursor_at(self, place: Place) -> Any:
        if place.cursor is not Cursor.START:
            return place.cursor
        return self._last_start if self._iteration is None else self._iteration.start()

    def close(self) -> None:
        if self._iteration is not None:
            self._last_start = self._iteration.known_start()
        self._iteration = None  # Grain stops its workers once nothing refers to the iterator

    def settings(self, place: Place) -> dict[str, Any]:
        return {"step to start at": place.step}

    def save(self, place: Place) -> dict[str, Any]:
        self._require_state()
        index, count, _ = self._shard()
        state = {"version": 1, "shard_index": index, "shard_count": count, "step": place.step}
        if isinstance(cursor := self._cursor_at(place), bytes):
            text = base64.b64encode(cursor).decode()
            return state | {"version": 2, "iterator": text, "encoding": "base64"}
        return state | {"version": 1 + self._lifts_nothing, "iterator": copy.deepcopy(cursor)}

    def load(self, state: Any) -> Place:
        keys = ("shard_index", "shard_count", "step", "iterator")
        version = check_state(state, keys, STATE_VERSION, "GlobalIterator")
        saved = count_in(state, "shard_index"), count_in(state, "shard_count")
        own = self._shard()[:2]
        if saved != own and not (version == 1 and self._lifts_nothing and saved == (0, 1)):
            raise StateError(
                f"this state is from shard {saved[0]} of {saved[1]}, but host {self._lifter.host} "
                f"reads shard {own[0]} of {own[1]}. Restore each host's own state on the same "
                "topology, or use hg.Loader, whose state restores on any."
            )
        cursor = copy.deepcopy(state["iterator"])
        if state.get("encoding") == "base64":
            try:
                cursor = base64.b64decode(cursor, validate=True)
            except (binascii.Error, TypeError):
                raise StateError("this state is damaged. Pass what get_state gave.") from None
        return Place(cursor, count_in(state, "step"))

    def state_file(self) -> tuple[str, int]:
        index, count, writer = self._shard()
        return f"shard-{index:05}-of-{count:05}.json", writer

    def check_restorable(self) -> None:
        self._require_state()
        if self._iteration is None:
            raise StateError("this iterator is closed. Make a new one, and restore that.")

    def _require_state(self) -> None:
        if not self._has_state:
            raise StateError(
                f"the wrapped {self._type} has no get_state and set_state, nor state_dict and "
                "load_state_dict. Wrap a dataset or loader that has them, such as Grain's, Hugging "
                "Face's or torchdata's, and not a generator over it; or use hg.Loader."
            )

    def _shard(self) -> tuple[int, int, int]:
        """Its index, their count, and the first host that reads it."""
        grid, host = self._lifter.grid, self._lifter.host
        try:
            shard = HostShard(self._lifter.rule, grid, host)
            if self._lifter.holds != "blocks":
                return shard.index, shard.count, first_replica(shard)
        except PartitionError:
            pass
        return grid.hosts.index(host), len(grid.hosts), host  # no index describes the host's part
