"""A shard's key: all that its examples depend on, by which the cache finds what is made from them.

A key has the shard's file, the steps that it has been through, and how the settled schema changes
that file's values. It has nothing else of other files, so adding a file leaves the others' entries
in use. Stored entries rely on how each key is spelled, so no spelling here may change.

New code needs only `Key(values)`, `then`, `keeping` and `joined_key`. `respelled` and `Reworded`
are there to find what release 0.1 stored.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from hostglobal.io.cache.keys import Reworded


@dataclasses.dataclass(slots=True)
class Key:
    """The key of one shard. It is never changed; its methods give new keys.

    Attributes:
      values: JSON that changes when the values of any column do. What is made from named columns
        alone, such as tokens, needs no more than this.
      options: JSON of the rest: which columns an example has, and their types.
      respelled: Columns whose values equal those that release 0.1 gave, but print otherwise. It
        sorted their keys, or made 3.0 of 3, so what it cached from their text is not to be used.
      has_columns: False if the `options` make each example bare bytes. With other options the same
        `values` would have columns, so what is made from named columns needs the options too.
    """

    values: Any
    options: Any = None
    respelled: tuple[str, ...] = ()
    has_columns: bool = True

    def then(self, step: Any) -> "Key":
        """The key after a step that changes each example. `step` is JSON of what it does."""
        values = [self.values, self.options, step]
        if self.respelled:
            values.append(list(self.respelled))
        return Key(values, self.options)

    def keeping(self, digest: str) -> "Key":
        """The key of some of the shard's examples, given the digest of their numbers.

        It says which are kept and not why, so two views that keep the same share their tokens.
        """
        return Key([self.values, digest], self.options, self.respelled, self.has_columns)


def joined_key(values: Any, keys: Sequence[Key]) -> Key:
    """The key of a shard that draws on several shards of one dataset, which have these `keys`."""
    options = keys[0].options
    if any(key.options != options for key in keys):
        options = Reworded([key.options for key in keys], released=keys[0].options)
    return Key(values, options, respelled_in(keys), all(key.has_columns for key in keys))


def options_of_parts(first_keys: Iterable[Key | None]) -> Reworded:
    """The `options` of each shard of a concat or a zip, given the key of each part's first shard.

    Such a shard has its own parts' options among its `values`, and needs no others. Release 0.1
    listed those of all parts, so adding a part changed every key.
    """
    released = [None if key is None else key.options for key in first_keys]
    return Reworded("of its parts", released=released)


def respelled_in(keys: Iterable[Key]) -> tuple[str, ...]:
    """The `respelled` columns of a shard that draws on all of these."""
    return tuple(sorted({column for key in keys for column in key.respelled}))


def all_known(keys: Iterable[Key | None]) -> list[Key] | None:
    """The keys as a list, or None if any shard has none."""
    known = []
    for key in keys:
        if key is None:
            return None
        known.append(key)
    return known
