"""The one way in which entries get into the cache, for a run and for `hostglobal prepare`.

A *manifest* is an entry whose summary lists a source's other entries, so that a warm start reads
nothing else.
"""

import functools
import logging
import random
import sys
from collections.abc import Sequence
from typing import Any

from hostglobal.base import settings
from hostglobal.base.errors import SourceError
from hostglobal.base.progress import Advance, progress_bar
from hostglobal.io.cache import drafts, preparation, replacements, temporary
from hostglobal.io.cache.entries import Entries, Entry, Kind, Recipe, keep_if_writable, read_entry
from hostglobal.io.cache.preparation import CheckFailedError
from hostglobal.io.cache.store import Store
from hostglobal.io.storage import background
from hostglobal.io.storage.files import File, LostEntryError

logger = logging.getLogger("hostglobal")

_MANIFEST = Kind("manifests")
_BUILT_AT_ONCE = 8  # where building mostly waits for a store
_LOOKS_AT_ONCE = 32


def build(recipe: Recipe) -> Entries:
    """A recipe's entries, of which those that the cache lacks are built."""
    temporary.clean_up_at_start()
    entries = Entries(recipe)
    store, prepared = entries.store, entries.preparation
    if entries.is_temporary and prepared is not None:
        raise SourceError(
            f"a run would be {recipe.kind.doing} at every start, since what is made from a "
            "function is cached only if it has a version. Give each function a version, as in "
            "{function: NAME, version: 1}. If it has one, see the warning above."
        )
    listed = None if entries.is_temporary else _listed_entries(entries)
    if listed is not None and prepared is None:
        for number, entry in enumerate(listed):
            entries.put(number, entry)
        return entries
    may_write = not entries.is_temporary and not (prepared and prepared.only_checks)
    if may_write:
        drafts.remove_abandoned(store, of_earlier_releases=False)
    _Filling(entries, listed).run()
    found = list(map(entries.get, range(len(entries.names))))
    if None in found:
        raise CheckFailedError(f"{found.count(None)} entries are missing.")
    is_partial = prepared is not None and prepared.is_partial
    if may_write and not is_partial and not store.unkept and found != listed:
        name = _MANIFEST.name_of(entries.names)
        # Without a manifest, a start is slower, but builds nothing.
        keep_if_writable(store, name, _MANIFEST.version, found, recipe.keys)
    return entries


def _listed_entries(entries: Entries) -> list[Entry] | None:
    """What the manifest has, under the present names or else under the released ones."""
    listed = read_manifest(entries.store, entries.names)
    if listed is None:
        released_names = list(map(entries.recipe.kind.released_name_of, entries.recipe.keys))
        if released_names != entries.names:
            listed = read_manifest(entries.store, released_names)
        if listed is not None:
            entries.names = released_names
    return listed


def keep_file(store: Store, name: str, content: bytes, key: Any = None) -> None:
    """Keeps what is no entry, but a small file that is read and checked whole.

    `key` has the stamps of the files that it was made from, if any.
    """
    prepared = preparation.current()
    drafts.write_or_warn(
        store, lambda writer: writer.write(name, [content]), must_keep=prepared is not None, key=key
    )
    if prepared is not None:
        prepared.built[name.partition("/")[0]] += 1


def keys_of(files: Sequence[File], options: Any, companions: Sequence[File] = ()) -> list[Any]:
    """For entries that depend on `options`, on a file, and on its companion if it has one."""
    replacements.restamp([*files, *companions])
    others: list[Any] = [each.stamp for each in companions] or [None] * len(files)
    return [[options, file.stamp, other] for file, other in zip(files, others)]


def read_manifest(store: Store, names: Sequence[str]) -> list[Entry] | None:
    found = read_entry(store, _MANIFEST.name_of(names), _MANIFEST.version, None)
    return found and [Entry(*each) for each in found.summary]


class _Filling:
    """Takes the files in an order of this process's own, so that many can share the work unasked.

    `listed` is what the manifest has, if there is one.
    """

    def __init__(self, entries: Entries, listed: list[Entry] | None) -> None:
        self._entries, self._listed, self._recipe = entries, listed, entries.recipe
        self._sizes = self._recipe.sizes or [1] * len(entries.names)
        self._has_warned = entries.is_temporary

    def run(self) -> None:
        entries, kind, count = self._entries, self._recipe.kind, len(self._sizes)
        at_once = _LOOKS_AT_ONCE if entries.is_remote else 1
        numbers = range(0 if entries.is_temporary else count)
        for number, found in enumerate(background.in_parallel(self._look, numbers, at_once)):
            if found is not None:
                entries.put(number, found)
        if entries.preparation is not None:
            entries.preparation.built[kind.folder] += 0
        order = random.SystemRandom().sample(range(count), count)
        at_once = _BUILT_AT_ONCE if self._recipe.is_network_bound else 1
        is_shown = not (entries.preparation and entries.preparation.is_partial)
        with progress_bar(kind.doing, sum(self._sizes), kind.unit, is_shown=is_shown) as advance:
            settle = functools.partial(self._settle, advance)
            for _ in background.in_parallel(settle, order, at_once):
                pass

    def _look(self, number: int) -> Entry | None:
        return self._entries.look(number) or self._entries.look_for_released(number)

    def _settle(self, advance: Advance, number: int) -> None:
        done, entries, prepared = 0, self._entries, self._entries.preparation

        def advance_within(amount: int, tokens: int = 0) -> None:
            nonlocal done
            done += amount
            advance(amount, tokens)
            if prepared is not None:
                prepared.tokens += tokens

        try:
            if entries.get(number) is None:
                entries.put(number, self._missing(number, advance_within))
            elif prepared is not None and entries.names[number] not in prepared.sound:
                self._verify(number)
        except CheckFailedError:
            pass  # so that a check finds the other faults too
        except SourceError as error:
            if prepared is not None:
                prepared.failure = error
            raise
        advance(self._sizes[number] - done)

    def _missing(self, number: int, advance: Advance) -> Entry:
        entries = self._entries
        if not entries.is_temporary and (built_by_another := entries.look(number)):
            return built_by_another
        if not self._has_warned:
            self._has_warned = True
            _warn_if_unshared()
        problem = f"{entries.store.place(entries.names[number])} is missing or damaged."
        previous = self._listed[number].summary if self._listed else None
        return entries.build(number, previous, problem, advance)

    def _verify(self, number: int) -> None:
        entries = self._entries
        assert entries.preparation is not None
        verify = functools.partial(self._recipe.verify, entries, number)
        try:
            verify()
        except LostEntryError as error:
            preparation.refuse_if_checking(entries.preparation, str(error))
            entries.rebuild(number, verify)
        else:
            entries.preparation.verified += 1
        entries.preparation.sound.add(entries.names[number])


def _warn_if_unshared() -> None:
    jax = sys.modules.get("jax")  # a process that has not loaded it is no host of a job
    if jax is None:
        return
    if jax.distributed.is_initialized() and jax.process_count() > 1 and not settings.cache():
        logger.warning(
            "Each machine is indexing or tokenizing all the data by itself. Point "
            "HOSTGLOBAL_CACHE at a folder or a URL that they share, and fill it once with "
            "`hostglobal prepare CONFIG`."
        )
