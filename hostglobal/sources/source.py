"""`Source`: the face that users see of a reader."""

import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.examples.collate import collate
from hostglobal.examples.digests import Fingerprint
from hostglobal.examples.reader import Reader, examples_at
from hostglobal.sources import wrappers


class Source:
    """Examples by index, for `hg.Loader`. What it gives is yours, to keep or to write to."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        wanted = self._checked([index + len(self._reader) if index < 0 else index])
        return examples_at(self._reader, wanted)[0]

    def read_batch(self, indices: ArrayLike) -> Any:
        """The examples at these indices, stacked."""
        wanted = self._checked(indices)
        examples = self._reader.fetch(wanted, np.zeros_like(wanted)).part(0, len(wanted))
        return collate([(np.arange(len(wanted)), examples)], "host", lambda row: wanted[row]).batch

    @functools.cached_property
    def fingerprint(self) -> str:
        """Text that changes when the examples do, and not when their files are copied."""
        identity = self._reader.identity
        return Fingerprint(identity.metadata_digest or "", identity.content_digest() or "")

    def _checked(self, indices: ArrayLike) -> np.ndarray:
        wanted, length = np.asarray(indices), len(self._reader)
        if wanted.ndim != 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a sequence of integers, not {indices!r}.")
        for index in (wanted.min(), wanted.max()) if wanted.size else ():
            if not 0 <= index < length:
                raise IndexError(f"index {index} is outside a source of {length} examples.")
        wrappers.note_read(wanted)
        return wanted.astype(np.int64, copy=False)


class ImageSource(Source):
    """Images in a folder for each class."""

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        return self._reader.classes  # type: ignore[attr-defined,no-any-return]


def reader_of(source: Source) -> Reader:
    return source._reader
