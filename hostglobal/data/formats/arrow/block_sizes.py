"""How large blocks are in memory, where their files do not say.

Repeated values are stored once, so a block may swell far beyond the size in its file's summary.
Blocks are sorted into classes by their bytes a row, and one of each class is measured. The cache
keeps the result beside the files' entries: a summary alone, with each class's factor.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hostglobal.base.grouping import rows_by_value
from hostglobal.io.cache import preparation
from hostglobal.io.cache.entries import Kind, keep_if_writable, read_entry
from hostglobal.io.cache.store import Store

_KIND = Kind("swelling")
_TOLERATED = 1.25
_NEGLIGIBLE = 1 << 22  # bytes
_ENOUGH_ROWS, _ENOUGH_BYTES = 1 << 14, 1 << 22  # to say that a block does not swell
_PROOF_BYTES = 1 << 25  # to say how much it does


def decoded_sizes(
    key: Any, rows: Sequence[int], sizes: Sequence[int], measure: Callable[[int], int]
) -> list[int]:
    """`sizes`, raised for blocks that swell. `measure` gives the bytes of a block by its number."""
    stated = np.maximum(np.array(sizes, np.float64), 1)
    if (stated**2).sum() / 4 <= _NEGLIGIBLE:  # even if every 4 bytes stood for all of their block
        return list(sizes)
    if (prepared := preparation.current()) and prepared.is_partial:  # no block will be kept
        return list(sizes)
    classes = [own for _, own in rows_by_value(np.frexp(stated / rows)[1])]
    store, name = Store(), _KIND.name_of([key, sizes])
    if (entry := read_entry(store, name, _KIND.version)) is not None:
        factors = entry.summary
    else:
        typical = [int(own[stated[own].argsort(kind="stable")[len(own) // 2]]) for own in classes]
        factors = [measure(block) / stated[block] for block in typical]
        if not (prepared and prepared.only_checks):
            # Without the entry, the next start measures again.
            keep_if_writable(store, name, _KIND.version, factors, key)
    for own, factor in zip(classes, factors):
        stated[own] *= factor if factor > _TOLERATED else 1
    return [int(size) for size in stated]


def measured_size(batches: Iterable[Any], rows: int, stated: int) -> int:
    """The bytes of a block, from as few of its record batches as tell.

    Only a block that has already passed twice its `stated` size is taken to go on as it began, so
    one that merely has its longest rows first is never overrated.
    """
    size = done = 0
    for batch in batches:
        size, done = size + batch.nbytes, done + len(batch)
        if size > max(2 * stated, _PROOF_BYTES):
            return int(size * rows // done)
        is_enough = size >= _ENOUGH_BYTES or done >= _ENOUGH_ROWS
        if is_enough and size * rows <= _TOLERATED * stated * done:
            return stated
    return size
