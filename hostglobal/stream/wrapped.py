"""The feed of a `GlobalIterator`: the user's iterable, and its state.

It reads through an `Iteration` from `cursors.py`, and adds to the iterable's own state what is
needed to tell whether that state is restored in the right place: on the same shard, over the same
data.

A restore goes back to just before the last batch that the state had seen. The first fetch reads
that batch again, and refuses to go on if it is now another; see `last_batch.py`.

A state is written in the lowest version that can hold it:

1. `shard_index`, `shard_count`, `step`, and the wrapped `iterator`'s own state.
2. Adds `encoding`, for a wrapped state that is bytes, and tells shards apart even if no leaf is
   lifted.
3. Adds `last_batch`, which has the `iterator`'s state before that batch, its `rows` and its
   `digests`; and `exhausted`, which says that the loop had reached the end.
"""

import base64
import binascii
import copy
import enum
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from hostglobal.arrays.lifter import Lifter
from hostglobal.arrays.plan.host_shard import HostShard, first_replica
from hostglobal.arrays.plan.rows import row_shares
from hostglobal.base import buffers
from hostglobal.base.digest import digest_of
from hostglobal.base.errors import PartitionError, StateError
from hostglobal.base.tagged_json import tagged
from hostglobal.stream.cursors import Iteration, iterate
from hostglobal.stream.feed import HostBatch, Place
from hostglobal.stream.last_batch import Sample, Summary, names_examples
from hostglobal.stream.padding import Padder
from hostglobal.stream.state_checks import check_state, count_in

STATE_VERSION = 3

_READS_TO_BE_SURE = 3  # a batch that comes out alike so often is not random


class _Cursor(enum.Enum):
    START = "the start of the present pass, whose state is not asked for until it is needed"


class _Mark(NamedTuple):
    """A point in an iterable that has a state."""

    state: Any  # the iterable's own
    state_before: Any = None  # its state one batch earlier
    last_batch: Sample | Summary | None = None  # the batch between the two, if it is known
    is_exhausted: bool = False  # known only of a point that was restored


class _Shard(NamedTuple):
    """The part of the data that a host reads."""

    number: int
    total: int
    first_host: int  # of those that read it


class WrappedFeed:
    """A `Feed` of the batches of a user's iterable.

    Its cursor is `_Cursor.START` or a `_Mark`; or None, if the iterable has no state.
    """

    knows_rows = False

    def __init__(
        self,
        host_batches: Iterable[Any],
        lifter: Lifter,
        padder: Padder | None,
        allowed: Collection[str],
    ) -> None:
        self._lifter = lifter
        self._padder = padder
        self._allowed = allowed
        self._lifts_nothing = not row_shares(lifter.rule, lifter.grid)

        self._iteration: Iteration | None = iterate(host_batches)  # None once it is closed
        # What states and errors still need of it after that.
        self._type_name = type(host_batches).__name__
        self._has_state = self._iteration.has_state
        self._start_when_closed: Any = None

        self.start = Place(_Cursor.START, 0)
        self._latest: _Cursor | _Mark = _Cursor.START  # after the last batch that was read
        self._unchecked: Place | None = None  # restored, but its last batch is still to be read

    @property
    def iteration(self) -> Iteration:
        if self._iteration is None:
            raise StateError("this iterator is closed. Make a new one.")
        return self._iteration

    def fetch(self) -> HostBatch | None:
        if self._unchecked is not None:
            self._catch_up(self._unchecked)
            self._unchecked = None

        iteration = self.iteration
        if not self._has_state:
            return self._read()
        if self._latest is _Cursor.START:
            state_before = iteration.before_pass()
        else:
            state_before = self._latest.state
        batch = self._read()
        if batch is None:
            return None

        # If the loop has set another epoch since, the state before does not lead to this batch.
        if iteration.resumes(state_before):
            sample = self._sample_of(batch)
            self._latest = _Mark(batch.cursor, state_before=state_before, last_batch=sample)
        else:
            self._latest = _Mark(batch.cursor)
        batch.cursor = self._latest
        return batch

    def _read(self) -> HostBatch | None:
        """The iterable's next batch, with the iterable's own state for a cursor."""
        iteration = self.iteration
        try:
            batch = iteration.next()
        except StopIteration:
            return None
        state = iteration.cursor()

        with self._lifter.naming_host():
            if self._padder is None:
                leaves, treedef = self._lifter.flatten(batch, copy=True)
                return HostBatch(leaves, treedef, state)
            batch, ragged = self._padder.dense(batch)
            leaves, treedef = self._lifter.flatten(batch, copy=True)

        # It may be lifted again once hosts agree, and by then the iterable may have reused its
        # arrays. The padded leaves are new already.
        padded = self._padder.fills(treedef)
        leaves = [
            leaf if index in padded else buffers.copied(leaf) for index, leaf in enumerate(leaves)
        ]
        return HostBatch(leaves, treedef, state, owned=True, ragged=ragged)

    def _sample_of(self, batch: HostBatch) -> Sample:
        padded = () if self._padder is None else self._padder.fills(batch.treedef)
        return Sample.of(batch.leaves, batch.treedef, padded)

    def _summary_of(self, batch: Sample | Summary) -> Summary:
        return batch.summary(self._lifter) if isinstance(batch, Sample) else batch

    def seek(self, place: Place | None) -> Place:
        self._unchecked = None
        if place is None:
            self.iteration.rewind()
            self._latest = _Cursor.START
            return self.start

        # The batch is read again by the first fetch and not here, since a loop may still call
        # `set_epoch`. No batch can be read again through a shuffle buffer.
        mark = self._mark_at(place)
        if mark.last_batch is None or self.iteration.buffers_lost_at(mark.state):
            self.iteration.seek(mark.state)
        else:
            self.iteration.seek(mark.state_before)
            self._unchecked = place
        self._latest = mark
        return place

    def _mark_at(self, place: Place) -> _Mark:
        """A place's cursor as a mark. For the start of a pass, the iterable is asked only now."""
        if isinstance(place.cursor, _Mark):
            return place.cursor
        if self._iteration is None:
            return _Mark(self._start_when_closed)
        return _Mark(self._iteration.start())

    def _catch_up(self, place: Place) -> None:
        """Reads the last batch before a restored place again, and raises if it has changed."""
        iteration = self.iteration
        mark = place.cursor
        if not iteration.resumes(mark.state):
            return  # the loop has gone on to another epoch, which starts from its beginning

        saved = self._summary_of(mark.last_batch)
        batch = self._read()
        change = self._lasting_change(batch, saved, mark.state_before)
        if change is not None:
            # Each host has other values, so the digest leaves them out, and is the same on all.
            name = f"changed-data:{digest_of([place.step, change])}"
            if name not in self._allowed:
                raise StateError(
                    f"the wrapped {self._type_name} does not go on where it was after step "
                    f"{place.step - 1}: on host {self._lifter.host}, that step's batch {change}. "
                    "Going on would skip some examples and repeat others. Restore over the same "
                    "data, shards, seed and batch size, or use hg.Loader, whose state restores at "
                    f'any batch size. To go on from the iterable\'s count, pass allow="{name}".'
                )

        # Reading that batch nearly always leads to the saved state, and a seek can be slow.
        if batch is not None and not _is_same_state(iteration.cursor(), mark.state):
            iteration.seek(mark.state)

    def _lasting_change(
        self, batch: HostBatch | None, saved: Summary, state_before: Any
    ) -> str | None:
        """In words, how a batch that was read again differs from the saved one.

        It is None if the two have the same examples, or differ only in what is random. The words
        are digested into a name that users pass to `allow`, so they must not change.
        """
        if batch is None:
            return "is now past the end of the data"
        sample = self._sample_of(batch)
        rows = sample.row_counts(self._lifter)
        has_other_rows = bool(rows) and saved.rows is not None and saved.rows not in rows

        digests = sample.digests(self._lifter)
        if not has_other_rows and not self._may_have_other_examples(batch, digests, saved):
            return None

        # What differs each time that it is read is random, as an augmentation is, and no change.
        new_digests = set(digests.values()).difference(saved.digests)
        for _ in range(_READS_TO_BE_SURE - 1):
            self.iteration.seek(state_before)
            again = self._read()
            if again is None:
                return None
            sample = self._sample_of(again)
            if sample.row_counts(self._lifter) != rows:
                return None
            new_digests.intersection_update(sample.digests(self._lifter).values())
            if not has_other_rows and not new_digests:
                return None
        if has_other_rows:
            return f"had {saved.rows} rows, and now has {rows[0]}"
        return "now has other examples"

    def _may_have_other_examples(
        self, batch: HostBatch, digests: Mapping[int, str], saved: Summary
    ) -> bool:
        """Whether the digests of a batch's leaves suggest that it is not the saved one."""
        if not self.iteration.repeats_values:
            return False

        # Leaves may have been added or taken away, if the rest are as they were.
        present = set(digests.values())
        if present.issubset(saved.digests) or present.issuperset(saved.digests):
            return False

        # One leaf such as the ids can vouch for the batch, whatever was done to the others.
        unchanged = [index for index, digest in digests.items() if digest in saved.digests]
        return not any(names_examples(batch.leaves[index]) for index in unchanged)

    def close(self) -> None:
        """Lets go of the iterable. States can still be saved."""
        if self._iteration is not None:
            self._start_when_closed = self._iteration.known_start()
        self._iteration = None  # Grain stops its workers once nothing refers to the iterator

    def settings(self, place: Place) -> dict[str, Any]:
        return {"step to start at": place.step}

    def save(self, place: Place, *, is_exhausted: bool = False) -> dict[str, Any]:
        """A place as a state. `is_exhausted` says that the loop has been told of the end."""
        self._require_state()
        mark = self._mark_at(place)
        shard = self._shard()
        state: dict[str, Any] = {
            "version": 1,
            "shard_index": shard.number,
            "shard_count": shard.total,
            "step": place.step,
        }
        state |= _encoded(mark.state)
        if "encoding" in state or self._lifts_nothing:
            state["version"] = 2
        if mark.last_batch is not None:
            summary = self._summary_of(mark.last_batch)
            last_batch = _encoded(mark.state_before)
            last_batch |= {"rows": summary.rows, "digests": list(summary.digests)}
            state["version"] = 3
            state["last_batch"] = last_batch
            state["exhausted"] = is_exhausted or mark.is_exhausted
        return state

    def load(self, state: Any) -> Place:
        keys = ("shard_index", "shard_count", "step", "iterator")
        version = check_state(state, keys, STATE_VERSION, "GlobalIterator")
        self._check_shard(state, version)
        mark = _mark_in(state, version)
        if not mark.is_exhausted:  # at the end of a pass, every buffer is empty
            self._check_no_buffer_is_lost(mark)
        return Place(mark, count_in(state, "step"))

    def _check_shard(self, state: Mapping[str, Any], version: int) -> None:
        """Raises unless a state is from the shard that this host reads."""
        index = count_in(state, "shard_index")
        count = count_in(state, "shard_count")
        shard = self._shard()
        if (index, count) == (shard.number, shard.total):
            return
        # Where no leaf is lifted, version 1 has shard 0 of 1 on every host.
        if version == 1 and self._lifts_nothing and (index, count) == (0, 1):
            return
        raise StateError(
            f"this state is from shard {index} of {count}, but host {self._lifter.host} reads "
            f"shard {shard.number} of {shard.total}. Restore each host's own state on the same "
            "topology, or use hg.Loader, whose state restores on any."
        )

    def _check_no_buffer_is_lost(self, mark: _Mark) -> None:
        """Raises if going to `mark` loses examples in a shuffle buffer, unless that is allowed."""
        sizes = self.iteration.buffers_lost_at(mark.state)
        # Every restore has this loss, so the name is the same at each, and can stay in a program.
        name = f"changed-data:{digest_of(['shuffle buffers', sizes])}"
        if sizes and name not in self._allowed:
            raise StateError(
                f"the wrapped {self._type_name} shuffles through a buffer of {max(sizes):,} "
                "examples, which its state leaves out, so the examples that were in it would never "
                "be seen in this epoch. Use hg.Loader with shuffle=, which resumes exactly. To go "
                f'on without them, pass allow="{name}".'
            )

    def state_file(self) -> tuple[str, int]:
        shard = self._shard()
        return f"shard-{shard.number:05}-of-{shard.total:05}.json", shard.first_host

    def check_restorable(self) -> None:
        """Raises if no state at all could be restored."""
        self._require_state()
        if self._iteration is None:
            raise StateError("this iterator is closed. Make a new one, and restore that.")

    def _require_state(self) -> None:
        if not self._has_state:
            raise StateError(
                f"the wrapped {self._type_name} has no get_state and set_state, nor state_dict and "
                "load_state_dict. Wrap a dataset or loader that has them, such as Grain's, Hugging "
                "Face's or torchdata's, and not a generator over it; or use hg.Loader."
            )

    def _shard(self) -> _Shard:
        """The shard that this host reads, which its replicas read too."""
        grid = self._lifter.grid
        host = self._lifter.host
        try:
            shard = HostShard(self._lifter.rule, grid, host)
            if self._lifter.holds != "blocks":
                return _Shard(shard.index, shard.count, first_host=first_replica(shard))
        except PartitionError:
            pass
        # No shard of rows describes this host's part, so each host counts as one.
        return _Shard(grid.hosts.index(host), len(grid.hosts), first_host=host)


def _encoded(own_state: Any) -> dict[str, Any]:
    """An iterable's own state, as the keys that hold it in ours."""
    if isinstance(own_state, bytes):
        return {"iterator": base64.b64encode(own_state).decode(), "encoding": "base64"}
    return {"iterator": copy.deepcopy(own_state)}


def _decoded(entries: Mapping[str, Any]) -> Any:
    """The inverse of `_encoded`."""
    if entries.get("encoding") == "base64":
        return base64.b64decode(entries["iterator"], validate=True)
    return copy.deepcopy(entries["iterator"])


def _mark_in(state: Mapping[str, Any], version: int) -> _Mark:
    """The point that a saved state describes."""
    try:
        if version < 3:
            return _Mark(_decoded(state))
        last_batch = state["last_batch"]
        return _Mark(
            state=_decoded(state),
            state_before=_decoded(last_batch),
            last_batch=Summary(last_batch["rows"], list(last_batch["digests"])),
            is_exhausted=bool(state["exhausted"]),
        )
    except (binascii.Error, AttributeError, KeyError, TypeError):
        raise StateError("this state is damaged. Pass what get_state gave.") from None


def _is_same_state(first: Any, second: Any) -> bool:
    """Whether two of an iterable's states are known to be equal. They may hold arrays."""
    try:
        return bool(tagged(first, "state") == tagged(second, "state"))
    except StateError:
        return False
