"""What makes a dataset in a bucket keep up: requests ahead of need, and fewer of them."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from hostglobal.data.dataset import (
    BlockLayout,
    Dataset,
)
from hostglobal.data.examples.columns import Column
from hostglobal.data.examples.combining import Gatherer
from hostglobal.data.examples.containers import Columns, Deferred, Unstacked, map_leaves
from hostglobal.data.examples.copying import own
from hostglobal.data.formats.records.by_record import RECORD_OVERHEAD
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.view import View, ViewShard
from hostglobal.io.cache.blocks import BlockCache
from hostglobal.io.storage import background

RANGE_STEPS_AHEAD = 8


class _WrappedShard(ViewShard["Wrapper"]):
    __slots__ = ()

    @property
    def key(self) -> Key | None:
        return self.source.key

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        return self.source.read_columns(names)


class Wrapper(View):
    """A dataset with the examples of another, at the same indices."""

    shard_type = _WrappedShard

    def __init__(self, inner: Dataset) -> None:
        super().__init__([inner])
        self.inner = inner

    @property
    def identity(self) -> Identity:
        return self.inner.identity

    @property
    def token_count(self) -> int | None:
        return self.inner.token_count


class EarlyRequests(Wrapper):
    """A remote dataset whose requests for a step go out some steps before it."""

    def __init__(self, inner: Dataset) -> None:
        super().__init__(inner)
        self._lock = threading.Lock()  # one thread may expect while another fetches
        self._coming: dict[bytes, Future[Columns | Deferred]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return EarlyRequests, (self.inner,)

    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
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
    """A remote dataset that has no blocks of its own, read so many `rows` to a request."""

    def __init__(self, inner: Dataset, rows: np.ndarray, name: str) -> None:
        super().__init__(inner)
        each = -(-inner.storage.remote_bytes // len(inner)) + RECORD_OVERHEAD
        load = functools.partial(_load, inner, np.append(0, np.cumsum(rows)))
        self._blocks = BlockCache(name, rows.tolist(), (rows * each).tolist(), load)
        self._gather = Gatherer()
        self.storage = dataclasses.replace(inner.storage, is_read_by_block=True)

    @property
    def blocks(self) -> BlockLayout:
        return BlockLayout(self._blocks)

    def prefetch(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        self._blocks.expect(indices)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Columns | Deferred:
        pieces = [(places, _rows_of(x, rows)) for x, places, rows in self._blocks.pick(indices)]
        return self._gather(pieces, len(indices))


def _rows_of(block: Columns | Deferred, rows: np.ndarray) -> Columns | Deferred:
    """Copies, since the block may be read again."""
    if isinstance(block, Deferred):
        return Deferred(block.make, [block.items[row] for row in rows.tolist()])

    def take(column: Any) -> Any:
        if isinstance(column, np.ndarray):
            return column[rows]
        return Unstacked(own(column[row]) for row in rows)

    return Columns(map_leaves(take, block.tree), len(rows))


def _load(dataset: Dataset, starts: np.ndarray, block: int) -> tuple[Columns | Deferred, int]:
    indices = np.arange(starts[block], starts[block + 1])
    fetched = dataset.fetch(indices, np.zeros_like(indices))
    return fetched, _size(fetched.tree if isinstance(fetched, Columns) else fetched.items)


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, bytes | str):
        return len(value) + RECORD_OVERHEAD // 2
    parts = value.values() if isinstance(value, dict) else value
    return sum(map(_size, parts)) if isinstance(value, dict | list | tuple) else 0
