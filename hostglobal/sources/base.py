"""What the built-in sources have in common."""

import abc
import operator
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.errors import SourceError
from hostglobal.sources.batches import unstack

PathLike = str | os.PathLike[str]


class BatchSource(abc.ABC):
    """A source that reads many examples at once, into new arrays that the caller may keep."""

    fingerprint: str
    decodes = False  # whether reading is work that threads can share

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def _read(self, indices: np.ndarray) -> Any: ...

    def read_batch(self, indices: ArrayLike) -> Any:
        """The examples at these indices, stacked."""
        wanted = np.asarray(indices)
        if wanted.ndim != 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a sequence of integers, not {indices!r}.")
        for index in (wanted.min(), wanted.max()) if wanted.size else ():
            if not 0 <= index < len(self):
                raise IndexError(f"index {index} is outside a source of {len(self)} examples.")
        return self._read(wanted.astype(np.int64, copy=False))

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        return unstack(self.read_batch([index + len(self) if index < 0 else index]), 1)[0]


def local_path(path: PathLike) -> Path:
    """An absolute path, so that a later change of directory does no harm."""
    if "://" in os.fspath(path):
        raise SourceError(f"{path} is a URL. Sources read local files: copy or mount it first.")
    return Path(path).expanduser().absolute()


def file_size(path: Path) -> int:
    """The size of a file that must exist and have something in it."""
    try:
        if path.is_dir():
            raise SourceError(f"{path} is a folder. Name a file in it.")
        size = path.stat().st_size
    except FileNotFoundError:
        raise SourceError(f"{path} is missing. Check the path, on every host.") from None
    except OSError as error:
        raise SourceError(f"{path} cannot be read: {error.strerror}.") from None
    if not size:
        raise SourceError(f"{path} is empty. Write or copy it again.")
    return size
