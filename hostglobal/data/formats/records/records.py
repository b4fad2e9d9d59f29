"""TFRecord or ArrayRecord files with no metadata beside them."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import BadRecordError, summarise
from hostglobal.base.extras import require_for
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import (
    Dataset,
    Storage,
)
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.recognise import ARRAY_RECORD
from hostglobal.data.formats.records import tfrecord
from hostglobal.data.formats.records.arrayrecord import ArrayRecordFile
from hostglobal.data.formats.records.by_record import Record, RecordDataset, RecordFormat
from hostglobal.data.identity import Identity
from hostglobal.data.root import Root, extents_of
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe, Summary
from hostglobal.io.cache.index import Span
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import find

_DTYPES = {"int64_list": np.int64, "float_list": np.float32}


def records(paths: Paths, *, raw: bool = False) -> Dataset:
    """A source of `tf.train.Example`s as dicts, or with `raw`, of each record's bytes.

    Numbers are arrays of one dimension. Bytes are `bytes`, or a list if there are none or several.

    Args:
      paths: A file, a folder, a glob, or a list of those; local, or URLs.
      raw: Gives each record's bytes.

    Raises:
      SourceError: A file is missing, damaged or of another format.
    """
    files = files_of(paths)
    if files[0].head(len(ARRAY_RECORD)) == ARRAY_RECORD:
        return ArrayRecordDataset(files, bool(raw))
    return RecordDataset(TFRecordFormat(files, bool(raw)))


def files_of(paths: Paths) -> list[File]:
    return find(paths, r"\.(tfrecords?|tfrec|array_?record)[^/]*(?<!\.json)(?<!\.idx)(?<!\.index)$")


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


class TFRecordFormat(RecordFormat):
    name = "records"

    def __init__(self, files: Sequence[File], raw: bool) -> None:
        super().__init__(files)
        self._parse, self.options = _Parser(files[0], raw), raw

    def scan(self, number: int, stream: BinaryIO, summary: Summary) -> Iterator[Span]:
        return (Span(*each) for each in tfrecord.spans(self.files[number], stream))

    def decode(self, record: Record) -> Any:
        file = self.files[record.file]
        return self._parse(tfrecord.unframed(file, record.data, record.number), file, record.number)


class ArrayRecordDataset(Root):
    def __init__(self, files: Sequence[File], raw: bool) -> None:
        self._parse = _Parser(files[0], raw)
        self._opened = [ArrayRecordFile(file) for file in files]
        recipe = Recipe(Kind("array_record"), keys_of(files, raw), self._scan)
        self._summaries = build(recipe).summaries
        counts = [summary["count"] for summary in self._summaries]
        super().__init__(extents_of(files, counts, options=raw), storage=Storage(files))

    @property
    def identity(self) -> Identity:
        digest = digest_of([each["count"] for each in self._summaries])
        return Identity(digest, lambda: digest_of([each["sample"] for each in self._summaries]))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        return Deferred(self._read, indices)

    def _read(self, indices: np.ndarray) -> Examples:
        examples = Examples([None] * len(indices))
        files, numbers = self.locate(indices)
        for file, rows in rows_by_value(files):
            for row, example in zip(rows.tolist(), self._parsed(file, numbers[rows])):
                examples[row] = example
        return examples

    def _parsed(self, file: int, numbers: np.ndarray) -> list[Any]:
        opened = self._opened[file]
        found = opened.read(numbers.tolist()) if len(numbers) else []
        return [self._parse(data, opened.file, n) for data, n in zip(found, numbers.tolist())]

    def _scan(self, number: int, _: Job) -> Contents:
        count = len(self._opened[number])
        sample = digest_of_examples(self._parsed(number, sampled_indices(count, 8)))
        return {"count": count, "sample": sample}, b""
