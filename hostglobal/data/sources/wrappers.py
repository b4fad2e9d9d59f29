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

# While a wrapper is being asked, the indices that it has wanted of a source. Otherwise None.
_reads = contextvars.ContextVar[list[Any] | None]("reads", default=None)

# For each wrapper, its reads so far by its own index. One that keeps its examples turns to the
# source only once for each, so a later loader would see no read.
_earlier_reads: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()


class _Stop(BaseException):
    """Ends a wrapper's `__getitem__`. It is no `Exception`, which the wrapper might catch."""


def note_read(indices: np.ndarray) -> None:
    """Stops a wrapper that is being asked. Every read of a source by a user's code calls this."""
    reads = _reads.get()
    if reads == []:  # only once, in case the wrapper catches everything and tries again
        reads.append(indices.tolist())
        raise _Stop


def wrapper_digest(wrapper: Any, read: Callable[[int], Any]) -> str | None:
    """A digest of what a wrapper picks for a few indices. `read` gives its example at one.

    It is None for a wrapper that picks at random, or that fails, which is reported at its step.
    """
    earlier_reads: dict[int, Any] = {}
    with contextlib.suppress(TypeError):  # it cannot be hashed, or referred to weakly
        earlier_reads = _earlier_reads.setdefault(wrapper, earlier_reads)

    # People look at the first example on one host only, which a wrapper may then keep.
    indices = sampled_indices(len(wrapper)).tolist()
    if len(indices) > 1:
        indices = indices[1:]

    try:
        picks = [_pick_at(index, read, earlier_reads) for index in indices]
        picks_again = [_pick_at(index, read, earlier_reads) for index in indices]
    except Exception:
        return None
    return digest_of(picks) if picks == picks_again else None


def _pick_at(index: int, read: Callable[[int], Any], earlier_reads: dict[int, Any]) -> Any:
    """What a wrapper asks its source for, at one index; or if nothing, its example's digest."""
    reads: list[Any] = []
    token = _reads.set(reads)
    try:
        with contextlib.suppress(_Stop):
            example = read(index)
    finally:
        _reads.reset(token)

    if reads:
        earlier_reads[index] = reads
    if index in earlier_reads:
        return earlier_reads[index]
    return digest_of_examples([example])
