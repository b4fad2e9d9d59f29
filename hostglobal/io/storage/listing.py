"""From the paths and patterns that a user gave to files, each of them once.

The less a user spells out, the more is checked. A folder must hold one whole split and no copies.
A glob that is given alone must match one split. A list of files or of globs is taken as it is.
"""

import fnmatch
import functools
import glob
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from hostglobal.base.errors import SourceError
from hostglobal.base.settings import is_url
from hostglobal.io.cache import hub_listings
from hostglobal.io.storage import hub, remote, requests
from hostglobal.io.storage.files import File, MissingError, PathLike, Paths
from hostglobal.io.storage.folder_contents import data_files
from hostglobal.io.storage.local import LocalFile, local_path, naming_errors
from hostglobal.io.storage.remote import Listing
from hostglobal.io.storage.requests import Url
from hostglobal.io.storage.split_names import refuse_several_splits

COMPRESSED = r"(\.gz|\.zstd?)?$"  # ends the `names` of a format that may be compressed
_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MOST_IN_RANGES = 1_000_000
# Nobody writes a set of one character as a pattern, but files are named so.
_ONE_IN_BRACKETS = re.compile(r"\[(\w\])")

Lister = Callable[[Url, bool], Listing]  # the bool says whether to go into folders


def each_of(paths: Paths) -> list[str]:
    given = [
        os.fspath(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]
    if not given:
        raise SourceError("paths is empty. Name at least one file.")
    return given


def find(paths: Paths, names: str = "") -> list[File]:
    """Files in the order given, and each glob's or folder's in sorted order.

    Of a folder's files, it takes those in whose paths the regular expression `names` is found.
    """
    given_files = [x for x in paths if isinstance(x, File)] if isinstance(paths, list) else []
    if given_files:  # by `prepare`, which has found them already
        return given_files

    is_alone = isinstance(paths, str | os.PathLike)
    found: list[Path | Url | File] = []
    listed = functools.cache(_list_below)
    for given in each_of(paths):
        if is_url(given):
            for each in _expanded(given):
                found += _remote_matches(Url.parse(each), names, listed, is_alone=is_alone)
        else:
            for path in local_matches(given, is_alone=is_alone):
                found += _local_files(path, names)
    _check_distinct([each for each in found if isinstance(each, Path)])

    files = _opened(found)
    seen = set()
    for file in files:
        if file.stamp in seen:
            raise SourceError(f"paths names {file.name} twice. Name it once; hg.Mix can weight it.")
        seen.add(file.stamp)
    return files


def _local_files(path: Path, names: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [path / name for name in _data_in(path, below(path), names)]


def _data_in(folder: Path | Url, listed: Iterable[str], names: str) -> list[str]:
    """The names of a folder's files of one format, which must be of one split."""
    chosen = data_files(folder, listed, names)
    root = str(folder).rstrip("/")
    refuse_several_splits(folder, [f"{root}/{name}" for name in chosen])
    return chosen


def _opened(found: Sequence[Path | Url | File]) -> list[File]:
    """Opens those that are not yet files; all the remote ones at once."""
    urls = [each for each in found if isinstance(each, Url)]
    remote_files = iter(remote.open_all(urls) if urls else ())
    files: list[File] = []
    for each in found:
        if isinstance(each, Url):
            files.append(next(remote_files))
        else:
            files.append(each if isinstance(each, File) else LocalFile(each))
    return files


def one(path: PathLike) -> File:
    """The file of just that name."""
    if is_url(path):
        url = Url.parse(os.fspath(path))
        return _on_hub(url, _list_below) if _is_on_hub(url) else remote.open_all([url])[0]
    return LocalFile(local_path(path))


def shown(path: PathLike) -> str:
    """A path as errors may give it."""
    return str(Url.parse(os.fspath(path)) if is_url(path) else local_path(path))


def below(folder: PathLike, *, deep: bool = True) -> Listing:
    """Each file in a folder, by its name from there on, sorted, with a function that opens it."""
    if is_url(folder):
        return dict(sorted(_list_below(Url.parse(os.fspath(folder)), deep).items()))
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


def _expanded(path: str) -> list[str]:
    """With each number of each range, such as `{000..127}`, as a shell has them."""
    texts, firsts, lasts = (_RANGE.split(path)[start::3] for start in range(3))
    ranges = [range(int(first), int(last) + 1) for first, last in zip(firsts, lasts)]
    if not 0 < math.prod(map(len, ranges)) <= _MOST_IN_RANGES:
        raise SourceError(
            f"{shown(path)} must name from 1 to {_MOST_IN_RANGES:,} files. Check its ranges."
        )
    widths = [len(first) * first.startswith("0") for first in firsts]
    return [
        texts[0] + "".join(f"{n:0{width}}{text}" for n, width, text in zip(each, widths, texts[1:]))
        for each in itertools.product(*ranges)
    ]


def _refuse_leftovers(pattern: str, matches: Iterable[str]) -> None:
    for match in matches if "**" in pattern and "_temporary" not in pattern else ():
        if "/_temporary/" in match:
            raise SourceError(
                f"{pattern} matches {match}, which an unfinished Spark or Hadoop task left, and "
                "which may repeat rows. Delete that folder, or write a narrower pattern."
            )


def _readings(pattern: str) -> list[str]:
    return list(dict.fromkeys([_ONE_IN_BRACKETS.sub(r"[[]\1", pattern), pattern]))


def local_matches(given: PathLike, folder: Path = Path(), *, is_alone: bool = False) -> list[Path]:
    """The paths that a name, a range or a glob stands for.

    Args:
      given: As the user wrote it.
      folder: Where a relative path starts. Its name is never taken for a pattern.
      is_alone: Whether it is not one of a list. A glob must then match only one split.
    """
    local_path(given)  # refuses what cannot be a path
    pattern = os.path.expanduser(given)
    path = local_path(folder / pattern)
    if os.path.lexists(path):
        return [path]

    expanded = _expanded(pattern)
    if not _is_pattern(pattern):
        return [local_path(folder / each) for each in expanded]

    files = [file for each in expanded for file in _globbed(each, folder)]
    if is_alone:
        refuse_several_splits(path, [str(file) for file in files])
    return files


def _globbed(pattern: str, folder: Path) -> list[Path]:
    for reading in _readings(pattern):
        names = sorted(glob.glob(reading, root_dir=folder, recursive=True))
        matches = [local_path(folder / name) for name in names]
        files = [match for match in matches if not match.is_dir()]
        if files:
            _refuse_leftovers(pattern, map(str, files))
            return files
    raise SourceError(
        f"no file matches {local_path(folder / pattern)}. Check the pattern, on every host."
    )


def folders_in(folder: PathLike) -> list[str]:
    """The names of the folders directly in one, sorted. A bucket's objects are not gone through."""
    if not is_url(folder):
        with naming_errors(folder), os.scandir(local_path(folder)) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir())

    url = Url.parse(os.fspath(folder))
    if _is_on_hub(url):
        return sorted({name.partition("/")[0] for name in _list_below(url, True) if "/" in name})
    prefix = url.key.strip("/") or None
    answer = requests.ask(url, lambda store: store.list_with_delimiter_async(prefix))
    return sorted(each.rstrip("/").rpartition("/")[2] for each in answer["common_prefixes"])


def _is_on_hub(url: Url) -> bool:
    return url.root.startswith("hf:")


def _list_below(folder: Url, deep: bool) -> Listing:
    lister = hub_listings.list_below if _is_on_hub(folder) else remote.list_below
    return lister(folder, deep=deep)


def _on_hub(url: Url, listed: Lister) -> File:
    folder, _, name = url.key.rpartition("/")
    if not hub.Place.of(url).path or name not in (found := listed(Url(url.root, folder), False)):
        raise MissingError(f"{url} is missing. Check the path on the hub.")
    return found[name]()


def _file_or_folder(url: Url, names: str, listed: Lister) -> Sequence[Url | File]:
    """A bucket has no folders, so a name is one if no object has it."""
    if url.is_http or (
        not _is_on_hub(url) and names and re.search(names, f"/{url.key}", re.IGNORECASE)
    ):
        return [url]
    missing = None
    if url.key[-1:] not in ("", "/"):
        try:
            return [_on_hub(url, listed) if _is_on_hub(url) else remote.open_all([url])[0]]
        except MissingError as error:
            missing = error
    if not (found := listed(url, True)) and missing:
        raise missing
    return [found[name]() for name in _data_in(url, found, names)]


def _remote_matches(
    url: Url, names: str, listed: Lister, *, is_alone: bool
) -> Sequence[Url | File]:
    if not _is_pattern(url.key):
        return _file_or_folder(url, names, listed)

    # Only the folder above the first wildcard is listed.
    steps = url.key.split("/")
    fixed = next(i for i, step in enumerate(steps) if _is_pattern(step))
    folder = Url(url.root, "/".join(steps[:fixed]))
    pattern = "/".join(steps[fixed:])
    found = listed(folder, "/" in pattern or pattern == "**")
    if pattern in found:
        return [found[pattern]()]

    for reading in _readings(pattern):
        fitting = sorted(name for name in found if _fits(name.split("/"), reading.split("/")))
        if not fitting:
            continue
        _refuse_leftovers(pattern, (f"/{name}" for name in fitting))
        if is_alone:
            root = str(folder).rstrip("/")
            refuse_several_splits(url, [f"{root}/{name}" for name in fitting])
        return [found[name]() for name in fitting]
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
