"""Digests that tell sources apart by their contents, at a cost that does not grow with them.

A source is known by a few of its examples. `sampled_indices` says which, and `digest_of_examples`
digests them, whatever their classes, to the same text in every process. A `Fingerprint` carries a
source's digests through a user's class that wraps it.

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
from hostglobal.data.lazy.array import Lazy, sample_of

_GOLDEN = 0x9E3779B97F4A7C15  # the golden ratio's fraction, times 2**64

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
        elif len(digests) == 1:
            joined[name] = digests[0]
        else:
            joined[name] = digest_of(digests)
    return joined


def differing_digests(
    first: Mapping[str, str | None], second: Mapping[str, str | None]
) -> dict[str, list[str | None]]:
    """Gives both digests for each name under which both sides have one, and they differ."""
    differing: dict[str, list[str | None]] = {}
    for name, second_digest in second.items():
        first_digest = first.get(name)
        is_comparable = first_digest is not None and second_digest is not None
        if is_comparable and first_digest != second_digest:
            differing[name] = [first_digest, second_digest]
    return differing


def sampled_indices(length: int, count: int = 32) -> np.ndarray:
    """Picks up to `count` indices from all over a range, with its first and last among them."""
    if length <= count:
        return np.arange(length)

    # Multiples of the golden ratio spread evenly, and fall in step with no period of the data.
    indices = {length - 1}
    for multiple in range(count - 1):
        fraction = multiple * _GOLDEN % (1 << 64)
        indices.add((fraction * length) >> 64)
    return np.array(sorted(indices))


def digest_of_examples(examples: Iterable[Any]) -> str:
    """A digest of any values, which is the same in every process."""
    return digest_of([_as_json(example, 0) for example in examples])


def _as_json(value: Any, depth: int) -> Any:
    """A value as JSON. `depth` is the number of objects that it is an attribute of."""
    most_items = _MOST_ITEMS if depth > 0 else None
    if value is None:
        return None
    if isinstance(value, str):
        return str.__str__(value)  # its text, whatever a subclass prints
    if isinstance(value, bytes | bytearray):
        return ["bytes", hashlib.sha256(value).hexdigest()]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Lazy):
        return ["lazy", value.shape, _array_as_json(sample_of(value), depth)]

    # Dicts and sets are sorted, since their order may differ between processes.
    if isinstance(value, Mapping):
        keys = sorted(value, key=stable_repr)[:most_items]
        return ["mapping", [[_as_json(key, depth), _as_json(value[key], depth)] for key in keys]]
    if isinstance(value, Set):
        return ["set", sorted(digest_of(_as_json(item, depth)) for item in value)]
    if isinstance(value, list | tuple) and not trees.is_value_list(value):
        return [_as_json(item, depth) for item in value[:most_items]]

    # Numbers, and lists of them, have the digest of the array that they would become.
    if isinstance(value, int | float | complex | list) or _is_array(value):
        is_list = type(value) is list
        kept = value[:most_items] if is_list else value
        try:
            return _array_as_json(convert(kept), depth)
        except (ValueError, TypeError):  # ragged, or on some device
            if is_list:
                return [_as_json(item, depth) for item in kept]
    return _object_as_json(value, depth)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__")


def _array_as_json(array: np.ndarray, depth: int) -> Any:
    values = array.flat[:_MOST_VALUES] if depth > 0 else array
    has_plain_numbers = array.dtype.kind not in "OSUT" and not array.dtype.names
    if has_plain_numbers:
        return [array.dtype.name, array.shape, digest_of_arrays([values])]

    # The bytes of anything else may be addresses or padding, so it goes item by item.
    items = values.ravel().tolist()
    if depth > 0:
        items = items[:_MOST_ITEMS]
    if array.ndim == 0:  # it may be no more than a wrapper, which the item would be given again
        return [stable_repr(item) for item in items]
    return [_as_json(item, depth) for item in items]


def _object_as_json(value: Any, depth: int) -> Any:
    """An instance of any other class, by its attributes or else by its repr. None says nothing."""
    # Private attributes may be caches or handles.
    attributes = trees.attributes(value)
    public = {name: attributes[name] for name in attributes if not name.startswith("_")}
    if callable(value):
        return None
    if depth >= _OBJECTS_DEEP and (public or dataclasses.is_dataclass(value)):
        return None
    if public:
        return _as_json(public, depth + 1)
    if repr(value) == object.__repr__(value):  # which is only its class and address
        return None
    return stable_repr(value)
