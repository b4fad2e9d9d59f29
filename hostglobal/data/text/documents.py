"""What `Pack` asks of documents: their lengths, to plan rows; and then the tokens of some segments.

Documents come in two ways. Of a dataset that has `StoredTokens`, the lengths are in an index, and
only the tokens that a row needs are read. Of any other, each document is an example, which is read
whole and checked every time.
"""

import array
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from hostglobal.base.errors import SourceError
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.stored_tokens import TokenBuffer, TokenRanges
from hostglobal.data.text import masks
from hostglobal.data.text.findings import UnusableRecordError


class Measured(NamedTuple):
    """What planning needs to know of a shard's documents."""

    offsets: np.ndarray  # of their first tokens, among all the shard's
    lengths: np.ndarray
    has_loss_mask: bool | None  # None if it has no documents
    checksum: int  # a CRC-32 of all that was read

    @classmethod
    def of_lengths(cls, lengths: np.ndarray, has_loss_mask: bool, checksum: int) -> "Measured":
        offsets = np.cumsum(lengths) - lengths
        return cls(offsets, lengths, has_loss_mask if len(lengths) else None, checksum)


class Segments(NamedTuple):
    """The parts of documents that some rows have. Each array has a value for each segment."""

    shards: np.ndarray
    documents: np.ndarray  # their numbers in those shards
    document_lengths: np.ndarray
    document_offsets: np.ndarray  # as `Measured.offsets`
    starts: np.ndarray  # within the documents
    token_counts: np.ndarray  # each is one more than the segment's places in its row


class Documents:
    """A dataset's examples, as documents.

    Attributes:
      column: The key of the tokens.
      mask: The name of a column, False for no mask, or None for `loss_mask` if they have that.
      aligned: The names of the columns that have a value for each token, which rows get too.
      columns: The two keys that are read.
      stored: The dataset's stored tokens, if they have all that is wanted.
    """

    def __init__(
        self,
        dataset: Dataset,
        column: str,
        mask: str | Literal[False] | None,
        aligned: Sequence[str] = (),
    ) -> None:
        self.dataset = dataset
        self.column = column
        self.mask = mask
        self.aligned = aligned
        self.columns = [column, mask or masks.LOSS_MASK]

        stored = dataset.tokens if column == "tokens" else None
        stores_a_mask = stored is not None and stored.has_loss_mask
        needs_another_column = bool(mask) and not (mask == masks.LOSS_MASK and stores_a_mask)
        self.stored = None if needs_another_column else stored

    @property
    def uses_stored_mask(self) -> bool:
        return self.stored is not None and self.stored.has_loss_mask and self.mask is not False

    def measure(self, shard: Shard[Dataset]) -> Measured:
        """Finds the lengths of a shard's documents. Unless they are stored, it checks each."""
        if self.stored is not None:
            offsets, stored_lengths = self.stored.documents(shard.number)
            return Measured(offsets, stored_lengths, self.uses_stored_mask, checksum=0)

        lengths = array.array("q")
        has_mask = False
        checksum = 0
        examples = shard.stream(self.columns)
        for index, example in enumerate(examples, start=shard.start):
            tokens, mask = self.tokens_and_mask(example, index)
            if not lengths:
                has_mask = mask is not None
            elif has_mask != (mask is not None):
                this_name = self.dataset.record_name(index)
                raise only_one_has_a_mask(masks.LOSS_MASK, this_name, shard.record_name(0))
            lengths.append(len(tokens))
            checksum = checksum_with(checksum, tokens, mask)
        return Measured.of_lengths(np.asarray(lengths), has_mask, checksum)

    def indices_of(self, segments: Segments) -> np.ndarray:
        """The dataset's index for each segment's document."""
        indices: np.ndarray = self.dataset.starts[segments.shards] + segments.documents
        return indices

    def examples_of(self, segments: Segments) -> dict[int, Any]:
        """The segments' documents, by index. Each is read once, however many segments it has."""
        indices = np.unique(self.indices_of(segments))
        return dict(zip(indices.tolist(), self.dataset.examples_at(indices)))

    def read(self, segments: Segments, has_mask: bool) -> tuple[TokenBuffer, TokenBuffer | None]:
        """Each segment's tokens, and their loss mask."""
        if self.stored is None:
            return self.tokens_in(self.examples_of(segments), segments, has_mask)
        starts = segments.document_offsets + segments.starts
        ranges = TokenRanges(segments.shards, starts, segments.token_counts)
        mask = self.stored.read(ranges, "loss_mask") if has_mask else None
        return self.stored.read(ranges), mask

    def tokens_in(
        self, examples: Mapping[int, Any], segments: Segments, has_mask: bool
    ) -> tuple[TokenBuffer, TokenBuffer | None]:
        """As `read`, from what `examples_of` gave."""
        indices = self.indices_of(segments)
        documents = {
            index: self.tokens_and_mask(example, index) for index, example in examples.items()
        }

        all_tokens = []
        all_masks = []
        for index, planned_length, start, stop in zip(
            indices.tolist(),
            segments.document_lengths.tolist(),
            segments.starts.tolist(),
            (segments.starts + segments.token_counts).tolist(),
        ):
            tokens, mask = documents[index]
            if len(tokens) != planned_length or (mask is not None) != has_mask:
                raise SourceError(
                    f"{self.dataset.record_name(index)} had {planned_length} tokens when it was "
                    f"packed, and now has {len(tokens)}, or another mask. Documents must be the "
                    "same each time that they are read."
                )
            all_tokens.append(tokens[start:stop])
            if mask is not None:
                all_masks.append(mask[start:stop])

        starts = np.cumsum(segments.token_counts) - segments.token_counts
        joined_tokens = np.concatenate(all_tokens, dtype=np.int32, casting="unsafe")
        joined_mask = TokenBuffer(np.concatenate(all_masks), starts) if has_mask else None
        return TokenBuffer(joined_tokens, starts), joined_mask

    def tokens_and_mask(self, example: Any, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The checked tokens of the example at some index, and their loss mask or None."""
        document = as_mapping(example, self.column)
        mask_name = self.mask
        if mask_name is None and document.get(masks.LOSS_MASK) is not None:
            mask_name = masks.LOSS_MASK
        try:
            tokens = masks.tokens_in(document, self.column)
            mask = masks.stated_mask(document, mask_name, tokens) if mask_name else None
        except UnusableRecordError as error:
            raise error.for_users(self.dataset.record_name(index)) from None
        return tokens, mask


def as_mapping(example: Any, column: str) -> Mapping[str, Any]:
    """A document's columns. A bare list of tokens has only the one."""
    return example if isinstance(example, Mapping) else {column: example}


def checksum_with(checksum: int, tokens: np.ndarray, mask: np.ndarray | None) -> int:
    """Adds one document to the checksum of a shard. Saved states rely on it."""
    checksum = zlib.crc32(tokens.astype("<i4").data, checksum)
    return checksum if mask is None else zlib.crc32(mask.data, checksum)


def only_one_has_a_mask(mask_name: str, record_name: str, other_record_name: str) -> SourceError:
    """The error for two documents, of which one has a mask and the other has not."""
    return SourceError(
        f"only one of {record_name} and {other_record_name} has {mask_name!r} for its tokens. "
        f"Give it to all, or pass {masks.OR_NO_MASK}"
    )
