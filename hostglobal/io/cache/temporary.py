"""Folders for what the cache cannot keep, such as tokens made by a function with no version.

A process removes its own when it is done with them, but a signal may end it first. So it holds a
lock on each, which the system releases however it ends, and a later process removes those that
nobody holds.
"""

import contextlib
import fcntl
import functools
import os
import shutil
import socket
import tempfile
import weakref
import zlib
from pathlib import Path


def new_folder(owner: object) -> Path:
    """A private folder, which lasts as long as `owner`."""
    remove_abandoned(tempfile.gettempdir())

    # Until it is locked, another process may take it for abandoned. Then we make another.
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_prefix()))
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            with contextlib.suppress(OSError):  # not every mount has locks
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            if folder.exists():
                weakref.finalize(owner, _release, folder, descriptor, os.getpid())
                return folder
            os.close(descriptor)


def remove_abandoned(parent: str) -> None:
    """Removes the folders in `parent` that this machine's ended processes have left."""
    for folder in Path(parent).glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError):  # it is in use, or is another user's
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(descriptor)


@functools.cache
def clean_up_at_start() -> None:
    """Calls `remove_abandoned` once in a process."""
    with contextlib.suppress(OSError):  # a machine may have no folder for temporary files
        remove_abandoned(tempfile.gettempdir())


def machine_prefix() -> str:
    """Marks a name as this machine's. The locks of other machines may not show here."""
    return f"{zlib.crc32(socket.gethostname().encode()):08x}-"


def _prefix() -> str:
    return f"hostglobal-{machine_prefix()}"


def _release(folder: Path, descriptor: int, process: int) -> None:
    if os.getpid() == process:  # and not in a forked child
        shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)
