"""Writing to the cache. A file is a draft until it is whole and synced, and then gets its name.

So a reader never sees half a file, and any number of hosts may write the same one at once. Drafts
lie in the cache's folder `drafts/`, or for a bucket in a temporary folder. If the cache cannot be
written, `write_or_warn` keeps the files in that temporary folder instead.
"""

import contextlib
import fcntl
import functools
import io
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from hostglobal.base import settings
from hostglobal.base.errors import SourceError, printable
from hostglobal.io.cache import access
from hostglobal.io.cache.store import Store
from hostglobal.io.cache.temporary import machine_prefix
from hostglobal.io.storage import uploads
from hostglobal.io.storage.urls import Url

logger = logging.getLogger("hostglobal")

_ABANDONED_AFTER = 3600.0  # seconds without a write, for a draft of another machine
Result = TypeVar("Result")


class CannotWriteError(SourceError):
    """The cache is full, read-only or out of reach."""


class Drafts(contextlib.ExitStack):
    """Files for the cache, or unless `is_kept`, for its temporary folder.

    They are no more open than the files whose stamps are in `key`. Leaving the context removes
    those that were not published.
    """

    def __init__(self, store: Store, *, is_kept: bool, key: Any = None) -> None:
        super().__init__()
        self._store = store
        self.is_kept = is_kept
        self._key = key

    @functools.cached_property
    def _access(self) -> access.Access:
        if self.is_kept and isinstance(self._store.root, Path):
            return access.access_for(self._key, self._store.root)
        return access.PRIVATE

    def new(self) -> BinaryIO:
        """Opens an empty draft, to write and to read."""
        home = self._home()
        with _writing(home):
            (home / "drafts").mkdir(parents=True, exist_ok=True)
            opener = functools.partial(access.create, access=self._access)

            # Until it is locked, another process may take it for abandoned. Then we make another.
            while True:
                path = home / "drafts" / f"{machine_prefix()}{uuid.uuid4().hex}"
                draft = self.enter_context(io.BufferedRandom(_Draft(path, "x+", opener=opener)))
                self.callback(path.unlink, missing_ok=True)
                with contextlib.suppress(OSError):  # not every mount has locks
                    fcntl.flock(draft, fcntl.LOCK_EX)
                if path.exists():
                    return draft

    def _home(self) -> Path:
        """The folder that has `drafts/`. A draft is renamed, so it must be on its target's disk."""
        if self.is_kept and isinstance(self._store.root, Path):
            return self._store.root
        with _writing("the folder for temporary files"):
            return self._store.temporary_folder

    def publish(self, draft: BinaryIO, name: str) -> None:
        """Gives a draft its name. Hosts that race write the same bytes."""
        draft.flush()
        if not self.is_kept:
            path = self._store.temporary_folder / name
            with _writing(path):
                _rename(draft, path)
            self._store.unkept[name] = path
            return

        target = self._store.root / name
        if isinstance(target, Url):
            _upload(draft, target)
        else:
            with _writing(target):
                os.fsync(draft.fileno())  # or a crash could leave the name with no bytes behind it
                _rename(draft, target)
            _sync_folder(target.parent)
        self._store.unkept.pop(name, None)

    def write(self, name: str, contents: Iterable[bytes]) -> int:
        """Writes and publishes a whole file, and gives its size."""
        draft = self.new()
        draft.writelines(contents)
        self.publish(draft, name)
        return draft.tell()


def _rename(draft: BinaryIO, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    os.replace(draft.name, target)


def _upload(draft: BinaryIO, target: Url) -> None:
    try:
        uploads.put(target, Path(draft.name))
    except SourceError as error:
        raise CannotWriteError(str(error)) from None


def write_or_warn(
    store: Store, write: Callable[[Drafts], Result], *, must_keep: bool, key: Any = None
) -> Result:
    """Calls `write` for the cache, or if that cannot be written, for its temporary folder.

    With `must_keep` it raises `CannotWriteError` instead. `key` is as for `Drafts`.
    """
    if store.problem is None:
        try:
            with Drafts(store, is_kept=True, key=key) as drafts:
                return write(drafts)
        except CannotWriteError as error:
            if must_keep:
                raise
            store.problem = str(error)
            _warn_once(printable(str(store.root)), store.problem)
    with Drafts(store, is_kept=False) as drafts:
        return write(drafts)


def remove_abandoned(store: Store, *, of_earlier_releases: bool) -> None:
    """Removes the drafts of killed processes. A live one holds a lock on each of its own."""
    if isinstance(store.root, Url):
        return
    with contextlib.suppress(OSError):
        for path in store.root.glob("drafts/*"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                # The locks of other machines may not show here, so their drafts go by age.
                if path.name.startswith(machine_prefix()) or _is_old(path):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()
    if of_earlier_releases:
        _remove_released_drafts(store.root)


def _remove_released_drafts(root: Path) -> None:
    """Removes old drafts that lie among the entries. Finding them lists the whole cache."""
    entry_name = "[0-9a-f]" * 32
    for path in list(root.glob(f"*/tmp????????/{entry_name}*")):
        with contextlib.suppress(OSError):
            if _is_old(path):
                path.unlink()
                path.parent.rmdir()


class _Draft(io.FileIO):
    """A file that raises `CannotWriteError` when its disk is full, whoever writes to it."""

    def write(self, data: Any) -> int:
        with _writing(os.path.dirname(str(self.name))):
            return super().write(data)


@contextlib.contextmanager
def _writing(place: object) -> Iterator[None]:
    """Turns the system's errors into a `CannotWriteError` that names the place."""
    try:
        yield
    except OSError as error:
        raise CannotWriteError(f"{place} cannot be written: {error.strerror}.") from None


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every mount can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_old(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _ABANDONED_AFTER


_warned: set[str] = set()


def _warn_once(root: str, problem: str) -> None:
    if root not in _warned:
        _warned.add(root)
        logger.warning(
            "%s So what is missing from the cache, %s, is built again at each start. Make room, "
            "or point %s at a folder or a URL that can be written.",
            problem,
            root,
            settings.name_of("cache"),
        )
