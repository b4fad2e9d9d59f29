"""Tries a user's function on a few examples, before the run relies on it.

A map, a filter and a transform must each give the same result for the same example. One that draws
from a global generator, or keeps state, would give hosts and restarts different data without any
error. So each is tried on a sample, and refused if it does not repeat itself.

A bad example proves nothing here. It is reported, or skipped, when its own step is read.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.combining import as_deferred
from hostglobal.data.examples.containers import example_at
from hostglobal.data.examples.copying import copy_example
from hostglobal.io.storage import spool

Result = TypeVar("Result")


def try_each(
    dataset: Dataset, indices: np.ndarray, function: Callable[[Any], Result]
) -> Iterator[Result | None]:
    """Yields a function's result for each of some examples, or None where either of them fails."""
    with spool.as_a_pass():
        fetched = as_deferred(dataset.fetch(indices, np.zeros_like(indices)))
    for row in range(len(indices)):
        try:
            result = function(example_at(fetched, row))
        except Exception:
            result = None
        yield result


class Trial:
    """Calls a function on one example, and tells whether later calls give the same.

    Args:
      function: Gives something that can be compared, such as a digest of the user's result.
      example: Which the function may edit.

    Attributes:
      result: That of the first call.
    """

    def __init__(self, function: Callable[[Any], Any], example: Any) -> None:
        self._function = function
        self._unedited = copy_example(example)
        self.result = function(example)

    def repeats(self) -> bool:
        """Calls the function once more, on a copy of the example as it first was."""
        return self.repeats_on(copy_example(self._unedited))

    def repeats_on(self, same_example: Any) -> bool:
        """Calls the function once more, on another read of the example."""
        return bool(self._function(same_example) == self.result)
