"""Starts the reads of a step some steps before its turn, so that slow storage keeps up.

The order is known in advance, so nothing is guessed. The feed plans `steps_ahead` steps, and calls
`start_reading` for each. What that does depends on how a part is read:

- *By block.* A block serves many steps, so it goes into the one cache, io/cache/blocks.py.
- *By record, from a bucket.* The records serve only their own step, and need no cache. The request
  stays with its `PlannedStep` until that is read, and is dropped with it if the loader moves.
- *By record, from a disk or from memory.* Nothing is done early.
"""

from collections.abc import Sequence

from hostglobal.base.grouping import rows_by_value
from hostglobal.io.cache import blocks
from hostglobal.io.storage import background
from hostglobal.loader.host_rows import PlannedStep
from hostglobal.loader.parts import Part

RANGE_STEPS_AHEAD = 8  # fewer than for blocks, since no limit on memory holds these requests back


def steps_ahead(parts: Sequence[Part]) -> int:
    """How many steps before its turn a step's reads should start, or 0 if that gains nothing."""
    storages = [part.dataset.storage for part in parts]
    if any(storage.remote_bytes and not storage.is_read_by_block for storage in storages):
        return RANGE_STEPS_AHEAD
    if any(storage.is_read_by_block for storage in storages):
        return blocks.STEPS_AHEAD
    return 0


def start_reading(parts: Sequence[Part], step: PlannedStep) -> None:
    """Starts to load a step's blocks, and sends its requests. It never waits."""
    where = step.where
    for part, rows in rows_by_value(where.parts):
        dataset = parts[part].dataset
        if dataset.storage.is_read_by_block:
            dataset.prefetch(where.indices[rows], where.epochs[rows])
        elif dataset.storage.remote_bytes:
            fetch = dataset.fetcher(where.indices[rows], where.epochs[rows])
            step.requests[part] = background.submit(fetch)
