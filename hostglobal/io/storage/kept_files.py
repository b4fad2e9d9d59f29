"""Keeps small files that were downloaded whole, so that reading them again takes no request.

They lie end to end in one temporary file, since there may be more of them than a process can have
open. That file has no name, so a killed process leaves nothing. It is closed once nothing in it is
used any more.
"""

import os
import shutil
import tempfile
import threading
import weakref
from typing import NamedTuple

_MOST_BYTES = 4 << 30  # of all of them
_LEAST_FREE_BYTES = 1 << 30  # that are left for others on the disk


class _Pile:
    """The temporary file, and how much of it is taken."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self.file.close)


class KeptFile(NamedTuple):
    pile: _Pile
    offset: int

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self.pile.file.fileno(), stop - start, self.offset + start)


_lock = threading.Lock()
_current_pile: weakref.ref[_Pile] | None = None


def keep(content: bytes) -> KeptFile | None:
    """Keeps a file's content, or gives None if there is no room for it."""
    global _current_pile
    with _lock:
        try:
            pile = None if _current_pile is None else _current_pile()
            if pile is None:
                pile = _Pile()
                _current_pile = weakref.ref(pile)

            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
            room = min(_MOST_BYTES - pile.size, free_bytes - _LEAST_FREE_BYTES)
            if len(content) > room:
                return None
            if os.pwrite(pile.file.fileno(), content, pile.size) < len(content):
                return None
        except OSError:
            return None

        kept = KeptFile(pile, offset=pile.size)
        pile.size += len(content)
        return kept
