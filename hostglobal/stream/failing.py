"""`fail_together`: one host's exception ends every host, in seconds.

Without it, the peers of a host that raises wait in their next collective until JAX gives up on
them, minutes later, with an error that does not say why.

Each host has a thread, its *watch*, that is blocked on one key of the coordinator's store, and so
wakes even while the main thread is in a collective. A host that raises writes its traceback there.
Every watch then prints that, and ends its process. The keys of the Nth `with` block:

    N/news      a failure; or an empty list, once every host has left the block
    N/left      how many have left it
    N/told      how many have printed the failure
    N/all-told  set by the last of them
"""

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
from typing import NamedTuple, NoReturn

import jax

from hostglobal.base import _jax, exit_hooks
from hostglobal.base.errors import HostFailedError, printable
from hostglobal.stream.agreement import roster, store

_MOST_CHARACTERS = 16_000  # of a traceback
_NO_FAILURE = "[]"

# In seconds:
_DAY = 86_400.0
_HEAD_START_OF_CAUSE = 1.0  # over a host that only passes another's failure on
_TIME_TO_CLEAN_UP = 1.0  # for the raising host's `finally` blocks
_MOST_WAIT_FOR_PRINTING = 2.5  # by all hosts
_COORDINATOR_DELAY = 0.3  # by which the coordinator's host outlives the others
_MOST_WAIT_AT_EXIT = 300.0  # as JAX's own shutdown

# For each generation of the job, the numbers for the blocks that this process enters.
_block_numbers: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
_watches: list["_Watch"] = []
_exiting = threading.Lock()
os.register_at_fork(after_in_child=_watches.clear)  # a child has none of their threads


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
    watch = _Watch()
    process_id = os.getpid()
    failure = None
    try:
        yield
    except BaseException as error:
        if _is_failure(error):
            failure = error
        raise
    finally:
        # A child that was forked in the block leaves it too, but is no host.
        if os.getpid() == process_id:
            with contextlib.suppress(HostFailedError):  # with no coordinator, JAX ends the job
                if failure is None:
                    watch.leave()
                else:
                    _announce(failure)


class _Failure(NamedTuple):
    """What a host that raised tells the others."""

    host: int
    machine: str
    exit_code: int
    traceback: str


def _is_failure(error: BaseException) -> bool:
    """False for `sys.exit(0)`, and for the closing of a generator that is inside the block."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    return not isinstance(error, GeneratorExit)


def _exit_code(error: BaseException) -> int:
    """The code with which Python would exit for an exception, but never 0."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        low_byte = error.code % 256  # all that the system keeps
        if low_byte:
            return low_byte
    return 1


def _announce(error: BaseException) -> None:
    """Wakes every host's watch with this error, unless another host's came first."""
    failure = _Failure(
        host=jax.process_index(),
        machine=socket.gethostname(),
        exit_code=_exit_code(error),
        traceback="".join(traceback.format_exception(error))[-_MOST_CHARACTERS:],
    )
    news = json.dumps(failure)

    # When one host's loader raises, its peers raise `HostFailedError` at the same moment. Only the
    # first news is kept, and that should be the cause.
    if isinstance(error, HostFailedError):
        time.sleep(_HEAD_START_OF_CAUSE)
    for watch in list(_watches):  # a slow peer may still be in an earlier block
        store.put_first(watch.key("news"), news)


class _Watch:
    """The thread that waits for news of one block.

    It lasts until every host has left the block, since the last of them may still raise.
    """

    def __init__(self) -> None:
        roster.sign_in()
        generation = roster.generation()
        block_number = next(_block_numbers[generation])
        self._folder = f"hostglobal-failures/{generation}/{block_number}"
        self._runs_coordinator = _jax.runs_coordinator()
        self._host_count = jax.process_count()
        self.thread = threading.Thread(target=self._watch, name="fail-together", daemon=True)
        _watches.append(self)
        self.thread.start()

    def key(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def leave(self) -> None:
        """Says that this host has left the block in good order. The last to do so calls it off."""
        hosts_left = store.add(self.key("left"))
        if hosts_left == self._host_count:
            self.call_off()

    def call_off(self) -> None:
        """Ends every host's watch of this block, unless a failure came first."""
        store.put_first(self.key("news"), _NO_FAILURE)

    def _watch(self) -> None:
        with contextlib.suppress(HostFailedError):  # with no coordinator, no news can come
            news = None
            while news is None:  # the store has no wait without a limit
                news = store.wait(self.key("news"), _DAY)
            if news != _NO_FAILURE:
                self._exit(_Failure(*json.loads(news)))
        _watches.remove(self)

    def _exit(self, failure: _Failure) -> NoReturn:
        """Prints a failure and ends this process, whatever its main thread is doing."""
        _exiting.acquire()  # for good, so that nested blocks print once
        clean_up_until = time.monotonic() + _TIME_TO_CLEAN_UP
        try:
            _print(failure)
            self._wait_until_all_have_printed()
            time.sleep(max(0.0, clean_up_until - time.monotonic()))

            # `os._exit` runs no exit hooks, so what matters of their work is done here.
            for child in multiprocessing.active_children():  # a loader's workers would live on
                child.kill()
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            # JAX noisily aborts a host that outlives the coordinator.
            if self._runs_coordinator:
                time.sleep(_COORDINATOR_DELAY)
            os._exit(failure.exit_code)

    def _wait_until_all_have_printed(self) -> None:
        """Waits briefly, since one host's exit may end the others before they have said why."""
        # Peers may have been woken in different blocks, so this host is counted in each of its own.
        for watch in list(_watches):
            hosts_told = store.add(watch.key("told"))
            if hosts_told == self._host_count:
                store.put(watch.key("all-told"), "yes")
        store.wait(self.key("all-told"), _MOST_WAIT_FOR_PRINTING)


def _print(failure: _Failure) -> None:
    heading = f"hostglobal: host {failure.host} ({failure.machine}) failed, so all hosts exit:"
    lines = [heading, *failure.traceback.split("\n")]
    text = "\n".join(map(printable, lines))
    # This goes past `sys.stderr`, which the program may have replaced, or may hold the lock of.
    os.write(2, text.encode())


def _wait_for_peers() -> None:
    """Waits at exit for every watch to end.

    A thread that is still blocked in the store would crash the interpreter's exit.
    """
    deadline = time.monotonic() + _MOST_WAIT_AT_EXIT
    for watch in list(_watches):
        watch.thread.join(max(0.0, deadline - time.monotonic()))
        if watch.thread.is_alive():
            with contextlib.suppress(HostFailedError):
                watch.call_off()
                # If a failure has just come first, this is long enough for the watch to act on it.
                watch.thread.join(_MOST_WAIT_FOR_PRINTING + _TIME_TO_CLEAN_UP + 1)


exit_hooks.register(exit_hooks.Stage.FAILURE_WATCHES, _wait_for_peers)
