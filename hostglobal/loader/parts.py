"""The parts of a loader's stream: opened, checked, and given their order.

`open_parts` turns each source of a mix into a `Part`, whose dataset is ready to be read as the
shuffle needs. `order_of` picks the order for those parts, and `check_memory` refuses one whose
blocks would not fit.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.base import settings
from hostglobal.base.errors import ConfigError, SourceError, size_of
from hostglobal.base.permutations import LONGEST, derive_key
from hostglobal.data.dataset import BlockLayout, Dataset
from hostglobal.data.sources.adapters import as_dataset
from hostglobal.io.cache.blocks import KEPT_SHARE, BlockSet
from hostglobal.loader.mix import MixOptions, name_part, tokens_in
from hostglobal.loader.order.blocks import Blocks
from hostglobal.loader.order.mix import Stages
from hostglobal.loader.order.positions import BlockOrder, FirstEpochs, Order
from hostglobal.loader.part_views import Label, Labelled, RequestsByBlock
from hostglobal.loader.rolling.source import Rolling
from hostglobal.loader.rolling.waves import INDICES_PER_WAVE, Waves

Shuffle = bool | Blocks
_MOST_BLOCKS = 1 << 26


class Part(NamedTuple):
    """One of the datasets that take turns in a stream."""

    name: str | None  # None for a bare source
    dataset: Dataset
    block_rows: np.ndarray | None = None  # the examples in each block, under `Blocks`
    label: int | None = None  # if its mix has a `label`

    @property
    def unlabelled_dataset(self) -> Dataset:
        return self.dataset.inner if isinstance(self.dataset, Labelled) else self.dataset


def name_example(part: Part, index: int) -> str:
    """What errors call an example, after the word "index": with its part, file and record."""
    name = str(index)
    if isinstance(part.dataset, Waves):
        wave, in_wave = divmod(index, INDICES_PER_WAVE)
        name = f"{in_wave} of wave {wave}"
    if part.name is not None:
        name += f" of {name_part(part.name)}"

    (origins,) = part.dataset.origins(np.array([index]))
    first = origins[0]
    if not first["file"]:
        return name
    records = f"record {first['record']}"
    if len(origins) > 1:
        records += f" and {len(origins) - 1} more"
    return f"{name}, {records} of {first['file']}"


def open_parts(mix: MixOptions, shuffle: Shuffle) -> list[Part]:
    """Opens and checks each source of a mix."""
    label_numbers = {name: number for number, name in enumerate(mix.labels)}
    parts = []
    for name, source in mix.sources.items():
        label = None
        if mix.label is not None:
            label = Label(key=mix.label, number=label_numbers[name], part=name)
        make_ready = functools.partial(_make_ready, name_part(name), shuffle, label)

        if isinstance(source, Rolling):
            dataset: Dataset = Waves(
                source, name, make_ready, functools.partial(tokens_in, unit=mix.unit)
            )
            block_rows = None
        else:
            opened = as_dataset(source, name_part(name), repeats=mix.may_repeat(name))
            dataset, block_rows = make_ready(opened)
        parts.append(Part(name, dataset, block_rows, None if label is None else label.number))
    return parts


def _make_ready(
    subject: str, shuffle: Shuffle, label: Label | None, dataset: Dataset
) -> tuple[Dataset, np.ndarray | None]:
    """A part's dataset, or a wave's, as its loader reads it; and the examples in its blocks."""
    _check_length(dataset, subject, shuffle)
    block_rows = None
    if isinstance(shuffle, Blocks):
        block_rows = _block_rows(dataset, subject, shuffle)
        if dataset.storage.remote_bytes and not dataset.storage.is_read_by_block:
            dataset = RequestsByBlock(dataset, block_rows, subject)
    if label is not None:
        dataset = Labelled(dataset, label)
    return dataset, block_rows


def _check_length(dataset: Dataset, subject: str, shuffle: Shuffle) -> None:
    if dataset.is_endless and shuffle:
        raise SourceError(
            f"{subject} is an infinite Grain dataset, which cannot be shuffled. Leave out its "
            ".repeat() and pass epochs=None, or pass shuffle=False."
        )
    if not dataset.is_endless and not 0 < len(dataset) <= LONGEST:
        raise SourceError(f"{subject} has {len(dataset)} examples; it needs from 1 to 2**60.")


def _block_rows(dataset: Dataset, subject: str, shuffle: Blocks) -> np.ndarray:
    """The examples in each of a dataset's own blocks, or else in blocks of the shuffle's `size`."""
    reason = dataset.storage.refuses_blocks
    if reason:
        raise ConfigError(f"{subject} cannot take Blocks: {reason}. Pass shuffle=True.")
    if dataset.blocks is not None and dataset.blocks.rows is not None:
        return dataset.blocks.rows

    if shuffle.size is None:
        raise ConfigError(
            f"{subject} has no blocks of its own. Say how many examples make one, as in "
            f"hg.Blocks({shuffle.lanes}, size=1000), or pass shuffle=True."
        )
    if len(dataset) > _MOST_BLOCKS * shuffle.size:
        raise ConfigError(f"{subject} would have more than 2**26 blocks. Raise their size.")
    return np.diff([*range(0, len(dataset), shuffle.size), len(dataset)])


def order_of(
    parts: Sequence[Part],
    stages: Stages,
    first_epochs: FirstEpochs | None,
    *,
    shuffle: Shuffle,
    seed: int,
) -> Order:
    """The order of parts that take these turns."""
    keys = [shuffle_key(part, seed) for part in parts]
    if isinstance(shuffle, Blocks):
        # Only a `Rolling` has no blocks. It has an order of its own, so any will do for it here.
        block_rows = [
            np.array([len(part.dataset)]) if part.block_rows is None else part.block_rows
            for part in parts
        ]
        return BlockOrder(block_rows, keys, shuffle.lanes, stages, first_epochs)
    lengths = [len(part.dataset) for part in parts]
    return Order(lengths, keys if shuffle else None, stages, first_epochs)


def shuffle_key(part: Part, seed: int) -> int:
    """What picks a part's shuffles. It goes by the name, so a new part changes no other's."""
    return derive_key(seed, "order" if part.name is None else f"order/{part.name}")


def blocks_of(parts: Sequence[Part]) -> BlockSet | None:
    """All the blocks that some parts draw on, or None if no part is read by block."""
    layouts = [part.dataset.blocks for part in parts]
    decoded = [layout.decoded for layout in layouts if layout is not None]
    return BlockSet.of(decoded) if decoded else None


def check_memory(parts: Sequence[Part], stages: Stages, shuffle: Shuffle, share: float) -> None:
    """Refuses an order that would thrash the cache of blocks, for a host with this `share` of rows.

    It also does what `share_out_memory` does.
    """
    needed = share_out_memory(parts, stages, shuffle, share)
    if needed > int(settings.memory() * KEPT_SHARE):
        raise _too_little_memory(needed, shuffle)


def share_out_memory(parts: Sequence[Part], stages: Stages, shuffle: Shuffle, share: float) -> int:
    """Gives the bytes that the blocks in use need, and lets the parts read ahead with the rest."""
    all_blocks = blocks_of(parts)
    if all_blocks is None:
        return 0

    # Only parts that are read side by side need their blocks at once. And views of one source share
    # its blocks, so together they never need more than all of them.
    needs = np.array([_bytes_in_use(part.dataset.blocks, shuffle, share) for part in parts])
    needed = max(int(needs[active].sum()) for active in stages.active)
    needed = min(needed, int(all_blocks.sizes.sum()))

    available = int(settings.memory() * KEPT_SHARE)
    if needed > available:
        return needed

    # A full shuffle has room for every block, so one that comes early pushes out no other.
    spare = available if shuffle is True else min(available - needed, available // 2)
    for cache in all_blocks.parts:
        cache.spare = spare // len(all_blocks.parts)
    return needed


def _bytes_in_use(layout: BlockLayout | None, shuffle: Shuffle, share: float) -> int:
    """The most memory that the blocks take which one part is reading at any time."""
    if layout is None:
        return 0
    sizes = layout.decoded.sizes
    if shuffle is True:
        return int(sizes.sum())

    # There is one block more than this host has lanes, as each lane in turn goes on to its next.
    lanes = math.ceil(shuffle.lanes * share) if isinstance(shuffle, Blocks) else 1
    at_once = (lanes + 1) * layout.spread
    return int(np.sort(sizes)[-at_once:].sum())


def _too_little_memory(needed: int, shuffle: Shuffle) -> ConfigError:
    if shuffle is True:
        alternative = "for a new run, pass shuffle=hg.Blocks(lanes), with 4 lanes for each host"
    elif isinstance(shuffle, Blocks):
        alternative = "for a new run, use fewer lanes or smaller blocks"
    else:
        alternative = "write smaller blocks"
    return ConfigError(
        f"with shuffle={shuffle}, this host needs {size_of(needed / KEPT_SHARE)} for decoded "
        f"blocks, or would fetch each again and again, but {settings.name_of('memory')} is "
        f"{size_of(settings.memory())}. Raise it; or {alternative}."
    )
