"""`map`: each example through a function, which runs when the example is read."""

import dataclasses
from collections.abc import Callable
from typing import Any

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError
from hostglobal.data.dataset import Dataset
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.identity import Identity
from hostglobal.data.step import Step
from hostglobal.data.trial import Trial, try_each
from hostglobal.data.views.changing import Changed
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


class Mapped(Changed):
    """The view of a user's function, which is known only by its code and by trying it."""

    def __init__(self, source: Dataset, function: Callable[[Any], Any], version: Any) -> None:
        self.versioned = Versioned(source, function, version, outline=_digest_of_one)
        super().__init__(source, function, function_key=self.versioned.key, how="map")

    @property
    def identity(self) -> Identity:
        # All maps have the same `how`, so it is their results that tell them apart.
        return dataclasses.replace(super().identity, content_digest=self._content_digest)

    def forget_stale_keys(self) -> None:
        self.versioned.forget_key_if_stale()
        self.function_key = self.versioned.key
        if self.function_key is not None:
            super().forget_stale_keys()

    def _content_digest(self) -> str | None:
        """A digest of what the function gives for a few examples."""
        of_source = self.source.identity.content_digest()
        if of_source is None:
            return None

        # Where examples come by the block, all of the sample is from the first.
        span = min(len(self), _SAMPLED) if self.storage.is_read_by_block else len(self)
        indices = sampled_indices(span, _SAMPLED)
        digests = []
        for outcome in try_each(self.source, indices, self._try_twice):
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
