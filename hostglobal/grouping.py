"""Rows of a batch, grouped by where they come from."""

import numpy as np


def rows_by_value(values: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct value, ascending, with the rows that have it."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()][: len(values)]
    spans = zip(starts, [*starts[1:], len(values)])
    return list(zip(ordered[starts].tolist(), [order[start:stop] for start, stop in spans]))
