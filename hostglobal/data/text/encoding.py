"""From a shard's records to its tokens, a batch at a time, on every core.

An `Encoder` makes a document of each record. It reads and checks the records on the calling thread,
and tokenizes each `Batch` of them on another. `TextEncoder` is the one for plain text, and
chat/encoder.py has the one for conversations.
"""

import abc
import collections
import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hostglobal.base.errors import suggest
from hostglobal.base.extras import require
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.text import spans
from hostglobal.data.text.findings import Findings, UnusableRecordError, refusal
from hostglobal.data.text.released_tokens import ReleasedEntry, ReleasedRules
from hostglobal.data.text.special_tokens import SpecialTokens
from hostglobal.data.text.tokenizer import SentencePiece, Tokenizer

if TYPE_CHECKING:
    from hostglobal.data.text.images.places import ImageFinder
    from hostglobal.data.text.images.slots import Expander

_CHARACTERS_AT_ONCE = 1 << 21
_TEXTS_AT_ONCE = 1 << 13
_BATCHES_AT_ONCE = 2  # one keeps the cores busy while the other's results are copied

# Of one text. For each of its bytes, tokenizers 1.x takes 6 to 40 of memory, and 0.2x up to 150.
MOST_CHARACTERS = 1 << 28
MOST_CHARACTERS_BEFORE_1 = 1 << 26


class Encoded(NamedTuple):
    """Some documents, end to end. An entry stores the checksums of these in this order."""

    tokens: np.ndarray
    lengths: np.ndarray
    loss_mask: np.ndarray  # empty if they have none
    image_counts: np.ndarray | None = None  # for each record, if the encoder takes images
    image_table: np.ndarray | None = None  # see images/stored.py


@dataclasses.dataclass
class Batch:
    """Consecutive records of a shard, with an item for each in the form that its encoder likes."""

    first_number: int
    items: list[Any] = dataclasses.field(default_factory=list)
    findings: Findings = dataclasses.field(default_factory=Findings)
    characters: int = 0


class Encoder(ReleasedRules, abc.ABC):
    """Makes a document of each record. One that it cannot use is empty, if it `drops` such.

    Attributes:
      key: JSON of all that the documents depend on, but for the records.
      sides: If each record makes several documents, their names.
      is_cached: False if the documents depend on something that `key` cannot have.
      has_releases: Whether an earlier release may have stored its documents.
      finder: If it takes images, what finds them in a record.
      expander: If it takes images, what gives their text.
    """

    sides: tuple[str, ...] = ()
    is_cached = True
    has_releases = True
    finder: "ImageFinder | None" = None
    expander: "Expander | None" = None

    def __init__(
        self, tokenizer: Tokenizer, key: list[Any], *, has_loss_mask: bool, drops: bool
    ) -> None:
        self.tokenizer = tokenizer
        self.key = key
        self.has_loss_mask = has_loss_mask
        self.drops = drops

    @property
    def documents_per_record(self) -> int:
        return len(self.sides) or 1

    def encode(self, shard: Shard[Dataset], findings: Findings) -> Iterator[Encoded]:
        """The documents of a shard's records, in order. It adds what it finds to `findings`."""
        pending: collections.deque[tuple[Batch, Future[Encoded]]] = collections.deque()

        def finish_oldest() -> Encoded:
            batch, future = pending.popleft()
            encoded = future.result()
            findings.add(batch.findings)
            if findings.bad and not self.drops:
                number, reason = findings.reasons[0]
                raise refusal(shard, number, reason)
            return encoded

        with ThreadPoolExecutor(_BATCHES_AT_ONCE, "tokenize") as pool:
            for batch in self._batches(shard):
                pending.append((batch, pool.submit(self._encode_batch, batch)))
                # Nothing more is read beside a very long text, since that takes so much memory.
                is_very_long = batch.characters >= 2 * _CHARACTERS_AT_ONCE
                most_pending = 0 if is_very_long else _BATCHES_AT_ONCE
                while len(pending) > most_pending:
                    yield finish_oldest()
            while pending:
                yield finish_oldest()

    def close(self) -> None:
        """Frees what encoding needs. A later call of `encode` makes it anew."""

    @abc.abstractmethod
    def _batches(self, shard: Shard[Dataset]) -> Iterator[Batch]:
        """Reads and checks a shard's records."""

    @abc.abstractmethod
    def _encode_batch(self, batch: Batch) -> Encoded:
        """Tokenizes a batch, and adds to its findings. Several threads may be in here at once."""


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
        # The *pieces* of a document are its bos, the tokens of each column, and its eos.
        self._is_column_target = [name in (train_on or ()) for name in columns]
        self._is_piece_target = [False, *self._is_column_target, True]
        is_before_1 = require("tokenizers", extra="text").__version__.startswith("0.")
        self._most_characters = MOST_CHARACTERS_BEFORE_1 if is_before_1 else MOST_CHARACTERS

        # What the defaults mean depends on the tokenizer.
        self._bos = tokenizer.leading_ids if bos is AS_TOKENIZER else _ids(tokenizer, "bos", bos)
        self._eos = _ids(tokenizer, "eos", eos)
        if len(columns) == 1:
            self._is_joined = False
        elif joined is None:
            self._is_joined = tokenizer.changes_text_at_joints
        else:
            self._is_joined = joined

        key: list[Any] = [
            tokenizer.digest,
            columns,
            _ids_in_key(self._bos),
            _ids_in_key(self._eos),
            self._is_piece_target if train_on else train_on,
        ]
        if self._is_joined:
            key.append("joined")
        self.released_key = key

        # One value of `special` is what the tokenizer does by itself, and needs no search.
        native_special = "text" if isinstance(tokenizer, SentencePiece) else "token"
        self._special = special
        self._special_tokens = None
        if special != native_special:
            self._special_tokens = _special_tokens_of(tokenizer, (*self._bos, *self._eos))
            key = [*key, {"special": special}]
        super().__init__(tokenizer, key, has_loss_mask=train_on is not None, drops=drops)

        earlier_defaults = []
        if bos is AS_TOKENIZER and self._bos:
            earlier_defaults.append("bos=None")
        if joined is None and self._is_joined:
            earlier_defaults.append("joined=False")
        if special != native_special and (special == "text" or drops):
            earlier_defaults.append(f'special="{native_special}"')
        self.earlier_defaults = tuple(earlier_defaults)

    def matches_released(self, shard: Shard[Dataset], released: ReleasedEntry) -> bool:
        """Whether no text has a special token. The key tells apart every other changed rule."""
        special_tokens = self._special_tokens
        assert special_tokens is not None

        # Each document has its `bos` and `eos`, so any further special id came from a text.
        document_count = shard.examples - released.summary.get("bad", 0)
        special_ends = np.count_nonzero(np.isin([*self._bos, *self._eos], special_tokens.ids))
        stored_count = sum(len(special_tokens.places_in(tokens)) for tokens in released.tokens())
        if stored_count != document_count * special_ends:
            return False

        if special_tokens.pattern is None:
            return True
        return not any(self._special_by_text(batch.items) for batch in self._batches(shard))

    # Reading records.

    def _batches(self, shard: Shard[Dataset]) -> Iterator[Batch]:
        batch = Batch(first_number=0)
        for number, example in enumerate(shard.stream(self._columns)):
            texts: list[str] = []
            try:
                for column in self._columns:
                    # The usual case, a short text in a dict, costs no call.
                    text = example.get(column) if type(example) is dict else None
                    if type(text) is not str or len(text) > self._most_characters:
                        text = self._checked_text(example, column)
                    texts.append(text)
                    batch.characters += len(text)
                batch.items.append(texts)
            except UnusableRecordError as error:
                batch.findings.refuse(number, error)
                batch.items.append(None)

            if batch.characters >= _CHARACTERS_AT_ONCE or len(batch.items) >= _TEXTS_AT_ONCE:
                yield batch
                batch = Batch(first_number=number + 1)
        if batch.items:
            yield batch

    def _checked_text(self, example: Any, column: str) -> str:
        """The text in an example's column. It raises `UnusableRecordError` if there is none."""
        if isinstance(example, str) and len(self._columns) == 1:
            example = {column: example}
        if not isinstance(example, Mapping):
            raise UnusableRecordError.of_record(
                f"is a {type(example).__name__}, not a dict with {column!r}"
            )
        if column not in example:
            choices = suggest(column, example).removesuffix(".")
            raise UnusableRecordError.of_missing_column(column, choices)

        text = example[column]
        if text is None:
            raise UnusableRecordError.of_column(column, "is null or missing")
        if not isinstance(text, str | bytes):
            raise UnusableRecordError.of_column(column, f"is {text!r:.60}, which is not text")
        if len(text) > self._most_characters:
            advice = "Split it"
            if len(text) <= MOST_CHARACTERS:
                advice = "Split it, or install tokenizers 1.0 or later"
            raise UnusableRecordError.of_column(
                column,
                f"has {len(text):,} characters, but a text can have at most "
                f"{self._most_characters:,}, since tokenizing it would take many gigabytes. "
                f"{advice}",
            )

        if isinstance(text, str):
            return str(text)
        try:
            return text.decode()
        except UnicodeDecodeError as error:
            raise UnusableRecordError.of_column(column, f"is not UTF-8 ({error})") from None

    # Tokenizing them.

    def _encode_batch(self, batch: Batch) -> Encoded:
        try:
            encoded = self._encode_records([texts for texts in batch.items if texts is not None])
        except Exception:
            # The library fails for a whole batch, and does not say at which text.
            has_refused_any = self._refuse_bad_texts(batch)
            if not has_refused_any:
                raise
            return self._encode_batch(batch)

        # Each bad record gets an empty document.
        if batch.findings.bad:
            is_sound = [texts is not None for texts in batch.items]
            lengths = np.zeros(len(batch.items), np.int64)
            lengths[is_sound] = encoded.lengths
            encoded = encoded._replace(lengths=lengths)
        if self._special_tokens is None:
            return encoded

        # Few records have a special token, so only their documents are made again.
        replacements = {}
        special_names = self._special_by_id(encoded) | self._special_by_text(batch.items)
        for row, name in special_names.items():
            if self._special == "text":
                replacements[row] = self._encode_records([batch.items[row]], special_as_text=True)
            else:
                batch.findings.refuse(batch.first_number + row, self._special_error(name))
                replacements[row] = self._encode_records([])
        return _with_documents_replaced(encoded, replacements)

    def _encode_records(self, records: list[list[str]], special_as_text: bool = False) -> Encoded:
        """The documents of some sound records, each of which is the text of each column."""
        if not records:
            return Encoded(np.zeros(0, self.tokenizer.dtype), np.zeros(0, int), np.zeros(0, bool))
        if self._is_joined:
            texts = ["".join(record) for record in records]
            is_piece_target = [False, False, True]  # the mask of the text comes later
        else:
            texts = list(itertools.chain.from_iterable(records))
            is_piece_target = self._is_piece_target

        if special_as_text:
            assert self._special_tokens is not None
            tokenizer, real_ids = self._special_tokens.as_text
            tokenizers_tokens = tokenizer.encode(texts)
            text_tokens = [real_ids[tokens] for tokens in tokenizers_tokens]
        else:
            tokenizer = self.tokenizer
            tokenizers_tokens = tokenizer.encode(texts)
            text_tokens = tokenizers_tokens

        pieces = self._pieces(text_tokens, len(records))
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        # An empty piece, such as an absent bos, would cost as much to join as any other.
        filled_pieces = list(itertools.compress(pieces, sizes.tolist()))
        tokens = np.concatenate(
            filled_pieces or pieces, dtype=self.tokenizer.dtype, casting="unsafe"
        )
        lengths = sizes.reshape(len(records), -1).sum(axis=1)
        if not self.has_loss_mask:
            return Encoded(tokens, lengths, np.zeros(0, bool))

        mask = np.repeat(np.tile(is_piece_target, len(records)), sizes)
        if self._is_joined:
            is_text = np.repeat(np.tile([False, True, False], len(records)), sizes)
            edges = [self._edges_of_targets(record) for record in records]
            mask[is_text] = spans.loss_mask(tokenizer, texts, tokenizers_tokens, edges)
        return Encoded(tokens, lengths, mask)

    def _pieces(self, text_tokens: list[np.ndarray], record_count: int) -> list[np.ndarray]:
        """For each record in turn: the bos, the tokens of each of its texts, and the eos."""
        texts_each = len(text_tokens) // record_count
        pieces_each = texts_each + 2

        # Slices fill in one piece of every record at once, with no loop over the records.
        bos = np.array(self._bos, np.int64)
        eos = np.array(self._eos, np.int64)
        pieces = [bos] * (pieces_each * record_count)
        for i in range(texts_each):
            pieces[1 + i :: pieces_each] = text_tokens[i::texts_each]
        pieces[pieces_each - 1 :: pieces_each] = [eos] * record_count
        return pieces

    def _edges_of_targets(self, texts: list[str]) -> list[int]:
        """Where each column that is a target starts and stops, once a record's texts are joined."""
        edges: list[int] = []
        start = 0
        for text, is_target in zip(texts, self._is_column_target):
            stop = start + len(text)
            if is_target:
                edges += (start, stop)
            start = stop
        return edges

    def _refuse_bad_texts(self, batch: Batch) -> bool:
        """Tokenizes each text alone, and refuses the records that fail. It says whether any did."""
        bad_before = batch.findings.bad
        for row, texts in enumerate(batch.items):
            for column, text in zip(self._columns, texts or ()):
                try:
                    text.encode()  # JSON can hold half of a surrogate pair
                    self.tokenizer.encode([text])
                except Exception as error:
                    bad = UnusableRecordError.of_column(
                        column, f"cannot be tokenized ({error!s:.200})"
                    )
                    batch.findings.refuse(batch.first_number + row, bad)
                    batch.items[row] = None
                    break
        return batch.findings.bad > bad_before

    # Finding special tokens in their texts. See special_tokens.py for why there are two ways.

    def _special_by_id(self, encoded: Encoded) -> dict[int, str]:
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

    def _special_by_text(self, records: list[list[str] | None]) -> dict[int, str]:
        """By row, the first special token of each record, among those that ids do not show."""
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

    def _special_error(self, name: str) -> UnusableRecordError:
        if isinstance(self.tokenizer, SentencePiece):
            as_token = "A SentencePiece model cannot read it as that token; a tokenizer.json can"
        else:
            as_token = (
                'If it means that token, pass special="token", with bos=None or eos=None where '
                "the texts have their own"
            )
        return UnusableRecordError.of_record(
            f"has the special token {name!r} in its text. If that is ordinary text, pass "
            f'special="text". {as_token}.'
        )


# For `special="text"` they compile a second tokenizer, which each wave of files would wait for.
@functools.lru_cache(maxsize=4)
def _special_tokens_of(tokenizer: Tokenizer, ends: tuple[int, ...]) -> SpecialTokens:
    return SpecialTokens(tokenizer, ends)


def _ids(tokenizer: Tokenizer, argument: str, token: Any) -> list[int]:
    """The id that the argument `bos` or `eos` names, in a list; or none."""
    token_id = tokenizer.id_of(argument, token)
    return [] if token_id is None else [token_id]


def _ids_in_key(ids: list[int]) -> list[int] | int | None:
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
