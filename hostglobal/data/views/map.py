"""`map`: each example through a function, when it is read."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError
from hostglobal.data.dataset import Identity, Input, Reader, Shard, record_name
from hostglobal.data.examples.combining import Make, StableMake, as_deferred
from hostglobal.data.examples.containers import Deferred, Examples, one_by_one
from hostglobal.data.examples.copying import keep, own
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices
from hostglobal.data.views.function_keys import name_of
from hostglobal.data.views.versioned import Versioned

_SAMPLED = 8


class Mapped(Reader):
    def __init__(self, inner: Reader, function: Callable[[Any], Any], version: Any) -> None:
        self._inner = inner
        self._function = function
        layout = inner.layout
        versioned = Versioned(inner, function, version, _digest_of_one)
        key = versioned.key
        self.layout = dataclasses.replace(
            layout,
            shards=[_mapped_shard(shard, layout.options, key) for shard in layout.shards],
            columns=None,
            text_columns=(),
            is_in_memory=False,
            token_count=None,  # the function may cut or add tokens
            versioned_maps=() if key is None else (*layout.versioned_maps, versioned),
        )
        self._make = StableMake(functools.partial(_Apply, function))

    @property
    def identity(self) -> Identity:
        inner = self._inner.identity.derived("map")
        return dataclasses.replace(inner, content_digest=self._content_digest)

    def _content_digest(self) -> str | None:
        """Of what the function gives. Where examples come by the block, all are of the first."""
        inner = self._inner.identity.content_digest()
        if inner is None:
            return None
        length = len(self) if self.layout.blocks is None else min(len(self), _SAMPLED)
        indices = sampled_indices(min(length, 1024) if self.layout.endless else length, _SAMPLED)
        fetched = as_deferred(self._inner.fetch(indices, np.zeros_like(indices)))
        digests = []
        for row in range(len(indices)):
            try:
                (example,) = one_by_one(fetched.part(row, row + 1))
                copy = own(example)
                digest = _digest_of_one(self._function(example))
                is_repeated = _digest_of_one(self._function(copy)) == digest
            except Exception:  # it is reported, or skipped, when its step is read
                digests.append("")
                continue
            # Hosts that are seeded alike would agree on the digest, and draw the same numbers.
            if not is_repeated:
                raise ConfigError(
                    f"the map {name_of(self._function)} gives two results for one example. It must "
                    "keep no state between examples, and draw no random numbers. Make random "
                    "changes in the loader's transform, from its `rng`."
                )
            digests.append(digest)
        return digest_of([inner, digests])

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        fetched = self._inner.fetch(indices, epochs)
        if self._inner.layout.is_in_memory:  # so that workers get examples, and not all the source
            fetched = Deferred(keep, one_by_one(fetched.part(0, len(indices))))
        make, items = as_deferred(fetched)
        return Deferred(self._make.around(make), items)

    def expect(self, indices: np.ndarray, epochs: np.ndarray) -> None:
        self._inner.expect(indices, epochs)

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        return self._inner.origins(indices)

    def inputs(self, indices: np.ndarray) -> list[Input]:
        return [Input(self._inner, indices)]

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        return self._inner.indices_of(file, record)

    def stream(self, shard: int, columns: Sequence[str]) -> Iterator[Any]:
        for number, example in enumerate(self._inner.stream(shard, ())):
            try:
                yield own(_checked(self._function(example)))
            except Exception as error:
                error.add_note(f"(while mapping {record_name(self, shard, number)})")
                raise


def _digest_of_one(example: Any) -> str:
    return digest_of_examples([example])


def _mapped_shard(shard: Shard, options: Any, function_key: Any) -> Shard:
    if shard.key is None or function_key is None:
        return shard._replace(key=None, respelled=())
    key = [shard.key, options, function_key]
    if shard.respelled:
        key.append(list(shard.respelled))
    return shard._replace(key=key, respelled=())


class _Apply:
    def __init__(self, function: Callable[[Any], Any], make: Make) -> None:
        self._function, self._make = function, make

    def __call__(self, items: Sequence[Any]) -> Examples:
        return keep(self._each(one_by_one(self._make(items))))

    def _each(self, examples: list[Any]) -> Iterator[Any]:
        for row, example in enumerate(examples):
            try:
                yield _checked(self._function(example))
            except Exception as error:
                error.failed_row = row  # type: ignore[attr-defined]
                raise


def _checked(result: Any) -> Any:
    if result is None:
        raise TypeError("the function of a map returned None. Return the example; or use filter.")
    return result
