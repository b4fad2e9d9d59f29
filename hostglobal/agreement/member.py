"""One host's part in agreeing on steps: it sends reports, and follows the verdicts."""

from collections.abc import Sequence
from typing import Any

from hostglobal.agreement import messages
from hostglobal.agreement.reports import DELIVER, Detail, Report, StepReport, Verdict
from hostglobal.agreement.rounds import Rounds
from hostglobal.agreement.verdict import Remainder, judge
from hostglobal.errors import summarise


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
    ) -> None:
        self._rounds = rounds
        self._host = host
        self._settings: dict[str, Any] | None = settings
        self._remainder = remainder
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
        self._settings = None
        if self._rounds is None:
            return self._follow(judge({self._host: report}, self.step, self._remainder))
        return self._read(self._rounds.arrive(report.encode(), self._decide))

    def poll(self) -> Verdict | None:
        return None if self._rounds is None else self._read(self._rounds.poll())

    def late(self) -> list[int]:
        return [self._host] if self._rounds is None else self._rounds.late()

    def give_up(self, waited: float) -> Verdict | None:
        """Ends the stream on every host, unless the round has been settled meanwhile."""
        verdict = Verdict(ending=messages.timed_out(self.step, self.late(), waited))
        if self._rounds is None:
            return verdict
        return self._read(self._rounds.conclude(verdict.encode()))

    def leave(self, error: BaseException | None = None) -> None:
        """Tells peers that this host agrees to no more steps, and why. It never waits for them."""
        if self._rounds is None:
            return
        while self.latest.ending is None:  # twice, if the round was settled just before
            ending = messages.closed(self.step, self._host)
            if error is not None:
                ending = messages.failed(self.step, {self._host: summarise(error)})
            self._read(self._rounds.conclude(Verdict(ending=ending).encode()))
        self._rounds.leave()

    def _decide(self, texts: dict[int, str] | None) -> str:
        if texts is None:  # the same reports as last round give the same verdict
            verdict = self.latest
        else:
            decoded = {text: Report.decode(text) for text in set(texts.values())}
            reports = {host: decoded[texts[host]] for host in sorted(texts)}
            verdict = judge(reports, self.step, self._remainder)
        return verdict._replace(last_host=self._host).encode()

    def _read(self, text: str | None) -> Verdict | None:
        return None if text is None else self._follow(Verdict.decode(text))

    def _follow(self, verdict: Verdict) -> Verdict:
        self.latest = verdict
        self.step += verdict.actions.count(DELIVER)
        return verdict
