"""What `Pack` asks about the images of its documents, through any views of the conversations.

Selections and zips change no example, so these functions follow them down to the table in the
cache, and read no image. Any other documents, such as a map's, are read whole, and their images
are whatever they have under `"images"`.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.data.selection import Selection, SelectionShard
from hostglobal.data.text.images.slots import IMAGES, Expander
from hostglobal.data.text.tokenized import TokenizedDataset
from hostglobal.data.view import View
from hostglobal.data.views.zip import Zipped


def expanders_of(dataset: Dataset) -> Iterator[Expander]:
    """Yields that of each source of conversations with images that a dataset draws on."""
    if isinstance(dataset, TokenizedDataset):
        if dataset.expander is not None:
            yield dataset.expander
    elif isinstance(dataset, View):
        for source in dataset.sources:
            yield from expanders_of(source)


def has_images(dataset: Dataset) -> bool:
    """Whether it draws on conversations that were tokenized with `images=`."""
    return any(expanders_of(dataset))


class Tally(NamedTuple):
    """What planning needs to know of the images of each of a shard's documents."""

    counts: np.ndarray
    checksums: np.ndarray  # 0 where the dataset's own identity tells the images apart

    @classmethod
    def of_counts(cls, counts: np.ndarray) -> "Tally":
        return cls(counts, np.zeros(len(counts), np.int64))


def tally_images(shard: Shard[Dataset]) -> Tally:
    """How many images each of a shard's documents has, and which they are."""
    dataset = shard.dataset
    if isinstance(dataset, TokenizedDataset) and dataset.images is not None:
        return Tally.of_counts(dataset.images.counts(shard.number))
    if not shard.examples or _is_only_tokens(dataset):
        return Tally.of_counts(np.zeros(shard.examples, np.int64))
    if isinstance(shard, SelectionShard):
        of_source = tally_images(shard.source)
        numbers = shard.source_numbers()
        return Tally(of_source.counts[numbers], of_source.checksums[numbers])
    if isinstance(dataset, Zipped) and has_images(dataset.sources[0]):  # whose shards it has
        return tally_images(dataset.sources[0].shard(shard.number))

    tally = Tally.of_counts(np.zeros(shard.examples, np.int64))
    for number, example in enumerate(shard.stream([IMAGES])):
        images = images_in(example, dataset, shard.start + number)
        tally.counts[number] = len(images)
        if images:
            tally.checksums[number] = zlib.crc32(digest_of_examples(images).encode())
    return tally


def images_at(dataset: Dataset, indices: np.ndarray) -> list[list[Any]]:
    """The images of the documents at some indices. Where it can, it leaves them unread."""
    if isinstance(dataset, TokenizedDataset) and dataset.images is not None:
        return dataset.images.unread(indices)
    images: list[list[Any]] = [[] for _ in indices]
    if _is_only_tokens(dataset):
        return images
    if isinstance(dataset, Selection):
        all_places = np.arange(len(indices))
        for link in dataset.index_map.forward(indices):
            of_source = images_at(dataset.sources[link.source], link.indices)
            for place, of_document in zip(all_places[link.places].tolist(), of_source):
                images[place] = of_document
        return images
    if isinstance(dataset, Zipped) and has_images(dataset):
        return images_at(next(filter(has_images, dataset.sources)), indices)

    examples = zip(indices.tolist(), dataset.examples_at(indices))
    return [images_in(example, dataset, index) for index, example in examples]


def images_in(example: Any, dataset: Dataset, index: int) -> list[Any]:
    """The images of a document that has been read whole, from that index of a dataset."""
    images = example.get(IMAGES) if isinstance(example, Mapping) else None
    if images is None:
        return []
    is_array = isinstance(images, np.ndarray) and images.ndim > 0
    if not is_array and not isinstance(images, list | tuple):
        raise SourceError(
            f"{IMAGES!r} of {dataset.record_name(index)} is {images!r:.60}, but Pack needs a list "
            "with an item for each image. Use map to make it one."
        )
    return list(images)


def _is_only_tokens(dataset: Dataset) -> bool:
    return dataset.tokens is not None and not has_images(dataset)
