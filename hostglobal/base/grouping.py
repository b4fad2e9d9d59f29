"""Rows of a batch, grouped by where they come from."""

import numpy as np


def rows_by_value(values: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct value, ascending, with the rows that have it."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    starts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()][: len(values)]
    spans = zip(starts, [*starts[1:], len(values)])
    return list(zip(ordered[starts].tolist(), [order[start:stop] for start, stop in spans]))


def pieces(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For wholes that have so many pieces, each piece's whole and its rank in that."""
    wholes = np.repeat(np.arange(len(counts)), counts)
    return wholes, np.arange(len(wholes)) - (np.cumsum(counts) - counts)[wholes]
