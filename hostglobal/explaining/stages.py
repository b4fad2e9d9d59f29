"""Where a run's batch size and weights change, and how much of each part it has had by then."""

from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.explaining.text import table
from hostglobal.loading.mix import Weights
from hostglobal.loading.spec import StreamSpec
from hostglobal.order.schedule import Steps

_MOST_STAGES, _MOST_PARTS = 24, 6


def facts(
    steps: Steps, weights: Mapping[int, Weights] | None, spec: StreamSpec | None, last: int | None
) -> list[dict[str, Any]]:
    """One for each change, and for the step `last`. With no `spec`, no epochs are known."""
    weights = weights or {0: {}}
    sized = {steps.position_of(steps.steps_before(start)) for start in steps.sizes}
    positions = {*sized, *weights, *([] if last is None else [steps.position_of(last)])}
    if spec is not None and spec.total is not None:
        positions = {min(position, spec.total) for position in positions}
    found = []
    for position in sorted(positions):
        now = weights[max(start for start in weights if start <= position)]
        total = sum(now.values())
        found.append(
            {
                "position": position,
                "step": steps.step_at(position),
                "batch_size": steps.size_at(steps.start_of_batch(position)),
                "shares": {name: float(weight / total) for name, weight in now.items()},
                "epochs": spec
                and {n or "source": x["epochs"] for n, x in spec.parts_at(position).items()},
            }
        )
    return found


def render(stages: Sequence[Mapping[str, Any]]) -> str:
    def listed(values: Mapping[str, float] | None, form: str) -> str:
        items = [f"{name} {value:{form}}" for name, value in (values or {}).items()]
        return ", ".join(items[:_MOST_PARTS] + ["..."] * (len(items) > _MOST_PARTS))

    rows = [
        [
            *(f"{stage[key]:,}" for key in ("step", "position", "batch_size")),
            listed(stage["shares"], ".1%"),
            listed(stage["epochs"], ",.2f"),
        ]
        for stage in stages
    ]
    return table(["from step", "position", "batch", "shares", "epochs so far"], rows, _MOST_STAGES)
