"""`Source`: all that the loader knows of where examples come from."""

import abc
import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.sources.collate import collate
from hostglobal.sources.examples import Columns, Deferred, one_by_one
from hostglobal.sources.fingerprints import Fingerprint


class Source(abc.ABC):
    """Examples by index. Whatever it hands over is the caller's, to keep or to write to."""

    endless = False  # then its length is only a bound, and it has no epochs
    # What tells it from other sources without reading examples. Saved states rely on it.
    outline: str | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        """The examples at these indices, each as it is in its epoch. It is called once a step."""

    def sample(self) -> str | None:
        """A digest of some whole examples, or None if they may not be read to find out."""
        return None


class BuiltInSource(Source):
    """What `hg.sources` gives, which users may also read by themselves."""

    outline: str

    @abc.abstractmethod
    def sample(self) -> str: ...

    @functools.cached_property
    def fingerprint(self) -> str:
        return Fingerprint(self.outline, self.sample())

    def read_batch(self, indices: ArrayLike) -> Any:
        """The examples at these indices, stacked."""
        wanted = self._checked(indices)
        examples = self.fetch(wanted, np.zeros_like(wanted)).part(0, len(wanted))
        return collate([(np.arange(len(wanted)), examples)], "host", lambda row: wanted[row]).batch

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        wanted = self._checked([index + len(self) if index < 0 else index])
        return one_by_one(self.fetch(wanted, np.zeros_like(wanted)).part(0, 1))[0]

    def _checked(self, indices: ArrayLike) -> np.ndarray:
        wanted = np.asarray(indices)
        if wanted.ndim != 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a sequence of integers, not {indices!r}.")
        for index in (wanted.min(), wanted.max()) if wanted.size else ():
            if not 0 <= index < len(self):
                raise IndexError(f"index {index} is outside a source of {len(self)} examples.")
        return wanted.astype(np.int64, copy=False)
