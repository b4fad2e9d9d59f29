"""The one way in which entries get into the cache, for a run and for `hostglobal prepare`.

`build` tries the cheapest ways first:

1. A manifest that lists just these entries. That is all of a warm start.
2. A manifest that lists many of them, as after a file was added; or else one of release 0.1.
3. Each entry that is still unknown is looked for, and built if it is not there.

Then it writes the manifest for the next start. `prepare` takes no manifest's word: it looks for
every entry, and verifies it.
"""

import functools
import logging
import random
import sys
from collections.abc import Sequence
from typing import Any

from hostglobal.base import settings
from hostglobal.base.errors import SourceError
from hostglobal.base.progress import Advance, current_watcher, progress_bar
from hostglobal.io.cache import drafts, manifests, preparation, replacements, temporary
from hostglobal.io.cache.entries import Entries, Entry, Recipe
from hostglobal.io.cache.manifests import Manifest
from hostglobal.io.cache.preparation import CheckFailedError, Preparation
from hostglobal.io.storage import background
from hostglobal.io.storage.files import File, LostEntryError

logger = logging.getLogger("hostglobal")

_BUILT_AT_ONCE = 8  # where building mostly waits for a store
_LOOKS_AT_ONCE = 32
_FEW_ENTRIES = 32


def build(recipe: Recipe, *, is_never_cached: bool = False) -> Entries:
    """A recipe's entries, of which those that the cache lacks are built.

    `is_never_cached` says that their source has no keys. That is nothing for a user to mend, so
    `prepare` makes them just as a run does.
    """
    temporary.clean_up_at_start()
    entries = Entries(recipe)
    if is_never_cached:
        entries.preparation = None
    if entries.preparation is not None:
        _prepare(entries, entries.preparation)
    elif entries.is_temporary:
        _Filling(entries).run()
    else:
        _start(entries)
    return entries


def _start(entries: Entries) -> None:
    """Finds or builds the entries for a run."""
    manifest = manifests.find(entries)
    if manifest is not None:
        entries.put_all(manifest.stored_names, manifest.entries, manifest.summaries)
        return

    names = list(entries.names)
    similar = manifests.find_similar(entries)
    released = manifests.find_released(entries) if similar is None else None
    if released is not None:
        entries.put_all(released.stored_names, released.entries, released.summaries)
        if _is_worth_superseding(released) and entries.store.may_be_writable():
            manifests.write(entries, names)
        return

    if similar is not None:
        _take_common_entries(similar, entries)
    drafts.remove_abandoned(entries.store, of_earlier_releases=False)
    _Filling(entries).run()
    if not entries.store.unkept:
        manifests.write(entries, names)


def _is_worth_superseding(released: Manifest) -> bool:
    """Whether a new manifest would make later starts quicker than one of release 0.1 does."""
    has_long_summaries = any(entry.whole_summary is not None for entry in released.entries)
    return has_long_summaries or len(released.entries) > _FEW_ENTRIES


def _take_common_entries(manifest: Manifest, entries: Entries) -> None:
    """Takes those of some entries that another recipe's manifest lists too."""
    entries.extends_another = True
    places = {name: place for place, name in enumerate(manifest.names)}
    for number, name in enumerate(entries.names):
        place = places.get(name)
        if place is not None:
            entries.names[number] = manifest.stored_names[place]
            entries.put(number, manifest.entries[place])


def _prepare(entries: Entries, prepared: Preparation) -> None:
    """Finds and verifies, or else builds, the entries for `hostglobal prepare`."""
    kind = entries.recipe.kind
    if entries.is_temporary:
        raise SourceError(
            f"a run would be {kind.doing} at every start, since what is made from a "
            "function is cached only if it has a version. Give each function a version, as in "
            "{function: NAME, version: 1}. If it has one, see the warning above."
        )

    # A manifest still says what a missing entry must come out as.
    names = entries.names
    manifest = manifests.find(entries) or manifests.find_released(entries)
    entries.names = list(names if manifest is None else manifest.stored_names)

    if not prepared.only_checks:
        drafts.remove_abandoned(entries.store, of_earlier_releases=False)
    prepared.built[kind.folder] += 0  # so that the report names this kind, even if none is built
    _Filling(entries, manifest).run()
    missing = [number for number in range(len(names)) if entries.get(number) is None]
    if missing:
        raise CheckFailedError(f"{len(missing)} entries are missing.")

    if prepared.only_checks or prepared.is_partial or entries.store.unkept:
        return
    if manifest is None or not manifests.is_up_to_date(manifest, entries):
        manifests.write(entries, names)


class _Filling:
    """Looks for each entry that is not known yet, and builds those that are not there.

    A `manifest` has the summaries that they must have again.
    """

    def __init__(self, entries: Entries, manifest: Manifest | None = None) -> None:
        self._entries = entries
        self._manifest = manifest
        self._recipe = entries.recipe
        self._prepared = entries.preparation
        self._count = len(entries.names)
        self._sizes = self._recipe.sizes or [1] * self._count
        self._should_warn = not entries.is_temporary

    def run(self) -> None:
        if not self._entries.is_temporary:
            self._look_for_all()

        # Each process takes the files in an order of its own, so that many share the work unasked.
        order = random.SystemRandom().sample(range(self._count), self._count)
        at_once = _BUILT_AT_ONCE if self._recipe.is_network_bound else 1
        kind = self._recipe.kind
        is_shown = not preparation.is_partial()
        with progress_bar(kind.doing, sum(self._sizes), kind.unit, is_shown=is_shown) as advance:
            settle = functools.partial(self._settle, advance)
            list(background.in_parallel(settle, order, at_once))

    def _look_for_all(self) -> None:
        entries = self._entries
        unknown = [number for number in range(self._count) if entries.get(number) is None]
        at_once = _LOOKS_AT_ONCE if entries.is_remote else 1
        for number, entry in zip(unknown, background.in_parallel(entries.find, unknown, at_once)):
            if entry is not None:
                entries.put(number, entry)

    def _settle(self, advance: Advance, number: int) -> None:
        """Builds one entry if it is missing, or else verifies it for `prepare`."""
        entries = self._entries
        prepared = self._prepared
        reported = 0

        def advance_within(amount: int, tokens: int = 0) -> None:
            nonlocal reported
            reported += amount
            advance(amount, tokens)
            if prepared is not None:
                prepared.tokens += tokens

        try:
            if entries.get(number) is None:
                entries.put(number, self._build(number, advance_within))
            elif prepared is not None and entries.names[number] not in prepared.sound:
                self._verify(number, prepared)
        except CheckFailedError:
            pass  # so that a check finds the other faults too
        except SourceError as error:
            if prepared is not None:
                prepared.failure = error
            raise
        advance(self._sizes[number] - reported)

    def _build(self, number: int, advance: Advance) -> Entry:
        """Builds an entry, unless another process has since we looked for it."""
        entries = self._entries
        if not entries.is_temporary:
            entry = entries.look(number)
            if entry is not None:
                return entry

        if self._should_warn:
            self._should_warn = False
            _warn_if_unshared()
        previous = None if self._manifest is None else self._manifest.summaries[number]
        return entries.build(number, previous, entries.missing(number), advance)

    def _verify(self, number: int, prepared: Preparation) -> None:
        """Reads all of an entry, and builds it again at a fault."""
        verify = functools.partial(self._recipe.verify, self._entries, number)
        try:
            verify()
        except LostEntryError as error:
            preparation.refuse_if_checking(prepared, str(error))
            self._entries.rebuild(number, verify)
        else:
            prepared.verified += 1
        prepared.sound.add(self._entries.names[number])


def _warn_if_unshared() -> None:
    jax = sys.modules.get("jax")  # a process that has not loaded it is no host of a job
    if jax is None:
        return
    if not jax.distributed.is_initialized() or jax.process_count() == 1 or settings.cache():
        return
    if current_watcher() is not None:
        _warn_of_unshared_waves()
        return
    logger.warning(
        "Each machine is indexing or tokenizing all the data by itself. Point "
        "HOSTGLOBAL_CACHE at a folder or a URL that they share, and fill it once with "
        "`hostglobal prepare CONFIG`."
    )


@functools.cache  # or it would be said again for each step of each wave
def _warn_of_unshared_waves() -> None:
    logger.warning(
        "Each machine is building every wave by itself. Point HOSTGLOBAL_CACHE at a folder or a "
        "URL that they share, and they will share that work."
    )


def keys_of(files: Sequence[File], options: Any, companions: Sequence[File] = ()) -> list[Any]:
    """The keys of entries that each depend on `options`, on a file, and on any companion of it."""
    replacements.restamp([*files, *companions])
    if not companions:
        return [[options, file.stamp, None] for file in files]
    return [[options, file.stamp, companion.stamp] for file, companion in zip(files, companions)]
