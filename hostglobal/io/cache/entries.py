"""Entries: what the cache keeps about each of a source's files, and how a lost one is rebuilt.

An entry is, in little-endian: 8 magic bytes, its kind's version (uint32), the length and the CRC-32
of its *summary* (uint32 each), the summary as JSON, and then a *table* that is read by range and
has checksums of its own. Large data lies in *sidecars*, files named after it, which appear first.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import struct
import uuid
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.base.errors import SourceError
from hostglobal.base.grouping import rows_by_value
from hostglobal.base.progress import Advance
from hostglobal.io.cache import preparation
from hostglobal.io.cache.drafts import CannotWriteError, Drafts, write_or_warn
from hostglobal.io.cache.keys import released_text_of, text_of
from hostglobal.io.cache.store import Store
from hostglobal.io.storage.files import File, LostEntryError

_MAGIC = b"HGENTRY\0"
_HEADER = struct.Struct("<8sIII")
_USUAL_SUMMARY = 1 << 14

Summary = dict[str, Any]  # its key "sidecars", if there is one, names them after another entry
Table = bytes | Iterable[bytes]
Contents = tuple[Summary, Table]
Value = TypeVar("Value")


class Kind(NamedTuple):
    folder: str
    version: int = 1
    doing: str = "indexing"  # for the progress bar
    unit: str = "file"

    def name_of(self, key: Any) -> str:
        return self._name_of_text(text_of([self.version, key]))

    def released_name_of(self, key: Any) -> str:
        """The name that release 0.1 gave to the entry, which is mostly the same."""
        return self._name_of_text(released_text_of([self.version, key]))

    def _name_of_text(self, text: str) -> str:
        return f"{self.folder}/{hashlib.sha256(text.encode()).hexdigest()[:32]}"


class Entry(NamedTuple):
    summary: Any
    table_start: int
    size: int


@dataclasses.dataclass
class Job:
    """The building of one entry."""

    name: str
    store: Store
    drafts: Drafts
    previous: Summary | None  # of the entry that was lost
    advance: Advance  # to be told of progress within a large file
    sidecars: dict[str, BinaryIO] = dataclasses.field(default_factory=dict)

    def sidecar(self, suffix: str) -> BinaryIO:
        self.sidecars[suffix] = self.drafts.new()
        return self.sidecars[suffix]


def _nothing(*_: object) -> None:
    return None


class Recipe(NamedTuple):
    """The entries that a source needs, and how to make each. Functions take a file's number."""

    kind: Kind
    keys: Sequence[Any]  # JSON of all that an entry depends on; with a None, none is kept
    make: Callable[[int, Job], Contents]
    # Reads all of an entry's table and sidecars, and raises `LostEntryError` at a fault.
    verify: Callable[["Entries", int], object] = _nothing
    # Is tried first, and makes an entry from what the cache still has, or gives None.
    recover: Callable[[int, Job], Contents | None] = _nothing
    sizes: Sequence[int] | None = None  # of the files, in the kind's unit
    is_network_bound: bool = False  # so that several are best made at once


class Entries:
    """A recipe's entries. `builder.build` finds or builds each, and puts it here."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.store, self.preparation = recipe, Store(), preparation.current()
        self.is_temporary = None in recipe.keys
        keys = [uuid.uuid4().hex for _ in recipe.keys] if self.is_temporary else recipe.keys
        self.names = list(map(recipe.kind.name_of, keys))
        self.summaries: list[Summary] = [{}] * len(keys)
        self._entries: dict[int, Entry] = {}
        self._opened: dict[int, dict[str, File]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    def put(self, number: int, entry: Entry) -> None:
        self._entries[number], self.summaries[number] = entry, entry.summary
        self._opened.pop(number, None)

    def get(self, number: int) -> Entry | None:
        return self._entries.get(number)

    @property
    def is_remote(self) -> bool:
        return self.store.is_remote and not self.is_temporary

    def table(self, number: int) -> tuple[File, int]:
        """An entry's file, and where its table starts."""
        entry = self._entries[number]
        return self.sidecar(number, "", entry.size), entry.table_start

    def sidecar(self, number: int, suffix: str, size: int) -> File:
        opened = self._opened.setdefault(number, {})
        if suffix not in opened:
            name = self.names[number]
            name = self.summaries[number].get("sidecars", name) if suffix else name
            opened[suffix] = self.store.open(name + suffix, size)
        return opened[suffix]

    def read_or_rebuild(self, read: Callable[[np.ndarray], Value], numbers: ArrayLike) -> Value:
        """What `read` gives for all of some rows, each of which needs the entry of its number.

        If an entry turns out to be lost, each entry's rows are tried alone, to find and rebuild it.
        """
        numbers, rebuilt = np.asarray(numbers), set[int]()
        for _ in range(len(numbers) + 1):
            with contextlib.suppress(LostEntryError):
                return read(np.arange(len(numbers)))
            for number, rows in rows_by_value(numbers):
                self._opened.pop(number, None)  # what is mapped may have been replaced since
                if (problem := _problem(functools.partial(read, rows))) is None:
                    continue
                if number in rebuilt:
                    raise SourceError(f"{problem} Building it again did not help; check the disk.")
                preparation.refuse_if_checking(self.preparation, problem)  # before any lock is made
                rebuilt.add(number)
                self.rebuild(number, functools.partial(read, rows))
        return read(np.arange(len(numbers)))

    def rebuild(self, number: int, read: Callable[[], object]) -> None:
        """Builds an entry again, unless `read` works once other threads or hosts are done."""
        entry = self._entries[number]
        with self.store.locked(self.names[number]):
            found = self.look(number)
            self.put(number, found if found and _agree(entry.summary, found.summary) else entry)
            if (problem := _problem(read)) is not None:
                self.put(number, self.build(number, entry.summary, problem))

    def look(self, number: int) -> Entry | None:
        return read_entry(self.store, self.names[number], self.recipe.kind.version)

    def look_for_released(self, number: int) -> Entry | None:
        """The entry under its key's released spelling. If it is there, that becomes its name."""
        kind = self.recipe.kind
        name = kind.released_name_of(self.recipe.keys[number])
        if name == self.names[number]:
            return None
        entry = read_entry(self.store, name, kind.version)
        if entry is not None:
            self.names[number] = name
        return entry

    def build(
        self,
        number: int,
        previous: Summary | None,
        problem: str,
        advance: Advance = _nothing,
    ) -> Entry:
        """`previous` is the summary that it must have again, and `problem` says why it is built."""
        name, recipe, prepared = self.names[number], self.recipe, self.preparation
        if previous is not None:
            preparation.refuse_if_checking(prepared, problem)

        def write(drafts: Drafts) -> Entry:
            job = Job(name, self.store, drafts, previous, advance)
            if (recovered := recipe.recover(number, job)) is None:
                preparation.refuse_if_checking(prepared, problem)
            summary, table = recovered or recipe.make(number, job)
            summary = json.loads(json.dumps(summary))
            if job.previous is not None and not _agree(job.previous, summary):
                raise SourceError(
                    f"{problem} It is not the same when it is built again. Use the versions of "
                    "libraries that first built it; or empty the cache, and start a new run."
                )
            for suffix, draft in job.sidecars.items():
                drafts.publish(draft, summary.get("sidecars", name) + suffix)
            entry = write_entry(drafts, name, recipe.kind.version, summary, table)
            if prepared is not None:
                prepared.built[recipe.kind.folder] += recovered is None
                prepared.recovered += recovered is not None
                prepared.sound.add(name)
            return entry

        if self.is_temporary or (prepared is not None and prepared.only_checks):
            with Drafts(self.store, is_kept=False) as drafts:
                return write(drafts)
        key = recipe.keys[number]
        return write_or_warn(self.store, write, must_keep=prepared is not None, key=key)


def read_entry(
    store: Store, name: str, version: int, size: int | None = _USUAL_SUMMARY
) -> Entry | None:
    """None unless it is there, and its summary is sound. At first only `size` bytes are read."""
    if (found := store.read(name, size)) is None or len(found[0]) < _HEADER.size:
        return None
    content, total = found
    magic, found_version, length, crc = _HEADER.unpack_from(content)
    start = _HEADER.size + length
    if (magic, found_version) != (_MAGIC, version) or start > total:
        return None
    if start > len(content):
        return read_entry(store, name, version, start)
    text = content[_HEADER.size : start]
    return Entry(json.loads(text), start, total) if zlib.crc32(text) == crc else None


def keep_if_writable(store: Store, name: str, version: int, summary: Any, key: Any) -> None:
    """Writes an entry that only saves time, or gives up quietly if the cache cannot be written.

    `key` has the stamps of the files that it was made from.
    """
    with contextlib.suppress(CannotWriteError), Drafts(store, is_kept=True, key=key) as drafts:
        write_entry(drafts, name, version, summary, b"")


def write_entry(drafts: Drafts, name: str, version: int, summary: Any, table: Table) -> Entry:
    text = json.dumps(summary, separators=(",", ":")).encode()
    head = _HEADER.pack(_MAGIC, version, len(text), zlib.crc32(text)) + text
    size = drafts.write(
        name, itertools.chain([head], [table] if isinstance(table, bytes) else table)
    )
    return Entry(summary, len(head), size)


def _agree(previous: Summary, summary: Summary) -> bool:
    """A later release may say more."""
    return all(summary.get(key) == value for key, value in previous.items())


def _problem(read: Callable[[], object]) -> str | None:
    try:
        read()
    except LostEntryError as error:
        return str(error)
    return None
