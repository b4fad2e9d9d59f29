"""From a shard's texts to its tokens, a batch at a time, on every core."""

import abc
import collections
import dataclasses
import enum
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import suggest
from hostglobal.base.extras import require
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.text import spans
from hostglobal.data.text.findings import RECORD, BadTextError, Findings, refusal
from hostglobal.data.text.released_tokens import ReleasedEntry, ReleasedRules
from hostglobal.data.text.special_tokens import SpecialTokens
from hostglobal.data.text.tokenizer import SentencePiece, Tokenizer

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
        texts: Dataset,
        tokenizer: Tokenizer,
        key: list[Any],
        *,
        has_loss_mask: bool,
        drops: bool,
    ) -> None:
        self.texts, self.tokenizer, self.key = texts, tokenizer, key
        self.has_loss_mask, self.drops = has_loss_mask, drops

    def key_for(self, shard: Shard[Dataset]) -> list[Any]:
        """Its `key`, and whatever else of one shard its documents depend on, beside the values."""
        return self.key

    def released_key_for(self, shard: Shard[Dataset]) -> list[Any]:
        """The same, as releases had it."""
        return self.released_key or self.key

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


class BosDefault(enum.Enum):
    """The default of `bos`: whatever the tokenizer's own settings put before a text."""

    AS_TOKENIZER = enum.auto()

    def __repr__(self) -> str:
        return "<as the tokenizer>"


AS_TOKENIZER = BosDefault.AS_TOKENIZER


class TextEncoder(Encoder):
    """A document is its `bos`, the tokens of its `columns`, and its `eos`.

    The arguments are those of `hg.sources.tokenized`. A batch's item is the text of each column, or
    None for a bad record.
    """

    def __init__(
        self,
        texts: Dataset,
        tokenizer: Tokenizer,
        columns: list[str],
        *,
        train_on: list[str] | None,
        bos: str | int | BosDefault | None,
        eos: str | int | None,
        joined: bool | None,
        special: str,
        drops: bool,
    ) -> None:
        self._columns = columns
        self._is_target = [False, *(name in (train_on or ()) for name in columns), True]
        is_old = require("tokenizers", extra="text").__version__.startswith("0.")
        self._most_characters = MOST_CHARACTERS_BEFORE_1 if is_old else MOST_CHARACTERS

        # What the defaults mean depends on the tokenizer.
        self._bos = tokenizer.leading_ids if bos is AS_TOKENIZER else _ids(tokenizer, "bos", bos)
        self._eos = _ids(tokenizer, "eos", eos)
        self._joined = len(columns) > 1 and (
            tokenizer.changes_text_at_joints if joined is None else joined
        )

        # One value of `special` is what the tokenizer does by itself, and needs no search.
        native_special = "text" if isinstance(tokenizer, SentencePiece) else "token"
        self._special = special
        self._special_tokens = None
        if special != native_special:
            self._special_tokens = SpecialTokens(tokenizer, [*self._bos, *self._eos])

        key: list[Any] = [tokenizer.digest, columns, _in_key(self._bos), _in_key(self._eos)]
        key.append(train_on and self._is_target)
        if self._joined:
            key.append("joined")
        self.released_key = key
        if special != native_special:
            key = [*key, {"special": special}]
        super().__init__(texts, tokenizer, key, has_loss_mask=train_on is not None, drops=drops)

        earlier_defaults = []
        if bos is AS_TOKENIZER and self._bos:
            earlier_defaults.append("bos=None")
        if joined is None and self._joined:
            earlier_defaults.append("joined=False")
        if special != native_special and (special == "text" or drops):
            earlier_defaults.append(f'special="{native_special}"')
        self.earlier_defaults = tuple(earlier_defaults)

    def matches_released(self, shard: int, released: ReleasedEntry) -> bool:
        """The key has `bos` and `joined`, so the only question is whether any text is special."""
        special_tokens = self._special_tokens
        assert special_tokens is not None

        documents = self.texts.counts[shard] - released.summary.get("bad", 0)
        special_ends = np.count_nonzero(np.isin([*self._bos, *self._eos], special_tokens.ids))
        stored = sum(len(special_tokens.places_in(tokens)) for tokens in released.tokens())
        if stored != documents * special_ends:
            return False

        if special_tokens.pattern is None:
            return True
        return not any(self._special_texts(batch.items) for batch in self._batches(shard))

    def _batches(self, shard: int) -> Iterator[Batch]:
        batch = Batch(0, [], Findings())
        for number, example in enumerate(self.texts.shard(shard).stream(self._columns)):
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

        if batch.findings.bad:
            lengths = np.zeros(len(batch.items), np.int64)
            lengths[[each is not None for each in batch.items]] = encoded.lengths
            encoded = encoded._replace(lengths=lengths)
        if self._special_tokens is None:
            return encoded

        # Few records have a special token, so only their documents are made again.
        replacements = {}
        special_names = self._special_ids(encoded) | self._special_texts(batch.items)
        for row, name in special_names.items():
            if self._special == "text":
                replacements[row] = self._encode_records([batch.items[row]], special_as_text=True)
            else:
                batch.findings.refuse(batch.first + row, self._special_error(name))
                replacements[row] = self._encode_records([])
        return _with_documents_replaced(encoded, replacements)

    def _special_ids(self, encoded: Encoded) -> dict[int, str]:
        """By row, the first special token of each document that has one between its ends."""
        assert self._special_tokens is not None
        places = self._special_tokens.places_in(encoded.tokens)
        stops = np.cumsum(encoded.lengths)
        rows = stops.searchsorted(places, side="right")
        text_starts = stops[rows] - encoded.lengths[rows] + len(self._bos)
        text_stops = stops[rows] - len(self._eos)
        is_in_text = (text_starts <= places) & (places < text_stops)

        rows, firsts = np.unique(rows[is_in_text], return_index=True)
        ids = encoded.tokens[places[is_in_text][firsts]]
        return dict(zip(rows.tolist(), map(self._special_tokens.name_of, ids.tolist())))

    def _special_texts(self, records: list[list[str] | None]) -> dict[int, str]:
        """The same, for the special tokens that ids do not show."""
        assert self._special_tokens is not None
        pattern = self._special_tokens.pattern
        names: dict[int, str] = {}
        if pattern is None:
            return names
        for row, texts in enumerate(records):
            match = pattern.search("".join(texts)) if texts else None
            if match:
                names[row] = match[0]
        return names

    def _special_error(self, name: str) -> BadTextError:
        if isinstance(self.tokenizer, SentencePiece):
            as_token = "A SentencePiece model cannot read it as that token; a tokenizer.json can"
        else:
            as_token = (
                'If it means that token, pass special="token", with bos=None or eos=None where '
                "the texts have their own"
            )
        return BadTextError.of_record(
            f"has the special token {name!r} in its text. If that is ordinary text, pass "
            f'special="text". {as_token}.'
        )

    def _encode_records(self, records: list[list[str]], special_as_text: bool = False) -> Encoded:
        if not records:
            return Encoded(np.zeros(0, self.tokenizer.dtype), np.zeros(0, int), np.zeros(0, bool))
        if self._joined:
            texts = ["".join(record) for record in records]
            is_target = [False, False, True]  # the mask of the text comes later
        else:
            texts = list(itertools.chain.from_iterable(records))
            is_target = self._is_target

        if special_as_text:
            assert self._special_tokens is not None
            tokenizer, real_ids = self._special_tokens.as_text
            own_tokens = tokenizer.encode(texts)
            text_tokens = [real_ids[each] for each in own_tokens]
        else:
            tokenizer = self.tokenizer
            own_tokens = text_tokens = tokenizer.encode(texts)

        # The pieces of each document are its bos, its texts and its eos.
        pieces_each = len(is_target)
        texts_each = pieces_each - 2
        bos = np.array(self._bos, np.int64)
        eos = np.array(self._eos, np.int64)
        pieces = ([bos] * (1 + texts_each) + [eos]) * len(records)
        for i in range(texts_each):
            pieces[1 + i :: pieces_each] = text_tokens[i::texts_each]
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        pieces = list(itertools.compress(pieces, sizes.tolist())) or pieces
        tokens = np.concatenate(pieces, dtype=self.tokenizer.dtype, casting="unsafe")

        mask = np.zeros(0, bool)
        if self.has_loss_mask:
            mask = np.repeat(np.tile(is_target, len(records)), sizes)
        if self.has_loss_mask and self._joined:
            is_text = np.repeat(np.tile([False, True, False], len(records)), sizes)
            edges = list(map(self._edges, records))
            mask[is_text] = spans.loss_mask(tokenizer, texts, own_tokens, edges)
        return Encoded(tokens, sizes.reshape(-1, pieces_each).sum(1), mask)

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


def _ids(tokenizer: Tokenizer, argument: str, token: Any) -> list[int]:
    """The id that the argument `bos` or `eos` names, in a list; or none."""
    token_id = tokenizer.id_of(argument, token)
    return [] if token_id is None else [token_id]


def _in_key(ids: list[int]) -> list[int] | int | None:
    """A `bos` or an `eos` as cache keys have it: a list only if there are several."""
    if len(ids) > 1:
        return ids
    return ids[0] if ids else None


def _with_documents_replaced(encoded: Encoded, replacements: dict[int, Encoded]) -> Encoded:
    """`encoded`, with another document, or an empty one, in each of some rows."""
    if not replacements:
        return encoded
    stops = np.cumsum(encoded.lengths)
    lengths = encoded.lengths.copy()
    tokens = []
    masks = []
    copied = 0  # tokens of `encoded`
    for row in sorted(replacements):
        start = stops[row] - encoded.lengths[row]
        tokens += [encoded.tokens[copied:start], replacements[row].tokens]
        masks += [encoded.loss_mask[copied:start], replacements[row].loss_mask]
        lengths[row] = len(replacements[row].tokens)
        copied = stops[row]
    tokens.append(encoded.tokens[copied:])
    masks.append(encoded.loss_mask[copied:])
    return Encoded(np.concatenate(tokens), lengths, np.concatenate(masks))
