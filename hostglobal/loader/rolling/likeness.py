"""Whether the examples of two waves are of one kind.

A source of all the files settles its columns, their types and its mask over all of them. A wave can
settle them only over its own files. So each wave has a `Form`, which must agree with the first's.

Once they are settled, a wave's examples have the same columns and types, and one example shows
them. Lengths are not compared, since a transform or a `Pad` may deal with those.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import BadRecordError, SourceError
from hostglobal.data.dataset import Dataset

_EXAMPLES_TRIED = 8  # for one that can be decoded
_ANY_NUMBER = "a number"  # a Python number, which takes the dtype of its neighbours in a batch


class Form(NamedTuple):
    """What a wave's examples are like. `columns` is None if it is not known."""

    choices: Mapping[str, Any]
    columns: list[str] | None
    types: dict[str, str]  # by the path of each leaf that is not None


def form_of(dataset: Dataset) -> Form:
    identity = dataset.identity
    choices = identity.choices()
    if identity.tokenizer is not None:
        choices["tokenizer's digest"] = identity.tokenizer.digest

    for index in range(min(len(dataset), _EXAMPLES_TRIED)):
        try:
            (example,) = dataset.examples_at(np.array([index]))
        except Exception as error:
            # A bad example is for its own step to report or skip. A store's error is for now.
            if isinstance(error, SourceError) and not isinstance(error, BadRecordError):
                raise
            continue
        columns = sorted(map(str, example)) if isinstance(example, Mapping) else []
        return Form(choices, columns, dict(_types_in(example, "example")))
    return Form(choices, columns=None, types={})


def _types_in(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yields the path of each leaf, and its type in words."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _types_in(child, f"{path}[{key!r}]")
    elif isinstance(value, str):
        yield path, "text"
    elif isinstance(value, bytes):
        yield path, "bytes"
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        # An empty list has no type of its own.
        if value.size:
            yield path, value.dtype.name + "[...]" * value.ndim
    elif isinstance(value, int | float):
        yield path, _ANY_NUMBER


def difference(first: Form, other: Form) -> tuple[str, Any, Any] | None:
    """The first thing in which two forms differ, and what each has for it."""
    for what in sorted(first.choices.keys() & other.choices.keys()):
        if first.choices[what] != other.choices[what]:
            return what, first.choices[what], other.choices[what]

    if None not in (first.columns, other.columns) and first.columns != other.columns:
        return "list of columns", first.columns, other.columns

    for path in sorted(first.types.keys() & other.types.keys()):
        types = (first.types[path], other.types[path])
        if types[0] != types[1] and not _are_single_numbers_that_fit(*types):
            return f"type of {path}", *types
    return None


def _are_single_numbers_that_fit(one: str, other: str) -> bool:
    if _ANY_NUMBER not in (one, other):
        return False
    return all(name not in ("text", "bytes") and "[" not in name for name in (one, other))
