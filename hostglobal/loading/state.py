"""A loader's state: a position, and a fingerprint of the stream that leads up to it.

In version 3 the fingerprint has `seed`, `shuffle`, and
- `stages`: see `stage_history.py`. The first is always there, and a later one once it has begun.
- `parts`: those of these stages, each with `name`, `length`, `outline` (its metadata digest),
  `sample` (its content digest), and for a wrapper of one of our sources, `selection`. Under
  `Blocks`, `shuffle` is `{"lanes": ...}`, and each part has a digest of its `blocks`' sizes.
- For a mix, `unit` and `exact`. Where the unit is tokens, each part has its number of `tokens`. A
  part has a `cap`, in examples, once its `max_epochs` has withheld one.
- Under a `Budget`, `budget`: the `rows` for each length, a digest of the buckets' `members`, and
  how many examples each bucket has `given`.

Version 2 lacks the last two of these, and has every stage's weights in full. Version 1 has `seed`,
`shuffle`, `length` and `source`, a digest of the outlines and weights.
"""

import copy
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hostglobal.digest import digest_of, digest_of_arrays
from hostglobal.errors import StateError, printable
from hostglobal.loading.parts import Part, name_part
from hostglobal.loading.spec import StreamSpec
from hostglobal.loading.stage_history import TO_ADD_A_STAGE, StageHistory
from hostglobal.loading.weights import as_whole_numbers
from hostglobal.streaming.feed import check_state, count_in

logger = logging.getLogger("hostglobal")

STATE_VERSION = 3
_PARTS_NAMED = 8
_MOST_DIFFERENCES = 4
_BY_DESIGN = ' If its examples are random or changed by design, pass check="shapes".'
_MIX_DEFAULTS = {"unit": "examples", "exact": False}  # of every stream before version 3


class StreamIdentity:
    """What tells one stream from another. Examples are sampled only if `compares_contents`."""

    def __init__(self, spec: StreamSpec, *, compares_contents: bool) -> None:
        self._parts, shuffle = (parts := spec.parts), spec.shuffle
        self._order = {
            "seed": spec.seed,
            "shuffle": shuffle if isinstance(shuffle, bool) else {"lanes": shuffle.lanes},
        }
        self._spec, self._history = spec, StageHistory(spec.weights)
        self._mixing = {"unit": spec.mix.unit, "exact": spec.mix.exact} if spec.mix else {}
        self._described = [_describe(part, compares_contents) for part in parts]
        if self._mixing.get("unit") == "tokens":
            for part, described in zip(parts, self._described):
                described["tokens"] = part.reader.layout.token_count
        unknown = (
            x
            for part, x in zip(parts, self._described)
            if x["sample"] is None and (x["outline"] is None or part.reader.identity.is_anonymous)
        )
        self._unknown = [name_part(x["name"]) for x in unknown] if compares_contents else []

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
        found: dict[str, Any] = self._order | self._history.settings()
        found["budget"] = str(self._spec.budget_at(0))
        if (mix := self._spec.mix) is not None:
            caps = {self._parts[part].name: cap for part, cap in self._spec.stages.caps.items()}
            found |= {f"mix's {key}": value for key, value in self._mixing.items()}
            found["mix's label"] = mix.label
            found["mix's max_epochs, in examples"] = (
                str(caps) if len(caps) <= _PARTS_NAMED else digest_of(caps)
            )
        keys = {
            "length": "length",
            "outline": "fingerprint",
            "sample": "sampled examples",
            "selection": "sampled examples, as its wrapper picks them",
            "blocks": "blocks' sizes",
        } | ({"tokens": "number of tokens"} if self._mixing else {})
        for key, words in keys.items():
            if len(self._parts) > _PARTS_NAMED:
                found[f"parts' {words}"] = digest_of([each.get(key) for each in self._described])
            else:
                found |= {_of(x["name"], words): x.get(key) for x in self._described}
        return found

    def _caps_before(self, position: int) -> dict[str | None, int]:
        """Those that have changed the stream by then."""
        stages = self._spec.stages
        withheld = (part for part, first in stages.withheld.items() if first < position)
        return {self._parts[part].name: stages.caps[part] for part in withheld}

    def state_at(self, position: int) -> dict[str, Any]:
        mix, caps = self._spec.mix, self._caps_before(position)
        parts = [
            each | ({"cap": caps[each["name"]]} if each["name"] in caps else {})
            for each in self._described
            if mix is None or mix.first_read.get(each["name"], sys.maxsize) < max(position, 1)
        ]
        fingerprint = copy.deepcopy(self._order) | self._mixing
        fingerprint |= {"stages": self._history.saved_at(position), "parts": parts}
        if (budget := self._spec.budget_at(position)) is not None:
            fingerprint["budget"] = budget
        return {"version": STATE_VERSION, "position": position, "fingerprint": fingerprint}

    def position_in(self, state: Any) -> int:
        """The position in a saved state, if it is a position in this stream."""
        version = check_state(state, ("position", "fingerprint"), STATE_VERSION, "Loader")
        position, saved = count_in(state, "position"), state["fingerprint"]
        try:
            differences = [
                *_changes(saved, self._order, {"seed": "the seed", "shuffle": "shuffle"})
            ]
            differences += _changes(
                _MIX_DEFAULTS | dict(saved),
                _MIX_DEFAULTS | self._mixing,
                {"unit": "the mix's unit", "exact": "the mix's exact"},
            )
            parts = [] if version == 1 else saved["parts"]
            if version == 1:
                fix = TO_ADD_A_STAGE.format(position) * (bool(self._mixing) and not differences)
                differences += self._differences_from_v1(saved, position)
            else:
                differences += self._history.differences(saved["stages"], position)
                differences += self._differences_in_parts(parts)
                fix = self._history.advice(saved["stages"], position)
            if not differences and (change := self._change_of_budget(saved, position)):
                differences, fix = [change], " A state needs the same Budget and lengths."
            if not differences:  # or the caps may well bind elsewhere, through no fault of theirs
                differences += self._differences_in_caps(parts, position)
                fix = " A part's max_epochs can change only until it has withheld an example."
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

    def _change_of_budget(self, saved: Mapping[str, Any], position: int) -> str | None:
        then, now = saved.get("budget"), self._spec.budget_at(position)
        if then is None or now is None:
            return None if then is now else f"it was saved with{'out' * (then is None)} a Budget"
        if then["rows"] != now["rows"]:
            return f"the rows for each length were {then['rows']} and are now {now['rows']}"
        if then["members"] != now["members"]:
            return "some examples have other lengths"
        if list(then["given"]) != now["given"]:
            return "with other epochs or another remainder, a bucket has had its last batch"
        return None

    def _differences_in_caps(self, parts: Sequence[Mapping[str, Any]], position: int) -> list[str]:
        then, now = {x["name"]: x["cap"] for x in parts if "cap" in x}, self._caps_before(position)
        if then == now:
            return []
        caps = self._spec.stages.caps
        changed = [
            f"{name_part(name)} has rested since it gave {then[name]} examples, so its max_epochs "
            f"must stay {_epochs_for(then[name], len(reader))}"
            for number, (name, reader, *_) in enumerate(self._parts)
            if name in then and then[name] != caps.get(number)
        ]
        too_low = [
            f"{name_part(name)} has given more than the {cap} examples that its max_epochs allows"
            for name, cap in now.items()
            if name not in then
        ]
        # Only the first of those is sure, since the stream is another from there on.
        return changed or too_low[:1] or ["other parts had reached their max_epochs"]

    def _differences_in_parts(self, parts: Sequence[Mapping[str, Any]]) -> Iterator[str]:
        by_name = {each["name"]: each for each in parts}
        for part, now in zip(self._parts, self._described):
            if (then := by_name.get(part.name)) is None:
                continue
            words = {"length": "length", "outline": "fingerprint", "blocks": "blocks' sizes"}
            if "tokens" in then and "tokens" in now:
                words["tokens"] = "number of tokens"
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
                    printable(name_part(part.name)),
                )

    def _differences_from_v1(self, saved: Mapping[str, Any], position: int) -> Iterator[str]:
        """It has had one stage, which must be the first."""
        schedule = self._spec.weights or {}
        for start in [start for start in schedule if 0 < start < position][:1]:
            yield f"the stream had one stage, and now has another from position {start}"
        weights = schedule.get(0)
        parts = [part for part in self._parts if weights is None or part.name in weights]
        lengths = [len(part.reader) for part in parts]
        outlines = [part.reader.identity.metadata_digest for part in parts]
        if weights is None:
            now = {
                "length": None if lengths[0] == sys.maxsize else lengths[0],
                "source": outlines[0],
            }
        else:
            whole = as_whole_numbers(weights)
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


def _epochs_for(examples: int, length: int) -> str:
    """A short `max_epochs` that allows exactly so many examples."""
    scale = 1
    while (scaled := -(-examples * scale // length)) * length // scale != examples:
        scale *= 10
    return str(scaled if scale == 1 else scaled / scale)


def _changes(
    then: Mapping[str, Any], now: Mapping[str, Any], words: Mapping[str, str]
) -> Iterator[str]:
    for key, subject in words.items():
        if then.get(key) != now.get(key):
            yield f"{subject} was {then.get(key)!r} and is now {now.get(key)!r}"


def _of(name: str | None, what: str) -> str:
    return f"source's {what}" if name is None else f"{what} of {name_part(name)}"
