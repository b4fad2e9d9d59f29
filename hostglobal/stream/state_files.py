"""A state as a file in a checkpoint: JSON, with a tag for each value that JSON lacks.

The file is `{"version": 1, "state": ...}`. Nothing is pickled, so restoring runs no code from a
checkpoint.

Several hosts often have the same state, and the checkpoint's folder may or may not be shared. So
each host takes a `Snapshot` when a save begins, and the checkpointer's way of committing decides
which of them write it. `hostglobal/checkpoint.py` does that for Orbax's handlers, and
`write_for_orbax_v1` for its v1 API. A `folder` here is a `Path`, or anything like one.
"""

import importlib
import json
from collections.abc import Awaitable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from hostglobal.base.errors import StateError
from hostglobal.base.tagged_json import tagged, untagged
from hostglobal.stream.state_checks import check_state

FILE_VERSION = 1

_ORBAX_V1 = "orbax.checkpoint.experimental.v1"


class Snapshot(NamedTuple):
    """A host's state file, before it is written."""

    name: str
    text: str
    writer: int  # of the hosts that have this state, the one that writes it to a shared folder

    def write_if_writer(self, folder: Any) -> None:
        """Writes the file to a folder that hosts share, if that falls to this host."""
        if jax.process_index() == self.writer:
            (folder / self.name).write_text(self.text)

    def write_if_missing(self, folder: Any) -> None:
        """Writes the file to a folder that this host commits, which the writer may not share."""
        if not (folder / self.name).exists():
            (folder / self.name).write_text(self.text)


def to_text(state: Mapping[str, Any]) -> str:
    """The text of a state's file."""
    return json.dumps({"version": FILE_VERSION, "state": tagged(state, "state")})


def from_text(text: bytes, origin: Any) -> Any:
    """The state in a file's text. `origin` is what an error calls the file."""
    try:
        saved = json.loads(text, object_hook=untagged)
    except (ValueError, TypeError) as error:
        raise StateError(f"{origin} is damaged ({error}). Restore an earlier step.") from None
    check_state(saved, ("state",), FILE_VERSION, "checkpoint")
    return saved["state"]


def read(folder: Any, name: str) -> Any:
    """The state in the file of that name."""
    path = folder / name
    if not path.exists():
        names = sorted(child.name for child in folder.iterdir()) if folder.exists() else []
        raise StateError(
            f"{path} is missing; that folder has {names[:3] or 'nothing'}. A wrapped iterator "
            "restores only into as many shards as it was saved from, and a Loader, which restores "
            "on any topology, only from a Loader's checkpoint. If each host has a folder of its "
            "own, copy the file from the host that has it."
        )
    return from_text(path.read_bytes(), path)


class _OrbaxSave(NamedTuple):
    """Who takes part in a save into a folder that hosts share."""

    primary_host: int  # which commits the folder
    active_hosts: Collection[int] | None  # None for all
    operation_id: Any


def _present_orbax_save() -> _OrbaxSave | None:
    """The save that Orbax's v1 API has under way, or None if each host commits its own folder.

    Orbax has no public way to ask. If its private one changes, this is None too, with which every
    host sees to its own file.
    """
    try:
        context = importlib.import_module(f"{_ORBAX_V1}._src.context.context")
        operations = importlib.import_module(f"{_ORBAX_V1}._src.synchronization.synchronization")
        options = context.get_context().multiprocessing_options
        save = _OrbaxSave(
            primary_host=options.primary_host,
            active_hosts=options.active_processes,
            operation_id=operations.get_operation_id(),
        )
    except (ImportError, AttributeError):
        return None
    return None if save.primary_host is None else save


def write_for_orbax_v1(snapshot: Snapshot, directory: Any) -> Awaitable[None]:
    """The background half of a save by Orbax's v1 API, which writes this host's file."""
    save = _present_orbax_save()  # asked now, since a later save may have begun by then

    async def write() -> None:
        folder = await directory.await_creation()
        if save is None:
            snapshot.write_if_missing(folder)
            return

        writer_takes_part = not save.active_hosts or snapshot.writer in save.active_hosts
        if not writer_takes_part and jax.process_index() == save.primary_host:
            snapshot.write_if_missing(folder)
        else:
            snapshot.write_if_writer(folder)

        # Orbax commits as soon as the primary host is done, and leaves it to us to wait for others.
        await importlib.import_module(_ORBAX_V1).multihost.sync_global_processes(
            f"hostglobal:{folder.name}", operation_id=save.operation_id, processes=save.active_hosts
        )

    return write()
