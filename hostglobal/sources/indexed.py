"""Files of records, read through an index in the cache: by range, or whole if they are compressed.

An index has a row for each record: its start (uint64) and size (uint32), a CRC-32 of the row and
its number (uint32), and the format's note on it, filled with zeros to the file's longest.
"""

import abc
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.errors import SourceError, summarise
from hostglobal.sources.blocks import BLOCK_STEPS_AHEAD, BlockReader
from hostglobal.sources.examples import Deferred, Examples
from hostglobal.sources.fingerprints import digest_of_examples, sampled_indices
from hostglobal.sources.source import BuiltInSource
from hostglobal.storage.catalog import Catalog
from hostglobal.storage.compression import contents
from hostglobal.storage.files import File
from hostglobal.storage.ranges import read_ranges

MOST_RECORD_BYTES = 1 << 28
_ROW = struct.Struct("<QII")
_RECORD_OVERHEAD = 200  # in memory, beyond its bytes


class Span(NamedTuple):
    """Where a record lies in its file's contents."""

    start: int
    size: int
    note: bytes = b""  # must not end in a zero


class Record(NamedTuple):
    file: int
    number: int
    data: bytes
    note: bytes


def too_large(file: File, where: str) -> SourceError:
    return SourceError(
        f"{file.name} has a record of more than 256 MiB, {where}. It is damaged or of another "
        "format; if not, split that record."
    )


class IndexedSource(BuiltInSource):
    """A format says where its records lie, and what they mean."""

    may_be_compressed = True

    def __init__(
        self,
        kind: str,
        files: Sequence[File],
        settings: Any = None,
        companions: Sequence[File] = (),
    ) -> None:
        self.files = files
        self._catalog = Catalog(kind, settings, files, self._index, companions)
        self.summaries = self._catalog.summaries
        counts = [summary["count"] for summary in self.summaries]
        self._starts = np.cumsum([0, *counts])
        if not len(self):
            raise SourceError(
                f"{files[0].name} has no records, and nor has any other of its files."
            )
        self.outline = digest_of(counts)
        if self._catalog.is_remote or any(file.is_remote for file in files):
            self.remote_bytes = sum(file.size for file in files)
        if any(summary["compressed"] for summary in self.summaries):
            self._filled = [number for number, count in enumerate(counts) if count]
            sizes = [
                s["bytes"] + _RECORD_OVERHEAD * s["count"] for s in self.summaries if s["count"]
            ]
            self.blocks = BlockReader([count for count in counts if count], sizes, self._load)
            self.steps_ahead = BLOCK_STEPS_AHEAD

    @abc.abstractmethod
    def scan(self, number: int, stream: BinaryIO, summary: dict[str, Any]) -> Iterable[Span]:
        """The records in a file's contents, in order. It may add JSON-able data to `summary`."""

    @abc.abstractmethod
    def decode(self, record: Record) -> Any:
        """An example, whose arrays are new."""

    def stored(self, record: Record) -> Any:
        """What a record holds, for a fingerprint. No summary is known yet."""
        return self.decode(record)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def sample(self) -> str:
        return digest_of([summary["sample"] for summary in self.summaries])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        return Deferred(self._decode_all, self.records(indices))

    def records(self, indices: np.ndarray) -> list[Record]:
        if self.blocks is not None:
            return self.blocks.items(indices)
        files = self._starts.searchsorted(indices, side="right") - 1
        places = list(zip(files.tolist(), (indices - self._starts[files]).tolist()))
        spans = self._spans(places)
        found = read_ranges([(self.files[f], s.start, s.size) for (f, _), s in zip(places, spans)])
        return [Record(*place, data, span.note) for place, span, data in zip(places, spans, found)]

    def _decode_all(self, records: Sequence[Record]) -> Examples:
        return Examples(self._naming_errors(self.decode, record) for record in records)

    def _naming_errors(self, decode: Any, record: Record) -> Any:
        try:
            return decode(record)
        except SourceError:
            raise
        except Exception as error:
            raise SourceError(
                f"record {record.number} of {self.files[record.file].name} cannot be decoded "
                f"({summarise(error, most=300)}). Write or copy the file again."
            ) from error

    def _spans(self, places: Sequence[tuple[int, int]], *, may_rebuild: bool = True) -> list[Span]:
        """The index's rows for these files and records."""
        try:
            wanted = []
            for file, number in places:
                (entry, start), width = self._catalog.table(file), self.summaries[file]["width"]
                wanted.append((entry, start + number * width, width))
            return [_unpacked(row, number) for row, (_, number) in zip(read_ranges(wanted), places)]
        except SourceError:
            if not may_rebuild:
                raise
        if len(files := {file for file, _ in places}) == 1:
            self._catalog.build(*files)  # the cache has been pruned or damaged
            return self._spans(places, may_rebuild=False)
        by_file = {f: iter(self._spans([p for p in places if p[0] == f])) for f in files}
        return [next(by_file[file]) for file, _ in places]

    def _load(self, block: int) -> tuple[list[Record], int]:
        file = self._filled[block]
        spans = self._spans([(file, number) for number in range(self.summaries[file]["count"])])
        with contents(self.files[file], True) as (stream, _):
            records = list(_read_in_order(stream, file, enumerate(spans)))
            while stream.read(1 << 16):  # its checksum is at its end
                pass
        return records, sum(len(r.data) + len(r.note) + _RECORD_OVERHEAD for r in records)

    def _index(self, number: int) -> tuple[dict[str, Any], bytes]:
        file, summary, spans = self.files[number], dict[str, Any](), []
        with contents(file, self.may_be_compressed) as (stream, compressed):
            for span in self.scan(number, stream, summary):
                if span.size > MOST_RECORD_BYTES:
                    raise too_large(file, f"at byte {span.start}")
                spans.append(span)
            picked = [(i, spans[i]) for i in sampled_indices(len(spans), 8).tolist()]
            if compressed:
                sampled = list(_read_in_order(stream, number, picked))
            else:
                found = file.read([s.start for _, s in picked], [s.size for _, s in picked])
                sampled = [Record(number, i, data, s.note) for (i, s), data in zip(picked, found)]
        longest = max((len(span.note) for span in spans), default=0)
        summary |= {
            "count": len(spans),
            "bytes": sum(span.size + len(span.note) for span in spans),
            "compressed": compressed,
            "width": _ROW.size + longest,
            "sample": digest_of_examples(
                self._naming_errors(self.stored, each) for each in sampled
            ),
        }
        return summary, b"".join(_packed(span, i, longest) for i, span in enumerate(spans))


def _read_in_order(
    stream: BinaryIO, file: int, spans: Iterable[tuple[int, Span]]
) -> Iterator[Record]:
    for number, span in spans:
        stream.seek(span.start)
        yield Record(file, number, stream.read(span.size), span.note)


def _crc(span: Span, number: int) -> int:
    return zlib.crc32(span.note, zlib.crc32(_ROW.pack(span.start, span.size, number & 0xFFFFFFFF)))


def _packed(span: Span, number: int, longest: int) -> bytes:
    return _ROW.pack(span.start, span.size, _crc(span, number)) + span.note.ljust(longest, b"\0")


def _unpacked(row: bytes, number: int) -> Span:
    if len(row) >= _ROW.size:
        start, size, crc = _ROW.unpack_from(row)
        if _crc(span := Span(start, size, row[_ROW.size :].rstrip(b"\0")), number) == crc:
            return span
    raise SourceError("an index in the cache is damaged, and stays so. Empty HOSTGLOBAL_CACHE.")
