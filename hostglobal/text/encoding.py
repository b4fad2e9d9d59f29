"""From a shard's texts to its tokens, a batch at a time, on every core."""

import collections
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from hostglobal.errors import SourceError, suggest
from hostglobal.examples.reader import Reader, record_name
from hostglobal.extras import require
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


class _Name(NamedTuple):
    """Of a record. It is looked up only if a message shows it."""

    reader: Reader
    shard: int
    number: int

    def __str__(self) -> str:
        return record_name(*self)


class TextEncoder:
    """A document is its `bos`, the tokens of each of its `columns`, and its `eos`."""

    def __init__(
        self,
        texts: Reader,
        tokenizer: Tokenizer,
        columns: list[str],
        train_on: list[str] | None,
        bos: int | None,
        eos: int | None,
    ) -> None:
        self.texts, self.tokenizer, self._columns = texts, tokenizer, columns
        self._bos, self._eos = bos, eos
        is_old = require("tokenizers", extra="text").__version__.startswith("0.")
        self._most_characters = MOST_CHARACTERS_BEFORE_1 if is_old else MOST_CHARACTERS
        self.has_loss_mask = train_on is not None
        self._is_target = [False, *(name in (train_on or ()) for name in columns), True]
        self.key = [tokenizer.digest, columns, bos, eos, train_on and self._is_target]

    def encode(self, shard: int) -> Iterator[Encoded]:
        coming: collections.deque[Future[Encoded]] = collections.deque()
        with ThreadPoolExecutor(_BATCHES_AT_ONCE, "tokenize") as pool:
            for first, texts, size in self._batches(shard):
                coming.append(pool.submit(self._encode_batch, shard, first, texts))
                # A very long text is tokenized alone, since it takes so much memory.
                while len(coming) > (_BATCHES_AT_ONCE if size < 2 * _CHARACTERS_AT_ONCE else 0):
                    yield coming.popleft().result()
            yield from (each.result() for each in coming)

    def _batches(self, shard: int) -> Iterator[tuple[int, list[str], int]]:
        """The number of a document, the texts of that and the next few, and their characters."""
        first, size, texts = 0, 0, list[str]()
        for number, example in enumerate(self.texts.stream(shard, self._columns)):
            for column in self._columns:
                text = example.get(column) if type(example) is dict else None
                if type(text) is not str or len(text) > self._most_characters:
                    text = self._as_text(example, column, _Name(self.texts, shard, number))
                texts.append(text)
                size += len(text)
            if size >= _CHARACTERS_AT_ONCE or len(texts) >= _TEXTS_AT_ONCE:
                yield first, texts, size
                first, size, texts = number + 1, 0, []
        if texts:
            yield first, texts, size

    def _as_text(self, example: Any, column: str, name: _Name) -> str:
        if isinstance(example, str) and len(self._columns) == 1:
            example = {column: example}
        if not isinstance(example, Mapping):
            raise SourceError(f"{name} is a {type(example).__name__}, not a dict with {column!r}.")
        if column not in example:
            raise SourceError(f"{name} has no column {column!r}. {suggest(column, example)}")
        text = example[column]
        if not isinstance(text, str | bytes):
            found = "null or missing" if text is None else f"{text!r:.60}, which is not text"
            fix = "Mend or remove that record, or name another column"
            raise SourceError(f"{column!r} of {name} is {found}. {fix}.")
        if len(text) > self._most_characters:
            other = ", or install tokenizers 1.0 or later" * (len(text) <= MOST_CHARACTERS)
            raise SourceError(
                f"{column!r} of {name} has {len(text):,} characters, but a text can have at most "
                f"{self._most_characters:,}, since tokenizing it would take many gigabytes. "
                f"Split it{other}."
            )
        try:
            return str(text) if isinstance(text, str) else text.decode()
        except UnicodeDecodeError as error:
            raise SourceError(f"{column!r} of {name} is not UTF-8 ({error}). Mend it.") from None

    def _encode_batch(self, shard: int, first: int, texts: list[str]) -> Encoded:
        try:
            encoded = self.tokenizer.encode(texts)
        except Exception:
            self._name_the_bad_text(shard, first, texts)
            raise
        # The pieces of each document: its bos, its columns and its eos.
        width, columns = len(self._is_target), len(self._columns)
        bos, eos = (np.array([] if x is None else [x], np.int64) for x in (self._bos, self._eos))
        pieces = ([bos] * (1 + columns) + [eos]) * (len(texts) // columns)
        for column in range(columns):
            pieces[1 + column :: width] = encoded[column::columns]
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        tokens = np.concatenate(pieces, dtype=self.tokenizer.dtype, casting="unsafe")
        is_target = np.tile(self._is_target, len(pieces) // width)
        mask = np.repeat(is_target, sizes) if self.has_loss_mask else is_target[:0]
        return Encoded(tokens, sizes.reshape(-1, width).sum(1), mask)

    def _name_the_bad_text(self, shard: int, first: int, texts: list[str]) -> None:
        for i, text in enumerate(texts):
            try:
                text.encode()  # JSON can hold half of a surrogate pair
                self.tokenizer.encode([text])
            except Exception as error:
                number, column = divmod(i, len(self._columns))
                raise SourceError(
                    f"{self._columns[column]!r} of {_Name(self.texts, shard, first + number)} "
                    f"cannot be tokenized ({error!s:.200}). Mend or remove that record."
                ) from None
