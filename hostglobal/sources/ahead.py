"""What makes a source in a bucket keep up: requests ahead of need, and fewer of them."""

import collections
import functools
from concurrent.futures import Future
from typing import Any

import numpy as np

from hostglobal.examples.containers import Columns, Deferred
from hostglobal.plan import trees
from hostglobal.sources.blocks import BLOCK_STEPS_AHEAD, BlockReader
from hostglobal.sources.indexed import RECORD_OVERHEAD
from hostglobal.sources.source import Source
from hostglobal.storage import background

_RANGE_STEPS_AHEAD = 8


class _Wrapper(Source):
    def __init__(self, inner: Source) -> None:
        self._inner = inner
        self.outline, self.tokenizer = inner.outline, inner.tokenizer

    def __len__(self) -> int:
        return len(self._inner)

    def sample(self) -> str | None:
        return self._inner.sample()

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        return self._inner.origins(indices)

    def examples_at(self, indices: np.ndarray) -> list[Any]:
        return self._inner.examples_at(indices)


class Ahead(_Wrapper):
    """A remote source whose requests for a step go out some steps before it."""

    steps_ahead = _RANGE_STEPS_AHEAD

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self._coming: collections.deque[tuple[bytes, Future[Columns | Deferred]]]
        self._coming = collections.deque(maxlen=2 * _RANGE_STEPS_AHEAD)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ahead, (self._inner,)

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        job = functools.partial(self._inner.fetch, indices, epochs)
        self._coming.append((indices.tobytes(), background.submit(job)))

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        key = indices.tobytes()
        for found in self._coming:  # what a restore has left behind drops off the far end
            if found[0] == key:
                self._coming.remove(found)
                return found[1].result()
        return self._inner.fetch(indices, epochs)


class InBlocks(_Wrapper):
    """A remote source that has no blocks of its own, read `size` examples to a request."""

    steps_ahead = BLOCK_STEPS_AHEAD

    def __init__(self, inner: Source, rows: np.ndarray) -> None:
        super().__init__(inner)
        self._each = -(-inner.remote_bytes // len(inner)) + RECORD_OVERHEAD
        self.blocks: BlockReader = BlockReader(
            rows.tolist(), (rows * self._each).tolist(), self._load
        )

    def _load(self, block: int) -> tuple[Columns | Deferred, int]:
        indices = self.blocks.starts[block] + np.arange(self.blocks.rows[block])
        fetched = self._inner.fetch(indices, np.zeros_like(indices))
        if isinstance(fetched, Columns):
            return fetched, sum(leaf.nbytes for leaf in trees.flatten(fetched.tree)[0])
        return fetched, sum(len(record.data) + RECORD_OVERHEAD for record in fetched.items)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        items: list[Any] = [None] * len(indices)
        columns: list[np.ndarray] = []
        for block, places, rows in self.blocks.pick(indices):
            if isinstance(block, Deferred):
                for place, row in zip(places.tolist(), rows.tolist()):
                    items[place] = block.items[row]
                continue
            leaves, treedef = trees.flatten(block.tree)
            columns = columns or [np.empty((len(indices), *x.shape[1:]), x.dtype) for x in leaves]
            for column, leaf in zip(columns, leaves):
                column[places] = leaf[rows]
        return (
            Columns(treedef.unflatten(columns), len(indices))
            if columns
            else Deferred(block.make, items)
        )
