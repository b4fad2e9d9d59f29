"""The one way from indices to a batch: fetch, decode, transform, and only then stack."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.grouping import rows_by_value
from hostglobal.loading.parts import Part, label
from hostglobal.order.positions import Located
from hostglobal.order.shuffle import derive_key, example_rng
from hostglobal.plan.rules import Rule
from hostglobal.sources.adapters import filtered
from hostglobal.sources.collate import Collated, Piece, collate
from hostglobal.sources.examples import Columns, Deferred, Examples, keep, one_by_one
from hostglobal.streaming import ambient

logger = logging.getLogger("hostglobal")

Transform = Callable[[Any, np.random.Generator], Any]
_Fetched = tuple[np.ndarray, Columns | Deferred]  # one part's rows of the batch, and its examples
_COMPARED_AT_ONCE = 64


class Reader:
    """A picklable function from located examples to a batch that is the caller's own."""

    def __init__(
        self,
        parts: Sequence[Part],
        rule: Rule,
        *,
        x64: bool,
        seed: int = 0,
        transform: Transform | None = None,
        threads: int = 1,
    ) -> None:
        self._parts = parts
        self._rule = rule
        self._x64 = x64
        self._key = derive_key(seed, "transform")
        self._transform = transform
        self._threads = threads
        self.steps_ahead = min(filter(None, (p.source.steps_ahead for p in parts)), default=0)

    def __call__(self, where: Located) -> Collated:
        fetched = self._fetch(where)
        ready = self._transform is None and all(type(each) is Columns for _, each in fetched)
        rows = len(where.indices)
        threads = 1 if ready else min(self._threads, rows)
        shares = [(rows * i // threads, rows * (i + 1) // threads) for i in range(threads)]
        done = _in_threads([functools.partial(self._prepare, where, fetched, *s) for s in shares])
        if any(reused for _, reused in done):
            logger.warning(
                "A source or a transform reuses one buffer for its results, which threads would "
                "overwrite. Going on with read_threads=1; return new arrays to use more."
            )
            self._threads = 1
            return self(where)
        pieces = [piece for each, _ in done for piece in each]
        return collate(pieces, self._rule, functools.partial(self._name, where), x64=self._x64)

    def expect(self, where: Located) -> None:
        """Tells the sources what a later call will ask for."""
        for part, rows in rows_by_value(where.parts):
            self._parts[part].source.expect(where.indices[rows], where.epochs[rows])

    def check_alike(self, group: Sequence[int], step: Located) -> None:
        """Stacks an example of each of these parts, so that a rare one ends no run hours in."""
        if self._transform is not None:  # which may well make them alike
            return
        firsts = np.zeros(len(self._parts), np.int64)
        firsts[step.parts] = step.indices  # their blocks are wanted anyway
        for start in range(1, len(group), _COMPARED_AT_ONCE):
            parts = np.array([group[0], *group[start : start + _COMPARED_AT_ONCE]])
            where = Located(0 * parts, parts, 0 * parts, firsts[parts])
            pieces, _ = self._prepare(where, self._fetch(where), 0, len(parts))
            collate(pieces, self._rule, functools.partial(self._name, where))

    def _fetch(self, where: Located) -> list[_Fetched]:
        if len(self._parts) == 1:
            fetched = self._parts[0].source.fetch(where.indices, where.epochs)
            return [(np.arange(len(where.indices)), fetched)]
        return [
            (rows, self._parts[part].source.fetch(where.indices[rows], where.epochs[rows]))
            for part, rows in rows_by_value(where.parts)
        ]

    def _prepare(
        self, where: Located, fetched: Sequence[_Fetched], start: int, stop: int
    ) -> tuple[list[Piece], bool]:
        """One thread's share of the fetched rows, and whether it saw a buffer being reused."""
        pieces: list[Piece] = []
        is_shared = stop - start < len(where.indices)
        for rows, each in fetched:
            first, last = max(start, 0), min(stop, len(rows))
            if first < last:
                pieces.append((rows[first:last], each.part(first, last)))
            start, stop = start - len(rows), stop - len(rows)
        reused = is_shared and _any_written_over(pieces)
        if self._transform is not None:
            all_rows = np.concatenate([rows for rows, _ in pieces])
            examples = [example for _, each in pieces for example in one_by_one(each)]
            order = np.argsort(all_rows)
            pieces = [(all_rows[order], keep(self._transformed(where, all_rows, examples, order)))]
            reused |= is_shared and _any_written_over(pieces)
        return pieces, reused

    def _transformed(
        self, where: Located, rows: np.ndarray, examples: list[Any], order: np.ndarray
    ) -> Iterator[Any]:
        assert self._transform is not None
        for i, position in zip(order.tolist(), where.positions[rows[order]].tolist()):
            try:
                result = self._transform(examples[i], example_rng(self._key, position))
            except Exception as error:
                error.add_note(
                    f"(while transforming the example at index {self._name(where, rows[i])})"
                )
                raise
            if result is None:
                raise filtered(f"the transform returned None at index {self._name(where, rows[i])}")
            examples[i] = None
            yield result

    def _name(self, where: Located, row: int) -> str:
        """What errors call an example."""
        name = self._parts[where.parts[row]].name
        return f"{where.indices[row]}" + ("" if name is None else f" of {label(name)}")


def _any_written_over(pieces: Sequence[Piece]) -> bool:
    return any(type(each) is Examples and each.were_written_over() for _, each in pieces)


def _in_threads(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Runs jobs side by side. An executor would not do: a stuck thread of its blocks the exit."""
    if len(jobs) == 1:
        return [jobs[0]()]
    results: list[Any] = [None] * len(jobs)
    errors: dict[int, BaseException] = {}
    settings = ambient.capture()

    def run(i: int) -> None:
        try:
            with ambient.applied(settings):
                results[i] = jobs[i]()
        except BaseException as error:
            errors[i] = error

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(1, len(jobs))]
    for thread in threads:
        thread.start()
    run(0)
    if isinstance(errors.get(0), KeyboardInterrupt):  # which must work beside a stuck thread too
        raise errors[0]
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return results
