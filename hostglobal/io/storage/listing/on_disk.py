"""Finds the files that a path names on a local or mounted disk.

A source may have tens of thousands of files, on a mount where each `stat` is a round trip. So a
file is looked up once, and its `LocalMatch` carries the answer to every check and to its stamp.
Paths are plain text here, since making a `Path` for each file would cost more than all the rest.
"""

import glob
import os
import re
import stat
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from hostglobal.base.errors import SourceError
from hostglobal.io.storage.files import PathLike
from hostglobal.io.storage.listing import patterns
from hostglobal.io.storage.listing.folder_contents import data_files
from hostglobal.io.storage.local import local_path, naming_errors, refuse_nul
from hostglobal.io.storage.split_names import refuse_several_splits

_NEEDLESS_PART = re.compile(r"/\.?(/|$)")  # an empty part or a `.`, which `Path` leaves out


class LocalMatch(NamedTuple):
    """An absolute path, and what `os.stat` says of it."""

    path: str
    status: os.stat_result | None  # None if that failed. Opening the file then says why

    @property
    def is_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)


def files_named(path: str, format_pattern: str, *, is_alone: bool) -> list[LocalMatch]:
    """The files that one of a user's paths stands for. A folder stands for the data in it."""
    files = []
    for match in _matches(path, "", is_alone):
        if match.is_folder:
            folder = match.path
            names = data_files(folder, names_below(folder, deep=True), format_pattern)
            files += [_look_up(folder, name) for name in names]
        else:
            files.append(match)
    return files


def local_matches(path: PathLike, folder: Path, *, is_alone: bool = False) -> list[str]:
    """The absolute paths that a name, a range or a glob stands for.

    Args:
      path: As the user wrote it.
      folder: Where a relative path starts. Its name is never taken for a pattern.
      is_alone: Whether it is not one of a list. A glob must then match only one split.
    """
    matches = _matches(os.fspath(path), str(local_path(folder)), is_alone)
    return [match.path for match in matches]


def _matches(path: str, folder: str, is_alone: bool) -> list[LocalMatch]:
    refuse_nul(path)
    pattern = os.path.expanduser(path)

    # Whatever has this very name is meant, even if it looks like a pattern or is a broken link.
    literal = _look_up(folder, pattern)
    if literal.status is not None or os.path.lexists(literal.path):
        return [literal]

    expanded = patterns.expand_ranges(pattern)
    if not patterns.is_glob(pattern):
        return [_look_up(folder, name) for name in expanded]

    files = []
    for glob_pattern in expanded:
        files += _files_of_glob(glob_pattern, folder)
    if is_alone:
        refuse_several_splits(literal.path, [file.path for file in files])
    return files


def _files_of_glob(pattern: str, folder: str) -> list[LocalMatch]:
    for reading in patterns.readings_of(pattern):
        names = sorted(glob.glob(reading, root_dir=folder, recursive=True))
        matches = [_look_up(folder, name) for name in names]
        files = [match for match in matches if not match.is_folder]
        if files:
            patterns.refuse_leftovers(pattern, (file.path for file in files))
            return files
    raise SourceError(
        f"no file matches {_absolute(folder, pattern)}. Check the pattern, on every host."
    )


def _look_up(folder: str, name: str) -> LocalMatch:
    path = _absolute(folder, name)
    try:
        return LocalMatch(path, os.stat(path))
    except OSError:
        return LocalMatch(path, None)


def _absolute(folder: str, name: str) -> str:
    """The path of `name` from `folder`, which is empty for the working directory.

    It is spelled just as `local_path` would spell it, since it becomes part of keys in the cache.
    """
    path = name
    if not name.startswith("/"):
        path = os.path.join(folder or os.getcwd(), name)
    if _NEEDLESS_PART.search(path):
        return str(Path(path))
    return path


def refuse_repeats(files: Sequence[LocalMatch]) -> None:
    """Raises if two paths lead to one file, whether they are equal or go through a link."""
    first_paths: dict[Hashable, str] = {}
    for path, status in files:
        if status is None:
            continue

        identity: Hashable = (status.st_dev, status.st_ino)
        if identity in first_paths and status.st_nlink == 1:
            # This is no hard link, so if it is no symbolic one either, the number is worthless:
            # some mounts give all their files the same.
            real_path = os.path.realpath(path)
            if real_path != os.path.realpath(first_paths[identity]):
                identity = real_path

        if identity in first_paths:
            first_path = first_paths[identity]
            how = "" if first_path == path else f", once through a link as {path}"
            raise SourceError(
                f"paths names {first_path} twice{how}. Name it once; hg.Mix can weight it."
            )
        first_paths[identity] = path


def names_below(root: str, *, deep: bool) -> list[str]:
    """The names of a folder's files, from the folder on, sorted. Hidden folders are not entered."""

    def refuse(error: OSError) -> None:
        with naming_errors(error.filename):
            raise error

    names = []
    first_by_real_path: dict[str, str] = {}
    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        # Following links could repeat rows, or go round for ever.
        first = first_by_real_path.setdefault(os.path.realpath(folder), folder)
        if first != folder:
            raise SourceError(f"{first} is reached twice, once through a link as {folder}.")

        prefix = "" if folder == root else os.path.relpath(folder, root) + "/"
        names += [prefix + name for name in files]

        # `os.walk` enters only those that are left in this list.
        subfolders[:] = [name for name in subfolders if deep and not name.startswith(".")]
    return sorted(names)


def folders_in(folder: PathLike) -> list[str]:
    with naming_errors(folder), os.scandir(local_path(folder)) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir())
