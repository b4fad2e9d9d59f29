"""The reader of `hg.sources.tokenized`, `chats` and `preferences`: tokens for each record."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.data.dataset import Identity, Input, Layout, Lookup, Reader, column_names
from hostglobal.data.examples.columns import Column, inside_len, top_key
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.examples.copying import own
from hostglobal.data.text import findings
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.kept_columns import KeptColumns
from hostglobal.data.text.token_files import TokenFiles
from hostglobal.data.views.filter import filtered

_OWN_COLUMNS = ("tokens", "loss_mask")


class _Stored(NamedTuple):
    """A record's documents, as their files have them."""

    tokens: list[bytes]
    loss_masks: list[bytes] | None
    dtype: str
    sides: tuple[str, ...]
    kept: dict[str, Any]


class TokenizedReader(Reader):
    """Views of it may also name the columns of its text."""

    def __init__(self, encoder: Encoder, keep: Sequence[str]) -> None:
        self._tokenizer = encoder.tokenizer
        self._texts = encoder.texts
        texts = encoder.texts.layout
        self._earlier_defaults = encoder.earlier_defaults
        self._sides = encoder.sides
        self._count = len(encoder.sides) or 1  # documents for each record
        self._own = self._sides or _OWN_COLUMNS[: 1 + encoder.has_loss_mask]
        self._keep = keep
        self._kept = self.lookup(keep) if keep else None

        self.files = files = TokenFiles(encoder)
        self.tokens = None if self._sides else files
        findings.report(self._texts, files.summaries, drops=encoder.drops)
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
        content = digest_of([summary["checks"] for summary in self.files.summaries])
        counts = [shard.examples for shard in self.layout.shards]
        digest = digest_of([counts, self.files.has_loss_mask, content])
        return Identity(
            digest,
            lambda: content,
            tokenizer=self._tokenizer,
            earlier_defaults=(*self._texts.identity.earlier_defaults, *self._earlier_defaults),
        )

    def fetch(self, indices: np.ndarray, epochs: np.ndarray) -> Deferred:
        if not len(indices):
            raise IndexError("a source of tokens cannot read an empty batch.")
        files, count, (shards, numbers) = self.files, self._count, self.layout.locate(indices)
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
        form = files.dtype.str, self._sides
        kept = self._kept(indices) if self._kept else [()] * len(indices)
        stored = zip(read("tokens"), masks, kept)
        return Deferred(
            _decode, [_Stored(x, y, *form, dict(zip(self._keep, z))) for x, y, z in stored]
        )

    def without_empty(self) -> Reader:
        """Bad records are stored as empty documents."""
        if not any("bad" in summary for summary in self.files.summaries):
            return self
        column = ".".join([*self._sides[:1], "tokens"])
        return filtered(self, [(f"len({column})", ">", 0)], None)

    def inputs(self, indices: np.ndarray) -> list[Input]:
        return [Input(self._texts, indices)]

    def token_lengths(self, shard: int) -> np.ndarray:
        """The tokens of each record. The sides of a pair count together."""
        lengths = self.files.documents(shard)[1]
        return np.asarray(lengths.reshape(-1, self._count).sum(axis=1))

    def origins(self, indices: np.ndarray) -> list[list[dict[str, Any]]]:
        return self._texts.origins(indices)

    def indices_of(self, file: str | None, record: int) -> np.ndarray:
        return self._texts.indices_of(file, record)

    def read_columns(self, shard: int, names: Sequence[str]) -> dict[str, Column]:
        of_text = [name for name in names if top_key(name, self._own) is None]
        found = self._texts.read_columns(shard, of_text) if of_text else {}
        for name in (name for name in names if name not in found):
            side, _, leaf = (inside_len(name) or "").rpartition(".")
            if side in (sides := self._sides or ("",)) and leaf in _OWN_COLUMNS:
                lengths = self.files.documents(shard)[1][sides.index(side) :: self._count]
                found[name] = Column(lengths, np.zeros(len(lengths), bool))
            else:
                found |= super().read_columns(shard, [name])
        return found

    def lookup(self, names: Sequence[str]) -> Lookup:
        if any(top_key(name, self._own) for name in names):
            return super().lookup(names)
        layout = self._texts.layout
        if layout.blocks is not None or layout.remote_bytes:
            return KeptColumns(self._texts, names)
        (lookup := self._texts.lookup(names))(np.array([0]))  # a misspelt name shows at once
        return lookup


def _keys_in_memory(texts: Reader) -> list[str]:
    """Of a source that does not state its columns. A warm start reads no file to learn them."""
    return [] if texts.layout.files else column_names(texts)


def _decode(records: Sequence[_Stored]) -> Examples:
    return Examples(map(_example, records))


def _example(stored: _Stored) -> dict[str, Any]:
    documents = [{"tokens": np.frombuffer(x, stored.dtype).astype(np.int32)} for x in stored.tokens]
    for document, mask in zip(documents, stored.loss_masks or ()):
        document["loss_mask"] = np.frombuffer(mask, bool).copy()
    example: dict[str, Any] = dict(zip(stored.sides, documents)) if stored.sides else documents[0]
    return example | own(stored.kept) if stored.kept else example
