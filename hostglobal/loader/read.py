"""The one way from located examples to a batch.

1. *Fetch* each part's examples from its dataset.
2. *Process* them: decode and transform (processing.py), and read what is lazy (lazy_leaves.py).
3. *Assemble* the batch: deal with the examples that failed, and stack the others (collate.py).

Calling a `BatchReader` does all three on one thread. workers/parallel.py calls the same methods,
but shares out the second.
"""

import functools
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from hostglobal.arrays.plan.keys import Keys
from hostglobal.arrays.plan.leaves import PartlyRead
from hostglobal.arrays.plan.rules import Rule
from hostglobal.base.errors import printable, summarise
from hostglobal.base.grouping import rows_by_value
from hostglobal.data.examples.containers import Columns, Deferred
from hostglobal.data.examples.stacking import Piece
from hostglobal.data.sources.adapters import filtered
from hostglobal.loader.collate import Collated, collate
from hostglobal.loader.order.positions import Located
from hostglobal.loader.parts import Part, name_example
from hostglobal.loader.processing import ExampleProcessor, Failure, Processed, Seats
from hostglobal.loader.steering.exclusions import blanked

# The fetches of a step that were started early (read_ahead.py), by the part's number.
Requests = dict[int, Future[Columns | Deferred]]
# The segments to turn into padding, by the row of a step's `Located`.
Blanks = Mapping[int, Sequence[int]]


class Fetched(NamedTuple):
    """Some rows of a batch, which are all of one part."""

    part: int
    rows: np.ndarray
    examples: Columns | Deferred


class StageSeconds(NamedTuple):
    """The time spent on each stage of reading a step, summed over threads or workers."""

    fetch: float
    decode: float
    transform: float
    stack: float


class Read(NamedTuple):
    """What reading one step gave."""

    batch: Any  # of the rows that are not lost; None if all are
    untyped_leaves: set[str]  # its lifted leaves that are made of Python numbers alone
    lost: dict[int, str]  # by row, what became of it
    seconds: StageSeconds
    partly_read: tuple[PartlyRead, ...]


class BatchReader:
    """A function from located examples to a batch that is the caller's own.

    Args:
      parts: Whose datasets have the examples.
      rule: The partition of each leaf.
      processor: Decodes and transforms.
      x64: Whether 64 bits stay so on a device.
      ragged: The keys of the leaves that will be padded, which are left as lists of rows.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        rule: Rule,
        processor: ExampleProcessor,
        *,
        x64: bool,
        ragged: Collection[Keys] = (),
    ) -> None:
        self.parts = parts
        self.processor = processor
        self._rule = rule
        self._x64 = x64
        self._ragged = ragged

    def __call__(
        self,
        where: Located,
        requests: Requests | None = None,
        blanks: Blanks | None = None,
        seats: Seats | None = None,
        *,
        is_strict: bool = False,
    ) -> Read:
        """Reads one step on this thread. The options are those of its three stages."""
        start = time.perf_counter()
        fetched = self.fetch(where, requests, blanks)
        fetch_seconds = time.perf_counter() - start
        return self.assemble(
            where, self.process(where, fetched, seats), fetch_seconds, is_strict=is_strict
        )

    def fetch(
        self, where: Located, requests: Requests | None = None, blanks: Blanks | None = None
    ) -> list[Fetched]:
        """Fetches the examples of each part that has rows in a step, or waits for its request.

        A request is taken out of `requests`, since its examples may then be written to. So a step
        that has to be read again is fetched anew.
        """
        # With one part, the rows need no sorting out.
        if len(self.parts) == 1 and not requests and not blanks:
            examples = self.parts[0].dataset.fetch(where.indices, where.epochs)
            return [Fetched(0, np.arange(len(where.indices)), examples)]

        fetched = []
        for part, rows in rows_by_value(where.parts):
            request = requests.pop(part, None) if requests else None
            if request is None:
                examples = self.parts[part].dataset.fetch(where.indices[rows], where.epochs[rows])
            else:
                examples = request.result()
            if blanks:
                examples = self._blanked(part, rows, examples, blanks)
            fetched.append(Fetched(part, rows, examples))
        return fetched

    def _blanked(
        self, part: int, rows: np.ndarray, examples: Columns | Deferred, blanks: Blanks
    ) -> Columns | Deferred:
        segments = {place: blanks[row] for place, row in enumerate(rows.tolist()) if row in blanks}
        if not segments:
            return examples
        layout = self.parts[part].dataset.row_layout
        assert layout is not None
        return blanked(examples, segments, layout)

    def process(
        self, where: Located, fetched: Sequence[Fetched], seats: Seats | None = None
    ) -> list[tuple[np.ndarray, Processed]]:
        """Decodes and transforms on this thread. Each result comes after its rows."""
        results = []
        for _, rows, examples in fetched:
            positions = where.positions[rows].tolist()
            own_seats = None if seats is None else seats.select(rows)
            results.append((rows, self.processor(examples, positions, own_seats)))
        return results

    def assemble(
        self,
        where: Located,
        results: Sequence[tuple[np.ndarray, Processed]],
        fetch_seconds: float,
        *,
        is_strict: bool = False,
    ) -> Read:
        """Makes the batch, or raises the error of its first row that may not be skipped.

        Args:
          where: The step's examples.
          results: What processing gave, each after its rows.
          fetch_seconds: How long fetching took.
          is_strict: Whether to refuse int32 beside int64, even if a device would make them alike.
        """
        start = time.perf_counter()
        pieces: list[Piece] = []
        failures = {}
        decode_seconds = 0.0
        transform_seconds = 0.0
        for rows, processed in results:
            pieces.append((rows, processed.examples))
            for row_in_piece, failure in processed.failures.items():
                failures[int(rows[row_in_piece])] = failure
            fetch_seconds += processed.fetch_seconds
            decode_seconds += processed.decode_seconds
            transform_seconds += processed.transform_seconds

        lost = {}
        for row in sorted(failures):
            lost[row] = self._skip_or_raise(where, row, failures[row])
        if lost:
            kept_rows = np.setdiff1d(np.arange(len(where.indices)), list(lost))
            pieces = _closed_up(pieces, kept_rows)
            where = where.select(kept_rows)

        collated = Collated(batch=None, untyped_leaves=set(), partly_read=())
        if pieces:
            name = functools.partial(self.name, where)
            x64 = self._x64 or is_strict
            collated = collate(pieces, self._rule, name, x64=x64, ragged=self._ragged)

        stack_seconds = time.perf_counter() - start
        seconds = StageSeconds(fetch_seconds, decode_seconds, transform_seconds, stack_seconds)
        return Read(collated.batch, collated.untyped_leaves, lost, seconds, collated.partly_read)

    def _skip_or_raise(self, where: Located, row: int, failure: Failure) -> str:
        """Gives what to log of a row that may be skipped, and raises the error of any other."""
        name = self.name(where, row)
        if failure.error is None:
            raise filtered(f"the transform returned None at index {name}")

        work = f"{failure.stage} the example at index {name}"
        if not (failure.is_on_every_host and self.processor.may_skip(failure.error)):
            failure.error.add_note(printable(f"(while {work})"))
            raise failure.error
        summary = summarise(failure.error, most=300).replace("\n", " ")
        return f"{work} raised {summary}"

    def name(self, where: Located, row: int) -> str:
        """What errors call the example in a row."""
        return name_example(self.parts[where.parts[row]], where.indices[row])


def _closed_up(pieces: Sequence[Piece], kept_rows: np.ndarray) -> list[Piece]:
    """The pieces of a batch that has only its `kept_rows`, which are numbered anew from 0."""
    closed_up = []
    for rows, examples in pieces:
        new_rows = kept_rows.searchsorted(np.intersect1d(rows, kept_rows))
        if len(new_rows):
            closed_up.append((new_rows, examples))
    return closed_up
