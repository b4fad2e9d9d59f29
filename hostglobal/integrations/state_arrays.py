"""A trainer's state as an array of bytes, for a checkpointer that shares only arrays between hosts.

Such a checkpointer restores an array only at the size that it was saved, so the array has a fixed
size, and is padded with spaces. What comes before the padding has one of two formats.

Version 1 is the text of a checkpoint file. A state is stored so unless its run has been steered.

Version 2 is for a steered run, whose state may be many times too long as text. It is the line
`hostglobal state 2`, and then one zlib stream of:

- the text of a checkpoint file, in which each list of excluded records is replaced by its length;
- a newline;
- the gaps between the records of each list, as little-endian int64s that are stored byte by byte:
  the lowest byte of every gap, then the next byte of every gap, and so on.

Gaps are small, so most of their bytes are runs of zeros, and a record takes one or two bytes.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hostglobal.base.errors import StateError
from hostglobal.stream import state_files

DEFAULT_BYTES = 1 << 18

_HEADER = b"hostglobal state "
_VERSION = b"2"
_GAP = np.dtype("<i8")
_ORIGIN = "the input's state in the checkpoint"


def as_array(state: Mapping[str, Any], size: int = DEFAULT_BYTES) -> np.ndarray:
    """A trainer's state as an array of `size` bytes. It raises if the state does not fit."""
    if "steered" in state["loader"]["fingerprint"]:
        content = _compressed(state)
        advice = "Exclude fewer records, or give set_weights small whole numbers."
    else:
        content = state_files.to_text(state).encode()
        advice = "Give the mix fewer parts or stages."

    if len(content) > size:
        raise StateError(
            f"the loader's state has {len(content):,} bytes, but a checkpoint has room for "
            f"{size:,}. {advice} A new run can have more room: raise its input's state_bytes."
        )
    return np.frombuffer(content.ljust(size), np.uint8)


def state_in(array: Any) -> Any:
    """The state that `as_array` put into an array."""
    content = np.asarray(array).tobytes()
    if not content.startswith(_HEADER):
        return state_files.from_text(content, _ORIGIN)  # JSON ignores the spaces that pad it

    version, _, stream = content.removeprefix(_HEADER).partition(b"\n")
    if version != _VERSION:
        raise StateError(f"{_ORIGIN} has a format of a later release. Upgrade hostglobal.")
    try:
        return _decompressed(stream)
    except zlib.error as error:
        raise StateError(f"{_ORIGIN} is damaged ({error}). Restore an earlier step.") from None


def _compressed(state: Mapping[str, Any]) -> bytes:
    gaps: list[int] = []

    def take_out(records: list[int]) -> int:
        earlier = [0, *records]
        gaps.extend(record - before for before, record in zip(earlier, records))
        return len(records)

    text = state_files.to_text(_with_each_list_of_records(state, take_out))
    bytes_by_gap = np.array(gaps, _GAP).view(np.uint8).reshape(-1, _GAP.itemsize)
    stream = zlib.compress(text.encode() + b"\n" + bytes_by_gap.T.tobytes())
    return _HEADER + _VERSION + b"\n" + stream


def _decompressed(stream: bytes) -> Any:
    # zlib checks its stream's sum, and ignores the padding after it. JSON has no raw newline.
    text, _, gap_bytes = zlib.decompress(stream).partition(b"\n")
    bytes_by_gap = np.frombuffer(gap_bytes, np.uint8).reshape(_GAP.itemsize, -1).T
    gaps = np.frombuffer(bytes_by_gap.tobytes(), _GAP)
    used = 0

    def put_back(count: int) -> Any:
        nonlocal used
        records = np.cumsum(gaps[used : used + count])
        used += count
        return records.tolist()

    return _with_each_list_of_records(state_files.from_text(text, _ORIGIN), put_back)


def _with_each_list_of_records(
    state: Mapping[str, Any], change: Callable[[Any], Any]
) -> dict[str, Any]:
    """A copy of a steered state, with `change` applied to each file's excluded records in turn."""
    loader = state["loader"]
    steered = loader["fingerprint"]["steered"]
    calls = []
    for call in steered["exclusions"]:
        files = [[*file, change(records)] for *file, records in call["files"]]
        calls.append(call | {"files": files})

    fingerprint = loader["fingerprint"] | {"steered": steered | {"exclusions": calls}}
    return {**state, "loader": loader | {"fingerprint": fingerprint}}
