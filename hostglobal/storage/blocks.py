"""Decoded blocks, in one cache for the process, within `$HOSTGLOBAL_MEMORY`."""

import collections
import os
import re
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from hostglobal.errors import ConfigError
from hostglobal.storage import background

Load = Callable[[], tuple[Any, int]]  # a block, and the bytes that it takes
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
KEPT_SHARE = 0.75  # the rest is for the raw bytes and the copies of the blocks being decoded


def memory() -> int:
    text = os.environ.get("HOSTGLOBAL_MEMORY") or "4GiB"
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\d\d?)?)\s*(?:([kmgt])(i?))?(b?)\s*", text.lower())
    if found is None or not float(found[1]):
        raise ConfigError(f"HOSTGLOBAL_MEMORY is {text!r}. Write a size, such as 16GiB or 500MB.")
    base = 1000 if found[4] and not found[3] else 1024
    return int(float(found[1]) * base ** _UNITS[found[2] or ""])


class _Block:
    def __init__(self, size: int) -> None:
        self.size = size  # an estimate, until it is loaded
        self.future: Future[Any] = Future()
        self.is_wanted = False


class _Blocks:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._blocks: collections.OrderedDict[Hashable, _Block] = collections.OrderedDict()
        self._bytes = self._loading_bytes = 0

    def get(self, key: Hashable, size: int, load: Load) -> "Future[Any]":
        """A block, which is loaded in the background unless it is here or on its way."""
        with self._changed:
            block = self._blocks.get(key) or self._start(key, size, load)
            block.is_wanted = True
            self._blocks.move_to_end(key)
            return block.future

    def expect(self, key: Hashable, size: int, load: Load, spare: int) -> None:
        """Starts on a block ahead of need, unless more than `spare` bytes would then lie ahead."""
        with self._changed:
            if key in self._blocks:
                self._blocks.move_to_end(key)
                return
            ahead, passed = size, 0
            for block in reversed(self._blocks.values()):
                ahead += block.size * (not block.is_wanted)
                # What a stream that has ended or moved left ahead has sunk below the rest by now.
                if (passed := passed + 1) == 4096 or ahead > spare:
                    break
            if ahead <= spare:
                self._start(key, size, load)

    def _start(self, key: Hashable, size: int, load: Load) -> _Block:
        block = self._blocks[key] = _Block(size)
        self._bytes += size
        self._trim()
        job = background.submit(lambda: self._load(key, block, load))
        job.add_done_callback(lambda done: done.cancelled() and block.future.cancel())
        return block

    def _trim(self) -> None:
        most = memory() * KEPT_SHARE
        while self._bytes > most and len(self._blocks) > 1:
            self._bytes -= self._blocks.popitem(last=False)[1].size

    def _load(self, key: Hashable, block: _Block, load: Load) -> None:
        room, working = memory() * (1 - KEPT_SHARE), 2 * block.size
        with self._changed:
            self._changed.wait_for(
                lambda: not self._loading_bytes or self._loading_bytes + working <= room
            )
            self._loading_bytes += working
        value, size, failure = None, 0, None
        try:
            value, size = load()
        except BaseException as error:
            failure = error
        with self._changed:
            self._loading_bytes -= working
            if self._blocks.get(key) is block:
                self._bytes += size - block.size
                block.size = size
                if failure is not None:  # so that a restore tries again
                    del self._blocks[key]
                self._trim()
            self._changed.notify_all()
        block.future.set_result(value) if failure is None else block.future.set_exception(failure)


blocks = _Blocks()
os.register_at_fork(after_in_child=lambda: _Blocks.__init__(blocks))
