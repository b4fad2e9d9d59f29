"""From the paths and patterns that a user gave to files, each of them once."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from hostglobal.errors import SourceError
from hostglobal.storage.files import PathLike, local_path

# Nobody writes a set of one character as a pattern, but files are named so.
_ONE_IN_BRACKETS = re.compile(r"\[(\w\])")


def expand(paths: PathLike | Sequence[PathLike], folder: Path = Path()) -> list[Path]:
    """Paths in the order given, and each glob's in sorted order. `folder` is only ever text."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    found = [path for each in given for path in _matches(each, folder)]
    if not found:
        raise SourceError("paths is empty. Name at least one file.")
    _check_distinct(found)
    return found


def _matches(given: PathLike, folder: Path) -> list[Path]:
    local_path(given)
    pattern = os.path.expanduser(given)
    path, literal = local_path(folder / pattern), _ONE_IN_BRACKETS.sub(r"[[]\1", pattern)
    if os.path.lexists(path) or not re.search(r"[*?[]", _ONE_IN_BRACKETS.sub("", pattern)):
        return [path]
    for each in dict.fromkeys([literal, pattern]):
        if matches := sorted(glob.glob(each, root_dir=folder, recursive=True)):
            return [local_path(folder / match) for match in matches]
    raise SourceError(f"no file matches {path}. Check the pattern, on every host.")


def _check_distinct(paths: Sequence[Path]) -> None:
    seen: dict[object, Path] = {}
    for path in paths:
        try:
            found = os.stat(path)
        except OSError:
            continue  # opening it says why
        key: object = found.st_dev, found.st_ino
        if key in seen and found.st_nlink == 1 and seen[key].resolve() != path.resolve():
            key = path.resolve()  # some mounts give all their files one number
        if key in seen:
            also = "" if seen[key] == path else f", once through a link as {path}"
            raise SourceError(
                f"paths names {seen[key]} twice{also}. Name it once; hg.Mix can weight it."
            )
        seen[key] = path
