"""Entries: what the cache keeps about each of a source's files, and how a lost one is rebuilt.

A `Recipe` says which entries a step needs, and how to make each. `Entries` holds what is known of
them once `builder.build` has found or made them, opens their files, and builds one again if it
turns out to be lost.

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
from hostglobal.io.cache import long_summaries, preparation
from hostglobal.io.cache.drafts import CannotWriteError, Drafts, write_or_warn
from hostglobal.io.cache.keys import released_text_of, text_of
from hostglobal.io.cache.long_summaries import Excerpt
from hostglobal.io.cache.store import Store
from hostglobal.io.storage.files import File, LostEntryError

_MAGIC = b"HGENTRY\0"
_HEADER = struct.Struct("<8sIII")
_USUAL_SUMMARY_BYTES = 1 << 14

Summary = dict[str, Any]  # its key "sidecars", if there is one, names them after another entry
Table = bytes | Iterable[bytes]
Contents = tuple[Summary, Table]
Value = TypeVar("Value")


class Kind(NamedTuple):
    """A sort of entry. A new `version` gives all its entries other names."""

    folder: str
    version: int = 1
    doing: str = "indexing"  # for the progress bar
    unit: str = "file"

    def name_of(self, key: Any) -> str:
        """The name of the entry with that key."""
        return self._name_of_text(text_of([self.version, key]))

    def released_name_of(self, key: Any) -> str:
        """The name that release 0.1 gave to the entry, which is mostly the same."""
        return self._name_of_text(released_text_of([self.version, key]))

    def _name_of_text(self, text: str) -> str:
        return f"{self.folder}/{hashlib.sha256(text.encode()).hexdigest()[:32]}"


class Entry(NamedTuple):
    """What must be known of an entry to use it, whether it or a manifest has told us."""

    summary: Any
    table_start: int
    size: int  # of its file
    whole_summary: bytes | Excerpt | None = None  # packed, if `summary` is abridged


@dataclasses.dataclass
class Job:
    """The building of one entry."""

    name: str
    store: Store
    drafts: Drafts
    previous: Summary | None  # of the entry that was lost, and abridged if the recipe does that
    advance: Advance  # to be told of progress within a large file
    sidecars: dict[str, BinaryIO] = dataclasses.field(default_factory=dict)

    def sidecar(self, suffix: str) -> BinaryIO:
        """Opens a new sidecar, which is published just before the entry."""
        self.sidecars[suffix] = self.drafts.new()
        return self.sidecars[suffix]


def _nothing(*_: object) -> None:
    return None


class Recipe(NamedTuple):
    """The entries that a source needs, and how to make each. Functions take a file's number.

    Attributes:
      kind: That of all the entries.
      keys: For each entry, JSON of all that it depends on. If any is None, no entry is kept.
      make: Gives an entry's summary and table, and writes any sidecars.
      verify: Reads all of an entry's table and sidecars, and raises `LostEntryError` at a fault.
      recover: Is tried before `make`. It makes an entry from what the cache still has, or gives
        None.
      sizes: Those of the files, in the kind's unit, for the progress bar.
      is_network_bound: Whether making an entry mostly waits, so that several are made at once.
      abridge: Gives the little of a long summary that a start needs, or for a short one that very
        object. Manifests store its results, so they must keep their form.
    """

    kind: Kind
    keys: Sequence[Any]
    make: Callable[[int, Job], Contents]
    verify: Callable[["Entries", int], object] = _nothing
    recover: Callable[[int, Job], Contents | None] = _nothing
    sizes: Sequence[int] | None = None
    is_network_bound: bool = False
    abridge: Callable[[Summary], Summary] | None = None


class Entries:
    """A recipe's entries, by number. `builder.build` finds or builds each, and puts it here.

    Attributes:
      is_temporary: Whether they are made for this source alone, since one has no key.
      extends_another: Whether some came from another recipe's manifest, as after adding a file.
      summaries: Each one's summary, abridged if the recipe does that.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.store = Store()
        self.preparation = preparation.current()
        self.is_temporary = None in recipe.keys
        self.extends_another = False
        self.summaries: list[Summary] = [{}] * len(recipe.keys)
        self._listed: Sequence[Entry] | None = None  # all of them, as a manifest has them
        self._entries: dict[int, Entry] = {}  # those that have been put here, or asked for
        self._kept_values: dict[str, list[Any]] = {}  # of summaries that have been freed
        self._opened: dict[int, dict[str, File]] = {}  # by number, and then by suffix

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    @property
    def is_remote(self) -> bool:
        """Whether reading one waits for a store."""
        return self.store.is_remote and not self.is_temporary

    # What is known of each.

    @functools.cached_property
    def names(self) -> list[str]:
        """The name that each is stored under.

        One that a release made may have another than its key gives today. A warm start takes them
        all from its manifest, and so works none out.
        """
        kind = self.recipe.kind
        if self.is_temporary:
            return [kind.name_of(uuid.uuid4().hex) for _ in self.recipe.keys]
        return list(map(kind.name_of, self.recipe.keys))

    def get(self, number: int) -> Entry | None:
        """An entry, or None until it is found or built."""
        if number not in self._entries and self._listed is not None:
            entry = self._listed[number]
            if self._kept_values:
                kept = {key: values[number] for key, values in self._kept_values.items()}
                entry = entry._replace(summary=kept)
            return self._entries.setdefault(number, entry)
        return self._entries.get(number)

    def put(self, number: int, entry: Entry) -> None:
        self._entries[number] = entry
        self.summaries[number] = entry.summary
        self._opened.pop(number, None)

    def put_all(self, names: list[str], entries: Sequence[Entry], summaries: list[Summary]) -> None:
        """Takes all of them at once, as a manifest has them."""
        self.names = names
        self._listed = entries
        self.summaries = summaries

    def free_summaries(self, key: str) -> None:
        """Empties `summaries`, to save memory.

        Only the value of one key is kept, by which an entry that is built again is compared. So
        that must show any change in the rest.
        """
        self._kept_values = {key: [summary[key] for summary in self.summaries]}
        self.summaries[:] = [{}] * len(self.summaries)

    def known(self, number: int) -> Entry:
        """An entry that has been found or built."""
        entry = self.get(number)
        assert entry is not None
        return entry

    def whole_summary(self, number: int) -> Summary:
        """An entry's summary before it was abridged. If it was, each call parses it anew."""
        packed = self.packed_summary(number)
        if packed is None:
            return self.summaries[number]
        summary: Summary = long_summaries.unpack(packed)
        return summary

    def packed_summary(self, number: int) -> bytes | None:
        """An entry's whole summary as a manifest stores it, or None if it is not abridged."""
        entry = self.known(number)
        if entry.whole_summary is None:
            return None
        packed = long_summaries.bytes_of(entry.whole_summary)
        if packed is not None:
            return packed

        # The manifest is lost. The entry has its whole summary too, unless that is lost as well.
        with self.store.locked(self.names[number]):
            stored = self.look(number)
            if stored is None or not _agree(entry.summary, stored.summary):
                stored = self.build(number, entry.summary, self.missing(number))
            self.put(number, stored)
        return self.packed_summary(number)

    # Reading their tables and sidecars.

    def table(self, number: int) -> tuple[File, int]:
        """An entry's file, and where its table starts."""
        entry = self._entries.get(number) or self.known(number)  # mostly with no call
        return self.sidecar(number, "", entry.size), entry.table_start

    def sidecar(self, number: int, suffix: str, size: int) -> File:
        """An entry's sidecar, which must have that size; or with no suffix, its own file."""
        opened = self._opened.setdefault(number, {})
        if suffix not in opened:
            name = self.names[number]
            if suffix:
                name = self.summaries[number].get("sidecars", name)
            opened[suffix] = self.store.open(name + suffix, size)
        return opened[suffix]

    def read_or_rebuild(self, read: Callable[[np.ndarray], Value], numbers: ArrayLike) -> Value:
        """Reads some rows, and rebuilds any entry that turns out to be lost on the way.

        Args:
          read: Takes the places of some of the rows. It raises `LostEntryError` at a fault.
          numbers: For each row, the number of the entry that it needs.

        Returns:
          What `read` gives for all the rows.
        """
        numbers = np.asarray(numbers)
        all_rows = np.arange(len(numbers))
        rebuilt: set[int] = set()

        # Each turn mends at least one entry, unless another thread or host just has.
        for _ in range(len(numbers) + 1):
            with contextlib.suppress(LostEntryError):
                return read(all_rows)
            # The error does not say whose fault it is, so each entry's rows are tried alone.
            for number, rows in rows_by_value(numbers):
                self._rebuild_if_lost(number, functools.partial(read, rows), rebuilt)
        return read(all_rows)

    def _rebuild_if_lost(self, number: int, read: Callable[[], object], rebuilt: set[int]) -> None:
        """Rebuilds an entry if `read` fails, but only once: its number is added to `rebuilt`."""
        self._opened.pop(number, None)  # what is mapped may have been replaced since
        problem = _problem_in(read)
        if problem is None:
            return
        if number in rebuilt:
            raise SourceError(f"{problem} Building it again did not help; check the disk.")
        preparation.refuse_if_checking(self.preparation, problem)  # before any lock is made
        rebuilt.add(number)
        self.rebuild(number, read)

    # Finding and building one.

    def look(self, number: int) -> Entry | None:
        """Reads an entry's summary from the cache, if it is there under its name."""
        return self._read(self.names[number])

    def find(self, number: int) -> Entry | None:
        """Looks for an entry under each spelling of its key. Where it lies becomes its name."""
        entry = self.look(number)
        if entry is not None:
            return entry

        released_name = self.recipe.kind.released_name_of(self.recipe.keys[number])
        if released_name == self.names[number]:
            return None
        entry = self._read(released_name)
        if entry is not None:
            self.names[number] = released_name
        return entry

    def _read(self, name: str) -> Entry | None:
        entry = read_entry(self.store, name, self.recipe.kind.version)
        return None if entry is None else self.abridged(entry)

    def abridged(self, entry: Entry) -> Entry:
        """An entry that has its whole summary, in the form in which it is held here."""
        summary = self._abridge(entry.summary)
        if summary is entry.summary:
            return entry
        return entry._replace(summary=summary, whole_summary=long_summaries.pack(entry.summary))

    def _abridge(self, summary: Summary) -> Summary:
        return summary if self.recipe.abridge is None else self.recipe.abridge(summary)

    def missing(self, number: int) -> str:
        """The problem to report for an entry that is not found."""
        return f"{self.store.place(self.names[number])} is missing or damaged."

    def rebuild(self, number: int, read: Callable[[], object]) -> None:
        """Builds an entry again, unless `read` works once other threads or hosts are done."""
        entry = self.known(number)
        with self.store.locked(self.names[number]):
            # Whoever had the lock before may have built it, with a longer summary.
            stored = self.look(number)
            if stored is not None and _agree(entry.summary, stored.summary):
                self.put(number, stored)
            else:
                self.put(number, entry)  # which closes its files

            problem = _problem_in(read)
            if problem is not None:
                self.put(number, self.build(number, entry.summary, problem))

    def build(
        self, number: int, previous: Summary | None, problem: str, advance: Advance = _nothing
    ) -> Entry:
        """Makes an entry, and writes it to the cache or else to a temporary folder.

        Args:
          number: The entry's.
          previous: The summary that it must have again, if it was there before.
          problem: Why it is built, for errors.
          advance: Is told of progress.
        """
        prepared = self.preparation
        if previous is not None:
            preparation.refuse_if_checking(prepared, problem)

        def write(drafts: Drafts) -> Entry:
            name = self.names[number]
            job = Job(name, self.store, drafts, previous=previous, advance=advance)
            return self._make_and_publish(number, job, problem)

        # A check may recover a released entry, to see that it is sound, but keeps nothing.
        if self.is_temporary or (prepared is not None and prepared.only_checks):
            with Drafts(self.store, is_kept=False) as drafts:
                return write(drafts)
        key = self.recipe.keys[number]
        return write_or_warn(self.store, write, must_keep=prepared is not None, key=key)

    def _make_and_publish(self, number: int, job: Job, problem: str) -> Entry:
        kind = self.recipe.kind
        prepared = self.preparation
        contents = self.recipe.recover(number, job)
        is_recovered = contents is not None
        if contents is None:
            preparation.refuse_if_checking(prepared, problem)
            contents = self.recipe.make(number, job)

        # The summary goes through JSON, so that a cold start sees just what a warm one will.
        summary, table = contents
        summary = json.loads(json.dumps(summary))
        if job.previous is not None and not _agree(job.previous, self._abridge(summary)):
            raise SourceError(
                f"{problem} It is not the same when it is built again. Use the versions of "
                "libraries that first built it; or empty the cache, and start a new run."
            )

        for suffix, draft in job.sidecars.items():
            job.drafts.publish(draft, summary.get("sidecars", job.name) + suffix)
        entry = write_entry(job.drafts, job.name, kind.version, summary, table)

        if prepared is not None:
            prepared.built[kind.folder] += 0 if is_recovered else 1
            prepared.recovered += 1 if is_recovered else 0
            prepared.sound.add(job.name)
        return self.abridged(entry)


def _agree(previous: Summary, summary: Summary) -> bool:
    """Whether a summary says all that an earlier one did. A later release may say more."""
    return all(summary.get(key) == value for key, value in previous.items())


def _problem_in(read: Callable[[], object]) -> str | None:
    """Calls `read`, and gives the message of its `LostEntryError`, if it raises one."""
    try:
        read()
    except LostEntryError as error:
        return str(error)
    return None


# One entry's file.


def is_entry(store: Store, name: str) -> bool:
    """Whether a file starts as an entry does, of any kind or version."""
    start_of_file = store.read(name, len(_MAGIC))
    return start_of_file is not None and start_of_file[0] == _MAGIC


def read_entry(
    store: Store, name: str, version: int, size: int | None = _USUAL_SUMMARY_BYTES
) -> Entry | None:
    """Reads an entry's summary, or gives None unless it is there and is sound.

    At first only `size` bytes are read, or with None all. A longer summary takes a second read.
    """
    start_of_file = store.read(name, size)
    if start_of_file is None:
        return None
    content, file_size = start_of_file
    if len(content) < _HEADER.size:
        return None

    magic, stored_version, summary_size, crc = _HEADER.unpack_from(content)
    table_start = _HEADER.size + summary_size
    if magic != _MAGIC or stored_version != version or table_start > file_size:
        return None
    if table_start > len(content):
        return read_entry(store, name, version, table_start)

    stored_text = memoryview(content)[_HEADER.size : table_start]
    if zlib.crc32(stored_text) != crc:
        return None

    # A manifest may have many megabytes, so its bytes are freed before it is parsed.
    text = str(stored_text, "utf-8")
    del stored_text, content, start_of_file
    return Entry(json.loads(text), table_start, file_size)


def write_entry(drafts: Drafts, name: str, version: int, summary: Any, table: Table) -> Entry:
    """Writes and publishes an entry's own file."""
    text = json.dumps(summary, separators=(",", ":")).encode()
    head = _HEADER.pack(_MAGIC, version, len(text), zlib.crc32(text)) + text
    pieces = [table] if isinstance(table, bytes) else table
    size = drafts.write(name, itertools.chain([head], pieces))
    return Entry(summary, len(head), size)


def keep_if_writable(store: Store, name: str, version: int, summary: Any, key: Any) -> None:
    """Writes an entry that only saves time, or gives up quietly if the cache cannot be written.

    `key` has the stamps of the files that it was made from.
    """
    with contextlib.suppress(CannotWriteError), Drafts(store, is_kept=True, key=key) as drafts:
        write_entry(drafts, name, version, summary, b"")
