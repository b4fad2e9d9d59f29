"""Keeps an object's stamp the same when only its metadata changes, on Google Cloud Storage.

A stamp has the object's ETag. That of a composite object, as a parallel upload makes, changes with
its metadata, and all that was made from the object would then be made again. Its *generation*
changes only with its contents. But a listing does not give that, and earlier releases' keys have
the ETag. So an object keeps the first ETag that the cache saw with its generation.

The cache has two kinds of entry for this, and works without them if it cannot be written:

- For each object and generation, that first ETag.
- For each list of objects with their present ETags, each one's first ETag and its generation. So a
  warm start reads one entry, and asks about no object.
"""

import functools
import random
from collections.abc import Sequence

from hostglobal.io.cache import preparation
from hostglobal.io.cache.entries import Kind, keep_if_writable, read_entry
from hostglobal.io.cache.store import Store
from hostglobal.io.storage import background, remote
from hostglobal.io.storage.files import File
from hostglobal.io.storage.remote import RemoteFile

_KIND = Kind("generations")
_FILES_AT_ONCE = 32


def restamp(files: Sequence[File]) -> None:
    """Gives each file whose ETag is unsteady the stamp that it first had, and its generation."""
    unsteady = [
        file
        for file in files
        if isinstance(file, RemoteFile) and not file.is_restamped and file.has_unsteady_stamp
    ]
    if not unsteady:
        return

    store = Store()
    may_write = store.may_be_writable() and not preparation.is_checking()
    stamps = [file.stamp for file in unsteady]
    name = _KIND.name_of(stamps)
    listed = read_entry(store, name, _KIND.version, None)
    if listed is not None:
        summary = listed.summary
    else:
        summary = _look_up_all(store, unsteady, may_write)
        if may_write:
            keep_if_writable(store, name, _KIND.version, summary, stamps)

    for file, etag, generation in zip(unsteady, summary["etags"], summary["generations"]):
        file.stamp = file.stamp._replace(version=etag)
        file.generation = generation
        file.is_restamped = True


def _look_up_all(store: Store, files: Sequence[RemoteFile], may_write: bool) -> dict[str, object]:
    """The summary of the entry for a list of files."""
    remote.find_generations(files)

    # Each process takes them in an order of its own, so that hosts share the work.
    shuffled = random.SystemRandom().sample(files, len(files))
    first_etag = functools.partial(_first_etag, store, may_write=may_write)
    etags = dict(zip(shuffled, background.in_parallel(first_etag, shuffled, _FILES_AT_ONCE)))
    return {
        "etags": [etags[file] for file in files],
        "generations": [file.generation for file in files],
    }


def _first_etag(store: Store, file: RemoteFile, *, may_write: bool) -> str:
    etag = str(file.stamp.version)
    if file.generation is None:  # as from a store that only imitates GCS
        return etag

    name = _KIND.name_of({"location": file.stamp.location, "generation": file.generation})
    entry = read_entry(store, name, _KIND.version)
    if entry is not None:
        return str(entry.summary)
    if may_write:
        keep_if_writable(store, name, _KIND.version, etag, file.stamp)
    return etag
