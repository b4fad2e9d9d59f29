"""Finds columns that hold a mask, under a name that `Pack` does not know.

One document proves little: a list of scores may have its length by chance, and its tags may all be
0 or 1. So the survey gathers `Evidence` about each column, and it is judged for the whole source.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.data.text import masks
from hostglobal.data.text.boundaries import is_about_boundaries
from hostglobal.data.text.findings import RECORD, BadTextError

# Tokenizers add these, and their zeros are ordinary tokens.
_NOT_ABOUT_TARGETS = ("special_tokens_mask", "type_ids")


@dataclasses.dataclass
class Evidence:
    """What a shard's documents show about one column. The survey stores its fields."""

    first_at_odds: int | None = None  # the first document in which it leaves out a target
    keeps_a_token: bool = False
    has_ignored_label: bool = False  # a -100, which means nothing else
    has_other_values: bool = False  # that no mask could have
    needs_converting: bool = False  # so that `mask=` cannot read it

    def add(
        self, number: int, name: str, given: Any, tokens: np.ndarray, mask: np.ndarray | None
    ) -> None:
        """Takes in one document's value. `mask` is the one that the document has, or None."""
        values = masks.per_token(given, tokens)
        is_kept = None if values is None else self._kept(name, values, tokens, mask is not None)
        if is_kept is None:
            self.has_other_values = True
            return

        self.keeps_a_token |= bool(is_kept.any())
        is_at_odds = ~is_kept if mask is None else mask & ~is_kept
        if self.first_at_odds is None and is_at_odds[1:].any():  # nothing predicts the first token
            self.first_at_odds = number

    def _kept(
        self, name: str, values: np.ndarray, tokens: np.ndarray, has_mask: bool
    ) -> np.ndarray | None:
        """Which tokens the values keep as targets, or None if they are no kind of mask."""
        is_kept: np.ndarray = values != 0
        if (values[is_kept] == 1).all():
            return is_kept

        # Labels repeat the tokens, or the next tokens, and have a filler in other places.
        is_filler = values < 0 if (values < 0).any() else (values == 0) & (tokens != 0)
        is_ignored = values == masks.IGNORED_LABEL
        if (is_filler | (values == tokens)).all():
            self.has_ignored_label |= bool(is_ignored.any())
            self.needs_converting |= bool((is_filler & ~is_ignored).any())
            return np.asarray(~is_filler)
        is_next = (values[:-1] == tokens[1:]) & ~is_filler[:-1]
        if is_next.any() and (is_filler[:-1] | is_next).all():
            self.has_ignored_label |= bool(is_ignored.any())
            self.needs_converting = True
            return np.append(False, ~is_filler[:-1])

        # Beside a mask, other labels are those of a second task.
        if is_ignored.any() and not has_mask and not (values % 1).any():
            self.has_ignored_label = True
            self.needs_converting = True
            return np.asarray(~is_ignored)

        are_weights = values.min() >= 0 and (values.max() <= 1 or _is_named_for_loss(name))
        if are_weights:
            self.needs_converting = True
            return is_kept
        return None


def gather(
    evidence: dict[str, Evidence],
    number: int,
    document: Mapping[str, Any],
    column: str,
    tokens: np.ndarray,
    mask: np.ndarray | None,
) -> None:
    """Adds what the document `number` shows to the `evidence` about each of its other columns."""
    for key, given in document.items():
        name = str(key)
        if name == column or given is None or isinstance(given, str | bytes | dict):
            continue
        if name not in evidence:
            is_known = masks.is_known_mask(name) or is_about_boundaries(name)
            if is_known or name.endswith(_NOT_ABOUT_TARGETS):
                continue
            evidence[name] = Evidence()
        evidence[name].add(number, name, given, tokens, mask)


def refusal(name: str, of_shards: list[Evidence], chosen: str | None) -> BadTextError | None:
    """The error for a column that leaves out a target, unless it is about something else.

    `chosen` is the name of the mask that the documents have, if any.
    """
    has_ignored_label = any(each.has_ignored_label for each in of_shards)
    keeps_a_token = any(each.keeps_a_token for each in of_shards)
    always_fits = not any(each.has_other_values for each in of_shards)
    if chosen is None:
        is_a_mask = has_ignored_label or (always_fits and keeps_a_token)
    else:
        # Beside a mask, zeros and ones may well mark something else, such as an image's tokens.
        is_about_loss = has_ignored_label or _is_named_for_loss(name)
        is_a_mask = is_about_loss and always_fits and keeps_a_token
    if not is_a_mask:
        return None

    fix = f"Pass mask={name!r}"
    if any(each.needs_converting for each in of_shards):
        fix = (
            "Use map to make a column with a 1 for each token that it keeps and a 0 for the "
            "others, and name that with mask="
        )
    if chosen is None:
        return BadTextError(
            f"{name!r} of {RECORD} looks like a mask that leaves some tokens out, but Pack would "
            f"train on them, even if they are prompts or padding. {fix} to train only on the "
            f"rest, or pass {masks.OR_NO_MASK}"
        )
    return BadTextError(
        f"{name!r} of {RECORD} leaves out some tokens that are targets by its {chosen!r}. {fix} "
        f"if it is right, or pass mask={chosen!r}, or {masks.OR_NO_MASK}"
    )


def _is_named_for_loss(name: str) -> bool:
    return "weight" in name or "loss_" in name
