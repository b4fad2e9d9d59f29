"""Starts, watches and ends the processes that stand for hosts.

Each host has a connection to this process. Over it go jobs, and back comes an answer or a `Failure`
for each. When one host fails, the others soon fail because of it, so the work here is to report
the failure that was the cause, and to leave no process behind.
"""

import contextlib
import math
import multiprocessing.connection
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from typing import Any, Self

from hostglobal.base import arguments
from hostglobal.base.errors import HostFailedError, HostTimeoutError, name_hosts
from hostglobal.base.interpreters import command_for
from hostglobal.testing.output import relay
from hostglobal.testing.ports import reserved_port

# A kind, which is "function", "script" or "module", and then what `worker.py` needs to run that.
Job = tuple[Any, ...]

_GRACE_SECONDS = 3.0  # after a failure, how long the other hosts have to raise and say why
_POLL_SECONDS = 0.05  # how often to look for a host that has died without a word
_KILLED = 128 + signal.SIGKILL  # the exit code, as a shell gives it


class HostExitError(HostFailedError):
    """A host raised or died. The message has its traceback.

    Attributes:
      host: The number of the first host that failed.
      exit_code: Its exit code.
    """

    def __init__(self, message: str, host: int = 0, exit_code: int = 1) -> None:
        super().__init__(message)
        self.host = host
        self.exit_code = exit_code


@dataclass
class Failure:
    """How one host failed."""

    exit_code: int
    text: str
    is_secondary: bool = False  # it only passes on the failure of another host


class Hosts:
    """Initialised JAX processes on loopback, each of which runs `worker.py`."""

    def __init__(self, hosts: int, devices: int) -> None:
        arguments.whole_number("hosts", hosts, least=1)
        arguments.whole_number("devices", devices, least=1)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[multiprocessing.connection.Connection] = []
        self._relays: list[threading.Thread] = []

        self._reservation = contextlib.ExitStack()
        port = self._reservation.enter_context(reserved_port())
        try:
            for host in range(hosts):
                self._spawn(host, hosts, devices, port)
        except BaseException:
            self.close()
            raise

    def _spawn(self, host: int, hosts: int, devices: int, port: int) -> None:
        """Starts one host, and the threads that copy its output."""
        our_end, their_end = multiprocessing.Pipe()
        numbers = [host, hosts, devices, port, their_end.fileno()]
        # Every connection is to 127.0.0.1, so none may go through a proxy.
        env = {key: value for key, value in os.environ.items() if "_proxy" not in key.lower()}
        env["JAX_PLATFORMS"] = "cpu"
        env.pop("PYTHONUNBUFFERED", None)  # see `worker._write_whole_lines`
        process = subprocess.Popen(
            [*command_for("hostglobal.testing.worker"), *map(str, numbers)],
            stdin=subprocess.PIPE,  # the host ends itself when this closes, however we die
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[their_end.fileno()],
            env=env,
            start_new_session=True,  # its own group, which takes in the processes that it starts
        )
        their_end.close()
        self._processes.append(process)
        self._connections.append(our_end)

        for pipe, stream_name in ((process.stdout, "stdout"), (process.stderr, "stderr")):
            thread = threading.Thread(target=relay, args=(pipe, stream_name, host), daemon=True)
            thread.start()
            self._relays.append(thread)

    @property
    def running(self) -> bool:
        """Whether the hosts can be given another job."""
        return bool(self._processes)

    def run(self, job: Job, timeout: float | None, *, last: bool) -> list[Any]:
        """Gives every host the job, and returns their answers. Any failure ends all hosts.

        After the `last` job, each host must also exit cleanly.
        """
        try:
            for connection in self._connections:
                with contextlib.suppress(OSError):  # a dead host is found below
                    connection.send((last, job))
            answers = self._collect(timeout, last)
        except KeyboardInterrupt:
            # The terminal's Ctrl-C does not reach other sessions. Pass it on, and let them tidy up.
            self._signal(signal.SIGINT)
            with contextlib.suppress(HostFailedError, HostTimeoutError):
                self._collect(_GRACE_SECONDS, last=True)
            self.close()
            raise
        except BaseException:
            self.close()
            raise
        if last:
            self.close()
        return answers

    def _collect(self, timeout: float | None, last: bool) -> list[Any]:
        """Waits for each host's answer, and after the `last` job for its exit."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        answers: dict[int, Any] = {}
        failures: dict[int, Failure] = {}  # in the order in which they were seen
        unfinished = set(range(len(self._processes)))
        listening = dict(enumerate(self._connections))

        def receive_from(host: int) -> None:
            try:
                while host in listening and listening[host].poll():
                    message = listening[host].recv()
                    if isinstance(message, Failure):
                        failures[host] = message
                    else:
                        answers[host] = message
            except (EOFError, OSError):
                del listening[host]

        while unfinished and time.monotonic() < deadline:
            multiprocessing.connection.wait(list(listening.values()), _POLL_SECONDS)
            for host in sorted(unfinished):
                code = self._processes[host].poll()  # before reading, so no last word is missed
                receive_from(host)

                has_exited = code is not None
                is_expected_exit = last and code == 0
                if code is not None and not is_expected_exit:
                    failures.setdefault(host, _failure_of_exit(code))
                has_replied = host in answers or host in failures
                if has_exited or (has_replied and not last):
                    unfinished.remove(host)
                    listening.pop(host, None)
            if failures:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)

        if failures:
            raise _error_of_cause(failures)
        if unfinished:
            # A host that has answered may only be waiting, at its exit, for one that has not.
            late = (unfinished - set(answers)) or unfinished
            raise HostTimeoutError(f"{name_hosts(late)} had not finished after {timeout:g} s.")
        return [answers.get(host) for host in range(len(self._processes))]

    def _signal(self, number: int) -> None:
        """Sends a signal to every host, and to the processes that it started."""
        for process in reversed(self._processes):  # host 0 last, or the others abort noisily
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def close(self) -> None:
        """Ends every host, and every process that a host started."""
        self._signal(signal.SIGKILL)  # JAX takes SIGTERM as a notice of preemption, and goes on
        processes = self._processes
        self._processes = []  # their ids may be reused, so they must never be signalled again
        for process in processes:
            process.wait()
            assert process.stdin is not None
            process.stdin.close()
        for connection in self._connections:
            connection.close()
        for thread in self._relays:
            thread.join(1.0)
        self._reservation.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _failure_of_exit(code: int) -> Failure:
    """The failure of a host that ended without a word. A negative code is a signal's number."""
    if code >= 0:
        return Failure(code, "It exited with no exception.")
    number = -code
    text = f"It was ended by signal {number} ({signal.strsignal(number)})."
    # JAX aborts a host when another has died.
    return Failure(128 + number, text, is_secondary=number == signal.SIGABRT)


def _error_of_cause(failures: dict[int, Failure]) -> HostExitError:
    """The error for the failure that is likeliest to have caused the others."""

    # It is the earliest, but others may fail because of a killed host before its death is seen.
    def rank(host: int) -> tuple[bool, bool]:
        return failures[host].is_secondary, failures[host].exit_code != _KILLED

    host = min(failures, key=rank)
    cause = failures[host]
    message = f"host {host} failed with exit code {cause.exit_code}.\n{cause.text}"
    return HostExitError(message, host=host, exit_code=cause.exit_code)
