"""The copy that makes an example the caller's, whatever a user's code does with the original."""

import copy
import dataclasses
import enum
import os
import sys
import types
from collections import ChainMap, deque
from collections.abc import Iterable, Mapping, MutableSequence
from typing import Any

import jax
import numpy as np

from hostglobal.base import _jax, trees
from hostglobal.base.extras import is_a
from hostglobal.data.examples.containers import Examples
from hostglobal.data.examples.digests import digest_of_examples

_IMMUTABLE = frozenset({bool, int, float, complex, str, bytes, type(None)})
_NEVER_COPIED: tuple[Any, ...] = (
    *_IMMUTABLE,
    np.generic,
    jax.Array,
    enum.Enum,
    os.PathLike,
    types.ModuleType,
)
# An object may point back at its dataset, which must not be copied for every example.
_OBJECTS_DEEP = 2
_SHARED_FROM_BYTES = 1 << 20
_SHARED_FROM_ITEMS = 4096


def keep(results: Iterable[Any]) -> Examples:
    """Copies what a user's code gives, each before it runs again and can reuse a buffer."""
    kept, rest = Examples(), iter(results)
    for first in rest:
        kept.first_as_given = first
        kept.append(own(first))
        kept += map(own, rest)
    return kept


def is_same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is type(then) is np.ndarray and now.dtype.kind in "biufc":
        return now.shape == then.shape and now.tobytes() == then.tobytes()
    if isinstance(now, dict | ChainMap):
        return now.keys() == then.keys() and all(is_same(now[key], then[key]) for key in now)
    if isinstance(now, list | tuple):
        return len(now) == len(then) and all(map(is_same, now, then))
    return digest_of_examples([now]) == digest_of_examples([then])


def own(value: Any, depth: int = 0) -> Any:
    """A copy that has nothing in common with `value` that could be written to."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        owned = value.copy()
        for key, part in value.items():  # the usual kinds without a call, as this runs so often
            if type(part) is np.ndarray and not part.dtype.hasobject:
                owned[key] = part.copy()
            elif type(part) not in _IMMUTABLE:
                owned[key] = own(part, depth)
        return owned
    if isinstance(value, np.ndarray):
        clone = value.copy()
        if value.dtype == object and not _IMMUTABLE.issuperset(map(type, value.flat)):
            for index, item in np.ndenumerate(value):
                clone[index] = own(item, depth)
        return clone
    if kind is list or kind is tuple:
        flat = _IMMUTABLE.issuperset(map(type, value))
        return kind(value if flat else [own(item, depth) for item in value])
    if isinstance(value, bytearray | set | np.void) or is_a(value, "pandas", "Series"):
        return value.copy()
    if isinstance(value, _NEVER_COPIED):
        return value
    if _jax.is_tree_node(kind):
        parts, treedef = trees.one_level(value)
        return treedef.unflatten([own(part, depth) for part in parts])
    if is_a(value, "torch", "Tensor"):
        return value.clone()
    if is_a(value, "PIL.Image", "Image"):
        # One that is not decoded yet is left so, since its `draft` may decode it smaller.
        return value if getattr(value, "tile", None) else copy.copy(value)
    return _own_object(value, depth)


def _own_object(value: Any, depth: int) -> Any:
    """An instance of some other class: a copy with copies of its attributes."""
    names = trees.attributes(value)
    kind, is_container = type(value), isinstance(value, Mapping | MutableSequence)
    if depth >= _OBJECTS_DEEP or callable(value) or hasattr(kind, "__del__"):
        return value
    # A copy of a label or a sentinel, which only equals itself, would be another label.
    has_equality = any("__eq__" in vars(base) for base in kind.__mro__[:-1])
    if not is_container and not (names if has_equality else _has_numbers(names)):
        return value
    try:
        clone = copy.copy(value)
    except Exception:  # a handle of some kind, which is not data
        return value
    for name, part in names.items():
        is_shared = _is_large(part) and (depth or not dataclasses.is_dataclass(value))
        if not is_shared and (copied := own(part, depth + 1)) is not part:
            object.__setattr__(clone, name, copied)
    if isinstance(value, dict | list | deque):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            clone[key] = own(part, depth + 1)
    return clone


def _has_numbers(value: Any, depth: int = 4) -> bool:
    """Whether there is an array or a list of numbers in it, which a transform might edit."""
    if isinstance(value, dict):
        return depth > 0 and any(_has_numbers(part, depth - 1) for part in value.values())
    if isinstance(value, list) and value:
        return isinstance(value[0], int | float) or (
            depth > 0 and _has_numbers(value[0], depth - 1)
        )
    return isinstance(value, np.ndarray) or is_a(value, "torch", "Tensor")


def _is_large(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return len(value) > _SHARED_FROM_ITEMS
    is_array = isinstance(value, np.ndarray) or is_a(value, "torch", "Tensor")
    return bool((value.nbytes if is_array else sys.getsizeof(value)) > _SHARED_FROM_BYTES)
