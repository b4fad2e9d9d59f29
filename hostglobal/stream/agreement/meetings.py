"""Hosts each do some work, and the last to finish decides for all. It needs no device."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from hostglobal.base import errors
from hostglobal.stream.agreement import roster
from hostglobal.stream.agreement.channel import Channel

_LONGEST_PAUSE = 0.2


class Meetings:
    """Every host of the mesh must hold the same ones, in order, from one thread at a time."""

    def __init__(self, mesh: Mesh, name: str, timeout: float) -> None:
        self._rounds = Channel(mesh, name, "shapes").rounds(timeout)
        self._name, self._timeout, self._host, self._count = name, timeout, jax.process_index(), 0

    def hold(self, work: Callable[[], Any], decide: Callable[[dict[int, Any]], Any]) -> Any:
        """What `decide` makes of what `work` gave on each host. Both give JSON-able values.

        If either raises anywhere, this raises on every host.
        """
        if self._rounds is None:
            return decide({self._host: work()})
        failure, self._count = None, self._count + 1
        try:
            report = {"value": work()}
        except Exception as error:
            failure, report = error, {"error": errors.summarise(error)}
        text = json.dumps(report | {"meeting": self._count})
        found = self._rounds.arrive(text, lambda reports: self._verdict(reports or {}, decide))
        verdict = json.loads(found or self._wait())
        if failure is not None:
            raise failure
        if "error" in verdict:
            raise getattr(errors, verdict["kind"])(verdict["error"])
        return verdict["value"]

    def _verdict(self, texts: dict[int, str], decide: Callable[[dict[int, Any]], Any]) -> str:
        reports = {host: json.loads(text) for host, text in sorted(texts.items())}
        if failed := {host: each["error"] for host, each in reports.items() if "error" in each}:
            text = f"{self._name} failed on other hosts:\n{errors.host_table(failed)}"
            return _refusal(errors.HostFailedError(roster.name_machines(text)))
        try:
            return json.dumps({"value": decide({n: each["value"] for n, each in reports.items()})})
        except Exception as error:
            if not hasattr(errors, type(error).__name__):
                error = errors.SourceError(f"on host {self._host}, {errors.summarise(error)}")
            return _refusal(error)

    def _wait(self) -> str:
        rounds, start, pause = self._rounds, time.monotonic(), 0.005
        assert rounds is not None
        while (found := rounds.poll()) is None:
            if time.monotonic() - start > self._timeout:
                late = errors.name_hosts(rounds.late())
                text = (
                    f"{self._name} waited {self._timeout:g} s for {late}. Look there for what is "
                    "stuck, or raise the loader's timeout."
                )
                return rounds.conclude(
                    _refusal(errors.HostTimeoutError(roster.name_machines(text)))
                )
            time.sleep(max(pause := min(2 * pause, _LONGEST_PAUSE), rounds.least_pause))
        return found

    def leave(self) -> None:
        """Tells any host that comes to a further meeting. It never waits for one."""
        if (rounds := self._rounds) is not None:
            with contextlib.suppress(errors.HostGlobalError):
                text = f"host {self._host} has left {self._name}, by a break or an exception."
                rounds.conclude(_refusal(errors.HostFailedError(text)))
                rounds.leave()


def _refusal(error: Exception) -> str:
    return json.dumps({"error": error.args[0], "kind": type(error).__name__})
