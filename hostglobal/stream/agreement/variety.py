"""How much a leaf's values say about which examples it holds.

Ids, tokens and pictures tell one example from another, so two batches that have the same ones have
the same examples. Masks, positions and the labels of a few classes are often alike in batches that
have nothing else in common. Checks that compare batches use this module to tell the two apart.
"""

import numpy as np

_MOST_ROWS = 64  # of one batch: enough to tell ids from classes
_MOST_LAYOUT_VALUES = 1 << 16


def row_hashes(array: np.ndarray) -> list[int]:
    """A number for each leading row. Equal rows have equal numbers, within this process."""
    return [hash(row.tobytes()) for row in np.atleast_1d(array)[:_MOST_ROWS]]


def is_constant(array: np.ndarray) -> bool:
    """Whether all the values are the same. NaN counts as equal to NaN."""
    if not array.size:
        return True
    first = array.flat[0]
    if first != first:  # only NaN differs from itself
        return bool(np.all(array != array))
    return bool(np.all(array == first))


def is_layout(array: np.ndarray) -> bool:
    """Whether a leaf looks like a mask, positions or segment ids, which follow from lengths."""
    if array.ndim < 2 or array.shape[-1] < 3 or not array.size or array.dtype.kind == "c":
        return False

    # Evenly spaced lines of a large leaf are enough to judge it by.
    width = array.shape[-1]
    lines = array.reshape(-1, width)
    spacing = 1 + array.size // _MOST_LAYOUT_VALUES
    lines = lines[::spacing].astype(np.float64)
    if lines.max() > width + 1:  # some models count their positions from 2
        return False

    # Along such a line, each value repeats the one before, counts on from it, or starts a new run.
    before = lines[:, :-1]
    after = lines[:, 1:]
    goes_on = (after == before) | (after == before + 1)
    lowest = lines.min(axis=1, keepdims=True)
    highest = lines.max(axis=1, keepdims=True)
    starts_a_run = (after == 0) | (after == lowest) | (after == highest)
    return bool(np.all(goes_on | starts_a_run))
