"""The reader of `hg.sources.tokenized`: a document of tokens for each text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.examples.containers import Deferred, Examples
from hostglobal.examples.reader import Identity, Layout, Reader
from hostglobal.text.encoding import TextEncoder
from hostglobal.text.token_files import TokenFiles


class _Stored(NamedTuple):
    """A document, as its files have it."""

    data: bytes
    dtype: str
    loss_mask: bytes | None


class TokenizedReader(Reader):
    tokens: TokenFiles

    def __init__(self, encoder: TextEncoder) -> None:
        self._tokenizer, texts = encoder.tokenizer, encoder.texts.layout
        self.tokens = files = TokenFiles(encoder)
        count = int(files.counts.sum())
        self.layout = Layout(
            [shard._replace(key=key) for shard, key in zip(texts.shards, files.keys)],
            texts.files,
            remote_bytes=count * files.dtype.itemsize if files.is_remote else 0,
            token_count=count,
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
        return Deferred(_decode, [_Stored(x, dtype, y) for x, y in zip(read("tokens"), masks)])


def _decode(documents: Sequence[_Stored]) -> Examples:
    return Examples(
        {"tokens": np.frombuffer(data, dtype).astype(np.int32)}
        | ({} if mask is None else {"loss_mask": np.frombuffer(mask, bool).copy()})
        for data, dtype, mask in documents
    )
