"""Turns one host's batches into steps: read, padded, lifted, and ready to be reported."""

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.profiler import TraceAnnotation

from hostglobal.arrays.plan import host_rows
from hostglobal.base.errors import DtypeError, PartitionError, array_type, summarise
from hostglobal.base.trees import OnHost
from hostglobal.stream.agreement.contents import Contents
from hostglobal.stream.agreement.reports import ON_HOST, Detail, StepReport
from hostglobal.stream.agreement.signature import Signature, signature_of
from hostglobal.stream.feed import Feed, HostBatch
from hostglobal.stream.options import Options
from hostglobal.stream.padding import Padder
from hostglobal.stream.padding_rows import pad_rows, without_rows
from hostglobal.stream.remainder import Rows
from hostglobal.stream.stats import NO_COUNTS, Counts, Recorder


class Shapes(NamedTuple):
    signature: Signature
    rows: int  # of the global batch


@dataclasses.dataclass(eq=False)
class Step:
    report: StepReport
    cursor: Any = None
    element: Any = None  # what `next` returns
    signature: Signature | None = None
    rows: int = 0  # this host's, where they were counted
    error: BaseException | None = None
    number: int = 0  # counts this run's reads, dropped ones too, and so is the same on every host
    # Until it is agreed. Unless it is owned, its values may have changed, but not its shapes.
    batch: HostBatch | None = None
    size: int | None = None  # of a full global batch, if one was given
    compared: Signature | None = None  # as hosts compare it: with `Pad`, at the longest lengths
    padded: tuple[list[Any], list[Any]] | None = None  # with `Pad`: its leaves, and those lifted
    counts: Counts = NO_COUNTS

    def shapes(self) -> Shapes:
        assert self.signature is not None
        return Shapes(self.signature, self.signature.rows or self.size or 0)


def failed_step(error: BaseException) -> Step:
    if isinstance(error, StopIteration):  # raised from `next`, it would pass for the end
        cause, error = error, RuntimeError("a source or a transform raised StopIteration")
        error.__cause__ = cause
    return Step(StepReport("failed", error=summarise(error)), error=error)


class StepMaker:
    """Makes the steps of one run. `read` is for the reading thread; the rest, for the agreeing."""

    def __init__(
        self,
        rows: Rows,
        options: Options,
        padder: Padder | None,
        recorder: Recorder,
        knows_rows: bool,
        failure: Exception | None,
        *,
        has_lifted: bool,
    ) -> None:
        self.has_lifted = has_lifted  # whether the stream has, in this run or an earlier one
        self._lifter = lifter = rows.lifter
        self._failure = failure  # which stands in for the first step
        self._rows = rows
        self._options = options
        self._padder = padder
        self._recorder = recorder
        self._knows_rows = knows_rows
        # A feed that knows its rows cannot be unsharded, and its rows may repeat by right.
        finds_copies = not knows_rows and not options.allows_equal_leaves
        self.contents = Contents(options.check, lifter.grid, lifter.host, finds_copies=finds_copies)
        self._counts_rows = options.with_valid or options.remainder != "error"
        self._counts_rows |= options.batch_size is not None and bool(rows.shares.axes)
        self._number = -1
        self._batches_read = 0
        self._dry = False
        self._last: Signature | None = None  # of the last batch read
        self._layout: list[Any] | None = None  # of the peers' batches, once a verdict gives it

    def read(self, feed: Feed, cursor: Any) -> Step:
        """The step after `cursor`. An exception becomes a failed step, to be raised in its turn."""
        if self._failure is not None:
            return failed_step(self._failure)
        self._number += 1
        try:
            start = time.perf_counter()
            with TraceAnnotation("hostglobal.read"):
                batch = None if self._dry else feed.fetch()
            fetched = time.perf_counter()
            self._recorder.read_seconds += fetched - start
            if batch is None:
                self._dry = True
                opening = self.contents.opening_at_end(self._batches_read)
                return Step(StepReport("dry", opening=opening), cursor)
            self._batches_read += 1
            if batch.seconds is not None:
                self._recorder.add_stages(batch.seconds)
            with TraceAnnotation("hostglobal.lift"):
                step = self._lift(batch, self._number)
            self._last = step.compared or self._last
            self._recorder.lift_seconds += time.perf_counter() - fetched
            return step
        except Exception as error:
            return failed_step(error)

    def is_last(self, step: Step) -> bool:
        """Whether the stream must end at this step. A dry host pads until its peers are dry."""
        kind = step.report.kind
        return kind in ("failed", "unfit") or (kind == "dry" and self._options.remainder != "pad")

    def _lift(self, batch: HostBatch, number: int | None) -> Step:
        """Pads and lifts a batch, and makes its report.

        With no `number`, the batch is only padding, and its contents are not compared.
        """
        leaves = batch.leaves
        treedef = batch.treedef
        options = self._options
        padder = self._padder
        lost = batch.lost or {}
        step = Step(StepReport("short"), batch.cursor, number=number or 0, batch=batch)
        rows = self._rows.sized(batch.size)
        step.size = rows.batch_size
        try:
            with self._lifter.naming_host():
                if batch.real_rows is not None:
                    step.rows = rows.own_among(batch.real_rows, lost)
                    short = batch.real_rows != rows.batch_size
                elif self._counts_rows:
                    step.rows = rows.count(leaves, treedef)
                    short = rows.is_short(step.rows, allowed=options.remainder != "error")
                else:
                    short = False
                if short and options.remainder == "drop":
                    step.report = StepReport("short", rows=step.rows)
                    return step
                if short or lost:
                    fills = padder.fills(treedef) if padder else {}
                    leaves = pad_rows(leaves, rows.masks(leaves, treedef, lost), fills)
                plan = compared = self._lifter.plan(leaves, treedef)
                if padder is not None:
                    longest = padder.longest_with(batch.length)
                    shapes = padder.resized(leaves, treedef, longest, only_shapes=True)
                    compared = self._lifter.plan(shapes, treedef)
        except (PartitionError, DtypeError) as error:
            step.report = StepReport("unfit", error=summarise(error))
            step.error = error
            return step

        with self._lifter.naming_host():
            # Only the first batch is judged, so that no chance batch can end a long run.
            if not self.has_lifted and number is not None:
                plan.check_whole_numbers(leaves)
                self.has_lifted = True
            lifted = plan.lift(leaves, copy=not batch.owned)
        step.element = treedef.unflatten(lifted)
        if options.with_valid:
            step.element = step.element, rows.valid(step.rows, lost)
        step.signature = step.compared = signature_of(plan, treedef)
        if len(plan.lifted) < len(leaves):
            self._note_host_rows(step, batch, short)
        lengths: tuple[int, ...] = ()
        if padder is not None:
            step.padded = (leaves, lifted)
            step.compared = signature_of(compared, treedef)
            lengths = padder.lengths_of(leaves, treedef)
            if number is not None and self.contents.is_due(number):
                leaves = padder.resized(leaves, treedef, longest)
        losses = tuple((row, *fate) for row, fate in lost.items())
        step.report = StepReport("batch", step.compared.digest, lengths=lengths, lost=losses)
        if number is not None and self.contents.is_due(number):
            real_rows = step.rows if short else None
            common, opening = self.contents.digest(number, compared, leaves, real_rows)
            step.report = step.report._replace(common=common, opening=opening)
        if short and batch.real_rows is None:
            step.report = step.report._replace(kind="short", rows=step.rows)
        return step

    def _note_host_rows(self, step: Step, batch: HostBatch, short: bool) -> None:
        """Leaves word for `own_rows` of which rows the "host" leaves have."""
        lifted, size = tuple(self._rows.by_partition.values()), step.size or step.shapes().rows
        rows = host_rows.in_full_batch(lifted, self._lifter.grid, self._lifter.host, size)
        if short:
            rows = rows[: step.rows] if batch.real_rows is None else rows[rows < batch.real_rows]
        if batch.lost:
            rows = np.setdiff1d(rows, list(batch.lost))
        valid = step.element[1:] if self._options.with_valid else ()
        host_rows.remember([*(x for x in batch.leaves if type(x) is OnHost), *valid], size, rows)

    def settle(self, step: Step, lengths: list[int], lost: int) -> None:
        """Widens an agreed step's padded leaves. Their values have been lifted once, and so fit."""
        step.counts = Counts(0, 0, lost)
        if self._padder is None or step.padded is None or step.batch is None:
            return
        (own, lifted), treedef, ragged = step.padded, step.batch.treedef, step.batch.ragged
        leaves = self._padder.resized(own, treedef, tuple(lengths))
        places = self._padder.fills(treedef)
        cells = sum(math.prod(leaves[place].shape[:2]) for place in places)
        step.counts = Counts(cells, ragged.values if ragged else 0, lost)
        if tuple(lengths) == step.report.lengths:
            return
        plan = self._lifter.plan(leaves, treedef)
        for place in places:
            if leaves[place] is not own[place] and (staged := plan.leaves[place]) is not None:
                lifted[place] = staged.lift(leaves[place], False)
        element, step.signature = treedef.unflatten(lifted), signature_of(plan, treedef)
        step.element = (element, step.element[1]) if self._options.with_valid else element

    def detail(self, step: Step) -> Detail | None:
        """A step's host batch in words."""
        if step.batch is None or step.report.kind == "dry":
            return None
        leaves = {
            path: ON_HOST if type(x) is OnHost else array_type(x.dtype, x.shape)
            for path, x in self._named(step.batch)
        }
        layout, ragged = step.compared.layout if step.compared else None, step.batch.ragged
        blank = sorted(ragged.blank) if ragged else None
        return Detail(
            str(step.batch.treedef), leaves, layout, sorted(step.batch.untyped_leaves), blank
        )

    def _named(self, batch: HostBatch) -> Iterator[tuple[str, Any]]:
        named = self._lifter.partitions(batch.leaves, batch.treedef)
        return ((path, leaf) for (path, _), leaf in zip(named, batch.leaves))

    def widen(self, step: Step, dtypes: Mapping[str, str]) -> Step:
        """Lifts a step again, with its Python numbers in the dtypes that its peers' call for."""
        batch = step.batch
        if batch is None or dtypes.keys().isdisjoint(batch.untyped_leaves):
            return step
        try:
            leaves = [
                leaf.astype(dtypes[path])
                if path in dtypes and path in batch.untyped_leaves
                else leaf
                for path, leaf in self._named(batch)
            ]
            return self._lift(dataclasses.replace(batch, leaves=leaves), step.number)
        except Exception as error:
            return failed_step(error)

    def reform(self, step: Step, forms: Mapping[str, list[Any]]) -> Step:
        """Lifts a step again, with its blank leaves in the dtypes and shapes of its peers'."""
        batch, padder = step.batch, self._padder
        if padder is None or batch is None or not batch.ragged or not batch.ragged.blank:
            return step
        try:
            leaves, fills = list(batch.leaves), padder.fills(batch.treedef)
            for place, (path, leaf) in enumerate(self._named(batch)):
                if path in forms and path in batch.ragged.blank:
                    dtype, shape = forms[path]
                    leaves[place] = np.full((*leaf.shape[:2], *shape[2:]), fills[place], dtype)
            ragged = batch.ragged._replace(blank=batch.ragged.blank - forms.keys())
            return self._lift(dataclasses.replace(batch, leaves=leaves, ragged=ragged), step.number)
        except Exception as error:
            return failed_step(error)

    def learn(self, layout: list[Any]) -> None:
        """Takes note of what the peers' batches look like."""
        self._layout = layout

    def fill(self, step: Step) -> Step:
        """Gives a dry step zeros in the shape of the peers' batches, as far as that is known."""
        if self._knows_rows:  # then all hosts are dry together
            return step
        try:
            if self._layout is not None:
                with self._lifter.naming_host():
                    self._last = Signature.from_layout(self._layout, self._lifter.mesh)
                self._layout = None
            if self._last is None or step.report.signature == self._last.digest:
                return step
            leaves = without_rows(self._last, self._lifter)
            if self._padder is not None:
                leaves = self._padder.resized(leaves, self._last.treedef, self._padder.shortest())
            filled = self._lift(HostBatch(leaves, self._last.treedef, step.cursor, True, 0), None)
            if filled.report.signature != self._last.digest:
                raise filled.error or PartitionError(
                    f"host {self._lifter.host} cannot make padding like the other hosts' batches. "
                    "Use the same partition and holds on every host."
                )
        except Exception as error:
            return failed_step(error)
        filled.report = step.report._replace(
            signature=self._last.digest, lengths=filled.report.lengths
        )
        return filled
