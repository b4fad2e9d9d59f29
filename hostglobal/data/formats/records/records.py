"""`records`: TFRecord or ArrayRecord files with no metadata beside them.

The two containers are read in tfrecord.py and arrayrecord.py. This module tells them apart, and
parses what they hold, which is usually a `tf.train.Example` in each record.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import BadRecordError, summarise
from hostglobal.base.extras import require_for
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.dataset import Dataset, Storage
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.recognise import ARRAY_RECORD
from hostglobal.data.formats.records.arrayrecord import ArrayRecordFile
from hostglobal.data.formats.records.by_record import Record, RecordDataset
from hostglobal.data.formats.records.tfrecord import TFRecordFormat
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root
from hostglobal.io.cache.builder import build, keys_of
from hostglobal.io.cache.entries import Contents, Job, Kind, Recipe
from hostglobal.io.storage.files import File, Paths
from hostglobal.io.storage.listing import find

_DTYPES = {"int64_list": np.int64, "float_list": np.float32}
_SAMPLED_RECORDS = 8  # of each file, for the content digest

# A shard's number often follows the suffix, as in `train.tfrecord-00001-of-00008`. Other tools keep
# their own indexes beside the files, under the same names with one more suffix.
_NAMES = r"\.(tfrecords?|tfrec|array_?record)[^/]*(?<!\.json)(?<!\.idx)(?<!\.index)$"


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
    require_for(files[0].name, "google_crc32c", extra="tfds")  # so that a missing extra shows early
    if files[0].head(len(ARRAY_RECORD)) == ARRAY_RECORD:
        return ArrayRecordDataset(files, bool(raw))
    return RecordDataset(TFRecordFormat(files) if raw else _TFRecordExamples(files))


def files_of(paths: Paths) -> list[File]:
    return find(paths, _NAMES)


class _ExampleParser:
    """Parses `tf.train.Example`s, by TFDS's copy of that message, which needs no TensorFlow.

    `first_file` is the one that the error names if TFDS is not installed.
    """

    def __init__(self, first_file: File) -> None:
        self._first_file = first_file
        protos = require_for(first_file.name, "tensorflow_datasets.proto", extra="tfds")
        self._message = protos.tf_example_pb2.Example

    def __reduce__(self) -> tuple[Any, ...]:
        return _ExampleParser, (self._first_file,)  # a worker imports the message for itself

    def parse(self, data: bytes, file: File, number: int) -> dict[str, Any]:
        try:
            example = self._message.FromString(data)

            # Another message, such as a SequenceExample, parses too, but would lose fields.
            size = example.ByteSize()
            example.DiscardUnknownFields()
            if example.ByteSize() != size:
                raise ValueError("it has fields that an Example has not")
        except Exception as error:
            raise BadRecordError(
                f"record {number} of {file.name} is no tf.train.Example ({summarise(error)}). Pass "
                "raw=True, and parse it in a transform."
            ) from None
        return {key: _value_of(feature) for key, feature in example.features.feature.items()}


def _value_of(feature: Any) -> Any:
    """What a `tf.train.Feature` holds: a list of integers, of floats or of bytes; or nothing."""
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None
    values = getattr(feature, kind).value
    if kind in _DTYPES:
        return np.fromiter(values, _DTYPES[kind], len(values))
    return values[0] if len(values) == 1 else list(values)


class _TFRecordExamples(TFRecordFormat):
    """TFRecord files whose records are parsed."""

    options = False  # not raw
    has_columns = True

    def __init__(self, files: Sequence[File]) -> None:
        super().__init__(files)
        self._parser = _ExampleParser(files[0])

    def decode(self, record: Record) -> dict[str, Any]:
        return self._parser.parse(super().decode(record), self.files[record.file], record.number)


class ArrayRecordDataset(Root):
    """ArrayRecord files. The cache has each one's count and sample, so a warm start opens none."""

    def __init__(self, files: Sequence[File], raw: bool) -> None:
        self._parser = None if raw else _ExampleParser(files[0])
        self._readers = [ArrayRecordFile(file) for file in files]
        recipe = Recipe(Kind("array_record"), keys_of(files, raw), make=self._summarise_file)
        self._summaries = build(recipe).summaries
        counts = [summary["count"] for summary in self._summaries]
        extents = [
            Extent(count, file.name, Key(file.stamp, options=raw, has_columns=not raw))
            for file, count in zip(files, counts)
        ]
        super().__init__(extents, storage=Storage(files))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        return Deferred(self._read, indices)  # so that threads and workers share the reading too

    @property
    def identity(self) -> Identity:
        return Identity(self._metadata_digest, lambda: self._content_digest)

    @functools.cached_property
    def _metadata_digest(self) -> str:
        return digest_of(self.counts)

    @functools.cached_property
    def _content_digest(self) -> str:
        return digest_of([summary["sample"] for summary in self._summaries])

    def _read(self, indices: np.ndarray) -> Examples:
        examples = Examples([None] * len(indices))
        file_numbers, record_numbers = self.locate(indices)
        for file_number, rows in rows_by_value(file_numbers):
            in_file = self._examples_in(self._readers[file_number], record_numbers[rows].tolist())
            for row, example in zip(rows.tolist(), in_file):
                examples[row] = example
        return examples

    def _examples_in(self, reader: ArrayRecordFile, numbers: list[int]) -> list[Any]:
        records = reader.read(numbers) if numbers else []
        if self._parser is None:
            return records
        parse = self._parser.parse
        return [parse(data, reader.file, number) for data, number in zip(records, numbers)]

    def _summarise_file(self, number: int, _: Job) -> Contents:
        reader = self._readers[number]
        count = len(reader)
        sample = self._examples_in(reader, sampled_indices(count, _SAMPLED_RECORDS).tolist())
        return {"count": count, "sample": digest_of_examples(sample)}, b""
