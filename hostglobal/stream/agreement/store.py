"""Calls to the coordinator's key-value store."""

import math
from typing import Any

import jax

from hostglobal.base import _jax
from hostglobal.base.errors import ConfigError, HostFailedError, summarise

_REFUSED = object()


def require(purpose: str, advice: str = "") -> None:
    if _jax.coordinator_client() is None:
        raise ConfigError(
            f"hosts cannot {purpose}: the coordinator's key-value store is out of reach on jax "
            f"{jax.__version__}, or jax.distributed.initialize() was not called. {advice}".strip()
        )


def _call(method: str, *args: Any, unless: str | None = None) -> Any:
    """Gives `_REFUSED` if the store answers with the status `unless`."""
    client = _jax.coordinator_client()  # looked up each time, since calls hang after a shutdown
    if client is None:
        raise HostFailedError(
            "jax.distributed has shut down, so hosts can no longer agree. Close streams before you "
            "shut it down."
        )
    try:
        return getattr(client, method)(*args)
    except jax.errors.JaxRuntimeError as error:
        if unless is not None and str(error).startswith(unless):
            return _REFUSED
        raise HostFailedError(f"lost the coordinator on host 0: {summarise(error)}") from error


def get(key: str) -> str | None:
    found = _call("key_value_try_get", key, unless="NOT_FOUND")
    return None if found is _REFUSED else str(found)


def wait(key: str, seconds: float) -> str | None:
    """Never poll with it: a call that times out stays on the coordinator until the key is set."""
    milliseconds = math.ceil(1e3 * seconds)
    found = _call("blocking_key_value_get", key, milliseconds, unless="DEADLINE_EXCEEDED")
    return None if found is _REFUSED else str(found)


def put(key: str, value: str) -> None:
    _call("key_value_set", key, value, True)


def put_first(key: str, value: str) -> str:
    """Returns `value`, or the one that another host wrote first."""
    if _call("key_value_set", key, value, unless="ALREADY_EXISTS") is not _REFUSED:
        return value
    return get(key) or value


def add(key: str, amount: int = 1) -> int:
    return int(_call("key_value_increment", key, amount))


def by_host(folder: str) -> dict[int, str]:
    return {int(key.rpartition("/")[2]): value for key, value in _call("key_value_dir_get", folder)}


def delete(folder: str) -> None:
    _call("key_value_delete", folder)
