"""A shard's packing plan, as the table of its entry in the cache.

First comes an index (`io/cache/index.py`) of each row's first segment and number of segments. Then
come the segments, each as `_SEGMENT`, whose `check` is a CRC-32 of all before it.
"""

import functools
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from hostglobal.data.text.documents import Segments
from hostglobal.data.text.plans import Plan
from hostglobal.io.cache.entries import Entries
from hostglobal.io.cache.index import ROW, Spans, crc_of_rows, spans_in
from hostglobal.io.storage.ranges import read_small

_FIELDS = ("document", "length", "start", "pairs", "check")
_SEGMENT = np.dtype([("offset", "<i8"), *((name, "<u4") for name in _FIELDS)])
_VERIFIED_AT_ONCE = 1 << 14


class TableWriter:
    """Takes a plan a piece at a time. The segments wait in `scratch` until the index is known."""

    def __init__(self, scratch: BinaryIO) -> None:
        self._scratch, self._firsts = scratch, list[np.ndarray]()
        self._count = 0

    def add(self, plan: Plan, firsts: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> None:
        """`firsts` are those of its segments that begin a row."""
        segments = np.empty(len(plan.rows), _SEGMENT)
        segments["offset"] = offsets[plan.documents]
        segments["document"], segments["length"] = plan.documents, lengths[plan.documents]
        segments["start"], segments["pairs"] = plan.starts, plan.pairs
        segments["check"] = _checks(segments)
        self._scratch.write(segments.data)
        self._firsts.append(self._count + firsts)
        self._count += len(segments)

    def table(self) -> Iterator[bytes]:
        edges = np.concatenate([*self._firsts, [self._count]])
        yield Spans(edges[:-1], np.diff(edges), {}).as_table().tobytes()
        self._scratch.seek(0)
        yield from iter(functools.partial(self._scratch.read, 1 << 22), b"")


def segments_at(
    entries: Entries, shards: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, Segments]:
    """For these rows of these shards, how many segments each has, and all of those."""
    counts, table = entries.read_or_rebuild(lambda x: _read(entries, shards[x], rows[x]), shards)
    document, length, start, pairs = (table[name].astype(np.int64) for name in _FIELDS[:-1])
    owners = np.repeat(shards, counts)
    return counts, Segments(owners, document, length, table["offset"], start, pairs + 1)


def verify(entries: Entries, shard: int) -> None:
    count = entries.summaries[shard]["rows"]
    for first in range(0, count, _VERIFIED_AT_ONCE):
        rows = np.arange(first, min(first + _VERIFIED_AT_ONCE, count))
        _read(entries, np.full_like(rows, shard), rows)


def _read(entries: Entries, shards: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, which = np.unique(shards, return_inverse=True)
    files, starts = zip(*map(entries.table, distinct.tolist()))
    sizes = np.array([entries.summaries[n]["rows"] * ROW.size for n in distinct.tolist()])
    wanted = np.array(starts)[which] + rows * ROW.size
    index = read_small(files, which, wanted, np.full_like(rows, ROW.size))
    firsts, counts, is_damaged = spans_in(index.reshape(-1, ROW.size), rows)
    if is_damaged.any():
        raise files[which[is_damaged.argmax()]].changed("its index fails its checksum")
    wanted = (sizes + starts)[which] + firsts * _SEGMENT.itemsize
    segments = read_small(files, which, wanted, counts * _SEGMENT.itemsize).view(_SEGMENT)
    if (is_damaged := segments["check"] != _checks(segments)).any():
        file = files[np.repeat(which, counts)[is_damaged.argmax()]]
        raise file.changed("its plan fails its checksum")
    return counts, segments


def _checks(segments: np.ndarray) -> np.ndarray:
    return crc_of_rows(segments.view(np.uint8).reshape(-1, _SEGMENT.itemsize)[:, :-4])
