"""The one way from indices to a batch: fetch, decode, transform, and only then stack."""

import functools
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.arrays.plan.rules import Rule
from hostglobal.base.errors import printable, summarise
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.examples.containers import Columns, Deferred
from hostglobal.data.sources.adapters import filtered
from hostglobal.io.cache import blocks
from hostglobal.loader.collate import collate
from hostglobal.loader.order.positions import Located
from hostglobal.loader.parts import Part, name_part
from hostglobal.loader.processing import ExampleProcessor, Failure, Prepared, is_examples_fault
from hostglobal.loader.read_ahead import RANGE_STEPS_AHEAD


class Fetched(NamedTuple):
    """Some rows of a batch, which are all of one part."""

    part: int
    rows: np.ndarray
    given: Columns | Deferred


class Read(NamedTuple):
    batch: Any  # of the rows that are not lost; None if all are
    untyped_leaves: set[str]  # its lifted leaves that are made of Python numbers alone
    lost: dict[int, str]  # by row, what became of it
    seconds: tuple[float, ...]  # of fetching, decoding, transforming and stacking


class BatchReader:
    """A picklable function from located examples to a batch that is the caller's own.

    The leaves that are `ragged`, by their keys, are left as lists of rows.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        rule: Rule,
        prepare: ExampleProcessor,
        *,
        x64: bool,
        ragged: Collection[tuple[str, ...]] = (),
    ) -> None:
        self.parts, self.prepare = parts, prepare
        self._rule = rule
        self._x64 = x64
        self._ragged = ragged
        storages = [part.dataset.storage for part in parts]
        self.steps_ahead = 0  # how long before a step its datasets want to be told of it
        if any(each.remote_bytes and not each.is_read_by_block for each in storages):
            self.steps_ahead = RANGE_STEPS_AHEAD
        elif any(each.is_read_by_block for each in storages):
            self.steps_ahead = blocks.STEPS_AHEAD

    def __call__(self, where: Located, *, is_strict: bool = False) -> Read:
        start, fetched = time.perf_counter(), self.fetch(where)
        seconds = time.perf_counter() - start
        done = [(x.rows, self.prepare(x.given, where.positions[x.rows].tolist())) for x in fetched]
        return self.assemble(where, done, seconds, is_strict=is_strict)

    def expect(self, where: Located) -> None:
        """Tells the sources what a later call will ask for."""
        for part, rows in rows_by_value(where.parts):
            self.parts[part].dataset.prefetch(where.indices[rows], where.epochs[rows])

    def fetch(self, where: Located) -> list[Fetched]:
        if len(self.parts) == 1:
            given = self.parts[0].dataset.fetch(where.indices, where.epochs)
            return [Fetched(0, np.arange(len(where.indices)), given)]
        return [
            Fetched(n, rows, self.parts[n].dataset.fetch(where.indices[rows], where.epochs[rows]))
            for n, rows in rows_by_value(where.parts)
        ]

    def assemble(
        self,
        where: Located,
        done: Sequence[tuple[np.ndarray, Prepared]],
        fetch_seconds: float,
        *,
        is_strict: bool = False,
    ) -> Read:
        """The batch, from what was prepared. If it `is_strict`, int32 and int64 are unlike."""
        start = time.perf_counter()
        failures = {int(rows[i]): x for rows, each in done for i, x in each.failures.items()}
        lost = {row: self._lost(where, row, failures[row]) for row in sorted(failures)}
        pieces = [(rows, each.examples) for rows, each in done]
        seconds = (
            fetch_seconds,
            sum(each.decode_seconds for _, each in done),
            sum(each.transform_seconds for _, each in done),
        )
        if lost:
            kept = np.setdiff1d(np.arange(len(where.indices)), list(lost))
            places = [(kept.searchsorted(np.intersect1d(rows, kept)), x) for rows, x in pieces]
            where, pieces = where.select(kept), [piece for piece in places if len(piece[0])]
        if not pieces:
            return Read(None, set(), lost, (*seconds, 0.0))
        name = functools.partial(self.name, where)
        x64 = self._x64 or is_strict
        batch, untyped_leaves = collate(pieces, self._rule, name, x64=x64, ragged=self._ragged)
        return Read(batch, untyped_leaves, lost, (*seconds, time.perf_counter() - start))

    def _lost(self, where: Located, row: int, failure: Failure) -> str:
        """What to log of a row that may be skipped. It raises for any other."""
        name = f"the example at index {self.name(where, row)}"
        if failure.error is None:
            raise filtered(f"the transform returned None at index {self.name(where, row)}")
        if self.prepare.skips and is_examples_fault(failure.error):
            error = summarise(failure.error, most=300).replace("\n", " ")
            return f"{failure.doing} {name} raised {error}"
        failure.error.add_note(printable(f"(while {failure.doing} {name})"))
        raise failure.error

    def name(self, where: Located, row: int) -> str:
        """What errors call an example: its index, its part, and its file and record."""
        part, index = self.parts[where.parts[row]], where.indices[row : row + 1]
        text = f"{index[0]}" + ("" if part.name is None else f" of {name_part(part.name)}")
        first, *others = part.dataset.origins(index)[0]
        more = f" and {len(others)} more" * bool(others)
        return text + f", record {first['record']}{more} of {first['file']}" * bool(first["file"])
