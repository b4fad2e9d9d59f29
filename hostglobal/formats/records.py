"""TFRecord or ArrayRecord files with no metadata beside them."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.errors import BadRecordError, summarise
from hostglobal.examples.containers import Deferred, Examples
from hostglobal.examples.digests import digest_of_examples, sampled_indices
from hostglobal.extras import require_for
from hostglobal.formats import tfrecord
from hostglobal.formats.arrayrecord import ArrayRecordFile
from hostglobal.formats.magic import ARRAY_RECORD
from hostglobal.grouping import rows_by_value
from hostglobal.sources.indexed import IndexedSource, Record
from hostglobal.sources.source import BuiltInSource, extents_of
from hostglobal.sources.spans import Span
from hostglobal.storage.catalog import catalog_of
from hostglobal.storage.files import File, Paths
from hostglobal.storage.listing import find

_DTYPES = {"int64_list": np.int64, "float_list": np.float32}


def records(paths: Paths, *, raw: bool = False) -> BuiltInSource:
    """A source of `tf.train.Example`s as dicts, or with `raw`, of each record's bytes.

    Numbers are arrays of one dimension. Bytes are `bytes`, or a list if there are none or several.
    """
    files = find(paths)
    if files[0].head(len(ARRAY_RECORD)) == ARRAY_RECORD:
        return ArrayRecordSource(files, bool(raw))
    return TFRecordSource(files, bool(raw))


class _Parser:
    def __init__(self, file: File, raw: bool) -> None:
        self._file, self._raw = file, raw
        require_for(file.name, "google_crc32c", extra="tfds")
        if not raw:
            protos = require_for(file.name, "tensorflow_datasets.proto", extra="tfds")
            self._proto = protos.tf_example_pb2

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parser, (self._file, self._raw)

    def __call__(self, data: bytes, file: File, number: int) -> Any:
        if self._raw:
            return data
        try:
            example = self._proto.Example.FromString(data)
            size = example.ByteSize()
            example.DiscardUnknownFields()
            if example.ByteSize() != size:
                raise ValueError("it has fields that an Example has not")
        except Exception as error:
            raise BadRecordError(
                f"record {number} of {file.name} is no tf.train.Example ({summarise(error)}). Pass "
                "raw=True, and parse it in a transform."
            ) from None
        return {key: _value(feature) for key, feature in example.features.feature.items()}


def _value(feature: Any) -> Any:
    if (kind := feature.WhichOneof("kind")) is None:
        return None
    values = getattr(feature, kind).value
    if kind in _DTYPES:
        return np.fromiter(values, _DTYPES[kind], len(values))
    return values[0] if len(values) == 1 else list(values)


class TFRecordSource(IndexedSource):
    def __init__(self, files: Sequence[File], raw: bool) -> None:
        self._parse = _Parser(files[0], raw)
        super().__init__("records", files, raw)

    def scan(self, number: int, stream: BinaryIO, summary: dict[str, Any]) -> Iterator[Span]:
        return (Span(*each) for each in tfrecord.spans(self.files[number], stream))

    def decode(self, record: Record) -> Any:
        file = self.files[record.file]
        return self._parse(tfrecord.unframed(file, record.data, record.number), file, record.number)


class ArrayRecordSource(BuiltInSource):
    def __init__(self, files: Sequence[File], raw: bool) -> None:
        self._parse = _Parser(files[0], raw)
        self.files = files
        self._readers = [ArrayRecordFile(file) for file in files]
        self._summaries = catalog_of("array_record", raw, files, self._scan).summaries
        counts = [summary["count"] for summary in self._summaries]
        self._starts = np.cumsum([0, *counts])
        self.outline = digest_of(counts)
        self.extents = extents_of(files, counts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def sample(self) -> str:
        return digest_of([summary["sample"] for summary in self._summaries])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        return Deferred(self._read, indices)

    def _read(self, indices: np.ndarray) -> Examples:
        examples = Examples([None] * len(indices))
        for file, rows in rows_by_value(self._starts.searchsorted(indices, side="right") - 1):
            for row, example in zip(
                rows.tolist(), self._parsed(file, indices[rows] - self._starts[file])
            ):
                examples[row] = example
        return examples

    def _parsed(self, file: int, numbers: np.ndarray) -> list[Any]:
        found = self._readers[file].read(numbers.tolist()) if len(numbers) else []
        return [self._parse(data, self.files[file], n) for data, n in zip(found, numbers.tolist())]

    def _scan(self, number: int) -> tuple[dict[str, Any], bytes]:
        count = len(self._readers[number])
        sample = digest_of_examples(self._parsed(number, sampled_indices(count, 8)))
        return {"count": count, "sample": sample}, b""
