"""Where what is derived from files is kept between runs: a folder or a URL, apart from the data."""

import atexit
import contextlib
import functools
import io
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from hostglobal.errors import SourceError, printable
from hostglobal.storage import remote
from hostglobal.storage.files import File, MissingError, Stamp, is_url
from hostglobal.storage.local import LocalFile, local_path
from hostglobal.storage.requests import Url

logger = logging.getLogger("hostglobal")


class Cache:
    """The one that the environment names now. What it cannot keep lasts as long as the process."""

    def __init__(self, *, is_temporary: bool = False) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        given = os.environ.get("HOSTGLOBAL_CACHE") or os.path.join(home, "hostglobal")
        self.root: Path | Url = Url.parse(given) if is_url(given) else local_path(given)
        if is_temporary:
            self.root = _scratch(os.getpid())
        self.is_remote = isinstance(self.root, Url)
        self.unkept: set[str] = set()

    def _place(self, name: str) -> Path | Url:
        return (_scratch(os.getpid()) if name in self.unkept else self.root) / name

    def start_of(self, name: str, size: int | None = None) -> tuple[bytes, int] | None:
        """An entry's first bytes, or all, and its size. None if it is not there."""
        place = self._place(name)
        if isinstance(place, Url):
            with contextlib.suppress(MissingError):
                return remote.get_start(place, size)
            return None
        try:
            with open(place, "rb") as file:
                return file.read(size), os.fstat(file.fileno()).st_size
        except OSError:
            return None

    def open(self, name: str, size: int) -> File:
        place = self._place(name)
        if isinstance(place, Url):
            return remote.known(place, Stamp(str(place), size, ""), True)
        file = LocalFile(place, may_be_rewritten=True)
        if file.size != size:
            raise file.changed(f"it had {size} bytes, and now has {file.size}")
        return file

    def draft(self) -> BinaryIO:
        """A file to fill and then `write`. It has no name, so a killed process leaves nothing."""
        if isinstance(self.root, Path):
            with contextlib.suppress(OSError):
                self.root.mkdir(parents=True, exist_ok=True)
                return tempfile.TemporaryFile(dir=self.root)
        return tempfile.TemporaryFile()

    def write(self, name: str, content: bytes | BinaryIO) -> None:
        """Hosts that race write the same bytes, and an entry shows only when it is whole."""
        content = io.BytesIO(content) if isinstance(content, bytes) else content
        try:
            _write(self._place(name), content)
        except (OSError, SourceError) as error:
            reason = error.strerror if isinstance(error, OSError) else "the store refuses"
            _warn_once(printable(str(self.root)), reason)
            self.unkept.add(name)
            _write(self._place(name), content)


def _write(place: Path | Url, content: BinaryIO) -> None:
    content.seek(0)
    if isinstance(place, Url):
        remote.put(place, content)
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=place.parent) as folder:
        draft = Path(folder, place.name)
        with draft.open("wb") as file:
            shutil.copyfileobj(content, file, 1 << 20)
        draft.replace(place)


@functools.cache
def _scratch(process: int) -> Path:
    folder = tempfile.mkdtemp(prefix="hostglobal-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


@functools.cache
def _warn_once(root: str, reason: str | None) -> None:
    logger.warning(
        "Cannot keep indexes or tokens in %s (%s), so each start builds them again. "
        "Point HOSTGLOBAL_CACHE at a folder or a URL that can be written.",
        *(root, reason),
    )
