"""`Changed`: a view that passes each example through a function, when the example is read.

A step that changes examples calls `change_each`. `map` does the same for a function of the user's,
whose key and identity take more work to find (map.py).
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.progress import show_sign_of_life
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.combining import Make, StableMake, as_deferred, set_failed_row
from hostglobal.data.examples.containers import Deferred, Examples, one_by_one
from hostglobal.data.examples.copying import copy_each, copy_example
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.step import Step
from hostglobal.data.view import View, ViewShard


def change_each(dataset: Dataset, step: Step, function: Callable[[Any], Any]) -> "Changed":
    """The view of what a step makes of each example. Workers are sent `function`, by pickle."""
    return Changed(dataset, function, function_key=step.key_on(dataset), how=step.key)


class _ChangedShard(ViewShard["Changed"]):
    __slots__ = ()

    @property
    def key(self) -> Key | None:
        key = self.source.key
        function_key = self.dataset.function_key
        if key is None or function_key is None:
            return None
        return key.then(function_key)

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        # The function may need any column, whichever of its results are wanted.
        function = self.dataset.function
        for number, example in enumerate(self.source.stream()):
            show_sign_of_life()
            try:
                yield copy_example(_checked(function(example)))
            except Exception as error:
                error.add_note(f"(while mapping {self.record_name(number)})")
                raise


class Changed(View):
    """What a function makes of each example. It may change any column, and any count of tokens.

    Args:
      source: The dataset.
      function: From an example to an example.
      function_key: JSON of all that its results depend on, beside the example. With None, nothing
        that is made from this view is cached.
      how: JSON that tells this view from others of the same source, for its identity.
    """

    shard_type = _ChangedShard

    def __init__(
        self, source: Dataset, function: Callable[[Any], Any], *, function_key: Any, how: Any
    ) -> None:
        super().__init__([source])
        self.source = source
        self.function = function
        self.function_key = function_key
        self.schema = dataclasses.replace(source.schema, columns=None, text_columns=())
        self.storage = dataclasses.replace(source.storage, is_in_memory=False)
        self._how = how
        self._make = StableMake(functools.partial(_Apply, function))

    @property
    def identity(self) -> Identity:
        return self.source.identity.derived(self._how)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        fetched = self.source.fetch(indices, epochs)
        if self.source.storage.is_in_memory:  # so that workers get examples, and not all of it
            fetched = Deferred(copy_each, one_by_one(fetched.part(0, len(indices))))
        make, items = as_deferred(fetched)
        return Deferred(self._make.around(make), items)


class _Apply:
    """The deferred work of a map: makes the source's examples, and passes each to the function."""

    def __init__(self, function: Callable[[Any], Any], make: Make) -> None:
        self._function = function
        self._make = make

    def __call__(self, items: Sequence[Any]) -> Examples:
        return copy_each(self._results(one_by_one(self._make(items))))

    def _results(self, examples: list[Any]) -> Iterator[Any]:
        for row, example in enumerate(examples):
            try:
                yield _checked(self._function(example))
            except Exception as error:
                set_failed_row(error, row)
                raise


def _checked(result: Any) -> Any:
    if result is None:
        raise TypeError("the function of a map returned None. Return the example; or use filter.")
    return result
