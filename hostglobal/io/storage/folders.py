"""A folder to write to, on a disk or in a bucket. What a call has done outlasts a crash."""

import contextlib
import os
import uuid
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from hostglobal.base.errors import ConfigError, SourceError
from hostglobal.base.settings import is_url
from hostglobal.io.storage import remote, requests
from hostglobal.io.storage.files import MissingError, PathLike
from hostglobal.io.storage.local import local_path
from hostglobal.io.storage.requests import Url

_ATTEMPTS = 5


class Folder(Protocol):
    """Names are relative to it, with `/` between their parts."""

    name: str

    def names(self) -> list[str]:
        """Of its files, at any depth."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: Any) -> None: ...

    def create(self, name: str, data: bytes) -> None:
        """Writes the whole file at once, unless there is one."""

    def move(self, name: str, to: str) -> None:
        """Another process may be making, or may have made, the same move."""

    def remove(self, name: str) -> None: ...


def folder_at(path: PathLike) -> Folder:
    if not is_url(path):
        return _OnDisk(local_path(path))
    if (url := Url.parse(os.fspath(path))).is_http:
        raise ConfigError(f"{url} is on a web server. Write to a folder or a bucket.")
    return _InBucket(url)


class _OnDisk:
    def __init__(self, root: Path) -> None:
        self._root, self.name = root, str(root)

    @contextlib.contextmanager
    def _naming_errors(self, name: str) -> Iterator[Path]:
        try:
            yield self._root / name
        except OSError as error:
            raise SourceError(f"{self._root / name} cannot be written: {error.strerror}.") from None

    def names(self) -> list[str]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        with self._naming_errors(""):
            places = os.walk(self._root, onerror=refuse)
            return [os.path.relpath(f"{at}/{x}", self._root) for at, _, own in places for x in own]

    def read(self, name: str) -> bytes | None:
        with self._naming_errors(name) as path, contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
        return None

    def write(self, name: str, data: Any) -> None:
        with self._naming_errors(name) as path:
            for attempts_left in reversed(range(_ATTEMPTS)):
                try:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with open(path, "wb") as file:
                        file.write(data)
                        file.flush()
                        os.fsync(file.fileno())
                    return _sync(*path.parents[: name.count("/") + 1])
                except (FileNotFoundError, FileExistsError):  # another process pruned its folder
                    if not attempts_left:
                        raise

    def create(self, name: str, data: bytes) -> None:
        draft = f"{os.path.dirname(name) or '.'}/.{uuid.uuid4().hex}"
        with self._naming_errors(name) as path:
            try:
                self.write(draft, data)
                with contextlib.suppress(FileExistsError):
                    os.link(self._root / draft, path)
                _sync(path.parent)
            finally:
                with contextlib.suppress(OSError):
                    (self._root / draft).unlink()

    def move(self, name: str, to: str) -> None:
        with self._naming_errors(to) as path:
            try:
                os.rename(self._root / name, path)
            except FileNotFoundError:
                path.stat()
            _sync(path.parent)
        self._prune(name)

    def remove(self, name: str) -> None:
        with self._naming_errors(name) as path:
            path.unlink(missing_ok=True)
        self._prune(name)

    def _prune(self, name: str) -> None:
        """As in a bucket, a folder that is empty is no more."""
        with contextlib.suppress(OSError):
            for folder in (self._root / name).parents[: name.count("/")]:
                folder.rmdir()


def _sync(*folders: Path) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _InBucket:
    def __init__(self, root: Url) -> None:
        self._root, self.name = root, str(root).rstrip("/")

    def _ask(self, name: str, attempt: Callable[[Any, str], Awaitable[Any]]) -> None:
        url = self._root / name
        try:
            requests.ask(url, lambda store: attempt(store, url.key))
        except SourceError as error:
            raise type(error)(str(error).replace("cannot be read", "cannot be written")) from None

    def names(self) -> list[str]:
        return list(remote.list_below(self._root))

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(MissingError):
            return remote.get_start(self._root / name, None)[0]
        return None

    def write(self, name: str, data: Any) -> None:
        self._ask(name, lambda store, key: store.put_async(key, memoryview(data).cast("B")))

    def create(self, name: str, data: bytes) -> None:
        async def attempt(store: Any, key: str) -> None:
            try:
                await store.put_async(key, data, mode="create")
            except Exception as error:
                if type(error).__name__ != "AlreadyExistsError":
                    raise

        self._ask(name, attempt)

    def move(self, name: str, to: str) -> None:
        source = (self._root / name).key
        try:
            self._ask(to, lambda store, key: store.rename_async(source, key))
        except SourceError:
            self._ask(to, lambda store, key: store.head_async(key))

    def remove(self, name: str) -> None:
        with contextlib.suppress(MissingError):
            self._ask(name, lambda store, key: store.delete_async(key))
