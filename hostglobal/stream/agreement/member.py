"""One host's part in agreeing on steps: it sends reports, and follows the verdicts."""

from collections.abc import Sequence
from typing import Any

from hostglobal.stream.agreement import messages, roster
from hostglobal.stream.agreement.reports import DELIVER, Detail, Ending, Report, StepReport, Verdict
from hostglobal.stream.agreement.rounds import Rounds
from hostglobal.stream.agreement.verdict import Remainder, judge


class Member:
    """With no `rounds`, the host is alone and each verdict is on its own report."""

    def __init__(
        self,
        rounds: Rounds | None,
        host: int,
        *,
        step: int,
        settings: dict[str, Any],
        remainder: Remainder | None,
        skip_bad: int = 0,
    ) -> None:
        self._rounds = rounds
        self.host = host
        self._settings: dict[str, Any] | None = settings
        self._rules = remainder, skip_bad
        self.step = step  # the first that is not agreed
        self.latest = Verdict()

    @property
    def alone(self) -> bool:
        return self._rounds is None

    @property
    def arrived(self) -> bool:
        """Whether this host has reported, and awaits the verdict."""
        return self._rounds is not None and self._rounds.arrived

    @property
    def slack(self) -> float:
        """The longest that this host may go without looking at the clock."""
        return 0.0 if self._rounds is None else self._rounds.patience + self._rounds.least_pause

    def pause(self, wanted: float) -> float:
        """How long to wait between polls, so that all hosts together do not poll too often."""
        return wanted if self._rounds is None else max(wanted, self._rounds.least_pause)

    def offer(self, steps: Sequence[StepReport], detail: Detail | None = None) -> Verdict | None:
        """Reports the steps that are ready. Returns the verdict, if it comes soon."""
        report = Report(tuple(steps), self._settings, detail)
        if self._rounds is None:
            return self._follow(judge({self.host: report}, self.step, *self._rules))
        return self._read(self._rounds.arrive(report.encode(), self._decide))

    def poll(self) -> Verdict | None:
        return None if self._rounds is None else self._read(self._rounds.poll())

    def late(self) -> list[int]:
        return [self.host] if self._rounds is None else self._rounds.late()

    def give_up(self, waited: float) -> Verdict | None:
        """Ends the stream on every host, unless the round has been settled meanwhile."""
        verdict = Verdict(ending=messages.timed_out(self.step, self.late(), waited))
        if self._rounds is None:
            return verdict
        return self._read(self._rounds.conclude(_written(verdict)))

    def leave(self, why: Ending | None = None) -> None:
        """Tells peers that this host agrees to no more steps. It never waits for them."""
        if self._rounds is None:
            return
        while self.latest.ending is None:  # twice, if the round was settled just before
            verdict = Verdict(ending=why or messages.closed(self.step, self.host))
            self._read(self._rounds.conclude(_written(verdict)))
        self._rounds.leave()

    def with_machines(self, message: str) -> str:
        return message if self._rounds is None else roster.name_machines(message)

    def _decide(self, texts: dict[int, str] | None) -> str:
        if texts is None:  # the same reports as last round give the same verdict
            verdict = self.latest
        else:
            decoded = {text: Report.decode(text) for text in set(texts.values())}
            reports = {host: decoded[texts[host]] for host in sorted(texts)}
            verdict = judge(reports, self.step, *self._rules)
        return _written(verdict._replace(last_host=self.host))

    def _read(self, text: str | None) -> Verdict | None:
        return None if text is None else self._follow(Verdict.decode(text))

    def _follow(self, verdict: Verdict) -> Verdict:
        self.latest, self._settings = verdict, None
        self.step += verdict.actions.count(DELIVER)
        return verdict


def _written(verdict: Verdict) -> str:
    """Only the host that writes an ending looks its machines up."""
    if verdict.ending is not None and verdict.ending.message:
        message = roster.name_machines(verdict.ending.message)
        verdict = verdict._replace(ending=verdict.ending._replace(message=message))
    return verdict.encode()
