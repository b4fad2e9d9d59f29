"""One host's part in agreeing on steps: it sends reports, and follows the verdicts.

`Member` joins the two halves of the protocol: `Rounds`, which carries text between hosts, and
`judge`, which has the rules. A stream calls `offer` with the steps that it has ready. If no verdict
comes at once, it calls `poll` until one does, or `give_up` at its timeout. It ends with `leave`.
"""

from collections.abc import Sequence
from typing import Any

from hostglobal.stream.agreement import messages, roster
from hostglobal.stream.agreement.reports import DELIVER, Detail, Ending, Report, StepReport, Verdict
from hostglobal.stream.agreement.rounds import Rounds
from hostglobal.stream.agreement.verdict import Remainder, judge


class Member:
    """One host in one run of a stream.

    Args:
      rounds: None if the host is alone. It then judges its own reports, by the same rules.
      host: This host.
      step: The run's first step.
      settings: What all hosts must have alike, by the names that an error would use.
      remainder: How short steps are dropped or padded. None if they are errors.
      skip_bad: How many bad examples one step may lose.

    Attributes:
      step: The first step that is not agreed.
      latest: The verdict of the last round.
    """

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
        self._settings: dict[str, Any] | None = settings
        self._remainder = remainder
        self._skip_bad = skip_bad
        self.host = host
        self.step = step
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
        if self._rounds is None:
            return 0.0
        return self._rounds.patience + self._rounds.least_pause

    def pause(self, wanted: float) -> float:
        """How long to wait between polls, so that all hosts together do not poll too often."""
        if self._rounds is None:
            return wanted
        return max(wanted, self._rounds.least_pause)

    def offer(self, steps: Sequence[StepReport], detail: Detail | None = None) -> Verdict | None:
        """Reports the steps that are ready. Returns the verdict, if it comes soon."""
        report = Report(tuple(steps), self._settings, detail)
        if self._rounds is None:
            verdict = judge({self.host: report}, self.step, self._remainder, self._skip_bad)
            return self._follow(verdict)
        verdict_text = self._rounds.arrive(report.encode(), self._decide)
        return self._follow_text(verdict_text)

    def poll(self) -> Verdict | None:
        """The round's verdict, if there is one yet."""
        if self._rounds is None:
            return None
        return self._follow_text(self._rounds.poll())

    def late(self) -> list[int]:
        """The hosts that the round is waiting for."""
        if self._rounds is None:
            return [self.host]
        return self._rounds.late()

    def give_up(self, waited: float) -> Verdict | None:
        """Ends the stream on every host, unless the round has been settled meanwhile."""
        verdict = Verdict(ending=messages.timed_out(self.step, self.late(), waited))
        if self._rounds is None:
            return verdict
        standing_text = self._rounds.conclude(_text_of(verdict))
        return self._follow_text(standing_text)

    def leave(self, why: Ending | None = None) -> None:
        """Tells peers that this host agrees to no more steps. It never waits for them."""
        if self._rounds is None:
            return

        # If this host has arrived, the last of its peers may settle the round first. The ending
        # then goes into the next round, which cannot deliver anything without this host.
        while self.latest.ending is None:
            ending = why or messages.closed(self.step, self.host)
            standing_text = self._rounds.conclude(_text_of(Verdict(ending=ending)))
            self._follow_text(standing_text)
        self._rounds.leave()

    def with_machines(self, message: str) -> str:
        """`message`, and then the machines of the hosts that it speaks of."""
        if self._rounds is None:
            return message
        return roster.name_machines(message)

    def _decide(self, report_texts: dict[int, str] | None) -> str:
        """Judges the round for all hosts. It runs on the last one to arrive."""
        if report_texts is None:
            # The same reports give the same verdict. Only an ending mentions the step's number,
            # and no round follows an ending.
            verdict = self.latest
        else:
            # Among a thousand hosts there are usually only a few distinct reports.
            decoded = {text: Report.decode(text) for text in set(report_texts.values())}
            reports = {host: decoded[report_texts[host]] for host in sorted(report_texts)}
            verdict = judge(reports, self.step, self._remainder, self._skip_bad)
        return _text_of(verdict._replace(last_host=self.host))

    def _follow_text(self, verdict_text: str | None) -> Verdict | None:
        if verdict_text is None:
            return None
        return self._follow(Verdict.decode(verdict_text))

    def _follow(self, verdict: Verdict) -> Verdict:
        self.latest = verdict
        self.step += verdict.actions.count(DELIVER)
        self._settings = None  # the first round has compared them
        return verdict


def _text_of(verdict: Verdict) -> str:
    """A verdict as it is written to the store."""
    # The writer adds the machines' names to an ending, which spares every reader those calls.
    ending = verdict.ending
    if ending is not None and ending.message:
        ending = ending._replace(message=roster.name_machines(ending.message))
        verdict = verdict._replace(ending=ending)
    return verdict.encode()
