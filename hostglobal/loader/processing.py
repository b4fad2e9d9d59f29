"""Decodes and transforms examples. Threads or worker processes can share this work."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.errors import BadRecordError, HostGlobalError
from hostglobal.base.permutations import example_rngs
from hostglobal.data.examples.containers import Columns, Deferred, Examples, one_by_one
from hostglobal.data.examples.copying import own
from hostglobal.data.examples.stacking import keep_stacked

Transform = Callable[[Any, np.random.Generator], Any]
Given = Columns | Deferred | Examples  # what a source has fetched, or some rows of that
# The first result of a source or a transform, and a copy of that result. If the two differ later,
# the code reuses one buffer for its results, and so is not safe on several threads.
ReuseCheck = tuple[Any, Any]


@dataclasses.dataclass
class Failure:
    """Why an example gave no row."""

    error: BaseException | None  # None if the transform returned None
    doing: str  # "decoding" or "transforming"


@dataclasses.dataclass
class Prepared:
    """The examples that succeeded, and for each of the others, its row and its failure."""

    examples: Examples | Columns
    failures: dict[int, Failure] = dataclasses.field(default_factory=dict)
    decode_seconds: float = 0.0
    transform_seconds: float = 0.0
    reuse_checks: list[ReuseCheck] = dataclasses.field(default_factory=list)
    wasted_loads: int = 0  # of blocks, in a worker


def is_examples_fault(error: BaseException | None) -> bool:
    """Whether the example itself is bad, so that `skip_bad` may skip it.

    An error of a disk, a network or the installation is not: another try might succeed.
    """
    if isinstance(error, HostGlobalError):
        return isinstance(error, BadRecordError)
    if isinstance(error, OSError):  # decoders raise it too, but with no errno
        return error.errno is None and not isinstance(error, _SYSTEM_ERRORS)
    return isinstance(error, Exception) and not isinstance(error, MemoryError | ImportError)


_SYSTEM_ERRORS = (ConnectionError, TimeoutError, FileNotFoundError, PermissionError)


@dataclasses.dataclass(frozen=True)
class ExampleProcessor:
    """A picklable function that decodes fetched examples, and then transforms each."""

    transform: Transform | None
    key: int  # with an example's position in the stream, it seeds the transform's `rng`
    skips: bool  # whether to go on after a bad example; any other failure stops the work

    def __call__(self, given: Given, positions: list[int], *, on_threads: bool = False) -> Prepared:
        """Prepares the examples at `positions`. With `on_threads`, it also makes reuse checks."""
        start, done = time.perf_counter(), Prepared(Examples())
        done.examples = self._decoded(given, done) if isinstance(given, Deferred) else given
        if on_threads and (as_given := getattr(done.examples, "first_as_given", None)) is not None:
            done.reuse_checks.append((as_given, own(done.examples[0])))
        done.decode_seconds = time.perf_counter() - start
        if self.transform is not None and done.examples:
            rows: Sequence[int] = range(len(positions))
            if done.failures:
                rows = [row for row in rows if row not in done.failures]
                positions = [positions[row] for row in rows]
            results = self._transformed(one_by_one(done.examples), rows, positions, done)
            first = next(results, None)
            done.examples = Examples() if first is None else keep_stacked(first, results, len(rows))
            if on_threads and first is not None:
                kept = (
                    done.examples if isinstance(done.examples, list) else done.examples.part(0, 1)
                )
                done.reuse_checks.append((first, one_by_one(kept)[0]))
            done.transform_seconds = time.perf_counter() - start - done.decode_seconds
        return done

    def _decoded(self, given: Deferred, done: Prepared) -> Examples | Columns:
        """Decodes all items at once, or if one is bad, each alone to find out which."""
        try:
            return given.make(given.items)
        except Exception as error:
            if not (self.skips and is_examples_fault(error)):
                if (row := getattr(error, "failed_row", None)) is None:
                    raise
                done.failures[row] = Failure(error, "decoding")  # so that the error names it
                return Examples()
        examples = Examples()
        for row in range(len(given.items)):
            try:
                examples += one_by_one(given.part(row, row + 1))
            except Exception as error:
                if not is_examples_fault(error):
                    raise
                done.failures[row] = Failure(error, "decoding")
        return examples

    def _transformed(
        self, examples: list[Any], rows: Sequence[int], positions: list[int], done: Prepared
    ) -> Iterator[Any]:
        """Yields the transform's results, and records its failures in `done`."""
        transform, rngs = self.transform, example_rngs(self.key, positions)
        assert transform is not None
        examples.reverse()  # so that each is freed once it is done with
        for row in rows:
            try:
                result = transform(examples.pop(), next(rngs))
            except Exception as error:
                done.failures[row] = Failure(error, "transforming")
                if self.skips and is_examples_fault(error):
                    continue
                return
            if result is None:
                done.failures[row] = Failure(None, "transforming")
                return
            yield result
