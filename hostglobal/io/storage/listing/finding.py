"""Finds files and folders, whether a path is on a disk or is a URL.

Most formats call `find`. Those that know the names of their files, such as a folder with an index,
use `one` and `below`, which take no patterns and make no checks.
"""

import functools
import os
from collections.abc import Sequence

from hostglobal.base.errors import SourceError
from hostglobal.base.settings import is_url
from hostglobal.io.storage.files import File, ListedPath, Listing, PathLike, Paths
from hostglobal.io.storage.listing import at_urls, on_disk
from hostglobal.io.storage.listing.on_disk import LocalMatch
from hostglobal.io.storage.listing.patterns import expand_ranges, shown
from hostglobal.io.storage.local import LocalFile, local_path
from hostglobal.io.storage.urls import Url

COMPRESSED = r"(\.gz|\.zstd?)?$"  # ends the `format_pattern` of a format that may be compressed

# A URL that a listing gave is a `File` already. One that was spelled out still needs a request.
_Match = LocalMatch | Url | File


def find(paths: Paths, format_pattern: str = "") -> list[File]:
    """The files that `paths` names: in the order given, and each glob's or folder's sorted.

    Args:
      paths: A file, a folder, a range or a glob, or a list of those.
      format_pattern: A regular expression. Of a folder's files, only those in whose paths it is
        found are taken.
    """
    # `prepare` hands its workers the files that it has found already.
    if isinstance(paths, list):
        known_files = [path for path in paths if isinstance(path, File)]
        if known_files:
            return known_files

    is_alone = isinstance(paths, str | os.PathLike)
    # A range names many files of one folder, which must be listed only once.
    list_folder = functools.cache(at_urls.list_below)

    matches: list[_Match] = []
    for path in each_of(paths):
        if isinstance(path, ListedPath):
            matches.append(path.file)
        elif is_url(path):
            for url in map(Url.parse, expand_ranges(path)):
                matches += at_urls.files_named(url, format_pattern, list_folder, is_alone=is_alone)
        else:
            matches += on_disk.files_named(path, format_pattern, is_alone=is_alone)

    on_disk.refuse_repeats([match for match in matches if isinstance(match, LocalMatch)])
    files = _open_all(matches, format_pattern, list_folder)
    _refuse_repeats(files)
    return files


def each_of(paths: Paths) -> list[str]:
    """One path or several, as a list of text that is not empty."""
    if isinstance(paths, str | os.PathLike):
        return [os.fspath(paths)]
    texts = [os.fspath(path) for path in paths]
    if not texts:
        raise SourceError("paths is empty. Name at least one file.")
    return texts


def _open_all(
    matches: Sequence[_Match], format_pattern: str, list_folder: at_urls.ListFolder
) -> list[File]:
    """Gives the files of each match. The requests for all the URLs go out together."""
    urls = [match for match in matches if isinstance(match, Url)]
    files_by_url = iter(at_urls.open_all(urls, format_pattern, list_folder) if urls else ())

    files: list[File] = []
    for match in matches:
        if isinstance(match, LocalMatch):
            files.append(LocalFile(match.path, status=match.status))
        elif isinstance(match, Url):
            files += next(files_by_url)
        else:
            files.append(match)
    return files


def _refuse_repeats(files: Sequence[File]) -> None:
    stamps = set()
    for file in files:
        if file.stamp in stamps:
            raise SourceError(f"paths names {file.name} twice. Name it once; hg.Mix can weight it.")
        stamps.add(file.stamp)


def one(path: PathLike) -> File:
    """The file of just that name, which is never taken for a pattern."""
    if is_url(path):
        return at_urls.open_file(Url.parse(os.fspath(path)), at_urls.list_below)
    return LocalFile(local_path(path))


def below(folder: PathLike, *, deep: bool = True) -> Listing:
    """Lists a folder's files in sorted order, and if `deep`, those of the folders in it too."""
    if is_url(folder):
        listing = at_urls.list_below(Url.parse(os.fspath(folder)), deep)
        return dict(sorted(listing.items()))

    root = str(local_path(folder))
    names = on_disk.names_below(root, deep=deep)
    return {name: functools.partial(LocalFile, f"{root}/{name}") for name in names}


def folders_in(folder: PathLike) -> list[str]:
    """The names of the folders that lie directly in one, sorted."""
    if is_url(folder):
        return at_urls.folders_in(Url.parse(os.fspath(folder)))
    return on_disk.folders_in(folder)


def is_folder(path: PathLike, *, unless: tuple[str, ...]) -> bool:
    """Whether a path names a folder.

    A bucket has no folders to look at, so a URL counts as one `unless` it has one of these endings.
    """
    if is_url(path):
        return not shown(path).lower().endswith(unless)
    return local_path(path).is_dir()
