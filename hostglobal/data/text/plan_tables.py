"""A shard's packing plan, as the table of its entry in the cache.

A plan may have billions of segments, so it is never loaded: a batch reads only its own rows' part.
First comes an index (`io/cache/index.py`) of each row's first segment and number of segments. Then
come the segments, each as `_SEGMENT`.
"""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from hostglobal.data.text.documents import Measured, Segments
from hostglobal.data.text.plans import Plan
from hostglobal.io.cache.entries import Entries
from hostglobal.io.cache.index import ROW, Spans, crc_of_rows, spans_in
from hostglobal.io.storage.ranges import read_small

_SEGMENT = np.dtype(
    [
        ("offset", "<i8"),  # of its document's first token, in the shard
        ("document", "<u4"),
        ("length", "<u4"),  # of the whole document
        ("start", "<u4"),
        ("pairs", "<u4"),
        ("check", "<u4"),  # a CRC-32 of the fields above
    ]
)
_CHECK_BYTES = 4
_VERIFIED_AT_ONCE = 1 << 14  # rows
_COPIED_AT_ONCE = 1 << 22  # bytes


class TableWriter:
    """Takes a plan a piece at a time. The segments wait in `scratch` until the index is known."""

    def __init__(self, scratch: BinaryIO, measured: Measured) -> None:
        self._scratch = scratch
        self._measured = measured
        self._row_starts: list[np.ndarray] = []
        self._segment_count = 0

    def add(self, plan: Plan, row_starts: np.ndarray) -> None:
        """Takes the next piece. `row_starts` are the numbers of its segments that begin a row."""
        segments = np.empty(len(plan.rows), _SEGMENT)
        segments["offset"] = self._measured.offsets[plan.documents]
        segments["document"] = plan.documents
        segments["length"] = self._measured.lengths[plan.documents]
        segments["start"] = plan.starts
        segments["pairs"] = plan.pairs
        segments["check"] = _checks(segments)
        self._scratch.write(segments.data)

        self._row_starts.append(self._segment_count + row_starts)
        self._segment_count += len(segments)

    def table(self) -> Iterator[bytes]:
        """The whole table, in chunks."""
        edges = np.concatenate([*self._row_starts, [self._segment_count]])
        yield Spans(edges[:-1], np.diff(edges), {}).as_table().tobytes()

        self._scratch.seek(0)
        for _ in range(0, self._segment_count * _SEGMENT.itemsize, _COPIED_AT_ONCE):
            yield self._scratch.read(_COPIED_AT_ONCE)


def segments_at(
    entries: Entries, shards: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, Segments]:
    """For these rows of these shards, how many segments each has, and all of those."""

    def read(wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _read(entries, shards[wanted], rows[wanted])

    counts, table = entries.read_or_rebuild(read, shards)
    segments = Segments(
        shards=np.repeat(shards, counts),
        documents=table["document"].astype(np.int64),
        document_lengths=table["length"].astype(np.int64),
        document_offsets=table["offset"],
        starts=table["start"].astype(np.int64),
        token_counts=table["pairs"].astype(np.int64) + 1,
    )
    return counts, segments


def verify(entries: Entries, shard_number: int) -> None:
    """Reads all of one shard's table, and raises `LostEntryError` at a fault."""
    row_count = entries.summaries[shard_number]["rows"]
    for first in range(0, row_count, _VERIFIED_AT_ONCE):
        rows = np.arange(first, min(first + _VERIFIED_AT_ONCE, row_count))
        _read(entries, np.full_like(rows, shard_number), rows)


def _read(entries: Entries, shards: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many segments each of some rows has, and those as they are stored, each checked."""
    distinct_shards, file_of_row = np.unique(shards, return_inverse=True)
    files, table_starts = zip(*map(entries.table, distinct_shards.tolist()))
    row_counts = [entries.summaries[number]["rows"] for number in distinct_shards.tolist()]
    index_starts = np.array(table_starts)
    index_stops = index_starts + np.array(row_counts) * ROW.size

    offsets = index_starts[file_of_row] + rows * ROW.size
    index = read_small(files, file_of_row, offsets, np.full_like(rows, ROW.size))
    first_segments, counts, is_damaged = spans_in(index.reshape(-1, ROW.size), rows)
    if is_damaged.any():
        raise files[file_of_row[is_damaged.argmax()]].changed("its index fails its checksum")

    offsets = index_stops[file_of_row] + first_segments * _SEGMENT.itemsize
    segments = read_small(files, file_of_row, offsets, counts * _SEGMENT.itemsize).view(_SEGMENT)
    is_damaged = segments["check"] != _checks(segments)
    if is_damaged.any():
        file_of_segment = np.repeat(file_of_row, counts)
        raise files[file_of_segment[is_damaged.argmax()]].changed("its plan fails its checksum")
    return counts, segments


def _checks(segments: np.ndarray) -> np.ndarray:
    as_bytes = segments.view(np.uint8).reshape(-1, _SEGMENT.itemsize)
    return crc_of_rows(as_bytes[:, :-_CHECK_BYTES])
