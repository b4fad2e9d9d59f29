"""Starts, watches and ends the processes that stand for hosts."""

import contextlib
import multiprocessing.connection
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, Self

from hostglobal.base import arguments
from hostglobal.base.errors import HostFailedError, HostTimeoutError, name_hosts
from hostglobal.base.interpreters import command_for

_GRACE = 3.0  # after a failure, how long the other hosts have to raise and say why
_BETWEEN_UPDATES = 30.0
_NOISE = re.compile(rb"\[Gloo\] Rank \d+ is connected to|Expected number of connected peer ranks")
_output_lock = threading.Lock()
_KILLED = 128 + signal.SIGKILL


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
    exit_code: int
    text: str
    follows: bool = False  # it only passes on the failure of another host


class Hosts:
    """Initialised JAX processes on loopback, each of which runs `worker.py`."""

    def __init__(self, hosts: int, devices: int) -> None:
        arguments.whole_number("hosts", hosts, least=1)
        arguments.whole_number("devices", devices, least=1)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[multiprocessing.connection.Connection] = []
        self._pumps: list[threading.Thread] = []
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        try:
            for host in range(hosts):
                self._spawn(host, [str(number) for number in (host, hosts, devices, port)])
        except BaseException:
            self.close()
            raise

    def _spawn(self, host: int, args: list[str]) -> None:
        ours, theirs = multiprocessing.Pipe()
        # Every connection is to 127.0.0.1, so none may go through a proxy.
        env = {key: value for key, value in os.environ.items() if "_proxy" not in key.lower()}
        env |= {"JAX_PLATFORMS": "cpu", "PYTHONUNBUFFERED": "1"}
        process = subprocess.Popen(
            [*command_for("hostglobal.testing.worker"), *args, str(theirs.fileno())],
            stdin=subprocess.PIPE,  # the host ends itself when this closes, however we die
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env=env,
            start_new_session=True,  # its own group, which takes in the processes that it starts
        )
        theirs.close()
        self._processes.append(process)
        self._connections.append(ours)
        for pipe, name in ((process.stdout, "stdout"), (process.stderr, "stderr")):
            pump = threading.Thread(target=_relay, args=(pipe, name, host), daemon=True)
            pump.start()
            self._pumps.append(pump)

    @property
    def running(self) -> bool:
        return bool(self._processes)

    def run(self, job: tuple[Any, ...], timeout: float | None, *, last: bool) -> list[Any]:
        """Gives every host the job, and returns their answers. Any failure ends all hosts.

        After the `last` job, each host must also exit cleanly.
        """
        try:
            for connection in self._connections:
                with contextlib.suppress(OSError):  # a dead host is found below
                    connection.send((last, job))
            answers = self._collect(timeout, last)
        except KeyboardInterrupt:
            self._signal(signal.SIGINT)
            with contextlib.suppress(HostFailedError, HostTimeoutError):
                self._collect(_GRACE, last=True)
            self.close()
            raise
        except BaseException:
            self.close()
            raise
        if last:
            self.close()
        return answers

    def _collect(self, timeout: float | None, last: bool) -> list[Any]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        answers: dict[int, Any] = {}
        failures: dict[int, Failure] = {}
        waiting = set(range(len(self._processes)))
        listening = dict(enumerate(self._connections))
        while waiting and time.monotonic() < deadline:
            multiprocessing.connection.wait(list(listening.values()), 0.05)
            for host in sorted(waiting):
                code = self._processes[host].poll()  # before reading, so no last word is missed
                try:
                    while host in listening and listening[host].poll():
                        message = listening[host].recv()
                        (failures if isinstance(message, Failure) else answers)[host] = message
                except (EOFError, OSError):
                    del listening[host]
                if code is not None and host not in failures and (code or not last):
                    failures[host] = _death(code)
                if code is not None or (not last and (host in answers or host in failures)):
                    waiting.remove(host)
                    listening.pop(host, None)
            if failures:
                deadline = min(deadline, time.monotonic() + _GRACE)
        if failures:
            # The earliest, but others may fail because of a killed host before its death is seen.
            host = min(
                failures, key=lambda x: (failures[x].follows, failures[x].exit_code != _KILLED)
            )
            code, text = failures[host].exit_code, failures[host].text
            raise HostExitError(f"host {host} failed with exit code {code}.\n{text}", host, code)
        if waiting:
            late = (waiting - set(answers)) or waiting
            raise HostTimeoutError(f"{name_hosts(late)} had not finished after {timeout:g} s.")
        return [answers.get(host) for host in range(len(self._processes))]

    def _signal(self, number: int) -> None:
        for process in reversed(self._processes):  # host 0 last, or the others abort noisily
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def close(self) -> None:
        """Ends every host, and every process that a host started."""
        self._signal(signal.SIGKILL)  # JAX takes SIGTERM as a notice of preemption, and goes on
        processes, self._processes = self._processes, []
        for process in processes:
            process.wait()
            assert process.stdin is not None
            process.stdin.close()
        for connection in self._connections:
            connection.close()
        for pump in self._pumps:
            pump.join(1.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _death(code: int) -> Failure:
    if code >= 0:
        return Failure(code, "It exited with no exception.")
    # JAX aborts a host when another has died.
    text = f"It was ended by signal {-code} ({signal.strsignal(-code)})."
    return Failure(128 - code, text, follows=-code == signal.SIGABRT)


def _relay(pipe: IO[bytes], name: str, host: int) -> None:
    """Copies a host's output to our own, with each line marked."""
    shown_at = time.monotonic()
    with pipe:
        for line in _lines(pipe):
            if line == b"\r" or _NOISE.search(line):
                continue
            with _output_lock, contextlib.suppress(OSError, ValueError):  # a closed stream
                stream = getattr(sys, name)
                if line.endswith(b"\r") and not stream.isatty():  # a progress bar's, for a log
                    if time.monotonic() - shown_at < _BETWEEN_UPDATES:
                        continue
                    line, shown_at = line[:-1] + b"\n", time.monotonic()
                stream.write(f"[host {host}] {line.decode(errors='replace')}")
                stream.flush()


def _lines(pipe: IO[bytes]) -> Iterator[bytes]:
    """Lines with their endings. A carriage return ends one too, as a progress bar needs."""
    rest = b""
    while chunk := os.read(pipe.fileno(), 1 << 16):
        lines = (rest + chunk).splitlines(keepends=True)
        rest = b"" if lines[-1].endswith((b"\r", b"\n")) else lines.pop()
        yield from lines
    if rest:
        yield rest + b"\n"
