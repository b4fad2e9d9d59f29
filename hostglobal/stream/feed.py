"""Where a stream's host batches come from: a wrapped iterator, or a loader's rows.

A `Feed` gives one `HostBatch` after another, and can go back to any `Place` between two of them.
That is all that a stream knows of its data. `wrapped.py` has the feed of a `GlobalIterator`, and
`loader/feed.py` that of a `Loader`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jax.tree_util import PyTreeDef

from hostglobal.arrays.plan.leaves import PartlyRead
from hostglobal.stream.padding import Ragged


class Place(NamedTuple):
    """A point between two steps."""

    cursor: Any  # what the feed needs in order to go on from here
    step: int  # the number of the next one


class WaveWait(NamedTuple):
    """How long a step was held up by a wave that was not built yet."""

    seconds: float
    name: str  # such as: wave 3 of part "web"


@dataclass
class HostBatch:
    """This host's part of one step, as a feed hands it over."""

    leaves: list[Any]  # as `Lifter.flatten` gives them, with no rows of padding
    treedef: PyTreeDef
    cursor: Any  # just after this batch
    owned: bool = False  # whether nobody will write to these arrays again
    real_rows: int | None = None  # of the global batch, from a feed that `knows_rows`
    untyped_leaves: Collection[str] = ()  # the paths of those made of Python numbers alone
    partly_read: tuple[PartlyRead, ...] = ()
    size: int | None = None  # of a full global batch here, if that is not the stream's batch_size
    ragged: Ragged | None = None  # if the stream has a `Pad`
    # For each row of the global batch that is lost here: how many hosts read it, and its fate.
    lost: Mapping[int, tuple[int, str]] | None = None
    excluded: Collection[int] = ()  # the rows of the global batch that are left out here by choice
    seconds: tuple[float, ...] | None = None  # of fetching, decoding, transforming and stacking
    length: int | None = None  # of the first `Pad`, if every host knows it
    waves: tuple[tuple[str, str], ...] = ()  # that begin in this step, as a report has them
    wave_wait: WaveWait | None = None

    @property
    def absent_rows(self) -> list[int]:
        """The real rows of the global batch for which this host has no example."""
        return [*(self.lost or ()), *self.excluded]


class Feed(Protocol):
    """One host's batches, in order."""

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


class Traffic(NamedTuple):
    """What this host has read from storage since its stream began, in bytes as they are stored."""

    fetched_bytes: int
    used_bytes: int  # of those, the share of the rows that this host has read
    # Of those fetched, the bytes whose turn is still to come, and which so are no waste: blocks
    # that are read ahead, and the rest of those that are in use.
    ahead_bytes: int = 0
    # What to tell the user, if blocks are fetched again because they do not fit in memory.
    refetching_advice: str | None = None


@runtime_checkable
class MeteredFeed(Protocol):
    """What a feed adds if it reads from storage itself, and so can count the bytes."""

    def traffic(self) -> Traffic | None:
        """The bytes so far, or None if they are unknown.

        It runs on the consumer's thread, perhaps during a fetch or after `close`, and takes no
        lock.
        """
