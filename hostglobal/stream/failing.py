"""`fail_together`: one host's exception ends every host, in seconds.

Each host has a thread that is blocked on one key of the coordinator's store, and so wakes even
while the main thread is in a collective. The keys of the Nth block:

    N/news      a failure; or an empty list, once every host has left the block
    N/left      how many have left it
    N/told      how many have printed the failure
    N/all-told  set by the last of them
"""

import atexit
import collections
import contextlib
import itertools
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import jax

from hostglobal.base.errors import HostFailedError, printable
from hostglobal.stream.agreement import roster, store

_DAY = 86_400.0
_MOST_CHARACTERS = 16_000  # of a traceback
_CAUSE_FIRST = 1.0  # how long a host that only passes a failure on lets its cause be first
_CLEAN_UP = 1.0  # for the raising host's `finally` blocks
_MOST_WAIT = 2.5  # for all hosts to print
_COORDINATOR_LAST = 0.3  # JAX aborts a host, noisily, that outlives it
_MOST_WAIT_AT_EXIT = 300.0  # as JAX's own shutdown

_entered: dict[int, "itertools.count[int]"] = collections.defaultdict(itertools.count)
_watches: list["_Watch"] = []
_ending = threading.Lock()
os.register_at_fork(after_in_child=_watches.clear)


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """A context manager: if its block raises on any host, all hosts print the cause and exit.

    Enter it on every host, after `jax.distributed.initialize`. With one host it does nothing.

    Raises:
      ConfigError: JAX's coordinator is out of reach.

    Example:
      >>> with hg.fail_together():
      ...     print("train here")
    """
    if jax.process_count() == 1:
        yield
        return
    store.require("fail together")
    watch, process = _Watch(), os.getpid()
    failure = None
    try:
        yield
    except BaseException as error:
        is_normal = isinstance(error, SystemExit) and not error.code
        failure = None if is_normal or isinstance(error, GeneratorExit) else error
        raise
    finally:
        if os.getpid() == process:
            with contextlib.suppress(HostFailedError):  # with no coordinator, JAX ends the job
                watch.leave() if failure is None else _report(failure)


def _report(error: BaseException) -> None:
    text = "".join(traceback.format_exception(error))[-_MOST_CHARACTERS:]
    code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        code = error.code % 256 or 1
    news = json.dumps([jax.process_index(), socket.gethostname(), code, text])
    if isinstance(error, HostFailedError):
        time.sleep(_CAUSE_FIRST)
    for watch in list(_watches):  # a slow peer may still be in an earlier block
        store.put_first(watch.key("news"), news)


class _Watch:
    """It lasts until every host has left the block, since the last of them may still raise."""

    def __init__(self) -> None:
        roster.sign_in()
        generation = roster.generation()
        self._prefix = f"hostglobal-failures/{generation}/{next(_entered[generation])}"
        self._host, self._hosts = jax.process_index(), jax.process_count()
        self.thread = threading.Thread(target=self._watch, name="fail-together", daemon=True)
        _watches.append(self)
        self.thread.start()

    def key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def leave(self) -> None:
        if store.add(self.key("left")) == self._hosts:
            self.call_off()

    def call_off(self) -> None:
        store.put_first(self.key("news"), "[]")

    def _watch(self) -> None:
        with contextlib.suppress(HostFailedError):
            while (news := store.wait(self.key("news"), _DAY)) is None:
                pass
            if failure := json.loads(news):
                self._end(*failure)
        _watches.remove(self)

    def _end(self, host: int, machine: str, code: int, text: str) -> NoReturn:
        _ending.acquire()  # for good, so that nested blocks print once
        start = time.monotonic()
        try:
            lines = [
                f"hostglobal: host {host} ({machine}) failed, so all hosts exit:",
                *text.split("\n"),
            ]
            os.write(2, "\n".join(map(printable, lines)).encode())
            for watch in list(_watches):
                if store.add(watch.key("told")) == self._hosts:
                    store.put(watch.key("all-told"), "yes")
            store.wait(self.key("all-told"), _MOST_WAIT)
            time.sleep(max(0.0, start + _CLEAN_UP - time.monotonic()))
            for child in multiprocessing.active_children():  # a loader's workers would live on
                child.kill()
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            time.sleep(_COORDINATOR_LAST * (self._host == 0))
            os._exit(code)


@atexit.register
def _wait_for_peers() -> None:
    """A thread that is still blocked in the store would crash the interpreter's exit."""
    deadline = time.monotonic() + _MOST_WAIT_AT_EXIT
    for watch in list(_watches):
        watch.thread.join(max(0.0, deadline - time.monotonic()))
        if watch.thread.is_alive():
            with contextlib.suppress(HostFailedError):
                watch.call_off()
                watch.thread.join(_MOST_WAIT + _CLEAN_UP + 1)
