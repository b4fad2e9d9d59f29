"""Megatron's pairs of files: tokens in a `.bin`, and where each document lies in an `.idx`.

An `.idx` has a header, then each sequence's length (int32) and byte offset (int64), then the
sequence at which each document starts (int64), and at last their number.
"""

import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from hostglobal.errors import SourceError
from hostglobal.sources.formats.magic import another_format
from hostglobal.sources.indexed import IndexedSource, Record, Span
from hostglobal.sources.source import BuiltInSource
from hostglobal.storage.files import File, Paths
from hostglobal.storage.listing import each_of, find

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def documents(paths: Paths) -> BuiltInSource:
    """A source of `{"tokens": int32[n]}`. Name each pair by either file, or by their prefix."""
    prefixes = list(dict.fromkeys(re.sub(r"\.(bin|idx)$", "", path) for path in each_of(paths)))
    bins, indexes = (
        {f.name[:-4]: f for f in find([p + x for p in prefixes])} for x in (".bin", ".idx")
    )
    for name in bins.keys() ^ indexes.keys():
        raise SourceError(
            f"{name}.{'idx' if name in bins else 'bin'} is missing, but its twin is there."
        )
    return DocumentSource(list(bins.values()), [indexes[name] for name in bins])


class DocumentSource(IndexedSource):
    may_be_compressed = False

    def __init__(self, bins: Sequence[File], indexes: Sequence[File]) -> None:
        self._indexes = indexes
        self._dtypes: dict[int, str] = {}
        super().__init__("documents", bins, companions=indexes)
        self._dtypes = dict(enumerate(summary["dtype"] for summary in self.summaries))

    def scan(self, number: int, stream: BinaryIO, summary: dict[str, Any]) -> Iterator[Span]:
        index, tokens = self._indexes[number], self.files[number]
        (data,) = index.read([0], [index.size])
        if not data.startswith(_MAGIC) or len(data) < _HEADER.size:
            raise another_format(index, data[:2048], "the index of a Megatron dataset")
        _, version, code, sequences, entries = _HEADER.unpack_from(data)
        if version != 1 or code not in _DTYPES:
            raise SourceError(
                f"{index.name} has version {version} and dtype code {code}, but only version 1 "
                "with integer tokens is read."
            )
        if len(data) < _HEADER.size + 12 * sequences + 8 * entries:
            raise SourceError(f"{index.name} is cut short. Write or copy it again.")
        summary["dtype"] = self._dtypes[number] = _DTYPES[code]
        lengths = np.frombuffer(data, "<i4", sequences, _HEADER.size)
        offsets = np.frombuffer(data, "<i8", sequences, _HEADER.size + 4 * sequences)
        firsts = np.frombuffer(data, "<i8", entries, _HEADER.size + 12 * sequences)
        bounds = np.append(0, np.cumsum(lengths, dtype=np.int64) * np.dtype(_DTYPES[code]).itemsize)
        is_whole = firsts[:1].tolist() == [0] and firsts[-1] == sequences
        if (
            not is_whole
            or (np.diff(firsts) < 0).any()
            or (lengths < 0).any()
            or (offsets != bounds[:-1]).any()
        ):
            raise SourceError(
                f"{index.name} is damaged: its documents do not add up. Write it again."
            )
        if bounds[-1] != tokens.size:
            raise SourceError(
                f"{tokens.name} has {tokens.size} bytes, but {index.name} describes {bounds[-1]}. "
                "It is cut short, or they are not a pair."
            )
        edges = bounds[firsts].tolist()
        return (Span(start, stop - start) for start, stop in itertools.pairwise(edges))

    def decode(self, record: Record) -> dict[str, np.ndarray]:
        tokens = np.frombuffer(record.data, self._dtypes[record.file])
        if (
            tokens.size
            and tokens.dtype.kind == "i"
            and not 0 <= tokens.min() <= tokens.max() < 1 << 31
        ):
            raise ValueError("it has a value that is no token id")
        return {"tokens": tokens.astype(np.int32)}
