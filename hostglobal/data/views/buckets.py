"""A dataset's examples, sorted into buckets by their lengths, as a `Budget` needs them."""

import functools
from collections.abc import Sequence

import numpy as np

from hostglobal.base.errors import SourceError, suggest
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.columns import Column, inside_len
from hostglobal.data.selection import SubsetView
from hostglobal.data.views.grouping import Assignment, Grouping

_LENGTH_BOUND = 1 << 62


def bucketed(
    dataset: Dataset, columns: Sequence[str], lengths: Sequence[int]
) -> dict[int, SubsetView]:
    """For each of the ascending `lengths`, the examples that fit no less, if there are any."""
    key = ["buckets", list(columns), list(lengths)]
    grouping = Grouping(dataset, key, functools.partial(_assign_buckets, columns, lengths))

    too_long = {
        shard: summary["too_long"]
        for shard, summary in enumerate(grouping.summaries)
        if "too_long" in summary
    }
    if too_long:
        shard = min(too_long)
        _, number, length = too_long[shard]
        total = sum(count for count, _, _ in too_long.values())
        conditions = [(column, "<=", lengths[-1]) for column in columns]
        raise SourceError(
            f"{dataset.shard(shard).record_name(number)} has length {length}, but the longest of "
            f"pad's lengths is {lengths[-1]}; {total:,} in all are too long. Add a longer length, "
            f"or leave them out with source.filter({conditions})."
        )
    return {int(name): grouping.view(name) for name in sorted(grouping.names, key=int)}


def lengths_in(shard: Shard[Dataset], columns: Sequence[str]) -> np.ndarray:
    """Each example's greatest value among the `columns`. The shard must have examples."""
    values = shard.read_columns(columns)
    by_column = [_checked_lengths(shard, name, values[name]) for name in columns]
    return np.asarray(np.max(by_column, axis=0))


def _assign_buckets(
    columns: Sequence[str], lengths: Sequence[int], shard: Shard[Dataset]
) -> Assignment:
    """Sorts one shard. Its fact `too_long` has how many are, and the first's number and length."""
    example_lengths = lengths_in(shard, columns)
    buckets = np.searchsorted(lengths, example_lengths)
    groups = {str(length): np.flatnonzero(buckets == n) for n, length in enumerate(lengths)}

    too_long = np.flatnonzero(buckets == len(lengths))
    if not len(too_long):
        return groups, {}
    first = int(too_long[0])
    return groups, {"too_long": [len(too_long), first, int(example_lengths[first])]}


def _checked_lengths(shard: Shard[Dataset], name: str, column: Column) -> np.ndarray:
    if column.alternatives is not None:
        leaf = inside_len(name)
        message = (
            f"a Budget needs each example's length, but {shard.record_name(0)} has no column "
            f"{leaf or name!r}. {suggest(leaf or name, column.alternatives)}"
        )
        if leaf:
            message += ' If the transform makes it, name a length with by=, as in by="len(tokens)".'
        raise SourceError(message)

    values = column.values
    if values.dtype.kind not in "iu":
        values = np.array(
            [value if _is_length(value) else -1 for value in values.tolist()], np.int64
        )
    is_bad = column.is_null | (values < 0) | (values >= _LENGTH_BOUND)
    if is_bad.any():
        number = int(is_bad.argmax())
        value = None if column.is_null[number] else column.values.item(number)
        raise SourceError(
            f"{name} is {value!r:.60} in {shard.record_name(number)}, but a length is a whole "
            "number, in the units of the padded leaf. Compute such a column with map, or filter "
            "that out."
        )
    return values.astype(np.int64)


def _is_length(value: object) -> bool:
    if not isinstance(value, int | np.integer) or value is True:
        return False
    return 0 <= int(value) < _LENGTH_BOUND
