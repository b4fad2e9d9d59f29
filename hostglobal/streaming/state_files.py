"""A state as a file in a checkpoint: JSON, with a tag for each value that JSON lacks.

The file is `{"version": 1, "state": ...}`. A tagged value is `{"$": [kind, ...]}`. Nothing is
pickled, so restoring runs no code from a checkpoint.
"""

import base64
import importlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from hostglobal.errors import StateError
from hostglobal.extras import is_a
from hostglobal.streaming.feed import check_state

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


def tagged(value: Any, path: str) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        items = [tagged(item, f"{path}[{i}]") for i, item in enumerate(value)]
        return items if type(value) is list else {"$": ["tuple", items]}
    if isinstance(value, Mapping):
        pairs = [(tagged(k, path), tagged(v, f"{path}[{k!r}]")) for k, v in value.items()]
        is_plain = all(type(key) is str and key != "$" for key in value)
        return dict(pairs) if is_plain else {"$": ["dict", pairs]}
    if isinstance(value, bytes):
        return {"$": ["bytes", base64.b64encode(value).decode()]}
    if is_a(value, "torch", "Tensor"):
        return {"$": ["tensor", tagged(value.numpy(), path)]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        kind = "array" if isinstance(value, np.ndarray) else "number"
        return {"$": [kind, value.dtype.str, value.shape, tagged(value.tobytes(), path)]}
    raise StateError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. Make the iterator's "
        "state of plain data, bytes and arrays."
    )


def untagged(node: dict[str, Any]) -> Any:
    match node.get("$"):
        case None:
            return node
        case ["tuple", items]:
            return tuple(items)
        case ["dict", pairs]:
            return dict(pairs)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["tensor", array]:
            return importlib.import_module("torch").from_numpy(array)
        case ["array" | "number" as kind, dtype, shape, data]:
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case unknown:
            raise ValueError(f"unknown tag {unknown!r:.40}")
