"""What a check found in a dataset's files, kept in the cache so that it reads them only once.

An entry is a summary with no table. A check reports what it saw, and whoever asked for it decides
whether to refuse. So one entry serves every `allow=`, and the entries that hold a view's examples
need no key for the checks that they have passed.
"""

from collections.abc import Callable, Sequence
from typing import Any

from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.keys import all_known, joined_key
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Entries, Kind, Recipe, Summary

_CHECKS = Kind("checks", 1, "checking")


def findings(
    keys: Sequence[Any],
    find: Callable[[int], Summary],
    kind: Kind = _CHECKS,
    *,
    is_network_bound: bool = False,
) -> list[Summary]:
    """What `find` gives for each key's number. If any key is None, nothing is cached."""
    if None in keys:
        return [find(number) for number in range(len(keys))]
    recipe = Recipe(kind, keys, lambda number, _: (find(number), b""))
    return build(recipe._replace(is_network_bound=is_network_bound)).summaries


def of_shards(
    shards: Sequence[Shard[Dataset]], check: Any, find: Callable[[Shard[Dataset]], Summary]
) -> list[Summary]:
    """What `find` gives for each of some shards. `check` is JSON of all else that it depends on."""
    keys = [shard.derived_key(check) for shard in shards]
    return findings(keys, lambda number: find(shards[number]))


def of_whole(dataset: Dataset, check: Any, find: Callable[[], Summary]) -> Summary:
    """What `find` gives, for a check that looks across files, and runs again if any changes."""
    key = key_of_whole(dataset)
    (summary,) = findings([None if key is None else [check, *key]], lambda _: find())
    return summary


def key_of_whole(dataset: Dataset) -> list[Any] | None:
    """JSON of all that a dataset's examples depend on, or None if a shard has no key."""
    keys = all_known(shard.key for shard in dataset.shards)
    if keys is None:
        return None
    whole = joined_key([key.values for key in keys], keys)
    return [whole.values, whole.options]


def stored(shard: Shard[Dataset], check: Any) -> Summary | None:
    """What the cache has for a check on one shard, if anything. It builds nothing."""
    recipe = Recipe(_CHECKS, [shard.derived_key(check)], lambda *_: ({}, b""))
    entry = Entries(recipe).find(0)
    return None if entry is None else entry.summary
