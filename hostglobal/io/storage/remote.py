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
import re
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any, BinaryIO

from hostglobal.base.errors import SourceError
from hostglobal.io.storage import downloads, event_loop, requests
from hostglobal.io.storage.clients import Client, client_for, clients_for
from hostglobal.io.storage.downloads import Metadata
from hostglobal.io.storage.files import File, Listing, MissingError, SeekableFile, Stamp, count_read
from hostglobal.io.storage.urls import Url

_STREAM_BUFFER_BYTES = 8 << 20
_MOST_JOINED_BYTES = 8 << 20  # beyond this, several requests side by side are quicker than one
_WANTED_PER_WASTED_BYTE = 16
_MD5 = re.compile("[0-9a-f]{32}")
_HADOOP_MARKER = "_$folder$"  # ends the name of the empty object that stands for a folder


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
    """An object in a bucket, or a file on a web server.

    Attributes:
      generation: GCS's number for its contents, once a response has given that. Listings do not.
      is_restamped: Whether the cache has given it the stamp that it first had.
    """

    def __init__(
        self, url: Url, stamp: Stamp, is_cached: bool = False, client: Client = None
    ) -> None:
        super().__init__(stamp, is_cached)
        self.url = url
        self.generation: str | None = None
        self.is_restamped = is_cached
        self._stamp_in_store = stamp  # when it was opened
        self._client = client_for(url) if client is None else client

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it without its client, which has the credentials."""
        state = {name: getattr(self, name) for name in ("stamp", "generation", "is_restamped")}
        return RemoteFile, (self.url, self._stamp_in_store, self.is_cached), state

    @property
    def has_unsteady_stamp(self) -> bool:
        """Whether its ETag may change with its metadata, as on GCS does any that is no MD5."""
        return self.url.is_on_gcs and not _MD5.fullmatch(str(self._stamp_in_store.version))

    async def get(self, start: int, stop: int) -> bytes:
        try:
            data = await downloads.fetch(self.url, self._client, start, stop, self.check)
        except MissingError:
            raise self.changed("it is gone, or is now shorter") from None
        if len(data) != stop - start:
            raise SourceError(f"{self.name} came back cut short, at byte {start + len(data)}.")
        return data

    async def find_generation(self) -> None:
        """Asks the store about the object, and so learns its generation, if it has one."""
        head = functools.partial(self._client.head_async, self.url.key)
        self.check(await requests.retrying(self.url, head, self._client))

    def check(self, metadata: Metadata) -> None:
        """Raises if a response is of other contents. Each describes the whole object."""
        stamp = _stamp_of(self.url, metadata)
        generation = metadata.get("version") if self.url.is_on_gcs else None
        if stamp == self._stamp_in_store:
            self.generation = generation
            return

        is_same_generation = generation is not None and generation == self.generation
        if stamp.size != self.size or not (self.is_cached or is_same_generation):
            raise self.changed("it has been replaced")


def _stamp_of(url: Url, metadata: Metadata) -> Stamp:
    """An object's stamp, from what obstore says of it in a listing or a response."""
    # An ETag may come with or without its quotes and its mark of weakness.
    etag = metadata["e_tag"] or ""
    version = etag.removeprefix("W/").strip('"')
    if not version:
        version = str(int(metadata["last_modified"].timestamp()))
    return Stamp(str(url), metadata["size"], version + url.query_digest())


def open_all(urls: Sequence[Url]) -> list[RemoteFile | SourceError]:
    """Opens the file at each URL. The requests go out together.

    Where there is none, or only an empty object, it gives the error to raise. In a bucket, such a
    URL may yet be a folder's.
    """
    jobs = [functools.partial(_open, url, client) for url, client in zip(urls, clients_for(urls))]
    return event_loop.run(jobs)


async def _open(url: Url, client: Client) -> RemoteFile | SourceError:
    async def attempt() -> Any:
        if url.is_http:  # a signed URL is good for GET alone, so we ask for its first byte
            response = await client.get_async(url.key, options={"range": (0, 1)})
            return response.meta
        return await client.head_async(url.key)

    try:
        metadata = await requests.retrying(url, attempt, client)
    except MissingError as error:
        return error
    try:
        file = RemoteFile(url, _stamp_of(url, metadata), client=client)
    except SourceError as error:  # it is empty
        return error
    file.check(metadata)
    return file


def find_generations(files: Sequence[RemoteFile]) -> None:
    """Has each file that does not know its generation ask for it. The requests go out together."""
    event_loop.run([file.find_generation for file in files if file.generation is None])


def list_below(folder: Url, *, deep: bool = True) -> Listing:
    """Lists the objects directly in a folder of a bucket, or if `deep`, those at any depth."""
    prefix = folder.key.strip("/")
    objects = _without_markers(folder, _list_objects(folder, deep=deep))

    # A listing has each object's stamp, so opening one takes no further request.
    urls = [Url(folder.root, metadata["path"]) for metadata in objects]
    listing: Listing = {}
    for url, metadata, client in zip(urls, objects, clients_for(urls)):
        name = url.key.removeprefix(prefix).lstrip("/")
        listing[name] = functools.partial(RemoteFile, url, _stamp_of(url, metadata), client=client)
    return listing


def _without_markers(folder: Url, objects: Sequence[Metadata]) -> list[Metadata]:
    """Leaves out the objects that consoles, mounts and Hadoop make to stand for folders."""
    # Most are named as their folder is, with a slash at the end, which obstore takes off.
    folder_keys = {folder.key.strip("/")}
    for metadata in objects:
        key = metadata["path"].rpartition("/")[0]
        while key and key not in folder_keys:
            folder_keys.add(key)
            key = key.rpartition("/")[0]
    objects = [
        metadata
        for metadata in objects
        if metadata["path"] not in folder_keys and not metadata["path"].endswith(_HADOOP_MARKER)
    ]

    # That of an empty folder then looks like an empty file, until we ask for it by that name.
    # Writers' own files, such as `_SUCCESS`, are many, and are plainly files.
    doubtful_urls = [
        Url(folder.root, metadata["path"])
        for metadata in objects
        if metadata["size"] == 0 and not metadata["path"].rpartition("/")[2].startswith(("_", "."))
    ]
    answers = open_all(doubtful_urls) if doubtful_urls else []
    marker_keys = {
        url.key for url, answer in zip(doubtful_urls, answers) if isinstance(answer, MissingError)
    }
    return [metadata for metadata in objects if metadata["path"] not in marker_keys]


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
    client = client_for(url)
    responses: list[Metadata] = []

    def job() -> Awaitable[bytes]:
        return downloads.fetch(url, client, 0, size or None, responses.append)

    # A long one may come in several responses, and another host may replace it between two.
    while True:
        responses.clear()
        (content,) = event_loop.run([job])
        if len({_stamp_of(url, metadata) for metadata in responses}) == 1:
            return content, responses[0]["size"]
