"""A loader's state: a position, and a fingerprint of the stream that leads up to it.

This module writes states, and `restoring.py` reads them. The fingerprint has `seed`, `shuffle`, and
- `stages`: see `stage_history.py`. The first is always there, and a later one once it has begun.
- `parts`: those of these stages, each with `name`, `length`, `outline` (its metadata digest),
  `sample` (its content digest), and for a wrapper of one of our sources, `selection`. Under
  `Blocks`, `shuffle` is `{"lanes": ...}`, and each part has a digest of its `blocks`' sizes. A
  class with no fingerprint has `leaves`: see `sampled_leaves.py`. Parquet, CSV, text and Arrow
  files have `rows`: see `data/formats/arrow/row_samples.py`.
- For a `Mix`, `unit` and `exact`. Where the unit is tokens, each part has its number of `tokens`. A
  part has a `cap`, in examples, once its `max_epochs` has withheld one.
- Under a `Budget`, `budget`: the `rows` for each length, a digest of the buckets' `members`, and
  how many examples each bucket has `given`.
- A part that is a `Rolling` has no length, and has `waves`: see `wave_changes.py`.
- In a run that was changed while it ran, `steered`: see `steering/saved.py`.
- In a run whose data has changed, perhaps `resumed`: see `resumption.py`.

A state is of version 7 if it has excluded records or a wave's `other_tokens`, of version 6 if it
has `steered` or weighs by targets, of version 5 if it has `waves`, of version 4 if it has `leaves`,
`rows` or `resumed`, and otherwise of version 3. Version 2 lacks `unit`, `exact`, `cap` and
`budget`, and has every stage's weights in full. For version 1, see
`released_states.py`.
"""

import copy
import logging
from collections.abc import Callable
from typing import Any

from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.base.errors import printable
from hostglobal.data.examples.digests import joined_row_digests
from hostglobal.loader.mix import name_part
from hostglobal.loader.parts import Part
from hostglobal.loader.rolling.waves import Waves
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.stage_history import StageHistory
from hostglobal.loader.steering.changes import Steering
from hostglobal.loader.steering.saved import as_json
from hostglobal.loader.wave_changes import describe_listing, describe_progress
from hostglobal.stream.agreement.messages import SAMPLED_EXAMPLES, SAMPLED_LEAF

logger = logging.getLogger("hostglobal")

NEWEST_VERSION = 7
_PARTS_NAMED = 8  # for more, hosts compare one digest, so that their message stays small

# Keys of a description that hold digests by name. Only a digest that both sides have is compared.
KEYS_OF_NAMED_DIGESTS = ("leaves", "rows")

Description = dict[str, Any]  # of one part, as a state has it
SampleLeaves = Callable[[Part], dict[str, str]]

# What messages call each key of a description.
WORDS = {
    "length": "length",
    "outline": "fingerprint",
    "sample": SAMPLED_EXAMPLES,
    "selection": f"{SAMPLED_EXAMPLES}, as its wrapper picks them",
    "blocks": "blocks' sizes",
    "tokens": "number of tokens",
}


class StreamIdentity:
    """What tells one stream from another. No example is read if `sample_leaves` is None.

    It holds what is the same whichever order a state selects, so its methods take the `spec` in
    force.
    """

    def __init__(self, spec: StreamSpec, sample_leaves: SampleLeaves | None) -> None:
        shuffle = spec.shuffle
        self.order = {
            "seed": spec.seed,
            "shuffle": shuffle if isinstance(shuffle, bool) else {"lanes": shuffle.lanes},
        }
        self.history = StageHistory(spec.weights)
        self.has_samples = sample_leaves is not None

        self.descriptions: dict[str | None, Description] = {}
        self._unknown_parts: list[str | None] = []
        for part in spec.parts:
            description = _describe(part, sample_leaves)
            if spec.mix.unit != "examples":
                description["tokens"] = spec.part_sizes[part.name].tokens
            self.descriptions[part.name] = description
            if sample_leaves is not None and _is_unknown(part, description):
                self._unknown_parts.append(part.name)

    def warn_if_unknown(self) -> None:
        """Says, once, that some source cannot be told from another of its length."""
        if not self._unknown_parts:
            return
        first, *others = self._unknown_parts
        self._unknown_parts = []
        subject = name_part(first)
        if others:
            subject += f", like {len(others)} more,"
        logger.warning(
            "%s has no `fingerprint`, and no leaf that is the same each time that it is read, so "
            "nothing shows whether this state was saved with the same data. Give its class a "
            "`fingerprint` attribute, such as its list of files.",
            printable(subject),
        )

    def settings(self, spec: StreamSpec) -> dict[str, Any]:
        """What hosts compare before the first step."""
        settings: dict[str, Any] = self.order | self.history.settings()
        settings["budget"] = str(spec.budget_at(spec.resumption.position))
        settings["place at which the data changed"] = digest_of(spec.resumption.as_json())
        settings["changes made to the running loader"] = _words_for(spec.steering)
        if not spec.mix.is_bare:
            by_number = spec.mix.caps(spec.part_sizes, spec.resumption)
            caps = {spec.parts[part].name: cap for part, cap in by_number.items()}
            settings["mix's unit"] = spec.mix.unit
            settings["mix's exact"] = spec.mix.exact
            settings["mix's label"] = spec.mix.label
            settings["mix's max_epochs, in examples"] = (
                str(caps) if len(caps) <= _PARTS_NAMED else digest_of(caps)
            )
        return settings | self._settings_of_parts() | self._settings_of_rows()

    def _settings_of_parts(self) -> dict[str, Any]:
        """The parts' descriptions, but for their samples of rows."""
        settings: dict[str, Any] = {}
        has_many_parts = len(self.descriptions) > _PARTS_NAMED
        for key, words in WORDS.items():
            values = {name: part.get(key) for name, part in self.descriptions.items()}
            if has_many_parts:
                settings[f"parts' {words}"] = digest_of(list(values.values()))
            else:
                settings |= {of_part(name, words): value for name, value in values.items()}

        for name, description in self.descriptions.items():
            if "waves" in description:
                settings[of_part(name, "arguments of Rolling")] = {
                    key: description["waves"][key] for key in ("files", "seed")
                }

        # Each leaf is a setting of its own, since only the hosts that have it compare it.
        for name, description in self.descriptions.items():
            for leaf, digest in description.get("leaves", {}).items():
                settings[f"{SAMPLED_LEAF}{leaf} of {name_part(name)}"] = digest
        return settings

    def _settings_of_rows(self) -> dict[str, Any]:
        """The samples of rows. As with a leaf, only the hosts that have one compare it."""
        by_part = {
            name_part(name): description.get("rows", {})
            for name, description in self.descriptions.items()
        }
        if len(by_part) > _PARTS_NAMED:
            by_part = {"the parts": joined_row_digests(list(by_part.values()))}

        settings = {}
        for subject, digests in by_part.items():
            for sample, digest in digests.items():
                if digest is not None:
                    settings[f"{SAMPLED_LEAF}values in {sample} of {subject}"] = digest
        return settings

    def state_at(self, spec: StreamSpec, position: int) -> dict[str, Any]:
        """The state of a loader that is at `position` of that stream."""
        parts = self._parts_read_before(spec, position)
        fingerprint: dict[str, Any] = copy.deepcopy(self.order)
        if not spec.mix.is_bare:
            fingerprint |= {"unit": spec.mix.unit, "exact": spec.mix.exact}
        fingerprint |= {"stages": self.history.saved_at(position), "parts": parts}
        budget = spec.budget_at(position)
        if budget is not None:
            fingerprint["budget"] = budget
        if spec.resumption.position:
            fingerprint["resumed"] = spec.resumption.as_json()
        if not spec.steering.is_empty:
            fingerprint["steered"] = as_json(spec.steering, list(spec.part_sizes), spec.holders)

        # A state has the lowest version that can hold it, so that an earlier release may read it.
        has_named_digests = any(key in part for part in parts for key in KEYS_OF_NAMED_DIGESTS)
        version = 4 if has_named_digests or "resumed" in fingerprint else 3
        if any("waves" in part for part in parts):
            version = 5
        if "steered" in fingerprint or spec.mix.unit == "targets":
            version = 6
        has_other_tokens = any("other_tokens" in part.get("waves", ()) for part in parts)
        if has_other_tokens or spec.steering.exclusions.calls or spec.steering.uncounted:
            version = 7
        return {"version": version, "position": position, "fingerprint": fingerprint}

    def _parts_read_before(self, spec: StreamSpec, position: int) -> list[Description]:
        """Copies of the descriptions of the parts whose stages have begun.

        The other parts have had no effect yet, so they may still change.
        """
        caps = caps_before(spec, position)
        progress = self._progress_of_waves(spec, position)
        parts = []
        for name, description in self.descriptions.items():
            first_read = spec.mix.first_read.get(name)
            if first_read is None or first_read >= max(position, 1):
                continue
            part = dict(description)
            for key in KEYS_OF_NAMED_DIGESTS:
                if key in part:
                    part[key] = dict(part[key])
            if name in caps:
                part["cap"] = caps[name]
            if "waves" in part:
                part["waves"] = part["waves"] | progress.get(name, {})
            parts.append(part)
        return parts

    def _progress_of_waves(self, spec: StreamSpec, position: int) -> dict[str | None, Any]:
        """How far each `Rolling` has come, by its name. At position 0, none has built a wave."""
        if not isinstance(spec, RollingSpec) or not position:
            return {}
        counts = spec.counts(position).tolist()
        return {
            spec.parts[part].name: describe_progress(
                timeline,
                counts[part],
                with_sample=self.has_samples,
                with_other_tokens=spec.mix.unit == "tokens",
            )
            for part, timeline in spec.timelines.items()
        }


def _words_for(steering: Steering) -> str:
    """What hosts compare of it. Their exclusions may differ even after they restore one state."""
    if steering.is_empty:
        return ""
    if not steering.exclusions.calls:
        return steering.digest
    return (
        f"{steering.digest}, with {len(steering.exclusions):,} excluded record(s). A loader keeps "
        "its own through a restore, so make a new one on every host"
    )


def caps_before(spec: StreamSpec, position: int) -> dict[str | None, int]:
    """The caps that have changed the stream before a position, by the part's name."""
    if not position:  # where the stages may not be laid out yet
        return {}
    stages = spec.stages
    withheld = [part for part, first in stages.withheld.items() if first < position]
    return {spec.parts[part].name: stages.caps[part] for part in withheld}


def of_part(name: str | None, what: str) -> str:
    """Names something of a part, as in "source's length", or 'length of part "web"'."""
    return f"source's {what}" if name is None else f"{what} of {name_part(name)}"


def _describe(part: Part, sample_leaves: SampleLeaves | None) -> Description:
    """Describes a part. With no `sample_leaves`, it leaves out all that would read an example."""
    identity = part.dataset.identity
    description: Description = {
        "name": part.name,
        "length": None if part.dataset.is_endless else len(part.dataset),
        "outline": identity.metadata_digest,
        "sample": None if sample_leaves is None else identity.content_digest(),
    }
    if part.block_rows is not None:
        description["blocks"] = digest_of_arrays([part.block_rows])
    if isinstance(part.dataset, Waves):
        description["waves"] = describe_listing(part.dataset)
    if sample_leaves is None:
        return description

    selection = identity.wrapper_digest()
    if selection is not None:
        description["selection"] = selection
    rows = identity.row_digests()
    if rows:
        description["rows"] = rows
    leaves = sample_leaves(part) if identity.has_unsampled_class else None
    if leaves:
        description["leaves"] = leaves
    return description


def _is_unknown(part: Part, description: Description) -> bool:
    """Whether a description has nothing but a length to tell its part from others by."""
    if description["sample"] is not None or "leaves" in description:
        return False
    return description["outline"] is None or part.dataset.identity.is_anonymous
