"""Meetings: each host does some work, and the last to finish decides something for all.

`Results` commits its files this way, and a loader compares changes. A meeting is one round (see
`rounds`), so it needs no device, and can be held on any thread. Its messages are JSON:

    a report     {"meeting": N, "value": ...}  or  {"meeting": N, "error": TEXT}
    a verdict    {"value": ...}                or  {"error": TEXT, "kind": CLASS}
"""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

import jax

from hostglobal.base import errors
from hostglobal.stream.agreement import roster
from hostglobal.stream.agreement.rounds import Rounds

# Seconds between polls for a verdict. The pause doubles from the first to the longest.
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.2

# The errors that keep their type on the way to other hosts, by a verdict's "kind". A message is all
# that it takes to make one.
_ERROR_TYPES: dict[str, type[errors.HostGlobalError]] = {
    error_type.__name__: error_type
    for error_type in (
        errors.BadRecordError,
        errors.ConfigError,
        errors.DtypeError,
        errors.HostFailedError,
        errors.HostGlobalError,
        errors.HostMismatchError,
        errors.HostTimeoutError,
        errors.PartitionError,
        errors.SourceError,
        errors.StateError,
    )
}


class Meetings:
    """A series of meetings among the hosts of some `rounds`; or with None, of this host alone.

    Every host must hold the same ones, in order, from one thread at a time.
    """

    def __init__(self, rounds: Rounds | None, name: str, timeout: float) -> None:
        self._rounds = rounds
        self._name = name
        self._timeout = timeout
        self._host = jax.process_index()
        self._meeting_count = 0

    def hold(self, work: Callable[[], Any], decide: Callable[[dict[int, Any]], Any]) -> Any:
        """Runs `work` on every host and `decide` on one, and returns the decision on all.

        `decide` gets the result of each host's `work`. Both must give values that JSON can hold.
        If either raises anywhere, this raises on every host.
        """
        if self._rounds is None:
            return decide({self._host: work()})

        # A host whose work fails still arrives, so that its peers hear why and do not time out.
        own_error = None
        try:
            report = {"value": work()}
        except Exception as error:
            own_error = error
            report = {"error": errors.summarise(error)}

        # Rounds do not read reports that are all as they were. But `decide` has effects, and must
        # run at every meeting, so the meeting's number makes each report a new one.
        self._meeting_count += 1
        report["meeting"] = self._meeting_count

        def judge(report_texts: dict[int, str] | None) -> str:
            assert report_texts is not None
            return self._judge(report_texts, decide)

        verdict_text = self._rounds.arrive(json.dumps(report), judge)
        if verdict_text is None:
            verdict_text = self._wait_for_verdict(self._rounds)

        if own_error is not None:
            raise own_error
        verdict = json.loads(verdict_text)
        if "error" in verdict:
            error_type = _ERROR_TYPES[verdict["kind"]]
            raise error_type(verdict["error"])
        return verdict["value"]

    def leave(self) -> None:
        """Tells any host that comes to a further meeting. It never waits for one."""
        if self._rounds is None:
            return
        message = f"host {self._host} has left {self._name}, by a break or an exception."
        with contextlib.suppress(errors.HostGlobalError):  # with no coordinator, nobody can be told
            self._rounds.conclude(_failure(errors.HostFailedError, message))
            self._rounds.leave()

    def _judge(self, report_texts: dict[int, str], decide: Callable[[dict[int, Any]], Any]) -> str:
        """The meeting's verdict. It runs on the last host to arrive."""
        reports = {host: json.loads(report_texts[host]) for host in sorted(report_texts)}
        failures = {host: report["error"] for host, report in reports.items() if "error" in report}
        if failures:
            message = f"{self._name} failed on other hosts:\n{errors.host_table(failures)}"
            return _failure(errors.HostFailedError, roster.name_machines(message))

        # The other hosts are waiting, so an exception here must become a verdict too.
        values = {host: report["value"] for host, report in reports.items()}
        try:
            return json.dumps({"value": decide(values)})
        except Exception as error:
            if type(error) in _ERROR_TYPES.values():
                return _failure(type(error), error.args[0])
            return _failure(errors.SourceError, f"on host {self._host}, {errors.summarise(error)}")

    def _wait_for_verdict(self, rounds: Rounds) -> str:
        """Polls until there is a verdict. At the timeout, it writes one that names who is late."""
        deadline = time.monotonic() + self._timeout
        pause = _FIRST_PAUSE
        while True:
            verdict_text = rounds.poll()
            if verdict_text is not None:
                return verdict_text
            if time.monotonic() > deadline:
                break
            time.sleep(max(pause, rounds.least_pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

        message = (
            f"{self._name} waited {self._timeout:g} s for {errors.name_hosts(rounds.late())}. "
            "Look there for what is stuck, or raise the loader's timeout."
        )
        return rounds.conclude(_failure(errors.HostTimeoutError, roster.name_machines(message)))


def _failure(error_type: type[Exception], message: str) -> str:
    """The verdict that makes every host raise such an error."""
    return json.dumps({"error": message, "kind": error_type.__name__})
