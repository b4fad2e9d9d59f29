"""Grouping and ungrouping rows with numpy, so that no Python loop runs for each row.

Readers use these to send each row of a batch to the file, block or source that has it.
"""

import numpy as np


def rows_by_value(values: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct value, ascending, with the rows that have it.

    For `[7, 3, 7]` that is `[(3, [1]), (7, [0, 2])]`.
    """
    if len(values) == 0:
        return []
    # Sorting makes a run of each value. A stable sort keeps the rows of a run ascending.
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    boundaries = (np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()
    starts = [0, *boundaries]
    stops = [*boundaries, len(values)]
    rows = [order[start:stop] for start, stop in zip(starts, stops)]
    return list(zip(ordered[starts].tolist(), rows))


def pieces(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For wholes that have so many pieces each, every piece's whole and its rank in that.

    For `[2, 0, 3]` the wholes are `[0, 0, 2, 2, 2]`, and the ranks are `[0, 1, 0, 1, 2]`.
    """
    wholes = np.repeat(np.arange(len(counts)), counts)
    first_piece = np.cumsum(counts) - counts
    ranks = np.arange(len(wholes)) - first_piece[wholes]
    return wholes, ranks
