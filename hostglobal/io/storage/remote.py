"""A file in a bucket, or on a web server."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from hostglobal.base.errors import SourceError
from hostglobal.io.storage import requests
from hostglobal.io.storage.files import File, MissingError, SeekableFile, Stamp
from hostglobal.io.storage.requests import Url

_STREAMED_AT_ONCE = 8 << 20
_MOST_MERGED = 8 << 20

Listing = dict[str, Callable[[], File]]  # by its name from a folder on, a way to open each file


def _stamp(url: Url, meta: Mapping[str, Any]) -> Stamp:
    tag = meta["e_tag"] and meta["e_tag"].removeprefix("W/").strip('"')
    version = tag or str(int(meta["last_modified"].timestamp()))
    return Stamp(str(url), meta["size"], version + url.query_digest())


class RemoteFile(File):
    is_remote = True

    def __init__(self, url: Url, stamp: Stamp, is_cached: bool = False, store: Any = None) -> None:
        super().__init__(stamp, is_cached)
        self.url = url
        self._store = store or requests.store_of(url)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its store, which has the credentials."""
        return RemoteFile, (self.url, self.stamp, self.is_cached)

    def read(self, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return read_together([(self, start, size) for start, size in zip(starts, sizes)])

    @contextlib.contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        with io.BufferedReader(SeekableFile(self), min(self.size, _STREAMED_AT_ONCE)) as stream:
            yield stream

    async def get(self, start: int, stop: int) -> bytes:
        async def attempt() -> bytes:
            answer = await self._store.get_async(self.url.key, options={"range": (start, stop)})
            found = _stamp(self.url, answer.meta)
            if found.size != self.size or (found != self.stamp and not self.is_cached):
                raise self.changed("it has been replaced")
            return bytes(await answer.bytes_async())

        try:
            data = await requests.retrying(self.url, attempt, self._store)
        except MissingError:
            raise self.changed("it is gone, or is now shorter") from None
        if len(data) != stop - start:
            raise SourceError(f"{self.name} came back cut short, at byte {start + len(data)}.")
        return data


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
        if url.is_http:  # a signed URL is good for GET alone
            meta = (await store.get_async(url.key, options={"range": (0, 1)})).meta
        else:
            meta = await store.head_async(url.key)
        return RemoteFile(url, _stamp(url, meta), store=store)

    jobs = [
        (url, functools.partial(one, url, x), x) for url, x in zip(urls, requests.stores_of(urls))
    ]
    return requests.run([functools.partial(requests.retrying, *job) for job in jobs])


def list_below(folder: Url, *, deep: bool = True) -> Listing:
    """Each object in it, or if `deep` at any depth."""
    if folder.is_http:
        raise SourceError(f"{folder} is on a web server, which cannot list files. Name each one.")
    prefix = folder.key.strip("/")
    if deep:
        listed = requests.ask(folder, lambda store: store.list(prefix or None).collect_async())
    else:
        listed = requests.ask(folder, lambda x: x.list_with_delimiter_async(prefix or None))[
            "objects"
        ]
    urls = [Url(folder.root, meta["path"]) for meta in listed]
    found: Listing = {}
    for url, meta, store in zip(urls, listed, requests.stores_of(urls)):
        name = meta["path"].removeprefix(prefix).lstrip("/")
        found[name] = functools.partial(RemoteFile, url, _stamp(url, meta), store=store)
    # Consoles and mounts make an empty object for each folder.
    folders = {name.rpartition("/")[0] for name in found}
    return {name: opener for name, opener in found.items() if name and name not in folders}


def get_start(url: Url, size: int | None) -> tuple[bytes, int]:
    """The first bytes of an object, or with None all of them; and its size."""

    async def get(store: Any) -> tuple[bytes, int]:
        answer = await store.get_async(url.key, options={"range": (0, size)} if size else {})
        total = answer.meta["size"]
        return bytes(await answer.bytes_async()), total

    return requests.ask(url, get)


def put(url: Url, path: Path) -> None:
    requests.ask(url, lambda store: store.put_async(url.key, path))
