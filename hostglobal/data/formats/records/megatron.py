"""`documents`: Megatron's pairs of files, with tokens in a `.bin` and their index in an `.idx`.

A document is one or more consecutive *sequences*. An `.idx` has a header, and then three tables:

- each sequence's length in tokens (int32);
- each sequence's offset in the `.bin`, in bytes (int64);
- the sequence with which each document starts, and at last the number of sequences (int64).

Our own cache keeps tokens in the same format, so text/ reads and writes its indexes by the second
half of this module.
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

# The magic, the version, the code of the dtype, the sequences, and the rows of the third table.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def documents(paths: Paths) -> Dataset:
    """A source of `{"tokens": int32[n]}`, from Megatron's `.idx` and `.bin` files.

    Args:
      paths: Each pair by either file or by their prefix, a folder, a glob, or a list of those.

    Raises:
      SourceError: A file is missing or damaged, or two files are not a pair.
    """
    bins = _files_by_prefix(paths, ".bin")
    indexes = _files_by_prefix(paths, ".idx")
    unpaired = sorted(bins.keys() ^ indexes.keys())
    if unpaired:
        prefix = unpaired[0]
        missing = f"{prefix}.idx" if prefix in bins else f"{prefix}.bin"
        raise SourceError(
            f"{missing} is missing, but the other file of its pair is there. Copy both."
        )

    format = MegatronFormat(list(bins.values()), [indexes[prefix] for prefix in bins])
    return RecordDataset(format)


def _files_by_prefix(paths: Paths, suffix: str) -> dict[str, File]:
    """Finds one file of each pair that `paths` name: the one with this suffix."""
    # A list may name a pair by both of its files.
    distinct_paths = list(dict.fromkeys(_with_suffix(path, suffix) for path in each_of(paths)))

    # A glob that was given alone stays so, to be checked for several splits.
    is_alone = isinstance(paths, str | os.PathLike)
    files = find(distinct_paths[0] if is_alone else distinct_paths, f"{re.escape(suffix)}$")
    return {file.name.removesuffix(suffix): file for file in files}


def _with_suffix(path: str, suffix: str) -> str:
    """The path of one file of a pair, given either's or their prefix. A folder stays as it is."""
    is_prefix = os.path.exists(f"{path}.idx")  # even if a folder has that name too
    if path.endswith("/") or (os.path.isdir(path) and not is_prefix):
        return path
    return re.sub(r"\.(bin|idx)$", "", path) + suffix


class MegatronFormat(RecordFormat):
    """A record is a document in a `.bin`. The format is also its dataset's `StoredTokens`."""

    name = "documents"
    describes_itself = True
    may_be_compressed = False
    has_loss_mask = False

    def __init__(self, bins: Sequence[File], indexes: Sequence[File]) -> None:
        super().__init__(bins)
        self.companions = indexes
        self._dtypes: dict[int, str] = {}  # by the file's number

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Spans:
        dtype, edges = self._read_index(number)
        summary["dtype"] = dtype
        self._dtypes[number] = dtype  # its sample is decoded before `settle` is called
        return Spans(edges[:-1], np.diff(edges), notes={})

    def settle(self, summaries: Sequence[Summary]) -> None:
        dtypes = [summary["dtype"] for summary in summaries]
        self._dtypes = dict(enumerate(dtypes))
        self._dtype_codes = np.array([_CODES[dtype] for dtype in dtypes])
        self.token_count = sum(
            summary["bytes"] // np.dtype(summary["dtype"]).itemsize for summary in summaries
        )

    def decode(self, record: Record) -> dict[str, np.ndarray]:
        tokens = np.frombuffer(record.data, self._dtypes[record.file])
        if not _are_ids(tokens):
            raise ValueError("it has a value that is no token id")
        return {"tokens": tokens.astype(np.int32)}

    @property
    def tokens(self) -> StoredTokens:
        return self

    def documents(self, shard: int) -> tuple[np.ndarray, np.ndarray]:
        dtype, edges = self._read_index(shard)
        edges //= np.dtype(dtype).itemsize
        return edges[:-1], np.diff(edges)

    def read(self, ranges: TokenRanges, column: str = "tokens") -> TokenBuffer:
        # The files of each dtype give one buffer, and those are laid end to end.
        buffers: list[np.ndarray] = []
        starts = np.empty_like(ranges.starts)
        for code, rows in rows_by_value(self._dtype_codes[ranges.shards]):
            buffer = self._read_one_dtype(ranges.select(rows), np.dtype(_DTYPES[code]))
            starts[rows] = buffer.starts + sum(map(len, buffers))
            buffers.append(buffer.values)
        return TokenBuffer(buffers[0] if len(buffers) == 1 else np.concatenate(buffers), starts)

    def _read_one_dtype(self, ranges: TokenRanges, dtype: np.dtype) -> TokenBuffer:
        width = dtype.itemsize
        data, byte_starts = read_joined(
            self.files.__getitem__, ranges.shards, ranges.starts * width, ranges.counts * width
        )
        tokens = np.frombuffer(data, dtype)
        starts = byte_starts // width

        # Only if something is wrong is each range looked at alone, to find its file.
        if not _are_ids(tokens):
            for shard, start, count in zip(ranges.shards, starts, ranges.counts):
                if not _are_ids(tokens[start : start + count]):
                    raise SourceError(
                        f"{self.files[shard].name} has a value that is no token id. Write it again."
                    )
        return TokenBuffer(tokens, starts)

    def _read_index(self, number: int) -> tuple[str, np.ndarray]:
        index = self.companions[number]
        return parse_index(index.name, index.head(index.size), self.files[number].size)


def _are_ids(tokens: np.ndarray) -> bool:
    """Whether none is negative, or too large for int32. The unsigned dtypes are all narrower."""
    if tokens.dtype.kind == "u" or not tokens.size:
        return True
    return bool(tokens.min() >= 0 and tokens.max() < 1 << 31)


# The `.idx` itself.


def parse_index(name: str, data: bytes, token_bytes: int) -> tuple[str, np.ndarray]:
    """Checks an `.idx`, and gives the tokens' dtype and the *edges* of the documents.

    The edges are the byte at which each document starts, and then the one at which the last ends.

    Args:
      name: What errors call it.
      data: All of its bytes.
      token_bytes: The size of its `.bin`.
    """
    if not data.startswith(_MAGIC) or len(data) < _HEADER.size:
        raise another_format(name, data[:2048], "the index of a Megatron dataset")
    _, version, code, sequences, edge_count = _HEADER.unpack_from(data)
    if version != _VERSION or code not in _DTYPES:
        raise SourceError(
            f"{name} has version {version} and dtype code {code}, but only version 1 "
            "with integer tokens is read."
        )
    if len(data) < _document_place(sequences, edge_count):
        raise SourceError(f"{name} is cut short. Write or copy it again.")

    dtype = _DTYPES[code]
    lengths = np.frombuffer(data, "<i4", sequences, _length_place(0))
    offsets = np.frombuffer(data, "<i8", sequences, offset_place(sequences, 0))
    first_sequences = np.frombuffer(data, "<i8", edge_count, _document_place(sequences, 0))
    if edge_count == 1 and first_sequences[0] == 0:
        # GPT-NeoX merges files without their lists of documents, so each sequence is one.
        first_sequences = np.arange(sequences + 1)

    # Sequences must lie end to end, and documents must cover them in order.
    sequence_edges = np.append(0, np.cumsum(lengths, dtype=np.int64) * np.dtype(dtype).itemsize)
    are_end_to_end = (lengths >= 0).all() and (offsets == sequence_edges[:-1]).all()
    are_covered = edge_count > 0 and first_sequences[0] == 0 and first_sequences[-1] == sequences
    are_in_order = (np.diff(first_sequences) >= 0).all()
    if not (are_end_to_end and are_covered and are_in_order):
        raise SourceError(f"{name} is damaged: its documents do not add up. Write it again.")
    if sequence_edges[-1] != token_bytes:
        raise SourceError(
            f"{name[:-4]}.bin has {token_bytes} bytes, but {name} describes {sequence_edges[-1]}. "
            "It is cut short, or they are not a pair. Write or copy both again."
        )
    return dtype, sequence_edges[first_sequences]


def _length_place(number: int) -> int:
    """Where in an `.idx` the length of a sequence lies."""
    return _HEADER.size + 4 * number


def offset_place(sequences: Any, number: Any) -> Any:
    """Where the offset of a sequence lies, in an `.idx` of so many. Either may be an array."""
    return _HEADER.size + 4 * sequences + 8 * number


def _document_place(sequences: int, number: int) -> int:
    """Where the number of a document's first sequence lies, in an `.idx` of so many sequences."""
    return _HEADER.size + 12 * sequences + 8 * number


class IndexWriter:
    """Writes an `.idx` with one sequence for each of `count` documents, some at a time.

    The count fixes where each table starts, so nothing is held in memory until the end.

    Attributes:
      documents: How many have been added so far.
      tokens: How many tokens those have.
    """

    def __init__(self, file: BinaryIO, dtype: str, count: int) -> None:
        self._file = file
        self._count = count
        self._token_bytes = np.dtype(dtype).itemsize
        self.documents = 0
        self.tokens = 0
        file.write(_HEADER.pack(_MAGIC, _VERSION, _CODES[dtype], count, count + 1))
        self._write(_document_place(count, 0), np.zeros(1), "<i8")

    def add(self, lengths: np.ndarray) -> None:
        """Adds the next documents, given the number of tokens in each."""
        first = self.documents
        token_stops = self.tokens + np.cumsum(lengths)
        offsets = (token_stops - lengths) * self._token_bytes
        next_sequences = first + 1 + np.arange(len(lengths))

        self._write(_length_place(first), lengths, "<i4")
        self._write(offset_place(self._count, first), offsets, "<i8")
        self._write(_document_place(self._count, first + 1), next_sequences, "<i8")
        self.documents += len(lengths)
        self.tokens = int(token_stops[-1])

    def _write(self, place: int, values: np.ndarray, dtype: str) -> None:
        self._file.seek(place)
        self._file.write(values.astype(dtype).data)
