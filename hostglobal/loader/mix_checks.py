"""Mixes that would run, but are unlikely to be what their writers meant.

`check_parts` refuses parts that do not belong together, unless `allow` names the reason.
`warn_of_drift` names the parts to which the rounding of many short stages is unfair.
"""

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.base.errors import ConfigError, printable
from hostglobal.data.identity import MIXED_TOKENIZERS, vocabulary_clash
from hostglobal.data.views.grids import refuse_reordered_grids
from hostglobal.loader.mix import name_part
from hostglobal.loader.order.mix import Stages
from hostglobal.loader.parts import Part

logger = logging.getLogger("hostglobal")

REPEATED_DOCUMENTS = "repeated-documents"
_TOLERATED_DRIFT = 0.05  # of a part's share
_PARTS_NAMED = 4


def check_parts(parts: Sequence[Part], allowed: Collection[str]) -> None:
    """Refuses parts that do not belong in one mix. Each of `parts` is read by some stage."""
    if len(parts) == 1:
        return
    refuse_reordered_grids([part.dataset for part in parts], "mix")
    if MIXED_TOKENIZERS not in allowed:
        clash = vocabulary_clash({name_part(part.name): part.dataset.identity for part in parts})
        if clash is not None:
            raise ConfigError(
                f"{clash.removesuffix('.')}. Give every part the same tokenizer; or if the model "
                f'tells the parts apart, pass allow="{MIXED_TOKENIZERS}" to the loader.'
            )
    if REPEATED_DOCUMENTS not in allowed:
        _check_documents_differ(parts)


def _check_documents_differ(parts: Sequence[Part]) -> None:
    """Refuses two parts that pack the same documents, perhaps to different lengths."""
    first_with_digest: dict[str, Part] = {}
    for part in parts:
        digest = part.dataset.identity.documents_digest
        if digest is None:
            continue
        first = first_with_digest.setdefault(digest, part)
        if first is not part:
            split = 'documents.split({"short": 0.9, "long": 0.1}, by=None)'
            raise repeated_documents(first, part, split)


def repeated_documents(one: Part, other: Part, split: str) -> ConfigError:
    """The error for two parts with the same documents. `split` shows how to divide them."""
    return ConfigError(
        f"{name_part(one.name)} and {name_part(other.name)} pack the same documents. Each part has "
        "its own order, so one would repeat what the other has given, however few epochs each has "
        f"had. Give each its own documents, as in {split}, and pack those; or to repeat them, pass "
        f'allow="{REPEATED_DOCUMENTS}" to the loader.'
    )


class _Drift(NamedTuple):
    """What a part has given before a position, and what its weights have asked for."""

    part: int
    position: int
    given: int
    due: float

    @property
    def size(self) -> float:
        return abs(self.given - self.due)


def warn_of_drift(parts: Sequence[Part], stages: Stages) -> None:
    """Names the parts that miss their shares because each stage rounds their counts anew."""
    # Even one stage may be off by half an example for each halving of the parts.
    rounding_in_one_stage = 1 + max(2, (len(parts) - 1).bit_length()) / 2

    worst: dict[int, _Drift] = {}
    for position, counts, dues in stages.totals:
        tolerated = np.maximum(rounding_in_one_stage, _TOLERATED_DRIFT * dues)
        for part in np.flatnonzero(np.abs(counts - dues) > tolerated).tolist():
            drift = _Drift(part, position, counts[part], dues[part])
            if part not in worst or drift.size > worst[part].size:
                worst[part] = drift
    if not worst:
        return

    most_starved_first = sorted(worst.values(), key=lambda drift: drift.given / drift.due)
    findings = [
        f"{name_part(parts[drift.part].name)} gives {drift.given:,} examples before position "
        f"{drift.position:,}, where its weights ask for {drift.due:,.0f}"
        for drift in most_starved_first[:_PARTS_NAMED]
    ]
    if len(worst) > _PARTS_NAMED:
        findings.append(f"{len(worst) - _PARTS_NAMED} more parts drift")
    logger.warning(
        "In this mix, %s. The run has exact=False, by its argument or by its restored state, so "
        "each stage rounds the parts' counts anew. A new run with exact=True gives every share.",
        printable("; ".join(findings)),
    )
