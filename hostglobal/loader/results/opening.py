"""How the hosts open a folder of results together. A folder that is refused is left as it was.

It takes two meetings. At the first, one host checks that all have the same settings, and that the
folder has no other results. It then writes a *probe*: a small file, which every host looks for. At
the second, if all have seen it, one host takes the folder over from any earlier job.
"""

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
    """Opens the folder on every host, and returns the commit to go on from.

    The functions run within the meetings, so what one raises on any host is heard on all.

    Args:
      folder: It may be new.
      meetings: Of all hosts that write to it.
      settings: Checks this host's arguments, and describes those that must be the same on all.
      first: Makes the commit for a folder that has none.
      check: Raises if a commit is of other results.
    """
    with contextlib.ExitStack() as cleanup:

        def check_and_probe(settings_by_host: dict[int, str]) -> str | None:
            if len(set(settings_by_host.values())) > 1:
                raise HostMismatchError(
                    f"hosts disagree on their Results:\n{host_table(settings_by_host)}\n"
                    "Pass the same on all."
                )
            last = commits.latest(folder)
            if last is not None:
                check(last)
                if last.is_last:
                    return None  # a finished folder may well be read-only
            name = f"_pending/probe-{uuid.uuid4().hex}"
            cleanup.callback(folder.remove, name)
            _write_probe(folder, name)
            return name

        probe = meetings.hold(settings, check_and_probe)

        def sees_probe() -> bool:
            return probe is None or _appears(folder, probe)

        def take_over(sees_by_host: dict[int, bool]) -> dict[str, Any]:
            blind_hosts = [host for host, sees in sees_by_host.items() if not sees]
            if blind_hosts:
                raise ConfigError(
                    f"{folder.name} is another folder on {name_hosts(blind_hosts)}. Write to a "
                    "bucket, or to a disk that all hosts share."
                )
            return dataclasses.asdict(commits.take_over(folder, first(), check))

        fields = meetings.hold(sees_probe, take_over)
        return Commit(**fields)


def _write_probe(folder: Folder, name: str) -> None:
    """Creates a file, and checks that it cannot be created again. Commits rely on that."""
    folder.create(name, b"first")
    folder.create(name, b"second")
    if folder.read(name) != b"first":
        raise ConfigError(
            f"the store of {folder.name} replaces a file that it is asked only to create, so two "
            "jobs could both commit. Use a store that has conditional writes."
        )


def _appears(folder: Folder, name: str) -> bool:
    """Whether a file is there, or comes within a few seconds."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while folder.read(name) is None:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
