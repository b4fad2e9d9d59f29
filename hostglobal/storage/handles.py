"""One limit on open files for the whole process, however many sources it has."""

import collections
import contextlib
import os
import resource
import threading
from collections.abc import Callable, Hashable
from typing import Any

_MOST = 1 << 15  # half of the mappings that Linux allows a process by default


class _Handles:
    """The files last used. One that is dropped closes once no reader refers to it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._has_raised_limit = False

    def find(self, key: Hashable) -> Any | None:
        with self._lock:
            if (handle := self._open.get(key)) is not None:
                self._open.move_to_end(key)
            return handle

    def open(self, key: Hashable, opener: Callable[[], Any]) -> Any:
        if (handle := self.find(key)) is None:
            with self._lock:
                while self._open and not self.has_room():
                    self._open.popitem(last=False)
            handle = opener()
            with self._lock:
                self._open[key] = handle
        return handle

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._open.pop(key, None)

    def has_room(self) -> bool:
        """Half of the process's descriptors are left to the rest of the program."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self._open) < _bounded(soft) // 2:
            return True
        if self._has_raised_limit:
            return False
        # The usual soft limit of 1,024 is a default that programs are meant to raise.
        self._has_raised_limit = True
        with contextlib.suppress(ValueError, OSError):
            if _bounded(soft) < _bounded(hard):
                resource.setrlimit(resource.RLIMIT_NOFILE, (_bounded(hard), hard))
        return self.has_room()


def _bounded(limit: int) -> int:
    return 2 * _MOST if limit == resource.RLIM_INFINITY else min(limit, 2 * _MOST)


handles = _Handles()
os.register_at_fork(after_in_child=lambda: _Handles.__init__(handles))
