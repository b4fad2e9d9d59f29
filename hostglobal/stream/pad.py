"""`Pad`: which leaves to pad, with what, and to which lengths. padding.py does the padding.

It needs no JAX, since `hostglobal prepare` sorts examples into the lengths of a `Pad`.
"""

import bisect
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError

_LONGEST_ALLOWED = 1 << 31


class Pad:
    """Pads dimension 1 of some leaves, to the shortest of `lengths` that fits on every host.

    Args:
      values: For each leaf, by its key, the number to pad with. Nest it as the batch is nested.
      lengths: The lengths that a batch may have. `jit` compiles once for each.
      side: Where the padding goes: `"right"` or `"left"`.

    Raises:
      ConfigError: An argument is invalid.

    Example:
      >>> pad = hg.Pad({"tokens": 0, "loss_mask": False}, lengths=(128, 512, 2048))
    """

    def __init__(
        self, values: Mapping[Any, Any], *, lengths: int | Iterable[int], side: str = "right"
    ) -> None:
        arguments.one_of("side", side, ("right", "left"))
        given_lengths = list(lengths) if isinstance(lengths, Iterable) else [lengths]
        if not given_lengths:
            raise ConfigError("lengths is empty. Give at least one, as in lengths=(128, 512).")
        distinct_lengths = {
            arguments.whole_number("a length", length, least=1, most=_LONGEST_ALLOWED)
            for length in given_lengths
        }
        self._values = dict(_values_in(values, ()))  # by the keys that lead to each leaf
        self._lengths = sorted(distinct_lengths)
        self._side = side

    def __repr__(self) -> str:
        # Hosts compare this text, so it must not depend on the order of the arguments.
        values = {".".join(keys): value for keys, value in sorted(self._values.items())}
        return f"Pad({values}, lengths={self._lengths}, side={self._side!r})"

    def _shortest_that_fits(self, length: int) -> int:
        return self._lengths[bisect.bisect_left(self._lengths, length)]


def _values_in(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each number under a node of `Pad`'s values, with the keys that lead to it."""
    if isinstance(node, Mapping) and node:
        for key, child in node.items():
            yield from _values_in(child, (*keys, str(key)))
    elif keys and isinstance(node, numbers.Number | np.bool_):
        value = node.item() if isinstance(node, np.generic) else node
        yield keys, value
    else:
        where = f" for {'.'.join(keys)}" if keys else ""
        raise ConfigError(
            f'Pad needs a number for each leaf, as in {{"tokens": 0}}, but has {node!r:.80}{where}.'
        )
