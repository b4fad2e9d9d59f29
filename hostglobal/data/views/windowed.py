"""`Windowed`: the view that `windows` gives, with its keys, its identity and its blocks.

A window is in the shard of the example that marks it (see window_places.py), though it may reach
into other shards and blocks.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.data.dataset import BlockLayout, Dataset, Shard
from hostglobal.data.examples.combining import StableMake
from hostglobal.data.examples.containers import Columns, Deferred
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key, all_known, joined_key
from hostglobal.data.view import View, ViewShard
from hostglobal.data.views.window_places import Padded, Places
from hostglobal.data.views.window_stacking import Stacker, StackLater, Unmade


class _WindowedShard(ViewShard["Windowed"]):
    """The windows that the examples of one shard mark."""

    __slots__ = ()

    @property
    def source(self) -> Shard[Dataset]:
        return self.dataset.places.marks.shard(self.number)

    @property
    def key(self) -> Key | None:
        """It covers all the other shards that a window may reach into."""
        places = self.dataset.places
        reached = self._reached()
        others: Sequence[Shard[Dataset]]
        if isinstance(places, Padded):
            # Padding depends on where runs start, and this view's keys have that too.
            others = [places.run_starts.shard(number) for number in reached]
        else:
            others = [self.dataset.sources[0].shard(number) for number in reached[1:]]

        keys = all_known(shard.key for shard in [self.source, *others])
        if keys is None:
            return None
        values = [keys[0].values, "windows", places.offsets.key, *(key.values for key in keys[1:])]
        if self.dataset.across_files:
            values.append("across files")
        if isinstance(places, Padded):
            values.append(reached.index(self.number))  # a concat may have one file several times
        return joined_key(values, keys)

    def _reached(self) -> range:
        """The numbers of the shards that its windows may draw on, among which is its own."""
        if not self.dataset.across_files:
            return range(self.number, self.number + 1)
        places = self.dataset.places
        starts = self.dataset.sources[0].starts
        earliest = starts[self.number] - places.back_reach
        furthest = starts[self.number + 1] + places.onward_reach
        first = int(starts.searchsorted(earliest, side="right")) - 1
        stop = min(int(starts.searchsorted(furthest)), len(starts) - 1)
        return range(min(max(first, 0), self.number), max(stop, self.number + 1))


class Windowed(View):
    """The windows of `source` that lie at some `places`."""

    shard_type = _WindowedShard
    joined_name = "windows"

    def __init__(self, source: Dataset, places: Places, across_files: bool) -> None:
        super().__init__([source], places)
        self.places = places
        self.across_files = across_files

        offsets = places.offsets
        storage = places.marks.storage
        remote_bytes = storage.remote_bytes * len(offsets.held)
        self.storage = dataclasses.replace(storage, remote_bytes=remote_bytes)
        if offsets.flags and source.schema.columns is not None:
            columns = [*source.schema.columns, *offsets.flags]
            self.schema = dataclasses.replace(source.schema, columns=columns)

        # Files have no masks, and a list has been searched. A map or a class may give them.
        may_have_masks = source.schema.columns is None and not source.storage.is_in_memory
        self._stacker = Stacker(offsets, may_have_masks=may_have_masks)
        self._make = StableMake(functools.partial(StackLater, self._stacker))

    @property
    def counts(self) -> Sequence[int]:
        return self.places.marks.counts

    @property
    def identity(self) -> Identity:
        how = ["windows", self.places.offsets.key]
        if isinstance(self.places, Padded):
            how.append(self.places.run_starts.digest)
        return self.places.marks.identity.derived(how)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        examples = len(self.sources[0])
        unused = examples - self.places.count_members()
        return {"windows": len(self), "examples": examples, "unused": unused}

    @functools.cached_property
    def blocks(self) -> BlockLayout | None:
        of_source = self.sources[0].blocks
        of_marks = self.places.marks.blocks
        if of_source is None or of_source.rows is None or of_marks is None:
            return of_source

        # A window may reach into blocks in which none is marked.
        usual_rows = int(np.median(of_source.rows))
        earlier_blocks = math.ceil(self.places.back_reach / usual_rows)
        later_blocks = math.ceil((self.places.onward_reach + 1) / usual_rows)
        spread = earlier_blocks + of_marks.spread + later_blocks
        return BlockLayout(of_source.decoded, of_marks.rows, spread)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        members = self.places.members(indices)
        fetched = self.sources[0].fetch(members.indices, epochs[members.windows])
        if isinstance(fetched, Columns):
            return self._stacker.of_columns(fetched, members.rows, members.is_pad)

        windows = []
        for rows, is_pad in zip(members.rows, members.is_pad):
            first = int(rows[0])
            last = int(rows[-1])
            windows.append(Unmade(fetched.items[first : last + 1], rows - first, is_pad))
        return Deferred(self._make.around(fetched.make), windows)
