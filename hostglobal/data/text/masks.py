"""Reading a document's tokens, and the columns in which it says which of them are targets.

Other tools write a mask in one of two ways. *Flags* have a 1 for each target and a 0 for the rest.
*Labels* repeat each token that is a target, and have -100 for the rest.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.base.dtypes import convert
from hostglobal.base.errors import suggest
from hostglobal.data.text.findings import RECORD, BadTextError

LOSS_MASK = "loss_mask"
LABELS = "labels"
ATTENTION_MASK = "attention_mask"
IGNORED_LABEL = -100  # as Hugging Face's trainers have it
ID_BOUND = 1 << 31
OR_NO_MASK = "mask=False to train on every token."

_LABEL_COLUMNS = (LABELS, "label_ids")
_FLAG_COLUMNS = ("completion_mask", "assistant_masks", ATTENTION_MASK)
_NOT_ABOUT_TARGETS = ("special_tokens_mask",)  # its zeros are the ordinary tokens
_FOR_TEXT = "Text goes through hg.sources.tokenized first."


def tokens_in(document: Mapping[str, Any], column: str) -> np.ndarray:
    """A document's token ids. Like the other functions here, it raises `BadTextError`."""
    if column not in document:
        choices = suggest(column, document)
        raise BadTextError.of_record(f"has no column {column!r}. {choices} {_FOR_TEXT}")
    tokens = whole_numbers(document[column], "iu", 0, ID_BOUND)
    if tokens is None:
        raise BadTextError.of_record(
            f"has {document[column]!r:.60} for {column!r}, not a list of token ids. {_FOR_TEXT}"
        )
    return tokens


def stated_mask(document: Mapping[str, Any], name: str, tokens: np.ndarray) -> np.ndarray:
    """Which tokens are targets, by the column `name`."""
    if name not in document:
        raise BadTextError.of_record(f"has no column {name!r}. {suggest(name, document)}")
    given = document[name]
    mask = whole_numbers(given, "biuf", 0, 2)

    # Labels may be flags, unless their zeros and ones are the tokens themselves.
    may_be_labels = name in _LABEL_COLUMNS
    if may_be_labels and (mask is None or np.array_equal(mask, tokens)):
        mask = None
        labels = whole_numbers(given, "iuf", IGNORED_LABEL, ID_BOUND)
        if labels is not None and len(labels) == len(tokens):
            _refuse_if_shifted(labels, tokens)
            is_target = labels != IGNORED_LABEL
            mask = None if (labels[is_target] < 0).any() else is_target
    elif mask is None:
        # Under any other name, labels are known by being the tokens themselves.
        labels = per_token(given, tokens)
        if labels is not None and ((labels == IGNORED_LABEL) | (labels == tokens)).all():
            mask = labels != IGNORED_LABEL

    if mask is None or len(mask) != len(tokens):
        wanted = "the token or -100" if may_be_labels else "a 0 or a 1, or else the token or -100,"
        raise BadTextError.of_record(
            f"has {given!r:.60} for {name!r}, but needs {wanted} for each of its "
            f"{len(tokens)} tokens."
        )
    return mask.astype(bool)


def may_be_a_mask(name: Any) -> bool:
    """Whether a column's name suggests that it says which tokens are targets."""
    if name in _NOT_ABOUT_TARGETS:
        return False
    return name in _LABEL_COLUMNS or str(name).endswith(("mask", "masks"))


def is_known_mask(name: Any) -> bool:
    """Whether trainers take a column of this name to say which tokens count."""
    return name == LOSS_MASK or name in _LABEL_COLUMNS or name in _FLAG_COLUMNS


def default_mask(
    document: Mapping[str, Any], column: str, tokens: np.ndarray
) -> tuple[str | None, np.ndarray | None]:
    """The name and the values of the mask that a document has, where the user has named none.

    That is its `loss_mask`, or else its `labels`, or else none. It raises if that would make a
    target of a token that another of its columns leaves out.
    """
    others = [name for name in document if name not in (column, LOSS_MASK) and may_be_a_mask(name)]
    labels_mask = _mask_of_labels(document[LABELS], tokens) if LABELS in others else None

    chosen = None
    mask = None
    if document.get(LOSS_MASK) is not None:
        chosen = LOSS_MASK
        mask = stated_mask(document, LOSS_MASK, tokens)
    elif labels_mask is not None:
        chosen = LABELS
        mask = labels_mask

    # Beside a mask, a name that no trainer knows is taken to be about something else.
    if chosen is not None:
        others = [name for name in others if is_known_mask(name)]
    at_odds = [x for x in others if x != chosen and _leaves_out_a_target(document, x, tokens, mask)]
    if not at_odds:
        return chosen, mask

    # A mask of attention only leaves out padding, so any other is the likelier to be meant.
    name = min(at_odds, key=lambda each: each == ATTENTION_MASK)
    if chosen is None:
        raise BadTextError(
            f"{name!r} of {RECORD} leaves some tokens out, but Pack has no mask, so it would train "
            f"on them, even if they are prompts or padding. Pass mask={name!r} to train only on "
            f"the rest, or {OR_NO_MASK}"
        )
    raise BadTextError(
        f"{name!r} of {RECORD} leaves out some tokens that are targets by its {chosen!r}. Say "
        f"which is right, with mask={name!r} or mask={chosen!r}."
    )


def _mask_of_labels(given: Any, tokens: np.ndarray) -> np.ndarray | None:
    """None if the labels are not about these tokens, as a class or a translation is not."""
    labels = whole_numbers(given, "iuf", -ID_BOUND, ID_BOUND)
    if labels is None:
        return None
    is_target: np.ndarray = labels != IGNORED_LABEL
    if len(labels) != len(tokens) and is_target.all():
        return None

    if len(labels) == len(tokens):
        if not (is_target & (labels != tokens)).any():
            return is_target
        _refuse_if_shifted(labels, tokens)
    raise BadTextError(
        f"the labels of {RECORD} are not its {len(tokens)} tokens with -100 in some places, but "
        f"{given!r:.60}. Name the column that says which tokens are targets with mask=, or pass "
        f"{OR_NO_MASK}"
    )


def _refuse_if_shifted(labels: np.ndarray, tokens: np.ndarray) -> None:
    is_target = labels[:-1] != IGNORED_LABEL
    is_own = labels[:-1] == tokens[:-1]
    is_next = labels[:-1] == tokens[1:]
    if is_next[is_target].all() and not is_own[is_target].all():
        raise BadTextError(
            f"the labels of {RECORD} are shifted: each is the next token. Give each token its own "
            f"id or -100, since Pack does the shifting; or pass {OR_NO_MASK}"
        )


def _leaves_out_a_target(
    document: Mapping[str, Any], name: str, tokens: np.ndarray, mask: np.ndarray | None
) -> bool:
    """Whether the column `name` leaves out a token that `mask` keeps. None keeps them all."""
    is_kept = kept_by(document, name, tokens)
    if is_kept is None:
        return False
    if mask is None:
        return not is_kept.all()
    return bool((mask & ~is_kept)[1:].any())  # nothing predicts the first token


def kept_by(document: Mapping[str, Any], name: str, tokens: np.ndarray) -> np.ndarray | None:
    """Which tokens a column that is named like a mask keeps. None if it is not about them."""
    values = whole_numbers(document.get(name), "biuf", IGNORED_LABEL, ID_BOUND)
    if values is None or len(values) != len(tokens):
        return None
    is_kept: np.ndarray = values != (IGNORED_LABEL if name in _LABEL_COLUMNS else 0)
    return is_kept


def per_token(value: Any, tokens: np.ndarray) -> np.ndarray | None:
    """`value` as an array, if it has a finite number for each token."""
    try:
        if len(value) != len(tokens):
            return None
        values = convert(value)
    except (ValueError, TypeError):
        return None
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        return None
    return values if values.dtype.kind != "f" or np.isfinite(values).all() else None


def whole_numbers(value: Any, kinds: str, least: int, bound: int) -> np.ndarray | None:
    """`value` as an array, if it is a list of whole numbers from `least` and below `bound`."""
    try:
        values = convert(value)
    except (ValueError, TypeError):
        return None
    if values.shape == (0,):
        return np.zeros(0, np.int32)
    if values.ndim != 1 or values.dtype.kind not in kinds:
        return None
    is_whole = values.dtype.kind != "f" or not (values % 1).any()
    return values if is_whole and least <= int(values.min()) <= int(values.max()) < bound else None
