"""How a loader's data differs from that of a saved state, and the `allow` name for that change.

restoring.py feeds a `DataChanges` with each comparison. It then has the sentences for the error,
and a digest of all that differs. Since `allow` must quote that digest, it lets one change pass and
no later one.
"""

import logging
from collections.abc import Mapping
from typing import Any

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import printable
from hostglobal.data.examples.digests import differing_digests
from hostglobal.loader.mix import name_part
from hostglobal.loader.parts import Part
from hostglobal.loader.released_states import version_1_fingerprint
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.state import KEYS_OF_NAMED_DIGESTS, WORDS, Description, of_part

logger = logging.getLogger("hostglobal")

_LAST_VERSION_OF_0_1 = 3  # a later state was saved with the present defaults
_KEYS_OF_CONTENTS = ("sample", "selection")
_KEYS_THAT_DECIDE_TURNS = ("length", "tokens")


class DataChanges:
    """Collects the differences. They depend on neither the position nor the topology."""

    def __init__(self) -> None:
        self.sentences: list[str] = []
        self.alters_turns = False  # whether the past cannot be worked out from the present data
        self._facts: list[Any] = []  # JSON of each value that differs, as it was and as it is
        self._earlier_defaults: set[str] = set()
        self._only_samples_differ = True
        self._has_other_waves = False
        self.parts: set[str | None] = set()  # the names of those that differ

    @property
    def allow_name(self) -> str:
        """What `allow` must have for this one change."""
        return f"changed-data:{digest_of(self._facts)}"

    def advice(self, version: int) -> str:
        """Every way to go on from a state of that version, as sentences that start with a space."""
        advice = ""
        if self._only_samples_differ:
            advice += ' If its examples are random or changed by design, pass check="shapes".'
        if self._earlier_defaults and version <= _LAST_VERSION_OF_0_1:
            advice += (
                " If it was saved before hostglobal 0.2, the cause may be a default that has "
                "changed since. These arguments give the earlier examples: "
                f"{', '.join(sorted(self._earlier_defaults))}."
            )
        advice += (
            f' To go on with the data as it is now, pass allow="{self.allow_name}" to the loader. '
            "Each part then goes on from its count, or starts a new epoch if its length has "
            "changed."
        )
        if self._has_other_waves:
            advice += (
                " A Rolling whose files keep their names does so within its present wave, and "
                "reads no earlier wave again in this epoch."
            )
        return advice

    def compare_part(self, part: Part, then: Description, now: Description) -> None:
        """Adds how a part's saved description differs from its present one."""
        # Each value is a pair: as it was, and as it is.
        changed = {
            key: [then.get(key), now.get(key)]
            for key in WORDS
            if _differs(key, then.get(key), now.get(key))
        }

        # A sample that differs from one reading to the next shows nothing.
        if "sample" in changed and part.dataset.identity.content_digest() != now["sample"]:
            del changed["sample"]
            logger.warning(
                "%s gives other examples each time that it is read, so nothing shows whether this "
                "state was saved with the same data.",
                printable(name_part(part.name)),
            )

        # Only a leaf that both found to be steady tells anything, or rows that both sampled.
        for key in KEYS_OF_NAMED_DIGESTS:
            changed |= differing_digests(then.get(key, {}), now.get(key, {}))

        if changed:
            self._add_part(part, changed)

    def _add_part(self, part: Part, changed: Mapping[str, list[Any]]) -> None:
        """Adds the values of a part's description that have `changed`, and words them."""
        self._facts.append([part.name, changed])
        self.parts.add(part.name)
        self._earlier_defaults.update(part.dataset.identity.earlier_defaults)
        self.alters_turns |= any(key in changed for key in _KEYS_THAT_DECIDE_TURNS)

        # Samples differ whenever anything else does, so they are named only if nothing else is.
        samples = of_part(part.name, "sampled examples")
        plain_keys = [key for key in changed if key in WORDS and key not in _KEYS_OF_CONTENTS]
        if plain_keys:
            self._only_samples_differ = False
            for key in plain_keys:
                then, now = changed[key]
                subject = of_part(part.name, WORDS[key])
                then, now = ("unknown" if value is None else repr(value) for value in (then, now))
                self.sentences.append(f"the {subject} was {then} and is now {now}")
        elif "selection" in changed:
            self.sentences.append(f"the {samples} are others, as its wrapper picks")
        else:
            self.sentences.append(f"the {samples} are others, or in another order")

    def compare_buckets(self, saved_budget: Mapping[str, Any] | None, spec: StreamSpec) -> None:
        """Adds whether a `Budget` sorts the examples into other buckets than it did."""
        budget = spec.budget_at(spec.resumption.position)
        if saved_budget is None or budget is None or saved_budget["rows"] != budget["rows"]:
            return
        if saved_budget["members"] != budget["members"]:
            self._add(
                "some examples have other lengths", saved_budget["members"], budget["members"]
            )
            self.alters_turns = True

    def add_waves(self, changes: Mapping[str, list[Any]]) -> None:
        """Adds how a `Rolling` differs: a sentence for each thing, with its values then and now."""
        for sentence, (then, now) in changes.items():
            self._add(sentence, then, now)
            self._has_other_waves = True

    def add_lost_tokens(self) -> None:
        """Adds that the mix can no longer weigh by tokens."""
        self._add("the mix weighed by tokens, which a part no longer knows", "tokens", "examples")
        self.alters_turns = True

    def compare_version_1(self, saved: Mapping[str, Any], spec: StreamSpec) -> None:
        """Adds how a fingerprint of version 1 differs from the one that `spec` would have had."""
        now = version_1_fingerprint(spec)
        for key, words in (("length", "length"), ("source", "fingerprint")):
            if saved[key] != now[key]:
                sentence = f"the source's {words} was {saved[key]!r} and is now {now[key]!r}"
                self._add(sentence, saved[key], now[key])
                for part in spec.parts:
                    self._earlier_defaults.update(part.dataset.identity.earlier_defaults)
        self.alters_turns |= saved["length"] != now["length"]

    def _add(self, sentence: str, then: Any, now: Any) -> None:
        self.sentences.append(sentence)
        self._facts.append([then, now])
        self._only_samples_differ = False


def _differs(key: str, then: Any, now: Any) -> bool:
    """Whether two values of a description show a change. Not every state or loader has each key."""
    is_always_known = key in ("length", "outline")
    if not is_always_known and (then is None or now is None):
        return False
    return bool(then != now)
