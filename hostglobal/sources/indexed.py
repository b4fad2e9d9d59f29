"""Files of records, read through an index in the cache: by range, or whole if compressed."""

import abc
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.errors import BadRecordError, SourceError, summarise
from hostglobal.examples.containers import Deferred, Examples
from hostglobal.examples.digests import digest_of_examples, sampled_indices
from hostglobal.sources.blocks import BLOCK_STEPS_AHEAD, BlockReader
from hostglobal.sources.source import BuiltInSource, extents_of
from hostglobal.sources.spans import Span, Spans, unpacked
from hostglobal.storage.catalog import catalog_of
from hostglobal.storage.compression import contents
from hostglobal.storage.files import File
from hostglobal.storage.ranges import read_ranges

MOST_RECORD_BYTES = 1 << 28
_SPANS_AT_ONCE = 1 << 14
RECORD_OVERHEAD = 200  # in memory, beyond its bytes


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
        self._catalog = catalog_of(kind, settings, files, self._index, companions)
        self.summaries = self._catalog.summaries
        counts = [summary["count"] for summary in self.summaries]
        self.extents = extents_of(files, counts)
        if companions:
            pairs = zip(self.extents, companions)
            self.extents = [each._replace(key=[each.key, other.stamp]) for each, other in pairs]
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
                s["bytes"] + RECORD_OVERHEAD * s["count"] for s in self.summaries if s["count"]
            ]
            self.blocks = BlockReader([count for count in counts if count], sizes, self._load)
            self.steps_ahead = BLOCK_STEPS_AHEAD

    @abc.abstractmethod
    def scan(
        self, number: int, stream: BinaryIO, summary: dict[str, Any]
    ) -> Iterable[Span] | Spans:
        """The records in a file's contents, in order. It may add JSON-able data to `summary`."""

    @abc.abstractmethod
    def decode(self, record: Record) -> Any:
        """An example, whose arrays are new."""

    def stored(self, record: Record) -> Any:
        """What a record holds, for a fingerprint. No summary is known yet."""
        return self.decode(record)

    def __len__(self) -> int:
        return int(self.extent_starts[-1])

    def sample(self) -> str:
        return digest_of([summary["sample"] for summary in self.summaries])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        return Deferred(self._decode_all, self.records(indices))

    def records(self, indices: np.ndarray) -> list[Record]:
        if self.blocks is not None:
            return self.blocks.items(indices)
        places = self.places(indices)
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
            raise BadRecordError(
                f"record {record.number} of {self.files[record.file].name} cannot be decoded "
                f"({summarise(error, most=300)}). Write or copy the file again."
            ) from error

    def _spans(self, places: Sequence[tuple[int, int]]) -> list[Span]:
        """The index's rows for these files and records."""

        def read(rows: np.ndarray) -> list[Span]:
            wanted, own = [], [places[row] for row in rows.tolist()]
            for file, number in own:
                (entry, start), width = self._catalog.table(file), self.summaries[file]["width"]
                wanted.append((entry, start + number * width, width))
            return [unpacked(row, number) for row, (_, number) in zip(read_ranges(wanted), own)]

        return self._catalog.mending(read, [file for file, _ in places])

    def _all_spans(self, file: int) -> Iterator[tuple[int, Span]]:
        count, width = self.summaries[file]["count"], self.summaries[file]["width"]

        def read(first: int, _: object) -> list[tuple[int, Span]]:
            entry, start = self._catalog.table(file)
            rows = min(_SPANS_AT_ONCE, count - first)
            (data,) = entry.read([start + first * width], [rows * width])
            return [
                (first + i, unpacked(data[i * width : (i + 1) * width], first + i))
                for i in range(rows)
            ]

        for first in range(0, count, _SPANS_AT_ONCE):
            yield from self._catalog.mending(functools.partial(read, first), [file])

    def _all_records(self, file: int, *, is_kept: bool) -> Iterator[Record]:
        with contents(self.files[file], self.may_be_compressed, is_kept=is_kept) as (stream, _):
            yield from _read_in_order(stream, file, self._all_spans(file))
            while stream.read(1 << 16):  # a checksum is at the end
                pass

    def in_order(self, extent: int, columns: Sequence[str]) -> Iterator[Any]:
        for record in self._all_records(extent, is_kept=False):
            yield self._naming_errors(self.decode, record)

    def _load(self, block: int) -> tuple[list[Record], int]:
        records = list(self._all_records(self._filled[block], is_kept=True))
        return records, sum(len(r.data) + len(r.note) + RECORD_OVERHEAD for r in records)

    def _index(self, number: int) -> tuple[dict[str, Any], bytes]:
        file, summary = self.files[number], dict[str, Any]()
        with contents(file, self.may_be_compressed) as (stream, compressed):
            found = self.scan(number, stream, summary)
            spans = found if isinstance(found, Spans) else Spans.of(_bounded(found))
            for start in spans.starts[spans.sizes > MOST_RECORD_BYTES][:1]:
                raise too_large(file, f"at byte {start}")
            picked = [(i, spans.at(i)) for i in sampled_indices(len(spans.starts), 8).tolist()]
            if compressed:
                sampled = list(_read_in_order(stream, number, picked))
            else:
                read = file.read([s.start for _, s in picked], [s.size for _, s in picked])
                sampled = [Record(number, i, data, s.note) for (i, s), data in zip(picked, read)]
        table = spans.packed()
        summary |= {
            "count": len(table),
            "bytes": int(spans.sizes.sum()) + sum(map(len, spans.notes.values())),
            "compressed": compressed,
            "width": table.shape[1],
            "sample": digest_of_examples(
                self._naming_errors(self.stored, each) for each in sampled
            ),
        }
        return summary, table.tobytes()


def _bounded(spans: Iterable[Span]) -> Iterator[Span]:
    """Up to the first that is too large, which is then refused with no more reading."""
    for span in spans:
        yield span
        if span.size > MOST_RECORD_BYTES:
            return


def _read_in_order(
    stream: BinaryIO, file: int, spans: Iterable[tuple[int, Span]]
) -> Iterator[Record]:
    for number, span in spans:
        stream.seek(span.start)
        yield Record(file, number, stream.read(span.size), span.note)
