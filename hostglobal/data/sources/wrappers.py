"""Which examples a user's wrapper picks from one of our sources, such as for a split.

A wrapper that passes on its source's fingerprint looks the same whichever it picks. So it is asked
for a few examples, and is stopped as it turns to the source: nothing is read, and whatever random
change it would then make does not count.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.data.examples.digests import digest_of_examples, sampled_indices

_reads = contextvars.ContextVar[list[Any] | None]("reads", default=None)
# A wrapper that keeps its examples turns to the source only once for each.
_earlier: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()


class _Stop(BaseException):
    pass


def note_read(indices: np.ndarray) -> None:
    """Every read of one of our sources by a user's code comes through here."""
    if (reads := _reads.get()) == []:  # only once, in case the wrapper catches all and tries again
        reads.append(indices.tolist())
        raise _Stop


def selection_digest(wrapper: Any, read: Callable[[int], Any]) -> str | None:
    """None for one that picks at random, or fails; the latter is reported at its step."""
    earlier: dict[int, Any] = {}
    with contextlib.suppress(TypeError):
        earlier = _earlier.setdefault(wrapper, earlier)

    def picked(index: int) -> Any:
        token = _reads.set(reads := list[Any]())
        try:
            with contextlib.suppress(_Stop):
                example = read(index)
        finally:
            _reads.reset(token)
        if reads:
            earlier[index] = reads
        return earlier.get(index) or digest_of_examples([example])

    indices = sampled_indices(len(wrapper)).tolist()
    indices = indices[1:] or indices  # people print the first on one host
    try:
        first, second = ([picked(index) for index in indices] for _ in range(2))
    except Exception:
        return None
    return digest_of(first) if first == second else None
