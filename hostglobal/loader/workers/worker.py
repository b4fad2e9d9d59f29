"""What runs in a worker process. It has no accelerator, and is no part of the cluster."""

import contextlib
import faulthandler
import gc
import multiprocessing.connection
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.reduction import recv_handle
from typing import Any

import jax

from hostglobal.base import settings
from hostglobal.base.errors import summarise
from hostglobal.data.examples.containers import Deferred
from hostglobal.io.cache import blocks
from hostglobal.loader.workers import ipc
from hostglobal.stream import ambient


def main() -> None:
    """Answers requests until the host is gone. Each slot's two descriptors are in `sys.argv`."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # sent before a stuck worker is ended
    jax.distributed.initialize = lambda *args, **kwargs: None  # in case a module calls it
    descriptors = list(map(int, sys.argv[1:]))
    slots: dict[Any, ipc.Slot] = {}
    for socket, memory in zip(descriptors[::2], descriptors[1::2]):
        os.set_inheritable(socket, False)
        slot = ipc.Slot(multiprocessing.connection.Connection(socket), memory)
        slots[slot.connection] = slot
    installed: dict[Any, Any] = {}
    with contextlib.suppress(EOFError, ConnectionError):  # the host is gone
        while True:
            asked = [slots[connection] for connection in multiprocessing.connection.wait(slots)]
            # In order, or a task that hangs or crashes would hold up an earlier step.
            slot = min(asked, key=lambda each: each.request_number[0])
            slot.is_at_work[0] = True
            answer = _answer(slot, installed)
            slot.is_at_work[0] = False
            slot.answer(answer)
    os._exit(0)


def _answer(slot: ipc.Slot, installed: dict[Any, Any]) -> list[memoryview]:
    """A result or an error, for a request to install an object, call one, or prepare examples."""
    kind, *request = slot.connection.recv()
    descriptor = recv_handle(slot.connection) if kind == "install" else -1
    try:
        if kind == "install":
            name, sizes, path, configured = request
            sys.path[:] = path
            settings.configured.update(configured)
            is_first = name not in installed
            installed[name] = ipc.load(descriptor, sizes)
            if is_first:
                gc.freeze()  # or each full collection would go through all of JAX and the source
            else:
                gc.collect()  # the one before may be large, and refer to itself
            return ipc.pickled(None)
        if kind == "call":
            (of_jax,) = request
            with ambient.applied(of_jax):
                return ipc.pickled(installed.pop("call")(installed["prepare"]))
        part, positions, of_jax, payload = request
        given = pickle.loads(payload[0], buffers=payload[1:])
        with ambient.applied(of_jax):
            done = installed["prepare"](
                given if part is None else Deferred(installed[part], given), positions
            )
        done.wasted_loads, blocks.memory.wasted_loads = blocks.memory.wasted_loads, 0
        for failure in done.failures.values():
            failure.error = failure.error and _picklable(failure.error)
        return ipc.pickled(done)
    except BaseException as error:
        return ipc.pickled(_picklable(error))


def _picklable(error: BaseException) -> BaseException:
    """The error, or a `RuntimeError` if it cannot be pickled, with its traceback as text."""
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy, *arrays = ipc.pickled(error)
        pickle.loads(copy, buffers=arrays)
    except Exception:
        error = RuntimeError(summarise(error))
    error.worker_traceback = text  # type: ignore[attr-defined]
    return error
