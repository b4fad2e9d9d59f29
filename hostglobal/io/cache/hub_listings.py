"""The cache's copy of each listing of the hub. It pins a folder to one commit, for every host.

It is an entry whose summary has the `commit`, and the size and id of each of the `files`.
"""

import functools

from hostglobal.io.cache import drafts, preparation
from hostglobal.io.cache.entries import Kind, read_entry, write_entry
from hostglobal.io.cache.store import Store
from hostglobal.io.storage import hub
from hostglobal.io.storage.remote import Listing
from hostglobal.io.storage.requests import Url

_KIND = Kind("hub")


def list_below(url: Url, *, deep: bool) -> Listing:
    folder, store, prepared = hub.Place.of(url), Store(), preparation.current()
    name = _KIND.name_of([*folder, deep])
    if (entry := read_entry(store, name, _KIND.version, None)) is None:
        preparation.refuse_if_checking(prepared, f"{store.place(name)} is missing or damaged.")
        summary = dict(zip(("commit", "files"), hub.list_folder(folder, deep=deep)))
        write = functools.partial(
            write_entry, name=name, version=_KIND.version, summary=summary, table=b""
        )
        entry = drafts.write_or_warn(store, write, must_keep=prepared is not None)
    pinned = folder._replace(revision=entry.summary["commit"])
    return {
        path[len(folder.path) :].lstrip("/"): functools.partial(
            hub.HubFile, pinned._replace(path=path), *facts
        )
        for path, facts in entry.summary["files"].items()
    }
