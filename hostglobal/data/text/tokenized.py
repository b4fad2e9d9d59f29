"""The dataset of `hg.sources.tokenized`, `chats` and `preferences`: tokens for each record."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.data.dataset import (
    Dataset,
    Lookup,
    Schema,
    Storage,
    column_names,
)
from hostglobal.data.examples.columns import Column, inside_len, top_key
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.examples.copying import own
from hostglobal.data.identity import Identity
from hostglobal.data.keys import Key
from hostglobal.data.selection import Selected
from hostglobal.data.stored_tokens import StoredTokens
from hostglobal.data.text import findings
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.kept_columns import KeptColumns
from hostglobal.data.text.token_files import TokenFiles
from hostglobal.data.view import View, ViewShard
from hostglobal.data.views.filter import Filter

_OWN_COLUMNS = ("tokens", "loss_mask")


class _Stored(NamedTuple):
    """A record's documents, as their files have them."""

    tokens: list[bytes]
    loss_masks: list[bytes] | None
    dtype: str
    sides: tuple[str, ...]
    kept: dict[str, Any]


def tokenized_by(encoder: Encoder, keep: Sequence[str]) -> Dataset:
    """The tokens of each of an encoder's records that can be used, with the columns to `keep`."""
    every_record = TokenizedDataset(encoder, keep)
    if not any("bad" in summary for summary in every_record.files.summaries):
        return every_record

    # A bad record is stored as an empty document.
    column = ".".join([*encoder.sides[:1], "tokens"])
    filled = Filter([(f"len({column})", ">", 0)]).apply(every_record)
    assert isinstance(filled, Selected)
    return _WithoutBadRecords(filled)


class _WithoutBadRecords(Selected):
    """The view that leaves out the bad records, and counts them in its summary."""

    def __init__(self, filled: Selected) -> None:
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

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        of_text = [name for name in names if top_key(name, self.dataset.own_columns) is None]
        columns = self.source.read_columns(of_text) if of_text else {}

        sides = self.dataset.sides or ("",)
        for name in names:
            if name in of_text:
                continue
            # The index has each document's length, so that needs no token.
            side, _, leaf = (inside_len(name) or "").rpartition(".")
            if side in sides and leaf in _OWN_COLUMNS:
                lengths = self._lengths_by_side()[:, sides.index(side)]
                columns[name] = Column(lengths, np.zeros(len(lengths), bool))
            else:
                columns |= super().read_columns([name])
        return columns

    def _lengths_by_side(self) -> np.ndarray:
        _, lengths = self.dataset.files.documents(self.number)
        return lengths.reshape(-1, len(self.dataset.sides) or 1)


class TokenizedDataset(View):
    """The tokens of each record of some text. Views of it may also name the text's columns."""

    shard_type = _TokenizedShard

    def __init__(self, encoder: Encoder, keep: Sequence[str]) -> None:
        super().__init__([encoder.texts])
        self._tokenizer = encoder.tokenizer
        self._texts = texts = encoder.texts
        self._earlier_defaults = encoder.earlier_defaults
        self.sides = encoder.sides
        self._count = len(encoder.sides) or 1  # documents for each record
        self.own_columns = self.sides or _OWN_COLUMNS[: 1 + encoder.has_loss_mask]
        self._keep = keep
        self._kept = self.lookup(keep) if keep else None

        self.files = files = TokenFiles(encoder)
        findings.report(self._texts, files.summaries, drops=encoder.drops)

        # The tokens are in the cache by now, so a later change to a map cannot make these stale.
        self.keys: list[Key | None] = []
        for shard, values in zip(texts.shards, files.keys):
            key = shard.key
            self.keys.append(key and Key(values, [key.options, keep], key.respelled))

        self.schema = Schema(text_columns=texts.schema.columns or _keys_in_memory(texts))
        remote_bytes = self.token_count * files.dtype.itemsize if files.is_remote else 0
        self.storage = Storage(texts.storage.files, remote_bytes=remote_bytes)

    @property
    def token_count(self) -> int:
        return int(self.files.counts.sum())

    @property
    def tokens(self) -> StoredTokens | None:
        return None if self.sides else self.files

    @property
    def summary(self) -> dict[str, Any]:
        targets = sum(map(self.files.targets, range(len(self.counts))))
        return {
            "documents": len(self),
            "tokens": self.token_count,
            "targets": targets,
            "dropped": 0,
        }

    def forget_stale_keys(self) -> None:
        """Its tokens are stored, so no map runs again."""

    @property
    def identity(self) -> Identity:
        """It covers every token, so it tells tokenizers apart, but not copies of one."""
        content = digest_of([summary["checks"] for summary in self.files.summaries])
        digest = digest_of([self.counts, self.files.has_loss_mask, content])
        return Identity(
            digest,
            lambda: content,
            tokenizer=self._tokenizer,
            earlier_defaults=(*self._texts.identity.earlier_defaults, *self._earlier_defaults),
        )

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        if not len(indices):
            raise IndexError("a source of tokens cannot read an empty batch.")
        files, count, (shards, numbers) = self.files, self._count, self.locate(indices)
        documents = (count * numbers[:, None] + np.arange(count)).ravel()
        ranges = files.ranges_of(np.repeat(shards, count), documents)
        filled = np.flatnonzero(ranges.counts)

        def read(column: str) -> list[list[bytes]]:
            found = [b""] * len(documents)
            if len(filled):
                values, starts = files.read(ranges.select(filled), column)
                for row, start in zip(filled.tolist(), starts.tolist()):
                    found[row] = values[start : start + ranges.counts[row]].tobytes()
            return [found[i : i + count] for i in range(0, len(found), count)]

        masks = read("loss_mask") if files.has_loss_mask else [None] * len(indices)
        form = files.dtype.str, self.sides
        kept = self._kept(indices) if self._kept else [()] * len(indices)
        stored = zip(read("tokens"), masks, kept)
        return Deferred(
            _decode, [_Stored(x, y, *form, dict(zip(self._keep, z))) for x, y, z in stored]
        )

    def lookup(self, names: Sequence[str]) -> Lookup:
        if any(top_key(name, self.own_columns) for name in names):
            return super().lookup(names)
        storage = self._texts.storage
        if storage.is_read_by_block or storage.remote_bytes:
            return KeptColumns(self._texts, names)
        (lookup := self._texts.lookup(names))(np.array([0]))  # a misspelt name shows at once
        return lookup


def _keys_in_memory(texts: Dataset) -> list[str]:
    """Of a source that does not state its columns. A warm start reads no file to learn them."""
    return [] if texts.storage.files else column_names(texts)


def _decode(records: Sequence[_Stored]) -> Examples:
    return Examples(map(_example, records))


def _example(stored: _Stored) -> dict[str, Any]:
    documents = [{"tokens": np.frombuffer(x, stored.dtype).astype(np.int32)} for x in stored.tokens]
    for document, mask in zip(documents, stored.loss_masks or ()):
        document["loss_mask"] = np.frombuffer(mask, bool).copy()
    example: dict[str, Any] = dict(zip(stored.sides, documents)) if stored.sides else documents[0]
    return example | own(stored.kept) if stored.kept else example
