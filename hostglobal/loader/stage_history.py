"""A mix's stages, as a state records them.

Each has its `start`, and its parts' positive `weights`, as exact fractions of the largest, or null
for a bare source. Only the first 1,000 weights are written out. From there on, a stage has their
`digest` in their place, so that a state grows with parts plus stages, and not with their product.
"""

import bisect
import copy
from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.base.digest import digest_of
from hostglobal.loader.weights import Weights, as_whole_numbers

TO_ADD_A_STAGE = " To change a mix, keep its past in weights, and add a stage at position {}."
_MOST_WEIGHTS_SAVED = 1000
_MOST_WEIGHTS_SHOWN = 100
_PARTS_NAMED = 8
_STAGES_NAMED = 3

Stage = Mapping[str, Any]  # as a state has it


class StageHistory:
    """Writes a schedule of weights into states, and compares it with what a state has.

    Args:
      schedule: The weights by the position at which each stage starts, or None for a bare source.
    """

    def __init__(self, schedule: Mapping[int, Weights] | None) -> None:
        self._schedule = schedule
        self._stages = _as_saved(schedule)

    def _begun(self, position: int) -> list[Stage]:
        """The stages that began before a position. The first always counts."""
        count = bisect.bisect_left(self._stages, position, key=lambda stage: stage["start"])
        return self._stages[: max(count, 1)]

    def settings(self) -> dict[str, Any]:
        """What hosts compare before the first step."""
        first, *later = self._stages
        can_name_all = len(later) <= _STAGES_NAMED
        return {
            "mix's weights": None if self._schedule is None else _describe_stage(first),
            "mix's later stages": _describe_stages(later) if can_name_all else digest_of(later),
        }

    def saved_at(self, position: int) -> list[dict[str, Any]]:
        """The stages for a state at `position`. They are copies, since the user may change it."""
        return [
            {key: copy.copy(value) for key, value in stage.items()}
            for stage in self._begun(position)
        ]

    def differences(self, saved: Sequence[Stage], position: int) -> list[str]:
        """How the stages that began before `position` differ from the `saved` ones, if they do."""
        begun = self._begun(position)
        common = _common_stages(saved, begun)
        if common == len(saved) == len(begun):
            return []

        # Both are told from the last stage that they have in common.
        first_shown = max(0, common - 1)
        then = _describe_stages(saved[first_shown:])
        now = _describe_stages(begun[first_shown:])
        return [f"the stream was {then} and is now {now}"]

    def advice(self, saved: Sequence[Stage], position: int) -> str:
        """How to make the weights now meant for `position` a change to the future."""
        if self._schedule is None or not position or not self.differences(saved, position):
            return ""
        was_bare = "weights" in saved[-1] and saved[-1]["weights"] is None
        if was_bare:
            return (
                " A bare source cannot become a Mix; one that may need to starts as a Mix of one."
            )

        # The schedule to suggest is the saved past, then the weights now in force, then the future.
        suggested: dict[int, Any] = {stage["start"]: stage.get("weights") for stage in saved}
        in_force = self._begun(position + 1)[-1]
        if _digest(in_force) != _digest(saved[-1]):
            suggested[position] = self._schedule[in_force["start"]]
        for start, weights in self._schedule.items():
            if start > position:
                suggested[start] = weights

        are_all_known = all(suggested.values())  # a state has only the digests of late stages
        if not are_all_known or sum(map(len, suggested.values())) > _MOST_WEIGHTS_SHOWN:
            return TO_ADD_A_STAGE.format(position)
        shown = {
            start: dict(zip(weights, as_whole_numbers(weights)))
            for start, weights in suggested.items()
        }
        return f" To change the mix from here on, keep its past, as in weights={shown}."


def _as_saved(schedule: Mapping[int, Weights] | None) -> list[Stage]:
    """Every stage of a schedule, as a state would have it."""
    if schedule is None:
        return [{"start": 0, "weights": None}]

    stages: list[Stage] = []
    weight_count = 0
    for start, weights in schedule.items():
        weight_count += len(weights)
        texts = {name: str(weight) for name, weight in weights.items()}
        if weight_count <= _MOST_WEIGHTS_SAVED:
            stages.append({"start": start, "weights": texts})
        else:
            stages.append({"start": start, "digest": digest_of(texts)})
    return stages


def _digest(stage: Stage) -> str:
    return str(stage["digest"]) if "digest" in stage else digest_of(stage["weights"])


def _common_stages(saved: Sequence[Stage], begun: Sequence[Stage]) -> int:
    """How many stages are the same at the start of both."""
    for count, (then, now) in enumerate(zip(saved, begun)):
        if then == now:
            continue
        # One may have in full the weights of which the other has the digest.
        if (then["start"], _digest(then)) != (now["start"], _digest(now)):
            return count
    return min(len(saved), len(begun))


def _describe_stages(stages: Sequence[Stage]) -> str:
    """The first few stages, in words."""
    phrases = []
    for stage in stages[:_STAGES_NAMED]:
        phrase = _describe_stage(stage)
        if stage["start"] > 0:
            phrase += f" from position {stage['start']}"
        phrases.append(phrase)
    if len(stages) > _STAGES_NAMED:
        phrases.append("more")
    return ", then ".join(phrases)


def _describe_stage(stage: Stage) -> str:
    if "digest" in stage:
        return f"a mix whose weights have the digest {stage['digest']}"
    weights = stage["weights"]
    if weights is None:
        return "one source"
    if len(weights) > _PARTS_NAMED:
        return f"a mix of {len(weights)} parts, whose weights have the digest {_digest(stage)}"
    names = ", ".join(map(repr, weights))
    ratio = " : ".join(map(str, weights.values()))
    return f"a mix of {names} in the ratio {ratio}"
