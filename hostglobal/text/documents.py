"""What `Pack` asks of documents: their lengths, and the tokens of some segments."""

import array
import itertools
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hostglobal.arrays.dtypes import convert
from hostglobal.errors import SourceError, suggest
from hostglobal.examples.reader import Reader, examples_at, record_name
from hostglobal.examples.tokens import TokenBuffer, TokenRanges

_USUAL_MASK = "loss_mask"
_IGNORED_LABEL = -100  # as Hugging Face's trainers have it
_LOOKED_AT = 64  # documents, for columns that look like masks


class Measured(NamedTuple):
    """A shard's documents."""

    offsets: np.ndarray  # of their first tokens
    lengths: np.ndarray
    has_loss_mask: bool | None  # None if it has no documents
    checksum: int  # a CRC-32 of all that was read


class Segments(NamedTuple):
    """Of each: its shard, its document in that, and its tokens, which are one more than pairs."""

    shards: np.ndarray
    documents: np.ndarray
    lengths: np.ndarray  # of the whole documents
    offsets: np.ndarray  # of the documents' first tokens in their shards
    starts: np.ndarray
    tokens: np.ndarray


class Documents:
    """A reader's examples. If it has `stored` tokens, only those that are wanted are read."""

    def __init__(self, reader: Reader, column: str, mask: str | None) -> None:
        self.reader, self.column, self.mask = reader, column, mask
        self.columns = [column, mask or _USUAL_MASK]
        stored = reader.tokens if column == "tokens" else None
        has_mask = mask is None or (mask == _USUAL_MASK and stored and stored.has_loss_mask)
        self.stored = stored if has_mask else None

    def name(self, shard: int, number: int) -> str:
        return record_name(self.reader, shard, number)

    def measure(self, shard: int) -> Measured:
        if self.stored is not None:
            return Measured(*self.stored.documents(shard), self.stored.has_loss_mask, 0)
        lengths, has_mask, checksum = array.array("q"), None, 0
        for number, example in enumerate(self.reader.stream(shard, self.columns)):
            tokens, mask = self._parts(example, shard, number)
            if has_mask == (mask is None):
                raise self.only_one_has_a_mask(shard, number, shard)
            has_mask = mask is not None
            lengths.append(len(tokens))
            checksum = zlib.crc32(tokens.astype("<i4").data, checksum)
            checksum = checksum if mask is None else zlib.crc32(mask.data, checksum)
        return Measured(np.cumsum(lengths) - lengths, np.asarray(lengths), has_mask, checksum)

    def only_one_has_a_mask(self, shard: int, number: int, other: int) -> SourceError:
        return SourceError(
            f"only one of {self.name(shard, number)} and {self.name(other, 0)} has "
            f"{_USUAL_MASK!r}. Give it to all, or to none."
        )

    def unused_masks(self) -> list[str]:
        """Columns that say, in the first few documents, that some tokens are no targets."""
        layout, found = self.reader.layout, set[str]()
        names = [name for name in layout.columns or () if _names_a_mask(name)]
        if self.stored is not None or (layout.columns is not None and not names):
            return []
        shard = layout.places(np.array([0]))[0][0]
        for example in itertools.islice(
            self.reader.stream(shard, [self.column, *names]), _LOOKED_AT
        ):
            for name in filter(_names_a_mask, example if isinstance(example, Mapping) else ()):
                is_labels = name.startswith("label")
                values = _whole_numbers(example[name], "biuf", _IGNORED_LABEL, 1 << 31)
                if values is not None and len(values) == len(example[self.column]):
                    found |= {name} if (_IGNORED_LABEL if is_labels else 0) in values else set()
        return sorted(found)

    def indices_of(self, segments: Segments) -> np.ndarray:
        indices: np.ndarray = self.reader.layout.starts[segments.shards] + segments.documents
        return indices

    def read(self, segments: Segments, has_mask: bool) -> tuple[TokenBuffer, TokenBuffer | None]:
        """Each segment's tokens, and their loss mask."""
        if self.stored is not None:
            starts = segments.offsets + segments.starts
            ranges = TokenRanges(segments.shards, starts, segments.tokens)
            masks = self.stored.read(ranges, "loss_mask") if has_mask else None
            return self.stored.read(ranges), masks
        distinct, which = np.unique(self.indices_of(segments), return_inverse=True)
        places = self.reader.layout.places(distinct)
        found = [self._parts(x, *at) for x, at in zip(examples_at(self.reader, distinct), places)]
        all_tokens, all_masks = list[np.ndarray](), list[Any]()
        columns = which, segments.lengths, segments.starts, segments.starts + segments.tokens
        for i, length, start, stop in zip(*(each.tolist() for each in columns)):
            tokens, mask = found[i]
            if len(tokens) != length or (mask is not None) != has_mask:
                raise SourceError(
                    f"{self.name(*places[i])} had {length} tokens when it was packed, and now has "
                    f"{len(tokens)}, or another mask. Documents must be the same each time that "
                    "they are read."
                )
            all_tokens.append(tokens[start:stop])
            all_masks.append(None if mask is None else mask[start:stop])
        starts = np.cumsum(segments.tokens) - segments.tokens
        joined = TokenBuffer(np.concatenate(all_tokens, dtype=np.int32, casting="unsafe"), starts)
        return joined, TokenBuffer(np.concatenate(all_masks), starts) if has_mask else None

    def _parts(self, example: Any, shard: int, number: int) -> tuple[np.ndarray, Any]:
        """Its tokens, and their loss mask or None."""

        def refused(problem: str) -> SourceError:
            return SourceError(f"{self.name(shard, number)} {problem}")

        columns = example if isinstance(example, Mapping) else {self.column: example}
        for name in filter(None, (self.column, self.mask)):
            if name not in columns:
                raise refused(f"has no column {name!r}. {suggest(name, columns)} {_FOR_TEXT}")
        tokens = _whole_numbers(columns[self.column], "iu", 0, 1 << 31)
        if tokens is None:
            found = f"{columns[self.column]!r:.60}"
            raise refused(f"has {found} for {self.column!r}, not a list of token ids. {_FOR_TEXT}")
        name = self.columns[1]
        if (given := columns.get(name)) is None and self.mask is None:
            return tokens, None
        mask = _whole_numbers(given, "biuf", 0, 2)
        if name == "labels" and (mask is None or np.array_equal(mask, tokens)):
            mask = self._targets_among(given, tokens, shard, number)
        if mask is None or len(mask) != len(tokens):
            wanted = "the token or -100" if name == "labels" else "a 0 or a 1"
            raise refused(
                f"has {given!r:.60} for {name!r}, but needs {wanted} for each of its "
                f"{len(tokens)} tokens."
            )
        return tokens, mask.astype(bool)

    def _targets_among(
        self, given: Any, tokens: np.ndarray, shard: int, number: int
    ) -> np.ndarray | None:
        labels = _whole_numbers(given, "iuf", _IGNORED_LABEL, 1 << 31)
        if labels is None or len(labels) != len(tokens):
            return None
        is_target: np.ndarray = labels != _IGNORED_LABEL
        is_next = labels[:-1] == tokens[1:]
        if (is_target & (labels != tokens))[:-1].any() and is_next[is_target[:-1]].all():
            raise SourceError(
                f"the labels of {self.name(shard, number)} are shifted: each is the next token. "
                "Give each token its own id or -100, since Pack does the shifting."
            )
        return None if (labels[is_target] < 0).any() else is_target


_FOR_TEXT = "Text goes through hg.sources.tokenized first."


def _names_a_mask(name: Any) -> bool:
    return name in ("labels", "label_ids") or str(name).endswith(("mask", "masks"))


def _whole_numbers(value: Any, kinds: str, least: int, bound: int) -> np.ndarray | None:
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
