"""`Source`: all that the loader knows of where examples come from."""

import abc
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.sources.blocks import BlockReader
from hostglobal.sources.collate import collate
from hostglobal.sources.examples import Columns, Deferred, one_by_one
from hostglobal.sources.fingerprints import Fingerprint
from hostglobal.storage.files import File


class Source(abc.ABC):
    """Examples by index. Whatever it hands over is the caller's, to keep or to write to."""

    endless = False  # then its length is only a bound, and it has no epochs
    # What tells it from other sources without reading examples. Saved states rely on it.
    outline: str | None = None
    blocks: BlockReader | None = None  # if it can only be read a block at a time
    refuses_blocks = ""  # the reason, if a shuffle by blocks would be a poor one
    remote_bytes = 0  # of its files, if each fetch waits for a store; any thread may then fetch
    steps_ahead = 0  # how long before `fetch` it wants `expect`

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        """The examples at these indices, each as it is in its epoch. It is called once a step."""

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        """Says what a later step will fetch. It never waits."""
        if self.blocks is not None:
            self.blocks.expect(indices)

    def sample(self) -> str | None:
        """A digest of some whole examples, or None if they may not be read to find out."""
        return None


class BuiltInSource(Source):
    """What `hg.sources` gives, which users may also read by themselves."""

    outline: str
    files: Sequence[File] = ()

    def prepare(self) -> None:
        """Fills the cache with whatever opening the source has not."""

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
