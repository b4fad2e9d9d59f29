"""How a host tells the others that it is late, but not stuck.

A host that waits for a wave to be built *beats* whenever that work gets on. A beat is a new value
under its own key, which belongs to no stream, since a host that builds for one stream is late for
all of them. Values are only compared with earlier ones, so hosts' clocks need not agree.

    hostglobal-heartbeats/HOST
"""

import contextlib
import time

import jax

from hostglobal.base import _jax
from hostglobal.base.errors import HostFailedError
from hostglobal.stream.agreement import store

_KEYS = "hostglobal-heartbeats"
_LEAST_SECONDS_BETWEEN = 0.2
_MOST_BEATS_PER_SECOND = 500  # by all hosts together

_last_beat_at = 0.0
_last_sent_at = 0.0


def beat() -> None:
    """Says that this host waits for work that is getting on. It may be called very often."""
    global _last_beat_at, _last_sent_at
    now = time.monotonic()
    _last_beat_at = now
    if _jax.coordinator_client() is None:
        return

    pause = max(_LEAST_SECONDS_BETWEEN, jax.process_count() / _MOST_BEATS_PER_SECOND)
    if now - _last_sent_at > pause:
        _last_sent_at = now
        with contextlib.suppress(HostFailedError):  # the stream itself reports a lost coordinator
            store.put(f"{_KEYS}/{jax.process_index()}", str(time.time_ns()))


def own_last_beat() -> float:
    """When this host last beat, by `time.monotonic`."""
    return _last_beat_at


class Listener:
    """Notes when each host was last heard to beat."""

    def __init__(self) -> None:
        self._values: dict[int, str] = {}
        self._heard_at: dict[int, float] = {}

    def listen(self) -> bool:
        """Reads all hosts' keys. Returns whether any host has ever beaten."""
        values = store.by_host(_KEYS)
        now = time.monotonic()
        for host, value in values.items():
            if value != self._values.get(host):
                self._heard_at[host] = now
        self._values = values
        return bool(values)

    def all_heard_since(self, hosts: list[int]) -> float:
        """The latest time since which every one of these hosts has been heard, or 0."""
        return min((self._heard_at.get(host, 0.0) for host in hosts), default=0.0)
