"""Where a saved run stands, and the changes that were made to its loader while it ran."""

from collections.abc import Mapping
from typing import Any

from hostglobal.loader.spec import StreamSpec

_MOST_SKIPS = 8  # that the text shows


def facts(spec: StreamSpec, position: int, *, has_sizes: bool = True) -> dict[str, Any]:
    """Describes a run that was saved at a position.

    Every step is None unless the stream `has_sizes`, and they are those that the run had.
    """
    is_between_steps = position == spec.total or spec.steps.start_of_batch(position) == position

    def step_at(position: int) -> int | None:
        if not (has_sizes and is_between_steps):
            return None
        # A `Budget`'s steps depend on the data, and so are unknown before that changed.
        is_under_a_budget = spec.budget_at(spec.resumption.position) is not None
        if is_under_a_budget and position < spec.resumption.position:
            return None
        return spec.steps.steps_before(position)

    steering = spec.steering
    skips = []
    for skip in steering.skips:
        edges = [skip.start.position, skip.stop.position]
        skips.append({"positions": edges, "steps": [step_at(edge) for edge in edges]})
    return {
        "position": position,
        "step": step_at(position),
        "first_known_position": spec.first_position,
        "weight_changes": len(steering.weights),
        "skips": skips,
        "excluded_records": len(steering.exclusions),
    }


def render(run: Mapping[str, Any]) -> str:
    """Those facts, as a few lines."""
    saved_at = f"position {run['position']:,}"
    if run["step"] is not None:
        saved_at += f", before step {run['step']:,}"

    skipped = [_skipped(skip) for skip in run["skips"][:_MOST_SKIPS]]
    if len(run["skips"]) > _MOST_SKIPS:
        skipped.append(f"and {len(run['skips']) - _MOST_SKIPS:,} more; --json lists them all")

    lines = [
        f"saved at: {saved_at}",
        f"changes of weights: {run['weight_changes']:,}",
        f"skipped: {', '.join(skipped) or 'nothing'}",
        f"excluded records: {run['excluded_records']:,}",
    ]
    if run["first_known_position"]:
        lines.append(
            f"Before position {run['first_known_position']:,}, the state has only each part's "
            "count, and no weights."
        )
    return "\n".join(lines)


def _skipped(skip: Mapping[str, Any]) -> str:
    unit = "position" if None in skip["steps"] else "step"
    start, stop = skip[f"{unit}s"]
    if stop == start + 1:
        return f"{unit} {start}"
    return f"{unit}s {start}-{stop - 1}"
