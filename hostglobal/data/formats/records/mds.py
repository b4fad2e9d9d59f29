"""`mds`: Mosaic's shards, read without their library.

A folder has an `index.json`, which lists its shards, and for each its count of samples and its
columns. A column's *encoding*, such as `"jpeg"` or `"ndarray:int32"`, says how to decode its bytes.

A shard has its count of samples and their offsets (uint32), its columns as JSON, and the samples.
A sample has the sizes (uint32) of its columns that vary in size, and then each column's bytes.
"""

import decimal
import functools
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import SourceError, suggest
from hostglobal.data.dataset import Dataset
from hostglobal.data.formats.records.by_record import Record, RecordDataset, RecordFormat
from hostglobal.io.cache.entries import Summary
from hostglobal.io.cache.index import Spans
from hostglobal.io.storage.files import File, Listing, PathLike
from hostglobal.io.storage.listing import below, shown
from hostglobal.io.storage.split_names import refuse_several_splits

_INDEX = "index.json"
_NUMBER = r"(u?int(?:8|16|32|64)|float(?:16|32|64))"
_ARRAY = rf"ndarray(?::{_NUMBER}(?::([\d,]+))?)?"  # perhaps with a dtype, and then perhaps a shape

_Decode = Callable[[bytes], Any]


def mds(path: PathLike, *, columns: Sequence[str] | None = None) -> Dataset:
    """A source of the samples in Mosaic's shards, plain or compressed. Images stay bytes.

    Args:
      path: The folder that has `index.json`, or whose folders each have one.
      columns: Those to read; all by default. One of pickles is refused, since those can run code.

    Raises:
      SourceError: The index or a shard is missing or damaged, a column has pickles, or the folder
        has several splits.
    """
    listing = below(path)
    if _INDEX in listing:
        index_names = [_INDEX]
    else:
        index_names = [name for name in listing if name.endswith(f"/{_INDEX}")]
    if not index_names:
        raise SourceError(f"{shown(path)} has no {_INDEX}. Give the folder that MDSWriter wrote.")

    shards = []
    for index_name in index_names:
        shards += _read_index(listing, index_name)
    if not shards:
        raise SourceError(f"{shown(path)} has no shards. Write the dataset again.")
    refuse_several_splits(
        shown(path),
        [shard.file.name for shard in shards],
        advice="Give the folder of one split. To read several, join them with hg.sources.concat.",
    )
    return RecordDataset(MdsFormat(shards, arguments.names("columns", columns)))


class _ListedShard(NamedTuple):
    """What an index says of one shard."""

    file: File
    samples: int
    columns: list[tuple[str, str, int | None]]  # the name, encoding and size; None if that varies


def _read_index(listing: Listing, index_name: str) -> list[_ListedShard]:
    index = listing[index_name]()
    folder = posixpath.dirname(index_name)
    shards = []
    try:
        for shard in json.loads(index.head(index.size))["shards"]:
            if shard["format"] != "mds":
                raise SourceError(
                    f"{index.name} lists shards of {shard['format']}, not of MDS. Write them with "
                    "MDSWriter."
                )

            # A shard may be there plain, compressed, or both. The plain one can be read by range.
            base_names = [
                form["basename"] for form in (shard["raw_data"], shard["zip_data"]) if form
            ]
            names = [posixpath.normpath(posixpath.join(folder, name)) for name in base_names]
            present = [name for name in names if name in listing]
            if not present:
                raise SourceError(f"{names[-1]} is missing, though {index.name} lists it.")

            file = listing[present[0]]()
            columns = zip(shard["column_names"], shard["column_encodings"], shard["column_sizes"])
            shards.append(_ListedShard(file, int(shard["samples"]), list(columns)))
    except (ValueError, TypeError, KeyError) as error:
        raise SourceError(f"{index.name} is no index of MDS ({error!r:.100}).") from None
    return shards


class MdsFormat(RecordFormat):
    """A record is a sample. With no `chosen_columns`, all shards must have the same columns."""

    name = "mds"
    describes_itself = True
    columns: list[str]

    def __init__(self, shards: Sequence[_ListedShard], chosen_columns: list[str] | None) -> None:
        super().__init__([shard.file for shard in shards])
        self._shards = shards
        self.options = chosen_columns
        self.columns = chosen_columns or [name for name, _, _ in shards[0].columns]

        for shard in shards:
            encodings = {name: encoding for name, encoding, _ in shard.columns}
            for name in self.columns:
                if name not in encodings:
                    raise _lacks_column(shard.file, name, encodings)
                _check_encoding(shard.file, name, encodings[name])

            other_names = [name for name in encodings if name not in self.columns]
            if other_names and not chosen_columns:
                raise _lacks_column(shards[0].file, other_names[0], encodings)

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Spans:
        shard = self._shards[number]

        # The count, where each sample starts, and where the last ends.
        table_bytes = 4 * (shard.samples + 2)
        table = stream.read(table_bytes).ljust(table_bytes)
        words = np.frombuffer(table, "<u4").astype(int)
        offsets = words[1:]
        sizes = np.diff(offsets)

        is_sound = words[0] == shard.samples and (sizes >= 0).all()
        if not is_sound or not _ends_at(stream, offsets[-1]):
            raise SourceError(
                f"{shard.file.name} is not the shard of {shard.samples:,} samples that its index "
                "lists. It is cut short, damaged, or compressed with other than zstd or gzip. "
                "Write or copy it again."
            )
        return Spans(offsets[:-1], sizes, notes={})

    def decode(self, record: Record) -> dict[str, Any]:
        columns = self._shards[record.file].columns
        varying_count = sum(size is None for _, _, size in columns)
        stored_sizes = np.frombuffer(record.data, "<u4", varying_count)
        varying_sizes = iter(stored_sizes.tolist())

        values = {}
        start = stored_sizes.nbytes
        for name, encoding, size in columns:
            if size is None:
                size = next(varying_sizes)
            if name in self.columns:
                decode = _decoder_for(encoding)
                assert decode is not None  # it was checked when the source was opened
                values[name] = decode(record.data[start : start + size])
            start += size

        if start != len(record.data):
            raise ValueError("its columns do not add up to its size")
        return {name: values[name] for name in self.columns}


def _ends_at(stream: BinaryIO, size: int) -> bool:
    """Whether a stream has exactly so many bytes. A compressed one shows that only by reading."""
    stream.seek(size - 1)
    return len(stream.read(2)) == 1


def _lacks_column(file: File, name: str, known_names: Iterable[str]) -> SourceError:
    return SourceError(
        f"{file.name} has no column {name!r}. {suggest(name, known_names)} Pass columns= with "
        "those that all shards have."
    )


def _check_encoding(file: File, name: str, encoding: str) -> None:
    if _decoder_for(encoding) is not None:
        return
    if encoding == "pkl":
        problem = "pickles, which can run code"
    else:
        problem = f"the unknown encoding {encoding!r}"
    raise SourceError(f"{name!r} in {file.name} has {problem}. Leave it out with columns=.")


# The encodings.


@functools.lru_cache(maxsize=256)
def _decoder_for(encoding: str) -> _Decode | None:
    """The function that decodes a column's bytes, or None for an encoding that is not read."""
    array = re.fullmatch(_ARRAY, encoding)
    if array:
        dtype, dimensions = array.groups()
        shape = tuple(map(int, dimensions.split(","))) if dimensions else None
        return functools.partial(_decode_array, dtype, shape)
    if encoding == "int":
        return functools.partial(_decode_number, "<i8")
    if re.fullmatch(_NUMBER, encoding):
        return functools.partial(_decode_number, encoding)
    return _DECODERS.get(encoding)


def _decode_number(dtype: str, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


def _decode_array(dtype: str | None, shape: tuple[int, ...] | None, data: bytes) -> np.ndarray:
    """Decodes an array. Its data starts with whatever its encoding does not say."""
    position = 0
    if dtype is None:
        # One byte: the number of bits, plus 0 for unsigned, 1 for signed, or 2 for a float.
        itemsize, kind = divmod(data[0], 8)
        dtype = f"<{'uif'[kind]}{itemsize}"
        position = 1
    if shape is None:
        # One byte: 4 times the number of dimensions, plus the log of the bytes that each takes.
        dimension_count, log_width = divmod(data[position], 4)
        dimensions = np.frombuffer(data, f"<u{1 << log_width}", dimension_count, position + 1)
        shape = tuple(dimensions.tolist())
        position += 1 + dimensions.nbytes
    return np.frombuffer(data, dtype, offset=position).reshape(shape).copy()


def _decode_pixels(data: bytes) -> np.ndarray:
    """Decodes `pil`, which is no file of an image, but its width, height, mode and pixels."""
    width, height, mode_bytes = np.frombuffer(data, "<u4", 3).tolist()
    pixels_start = 12 + mode_bytes
    mode = data[12:pixels_start].decode()
    if mode not in ("L", "RGB", "RGBA"):
        raise ValueError(f"it has raw pixels of mode {mode!r}, and only L, RGB and RGBA are read")
    channels = len(mode)
    pixels = np.frombuffer(data, np.uint8, offset=pixels_start).reshape(height, width, channels)
    return pixels[..., 0].copy() if mode == "L" else pixels.copy()


def _decode_list(decode_item: _Decode, count_start: int, data: bytes) -> list[Any]:
    """Decodes a count and each item's size (uint32), from `count_start` on, and then the items."""
    sizes_start = count_start + 4
    count = int.from_bytes(data[count_start:sizes_start], "little")
    sizes = np.frombuffer(data, "<u4", count, sizes_start)

    items = []
    start = sizes_start + sizes.nbytes
    for size in sizes.tolist():
        items.append(decode_item(data[start : start + size]))
        start += size
    return items


_DECODERS: dict[str, _Decode] = {
    "bytes": bytes,
    "jpeg": bytes,
    "png": bytes,
    "pil": _decode_pixels,
    "jpeg_array": functools.partial(_decode_list, bytes, 0),
    "jpegarray": functools.partial(_decode_list, bytes, 0),
    # These three start with 4 bytes that mean nothing.
    "list[jpeg]": functools.partial(_decode_list, bytes, 4),
    "list[png]": functools.partial(_decode_list, bytes, 4),
    "list[pil]": functools.partial(_decode_list, _decode_pixels, 4),
    "str": bytes.decode,
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: decimal.Decimal(data.decode()),
}
