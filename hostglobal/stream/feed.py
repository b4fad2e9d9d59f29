"""Where a stream's host batches come from: a wrapped iterator, or a loader's rows."""

import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jax.tree_util import PyTreeDef

from hostglobal.base.errors import StateError
from hostglobal.stream.padding import Ragged

FURTHEST = 1 << 62  # so that positions, and the rows that follow them, fit an int64


class Place(NamedTuple):
    """A point between two steps."""

    cursor: Any  # what the feed needs in order to go on from here
    step: int  # the number of the next one


@dataclass
class HostBatch:
    leaves: list[Any]  # as `Lifter.flatten` gives them, with no padding
    treedef: PyTreeDef
    cursor: Any  # just after this batch
    owned: bool = False  # nobody will write to these arrays again
    real_rows: int | None = None  # of the global batch, from a feed that knows the ends
    loose: Collection[str] = ()  # the leaves made of Python numbers, which have no dtype
    size: int | None = None  # of a full global batch here, if that is not the stream's batch_size
    ragged: Ragged | None = None
    # For each row of the global batch that is lost here: how many hosts read it, and its fate.
    lost: Mapping[int, tuple[int, str]] | None = None
    seconds: tuple[float, ...] | None = None  # of fetching, decoding, transforming and stacking
    length: int | None = None  # of the first `Pad`, if every host knows it


class Feed(Protocol):
    # Whether each host knows by itself how many rows a global batch has, and that they are its own.
    knows_rows: bool

    def fetch(self) -> HostBatch | None:
        """The next batch, or None at the end. It runs on the stream's reading thread."""

    def seek(self, place: Place | None) -> Place:
        """Goes to `place`, or with None to the start, and returns it. No fetch is under way."""

    def settings(self, place: Place) -> dict[str, Any]:
        """What hosts must have in common in order to go on from `place`, by name."""

    def save(self, place: Place) -> dict[str, Any]:
        """A place as a state."""

    def load(self, state: Any) -> Place:
        """The place in a state, or a `StateError` if it is no place in this feed."""

    def state_file(self) -> tuple[str, int]:
        """The name of this host's state in a checkpoint, and the host that writes it."""


def check_state(state: Any, keys: Iterable[str], newest: int, owner: str) -> int:
    """The version of `state`, if it is a mapping with those keys and is not from the future."""
    version = count_in(state, "version") if isinstance(state, Mapping) and "version" in state else 1
    if not 1 <= version <= newest:
        raise StateError(
            f"this state has version {version}, but this hostglobal reads up to version "
            f"{newest}. Upgrade hostglobal."
        )
    if not isinstance(state, Mapping) or not {"version", *keys} <= set(state):
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else repr(type(state))
        raise StateError(f"this is not a {owner}'s state: found {found}. Pass what get_state gave.")
    return version


def count_in(state: Mapping[str, Any], key: str) -> int:
    """A value of a state that must be a whole number."""
    value = state[key]
    try:
        if not isinstance(value, bool) and 0 <= operator.index(value) <= FURTHEST:
            return operator.index(value)
    except TypeError:
        pass
    raise StateError(
        f"this state is damaged: its {key} is {value!r:.80}, which is not a whole number from 0 to "
        "2**62. Pass what get_state gave."
    )
