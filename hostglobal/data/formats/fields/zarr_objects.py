"""The files of a Zarr store, each by its *key*, which is its path from the store's folder on.

zarr reads a chunk that is not there as its fill value. So `read` gives None only when the store has
plainly said that there is no such file, and any other failure raises.

A store has no one stamp that would show a change. Where a variable's chunks can be listed, each is
a `File` with its own stamp, and so any change is noticed when it is read. Millions of chunks cannot
be. Such a chunk has changed if it was written well after the store was opened.
"""

import functools
import os
import time
import urllib.parse
from collections.abc import Iterable

from hostglobal.base.errors import SourceError
from hostglobal.base.settings import is_url
from hostglobal.io.storage import downloads, event_loop, listing
from hostglobal.io.storage.clients import client_for
from hostglobal.io.storage.files import File, Listing, MissingError, count_read
from hostglobal.io.storage.local import LocalFile, local_path
from hostglobal.io.storage.urls import Url

_CLOCK_SKEW_SECONDS = 60.0  # by which a store's clock may be ahead of this machine's


class Objects:
    """The files below a folder, on a disk, in a bucket, on a web server or on the hub.

    Attributes:
      name: The folder, as errors may show it.
      listed: For each variable that has been listed, its files by their keys.
    """

    def __init__(self, path: str) -> None:
        self._url = Url.parse(path) if is_url(path) else None
        self.name = str(self._url or local_path(path)).rstrip("/")
        self.listed: dict[str, dict[str, File]] = {}
        self._opened_at = time.time()  # or when the newest file seen then was written, if later
        self._is_opening = True

        # One listing of the hub pins every file to the same commit.
        self._on_hub: Listing | None = None
        if self._url is not None and self._url.is_on_hub:
            self._on_hub = listing.below(path)

    @property
    def is_listed_already(self) -> bool:
        return self._on_hub is not None

    @property
    def can_list(self) -> bool:
        return self._url is None or not self._url.is_http

    def finish_opening(self) -> None:
        """From now on, a file that is newer than all that came before is a change."""
        self._is_opening = False

    def folders(self) -> list[str]:
        """The names of the folders directly in it."""
        if self._on_hub is not None:
            return sorted({key.partition("/")[0] for key in self._on_hub if "/" in key})
        if self._url is None:
            return listing.folders_in(self.name)
        if not self.can_list:
            raise SourceError(
                f"{self.name} is on a web server, which cannot list its variables. Write their "
                "list into the store with zarr.consolidate_metadata."
            )
        return listing.folders_in(self._address(""))

    def list_variable(self, variable: str, keys: Iterable[str]) -> None:
        """Notes which of a variable's chunks are there, and their stamps."""
        if self._on_hub is not None:
            openers = self._on_hub
        else:
            try:
                in_folder = listing.below(self._address(variable))
            except MissingError:
                in_folder = {}
            openers = {f"{variable}/{name}": opener for name, opener in in_folder.items()}
        self.listed[variable] = {key: openers[key]() for key in keys if key in openers}

    def file(self, key: str) -> File | None:
        """The file with this key, or None if there is none."""
        variable = key.partition("/")[0]
        if variable in self.listed:
            return self.listed[variable].get(key)
        if self._on_hub is not None:
            return self._on_hub[key]() if key in self._on_hub else None

        try:
            file = listing.one(self._address(key))
        except MissingError:
            return None
        if isinstance(file, LocalFile):
            self._check_age(key, file.modified_ns / 1e9)
        else:
            self._fetch(key, stop=1)  # a remote file does not tell its age, but a response does
        return file

    def read(self, key: str) -> bytes | None:
        """All the bytes of a file, or None if there is none."""
        is_known = self.is_listed_already or key.partition("/")[0] in self.listed
        if self._url is None or is_known:
            file = self.file(key)
            return None if file is None else file.read([0], [file.size])[0]

        # This takes one request, where asking for the file first would take more.
        try:
            content = self._fetch(key, stop=None)
        except MissingError:
            return None
        if not content:
            raise SourceError(f"{self.name}/{key} is empty. Write or copy it again.")
        return content

    def _fetch(self, key: str, stop: int | None) -> bytes:
        assert self._url is not None
        url = self._url / key

        def check(metadata: downloads.Metadata) -> None:
            self._check_age(key, metadata["last_modified"].timestamp())

        job = functools.partial(downloads.fetch, url, client_for(url), 0, stop, check)
        (content,) = event_loop.run([job])
        count_read(len(content))
        return content

    def _check_age(self, key: str, written_at: float) -> None:
        if self._is_opening:
            self._opened_at = max(self._opened_at, written_at)
        elif written_at > self._opened_at + _CLOCK_SKEW_SECONDS:
            raise SourceError(
                f"{self.name}/{key} has changed since the source was opened: it has been written "
                "or replaced. Leave data alone while a run reads it, and write a new version to "
                "a new store."
            )

    def _address(self, key: str) -> str:
        """The path or the URL of a key, with whatever signs it."""
        if self._url is None:
            return os.path.join(self.name, key)
        url = self._url / key
        if not url.is_http:
            return f"{url.root}/{url.key}"
        parts = urllib.parse.urlsplit(url.root)
        return parts._replace(path=urllib.parse.quote(f"/{url.key}")).geturl()
