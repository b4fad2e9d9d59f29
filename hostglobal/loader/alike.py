"""Finds, before a run, the parts of a mix that will share a batch but cannot be stacked.

A rare part, or one that joins at a later stage, might otherwise fail a run after days. Parts that
never meet in one batch may differ, so both checks first work out which parts do meet.

- Without a transform, one example of each part stands for all. `check_untransformed` stacks them.
- A transform may make unlike parts alike, and may depend on the position. So `check_transformed`
  runs it on pairs of rows that some batch really has.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.arrays.plan.keys import rule_at
from hostglobal.arrays.plan.partitions import is_lifted
from hostglobal.arrays.plan.rules import Branch, Rule
from hostglobal.base import trees
from hostglobal.base.errors import PartitionError, SourceError
from hostglobal.data.examples.containers import Columns, Deferred, example_at
from hostglobal.data.text.images.documents import has_images
from hostglobal.data.text.images.slots import IMAGES
from hostglobal.loader.order.mix import Stages
from hostglobal.loader.order.positions import Located
from hostglobal.loader.order.schedule import LAST_START, Steps
from hostglobal.loader.parts import Part
from hostglobal.loader.processing import Processed
from hostglobal.loader.read import BatchReader
from hostglobal.loader.spec import StreamSpec

_COMPARED_AT_ONCE = 64
_MOST_MOVES_ADVISED = 3
_BEGIN_WITH_A_BATCH = "A stage whose parts have other shapes must begin with a batch."


def check_untransformed(
    spec: StreamSpec, reader: BatchReader, position: int, step: Located
) -> None:
    """Stacks an example of each part, for a loader that goes on from `position` with `step`."""
    # A part that is in the step is read where the step will read it, since that block is wanted.
    index_of_part = spec.first_indices(position)
    index_of_part[step.parts] = step.indices

    steps = Steps(spec.steps.sizes, position)
    try:
        for first_part, *other_parts in _groups_that_meet(spec.stages, steps, position):
            for start in range(0, len(other_parts), _COMPARED_AT_ONCE):
                parts = np.array([first_part, *other_parts[start : start + _COMPARED_AT_ONCE]])
                zeros = np.zeros_like(parts)
                where = Located(
                    positions=zeros, parts=parts, epochs=zeros, indices=index_of_part[parts]
                )
                reader(where, is_strict=True)
    except SourceError as error:
        if len(spec.mix.written) > 1:
            later_stages = [start for start in spec.mix.written if start > position]
            error.add_note(_advice_to_move(later_stages, steps))
        raise


def check_images_are_not_lifted(parts: Sequence[Part], rule: Rule) -> None:
    """Refuses, where there is no transform, a partition that sends encoded images to the devices.

    A step in which no row has an image would be lifted, so the fault might show only much later.
    """
    partition = rule_at(rule, (IMAGES,))
    if isinstance(partition, Branch) or not is_lifted(partition):
        return
    for part in parts:
        if not has_images(part.dataset):
            continue
        (example,) = part.dataset.examples_at(np.array([0]))
        images = example.get(IMAGES) if isinstance(example, dict) else None
        if type(images) is list and all(type(image) is bytes for image in images):
            raise PartitionError(
                f'batch["{IMAGES}"] has encoded images, which cannot go to a device. Decode them '
                'in a transform, or give that leaf the partition "host" or "skip".'
            )


def _groups_that_meet(stages: Stages, steps: Steps, position: int) -> list[list[int]]:
    """Groups of parts whose examples must be alike, if batches go on from `position`."""
    groups: list[set[int]] = []
    stops = [*stages.starts[1:], None]
    for start, stop, active in zip(stages.starts, stops, stages.active):
        if stop is not None and stop <= position:
            continue

        # A stretch that begins inside a batch meets the one before, whose group is the last.
        meeting = set(active.tolist())
        if groups and start > position and steps.start_of_batch(start) != start:
            meeting |= groups[-1]

        # Being alike is transitive, so groups that share a part become one.
        overlapping = [group for group in groups if not group.isdisjoint(meeting)]
        groups = [group for group in groups if group.isdisjoint(meeting)]
        groups.append(meeting.union(*overlapping))
    return [sorted(group) for group in groups]


def _advice_to_move(stage_starts: list[int], steps: Steps) -> str:
    """Says where the first few stages that begin inside a batch could begin instead."""
    moves = []
    for start in stage_starts:
        batch_start = steps.start_of_batch(start)
        if batch_start != start:
            moves.append(f"Move that at {start} to {batch_start}.")
    return " ".join([_BEGIN_WITH_A_BATCH, *moves[:_MOST_MOVES_ADVISED]])


def check_transformed(spec: StreamSpec, reader: BatchReader) -> None:
    """Stacks pairs of rows that a later batch really has, so it refuses only what would fail."""
    is_labelled = spec.mix.label is not None
    for position in _first_meetings(spec):
        pair = spec.order.locate(np.array([position - 1, position]))
        results = _transformed_if_unlike(reader, pair, is_labelled)
        if results is None:
            continue
        try:
            reader.assemble(pair, results, fetch_seconds=0.0)
        except SourceError as error:
            error.add_note(_advice_on_meeting(spec, position))
            raise


def _transformed_if_unlike(
    reader: BatchReader, pair: Located, is_labelled: bool
) -> list[tuple[np.ndarray, Processed]] | None:
    """Processes two examples of two parts, or gives None if there is nothing to learn from them.

    A transform may have effects, so it is called only if it could tell the two apart.
    """
    try:
        fetched = reader.fetch(pair)
        if not is_labelled and _form_of(fetched[0].examples) == _form_of(fetched[1].examples):
            return None
        results = reader.process(pair, fetched)
    except Exception:  # a bad example is for its own step to report or skip
        return None
    if any(processed.failures for _, processed in results):
        return None
    return results


def _form_of(fetched: Columns | Deferred) -> Any:
    """The structure of one fetched example, with the type and shape of each leaf."""
    leaves, treedef = trees.flatten(example_at(fetched, 0))
    return treedef, [(getattr(leaf, "dtype", type(leaf)), np.shape(leaf)) for leaf in leaves]


def _advice_on_meeting(spec: StreamSpec, position: int) -> str:
    step = spec.steps.step_at(position)
    meeting = f"Step {step} would have both, after the transform."
    if position not in spec.mix.written:
        return meeting
    return (
        f"{meeting} {_BEGIN_WITH_A_BATCH} Move the stage at position {position} to "
        f"{spec.steps.position_of(step + 1)}. If the run is past it, write the batch sizes that "
        "it has had as a schedule."
    )


def _first_meetings(spec: StreamSpec) -> Iterator[int]:
    """Yields positions whose part meets, in the row before, one that it has not been compared with.

    Parts that have been compared, directly or through others, have the same number in `groups`.
    Each meeting joins two groups, so there are fewer meetings than parts.
    """
    stages = spec.stages
    steps = spec.steps
    if max(steps.sizes.values()) == 1:
        return
    end = spec.end_from(0) or LAST_START

    # The first step compares its own parts.
    first_step_stop = min(steps.size_at(0), end)
    in_first_step = np.flatnonzero(stages.counts(first_step_stop))
    groups = np.arange(len(spec.parts))
    groups[in_first_step] = in_first_step[0]

    for stretch, (start, stop) in enumerate(itertools.pairwise([*stages.starts, end])):
        nearby_parts = np.append(stages.active[max(stretch - 1, 0)], stages.active[stretch])
        nearby_groups = groups[nearby_parts]
        if start >= end or (nearby_groups == nearby_groups[0]).all():
            continue

        for position in _first_turns(stages, start, min(stop, end), groups):
            # The first row of a batch has no row before it, so it is paired with the next.
            if steps.start_of_batch(position) == position:
                position += 1
            if not first_step_stop < position < end or steps.start_of_batch(position) == position:
                continue

            parts, _ = stages.locate(np.array([position - 1, position]))
            earlier_group, later_group = groups[parts]
            if earlier_group != later_group:
                groups[groups == later_group] = earlier_group
                yield position


def _first_turns(stages: Stages, start: int, stop: int, groups: np.ndarray) -> list[int]:
    """The start of a stretch, and the first turn in it of each part outside its first's group."""
    counts_before = stages.counts(start)
    has_a_turn = stages.counts(stop) > counts_before
    leading_part, _ = stages.locate(np.array([start]))

    positions = {start}
    for part in np.flatnonzero(has_a_turn & (groups != groups[leading_part])).tolist():
        (first_turn,) = stages.positions(part, counts_before[[part]])
        positions.add(int(first_turn))
    return sorted(positions)
