"""A loader's state: a position, and a fingerprint of the stream that leads up to it.

In version 2 the fingerprint has `seed`, `shuffle`, and
- `stages`: each with its `start` and its parts' positive `weights`, as exact fractions of the
  largest, or null for a bare source. The first is always there, and a later one once it has begun.
- `parts`: those of these stages, each with `name`, `length`, `outline` (its metadata digest),
  `sample` (its content digest), and for a wrapper of one of our sources, `selection`. Under
  `Blocks`, `shuffle` is `{"lanes": ...}`, and each part has a digest of its `blocks`' sizes.

In version 1 it has `seed`, `shuffle`, `length` and `source`, a digest of the outlines and weights.
"""

import copy
import itertools
import logging
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.errors import StateError, printable
from hostglobal.loading.parts import Part, label
from hostglobal.loading.spec import StreamSpec
from hostglobal.streaming.feed import check_state, count_in

logger = logging.getLogger("hostglobal")

STATE_VERSION = 2
_PARTS_NAMED = 8
_MOST_DIFFERENCES = 4
_BY_DESIGN = ' If its examples are random or changed by design, pass check="shapes".'
_TO_ADD_A_STAGE = " To change a mix, keep its past in weights, and add a stage at position {}."
_MOST_WEIGHTS_SHOWN = 100

Stage = tuple[int, dict[str, str] | None]


class StreamIdentity:
    """What tells one stream from another. Examples are sampled only if `compares_contents`."""

    def __init__(self, spec: StreamSpec, *, compares_contents: bool) -> None:
        self._parts, shuffle = (parts := spec.parts), spec.shuffle
        self._order = {
            "seed": spec.seed,
            "shuffle": shuffle if isinstance(shuffle, bool) else {"lanes": shuffle.lanes},
        }
        self._stages: list[Stage] = [(0, None)]
        if spec.weights is not None:
            self._stages = [
                (start, {name: str(weight) for name, weight in weights.items()})
                for start, weights in spec.weights.items()
            ]
        self._described = [_describe(part, compares_contents) for part in parts]
        unknown = (x for x in self._described if x["outline"] is None and x["sample"] is None)
        self._unknown = [label(x["name"]) for x in unknown] if compares_contents else []

    def warn_if_unknown(self, what: str) -> None:
        """Says, once, that some source cannot be told from another of its length."""
        if self._unknown:
            more = f" and {len(self._unknown) - 1} more" * (len(self._unknown) > 1)
            logger.warning(
                "%s%s has no `fingerprint`, so nothing shows whether %s. Give its class a "
                "`fingerprint` attribute that changes when its examples or their order do, such "
                "as a digest of its list of files.",
                *(printable(self._unknown[0]), more, what),
            )
        self._unknown = []

    def settings(self) -> dict[str, Any]:
        """What hosts compare before the first step."""
        first, *later = self._stages
        found: dict[str, Any] = self._order | {
            "mix's weights": first[1] and _brief(first[1]),
            "mix's later stages": _history(later) if len(later) < 4 else digest_of(later),
        }
        keys = {
            "length": "length",
            "outline": "fingerprint",
            "sample": "sampled examples",
            "selection": "sampled examples, as its wrapper picks them",
            "blocks": "blocks' sizes",
        }
        for key, words in keys.items():
            if len(self._parts) > _PARTS_NAMED:
                found[f"parts' {words}"] = digest_of([each.get(key) for each in self._described])
            else:
                found |= {_of(x["name"], words): x.get(key) for x in self._described}
        return found

    def _begun(self, position: int) -> list[Stage]:
        return [stage for stage in self._stages if stage[0] < max(position, 1)]

    def state_at(self, position: int) -> dict[str, Any]:
        begun = self._begun(position)
        stages = [{"start": start, "weights": each and dict(each)} for start, each in begun]
        names = {name for _, weights in begun for name in weights or [None]}
        parts = [dict(each) for each in self._described if each["name"] in names]
        fingerprint = copy.deepcopy(self._order) | {"stages": stages, "parts": parts}
        return {"version": STATE_VERSION, "position": position, "fingerprint": fingerprint}

    def position_in(self, state: Any) -> int:
        """The position in a saved state, if it is a position in this stream."""
        version = check_state(state, ("position", "fingerprint"), STATE_VERSION, "Loader")
        position, saved = count_in(state, "position"), state["fingerprint"]
        try:
            differences = [
                *_changes(saved, self._order, {"seed": "the seed", "shuffle": "shuffle"})
            ]
            if version == 1:
                is_mix = self._stages[0][1] is not None
                fix = _TO_ADD_A_STAGE.format(position) * (is_mix and not differences)
                differences += self._differences_from_v1(saved, position)
            else:
                stages = [(stage["start"], stage["weights"]) for stage in saved["stages"]]
                differences += self._differences(stages, saved["parts"], position)
                fix = self._stage_to_add(stages, position)
        except (LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError):
            raise StateError(
                f"this state is damaged: {state!r:.300}. Pass what get_state gave."
            ) from None
        if differences:
            by_design = _BY_DESIGN * all("sampled examples" in each for each in differences)
            raise StateError(
                "this state belongs to another stream: "
                f"{'; '.join(differences[:_MOST_DIFFERENCES])}. Use the source, seed and shuffle "
                f"that it was saved with, or start anew without it.{by_design}{fix}"
            )
        self.warn_if_unknown("this state was saved with the same data")
        return position

    def _stage_to_add(self, saved: list[Stage], position: int) -> str:
        """Advice that makes the weights now meant for `position` a change to the future."""
        past, wanted = saved[-1][1], self._begun(position + 1)[-1][1]
        if saved == self._begun(position) or wanted is None or not position:
            return ""
        if past is None:
            return (
                " A bare source cannot become a Mix; one that may need to starts as a Mix of one."
            )
        later = [stage for stage in self._stages if stage[0] > position]
        stages = [*saved, *[(position, wanted)] * (wanted != past), *later]
        if sum(len(each or ()) for _, each in stages) > _MOST_WEIGHTS_SHOWN:
            return _TO_ADD_A_STAGE.format(position)
        shown = {at: dict(zip(each, _whole_numbers(each))) for at, each in stages if each}
        return f" To change the mix from here on, keep its past, as in weights={shown}."

    def _differences(
        self, stages: list[Stage], parts: Sequence[Mapping[str, Any]], position: int
    ) -> Iterator[str]:
        if stages != (begun := self._begun(position)):
            same = sum(itertools.takewhile(bool, (a == b for a, b in zip(stages, begun))))
            since = max(0, same - 1)
            yield f"the stream was {_history(stages[since:])} and is now {_history(begun[since:])}"
        by_name = {each["name"]: each for each in parts}
        for part, now in zip(self._parts, self._described):
            if (then := by_name.get(part.name)) is None:
                continue
            words = {"length": "length", "outline": "fingerprint", "blocks": "blocks' sizes"}
            changes = list(
                _changes(then, now, {k: f"the {_of(part.name, w)}" for k, w in words.items()})
            )
            yield from changes
            if not changes and len({then.get("selection"), now.get("selection")} - {None}) > 1:
                yield f"the {_of(part.name, 'sampled examples')} are others, as its wrapper picks"
            samples = then["sample"], now["sample"]
            if changes or None in samples or samples[0] == samples[1]:
                continue
            if part.reader.identity.content_digest() == now["sample"]:
                yield f"the {_of(part.name, 'sampled examples')} are others, or in another order"
            else:
                logger.warning(
                    "%s gives other examples each time that it is read, so nothing shows whether "
                    "this state was saved with the same data.",
                    printable(label(part.name)),
                )

    def _differences_from_v1(self, saved: Mapping[str, Any], position: int) -> Iterator[str]:
        """It has had one stage, which must be the first."""
        (_, weights), *later = self._begun(position)
        for start, _ in later[:1]:
            yield f"the stream had one stage, and now has another from position {start}"
        parts = [part for part in self._parts if weights is None or part.name in weights]
        lengths = [len(part.reader) for part in parts]
        outlines = [part.reader.identity.metadata_digest for part in parts]
        if weights is None:
            now = {
                "length": None if lengths[0] == sys.maxsize else lengths[0],
                "source": outlines[0],
            }
        else:
            whole = _whole_numbers(weights)
            try:
                mix = [list(weights), whole, list(zip(lengths, outlines))]
                now = {"length": None, "source": digest_of(mix)}
            except ValueError:  # too many digits for JSON, and so for version 1
                now = {"length": None, "source": "that of a mix which it could not save"}
        words = {"length": "the source's length", "source": "the source's fingerprint"}
        yield from _changes(saved, now, words)


def _describe(part: Part, compares_contents: bool) -> dict[str, Any]:
    identity = part.reader.identity
    found = {
        "name": part.name,
        "length": None if part.reader.layout.endless else len(part.reader),
        "outline": identity.metadata_digest,
        "sample": identity.content_digest() if compares_contents else None,
    }
    if part.block_rows is not None:
        found["blocks"] = digest_of_arrays([part.block_rows])
    if compares_contents and (selection := identity.selection_digest()) is not None:
        found["selection"] = selection
    return found


def _whole_numbers(weights: Mapping[str, str]) -> list[int]:
    """The smallest that have these ratios."""
    exact = [Fraction(weight) for weight in weights.values()]
    scale = math.lcm(*(weight.denominator for weight in exact))
    return [int(weight * scale) for weight in exact]


def _changes(
    then: Mapping[str, Any], now: Mapping[str, Any], words: Mapping[str, str]
) -> Iterator[str]:
    for key, subject in words.items():
        if then.get(key) != now.get(key):
            yield f"{subject} was {then.get(key)!r} and is now {now.get(key)!r}"


def _of(name: str | None, what: str) -> str:
    return f"source's {what}" if name is None else f"{what} of {label(name)}"


def _history(stages: Sequence[Stage]) -> str:
    shown = [_brief(each) + f" from position {start}" * (start > 0) for start, each in stages[:3]]
    return ", then ".join(shown + ["more"] * (len(stages) > 3))


def _brief(weights: Mapping[Any, str] | None) -> str:
    if weights is None:
        return "one source"
    if len(weights) > _PARTS_NAMED:
        return f"a mix of {len(weights)} parts, whose weights have the digest {digest_of(weights)}"
    return "a mix of " + ", ".join(f"{name!r} at {weight}" for name, weight in weights.items())
