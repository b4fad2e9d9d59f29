"""The key under which a function's results are cached, checked by running the function.

Reading code (`function_keys.py`) misses an environment variable, a file or a library that has
changed. So the cache also keeps what the function gave for a sample of examples. If it now gives
something else, it gets the next *edition* of its key, under which nothing old is stored. The first
edition is the bare key.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of, digest_of_json
from hostglobal.base.errors import ConfigError, printable
from hostglobal.data import checks
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.digests import sampled_indices
from hostglobal.data.trial import try_each
from hostglobal.data.views import function_keys
from hostglobal.io.cache.keys import released_text_of, text_of

logger = logging.getLogger("hostglobal")

_SAMPLED_SHARDS = 3
_SAMPLED_EXAMPLES = 64  # of each
_SEARCHED_SHARDS = 32  # for one that was sampled before, when files have been added since
_LEAST_SPAN = 256  # examples, among which the sample of a shard with small blocks lies


class Versioned:
    """A function that is to run on a dataset's examples.

    Args:
      dataset: Whose examples it takes.
      function: The user's.
      version: The user's. Without one nothing is cached.
      outline: Makes JSON of one of the function's results.

    Attributes:
      key: JSON that changes when the function's results do, or None if they cannot be cached.
      samples: By shard, the outline of each sampled example's result, or None where it failed.
    """

    def __init__(
        self,
        dataset: Dataset,
        function: Callable[[Any], Any],
        version: Any,
        outline: Callable[[Any], Any],
    ) -> None:
        function_keys.check_arguments(function, version)
        self._dataset = dataset
        self._function = function
        self._version = version
        self._outline = outline
        self._name = function_keys.name_of(function)
        self.key: list[Any] | None = None
        self.samples: dict[int, list[Any]] = {}
        if version is None or any(shard.key is None for shard in dataset.shards):
            return

        self._code_key, undigested = function_keys.key_of(function, version)
        self._variables = function_keys.variables_of(function)
        if undigested:
            logger.warning(
                "%s uses %s, which cannot be digested, so what is made from it is not cached. To "
                "cache it, make that value in a function under @functools.cache, and call that.",
                printable(self._name),
                printable(", ".join(undigested[:8])),
            )
            return
        self.key = self._edition_that_fits()

    def sampled_indices(self, shard: Shard[Dataset]) -> np.ndarray:
        """The examples that stand for a shard. They depend on no other shard."""
        # Examples that come by the block are costly to reach, so these lie in the first.
        cuts = shard.block_cuts() or []
        span = next((cut for cut in cuts if cut >= _LEAST_SPAN), shard.examples)
        return np.asarray(shard.start + sampled_indices(span, _SAMPLED_EXAMPLES))

    def forget_key_if_stale(self) -> None:
        """Gives up the key, if the function may now give other results than when that was made.

        A map runs later than its key is made, and Python looks a variable up when it runs.
        """
        if self.key is None:
            return
        code_key, _ = function_keys.key_of(self._function, self._version)
        if code_key == self._code_key:
            return

        # A function that fills a memo changes its own values, but neither its results nor what
        # its variables are bound to.
        variables = function_keys.variables_of(self._function)
        is_rebound = variables != self._variables
        samples = self.samples.items()
        if not is_rebound and all(self._run(shard) == results for shard, results in samples):
            self._code_key = code_key
            return

        logger.warning(
            "A value that %s uses has changed since its map was made, as a loop's variable does. "
            "It runs with the new value, and what is made from it is not cached. To keep the value "
            "that it had, bind it as in `lambda example, name=name: ...`.",
            printable(self._name),
        )
        self.key = None

    def _edition_that_fits(self) -> list[Any]:
        """The first edition of the key whose stored samples the function still gives."""
        # Shards are taken in the order of a hash, so that new files seldom displace the sampled.
        by_hash = sorted(self._dataset.filled_shards, key=_hash_of_key)
        searched = [shard.number for shard in by_hash[:_SEARCHED_SHARDS]]
        self._refuse_if_impure(searched[0])

        key = self._code_key
        edition = 0
        while not self._fits(key, searched):
            edition += 1
            key = [*self._code_key, edition]

        sampled = by_hash[:_SAMPLED_SHARDS]
        digests = {shard.number: digest_of(self._sample(shard.number)) for shard in sampled}
        checks.of_shards(sampled, ["sample", key], lambda shard: {"results": digests[shard.number]})
        return key

    def _fits(self, key: list[Any], searched: list[int]) -> bool:
        """Whether the samples that the cache has under a key are what the function gives now."""
        verdict = self._compare_samples(key, searched)
        if verdict is None:
            # Release 0.1 spelled some keys otherwise, and so sampled other shards.
            by_released_hash = sorted(self._dataset.filled_shards, key=_hash_of_released_key)
            numbers = [shard.number for shard in by_released_hash[:_SEARCHED_SHARDS]]
            verdict = self._compare_samples(key, [n for n in numbers if n not in searched])
        return verdict is not False

    def _compare_samples(self, key: list[Any], shards: list[int]) -> bool | None:
        """Whether the first few stored samples of some shards hold; None if there are none."""
        compared = 0
        for shard in shards:
            summary = checks.stored(self._dataset.shard(shard), ["sample", key])
            if summary is None:
                continue
            if summary["results"] != digest_of(self._sample(shard)):
                return False
            compared += 1
            if compared == _SAMPLED_SHARDS:
                break
        return True if compared else None

    def _refuse_if_impure(self, shard: int) -> None:
        if self._sample(shard) != self._run(shard):
            raise ConfigError(
                f"{self._name} gives two results for one example, so neither can be cached under "
                "its version. It must keep no state between examples, and draw no random numbers. "
                "Random changes belong in the loader's transform."
            )

    def _sample(self, shard: int) -> list[Any]:
        if shard not in self.samples:
            self.samples[shard] = self._run(shard)
        return self.samples[shard]

    def _run(self, shard: int) -> list[Any]:
        indices = self.sampled_indices(self._dataset.shard(shard))
        return list(try_each(self._dataset, indices, self._outline_of_result))

    def _outline_of_result(self, example: Any) -> Any:
        return self._outline(self._function(example))


def _hash_of_key(shard: Shard[Dataset]) -> str:
    assert shard.key is not None
    return digest_of_json(text_of(shard.key.values))


def _hash_of_released_key(shard: Shard[Dataset]) -> str:
    assert shard.key is not None
    return digest_of_json(released_text_of(shard.key.values))
