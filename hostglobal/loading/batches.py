"""One host's part of each global batch: it reads only the rows that its leaves need."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import Lifter
from hostglobal.loading.examples import Examples, Located
from hostglobal.plan.partitions import Axes, row_axes
from hostglobal.plan.rows import row_shares
from hostglobal.plan.trees import OnHost
from hostglobal.sources.batches import check_not_ragged
from hostglobal.streaming.remainder import pad_rows
from hostglobal.streaming.steps import HostBatch

_LOCATED_AT_ONCE = 8192  # locating costs much the same for one row as for thousands


class HostBatches:
    """The steps from position `start` to `stop`, or for ever if that is None."""

    def __init__(
        self, examples: Examples, lifter: Lifter, batch_size: int, start: int, stop: int | None
    ) -> None:
        self._examples = examples
        self._lifter = lifter
        self._batch_size = batch_size
        self._position = start
        self._stop = stop
        held = {
            shares.axes: shares.indices(lifter.host, batch_size)
            for shares in row_shares(lifter.rule, lifter.grid).values()
        }
        everything = [np.arange(batch_size)]
        self._rows = _union(list(held.values()) or everything)
        # Each leaf's rows, as places in `_rows`. A "host" leaf (None) follows the row-split ones.
        split = [rows for axes, rows in held.items() if axes]
        own: dict[Axes | None, np.ndarray] = {**held, None: _union(split or everything)}  # type: ignore[dict-item]
        self._places = {axes: np.searchsorted(self._rows, rows) for axes, rows in own.items()}
        self._all_alike = all(len(rows) == len(self._rows) for rows in own.values())
        self._ahead: Iterator[Located] = iter(())

    def fetch(self) -> HostBatch | None:
        size = self._batch_size
        real_rows = size if self._stop is None else min(size, self._stop - self._position)
        if real_rows <= 0:
            return None
        where = self._locate()
        self._position += real_rows
        count = len(self._rows)
        if real_rows < size:
            count = int(np.searchsorted(self._rows, real_rows))
            where = where.select(slice(count))
        if count:
            batch, owned = self._examples.read(where)
        else:  # all padding, but in the shapes of an example of this step
            first = self._examples.locate(np.array([self._position - real_rows]))
            batch, owned = self._examples.read(first)

        with self._lifter.naming_host():
            leaves, treedef = self._lifter.flatten(batch, copy=not owned)
        for i, leaf in enumerate(leaves):
            if type(leaf) is np.ndarray and leaf.dtype.hasobject:
                path = self._lifter.partitions(leaves, treedef)[i][0]
                check_not_ragged(leaf, path, self._examples.names(where))
        if count < len(self._rows) or not self._all_alike:
            leaves = self._own_rows(leaves, treedef, count)
        return HostBatch(leaves, treedef, self._position, owned, real_rows)

    def _locate(self) -> Located:
        where = next(self._ahead, None)
        if where is None:
            rows = len(self._rows)
            starts = np.arange(max(1, _LOCATED_AT_ONCE // rows)) * self._batch_size + self._position
            located = self._examples.locate((starts[:, None] + self._rows).ravel())
            self._ahead = (
                located.select(slice(i * rows, (i + 1) * rows)) for i in range(len(starts))
            )
            where = next(self._ahead)
        return where

    def _own_rows(self, leaves: list[Any], treedef: PyTreeDef, count: int) -> list[Any]:
        """Gives each leaf its own rows, of which only those among the first `count` are real."""
        names = self._lifter.grid.axis_names
        result = []
        for (path, partition), leaf in zip(self._lifter.partitions(leaves, treedef), leaves):
            on_host = isinstance(leaf, OnHost)
            places = self._places[None if on_host else row_axes(partition, names, path)]
            real = places[places < count]
            if not on_host:
                result.append(pad_rows(leaf[real], len(places)))
            elif isinstance(leaf.value, list):
                result.append(OnHost([leaf.value[i] for i in real]))
            else:
                result.append(OnHost(leaf.value[real]))
        return result


def _union(rows: list[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate(rows))
