"""Refuses documents that hold more than one sequence: padded ones, and ones packed already.

`Pack` makes one segment of a document, in which each token attends to all before it. So whatever
is no part of the same text does harm if a target follows it, and none otherwise.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hostglobal.data.text import masks
from hostglobal.data.text.findings import UnusableRecordError

# The names under which other packers say where their documents start.
# Each group is named for the form of that column's values.
_BOUNDARY_COLUMN = re.compile(
    r"(?P<positions>(.*_)?position(s|_ids)?)"
    r"|(?P<ids>(.*_)?(segmentation|(segment|sequence|seq|document|doc)_(ids|idx)))"
    r"|(?P<offsets>cu_(seq|doc)_?lens(_.*)?)"
    r"|(?P<lengths>(.*_)?(segment|sequence|seq|document|doc)_?len(gth)?s)"
)


def is_about_boundaries(name: str) -> bool:
    """Whether a column's name is one under which packers say where documents start."""
    return _BOUNDARY_COLUMN.fullmatch(name) is not None


def check_is_one_sequence(document: Mapping[str, Any], column: str, tokens: np.ndarray) -> None:
    """Refuses a document if padding, or another document, would count as part of it."""
    names = [name for name in document if name != column and is_about_boundaries(str(name))]

    # A mask of attention may show padding, or may number the documents.
    attention = masks.per_token(document.get(masks.ATTENTION_MASK), tokens)
    if attention is not None and (attention != 1).any():
        _check_padding(document, column, tokens, attention != 0)
        names.append(masks.ATTENTION_MASK)

    for name in names:
        start = _second_start(name, document[name], tokens)
        if start is None:
            continue

        # Padding at the end often looks like one more document, but has no target.
        is_target = np.ones(len(tokens), bool)
        for mask_name in (masks.LOSS_MASK, masks.LABELS, masks.ATTENTION_MASK):
            is_kept = masks.kept_by(document, mask_name, tokens)
            if is_kept is not None:
                is_target &= is_kept
        if is_target[start:].any():
            raise UnusableRecordError.of_column(
                name,
                "shows that it is packed already: another document starts at "
                f"token {start}. Pack would make them one segment, so attention and a target would "
                "cross between them. Give Pack the separate documents, or give these rows to the "
                f"loader without Pack. {_how_to_pack_anyway(document, tokens)}",
            )


def _check_padding(
    document: Mapping[str, Any], column: str, tokens: np.ndarray, is_real: np.ndarray
) -> None:
    """Raises for padding that no choice of a mask makes harmless."""
    problem = None
    if (is_real[1:] & ~is_real[:-1]).any():
        problem = "real tokens would attend to the padding before them"
    else:
        for name in document:
            if name == column or not masks.is_known_mask(name):
                continue
            is_kept = masks.kept_by(document, name, tokens)
            if is_kept is None:
                continue
            keeps_padding = (is_kept & ~is_real).any()
            leaves_out_a_prompt = (is_real & ~is_kept)[1:].any()
            if keeps_padding and leaves_out_a_prompt:
                problem = f"its {name!r} makes targets of the padding"

    if problem is not None:
        raise UnusableRecordError.of_column(
            masks.ATTENTION_MASK,
            f"shows that it is padded, and {problem}. "
            "Tokenize without padding, or use map to keep only the places where "
            f"{masks.ATTENTION_MASK!r} is 1, in each column that has a value for each token. "
            f"{_how_to_pack_anyway(document, tokens)}",
        )


def _second_start(name: str, given: Any, tokens: np.ndarray) -> int | None:
    """The place of the token with which a second document starts, by the column `name`."""
    values = masks.whole_numbers(given, "biuf", -masks.ID_BOUND, masks.ID_BOUND)
    if values is None or len(values) < 2:
        return None
    values = values.astype(np.int64)

    # The only column with any other name is the mask of attention.
    match = _BOUNDARY_COLUMN.fullmatch(name)
    form = "ids" if match is None else match.lastgroup

    if form == "lengths":
        starts = np.cumsum(values)[:-1]
    elif form == "offsets":
        starts = values[:-1]
    elif len(values) != len(tokens):
        return None
    elif form == "ids":
        starts = np.flatnonzero(np.diff(values)) + 1
    else:
        # Positions may stand still or jump ahead within a document, but never go back.
        starts = np.flatnonzero(np.diff(values) < 0) + 1

    starts = starts[(starts > 0) & (starts < len(tokens))]
    return int(starts[0]) if len(starts) else None


def _how_to_pack_anyway(document: Mapping[str, Any], tokens: np.ndarray) -> str:
    """Advice on how to get such rows after all, as a run that began with them must."""
    advice = "To pack each record as it is, state the mask:"
    for name in (masks.LOSS_MASK, masks.LABELS):
        if masks.kept_by(document, name, tokens) is not None:
            return f"{advice} mask={name!r}, or {masks.OR_NO_MASK}"
    return f"{advice} the name of its column, or {masks.OR_NO_MASK}"
