"""Digests that tell sources apart by their contents, at a cost that does not grow with them.

Saved states rely on every value here, so none may change.
"""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from hostglobal.base import trees
from hostglobal.base.digest import digest_of, digest_of_arrays, stable_repr
from hostglobal.base.dtypes import convert

_GOLDEN = 0x9E3779B97F4A7C15
# An object may point back at its whole dataset, so only so much is taken from its attributes.
_OBJECTS_DEEP = 2
_MOST_ITEMS = 256
_MOST_VALUES = 1 << 20

# Digests of rows from all over a source of files, by the name of each sample. One that could not be
# taken is None, and is not compared. A source that needs no such samples has no names.
RowDigests = Mapping[str, str | None]


class Fingerprint(str):
    """The public fingerprint of a built-in source.

    Its text is the source's metadata digest, which states of version 1 have, in whatever form a
    user's class has passed it on. The content digest comes with it as `sample`, and the row digests
    as `rows`, unless it is made into other text.
    """

    sample: str
    rows: RowDigests

    def __new__(
        cls, metadata_digest: str, sample: str, rows: RowDigests | None = None
    ) -> "Fingerprint":
        self = super().__new__(cls, metadata_digest)
        self.sample = sample
        self.rows = rows or {}
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Fingerprint, (str(self), self.sample, self.rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint):
            return str(self) == other
        has_same_rows = not differing_digests(self.rows, other.rows)
        return str(self) == str(other) and self.sample == other.sample and has_same_rows

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def joined_row_digests(parts: Sequence[RowDigests]) -> RowDigests:
    """Gives those of several sources together. A sample that one could not take is unknown."""
    joined: dict[str, str | None] = {}
    for name in sorted({name for part in parts for name in part}):
        digests = [part[name] for part in parts if name in part]
        if None in digests:
            joined[name] = None
        else:
            joined[name] = digests[0] if len(digests) == 1 else digest_of(digests)
    return joined


def differing_digests(
    first: Mapping[str, str | None], second: Mapping[str, str | None]
) -> dict[str, list[str | None]]:
    """Gives both digests for each name under which both sides have one, and they differ."""
    pairs = {name: [first.get(name), second[name]] for name in second}
    return {name: pair for name, pair in pairs.items() if None not in pair and pair[0] != pair[1]}


def sampled_indices(length: int, count: int = 32) -> np.ndarray:
    """All of a few; or the first, the last, and some between that fall in step with no period."""
    if length <= count:
        return np.arange(length)
    between = ((i * _GOLDEN % (1 << 64)) * length >> 64 for i in range(count - 1))
    return np.array(sorted({*between, length - 1}))


def digest_of_examples(examples: Iterable[Any]) -> str:
    return digest_of([_plain(example, 0) for example in examples])


def _plain(value: Any, depth: int) -> Any:
    """A value as JSON-able data that is the same in every process."""
    most = _MOST_ITEMS if depth else None
    if value is None or isinstance(value, str):
        return value and str.__str__(value)
    if isinstance(value, bytes | bytearray):
        return ["bytes", hashlib.sha256(value).hexdigest()]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        keys = sorted(value, key=stable_repr)[:most]
        return ["mapping", [[_plain(k, depth), _plain(value[k], depth)] for k in keys]]
    if isinstance(value, Set):
        return ["set", sorted(digest_of(_plain(item, depth)) for item in value)]
    if isinstance(value, list | tuple) and not trees.is_value_list(value):
        return [_plain(item, depth) for item in value[:most]]
    if isinstance(value, int | float | complex | list) or _is_array(value):
        try:
            return _plain_array(convert(value[:most] if type(value) is list else value), depth)
        except (ValueError, TypeError):  # ragged, or on some device
            if type(value) is list:
                return [_plain(item, depth) for item in value[:most]]
    return _plain_object(value, depth)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")


def _plain_array(array: np.ndarray, depth: int) -> Any:
    values = array.flat[:_MOST_VALUES] if depth else array
    if array.dtype.kind in "OSUT" or array.dtype.names:
        items = values.ravel().tolist()[: _MOST_ITEMS if depth else None]
        return [_plain(item, depth) if array.ndim else stable_repr(item) for item in items]
    return [array.dtype.name, array.shape, digest_of_arrays([values])]


def _plain_object(value: Any, depth: int) -> Any:
    """By its public attributes, since private ones may be caches or handles; else by its repr."""
    found = {name: part for name, part in trees.attributes(value).items() if name[0] != "_"}
    if callable(value) or (depth >= _OBJECTS_DEEP and (found or dataclasses.is_dataclass(value))):
        return None
    if found:
        return _plain(found, depth + 1)
    return None if repr(value) == object.__repr__(value) else stable_repr(value)
