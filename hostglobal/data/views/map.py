"""`map`: each example through a function, which runs when the example is read."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.combining import Make, StableMake, as_deferred, set_failed_row
from hostglobal.data.examples.containers import Deferred, Examples, one_by_one
from hostglobal.data.examples.copying import copy_each, copy_example
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.step import Step
from hostglobal.data.trial import Trial, try_each
from hostglobal.data.view import View, ViewShard
from hostglobal.data.views.function_keys import name_of
from hostglobal.data.views.versioned import Versioned

_SAMPLED = 8


@dataclasses.dataclass(frozen=True)
class Map(Step):
    """A view of what a function makes of each example. The function runs when one is read.

    Args:
      function: A pure function from an example to an example. Random changes belong in the
        loader's `transform`.
      version: What is made from this view, such as tokens, is cached only if it has one.

    Raises:
      ConfigError: `function` cannot be called, or `version` is neither text nor a number.

    Example:
      >>> lower = texts.map(lambda example: {"text": example["text"].lower()}, version=1)
    """

    function: Callable[[Any], Any]
    version: str | int | None = None

    name = "map"
    treats_files_alone = True

    def apply(self, dataset: Dataset) -> Dataset:
        return Mapped(dataset, self.function, self.version)


class _MappedShard(ViewShard["Mapped"]):
    __slots__ = ()

    @property
    def key(self) -> Key | None:
        key = self.source.key
        function_key = self.dataset.versioned.key
        if key is None or function_key is None:
            return None
        return key.then(function_key)

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        # The function may need any column, whichever of its results are wanted.
        function = self.dataset.function
        for number, example in enumerate(self.source.stream()):
            try:
                yield copy_example(_checked(function(example)))
            except Exception as error:
                error.add_note(f"(while mapping {self.record_name(number)})")
                raise


class Mapped(View):
    """What a function makes of each example. It may change any column, and any count of tokens."""

    shard_type = _MappedShard

    def __init__(self, source: Dataset, function: Callable[[Any], Any], version: Any) -> None:
        super().__init__([source])
        self.function = function
        self.versioned = Versioned(source, function, version, outline=_digest_of_one)
        self.schema = dataclasses.replace(source.schema, columns=None, text_columns=())
        self.storage = dataclasses.replace(source.storage, is_in_memory=False)
        self._source = source
        self._make = StableMake(functools.partial(_Apply, function))

    @property
    def identity(self) -> Identity:
        identity = self._source.identity.derived("map")
        return dataclasses.replace(identity, content_digest=self._content_digest)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        fetched = self._source.fetch(indices, epochs)
        if self._source.storage.is_in_memory:  # so that workers get examples, and not all of it
            fetched = Deferred(copy_each, one_by_one(fetched.part(0, len(indices))))
        make, items = as_deferred(fetched)
        return Deferred(self._make.around(make), items)

    def forget_stale_keys(self) -> None:
        self.versioned.forget_key_if_stale()
        if self.versioned.key is not None:
            super().forget_stale_keys()

    def _content_digest(self) -> str | None:
        """A digest of what the function gives for a few examples."""
        of_source = self._source.identity.content_digest()
        if of_source is None:
            return None

        # Where examples come by the block, all of the sample is from the first.
        span = min(len(self), _SAMPLED) if self.storage.is_read_by_block else len(self)
        indices = sampled_indices(span, _SAMPLED)
        digests = []
        for outcome in try_each(self._source, indices, self._try_twice):
            if outcome is None:
                digests.append("")
                continue
            digest, is_repeated = outcome
            # Hosts that are seeded alike would agree on the digest, and draw the same numbers.
            if not is_repeated:
                raise ConfigError(
                    f"the map {name_of(self.function)} gives two results for one example. It must "
                    "keep no state between examples, and draw no random numbers. Make random "
                    "changes in the loader's transform, from its `rng`."
                )
            digests.append(digest)
        return digest_of([of_source, digests])

    def _try_twice(self, example: Any) -> tuple[str, bool]:
        """The digest of the function's result, and whether a second call gives the same."""
        trial = Trial(lambda given: _digest_of_one(self.function(given)), example)
        return trial.result, trial.repeats()


def _digest_of_one(example: Any) -> str:
    return digest_of_examples([example])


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
