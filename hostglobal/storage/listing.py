"""From the paths and patterns that a user gave to files, each of them once."""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from hostglobal.errors import SourceError
from hostglobal.settings import is_url
from hostglobal.storage import remote
from hostglobal.storage.files import File, PathLike, Paths
from hostglobal.storage.local import LocalFile, local_path, naming_errors
from hostglobal.storage.requests import Url

# Nobody writes a set of one character as a pattern, but files are named so.
_ONE_IN_BRACKETS = re.compile(r"\[(\w\])")


def each_of(paths: Paths) -> list[str]:
    given = [
        os.fspath(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]
    if not given:
        raise SourceError("paths is empty. Name at least one file.")
    return given


def find(paths: Paths) -> list[File]:
    """Files in the order given, and each glob's in sorted order."""
    found: list[Path | Url | File] = []
    for given in each_of(paths):
        found += _remote_matches(Url.parse(given)) if is_url(given) else local_matches(given)
    _check_distinct([each for each in found if isinstance(each, Path)])
    urls = [each for each in found if isinstance(each, Url)]
    opened = iter(remote.open_all(urls) if urls else ())
    files = [
        x if isinstance(x, File) else next(opened) if isinstance(x, Url) else LocalFile(x)
        for x in found
    ]
    seen = set()
    for file in files:
        if file.stamp in seen:
            raise SourceError(f"paths names {file.name} twice. Name it once; hg.Mix can weight it.")
        seen.add(file.stamp)
    return files


def one(path: PathLike) -> File:
    """The file of just that name."""
    if is_url(path):
        return remote.open_all([Url.parse(os.fspath(path))])[0]
    return LocalFile(local_path(path))


def shown(path: PathLike) -> str:
    """A path as errors may give it."""
    return str(Url.parse(os.fspath(path)) if is_url(path) else local_path(path))


def below(folder: PathLike, *, deep: bool = True) -> dict[str, Callable[[], File]]:
    """Each file in a folder, by its name from there on, sorted, with a function that opens it."""
    if is_url(folder):
        found = remote.list_below(Url.parse(os.fspath(folder)))
        return {name: found[name] for name in sorted(found) if deep or "/" not in name}
    root, names = local_path(folder), []

    def refuse(error: OSError) -> None:
        with naming_errors(error.filename):
            raise error

    seen: dict[str, str] = {}
    for place, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        if (first := seen.setdefault(os.path.realpath(place), place)) != place:
            raise SourceError(f"{first} is reached twice, once through a link as {place}.")
        names += [os.path.relpath(place, root) + "/" + name for name in files]
        folders[:] = [name for name in folders if deep and name[0] != "."]
    return {
        name: functools.partial(LocalFile, f"{root}/{name}")
        for name in sorted(name.removeprefix("./") for name in names)
    }


def _is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?[]", _ONE_IN_BRACKETS.sub("", text)))


def _refuse_braces(path: str) -> None:
    if re.search(r"\{\d+\.\.\d+\}", path):
        raise SourceError(f"{path} has a range in braces. Write a glob, or a list of paths.")


def _refuse_leftovers(pattern: str, matches: Iterable[str]) -> None:
    for match in matches if "**" in pattern and "_temporary" not in pattern else ():
        if "/_temporary/" in match:
            raise SourceError(
                f"{pattern} matches {match}, which an unfinished Spark or Hadoop task left, and "
                "which may repeat rows. Delete that folder, or write a narrower pattern."
            )


def _readings(pattern: str) -> list[str]:
    return list(dict.fromkeys([_ONE_IN_BRACKETS.sub(r"[[]\1", pattern), pattern]))


def local_matches(given: PathLike, folder: Path = Path()) -> list[Path]:
    """`folder` is only ever text."""
    local_path(given)
    pattern = os.path.expanduser(given)
    path = local_path(folder / pattern)
    if os.path.lexists(path):
        return [path]
    if not _is_pattern(pattern):
        _refuse_braces(str(path))
        return [path]
    for each in _readings(pattern):
        matches = (
            local_path(folder / m) for m in sorted(glob.glob(each, root_dir=folder, recursive=True))
        )
        if files := [match for match in matches if not match.is_dir()]:
            _refuse_leftovers(pattern, map(str, files))
            return files
    raise SourceError(f"no file matches {path}. Check the pattern, on every host.")


def _remote_matches(url: Url) -> Sequence[Url | File]:
    if not url.is_http and url.key[-1:] in ("", "/"):
        raise SourceError(f"{url} is a folder. Name its files with a glob, as in {url}*.")
    if not _is_pattern(url.key):
        _refuse_braces(str(url))
        return [url]
    steps = url.key.split("/")
    fixed = next(i for i, step in enumerate(steps) if _is_pattern(step))
    found = remote.list_below(Url(url.root, "/".join(steps[:fixed])))
    pattern = "/".join(steps[fixed:])
    if pattern in found:
        return [found[pattern]()]
    for each in _readings(pattern):
        if names := sorted(name for name in found if _fits(name.split("/"), each.split("/"))):
            _refuse_leftovers(pattern, (f"/{name}" for name in names))
            return [found[name]() for name in names]
    raise SourceError(f"no file matches {url}. Check the pattern, and the endpoint.")


def _fits(steps: Sequence[str], pattern: Sequence[str]) -> bool:
    """As `glob` has it: `**` is any number of folders, and no wildcard matches a leading dot."""
    if not steps or not pattern:
        return not steps and not pattern
    is_hidden = steps[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        rest = pattern[1:] or ["*"]
        return _fits(steps, rest) or (not is_hidden and _fits(steps[1:], pattern))
    is_match = not is_hidden and fnmatch.fnmatchcase(steps[0], pattern[0])
    return is_match and _fits(steps[1:], pattern[1:])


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


def is_folder(path: PathLike, *, unless: tuple[str, ...]) -> bool:
    """A bucket has no folders, so there a name is one `unless` it ends so."""
    return not shown(path).lower().endswith(unless) if is_url(path) else local_path(path).is_dir()
