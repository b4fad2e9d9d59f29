"""Samples rows from all over a source whose files can only be decoded a block at a time.

A file's summary has a digest of its first rows alone, since any other row costs a block. So a few
rows are taken from the source as a whole, however many files it has. They are chosen by their
indices and digested by their values, so neither depends on how the files were written.

There are two samples. The small one is always taken, and the large one if its blocks are small
enough. The cache keeps both digests as an entry's summary. Saved states rely on them too.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hostglobal.base import settings
from hostglobal.base.digest import digest_of
from hostglobal.data.examples.digests import RowDigests, digest_of_examples, sampled_indices
from hostglobal.data.formats.arrow.values import rows_for_digest
from hostglobal.io.cache import preparation
from hostglobal.io.cache.blocks import KEPT_SHARE, BlockCache
from hostglobal.io.cache.entries import Kind, keep_if_writable, read_entry
from hostglobal.io.cache.store import Store

_KIND = Kind("row_samples")
_FEW_ROWS = 3
_MANY_ROWS = 16
_MOST_BYTES = 256 << 20  # of the decoded blocks that the large sample may take


def row_digests(
    open_blocks: Callable[[], BlockCache], columns: Sequence[str], key: Any
) -> RowDigests:
    """Gives the digests of both samples, from the cache or else from `columns` of the blocks.

    `key` is JSON of all that the rows depend on, with the files' stamps. `open_blocks` is
    called only if the cache lacks the digests.
    """
    store = Store()
    name = _KIND.name_of(key)
    entry = read_entry(store, name, _KIND.version)
    if entry is not None:
        return dict(entry.summary)

    blocks = open_blocks()
    try:
        digests = _sample(blocks, columns)
    except Exception:  # it is reported when its step is read
        return {_name_of(_FEW_ROWS): None, _name_of(_MANY_ROWS): None}

    if not preparation.is_checking():
        # Without the entry, the next start samples again.
        keep_if_writable(store, name, _KIND.version, digests, key)
    return digests


def _name_of(count: int) -> str:
    return f"{count} rows"


def _sample(blocks: BlockCache, columns: Sequence[str]) -> RowDigests:
    # The first row is left out, since its file's summary has it. The few are among the many.
    length = int(blocks.rows.sum())
    few = sampled_indices(length, _FEW_ROWS + 1)[1:]
    many = sampled_indices(length, _MANY_ROWS + 1)[1:]

    # Large blocks are no obstacle if the small sample reads them anyway.
    can_take_many = _bytes_for(blocks, many) <= max(_MOST_BYTES, _bytes_for(blocks, few))
    by_index = _digests_by_index(blocks, columns, many if can_take_many else few)

    def digest_at(indices: np.ndarray) -> str:
        return digest_of([by_index[index] for index in indices.tolist()])

    return {
        _name_of(_FEW_ROWS): digest_at(few),
        _name_of(_MANY_ROWS): digest_at(many) if can_take_many else None,
    }


def _bytes_for(blocks: BlockCache, indices: np.ndarray) -> int:
    """The size of the blocks that have these rows."""
    numbers = np.unique(blocks.numbers_of(indices))
    return int(blocks.sizes[numbers].sum())


def _digests_by_index(
    blocks: BlockCache, columns: Sequence[str], indices: np.ndarray
) -> dict[int, str]:
    # If the source fits in memory, its blocks stay there for the run. If not, they are loaded for
    # a copy that holds none, so that the run's own loads of them are not counted as waste.
    if blocks.sizes.sum() > settings.memory() * KEPT_SHARE:
        blocks = copy.copy(blocks)

    digests = {}
    for block, places, rows in blocks.pick(indices):
        for index, row in zip(indices[places].tolist(), rows.tolist()):
            # Each row is converted alone, since its neighbours in a batch can change its form.
            alone = block.select(columns).slice(row, 1)
            digests[index] = digest_of_examples(rows_for_digest(alone))
    return digests
