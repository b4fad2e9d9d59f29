"""JAX's settings that hold for one thread only, carried to the threads that read for it."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax

# Those that change what a user's iterator or transform computes, or where.
_SETTINGS: tuple[Any, ...] = (jax.enable_x64, jax.default_device, jax.default_matmul_precision)

Ambient = tuple[Any, ...]


def capture(earlier: Ambient = ()) -> Ambient:
    """The calling thread's settings, and `earlier`'s where it has none."""
    return tuple(now.value or then for now, then in itertools.zip_longest(_SETTINGS, earlier))


@contextlib.contextmanager
def applied(ambient: Ambient) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, value in zip(_SETTINGS, ambient):
            if value and value != setting.value:
                stack.enter_context(setting(value))
        yield
