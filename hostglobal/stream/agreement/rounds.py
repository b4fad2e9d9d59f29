"""Rounds of agreement over the coordinator's key-value store.

In each round, a host whose report has changed writes it, and every host increments a counter.
The last to arrive reads the reports and writes the verdict, on which the others wait. A host that
closes or times out writes a verdict too, and the first writer wins. Reports and verdicts are only
text here: `Member` and `Meetings` give them a meaning.

The keys of one run of a stream:

    reports/HOST            its latest report, which stands until it writes another
    present/HOST            the last round in which it had to wait long
    rounds/PAGE/N/count     arrivals in round N, and how many of them changed their report
    rounds/PAGE/N/verdict
    rounds/PAGE/N/late/T    the hosts that were missing at about the time T
    left                    how many hosts are done; the last deletes everything

One coordinator serves all hosts, so calls are few. A healthy round costs a waiting host two: one to
be counted, and one for the verdict. A changed report costs a third.
"""

import time
from collections.abc import Callable, Sequence

from hostglobal.base.errors import ConfigError, HostFailedError
from hostglobal.stream.agreement import roster, store

# Makes a verdict from each host's report, or from None if all are the same as in the last round.
Decide = Callable[[dict[int, str] | None], str]

# Two counts share the store's 32-bit counter, so that one call adds to both. Every host adds 1 for
# its arrival, and this much more if its report has changed.
_ONE_CHANGE = 1 << 15
_MOST_HOSTS = _ONE_CHANGE - 1

_PATIENCE_PER_HOST = 0.003  # seconds
_LEAST_PATIENCE = 0.5
_MOST_PATIENCE = 10.0
_MOST_POLLS_PER_SECOND = 2000  # by all hosts together
_ROUNDS_PER_PAGE = 32  # old rounds are deleted a page at a time, which takes one call
_RESTART_CHECK_SECONDS = 0.5  # between looks for a restarted host, in a long wait
_ROLL_CALL_SECONDS = 2  # for which a list of the late hosts is reused


def check_usable(host_count: int) -> None:
    """Raises unless so many hosts can hold rounds."""
    advice = 'To go on without any checks between hosts, pass check="none".'
    store.require("compare their batches", advice)
    if host_count > _MOST_HOSTS:
        raise ConfigError(
            f"at most {_MOST_HOSTS} hosts can agree, but there are {host_count}. {advice}"
        )


class Rounds:
    """One host's side of the rounds. Use it from one thread at a time.

    Call `arrive` once in each round. If that gives no verdict, call `poll` until one comes, or give
    up with `conclude`. Whichever call returns the verdict also moves on to the next round.

    Args:
      folder_in: Gives the folder of the keys, in a generation of the job (see `roster`).
      generation: The last one that this host knows of.
      host: This host.
      hosts: All that take part.
      timeout: Seconds after which the caller will give up on a round.

    Attributes:
      arrived: Whether this host is counted in the present round, and awaits its verdict.
      patience: Seconds for which `arrive` waits.
      least_pause: Seconds that the caller must leave between polls.
    """

    def __init__(
        self,
        folder_in: Callable[[int], str],
        generation: int,
        host: int,
        hosts: Sequence[int],
        timeout: float,
    ) -> None:
        self._folder_in = folder_in
        self._generation = generation
        self._folder = folder_in(generation)
        self._restarts_checked_at = 0.0  # 0 until the first check
        self._host = host
        self._hosts = hosts
        self._round = 0
        self._standing_report: str | None = None
        self.arrived = False

        # Patience must outlast a healthy round, whose time grows with the hosts. Otherwise they
        # would all begin to poll just when the coordinator is busiest. Both times are well under
        # the timeout, so that a waiting host has said that it is present before anyone gives up.
        healthy_round = max(_LEAST_PATIENCE, len(hosts) * _PATIENCE_PER_HOST)
        self.patience = min(healthy_round, _MOST_PATIENCE, timeout / 4)
        self.least_pause = min(len(hosts) / _MOST_POLLS_PER_SECOND, timeout / 4)

    def arrive(self, report: str, decide: Decide) -> str | None:
        """Takes part in the round. Returns its verdict, or None if it needs more than patience.

        Only the last host to arrive calls `decide`.
        """
        # A process that has replaced a dead one would otherwise replay that one's rounds.
        if self._round == 0:
            self.follow_restarts()
        elif self._round == 1:  # by now, every host of the mesh has signed in
            store.find_coordinator()

        # The report goes in before the count, so whoever counts the last arrival finds them all.
        # Nobody can still need the report that it replaces, since that round has its verdict.
        increment = 1
        if report != self._standing_report:
            store.put(f"{self._folder}/reports/{self._host}", report)
            self._standing_report = report
            increment += _ONE_CHANGE
        count = store.add(self._round_key("count"), increment)
        self.arrived = True

        # The addition is atomic, so exactly one host sees the full count.
        arrivals = count % _ONE_CHANGE
        if arrivals == len(self._hosts):
            page, round_in_page = divmod(self._round, _ROUNDS_PER_PAGE)
            has_changes = count > _ONE_CHANGE
            reports = store.by_host(f"{self._folder}/reports") if has_changes else None
            standing_verdict = self.conclude(decide(reports))

            # Every host has arrived in this page, and so has read all verdicts of the one before.
            if page > 0 and round_in_page == 0:
                store.delete(f"{self._folder}/rounds/{page - 1}")
            return standing_verdict

        # A host that is late for a round that the others gave up on finds their verdict at once.
        verdict = store.wait(self._round_key("verdict"), self.patience)
        if verdict is None:
            # The counter does not say who has arrived. Saying so only now keeps that call out of
            # healthy rounds, and a stuck or dead host is the one that never says it.
            store.put(f"{self._folder}/present/{self._host}", str(self._round))
            return None
        self._next_round()
        return verdict

    def poll(self) -> str | None:
        """The round's verdict, if there is one yet. A restart may clear `arrived`.

        A host that has not arrived may poll too, to hear of an ending while its loader is stuck.
        """
        # As in `arrive`, the first read must not be from the keys of an earlier generation.
        if not self._restarts_checked_at:
            self.follow_restarts()

        verdict = store.get(self._round_key("verdict"))
        if verdict is not None:
            self._next_round()
            return verdict

        # The missing host may have restarted, and then it will never come to these keys.
        since_check = time.monotonic() - self._restarts_checked_at
        if since_check > _RESTART_CHECK_SECONDS + self.least_pause:
            self.follow_restarts()
        return None

    def conclude(self, verdict: str) -> str:
        """Writes the round's verdict. Returns it, or the one that another host wrote first.

        One host may time out just as the last one arrives. Both then write, and both follow the
        verdict that stands, so that no host delivers a step which another has refused.
        """
        standing_verdict = store.put_first(self._round_key("verdict"), verdict)
        self._next_round()
        return standing_verdict

    def follow_restarts(self) -> None:
        """Moves to the job's present generation, if a host has restarted.

        Raises:
          HostFailedError: A round has been settled already, of which that host knows nothing.
        """
        self._restarts_checked_at = time.monotonic()
        generation = roster.generation()
        if generation == self._generation:
            return

        if self._round > 0:
            message = (
                f"host {roster.restarted_host(generation)} has restarted, and knows nothing of "
                "this stream's steps. On every host, restore it from a checkpoint or make it anew."
            )
            raise HostFailedError(roster.name_machines(message))

        # The new folder has neither this host's report nor its arrival, so it must arrive again.
        self._folder = self._folder_in(generation)
        self._generation = generation
        self._standing_report = None
        self.arrived = False

    def late(self) -> list[int]:
        """The hosts that are not waiting for this round's verdict."""
        # A roll call reads a key for every host, and all hosts want one at about the same time.
        # So the first to call it leaves the result for the others.
        period = int(time.time()) // _ROLL_CALL_SECONDS
        key = self._round_key(f"late/{period}")
        roll_call = store.get(key)
        if roll_call is not None:
            return [int(host) for host in roll_call.split()]

        round_waited_in = store.by_host(f"{self._folder}/present")
        late_hosts = [host for host in self._hosts if round_waited_in.get(host) != str(self._round)]
        store.put(key, " ".join(map(str, late_hosts)))
        return late_hosts

    def leave(self) -> None:
        """Says that this host will use the keys no more."""
        # Only the last to leave deletes them, since a late host has yet to read the last verdict.
        hosts_left = store.add(f"{self._folder}/left")
        if hosts_left == len(self._hosts):
            store.delete(self._folder)

    def _round_key(self, name: str) -> str:
        page = self._round // _ROUNDS_PER_PAGE
        return f"{self._folder}/rounds/{page}/{self._round}/{name}"

    def _next_round(self) -> None:
        self._round += 1
        self.arrived = False
