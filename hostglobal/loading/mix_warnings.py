"""Mixes that run, but are unlikely to be what their writers meant."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hostglobal.loading.parts import Part
from hostglobal.order.mix import Stages

_TOLERATED_DRIFT = 0.05  # of a part's share
_PARTS_NAMED = 4


def mix_warnings(parts: Sequence[Part], stages: Stages, *, exact: bool) -> Iterator[str]:
    read = [parts[number] for number in np.unique(np.concatenate(stages.active))]
    if not exact:
        yield from _starved(parts, stages)
    yield from _packed_twice(read)
    yield from _other_vocabularies(read)


def _starved(parts: Sequence[Part], stages: Stages) -> Iterator[str]:
    """Each stage rounds its parts' counts anew, so short stages can round one way every time."""
    in_one_stage = 1 + max(2, (len(parts) - 1).bit_length()) / 2
    worst: dict[int, tuple[float, int, float, int]] = {}
    for position, counts, dues in stages.totals:
        drifts = np.abs(counts - dues)
        tolerated = np.maximum(in_one_stage, _TOLERATED_DRIFT * dues)
        for part in np.flatnonzero(drifts > tolerated).tolist():
            if part not in worst or drifts[part] > worst[part][0]:
                worst[part] = drifts[part], counts[part], dues[part], position
    if worst:
        by_harm = sorted(worst.items(), key=lambda item: item[1][1] / item[1][2])
        found = [
            f'part "{parts[part].name}" gives {count:,} examples before position {position:,}, '
            f"where its weights ask for {due:,.0f}"
            for part, (_, count, due, position) in by_harm[:_PARTS_NAMED]
        ]
        more = f", and {len(worst) - _PARTS_NAMED} more parts drift" * (len(worst) > _PARTS_NAMED)
        yield (
            f"In this mix, {'; '.join(found)}{more}. Each stage rounds the parts' counts anew. For "
            "a new run, pass exact=True, which carries the rounding into the next stage."
        )


def _packed_twice(parts: Sequence[Part]) -> Iterator[str]:
    by_documents: dict[str | None, list[str | None]] = {}
    for part in parts:
        by_documents.setdefault(part.reader.identity.documents_digest, []).append(part.name)
    if same := [names for digest, names in by_documents.items() if digest and len(names) > 1]:
        yield (
            f"The parts {_listed(same)} pack the same documents. Each part has its own order, so "
            "one repeats what another has given, however few epochs each has had. Give each its "
            'own documents, as in documents.split({"short": 0.9, "long": 0.1}), and pack those.'
        )


def _other_vocabularies(parts: Sequence[Part]) -> Iterator[str]:
    by_digest: dict[str, tuple[Any, list[str | None]]] = {}
    for part in parts:
        if (tokenizer := part.reader.identity.tokenizer) is not None:
            by_digest.setdefault(tokenizer.digest, (tokenizer, []))[1].append(part.name)
    groups: list[tuple[Any, list[str | None]]] = []
    for tokenizer, names in by_digest.values():
        if equal := [x for other, x in groups if other.vocabulary == tokenizer.vocabulary]:
            equal[0] += names
        else:
            groups.append((tokenizer, names))
    if len(groups) > 1:
        found = [
            f"{len(tokenizer.vocabulary):,} tokens for {_listed([names])}"
            for tokenizer, names in groups[:_PARTS_NAMED]
        ]
        yield (
            f"The parts of this mix have tokenizers with different vocabularies ({'; '.join(found)}"
            "), so one id may stand for different text. Give every part the same tokenizer."
        )


def _listed(groups: Sequence[Sequence[str | None]]) -> str:
    shown = [
        " and ".join(f'"{name}"' for name in names[:_PARTS_NAMED])
        + " and more" * (len(names) > _PARTS_NAMED)
        for names in groups[:_PARTS_NAMED]
    ]
    return ", and likewise ".join(shown)
