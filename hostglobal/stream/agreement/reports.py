"""What hosts tell each other, as plain data: a report from each, and a verdict for all.

A `Report` has a `StepReport` for each step that its host has ready. The `Verdict` says what to do
with the steps that all hosts have, and may stop at the next one with a request or an `Ending`.
Both travel as JSON lists, with their fields in the order in which they are declared here.
"""

import itertools
import json
from typing import Any, Literal, NamedTuple

from hostglobal.base.errors import array_type
from hostglobal.base.trees import OnHost


class Opening(NamedTuple):
    """Digests of one host's opening steps, which show whether the data was sharded."""

    share: str  # of which blocks the host supplies
    batches: str  # of all its leaves together, or "" if that would prove nothing
    leaves: tuple[tuple[str, str], ...]  # the name and digest of each that tells examples apart


class StepReport(NamedTuple):
    """What one host has for one step. It can be hashed, so that equal reports are judged once.

    Its kind is one of these:

        batch    a batch that is ready to deliver
        short    one with too few rows, where `remainder` is "drop" or "pad"
        dry      nothing, since the host has run out of batches
        unfit    a batch that cannot be lifted, for its shapes or dtypes
        failed   nothing, since reading raised
    """

    kind: Literal["batch", "short", "dry", "unfit", "failed"]
    # The digest of the batch's `Signature`. On a dry host, that of the padding that it can make.
    signature: str = ""
    # How many rows a short batch has.
    rows: int = 0
    # For each part of a leaf that other hosts supply too: the leaf, the part's number and a digest.
    replica_digests: tuple[tuple[str, int, str], ...] = ()
    opening: Opening | None = None
    # Why the step is unfit or failed.
    error: str = ""
    # For each `Pad`, the length that this host's rows need.
    lengths: tuple[int, ...] = ()
    # For each row that `skip_bad` left out: its number, how many hosts read it, and what was wrong.
    lost: tuple[tuple[int, int, str], ...] = ()
    # For each wave that begins in this step: its name, and what this host found it to be.
    waves: tuple[tuple[str, str], ...] = ()


class LeafType(NamedTuple):
    """One leaf of a host batch, as that host has it."""

    dtype: str | None  # None if the leaf stays on the host
    shape: tuple[int, ...]

    def __str__(self) -> str:
        if self.dtype is None:
            return "on the host"
        return array_type(self.dtype, self.shape)


ON_HOST = LeafType(dtype=None, shape=())


def leaf_type(leaf: Any) -> LeafType:
    if type(leaf) is OnHost:
        return ON_HOST
    return LeafType(str(leaf.dtype), tuple(leaf.shape))


class Detail(NamedTuple):
    """A host batch's structure in full. It is large, and so is sent only when a verdict asks."""

    tree: str
    leaves: dict[str, LeafType]  # by name
    # The batch's `Signature.layout`, or None if the batch is unfit.
    layout: list[Any] | None
    # The leaves that are made of Python numbers, and so can take a wider dtype.
    untyped_leaves: list[str] | None = None
    # The padded leaves whose rows are all empty, and so show no dtype or inner shape.
    blank: list[str] | None = None

    def lifted(self) -> dict[str, Any]:
        """By name, each leaf's global dtype, shape, split and memory; None for one on the host."""
        if not self.layout:
            return {}
        _, leaf_layouts = self.layout
        return dict(zip(self.leaves, leaf_layouts))


class Report(NamedTuple):
    """One host's part in a round: the steps that it has ready, from the first not agreed."""

    steps: tuple[StepReport, ...]
    settings: dict[str, Any] | None = None  # which all hosts must share; only in the first round
    detail: Detail | None = None  # of the first step

    def encode(self) -> str:
        # Most steps have the same report as the one before, so each run is sent once, with a count.
        runs = [(len(list(run)), step) for step, run in itertools.groupby(self.steps)]
        return json.dumps([runs, self.settings, self.detail], separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Report":
        runs, settings, detail = json.loads(text)
        steps: list[StepReport] = []
        for count, fields in runs:
            steps += [_step_report_from(fields)] * count
        if detail is not None:
            detail = _detail_from(detail)
        return cls(tuple(steps), settings, detail)


def _step_report_from(fields: list[Any]) -> StepReport:
    """A step's report from JSON, with tuples in place of lists so that it can be hashed."""
    kind, signature, rows, replica_digests, opening, error, lengths, lost, waves = fields
    if opening is not None:
        share, batches, leaves = opening
        opening = Opening(share, batches, tuple(map(tuple, leaves)))
    return StepReport(
        kind=kind,
        signature=signature,
        rows=rows,
        replica_digests=tuple(map(tuple, replica_digests)),
        opening=opening,
        error=error,
        lengths=tuple(lengths),
        lost=tuple(map(tuple, lost)),
        waves=tuple(map(tuple, waves)),
    )


def _detail_from(fields: list[Any]) -> Detail:
    tree, leaves, *other_fields = fields
    leaf_types = {path: LeafType(dtype, tuple(shape)) for path, (dtype, shape) in leaves.items()}
    return Detail(tree, leaf_types, *other_fields)


class Ending(NamedTuple):
    """Why there are no more steps. "end" is the normal one; each other kind becomes an error."""

    kind: Literal["end", "mismatch", "failed", "closed", "timeout", "lost"]
    message: str = ""


# What hosts do with a step that a verdict settles.
DELIVER = "d"
SKIP = "s"


class Verdict(NamedTuple):
    """The result of a round, which every host follows.

    `actions` settles some steps. At most one of `ending`, `wants_detail`, `layout`, `dtypes` and
    `forms` is set, and it is about the step after those. Unless it is the ending, hosts do as it
    says, and report on that step again.
    """

    # A letter for each step that the round settles: DELIVER or SKIP.
    actions: str = ""
    ending: Ending | None = None
    # Asks every host for its `Detail`.
    wants_detail: bool = False
    # The `Signature.layout` of the peers' batches, for dry hosts to make padding like them.
    layout: list[Any] | None = None
    # By name, the dtypes to which leaves of Python numbers must be widened.
    dtypes: dict[str, str] | None = None
    # The last host to arrive, for the stream's stats.
    last_host: int | None = None
    # For each action: the lengths to pad to, and how many rows are lost. None if no step has any.
    terms: list[tuple[list[int], int]] | None = None
    # By name, the dtype and the shape that blank leaves must take.
    forms: dict[str, list[Any]] | None = None

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Verdict":
        actions, ending, *other_fields = json.loads(text)
        if ending is not None:
            ending = Ending(*ending)
        return cls(actions, ending, *other_fields)
