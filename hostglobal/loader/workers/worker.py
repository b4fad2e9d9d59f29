"""What runs in a worker process. It has no accelerator, and is no part of the cluster.

It answers the host's requests (ipc.py) one at a time. Whatever a user's code raises is sent back as
an answer, so the loop ends only when the host is gone.
"""

import contextlib
import faulthandler
import gc
import multiprocessing.connection
import os
import signal
import sys
import traceback
from collections.abc import Hashable
from multiprocessing.reduction import recv_handle
from typing import Any

import jax

from hostglobal.base import settings
from hostglobal.base.errors import summarise
from hostglobal.data.examples.containers import Deferred
from hostglobal.io.cache import blocks
from hostglobal.loader.processing import Processed
from hostglobal.loader.workers import ipc
from hostglobal.stream import ambient

Installed = dict[Hashable, Any]  # what the host has asked it to keep


def main() -> None:
    """Answers requests until the host is gone. Each slot's two descriptors are in `sys.argv`."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # sent before a stuck worker is ended
    jax.distributed.initialize = lambda *args, **kwargs: None  # in case a module calls it

    descriptors = [int(argument) for argument in sys.argv[1:]]
    slots: dict[Any, ipc.Slot] = {}
    for socket, memory in zip(descriptors[::2], descriptors[1::2]):
        os.set_inheritable(socket, False)  # or a child that outlived it would hide its death
        connection = multiprocessing.connection.Connection(socket)
        slots[connection] = ipc.Slot(connection, memory)

    installed: Installed = {}
    with contextlib.suppress(EOFError, ConnectionError):  # the host is gone
        while True:
            waiting = [slots[connection] for connection in multiprocessing.connection.wait(slots)]
            # The oldest is first, or a task that hangs or crashes would hold up an earlier step.
            oldest = min(waiting, key=lambda slot: slot.request_number[0])
            oldest.is_at_work[0] = True
            answer = _answer(oldest, installed)
            oldest.is_at_work[0] = False
            oldest.answer(answer)
    os._exit(0)  # without waiting for any thread that a user's code has started


def _answer(slot: ipc.Slot, installed: Installed) -> list[memoryview]:
    """Carries out a slot's request, and pickles its result or its error."""
    request: ipc.Request = slot.connection.recv()
    descriptor = recv_handle(slot.connection) if isinstance(request, ipc.Install) else -1
    try:
        if isinstance(request, ipc.Process):
            return ipc.pickled(_process(request, installed))
        if isinstance(request, ipc.Call):
            function = installed.pop(ipc.FUNCTION)
            with ambient.applied(request.jax_settings):
                return ipc.pickled(function(installed[ipc.PROCESSOR]))
        _install(request, descriptor, installed)
        return ipc.pickled(None)
    except BaseException as error:
        return ipc.pickled(_for_the_host(error))


def _install(request: ipc.Install, descriptor: int, installed: Installed) -> None:
    sys.path[:] = request.import_path
    settings.configured.update(request.settings)

    is_replacement = request.key in installed
    installed[request.key] = ipc.load(descriptor, request.sizes)
    if is_replacement:
        gc.collect()  # the one before may be large, and refer to itself
    else:
        gc.freeze()  # or each full collection would go through all of JAX and the source


def _process(request: ipc.Process, installed: Installed) -> Processed:
    examples = ipc.unpickled(request.pickled)
    if request.part is not None:
        examples = Deferred(make=installed[request.part], items=examples)
    with ambient.applied(request.jax_settings):
        processed: Processed = installed[ipc.PROCESSOR](examples, request.positions, request.seats)

    # The host counts these for all its workers.
    processed.wasted_loads = blocks.memory.wasted_loads
    blocks.memory.wasted_loads = 0

    for failure in processed.failures.values():
        if failure.error is not None:
            failure.error, failure.worker_traceback = _for_the_host(failure.error)
    return processed


def _for_the_host(error: BaseException) -> ipc.Raised:
    """An error with its traceback. One that cannot be pickled becomes a `RuntimeError`."""
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        ipc.unpickled(ipc.pickled(error))  # a class with arguments of its own fails only on loading
    except Exception:
        error = RuntimeError(summarise(error))
    return ipc.Raised(error, text)
