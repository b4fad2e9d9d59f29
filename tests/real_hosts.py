"""Hosts that call `jax.distributed.initialize` themselves, with no launcher to end them."""

import collections
import contextlib
import subprocess
import sys
import textwrap

from hostglobal.testing.ports import reserved_port

PREAMBLE = """
import itertools, os, signal, socket, sys, threading, time
import jax, numpy as np
import hostglobal as hg
from hostglobal.base import _jax

signal.signal(signal.SIGINT, signal.default_int_handler)
address = sys.argv[1]
hosts, me, recoverable, restarted, shift = map(int, sys.argv[2:])
socket.gethostname = lambda: f"machine-{me}"
jax.config.update("jax_num_cpu_devices", 1)
jax.config.update("jax_enable_recoverability", bool(recoverable))
_jax.keep_cpu_collectives_on_loopback()
jax.distributed.initialize(
    address,
    hosts,
    me,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
    heartbeat_timeout_seconds=4 if recoverable else 100,
)
if shift:
    # A TPU's runtime numbers the hosts by their chips. The CPU's takes the number that it is given.
    state = jax._src.distributed.global_state
    state.process_id = (me + shift) % hosts
    jax.devices()
    state.process_id = me
mesh = hg.make_mesh({"data": -1})

def batches(stuck_at=None):
    for i in itertools.count():
        if i == stuck_at:
            threading.Event().wait()
        yield np.ones((2, 1024), np.int32)
"""


_reservations = collections.deque()


def coordinator_port():
    """A port that stays reserved until 16 more have been asked for."""
    reservation = contextlib.ExitStack()
    _reservations.append(reservation)
    if len(_reservations) > 16:
        _reservations.popleft().close()
    return reservation.enter_context(reserved_port())


class Cluster:
    """Each host runs `PREAMBLE` and then `body`, and writes to a log in `folder`.

    Processes are listed by their `process_id`, which is `me`. With a `shift`, each one's
    `jax.process_index()` is that much higher.
    """

    def __init__(self, folder, body, *, hosts=2, recoverable=False, shift=0):
        address = f"127.0.0.1:{coordinator_port()}"
        script = PREAMBLE + textwrap.dedent(body)
        self._command = [sys.executable, "-uc", script, address, str(hosts)]
        self._recoverable = recoverable
        self._shift = shift
        self._logs = [folder / f"{host}.log" for host in range(hosts)]
        self.processes = [self._start(host, restarted=False) for host in range(hosts)]

    def _start(self, host, restarted):
        flags = [str(int(value)) for value in (host, self._recoverable, restarted, self._shift)]
        with self._logs[host].open("w") as log:
            return subprocess.Popen([*self._command, *flags], stdout=log, stderr=log)

    def restart(self, host):
        self.processes[host] = self._start(host, restarted=True)

    def codes(self, seconds=60):
        """Waits for every host to end, and returns their exit codes."""
        return [process.wait(seconds) for process in self.processes]

    def logs(self):
        return [path.read_text().strip() for path in self._logs]

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for process in self.processes:
            process.kill()
            process.wait()
        if kind:
            print(*self.logs(), sep="\n\n")
