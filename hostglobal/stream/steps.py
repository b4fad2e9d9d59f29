"""Turns one host's batches into steps: read, padded, lifted, and ready to be reported.

A host lifts its batch at once, without waiting to hear from its peers, because they nearly always
have the same shapes. The step keeps the host batch until it is agreed, for the few verdicts that
ask for it to be lifted again: wider, in other dtypes, or as zeros on a host that is dry.

Nothing here talks to peers. An exception is put in a step as well, so that the consumer gets it
after the steps before it, and so that peers hear of it in the report.
"""

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.profiler import TraceAnnotation

from hostglobal.arrays.lifter import BatchPlan
from hostglobal.arrays.plan.rows import host_leaf_rows, note_host_rows
from hostglobal.base.errors import DtypeError, PartitionError, summarise
from hostglobal.base.trees import OnHost
from hostglobal.stream import padding_rows
from hostglobal.stream.agreement.contents import Contents
from hostglobal.stream.agreement.reports import Detail, LeafType, StepReport, leaf_type
from hostglobal.stream.agreement.signature import Signature, signature_of
from hostglobal.stream.feed import Feed, HostBatch
from hostglobal.stream.options import Options
from hostglobal.stream.padding import Padder
from hostglobal.stream.rows import Rows
from hostglobal.stream.stats import NO_COUNTS, Counts, Recorder

_NOT_YET_REPORTED = StepReport("short")  # what a step has while it is being made


class Shapes(NamedTuple):
    """What a stream remembers of a step once it is consumed."""

    signature: Signature
    rows: int  # of the global batch


class PaddedLeaves(NamedTuple):
    """The leaves of a step with a `Pad`, at the lengths that this host's own rows need."""

    on_host: list[Any]
    lifted: list[Any]


@dataclasses.dataclass(eq=False)
class Step:
    """One host's part of one global batch; or the end of its data, or its failure."""

    report: StepReport
    cursor: Any = None  # the feed's, just after it
    element: Any = None  # what `next` returns
    signature: Signature | None = None  # of the lifted batch
    compared: Signature | None = None  # as hosts compare it: with `Pad`, at the longest lengths
    error: BaseException | None = None
    number: int = 0  # counts this run's reads, dropped ones too, and so is the same on every host
    rows: int = 0  # this host's real ones, where they were counted
    size: int | None = None  # of a full global batch, if one was given
    is_stacked: bool = False  # whether it is lifted as micro-batches
    counts: Counts = NO_COUNTS

    # These are kept only until it is agreed. Unless the batch is owned, its values may have changed
    # since it was lifted, but not its shapes.
    batch: HostBatch | None = None
    padded: PaddedLeaves | None = None

    def shapes(self) -> Shapes:
        assert self.signature is not None
        # A batch with no lifted leaf has no rows in its signature, and a stack has others.
        rows = 0 if self.is_stacked else self.signature.rows
        return Shapes(self.signature, rows or self.size or 0)


def failed_step(error: BaseException) -> Step:
    """A step that tells peers of an exception, and raises it here in its turn."""
    if isinstance(error, StopIteration):  # raised from `next`, it would pass for the end
        cause = error
        error = RuntimeError("a source or a transform raised StopIteration")
        error.__cause__ = cause
    return Step(StepReport("failed", error=summarise(error)), error=error)


class StepMaker:
    """Makes the steps of one run.

    Args:
      knows_rows: As the feed has it.
      failure: An exception that stands in for the first step, if the run could not start.
      has_lifted: Whether an earlier run of the stream has lifted a batch.
    """

    def __init__(
        self,
        *,
        rows: Rows,
        options: Options,
        padder: Padder | None,
        recorder: Recorder,
        knows_rows: bool,
        failure: Exception | None,
        has_lifted: bool,
    ) -> None:
        self._rows = rows
        self._lifter = rows.lifter
        self._options = options
        self._padder = padder
        self._recorder = recorder
        self._knows_rows = knows_rows
        self._failure = failure
        self.has_lifted = has_lifted

        # A feed that knows its rows cannot be unsharded, and its rows may repeat by right.
        finds_copies = not knows_rows and not options.allows_equal_leaves
        self.contents = Contents(
            options.check, self._lifter.grid, self._lifter.host, finds_copies=finds_copies
        )

        # Counting needs leaves with one number of rows, so it is done only for these options.
        checks_batch_size = options.batch_size is not None and bool(rows.shares.axes)
        self._counts_rows = options.with_valid or options.remainder != "error" or checks_batch_size

        self._next_number = 0
        self._batches_read = 0
        self._is_dry = False

        # What a dry host's padding must look like: its own last batch, until a verdict gives the
        # layout of its peers'. The reader stops writing the first once it is dry, and only then
        # does the agreeing thread use it.
        self._padding_signature: Signature | None = None
        self._peers_layout: list[Any] | None = None

    # On the reading thread.

    def read(self, feed: Feed, cursor: Any) -> Step:
        """Makes the step after `cursor`. An exception becomes a failed step."""
        if self._failure is not None:
            return failed_step(self._failure)
        number = self._next_number
        self._next_number += 1
        try:
            started_at = time.perf_counter()
            with TraceAnnotation("hostglobal.read"):
                # An iterator that has ended is not asked again, since some would start over.
                batch = None if self._is_dry else feed.fetch()
            fetched_at = time.perf_counter()
            self._recorder.read_seconds += fetched_at - started_at

            if batch is None:
                self._is_dry = True
                opening = self.contents.opening_at_end(self._batches_read)
                return Step(StepReport("dry", opening=opening), cursor=cursor)
            self._batches_read += 1
            if batch.seconds is not None:
                self._recorder.add_stages(batch.seconds)
            if batch.wave_wait is not None and number > 0:  # a run's start is slow by right
                self._recorder.add_wave_wait(batch.wave_wait)

            with TraceAnnotation("hostglobal.lift"):
                step = self._make_step(batch, number)
            if step.compared is not None:
                self._padding_signature = step.compared
            self._recorder.lift_seconds += time.perf_counter() - fetched_at
            return step
        except Exception as error:
            return failed_step(error)

    def is_last(self, step: Step) -> bool:
        """Whether the stream must end at this step. A dry host pads until its peers are dry."""
        kind = step.report.kind
        if kind == "dry":
            return self._options.remainder != "pad"
        return kind in ("failed", "unfit")

    # On either thread.

    def _make_step(self, batch: HostBatch, number: int | None) -> Step:
        """Pads and lifts a batch, and writes its report.

        With no `number`, the batch is only padding, and its contents are not looked at.
        """
        leaves = batch.leaves
        treedef = batch.treedef
        lost = batch.absent_rows
        padder = self._padder
        rows = self._rows.sized(batch.size)
        step = Step(
            _NOT_YET_REPORTED,
            cursor=batch.cursor,
            number=number or 0,
            size=rows.batch_size,
            is_stacked=self._lifter.microbatches is not None,
            batch=batch,
        )

        # First the shapes. A batch that does not fit is "unfit" rather than "failed", since the
        # better error may be that hosts disagree, which only the verdict can tell.
        try:
            with self._lifter.naming_host():
                is_short = self._count_rows(step, batch, rows)
                if is_short and self._options.remainder == "drop":
                    step.report = StepReport("short", rows=step.rows)
                    return step
                if is_short or lost:
                    fills = {} if padder is None else padder.fills(treedef)
                    leaves = padding_rows.pad_rows(leaves, treedef, rows, lost=lost, fills=fills)
                plan = self._lifter.plan(leaves, treedef, batch.partly_read)
                compared_plan = plan
                if padder is not None:
                    # Each host pads to its own lengths, so shapes are compared at the longest.
                    longest = padder.longest(batch.length)
                    structs = padder.resized(leaves, treedef, longest, only_shapes=True)
                    compared_plan = self._lifter.plan(structs, treedef, batch.partly_read)
        except (PartitionError, DtypeError) as error:
            step.report = StepReport("unfit", error=summarise(error))
            step.error = error
            return step

        # Then the values.
        with self._lifter.naming_host():
            # Only the first batch is judged, so that no chance batch can end a long run.
            if not self.has_lifted and number is not None:
                plan.check_whole_numbers(leaves)
                self.has_lifted = True
            lifted = plan.lift(leaves, copy=not batch.owned)
        step.element = treedef.unflatten(lifted)
        if self._options.with_valid:
            step.element = (step.element, padding_rows.valid_mask(rows, step.rows, lost))

        step.signature = signature_of(plan, treedef)
        step.compared = step.signature
        if padder is not None:
            step.padded = PaddedLeaves(on_host=leaves, lifted=lifted)
            step.compared = signature_of(compared_plan, treedef)

        has_host_leaves = len(plan.lifted) < len(leaves)
        if has_host_leaves and not step.is_stacked:  # which `own_rows` refuses
            self._note_host_rows(step, batch, is_short)

        is_sampled = number is not None and self.contents.is_due(number)
        step.report = self._report(step, leaves, compared_plan, is_short, is_sampled)
        return step

    def _count_rows(self, step: Step, batch: HostBatch, rows: Rows) -> bool:
        """Sets `step.rows`, where that is needed. Returns whether the batch is short."""
        if batch.real_rows is not None:
            step.rows = rows.own_among(batch.real_rows, batch.absent_rows)
            return batch.real_rows != rows.batch_size
        if self._counts_rows:
            step.rows = rows.count(batch.leaves, batch.treedef)
            return rows.is_short(step.rows, allowed=self._options.remainder != "error")
        return False

    def _report(
        self,
        step: Step,
        leaves: list[Any],
        compared_plan: BatchPlan,
        is_short: bool,
        is_sampled: bool,
    ) -> StepReport:
        """What peers are told of a lifted step. `leaves` include any rows of padding."""
        batch = step.batch
        assert batch is not None and step.compared is not None
        padder = self._padder
        lengths = () if padder is None else padder.lengths_of(leaves, batch.treedef)
        report = StepReport(
            "batch", signature=step.compared.digest, lengths=lengths, waves=batch.waves
        )

        if batch.lost:
            lost = tuple((row, readers, fate) for row, (readers, fate) in batch.lost.items())
            report = report._replace(lost=lost)

        if is_sampled:
            if padder is not None:  # contents are compared at the same lengths as shapes are
                leaves = padder.resized(leaves, batch.treedef, padder.longest(batch.length))
            real_rows = step.rows if is_short else None
            replica_digests, opening = self.contents.digest(
                step.number, compared_plan, leaves, real_rows
            )
            report = report._replace(replica_digests=replica_digests, opening=opening)

        # Where the feed knows the rows, every host knows that the batch is short.
        if is_short and batch.real_rows is None:
            report = report._replace(kind="short", rows=step.rows)
        return report

    def _note_host_rows(self, step: Step, batch: HostBatch, is_short: bool) -> None:
        """Leaves word for `own_rows` of which rows of the global batch the "host" leaves have."""
        size = step.size or step.shapes().rows
        lifted_shares = tuple(self._rows.by_partition.values())
        indices = host_leaf_rows(lifted_shares, self._lifter.grid, self._lifter.host, size)
        if is_short and batch.real_rows is None:
            indices = indices[: step.rows]
        elif is_short:
            indices = indices[indices < batch.real_rows]
        if batch.absent_rows:
            indices = np.setdiff1d(indices, batch.absent_rows)

        # The user passes one of these to `own_rows`, which looks the indices up by it.
        handles = [leaf for leaf in batch.leaves if type(leaf) is OnHost]
        if self._options.with_valid:
            _, valid = step.element
            handles.append(valid)
        note_host_rows(handles, size, indices)

    # On the agreeing thread, as verdicts ask.

    def settle(self, step: Step, lengths: list[int], lost_rows: int) -> None:
        """Widens an agreed step's padded leaves to the agreed lengths, and counts its padding.

        It must not fail, since peers already have the step. The values have been lifted once, and
        so are known to fit their dtypes.
        """
        step.counts = Counts(cells=0, values=0, lost_rows=lost_rows)
        if self._padder is None or step.padded is None or step.batch is None:
            return
        treedef = step.batch.treedef
        agreed_lengths = tuple(lengths)
        leaves = self._padder.resized(step.padded.on_host, treedef, agreed_lengths)
        padded_indices = self._padder.fills(treedef).keys()

        cells = sum(math.prod(leaves[index].shape[:2]) for index in padded_indices)
        values = 0 if step.batch.ragged is None else step.batch.ragged.values
        step.counts = Counts(cells=cells, values=values, lost_rows=lost_rows)
        if agreed_lengths == step.report.lengths:
            return

        plan = self._lifter.plan(leaves, treedef, step.batch.partly_read)
        lifted = step.padded.lifted
        for index in padded_indices:
            was_widened = leaves[index] is not step.padded.on_host[index]
            leaf_plan = plan.leaves[index]
            if was_widened and leaf_plan is not None:
                lifted[index] = leaf_plan.lift(leaves[index], copy=False)

        step.signature = signature_of(plan, treedef)
        if self._options.with_valid:
            _, valid = step.element
            step.element = (treedef.unflatten(lifted), valid)
        else:
            step.element = treedef.unflatten(lifted)

    def detail(self, step: Step) -> Detail | None:
        """Describes a step's host batch in full, or returns None if it has none of its own."""
        batch = step.batch
        if batch is None or step.report.kind == "dry":
            return None

        # Peers may have read other parts of a leaf, or all of it, so its rows are described whole.
        leaf_types = {path: leaf_type(leaf) for path, leaf in self._leaves_by_path(batch)}
        for path, first_dim, sizes in batch.partly_read:
            dtype, shape = leaf_types[path]
            leaf_types[path] = LeafType(dtype, (*shape[:first_dim], *sizes))

        return Detail(
            tree=str(batch.treedef),
            leaves=leaf_types,
            layout=None if step.compared is None else step.compared.layout,
            untyped_leaves=sorted(batch.untyped_leaves),
            blank=None if batch.ragged is None else sorted(batch.ragged.blank),
        )

    def with_dtypes(self, step: Step, dtypes: Mapping[str, str]) -> Step:
        """Lifts a step again, with its untyped leaves in the dtypes that its peers' call for.

        One host's rows may have only Python ints, where another's have a float.
        """
        batch = step.batch
        if batch is None or dtypes.keys().isdisjoint(batch.untyped_leaves):
            return step
        try:
            leaves = list(batch.leaves)
            for index, (path, leaf) in enumerate(self._leaves_by_path(batch)):
                if path in dtypes and path in batch.untyped_leaves:
                    leaves[index] = leaf.astype(dtypes[path])
            return self._make_step(dataclasses.replace(batch, leaves=leaves), step.number)
        except Exception as error:
            return failed_step(error)

    def with_forms(self, step: Step, forms: Mapping[str, list[Any]]) -> Step:
        """Lifts a step again, with its blank leaves in the dtypes and shapes of its peers'.

        A leaf is blank if all its rows here are `[]`, so it holds nothing but padding.
        """
        batch = step.batch
        if self._padder is None or batch is None or batch.ragged is None or not batch.ragged.blank:
            return step
        try:
            leaves = list(batch.leaves)
            fills = self._padder.fills(batch.treedef)
            for index, (path, leaf) in enumerate(self._leaves_by_path(batch)):
                if path in forms and path in batch.ragged.blank:
                    dtype, peers_shape = forms[path]
                    shape = (*leaf.shape[:2], *peers_shape[2:])
                    leaves[index] = np.full(shape, fills[index], dtype)
            ragged = batch.ragged._replace(blank=batch.ragged.blank - forms.keys())
            batch = dataclasses.replace(batch, leaves=leaves, ragged=ragged)
            return self._make_step(batch, step.number)
        except Exception as error:
            return failed_step(error)

    def _leaves_by_path(self, batch: HostBatch) -> Iterator[tuple[str, Any]]:
        partitions = self._lifter.partitions(batch.leaves, batch.treedef)
        for (path, _), leaf in zip(partitions, batch.leaves):
            yield path, leaf

    def learn_layout(self, layout: list[Any]) -> None:
        """Takes note of what the peers' batches look like, for `fill_dry`."""
        self._peers_layout = layout

    def fill_dry(self, step: Step) -> Step:
        """Gives a dry step zeros in the shape of the peers' batches, as far as that is known."""
        if self._knows_rows:  # then all hosts are dry together
            return step
        try:
            # The layout is decoded only here, so that a failure on a dry host becomes its step.
            if self._peers_layout is not None:
                with self._lifter.naming_host():
                    self._padding_signature = Signature.from_layout(
                        self._peers_layout, self._lifter.mesh
                    )
                self._peers_layout = None

            signature = self._padding_signature
            if signature is None or step.report.signature == signature.digest:
                return step
            filled = self._step_of_padding(signature, step.cursor)
        except Exception as error:
            return failed_step(error)

        # It still reports as dry, so that the stream ends when every host is.
        filled.report = step.report._replace(
            signature=signature.digest, lengths=filled.report.lengths
        )
        return filled

    def _step_of_padding(self, signature: Signature, cursor: Any) -> Step:
        """A step with that signature, in which all of this host's rows are padding."""
        treedef = signature.treedef
        leaves = padding_rows.without_rows(signature, self._lifter)
        if self._padder is not None:  # so that only the hosts with rows decide the lengths
            leaves = self._padder.resized(leaves, treedef, self._padder.shortest())
        batch = HostBatch(leaves=leaves, treedef=treedef, cursor=cursor, owned=True, real_rows=0)

        step = self._make_step(batch, number=None)
        if step.error is not None:
            raise step.error
        if step.report.signature != signature.digest:
            raise PartitionError(
                f"host {self._lifter.host} cannot make padding like the other hosts' batches. "
                "Use the same partition and holds on every host."
            )
        return step
