"""Decoded blocks, in memory. All sources share one limit, and the least used blocks go first.

Each source has a `BlockCache`, which holds its blocks and knows how to load one. The process has
one `memory`, which keeps the account of all of them: it starts each load on a background thread,
and drops blocks to stay within the limit. A `BlockSet` only names blocks, so that a loader can add
up what a view will need.
"""

import collections
import dataclasses
import functools
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.base import settings
from hostglobal.base.errors import printable, size_of
from hostglobal.base.grouping import rows_by_value
from hostglobal.io.cache.traffic import BlockTraffic
from hostglobal.io.storage import background, spool
from hostglobal.io.storage.files import metering

logger = logging.getLogger("hostglobal")

STEPS_AHEAD = 64  # a block is large, and only memory limits how early it may come
KEPT_SHARE = 0.75  # the rest is for the raw bytes and the copies of the blocks being decoded
_TOLERATED_RELOADS = 4
_MOST_TIMES_SPARED = 4
_LATEST_BLOCKS = 4096  # among which those that lie ahead of need are counted

Load = Callable[[int], tuple[Any, int]]  # from a block's number, to it and the bytes that it takes

# A block, the places of its examples among those that were asked for, and their rows in it.
Picked = tuple[Any, np.ndarray, np.ndarray]


class BlockCache:
    """The blocks of one source, none of them empty. They are freed with it.

    Args:
      name: What warnings call the source.
      rows: The examples in each block.
      sizes: The bytes of each in memory, as far as that is known ahead.
      load: Loads one block. Several threads may call it at once.
    """

    def __init__(self, name: str, rows: ArrayLike, sizes: ArrayLike, load: Load) -> None:
        self.name = name
        self.load = load
        self.rows = np.asarray(rows, np.int64)
        self.sizes = np.asarray(sizes, np.int64)
        self.starts = np.cumsum(self.rows) - self.rows
        self.spare = 0  # how many bytes may be loaded ahead of need
        self.held: dict[int, Future[Any]] = {}  # by number; only `memory` changes it
        self.traffic = BlockTraffic()

        # These show whether blocks are loaded again and again for a few rows.
        self._was_loaded = np.zeros(len(self.rows), bool)
        self._reloads = 0
        self._reloaded_rows = 0
        self._used_rows = 0
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with no blocks."""
        was_loaded = np.zeros_like(self._was_loaded)
        return vars(self) | {"held": {}, "traffic": BlockTraffic(), "_was_loaded": was_loaded}

    def load_together(self, numbers: Sequence[int]) -> list[tuple[Any, int]]:
        """As `load` for each of some blocks. A subclass may have a quicker way."""
        return [self.load(number) for number in numbers]

    def numbers_of(self, indices: np.ndarray) -> np.ndarray:
        """The number of the block that has each of these examples."""
        return self.starts.searchsorted(indices, side="right") - 1

    def prefetch(self, indices: np.ndarray) -> None:
        """Starts loading the blocks of examples that a later step will want, if there is room."""
        numbers = np.unique(self.numbers_of(indices)).tolist()
        self.traffic.count_expected(numbers)
        for number in numbers:
            memory.prefetch(self, number)

    def pick(self, indices: np.ndarray) -> Iterator[Picked]:
        """Each block that has some of `indices`, with their places there and their rows in it."""
        wanted = rows_by_value(self.numbers_of(indices))
        self._used_rows += len(indices)

        # Later blocks load while the caller works on earlier ones, as far as `spare` allows.
        coming: collections.deque[Future[Any]] = collections.deque()
        coming_bytes = 0
        asked = 0
        for number, places in wanted:
            while asked < len(wanted):
                next_number = wanted[asked][0]
                if coming and coming_bytes + self.sizes[next_number] > self.spare:
                    break
                coming.append(memory.get(self, next_number))
                coming_bytes += self.sizes[next_number]
                asked += 1
            coming_bytes -= self.sizes[number]
            yield coming.popleft().result(), places, indices[places] - self.starts[number]
        self.traffic.count_use(wanted)

    def items(self, indices: np.ndarray) -> list[Any]:
        """The items at these indices, if each block is a list. They are shared, and not copied."""
        items: list[Any] = [None] * len(indices)
        for block, places, rows in self.pick(indices):
            for place, row in zip(places.tolist(), rows.tolist()):
                items[place] = block[row]
        return items

    def only(self, numbers: np.ndarray) -> "BlockSet":
        """The set of its blocks with these numbers, which ascend."""
        return BlockSet({self: numbers})

    def count_load(self, number: int, nbytes: int) -> None:
        """Notes that loading a block has read `nbytes`, and warns once if loads are being wasted.

        Loading a block in each epoch is in order. Loading it for a few rows each time is not.
        """
        self.traffic.count_load(number, int(self.rows[number]), nbytes)
        if self._was_loaded[number]:
            self._reloads += 1
            self._reloaded_rows += int(self.rows[number])
        self._was_loaded[number] = True

        if self._reloads > _TOLERATED_RELOADS and self._reloaded_rows > 2 * self._used_rows:
            memory.wasted_loads += 1
            if not self._has_warned:
                self._has_warned = True
                logger.warning("%s: %s.", printable(self.name), refetching_advice())


class BlockSet:
    """Some blocks of one source or of several, as a view draws on them.

    Attributes:
      parts: For each source's cache, the numbers of its blocks that are in the set, ascending.
      sizes: Those of all the blocks, one part after another.
    """

    def __init__(self, parts: Mapping[BlockCache, np.ndarray]) -> None:
        self.parts = parts
        self.sizes = np.concatenate([cache.sizes[numbers] for cache, numbers in parts.items()])

    @classmethod
    def of(cls, members: Iterable["BlockCache | BlockSet"]) -> "BlockSet":
        """All the blocks of some caches or sets. One that several of them have counts once."""
        pieces: dict[BlockCache, list[np.ndarray]] = collections.defaultdict(list)
        for member in dict.fromkeys(members):
            if isinstance(member, BlockCache):
                pieces[member].append(np.arange(len(member.sizes)))
            else:
                for cache, numbers in member.parts.items():
                    pieces[cache].append(numbers)
        return cls({cache: _union(arrays) for cache, arrays in pieces.items()})

    def only(self, places: np.ndarray) -> "BlockSet":
        """The blocks at these places among its `sizes`.

        Of several sources it keeps all, since a view may have their blocks in another order.
        """
        if len(self.parts) > 1:
            return self
        return BlockSet({cache: numbers[places] for cache, numbers in self.parts.items()})


def _union(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The numbers that are in any of some ascending arrays."""
    if len(arrays) == 1:
        return arrays[0]
    return np.unique(np.concatenate(arrays))


def refetching_advice() -> str:
    return (
        "blocks are fetched again and again, since those in use do not fit in "
        f"{size_of(settings.memory())}. Raise {settings.name_of('memory')}, which all loaders of a "
        "process share; or give the source itself, and no wrapper of it, to a loader with "
        "shuffle=hg.Blocks(lanes)"
    )


@dataclasses.dataclass
class _Account:
    """What `memory` knows of one block."""

    size: int  # an estimate, until it is loaded
    is_wanted: bool = False  # rather than only expected
    times_spared: int = 0  # when it was only expected, and the least recently used


_Key = tuple[weakref.ref[BlockCache], int]  # a block's owner, and its number there


class _Memory:
    """The account of all sources' blocks. It refers to them weakly, and so keeps none alive."""

    def __init__(self) -> None:
        self.wasted_loads = 0
        self._changed = threading.Condition()  # guards all below, and each owner's `held`
        self._accounts = collections.OrderedDict[_Key, _Account]()  # the least recently used first
        self._bytes = 0  # of the blocks that are held or on their way
        self._loading_bytes = 0  # that the loads under way need for their work
        self._has_dead_owners = False

    def get(self, owner: BlockCache, number: int) -> "Future[Any]":
        """A block, which is loaded in the background unless it is here or on its way."""
        return self.get_together(owner, [number])[0]

    def get_together(self, owner: BlockCache, numbers: Sequence[int]) -> "list[Future[Any]]":
        """As `get` for each of some blocks, but those that it lacks are loaded by one job."""
        with self._changed:
            futures = []
            to_load = {}
            for number in numbers:
                future = self._find(owner, number)
                if future is None:
                    future = self._make_room(owner, number)
                    to_load[number] = future
                self._accounts[weakref.ref(owner), number].is_wanted = True
                futures.append(future)
            if to_load:
                self._start(owner, to_load)
            return futures

    def prefetch(self, owner: BlockCache, number: int) -> None:
        """Starts on a block ahead of need, unless more than its owner's `spare` would lie ahead."""
        with self._changed:
            if self._find(owner, number) is not None:
                return

            # What a stream that has ended or moved left ahead has sunk below the latest by now.
            bytes_ahead = int(owner.sizes[number])
            for account in itertools.islice(reversed(self._accounts.values()), _LATEST_BLOCKS):
                if not account.is_wanted:
                    bytes_ahead += account.size
                if bytes_ahead > owner.spare:
                    break
            if bytes_ahead <= owner.spare:
                self._start(owner, {number: self._make_room(owner, number)})

    def _find(self, owner: BlockCache, number: int) -> "Future[Any] | None":
        """A block that is here or on its way, which then counts as just used."""
        key = (weakref.ref(owner), number)
        if key not in self._accounts:
            return None
        self._accounts.move_to_end(key)
        return owner.held[number]

    def _make_room(self, owner: BlockCache, number: int) -> "Future[Any]":
        """Enters a block that is about to be loaded, and drops others if it does not fit."""
        future: Future[Any] = Future()
        size = int(owner.sizes[number])
        owner.held[number] = future
        self._accounts[weakref.ref(owner, self._note_death), number] = _Account(size)
        self._bytes += size
        self._trim()
        return future

    def _start(self, owner: BlockCache, futures: "Mapping[int, Future[Any]]") -> None:
        """Has some blocks loaded in the background. `futures` are theirs, by their numbers."""
        load = functools.partial(self._load, owner, futures)
        job = background.submit(spool.for_another_thread(load))

        # A process that is exiting cancels its jobs, and then nobody may wait for these blocks.
        for future in futures.values():
            job.add_done_callback(functools.partial(_pass_on_cancelling, future))

    def _note_death(self, _: object) -> None:
        self._has_dead_owners = True  # this may run at any line, and so takes no lock

    def _trim(self) -> None:
        """Forgets the blocks of sources that are gone, and drops others until the rest fit."""
        if self._has_dead_owners:
            self._has_dead_owners = False
            dead = [(owner, number) for owner, number in self._accounts if owner() is None]
            for key in dead:
                self._drop(key)

        most = settings.memory() * KEPT_SHARE
        while self._bytes > most and len(self._accounts) > 1:
            key, account = next(iter(self._accounts.items()))
            # Where each block lasts only a few steps, one that waits for its turn grows older than
            # some that are finished with. It is not spared for ever, as its turn may never come.
            if account.is_wanted or account.times_spared == _MOST_TIMES_SPARED:
                self._drop(key)
            else:
                account.times_spared += 1
                self._accounts.move_to_end(key)

    def _drop(self, key: _Key) -> None:
        self._bytes -= self._accounts.pop(key).size
        weak_owner, number = key
        owner = weak_owner()
        if owner is not None:
            del owner.held[number]

    def _load(self, owner: BlockCache, futures: "Mapping[int, Future[Any]]") -> None:
        """Loads blocks, on a background thread, and gives each or the error to its future."""
        numbers = list(futures)
        working_bytes = 2 * int(owner.sizes[numbers].sum())  # their raw bytes, and a copy
        self._wait_for_room(working_bytes)

        loaded: list[tuple[Any, int]] = [(None, 0)] * len(numbers)
        failure = None
        try:
            with metering() as meter:
                loaded = owner.load_together(numbers)
            for number in numbers:
                owner.count_load(number, meter.nbytes // len(numbers))
        except BaseException as error:
            failure = error

        with self._changed:
            self._loading_bytes -= working_bytes
            for number, (_, size) in zip(numbers, loaded):
                # While it loaded, it may have been dropped, and even been started again.
                if owner.held.get(number) is futures[number]:
                    self._settle((weakref.ref(owner), number), size, has_failed=failure is not None)
            self._changed.notify_all()

        for future, (block, _) in zip(futures.values(), loaded):
            if failure is None:
                future.set_result(block)
            else:
                future.set_exception(failure)

    def _wait_for_room(self, working_bytes: int) -> None:
        """Waits until a load fits beside those under way, or is the only one."""
        room = settings.memory() * (1 - KEPT_SHARE)
        with self._changed:
            while self._loading_bytes and self._loading_bytes + working_bytes > room:
                self._changed.wait()
            self._loading_bytes += working_bytes

    def _settle(self, key: _Key, size: int, *, has_failed: bool) -> None:
        """Puts a loaded block's true size in the place of its estimate."""
        account = self._accounts[key]
        self._bytes += size - account.size
        account.size = size
        if has_failed:  # so that a restore tries again
            self._drop(key)
        self._trim()


def _pass_on_cancelling(future: "Future[Any]", job: "Future[None]") -> None:
    if job.cancelled():
        future.cancel()


memory = _Memory()

# A forked child has none of the threads that were loading blocks, and one may have held the lock.
os.register_at_fork(after_in_child=lambda: _Memory.__init__(memory))
