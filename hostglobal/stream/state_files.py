"""A state as a file in a checkpoint: JSON, with a tag for each value that JSON lacks.

The file is `{"version": 1, "state": ...}`. Nothing is pickled, so restoring runs no code from a
checkpoint.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from hostglobal.base.errors import StateError
from hostglobal.base.tagged_json import tagged, untagged
from hostglobal.stream.feed import check_state

FILE_VERSION = 1


class Snapshot(NamedTuple):
    """A host's state file, before it is written."""

    name: str
    text: str
    writer: int  # of the hosts that have this state, the one that writes it to a shared folder

    def write_if_writer(self, folder: Any) -> None:
        if jax.process_index() == self.writer:
            (folder / self.name).write_text(self.text)

    def write_if_missing(self, folder: Any) -> None:
        """For a host that commits `folder`, which the writer may not share."""
        if not (folder / self.name).exists():
            (folder / self.name).write_text(self.text)


def to_text(state: Mapping[str, Any]) -> str:
    return json.dumps({"version": FILE_VERSION, "state": tagged(state, "state")})


def read(folder: Any, name: str) -> Any:
    """`folder` is a `Path`, or anything like one."""
    path = folder / name
    if not path.exists():
        found = sorted(each.name for each in folder.iterdir()) if folder.exists() else []
        raise StateError(
            f"{path} is missing; that folder has {found[:3] or 'nothing'}. A wrapped iterator "
            "restores only into as many shards as it was saved from, and a Loader, which restores "
            "on any topology, only from a Loader's checkpoint. If each host has a folder of its "
            "own, copy the file from the host that has it."
        )
    return from_text(path.read_bytes(), path)


def from_text(text: bytes, place: Any) -> Any:
    try:
        saved = json.loads(text, object_hook=untagged)
    except (ValueError, TypeError) as error:
        raise StateError(f"{place} is damaged ({error}). Restore an earlier step.") from None
    check_state(saved, ("state",), FILE_VERSION, "checkpoint")
    return saved["state"]
