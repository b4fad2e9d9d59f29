"""Megatron's pairs of files: tokens in a `.bin`, and where each document lies in an `.idx`.

An `.idx` has a header, then each sequence's length (int32) and byte offset (int64), then the
sequence at which each document starts (int64), and at last their number.
"""

import os
import re
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import Dataset
from hostglobal.data.formats.recognise import another_format
from hostglobal.data.formats.records.by_record import Record, RecordDataset, RecordFormat
from hostglobal.data.stored_tokens import StoredTokens, TokenBuffer, TokenRanges
from hostglobal.io.cache.entries import Summary
from hostglobal.io.cache.index import Spans
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import each_of, find
from hostglobal.io.storage.ranges import read_joined

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def documents(paths: Paths) -> Dataset:
    """A source of `{"tokens": int32[n]}`, from Megatron's `.idx` and `.bin` files.

    Args:
      paths: Each pair by either file or by their prefix, a folder, a glob, or a list of those.

    Raises:
      SourceError: A file is missing or damaged, or two files are not a pair.
    """

    def with_suffix(path: str, suffix: str) -> str:
        is_folder = path.endswith("/") or (
            os.path.isdir(path) and not os.path.exists(f"{path}.idx")
        )
        return path if is_folder else re.sub(r"\.(bin|idx)$", "", path) + suffix

    def files(suffix: str) -> dict[str, File]:
        given = list(dict.fromkeys(with_suffix(path, suffix) for path in each_of(paths)))
        # A glob that was given alone stays so, to be checked for several splits.
        is_alone = isinstance(paths, str | os.PathLike)
        found = find(given[0] if is_alone else given, rf"\{suffix}$")
        return {file.name.removesuffix(suffix): file for file in found}

    bins = files(".bin")
    indexes = files(".idx")
    unpaired = sorted(bins.keys() ^ indexes.keys())
    if unpaired:
        missing = unpaired[0] + (".idx" if unpaired[0] in bins else ".bin")
        raise SourceError(
            f"{missing} is missing, but the other file of its pair is there. Copy both."
        )

    format = MegatronFormat(list(bins.values()), [indexes[name] for name in bins])
    return RecordDataset(format)


class MegatronFormat(RecordFormat):
    """It is also the dataset's `StoredTokens`."""

    name, may_be_compressed, has_loss_mask = "documents", False, False

    def __init__(self, bins: Sequence[File], indexes: Sequence[File]) -> None:
        super().__init__(bins)
        self.companions = indexes
        self._dtypes: dict[int, str] = {}

    @property
    def tokens(self) -> StoredTokens:
        return self

    def _edges(self, number: int) -> tuple[str, np.ndarray]:
        index = self.companions[number]
        return parse_index(index.name, index.head(index.size), self.files[number].size)

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Spans:
        dtype, edges = self._edges(number)
        summary["dtype"] = self._dtypes[number] = dtype
        return Spans(edges[:-1], np.diff(edges), {})

    def settle(self, summaries: Sequence[Summary]) -> None:
        self._dtypes = dict(enumerate(summary["dtype"] for summary in summaries))
        self._codes = np.array([_CODES[dtype] for dtype in self._dtypes.values()])
        self.token_count = sum(x["bytes"] // np.dtype(x["dtype"]).itemsize for x in summaries)

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        dtype, edges = self._edges(shard)
        edges //= np.dtype(dtype).itemsize
        return edges[:-1], np.diff(edges)

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        parts, starts = list[np.ndarray](), np.empty_like(ranges.starts)
        for code, rows in rows_by_value(self._codes[ranges.shards]):
            own, width = ranges.select(rows), np.dtype(_DTYPES[code]).itemsize
            wanted = own.shards, own.starts * width, own.counts * width
            data, places = read_joined(self.files.__getitem__, *wanted)
            tokens, places = np.frombuffer(data, _DTYPES[code]), places // width
            if not _are_ids(tokens):
                each = zip(own.shards, places, places + own.counts)
                file = next(self.files[n] for n, a, b in each if not _are_ids(tokens[a:b]))
                raise SourceError(f"{file.name} has a value that is no token id. Write it again.")
            starts[rows] = places + sum(map(len, parts))
            parts.append(tokens)
        return TokenBuffer(parts[0] if len(parts) == 1 else np.concatenate(parts), starts)

    def decode(self, record: Record) -> dict[str, np.ndarray]:
        tokens = np.frombuffer(record.data, self._dtypes[record.file])
        if not _are_ids(tokens):
            raise ValueError("it has a value that is no token id")
        return {"tokens": tokens.astype(np.int32)}


def _are_ids(tokens: np.ndarray) -> bool:
    return (
        tokens.dtype.kind == "u" or not tokens.size or 0 <= tokens.min() <= tokens.max() < 1 << 31
    )


def parse_index(name: str, data: bytes, token_bytes: int) -> tuple[str, np.ndarray]:
    """The tokens' dtype, and the byte at which each document starts, and the last ends."""
    if not data.startswith(_MAGIC) or len(data) < _HEADER.size:
        raise another_format(name, data[:2048], "the index of a Megatron dataset")
    _, version, code, sequences, entries = _HEADER.unpack_from(data)
    if version != 1 or code not in _DTYPES:
        raise SourceError(
            f"{name} has version {version} and dtype code {code}, but only version 1 "
            "with integer tokens is read."
        )
    if len(data) < _HEADER.size + 12 * sequences + 8 * entries:
        raise SourceError(f"{name} is cut short. Write or copy it again.")
    lengths = np.frombuffer(data, "<i4", sequences, _HEADER.size)
    offsets = np.frombuffer(data, "<i8", sequences, offset_place(sequences, 0))
    firsts = np.frombuffer(data, "<i8", entries, _HEADER.size + 12 * sequences)
    bounds = np.append(0, np.cumsum(lengths, dtype=np.int64) * np.dtype(_DTYPES[code]).itemsize)
    if entries == 1 and not firsts[0]:  # GPT-NeoX merges files without their lists of documents
        firsts = np.arange(sequences + 1)
    is_whole = firsts[:1].tolist() == [0] and firsts[-1] == sequences
    if (
        not is_whole
        or (np.diff(firsts) < 0).any()
        or (lengths < 0).any()
        or (offsets != bounds[:-1]).any()
    ):
        raise SourceError(f"{name} is damaged: its documents do not add up. Write it again.")
    if bounds[-1] != token_bytes:
        raise SourceError(
            f"{name[:-4]}.bin has {token_bytes} bytes, but {name} describes "
            f"{bounds[-1]}. It is cut short, or they are not a pair. Write or copy both again."
        )
    return _DTYPES[code], bounds[firsts]


def offset_place(sequences: Any, number: Any) -> Any:
    """Where in an `.idx` the offset of a sequence lies."""
    return _HEADER.size + 4 * sequences + 8 * number


class IndexWriter:
    """Writes an `.idx` with one sequence for each of `count` documents, some at a time."""

    def __init__(self, file: BinaryIO, dtype: str, count: int) -> None:
        self._file, self._count, self._width = file, count, np.dtype(dtype).itemsize
        self.documents = self.tokens = 0
        file.write(_HEADER.pack(_MAGIC, 1, _CODES[dtype], count, count + 1))
        self._write(offset_place(count, count), np.zeros(1), "<i8")

    def add(self, lengths: np.ndarray) -> None:
        first, count, ends = self.documents, self._count, self.tokens + np.cumsum(lengths)
        self.documents, self.tokens = first + len(lengths), int(ends[-1])
        self._write(_HEADER.size + 4 * first, lengths, "<i4")
        self._write(offset_place(count, first), (ends - lengths) * self._width, "<i8")
        self._write(
            offset_place(count, count + 1 + first), 1 + np.arange(first, self.documents), "<i8"
        )

    def _write(self, place: int, values: np.ndarray, dtype: str) -> None:
        self._file.seek(place)
        self._file.write(values.astype(dtype).data)
