"""JAX's settings that hold for one thread only, carried to the threads that read for it.

A user's iterator or transform should compute the same whichever thread runs it. So the caller's
thread does `capture`, and a reading thread or a worker process runs the code under `applied`.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax

# Those that change what a user's iterator or transform computes, or where.
_SETTINGS: tuple[Any, ...] = (jax.enable_x64, jax.default_device, jax.default_matmul_precision)

Ambient = tuple[Any, ...]  # a value for each of `_SETTINGS`, or None where it is not set


def capture(earlier: Ambient = ()) -> Ambient:
    """The calling thread's settings, and `earlier`'s where it has none."""
    values = []
    for setting, earlier_value in itertools.zip_longest(_SETTINGS, earlier):
        values.append(setting.value or earlier_value)
    return tuple(values)


@contextlib.contextmanager
def applied(ambient: Ambient) -> Iterator[None]:
    """Gives this thread the captured settings, for the length of a block."""
    with contextlib.ExitStack() as stack:
        for setting, value in zip(_SETTINGS, ambient):
            if value and value != setting.value:
                stack.enter_context(setting(value))
        yield
