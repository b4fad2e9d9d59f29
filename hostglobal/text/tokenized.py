"""The reader of `hg.sources.tokenized`: a document of tokens for each text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.examples.columns import Column, inside_len, top_key
from hostglobal.examples.containers import Deferred, Examples
from hostglobal.examples.copying import own
from hostglobal.examples.reader import Identity, Layout, Lookup, Reader, column_names
from hostglobal.text.encoding import TextEncoder
from hostglobal.text.kept_columns import KeptColumns
from hostglobal.text.token_files import TokenFiles

_OWN_COLUMNS = ("tokens", "loss_mask")


class _Stored(NamedTuple):
    """A document, as its files have it."""

    data: bytes
    dtype: str
    loss_mask: bytes | None
    kept: dict[str, Any]


class TokenizedReader(Reader):
    """Views of it may also name the columns of its text."""

    tokens: TokenFiles

    def __init__(self, encoder: TextEncoder, keep: Sequence[str]) -> None:
        self._tokenizer, self._texts, texts = encoder.tokenizer, encoder.texts, encoder.texts.layout
        self._keep, self._kept = keep, self.lookup(keep) if keep else None
        self.tokens = files = TokenFiles(encoder)
        count = int(files.counts.sum())
        self.layout = Layout(
            [shard._replace(key=key) for shard, key in zip(texts.shards, files.keys)],
            texts.files,
            text_columns=texts.columns or _keys_in_memory(self._texts),
            remote_bytes=count * files.dtype.itemsize if files.is_remote else 0,
            token_count=count,
            options=[texts.options, keep],
            splits=texts.splits,
            shares_data=texts.shares_data,
            has_repeats=texts.has_repeats,
        )

    @property
    def identity(self) -> Identity:
        """It covers every token, so it tells tokenizers apart, but not copies of one."""
        content = digest_of([summary["checks"] for summary in self.tokens.summaries])
        counts = [shard.examples for shard in self.layout.shards]
        digest = digest_of([counts, self.tokens.has_loss_mask, content])
        return Identity(digest, lambda: content, tokenizer=self._tokenizer)

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        if not len(indices):
            raise IndexError("a source of tokens cannot read an empty batch.")
        ranges = self.tokens.ranges_of(*self.layout.locate(indices))
        filled = np.flatnonzero(ranges.counts)

        def read(column: str) -> list[bytes]:
            found = [b""] * len(indices)
            if len(filled):
                values, starts = self.tokens.read(ranges.select(filled), column)
                for row, start in zip(filled.tolist(), starts.tolist()):
                    found[row] = values[start : start + ranges.counts[row]].tobytes()
            return found

        masks = read("loss_mask") if self.tokens.has_loss_mask else [None] * len(indices)
        dtype = self.tokens.dtype.str
        kept = self._kept(indices) if self._kept else [()] * len(indices)
        stored = zip(read("tokens"), masks, kept)
        return Deferred(
            _decode, [_Stored(x, dtype, y, dict(zip(self._keep, z))) for x, y, z in stored]
        )

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        return self._texts.origins(indices)

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        return self._texts.indices_of(file, record)

    def read_columns(self, shard: int, names: Sequence[str]) -> dict[str, Column]:
        ours = _OWN_COLUMNS[: 1 + self.tokens.has_loss_mask]
        of_text = [name for name in names if top_key(name, ours) is None]
        found = self._texts.read_columns(shard, of_text) if of_text else {}
        for name in (name for name in names if name not in found):
            if inside_len(name) in ours:
                lengths = self.tokens.documents(shard)[1]
                found[name] = Column(lengths, np.zeros(len(lengths), bool))
            else:
                found |= super().read_columns(shard, [name])
        return found

    def lookup(self, names: Sequence[str]) -> Lookup:
        if any(top_key(name, _OWN_COLUMNS) for name in names):
            return super().lookup(names)
        layout = self._texts.layout
        if layout.blocks is not None or layout.remote_bytes:
            return KeptColumns(self._texts, names)
        (lookup := self._texts.lookup(names))(np.array([0]))  # a misspelt name shows at once
        return lookup


def _keys_in_memory(texts: Reader) -> list[str]:
    """Of a source that does not state its columns. A warm start reads no file to learn them."""
    return [] if texts.layout.files else column_names(texts)


def _decode(documents: Sequence[_Stored]) -> Examples:
    return Examples(
        {"tokens": np.frombuffer(data, dtype).astype(np.int32)}
        | ({} if mask is None else {"loss_mask": np.frombuffer(mask, bool).copy()})
        | (own(kept) if kept else {})
        for data, dtype, mask, kept in documents
    )
