"""Tries a user's code before step 0, and checks that a transform can be repeated.

A loader with workers tries the code in one of them, through a `Runner`. The code may then open
files or crash as it would in a step, and the host's own copy of it stays as it was.

This module imports without JAX, since `hostglobal prepare` checks a transform too.
"""

import contextlib
import functools
import random
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from hostglobal.base import trees
from hostglobal.base.errors import ConfigError
from hostglobal.base.permutations import derive_key, example_rng
from hostglobal.data.examples.containers import Columns, Deferred, Examples, example_at, has_lazy
from hostglobal.data.examples.copying import copy_example
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.data.lazy.array import Lazy, outline_of
from hostglobal.data.lazy.readable import UnsendableLazyError
from hostglobal.data.trial import Trial
from hostglobal.loader.order.positions import Located
from hostglobal.loader.parts import Part, name_example
from hostglobal.loader.processing import ExampleProcessor, Transform
from hostglobal.loader.spec import RANDOM_TRANSFORM, StreamSpec

if TYPE_CHECKING:
    from hostglobal.loader.workers.processes import Workers

EXAMPLES_TRIED = 4

# A flip shows in only every other pair of calls, and a rare augmentation in far fewer.
_CALLS = 8  # for each example
_CALLS_IF_SUSPECT = 128  # if a global generator has been drawn from meanwhile
_MOST_SECONDS = 2.0  # for all of them, after the first call

Result = TypeVar("Result")


class Runner:
    """Calls a function of the loader's `ExampleProcessor`, in a worker if the loader has any."""

    def __init__(self, processor: ExampleProcessor, workers: "Workers | None") -> None:
        self._processor = processor
        self._workers = workers

    def __call__(self, function: Callable[[ExampleProcessor], Result]) -> Result:
        if self._workers is not None:
            with contextlib.suppress(UnsendableLazyError):  # then steps are processed here too
                return self._workers.call(function)
        return function(self._processor)


def check_transform(spec: StreamSpec, transform: Transform) -> None:
    """As `check_repeatable`, without a loader: in this process, on the first rows of step 0."""
    real_rows = spec.real_rows(0)
    rows = np.arange(min(real_rows, EXAMPLES_TRIED))
    (positions,) = spec.order.positions_of(np.array([0]), real_rows, rows)
    processor = ExampleProcessor(transform, derive_key(spec.seed, "transform"), skips=False)
    check_repeatable(Runner(processor, workers=None), spec.parts, spec.order.locate(positions))


def check_repeatable(run: Runner, parts: Sequence[Part], where: Located) -> None:
    """Refuses a transform that gives two results for one of these examples and one `rng`."""
    try:
        examples = [_fetch_alone(parts, where, row) for row in range(len(where.indices))]
        row = run(functools.partial(_first_unrepeatable, examples, where.positions.tolist()))
    except Exception:  # it is reported when its step is read
        return
    if row is None:
        return

    name = name_example(parts[where.parts[row]], where.indices[row])
    raise ConfigError(
        f"transform gave two results for one example (at index {name}) and one rng, so it draws on "
        "something else, such as np.random. Hosts or workers that are seeded alike would all draw "
        "the same numbers, and a restart would draw them again. Take every random number from its "
        "`rng` argument, or seed the other generator from `rng` in each call. To keep it as it is, "
        f'pass allow="{RANDOM_TRANSFORM}" to the loader.'
    )


def _fetch_alone(parts: Sequence[Part], where: Located, row: int) -> Columns | Deferred:
    """Fetches one example, in a form that a worker can be sent."""
    dataset = parts[int(where.parts[row])].dataset
    fetched = dataset.fetch(where.indices[[row]], where.epochs[[row]])
    if isinstance(fetched, Deferred) and dataset.storage.is_in_memory:
        return Deferred(Examples, [example_at(fetched, 0)])  # and not the whole source with it
    return fetched


def _first_unrepeatable(
    examples: Sequence[Columns | Deferred], positions: Sequence[int], processor: ExampleProcessor
) -> int | None:
    """The row of the first example on which the transform's results vary, if there is one."""
    generators_before = _global_generators()
    deadline = None
    for row, (fetched, position) in enumerate(zip(examples, positions)):
        try:
            example = copy_example(example_at(fetched, 0))
            # Only reading a `Lazy` would show whether another read of the example is the same.
            example_digest = None if has_lazy(example) else digest_of_examples([example])
            trial = Trial(functools.partial(_digest_of_result, processor, position), example)

            # The clock starts only now, since a first call may load a model.
            if deadline is None:
                deadline = time.monotonic() + _MOST_SECONDS
            is_suspect = _global_generators() != generators_before
            calls = _CALLS_IF_SUSPECT if is_suspect else _CALLS
            for _ in range(calls - 1):
                if not _repeats(trial, fetched, example_digest):
                    return row
                if time.monotonic() > deadline:
                    return None
        except Exception:  # a bad example is for its own step to report or skip
            continue
    return None


def _repeats(trial: Trial, fetched: Columns | Deferred, example_digest: str | None) -> bool:
    """Whether one more call of the transform gives the same result."""
    if example_digest is None:
        return trial.repeats()

    # A new read is best, since a copy would share such things as an open file. But the source may
    # be random itself, which is not the transform's fault.
    example = copy_example(example_at(fetched, 0))
    if digest_of_examples([example]) == example_digest:
        return trial.repeats_on(example)
    return trial.repeats()


def _digest_of_result(processor: ExampleProcessor, position: int, example: Any) -> str:
    assert processor.transform is not None
    rng = example_rng(processor.key, position)
    result = processor.transform(example, rng)
    if has_lazy(result):
        result = trees.tree_map(_outline_if_lazy, result)
    return digest_of_examples([result])


def _outline_if_lazy(leaf: Any) -> Any:
    return repr(outline_of(leaf)) if isinstance(leaf, Lazy) else leaf


def _global_generators() -> list[Any]:
    """The states of the global random generators.

    Any thread may move them on, so a change is only a reason to look closer.
    """
    states = [random.getstate(), digest_of_examples([np.random.get_state(legacy=False)])]
    if "torch" in sys.modules:
        states.append(sys.modules["torch"].get_rng_state().numpy().tobytes())
    return states
