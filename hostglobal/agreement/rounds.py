"""Rounds of agreement over the coordinator's key-value store.

In each round, a host whose report has changed writes it, and every host increments a counter.
The last to arrive reads the reports and writes the verdict, on which the others wait. A host that
closes or times out writes a verdict too, and the first writer wins. The keys of one iterator:

    reports/HOST            its standing report
    present/HOST            the last round in which it had to wait long
    rounds/PAGE/N/count     arrivals, and how many of them changed their report
    rounds/PAGE/N/verdict
    rounds/PAGE/N/late/T    a roll call, for others to reuse
    left                    how many hosts are done; the last deletes everything
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from hostglobal import _jax
from hostglobal.errors import ConfigError, HostFailedError, summarise

_CHANGED = 1 << 15  # two counts share the store's 32-bit counter
_PATIENCE_A_HOST = 0.003
_MOST_POLLS_A_SECOND = 2000  # by all hosts together
_ROUNDS_A_PAGE = 32  # old rounds are deleted a page at a time
_REFUSED = object()


def check_usable(hosts: int) -> None:
    advice = 'To go on without any checks between hosts, pass check="none".'
    if _jax.coordinator_client() is None:
        raise ConfigError(
            f"hosts cannot compare their batches: the coordinator's key-value store is out of "
            f"reach on jax {jax.__version__}, or jax.distributed.initialize() was not called. "
            + advice
        )
    if hosts >= _CHANGED:
        raise ConfigError(
            f"at most {_CHANGED - 1} hosts can agree, but there are {hosts}. {advice}"
        )


def _call(method: str, *args: Any, unless: str | None = None) -> Any:
    """Calls the store. Gives `_REFUSED` if it answers with the status `unless`."""
    client = _jax.coordinator_client()  # looked up each time, since calls hang after a shutdown
    if client is None:
        raise HostFailedError("jax.distributed has shut down, so hosts can no longer agree.")
    try:
        return getattr(client, method)(*args)
    except jax.errors.JaxRuntimeError as error:
        if unless is not None and str(error).startswith(unless):
            return _REFUSED
        raise HostFailedError(f"lost the coordinator on host 0: {summarise(error)}") from error


class Rounds:
    """One host's side of the rounds. Use it from one thread at a time."""

    def __init__(self, prefix: str, host: int, hosts: Sequence[int], timeout: float) -> None:
        self._prefix = prefix
        self._host = host
        self._hosts = hosts
        # How long one call waits for peers: longer than a healthy round, whose time grows with
        # the hosts, or their polling would swamp the coordinator just when it is busy.
        self.patience = min(max(0.5, len(hosts) * _PATIENCE_A_HOST), 10.0, timeout / 4)
        self.least_pause = min(len(hosts) / _MOST_POLLS_A_SECOND, timeout / 4)
        self._round = 0
        self._report: str | None = None
        self.arrived = False

    def arrive(self, report: str, decide: Callable[[dict[int, str] | None], str]) -> str | None:
        """Takes part in the round. Returns its verdict, or None if it needs more than patience.

        The last host to arrive calls `decide` with all reports, or with None if none has changed.
        """
        changed = report != self._report
        if changed:
            _call("key_value_set", f"{self._prefix}/reports/{self._host}", report, True)
            self._report = report
        count = _call("key_value_increment", self._key("count"), 1 + changed * _CHANGED)
        self.arrived = True
        if count % _CHANGED == len(self._hosts):
            page, place = divmod(self._round, _ROUNDS_A_PAGE)
            verdict = self.conclude(decide(self._by_host("reports") if count > _CHANGED else None))
            if page and not place:  # everyone has arrived here, and so has left the page before
                _call("key_value_delete", f"{self._prefix}/rounds/{page - 1}")
            return verdict
        # Block only once: each get that times out stays on the coordinator until the key is set.
        milliseconds = math.ceil(1e3 * self.patience)
        found = _call(
            "blocking_key_value_get", self._key("verdict"), milliseconds, unless="DEADLINE_EXCEEDED"
        )
        if found is _REFUSED:
            _call("key_value_set", f"{self._prefix}/present/{self._host}", str(self._round), True)
            return None
        return self._finish(found)

    def poll(self) -> str | None:
        """The round's verdict, if there is one yet."""
        return self._finish(self._get("verdict"))

    def conclude(self, verdict: str) -> str:
        """Writes the round's verdict. Returns it, or the one that another host wrote first."""
        first = _call("key_value_set", self._key("verdict"), verdict, unless="ALREADY_EXISTS")
        standing = self._get("verdict") if first is _REFUSED else verdict
        self._finish(standing)
        assert standing is not None
        return standing

    def late(self) -> list[int]:
        """The hosts that have not arrived in this round."""
        name = f"late/{int(time.time()) // 2}"  # so that a thousand hosts do not all call the roll
        text = self._get(name)
        if text is None:
            present = {h for h, at in self._by_host("present").items() if int(at) == self._round}
            text = " ".join(str(host) for host in self._hosts if host not in present)
            _call("key_value_set", self._key(name), text, True)
        return [int(host) for host in text.split()]

    def leave(self) -> None:
        if _call("key_value_increment", f"{self._prefix}/left", 1) == len(self._hosts):
            _call("key_value_delete", self._prefix)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/rounds/{self._round // _ROUNDS_A_PAGE}/{self._round}/{name}"

    def _get(self, name: str) -> str | None:
        found = _call("key_value_try_get", self._key(name), unless="NOT_FOUND")
        return None if found is _REFUSED else str(found)

    def _by_host(self, folder: str) -> dict[int, str]:
        entries = _call("key_value_dir_get", f"{self._prefix}/{folder}")
        return {int(key.rpartition("/")[2]): value for key, value in entries}

    def _finish(self, verdict: str | None) -> str | None:
        if verdict is not None:
            self._round += 1
            self.arrived = False
        return verdict
