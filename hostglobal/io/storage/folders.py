"""A folder to write results to, on a disk or in a bucket.

Both kinds behave as a bucket does: what a call has done outlasts a crash, and a folder inside is
there only while it has files. Several hosts may work in one folder at once.
"""

import contextlib
import os
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.extras import require
from hostglobal.base.settings import is_url
from hostglobal.io.storage import remote, requests, uploads
from hostglobal.io.storage.clients import Client
from hostglobal.io.storage.files import MissingError, PathLike
from hostglobal.io.storage.local import local_path
from hostglobal.io.storage.urls import Url

_WRITE_ATTEMPTS = 5


class Folder(Protocol):
    """A folder that can be written to. Names are relative to it, with `/` between their parts."""

    name: str

    def names(self) -> list[str]:
        """The names of its files, at any depth."""

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""

    def write(self, name: str, data: Any) -> None:
        """Writes any buffer to a file. Others may see a part of it before this returns."""

    def create(self, name: str, data: bytes) -> None:
        """Makes a whole file appear at once. If there is one already, that one stays."""

    def move(self, name: str, to: str) -> None:
        """Renames a file. Another process may be making, or may have made, the same move."""

    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""


def folder_at(path: PathLike) -> Folder:
    """The folder at a path or a URL. It need not exist yet."""
    if not is_url(path):
        return _OnDisk(local_path(path))
    url = Url.parse(os.fspath(path))
    if url.is_http:
        raise ConfigError(f"{url} is on a web server. Write to a folder or a bucket.")
    return _InBucket(url)


class _OnDisk:
    def __init__(self, root: Path) -> None:
        self.name = str(root)
        self._root = root

    def names(self) -> list[str]:
        def refuse_unless_gone(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        names = []
        with _naming_errors(self._root):
            for folder, _, files in os.walk(self._root, onerror=refuse_unless_gone):
                names += [os.path.relpath(f"{folder}/{file}", self._root) for file in files]
        return names

    def read(self, name: str) -> bytes | None:
        path = self._root / name
        with _naming_errors(path):
            try:
                return path.read_bytes()
            except FileNotFoundError:
                return None

    def write(self, name: str, data: Any) -> None:
        path = self._root / name
        with _naming_errors(path):
            for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
                try:
                    _write_and_sync(path, data)
                    # Any of the folders may be new, and a name lasts only if its folder is synced.
                    for folder in [*self._folders_above(name), self._root]:
                        _sync_folder(folder)
                    return
                except (FileNotFoundError, FileExistsError):  # another process pruned its folder
                    if attempts_left == 0:
                        raise

    def create(self, name: str, data: bytes) -> None:
        path = self._root / name
        draft_name = os.path.join(os.path.dirname(name), f".{uuid.uuid4().hex}")
        draft = self._root / draft_name
        with _naming_errors(path):
            try:
                self.write(draft_name, data)
                # Unlike a rename, a link never replaces a file that is there.
                with contextlib.suppress(FileExistsError):
                    os.link(draft, path)
                _sync_folder(path.parent)
            finally:
                with contextlib.suppress(OSError):
                    draft.unlink()

    def move(self, name: str, to: str) -> None:
        target = self._root / to
        with _naming_errors(target):
            try:
                os.rename(self._root / name, target)
            except FileNotFoundError:
                if not target.exists():  # or else another process has made the move
                    raise
            _sync_folder(target.parent)
        self._prune(name)

    def remove(self, name: str) -> None:
        path = self._root / name
        with _naming_errors(path):
            path.unlink(missing_ok=True)
        self._prune(name)

    def _prune(self, name: str) -> None:
        """Removes the folders that a file was in, up to the first that is not empty."""
        with contextlib.suppress(OSError):
            for folder in self._folders_above(name):
                folder.rmdir()

    def _folders_above(self, name: str) -> Sequence[Path]:
        """The folders between a file and the root, from the innermost on."""
        return (self._root / name).parents[: name.count("/")]


@contextlib.contextmanager
def _naming_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(f"{path} cannot be written: {error.strerror}.") from None


def _write_and_sync(path: Path, data: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _InBucket:
    def __init__(self, root: Url) -> None:
        self.name = str(root).rstrip("/")
        self._root = root

    def names(self) -> list[str]:
        return list(remote.list_below(self._root))

    def read(self, name: str) -> bytes | None:
        try:
            content, _size = remote.get_start(self._root / name, None)
        except MissingError:
            return None
        return content

    def write(self, name: str, data: Any) -> None:
        content = memoryview(data).cast("B")
        self._ask(name, uploads.Upload(content, len(content)).send)

    def create(self, name: str, data: bytes) -> None:
        async def put_if_absent(client: Client, key: str) -> None:
            exceptions = require("obstore.exceptions", extra="remote")
            with contextlib.suppress(exceptions.AlreadyExistsError):
                await client.put_async(key, data, mode="create")

        self._ask(name, put_if_absent)

    def move(self, name: str, to: str) -> None:
        old_key = (self._root / name).key
        try:
            self._ask(to, lambda client, key: client.rename_async(old_key, key))
        except SourceError:
            # A rename is a copy and a deletion, and another process can make either fail.
            self._check_exists(to)

    def remove(self, name: str) -> None:
        with contextlib.suppress(MissingError):
            self._ask(name, lambda client, key: client.delete_async(key))

    def _check_exists(self, name: str) -> None:
        self._ask(name, lambda client, key: client.head_async(key))

    def _ask(self, name: str, request: Callable[[Client, str], Awaitable[Any]]) -> None:
        """Makes one request about a file. `request` takes the client and the file's key."""
        url = self._root / name
        requests.ask(url, lambda client: request(client, url.key), "written")
