"""The places and sizes of a shard's images, and reading the images by those.

They are two more sidecars of the entry of tokens (../token_files.py), whose summary counts its
`images`. `.image-ends` has a 0, and then the number of images up to the end of each record (int64).
`.images` has a row of int32s for each image: its `Place`, and then its `Size`. The entry's
`checks` cover both, and so the dataset's identity has each image's checksum.

Reading has two stages. A `fetch` takes each image's value out of its record, as an `UnreadImage`.
`read_images` is left to the loader's threads or workers. It opens any files and checks each image,
so a bad one fails just its own row, and one that is excluded meanwhile is never opened.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import BadRecordError, printable
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.combining import set_failed_row
from hostglobal.data.text.images import files
from hostglobal.data.text.images.files import ImageError, Size, Source
from hostglobal.data.text.images.folders import DataFiles, files_with
from hostglobal.data.text.images.places import ImageFinder, Place

ENDS = ".image-ends"
TABLE = ".images"
END_DTYPE = np.dtype("<i8")
ROW_DTYPE = np.dtype(("<i4", len(Place._fields) + len(Size._fields)))

# From a suffix, and each range's shard, start and size: the bytes, and where each range starts.
ReadSidecar = Callable[[str, np.ndarray, np.ndarray, np.ndarray], tuple[bytes, np.ndarray]]


def sidecar_sizes(record_count: int, image_count: int) -> dict[str, int]:
    return {ENDS: (record_count + 1) * END_DTYPE.itemsize, TABLE: image_count * ROW_DTYPE.itemsize}


class UnreadImage(NamedTuple):
    """An image as its record gives it, with what is needed to read it and to check it."""

    value: Any
    number: int  # among the images of its record
    file: str | None  # that has the record
    record: int
    height: int  # as it was counted
    width: int
    data_files: DataFiles  # from whose folder a path starts


class StoredImages:
    """The images of some records, by the table in the cache."""

    def __init__(self, texts: Dataset, finder: ImageFinder, read: ReadSidecar) -> None:
        self._texts = texts
        self._finder = finder
        self._read = read

    def counts(self, shard: int) -> np.ndarray:
        """How many images each record of a shard has."""
        end_count = self._texts.counts[shard] + 1
        size = end_count * END_DTYPE.itemsize
        data, (start,) = self._read(ENDS, np.array([shard]), np.array([0]), np.array([size]))
        return np.diff(np.frombuffer(data, END_DTYPE, end_count, start))

    def unread(self, indices: np.ndarray) -> list[list[UnreadImage]]:
        """The images of the records at some indices. A record that has none is not read."""
        shards, numbers = self._texts.locate(indices)
        width = END_DTYPE.itemsize
        data, starts = self._read(ENDS, shards, numbers * width, np.full_like(numbers, 2 * width))
        firsts, stops = np.frombuffer(data, END_DTYPE)[starts[:, None] // width + np.arange(2)].T

        images: list[list[UnreadImage]] = [[] for _ in indices]
        filled = np.flatnonzero(stops > firsts)
        if not len(filled):
            return images

        counts = (stops - firsts)[filled]
        width = ROW_DTYPE.itemsize
        data, starts = self._read(TABLE, shards[filled], firsts[filled] * width, counts * width)
        examples = self._texts.examples_at(indices[filled])
        origins = self._texts.origins(indices[filled])

        @functools.cache
        def data_files_of(column: int) -> list[DataFiles]:
            return files_with(self._texts, indices[filled], self._finder.columns[column])

        for i, row in enumerate(filled.tolist()):
            origin = origins[i][0]
            table = np.frombuffer(data, ROW_DTYPE, counts[i], starts[i]).tolist()
            for number, (column, item, part, height, image_width, *_) in enumerate(table):
                image = UnreadImage(
                    value=self._finder.image_at(examples[i], Place(column, item, part)),
                    number=number,
                    file=origin["file"],
                    record=origin["record"],
                    height=height,
                    width=image_width,
                    data_files=data_files_of(column)[i],
                )
                images[row].append(image)
        return images


def read_images(images_by_row: Sequence[Sequence[UnreadImage | bytes]]) -> list[list[bytes]]:
    """The bytes of each row's images. Any that have been read already stay as they are."""
    sources: list[Source] = []
    for row, images in enumerate(images_by_row):
        for image in images:
            if isinstance(image, UnreadImage):
                try:
                    sources.append(files.source_of(image.value, image.data_files))
                except ImageError as error:
                    raise _bad_record(image, error, row) from None
    contents = iter(files.read_all(sources))

    bytes_by_row = []
    for row, images in enumerate(images_by_row):
        bytes_by_row.append(
            [
                _checked(image, next(contents), row) if isinstance(image, UnreadImage) else image
                for image in images
            ]
        )
    return bytes_by_row


def _checked(image: UnreadImage, content: bytes | ImageError, row: int) -> bytes:
    """An image's bytes, if it is whole, and of the size that its tokens were made for."""
    if isinstance(content, ImageError):
        raise _bad_record(image, content, row)
    try:
        size = files.size_of_bytes(content)
    except ImageError as error:
        raise _bad_record(image, error, row) from None

    if (size.height, size.width) != (image.height, image.width):
        change = ImageError(
            f"has {size.height:,} × {size.width:,} pixels, but had {image.height:,} × "
            f"{image.width:,} when its tokens were counted. Put it back, or give ImageSlots "
            "another version to count again."
        )
        raise _bad_record(image, change, row)
    return content


def _bad_record(image: UnreadImage, error: ImageError, row: int) -> BadRecordError:
    record_name = f"example {image.record}"
    if image.file is not None:
        record_name = f"record {image.record} of {printable(image.file)}"
    message = f"image {image.number} of {record_name} {error}"
    if not message.endswith("."):
        message += ". Mend that image, or exclude the record."
    bad_record = BadRecordError(message)
    set_failed_row(bad_record, row)
    return bad_record
