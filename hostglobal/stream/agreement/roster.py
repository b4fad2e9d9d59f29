"""Which machine each host is, and whether any has started again.

A job's *generation* counts the restarts of its hosts, which `jax_enable_recoverability` allows.
JAX's own incarnation ids would not do: asking for them is a barrier, with no time limit, that
would pair with the program's own calls of `live_devices`.

    hostglobal-hosts/lives/HOST      how many processes have been this host
    hostglobal-hosts/names/HOST
    hostglobal-hosts/generation
    hostglobal-hosts/restarted/N     the host whose restart began generation N
"""

import contextlib
import functools
import socket

import jax

from hostglobal.base.errors import HostFailedError, with_machines
from hostglobal.stream.agreement import store

_KEYS = "hostglobal-hosts"


@functools.cache
def sign_in() -> None:
    host = jax.process_index()
    store.put(f"{_KEYS}/names/{host}", socket.gethostname())
    if store.add(f"{_KEYS}/lives/{host}") > 1:
        store.put(f"{_KEYS}/restarted/{store.add(f'{_KEYS}/generation')}", str(host))


def generation() -> int:
    return int(store.get(f"{_KEYS}/generation") or 0)


def restarted(generation: int) -> str | None:
    return store.wait(f"{_KEYS}/restarted/{generation}", 1.0)


def name_machines(message: str) -> str:
    """`message`, and then the machines of the hosts that it speaks of."""
    with contextlib.suppress(HostFailedError):
        return with_machines(message, lambda host: store.get(f"{_KEYS}/names/{host}"))
    return message
