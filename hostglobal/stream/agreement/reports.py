"""What hosts tell each other, as plain data: a report from each, and a verdict for all."""

import itertools
import json
from typing import Any, Literal, NamedTuple


class Opening(NamedTuple):
    """Digests of one host's opening steps, which show whether the data was sharded."""

    share: str  # of which blocks the host supplies
    batches: str  # of all its leaves together, or "" if that would prove nothing
    leaves: tuple[tuple[str, str], ...]  # the name and digest of each that tells examples apart


class StepReport(NamedTuple):
    """What one host has for one step."""

    # "short" is only for drop and pad; "unfit" is a batch that could not be planned.
    kind: Literal["batch", "short", "dry", "unfit", "failed"]
    signature: str = ""  # its digest; on a dry host, that of the padding that it can make
    rows: int = 0  # of a short batch
    common: tuple[tuple[str, int, str], ...] = ()  # leaf, region and digest, for replicas
    opening: Opening | None = None
    error: str = ""
    lengths: tuple[int, ...] = ()  # that this host's rows need, for each `Pad`
    lost: tuple[tuple[int, int, str], ...] = ()  # a row, how many hosts read it, and its fate


ON_HOST = "on the host"


class Detail(NamedTuple):
    """A host batch in full. It is sent only when a verdict asks for it."""

    tree: str
    leaves: dict[str, str]  # by name, the dtype and shape on that host
    layout: list[Any] | None  # None if the batch could not be planned
    loose: list[str] | None = None  # the leaves made of Python numbers, which can be widened
    blank: list[str] | None = None  # the padded leaves whose rows are all empty, and have no form

    def lifted(self) -> dict[str, Any]:
        """By name, the global dtype, shape and split of each leaf; None for one on the host."""
        return dict(zip(self.leaves, self.layout[1])) if self.layout else {}


class Report(NamedTuple):
    """One host's part in a round: the steps that it has ready, from the first not agreed."""

    steps: tuple[StepReport, ...]
    settings: dict[str, Any] | None = None  # in the first round
    detail: Detail | None = None  # of the first step

    def encode(self) -> str:
        runs = [(len(list(run)), step) for step, run in itertools.groupby(self.steps)]
        return json.dumps([runs, self.settings, self.detail], separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Report":
        runs, settings, detail = json.loads(text)
        steps: list[StepReport] = []
        for count, fields in runs:
            steps += [_step_report_from(fields)] * count
        return cls(tuple(steps), settings, detail and Detail(*detail))


def _step_report_from(fields: list[Any]) -> StepReport:
    """A step's report from JSON, with tuples in place of lists so that it can be hashed."""
    kind, signature, rows, common, opening, error, lengths, lost = fields
    if opening is not None:
        share, batches, leaves = opening
        opening = Opening(share, batches, tuple(map(tuple, leaves)))
    return StepReport(
        kind=kind,
        signature=signature,
        rows=rows,
        common=tuple(map(tuple, common)),
        opening=opening,
        error=error,
        lengths=tuple(lengths),
        lost=tuple(map(tuple, lost)),
    )


class Ending(NamedTuple):
    """Why there are no more steps."""

    kind: Literal["end", "mismatch", "failed", "closed", "timeout", "lost"]
    message: str = ""


DELIVER, SKIP = "d", "s"


class Verdict(NamedTuple):
    actions: str = ""  # DELIVER or SKIP for each step that the round settles
    ending: Ending | None = None  # what comes after them
    wants_detail: bool = False  # of the next step
    layout: list[Any] | None = None  # of the next step, for the hosts that must pad it
    dtypes: dict[str, str] | None = None  # for leaves of the next step, which hosts must widen
    last_host: int | None = None  # the last to arrive
    # For each action, if any step has them: the agreed lengths, and how many rows are lost.
    terms: list[tuple[list[int], int]] | None = None
    forms: dict[str, list[Any]] | None = None  # a dtype and a shape, for blank leaves of the next

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Verdict":
        actions, ending, *rest = json.loads(text)
        return cls(actions, ending and Ending(*ending), *rest)
