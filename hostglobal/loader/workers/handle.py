"""The host's side of one worker process: starting it, asking it, and finding out why it failed.

A worker is started afresh: JAX is not forked, and the user's script is not run again. It has a few
*slots*, each of which carries one request at a time, so several threads may be waiting for it.
The first of them to find it dead or stuck ends it and records its `failure`, which all then raise.

Its *lifeline* is a pipe that only the host holds open. When that closes, the kernel kills the
worker, so none outlives its host, however the host ends.
"""

import contextlib
import fcntl
import io
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from multiprocessing.reduction import send_handle
from typing import IO, Any

import jax

from hostglobal.base import settings
from hostglobal.base.errors import HostTimeoutError, SourceError
from hostglobal.base.interpreters import command_for
from hostglobal.loader.workers import ipc
from hostglobal.loader.workers.turns import Turns

SLOTS = 2  # a worker's next task is on its way while it does this one
ABANDONED_SHARE = 1 / 8  # of a request's time limit, which is all that an abandoned one gets
_SECONDS_TO_INSTALL = 300.0  # which may include starting, and importing a user's modules
_SECONDS_TO_PRINT_STACK = 0.05

Describe = Callable[[], str]  # says what a worker is doing. Only an error needs it, so it is lazy


class InWorkerError(Exception):
    """The traceback of an error in a worker, as the cause of that error in the host."""


class WorkerHandle:
    """Starts a worker process, and carries requests to it.

    Attributes:
      name: What errors call it.
      free_slots: Those that no thread has taken for a request.
      turns: For sending requests in the order in which their slots were taken.
      failure: Why it has ended, or None.
      failed_slot: That of the request that it died or was stuck in, if there was one.
    """

    def __init__(self, number: int) -> None:
        self.name = f"worker {number} of host {jax.process_index()}"
        self.free_slots: list[ipc.Slot] = []
        self.turns = Turns()
        self.failure: Exception | None = None
        self.failed_slot: ipc.Slot | None = None
        self._installed: dict[Hashable, ipc.Stored] = {}
        self._request_numbers = itertools.count()
        self._open_requests: dict[ipc.Slot, Describe] = {}  # the oldest first
        self._answered_at = 0.0
        self._diagnosing = threading.Lock()

        # The worker's ends of the channels are closed here, once it has inherited them.
        with contextlib.ExitStack() as worker_ends:
            descriptors = []
            for _ in range(SLOTS):
                host_socket, worker_socket = multiprocessing.Pipe()
                worker_ends.enter_context(worker_socket)
                memory = worker_ends.enter_context(ipc.shared_file())
                descriptors += [worker_socket.fileno(), memory.fileno()]
                self.free_slots.append(ipc.Slot(host_socket, memory.fileno()))

            watched, lifeline = multiprocessing.Pipe(duplex=False)
            worker_ends.enter_context(watched)
            # The collector may finalize it before the loader, and unlike a connection, a file can
            # then be closed again. It is in a list, so that only the thread that pops it closes it.
            with lifeline:
                self._lifeline = [io.FileIO(os.dup(lifeline.fileno()), "w")]

            self._process = subprocess.Popen(
                [*command_for("hostglobal.loader.workers.worker"), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=[*descriptors, watched.fileno()],
                env=os.environ | _environment(),
                start_new_session=True,  # Ctrl-C is the host's to handle
            )
            _kill_at_close(watched.fileno(), group=self._process.pid)
        _handles.add(self)

    def is_running(self) -> bool:
        return self.failure is None and self._process.poll() is None

    def install(
        self, slot: ipc.Slot, key: Hashable, stored: ipc.Stored, describe: Describe
    ) -> None:
        """Sends `stored` to replace what the worker keeps under `key`, unless it has it."""
        if self._installed.get(key) is stored:
            return
        request = ipc.Install(key, stored.sizes, sys.path, settings.configured)
        self.send(slot, request, describe, stored.file)
        self.receive(slot, _SECONDS_TO_INSTALL)
        self._installed[key] = stored

    def forget(self, key: Hashable) -> None:
        """Lets go of a value that the worker no longer keeps."""
        self._installed.pop(key, None)

    def send(
        self,
        slot: ipc.Slot,
        request: ipc.Request,
        describe: Describe,
        file: IO[bytes] | None = None,
    ) -> None:
        """Sends a request, and perhaps an open file after it. `receive` must follow."""
        self._open_requests[slot] = describe
        slot.request_number[0] = next(self._request_numbers)
        try:
            slot.send(request)
            if file is not None:
                send_handle(slot.connection, file.fileno(), self._process.pid)
        except OSError:
            self._diagnose()  # so that `receive` raises at once

    def receive(
        self, slot: ipc.Slot, time_limit: float, is_wanted: Callable[[], bool] = lambda: True
    ) -> Any:
        """Returns the answer to a request, or raises its error or the worker's failure."""
        try:
            self._wait(slot, time_limit, is_wanted)
            answer = slot.receive()
        except (EOFError, OSError):
            self._diagnose()
            assert self.failure is not None
            # Each thread raises a copy, since an error gathers a traceback and notes as it goes.
            raise type(self.failure)(*self.failure.args) from None
        finally:
            self._answered_at = time.monotonic()
            del self._open_requests[slot]

        if isinstance(answer, ipc.Raised):
            self.mark_as_own(answer.error, answer.traceback)
            raise answer.error
        return answer

    def mark_as_own(self, error: BaseException, traceback: str) -> None:
        """Gives an error that the worker sent its name, and its traceback there as the cause."""
        error.__cause__ = InWorkerError(f"in {self.name}:\n{traceback}")
        error.add_note(f"(in {self.name})")

    def _wait(self, slot: ipc.Slot, time_limit: float, is_wanted: Callable[[], bool]) -> None:
        """Waits for an answer, and ends the worker if it spends `time_limit` on this request.

        An abandoned request gets less, so that the wanted ones behind it have time left for
        another worker to start.
        """
        sent_at = time.monotonic()
        abandoned_limit = time_limit * ABANDONED_SHARE
        pause = abandoned_limit
        while not slot.is_answered(pause):
            # Time in the queue does not count. Work on a request begins when it is the oldest.
            spent = 0.0
            oldest = next(iter(self._open_requests.copy()))  # other threads change the original
            if oldest is slot:
                spent = time.monotonic() - max(sent_at, self._answered_at)

            limit = time_limit if is_wanted() else abandoned_limit
            if spent >= limit:
                self._diagnose(stuck_slot=slot, stuck_seconds=spent)
                return
            pause = min(abandoned_limit, limit - spent)

    def _diagnose(self, stuck_slot: ipc.Slot | None = None, stuck_seconds: float = 0.0) -> None:
        """Ends a worker that has died or is stuck, and records its failure."""
        with self._diagnosing:
            if self.failure is not None:
                return
            if stuck_slot is not None:
                self._process.send_signal(signal.SIGUSR1)
                time.sleep(_SECONDS_TO_PRINT_STACK)
            self._kill()
            self._process.wait()

            failed_slot = self._slot_at_work() if stuck_slot is None else stuck_slot
            self.failed_slot = failed_slot
            doing = "between tasks" if failed_slot is None else self._open_requests[failed_slot]()
            name = f"{self.name} (process {self._process.pid})"
            if stuck_slot is None:
                self.failure = _death_error(name, self._process.returncode, doing)
            else:
                self.failure = HostTimeoutError(
                    f"{name} has been stuck for {stuck_seconds:.3g} s, {doing}. It is ended, and "
                    "its stack is in that host's log. If it was only slow, raise timeout."
                )

    def _slot_at_work(self) -> ipc.Slot | None:
        for slot in list(self._open_requests):
            if slot.is_at_work[0]:
                return slot
        return None

    def close(self) -> None:
        """Ends the worker, with no request to blame. It takes no lock."""
        self.failure = SourceError(f"{self.name} was closed.")
        self.failed_slot = None
        self._kill()

    def _kill(self) -> None:
        """Kills the process, and any that it has started."""
        # A forked child has closed its copy of the lifeline, and so kills nothing.
        if self._process.returncode is None and self._lifeline:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self.close_lifeline()

    def close_lifeline(self) -> None:
        with contextlib.suppress(IndexError):
            self._lifeline.pop().close()


def _environment() -> dict[str, str]:
    """The variables that hide accelerators from a worker, and give it the host's precision."""
    return {
        "CUDA_VISIBLE_DEVICES": "",
        "HIP_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "1" if jax.config.values["jax_enable_x64"] else "0",
        "PYTHONUNBUFFERED": "1",  # or what a transform prints would be lost when it is killed
    }


def _kill_at_close(pipe: int, group: int) -> None:
    """Has the kernel kill a group when a pipe's other end closes, even one that holds the GIL."""
    # Linux can signal a pipe's owner when the pipe becomes readable, and any signal will do.
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _death_error(name: str, exit_code: int, doing: str) -> SourceError:
    if exit_code >= 0:
        how = f"exited with code {exit_code}"
    else:
        how = f"died of {signal.Signals(-exit_code).name}"
    is_killed = exit_code == -signal.SIGKILL
    cause = "the machine may be out of memory" if is_killed else "its log may say why"
    return SourceError(f"{name} {how}, {doing}; {cause}. A restore, or reset(), starts another.")


def _disown_all() -> None:
    """Keeps a forked child from holding its parent's workers alive, and from ending them."""
    for handle in list(_handles):
        handle.close_lifeline()


_handles: weakref.WeakSet[WorkerHandle] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
