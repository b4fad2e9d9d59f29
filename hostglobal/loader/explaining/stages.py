"""Where a run's batch size and weights change, and how much of each part it has had by then."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.loader.explaining.text import table
from hostglobal.loader.order.schedule import Steps
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.weights import Weights

_MOST_STAGES, _MOST_PARTS = 24, 6


def facts(
    steps: Steps, weights: Mapping[int, Weights] | None, spec: StreamSpec | None, last: int | None
) -> list[dict[str, Any]]:
    """One for each change, and for the step `last`. With no `spec`, only the weights are known."""
    weights = weights or {0: {}}
    rests = {spec.parts[part].name: at for part, at in spec.stages.rests.items()} if spec else {}
    changes_of_size = {steps.position_of(steps.steps_before(start)) for start in steps.sizes}
    positions = {*changes_of_size, *weights, *rests.values()}
    if last is not None:
        positions.add(steps.position_of(last))

    # Nothing happens past the last batch, which `remainder="drop"` puts before the last example.
    end = None if spec is None else spec.end_from(0)
    if end is not None:
        positions = {min(position, end) for position in positions}

    starts = list(weights)
    stages = []
    for position in sorted(positions):
        in_force = weights[starts[bisect.bisect(starts, position) - 1]]
        resting = {name for name, at in rests.items() if at <= position}
        active = {name: weight for name, weight in in_force.items() if name not in resting}
        total = sum(active.values())
        parts = {n or "source": x for n, x in spec.parts_at(position).items()} if spec else {}
        stages.append(
            {
                "position": position,
                "step": steps.steps_before(end) if position == end else steps.step_at(position),
                "batch_size": steps.size_at(steps.start_of_batch(position)),
                "shares": {name: float(weight / total) for name, weight in active.items()},
                "epochs": spec and {name: x["epochs"] for name, x in parts.items()},
                "tokens": {name: x["tokens"] for name, x in parts.items() if "tokens" in x},
                "tokens_are_estimated": True,  # from each part's mean, before any transform
                "rests": [name for name, at in rests.items() if at == position],
            }
        )
    return stages


def render(stages: Sequence[Mapping[str, Any]]) -> str:
    """The stages' facts as a table."""

    def cut(items: Sequence[str]) -> str:
        return ", ".join([*items[:_MOST_PARTS], "..."] if len(items) > _MOST_PARTS else items)

    def listed(key: str, form: str) -> list[str]:
        values = (stage[key] or {} for stage in stages)
        return [cut([f"{name} {x:{form}}" for name, x in each.items()]) for each in values]

    headings = {"step": "from step", "position": "position", "batch_size": "batch"}
    columns = {heading: [f"{x[key]:,}" for x in stages] for key, heading in headings.items()}
    columns |= {"shares": listed("shares", ".1%"), "epochs so far": listed("epochs", ",.2f")}
    optional = {
        "estimated tokens so far": listed("tokens", ","),
        "rests from here": [cut(stage["rests"]) for stage in stages],
    }
    columns |= {heading: cells for heading, cells in optional.items() if any(cells)}
    return table(list(columns), [list(row) for row in zip(*columns.values())], _MOST_STAGES)
