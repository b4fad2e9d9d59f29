"""A prepared TFDS dataset, in ArrayRecord or TFRecord files, read without TensorFlow."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.errors import SourceError, summarise
from hostglobal.extras import require
from hostglobal.grouping import rows_by_value
from hostglobal.sources.examples import Columns, Deferred, Examples
from hostglobal.sources.fingerprints import digest_of_examples, sampled_indices
from hostglobal.sources.formats.arrayrecord import ArrayRecordFile
from hostglobal.sources.formats.tfds_features import Decoder
from hostglobal.sources.formats.tfrecord import TFRecordFile
from hostglobal.sources.source import BuiltInSource
from hostglobal.storage.files import File, PathLike, local_path

_METADATA = "dataset_info.json"
Decoded = TypeVar("Decoded")


def tfds(path: PathLike, *, split: str, data_dir: PathLike | None = None) -> BuiltInSource:
    """A split of a dataset that TFDS has prepared. Nothing is ever downloaded.

    Args:
      path: The folder that has `dataset_info.json`; or, with `data_dir`, a name such as `"mnist"`
        or `"c4/en:3.1.0"`. With no version, the newest that is prepared is taken.
      split: Anything that TFDS takes, such as `"train[:90%]"` or `"train+test"`.
      data_dir: TFDS's root folder.
    """
    if data_dir is None:
        folder = local_path(path)
    else:
        folder = local_path(data_dir).joinpath(*os.fspath(path).split(":"))
    return TfdsSource(_prepared_version(folder), split)


def _prepared_version(folder: Path) -> Path:
    if (folder / _METADATA).exists():
        return folder
    versions = [
        found.parent
        for found in folder.glob(f"*/{_METADATA}")
        if re.fullmatch(r"\d+\.\d+\.\d+", found.parent.name)
    ]
    if versions:
        return max(versions, key=lambda version: [int(n) for n in version.name.split(".")])
    if configs := sorted({found.parts[-3] for found in folder.glob(f"*/*/{_METADATA}")}):
        raise SourceError(
            f"{folder} has several levels below it. Add one of {configs} to the path."
        )
    raise SourceError(
        f"{folder} is not a prepared TFDS dataset: it has no {_METADATA}. Prepare it once with "
        'tfds.builder(NAME, data_dir=DIR, file_format="array_record").download_and_prepare(), '
        "which for some datasets needs `pip install tensorflow`; then pass NAME with data_dir=DIR."
    )


class TfdsSource(BuiltInSource):
    def __init__(self, folder: Path, split: str) -> None:
        self._folder = folder
        library = require("tensorflow_datasets", extra="tfds")
        try:
            info = library.builder_from_directory(folder).info
        except ImportError:
            raise
        except Exception as error:
            raise SourceError(
                f"the metadata in {folder} cannot be read ({summarise(error)}). Copy or prepare "
                "the dataset again."
            ) from error
        try:
            self._pieces = list(info.splits[split].file_instructions)
        except (KeyError, ValueError, AssertionError) as error:
            raise SourceError(
                f"{folder} has no split {split!r}; it has {sorted(info.splits)}. TFDS says: {error}"
            ) from None
        stored_as = info.file_format.value if info.file_format else "tfrecord"
        if stored_as not in ("array_record", "tfrecord"):
            raise SourceError(
                f'{folder} is stored as {stored_as}. Prepare it with file_format="array_record".'
            )
        self._is_tfrecord = stored_as == "tfrecord"
        self._opened: dict[int, ArrayRecordFile | TFRecordFile] = {}
        self._decode = Decoder(info.features)
        self._starts = np.cumsum([0, *(piece.take for piece in self._pieces)])
        self._skips = np.array([piece.skip for piece in self._pieces], np.int64)
        if not len(self):
            raise SourceError(f"split {split!r} of {folder} has no examples.")
        self._files = [File(Path(piece.filename)) for piece in self._pieces]
        spans = [[_shard_name(piece.filename), piece.skip, piece.take] for piece in self._pieces]
        self.outline = digest_of([info.full_name, spans])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        if not indices.size:
            raise IndexError("a TFDS source cannot read an empty batch.")
        return Deferred(self._read, indices)

    def sample(self) -> str:
        indices = sampled_indices(len(self))
        return digest_of_examples(self._decoded(self._decode.stored_values, indices))

    def _read(self, indices: np.ndarray) -> Examples | Columns:
        return self._decoded(self._decode, indices)

    def _decoded(self, decode: Callable[[list[bytes]], Decoded], indices: np.ndarray) -> Decoded:
        pieces = self._starts.searchsorted(indices, side="right") - 1
        records = [b""] * len(indices)
        numbers = (indices - self._starts[pieces] + self._skips[pieces]).tolist()
        for piece, group in rows_by_value(pieces):
            rows = group.tolist()
            for row, record in zip(rows, self._open(piece).read([numbers[row] for row in rows])):
                records[row] = record
        try:
            return decode(records)
        except ImportError:
            raise
        except Exception as error:
            for record, index, piece in zip(records, indices.tolist(), pieces.tolist()):
                try:
                    decode([record])
                except Exception as cause:
                    raise SourceError(
                        f"the example at index {index}, in {self._files[piece].path}, cannot be "
                        f"decoded ({summarise(cause)}). Prepare the dataset again."
                    ) from cause
            raise SourceError(f"{self._folder} cannot be decoded: {summarise(error)}") from error

    def _open(self, piece: int) -> ArrayRecordFile | TFRecordFile:
        """Opens a file when it is first read, so that a start does not wait for all of them."""
        if piece not in self._opened:
            file, expected = self._files[piece], self._pieces[piece].examples_in_shard
            opened = TFRecordFile(file, expected) if self._is_tfrecord else ArrayRecordFile(file)
            if len(opened) != expected:
                raise SourceError(
                    f"{file.path} has {len(opened)} records, but {_METADATA} says {expected}. "
                    "Copy or prepare it again."
                )
            self._opened[piece] = opened
        return self._opened[piece]


def _shard_name(filename: str) -> str:
    """A file's split and number, which are the same in either format."""
    return re.sub(r"\.(array_record|tfrecord)", "", Path(filename).name)
