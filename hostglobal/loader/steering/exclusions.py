"""The records that a run excludes, and what becomes of the examples that have them.

The order of the stream does not change. As each step is planned, its examples are traced to their
records. In a packed row, the segment of an excluded record is *blanked* once the row is fetched.
Any other example is never read, and its row becomes padding.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.data.dataset import Origin, RowLayout
from hostglobal.data.examples.combining import as_deferred, with_own_item
from hostglobal.data.examples.containers import Columns, Deferred, one_by_one
from hostglobal.data.examples.copying import copy_each, copy_example

MOST_RECORDS = 100_000

Counts = Mapping[str | None, int]  # how many examples each part has given, by its name


class Mark(NamedTuple):
    """A position, with the counts there if they can no longer be worked out."""

    position: int
    counts: Counts | None = None


class RecordOfPart(dict[str, Any]):
    """A record as `describe` gives it. One that has no file needs its `part` to be excluded."""

    part: str | None = None


class Holder(NamedTuple):
    """What has some records: a file, whichever parts read it; or else one part's own memory."""

    file: str | None
    part: str | None = None

    @staticmethod
    def of(origin: Origin, part: str | None) -> "Holder":
        return Holder(None, part) if origin["file"] is None else Holder(origin["file"])


class Exclusion(NamedTuple):
    """One call of `exclude`, without the records that were excluded already."""

    at: Mark
    records: Mapping[Holder, Collection[int]]


class Exclusions:
    """All of a run's exclusions, in order. It never changes."""

    def __init__(self, calls: Iterable[Exclusion] = ()) -> None:
        self.calls = tuple(calls)

    @functools.cached_property
    def marks(self) -> dict[Holder, dict[int, Mark]]:
        """From where on each record is excluded."""
        marks: dict[Holder, dict[int, Mark]] = {}
        for call in self.calls:
            for holder, records in call.records.items():
                marks.setdefault(holder, {}).update(dict.fromkeys(records, call.at))
        return marks

    def __len__(self) -> int:
        """The number of records."""
        return sum(len(records) for call in self.calls for records in call.records.values())

    def up_to(self, position: int) -> "Exclusions":
        if not self.calls or self.calls[-1].at.position <= position:
            return self
        return Exclusions(call for call in self.calls if call.at.position <= position)

    def lacking(self, records: Mapping[Holder, Collection[int]]) -> dict[Holder, list[int]]:
        """Those of some records that it does not exclude."""
        lacking = {}
        for holder, numbers in records.items():
            new = sorted(set(numbers).difference(self.marks.get(holder, ())))
            if new:
                lacking[holder] = new
        return lacking

    def adding(self, exclusion: Exclusion) -> "Exclusions":
        new_records = self.lacking(exclusion.records)
        if not new_records:
            return self
        return Exclusions([*self.calls, Exclusion(exclusion.at, new_records)])

    def brought_forward(self, position: int) -> "Exclusions":
        """The same records, of which the later ones are excluded from a position on."""
        if not self.calls or self.calls[-1].at.position <= position:
            return self
        return self.marked(lambda mark: mark if mark.position <= position else Mark(position))

    def carrying(self, exclusion: Exclusion) -> "Exclusions":
        """With one more call, which may come before others and take over some of their records."""
        earlier = self.up_to(exclusion.at.position)
        added = earlier.adding(exclusion)
        calls = list(added.calls)
        for call in self.calls[len(earlier.calls) :]:
            records = added.lacking(call.records)
            if records:
                calls.append(Exclusion(call.at, records))
        return Exclusions(calls)

    def marked(self, change: Callable[[Mark], Mark]) -> "Exclusions":
        """The same records, with each call's mark changed."""
        new_marks = [change(call.at) for call in self.calls]
        if all(mark is call.at for mark, call in zip(new_marks, self.calls)):
            return self
        return Exclusions(call._replace(at=mark) for mark, call in zip(new_marks, self.calls))

    def among(self, origins: Sequence[Origin], part: str | None) -> Iterator[tuple[int, Mark]]:
        """Yields the place of each excluded one among an example's records, and its mark."""
        for place, origin in enumerate(origins):
            mark = self.marks.get(Holder.of(origin, part), {}).get(origin["record"])
            if mark is not None:
                yield place, mark

    def in_force(self, origins: Sequence[Origin], part: str | None, position: int) -> list[int]:
        """The places of those of an example's records that are excluded at a position."""
        return [place for place, mark in self.among(origins, part) if mark.position <= position]


def blanked(
    fetched: Columns | Deferred, segments_by_row: Mapping[int, Sequence[int]], layout: RowLayout
) -> Columns | Deferred:
    """Packed rows in which some segments, numbered from 0, are padding. It writes to `fetched`."""
    if isinstance(fetched, Columns):
        # The values of a kept column may be shared with other rows, so each gets a new list.
        for row, segments in segments_by_row.items():
            example = {name: column[row] for name, column in fetched.tree.items()}
            _blank(example, segments, layout)
            for name in layout.by_segment:
                fetched.tree[name][row] = example[name]
        return fetched

    deferred = as_deferred(fetched)
    if layout.is_deferred:
        # An excluded document's images are never read, since damage may be why it was excluded.
        items = list(deferred.items)
        for row, segments in segments_by_row.items():
            blank = functools.partial(_blanked_copy, segments=segments, layout=layout)
            items[row] = with_own_item(items[row], blank)
        return Deferred(deferred.make, items)

    examples = one_by_one(deferred.part(0, len(deferred.items)))
    for row, segments in segments_by_row.items():
        _blank(examples[row], segments, layout)
    return Deferred(copy_each, examples)


def _blanked_copy(
    row: dict[str, Any], segments: Sequence[int], layout: RowLayout
) -> dict[str, Any]:
    copied = row | {name: copy_example(row[name]) for name in layout.padding}
    _blank(copied, segments, layout)
    return copied


def _blank(row: dict[str, Any], segments: Sequence[int], layout: RowLayout) -> None:
    """Turns some segments of one row into padding. Every other token stays in its place."""
    segment_ids = row["segment_ids"]
    ids = np.array(sorted(segments)) + 1
    is_blank = np.isin(segment_ids, ids)
    for name, value in layout.padding.items():
        row[name][is_blank] = value

    # The later segments move down, so that segment n still has the n-th of a kept column's values.
    segment_ids -= ids.searchsorted(segment_ids).astype(segment_ids.dtype)
    for name in layout.by_segment:
        row[name] = [value for place, value in enumerate(row[name]) if place not in segments]
