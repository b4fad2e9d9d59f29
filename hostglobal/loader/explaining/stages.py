"""Where a run's batch size and weights change, and how much of each part it has had by then.

A *stage* here is a row of the report. One begins wherever the batch size or the weights change, or
a part reaches its cap and rests. Weights change as they are written, or by `set_weights`.
"""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.loader.explaining.text import table
from hostglobal.loader.order.schedule import Steps
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.weights import Weights

# The most that the text shows.
_MOST_STAGES = 24
_MOST_PARTS = 6


def facts(
    steps: Steps,
    weights: Mapping[int, Weights] | None,
    spec: StreamSpec | None,
    last: int | None,
    saved_at: int | None = None,
) -> list[dict[str, Any]]:
    """Describes the run at the start of each stage.

    Args:
      steps: The batch sizes.
      weights: A mix's, by the position from which they are in force.
      spec: The stream, if its sources are open. Epochs, tokens and rests are known only from it.
      last: A step to describe as well.
      saved_at: The position of a checkpoint, to describe as well.
    """
    weights = weights or {0: {}}
    steered = {}
    first_position = 0
    rest_positions = {}
    end = None
    if spec is not None:
        for part, position in spec.stages.exhausted_at.items():
            rest_positions[spec.parts[part].name] = position
        end = spec.end_from(0)
        first_position = spec.first_position
        steered = {change.position: change.weights for change in spec.steering.weights}

    # A call of `set_weights` holds until the next stage, and wins over one that begins with it.
    in_force_from: dict[int, Mapping[str, Any]] = {**weights, **steered}

    # A batch size takes effect with the first step that begins at or after its position.
    size_changes = {steps.position_of(steps.steps_before(start)) for start in steps.sizes}
    positions = {*size_changes, *in_force_from, *rest_positions.values()}
    if last is not None:
        positions.add(steps.position_of(last))
    if saved_at is not None:
        positions.add(saved_at)
    # Of the time before its first position, a restored run knows only the counts that it led to.
    positions = {max(position, first_position) for position in positions}
    # Nothing happens past the last batch, which `remainder="drop"` puts before the last example.
    if end is not None:
        positions = {min(position, end) for position in positions}

    weight_starts = sorted(in_force_from)
    stages = []
    for position in sorted(positions):
        in_force = in_force_from[weight_starts[bisect.bisect(weight_starts, position) - 1]]
        resting = {name for name, start in rest_positions.items() if start <= position}
        active = {name: weight for name, weight in in_force.items() if name not in resting}
        total_weight = sum(active.values())
        epochs, tokens = _progress(spec, position)
        stages.append(
            {
                "position": position,
                "step": steps.steps_before(end) if position == end else steps.step_at(position),
                "batch_size": steps.size_at(steps.start_of_batch(position)),
                "shares": {name: float(weight / total_weight) for name, weight in active.items()},
                "epochs": epochs,
                "tokens": tokens,
                "tokens_are_estimated": True,  # from each part's mean, before any transform
                "rests": [name for name, start in rest_positions.items() if start == position],
            }
        )
        if saved_at is not None:
            stages[-1]["steered"] = position in steered
            stages[-1]["saved"] = position == saved_at
    return stages


def _progress(
    spec: StreamSpec | None, position: int
) -> tuple[dict[str, float] | None, dict[str, float]]:
    """The epochs that each part has had before a position, and its tokens, where they are known."""
    if spec is None:
        return None, {}
    epochs = {}
    tokens = {}
    for name, part in spec.parts_at(position).items():
        shown_name = name or "source"  # a bare source has none
        epochs[shown_name] = part["epochs"]
        if "tokens" in part:
            tokens[shown_name] = part["tokens"]
    return epochs, tokens


def render(stages: Sequence[Mapping[str, Any]]) -> str:
    """The stages' facts as a table."""
    columns = {
        "from step": [f"{stage['step']:,}" for stage in stages],
        "position": [f"{stage['position']:,}" for stage in stages],
        "batch": [f"{stage['batch_size']:,}" for stage in stages],
        "shares": [_by_part(stage["shares"], ".1%") for stage in stages],
        "epochs so far": [_by_part(stage["epochs"] or {}, ",.2f") for stage in stages],
    }
    if any(stage["tokens"] for stage in stages):
        columns["estimated tokens so far"] = [_by_part(stage["tokens"], ",") for stage in stages]
    if any(stage["rests"] for stage in stages):
        columns["rests from here"] = [_first_few(stage["rests"]) for stage in stages]
    if "steered" in stages[0]:
        columns[""] = [_events(stage) for stage in stages]
    rows = list(zip(*columns.values()))
    return table(list(columns), rows, _MOST_STAGES)


def _events(stage: Mapping[str, Any]) -> str:
    """What happened to a saved run at the start of a stage."""
    words = {"steered": "set_weights", "saved": "checkpoint"}
    return ", ".join(word for key, word in words.items() if stage[key])


def _by_part(numbers: Mapping[str, float], number_format: str) -> str:
    """A cell such as `code 30.0%, web 70.0%`."""
    return _first_few([f"{name} {number:{number_format}}" for name, number in numbers.items()])


def _first_few(items: Sequence[str]) -> str:
    if len(items) > _MOST_PARTS:
        items = [*items[:_MOST_PARTS], "..."]
    return ", ".join(items)
