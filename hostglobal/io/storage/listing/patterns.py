"""Paths as users write them: with ranges, such as `{000..127}`, and with a glob's wildcards.

Nothing here looks at a disk or a bucket. Both use these rules, so a pattern means the same in each.
"""

import fnmatch
import itertools
import math
import os
import re
from collections.abc import Iterable, Sequence

from hostglobal.base.errors import SourceError
from hostglobal.base.settings import is_url
from hostglobal.io.storage.files import PathLike
from hostglobal.io.storage.local import local_path
from hostglobal.io.storage.urls import Url

_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MOST_PATHS_IN_RANGES = 1_000_000
_WILDCARD = re.compile(r"[*?[]")
# Nobody writes a set of one character as a pattern, but files are named so, as `run[1]` is.
_ONE_IN_BRACKETS = re.compile(r"\[(\w\])")


def shown(path: PathLike) -> str:
    """A path as errors may show it: absolute, or if it is a URL, without its secrets."""
    if is_url(path):
        return str(Url.parse(os.fspath(path)))
    return str(local_path(path))


def expand_ranges(path: str) -> list[str]:
    """A path for each number of each range in it, in the order that a shell gives them."""
    # Splitting gives a text, then for each range its two bounds and the text that follows it.
    start, *parts = _RANGE.split(path)
    firsts = parts[0::3]
    lasts = parts[1::3]
    following_texts = parts[2::3]

    ranges = [range(int(first), int(last) + 1) for first, last in zip(firsts, lasts)]
    if not 0 < math.prod(map(len, ranges)) <= _MOST_PATHS_IN_RANGES:
        raise SourceError(
            f"{shown(path)} must name from 1 to {_MOST_PATHS_IN_RANGES:,} files. Check its ranges."
        )

    choices = []
    for first, numbers, text in zip(firsts, ranges, following_texts):
        width = len(first) if first.startswith("0") else 0
        choices.append([str(number).zfill(width) + text for number in numbers])
    return [start + "".join(chosen) for chosen in itertools.product(*choices)]


def is_glob(text: str) -> bool:
    return _WILDCARD.search(_ONE_IN_BRACKETS.sub("", text)) is not None


def readings_of(pattern: str) -> list[str]:
    """The globs that a pattern may mean, the likelier first: `[1]` as text, and then as a set."""
    literal = _ONE_IN_BRACKETS.sub(r"[[]\1", pattern)
    if literal == pattern:
        return [pattern]
    return [literal, pattern]


def matching(names: Iterable[str], glob: str) -> list[str]:
    """The names that a glob matches, sorted. They are those that `glob.glob` finds on a disk."""
    glob_parts = glob.split("/")
    return sorted(name for name in names if _matches(name.split("/"), glob_parts))


def _matches(parts: Sequence[str], glob_parts: Sequence[str]) -> bool:
    """Whether the parts of a path, between its slashes, match those of a glob."""
    if not parts or not glob_parts:
        return not parts and not glob_parts

    # No wildcard matches a leading dot.
    is_hidden = parts[0].startswith(".") and not glob_parts[0].startswith(".")

    # `**` stands for no folder, or takes this one and goes on. At the end it also means any file.
    if glob_parts[0] == "**":
        if _matches(parts, glob_parts[1:] or ["*"]):
            return True
        return not is_hidden and _matches(parts[1:], glob_parts)

    if is_hidden or not fnmatch.fnmatchcase(parts[0], glob_parts[0]):
        return False
    return _matches(parts[1:], glob_parts[1:])


def refuse_leftovers(pattern: str, paths: Iterable[str]) -> None:
    """Raises if a `**` has reached into a `_temporary` folder that the user did not ask for."""
    if "**" not in pattern or "_temporary" in pattern:
        return
    for path in paths:
        if "/_temporary/" in path:
            raise SourceError(
                f"{pattern} matches {path}, which an unfinished Spark or Hadoop task left, and "
                "which may repeat rows. Delete that folder, or write a narrower pattern."
            )
