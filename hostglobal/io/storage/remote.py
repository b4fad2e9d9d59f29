"""Files that are read over the network, and the few things that we ask of a bucket.

A `NetworkFile` only has to fetch one range of its bytes. `read_together` does the rest: it joins
neighbouring ranges, and sends all the requests at once. `RemoteFile` is the kind that obstore
fetches, from a bucket or a web server. The other kind is `hub.HubFile`.
"""

import abc
import contextlib
import dataclasses
import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from hostglobal.base.errors import SourceError
from hostglobal.io.storage import event_loop, requests
from hostglobal.io.storage.clients import Client, client_for, clients_for
from hostglobal.io.storage.files import File, Listing, MissingError, SeekableFile, Stamp, count_read
from hostglobal.io.storage.urls import Url

_STREAM_BUFFER_BYTES = 8 << 20
_MOST_JOINED_BYTES = 8 << 20  # beyond this, several requests side by side are quicker than one
_WANTED_PER_WASTED_BYTE = 16


class NetworkFile(File):
    """A file whose every read is a request."""

    is_remote = True

    @abc.abstractmethod
    async def get(self, start: int, stop: int) -> bytes:
        """Fetches a range that is not empty and lies inside the file."""

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return read_together([(self, start, size) for start, size in zip(starts, sizes)])

    @contextlib.contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        buffer_size = min(self.size, _STREAM_BUFFER_BYTES)
        with io.BufferedReader(SeekableFile(self), buffer_size) as stream:
            yield stream


@dataclasses.dataclass(slots=True)
class _Span:
    """What one request fetches, for one or more ranges."""

    file: NetworkFile
    start: int
    stop: int
    data: bytes = b""


def read_together(ranges: Sequence[tuple[NetworkFile, int, int]]) -> list[bytes]:
    """Fetches many ranges at once. Each is a file, a start and a size.

    Neighbours share a request if the gap between them is at most a sixteenth of what is wanted.
    """
    # In the order of files and then of starts, a range can only join the span just before it.
    order = sorted(range(len(ranges)), key=lambda i: (id(ranges[i][0]), ranges[i][1]))
    spans: list[_Span] = []
    span_numbers = [0] * len(ranges)
    for i in order:
        file, start, size = ranges[i]
        stop = max(start, min(start + size, file.size))
        last = spans[-1] if spans else None
        if (
            last is not None
            and last.file is file
            and start - last.stop <= size // _WANTED_PER_WASTED_BYTE
            and stop - last.start <= _MOST_JOINED_BYTES
        ):
            last.stop = max(last.stop, stop)
        else:
            spans.append(_Span(file, start, stop))
        span_numbers[i] = len(spans) - 1

    # A server refuses an empty range.
    to_fetch = [span for span in spans if span.start < span.stop]
    jobs = [functools.partial(span.file.get, span.start, span.stop) for span in to_fetch]
    fetched = event_loop.run(jobs)
    count_read(sum(map(len, fetched)))
    for span, data in zip(to_fetch, fetched):
        span.data = data

    contents = []
    for number, (_, start, size) in zip(span_numbers, ranges):
        span = spans[number]
        offset = start - span.start
        contents.append(span.data[offset : offset + size])
    return contents


class RemoteFile(NetworkFile):
    """An object in a bucket, or a file on a web server."""

    def __init__(
        self, url: Url, stamp: Stamp, is_cached: bool = False, client: Client = None
    ) -> None:
        super().__init__(stamp, is_cached)
        self.url = url
        self._client = client_for(url) if client is None else client

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without its client, which has the credentials."""
        return RemoteFile, (self.url, self.stamp, self.is_cached)

    async def get(self, start: int, stop: int) -> bytes:
        async def attempt() -> bytes:
            response = await self._client.get_async(self.url.key, options={"range": (start, stop)})
            # Every response describes the whole object, so noticing a change costs no request.
            stamp = _stamp_of(self.url, response.meta)
            if stamp.size != self.size or (stamp != self.stamp and not self.is_cached):
                raise self.changed("it has been replaced")
            return bytes(await response.bytes_async())

        try:
            data = await requests.retrying(self.url, attempt, self._client)
        except MissingError:
            raise self.changed("it is gone, or is now shorter") from None
        if len(data) != stop - start:
            raise SourceError(f"{self.name} came back cut short, at byte {start + len(data)}.")
        return data


def _stamp_of(url: Url, metadata: Mapping[str, Any]) -> Stamp:
    """An object's stamp, from what obstore says of it in a listing or a response."""
    # An ETag may come with or without its quotes and its mark of weakness.
    etag = metadata["e_tag"] or ""
    version = etag.removeprefix("W/").strip('"')
    if not version:
        version = str(int(metadata["last_modified"].timestamp()))
    return Stamp(str(url), metadata["size"], version + url.query_digest())


def open_all(urls: Sequence[Url]) -> list[RemoteFile]:
    """Opens the file at each URL. The requests go out together."""
    jobs = [functools.partial(_open, url, client) for url, client in zip(urls, clients_for(urls))]
    return event_loop.run(jobs)


async def _open(url: Url, client: Client) -> RemoteFile:
    async def attempt() -> RemoteFile:
        if url.is_http:  # a signed URL is good for GET alone, so we ask for its first byte
            response = await client.get_async(url.key, options={"range": (0, 1)})
            metadata = response.meta
        else:
            metadata = await client.head_async(url.key)
        return RemoteFile(url, _stamp_of(url, metadata), client=client)

    return await requests.retrying(url, attempt, client)


def list_below(folder: Url, *, deep: bool = True) -> Listing:
    """Lists the objects directly in a folder of a bucket, or if `deep`, those at any depth."""
    prefix = folder.key.strip("/")
    objects = _list_objects(folder, deep=deep)

    # A listing has each object's stamp, so opening one takes no further request.
    urls = [Url(folder.root, metadata["path"]) for metadata in objects]
    listing: Listing = {}
    for url, metadata, client in zip(urls, objects, clients_for(urls)):
        name = url.key.removeprefix(prefix).lstrip("/")
        listing[name] = functools.partial(RemoteFile, url, _stamp_of(url, metadata), client=client)

    # Consoles and mounts make an empty object for each folder, and for this one too.
    folder_names = {name.rpartition("/")[0] for name in listing} | {""}
    return {name: open_file for name, open_file in listing.items() if name not in folder_names}


def sizes_and_times(folder: Url) -> dict[str, tuple[int, float]]:
    """The size of each object below a folder, and when it was written, by its name from there."""
    prefix = folder.key.strip("/")
    facts = {}
    for metadata in _list_objects(folder, deep=True):
        name = metadata["path"].removeprefix(prefix).lstrip("/")
        facts[name] = (metadata["size"], metadata["last_modified"].timestamp())
    return facts


def _list_objects(folder: Url, *, deep: bool) -> Any:
    if folder.is_http:
        raise SourceError(f"{folder} is on a web server, which cannot list files. Name each one.")
    if not deep:
        return _list_one_level(folder)["objects"]
    prefix = folder.key.strip("/")
    return requests.ask(folder, lambda client: client.list(prefix or None).collect_async())


def folders_in(folder: Url) -> list[str]:
    """The names of the folders directly in one, sorted. The objects in those are not listed."""
    prefixes = _list_one_level(folder)["common_prefixes"]
    return sorted(prefix.rstrip("/").rpartition("/")[2] for prefix in prefixes)


def _list_one_level(folder: Url) -> Any:
    prefix = folder.key.strip("/")
    return requests.ask(folder, lambda client: client.list_with_delimiter_async(prefix or None))


def get_start(url: Url, size: int | None) -> tuple[bytes, int]:
    """Fetches the first `size` bytes of an object, or with None all; and gives its whole size."""

    async def request(client: Client) -> tuple[bytes, int]:
        options = {"range": (0, size)} if size else {}
        response = await client.get_async(url.key, options=options)
        whole_size = response.meta["size"]
        return bytes(await response.bytes_async()), whole_size

    return requests.ask(url, request)


def put(url: Url, path: Path) -> None:
    """Uploads a local file."""
    requests.ask(url, lambda client: client.put_async(url.key, path), "written")
