"""What the cache knows of a source's files: an entry for each, and one manifest of them all.

An entry is, in little-endian: 8 magic bytes, a version (uint32), the length and the CRC-32 of the
summary (uint32 each), the summary as JSON, and then a table that is read by range. A manifest is
an entry whose summary lists those of the others, so that a warm start reads nothing else.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
import json
import logging
import os
import random
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from hostglobal.storage import background
from hostglobal.storage.cache import Cache
from hostglobal.storage.files import File

logger = logging.getLogger("hostglobal")

ENTRY_VERSION = 1
_MAGIC = b"HGENTRY\0"
_HEADER = struct.Struct("<8sIII")
_USUAL_SUMMARY = 1 << 14
_SCANS_AT_ONCE = 8  # where they wait for a store

Scan = Callable[
    [int], tuple[dict[str, Any], bytes]
]  # from a file's number to a summary and a table


@dataclasses.dataclass
class Progress:
    """For `hostglobal prepare`."""

    begin: Callable[[int], None]  # with so many more files
    advance: Callable[[], object]
    built: int = 0
    is_kept: bool = True


_progress: contextvars.ContextVar[Progress | None] = contextvars.ContextVar(
    "progress", default=None
)


@contextlib.contextmanager
def reporting(progress: Progress) -> Iterator[None]:
    token = _progress.set(progress)
    try:
        yield
    finally:
        _progress.reset(token)


def progress() -> Progress:
    return _progress.get() or Progress(lambda _: None, lambda: None)


class Catalog:
    """An entry's key has `kind`, `settings`, and the stamps of its file and its companion."""

    def __init__(
        self,
        kind: str,
        settings: Any,
        files: Sequence[File],
        scan: Scan,
        companions: Sequence[File] = (),
    ) -> None:
        self._cache = Cache()
        self._scan = scan
        self._opened: dict[int, File] = {}
        others: list[Any] = [each.stamp for each in companions] or [None] * len(files)
        self._names = [
            f"{kind}/{_key([settings, file.stamp, other])}" for file, other in zip(files, others)
        ]
        report, manifest = progress(), f"manifests/{_key(self._names)}"
        report.begin(len(files))
        found = self._read(manifest, None)
        if found is None:
            self._entries = self._gather(report, self._cache.is_remote or files[0].is_remote)
            if not self._cache.unkept:
                self._write(manifest, self._entries, b"")
            report.is_kept &= not self._cache.unkept
        else:
            self._entries = found[0]
            for _ in files:
                report.advance()
        self.summaries: list[dict[str, Any]] = [summary for summary, _, _ in self._entries]

    @property
    def is_remote(self) -> bool:
        return self._cache.is_remote

    def table(self, number: int) -> tuple[File, int]:
        """A file's entry, and where its table starts."""
        _, start, size = self._entries[number]
        if (file := self._opened.get(number)) is None:
            file = self._opened[number] = self._cache.open(self._names[number], size)
        return file, start

    def build(self, number: int) -> list[Any]:
        """Also for an entry that turns out to be damaged or gone."""
        self._opened.pop(number, None)
        return self._write(self._names[number], *self._scan(number))

    def _gather(self, report: Progress, waits: bool) -> list[Any]:
        """In an order of this process's own, so that many share the work without a word."""

        def entry(number: int) -> list[Any]:
            if (found := self._read(self._names[number], _USUAL_SUMMARY)) is None:
                built.append(number)
                if len(built) == 1:
                    _warn_if_unshared()
                found = self.build(number)
            return found

        built: list[int] = []
        entries: list[Any] = [None] * len(self._names)
        started: list[tuple[int, Future[list[Any]]]] = []
        order = random.SystemRandom().sample(range(len(entries)), len(entries))
        while order or started:
            if not waits:
                number = order.pop()
                entries[number] = entry(number)
            else:
                while order and len(started) < _SCANS_AT_ONCE:
                    started.append((n := order.pop(), background.submit(lambda n=n: entry(n))))  # type: ignore[misc]
                number, future = started.pop(0)
                entries[number] = future.result()
            report.advance()
        report.built += len(built)
        return entries

    def _read(self, name: str, size: int | None) -> list[Any] | None:
        """A summary, where its table starts, and the entry's size. None unless it is whole."""
        if (found := self._cache.start_of(name, size)) is None or len(found[0]) < _HEADER.size:
            return None
        content, total = found
        magic, version, length, crc = _HEADER.unpack_from(content)
        start = _HEADER.size + length
        if (magic, version) != (_MAGIC, ENTRY_VERSION) or start > total:
            return None
        if start > len(content):
            return self._read(name, start)
        text = content[_HEADER.size : start]
        return [json.loads(text), start, total] if zlib.crc32(text) == crc else None

    def _write(self, name: str, summary: Any, table: bytes) -> list[Any]:
        text = json.dumps(summary, separators=(",", ":")).encode()
        head = _HEADER.pack(_MAGIC, ENTRY_VERSION, len(text), zlib.crc32(text)) + text
        self._cache.write(name, head + table)
        return [json.loads(text), len(head), len(head) + len(table)]


def _key(data: Any) -> str:
    return hashlib.sha256(json.dumps([ENTRY_VERSION, data]).encode()).hexdigest()[:32]


def _warn_if_unshared() -> None:
    is_one_of_many = jax.distributed.is_initialized() and jax.process_count() > 1
    if is_one_of_many and not os.environ.get("HOSTGLOBAL_CACHE"):
        logger.warning(
            "Each machine is indexing all the data by itself. Point HOSTGLOBAL_CACHE at a folder "
            "or a URL that they share, and fill it once with `hostglobal prepare CONFIG`."
        )
