"""Trying a user's code before step 0, and the check that a transform can be repeated.

A loader with workers tries it in one of them. The code may then open files or crash as it would in
a step, and the host's own copy of it stays as it was.
"""

import functools
import random
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from hostglobal.base.errors import ConfigError
from hostglobal.base.permutations import example_rng
from hostglobal.data.examples.containers import Columns, Deferred, Examples, one_by_one
from hostglobal.data.examples.copying import own
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.loader.order.positions import Located
from hostglobal.loader.processing import ExampleProcessor
from hostglobal.loader.read import BatchReader
from hostglobal.loader.spec import RANDOM_TRANSFORM
from hostglobal.loader.workers.processes import Workers

EXAMPLES_TRIED = 4

# A flip shows in only every other pair of calls, and a rare augmentation in far fewer.
_CALLS = 8  # for each example
_CALLS_IF_SUSPECT = 128  # if a global generator has been drawn from meanwhile
_MOST_SECONDS = 2.0  # for all of them, after the first call

Result = TypeVar("Result")


class Runner:
    """Calls a function of the loader's `ExampleProcessor` where examples are prepared."""

    def __init__(self, prepare: ExampleProcessor, workers: Workers | None) -> None:
        self._prepare = prepare
        self._workers = workers

    def __call__(self, function: Callable[[ExampleProcessor], Result]) -> Result:
        if self._workers is None:
            return function(self._prepare)
        result: Result = self._workers.call(function)
        return result


def check_repeatable(run: Runner, read: BatchReader, where: Located) -> None:
    """Refuses a transform that gives two results for one of these examples and one `rng`."""
    try:
        rows = [_fetched(read, where.select([row])) for row in range(len(where.indices))]
        row = run(functools.partial(_first_unrepeatable, rows, where.positions.tolist()))
    except Exception:  # it is reported when its step is read
        return
    if row is not None:
        raise ConfigError(
            f"transform gave two results for one example (at index {read.name(where, row)}) and "
            "one rng, so it draws on something else, such as np.random. Hosts or workers that are "
            "seeded alike would all draw the same numbers, and a restart would draw them again. "
            "Take every random number from its `rng` argument, or seed the other generator from "
            f'`rng` in each call. To keep it as it is, pass allow="{RANDOM_TRANSFORM}" to the '
            "loader."
        )


def _fetched(read: BatchReader, row: Located) -> Columns | Deferred:
    """One example. Where a source is in memory, a worker is sent the example and not the source."""
    part, _, given = read.fetch(row)[0]
    if isinstance(given, Deferred) and read.parts[part].dataset.storage.is_in_memory:
        return Deferred(Examples, one_by_one(given.part(0, 1)))
    return given


def _first_unrepeatable(
    rows: Sequence[Columns | Deferred], positions: Sequence[int], prepare: ExampleProcessor
) -> int | None:
    """The number of the first row on which the transform's results vary, if there is one."""
    generators_before = _global_generators()
    deadline = None
    for number, (row, position) in enumerate(zip(rows, positions)):
        try:
            trial = _Trial(row, position, prepare)
            deadline = deadline or time.monotonic() + _MOST_SECONDS
            is_suspect = _global_generators() != generators_before
            for _ in range(1, _CALLS_IF_SUSPECT if is_suspect else _CALLS):
                if not trial.repeats():
                    return number
                if time.monotonic() > deadline:
                    return None
        except Exception:  # a bad example is for its own step to report or skip
            continue
    return None


class _Trial:
    """One example, and the transform's first result for it."""

    def __init__(self, row: Columns | Deferred, position: int, prepare: ExampleProcessor) -> None:
        self._row = row
        self._position = position
        self._prepare = prepare
        example = self._read()
        self._example = own(example)
        self._example_digest = digest_of_examples([example])
        self._first_result = self._result_for(example)

    def repeats(self) -> bool:
        """Whether one more call gives the same result."""
        # A new read is best, since a copy would share such things as an open file. But the source
        # may be random itself, which is not the transform's fault.
        example = self._read()
        if digest_of_examples([example]) != self._example_digest:
            example = own(self._example)
        return self._result_for(example) == self._first_result

    def _read(self) -> Any:
        (example,) = one_by_one(self._row.part(0, 1))
        return own(example)

    def _result_for(self, example: Any) -> str:
        assert self._prepare.transform is not None
        rng = example_rng(self._prepare.key, self._position)
        return digest_of_examples([self._prepare.transform(example, rng)])


def _global_generators() -> list[Any]:
    """Their states, which any thread may move on. So a change is only a reason to look closer."""
    states = [random.getstate(), digest_of_examples([np.random.get_state(legacy=False)])]
    if "torch" in sys.modules:
        states.append(sys.modules["torch"].get_rng_state().numpy().tobytes())
    return states
