"""Finds, before a run, the parts of a mix that will share a batch but cannot be stacked."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hostglobal.base import trees
from hostglobal.base.errors import SourceError
from hostglobal.data.examples.containers import Deferred, one_by_one
from hostglobal.loader.order.positions import Located
from hostglobal.loader.order.schedule import LAST_START, Steps
from hostglobal.loader.read import BatchReader
from hostglobal.loader.spec import StreamSpec

_COMPARED_AT_ONCE = 64
_BEGIN_WITH_A_BATCH = "A stage whose parts have other shapes must begin with a batch."


def check_untransformed(spec: StreamSpec, read: BatchReader, position: int, step: Located) -> None:
    """Stacks an example of each part, for a loader that goes on from `position` with `step`."""
    firsts = np.zeros(len(spec.parts), np.int64)
    firsts[step.parts] = step.indices  # their blocks are wanted anyway
    try:
        for group in _groups_that_meet(spec, position):
            for start in range(1, len(group), _COMPARED_AT_ONCE):
                parts = np.array([group[0], *group[start : start + _COMPARED_AT_ONCE]])
                read(Located(0 * parts, parts, 0 * parts, firsts[parts]), is_strict=True)
    except SourceError as error:
        if spec.mix is not None and len(spec.mix.written) > 1:
            steps = Steps(spec.steps.sizes, position)
            later = (at for at in spec.mix.written if at > position)
            moves = [f"{at} to {x}" for at in later if (x := steps.start_of_batch(at)) != at][:3]
            error.add_note(_BEGIN_WITH_A_BATCH + "".join(f" Move that at {x}." for x in moves))
        raise


def _groups_that_meet(spec: StreamSpec, position: int) -> list[list[int]]:
    """Groups of parts whose examples must be alike, if batches go on from `position`."""
    steps, groups = Steps(spec.steps.sizes, position), list[set[int]]()
    stops = [*spec.stages.starts[1:], None]
    before: set[int] = set()
    for start, stop, active in zip(spec.stages.starts, stops, spec.stages.active):
        if stop is not None and stop <= position:
            continue
        joined = set(active.tolist())
        if start > position and steps.start_of_batch(start) != start:
            joined |= before
        apart = [group for group in groups if group.isdisjoint(joined)]
        before = joined.union(*(group for group in groups if group not in apart))
        groups = [*apart, before]
    return [sorted(group) for group in groups]


def check_transformed(spec: StreamSpec, read: BatchReader) -> None:
    """Stacks pairs of rows that a later batch really has, so it refuses only what would fail.

    A transform may have effects, so it is called only for pairs that differ without it.
    """
    for pair in _first_meetings(spec):
        where, done = spec.order.locate(pair), []
        with contextlib.suppress(Exception):  # a bad example is for its own step to report or skip
            fetched = read.fetch(where)
            if (spec.mix and spec.mix.label) or _form(fetched[0].given) != _form(fetched[1].given):
                done = [(x.rows, read.prepare(x.given, pair[x.rows].tolist())) for x in fetched]
        if not done or any(each.failures for _, each in done):
            continue
        try:
            read.assemble(where, done, 0.0)
        except SourceError as error:
            error.add_note(_advice(spec, int(pair[1])))
            raise


def _advice(spec: StreamSpec, position: int) -> str:
    step = spec.steps.step_at(position)
    found = f"Step {step} would have both, after the transform."
    if spec.mix is None or position not in spec.mix.written:
        return found
    return (
        f"{found} {_BEGIN_WITH_A_BATCH} Move the stage at position {position} to "
        f"{spec.steps.position_of(step + 1)}. If the run is past it, write the batch sizes that "
        "it has had as a schedule."
    )


def _form(given: Any) -> Any:
    (example,) = one_by_one(given.make(given.items) if isinstance(given, Deferred) else given)
    leaves, treedef = trees.flatten(example)
    return treedef, [(getattr(leaf, "dtype", type(leaf)), np.shape(leaf)) for leaf in leaves]


def _first_meetings(spec: StreamSpec) -> Iterator[np.ndarray]:
    """Neighbouring positions in one batch, whose parts no earlier batch or pair has linked."""
    stages, steps, end = spec.stages, spec.steps, spec.end_from(0) or LAST_START
    first_stop = min(steps.size_at(0), end)
    groups = np.arange(len(spec.parts))
    in_first = np.flatnonzero(stages.counts(first_stop))  # the first step compares these itself
    groups[in_first] = in_first[0]
    for number, (start, stop) in enumerate(zip(stages.starts, [*stages.starts[1:], end])):
        near = groups[np.append(stages.active[max(number - 1, 0)], stages.active[number])]
        if start >= end or (near == near[0]).all() or max(steps.sizes.values()) == 1:
            continue
        before, after = stages.counts(start), stages.counts(min(stop, end))
        leading = stages.locate(np.array([start]))[0]
        apart = np.flatnonzero((after > before) & (groups != groups[leading]))
        firsts = (int(stages.positions(part, before[[part]])[0]) for part in apart.tolist())
        for position in sorted({start, *firsts}):
            position += steps.start_of_batch(position) == position
            if first_stop < position < end and steps.start_of_batch(position) != position:
                one, other = groups[stages.locate(pair := np.array([position - 1, position]))[0]]
                if one != other:
                    groups[groups == other] = one
                    yield pair
