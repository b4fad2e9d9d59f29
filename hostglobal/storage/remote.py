"""A file in a bucket, or on a web server."""

import contextlib
import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from hostglobal.errors import SourceError
from hostglobal.storage import requests
from hostglobal.storage.files import File, MissingError, Stamp, View
from hostglobal.storage.requests import Url

_STREAMED_AT_ONCE = 8 << 20
_MOST_MERGED = 8 << 20


def _stamp(url: Url, meta: Mapping[str, Any]) -> Stamp:
    tag = meta["e_tag"] and meta["e_tag"].removeprefix("W/").strip('"')
    return Stamp(str(url), meta["size"], tag or str(int(meta["last_modified"].timestamp())))


class RemoteFile(File):
    is_remote = True

    def __init__(
        self, url: Url, stamp: Stamp, store: Any, *, may_be_rewritten: bool = False
    ) -> None:
        super().__init__(stamp)
        self.url = url
        self._store = store
        self._may_be_rewritten = may_be_rewritten

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its store, which has the credentials."""
        return known, (self.url, self.stamp, self._may_be_rewritten)

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return read_together([(self, start, size) for start, size in zip(starts, sizes)])

    @contextlib.contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        with io.BufferedReader(View(self), min(self.size, _STREAMED_AT_ONCE)) as stream:
            yield stream

    async def get(self, start: int, stop: int) -> bytes:
        try:
            with requests.naming_errors(self.url):
                answer = await self._store.get_async(self.url.key, options={"range": (start, stop)})
                found = _stamp(self.url, answer.meta)
                if found.size != self.size or (found != self.stamp and not self._may_be_rewritten):
                    raise self.changed("it has been replaced")
                data = bytes(await answer.bytes_async())
        except MissingError:
            raise self.changed("it is gone") from None
        if len(data) != stop - start:
            raise SourceError(f"{self.name} came back cut short, at byte {start + len(data)}.")
        return data


def known(url: Url, stamp: Stamp, may_be_rewritten: bool) -> RemoteFile:
    """A file that need not be asked for its stamp."""
    return RemoteFile(url, stamp, requests.store_of(url), may_be_rewritten=may_be_rewritten)


def read_together(wanted: Sequence[tuple[RemoteFile, int, int]]) -> list[bytes]:
    """A range of each of these files: a start and a size.

    Neighbours share a request if the gap between them is at most a sixteenth of what is wanted.
    """
    spans: list[list[Any]] = []  # a file, a start, a stop
    span_of = [0] * len(wanted)
    for i in sorted(range(len(wanted)), key=lambda i: (id(wanted[i][0]), wanted[i][1])):
        file, start, size = wanted[i]
        stop = max(start, min(start + size, file.size))
        last: list[Any] = spans[-1] if spans else [None]
        if last[0] is file and start - last[2] <= size // 16 and stop - last[1] <= _MOST_MERGED:
            last[2] = max(last[2], stop)
        else:
            spans.append([file, start, stop])
        span_of[i] = len(spans) - 1
    got = iter(requests.run([functools.partial(f.get, a, b) for f, a, b in spans if a < b]))
    found = [next(got) if start < stop else b"" for _, start, stop in spans]
    return [
        found[span][start - spans[span][1] : start - spans[span][1] + size]
        for span, (_, start, size) in zip(span_of, wanted)
    ]


def open_all(urls: Sequence[Url]) -> list[RemoteFile]:
    async def one(url: Url, store: Any) -> RemoteFile:
        with requests.naming_errors(url):
            if url.is_http:  # a signed URL is good for GET alone
                meta = (await store.get_async(url.key, options={"range": (0, 1)})).meta
            else:
                meta = await store.head_async(url.key)
        return RemoteFile(url, _stamp(url, meta), store)

    stores = {url.root: url for url in urls}
    stores = {root: requests.store_of(url) for root, url in stores.items()}
    return requests.run([functools.partial(one, url, stores[url.root]) for url in urls])


def list_below(folder: Url) -> dict[str, "functools.partial[RemoteFile]"]:
    """Each object at any depth, by its name from there on, with a function that opens it."""
    if folder.is_http:
        raise SourceError(f"{folder} is on a web server, which cannot list files. Name each one.")
    store, prefix = requests.store_of(folder), folder.key.strip("/")

    async def everything() -> Any:
        with requests.naming_errors(folder):
            return await store.list(prefix or None).collect_async()

    found = {}
    for meta in requests.run([everything])[0]:
        url = Url(folder.root, meta["path"])
        name = meta["path"].removeprefix(prefix).lstrip("/")
        found[name] = functools.partial(RemoteFile, url, _stamp(url, meta), store)
    # Consoles and mounts make an empty object for each folder.
    folders = {name.rpartition("/")[0] for name in found}
    return {name: opener for name, opener in found.items() if name and name not in folders}


def get_start(url: Url, size: int | None) -> tuple[bytes, int]:
    """The first bytes of an object, or with None all of them; and its size."""
    store = requests.store_of(url)

    async def get() -> tuple[bytes, int]:
        with requests.naming_errors(url):
            answer = await store.get_async(url.key, options={"range": (0, size)} if size else {})
            total = answer.meta["size"]
            return bytes(await answer.bytes_async()), total

    return requests.run([get])[0]


def put(url: Url, content: BinaryIO) -> None:
    store = requests.store_of(url)

    async def send() -> None:
        with requests.naming_errors(url):
            await store.put_async(url.key, content)

    requests.run([send])
