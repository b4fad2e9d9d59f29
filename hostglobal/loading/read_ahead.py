"""What makes a reader in a bucket keep up: requests ahead of need, and fewer of them."""

import dataclasses
import functools
import threading
from concurrent.futures import Future
from typing import Any

import numpy as np

from hostglobal.cache.blocks import BlockCache
from hostglobal.examples.containers import Columns, Deferred
from hostglobal.examples.reader import Identity, Reader
from hostglobal.formats.by_record import RECORD_OVERHEAD
from hostglobal.plan import trees
from hostglobal.storage import background

RANGE_STEPS_AHEAD = 8


class Wrapper(Reader):
    """A reader with the examples of another, at the same indices."""

    def __init__(self, inner: Reader) -> None:
        self.inner, self.layout = inner, inner.layout

    @property
    def identity(self) -> Identity:
        return self.inner.identity

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        return self.inner.origins(indices)

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        return self.inner.indices_of(file, record)


class EarlyRequests(Wrapper):
    """A remote reader whose requests for a step go out some steps before it."""

    def __init__(self, inner: Reader) -> None:
        super().__init__(inner)
        self._lock = threading.Lock()  # one thread may expect while another fetches
        self._coming: dict[bytes, Future[Columns | Deferred]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return EarlyRequests, (self.inner,)

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        future = background.submit(functools.partial(self.inner.fetch, indices, epochs))
        with self._lock:
            self._coming.pop(indices.tobytes(), None)  # from before a restore; it may have failed
            self._coming[indices.tobytes()] = future
            if len(self._coming) > 2 * RANGE_STEPS_AHEAD:
                del self._coming[next(iter(self._coming))]

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        with self._lock:
            future = self._coming.pop(indices.tobytes(), None)
        return self.inner.fetch(indices, epochs) if future is None else future.result()


class RequestsByBlock(Wrapper):
    """A remote reader that has no blocks of its own, read so many `rows` to a request."""

    def __init__(self, inner: Reader, rows: np.ndarray, name: str) -> None:
        super().__init__(inner)
        each = -(-inner.layout.remote_bytes // len(inner)) + RECORD_OVERHEAD
        load = functools.partial(_load, inner, np.append(0, np.cumsum(rows)))
        self._blocks = BlockCache(name, rows.tolist(), (rows * each).tolist(), load)
        self.layout = dataclasses.replace(inner.layout, blocks=self._blocks, block_spread=1)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        items: list[Any] = [None] * len(indices)
        columns: list[np.ndarray] = []
        for block, places, rows in self._blocks.pick(indices):
            if isinstance(block, Deferred):
                for place, row in zip(places.tolist(), rows.tolist()):
                    items[place] = block.items[row]
                continue
            leaves, treedef = trees.flatten(block.tree)
            columns = columns or [np.empty((len(indices), *x.shape[1:]), x.dtype) for x in leaves]
            for column, leaf in zip(columns, leaves):
                column[places] = leaf[rows]
        if columns:
            return Columns(treedef.unflatten(columns), len(indices))
        return Deferred(block.make, items)


def _load(reader: Reader, starts: np.ndarray, block: int) -> tuple[Columns | Deferred, int]:
    indices = np.arange(starts[block], starts[block + 1])
    fetched = reader.fetch(indices, np.zeros_like(indices))
    if isinstance(fetched, Columns):
        return fetched, sum(leaf.nbytes for leaf in trees.flatten(fetched.tree)[0])
    return fetched, sum(len(record.data) + RECORD_OVERHEAD for record in fetched.items)
