"""A host's worker processes. They are started afresh: JAX is not forked, and no script is run."""

import contextlib
import fcntl
import itertools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError
from multiprocessing.reduction import send_handle
from typing import IO, Any, NamedTuple

import jax

from hostglobal.base import settings
from hostglobal.base.errors import ConfigError, HostTimeoutError, SourceError, summarise
from hostglobal.base.interpreters import command_for
from hostglobal.data.examples.combining import is_same_make
from hostglobal.data.examples.containers import Deferred
from hostglobal.io.cache import blocks
from hostglobal.loader.processing import ExampleProcessor, Given, Prepared
from hostglobal.loader.workers import ipc
from hostglobal.loader.workers.turns import Turn, Turns
from hostglobal.stream import ambient

logger = logging.getLogger("hostglobal")

MOST_WORKERS = 1024
SLOTS = 2  # a worker's next task is on its way while it does this one
_SECONDS_TO_START = 300.0
_SHARE_OF_TIMEOUT = 0.8  # so that the error names the worker, and not only its host
_ABANDONED_SHARE = 1 / 8  # of a task's time limit, which is all that an abandoned one gets


class InWorkerError(Exception):
    """The traceback of an error in a worker, as the cause of that error in the host."""


class Task(NamedTuple):
    """Some examples for a worker to prepare."""

    part: int  # of the mix
    given: Given
    positions: list[int]
    turn: Turn
    name: Callable[[], str]  # of its first example, for errors
    is_wanted: Callable[[], bool]


class _Worker:
    """The host's handle on one worker process.

    Its *lifeline* is a pipe that only the host holds open. When that closes, the worker is killed.
    """

    def __init__(self, number: int) -> None:
        self.name = f"worker {number} of host {jax.process_index()}"
        self.installed: dict[Hashable, ipc.Stored] = {}  # "prepare", and each part's `make`
        self.turns = Turns()  # to send it requests, in the order in which its slots were taken
        self.request_numbers = itertools.count()
        self.doing: dict[ipc.Slot, Callable[[], str]] = {}  # its open requests, oldest first
        self._answered_at = 0.0
        self.failure: Exception | None = None
        self.failed_slot: ipc.Slot | None = None  # of the request that it failed in
        self._ending = threading.Lock()
        self.free_slots: list[ipc.Slot] = []
        with contextlib.ExitStack() as theirs:
            descriptors = []
            for _ in range(SLOTS):
                ours, other = multiprocessing.Pipe()
                memory = theirs.enter_context(ipc.shared_file())
                descriptors += [theirs.enter_context(other).fileno(), memory.fileno()]
                self.free_slots.append(ipc.Slot(ours, memory.fileno()))
            watched, lifeline = multiprocessing.Pipe(duplex=False)
            self._lifeline = [lifeline]  # only the thread that pops it closes it
            theirs.enter_context(watched)
            self.process = subprocess.Popen(
                [*command_for("hostglobal.loader.workers.worker"), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=[*descriptors, watched.fileno()],
                env=os.environ | _environment(),
                start_new_session=True,  # Ctrl-C is the host's to handle
            )
            _end_at_close(watched.fileno(), self.process.pid)
        _live.add(self)

    def send(
        self, slot: ipc.Slot, request: Any, doing: Callable[[], str], file: IO[bytes] | None = None
    ) -> None:
        """Sends a request, which `doing` describes. `receive` must follow."""
        self.doing[slot] = doing
        slot.request_number[0] = next(self.request_numbers)
        try:
            slot.send(request)
            if file is not None:
                send_handle(slot.connection, file.fileno(), self.process.pid)
        except OSError:
            self._diagnose()  # so that `receive` raises at once

    def receive(self, slot: ipc.Slot, seconds: float, is_wanted: Callable[[], bool]) -> Any:
        """Returns the answer to a request, or raises its error or the worker's failure."""
        try:
            self._wait(slot, seconds, is_wanted)
            answer = slot.receive()
        except (EOFError, OSError):
            self._diagnose()
            assert self.failure is not None
            raise type(self.failure)(*self.failure.args) from None
        finally:
            self._answered_at = time.monotonic()
            del self.doing[slot]
        if isinstance(answer, BaseException):
            raise _from_worker(answer, self)
        return answer

    def install(
        self, slot: ipc.Slot, key: Hashable, stored: ipc.Stored, doing: Callable[[], str]
    ) -> None:
        """Sends `stored` to replace what the worker keeps under `key`, unless it has it."""
        if self.installed.get(key) is not stored:
            request = "install", key, stored.sizes, sys.path, settings.configured
            self.send(slot, request, doing, stored.file)
            self.receive(slot, _SECONDS_TO_START, lambda: True)
            self.installed[key] = stored

    def _wait(self, slot: ipc.Slot, seconds: float, is_wanted: Callable[[], bool]) -> None:
        """Waits for an answer, and ends the worker if it spends `seconds` on this request.

        An abandoned request gets less, so that the wanted ones behind it have time left for
        another worker to start.
        """
        sent_at = time.monotonic()
        pause = briefly = seconds * _ABANDONED_SHARE
        while not slot.is_answered(pause):
            has_begun = next(iter(self.doing.copy())) is slot
            spent = time.monotonic() - max(sent_at, self._answered_at) if has_begun else 0.0
            left = (seconds if is_wanted() else briefly) - spent
            if left <= 0:
                return self._diagnose(slot, spent)
            pause = min(briefly, left)

    def _diagnose(self, stuck: ipc.Slot | None = None, stuck_for: float = 0.0) -> None:
        """Ends a worker that has died or is `stuck` on a request, and records its failure."""
        with self._ending:
            if self.failure is not None:
                return
            if stuck is not None:
                self.process.send_signal(signal.SIGUSR1)
                time.sleep(0.05)  # for it to print its stack
            self.end()
            self.process.wait()
            at_work = (slot for slot in list(self.doing) if slot.is_at_work[0])
            self.failed_slot = stuck or next(at_work, None)
            doing = "between tasks" if self.failed_slot is None else self.doing[self.failed_slot]()
            name, code = f"{self.name} (process {self.process.pid})", self.process.returncode
            if stuck is None:
                self.failure = _death_error(name, code, doing)
            else:
                self.failure = HostTimeoutError(
                    f"{name} has been stuck for {stuck_for:.3g} s, {doing}. It is ended, and its "
                    "stack is in that host's log. If it was only slow, raise timeout."
                )

    def end(self) -> None:
        """Kills the process, and any that it has started."""
        if self.process.returncode is None and self._lifeline:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.close_lifeline()

    def close_lifeline(self) -> None:
        with contextlib.suppress(IndexError):
            self._lifeline.pop().close()


def _environment() -> dict[str, str]:
    """The variables that hide accelerators from a worker, and give it the host's precision."""
    x64 = "1" if jax.config.values["jax_enable_x64"] else "0"
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")
    return hidden | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": x64, "PYTHONUNBUFFERED": "1"}


def _end_at_close(pipe: int, group: int) -> None:
    """Has the kernel kill a group when a pipe's other end closes, even one that holds the GIL."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _disown_all() -> None:
    """A forked child must neither keep its parent's workers alive, nor end them."""
    for worker in list(_live):
        worker.close_lifeline()


_live: "weakref.WeakSet[_Worker]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)


class Workers:
    """Up to `SLOTS` threads for each worker may call `prepare` at once."""

    def __init__(
        self, count: int, prepare: ExampleProcessor, timeout: float, *, may_be_random: bool
    ) -> None:
        """Unless the user's code `may_be_random`, the loader checks that it uses no generator."""
        self._may_be_random = may_be_random
        self.count, self._time_limit = count, min(timeout * _SHARE_OF_TIMEOUT, 1e6)
        self.brief_wait = self._time_limit * _ABANDONED_SHARE
        self._choosing = threading.RLock()
        self._is_closed = False
        self._prepare = _store(prepare, "the transform", warns=may_be_random)
        self._makes: dict[int, ipc.Stored] = {}  # each part's latest `Deferred.make`
        self._workers: dict[int, _Worker] = {}
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def start(self) -> None:
        """Starts the workers that are not running, even after `close`."""
        with self._choosing:
            self._is_closed = False
            self._start_missing()

    def _start_missing(self) -> None:
        """Replaces the workers that have ended, and waits until the new ones have the transform."""
        kept = {
            n: x for n, x in self._workers.items() if not x.failure and x.process.poll() is None
        }
        new = {n: _Worker(n) for n in range(self.count) if n not in kept}
        self._workers = kept | new
        if self._is_closed:  # meanwhile, and without the lock
            return self.close()
        for worker in new.values():
            worker.install(worker.free_slots[0], "prepare", self._prepare, lambda: "as it started")

    def close(self) -> None:
        """Ends the workers. It takes no lock, so a finalizer may call it."""
        self._is_closed = True
        for worker in self._workers.values():
            worker.failure, worker.failed_slot = SourceError(f"{worker.name} was closed."), None
            worker.end()

    def call(self, function: Callable[[ExampleProcessor], Any]) -> Any:
        """Calls a function in a worker, with its `ExampleProcessor`. No task may be under way."""

        def doing() -> str:
            return "trying examples before the first step"

        worker = self._workers[0]
        slot = worker.free_slots[0]
        x64, _, precision = ambient.capture()
        try:
            worker.install(slot, "call", _store(function, "the source", warns=False), doing)
            worker.send(slot, ("call", (x64, None, precision)), doing)
            return worker.receive(slot, self._time_limit, lambda: True)
        finally:
            worker.installed.pop("call", None)
            self.start()  # in case it has died

    def prepare(self, task: Task) -> Prepared:
        """Runs a task in a worker.

        Tasks reach the workers in the order of their turns. Otherwise a task that is stuck could
        hold up one of an earlier step.
        """
        part, given, positions, turn, name, is_wanted = task

        def doing() -> str:
            return f"at work on {len(positions)} example(s), the first at index {name()}"

        source = part if isinstance(given, Deferred) else None
        payload = ipc.pickled(given.items if isinstance(given, Deferred) else given)
        x64, _, precision = ambient.capture()
        request = (
            "prepare",
            source,
            positions,
            (x64, None, precision),
            list(map(bytearray, payload)),
        )
        make = None
        while True:
            with turn, self._choosing:
                if self._is_closed or not is_wanted():  # then no worker is started for it
                    raise CancelledError
                if make is None and isinstance(given, Deferred):
                    make = self._stored_make(part, given.make)
                if any(each.failed_slot for each in self._workers.values()):
                    self._start_missing()
                worker = max(self._workers.values(), key=lambda each: len(each.free_slots))
                slot, turn_to_send = worker.free_slots.pop(), worker.turns.take()
            try:
                with turn_to_send:
                    if make is not None:
                        worker.install(slot, part, make, doing)
                    worker.send(slot, request, doing)
                done: Prepared = worker.receive(slot, self._time_limit, is_wanted)
                break
            except Exception:
                if worker.failed_slot in (None, slot):  # otherwise another task is to blame
                    raise
            finally:
                if worker.failed_slot is not slot:
                    worker.free_slots.append(slot)
        for failure in done.failures.values():
            failure.error = failure.error and _from_worker(failure.error, worker)
        blocks.memory.wasted_loads += done.wasted_loads
        return done

    def _stored_make(self, part: int, make: Callable[[Any], Any]) -> ipc.Stored:
        """Pickles a part's `make`, unless it is the same as in that part's task before."""
        last = self._makes.get(part)
        if last is None or not is_same_make(make, last.value):
            warns = self._may_be_random and last is None
            self._makes[part] = _store(make, "the source", warns=warns)
        return self._makes[part]


def _store(value: Any, what: str, *, warns: bool) -> ipc.Stored:
    """Pickles `value`, which errors call `what`, and perhaps `warns` of a generator in it."""
    try:
        stored = ipc.Stored(value)
    except Exception as error:
        raise ConfigError(
            f"workers need a copy of {what}, but it cannot be pickled ({summarise(error, most=300)}"
            "). Have it refer to no open file, lock, loader or global array; or use read_threads."
        ) from error
    if warns and stored.has_generator:
        logger.warning(
            "A transform or a source has a random generator of its own. Each worker gets a copy, "
            "so they draw the same numbers, and no run repeats. Use the transform's `rng` argument."
        )
    return stored


def _from_worker(error: BaseException, worker: _Worker) -> BaseException:
    """Gives an error that a worker sent the worker's name, and its traceback as the cause."""
    error.__cause__ = InWorkerError(f"in {worker.name}:\n{vars(error).pop('worker_traceback', '')}")
    error.add_note(f"(in {worker.name})")
    return error


def _death_error(name: str, code: int, doing: str) -> SourceError:
    how = f"exited with code {code}" if code >= 0 else f"died of {signal.Signals(-code).name}"
    cause = "the machine may be out of memory" if code == -signal.SIGKILL else "its log may say why"
    return SourceError(f"{name} {how}, {doing}; {cause}. A restore, or reset(), starts another.")
