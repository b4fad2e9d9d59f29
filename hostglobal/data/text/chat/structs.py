"""Undoes what Arrow's structs do to JSON, so that a record gives the same tokens from any format.

A struct has every key that any record has, and a null where a record has none. When pandas reads
one, it also makes floats of the integers under a key that has such a null. Both would be printed
in a tool call's arguments.

A *path* is the keys that lead from a record down to a value. Lists on the way add nothing to it.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from hostglobal.data.text.findings import BadTextError

Path = tuple[str, ...]

_EXACT_BELOW = 2**53  # a float holds every integer under this


def is_list_from_pandas(value: Any) -> bool:
    """Whether `value` is what pandas makes of an Arrow list of structs or of texts."""
    return type(value) is np.ndarray and value.dtype.hasobject and value.ndim > 0


def without_filled_nulls(value: Any, path: Path, json_paths: frozenset[Path]) -> Any:
    """`value` without the keys that are null. What is stored as JSON, at `json_paths`, stays."""
    if path in json_paths:
        return value
    if type(value) is list or is_list_from_pandas(value):
        return [without_filled_nulls(item, path, json_paths) for item in value]
    if type(value) is not dict:
        return value

    present = {}
    for key, item in value.items():
        if type(item) is str:
            present[key] = item
        elif item is not None:
            present[key] = without_filled_nulls(item, (*path, key), json_paths)
    return present


def with_integers(value: Any, path: Path, was_widened: Callable[[Path], bool]) -> Any:
    """`value` with an integer for each float that pandas made of one."""
    if type(value) is dict:
        return {key: with_integers(item, (*path, key), was_widened) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return [with_integers(item, path, was_widened) for item in value]
    if not isinstance(value, float) or not value.is_integer() or not was_widened(path):
        return value

    if abs(value) >= _EXACT_BELOW:
        raise BadTextError.of_record(
            f"has {value!r} in {'.'.join(path)!r}, which pandas may have rounded. Pass the "
            "Parquet file or the Arrow table itself."
        )
    return int(value)


def widened_paths(examples: Iterable[Any]) -> set[Path]:
    """The paths whose integers pandas made floats: all their values are whole, and one is null."""
    nulls: set[Path] = set()
    whole: set[Path] = set()
    fractional: set[Path] = set()

    def visit(value: Any, path: Path) -> None:
        if value is None:
            nulls.add(path)
        elif isinstance(value, float):
            found_in = whole if value.is_integer() else fractional
            found_in.add(path)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                visit(item, (*path, key))
        elif isinstance(value, list | np.ndarray) and np.iterable(value):
            for item in value:
                if item is not None:
                    visit(item, path)

    for example in examples:
        visit(example, ())

    # A struct that is null has a null under each of its keys.
    return {path for path in whole - fractional if path in nulls or path[:-1] in nulls}
