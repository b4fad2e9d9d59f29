"""What a check found in a source's files, kept in the cache so that it reads them only once.

An entry is a summary with no table. A check reports what it saw, and the view that asked for it
decides whether to refuse. So one entry serves every `allow=`, and the entries that hold a view's
examples need no key for the checks that they have passed.
"""

from collections.abc import Callable, Sequence
from typing import Any

from hostglobal.data.dataset import Reader
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Entries, Kind, Recipe, Summary

_CHECKS = Kind("checks", 1, "checking")


def key_for(reader: Reader, shard: int, what: Any) -> Any:
    """The key of the check `what` on one shard, or None if that shard has no key."""
    shard_key = reader.layout.shards[shard].key
    return None if shard_key is None else [what, shard_key, reader.layout.options]


def findings(
    keys: Sequence[Any], find: Callable[[int], Summary], kind: Kind = _CHECKS
) -> list[Summary]:
    """What `find` gives for each key's number. If any key is None, nothing is cached."""
    if None in keys:
        return [find(number) for number in range(len(keys))]
    return build(Recipe(kind, keys, lambda number, _: (find(number), b""))).summaries


def of_shards(
    reader: Reader, shards: Sequence[int], what: Any, find: Callable[[int], Summary]
) -> list[Summary]:
    """What `find` gives for each of these shards. `what` is JSON of all else that it depends on."""
    keys = [key_for(reader, shard, what) for shard in shards]
    return findings(keys, lambda number: find(shards[number]))


def of_whole(reader: Reader, what: Any, find: Callable[[], Summary]) -> Summary:
    """What `find` gives, for a check that looks across files, and runs again if any changes."""
    shard_keys = [shard.key for shard in reader.layout.shards]
    key = None if None in shard_keys else [what, shard_keys, reader.layout.options]
    return findings([key], lambda _: find())[0]


def stored(key: Any) -> Summary | None:
    """What the cache has for a key, if anything. It builds nothing."""
    entry = Entries(Recipe(_CHECKS, [key], lambda *_: ({}, b""))).look(0)
    return None if entry is None else entry.summary
