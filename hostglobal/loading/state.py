"""A loader's state: a position, and a fingerprint of the stream that leads up to it.

In version 2 the fingerprint has `seed`, `shuffle`, and
- `stages`: each with its `start` and its parts' `weights`, as exact fractions of the largest, or
  null for a bare source. The first is always there, and a later one once it has begun.
- `parts`: those of these stages, each with `name`, `length`, `outline` and `sample`. Under
  `Blocks`, `shuffle` is `{"lanes": ...}`, and each part has a digest of its `blocks`' sizes.

In version 1 it has `seed`, `shuffle`, `length` and `source`, a digest of the outlines and weights.
"""

import copy
import logging
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.errors import StateError, printable
from hostglobal.loading.parts import Part, Shuffle, label
from hostglobal.streaming.feed import check_state, count_in

logger = logging.getLogger("hostglobal")

STATE_VERSION = 2
_PARTS_NAMED = 8
_MOST_DIFFERENCES = 4
_BY_DESIGN = ' If its examples are random or changed by design, pass check="shapes".'


class Identity:
    """What tells one stream from another. Examples are sampled only if `compares_contents`."""

    def __init__(
        self, parts: Sequence[Part], *, seed: int, shuffle: Shuffle, compares_contents: bool
    ) -> None:
        self._parts = parts
        self._order = {
            "seed": seed,
            "shuffle": shuffle if isinstance(shuffle, bool) else {"lanes": shuffle.lanes},
        }
        largest = max(part.weight for part in parts)
        weights = {part.name: str(part.weight / largest) for part in parts}
        self._weights = None if None in weights else weights
        self._described: list[dict[str, Any]] = [
            {
                "name": part.name,
                "length": None if part.source.endless else len(part.source),
                "outline": part.source.outline,
                "sample": part.source.sample() if compares_contents else None,
            }
            | ({} if part.block_rows is None else {"blocks": digest_of_arrays([part.block_rows])})
            for part in parts
        ]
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
        found: dict[str, Any] = self._order | {
            "mix's weights": self._weights and _brief(self._weights)
        }
        keys = {
            "length": "length",
            "outline": "fingerprint",
            "sample": "sampled examples",
            "blocks": "blocks' sizes",
        }
        for key, words in keys.items():
            if len(self._parts) > _PARTS_NAMED:
                found[f"parts' {words}"] = digest_of([each.get(key) for each in self._described])
            else:
                found |= {_of(x["name"], words): x.get(key) for x in self._described}
        return found

    def state_at(self, position: int) -> dict[str, Any]:
        stages = [{"start": 0, "weights": self._weights and dict(self._weights)}]
        parts = [dict(each) for each in self._described]
        fingerprint = copy.deepcopy(self._order) | {"stages": stages, "parts": parts}
        return {"version": STATE_VERSION, "position": position, "fingerprint": fingerprint}

    def position_in(self, state: Any) -> int:
        """The position in a saved state, if it is a position in this stream."""
        version = check_state(state, ("position", "fingerprint"), STATE_VERSION, "Loader")
        position, saved = count_in(state, "position"), state["fingerprint"]
        try:
            differences = [
                *_changes(saved, self._order, {"seed": "the seed", "shuffle": "shuffle"}),
                *(self._differences_from_v1(saved) if version == 1 else self._differences(saved)),
            ]
        except (LookupError, TypeError, AttributeError):
            raise StateError(
                f"this state is damaged: {state!r:.300}. Pass what get_state gave."
            ) from None
        if differences:
            by_design = _BY_DESIGN * all("sampled examples" in each for each in differences)
            raise StateError(
                "this state belongs to another stream: "
                f"{'; '.join(differences[:_MOST_DIFFERENCES])}. Use the source, seed and shuffle "
                f"that it was saved with, or start anew without it.{by_design}"
            )
        self.warn_if_unknown("this state was saved with the same data")
        return position

    def _differences(self, saved: Mapping[str, Any]) -> Iterator[str]:
        stages = [(stage["start"], stage["weights"]) for stage in saved["stages"]]
        if stages != [(0, self._weights)]:
            was = " then ".join(_brief(weights) for _, weights in stages)
            yield f"the stream was {was} and is now {_brief(self._weights)}"
        by_name = {each["name"]: each for each in saved["parts"]}
        for part, now in zip(self._parts, self._described):
            if (then := by_name.get(part.name)) is None:
                continue
            words = {"length": "length", "outline": "fingerprint", "blocks": "blocks' sizes"}
            changes = list(
                _changes(then, now, {k: f"the {_of(part.name, w)}" for k, w in words.items()})
            )
            yield from changes
            samples = then["sample"], now["sample"]
            if changes or None in samples or samples[0] == samples[1]:
                continue
            if part.source.sample() == now["sample"]:
                yield f"the {_of(part.name, 'sampled examples')} are others, or in another order"
            else:
                logger.warning(
                    "%s gives other examples each time that it is read, so nothing shows whether "
                    "this state was saved with the same data.",
                    printable(label(part.name)),
                )

    def _differences_from_v1(self, saved: Mapping[str, Any]) -> Iterator[str]:
        lengths = [len(part.source) for part in self._parts]
        outlines = [part.source.outline for part in self._parts]
        if self._weights is None:
            now = {
                "length": None if lengths[0] == sys.maxsize else lengths[0],
                "source": outlines[0],
            }
        else:
            scale = math.lcm(*(part.weight.denominator for part in self._parts))
            whole = [int(part.weight * scale) for part in self._parts]
            unit = math.gcd(*whole)
            try:
                mix = [
                    list(self._weights),
                    [w // unit for w in whole],
                    list(zip(lengths, outlines)),
                ]
                now = {"length": None, "source": digest_of(mix)}
            except ValueError:  # too many digits for JSON, and so for version 1
                now = {"length": None, "source": "that of a mix which it could not save"}
        words = {"length": "the source's length", "source": "the source's fingerprint"}
        return _changes(saved, now, words)


def _changes(
    then: Mapping[str, Any], now: Mapping[str, Any], words: Mapping[str, str]
) -> Iterator[str]:
    for key, subject in words.items():
        if then.get(key) != now.get(key):
            yield f"{subject} was {then.get(key)!r} and is now {now.get(key)!r}"


def _of(name: str | None, what: str) -> str:
    return f"source's {what}" if name is None else f"{what} of {label(name)}"


def _brief(weights: Mapping[Any, str] | None) -> str:
    if weights is None:
        return "one source"
    if len(weights) > _PARTS_NAMED:
        return f"a mix of {len(weights)} parts, whose weights have the digest {digest_of(weights)}"
    return "a mix of " + ", ".join(f"{name!r} at {weight}" for name, weight in weights.items())
