"""The encoder of `hg.sources.chats` and `hg.sources.preferences`.

A record's `Columns` give its conversations. A `Formatter` renders each, and finds the assistant's
turns in the text. The text is then tokenized whole, and the turns that are targets give the mask.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.text import spans
from hostglobal.data.text.chat import released_chats, unused_media
from hostglobal.data.text.chat.control_tokens import ControlTokens
from hostglobal.data.text.chat.conversations import Columns, Conversation
from hostglobal.data.text.chat.dropped import DROPPED_TEXT, targets_that_remain
from hostglobal.data.text.chat.formatter import Formatted, Formatters
from hostglobal.data.text.chat.messages import texts_in
from hostglobal.data.text.chat.records import Record, ShardRecords
from hostglobal.data.text.chat.templates import DEFAULT, Template
from hostglobal.data.text.encoding import Batch, Encoded, Encoder
from hostglobal.data.text.findings import (
    DROPPED,
    Findings,
    UnexpectedImageError,
    UnusableRecordError,
)
from hostglobal.data.text.released_tokens import ReleasedEntry
from hostglobal.data.text.tokenizer import Tokenizer

_VERSION = 2  # of the rules that give a conversation's tokens and mask
_CHARACTERS_AT_ONCE = 1 << 19
_RECORDS_AT_ONCE = 512

# Of one conversation.
MOST_CHARACTERS = 1 << 24
MOST_MESSAGES = 10_000


class Text(NamedTuple):
    """A conversation that is ready to be tokenized."""

    text: str
    edges: list[int]  # the start and the stop of each span of targets, in turn
    disguised: ControlTokens | None  # the tokens that are disguised in it, if any are


_EMPTY = Text("", [], None)


@dataclasses.dataclass
class Item:
    """What a batch has for one record."""

    conversations: list[Conversation]  # none for a bad record
    notes: list[str]  # which deserve a warning


class ConversationEncoder(Encoder):
    """Makes a document of each conversation. A record has one, or one for each of `sides`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, Template],
        columns: Columns,
        *,
        special: str,
        drops: bool,
        allows_dropped: bool,
        keep: Sequence[str] = (),
    ) -> None:
        train_on = columns.train_on
        templates_digest = digest_of(
            {name: [template.source, template.variables] for name, template in templates.items()}
        )
        rules = [_VERSION, columns.sides, columns.names, train_on, special, allows_dropped]
        key = [tokenizer.digest, rules, templates_digest]
        super().__init__(tokenizer, key, has_loss_mask=train_on is not None, drops=drops)

        self.sides = columns.sides
        self.released_key = released_chats.released_key(
            columns, tokenizer, templates_digest, special
        )
        if not allows_dropped:
            self.earlier_defaults = (f'allow="{DROPPED_TEXT}"',)
        self._columns = columns
        self._other_columns: list[str] = []  # that are read too
        # Images in a column that is kept are not lost, since the transform gets them.
        self._used_media = unused_media.MEDIA_COLUMNS.intersection([*columns.names, *keep])
        self._allows_dropped = allows_dropped
        self._template_name = templates[DEFAULT].name
        self._formatters = Formatters(
            templates, tokenizer, special=special, prompt=train_on is None
        )

    def key_for(self, shard: Shard[Dataset], *, as_released: bool = False) -> list[Any]:
        # A template sees columns that no argument names, so it matters which there are.
        shard_key = shard.key
        options = None if shard_key is None else shard_key.options
        if as_released:  # then nulls were taken out of all files of a concat, or of none
            return [*self.released_key, options, shard.dataset.schema.fills_nulls]
        return [*self.key, options, shard.fills_nulls]

    def matches_released(self, shard: Shard[Dataset], released: ReleasedEntry) -> bool:
        return released_chats.is_still_right(
            shard, released, self._columns, self._formatters, allows_dropped=self._allows_dropped
        )

    def close(self) -> None:
        self._formatters.close()

    def _batches(self, shard: Shard[Dataset]) -> Iterator[Batch]:
        batch = Batch(first_number=0)
        records = ShardRecords(shard, [*self._columns.names, *self._other_columns])
        for number, record in enumerate(records):
            try:
                item = self._item_of(record, shard, number)
                batch.characters += sum(map(_checked_size, item.conversations))
            except UnexpectedImageError as error:
                raise error.for_users(shard.record_name(number)) from None
            except UnusableRecordError as error:
                batch.findings.refuse(number, error)
                item = Item(conversations=[], notes=[])
            except RecursionError:
                batch.findings.refuse(number, UnusableRecordError.of_record("is nested too deeply"))
                item = Item(conversations=[], notes=[])
            batch.items.append(item)

            if batch.characters >= _CHARACTERS_AT_ONCE or len(batch.items) >= _RECORDS_AT_ONCE:
                yield batch
                batch = Batch(first_number=number + 1)
        if batch.items:
            yield batch

    def _item_of(self, record: Record, shard: Shard[Dataset], number: int) -> Item:
        """The item for the record with that number in a shard. It raises if the record is bad."""
        notes: list[str] = []
        conversations = self._columns.conversations(record, notes)
        takes_images = self.finder is not None
        unused_media.check_tags(record, conversations, self._used_media, images=takes_images)
        return Item(conversations, notes)

    def _encode_batch(self, batch: Batch) -> Encoded:
        # All go to the template's process in one request.
        chats = [chat for item in batch.items for chat, _ in item.conversations]
        with_texts = self._columns.train_on == "all"
        all_formatted = iter(self._formatters.format(chats, with_texts=with_texts))

        # If either side of a pair is bad, both are empty.
        texts: list[Text] = []
        of_bad_record = [_EMPTY] * self.documents_per_record
        for number, item in enumerate(batch.items, start=batch.first_number):
            formatted = list(itertools.islice(all_formatted, len(item.conversations)))
            try:
                of_record = self._texts_of(item, formatted)
            except UnusableRecordError as error:
                batch.findings.refuse(number, error)
                of_record = []
            texts += of_record or of_bad_record
            if of_record and item.notes:
                for note in dict.fromkeys(item.notes):  # each counts once for a record
                    batch.findings.note(number, note)

        if batch.first_number == 0 and batch.findings.bad == len(batch.items):
            _advise_against_dropping(batch.findings)

        tokens, mask = self._tokenize(texts)
        lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
        joined = np.concatenate(tokens, dtype=self.tokenizer.dtype, casting="unsafe")
        return Encoded(joined, lengths, mask if self.has_loss_mask else mask[:0])

    def _texts_of(self, item: Item, formatted: list[Formatted | UnusableRecordError]) -> list[Text]:
        """The text of each of a record's conversations. It raises if the record is bad."""
        return [self._text_of(*pair, item.notes) for pair in zip(item.conversations, formatted)]

    def _text_of(
        self,
        conversation: Conversation,
        formatted: Formatted | UnusableRecordError,
        notes: list[str],
    ) -> Text:
        """A conversation's text and its spans of targets. It adds any warning to `notes`."""
        if isinstance(formatted, UnusableRecordError):
            raise formatted
        try:
            formatted.text.encode()
        except UnicodeEncodeError as error:  # JSON can hold half of a surrogate pair
            raise UnusableRecordError.of_record(f"cannot be tokenized ({error.reason})") from None

        is_target = conversation.is_target
        if formatted.dropped and self._allows_dropped:
            notes += [DROPPED + dropped.kind for dropped in formatted.dropped]
        elif formatted.dropped:
            is_target = targets_that_remain(conversation, formatted.dropped, self._template_name)

        # With "all", the template's own text is a target too, so it is easier to say what is not.
        if self._columns.train_on == "all":
            every_span = [*formatted.turns, *formatted.texts]
            left_out = [
                (start, stop) for message, start, stop in every_span if not is_target[message]
            ]
            edges = spans.all_but(left_out, len(formatted.text))
        else:
            edges = []
            for message, start, stop in formatted.turns:
                if is_target[message]:
                    edges += (start, stop)
        return Text(formatted.text, edges, formatted.disguised)

    def _tokenize(self, texts: list[Text]) -> tuple[list[np.ndarray], np.ndarray]:
        """Each text's tokens, and all their masks end to end."""
        # A text with disguised tokens needs another tokenizer, so at first it only keeps its place.
        ordinary = [_EMPTY if text.disguised else text for text in texts]
        strings = [text.text for text in ordinary]
        tokens = self.tokenizer.encode(strings)
        mask = spans.loss_mask(self.tokenizer, strings, tokens, [text.edges for text in ordinary])
        if not any(text.disguised for text in texts):
            return tokens, mask

        stops = np.cumsum(list(map(len, tokens)))
        masks = np.split(mask, stops[:-1])
        for row, (string, edges, disguised) in enumerate(texts):
            if disguised is not None:
                renamed, real_ids = disguised.renamed
                (renamed_tokens,) = renamed.encode([string])
                tokens[row] = real_ids[renamed_tokens]
                masks[row] = spans.loss_mask(renamed, [string], [renamed_tokens], [edges])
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
        raise UnusableRecordError.of_record(
            f"has {len(chat.messages):,} messages of {size:,} characters, but the most are "
            f"{MOST_MESSAGES:,} and {MOST_CHARACTERS:,}"
        )
    return size
