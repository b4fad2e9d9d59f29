"""A prepared TFDS dataset, in ArrayRecord or TFRecord files, read without TensorFlow."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import BadRecordError, SourceError, summarise
from hostglobal.base.extras import require
from hostglobal.base.grouping import rows_by_value
from hostglobal.base.progress import progress_bar
from hostglobal.base.settings import is_url
from hostglobal.data.dataset import (
    Dataset,
    Storage,
)
from hostglobal.data.examples.containers import Columns, Deferred, Examples
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.records import tfrecord
from hostglobal.data.formats.records.arrayrecord import ArrayRecordFile
from hostglobal.data.formats.records.by_record import Record, RecordDataset
from hostglobal.data.formats.records.records import TFRecordFormat
from hostglobal.data.formats.records.tfds_features import Decoder
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root
from hostglobal.io.cache import preparation
from hostglobal.io.cache.replacements import restamp
from hostglobal.io.storage.files import File, MissingError, PathLike
from hostglobal.io.storage.listing import below, shown
from hostglobal.io.storage.ranges import read_ranges

_METADATA = "dataset_info.json"
Decoded = TypeVar("Decoded")
Folder = Mapping[str, Callable[[], File]]


def tfds(path: PathLike, *, split: str, data_dir: PathLike | None = None) -> Dataset:
    """A split of a dataset that TFDS has prepared. Nothing is ever downloaded from elsewhere.

    Args:
      path: The folder that has `dataset_info.json`; or, with `data_dir`, a name such as `"mnist"`
        or `"c4/en:3.1.0"`. With no version, the newest that is prepared is taken.
      split: Anything that TFDS takes, such as `"train[:90%]"` or `"train+test"`.
      data_dir: TFDS's root folder.

    Raises:
      SourceError: The dataset or the split is not there, or a file is missing.
    """
    if data_dir is not None:
        path = os.path.join(data_dir, *os.fspath(path).split(":"))
    return TfdsDataset(*_prepared_version(os.fspath(path)), split)


def _prepared_version(path: str) -> tuple[str, Folder]:
    name = shown(path).rstrip("/")
    try:
        found = below(path, deep=not os.path.exists(f"{name}/{_METADATA}"))
    except MissingError:
        found = {}
    if _METADATA in found:
        return name, found
    places = [each.split("/")[:-1] for each in found if each.endswith(f"/{_METADATA}")]
    if versions := [p[0] for p in places if len(p) == 1 and re.fullmatch(r"\d+\.\d+\.\d+", p[0])]:
        newest = max(versions, key=lambda version: [int(n) for n in version.split(".")]) + "/"
        inside = {n.removeprefix(newest): f for n, f in found.items() if n.startswith(newest)}
        return f"{name}/{newest[:-1]}", inside
    if configs := sorted({place[0] for place in places if len(place) == 2}):
        raise SourceError(f"{name} has several levels below it. Add one of {configs} to the path.")
    raise SourceError(
        f"{name} is not a prepared TFDS dataset: it has no {_METADATA}. Prepare it once with "
        'tfds.builder(NAME, data_dir=DIR, file_format="array_record").download_and_prepare(), '
        "which for some datasets needs `pip install tensorflow`; then pass NAME with data_dir=DIR."
    )


def _info_of(name: str, folder: Folder) -> Any:
    library = require("tensorflow_datasets", extra="tfds")
    with tempfile.TemporaryDirectory() as scratch:
        if is_url(name):  # TFDS would open it with clients of its own
            files = {
                n: f() for n, f in folder.items() if n.endswith((".json", ".txt")) and "/" not in n
            }
            for each, data in zip(files, read_ranges([(f, 0, f.size) for f in files.values()])):
                Path(scratch, each).write_bytes(data)
        try:
            return library.builder_from_directory(scratch if is_url(name) else name).info
        except ImportError:
            raise
        except Exception as error:
            raise SourceError(
                f"the metadata in {name} cannot be read ({summarise(error)}). Copy or prepare "
                "the dataset again."
            ) from error


def _shards(name: str, folder: Folder, info: Any, pieces: Sequence[Any]) -> tuple[str, list[File]]:
    """The first format, of those that the metadata lists, that is there and can be read."""
    main = info.file_format.value if info.file_format else "tfrecord"
    listed = [main, *(each.value for each in info.alternative_file_formats)]
    readable = ("tfrecord",) if is_url(name) else ("array_record", "tfrecord")
    choices = {
        kind: [Path(p.filename).name.replace(f".{main}", f".{kind}") for p in pieces]
        for kind in listed
        if kind in readable
    }
    if not choices and "array_record" in listed:
        raise SourceError(
            f"{name} is stored as ArrayRecord, whose reader takes only local or mounted files. "
            'Mount the bucket, or prepare it with file_format="tfrecord".'
        )
    if not choices:
        raise SourceError(
            f'{name} is stored as {main}. Prepare it with file_format="array_record".'
        )
    kind = max(choices, key=lambda kind: all(each in folder for each in choices[kind]))
    for each in choices[kind]:
        if each not in folder:
            raise MissingError(f"{name}/{each} is missing. Check the path, on every host.")
    opened = {each: folder[each]() for each in choices[kind]}
    return kind, [opened[each] for each in choices[kind]]


class TfdsDataset(Root):
    """A split is made of *pieces*, each some consecutive records of a file."""

    def __init__(self, name: str, folder: Folder, split: str) -> None:
        self._name = name
        info = _info_of(name, folder)
        try:
            self._pieces = list(info.splits[split].file_instructions)
        except (KeyError, ValueError, AssertionError) as error:
            raise SourceError(
                f"{name} has no split {split!r}; it has {sorted(info.splits)}. TFDS says: {error}"
            ) from None
        self._skips = np.array([piece.skip for piece in self._pieces], np.int64)
        if not any(piece.take for piece in self._pieces):
            raise SourceError(
                f"split {split!r} of {name} has no examples, and a loader needs at least one."
            )
        self._kind, self._files = _shards(name, folder, info, self._pieces)
        restamp(self._files)
        self._opened: dict[int, ArrayRecordFile | tfrecord.TFRecordFile] = {}
        self._decode = Decoder(info.features)
        spans = [[_shard_name(piece.filename), piece.skip, piece.take] for piece in self._pieces]
        self._digest = digest_of([info.full_name, spans])
        self._remote = (
            RecordDataset(TFRecordFormat(self._files, raw=True)) if is_url(name) else None
        )
        shards = [
            Extent(piece.take, file.name, Key([file.stamp, piece.skip, piece.take]), piece.skip)
            for file, piece in zip(self._files, self._pieces)
        ]
        remote_bytes = self._remote.storage.remote_bytes if self._remote else 0
        super().__init__(shards, storage=Storage(self._files, remote_bytes=remote_bytes))
        if self._remote is not None:
            for piece, shard in enumerate(self._remote.shards):
                self._check_count(piece, shard.examples)
        elif self._kind == "tfrecord" and preparation.current() is not None:
            with progress_bar("indexing", len(shards), "file") as advance:
                for piece in range(len(shards)):
                    self._open(piece)
                    advance(1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    @property
    def identity(self) -> Identity:
        return Identity(self._digest, self._content_digest)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        if not indices.size:
            raise IndexError("a TFDS source cannot read an empty batch.")
        if self._remote is None:  # so that threads share the reading too
            return Deferred(self._read, indices)
        return Deferred(self._decode_all, self._records(indices))

    def _read(self, indices: np.ndarray) -> Examples | Columns:
        return self._decode_all(self._records(indices))

    def _decode_all(self, records: list[Record]) -> Examples | Columns:
        return self._decoded(self._decode, records)

    def _content_digest(self) -> str:
        records = self._records(sampled_indices(len(self)))
        return digest_of_examples(self._decoded(self._decode.stored_values, records))

    def _records(self, indices: np.ndarray) -> list[Record]:
        pieces, numbers = self.locate(indices)
        numbers += self._skips[pieces]
        if self._remote is not None:
            framed = self._remote.records(self._remote.starts[pieces] + numbers)
            return [r._replace(data=self._remote.format.decode(r)) for r in framed]
        records: list[Any] = [None] * len(indices)
        for piece, rows in rows_by_value(pieces):
            wanted = numbers[rows].tolist()
            for row, number, data in zip(rows.tolist(), wanted, self._open(piece).read(wanted)):
                records[row] = Record(piece, number, data, b"")
        return records

    def _decoded(self, decode: Callable[[list[bytes]], Decoded], records: list[Record]) -> Decoded:
        try:
            return decode([record.data for record in records])
        except ImportError:
            raise
        except Exception as error:
            for record in records:
                try:
                    decode([record.data])
                except Exception as cause:
                    raise BadRecordError(
                        f"record {record.number} of {self._files[record.file].name} cannot be "
                        f"decoded ({summarise(cause)}). Prepare the dataset again."
                    ) from cause
            raise SourceError(f"{self._name} cannot be decoded: {summarise(error)}") from error

    def _open(self, piece: int) -> ArrayRecordFile | tfrecord.TFRecordFile:
        """Opens a file when it is first read, so that a start does not wait for all of them."""
        if piece not in self._opened:
            file, expected = self._files[piece], self._pieces[piece].examples_in_shard
            is_tfrecord = self._kind == "tfrecord"
            opened = tfrecord.TFRecordFile(file, expected) if is_tfrecord else ArrayRecordFile(file)
            self._check_count(piece, len(opened))
            self._opened[piece] = opened
        return self._opened[piece]

    def _check_count(self, piece: int, count: int) -> None:
        if count != (expected := self._pieces[piece].examples_in_shard):
            raise SourceError(
                f"{self._files[piece].name} has {count} records, but {_METADATA} says {expected}. "
                "Copy or prepare it again."
            )


def _shard_name(filename: str) -> str:
    """A file's split and number, which are the same in any format."""
    return re.sub(r"\.(array_record|tfrecord|parquet|riegeli)", "", Path(filename).name)
