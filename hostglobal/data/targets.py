"""How many of a dataset's tokens are targets: those that have a loss.

Without a mask every token is one, and no example is read. With a mask, the examples are read and
their masks added up. The total for each shard is kept in the cache.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.base.grouping import rows_by_value
from hostglobal.data import checks
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.io.cache.entries import Summary

_COLUMNS_WITH_MASKS = ("loss_mask", "chosen", "rejected")  # so that no image need be read


def count(dataset: Dataset) -> int | None:
    """Its exact number of targets, or None if even its tokens are not known."""
    if dataset.token_count is None or dataset.every_token_is_a_target:
        return dataset.token_count

    def count_in(shard: Shard[Dataset]) -> Summary:
        lengths = in_shard(shard)
        return {"targets": None if lengths is None else int(lengths.sum())}

    totals = [
        found["targets"] for found in checks.of_shards(dataset.filled_shards, "targets", count_in)
    ]
    return None if None in totals else sum(totals)


def in_shard(shard: Shard[Dataset]) -> np.ndarray | None:
    """The targets in each of a shard's examples, or None if their tokens are not known."""
    token_lengths = shard.token_lengths()
    if token_lengths is None or shard.dataset.every_token_is_a_target:
        return token_lengths

    # A part of a concat may have no mask, though others have.
    lengths = token_lengths.copy()
    for number, example in enumerate(shard.stream(_COLUMNS_WITH_MASKS)):
        masked = _targets_in(example)
        if masked is not None:
            lengths[number] = masked
    return lengths


def at(dataset: Dataset, indices: np.ndarray) -> list[tuple[int, int]]:
    """The tokens and the targets in each of some examples. Both are 0 if they are not known."""
    tokens = np.zeros(len(indices), np.int64)
    if dataset.token_count is not None:
        shards, numbers = dataset.locate(indices)
        for shard, rows in rows_by_value(shards):
            lengths = dataset.shard(shard).token_lengths()
            if lengths is not None:
                tokens[rows] = lengths[numbers[rows]]

    counts = tokens.tolist()
    if dataset.token_count is None or dataset.every_token_is_a_target:
        return list(zip(counts, counts))
    masked = map(_targets_in, dataset.examples_at(indices))
    return [(count, count if found is None else found) for count, found in zip(counts, masked)]


def _targets_in(example: Any) -> int | None:
    """What an example's masks add up to, or None if it has none. A pair has one for each side."""
    if not isinstance(example, Mapping):
        return None
    if example.get("loss_mask") is not None:
        return int(np.count_nonzero(example["loss_mask"]))
    of_sides = [_targets_in(value) for value in example.values()]
    known = [targets for targets in of_sides if targets is not None]
    return sum(known) if known else None
