"""Reading a document's tokens, and the columns in which it says which of them are targets.

Other tools write a mask in one of two ways. *Flags* have a 1 for each target and a 0 for the rest.
*Labels* repeat each token that is a target, and have -100 for the rest.

This module only reads the column that it is told to, and raises `UnusableRecordError` if it cannot.
Which column is the mask, where the user has not said, is judged in mask_choice.py.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.base.dtypes import convert
from hostglobal.base.errors import suggest
from hostglobal.data.text.findings import UnusableRecordError

LOSS_MASK = "loss_mask"
LABELS = "labels"
ATTENTION_MASK = "attention_mask"
LABEL_COLUMNS = (LABELS, "label_ids")
_FLAG_COLUMNS = (LOSS_MASK, "completion_mask", "assistant_masks", ATTENTION_MASK)

IGNORED_LABEL = -100  # as Hugging Face's trainers have it
ID_BOUND = 1 << 31

OR_NO_MASK = "mask=False to train on every token."  # how the advice of many errors ends
_FOR_TEXT = "Text goes through hg.sources.tokenized first."


def is_known_mask(name: Any) -> bool:
    """Whether trainers take a column of this name to say which tokens count."""
    return name in _FLAG_COLUMNS or name in LABEL_COLUMNS


def tokens_in(document: Mapping[str, Any], column: str) -> np.ndarray:
    """A document's token ids."""
    if column not in document:
        raise UnusableRecordError.of_missing_column(
            column, f"{suggest(column, document)} {_FOR_TEXT}"
        )
    tokens = whole_numbers(document[column], "iu", 0, ID_BOUND)
    if tokens is None:
        raise UnusableRecordError.of_record(
            f"has {document[column]!r:.60} for {column!r}, not a list of token ids. {_FOR_TEXT}"
        )
    return tokens


def stated_mask(document: Mapping[str, Any], name: str, tokens: np.ndarray) -> np.ndarray:
    """Which tokens are targets, by the flags or the labels in the column `name`."""
    if name not in document:
        raise UnusableRecordError.of_missing_column(name, suggest(name, document))
    given = document[name]
    mask = whole_numbers(given, "biuf", 0, 2)

    # A column that is named for labels may have flags, unless its zeros and ones are the tokens.
    is_named_for_labels = name in LABEL_COLUMNS
    if is_named_for_labels and (mask is None or np.array_equal(mask, tokens)):
        mask = _mask_of_any_labels(given, tokens)
    elif mask is None:
        # Under any other name, labels are known by being the tokens themselves.
        labels = per_token(given, tokens)
        if labels is not None and ((labels == IGNORED_LABEL) | (labels == tokens)).all():
            mask = labels != IGNORED_LABEL

    if mask is None or len(mask) != len(tokens):
        wanted = "a 0 or a 1, or else the token or -100,"
        if is_named_for_labels:
            wanted = "the token or -100"
        raise UnusableRecordError.of_record(
            f"has {given!r:.60} for {name!r}, but needs {wanted} for each of its "
            f"{len(tokens)} tokens."
        )
    return mask.astype(bool)


def _mask_of_any_labels(given: Any, tokens: np.ndarray) -> np.ndarray | None:
    """Where some labels are not -100, or None unless they have that or an id for each token."""
    labels = whole_numbers(given, "iuf", IGNORED_LABEL, ID_BOUND)
    if labels is None or len(labels) != len(tokens):
        return None
    refuse_if_shifted(labels, tokens)
    is_target: np.ndarray = labels != IGNORED_LABEL
    return None if (labels[is_target] < 0).any() else is_target


def refuse_if_shifted(labels: np.ndarray, tokens: np.ndarray) -> None:
    """Raises if each label is the next token, which would put the mask one place out."""
    is_target = labels[:-1] != IGNORED_LABEL
    is_own = labels[:-1] == tokens[:-1]
    is_next = labels[:-1] == tokens[1:]
    if is_next[is_target].all() and not is_own[is_target].all():
        raise UnusableRecordError.of_part(
            "the labels",
            "are shifted: each is the next token. Give each token its own id or -100, since Pack "
            f"does the shifting; or pass {OR_NO_MASK}",
        )


def kept_by(document: Mapping[str, Any], name: str, tokens: np.ndarray) -> np.ndarray | None:
    """Which tokens a column that is named like a mask keeps. None if it is not about them."""
    values = whole_numbers(document.get(name), "biuf", IGNORED_LABEL, ID_BOUND)
    if values is None or len(values) != len(tokens):
        return None
    filler = IGNORED_LABEL if name in LABEL_COLUMNS else 0
    is_kept: np.ndarray = values != filler
    return is_kept


def per_token(value: Any, tokens: np.ndarray) -> np.ndarray | None:
    """`value` as an array, if it has a finite number for each token; otherwise None."""
    try:
        if len(value) != len(tokens):
            return None
        values = convert(value)
    except (ValueError, TypeError):
        return None
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        return None
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return None
    return values


def whole_numbers(value: Any, kinds: str, least: int, bound: int) -> np.ndarray | None:
    """`value` as an array, if it is a list of whole numbers from `least` and below `bound`.

    `kinds` has numpy's letter for each kind of dtype that it may have.
    """
    try:
        values = convert(value)
    except (ValueError, TypeError):
        return None
    if values.shape == (0,):  # whose dtype says nothing
        return np.zeros(0, np.int32)
    if values.ndim != 1 or values.dtype.kind not in kinds:
        return None
    if values.dtype.kind == "f" and (values % 1).any():
        return None
    if int(values.min()) < least or int(values.max()) >= bound:
        return None
    return values
