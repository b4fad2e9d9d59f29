"""The types that JSON's numbers have in an example.

JSON does not say whether `3` is a count or a float that happens to be whole. A *path* is the keys
that lead to a value, whatever lists are on the way. Where any record of a source has a float at a
path, the integers at that path become:

- floats, in a column or in an array of numbers, which need one dtype;
- `IntegerAmongFloats`, in a nested object, and throughout an object that is in a list. Those may
  be printed, as a tool call is, so they stay as written;
- themselves, if a float might round them.

`NumbersSeen` notes what a file has at each path, `settle` finds the paths that have floats in any
file, and `as_example_value` converts a value.
"""

import array
import contextlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from hostglobal.data import schema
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
        # Token ids are the usual long list. An array of 32 bits refuses anything but small
        # integers, which is the quickest way to see that there is nothing to note.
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
        """Its part of the file's summary."""
        return {
            "floats": sorted(self.floats),
            "nested_integers": sorted(self._nested_integers),
            "long_integers": sorted(self._long_integers),
        }


def _add_path(paths: set[Path], path: Path) -> None:
    """Adds a path to a set that must stay small. Past a limit, the empty path stands for all."""
    if path not in paths:
        paths.add(path if len(paths) < _MOST_INTEGER_PATHS else ())


def _has_long_integer(numbers: list[Any]) -> bool:
    # These two are much quicker than a look at each number. A NaN makes the test false.
    if min(numbers) > -LEAST_INEXACT and max(numbers) < LEAST_INEXACT:
        return False
    return has_inexact_integer(numbers)


def settle(files: Sequence[tuple[str, Summary]]) -> tuple[list[str], set[Path]]:
    """The keys that any record has, and the paths at which any has a float.

    `files` has the name and the summary of each.
    """
    # One file stands for all that have the same keys and floats. Mostly that is all of them.
    distinct: dict[Any, tuple[str, dict[Path, schema.ColumnType]]] = {}
    for file, summary in files:
        keys = tuple(summary["keys"])
        floats = tuple(map(tuple, summary["floats"]))
        if (keys, floats) not in distinct:
            # A summary does not say what else a key has, so it may be integers. None of them
            # stands in the way of floats, since a long one is kept as it is, value by value.
            types: dict[Path, schema.ColumnType] = {(key,): schema.SMALL_INTEGER for key in keys}
            types.update(dict.fromkeys(floats, schema.FLOAT))
            distinct[keys, floats] = (file, types)

    common = schema.settle(list(distinct.values()), missing_columns="null")
    all_keys = [path[0] for path in common if len(path) == 1]
    all_floats = {path for path, settled in common.items() if settled == schema.FLOAT}
    return all_keys, all_floats


def floats_from_other_files(summary: Summary, floats: Set[Path]) -> list[Path]:
    """Those of a source's `floats` that may change a file's integers, as its own would not."""
    others = floats - set(map(tuple, summary["floats"]))
    return sorted(path for path in others if path[0] in summary["keys"])


def floats_in(summaries: Sequence[Summary], paths: Set[Path]) -> Floats:
    """Each of the `paths` that have floats, and whether any file has a long integer there."""
    long_paths: set[Path] = set()
    for summary in summaries:
        long_paths.update(map(tuple, summary.get("long_integers", ())))
    may_be_anywhere = () in long_paths
    return {path: may_be_anywhere or path in long_paths for path in paths}


def revision_of_numbers(summary: Summary, floats: Set[Path]) -> Revision:
    """The columns of a file that have integers which release 0.1 made floats of."""

    def columns_among_floats(integer_paths: list[list[str]]) -> tuple[str, ...]:
        may_be_anywhere = [] in integer_paths
        paths = floats if may_be_anywhere else floats & set(map(tuple, integer_paths))
        return tuple(sorted({path[0] for path in paths}))

    return Revision(
        changed=columns_among_floats(summary["long_integers"]),
        respelled=columns_among_floats(summary["nested_integers"]),
    )


def as_example_value(value: Any, path: Path, floats: Floats, is_listed: bool = False) -> Any:
    """A parsed value, with numpy's numbers. It `is_listed` if it is within an object in a list."""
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
        may_have_long_integers = has_floats and floats[path]
        if may_have_long_integers and has_inexact_integer(items):
            return items if float in kinds else _as_numpy(items, np.int64)
        return _as_numpy(items, np.float64 if has_floats else np.int64)

    return stacked_if_alike(
        [as_example_value(item, path, floats, is_listed or type(item) is dict) for item in items]
    )


def stacked_if_alike(items: list[Any]) -> Any:
    """A list as one array, if its items are arrays of one shape and dtype; or else as it is."""
    if not items or not isinstance(items[0], np.ndarray):
        return items
    forms = {(item.shape, item.dtype) if isinstance(item, np.ndarray) else None for item in items}
    return np.stack(items) if len(forms) == 1 else items


def _has_integer(items: list[Any]) -> bool:
    """Whether a list, or a list in it, has an integer."""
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
    """A number as numpy's, or a list of them as an array."""
    try:
        return np.array(value, dtype)[()]
    except OverflowError:  # too large for 64 bits
        return value
