"""Decoded blocks, in memory. All sources share one limit, and the least used blocks go first."""

import collections
import dataclasses
import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from hostglobal.base import settings
from hostglobal.base.errors import printable, size_of
from hostglobal.base.grouping import rows_by_value
from hostglobal.io.storage import background

logger = logging.getLogger("hostglobal")

STEPS_AHEAD = 64  # a block is large, and only memory limits how early it may come
KEPT_SHARE = 0.75  # the rest is for the raw bytes and the copies of the blocks being decoded
_TOLERATED_RELOADS = 4

Load = Callable[[int], tuple[Any, int]]  # from a block's number, to it and the bytes that it takes


@dataclasses.dataclass
class _Account:
    """Of one block."""

    size: int  # an estimate, until it is loaded
    is_wanted: bool = False  # rather than only expected


class BlockCache:
    """The blocks of one source, none of them empty. They are freed with it.

    Args:
      name: What warnings call the source.
      rows: The examples in each block.
      sizes: The bytes of each in memory, as far as that is known ahead.
    """

    def __init__(self, name: str, rows: Sequence[int], sizes: Sequence[int], load: Load) -> None:
        self.name, self.load = name, load
        self.rows, self.sizes = np.asarray(rows, np.int64), np.asarray(sizes, np.int64)
        self.starts = np.cumsum(self.rows) - self.rows
        self.spare = 0  # how many bytes may be loaded ahead of need
        self.held: dict[int, Future[Any]] = {}
        self._was_loaded = np.zeros(len(rows), bool)
        self._reloads = self._reloaded_rows = self._used_rows = 0
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"held": {}, "_was_loaded": np.zeros_like(self._was_loaded)}

    def expect(self, indices: np.ndarray) -> None:
        for block in np.unique(self.starts.searchsorted(indices, side="right") - 1).tolist():
            memory.expect(self, block)

    def pick(self, indices: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """Each block that has some of `indices`, with their places there and their rows in it."""
        groups = rows_by_value(self.starts.searchsorted(indices, side="right") - 1)
        self._used_rows += len(indices)
        coming: collections.deque[Future[Any]] = collections.deque()
        asked = ahead = 0
        for i, (block, places) in enumerate(groups):
            while asked < len(groups) and (
                asked == i or ahead + self.sizes[groups[asked][0]] <= self.spare
            ):
                coming.append(memory.get(self, groups[asked][0]))
                ahead, asked = ahead + self.sizes[groups[asked][0]], asked + 1
            ahead -= self.sizes[block]
            yield coming.popleft().result(), places, indices[places] - self.starts[block]

    def items(self, indices: np.ndarray) -> list[Any]:
        """For blocks that are lists of what cannot be written to."""
        found: list[Any] = [None] * len(indices)
        for block, places, rows in self.pick(indices):
            for place, row in zip(places.tolist(), rows.tolist()):
                found[place] = block[row]
        return found

    def count_load(self, block: int) -> None:
        """Loading a block in each epoch is in order. Loading it for a few rows each time is not."""
        if self._was_loaded[block]:
            self._reloads += 1
            self._reloaded_rows += int(self.rows[block])
        self._was_loaded[block] = True
        if self._reloads > _TOLERATED_RELOADS and self._reloaded_rows > 2 * self._used_rows:
            memory.wasted_loads += 1
            if not self._has_warned:
                self._has_warned = True
                logger.warning("%s: %s.", printable(self.name), refetching_advice())


class BlockSet:
    """Some blocks of one source or of several, as a view draws on them."""

    def __init__(self, parts: Mapping[BlockCache, np.ndarray]) -> None:
        self.parts = parts
        self.sizes = np.concatenate([cache.sizes[numbers] for cache, numbers in parts.items()])

    @classmethod
    def of(cls, several: Iterable["BlockCache | BlockSet"]) -> "BlockSet":
        """A block that several of them draw on counts once."""
        parts: dict[BlockCache, np.ndarray] = {}
        for each in several:
            own = each.parts if isinstance(each, BlockSet) else {each: np.arange(len(each.sizes))}
            parts |= {cache: np.union1d(parts.get(cache, x), x) for cache, x in own.items()}
        return cls(parts)

    def only(self, places: np.ndarray) -> "BlockSet":
        """Those at these places among its `sizes`, as far as those are known to be in order."""
        if len(self.parts) > 1:
            return self
        return BlockSet({cache: numbers[places] for cache, numbers in self.parts.items()})


def refetching_advice() -> str:
    return (
        "blocks are fetched again and again, since those in use do not fit in "
        f"{size_of(settings.memory())}. Raise {settings.name_of('memory')}, which all loaders of a "
        "process share; or give the source itself, and no wrapper of it, to a loader with "
        "shuffle=hg.Blocks(lanes)"
    )


_Key = tuple[weakref.ref[BlockCache], int]


class _Memory:
    """The account of all sources' blocks. It refers to them weakly, and so keeps none alive."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._blocks: collections.OrderedDict[_Key, _Account] = collections.OrderedDict()
        self._bytes = self._loading_bytes = self.wasted_loads = 0
        self._has_dead = False

    def get(self, owner: BlockCache, number: int) -> "Future[Any]":
        """A block, which is loaded in the background unless it is here or on its way."""
        with self._changed:
            future = self._find(owner, number) or self._start(owner, number)
            self._blocks[weakref.ref(owner), number].is_wanted = True
            return future

    def expect(self, owner: BlockCache, number: int) -> None:
        """Starts on a block ahead of need, unless more than its owner's `spare` would lie ahead."""
        with self._changed:
            if self._find(owner, number):
                return
            ahead, passed = int(owner.sizes[number]), 0
            for account in reversed(self._blocks.values()):
                ahead += 0 if account.is_wanted else account.size
                # What a stream that has ended or moved left ahead has sunk below the rest by now.
                if (passed := passed + 1) == 4096 or ahead > owner.spare:
                    break
            if ahead <= owner.spare:
                self._start(owner, number)

    def _find(self, owner: BlockCache, number: int) -> "Future[Any] | None":
        if (key := (weakref.ref(owner), number)) not in self._blocks:
            return None
        self._blocks.move_to_end(key)
        return owner.held[number]

    def _start(self, owner: BlockCache, number: int) -> "Future[Any]":
        future = owner.held[number] = Future[Any]()
        size = int(owner.sizes[number])
        self._blocks[weakref.ref(owner, self._note_death), number] = _Account(size)
        self._bytes += size
        self._trim()
        job = background.submit(functools.partial(self._load, owner, number, future))
        job.add_done_callback(lambda done: done.cancelled() and future.cancel())
        return future

    def _note_death(self, _: object) -> None:
        self._has_dead = True  # this may run at any line, and so takes no lock

    def _trim(self) -> None:
        if self._has_dead:
            self._has_dead = False
            for key in [key for key in self._blocks if key[0]() is None]:
                self._drop(key)
        most = settings.memory() * KEPT_SHARE
        while self._bytes > most and len(self._blocks) > 1:
            self._drop(next(iter(self._blocks)))

    def _drop(self, key: _Key) -> None:
        self._bytes -= self._blocks.pop(key).size
        if (owner := key[0]()) is not None:
            del owner.held[key[1]]

    def _load(self, owner: BlockCache, number: int, future: "Future[Any]") -> None:
        room, working = settings.memory() * (1 - KEPT_SHARE), 2 * int(owner.sizes[number])
        with self._changed:
            self._changed.wait_for(
                lambda: not self._loading_bytes or self._loading_bytes + working <= room
            )
            self._loading_bytes += working
        value, size, failure = None, 0, None
        try:
            value, size = owner.load(number)
            owner.count_load(number)
        except BaseException as error:
            failure = error
        with self._changed:
            self._loading_bytes -= working
            key = weakref.ref(owner), number
            if key in self._blocks and owner.held[number] is future:
                self._bytes += size - self._blocks[key].size
                self._blocks[key].size = size
                if failure is not None:  # so that a restore tries again
                    self._drop(key)
                self._trim()
            self._changed.notify_all()
        future.set_result(value) if failure is None else future.set_exception(failure)


memory = _Memory()
os.register_at_fork(after_in_child=lambda: _Memory.__init__(memory))
