"""The parts of a loader's stream, opened and checked, and the order that they are read in."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base import settings
from hostglobal.base.errors import ConfigError, SourceError, size_of
from hostglobal.base.permutations import LONGEST, derive_key
from hostglobal.data.dataset import (
    BlockLayout,
    Dataset,
)
from hostglobal.data.sources.adapters import as_dataset
from hostglobal.io.cache.blocks import KEPT_SHARE, BlockSet
from hostglobal.loader.labels import Label, Labelled
from hostglobal.loader.mix import options_of, parts_of
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.mix import Stages
from hostglobal.loader.order.positions import BlockOrder, FirstEpochs, Order
from hostglobal.loader.read_ahead import EarlyRequests, RequestsByBlock

Shuffle = bool | Blocks
_MOST_BLOCKS = 1 << 26


class Part(NamedTuple):
    name: str | None  # None outside a mix
    dataset: Dataset
    block_rows: np.ndarray | None = None  # under `Blocks`
    label: int | None = None  # if its mix has a `label`

    @property
    def unlabelled_dataset(self) -> Dataset:
        return self.dataset.inner if isinstance(self.dataset, Labelled) else self.dataset


def name_part(name: str | None) -> str:
    """What errors call it."""
    return "the source" if name is None else f'part "{name}"'


def open_parts(given: Any, *, shuffle: Shuffle, repeats: bool) -> list[Part]:
    parts, mix = [], options_of(given)
    numbers = {name: number for number, name in enumerate(given.labels)} if mix else {}
    for name, each in parts_of(given):
        is_read_once = mix is not None and mix.max_epochs.get(name or "", 2) <= 1
        dataset = as_dataset(each, name_part(name), repeats=repeats and not is_read_once)
        if dataset.is_endless and shuffle:
            raise SourceError(
                f"{name_part(name)} is an infinite Grain dataset, which cannot be shuffled. Leave "
                "out its .repeat() and pass epochs=None, or pass shuffle=False."
            )
        if not dataset.is_endless and not 0 < len(dataset) <= LONGEST:
            raise SourceError(
                f"{name_part(name)} has {len(dataset)} examples; it needs from 1 to 2**60."
            )
        rows = (
            _block_rows(dataset, name_part(name), shuffle) if isinstance(shuffle, Blocks) else None
        )
        if dataset.storage.remote_bytes and not dataset.storage.is_read_by_block:
            dataset = (
                EarlyRequests(dataset)
                if rows is None
                else RequestsByBlock(dataset, rows, name_part(name))
            )
        label = None
        if mix is not None and mix.label is not None and name is not None:
            label = numbers[name]
            dataset = Labelled(dataset, Label(mix.label, label, name))
        parts.append(Part(name, dataset, rows, label))
    return parts


def _block_rows(dataset: Dataset, name: str, shuffle: Blocks) -> np.ndarray:
    if reason := dataset.storage.refuses_blocks:
        raise ConfigError(f"{name} cannot take Blocks: {reason}. Pass shuffle=True.")
    if dataset.blocks is not None and dataset.blocks.rows is not None:
        return dataset.blocks.rows
    if shuffle.size is None:
        raise ConfigError(
            f"{name} has no blocks of its own. Say how many examples make one, as in "
            f"hg.Blocks({shuffle.lanes}, size=1000), or pass shuffle=True."
        )
    if len(dataset) > _MOST_BLOCKS * shuffle.size:
        raise ConfigError(f"{name} would have more than 2**26 blocks. Raise their size.")
    return np.diff([*range(0, len(dataset), shuffle.size), len(dataset)])


def check_memory(parts: Sequence[Part], stages: Stages, shuffle: Shuffle, share: float) -> None:
    """Refuses an order that would thrash the cache of blocks, for a host with this `share` of rows.

    What memory is left is shared among the parts, to read ahead with.
    """
    used = [part.dataset.blocks.decoded for part in parts if part.dataset.blocks is not None]
    if not used:
        return
    caches = (in_all := BlockSet.of(used)).parts
    # One block more than it has lanes, as each in turn goes on to its next.
    at_once = math.ceil(shuffle.lanes * share) + 1 if isinstance(shuffle, Blocks) else 2

    def need(blocks: BlockLayout | None) -> int:
        if blocks is None:
            return 0
        first = 0 if shuffle is True else -at_once * blocks.spread
        return int(np.sort(blocks.decoded.sizes)[first:].sum())

    needs = np.array([need(part.dataset.blocks) for part in parts])
    needed = max(int(needs[active].sum()) for active in stages.active)
    needed = min(needed, int(in_all.sizes.sum()))  # views of one source share its blocks
    kept = int(settings.memory() * KEPT_SHARE)
    if needed > kept:
        other = "write smaller blocks"
        if shuffle is True:
            other = "for a new run, pass shuffle=hg.Blocks(lanes), with 4 lanes for each host"
        elif shuffle:
            other = "for a new run, use fewer lanes or smaller blocks"
        raise ConfigError(
            f"with shuffle={shuffle}, this host needs {size_of(needed / KEPT_SHARE)} for "
            f"decoded blocks, or would fetch each again and again, but "
            f"{settings.name_of('memory')} is {size_of(settings.memory())}. Raise it; or {other}."
        )
    for cache in caches:
        cache.spare = (kept if shuffle is True else min(kept - needed, kept // 2)) // len(caches)


def order_of(
    parts: Sequence[Part],
    stages: Stages,
    first_epochs: FirstEpochs | None,
    *,
    shuffle: Shuffle,
    seed: int,
) -> Order:
    keys = [derive_key(seed, "order" if p.name is None else f"order/{p.name}") for p in parts]
    if isinstance(shuffle, Blocks):
        rows = [part.block_rows for part in parts if part.block_rows is not None]
        return BlockOrder(rows, keys, shuffle.lanes, stages, first_epochs)
    lengths = [len(part.dataset) for part in parts]
    return Order(lengths, keys if shuffle else None, stages, first_epochs)
