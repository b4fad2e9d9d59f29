"""One limit on open files for the whole process, however many sources it has."""

import collections
import contextlib
import resource
from collections.abc import Callable, Hashable, Iterable
from typing import Any

_MOST = 1 << 15  # half of the mappings that Linux allows a process by default


class _Handles:
    """The files last used. One that is dropped closes once no reader refers to it.

    Each change is one call on a dict, so it needs no lock, which a finalizer could not take.
    """

    def __init__(self) -> None:
        self._open: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._has_raised_limit = self._has_been_full = False

    def find(self, key: Hashable) -> Any | None:
        try:
            self._open.move_to_end(key)
            return self._open[key]
        except KeyError:
            return None

    def find_all(self, keys: Iterable[Hashable]) -> list[Any | None]:
        """The order of use matters only once files have had to be closed."""
        return list(map(self.find if self._has_been_full else self._open.get, keys))

    def open(self, key: Hashable, opener: Callable[[], Any]) -> Any:
        if (handle := self.find(key)) is None:
            while not self.has_room():
                self._has_been_full = True
                with contextlib.suppress(KeyError):  # other threads have closed the rest
                    self._open.popitem(last=False)
            handle = self._open[key] = opener()
        return handle

    def forget(self, key: Hashable) -> None:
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
