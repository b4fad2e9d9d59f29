"""A reader's examples, sorted into buckets by their lengths."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from hostglobal.base.errors import SourceError, suggest
from hostglobal.data.dataset import Reader, record_name
from hostglobal.data.examples.columns import Column, inside_len
from hostglobal.data.views.partition import Partition
from hostglobal.data.views.selected import Selected
from hostglobal.io.cache.entries import Summary


def bucketed(reader: Reader, columns: Sequence[str], lengths: Sequence[int]) -> dict[int, Selected]:
    """For each of the ascending `lengths`, the examples that fit no less, if there are any."""
    keys = [["buckets", list(columns), list(lengths)]] * len(reader.layout.shards)
    found = Partition(reader, keys, functools.partial(_assign, reader, columns, lengths))
    if long := [(n, *x["too_long"]) for n, x in enumerate(found.summaries) if "too_long" in x]:
        shard, _, number, length = long[0]
        conditions = [(column, "<=", lengths[-1]) for column in columns]
        raise SourceError(
            f"{record_name(reader, shard, number)} has length {length}, but the longest of pad's "
            f"lengths is {lengths[-1]}; {sum(each[1] for each in long):,} in all are too long. Add "
            f"a longer length, or leave them out with source.filter({conditions})."
        )
    return {int(name): found.view(name) for name in sorted(found.names, key=int)}


def lengths_in(reader: Reader, columns: Sequence[str], shard: int) -> np.ndarray:
    """Each example's greatest value among the `columns`. The shard is not empty."""
    found, name = reader.read_columns(shard, columns), functools.partial(record_name, reader, shard)
    longest: np.ndarray = np.max([_checked(each, found[each], name) for each in columns], axis=0)
    return longest


def _checked(name: str, column: Column, record: Callable[[int], str]) -> np.ndarray:
    if column.alternatives is not None:
        leaf = inside_len(name)
        raise SourceError(
            f"a Budget needs each example's length, but {record(0)} has no column "
            f"{leaf or name!r}. {suggest(leaf or name, column.alternatives)}"
            + ' If the transform makes it, name a length with by=, as in by="len(tokens)".'
            * bool(leaf)
        )
    values = column.values
    if values.dtype.kind not in "iu":
        values = np.array([x if _is_length(x) else -1 for x in values.tolist()], np.int64)
    if len(bad := np.flatnonzero(column.is_null | (values < 0) | (values >= 1 << 62))):
        value = None if column.is_null[bad[0]] else column.values[bad[:1]].tolist()[0]
        raise SourceError(
            f"{name} is {value!r:.60} in {record(int(bad[0]))}, but a length is a whole number, in "
            "the units of the padded leaf. Compute such a column with map, or filter that out."
        )
    return values.astype(np.int64)


def _is_length(value: object) -> bool:
    return isinstance(value, int | np.integer) and value is not True and 0 <= int(value) < 1 << 62


def _assign(
    reader: Reader, columns: Sequence[str], lengths: Sequence[int], shard: int
) -> tuple[dict[str, np.ndarray], Summary]:
    own = lengths_in(reader, columns, shard)
    numbers = np.searchsorted(lengths, own)
    groups = {str(length): np.flatnonzero(numbers == n) for n, length in enumerate(lengths)}
    long = np.flatnonzero(numbers == len(lengths))
    return groups, {"too_long": [len(long), int(long[0]), int(own[long[0]])]} if len(long) else {}
