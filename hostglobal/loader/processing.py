"""Decodes and transforms examples, and reads their `Lazy` leaves. Threads or workers share this.

An `ExampleProcessor` is given a few fetched examples at a time. It does not raise when one of them
fails, since it may be in a worker, which cannot tell what the example is called. It records a
`Failure`, and `BatchReader.assemble` in read.py then skips the row or raises the error.
"""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hostglobal.base.errors import BadRecordError, HostGlobalError
from hostglobal.base.permutations import example_rngs
from hostglobal.data.examples.combining import pop_failed_row
from hostglobal.data.examples.containers import Columns, Deferred, Examples, example_at, one_by_one
from hostglobal.data.examples.copying import copy_example
from hostglobal.data.examples.stacking import keep_stacked
from hostglobal.data.lazy.array import Lazy

if TYPE_CHECKING:  # it needs JAX, which `hostglobal prepare` does without
    from hostglobal.loader.lazy_leaves import LazyReader

Transform = Callable[[Any, np.random.Generator], Any]
Unprocessed = Columns | Deferred | Examples  # what a dataset has fetched, or some rows of that

_SYSTEM_ERRORS = (ConnectionError, TimeoutError, FileNotFoundError, PermissionError)


class Seats(NamedTuple):
    """Where some examples will lie in their batch, which decides what is read of a `Lazy`."""

    rows: np.ndarray  # of the global batch, or of its micro-batches
    size: int  # the rows of that
    length: int | None  # of the first `Pad`, under a `Budget`

    def select(self, places: np.ndarray) -> "Seats":
        return self._replace(rows=self.rows[places])


class ReuseCheck(NamedTuple):
    """The first result of a source or a transform, and a copy of it.

    If the two differ later, the code reuses one buffer for its results, and so is not safe on
    several threads.
    """

    result: Any
    copy: Any


@dataclasses.dataclass
class Failure:
    """Why an example gave no row."""

    error: BaseException | None  # None if the transform returned None
    stage: str  # such as "decoding" or "transforming"
    is_on_every_host: bool = True  # that has its row; only then can it be skipped
    worker_traceback: str = ""  # as text, since pickling an error drops its own


@dataclasses.dataclass
class Processed:
    """The examples that succeeded, and for each of the others, its row and its failure."""

    examples: Examples | Columns
    failures: dict[int, Failure] = dataclasses.field(default_factory=dict)
    decode_seconds: float = 0.0
    transform_seconds: float = 0.0
    reuse_checks: list[ReuseCheck] = dataclasses.field(default_factory=list)
    wasted_loads: int = 0  # of blocks, in a worker
    fetch_seconds: float = 0.0  # in which `finish` waited
    # Waits for the `Lazy` leaves that come from a store, and gives any further failures.
    unfinished: Callable[[], dict[int, Failure]] | None = None

    def finish(self) -> None:
        """Waits until the examples have all their values."""
        if self.unfinished is not None:
            start = time.perf_counter()
            self.failures |= self.unfinished()
            self.unfinished = None
            self.fetch_seconds = time.perf_counter() - start


def is_examples_fault(error: BaseException | None) -> bool:
    """Whether the example itself is bad, so that `skip_bad` may skip it.

    An error of a disk, a network or the installation is not: another try might succeed.
    """
    if isinstance(error, HostGlobalError):
        return isinstance(error, BadRecordError)
    if isinstance(error, OSError):  # decoders raise it too, but with no errno
        return error.errno is None and not isinstance(error, _SYSTEM_ERRORS)
    return isinstance(error, Exception) and not isinstance(error, MemoryError | ImportError)


@dataclasses.dataclass(frozen=True)
class ExampleProcessor:
    """A picklable function that decodes fetched examples, and then transforms each.

    Attributes:
      transform: The user's, if there is one.
      key: With an example's position in the stream, it seeds the transform's `rng`.
      skips: Whether to go on after a bad example. Any other failure stops the work.
      lazy_reader: Reads the `Lazy` leaves of the results. Without one, they stay as they are.
    """

    transform: Transform | None
    key: int
    skips: bool
    lazy_reader: "LazyReader | None" = None

    def __call__(
        self,
        examples: Unprocessed,
        positions: list[int],
        seats: Seats | None = None,
        *,
        on_threads: bool = False,
    ) -> Processed:
        """Processes the examples at `positions`. With no `seats`, only their shapes are wanted.

        With `on_threads`, it also makes reuse checks, and leaves it to the caller to `finish`. So
        the thread starts on later steps' examples while these wait for a store.
        """
        start = time.perf_counter()
        failures: dict[int, Failure] = {}
        if isinstance(examples, Deferred):
            examples = self._decode(examples, failures)
        processed = Processed(examples, failures)
        if on_threads and isinstance(examples, Examples) and examples.first_as_given is not None:
            # The example is copied once more, since the transform may edit it.
            processed.reuse_checks.append(
                ReuseCheck(examples.first_as_given, copy_example(examples[0]))
            )
        decoded_at = time.perf_counter()
        processed.decode_seconds = decoded_at - start

        if self.transform is not None and examples:
            self._transform(processed, positions, on_threads)
            processed.transform_seconds = time.perf_counter() - decoded_at

        # Reading a `Lazy` counts as decoding, since the same threads or workers speed it up.
        if Lazy.has_been_made and self.lazy_reader is not None:
            transformed_at = time.perf_counter()
            self.lazy_reader.start(processed, seats)
            processed.decode_seconds += time.perf_counter() - transformed_at
        if not on_threads:
            processed.finish()
        return processed

    def may_skip(self, error: BaseException) -> bool:
        """Whether the work goes on without an example that has raised this."""
        return self.skips and is_examples_fault(error)

    def _decode(self, deferred: Deferred, failures: dict[int, Failure]) -> Examples | Columns:
        """Decodes all items at once, or if one is bad, each alone to find out which."""
        try:
            return deferred.make(deferred.items)
        except Exception as error:
            if not self.may_skip(error):
                failed_row = pop_failed_row(error)
                if failed_row is None:
                    raise
                failures[failed_row] = Failure(error, "decoding")  # so that the error names it
                return Examples()

        examples = Examples()
        for row in range(len(deferred.items)):
            try:
                examples += one_by_one(deferred.part(row, row + 1))
            except Exception as error:
                if not is_examples_fault(error):
                    raise
                failures[row] = Failure(error, "decoding")
        return examples

    def _transform(self, processed: Processed, positions: list[int], on_threads: bool) -> None:
        """Replaces the decoded examples with the transform's results."""
        rows: Sequence[int] = range(len(positions))
        if processed.failures:
            rows = [row for row in rows if row not in processed.failures]
            positions = [positions[row] for row in rows]

        examples = one_by_one(processed.examples)
        results = self._results(examples, rows, positions, processed.failures)
        first = next(results, None)
        if first is None:
            processed.examples = Examples()
            return

        kept = keep_stacked(first, results, most=len(rows))
        processed.examples = kept
        if on_threads:
            first_kept = example_at(kept, 0) if isinstance(kept, Columns) else kept[0]
            processed.reuse_checks.append(ReuseCheck(first, first_kept))

    def _results(
        self,
        examples: list[Any],
        rows: Sequence[int],
        positions: list[int],
        failures: dict[int, Failure],
    ) -> Iterator[Any]:
        """Yields the transform's result for each example, and adds to `failures`."""
        transform = self.transform
        assert transform is not None
        rngs = example_rngs(self.key, positions)

        examples.reverse()  # they are popped, so that each is freed once it is done with
        for row in rows:
            try:
                result = transform(examples.pop(), next(rngs))
            except Exception as error:
                failures[row] = Failure(error, "transforming")
                if self.may_skip(error):
                    continue
                return
            if result is None:
                failures[row] = Failure(None, "transforming")
                return
            yield result
