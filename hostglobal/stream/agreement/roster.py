"""Which machine each host is, and whether any has started again.

With `jax_enable_recoverability`, a host that dies can start again and rejoin the job, whose store
still has every key of its former life. The new process must not take those for its own. So a job
has a *generation*, which counts the restarts of its hosts, and all other keys lie under it.

JAX's own incarnation ids would not do: asking for them is a barrier, with no time limit, that
would pair with the program's own calls of `live_devices`.

    hostglobal-hosts/names/HOST      its machine's name
    hostglobal-hosts/lives/HOST      how many processes have been this host
    hostglobal-hosts/coordinator     the host that runs the coordinator (see `store`)
    hostglobal-hosts/generation      missing until the first restart
    hostglobal-hosts/restarted/N     the host whose restart began generation N
"""

import functools
import socket

import jax

from hostglobal.base.errors import HostFailedError, with_machines
from hostglobal.stream.agreement import store

_KEYS = "hostglobal-hosts"


@functools.cache
def sign_in() -> None:
    """Announces this process, once. If it replaces an earlier one, a new generation begins."""
    host = jax.process_index()
    store.put(f"{_KEYS}/names/{host}", socket.gethostname())
    store.find_coordinator()
    lives = store.add(f"{_KEYS}/lives/{host}")
    if lives > 1:
        new_generation = store.add(f"{_KEYS}/generation")
        store.put(f"{_KEYS}/restarted/{new_generation}", str(host))


def generation() -> int:
    """How many times hosts of this job have restarted."""
    return int(store.get(f"{_KEYS}/generation") or 0)


def restarted_host(generation: int) -> str | None:
    """The number of the host whose restart began a generation."""
    # That host begins the generation first, and writes its number a moment later.
    return store.wait(f"{_KEYS}/restarted/{generation}", 1.0)


def name_machines(message: str) -> str:
    """`message`, and then the machines of the hosts that it speaks of."""
    try:
        return with_machines(message, lambda host: store.get(f"{_KEYS}/names/{host}"))
    except HostFailedError:  # the message matters more than the loss of the coordinator
        return message
