"""Which rows of the global batch a `"host"` leaf has. Its length alone does not tell."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from hostglobal.arrays.plan.grid import HostGrid, Shares
from hostglobal.arrays.plan.rows import all_split

# By `id`, since neither an `OnHost` nor a `jax.Array` can be hashed.
_remembered: dict[int, tuple[int, np.ndarray, weakref.ref[Any]]] = {}


@functools.lru_cache(maxsize=32)
def in_full_batch(lifted: tuple[Shares, ...], grid: HostGrid, host: int, size: int) -> np.ndarray:
    """The host's rows of all the row-split leaves, or else of any leaf that is lifted."""
    follows = [shares for shares in lifted if shares.axes] or lifted or [all_split(grid)]
    return np.unique(np.concatenate([shares.indices(host, size) for shares in follows]))


def remember(leaves: Iterable[Any], size: int, rows: np.ndarray) -> None:
    """Notes, for as long as each leaf lives, that its batch's "host" leaves have these rows."""
    for leaf in leaves:
        forget = functools.partial(_remembered.pop, id(leaf))  # no line for Ctrl-C to strike at
        _remembered[id(leaf)] = size, rows, weakref.ref(leaf, forget)


def recall(leaf: Any, size: int) -> np.ndarray | None:
    """The rows noted for `leaf`, if a stream yielded it in a batch of `size` rows."""
    found = _remembered.get(id(leaf))
    return found[1] if found and found[0] == size else None
