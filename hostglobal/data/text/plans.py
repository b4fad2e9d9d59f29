"""Which documents go into which row: pure functions of lengths. Saved states rely on them.

A document of n tokens has n - 1 *pairs* of an input and its next token. A *segment* is some
consecutive pairs of one document, in one row.
"""

import bisect
from typing import NamedTuple

import numpy as np

from hostglobal.base.grouping import pieces

WINDOW = 4096  # documents that `fit` arranges together
_AGES = 2 * WINDOW  # more than a window has rows with room


class Plan(NamedTuple):
    """Each segment's row, document, first pair and number of pairs, in the order of the rows."""

    rows: np.ndarray
    documents: np.ndarray
    starts: np.ndarray
    pairs: np.ndarray


def pairs_of(lengths: np.ndarray) -> np.ndarray:
    pairs: np.ndarray = np.maximum(lengths.astype(np.int64) - 1, 0)
    return pairs


def concat(lengths: np.ndarray, seq_len: int, filled: int = 0) -> Plan:
    """Fills rows in order, and splits documents at the rows' ends. Some of row 0 is `filled`."""
    pairs = pairs_of(lengths)
    stops = filled + np.cumsum(pairs)
    begins = stops - pairs
    documents, ranks = pieces(np.where(pairs, (stops - 1) // seq_len - begins // seq_len + 1, 0))
    begins = begins[documents]
    rows = begins // seq_len + ranks
    firsts = np.maximum(begins, rows * seq_len)
    lasts = np.minimum(stops[documents], (rows + 1) * seq_len)
    return Plan(rows, documents, firsts - begins, lasts - firsts)


def fit(lengths: np.ndarray, seq_len: int, too_long: str, max_segments: int | None) -> Plan:
    """In each window, the longest goes first (ties by index), into the fullest row with room (ties
    by age). Rows, and the segments in a row, are ordered by lowest index.
    """
    pairs = pairs_of(lengths)
    if too_long in ("truncate", "drop"):
        pairs[pairs > seq_len] = seq_len if too_long == "truncate" else 0
    documents, ranks = pieces(-(-pairs // seq_len))
    starts = ranks * seq_len
    sizes = np.minimum(pairs[documents] - starts, seq_len)
    # A row goes by its first segment. A full segment is a row by itself.
    leaders = np.arange(len(sizes))
    short = np.flatnonzero(sizes < seq_len)
    for window in np.split(short, np.flatnonzero(np.diff(documents[short] // WINDOW)) + 1):
        ranked = window[np.argsort(-sizes[window], kind="stable")]
        ages = np.array(_best_fit(sizes[ranked].tolist(), seq_len, max_segments), np.int64)
        firsts = np.full(len(ranked), len(sizes))
        np.minimum.at(firsts, ages, ranked)
        leaders[ranked] = firsts[ages]
    order = np.argsort(leaders, kind="stable")
    rows = np.cumsum(leaders[order] == order) - 1
    return Plan(rows, documents[order], starts[order], sizes[order])


def _best_fit(sizes: list[int], seq_len: int, max_segments: int | None) -> list[int]:
    """The age of the row that each size goes into, counting from 0 for the oldest."""
    rooms: list[int] = []  # of the rows that can take more: room * _AGES + age, ascending
    counts: list[int] = []
    ages = []
    for size in sizes:
        need = size * _AGES
        if (place := bisect.bisect_left(rooms, need)) < len(rooms):
            room = rooms.pop(place) - need
        else:
            room = seq_len * _AGES - need + len(counts)
            counts.append(0)
        ages.append(age := room % _AGES)
        counts[age] += 1
        if room >= _AGES and counts[age] != max_segments:
            bisect.insort(rooms, room)
    return ages
