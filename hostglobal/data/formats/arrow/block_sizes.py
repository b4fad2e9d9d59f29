"""How large blocks are in memory, where their files do not say.

Repeated values are stored once, so a block may swell far beyond the size in its file's summary.
Blocks are sorted into classes by their bytes a row, and one of each class is measured. The cache
keeps the result beside the files' entries: a summary alone, with each class's factor.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hostglobal.base.grouping import rows_by_value
from hostglobal.data.formats.arrow.library import bytes_in
from hostglobal.io.cache import preparation
from hostglobal.io.cache.entries import Kind, keep_if_writable, read_entry
from hostglobal.io.cache.store import Store

_KIND = Kind("swelling")
_TOLERATED_FACTOR = 1.25  # up to which a block is taken to have its stated size
_NEGLIGIBLE_BYTES = 1 << 22

# How much of a block must be decoded to say that it does not swell; and to say how much it does.
_ENOUGH_ROWS = 1 << 14
_ENOUGH_BYTES = 1 << 22
_PROOF_BYTES = 1 << 25


def decoded_sizes(
    key: Any, rows: np.ndarray, sizes: np.ndarray, measure: Callable[[int], int]
) -> np.ndarray:
    """The `sizes` that files state for some blocks, raised for those that swell.

    Args:
      key: JSON of all that the blocks depend on, with the files' stamps.
      rows: The rows in each block.
      sizes: The stated bytes of each.
      measure: Gives the decoded bytes of a block, by its number.
    """
    estimates = np.maximum(sizes.astype(np.float64), 1)
    at_worst = (estimates**2).sum() / 4  # if every 4 bytes stood for all of their block
    if at_worst <= _NEGLIGIBLE_BYTES or preparation.is_partial():  # which keeps no block
        return sizes

    # A class is the blocks whose bytes a row lie between two powers of two.
    _, exponents = np.frexp(estimates / rows)
    classes = [members for _, members in rows_by_value(exponents)]

    store = Store()
    name = _KIND.name_of([key, sizes.tolist()])
    entry = read_entry(store, name, _KIND.version)
    if entry is not None:
        factors = entry.summary
    else:
        medians = [_median_block(members, estimates) for members in classes]
        factors = [measure(block) / estimates[block] for block in medians]
        if not preparation.is_checking():
            # Without the entry, the next start measures again.
            keep_if_writable(store, name, _KIND.version, factors, key)

    for members, factor in zip(classes, factors):
        if factor > _TOLERATED_FACTOR:
            estimates[members] *= factor
    return estimates.astype(np.int64)


def _median_block(members: np.ndarray, sizes: np.ndarray) -> int:
    """The number of the block of middling size, among those with these numbers."""
    by_size = members[sizes[members].argsort(kind="stable")]
    return int(by_size[len(by_size) // 2])


def measured_size(batches: Iterable[Any], rows: int, stated: int) -> int:
    """The bytes of a block of so many `rows`, from as few of its record batches as tell.

    Only a block that has already passed twice its `stated` size is taken to go on as it began, so
    one that merely has its longest rows first is never overrated.
    """
    bytes_seen = 0
    rows_seen = 0
    for batch in batches:
        bytes_seen += bytes_in(batch)
        rows_seen += len(batch)
        if bytes_seen > max(2 * stated, _PROOF_BYTES):
            return int(bytes_seen * rows // rows_seen)

        has_seen_enough = bytes_seen >= _ENOUGH_BYTES or rows_seen >= _ENOUGH_ROWS
        is_as_stated = bytes_seen * rows <= _TOLERATED_FACTOR * stated * rows_seen
        if has_seen_enough and is_as_stated:
            return stated
    return bytes_seen
