"""Turns one host's batches into steps: read, lifted, and ready to be reported."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.profiler import TraceAnnotation
from jax.tree_util import PyTreeDef

from hostglobal.arrays.lifter import Lifter
from hostglobal.errors import DtypeError, PartitionError, summarise
from hostglobal.plan.trees import OnHost
from hostglobal.streaming.contents import Contents
from hostglobal.streaming.options import Options
from hostglobal.streaming.remainder import Rows, pad_rows
from hostglobal.streaming.reports import Detail, StepReport
from hostglobal.streaming.signature import Signature, describe, signature_of
from hostglobal.streaming.stats import Recorder


@dataclass
class HostBatch:
    leaves: list[Any]  # as `Lifter.flatten` gives them
    treedef: PyTreeDef
    state: Any  # the reader's, just after this batch
    owned: bool = False  # nobody will write to these arrays again
    real_rows: int | None = None  # of the global batch, if the reader has sized and padded it


@dataclass
class Step:
    report: StepReport
    state: Any = None
    element: Any = None  # what `next` returns
    signature: Signature | None = None
    rows: int = 0  # this host's, where they were counted
    error: BaseException | None = None
    # What `describe` needs of the host batch, whose arrays are not kept.
    found: tuple[list[tuple[np.dtype, tuple[int, ...]] | None], PyTreeDef] | None = None

    def detail(self) -> Detail | None:
        return self.found and describe(*self.found, self.signature)


def failed_step(error: BaseException) -> Step:
    if isinstance(error, StopIteration):  # raised from `next`, it would pass for the end
        cause, error = error, RuntimeError("a source or a transform raised StopIteration")
        error.__cause__ = cause
    return Step(StepReport("failed", error=summarise(error)), error=error)


class StepReader:
    """`fetch` gives the next host batch, or None at the end."""

    def __init__(
        self,
        fetch: Callable[[], HostBatch | None],
        lifter: Lifter,
        rows: Rows,
        options: Options,
        recorder: Recorder,
        state: Any,
    ) -> None:
        self._fetch = fetch
        self._lifter = lifter
        self._rows = rows
        self._options = options
        self._recorder = recorder
        self._state = state
        finds_copies = lifter.holds != "own rows"  # a loader's rows may repeat by right
        self._contents = Contents(
            options.check, lifter.grid, lifter.host, finds_copies=finds_copies
        )
        self._counts_rows = options.with_valid or options.remainder != "error"
        self._counts_rows |= options.batch_size is not None and bool(rows.shares.axes)
        self._dry = False
        self._last: Signature | None = None  # of the last batch read
        self._layout: list[Any] | None = None  # of the peers' batches, once a verdict gives it

    def read(self) -> Step:
        """The next step. An exception becomes a failed step, to be raised when that is consumed."""
        try:
            start = time.perf_counter()
            with TraceAnnotation("hostglobal.read"):
                batch = None if self._dry else self._fetch()
            fetched = time.perf_counter()
            self._recorder.read_seconds += fetched - start
            if batch is None:
                self._dry = True
                opening = self._contents.unfinished_opening()
                return Step(StepReport("dry", opening=opening), self._state)
            self._state = batch.state
            with TraceAnnotation("hostglobal.lift"):
                step = self._lift(batch)
            self._recorder.lift_seconds += time.perf_counter() - fetched
            return step
        except Exception as error:
            return failed_step(error)

    def is_last(self, step: Step) -> bool:
        """Whether the stream must end at this step. A dry host pads until its peers are dry."""
        kind = step.report.kind
        return kind in ("failed", "unfit") or (kind == "dry" and self._options.remainder != "pad")

    def _lift(self, batch: HostBatch) -> Step:
        leaves, treedef, options = batch.leaves, batch.treedef, self._options
        found = [None if type(x) is OnHost else (x.dtype, x.shape) for x in leaves], treedef
        rows = size = 0
        try:
            with self._lifter.naming_host():
                if batch.real_rows is not None:
                    assert self._rows.indices is not None
                    size = len(self._rows.indices)
                    rows = int(np.searchsorted(self._rows.indices, batch.real_rows))
                elif self._counts_rows:
                    rows = size = self._rows.count(leaves, treedef)
                    if self._rows.is_short(rows, allowed=options.remainder != "error"):
                        if options.remainder == "drop":
                            return Step(StepReport("short", rows=rows), rows=rows, found=found)
                        assert self._rows.indices is not None
                        size = len(self._rows.indices)
                        leaves = [pad_rows(leaf, size) for leaf in leaves]
                plan = self._lifter.plan(leaves, treedef)
        except (PartitionError, DtypeError) as error:
            return Step(StepReport("unfit", error=summarise(error)), error=error, found=found)

        with self._lifter.naming_host():
            element = treedef.unflatten(plan.lift(leaves, copy=not batch.owned))
        if options.with_valid:
            element = element, self._rows.valid(size, rows)
        self._last = signature = signature_of(plan, treedef)
        report = StepReport("batch", signature.digest, 0, *self._contents.digest(plan, leaves))
        if rows < size and batch.real_rows is None:
            report = report._replace(kind="short", rows=rows)
        return Step(report, batch.state, element, signature, rows, found=found)

    def learn(self, layout: list[Any]) -> None:
        """Takes note of what the peers' batches look like."""
        self._layout = layout

    def fill(self, step: Step) -> Step:
        """Gives a dry step zeros in the shape of the peers' batches, as far as that is known."""
        try:
            if self._layout is not None:
                with self._lifter.naming_host():
                    self._last = Signature.from_layout(self._layout, self._lifter.mesh)
                self._layout = None
            if self._last is None or step.signature is self._last:
                return step
            assert self._rows.indices is not None
            element = self._last.zeros(), self._rows.valid(len(self._rows.indices), 0)
        except Exception as error:
            return failed_step(error)
        report = step.report._replace(signature=self._last.digest)
        return Step(report, step.state, element, self._last)
