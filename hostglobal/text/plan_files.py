"""A file's packing plan, as the table of its entry in the cache.

First comes an index (`sources/spans.py`) of each row's first segment and number of segments. Then
come the segments, each as `_SEGMENT`, whose `check` is a CRC-32 of all before it.
"""

from collections.abc import Sequence

import numpy as np

from hostglobal.sources.spans import ROW, Spans, crc_of_rows, damaged_entry, unpacked
from hostglobal.storage.catalog import Catalog
from hostglobal.storage.ranges import read_ranges
from hostglobal.text.documents import Segments
from hostglobal.text.plans import Plan

PLAN_VERSION = 1
_FIELDS = ("document", "length", "start", "pairs", "check")
_SEGMENT = np.dtype([("offset", "<i8"), *((name, "<u4") for name in _FIELDS)])


def packed(plan: Plan, lengths: np.ndarray) -> tuple[int, bytes]:
    """The number of rows, and the table."""
    counts = np.bincount(plan.rows)
    segments = np.empty(len(plan.rows), _SEGMENT)
    segments["offset"] = (np.cumsum(lengths) - lengths)[plan.documents]
    segments["document"], segments["length"] = plan.documents, lengths[plan.documents]
    segments["start"], segments["pairs"] = plan.starts, plan.pairs
    segments["check"] = _checks(segments)
    index = Spans(np.cumsum(counts) - counts, counts, {}).packed()
    return len(counts), index.tobytes() + segments.tobytes()


def segments_at(catalog: Catalog, places: Sequence[tuple[int, int]]) -> tuple[np.ndarray, Segments]:
    """For these extents and rows, how many segments each has, and all of those."""

    def read(places: Sequence[tuple[int, int]]) -> list[bytes]:
        tables = {extent: catalog.table(extent) for extent in {extent for extent, _ in places}}
        index = [(tables[n][0], tables[n][1] + row * ROW.size, ROW.size) for n, row in places]
        wanted = []
        for (extent, row), data in zip(places, read_ranges(index, often=True)):
            (file, start), (first, count, _) = tables[extent], unpacked(data, row)
            start += catalog.summaries[extent]["rows"] * ROW.size
            wanted.append((file, start + first * _SEGMENT.itemsize, count * _SEGMENT.itemsize))
        found = read_ranges(wanted, often=True)
        segments = np.frombuffer(b"".join(found), _SEGMENT)
        if (segments["check"] != _checks(segments)).any():
            raise damaged_entry()
        return found

    rows = catalog.mending(read, places)
    counts = np.array([len(row) for row in rows]) // _SEGMENT.itemsize
    table = np.frombuffer(b"".join(rows), _SEGMENT)
    document, length, start, pairs = (table[name].astype(np.int64) for name in _FIELDS[:-1])
    extents = np.repeat([extent for extent, _ in places], counts)
    return counts, Segments(extents, document, length, table["offset"], start, pairs + 1)


def _checks(segments: np.ndarray) -> np.ndarray:
    return crc_of_rows(segments.view(np.uint8).reshape(-1, _SEGMENT.itemsize)[:, :-4])
