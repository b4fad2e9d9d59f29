"""Finds a loader's state in a checkpoint, whoever wrote that, and reads it.

A file is read as JSON. A folder is searched for these, and must have exactly one state:

    ITEM/loader.json                  `hg.checkpoint.Save`, or Orbax's v1 API
    ITEM/metadata, ITEM/data.json     Orbax's own handlers of JSON, given `get_state()`
    iter/process_0.json               MaxText
    gda/input_iter/hostglobal/        AXLearn's `Checkpointer`: a zarr array
    state/manifest.ocdbt              AXLearn's `OrbaxCheckpointer`: that array, among the model's
    _CHECKPOINT_METADATA              Tunix: in Orbax's custom metadata
"""

import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from hostglobal.base.errors import SourceError, StateError, printable
from hostglobal.base.extras import require
from hostglobal.base.settings import is_url
from hostglobal.integrations import state_arrays, trainers
from hostglobal.io.storage import listing
from hostglobal.io.storage.local import local_path
from hostglobal.io.storage.urls import Url
from hostglobal.stream import state_files

_OUR_FILE = "loader.json"
_FILES_OF_ANY_JSON = ("metadata", "data.json", "process_0.json", "_CHECKPOINT_METADATA")
_AXLEARN_CHUNK = ("hostglobal", "0")  # the array's folder, and its first chunk
_AXLEARN_KEY = "input_iter.hostglobal"
_UNFINISHED = ".orbax-checkpoint-tmp"  # in the name of a folder, until its save is committed
_MOST_BYTES = 1 << 28  # a larger file is something else, such as a model
_MOST_NAMED = 4


class Found(NamedTuple):
    path: str  # of the file or the folder that has the state
    state: Any  # as `get_state` gave it


def read_state(path: str) -> Found:
    """Reads the one state of a loader that a file or a folder has. `path` may be a URL."""
    if not is_url(path):
        path = str(local_path(path))
    if not is_url(path) and not os.path.exists(path):
        raise SourceError(
            f"the checkpoint {_shown(path)} does not exist. Give a step's folder, or a JSON file "
            "of a loader's get_state()."
        )

    # A bucket has no folders, so a URL with nothing below it may still be a file. A web server
    # cannot be listed at all.
    names = []
    is_on_the_web = is_url(path) and Url.parse(path).is_http
    if not is_on_the_web and listing.is_folder(path, unless=(".json",)):
        names = list(listing.below(path))
    if not names and (is_url(path) or os.path.isfile(path)):
        return Found(path, _state_in_file(path))

    found = list(itertools.islice(_states_in(path.rstrip("/"), names), _MOST_NAMED + 1))
    if not found:
        raise _no_state(path, names)
    if len(found) > 1:
        paths = [_shown(each.path) for each in found[:_MOST_NAMED]]
        if len(found) > _MOST_NAMED:
            paths.append("and more")
        raise StateError(
            f"{_shown(path)} has the states of several steps or loaders: {', '.join(paths)}. Give "
            "the path of one."
        )
    return found[0]


def _states_in(root: str, names: list[str]) -> Iterator[Found]:
    """Yields each state in a folder whose files have these names."""
    for name in names:
        if _UNFINISHED in name:
            continue
        path = f"{root}/{name}"
        folder, _, file = path.rpartition("/")
        parts = PurePosixPath(path).parts

        if file == _OUR_FILE:
            yield Found(path, _state_in_file(path))
        elif file in _FILES_OF_ANY_JSON:
            state = _state_if_any(path)
            if state is not None:
                yield Found(path, state)
        elif parts[-2:] == _AXLEARN_CHUNK:
            yield Found(folder, _state_in_zarr(folder))
        elif file == "manifest.ocdbt" and not parts[-2].startswith("ocdbt."):
            state = _state_in_ocdbt(folder)
            if state is not None:
                yield Found(folder, state)


def _no_state(path: str, names: list[str]) -> StateError:
    if any(PurePosixPath(name).match("shard-*-of-*.json") for name in names):
        return StateError(
            f"{_shown(path)} has the state of a wrapped iterator, whose examples hostglobal does "
            "not know. Give the checkpoint of a Loader."
        )
    children = sorted({printable(name.partition("/")[0]) for name in names})
    return StateError(
        f"{_shown(path)} has no loader's state; it has {children[:_MOST_NAMED] or 'nothing'}. Give "
        "the folder of a step that was saved with its loader, or a JSON file of get_state()."
    )


def _shown(path: str) -> str:
    return printable(listing.shown(path))


def _bytes_of(path: str) -> bytes:
    file = listing.one(path)
    if file.size > _MOST_BYTES:
        raise StateError(f"{_shown(path)} is too large for a state. Give its step's folder.")
    return file.read([0], [file.size])[0] if file.size else b""


# States as JSON.


def _state_in_file(path: str) -> Any:
    text = _bytes_of(path)
    try:
        saved = json.loads(text)
    except ValueError as error:
        raise StateError(
            f"{_shown(path)} is not JSON, or is damaged ({error}). Give a step's folder, or a JSON "
            "file of a loader's get_state()."
        ) from None

    # Our own file, and a trainer's state, each have the loader's within them.
    if _has_keys(saved, "version", "state"):
        return state_files.from_text(text, _shown(path))
    if _has_keys(saved, "step", "loader"):
        return trainers.loader_state_in(saved)
    return saved


def _state_if_any(path: str) -> Any:
    """The state in a file that may have any other item of a checkpoint, or else None."""
    try:
        saved = json.loads(_bytes_of(path))
    except (ValueError, StateError):
        return None
    if _has_keys(saved, "custom_metadata"):
        custom_metadata = saved["custom_metadata"]
        if _has_keys(custom_metadata, trainers.METADATA_KEY):
            saved = custom_metadata[trainers.METADATA_KEY]
    if _has_keys(saved, "version", "step", "loader"):
        return trainers.loader_state_in(saved)
    return saved if _has_keys(saved, "version", "position", "fingerprint") else None


def _has_keys(saved: Any, *keys: str) -> bool:
    return isinstance(saved, Mapping) and all(key in saved for key in keys)


# States as AXLearn's arrays.


def _state_in_zarr(folder: str) -> Any:
    # TensorStore is given a copy, since it knows nothing of our stores and their credentials.
    with tempfile.TemporaryDirectory() as copy:
        for name in {".zarray", *listing.below(folder, deep=False)}:
            Path(copy, name).write_bytes(_bytes_of(f"{folder}/{name}"))
        spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": copy}}
        return _state_in_array(spec, folder)


def _state_in_ocdbt(folder: str) -> Any:
    """The state in a tree of arrays that Orbax has saved, or None if that has none."""
    try:
        metadata = json.loads(_bytes_of(f"{folder}/_METADATA"))
    except (ValueError, SourceError):
        return None
    if str(tuple(_AXLEARN_KEY.split("."))) not in metadata.get("tree_metadata", ()):
        return None
    if is_url(folder):
        raise StateError(
            f"{_shown(folder)} has the loader's state within the model's files, which can be read "
            "only from a disk. Mount the bucket or copy that folder, and give its path."
        )

    files = {"driver": "file", "path": f"{folder}/"}
    spec = {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": {"driver": "ocdbt", "base": files, "path": _AXLEARN_KEY},
    }
    return _state_in_array(spec, folder)


def _state_in_array(spec: dict[str, Any], folder: str) -> Any:
    tensorstore = require("tensorstore", extra="orbax")
    try:
        store = tensorstore.open(spec, read=True).result()
        array = store.read().result()
    except ValueError as error:
        raise StateError(
            f"{_shown(folder)} is damaged ({error!s:.200}). Give an earlier step."
        ) from None
    return trainers.loader_state_in(state_arrays.state_in(array))
