"""Writing to the cache. A file is a draft until it is whole and synced, and then gets its name."""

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
from hostglobal.io.storage import remote
from hostglobal.io.storage.requests import Url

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
        root = self._store.root
        with _writing("the folder for temporary files"):
            home = root if self.is_kept and isinstance(root, Path) else self._store.temporary_folder
        with _writing(home):
            (home / "drafts").mkdir(parents=True, exist_ok=True)
            opener = functools.partial(access.create, access=self._access)
            while True:
                path = home / "drafts" / f"{machine_prefix()}{uuid.uuid4().hex}"
                file = self.enter_context(io.BufferedRandom(_Draft(path, "x+", opener=opener)))
                self.callback(path.unlink, missing_ok=True)
                with contextlib.suppress(OSError):  # not every mount has locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # or it was taken for abandoned before it was locked
                    return file

    def publish(self, draft: BinaryIO, name: str) -> None:
        """Gives a draft its name. Hosts that race write the same bytes."""
        draft.flush()
        target = (self._store.root if self.is_kept else self._store.temporary_folder) / name
        if isinstance(target, Url):
            try:
                remote.put(target, Path(draft.name))
            except SourceError as error:
                raise CannotWriteError(str(error)) from None
        else:
            with _writing(target):
                target.parent.mkdir(exist_ok=True)
                if self.is_kept:  # or a crash could leave the name with no bytes behind it
                    os.fsync(draft.fileno())
                os.replace(draft.name, target)
            if not self.is_kept:
                self._store.unkept[name] = target
                return
            _sync_folder(target.parent)
        self._store.unkept.pop(name, None)

    def write(self, name: str, contents: Iterable[bytes]) -> int:
        """Gives the file's size."""
        (draft := self.new()).writelines(contents)
        self.publish(draft, name)
        return draft.tell()


def write_or_warn(
    store: Store, write: Callable[[Drafts], Result], *, must_keep: bool, key: Any = None
) -> Result:
    """Calls `write` for the cache, or if that cannot be written, for its temporary folder."""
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
                if path.name.startswith(machine_prefix()) or _is_old(path):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()
    among_entries = f"*/tmp????????/{'[0-9a-f]' * 32}*"
    for path in list(store.root.glob(among_entries)) if of_earlier_releases else ():
        with contextlib.suppress(OSError):
            if _is_old(path):
                path.unlink()
                path.parent.rmdir()


class _Draft(io.FileIO):
    def write(self, data: Any) -> int:
        with _writing(os.path.dirname(str(self.name))):
            return super().write(data)


@contextlib.contextmanager
def _writing(place: object) -> Iterator[None]:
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
            *(problem, root, settings.name_of("cache")),
        )
