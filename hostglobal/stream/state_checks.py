"""Checks that all who read a saved state share.

They have a module of their own, which needs no JAX, since `hostglobal prepare` imports them too.
"""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from hostglobal.base.errors import StateError

_LARGEST_COUNT = 1 << 62  # so that positions, and the rows that follow them, fit an int64


def check_state(state: Any, keys: Iterable[str], newest: int, owner: str) -> int:
    """Returns the version of a state, or raises if it cannot be one of `owner`'s.

    Args:
      state: What the user passed as a state.
      keys: Those that it must have, besides "version".
      newest: The highest version that can be read.
      owner: What errors call the thing that saves such states.
    """
    if not isinstance(state, Mapping):
        raise StateError(
            f"this is not a {owner}'s state: found {type(state)!r}. Pass what get_state gave."
        )

    # The version comes before the keys, since a later version may have other keys.
    version = count_in(state, "version") if "version" in state else 1
    if not 1 <= version <= newest:
        raise StateError(
            f"this state has version {version}, but this hostglobal reads up to version "
            f"{newest}. Upgrade hostglobal."
        )
    if not {"version", *keys}.issubset(state):
        raise StateError(
            f"this is not a {owner}'s state: found the keys {list(state)}. Pass what get_state "
            "gave."
        )
    return version


def count_in(state: Mapping[str, Any], key: str) -> int:
    """The value that a state has for `key`, which must be a whole number."""
    value = state[key]
    try:
        count = operator.index(value)  # a checkpointer may have made it a numpy integer
    except TypeError:
        count = None
    if count is None or isinstance(value, bool) or not 0 <= count <= _LARGEST_COUNT:
        raise StateError(
            f"this state is damaged: its {key} is {value!r:.80}, which is not a whole number from "
            "0 to 2**62. Pass what get_state gave."
        )
    return count
