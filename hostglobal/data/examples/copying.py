"""The copy that makes an example the caller's, whatever a user's code does with the original.

A source or a transform may reuse one buffer for all its results, and a transform may edit its
example in place. So each result is copied once, before that code runs again. `copy.deepcopy` would
not do: it is slow, and it would copy a whole dataset that an example refers to.
"""

import copy
import dataclasses
import enum
import os
import sys
import types
from collections import ChainMap, deque
from collections.abc import Iterable, Mapping, MutableSequence
from typing import Any

import numpy as np

from hostglobal.base import _jax, trees
from hostglobal.base.extras import is_a
from hostglobal.data.examples.containers import Examples
from hostglobal.data.examples.digests import digest_of_examples
from hostglobal.data.lazy.array import Lazy

_IMMUTABLE = frozenset({bool, int, float, complex, str, bytes, type(None)})
_NEVER_COPIED: tuple[Any, ...] = (
    *_IMMUTABLE,
    np.generic,
    enum.Enum,
    os.PathLike,
    types.ModuleType,
    Lazy,
)

# An object may point back at its dataset, which must not be copied for every example. So objects
# are followed only so deep, and their large attributes are shared.
_OBJECTS_DEEP = 2
_SHARED_FROM_BYTES = 1 << 20
_SHARED_FROM_ITEMS = 4096

_NO_RESULT = object()


def copy_each(results: Iterable[Any]) -> Examples:
    """Copies what a user's code gives, each before it runs again and can reuse a buffer."""
    kept = Examples()
    remaining = iter(results)
    first = next(remaining, _NO_RESULT)
    if first is not _NO_RESULT:
        kept.first_as_given = first
        kept.append(copy_example(first))
        kept += map(copy_example, remaining)
    return kept


def is_unchanged(value: Any, earlier_copy: Any) -> bool:
    """Whether a value still equals a copy that was made of it."""
    if value is earlier_copy:
        return True
    if type(value) is type(earlier_copy) is np.ndarray and value.dtype.kind in "biufc":
        # Bytes are compared, since NaN does not equal itself.
        return value.shape == earlier_copy.shape and value.tobytes() == earlier_copy.tobytes()
    if isinstance(value, dict | ChainMap):
        if value.keys() != earlier_copy.keys():
            return False
        return all(is_unchanged(value[key], earlier_copy[key]) for key in value)
    if isinstance(value, list | tuple):
        return len(value) == len(earlier_copy) and all(map(is_unchanged, value, earlier_copy))
    return digest_of_examples([value]) == digest_of_examples([earlier_copy])


def copy_example(value: Any, depth: int = 0) -> Any:
    """A copy that has nothing in common with `value` that could be written to.

    `depth` is the number of objects that `value` is an attribute of.
    """
    # This runs for every example, so the usual classes come first.
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        clone = value.copy()
        for key, child in value.items():  # the two cases above are repeated, to save a call
            if type(child) is np.ndarray and not child.dtype.hasobject:
                clone[key] = child.copy()
            elif type(child) not in _IMMUTABLE:
                clone[key] = copy_example(child, depth)
        return clone

    if isinstance(value, np.ndarray):
        clone = value.copy()
        if value.dtype == object and not _IMMUTABLE.issuperset(map(type, value.flat)):
            for index, item in np.ndenumerate(value):
                clone[index] = copy_example(item, depth)
        return clone
    if kind is list or kind is tuple:
        if _IMMUTABLE.issuperset(map(type, value)):
            return kind(value)
        return kind([copy_example(item, depth) for item in value])
    if isinstance(value, bytearray | set | np.void) or is_a(value, "pandas", "Series"):
        return value.copy()
    if isinstance(value, _NEVER_COPIED) or is_a(value, "jax", "Array"):
        return value

    if _jax.is_tree_node(kind):
        children, treedef = trees.one_level(value)
        return treedef.unflatten([copy_example(child, depth) for child in children])
    if is_a(value, "torch", "Tensor"):
        return value.clone()
    if is_a(value, "PIL.Image", "Image"):
        # One that is not decoded yet is left so, since its `draft` may decode it smaller.
        is_decoded = not getattr(value, "tile", None)
        return copy.copy(value) if is_decoded else value
    return _own_object(value, depth)


def _own_object(value: Any, depth: int) -> Any:
    """Copies an instance of any other class, with its attributes, if it looks like data."""
    attributes = trees.attributes(value)
    if depth >= _OBJECTS_DEEP or not _is_data(value, attributes):
        return value
    try:
        clone = copy.copy(value)
    except Exception:  # a handle of some kind
        return value

    for name, attribute in attributes.items():
        # The fields of an example that is a dataclass are its own, however large they are.
        if _is_large(attribute) and (depth > 0 or not dataclasses.is_dataclass(value)):
            continue
        copied = copy_example(attribute, depth + 1)
        if copied is not attribute:
            object.__setattr__(clone, name, copied)  # which a frozen class allows too

    # A subclass of a container has items as well as attributes.
    if isinstance(value, dict | list | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            clone[key] = copy_example(item, depth + 1)
    return clone


def _is_data(value: Any, attributes: dict[str, Any]) -> bool:
    """Whether an object holds values, and is not a function, a resource or a label."""
    kind = type(value)
    if callable(value) or hasattr(kind, "__del__"):
        return False
    if isinstance(value, Mapping | MutableSequence):
        return True

    # A copy of a label or a sentinel, which only equals itself, would be another label.
    has_equality = any("__eq__" in vars(base) for base in kind.__mro__[:-1])
    if has_equality:
        return bool(attributes)
    return _has_numbers(attributes)


def _has_numbers(value: Any, levels: int = 4) -> bool:
    """Whether there is an array or a list of numbers in it, which a transform might edit."""
    if isinstance(value, dict):
        return levels > 0 and any(_has_numbers(child, levels - 1) for child in value.values())
    if isinstance(value, list) and value:
        if isinstance(value[0], int | float):
            return True
        return levels > 0 and _has_numbers(value[0], levels - 1)
    return _is_array(value)


def _is_large(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return len(value) > _SHARED_FROM_ITEMS
    size: int = value.nbytes if _is_array(value) else sys.getsizeof(value)
    return size > _SHARED_FROM_BYTES


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_a(value, "torch", "Tensor")
