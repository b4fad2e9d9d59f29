"""The dataset of `hg.sources.tokenized`, `chats` and `preferences`: tokens for each record.

All the tokenizing is done when the dataset is made, or was done by an earlier run (see
token_files.py). After that, `fetch` only reads ranges of bytes, and leaves it to the loader's
workers to make arrays of them. Images are not in the cache, so conversations that have them are
read as their records are: by block, or from a bucket, if those are.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.data.dataset import Dataset, Lookup, Schema, Storage, column_names
from hostglobal.data.examples.columns import (
    Column,
    column_in_pieces,
    columns_in,
    inside_len,
    top_key,
)
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.examples.copying import copy_example
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.selection import SubsetView
from hostglobal.data.stored_tokens import StoredTokens, TokenRanges
from hostglobal.data.text import findings
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.images.slots import IMAGES
from hostglobal.data.text.images.stored import StoredImages, UnreadImage, read_images
from hostglobal.data.text.kept_columns import KeptColumns
from hostglobal.data.text.token_files import TokenFiles
from hostglobal.data.view import View, ViewShard
from hostglobal.data.views.filter import Filter

DOCUMENT_COLUMNS = ("tokens", "loss_mask")

_STREAMED_AT_ONCE = 256


def tokenized_by(texts: Dataset, encoder: Encoder, keep: Sequence[str]) -> Dataset:
    """The tokens of each record that can be used, with the columns to `keep`."""
    every_record = TokenizedDataset(texts, encoder, keep)
    if not any("bad" in summary for summary in every_record.files.summaries):
        return every_record

    # A bad record is stored as an empty document.
    column = f"{encoder.sides[0]}.tokens" if encoder.sides else "tokens"
    filled = Filter([(f"len({column})", ">", 0)]).apply(every_record)
    assert isinstance(filled, SubsetView)
    return _WithoutBadRecords(filled)


class _WithoutBadRecords(SubsetView):
    """The view that leaves out the bad records, and counts them in its summary."""

    def __init__(self, filled: SubsetView) -> None:
        super().__init__(filled.source, filled.subset)
        self.storage = filled.storage

    @property
    def summary(self) -> dict[str, Any]:
        counts = {"documents": len(self), "dropped": len(self.source) - len(self)}
        return (self.source.summary or {}) | counts


class _TokenizedShard(ViewShard["TokenizedDataset"]):
    __slots__ = ()

    @property
    def key(self) -> Key | None:
        return self.dataset.keys[self.number]

    def token_lengths(self) -> np.ndarray:
        """The tokens of each record. The sides of a pair count together."""
        return np.asarray(self._lengths_by_side().sum(axis=1))

    def stream(self, columns: Sequence[str] = ()) -> Iterator[Any]:
        needs_images = not columns or any(top_key(name, [IMAGES]) for name in columns)
        if self.dataset.images is None or needs_images:
            return super().stream(columns)
        return self._stream_without_images()

    def _stream_without_images(self) -> Iterator[Any]:
        stop = self.start + self.examples
        for first in range(self.start, stop, _STREAMED_AT_ONCE):
            indices = np.arange(first, min(first + _STREAMED_AT_ONCE, stop))
            yield from _decode(self.dataset.stored_records(indices))

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        text_names = [name for name in names if not self.dataset.is_of_documents(name)]
        columns = self.source.read_columns(text_names) if text_names else {}

        sides = self.dataset.sides or ("",)
        for name in names:
            if name in text_names:
                continue
            # The index has each document's length, so `len(chosen.tokens)` needs no token.
            side, _, leaf = (inside_len(name) or "").rpartition(".")
            if side in sides and leaf in DOCUMENT_COLUMNS:
                lengths = self._lengths_by_side()[:, sides.index(side)]
                columns[name] = Column(lengths, np.zeros(len(lengths), bool))
            elif self.dataset.images is not None and inside_len(name) == IMAGES:
                counts = self.dataset.images.counts(self.number)
                columns[name] = Column(counts, np.zeros(len(counts), bool))
            else:
                columns |= columns_in(self.stream([name]), [name])
        return columns

    def stream_column(self, name: str) -> Iterator[Column]:
        if not self.dataset.is_of_documents(name):
            return self.source.stream_column(name)
        if inside_len(name) is None:
            return column_in_pieces(self.stream([name]), name)
        return super().stream_column(name)

    def _lengths_by_side(self) -> np.ndarray:
        """The length of each document, in a row for each record."""
        _, lengths = self.dataset.files.documents(self.number)
        return lengths.reshape(-1, self.dataset.documents_per_record)


class TokenizedDataset(View):
    """The tokens of each record of some text. Views of it may also name the text's columns."""

    shard_type = _TokenizedShard

    def __init__(self, texts: Dataset, encoder: Encoder, keep: Sequence[str]) -> None:
        super().__init__([texts])
        self._texts = texts
        self._tokenizer = encoder.tokenizer
        self._earlier_defaults = encoder.earlier_defaults
        self.sides = encoder.sides
        self.documents_per_record = encoder.documents_per_record
        document_columns = DOCUMENT_COLUMNS if encoder.has_loss_mask else ("tokens",)
        self._top_columns = self.sides or document_columns
        self.expander = encoder.expander
        if encoder.finder is not None:
            self._top_columns += (IMAGES,)

        # This comes first, so that a misspelt name shows before the long work.
        self._keep = keep
        self._look_up_kept = self.lookup(keep) if keep else None

        self.files = TokenFiles(texts, encoder)
        findings.report(texts, self.files.summaries, drops=encoder.drops)
        self.images = None
        if encoder.finder is not None:
            self.images = StoredImages(texts, encoder.finder, self.files.read_sidecar)

        # The keys are taken now. The tokens are in the cache, so a later change to a map's function
        # cannot make them stale.
        self.keys: list[Key | None] = []
        for shard, key_of_tokens in zip(texts.shards, self.files.keys):
            text_key = shard.key
            if text_key is None or key_of_tokens is None:
                self.keys.append(None)
            else:
                self.keys.append(Key(key_of_tokens, [text_key.options, keep], text_key.respelled))

        self.schema = Schema(text_columns=_known_columns(texts))
        remote_bytes = self.token_count * self.files.dtype.itemsize if self.files.is_remote else 0
        self.storage = Storage(texts.storage.files, remote_bytes=remote_bytes)
        if self.images is not None:
            remote_bytes += texts.storage.remote_bytes
            self.storage = dataclasses.replace(
                texts.storage, is_in_memory=False, remote_bytes=remote_bytes
            )

    def is_of_documents(self, name: str) -> bool:
        """Whether a name is of tokens, a mask or images, rather than of a column of the text."""
        return top_key(name, self._top_columns) is not None

    @property
    def token_count(self) -> int:
        return int(self.files.token_counts.sum())

    @property
    def every_token_is_a_target(self) -> bool:
        return not self.files.has_loss_mask

    @property
    def tokens(self) -> StoredTokens | None:
        return None if self.sides else self.files

    @property
    def summary(self) -> dict[str, Any]:
        summary = {
            "documents": len(self),
            "tokens": self.token_count,
            "targets": sum(self.files.target_count(shard) for shard in range(len(self.counts))),
            "dropped": 0,
        }
        if self.images is not None:
            summary["images"] = sum(of_shard["images"] for of_shard in self.files.summaries)
        return summary

    def forget_stale_keys(self) -> None:
        """Its tokens are stored, so no map runs again."""

    @property
    def identity(self) -> Identity:
        """Digests that cover every token, and so tell tokenizers apart, but not copies of one."""
        content_digest = digest_of([summary["checks"] for summary in self.files.summaries])
        return Identity(
            metadata_digest=digest_of([self.counts, self.files.has_loss_mask, content_digest]),
            content_digest=lambda: content_digest,
            tokenizer=self._tokenizer,
            earlier_defaults=(*self._texts.identity.earlier_defaults, *self._earlier_defaults),
        )

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        if not len(indices):
            raise IndexError("a source of tokens cannot read an empty batch.")
        records = self.stored_records(indices)
        if self.images is None:
            return Deferred(_decode, records)
        return Deferred(_decode_with_images, list(zip(records, self.images.unread(indices))))

    def stored_records(self, indices: np.ndarray) -> list["_StoredRecord"]:
        """All that the records at some indices have, but for any images."""
        shards, numbers = self.locate(indices)
        per_record = self.documents_per_record
        documents = (per_record * numbers[:, None] + np.arange(per_record)).ravel()
        ranges = self.files.ranges_of(np.repeat(shards, per_record), documents)

        all_masks: Any = itertools.repeat(None)
        if self.files.has_loss_mask:
            all_masks = self._read_by_record(ranges, "loss_mask")
        all_kept: Any = itertools.repeat(())
        if self._look_up_kept is not None:
            all_kept = self._look_up_kept(indices)
        all_tokens = self._read_by_record(ranges, "tokens")

        dtype = self.files.dtype.str
        return [
            _StoredRecord(tokens, masks, dtype, self.sides, dict(zip(self._keep, kept)))
            for tokens, masks, kept in zip(all_tokens, all_masks, all_kept)
        ]

    def _read_by_record(self, ranges: TokenRanges, column: str) -> list[list[bytes]]:
        """For each record, the bytes of each of its documents' tokens or mask."""
        contents = [b""] * len(ranges.counts)
        filled = np.flatnonzero(ranges.counts)  # an empty range cannot be read
        if len(filled):
            values, starts = self.files.read(ranges.select(filled), column)
            for row, start in zip(filled.tolist(), starts.tolist()):
                contents[row] = values[start : start + ranges.counts[row]].tobytes()

        per_record = self.documents_per_record
        return [contents[i : i + per_record] for i in range(0, len(contents), per_record)]

    def lookup(self, names: Sequence[str]) -> Lookup:
        if any(map(self.is_of_documents, names)):
            return super().lookup(names)
        storage = self._texts.storage
        if storage.is_read_by_block or storage.remote_bytes:
            return KeptColumns(self._texts, names)

        look_up = self._texts.lookup(names)
        look_up(np.array([0]))  # so that a misspelt name shows at once
        return look_up


def _known_columns(texts: Dataset) -> Sequence[str]:
    """The text's columns, as far as they are known without reading a file."""
    if texts.schema.columns:
        return texts.schema.columns
    return [] if texts.storage.files else column_names(texts)


class _StoredRecord(NamedTuple):
    """A record's documents, as their files have them. A worker is sent these."""

    tokens: list[bytes]
    loss_masks: list[bytes] | None
    dtype: str
    sides: tuple[str, ...]
    kept: dict[str, Any]


def _decode(records: Sequence[_StoredRecord]) -> Examples:
    return Examples(map(_example_of, records))


def _decode_with_images(items: Sequence[tuple[_StoredRecord, list[UnreadImage]]]) -> Examples:
    examples = _decode([record for record, _ in items])
    for example, images in zip(examples, read_images([images for _, images in items])):
        example[IMAGES] = images
    return examples


def _example_of(record: _StoredRecord) -> dict[str, Any]:
    documents = [
        {"tokens": np.frombuffer(tokens, record.dtype).astype(np.int32)} for tokens in record.tokens
    ]
    if record.loss_masks is not None:
        for document, mask in zip(documents, record.loss_masks):
            document["loss_mask"] = np.frombuffer(mask, bool).copy()

    example: dict[str, Any] = dict(zip(record.sides, documents)) if record.sides else documents[0]
    if record.kept:
        example |= copy_example(record.kept)
    return example
