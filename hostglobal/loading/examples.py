"""The stream of examples, addressed by position.

A *position* counts examples from the start of the stream, over all epochs and parts of a mix.
An *index* is where an example lies in its source.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.loading import order
from hostglobal.loading.mix import Mix, interleave, parts_of
from hostglobal.loading.parts import Part, check_not_filtered, snapshot
from hostglobal.sources.batches import merge, stack, unstack

Transform = Callable[[Any, np.random.Generator], Any]


class Located(NamedTuple):
    """Where to find the examples at some positions."""

    positions: np.ndarray
    parts: np.ndarray
    indices: np.ndarray

    def select(self, rows: Any) -> "Located":
        return Located(self.positions[rows], self.parts[rows], self.indices[rows])


class Examples:
    def __init__(
        self, source: Any, *, shuffle: bool, seed: int, transform: Transform | None, threads: int
    ) -> None:
        def key(purpose: str) -> int | None:
            return order.derive_key(seed, purpose) if shuffle else None

        self._transform = transform
        self._transform_key = order.derive_key(seed, "transform")
        self._threads = threads
        self.length: int | None = None  # of an epoch, if the stream has epochs
        if isinstance(source, Mix):
            named = parts_of(source)
            self._names = [name for name, _, _ in named]
            self._parts = [Part(s, key(f"order/{name}"), f'part "{name}"') for name, s, _ in named]
            self._weights = [weight for _, _, weight in named]
            parts = [[part.length, part.fingerprint] for part in self._parts]
            self.fingerprint: str | None = digest_of([self._names, self._weights, parts])
        else:
            part = Part(source, key("order"))
            self._names, self._parts, self._weights = [], [part], [1]
            self.length = None if part.endless else part.length
            self.fingerprint = part.fingerprint

    def sample(self) -> str:
        return digest_of([part.sample() for part in self._parts])

    def locate(self, positions: np.ndarray) -> Located:
        parts, places = interleave(positions, self._weights)
        indices = np.empty_like(positions)
        for part, rows in self._by_part(parts):
            indices[rows] = part.indices(places[rows])
        return Located(positions, parts, indices)

    def names(self, where: Located) -> Sequence[object]:
        """What errors call each of these examples."""
        indices: list[int] = where.indices.tolist()
        if not self._names:
            return indices
        return [f'{i} of part "{self._names[p]}"' for i, p in zip(indices, where.parts.tolist())]

    def read(self, where: Located) -> tuple[Any, bool]:
        """The examples, stacked; and whether their arrays are new, so that nobody else has them."""
        groups = self._by_part(where.parts)
        shares_decoding = self._threads > 1 and any(part.decodes for part, _ in groups)
        examples: list[Any] | None = None
        if not shares_decoding and all(part.reads_batches for part, _ in groups):
            batches = [part.read_batch(where.indices[rows]) for part, rows in groups]
            if self._transform is None:
                if len(groups) == 1:
                    return batches[0], groups[0][0].gives_new_arrays
                if (merged := merge(batches, [rows for _, rows in groups])) is not None:
                    return merged, True
            examples = _in_row_order(
                [(rows, unstack(batch, len(rows))) for (_, rows), batch in zip(groups, batches)]
            )
        chunks = np.array_split(np.arange(len(where.indices)), min(self._threads, len(where.parts)))
        done = _in_threads([functools.partial(self._prepare, where, c, examples) for c in chunks])
        return stack([example for chunk in done for example in chunk], self.names(where)), True

    def _by_part(self, parts: np.ndarray) -> list[tuple[Part, np.ndarray]]:
        if len(self._parts) == 1:
            return [(self._parts[0], np.arange(len(parts)))]
        return [(self._parts[i], np.flatnonzero(parts == i)) for i in np.unique(parts).tolist()]

    def _prepare(self, where: Located, rows: np.ndarray, read: list[Any] | None) -> list[Any]:
        """Some rows' examples, read unless they have been, and transformed."""
        where = where.select(rows)
        if read is not None:
            examples = [read[row] for row in rows.tolist()]
        else:
            groups = self._by_part(where.parts)
            examples = _in_row_order([(r, p.read_examples(where.indices[r])) for p, r in groups])
        if self._transform is None:
            return examples
        for i, (position, name) in enumerate(zip(where.positions.tolist(), self.names(where))):
            rng = order.example_rng(self._transform_key, position)
            try:
                examples[i] = self._transform(snapshot(examples[i]), rng)
            except Exception as error:
                error.add_note(f"(while transforming the example at index {name})")
                raise
            check_not_filtered(examples[i], f"the transform returned None at index {name}")
        return examples


def _in_row_order(groups: Sequence[tuple[np.ndarray, list[Any]]]) -> list[Any]:
    by_row = {row: each for rows, examples in groups for row, each in zip(rows.tolist(), examples)}
    return [by_row[row] for row in range(len(by_row))]


def _in_threads(jobs: Sequence[Callable[[], list[Any]]]) -> list[list[Any]]:
    """Runs jobs side by side. An executor would not do: a stuck thread of its blocks the exit."""
    results: list[list[Any]] = [[] for _ in jobs]
    errors: dict[int, BaseException] = {}

    def run(i: int) -> None:
        try:
            results[i] = jobs[i]()
        except BaseException as error:
            errors[i] = error

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(1, len(jobs))]
    for thread in threads:
        thread.start()
    results[0] = jobs[0]()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return results
