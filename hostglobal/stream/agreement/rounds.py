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

import time
from collections.abc import Callable, Sequence

from hostglobal.base.errors import ConfigError, HostFailedError
from hostglobal.stream.agreement import roster, store

Decide = Callable[[dict[int, str] | None], str]

_CHANGED = 1 << 15  # two counts share the store's 32-bit counter
_PATIENCE_A_HOST = 0.003
_MOST_POLLS_A_SECOND = 2000  # by all hosts together
_ROUNDS_A_PAGE = 32  # old rounds are deleted a page at a time
_RESTARTS_EVERY = 0.5  # seconds between looks for a restarted host, in a long wait


def check_usable(hosts: int) -> None:
    advice = 'To go on without any checks between hosts, pass check="none".'
    store.require("compare their batches", advice)
    if hosts >= _CHANGED:
        raise ConfigError(
            f"at most {_CHANGED - 1} hosts can agree, but there are {hosts}. {advice}"
        )


class Rounds:
    """One host's side of the rounds. Use it from one thread at a time.

    `keys` says where they lie in each generation of the job; `generation` is the last known.
    """

    def __init__(
        self,
        keys: Callable[[int], str],
        generation: int,
        host: int,
        hosts: Sequence[int],
        timeout: float,
    ) -> None:
        self._keys = keys
        self._generation = generation
        self._prefix = keys(generation)
        self._looked_at = 0.0
        self._host = host
        self._hosts = hosts
        # How long one call waits for peers: longer than a healthy round, whose time grows with
        # the hosts, or their polling would swamp the coordinator just when it is busy.
        self.patience = min(max(0.5, len(hosts) * _PATIENCE_A_HOST), 10.0, timeout / 4)
        self.least_pause = min(len(hosts) / _MOST_POLLS_A_SECOND, timeout / 4)
        self._round = 0
        self._report: str | None = None
        self.arrived = False

    def arrive(self, report: str, decide: Decide) -> str | None:
        """Takes part in the round. Returns its verdict, or None if it needs more than patience.

        The last host to arrive calls `decide` with all reports, or with None if none has changed.
        """
        if not self._round:
            self.follow_restarts()
        changed = report != self._report
        if changed:
            store.put(f"{self._prefix}/reports/{self._host}", report)
            self._report = report
        count = store.add(self._key("count"), 1 + changed * _CHANGED)
        self.arrived = True
        if count % _CHANGED == len(self._hosts):
            page, place = divmod(self._round, _ROUNDS_A_PAGE)
            reports = store.by_host(f"{self._prefix}/reports") if count > _CHANGED else None
            verdict = self.conclude(decide(reports))
            if page and not place:  # everyone has arrived here, and so has left the page before
                store.delete(f"{self._prefix}/rounds/{page - 1}")
            return verdict
        found = store.wait(self._key("verdict"), self.patience)
        if found is None:
            store.put(f"{self._prefix}/present/{self._host}", str(self._round))
        return self._finish(found)

    def poll(self) -> str | None:
        """The round's verdict, if there is one yet. A restart may clear `arrived`."""
        if not self._looked_at:
            self.follow_restarts()
        found = store.get(self._key("verdict"))
        if (
            found is None
            and time.monotonic() - self._looked_at > _RESTARTS_EVERY + self.least_pause
        ):
            self.follow_restarts()
        return self._finish(found)

    def follow_restarts(self) -> None:
        """If a host has started again, a run that has not begun joins it; any other is over."""
        self._looked_at = time.monotonic()
        if (generation := roster.generation()) == self._generation:
            return
        if self._round:
            raise HostFailedError(
                roster.name_machines(
                    f"host {roster.restarted(generation)} has restarted, and knows nothing of this "
                    "stream's steps. On every host, restore it from a checkpoint or make it anew."
                )
            )
        self._generation, self._prefix = generation, self._keys(generation)
        self._report, self.arrived = None, False

    def conclude(self, verdict: str) -> str:
        """Writes the round's verdict. Returns it, or the one that another host wrote first."""
        standing = store.put_first(self._key("verdict"), verdict)
        self._finish(standing)
        return standing

    def late(self) -> list[int]:
        """The hosts that have not arrived in this round."""
        # Kept for a while, so that a thousand hosts do not all call the roll.
        key = self._key(f"late/{int(time.time()) // 2}")
        if (text := store.get(key)) is None:
            waits = store.by_host(f"{self._prefix}/present")
            text = " ".join(
                str(host) for host in self._hosts if waits.get(host) != str(self._round)
            )
            store.put(key, text)
        return [int(host) for host in text.split()]

    def leave(self) -> None:
        if store.add(f"{self._prefix}/left") == len(self._hosts):
            store.delete(self._prefix)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/rounds/{self._round // _ROUNDS_A_PAGE}/{self._round}/{name}"

    def _finish(self, verdict: str | None) -> str | None:
        if verdict is not None:
            self._round += 1
            self.arrived = False
        return verdict
