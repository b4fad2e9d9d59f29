"""The encoder of `hg.sources.chats` and `hg.sources.preferences`.

A record's `Columns` give its conversations. A `Formatter` renders each, and finds the assistant's
turns in the text. The text is then tokenized whole, and the turns that are targets give the mask.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.text import spans
from hostglobal.data.text.chat import released_chats
from hostglobal.data.text.chat.control import ControlTokens
from hostglobal.data.text.chat.conversations import Columns, Conversation
from hostglobal.data.text.chat.dropped import DROPPED_TEXT, targets_that_remain
from hostglobal.data.text.chat.formatter import Formatted
from hostglobal.data.text.chat.formatters import Formatters
from hostglobal.data.text.chat.messages import texts_in
from hostglobal.data.text.chat.records import ShardRecords
from hostglobal.data.text.chat.templates import Template
from hostglobal.data.text.encoding import Batch, Encoded, Encoder
from hostglobal.data.text.findings import DROPPED, BadTextError, Findings
from hostglobal.data.text.released_tokens import ReleasedEntry
from hostglobal.data.text.tokenizer import Tokenizer

_VERSION = 2  # of the rules that give a conversation's tokens and mask
_CHARACTERS_AT_ONCE = 1 << 19
_RECORDS_AT_ONCE = 512

# Of one conversation.
MOST_CHARACTERS = 1 << 24
MOST_MESSAGES = 10_000


class _Document(NamedTuple):
    text: str
    edges: list[int]  # the start and the stop of each span of targets, in turn
    disguised: ControlTokens | None  # the tokens that are disguised in it, if any are


_EMPTY = _Document("", [], None)


class ConversationEncoder(Encoder):
    """Makes a document of each conversation. A record has one, or one for each of `sides`.

    A batch's item is a record's conversations, which are none for a bad record, and its notes.
    """

    def __init__(
        self,
        texts: Dataset,
        tokenizer: Tokenizer,
        templates: Mapping[str, Template],
        columns: Columns,
        *,
        special: str,
        drops: bool,
        allows_dropped: bool,
    ) -> None:
        train_on = columns.train_on
        settings = {name: [each.source, each.variables] for name, each in templates.items()}
        templates_digest = digest_of(settings)
        how = [_VERSION, columns.sides, columns.names, train_on, special, allows_dropped]
        key = [tokenizer.digest, how, templates_digest]
        super().__init__(texts, tokenizer, key, has_loss_mask=train_on is not None, drops=drops)

        self.sides = columns.sides
        self.released_key = released_chats.released_key(
            columns, tokenizer, templates_digest, special
        )
        if not allows_dropped:
            self.earlier_defaults = (f'allow="{DROPPED_TEXT}"',)
        self._columns = columns
        self._allows_dropped = allows_dropped
        self._template_name = templates["default"].name
        self._formatters = Formatters(
            templates, tokenizer, special=special, prompt=train_on is None
        )

    def key_for(self, shard: Shard[Dataset]) -> list[Any]:
        # A template sees columns that no argument names, so it matters which there are.
        return [*self.key, shard.key and shard.key.options, shard.fills_nulls]

    def released_key_for(self, shard: Shard[Dataset]) -> list[Any]:
        released_key = super().released_key_for(shard)
        return [*released_key, shard.key and shard.key.options, self.texts.schema.fills_nulls]

    def close(self) -> None:
        self._formatters.close()

    def matches_released(self, shard: int, released: ReleasedEntry) -> bool:
        return released_chats.is_still_right(
            released,
            self._records(shard),
            self._columns,
            self._formatters,
            self.texts.shard(shard),
            allows_dropped=self._allows_dropped,
        )

    def _records(self, shard: int) -> ShardRecords:
        return ShardRecords(self.texts.shard(shard), self._columns.names)

    def _batches(self, shard: int) -> Iterator[Batch]:
        batch = Batch(0, [], Findings())
        for number, record in enumerate(self._records(shard)):
            notes: list[str] = []
            try:
                conversations = self._columns.conversations(record, notes)
                batch.size += sum(map(_checked_size, conversations))
            except BadTextError as error:
                batch.findings.refuse(number, error)
                conversations = []
            except RecursionError:
                batch.findings.refuse(number, BadTextError.of_record("is nested too deeply"))
                conversations = []
            batch.items.append((conversations, notes))
            if batch.size >= _CHARACTERS_AT_ONCE or len(batch.items) >= _RECORDS_AT_ONCE:
                yield batch
                batch = Batch(number + 1, [], Findings())
        if batch.items:
            yield batch

    def _encode_batch(self, batch: Batch) -> Encoded:
        chats = [each.chat for conversations, _ in batch.items for each in conversations]
        with_texts = self._columns.train_on == "all"
        all_formatted = iter(self._formatters.format(chats, with_texts=with_texts))

        documents: list[_Document] = []
        empty_documents = [_EMPTY] * (len(self.sides) or 1)
        for number, (conversations, notes) in enumerate(batch.items, batch.first):
            formatted = list(itertools.islice(all_formatted, len(conversations)))
            try:
                made = [self._document(*each, notes) for each in zip(conversations, formatted)]
            except BadTextError as error:
                batch.findings.refuse(number, error)
                made = []
            documents += made or empty_documents
            if made and notes:
                for note in dict.fromkeys(notes):
                    batch.findings.note(number, note)

        if batch.first == 0 and batch.findings.bad == len(batch.items):
            _advise_against_dropping(batch.findings)

        tokens, masks = self._tokenize(documents)
        lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
        joined = np.concatenate(tokens, dtype=self.tokenizer.dtype, casting="unsafe")
        return Encoded(joined, lengths, masks if self.has_loss_mask else masks[:0])

    def _document(
        self, conversation: Conversation, formatted: Formatted | BadTextError, notes: list[str]
    ) -> _Document:
        """A conversation's text and its spans of targets. It adds any warning to `notes`."""
        if isinstance(formatted, BadTextError):
            raise formatted
        try:
            formatted.text.encode()
        except UnicodeEncodeError as error:  # JSON can hold half of a surrogate pair
            raise BadTextError.of_record(f"cannot be tokenized ({error.reason})") from None

        is_target = conversation.is_target
        if formatted.dropped and self._allows_dropped:
            notes += [DROPPED + each.kind for each in formatted.dropped]
        elif formatted.dropped:
            is_target = targets_that_remain(conversation, formatted.dropped, self._template_name)

        if self._columns.train_on == "all":
            every_span = [*formatted.turns, *formatted.texts]
            left_out = [
                (start, stop) for number, start, stop in every_span if not is_target[number]
            ]
            edges = spans.all_but(left_out, len(formatted.text))
        else:
            edges = []
            for number, start, stop in formatted.turns:
                if is_target[number]:
                    edges += (start, stop)
        return _Document(formatted.text, edges, formatted.disguised)

    def _tokenize(self, documents: list[_Document]) -> tuple[list[np.ndarray], np.ndarray]:
        """Each document's tokens, and all their masks end to end."""
        texts = ["" if each.disguised else each.text for each in documents]
        tokens = self.tokenizer.encode(texts)
        edges = [[] if each.disguised else each.edges for each in documents]
        mask = spans.loss_mask(self.tokenizer, texts, tokens, edges)
        if not any(each.disguised for each in documents):
            return tokens, mask

        # A text with disguised tokens needs another tokenizer, and takes the place left for it.
        masks = np.split(mask, np.cumsum([len(each) for each in tokens[:-1]], dtype=int))
        for i, document in enumerate(documents):
            if document.disguised is not None:
                renamed, real_ids = document.disguised.renamed
                renamed_tokens = renamed.encode([document.text])
                tokens[i] = real_ids[renamed_tokens[0]]
                masks[i] = spans.loss_mask(
                    renamed, [document.text], renamed_tokens, [document.edges]
                )
        return tokens, np.concatenate(masks)


def _advise_against_dropping(findings: Findings) -> None:
    """Gives each reason advice of its own, for a file that starts with nothing but bad records."""
    advice = "Mend such records, or check that the arguments name the right columns."
    for i, (number, reason) in enumerate(findings.reasons):
        if reason.endswith("?"):
            findings.reasons[i] = (number, f"{reason} {advice}")
        elif not reason.endswith("."):
            findings.reasons[i] = (number, f"{reason}. {advice}")


def _checked_size(conversation: Conversation) -> int:
    """The number of characters in a conversation. It raises if there are too many."""
    chat = conversation.chat
    size = 0
    if chat.tools or chat.variables:
        size = sum(map(len, texts_in([chat.tools, chat.variables])))
    for message in chat.messages:
        is_plain = len(message) == 2 and type(message.get("content")) is str
        size += len(message["content"]) if is_plain else sum(map(len, texts_in(message)))
    if size > MOST_CHARACTERS or len(chat.messages) > MOST_MESSAGES:
        raise BadTextError.of_record(
            f"has {len(chat.messages):,} messages of {size:,} characters, but the most are "
            f"{MOST_MESSAGES:,} and {MOST_CHARACTERS:,}"
        )
    return size
