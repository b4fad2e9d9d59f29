"""Calls to the key-value store of JAX's coordinator, the small server that one of the hosts runs.

Keys are paths, and a *folder* is all the keys under one path. Values are text. Agreement rests on
the two calls that are atomic: `add`, which gives each caller a different count, and `put_first`,
which keeps only one of several values.

If the coordinator is gone, any call raises `HostFailedError`. If it is only frozen, a call may
block for ever.
"""

import math
from typing import Any

import jax

from hostglobal.base import _jax
from hostglobal.base.errors import ConfigError, HostFailedError, summarise

_REFUSED = object()
_COORDINATOR_KEY = "hostglobal-hosts/coordinator"

_coordinator_host: int | None = None  # until this process has learnt it


def require(purpose: str, advice: str = "") -> None:
    """Raises if there is no store. `purpose` completes the words "hosts cannot"."""
    if _jax.coordinator_client() is None:
        raise ConfigError(
            f"hosts cannot {purpose}: the coordinator's key-value store is out of reach on jax "
            f"{jax.__version__}, or jax.distributed.initialize() was not called. {advice}".strip()
        )


def find_coordinator() -> None:
    """Learns which host runs the coordinator, so that errors can name it once it is gone.

    That host says so when it first calls this. Until then, the others learn nothing.
    """
    global _coordinator_host
    if _coordinator_host is not None:
        return
    if _jax.runs_coordinator():
        put(_COORDINATOR_KEY, str(jax.process_index()))
    host = get(_COORDINATOR_KEY)
    if host is not None:
        _coordinator_host = int(host)


def name_coordinator() -> str:
    """The coordinator as errors call it: by its host, or else by its address."""
    if _coordinator_host is not None:
        return f"the coordinator on host {_coordinator_host}"
    address = _jax.coordinator_address()
    return f"the coordinator at {address}" if address else "the coordinator"


def _call(method: str, *args: Any, unless: str | None = None) -> Any:
    """Calls a method of JAX's client. Gives `_REFUSED` if that fails with the status `unless`."""
    # It is looked up each time, since a client that was kept would hang after a shutdown.
    client = _jax.coordinator_client()
    if client is None:
        raise HostFailedError(
            "jax.distributed has shut down, so hosts can no longer agree. Close streams before you "
            "shut it down."
        )
    try:
        return getattr(client, method)(*args)
    except jax.errors.JaxRuntimeError as error:
        # JAX has one type for all of these errors, and starts the message with the status.
        if unless is not None and str(error).startswith(unless):
            return _REFUSED
        raise HostFailedError(f"lost {name_coordinator()}: {summarise(error)}") from error


def get(key: str) -> str | None:
    """A key's value, or None if it has none yet."""
    value = _call("key_value_try_get", key, unless="NOT_FOUND")
    return None if value is _REFUSED else str(value)


def wait(key: str, seconds: float) -> str | None:
    """A key's value as soon as it has one, or None after so many seconds.

    Never poll with it: a call that times out stays on the coordinator until the key is set.
    """
    milliseconds = math.ceil(1e3 * seconds)
    value = _call("blocking_key_value_get", key, milliseconds, unless="DEADLINE_EXCEEDED")
    return None if value is _REFUSED else str(value)


def put(key: str, value: str) -> None:
    """Sets a key, over any value that it has."""
    allow_overwrite = True
    _call("key_value_set", key, value, allow_overwrite)


def put_first(key: str, value: str) -> str:
    """Sets a key unless it has a value. Returns `value`, or the one that was written first."""
    answer = _call("key_value_set", key, value, unless="ALREADY_EXISTS")
    if answer is not _REFUSED:
        return value
    first_value = get(key)
    if first_value is None:  # it was deleted between the two calls
        return value
    return first_value


def add(key: str, amount: int = 1) -> int:
    """Adds to a counter, which starts at 0, and returns its new value."""
    return int(_call("key_value_increment", key, amount))


def by_host(folder: str) -> dict[int, str]:
    """The values in a folder whose keys are named by the hosts' numbers."""
    values = {}
    for key, value in _call("key_value_dir_get", folder):
        _, _, host = key.rpartition("/")
        values[int(host)] = value
    return values


def delete(folder: str) -> None:
    _call("key_value_delete", folder)
