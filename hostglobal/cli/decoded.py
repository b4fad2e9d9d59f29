"""An example's values as text, for `show`."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import array_type

_MOST_VALUES = 16
_TOKENS = ("tokens", "input_ids")
_PACKED = ("inputs", "targets", "segment_ids", "loss_mask")
_CONTEXT = 8  # tokens; the text of one can depend on those before it


class Document(NamedTuple):
    name: str  # within its example, such as "chosen"; or ""
    keys: tuple[str, ...]  # of the example, that it shows
    runs: list[tuple[str, bool]]  # some text, and whether that is a target
    padding: str = ""  # what was left out of `runs`, in words


def documents_in(example: Any, tokenizer: Any, *, is_padded: bool = False) -> list[Document]:
    """Each segment of a packed row, each side of a pair, or the one document that it is."""
    if not isinstance(example, Mapping):
        return []
    if all(_are_tokens(example.get(key)) for key in _PACKED):
        return _segments(example, tokenizer)
    for key in (each for each in _TOKENS if _are_tokens(example.get(each))):
        tokens, mask = example[key], example.get("loss_mask", ())
        has_mask = np.shape(mask) == tokens.shape
        flags = np.asarray(mask, bool) if has_mask else np.zeros(len(tokens), bool)
        kept, padding = _unpadded(tokens, flags, tokenizer) if is_padded else (slice(None), "")
        keys = (key, "loss_mask") if has_mask else (key,)
        return [Document("", keys, _runs(tokens[kept], flags[kept], tokenizer), padding)]
    return [
        document._replace(name=str(key), keys=(key,))
        for key, inner in example.items()
        for document in documents_in(inner, tokenizer, is_padded=is_padded)
    ]


def _are_tokens(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biu"


def _segments(row: Mapping[str, np.ndarray], tokenizer: Any) -> list[Document]:
    inputs, targets, ids, mask = (row[key] for key in _PACKED)
    found = []
    for segment in np.unique(ids[ids > 0]):
        own = ids == segment
        tokens, flags = np.append(inputs[own], targets[own][-1]), np.append(False, mask[own] != 0)
        found.append(Document("", (*_PACKED, "positions"), _runs(tokens, flags, tokenizer)))
    if found and (count := np.count_nonzero(ids == 0)):
        found[-1] = found[-1]._replace(padding=f"then {count:,} places of padding")
    return found


def _unpadded(tokens: np.ndarray, flags: np.ndarray, tokenizer: Any) -> tuple[slice, str]:
    """Leaves out the longer run of one token, at either end, that is no target."""
    if not len(tokens):
        return slice(None), ""
    before, after = (
        int(np.cumprod((tokens[::step] == tokens[::step][0]) & ~flags[::step]).sum())
        for step in (1, -1)
    )
    if max(before, after) < 2:
        return slice(None), ""
    if before > after:
        return slice(before, None), f"after {before:,} × {_decode(tokens[:1], tokenizer)}"
    return slice(len(tokens) - after), f"then {after:,} × {_decode(tokens[-1:], tokenizer)}"


def _runs(tokens: np.ndarray, flags: np.ndarray, tokenizer: Any) -> list[tuple[str, bool]]:
    edges = sorted({0, *(np.flatnonzero(np.diff(flags)) + 1).tolist(), len(tokens)})
    found = []
    for start, stop in itertools.pairwise(edges):
        first = max(0, start - _CONTEXT)
        before, text = (_decode(tokens[first:end], tokenizer) for end in (start, stop))
        found.append((text[len(before) :], bool(flags[start])))
    return found


def _decode(tokens: np.ndarray, tokenizer: Any) -> str:
    if tokenizer is None or (tokens < 0).any():
        return " ".join(map(str, tokens.tolist()))
    return str(tokenizer.decode(tokens))


def described(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim:
        more = " ..." if value.size > _MOST_VALUES else ""
        return f"{array_type(value.dtype, value.shape)} {value.flat[:_MOST_VALUES].tolist()}{more}"
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return f"{len(value):,} bytes, from {value[:_MOST_VALUES]!r}"
    return str(value)
