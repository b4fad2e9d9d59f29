"""`Source`: all that the loader knows of where examples come from."""

import abc
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hostglobal.examples.collate import collate
from hostglobal.examples.containers import Columns, Deferred, one_by_one
from hostglobal.examples.digests import Fingerprint
from hostglobal.sources.blocks import BlockReader
from hostglobal.storage.files import File

_READ_AT_ONCE = 256


class Extent(NamedTuple):
    """Consecutive examples that come from one file."""

    file: str | None  # its name
    key: Any  # JSON-able, and changes when the examples do; None if nothing shows that
    first: int  # the number of the first one's record
    examples: int

    def record_name(self, number: int) -> str:
        """What errors call its example of that number."""
        record = self.first + number
        return f"example {record}" if self.file is None else f"record {record} of {self.file}"


def extents_of(files: Sequence[File], counts: Sequence[int]) -> list[Extent]:
    return [Extent(file.name, file.stamp, 0, count) for file, count in zip(files, counts)]


class Source(abc.ABC):
    """Examples by index. Whatever it hands over is the caller's, to keep or to write to."""

    endless = False  # then its length is only a bound, and it has no epochs
    # What tells it from other sources without reading examples. Saved states rely on it.
    outline: str | None = None
    blocks: BlockReader | None = None  # if it can only be read a block at a time
    block_spread = 1  # how many of those one of its `block_rows` draws on
    refuses_blocks = ""  # the reason, if a shuffle by blocks would be a poor one
    remote_bytes = 0  # of its files, if each fetch waits for a store; any thread may then fetch
    steps_ahead = 0  # how long before `fetch` it wants `expect`
    is_in_memory = False  # so that examples are cheaper to send to workers than the source is
    files: Sequence[File] = ()
    columns: Sequence[str] | None = None  # its examples' keys, if they can be chosen
    tokenizer: Any = None  # which made its tokens, if that is known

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

    def block_rows(self) -> np.ndarray | None:
        """How many examples each of its own blocks has."""
        return None if self.blocks is None else self.blocks.rows

    @functools.cached_property
    def extents(self) -> Sequence[Extent]:
        """A source without files is one file."""
        return [Extent(None, None, 0, len(self))]

    @functools.cached_property
    def extent_starts(self) -> np.ndarray:
        return np.cumsum([0, *(extent.examples for extent in self.extents)])

    def in_extents(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each example's extent, and its own within that."""
        extents = self.extent_starts.searchsorted(indices, side="right") - 1
        return extents, indices - self.extent_starts[extents]

    def places(self, indices: np.ndarray) -> list[tuple[int, int]]:
        """The same, as pairs."""
        extents, numbers = self.in_extents(indices)
        return list(zip(extents.tolist(), numbers.tolist()))

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        """The records that each example is made from, as `describe` gives them."""
        return [
            [{"file": self.extents[extent].file, "record": self.extents[extent].first + number}]
            for extent, number in self.places(indices)
        ]

    def examples_at(self, indices: np.ndarray) -> list[Any]:
        return one_by_one(self.fetch(indices, np.zeros_like(indices)).part(0, len(indices)))

    def in_order(self, extent: int, columns: Sequence[str]) -> Iterator[Any]:
        """An extent's examples, in little memory. They may have only those of `columns`."""
        start, stop = self.extent_starts[extent : extent + 2].tolist()
        for first in range(start, stop, _READ_AT_ONCE):
            yield from self.examples_at(np.arange(first, min(first + _READ_AT_ONCE, stop)))


class BuiltInSource(Source):
    """What `hg.sources` gives, which users may also read by themselves."""

    outline: str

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
        return self.examples_at(self._checked([index + len(self) if index < 0 else index]))[0]

    def _checked(self, indices: ArrayLike) -> np.ndarray:
        wanted = np.asarray(indices)
        if wanted.ndim != 1 or (wanted.size and wanted.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a sequence of integers, not {indices!r}.")
        for index in (wanted.min(), wanted.max()) if wanted.size else ():
            if not 0 <= index < len(self):
                raise IndexError(f"index {index} is outside a source of {len(self)} examples.")
        return wanted.astype(np.int64, copy=False)
