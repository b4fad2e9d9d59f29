"""A file's packing plan, as the table of its entry in the cache.

First comes an index (`sources/spans.py`) of each row's first segment and number of segments. Then
come the segments, each as `_SEGMENT`, whose `check` is a CRC-32 of all before it.
"""

import numpy as np

from hostglobal.sources.spans import ROW, Spans, crc_of_rows, damaged_entry, unpacked_rows
from hostglobal.storage.catalog import Catalog
from hostglobal.storage.ranges import read_joined
from hostglobal.text.documents import Segments
from hostglobal.text.plans import Plan, pieces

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


def segments_at(
    catalog: Catalog, extents: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, Segments]:
    """For these rows of these extents, how many segments each has, and all of those."""
    counts, table = catalog.mending(lambda some: _read(catalog, extents[some], rows[some]), extents)
    document, length, start, pairs = (table[name].astype(np.int64) for name in _FIELDS[:-1])
    owners = np.repeat(extents, counts)
    return counts, Segments(owners, document, length, table["offset"], start, pairs + 1)


def _read(catalog: Catalog, extents: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, which = np.unique(extents, return_inverse=True)
    files, starts = zip(*map(catalog.table, distinct.tolist()))
    sizes = np.array([catalog.summaries[n]["rows"] * ROW.size for n in distinct.tolist()])
    wanted = np.array(starts)[which] + rows * ROW.size
    data, places = read_joined(files.__getitem__, which, wanted, np.full_like(rows, ROW.size))
    index = np.frombuffer(data, np.uint8).reshape(-1, ROW.size)[places // ROW.size]
    firsts, counts = unpacked_rows(index, rows)
    width = _SEGMENT.itemsize
    wanted = (sizes + starts)[which] + firsts * width
    data, places = read_joined(files.__getitem__, which, wanted, counts * width)
    owners, ranks = pieces(counts)
    segments = np.frombuffer(data, _SEGMENT).take(places[owners] // width + ranks)
    if (segments["check"] != _checks(segments)).any():
        raise damaged_entry()
    return counts, segments


def _checks(segments: np.ndarray) -> np.ndarray:
    return crc_of_rows(segments.view(np.uint8).reshape(-1, _SEGMENT.itemsize)[:, :-4])
