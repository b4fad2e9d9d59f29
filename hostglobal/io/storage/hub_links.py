"""Finds out where the bytes of a file on the hub are, with one request, and then reads them there.

The hub allows only some thousands of requests for files in five minutes. It answers one in either
of two ways:

- For a file in LFS or Xet, it redirects to a signed *link* on another server, which has no such
  limit. If the request has a `Range`, the link is good for that range alone. So ours has none.
- A small file it sends itself. That one is taken whole and kept, in `kept_files`.

A file that it sends itself and that cannot be kept, as a mirror's large ones, is read by ranges
from where the answer came.
"""

import asyncio
import contextlib
import functools
import urllib.parse
from collections.abc import Iterator
from typing import Any

from hostglobal.base.errors import SourceError
from hostglobal.io.storage import hub_requests, kept_files
from hostglobal.io.storage.files import File
from hostglobal.io.storage.kept_files import KeptFile
from hostglobal.io.storage.urls import Url

MOST_SENT_WHOLE = 1 << 24  # bytes. The hub takes no file of over 10 MiB outside LFS
_MOST_REDIRECTS = 8
_LINKS_TRIED = 3  # for one read. A second may expire too, while an outage is waited out
_STATUSES_OF_EXPIRY = (400, 401, 403, 404, 410)  # servers differ in how they refuse an old link


class _RefusedError(SourceError):
    """A link no longer works, or never did."""


class HubReader:
    """Reads ranges of one file. Its methods that are coroutines run on the event loop's thread.

    Args:
      file: Whose size is checked, and which words the error if that has changed.
      url: What errors name.
      hub_address: The file's `/resolve/` address on the hub.
    """

    def __init__(self, file: File, url: Url, hub_address: str) -> None:
        self._file = file
        self._url = url
        self._hub_address = hub_address
        self._origin: str | KeptFile | None = None  # an address, or the bytes themselves
        self._times_asked = 0
        self._asking = asyncio.Lock()  # so that many reads at once ask the hub only once

    async def get(self, start: int, stop: int) -> bytes:
        links_left = _LINKS_TRIED
        while True:
            async with self._asking:
                if self._origin is None:
                    self._origin = await hub_requests.retrying(self._url, self._ask_hub)
                    self._times_asked += 1
                origin = self._origin
                origin_number = self._times_asked
            if isinstance(origin, KeptFile):
                return origin.read(start, stop)

            try:
                fetch = functools.partial(self._fetch, origin, start, stop)
                return await hub_requests.retrying(self._url, fetch)
            except _RefusedError:
                if origin_number == self._times_asked:  # or else another read has renewed it
                    self._origin = None
                links_left -= 1
                if links_left == 0:
                    raise

    def _ask_hub(self) -> str | KeptFile:
        """Follows redirects until they lead away from the hub, or it sends the file."""
        address = self._hub_address
        for _ in range(_MOST_REDIRECTS):
            with self._request(address, {}) as response:
                if not response.has_redirect_location:
                    response.raise_for_status()
                    if self._file.size > MOST_SENT_WHOLE:
                        return address
                    return kept_files.keep(self._whole_of(response)) or address
                address = _target_of(response, address)
            if self._is_link(address):
                return address
        raise self._endless_redirects()

    def _fetch(self, address: str, start: int, stop: int) -> bytes:
        for _ in range(_MOST_REDIRECTS):
            with self._request(address, {"Range": f"bytes={start}-{stop - 1}"}) as response:
                if response.has_redirect_location:
                    address = _target_of(response, address)
                    continue

                status = response.status_code
                if status in _STATUSES_OF_EXPIRY:
                    raise _RefusedError(
                        f"{self._url} cannot be read: the server that has its bytes refuses the "
                        f"hub's links ({status}). Check that no proxy or firewall blocks "
                        f"{urllib.parse.urlsplit(address).hostname}."
                    )
                response.raise_for_status()
                return self._range_in(response, start, stop)
        raise self._endless_redirects()

    @contextlib.contextmanager
    def _request(self, address: str, headers: dict[str, str]) -> Iterator[Any]:
        """Gives a response whose body has not been read yet."""
        library = hub_requests.library(self._url)
        headers = headers | {"Accept-Encoding": "identity"}
        if self._is_on_hub(address):  # the token goes to no other server
            headers |= library.utils.build_hf_headers()

        timeout = hub_requests.TIMEOUT_SECONDS
        with library.get_session().stream(
            "GET", address, headers=headers, follow_redirects=False, timeout=timeout
        ) as response:
            if response.has_redirect_location:
                response.read()  # so that its connection can be used again
            yield response

    def _is_on_hub(self, address: str) -> bool:
        return _server_of(address) == _server_of(self._hub_address)

    def _is_link(self, address: str) -> bool:
        """False on the hub, and on another hub to which a mirror may lead."""
        is_on_another_hub = "/resolve/" in urllib.parse.urlsplit(address).path
        return not self._is_on_hub(address) and not is_on_another_hub

    def _range_in(self, response: Any, start: int, stop: int) -> bytes:
        """The wanted bytes of a response, which may have the whole file in place of the range."""
        if response.status_code == 206:
            data = response.read()
            self._check_size(response.headers.get("Content-Range", "").rpartition("/")[2])
            return bytes(data)

        if self._file.size > max(MOST_SENT_WHOLE, stop - start):
            raise SourceError(
                f"{self._url} cannot be read: its server sends no ranges. Download it."
            )
        return self._whole_of(response)[start:stop]

    def _whole_of(self, response: Any) -> bytes:
        content = bytes(response.read())
        self._check_size(str(len(content)))
        return content

    def _check_size(self, sent_size: str) -> None:
        listed_size = self._file.size
        if sent_size != str(listed_size):
            raise self._file.changed(f"the hub listed {listed_size} bytes, and sends {sent_size}")

    def _endless_redirects(self) -> SourceError:
        return SourceError(
            f"{self._url} cannot be read: the hub redirects without end. Check HF_ENDPOINT."
        )


def _target_of(redirect: Any, address: str) -> str:
    return urllib.parse.urljoin(address, str(redirect.headers["Location"]))


def _server_of(address: str) -> tuple[str, str]:
    parts = urllib.parse.urlsplit(address)
    return parts.scheme, parts.netloc
