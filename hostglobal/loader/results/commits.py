"""A folder of results, and the protocol that puts each row there once.

    _pending/N/part-...     files that the opening whose commit is N has written
    _commits/N.json         a commit: it is created only if it is absent
    part-N-HOST-K.parquet   a file that the commit N names, moved from `_pending/`
    _SUCCESS                the counts of rows, once all files have moved

An *opening* is one job's use of the folder, and is known by the number of its first commit. That
commit names no files. It only takes the next number, so an older job that is still running fails to
make its own next commit, and stops.

A commit is made only after all files of the one before have moved. So an opening need only finish
the moves of the latest commit, and may then delete what older openings have left.

The last commit names no files either. It says that all files have been given one schema.

What a reader needs too, such as `Commit`, is in io/storage/commit_files.py.
"""

import dataclasses
import json
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from hostglobal.base.errors import ConfigError, StateError
from hostglobal.io.storage import commit_files
from hostglobal.io.storage.commit_files import Commit as Commit
from hostglobal.io.storage.commit_files import pending as pending
from hostglobal.io.storage.folders import Folder

_MOST_ATTEMPTS = 100  # to get a commit in between those of an older job
_THREADS = 32  # that move or delete files


def file_name(commit: int, host: int, count: int) -> str:
    """The name of a file for some commit, for which the host has written `count` files before."""
    return f"part-{commit:06}-{host:05}-{count:04}.parquet"


def latest(folder: Folder) -> Commit | None:
    """Reads the latest commit, if there is one. It refuses a folder that has other files."""
    matches = {name: commit_files.KNOWN_NAME.fullmatch(name) for name in folder.names()}
    numbers = [int(match["commit"]) for match in matches.values() if match and match["commit"]]

    for name, match in matches.items():
        if match is None:
            raise _foreign_file(folder, name)
        # Other libraries use such names too. Ours never come without a commit.
        if not numbers and (match["part"] or name == "_SUCCESS"):
            raise _foreign_file(folder, name)

    if not numbers:
        return None
    return commit_files.read(folder, max(numbers))


def _foreign_file(folder: Folder, name: str) -> ConfigError:
    return ConfigError(
        f"{folder.name} has {name}, which is not from these results. Give a folder that is new or "
        "empty."
    )


def files_before(folder: Folder, last: Commit, count: int) -> list[str]:
    """The names of the `count` files that were committed before the present opening, sorted."""
    names = []
    for name in folder.names():
        commit_number = commit_files.number_in(name, "part")
        if commit_number is not None and commit_number < last.opening:
            names.append(name)
    if len(names) != count:
        raise StateError(
            f"{folder.name} has {len(names)} files from earlier jobs, but {count} were committed. "
            "Put them back as they were, or start anew in another folder."
        )
    return sorted(names)


def try_to_add(folder: Folder, commit: Commit) -> bool:
    """Makes a commit, unless another job has taken its number. It returns whether it did."""
    commit = dataclasses.replace(commit, token=uuid.uuid4().hex)
    content = json.dumps({"format": commit_files.FORMAT} | dataclasses.asdict(commit)).encode()
    path = commit_files.path_of(commit.number)
    folder.create(path, content)
    # The store's answer cannot tell who won: a retried request is refused if its first try worked.
    return folder.read(path) == content


def publish(folder: Folder, opening: int, names: Sequence[str]) -> None:
    """Moves files that have been committed to where readers see them."""
    _for_each(lambda name: folder.move(pending(opening, name), name), names)


def take_over(folder: Folder, first: Commit, check: Callable[[Commit], None]) -> Commit:
    """Begins an opening, and returns its commit. For finished results, it returns their last.

    Args:
      folder: It may be empty, and an older job may still be committing to it.
      first: The commit to make if it has none.
      check: Raises if a commit is of other results.
    """
    for _ in range(_MOST_ATTEMPTS):
        last = latest(folder)
        if last is None:
            commit = first
        else:
            check(last)
            if not _finish_moves(folder, last):
                continue
            if last.is_last:
                finish(folder, last)
                return last
            number = last.number + 1
            commit = dataclasses.replace(last, number=number, opening=number, files=())

        if try_to_add(folder, commit):
            _delete_pending(folder, before=commit.opening)
            return commit
    raise StateError(f"another job keeps committing to {folder.name}. Stop it, and start again.")


def _finish_moves(folder: Folder, last: Commit) -> bool:
    """Publishes what a commit's own job did not, and checks that the folder has all its files.

    It returns False if they cannot be counted, since there is a later commit by now.
    """
    names = set(folder.names())
    unmoved = [name for name in last.files if pending(last.opening, name) in names]
    publish(folder, last.opening, unmoved)

    file_count = sum(name.startswith("part-") for name in folder.names())
    if file_count == last.file_count:
        return True
    if folder.read(commit_files.path_of(last.number + 1)) is not None:
        return False
    raise StateError(
        f"{folder.name} has {file_count} files of results, but {last.file_count} were committed. "
        "Put them back as they were, or start anew in another folder."
    )


def finish(folder: Folder, last: Commit) -> None:
    """Tidies the folder after its last commit, and marks it as finished, unless it is so marked."""
    if folder.read("_SUCCESS") is None:
        _delete_pending(folder, before=last.number + 1)
        folder.create("_SUCCESS", json.dumps(last.summary).encode())


def _delete_pending(folder: Folder, before: int) -> None:
    """Deletes what openings before that one wrote and did not commit."""
    abandoned = []
    for name in folder.names():
        opening = commit_files.number_in(name, "pending")
        if opening is not None and opening < before:
            abandoned.append(name)
    _for_each(folder.remove, abandoned)


def _for_each(work: Callable[[str], None], names: Sequence[str]) -> None:
    """Does something to each file: on threads if they are many, since each may be a request."""
    if len(names) <= _THREADS:
        for name in names:
            work(name)
        return
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(work, names))  # taking the results raises any failure
