"""A folder of results, and the protocol that puts each row there once.

    _pending/N/part-...     files that the opening whose commit is N has written
    _commits/N.json         a commit: it is created only if it is absent
    part-N-HOST-K.parquet   a file that the commit N names, moved from `_pending/`
    _SUCCESS                the counts of rows, once all files have moved

Each opening starts with a commit that names no files, so an older job that is still running loses
its next one. A commit is made only after all files of the one before have moved. So an opening need
only finish the moves of the last, and may then delete what older openings have left.

The last commit names no files either. It says that all files have been given one schema.
"""

import dataclasses
import json
import re
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hostglobal.base.errors import ConfigError, StateError
from hostglobal.io.storage.folders import Folder

_FORMAT = 1
_OURS = re.compile(
    r"_commits/(?P<commit>\d+)\.json|part-(?P<part>\d+)-\d+-\d+\.parquet"
    r"|_pending/(?P<pending>\d+)/.*|_pending/probe-\w+|_SUCCESS|(.*/)?\.[^/]*"
)
_MOST_ATTEMPTS = 100  # to get a commit in between those of an older job
_AT_ONCE = 32


@dataclasses.dataclass(frozen=True)
class Commit:
    """As JSON, with a `format`. Its counts include all earlier commits."""

    version: Any  # of the model
    examples: int  # in the whole stream
    state: dict[str, Any]  # the loader's
    is_last: bool = False
    number: int = 0
    opening: int = 0  # the number of the first commit that this job made
    files: Sequence[str] = ()  # that this commit adds
    file_count: int = 0
    rows: int = 0
    schema: str | None = None  # Arrow's, in base64
    token: str = ""  # tells it from any other job's commit of this number

    @property
    def summary(self) -> dict[str, int]:
        return {"rows": self.rows, "lost_rows": self.state["position"] - self.rows}


def file_name(commit: int, host: int, count: int) -> str:
    return f"part-{commit:06}-{host:05}-{count:04}.parquet"


def pending(opening: int, name: str) -> str:
    return f"_pending/{opening:06}/{name}"


def _path(number: int) -> str:
    return f"_commits/{number:06}.json"


def latest(folder: Folder) -> Commit | None:
    """It refuses a folder that has anything but results."""
    found = {name: _OURS.fullmatch(name) for name in folder.names()}
    number = max((int(x["commit"]) for x in found.values() if x and x["commit"]), default=None)
    for name, match in found.items():
        if not match or (number is None and (match["part"] or name == "_SUCCESS")):
            raise ConfigError(
                f"{folder.name} has {name}, which is not from these results. Give a folder that is "
                "new or empty."
            )
    if number is None:
        return None
    try:
        fields = json.loads(folder.read(_path(number)) or b"")
        if (form := fields.pop("format")) == _FORMAT:
            return Commit(**fields)
        problem = f"has format {form}, from a later release. Upgrade hostglobal"
    except (ValueError, TypeError, KeyError, AttributeError):
        problem = "is damaged. Start anew in another folder"
    raise StateError(f"{folder.name}/{_path(number)} {problem}.")


def files_before(folder: Folder, last: Commit, count: int) -> list[str]:
    """The names of the `count` files that were committed before the present opening, sorted."""
    matches = [_OURS.fullmatch(name) for name in folder.names()]
    parts = [match for match in matches if match and match["part"]]
    names = sorted(match[0] for match in parts if int(match["part"]) < last.opening)
    if len(names) != count:
        raise StateError(
            f"{folder.name} has {len(names)} files from earlier jobs, but {count} were committed. "
            "Put them back as they were, or start anew in another folder."
        )
    return names


def try_to_add(folder: Folder, commit: Commit) -> bool:
    commit = dataclasses.replace(commit, token=uuid.uuid4().hex)
    text = json.dumps({"format": _FORMAT} | dataclasses.asdict(commit)).encode()
    folder.create(_path(commit.number), text)
    return (
        folder.read(_path(commit.number)) == text
    )  # a retried request may have been its own rival


def publish(folder: Folder, opening: int, names: Sequence[str]) -> None:
    """Moves files that have been committed."""
    _for_each(lambda name: folder.move(pending(opening, name), name), names)


def take_over(folder: Folder, first: Commit, check: Callable[[Commit], None]) -> Commit:
    """The commit that begins an opening, or else the last of a job that has finished."""
    for _ in range(_MOST_ATTEMPTS):
        if (last := latest(folder)) is None:
            own = first
        else:
            check(last)
            if not _complete(folder, last):
                continue
            if last.is_last:
                finish(folder, last)
                return last
            own = dataclasses.replace(
                last, number=last.number + 1, opening=last.number + 1, files=()
            )
        if try_to_add(folder, own):
            _clear(folder, own.opening)
            return own
    raise StateError(f"another job keeps committing to {folder.name}. Stop it, and start again.")


def _complete(folder: Folder, last: Commit) -> bool:
    """Finishes its moves, and counts the files. False if there is a later commit by now."""
    names = set(folder.names())
    waiting = [name for name in last.files if pending(last.opening, name) in names]
    publish(folder, last.opening, waiting)
    count = sum(name.startswith("part-") for name in folder.names())
    if count == last.file_count:
        return True
    if folder.read(_path(last.number + 1)) is not None:
        return False
    raise StateError(
        f"{folder.name} has {count} files of results, but {last.file_count} were committed. Put "
        "them back as they were, or start anew in another folder."
    )


def finish(folder: Folder, last: Commit) -> None:
    if folder.read("_SUCCESS") is None:
        _clear(folder, last.number + 1)
        folder.create("_SUCCESS", json.dumps(last.summary).encode())


def _clear(folder: Folder, before: int) -> None:
    """Deletes what openings before that one wrote and did not commit."""
    found = ((name, _OURS.fullmatch(name)) for name in folder.names())
    _for_each(
        folder.remove, [name for name, x in found if x and int(x["pending"] or before) < before]
    )


def _for_each(work: Callable[[str], None], names: Sequence[str]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list((threads.map if len(names) > _AT_ONCE else map)(work, names))
