"""What the cache knows of a source's files: an entry for each, and one manifest of them all.

An entry is, in little-endian: 8 magic bytes, a version (uint32), the length and the CRC-32 of the
summary (uint32 each), the summary as JSON, and then a table that is read by range. A manifest is
an entry whose summary lists those of the others, so that a warm start reads nothing else.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import json
import logging
import os
import random
import struct
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, BinaryIO, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from hostglobal.errors import SourceError
from hostglobal.grouping import rows_by_value
from hostglobal.storage import background
from hostglobal.storage.cache import Cache
from hostglobal.storage.files import File

logger = logging.getLogger("hostglobal")

ENTRY_VERSION = 1
_MAGIC = b"HGENTRY\0"
_HEADER = struct.Struct("<8sIII")
_USUAL_SUMMARY = 1 << 14
_SCANS_AT_ONCE = 8  # where they wait for a store
_LOOKS_AT_ONCE = 32

# From a file's number to a summary and a table.
Scan = Callable[[int], tuple[dict[str, Any], bytes]]
Value = TypeVar("Value")


@dataclasses.dataclass
class Progress:
    """For `hostglobal prepare`."""

    begin: Callable[[int], None]  # with so many more files
    advance: Callable[[], object]
    # How many entries of each kind.
    built: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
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
    """An entry's name comes from `kind` and its key. With None for a key, it is not kept."""

    def __init__(self, kind: str, keys: Sequence[Any], scan: Scan) -> None:
        self._is_temporary = is_temporary = None in keys
        self._cache = Cache(is_temporary=is_temporary)
        self._kind, self._scan = kind, scan
        self._opened: dict[tuple[int, str], File] = {}
        self._names = [f"{kind}/{uuid.uuid4().hex if is_temporary else key_of(k)}" for k in keys]

    def fill(
        self, *, waits: bool, on_found: Callable[[int], object] = lambda _: None
    ) -> list[dict[str, Any]]:
        """Builds the entries that are missing, and returns the summaries of all.

        Scans run side by side if each mostly `waits` for a store.
        """
        report, manifest = progress(), f"manifests/{key_of(self._names)}"
        report.begin(len(self._names))
        found = self._read(manifest, None)
        if found is None:
            self._entries = self._gather(report, waits, on_found)
            if not self._cache.unkept:
                self._write(manifest, self._entries, b"")
            report.is_kept &= not self._cache.unkept
        else:
            self._entries = found[0]
            for _ in self._names:
                report.advance()
        self.summaries: list[dict[str, Any]] = [summary for summary, _, _ in self._entries]
        return self.summaries

    @property
    def is_remote(self) -> bool:
        return self._cache.is_remote

    def table(self, number: int) -> tuple[File, int]:
        """A file's entry, and where its table starts."""
        _, start, size = self._entries[number]
        return self.beside(number, "", size), start

    def beside(self, number: int, suffix: str, size: int) -> File:
        """A file that the scan has kept beside its entry."""
        if (file := self._opened.get((number, suffix))) is None:
            file = self._cache.open(self._names[number] + suffix, size)
            self._opened[number, suffix] = file
        return file

    @contextlib.contextmanager
    def keeping(self, number: int, suffix: str) -> Iterator[BinaryIO]:
        """For a scan: a file to fill, which then appears beside the entry."""
        with self._cache.draft() as draft:
            yield draft
            self._cache.write(self._names[number] + suffix, draft)

    def mending(self, read: Callable[[np.ndarray], Value], numbers: ArrayLike) -> Value:
        """What `read` gives for all of some rows, each of which needs the entry of its number.

        If that fails, each entry's rows are tried alone, and one that is at fault is built again.
        """
        numbers = np.asarray(numbers)
        with contextlib.suppress(SourceError):
            return read(np.arange(len(numbers)))
        for number, rows in rows_by_value(numbers):
            try:
                read(rows)
            except SourceError:
                self._rebuild(number)
        return read(np.arange(len(numbers)))

    def _rebuild(self, number: int) -> None:
        self._opened = {key: file for key, file in self._opened.copy().items() if key[0] != number}
        if (entry := self._build(number))[0] != self.summaries[number]:
            raise SourceError(
                f"{self._names[number]} in the cache was lost, and is not the same when it is "
                "built again. Use the same versions of libraries everywhere, and empty the cache."
            )
        self._entries[number] = entry

    def _build(self, number: int) -> list[Any]:
        return self._write(self._names[number], *self._scan(number))

    def _gather(
        self, report: Progress, waits: bool, on_found: Callable[[int], object]
    ) -> list[Any]:
        """In an order of this process's own, so that many share the work without a word."""

        def look(number: int) -> list[Any] | None:
            return self._read(self._names[number], _USUAL_SUMMARY)

        def entry(number: int) -> list[Any]:
            if (found := looked.pop(number, None) or look(number)) is not None:
                on_found(number)
                return found
            built.append(number)
            if len(built) == 1 and not self._is_temporary:
                _warn_if_unshared()
            return self._build(number)

        built: list[int] = []
        looked: dict[int, list[Any] | None] = {}
        entries: list[Any] = [None] * len(self._names)
        started: list[tuple[int, Future[list[Any]]]] = []
        order = random.SystemRandom().sample(range(len(entries)), len(entries))
        while order or started:
            if not waits:
                if self.is_remote and not looked:
                    jobs = {n: functools.partial(look, n) for n in order[-_LOOKS_AT_ONCE:]}
                    futures = {n: background.submit(job) for n, job in jobs.items()}
                    looked |= {n: future.result() for n, future in futures.items()}
                number = order.pop()
                entries[number] = entry(number)
            else:
                while order and len(started) < _SCANS_AT_ONCE:
                    number = order.pop()
                    started.append((number, background.submit(functools.partial(entry, number))))
                number, future = started.pop(0)
                entries[number] = future.result()
            report.advance()
        report.built[self._kind] += len(built)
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


def catalog_of(
    kind: str, settings: Any, files: Sequence[File], scan: Scan, companions: Sequence[File] = ()
) -> Catalog:
    """A filled one, whose keys have `settings`, and the stamps of a file and its companion."""
    others: list[Any] = [each.stamp for each in companions] or [None] * len(files)
    keys = [[settings, file.stamp, other] for file, other in zip(files, others)]
    catalog = Catalog(kind, keys, scan)
    catalog.fill(waits=files[0].is_remote or catalog.is_remote)
    return catalog


def key_of(data: Any) -> str:
    return hashlib.sha256(json.dumps([ENTRY_VERSION, data]).encode()).hexdigest()[:32]


def _warn_if_unshared() -> None:
    is_one_of_many = jax.distributed.is_initialized() and jax.process_count() > 1
    if is_one_of_many and not os.environ.get("HOSTGLOBAL_CACHE"):
        logger.warning(
            "Each machine is indexing or tokenizing all the data by itself. Point "
            "HOSTGLOBAL_CACHE at a folder or a URL that they share, and fill it once with "
            "`hostglobal prepare CONFIG`."
        )
