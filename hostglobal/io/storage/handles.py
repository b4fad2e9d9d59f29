"""One limit on open files for the whole process, however many sources it has.

A *handle* is anything that keeps a file open, such as a mapping or a library's reader. Opening one
for each read would be slow, and keeping them all would run out of descriptors. So those that were
used last are kept. One that is dropped closes itself once no reader refers to it.
"""

import collections
import contextlib
import resource
from collections.abc import Callable, Hashable, Iterable
from typing import Any

_MOST_DESCRIPTORS = 1 << 16  # Linux allows a process about this many mappings by default


class _Handles:
    """The open handles, from the least recently used to the most.

    Each change is one call on a dict, so it needs no lock, which a finalizer could not take.
    """

    def __init__(self) -> None:
        self._handles: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._has_raised_limit = False
        self._has_been_full = False

    def find(self, key: Hashable) -> Any | None:
        """The handle with this key, if it is open. It then counts as the last used."""
        try:
            self._handles.move_to_end(key)
            return self._handles[key]
        except KeyError:
            return None

    def find_all(self, keys: Iterable[Hashable]) -> list[Any | None]:
        """As `find`, for many keys."""
        # The order of use matters only once handles have had to be dropped.
        find = self.find if self._has_been_full else self._handles.get
        return list(map(find, keys))

    def open(self, key: Hashable, opener: Callable[[], Any]) -> Any:
        """The handle with this key. If there is none, `opener` makes it."""
        handle = self.find(key)
        if handle is not None:
            return handle

        while not self.has_room():
            self._has_been_full = True
            with contextlib.suppress(KeyError):  # other threads have dropped the rest
                self._handles.popitem(last=False)
        handle = opener()
        self._handles[key] = handle
        return handle

    def forget(self, key: Hashable) -> None:
        self._handles.pop(key, None)

    def has_room(self) -> bool:
        """Whether another handle can be kept without dropping one."""
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Half of the process's descriptors are left to the rest of the program.
        if len(self._handles) < _usable(soft_limit) // 2:
            return True
        if self._has_raised_limit:
            return False

        # The usual soft limit of 1,024 is a default that programs are meant to raise.
        self._has_raised_limit = True
        if _usable(soft_limit) < _usable(hard_limit):
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (_usable(hard_limit), hard_limit))
        return self.has_room()


def _usable(limit: int) -> int:
    """How many descriptors a limit lets us count on."""
    if limit == resource.RLIM_INFINITY:
        return _MOST_DESCRIPTORS
    return min(limit, _MOST_DESCRIPTORS)


handles = _Handles()
