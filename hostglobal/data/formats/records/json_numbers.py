"""The types that JSON's numbers have in an example.

JSON does not say whether `3` is a count or a float that happens to be whole. A *path* is the keys
that lead to a value, whatever lists are on the way. Where any record of a source has a float at a
path, the integers at that path become:

- floats, in a column or in an array of numbers, which need one dtype;
- `IntegerAmongFloats`, in a nested object, and throughout an object that is in a list. Those may
  be printed, as a tool call is, so they stay as written;
- themselves, if a float might round them.

`NumbersSeen` notes what a file has at each path, and `as_example_value` converts a value.
"""

import array
import contextlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from hostglobal.data.examples.json_types import (
    LEAST_INEXACT,
    IntegerAmongFloats,
    has_inexact_integer,
)
from hostglobal.data.formats.revisions import Revision
from hostglobal.io.cache.entries import Summary

Path = tuple[str, ...]
Floats = Mapping[Path, bool]  # each path that has a float, and whether it may have a long integer

_MOST_INTEGER_PATHS = 1000
_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}
_NUMBERS = {int, float}
_NEVER_NUMBERS = {str, bool, type(None)}


class NumbersSeen:
    """The paths at which one file has floats, or integers that must not become floats."""

    def __init__(self) -> None:
        self.floats: set[Path] = set()
        self._nested_integers: set[Path] = set()
        self._long_integers: set[Path] = set()

    def note(self, value: Any, path: Path = (), is_listed: bool = False) -> None:
        """Adds a record, or a part of one. It `is_listed` if it is within an object in a list."""
        kind = type(value)
        if kind is dict:
            for key, part in value.items():
                if type(part) not in _NEVER_NUMBERS:
                    self.note(part, (*path, key), is_listed)
        elif kind is float:
            self.floats.add(path)
        elif kind is int:
            if abs(value) >= LEAST_INEXACT:
                _add_path(self._long_integers, path)
            elif len(path) > 1:
                _add_path(self._nested_integers, path)
        elif kind is list:
            self._note_list(value, path, is_listed)

    def _note_list(self, items: list[Any], path: Path, is_listed: bool) -> None:
        # Token ids are the usual long list, and this is the quickest way to see that all are small.
        if items and type(items[0]) is int and not is_listed:
            with contextlib.suppress(TypeError, OverflowError):
                array.array("I", items)
                return

        kinds = set(map(type, items))
        if kinds <= _NEVER_NUMBERS:
            return
        if not kinds <= _NUMBERS:
            for item in items:
                self.note(item, path, is_listed or type(item) is dict)
            return
        if float in kinds:
            self.floats.add(path)
        if int in kinds and is_listed:
            _add_path(self._nested_integers, path)
        if int in kinds and _has_long_integer(items):
            _add_path(self._long_integers, path)

    def summary(self) -> Summary:
        return {
            "floats": sorted(self.floats),
            "nested_integers": sorted(self._nested_integers),
            "long_integers": sorted(self._long_integers),
        }


def _add_path(paths: set[Path], path: Path) -> None:
    """An object may have any words as its keys. Past a limit, the empty path stands for all."""
    if path not in paths:
        paths.add(path if len(paths) < _MOST_INTEGER_PATHS else ())


def _has_long_integer(numbers: list[Any]) -> bool:
    # These two are much quicker than a look at each number. A NaN makes the test false.
    if min(numbers) > -LEAST_INEXACT and max(numbers) < LEAST_INEXACT:
        return False
    return has_inexact_integer(numbers)


def floats_in(summaries: Sequence[Summary], paths: Set[Path]) -> Floats:
    """Each of the `paths` that have floats, and whether any file has a long integer there."""
    long_paths = {tuple(path) for each in summaries for path in each.get("long_integers", ())}
    return {path: path in long_paths or () in long_paths for path in paths}


def revision_of_numbers(summary: Summary, floats: Set[Path]) -> Revision:
    """The columns of a file that have integers which release 0.1 made floats of."""

    def columns_among_floats(integers: list[list[str]]) -> tuple[str, ...]:
        paths = floats if [] in integers else floats & set(map(tuple, integers))
        return tuple(sorted({path[0] for path in paths}))

    return Revision(
        changed=columns_among_floats(summary["long_integers"]),
        respelled=columns_among_floats(summary["nested_integers"]),
    )


def as_example_value(value: Any, path: Path, floats: Floats, is_listed: bool = False) -> Any:
    """A parsed value, with numpy's numbers."""
    kind = type(value)
    if kind is dict:
        return {
            key: as_example_value(part, (*path, key), floats, is_listed)
            for key, part in value.items()
        }
    if kind is list:
        return _list_value(value, path, floats, is_listed)
    if kind is int and path in floats and abs(value) < LEAST_INEXACT:
        return np.float64(value) if len(path) == 1 else IntegerAmongFloats(value)
    return _as_numpy(value, _DTYPES[kind]) if kind in _DTYPES else value


def _list_value(items: list[Any], path: Path, floats: Floats, is_listed: bool) -> Any:
    """An array if the items are numbers, or arrays of one shape; otherwise a list."""
    has_floats = path in floats
    if has_floats and is_listed and _has_integer(items):
        return _as_written(items, path, floats)

    kinds = set(map(type, items))
    if kinds == {bool}:
        return _as_numpy(items, np.bool_)
    if kinds <= _NUMBERS:
        if floats.get(path) and has_inexact_integer(items):
            return items if float in kinds else _as_numpy(items, np.int64)
        return _as_numpy(items, np.float64 if has_floats else np.int64)

    values = [as_example_value(x, path, floats, is_listed or type(x) is dict) for x in items]
    forms = {(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in values}
    return np.stack(values) if len(forms) == 1 and None not in forms else values


def _has_integer(items: list[Any]) -> bool:
    return any(type(item) is int or (type(item) is list and _has_integer(item)) for item in items)


def _as_written(value: Any, path: Path, floats: Floats) -> Any:
    """Lists that stay lists, since an array would make floats of their integers."""
    if type(value) is list:
        return [_as_written(item, path, floats) for item in value]
    if type(value) is dict:
        return as_example_value(value, path, floats, is_listed=True)
    if type(value) is int and abs(value) < LEAST_INEXACT:
        return IntegerAmongFloats(value)
    return value


def _as_numpy(value: Any, dtype: Any) -> Any:
    try:
        return np.array(value, dtype)[()]
    except OverflowError:  # too large for 64 bits
        return value
