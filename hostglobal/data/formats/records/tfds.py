"""`tfds`: a prepared TFDS dataset, in ArrayRecord or TFRecord files, read without TensorFlow.

TFDS itself reads the metadata, and divides a split such as `train[:90%]` into *file instructions*.
Each has a `filename`, and says to `skip` so many of its records and `take` so many. Each is one
shard here. We read the records, and tfds_features.py decodes them.

The metadata has every file's count, so a local file is opened only when it is first read. Files in
a bucket are all indexed at the start, since a batch asks for all of its records at once.
"""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import BadRecordError, SourceError, summarise
from hostglobal.base.extras import require
from hostglobal.base.grouping import rows_by_value
from hostglobal.base.progress import progress_bar
from hostglobal.base.settings import is_url
from hostglobal.data.dataset import Dataset, Storage
from hostglobal.data.examples.containers import Columns, Deferred, Examples
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.formats.records.arrayrecord import ArrayRecordFile
from hostglobal.data.formats.records.by_record import Record, RecordDataset
from hostglobal.data.formats.records.tfds_features import Decoder
from hostglobal.data.formats.records.tfrecord import TFRecordFile, TFRecordFormat
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.root import Extent, Root
from hostglobal.io.cache import preparation
from hostglobal.io.cache.replacements import restamp
from hostglobal.io.storage.files import File, Listing, MissingError, PathLike
from hostglobal.io.storage.listing import below, shown
from hostglobal.io.storage.ranges import read_ranges

_METADATA = "dataset_info.json"
_VERSION = re.compile(r"\d+\.\d+\.\d+")

Decoded = TypeVar("Decoded")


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
    return TfdsDataset(_prepared_folder(os.fspath(path)), split)


class _Folder(NamedTuple):
    """The folder that has a dataset's metadata and its files."""

    name: str
    listing: Listing


def _prepared_folder(path: str) -> _Folder:
    """Finds the folder with the metadata: the one at `path`, or its newest version."""
    name = shown(path).rstrip("/")
    try:
        listing = below(path, deep=not os.path.exists(f"{name}/{_METADATA}"))
    except MissingError:
        listing = {}
    if _METADATA in listing:
        return _Folder(name, listing)

    # TFDS lays its data out as NAME/VERSION, or as NAME/CONFIG/VERSION.
    versions = []
    configs = set()
    for file_name in listing:
        *folders, base_name = file_name.split("/")
        if base_name != _METADATA:
            continue
        if len(folders) == 1 and _VERSION.fullmatch(folders[0]):
            versions.append(folders[0])
        elif len(folders) == 2:
            configs.add(folders[0])

    if versions:
        newest = max(versions, key=lambda version: list(map(int, version.split("."))))
        return _Folder(f"{name}/{newest}", _listing_inside(listing, newest))
    if configs:
        raise SourceError(
            f"{name} has several levels below it. Add one of {sorted(configs)} to the path."
        )
    raise SourceError(
        f"{name} is not a prepared TFDS dataset: it has no {_METADATA}. Prepare it once with "
        'tfds.builder(NAME, data_dir=DIR, file_format="array_record").download_and_prepare(), '
        "which for some datasets needs `pip install tensorflow`; then pass NAME with data_dir=DIR."
    )


def _listing_inside(listing: Listing, folder: str) -> Listing:
    prefix = f"{folder}/"
    return {name.removeprefix(prefix): listing[name] for name in listing if name.startswith(prefix)}


def _read_info(folder: _Folder) -> Any:
    """Has TFDS read a dataset's metadata, and gives its `DatasetInfo`."""
    library = require("tensorflow_datasets", extra="tfds")
    with tempfile.TemporaryDirectory() as scratch:
        local_folder = folder.name
        if is_url(folder.name):  # TFDS would open it with clients of its own
            _copy_metadata(folder, scratch)
            local_folder = scratch
        try:
            return library.builder_from_directory(local_folder).info
        except ImportError:
            raise
        except Exception as error:
            raise SourceError(
                f"the metadata in {folder.name} cannot be read ({summarise(error)}). Copy or "
                "prepare the dataset again."
            ) from error


def _copy_metadata(folder: _Folder, destination: str) -> None:
    """Copies the JSON files, and the text files that have the names of labels."""
    names = [
        name for name in folder.listing if name.endswith((".json", ".txt")) and "/" not in name
    ]
    files = [folder.listing[name]() for name in names]
    contents = read_ranges([(file, 0, file.size) for file in files])
    for name, content in zip(names, contents):
        Path(destination, name).write_bytes(content)


def _file_instructions(folder: _Folder, info: Any, split: str) -> list[Any]:
    try:
        instructions = list(info.splits[split].file_instructions)
    except (KeyError, ValueError, AssertionError) as error:
        raise SourceError(
            f"{folder.name} has no split {split!r}; it has {sorted(info.splits)}. TFDS says: "
            f"{error}"
        ) from None
    if not any(instruction.take for instruction in instructions):
        raise SourceError(
            f"split {split!r} of {folder.name} has no examples, and a loader needs at least one."
        )
    return instructions


def _choose_files(
    folder: _Folder, info: Any, instructions: Sequence[Any]
) -> tuple[str, list[File]]:
    """Chooses among the formats that a dataset is stored in, and gives each instruction's file."""
    main_format = info.file_format.value if info.file_format else "tfrecord"
    listed_formats = [main_format, *(other.value for other in info.alternative_file_formats)]
    # ArrayRecord's reader takes only local or mounted files.
    readable = ("tfrecord",) if is_url(folder.name) else ("array_record", "tfrecord")
    formats = [file_format for file_format in listed_formats if file_format in readable]
    if not formats and "array_record" in listed_formats:
        raise SourceError(
            f"{folder.name} is stored as ArrayRecord, whose reader takes only local or mounted "
            'files. Mount the bucket, or prepare it with file_format="tfrecord".'
        )
    if not formats:
        raise SourceError(
            f'{folder.name} is stored as {main_format}. Prepare it with file_format="array_record".'
        )

    # A copy may have only one of the formats that its metadata lists, so take the first whole one.
    main_names = [Path(instruction.filename).name for instruction in instructions]
    first_missing = []
    for file_format in formats:
        names = [name.replace(f".{main_format}", f".{file_format}") for name in main_names]
        missing = [name for name in names if name not in folder.listing]
        if not missing:
            # Several instructions may take from one file.
            files = {name: folder.listing[name]() for name in names}
            return file_format, [files[name] for name in names]
        first_missing.append(missing[0])
    raise MissingError(
        f"{folder.name}/{first_missing[0]} is missing. Check the path, on every host."
    )


class TfdsDataset(Root):
    """One split of a prepared dataset, with a shard for each file instruction."""

    def __init__(self, folder: _Folder, split: str) -> None:
        info = _read_info(folder)
        instructions = _file_instructions(folder, info, split)
        file_format, files = _choose_files(folder, info, instructions)
        restamp(files)

        self._name = folder.name
        self._decoder = Decoder(info.features)
        self._skips = np.array([instruction.skip for instruction in instructions], np.int64)
        self._metadata_digest = _digest_of_split(info, instructions)

        expected_counts = [instruction.examples_in_shard for instruction in instructions]
        self._reader: _LocalFiles | _RemoteFiles
        if is_url(folder.name):
            self._reader = _RemoteFiles(files, expected_counts)
        else:
            self._reader = _LocalFiles(files, expected_counts, file_format)

        extents = []
        for file, instruction in zip(files, instructions):
            key = Key([file.stamp, instruction.skip, instruction.take])
            extents.append(Extent(instruction.take, file.name, key, first_record=instruction.skip))
        super().__init__(extents, storage=Storage(files, remote_bytes=self._reader.remote_bytes))

    def record_counts(self) -> Iterator[tuple[str | None, int | None]]:
        # A slice of a split may have only some of a file's records.
        return ((extent.file, None) for extent in self.extents)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        if not indices.size:
            raise IndexError("a TFDS source cannot read an empty batch.")
        if isinstance(self._reader, _RemoteFiles):
            return Deferred(self._decode, self._records(indices))
        return Deferred(self._read_and_decode, indices)  # so that threads share the reading too

    @property
    def identity(self) -> Identity:
        return Identity(self._metadata_digest, lambda: self._content_digest)

    @functools.cached_property
    def _content_digest(self) -> str:
        records = self._records(sampled_indices(len(self)))
        return digest_of_examples(self._decode_or_name(self._decoder.stored_values, records))

    def _records(self, indices: np.ndarray) -> list[Record]:
        file_numbers, numbers_in_shards = self.locate(indices)
        return self._reader.read(file_numbers, self._skips[file_numbers] + numbers_in_shards)

    def _read_and_decode(self, indices: np.ndarray) -> Examples | Columns:
        return self._decode(self._records(indices))

    def _decode(self, records: list[Record]) -> Examples | Columns:
        return self._decode_or_name(self._decoder.decode, records)

    def _decode_or_name(
        self, decode: Callable[[list[bytes]], Decoded], records: list[Record]
    ) -> Decoded:
        """Decodes records together. If that fails, tries each alone, to name the bad one."""
        try:
            return decode([record.data for record in records])
        except ImportError:
            raise
        except Exception as error:
            for record in records:
                try:
                    decode([record.data])
                except Exception as cause:
                    file = self.storage.files[record.file]
                    raise BadRecordError(
                        f"record {record.number} of {file.name} cannot be decoded "
                        f"({summarise(cause)}). Prepare the dataset again."
                    ) from cause
            raise SourceError(f"{self._name} cannot be decoded: {summarise(error)}") from error


def _digest_of_split(info: Any, instructions: Sequence[Any]) -> str:
    """The digest of a dataset's name and version, and of which records a split takes."""
    slices = []
    for instruction in instructions:
        # Without its format, a file's name is the same in a copy that has another.
        name = Path(instruction.filename).name
        name = re.sub(r"\.(array_record|tfrecord|parquet|riegeli)", "", name)
        slices.append([name, instruction.skip, instruction.take])
    return digest_of([info.full_name, slices])


class _LocalFiles:
    """Opens each file when it is first read, so that a start does not wait for all of them."""

    remote_bytes = 0

    def __init__(self, files: list[File], expected_counts: list[int], file_format: str) -> None:
        self._files = files
        self._expected_counts = expected_counts
        self._is_tfrecord = file_format == "tfrecord"
        self._opened: dict[int, ArrayRecordFile | TFRecordFile] = {}

        # `hostglobal prepare` must leave a run nothing to index.
        if self._is_tfrecord and preparation.current() is not None:
            with progress_bar("indexing", len(files), "file") as advance:
                for number in range(len(files)):
                    self._open(number)
                    advance(1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    def read(self, file_numbers: np.ndarray, record_numbers: np.ndarray) -> list[Record]:
        records: list[Any] = [None] * len(file_numbers)
        for file_number, rows in rows_by_value(file_numbers):
            numbers = record_numbers[rows].tolist()
            contents = self._open(file_number).read(numbers)
            for row, number, data in zip(rows.tolist(), numbers, contents):
                records[row] = Record(file_number, number, data, b"")
        return records

    def _open(self, number: int) -> ArrayRecordFile | TFRecordFile:
        if number not in self._opened:
            file = self._files[number]
            expected = self._expected_counts[number]
            opened = TFRecordFile(file, expected) if self._is_tfrecord else ArrayRecordFile(file)
            _check_count(file, len(opened), expected)
            self._opened[number] = opened
        return self._opened[number]


class _RemoteFiles:
    """TFRecord files in a bucket, from which all of a batch's records are asked for together."""

    def __init__(self, files: list[File], expected_counts: list[int]) -> None:
        self._whole_files = RecordDataset(TFRecordFormat(files))
        self.remote_bytes = self._whole_files.storage.remote_bytes
        for file, count, expected in zip(files, self._whole_files.counts, expected_counts):
            _check_count(file, count, expected)

    def read(self, file_numbers: np.ndarray, record_numbers: np.ndarray) -> list[Record]:
        dataset = self._whole_files
        framed = dataset.records(dataset.starts[file_numbers] + record_numbers)
        return [record._replace(data=dataset.format.decode(record)) for record in framed]


def _check_count(file: File, count: int, expected: int) -> None:
    if count != expected:
        raise SourceError(
            f"{file.name} has {count} records, but {_METADATA} says {expected}. Copy or prepare it "
            "again."
        )
