"""`Store`: the cache's files by name, whether they lie in a folder or in a bucket.

A name is a path from the cache's root, such as `parquet/0a1b...`. What the cache cannot keep goes
to a temporary folder under the same name, so readers need not know which happened. Only reading is
here; drafts.py writes.
"""

import contextlib
import functools
import os
from pathlib import Path

from hostglobal.base import settings
from hostglobal.io.cache import locks, temporary
from hostglobal.io.storage import remote
from hostglobal.io.storage.files import File, LostEntryError, MissingError, Stamp
from hostglobal.io.storage.local import LocalFile, local_path, naming_errors
from hostglobal.io.storage.urls import Url

# Another user's private entry counts as absent too.
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)


class Store:
    """The cache that the settings name now, and a temporary folder for what it cannot keep."""

    def __init__(self) -> None:
        given = settings.cache() or _default_folder()
        self.root: Path | Url = Url.parse(given) if settings.is_url(given) else local_path(given)
        self.is_remote = isinstance(self.root, Url)
        self.unkept: dict[str, Path] = {}  # the files in the temporary folder, by name
        self.problem: str | None = None  # why the cache could not be written

    def __getstate__(self) -> dict[str, object]:
        """A copy reads the same temporary files, but makes a folder of its own for new ones."""
        return {key: value for key, value in vars(self).items() if key != "temporary_folder"}

    @functools.cached_property
    def temporary_folder(self) -> Path:
        return temporary.new_folder(self)

    def may_be_writable(self) -> bool:
        """False for a folder that is there, and is read-only."""
        if isinstance(self.root, Url) or not os.path.exists(self.root):
            return True
        return os.access(self.root, os.W_OK)

    def place(self, name: str) -> Path | Url:
        """Where the file of that name is, or would be."""
        return self.unkept.get(name) or self.root / name

    def read(self, name: str, size: int | None = None) -> tuple[bytes, int] | None:
        """Reads a file's first `size` bytes, or all, and gives its whole size too.

        It gives None if there is no such file.
        """
        place = self.place(name)
        if isinstance(place, Url):
            try:
                return remote.get_start(place, size)
            except MissingError:
                return None

        with naming_errors(place):
            try:
                with open(place, "rb") as file:
                    return file.read(size), os.fstat(file.fileno()).st_size
            except _ABSENT:
                return None

    def open(self, name: str, size: int) -> File:
        """Opens a file that must have this size, to read ranges of it.

        If it is gone or has another size, this or a later read raises `LostEntryError`.
        """
        place = self.place(name)
        if isinstance(place, Url):
            return remote.RemoteFile(place, Stamp(str(place), size, ""), is_cached=True)

        try:
            file = LocalFile(place, is_cached=True)
        except MissingError:
            raise LostEntryError(f"{place} is missing.") from None
        if file.size != size:
            raise file.changed(f"it had {size} bytes, and now has {file.size}")
        return file

    def locked(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Makes others wait: this process's threads, and any process that can share file locks."""
        if isinstance(self.root, Url) or name in self.unkept:
            return locks.locked(name, path=None)
        return locks.locked(name, self.root / "locks")


def _default_folder() -> str:
    """Makes the user's own cache, which only they may enter, and gives its path."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = local_path(home) / "hostglobal"
    with contextlib.suppress(OSError):  # writing to it says what is wrong
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # An earlier release left it open. A link may lead to a folder that is shared on purpose.
        if folder.stat().st_mode & 0o077 and not folder.is_symlink():
            folder.chmod(0o700)
    return str(folder)
