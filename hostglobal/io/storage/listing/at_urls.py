"""Finds the files that a URL names, in a bucket, on a web server or on the hub.

A bucket can be listed, or asked about one object. A web server can only be asked. The hub is only
listed, and through the cache, so that all of a folder's files are of one commit on every host.
"""

import re
from collections.abc import Callable, Sequence

from hostglobal.base.errors import SourceError
from hostglobal.io.cache import hub_listings
from hostglobal.io.storage import hub, remote
from hostglobal.io.storage.files import File, Listing, MissingError
from hostglobal.io.storage.listing import patterns
from hostglobal.io.storage.listing.folder_contents import data_files
from hostglobal.io.storage.split_names import refuse_several_splits
from hostglobal.io.storage.urls import Url

ListFolder = Callable[[Url, bool], Listing]  # `list_below`, or a version of it that remembers


def list_below(folder: Url, deep: bool) -> Listing:
    """Lists a folder's files, and if `deep`, those of the folders in it too."""
    if folder.is_on_hub:
        return hub_listings.list_below(folder, deep=deep)
    return remote.list_below(folder, deep=deep)


def folders_in(folder: Url) -> list[str]:
    if not folder.is_on_hub:
        return remote.folders_in(folder)
    names = list_below(folder, deep=True)
    return sorted({name.partition("/")[0] for name in names if "/" in name})


def open_file(url: Url, list_folder: ListFolder) -> File:
    """The file at just this URL. Raises `MissingError` if there is none."""
    if not url.is_on_hub:
        (opened,) = remote.open_all([url])
        if isinstance(opened, SourceError):
            raise opened
        return opened

    is_whole_repository = not hub.HubPath.of(url).path
    if not is_whole_repository:
        folder_key, _, name = url.key.rpartition("/")
        listing = list_folder(Url(url.root, folder_key), False)
        if name in listing:
            return listing[name]()
    raise MissingError(f"{url} is missing. Check the path on the hub.")


def files_named(
    url: Url, format_pattern: str, list_folder: ListFolder, *, is_alone: bool
) -> Sequence[Url | File]:
    """The files that one of a user's URLs stands for. A folder stands for the data in it.

    A URL that looks like one file's comes back as it is, so that `open_all` can open many at once.
    """
    if patterns.is_glob(url.key):
        return _files_of_glob(url, list_folder, is_alone)
    if _looks_like_a_file(url, format_pattern):
        return [url]
    return _file_or_folder(url, format_pattern, list_folder)


def _looks_like_a_file(url: Url, format_pattern: str) -> bool:
    if url.is_http:
        return True
    if url.is_on_hub or not format_pattern:
        return False
    return re.search(format_pattern, f"/{url.key}", re.IGNORECASE) is not None


def _file_or_folder(url: Url, format_pattern: str, list_folder: ListFolder) -> list[File]:
    """The file at this URL, or if there is none, the data files below it."""
    if not url.key or url.key.endswith("/"):
        return _data_in(url, list_folder(url, True), format_pattern)
    if not url.is_on_hub:
        return open_all([url], format_pattern, list_folder)[0]

    try:
        return [open_file(url, list_folder)]
    except MissingError as error:
        return _folder_instead(url, error, format_pattern, list_folder)


def open_all(urls: Sequence[Url], format_pattern: str, list_folder: ListFolder) -> list[list[File]]:
    """For each URL of a bucket or a web server, its file; or if it is a folder's, that one's data.

    A name says little: Spark writes a table as a folder that is called, say, `train.parquet`.
    """
    files_by_url: list[list[File]] = []
    for url, opened in zip(urls, remote.open_all(urls)):
        if isinstance(opened, SourceError):
            files_by_url.append(_folder_instead(url, opened, format_pattern, list_folder))
        else:
            files_by_url.append([opened])
    return files_by_url


def _folder_instead(
    url: Url, error: SourceError, format_pattern: str, list_folder: ListFolder
) -> list[File]:
    """The data files below a URL that is no file's. If it is no folder's either, raises `error`."""
    try:
        listing = {} if url.is_http else list_folder(url, True)
    except SourceError:
        # Not all who may read a bucket may list it, and then the name is most likely mistyped.
        if _looks_like_a_file(url, format_pattern):
            raise error from None
        raise
    if not listing:
        raise error
    return _data_in(url, listing, format_pattern)


def _data_in(folder: Url, listing: Listing, format_pattern: str) -> list[File]:
    return [listing[name]() for name in data_files(str(folder), listing, format_pattern)]


def _files_of_glob(url: Url, list_folder: ListFolder, is_alone: bool) -> list[File]:
    # A bucket may hold billions of objects, so only the folder above the first wildcard is listed.
    parts = url.key.split("/")
    first_wildcard = next(i for i, part in enumerate(parts) if patterns.is_glob(part))
    folder = Url(url.root, "/".join(parts[:first_wildcard]))
    pattern = "/".join(parts[first_wildcard:])
    is_deep = "/" in pattern or pattern == "**"
    listing = list_folder(folder, is_deep)

    # As on a disk, a file that has this very name is meant, even if it looks like a pattern.
    if pattern in listing:
        return [listing[pattern]()]

    for reading in patterns.readings_of(pattern):
        names = patterns.matching(listing, reading)
        if not names:
            continue
        patterns.refuse_leftovers(pattern, (f"/{name}" for name in names))
        if is_alone:
            root = str(folder).rstrip("/")
            refuse_several_splits(url, [f"{root}/{name}" for name in names])
        return [listing[name]() for name in names]
    raise SourceError(f"no file matches {url}. Check the pattern, and the endpoint.")
