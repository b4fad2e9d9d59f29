"""Where a run's batch size and weights change, and how much of each part it has had by then.

A *stage* here is a row of the report. One begins wherever the batch size or the weights change, or
a part reaches its cap and rests.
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
    steps: Steps, weights: Mapping[int, Weights] | None, spec: StreamSpec | None, last: int | None
) -> list[dict[str, Any]]:
    """Describes the run at the start of each stage.

    Args:
      steps: The batch sizes.
      weights: A mix's, by the position from which they are in force.
      spec: The stream, if its sources are open. Epochs, tokens and rests are known only from it.
      last: A step to describe as well.
    """
    weights = weights or {0: {}}
    rest_positions = {}
    end = None
    if spec is not None:
        for part, position in spec.stages.exhausted_at.items():
            rest_positions[spec.parts[part].name] = position
        end = spec.end_from(0)

    # A batch size takes effect with the first step that begins at or after its position.
    size_changes = {steps.position_of(steps.steps_before(start)) for start in steps.sizes}
    positions = {*size_changes, *weights, *rest_positions.values()}
    if last is not None:
        positions.add(steps.position_of(last))
    # Nothing happens past the last batch, which `remainder="drop"` puts before the last example.
    if end is not None:
        positions = {min(position, end) for position in positions}

    weight_starts = list(weights)
    stages = []
    for position in sorted(positions):
        in_force = weights[weight_starts[bisect.bisect(weight_starts, position) - 1]]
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
    rows = list(zip(*columns.values()))
    return table(list(columns), rows, _MOST_STAGES)


def _by_part(numbers: Mapping[str, float], number_format: str) -> str:
    """A cell such as `code 30.0%, web 70.0%`."""
    return _first_few([f"{name} {number:{number_format}}" for name, number in numbers.items()])


def _first_few(items: Sequence[str]) -> str:
    if len(items) > _MOST_PARTS:
        items = [*items[:_MOST_PARTS], "..."]
    return ", ".join(items)
