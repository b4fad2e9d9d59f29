"""The cache's copy of each listing of the hub. It pins a folder to one commit, for every host.

A listing is an entry with no table. Its summary has the `commit`, and under `files`, the size and
the id of each file by its path in the repository.
"""

import functools

from hostglobal.io.cache import drafts, preparation
from hostglobal.io.cache.entries import Entry, Kind, read_entry, write_entry
from hostglobal.io.cache.store import Store
from hostglobal.io.storage import hub
from hostglobal.io.storage.files import Listing
from hostglobal.io.storage.urls import Url

_KIND = Kind("hub")


def list_below(url: Url, *, deep: bool) -> Listing:
    """Lists a folder of the hub as it was when this cache first listed it."""
    folder = hub.HubPath.of(url)
    summary = _find_or_make_entry(folder, deep).summary

    listing: Listing = {}
    for path, (size, blob_id) in summary["files"].items():
        name = path[len(folder.path) :].lstrip("/")
        pinned = folder._replace(revision=summary["commit"], path=path)
        listing[name] = functools.partial(hub.HubFile, pinned, size, blob_id)
    return listing


def _find_or_make_entry(folder: hub.HubPath, deep: bool) -> Entry:
    store = Store()
    name = _KIND.name_of([*folder, deep])
    entry = read_entry(store, name, _KIND.version, size=None)
    if entry is not None:
        return entry

    prepared = preparation.current()
    preparation.refuse_if_checking(prepared, f"{store.place(name)} is missing or damaged.")
    commit, files = hub.list_folder(folder, deep=deep)
    summary = {"commit": commit, "files": files}
    write = functools.partial(
        write_entry, name=name, version=_KIND.version, summary=summary, table=b""
    )
    return drafts.write_or_warn(store, write, must_keep=prepared is not None)
