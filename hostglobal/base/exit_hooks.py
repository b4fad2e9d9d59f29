"""Stops the library's threads when Python exits, in one fixed order.

A daemon thread that returns from native code while the interpreter finalizes crashes the process,
so each module that starts such threads has a hook that ends them. `atexit` alone would run the
hooks in the reverse order of import, which depends on the names that a program happens to use
first. So each module gives its hook to `register`, for one of the stages below.
"""

import atexit
import contextlib
import enum
import importlib
from collections.abc import Callable


class Stage(enum.IntEnum):
    """What a hook stops. The stages run from first to last."""

    # Cancelling requests frees the threads that wait for them, which later stages join.
    REQUESTS = 1
    # A host that has failed must be heard before its closed streams make its peers fail too.
    FAILURE_WATCHES = 2
    STREAMS = 3
    # Streams read through the pools, and would take a cancelled read for a failure.
    THREAD_POOLS = 4


_NEED_THE_COORDINATOR = (Stage.FAILURE_WATCHES, Stage.STREAMS)
_hooks: list[tuple[Stage, Callable[[], None]]] = []


def register(stage: Stage, hook: Callable[[], None]) -> None:
    """Has `hook` called at exit, in its stage. Call it once, as the hook's module is imported."""
    _hooks.append((stage, hook))
    if stage in _NEED_THE_COORDINATOR:
        # JAX's own hook takes the coordinator away, and that of multiprocessing ends the workers
        # that a stream may read from. Each is registered at import, and the last one runs first.
        importlib.import_module("jax")
        importlib.import_module("multiprocessing.util")
        atexit.unregister(_run_hooks)
        atexit.register(_run_hooks)


def _run_hooks() -> None:
    # The stack unwinds from its end, and goes on if a hook raises or Ctrl-C cuts its wait short.
    with contextlib.ExitStack() as stack:
        for _, hook in sorted(_hooks, key=lambda entry: entry[0], reverse=True):
            stack.callback(hook)


atexit.register(_run_hooks)
