"""Keeps what one pass over a file has fetched or worked out, for the passes that follow it.

On an empty cache, a file is gone through to index it, again to filter it, and again to tokenize it.
So each source of files has a `Spool`, which holds two things for those passes, in scratch files:

- a `Copy` of whatever they fetch of a remote file. They read it `through` the spool;
- *tapes* of what they make of a file, such as its decompressed contents or its parsed records.

All of that only saves time. Where there is no room for it, a pass reads the file itself.

A spool is freed with its source. A source may outlive its passes by weeks, though, and nothing says
which pass is the last. So all spools are emptied once the process has made none for a minute.

The functions here find a file's spool among all that are alive, so two sources of one file, such as
those of two loaders, fetch it once.
"""

import contextlib
import contextvars
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from hostglobal.io.storage.copies import CopiedFile, Copy
from hostglobal.io.storage.files import File, Stamp
from hostglobal.io.storage.local import LocalFile
from hostglobal.io.storage.scratch import Allowance, Scratch, Tape

# Each kind has its own, so that tapes never crowd out the copies, which save more.
FOR_COPIES = Allowance(most_bytes=32 << 30, share_of_free=1 / 4)
FOR_TAPES = Allowance(most_bytes=8 << 30, share_of_free=1 / 8)

_IDLE_SECONDS = 60.0
_SWEEP_SECONDS = 5.0

Result = TypeVar("Result")


class Spool:
    """What the passes over some files keep. It takes no room until one of them is read.

    Attributes:
      is_pinned: Whether `spooling` holds it. Then it is never emptied for being idle, and it takes
        what the spools of sources would, since it outlasts them.
      copies: By the stamp of each file.
      tapes: By the stamp of each file, and the name of what is on them.
    """

    def __init__(self, files: Sequence[File], *, is_pinned: bool = False) -> None:
        self._files = files
        self.is_pinned = is_pinned
        self.empty()
        _state.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, ([],)  # a loader's worker makes no pass

    def empty(self) -> None:
        """Lets go of all that it holds. A pass that is under way keeps what it is reading."""
        self.copies: dict[Stamp, Copy] = {}
        self.tapes: dict[tuple[Stamp, Hashable], Tape] = {}
        self._scratches: dict[Allowance, Scratch] = {}

    @property
    def is_empty(self) -> bool:
        return not self._scratches and not self.tapes

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """Those of its files."""
        return frozenset(file.name for file in self._files)

    def scratch_for(self, allowance: Allowance, size: int) -> Scratch | None:
        """Its scratch file under an allowance, if that has room for so many more bytes."""
        with _state.lock:
            scratch = self._scratch_if_room(allowance, size)
            if scratch is not None:
                return scratch

            # Older sources are mostly done with their passes, so they make way, the oldest first.
            for other in reversed(_state.spools()):
                if other is self:
                    break
                if not other.is_pinned and allowance in other._scratches:
                    other._give_up(allowance)
                    scratch = self._scratch_if_room(allowance, size)
                    if scratch is not None:
                        break
            return scratch

    def _scratch_if_room(self, allowance: Allowance, size: int) -> Scratch | None:
        if not allowance.has_room(size):
            return None
        if allowance not in self._scratches:
            scratch = allowance.new_file()
            if scratch is None:
                return None
            self._scratches[allowance] = scratch
            _state.start_sweeping()
        return self._scratches[allowance]

    def _give_up(self, allowance: Allowance) -> None:
        del self._scratches[allowance]
        if allowance is FOR_COPIES:
            self.copies = {}
        else:
            self.tapes = {}

    def make_room_for(self, file: File) -> Copy | None:
        """Its copy of a remote file, which may have nothing yet; or None if there is no room."""
        with _state.lock:
            if file.stamp not in self.copies:
                scratch = self.scratch_for(FOR_COPIES, file.size)
                place = None if scratch is None else scratch.reserve(file.size)
                if scratch is None or place is None:
                    return None
                self.copies[file.stamp] = Copy(scratch, place)
            return self.copies[file.stamp]


@contextlib.contextmanager
def spooling(files: Sequence[File], copies: Mapping[Stamp, Copy] | None = None) -> Iterator[Spool]:
    """A spool for whichever sources read these files inside. It starts with any `copies`."""
    spool = Spool(files, is_pinned=True)
    spool.copies.update(copies or {})
    try:
        yield spool
    finally:
        _state.remove(spool)


# Copies.


def through(file: File) -> File:
    """The file as a pass should read it: by way of its copy, if it is remote and there is room."""
    _state.note_use()
    if not file.is_remote:
        return file
    copy = _copy_of(file)
    if copy is None:
        spool = _spool_for(file)
        copy = None if spool is None else spool.make_room_for(file)
    return file if copy is None else CopiedFile(file, copy)


def fetch_together(file: File, ranges: Sequence[tuple[int, int]]) -> None:
    """Fetches at once some ranges that a pass would ask for in turn. Each is a start and a size."""
    copied = through(file)
    if isinstance(copied, CopiedFile):
        copied.fill([(start, start + size) for start, size in ranges])


def if_copied(file: File) -> File:
    """The file as anyone may read it: by way of its copy, but only if a pass has begun one."""
    copy = _copy_of(file) if file.is_remote else None
    return if_in_pass(file) if copy is None else CopiedFile(file, copy)


def _copy_of(file: File) -> Copy | None:
    for spool in _state.spools():
        copy = spool.copies.get(file.stamp)
        if copy is not None:
            return copy
    return None


def _spool_for(file: File) -> Spool | None:
    """The spool that should take what is kept of a file: a pinned one, or else the newest."""
    candidates = [spool for spool in _state.spools() if file.name in spool.names]
    return max(candidates, key=lambda spool: spool.is_pinned, default=None)


# Some steps call `fetch`, as a loader does: to try a user's function, or to read a few records.

_is_in_pass = contextvars.ContextVar("is_in_pass", default=False)


@contextlib.contextmanager
def as_a_pass() -> Iterator[None]:
    """Has the examples that this thread fetches inside read as a pass would read them."""
    token = _is_in_pass.set(True)
    try:
        yield
    finally:
        _is_in_pass.reset(token)


def if_in_pass(file: File) -> File:
    """The file as `fetch` should read a part of it. Nothing is kept of a loader's reads."""
    return through(file) if _is_in_pass.get() else file


def for_another_thread(job: Callable[[], Result]) -> Callable[[], Result]:
    """A job that runs `as_a_pass` if this thread does now."""
    return as_a_pass()(job) if _is_in_pass.get() else job


# Tapes.


def new_tape(file: File, expected_size: int) -> Tape | None:
    """An empty tape for something that is made from a file, if there seems to be room."""
    _state.note_use()
    spool = _spool_for(file)
    scratch = None if spool is None else spool.scratch_for(FOR_TAPES, expected_size)
    return None if scratch is None else Tape(scratch)


def keep_tape(file: File, name: Hashable, tape: Tape) -> None:
    """Keeps a tape that is complete, for `tape_of` to find."""
    spool = _spool_for(file)
    with _state.lock:
        if spool is not None and not spool.is_empty:
            spool.tapes[file.stamp, name] = tape


def tape_of(file: File, name: Hashable) -> Tape | None:
    """The tape that was kept of a file under some name, if it still is."""
    for spool in _state.spools():
        tape = spool.tapes.get((file.stamp, name))
        if tape is not None:
            if isinstance(file, LocalFile):
                file.check()  # as reading the file would
            return tape
    return None


# Emptying the spools when they are idle.


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Marks a pass over a file, during which no spool is idle, however long it takes."""
    this_pass = object()
    _state.passes.add(this_pass)
    try:
        yield
    finally:
        _state.note_use()
        _state.passes.discard(this_pass)  # with no lock, since the collector may end a pass


class _State:
    """All of a process's spools, and the thread that empties them. It keeps none alive."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.passes: set[object] = set()
        self._spools = weakref.WeakKeyDictionary[Spool, None]()  # as a set that keeps its order
        self._last_use = time.monotonic()
        self._is_sweeping = False

    def spools(self) -> list[Spool]:
        """Those that are alive, the newest first."""
        with self.lock:
            return list(self._spools)[::-1]

    def add(self, spool: Spool) -> None:
        with self.lock:
            self._spools[spool] = None

    def remove(self, spool: Spool) -> None:
        with self.lock:
            self._spools.pop(spool, None)
            spool.empty()

    def note_use(self) -> None:
        self._last_use = time.monotonic()

    def start_sweeping(self) -> None:
        with self.lock:
            if not self._is_sweeping:
                self._is_sweeping = True
                threading.Thread(target=self._keep_sweeping, name="spool", daemon=True).start()

    def _keep_sweeping(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            with self.lock:
                self.sweep()
                if all(spool.is_empty for spool in self.spools()):
                    self._is_sweeping = False
                    return

    def sweep(self) -> None:
        """Empties the spools of sources, if the process has made no pass for a while."""
        if self.passes or time.monotonic() - self._last_use < _IDLE_SECONDS:
            return
        for spool in self.spools():
            if not spool.is_pinned:
                spool.empty()

    def start_anew(self) -> None:
        """A forked child must not write where its parent does, nor keep its parent's files."""
        for spool in list(self._spools):  # another thread may have held the lock
            spool.empty()
        _State.__init__(self)


_state = _State()
os.register_at_fork(after_in_child=_state.start_anew)
