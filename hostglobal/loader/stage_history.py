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

Stage = Mapping[str, Any]  # as a state has it


class StageHistory:
    """`schedule` is None for a bare source."""

    def __init__(self, schedule: Mapping[int, Weights] | None) -> None:
        self._schedule = schedule
        self._stages: list[Stage] = [] if schedule else [{"start": 0, "weights": None}]
        count = 0
        for start, weights in (schedule or {}).items():
            count += len(weights)
            texts = {name: str(weight) for name, weight in weights.items()}
            fits = count <= _MOST_WEIGHTS_SAVED
            self._stages.append(
                {"start": start} | ({"weights": texts} if fits else {"digest": digest_of(texts)})
            )

    def _begun(self, position: int) -> list[Stage]:
        count = bisect.bisect_left(self._stages, position, key=lambda stage: stage["start"])
        return self._stages[: max(count, 1)]

    def settings(self) -> dict[str, Any]:
        """What hosts compare before the first step."""
        first, *later = self._stages
        return {
            "mix's weights": self._schedule and _brief(first),
            "mix's later stages": _history(later) if len(later) < 4 else digest_of(later),
        }

    def saved_at(self, position: int) -> list[dict[str, Any]]:
        return [{key: copy.copy(x) for key, x in each.items()} for each in self._begun(position)]

    def differences(self, saved: Sequence[Stage], position: int) -> list[str]:
        """None, if the stages that began before `position` are the `saved` ones."""
        begun = self._begun(position)
        same = _common(saved, begun)
        if same == len(saved) == len(begun):
            return []
        since = max(0, same - 1)
        return [f"the stream was {_history(saved[since:])} and is now {_history(begun[since:])}"]

    def advice(self, saved: Sequence[Stage], position: int) -> str:
        """How to make the weights now meant for `position` a change to the future."""
        if self._schedule is None or not position or not self.differences(saved, position):
            return ""
        if saved[-1].get("weights", True) is None:
            return (
                " A bare source cannot become a Mix; one that may need to starts as a Mix of one."
            )
        wanted = self._begun(position + 1)[-1]
        stages: dict[int, Any] = {stage["start"]: stage.get("weights") for stage in saved}
        if _digest(wanted) != _digest(saved[-1]):
            stages[position] = self._schedule[wanted["start"]]
        stages |= {start: each for start, each in self._schedule.items() if start > position}
        if not all(stages.values()) or sum(map(len, stages.values())) > _MOST_WEIGHTS_SHOWN:
            return TO_ADD_A_STAGE.format(position)
        shown = {start: dict(zip(each, as_whole_numbers(each))) for start, each in stages.items()}
        return f" To change the mix from here on, keep its past, as in weights={shown}."


def _digest(stage: Stage) -> str:
    return str(stage["digest"]) if "digest" in stage else digest_of(stage["weights"])


def _common(saved: Sequence[Stage], begun: Sequence[Stage]) -> int:
    """How many stages are the same at the start of both."""
    for count, (then, now) in enumerate(zip(saved, begun)):
        if then != now and (then["start"], _digest(then)) != (now["start"], _digest(now)):
            return count
    return min(len(saved), len(begun))


def _history(stages: Sequence[Stage]) -> str:
    shown = [_brief(x) + f" from position {x['start']}" * (x["start"] > 0) for x in stages[:3]]
    return ", then ".join(shown + ["more"] * (len(stages) > 3))


def _brief(stage: Stage) -> str:
    if "digest" in stage:
        return f"a mix whose weights have the digest {stage['digest']}"
    if (weights := stage["weights"]) is None:
        return "one source"
    if len(weights) > _PARTS_NAMED:
        return f"a mix of {len(weights)} parts, whose weights have the digest {_digest(stage)}"
    names, ratio = ", ".join(map(repr, weights)), " : ".join(map(str, weights.values()))
    return f"a mix of {names} in the ratio {ratio}"
