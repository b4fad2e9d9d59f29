"""An example's values as text, for both forms of `show`.

Tokens are decoded into `Document`s, which know which of their text is a target, and where their
images stand. Any other value is `described` in one line.
"""

import collections
import contextlib
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import HostGlobalError, array_type
from hostglobal.data.lazy.array import Lazy
from hostglobal.data.media.picture import Picture
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.data.text.images.slots import IMAGES, Expander

EXCLUDED_ROW = "This example is excluded, so its row is padding."

_MOST_VALUES = 16
_TOKEN_KEYS = ("tokens", "input_ids")
_PACKED_KEYS = ("inputs", "targets", "segment_ids", "loss_mask")
_CONTEXT = 8  # tokens; the text of one can depend on those before it


class Run(NamedTuple):
    """The text of consecutive tokens, of which all or none are targets; or those of one image."""

    text: str
    is_target: bool
    image: bytes | None = None


class Image(NamedTuple):
    """One of an example's images, which is to be shown where its tokens are."""

    data: bytes
    spellings: list[np.ndarray]  # the tokens that may stand for it, one array for each `ImageSlots`


Waiting = collections.deque[Image]  # images whose tokens have not come yet, in order


class Document(NamedTuple):
    keys: tuple[str, ...]  # of the example, that it shows
    runs: list[Run]
    name: str = ""  # within its example, such as "chosen"
    padding: str = ""  # what was left out of `runs`, in words


def documents_in(
    example: Any, tokenizer: Any, *, is_padded: bool = False, images: Sequence[Image] = ()
) -> list[Document]:
    """Decodes each segment of a packed row, each side of a pair, or an example's one document."""
    if not isinstance(example, Mapping):
        return []
    if all(_are_tokens(example.get(key)) for key in _PACKED_KEYS):
        return _segments(example, tokenizer, Waiting(images))
    for key in _TOKEN_KEYS:
        if _are_tokens(example.get(key)):
            return [_whole_document(example, key, tokenizer, is_padded, Waiting(images))]

    documents = []
    for key, child in example.items():
        for document in documents_in(child, tokenizer, is_padded=is_padded, images=images):
            documents.append(document._replace(name=str(key), keys=(key,)))
    return documents


def images_in(example: Any, expanders: Sequence[Expander], tokenizer: Any) -> list[Image]:
    """Gives the images of an example as its source gave it, with the tokens to look for."""
    if not expanders or not isinstance(example, Mapping):
        return []
    images = []
    for data in example.get(IMAGES, ()):
        # A map may have made anything of it.
        with contextlib.suppress(HostGlobalError, UnusableRecordError):
            picture = Picture(data)
            # Spaces at the ends may have merged with those of the text around.
            texts = [each.text_for(picture.height, picture.width).strip() for each in expanders]
            images.append(Image(data, tokenizer.encode(texts)))
    return images


def other_fields(example: Any, documents: Sequence[Document]) -> dict[Any, Any]:
    """Gives those of an example's values that these documents of it do not show."""
    if not isinstance(example, Mapping):
        return {"example": example}
    shown = {key for document in documents for key in document.keys}
    return {key: value for key, value in example.items() if key not in shown}


def place_of(record: Mapping[str, Any]) -> str:
    """Names one of the records that `describe` gives."""
    place = f"{record['file']}, record {record['record']}"
    return f"{place} (excluded)" if "excluded" in record else place


def described(value: Any) -> str:
    """Gives a value as text. Of an array, or of bytes that are not text, it has only the start."""
    if isinstance(value, Lazy) and value.size > _MOST_VALUES:
        # Only the start of its first line is read.
        start = np.asarray(value[(0,) * (value.ndim - 1)][:_MOST_VALUES])
        return f"{array_type(value.dtype, value.shape)} {start.tolist()} ..."
    if isinstance(value, Lazy):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and value.ndim:
        more = " ..." if value.size > _MOST_VALUES else ""
        return f"{array_type(value.dtype, value.shape)} {value.flat[:_MOST_VALUES].tolist()}{more}"
    if isinstance(value, list) and value and all(isinstance(item, bytes) for item in value):
        return "; ".join(map(described, value))
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return f"{len(value):,} bytes, from {value[:_MOST_VALUES]!r}"
    return str(value)


def _are_tokens(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "biu"


def _whole_document(
    example: Mapping[str, Any], key: str, tokenizer: Any, is_padded: bool, waiting: Waiting
) -> Document:
    tokens = example[key]
    keys: tuple[str, ...] = (key,)
    is_target = np.zeros(len(tokens), bool)
    if np.shape(example.get("loss_mask", ())) == tokens.shape:
        keys += ("loss_mask",)
        is_target = np.asarray(example.get("loss_mask", ()), bool)

    if not is_padded:
        return Document(keys, _runs(tokens, is_target, tokenizer, waiting))
    kept, padding = _without_padding(tokens, is_target, tokenizer)
    return Document(keys, _runs(tokens[kept], is_target[kept], tokenizer, waiting), padding=padding)


def _segments(row: Mapping[str, np.ndarray], tokenizer: Any, waiting: Waiting) -> list[Document]:
    segment_ids = row["segment_ids"]
    documents = []
    for segment in np.unique(segment_ids[segment_ids > 0]):
        # Targets are the inputs one place on. So a segment's last token is only among its targets,
        # and its first is no target.
        places = segment_ids == segment
        tokens = np.append(row["inputs"][places], row["targets"][places][-1])
        is_target = np.append(False, row["loss_mask"][places] != 0)
        runs = _runs(tokens, is_target, tokenizer, waiting)
        documents.append(Document((*_PACKED_KEYS, "positions"), runs))

    padding = np.count_nonzero(segment_ids == 0)
    if documents and padding:
        documents[-1] = documents[-1]._replace(padding=f"then {padding:,} places of padding")
    return documents


def _without_padding(
    tokens: np.ndarray, is_target: np.ndarray, tokenizer: Any
) -> tuple[slice, str]:
    """Gives the part of a row that is not padding, and says what the rest is.

    The padding is taken to be the longer run of one token, at either end, that is no target.
    """
    at_start = _leading_repeats(tokens, is_target)
    at_end = _leading_repeats(tokens[::-1], is_target[::-1])
    if max(at_start, at_end) < 2:
        return slice(None), ""
    if at_start > at_end:
        return slice(at_start, None), f"after {at_start:,} × {_decode(tokens[:1], tokenizer)}"
    return slice(len(tokens) - at_end), f"then {at_end:,} × {_decode(tokens[-1:], tokenizer)}"


def _leading_repeats(tokens: np.ndarray, is_target: np.ndarray) -> int:
    """Counts the tokens from the start that equal the first, and are no targets."""
    is_repeat = (tokens == tokens[:1]) & ~is_target
    return int(np.cumprod(is_repeat).sum())


def _runs(tokens: np.ndarray, is_target: np.ndarray, tokenizer: Any, waiting: Waiting) -> list[Run]:
    images = _take_images(tokens, waiting)
    changes = np.flatnonzero(np.diff(is_target)) + 1
    edges = sorted({0, *changes.tolist(), *itertools.chain(*images), len(tokens)})
    runs = []
    for start, stop in itertools.pairwise(edges):
        # A run's text is what it adds to that of the tokens before it, such as a leading space.
        context_start = max(0, start - _CONTEXT)
        context = _decode(tokens[context_start:start], tokenizer)
        with_context = _decode(tokens[context_start:stop], tokenizer)
        image = images.get((start, stop))
        runs.append(Run(with_context[len(context) :], bool(is_target[start]), image))
    return runs


def _take_images(tokens: np.ndarray, waiting: Waiting) -> dict[tuple[int, int], bytes]:
    """Takes the next images whose tokens are among these, and gives them by start and stop.

    They are searched for, since a transform or padding may have moved them.
    """
    images = {}
    text = _as_characters(tokens) if waiting else ""
    stop = 0
    while waiting:
        spellings = list(map(_as_characters, waiting[0].spellings))
        found = [(text.find(spelling, stop), len(spelling)) for spelling in spellings]
        found = [(start, length) for start, length in found if start >= 0]
        if not found:
            break
        start, length = min(found, key=lambda match: (match[0], -match[1]))
        stop = start + length
        images[start, stop] = waiting.popleft().data
    return images


def _as_characters(tokens: np.ndarray) -> str:
    """Gives a character for each token, so that `str.find` can search them."""
    return "".join(map(chr, np.clip(tokens.astype(np.int64), 0, sys.maxunicode).tolist()))


def _decode(tokens: np.ndarray, tokenizer: Any) -> str:
    if tokenizer is None or (tokens < 0).any():
        return " ".join(map(str, tokens.tolist()))
    return str(tokenizer.decode(tokens))
