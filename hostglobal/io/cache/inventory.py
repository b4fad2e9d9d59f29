"""What the cache holds, in items that a user can tell apart; and the removal of some of them.

An entry's name is a hash, and says nothing of its source. A manifest does, so each manifest makes
one item, with all the files of the entries that it lists. What no manifest lists makes one more
item for each kind. That is the small entries that stand alone, what an interrupted build has left,
and what release 0.1 wrote, whose manifests have no names.

A cache may share its folder with a user's data, and that may well be named by hashes too. So a
file counts only if it is named as ours are, and lies in a folder where an entry is found. Only
files that a listing has found are ever removed: no ID, and no name in a manifest, becomes a path.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hostglobal.base.errors import ConfigError, SourceError, printable
from hostglobal.io.cache import manifests, replacements
from hostglobal.io.cache.entries import is_entry
from hostglobal.io.cache.store import Store
from hostglobal.io.storage import background, remote
from hostglobal.io.storage.folders import folder_at
from hostglobal.io.storage.local import naming_errors
from hostglobal.io.storage.urls import Url

# A kind's folder and a hash, and then the suffix of a sidecar or of a pointer.
_OUR_NAME = re.compile(r"[\w-]+/[0-9a-f]{32}(\.(bin|idx|mask|data|ends|crc|latest))?")
# These are no entries: copies from the hub, and an earlier release's indexes.
_OUR_OTHER_NAME = re.compile(
    r"tokenizers/[0-9a-f]{32}(\.chat)?\.json(\.sha256)?|tfrecord/[0-9a-f]{32}\.idx"
)
_TRIED_IN_A_FOLDER = 8  # files, of which one must be an entry; the others may be damaged

# The kinds that tell what is out of date. Without them, stale entries would be used again.
_GUARDS = {
    replacements.KIND.folder: "the checksums by which a replaced file is noticed",
    "checks": "the samples by which a changed function is noticed",
}
_ID_DIGITS = 10
_REQUESTS_AT_ONCE = 16


class _Stored(NamedTuple):
    """One file of the cache."""

    size: int
    written: float  # in seconds since 1970


@dataclasses.dataclass(frozen=True)
class Item:
    """Files of the cache that are listed and removed together.

    Attributes:
      id: Text that names just these files.
      kind: The folder of its entries.
      first_file: The first of the files that it was made from, or None if that is not known.
      file_count: How many those are.
      names: Those of its files in the cache. Other items may have some of them too.
      size: Their bytes.
      written: When the latest of them was written, in seconds since 1970.
    """

    id: str
    kind: str
    first_file: str | None
    file_count: int
    names: frozenset[str]
    size: int
    written: float


class Removal(NamedTuple):
    """The bytes that were removed, and those that stay because other items have them too."""

    removed: int
    shared: int


class Inventory:
    """A cache as it is now. Taking it changes nothing.

    Attributes:
      items: All that it holds, by source and then by kind.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._at_once = _REQUESTS_AT_ONCE if store.is_remote else 1
        self._files = _list_files(store)

        # An entry's files are its own and its sidecars, whose names only add a suffix.
        self._files_of: dict[str, list[str]] = collections.defaultdict(list)
        for name in self._files:
            entry_name, _, _ = name.partition(".")
            self._files_of[entry_name].append(name)

        listed = self._items_of_manifests()
        self._unlisted = self._files.keys() - _names_in(listed)
        self.items = sorted([*listed, *self._items_by_kind(self._unlisted)], key=_place_in_list)

    @property
    def size(self) -> int:
        """The bytes of all its files, each counted once."""
        return self._size_of(self._files)

    def _size_of(self, names: Iterable[str]) -> int:
        return sum(self._files[name].size for name in names)

    def _items_of_manifests(self) -> list[Item]:
        names = [name for name in self._files if _kind_of(name) == manifests.KIND.folder]
        pointers = [name for name in names if name.endswith(manifests.POINTER_SUFFIX)]

        pointers_to = collections.defaultdict(list)
        read_pointer = functools.partial(manifests.read_pointer, self._store)
        targets = background.in_parallel(read_pointer, pointers, self._at_once)
        for pointer, target in zip(pointers, targets):
            pointers_to[target].append(pointer)

        def item_of(name: str) -> Item | None:
            manifest = manifests.read(self._store, name)
            if manifest is None or not manifest.names:
                return None
            files = {name, *pointers_to.get(name, ())}
            for entry_name, summary in zip(manifest.stored_names, manifest.summaries):
                files.update(self._files_of.get(entry_name, ()))
                # Tokens that were adopted from a release lie under that entry's name.
                files.update(self._files_of.get(summary.get("sidecars", ""), ()))
            item = self._new_item(_id_of([name]), _kind_of(manifest.names[0]), files)
            return dataclasses.replace(
                item, first_file=manifest.first_file, file_count=manifest.file_count
            )

        items = background.in_parallel(item_of, set(names) - set(pointers), self._at_once)
        return [item for item in items if item is not None]

    def _items_by_kind(self, names: Iterable[str]) -> list[Item]:
        by_kind = collections.defaultdict(list)
        for name in sorted(names):
            by_kind[_kind_of(name)].append(name)

        # The ID covers every name, so that it cannot remove what was added after it was shown.
        return [self._new_item(_id_of(files), kind, files) for kind, files in by_kind.items()]

    def _new_item(self, id_: str, kind: str, names: Collection[str]) -> Item:
        return Item(
            id=id_,
            kind=kind,
            first_file=None,
            file_count=0,
            names=frozenset(names),
            size=self._size_of(names),
            written=max(self._files[name].written for name in names),
        )

    def remove(self, ids: Sequence[str]) -> Removal:
        """Removes some items, but for the files that other items have too.

        Raises:
          ConfigError: An ID is wrong. Nothing is removed then.
        """
        self._check(ids)
        chosen = _names_in(item for item in self.items if item.id in ids)
        shared = chosen & _names_in(item for item in self.items if item.id not in ids)
        names = chosen - shared
        names |= self._released_manifests_of(names)

        # What refers to a file goes before it, so a start never finds a part of what is going.
        of_manifests = {name for name in names if _kind_of(name) == manifests.KIND.folder}
        sidecars = {name for name in names - of_manifests if "." in name}
        for stage in (of_manifests, names - of_manifests - sidecars, sidecars):
            list(background.in_parallel(self._remove_file, stage, self._at_once))
        return Removal(removed=self._size_of(names), shared=self._size_of(shared))

    def _check(self, ids: Sequence[str]) -> None:
        """Raises unless these are the IDs of items that may be removed together."""
        known = {item.id for item in self.items}
        for id_ in ids:
            if id_ not in known:
                raise ConfigError(
                    f"the cache {printable(str(self._store.root))} has nothing with the ID "
                    f"{id_!r:.80}, so nothing was removed. `hostglobal cache list` shows the IDs."
                )

        for item in self.items:
            if item.kind in _GUARDS and item.id in ids and known - set(ids):
                raise ConfigError(
                    f"{item.id} has {_GUARDS[item.kind]}, so nothing was removed. Leave it out, or "
                    "remove it together with all the rest."
                )

    def _released_manifests_of(self, names: Collection[str]) -> set[str]:
        """The manifests of release 0.1 that may list some of these files.

        They have no names, so they are known by the sizes of their entries. Removing one too many
        only makes one start slower.
        """
        entry_names = [name for name in names if _kind_of(name) != manifests.KIND.folder]
        sizes = {self._files[name].size for name in entry_names if "." not in name}

        def lists_any(name: str) -> bool:
            entries = manifests.entries_in_released(self._store, name) or []
            return any(entry.size in sizes for entry in entries)

        candidates = [name for name in self._unlisted if _kind_of(name) == manifests.KIND.folder]
        answers = background.in_parallel(lists_any, candidates, self._at_once)
        return {name for name, answer in zip(candidates, answers) if answer}

    def _remove_file(self, name: str) -> None:
        root = self._store.root
        if isinstance(root, Url):
            folder_at(str(root)).remove(name)
            return
        try:
            (root / name).unlink(missing_ok=True)
        except OSError as error:
            raise SourceError(f"{root / name} cannot be removed: {error.strerror}.") from None


def _kind_of(name: str) -> str:
    folder, _, _ = name.partition("/")
    return folder


def _id_of(names: Sequence[str]) -> str:
    return hashlib.sha256(" ".join(names).encode()).hexdigest()[:_ID_DIGITS]


def _names_in(items: Iterable[Item]) -> set[str]:
    return set[str]().union(*(item.names for item in items))


def _place_in_list(item: Item) -> tuple[object, ...]:
    """Sorts the items of one source together, and those of no known source last."""
    return item.first_file is None, item.first_file or "", item.kind, item.written, item.id


def _list_files(store: Store) -> dict[str, _Stored]:
    """The cache's files by name, without its drafts, its locks, and whatever is not ours."""
    root = store.root
    if isinstance(root, Url):
        files = {name: _Stored(*facts) for name, facts in remote.sizes_and_times(root).items()}
    else:
        files = _list_on_disk(root)

    names_by_folder = collections.defaultdict(list)
    for name in filter(_OUR_NAME.fullmatch, files):
        names_by_folder[_kind_of(name)].append(name)

    our_names = list(filter(_OUR_OTHER_NAME.fullmatch, files))
    for names in names_by_folder.values():
        bare_names = [name for name in names if "." not in name]
        if any(is_entry(store, name) for name in bare_names[:_TRIED_IN_A_FOLDER]):
            our_names += names
    return {name: files[name] for name in our_names}


def _list_on_disk(root: Path) -> dict[str, _Stored]:
    """The files one folder down. A folder may be a link, as to a larger disk for tokens."""
    files = {}
    for folder in _scan(root):
        if not folder.is_dir():
            continue
        for file in _scan(Path(folder.path)):
            with contextlib.suppress(FileNotFoundError):  # a draft, or another process removed it
                if not file.is_dir(follow_symlinks=False):
                    status = file.stat(follow_symlinks=False)
                    files[f"{folder.name}/{file.name}"] = _Stored(status.st_size, status.st_mtime)
    return files


def _scan(folder: Path) -> list[os.DirEntry[str]]:
    """What is in a folder, which is nothing if there is no such folder."""
    with naming_errors(folder):
        try:
            with os.scandir(folder) as entries:
                return list(entries)
        except FileNotFoundError:
            return []
