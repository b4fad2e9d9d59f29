"""What `Pack` asks of documents: their lengths, and the tokens of some segments."""

import array
import zlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import (
    Dataset,
)
from hostglobal.data.stored_tokens import TokenBuffer, TokenRanges
from hostglobal.data.text import masks
from hostglobal.data.text.findings import RECORD, BadTextError


class Measured(NamedTuple):
    """A shard's documents."""

    offsets: np.ndarray  # of their first tokens
    lengths: np.ndarray
    has_loss_mask: bool | None  # None if it has no documents
    checksum: int  # a CRC-32 of all that was read

    @classmethod
    def of_lengths(cls, lengths: np.ndarray, has_loss_mask: bool, checksum: int) -> "Measured":
        offsets = np.cumsum(lengths) - lengths
        return cls(offsets, lengths, has_loss_mask if len(lengths) else None, checksum)


class Segments(NamedTuple):
    """Of each: its shard, its document in that, and its tokens, which are one more than pairs."""

    shards: np.ndarray
    documents: np.ndarray
    lengths: np.ndarray  # of the whole documents
    offsets: np.ndarray  # of the documents' first tokens in their shards
    starts: np.ndarray
    tokens: np.ndarray


class Documents:
    """A dataset's examples. If it has `stored` tokens, only those that are wanted are read.

    `mask` is the name of a column, False for no mask, or None for `loss_mask` if they have that.
    """

    def __init__(self, dataset: Dataset, column: str, mask: str | Literal[False] | None) -> None:
        self.dataset = dataset
        self.column = column
        self.mask = mask
        self.columns = [column, mask or masks.LOSS_MASK]

        stored = dataset.tokens if column == "tokens" else None
        stores_a_mask = stored is not None and stored.has_loss_mask
        needs_another_column = bool(mask) and not (mask == masks.LOSS_MASK and stores_a_mask)
        self.stored = None if needs_another_column else stored

    def name(self, shard: int, number: int) -> str:
        return self.dataset.shard(shard).record_name(number)

    def named(self, error: BadTextError, shard: int, number: int) -> str:
        """The message of an error about one document, with that document's name in it."""
        return str(error).replace(RECORD, self.name(shard, number), 1)

    def measure(self, shard: int) -> Measured:
        """Finds the lengths of a shard's documents. Unless they are stored, it checks each."""
        if self.stored is not None:
            has_mask = self.stored.has_loss_mask and self.mask is not False
            return Measured(*self.stored.documents(shard), has_mask, 0)

        lengths = array.array("q")
        has_mask = False
        checksum = 0
        for number, example in enumerate(self.dataset.shard(shard).stream(self.columns)):
            tokens, mask = self._parts(example, shard, number)
            if number == 0:
                has_mask = mask is not None
            elif has_mask != (mask is not None):
                raise self.only_one_has_a_mask(masks.LOSS_MASK, (shard, number), (shard, 0))
            lengths.append(len(tokens))
            checksum = checksum_with(checksum, tokens, mask)
        return Measured.of_lengths(np.asarray(lengths), has_mask, checksum)

    def only_one_has_a_mask(
        self, mask: str, place: tuple[int, int], other_place: tuple[int, int]
    ) -> SourceError:
        return SourceError(
            f"only one of {self.name(*place)} and {self.name(*other_place)} has {mask!r} for its "
            "tokens. Give it to all, or pass mask=False to train on every token."
        )

    def indices_of(self, segments: Segments) -> np.ndarray:
        indices: np.ndarray = self.dataset.starts[segments.shards] + segments.documents
        return indices

    def read(self, segments: Segments, has_mask: bool) -> tuple[TokenBuffer, TokenBuffer | None]:
        """Each segment's tokens, and their loss mask."""
        if self.stored is not None:
            starts = segments.offsets + segments.starts
            ranges = TokenRanges(segments.shards, starts, segments.tokens)
            flags = self.stored.read(ranges, "loss_mask") if has_mask else None
            return self.stored.read(ranges), flags
        distinct, which = np.unique(self.indices_of(segments), return_inverse=True)
        shards, numbers = self.dataset.locate(distinct)
        places = list(zip(shards.tolist(), numbers.tolist()))
        found = [self._parts(x, *at) for x, at in zip(self.dataset.examples_at(distinct), places)]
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

    def _parts(self, example: Any, shard: int, number: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Its tokens, and their loss mask or None."""
        document = as_mapping(example, self.column)
        name = self.mask
        if name is None and document.get(masks.LOSS_MASK) is not None:
            name = masks.LOSS_MASK
        try:
            tokens = masks.tokens_in(document, self.column)
            return tokens, masks.stated_mask(document, name, tokens) if name else None
        except BadTextError as error:
            raise SourceError(self.named(error, shard, number)) from None


def as_mapping(example: Any, column: str) -> Mapping[str, Any]:
    """A document's columns. A bare list of tokens has only the one."""
    return example if isinstance(example, Mapping) else {column: example}


def checksum_with(checksum: int, tokens: np.ndarray, mask: np.ndarray | None) -> int:
    """Adds one document to the checksum of a shard. Saved states rely on it."""
    checksum = zlib.crc32(tokens.astype("<i4").data, checksum)
    return checksum if mask is None else zlib.crc32(mask.data, checksum)
