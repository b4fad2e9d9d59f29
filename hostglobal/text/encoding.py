"""From a shard's texts to its tokens, a batch at a time, on every core."""

import abc
import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from hostglobal.errors import suggest
from hostglobal.examples.reader import Reader
from hostglobal.extras import require
from hostglobal.text import spans
from hostglobal.text.findings import RECORD, BadTextError, Findings, refusal
from hostglobal.text.released_tokens import ReleasedRules
from hostglobal.text.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE, _TEXTS_AT_ONCE = 1 << 21, 1 << 13
_BATCHES_AT_ONCE = 2  # one keeps the cores busy while the other's results are copied
# Of one text. For each of its bytes, tokenizers 1.x takes 6 to 40 of memory, and 0.2x up to 150.
MOST_CHARACTERS, MOST_CHARACTERS_BEFORE_1 = 1 << 28, 1 << 26


class Encoded(NamedTuple):
    """Some documents, end to end."""

    tokens: np.ndarray
    lengths: np.ndarray
    loss_mask: np.ndarray  # empty if they have none


@dataclasses.dataclass
class Batch:
    """Consecutive records of a shard, with an item for each."""

    first: int
    items: list[Any]
    findings: Findings
    size: int = 0  # in characters


class Encoder(ReleasedRules, abc.ABC):
    """Makes a document of each record. One that it cannot use is empty, if it `drops` such.

    `key` is JSON of all that the documents depend on, but for the records.
    """

    sides: tuple[str, ...] = ()  # if each record makes several documents, their names

    def __init__(
        self,
        texts: Reader,
        tokenizer: Tokenizer,
        key: list[Any],
        *,
        has_loss_mask: bool,
        drops: bool,
    ) -> None:
        self.texts, self.tokenizer, self.key = texts, tokenizer, key
        self.has_loss_mask, self.drops = has_loss_mask, drops

    def encode(self, shard: int, findings: Findings) -> Iterator[Encoded]:
        coming: collections.deque[tuple[Batch, Future[Encoded]]] = collections.deque()

        def finished() -> Encoded:
            batch, future = coming.popleft()
            encoded = future.result()
            findings.add(batch.findings)
            if findings.bad and not self.drops:
                raise refusal(self.texts, shard, *findings.reasons[0])
            return encoded

        with ThreadPoolExecutor(_BATCHES_AT_ONCE, "tokenize") as pool:
            for batch in self._batches(shard):
                coming.append((batch, pool.submit(self._encode_batch, batch)))
                # A very long text is tokenized alone, since it takes so much memory.
                while len(coming) > _BATCHES_AT_ONCE * (batch.size < 2 * _CHARACTERS_AT_ONCE):
                    yield finished()
            while coming:
                yield finished()

    def close(self) -> None:
        """Frees what encoding needs. A later call of `encode` makes it anew."""

    @abc.abstractmethod
    def _batches(self, shard: int) -> Iterator[Batch]: ...

    @abc.abstractmethod
    def _encode_batch(self, batch: Batch) -> Encoded: ...


class TextEncoder(Encoder):
    """A document is its `bos`, the tokens of its `columns`, and its `eos`.

    A batch's item is the text of each column, or None for a bad record.
    """

    def __init__(
        self,
        texts: Reader,
        tokenizer: Tokenizer,
        columns: list[str],
        train_on: list[str] | None,
        bos: int | None,
        eos: int | None,
        *,
        joined: bool,
        drops: bool,
    ) -> None:
        self._columns, self._bos, self._eos = columns, bos, eos
        self._joined = joined and len(columns) > 1
        is_old = require("tokenizers", extra="text").__version__.startswith("0.")
        self._most_characters = MOST_CHARACTERS_BEFORE_1 if is_old else MOST_CHARACTERS
        self._is_target = [False, *(name in (train_on or ()) for name in columns), True]
        key = [tokenizer.digest, columns, bos, eos, train_on and self._is_target]
        key += ["joined"] if self._joined else []
        super().__init__(texts, tokenizer, key, has_loss_mask=train_on is not None, drops=drops)

    def _batches(self, shard: int) -> Iterator[Batch]:
        batch = Batch(0, [], Findings())
        for number, example in enumerate(self.texts.stream(shard, self._columns)):
            texts: list[str] = []
            try:
                for column in self._columns:
                    text = example.get(column) if type(example) is dict else None
                    if type(text) is not str or len(text) > self._most_characters:
                        text = self._as_text(example, column)
                    texts.append(text)
                    batch.size += len(text)
                batch.items.append(texts)
            except BadTextError as error:
                batch.findings.refuse(number, error)
                batch.items.append(None)
            if batch.size >= _CHARACTERS_AT_ONCE or len(batch.items) >= _TEXTS_AT_ONCE:
                yield batch
                batch = Batch(number + 1, [], Findings())
        if batch.items:
            yield batch

    def _as_text(self, example: Any, column: str) -> str:
        if isinstance(example, str) and len(self._columns) == 1:
            example = {column: example}
        if not isinstance(example, Mapping):
            raise BadTextError.of_record(
                f"is a {type(example).__name__}, not a dict with {column!r}"
            )
        if column not in example:
            choices = suggest(column, example).removesuffix(".")
            raise BadTextError.of_record(f"has no column {column!r}. {choices}")
        text, name = example[column], f"{column!r} of {RECORD}"
        if not isinstance(text, str | bytes):
            found = "null or missing" if text is None else f"{text!r:.60}, which is not text"
            raise BadTextError(f"{name} is {found}")
        if len(text) > self._most_characters:
            other = ", or install tokenizers 1.0 or later" * (len(text) <= MOST_CHARACTERS)
            raise BadTextError(
                f"{name} has {len(text):,} characters, but a text can have at most "
                f"{self._most_characters:,}, since tokenizing it would take many gigabytes. "
                f"Split it{other}"
            )
        try:
            return str(text) if isinstance(text, str) else text.decode()
        except UnicodeDecodeError as error:
            raise BadTextError(f"{name} is not UTF-8 ({error})") from None

    def _encode_batch(self, batch: Batch) -> Encoded:
        try:
            encoded = self._encode_records([each for each in batch.items if each is not None])
        except Exception:
            if not self._refuse_bad_texts(batch):
                raise
            return self._encode_batch(batch)
        if not batch.findings.bad:
            return encoded
        lengths = np.zeros(len(batch.items), np.int64)
        lengths[[each is not None for each in batch.items]] = encoded.lengths
        return encoded._replace(lengths=lengths)

    def _encode_records(self, records: list[list[str]]) -> Encoded:
        if not records:
            return Encoded(np.zeros(0, self.tokenizer.dtype), np.zeros(0, int), np.zeros(0, bool))
        flat = map("".join, records) if self._joined else itertools.chain.from_iterable(records)
        encoded = self.tokenizer.encode(texts := list(flat))
        # The pieces of each document: its bos, its texts and its eos.
        is_target = [False, False, True] if self._joined else self._is_target
        width, count = len(is_target), len(is_target) - 2
        bos, eos = (np.array([] if x is None else [x], np.int64) for x in (self._bos, self._eos))
        pieces = ([bos] * (1 + count) + [eos]) * len(records)
        for i in range(count):
            pieces[1 + i :: width] = encoded[i::count]
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        pieces = list(itertools.compress(pieces, sizes.tolist())) or pieces
        tokens = np.concatenate(pieces, dtype=self.tokenizer.dtype, casting="unsafe")
        mask = np.zeros(0, bool)
        if self.has_loss_mask:
            mask = np.repeat(np.tile(is_target, len(records)), sizes)
        if self.has_loss_mask and self._joined:
            is_text = np.repeat(np.tile([False, True, False], len(records)), sizes)
            edges = list(map(self._edges, records))
            mask[is_text] = spans.loss_mask(self.tokenizer, texts, encoded, edges)
        return Encoded(tokens, sizes.reshape(-1, width).sum(1), mask)

    def _edges(self, texts: list[str]) -> list[int]:
        columns = itertools.pairwise(itertools.accumulate(map(len, texts), initial=0))
        return [
            x for span, is_target in zip(columns, self._is_target[1:]) if is_target for x in span
        ]

    def _refuse_bad_texts(self, batch: Batch) -> bool:
        """Whether it found any."""
        before = batch.findings.bad
        for i, texts in enumerate(batch.items):
            for column, text in zip(self._columns, texts or ()):
                try:
                    text.encode()  # JSON can hold half of a surrogate pair
                    self.tokenizer.encode([text])
                except Exception as error:
                    reason = f"{column!r} of {RECORD} cannot be tokenized ({error!s:.200})"
                    batch.findings.refuse(batch.first + i, BadTextError(reason))
                    batch.items[i] = None
                    break
        return batch.findings.bad > before
