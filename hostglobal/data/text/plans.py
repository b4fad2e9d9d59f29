"""Which documents go into which row: pure functions of lengths. Saved states rely on them.

A document of n tokens has n - 1 *pairs* of an input and its next token, and a row has `seq_len`
places for pairs. A *segment* is some consecutive pairs of one document, in one row. There are two
methods: `concat` wastes no place, and `fit` keeps documents whole.
"""

import bisect
from collections.abc import Callable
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


def concat(lengths: np.ndarray, seq_len: int, filled: int = 0) -> Plan:
    """Fills rows in order, and splits documents at the rows' ends.

    Earlier documents have `filled` so many places of row 0.
    """
    # Lay all the pairs on one line, which is cut into rows at each multiple of `seq_len`.
    pairs = _pair_counts(lengths)
    document_stops = filled + np.cumsum(pairs)
    document_starts = document_stops - pairs
    first_rows = document_starts // seq_len
    last_rows = (document_stops - 1) // seq_len

    # A document has a segment in each row that it touches: the part of the line that both have.
    segment_counts = np.where(pairs, last_rows - first_rows + 1, 0)
    documents, ranks = pieces(segment_counts)
    rows = first_rows[documents] + ranks
    origins = document_starts[documents]
    starts = np.maximum(origins, rows * seq_len)
    stops = np.minimum(document_stops[documents], (rows + 1) * seq_len)
    return Plan(rows, documents, starts=starts - origins, pairs=stops - starts)


def fit(lengths: np.ndarray, seq_len: int, too_long: str, max_segments: int | None) -> Plan:
    """Arranges whole documents in few rows, by the heuristic "best fit, decreasing".

    In each window of documents, the longest goes first (ties by index), into the fullest row with
    room (ties by age). Rows, and the segments in a row, are ordered by lowest index. Windows bound
    the work, and keep a row's documents near each other in their file.
    """

    def best_fit(sizes: np.ndarray, _: np.ndarray) -> list[int]:
        return _best_fit(sizes.tolist(), seq_len, max_segments)

    return fit_by(best_fit, np.arange(len(lengths)) // WINDOW, lengths, seq_len, too_long)


def fit_by(
    arrange: Callable[[np.ndarray, np.ndarray], list[int]],
    windows: np.ndarray,
    lengths: np.ndarray,
    seq_len: int,
    too_long: str,
) -> Plan:
    """As `fit`, by any heuristic and in any windows.

    Args:
      arrange: Takes the size and the document of each of a window's segments, the longest first.
        It gives the row of each, counting from 0.
      windows: A number for each document, which is the same throughout a window.
      lengths: Those of the documents.
      seq_len: The length of a row.
      too_long: As `Pack` takes it.
    """
    pairs = _pair_counts(lengths)
    if too_long == "truncate":
        pairs[pairs > seq_len] = seq_len
    elif too_long == "drop":
        pairs[pairs > seq_len] = 0

    # A document that is still too long is split into full segments, and one for the rest.
    segment_counts = -(-pairs // seq_len)  # rounded up
    documents, ranks = pieces(segment_counts)
    starts = ranks * seq_len
    sizes = np.minimum(pairs[documents] - starts, seq_len)

    # A row goes by its first segment, the *leader* of all that are in it. A full segment is a row
    # by itself, so only the short ones are arranged.
    leaders = np.arange(len(sizes))
    short = np.flatnonzero(sizes < seq_len)
    window_starts = np.flatnonzero(np.diff(windows[documents[short]])) + 1
    for window in np.split(short, window_starts):
        longest_first = window[np.argsort(-sizes[window], kind="stable")]
        ages = np.array(arrange(sizes[longest_first], documents[longest_first]), np.int64)
        leader_by_age = np.full(len(window), len(sizes))
        np.minimum.at(leader_by_age, ages, longest_first)
        leaders[longest_first] = leader_by_age[ages]

    # Sorting by leader brings each row's segments together, and a row starts at each leader.
    order = np.argsort(leaders, kind="stable")
    is_leader = leaders[order] == order
    rows = np.cumsum(is_leader) - 1
    return Plan(rows, documents[order], starts[order], sizes[order])


def _pair_counts(lengths: np.ndarray) -> np.ndarray:
    pairs: np.ndarray = np.maximum(lengths.astype(np.int64) - 1, 0)
    return pairs


def _best_fit(sizes: list[int], seq_len: int, max_segments: int | None) -> list[int]:
    """The *age* of the row that each size goes into: 0 for the first that was opened, and so on."""
    # A row that can take more is one integer, its room * _AGES + its age. In ascending order, those
    # are by room and then by age, so a binary search finds the fullest row that has enough.
    open_rows: list[int] = []
    segment_counts: list[int] = []  # by age
    ages = []
    for size in sizes:
        needed = size * _AGES
        place = bisect.bisect_left(open_rows, needed)
        if place < len(open_rows):
            row = open_rows.pop(place) - needed
        else:
            row = seq_len * _AGES - needed + len(segment_counts)
            segment_counts.append(0)

        age = row % _AGES
        ages.append(age)
        segment_counts[age] += 1
        if row >= _AGES and segment_counts[age] != max_segments:  # it has room, and may take more
            bisect.insort(open_rows, row)
    return ages
