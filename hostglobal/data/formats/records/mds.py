"""Mosaic's shards, MDS.

A shard has its count of samples and their offsets (uint32), its columns as JSON, and the samples.
A sample has the sizes (uint32) of its columns that vary in size, and then each column's bytes.
"""

import decimal
import functools
import json
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import SourceError, suggest
from hostglobal.data.dataset import Dataset
from hostglobal.data.formats.records.by_record import Record, RecordDataset, RecordFormat
from hostglobal.io.cache.entries import Summary
from hostglobal.io.cache.index import Spans
from hostglobal.io.storage.files import File, PathLike
from hostglobal.io.storage.listing import below, shown
from hostglobal.io.storage.split_names import refuse_several_splits

_INDEX = "index.json"
# An array's dtype is stored as its bits, plus 0, 1 or 2 for these kinds.
_KINDS = "uif"


def mds(path: PathLike, *, columns: Sequence[str] | None = None) -> Dataset:
    """A source of the samples in Mosaic's shards, plain or compressed. Images stay bytes.

    Args:
      path: The folder that has `index.json`, or whose folders each have one.
      columns: Those to read; all by default. One of pickles is refused, since those can run code.

    Raises:
      SourceError: The index or a shard is missing or damaged, a column has pickles, or the folder
        has several splits.
    """
    found = below(path)
    indexes = [_INDEX] if _INDEX in found else [x for x in found if x.endswith(f"/{_INDEX}")]
    if not indexes:
        raise SourceError(f"{shown(path)} has no {_INDEX}. Give the folder that MDSWriter wrote.")
    files, shards = [], []
    for name in indexes:
        index, folder = found[name](), posixpath.dirname(name)
        try:
            for shard in json.loads(index.head(index.size))["shards"]:
                if shard["format"] != "mds":
                    raise SourceError(
                        f"{index.name} lists shards of {shard['format']}, not of MDS. Write them "
                        f"with MDSWriter."
                    )
                stored = [x["basename"] for x in (shard["raw_data"], shard["zip_data"]) if x]
                names = [posixpath.normpath(posixpath.join(folder, each)) for each in stored]
                if not (there := [each for each in names if each in found]):
                    raise SourceError(f"{names[-1]} is missing, though {index.name} lists it.")
                files.append(found[there[0]]())
                layout = zip(*(shard[f"column_{x}"] for x in ("names", "encodings", "sizes")))
                shards.append((int(shard["samples"]), list(layout)))
        except (ValueError, TypeError, KeyError) as error:
            raise SourceError(f"{index.name} is no index of MDS ({error!r:.100}).") from None
    if not files:
        raise SourceError(f"{shown(path)} has no shards. Write the dataset again.")
    refuse_several_splits(
        shown(path),
        [file.name for file in files],
        advice="Give the folder of one split. To read several, join them with hg.sources.concat.",
    )
    return RecordDataset(MdsFormat(files, shards, arguments.names("columns", columns)))


class MdsFormat(RecordFormat):
    """Each of `shards` is its count of samples, and each column's name, encoding and size."""

    name = "mds"
    columns: list[str]

    def __init__(
        self, files: Sequence[File], shards: Sequence[tuple[int, Any]], columns: list[str] | None
    ) -> None:
        super().__init__(files)
        self._shards, self.options = shards, columns
        self.columns = columns or [name for name, _, _ in shards[0][1]]
        for file, (_, layout) in zip(files, shards):
            encodings = {name: encoding for name, encoding, _ in layout}
            for name in self.columns if columns else {*self.columns, *encodings}:
                if name not in encodings or name not in self.columns:
                    where = file if name in self.columns else files[0]
                    raise SourceError(
                        f"{where.name} has no column {name!r}. {suggest(name, encodings)} Pass "
                        "columns= with those that all shards have."
                    )
                if _decoder(encodings[name]) is None:
                    what = (
                        "pickles, which can run code"
                        if encodings[name] == "pkl"
                        else f"the unknown encoding {encodings[name]!r}"
                    )
                    raise SourceError(
                        f"{name!r} in {file.name} has {what}. Leave it out with columns=."
                    )

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Spans:
        file, count = self.files[number], self._shards[number][0]
        words = np.frombuffer(stream.read(4 * (count + 2)).ljust(4 * (count + 2)), "<u4").astype(
            int
        )
        is_sound = words[0] == count and (np.diff(words[1:]) >= 0).all()
        if is_sound:
            stream.seek(words[-1] - 1)
        if not is_sound or len(stream.read(2)) != 1:
            raise SourceError(
                f"{file.name} is not the shard of {count:,} samples that its index lists. It is "
                "cut short, damaged, or compressed with other than zstd or gzip. Write or copy it "
                "again."
            )
        return Spans(words[1:-1], np.diff(words[1:]), {})

    def decode(self, record: Record) -> dict[str, Any]:
        layout, found = self._shards[record.file][1], {}
        varying = np.frombuffer(record.data, "<u4", sum(size is None for _, _, size in layout))
        sizes, at = iter(varying.tolist()), varying.nbytes
        for name, encoding, size in layout:
            start, at = at, at + (next(sizes) if size is None else size)
            if name in self.columns and (decode := _decoder(encoding)):
                found[name] = decode(record.data[start:at])
        if at != len(record.data):
            raise ValueError("its columns do not add up to its size")
        return {name: found[name] for name in self.columns}


def _array(dtype: str | None, shape: tuple[int, ...] | None, data: bytes) -> np.ndarray:
    """What its encoding does not say of it comes first in the data."""
    at = 0
    if dtype is None:
        dtype, at = f"<{_KINDS[data[0] % 8]}{data[0] // 8}", 1
    if shape is None:
        dimensions, power = divmod(data[at], 4)
        sizes = np.frombuffer(data, f"<u{1 << power}", dimensions, at + 1)
        shape, at = tuple(sizes.tolist()), at + 1 + sizes.nbytes
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()


def _pixels(data: bytes) -> np.ndarray:
    """The encoding `pil` is no file of an image, but its width, height, mode and pixels."""
    width, height, size = np.frombuffer(data, "<u4", 3).tolist()
    if (mode := data[12 : 12 + size].decode()) not in ("L", "RGB", "RGBA"):
        raise ValueError(f"it has raw pixels of mode {mode!r}, and only L, RGB and RGBA are read")
    pixels = np.frombuffer(data, np.uint8, offset=12 + size).reshape(height, width, len(mode))
    return pixels[..., 0].copy() if mode == "L" else pixels.copy()


def _several(decode: Callable[[bytes], Any], skipped: int, data: bytes) -> list[Any]:
    count = int.from_bytes(data[skipped : skipped + 4], "little")
    sizes = np.frombuffer(data, "<u4", count, skipped + 4)
    stops = (skipped + 4 + sizes.nbytes + np.cumsum(sizes, dtype=int)).tolist()
    return [decode(data[stop - size : stop]) for stop, size in zip(stops, sizes.tolist())]


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("bytes", "jpeg", "png"), bytes),
    **dict.fromkeys(("jpeg_array", "jpegarray"), functools.partial(_several, bytes, 0)),
    **dict.fromkeys(("list[jpeg]", "list[png]"), functools.partial(_several, bytes, 4)),
    "list[pil]": functools.partial(_several, _pixels, 4),
    "pil": _pixels,
    "str": bytes.decode,
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: decimal.Decimal(data.decode()),
}


@functools.lru_cache(maxsize=256)
def _decoder(encoding: str) -> Callable[[bytes], Any] | None:
    number = r"(u?int(?:8|16|32|64)|float(?:16|32|64))"
    if found := re.fullmatch(rf"ndarray(?::{number}(?::([\d,]+))?)?", encoding):
        shape = tuple(map(int, found[2].split(","))) if found[2] else None
        return functools.partial(_array, found[1], shape)
    if encoding == "int" or re.fullmatch(number, encoding):
        dtype = "<i8" if encoding == "int" else encoding
        return lambda data: np.frombuffer(data, dtype)[0]
    return _DECODERS.get(encoding)
