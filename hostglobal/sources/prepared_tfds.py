"""A prepared TFDS dataset, in ArrayRecord or TFRecord files, read without TensorFlow."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.errors import SourceError, summarise
from hostglobal.extras import require
from hostglobal.sources.arrayrecord import ArrayRecordFile
from hostglobal.sources.base import BatchSource, PathLike, file_size, local_path
from hostglobal.sources.tfds_features import Decoder
from hostglobal.sources.tfrecord import TFRecordFile

_METADATA = "dataset_info.json"
_FORMATS: dict[str, type[ArrayRecordFile | TFRecordFile]] = {
    "array_record": ArrayRecordFile,
    "tfrecord": TFRecordFile,
}


def tfds(path: PathLike, *, split: str, data_dir: PathLike | None = None) -> BatchSource:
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


class TfdsSource(BatchSource):
    decodes = True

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
        if stored_as not in _FORMATS:
            raise SourceError(
                f'{folder} is stored as {stored_as}. Prepare it with file_format="array_record".'
            )
        self._open = _FORMATS[stored_as]
        self._files: dict[int, ArrayRecordFile | TFRecordFile] = {}
        self._decode = Decoder(info.features)
        self._starts = np.cumsum([0, *(piece.take for piece in self._pieces)])
        if not len(self):
            raise SourceError(f"split {split!r} of {folder} has no examples.")
        for piece in self._pieces:
            file_size(Path(piece.filename))
        spans = [[_shard_name(piece.filename), piece.skip, piece.take] for piece in self._pieces]
        self.fingerprint = digest_of([info.full_name, spans])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _read(self, indices: np.ndarray) -> Any:
        if not indices.size:
            raise IndexError("a TFDS source cannot read an empty batch.")
        pieces = np.searchsorted(self._starts, indices, side="right") - 1
        records = [b""] * len(indices)
        for piece in np.unique(pieces).tolist():
            rows = np.flatnonzero(pieces == piece)
            numbers = indices[rows] - self._starts[piece] + self._pieces[piece].skip
            for row, record in zip(rows.tolist(), self._file(piece).read(numbers.tolist())):
                records[row] = record
        try:
            return self._decode(records, indices.tolist())
        except (SourceError, ImportError):
            raise
        except Exception as error:
            for record, index, piece in zip(records, indices.tolist(), pieces.tolist()):
                self._check_decodes(record, index, piece)
            raise SourceError(f"{self._folder} cannot be decoded: {summarise(error)}") from error

    def _check_decodes(self, record: bytes, index: int, piece: int) -> None:
        try:
            self._decode([record], [index])
        except Exception as error:
            raise SourceError(
                f"the example at index {index}, in {self._pieces[piece].filename}, cannot be "
                f"decoded ({summarise(error)}). Prepare the dataset again."
            ) from error

    def _file(self, piece: int) -> ArrayRecordFile | TFRecordFile:
        """Opens a file when it is first read, so that a start does not wait for all of them."""
        if piece not in self._files:
            file = self._open(Path(self._pieces[piece].filename))
            expected = self._pieces[piece].examples_in_shard
            if len(file) != expected:
                raise SourceError(
                    f"{file.path} has {len(file)} records, but {_METADATA} says {expected}. "
                    "Copy or prepare it again."
                )
            self._files[piece] = file
        return self._files[piece]


def _shard_name(filename: str) -> str:
    """A file's split and number, which are the same in either format."""
    return re.sub(r"\.(array_record|tfrecord)", "", Path(filename).name)
