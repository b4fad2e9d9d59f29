"""How the hosts open a folder of results together. A folder that is refused is left as it was."""

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Callable
from typing import Any

from hostglobal.base.errors import ConfigError, HostMismatchError, host_table, name_hosts
from hostglobal.io.storage.folders import Folder
from hostglobal.loader.results import commits
from hostglobal.loader.results.commits import Commit
from hostglobal.stream.agreement.meetings import Meetings

_SECONDS_TO_APPEAR = 5.0  # for a file that another host has written to a network's disk


def open_together(
    folder: Folder,
    meetings: Meetings,
    settings: Callable[[], str],
    first: Callable[[], Commit],
    check: Callable[[Commit], None],
) -> Commit:
    """The commit to go on from. `settings` says what hosts must have in common, and may refuse."""
    with contextlib.ExitStack() as own_probe:

        def look(found: dict[int, str]) -> str | None:
            if len(set(found.values())) > 1:
                raise HostMismatchError(
                    f"hosts disagree on their Results:\n{host_table(found)}\nPass the same on all."
                )
            if (last := commits.latest(folder)) is not None:
                check(last)
                if last.is_last:  # so it may well be read-only
                    return None
            own_probe.callback(folder.remove, name := f"_pending/probe-{uuid.uuid4().hex}")
            _probe(folder, name)
            return name

        def take_over(sees: dict[int, bool]) -> Any:
            if blind := [host for host in sees if not sees[host]]:
                raise ConfigError(
                    f"{folder.name} is another folder on {name_hosts(blind)}. Write to a bucket, "
                    "or to a disk that all hosts share."
                )
            return dataclasses.asdict(commits.take_over(folder, first(), check))

        probe = meetings.hold(settings, look)
        return Commit(**meetings.hold(lambda: not probe or _appears(folder, probe), take_over))


def _probe(folder: Folder, name: str) -> None:
    for content in (b"first", b"second"):
        folder.create(name, content)
    if folder.read(name) != b"first":
        raise ConfigError(
            f"the store of {folder.name} replaces a file that it is asked only to create, so two "
            "jobs could both commit. Use a store that has conditional writes."
        )


def _appears(folder: Folder, name: str) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while folder.read(name) is None:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
