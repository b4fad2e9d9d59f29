"""The encoders of `hg.sources.chats` and `hg.sources.preferences`."""

import abc
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.digest import digest_of
from hostglobal.examples.columns import top_key
from hostglobal.examples.reader import Reader
from hostglobal.text import spans
from hostglobal.text.chat.formatter import Formatted, Formatter
from hostglobal.text.chat.messages import ASSISTANT, USER, Chat, MessageReader, Part, texts_in
from hostglobal.text.chat.templates import Template
from hostglobal.text.encoding import Batch, Encoded, Encoder
from hostglobal.text.findings import DROPPED, RECORD, BadTextError, Findings
from hostglobal.text.tokenizer import Tokenizer

_VERSION = 1  # of the rules that give a conversation's tokens and mask
_CHARACTERS_AT_ONCE, _RECORDS_AT_ONCE = 1 << 19, 512
MOST_CHARACTERS, MOST_MESSAGES = 1 << 24, 10_000  # of one conversation


class Conversation(NamedTuple):
    chat: Chat
    is_target: list[bool]  # for each message


class _Document(NamedTuple):
    text: str
    edges: list[int]  # the start and the stop of each span of targets, in turn
    formatter: Formatter | None  # whose control tokens are disguised in it, if they are


_EMPTY = _Document("", [], None)


class ConversationEncoder(Encoder):
    """A record is one conversation, or one for each of `sides`."""

    def __init__(
        self,
        texts: Reader,
        tokenizer: Tokenizer,
        templates: Mapping[str, Template],
        columns: Sequence[str],
        *,
        train_on: str | None,
        special: str,
        drops: bool,
    ) -> None:
        layout = texts.layout
        made_by = digest_of({name: [x.source, x.variables] for name, x in templates.items()})
        how = [type(self).__name__, _VERSION, columns, train_on, special, made_by]
        key = [tokenizer.digest, how, layout.options, layout.fills_nulls]
        super().__init__(texts, tokenizer, key, has_loss_mask=train_on is not None, drops=drops)
        self._templates, self._columns = templates, columns
        self._train_on, self._special = train_on, special
        self._reader = MessageReader(templates["default"].source, fills_nulls=layout.fills_nulls)
        self._formatters: dict[str, Formatter] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_formatters": {}}

    def close(self) -> None:
        while self._formatters:
            self._formatters.popitem()[1].close()

    @abc.abstractmethod
    def _conversations(self, example: Any, notes: list[str]) -> list[Conversation]:
        """A record's. It adds to `notes` what deserves a warning."""

    def _batches(self, shard: int) -> Iterator[Batch]:
        stated = self.texts.layout.columns or ()
        wanted = [key for name in (*self._columns, "tools") if (key := top_key(name, stated))]
        batch = Batch(0, [], Findings())
        for number, example in enumerate(self.texts.stream(shard, wanted)):
            notes: list[str] = []
            try:
                if not isinstance(example, Mapping):
                    example = {self._columns[0]: example}
                conversations = self._conversations(example, notes)
                batch.size += sum(map(_checked_size, conversations))
            except (BadTextError, RecursionError) as error:
                too_deep = BadTextError.of_record("is nested too deeply")
                batch.findings.refuse(number, error if type(error) is BadTextError else too_deep)
                conversations = []
            batch.items.append((conversations, notes))
            if batch.size >= _CHARACTERS_AT_ONCE or len(batch.items) >= _RECORDS_AT_ONCE:
                yield batch
                batch = Batch(number + 1, [], Findings())
        if batch.items:
            yield batch

    def _encode_batch(self, batch: Batch) -> Encoded:
        formatted = iter(self._format([x for each, _ in batch.items for x in each]))
        documents, count = list[_Document](), len(self.sides) or 1
        for number, (conversations, notes) in enumerate(batch.items, batch.first):
            found = list(itertools.islice(formatted, len(conversations)))
            try:
                own = [self._document(x, *y) for x, y in zip(conversations, found)]
            except BadTextError as error:
                batch.findings.refuse(number, error)
                own = []
            documents += own or [_EMPTY] * count
            dropped = (DROPPED + x for _, y in found if type(y) is Formatted for x in y.dropped)
            for note in dict.fromkeys([*notes, *dropped]) if own else ():
                batch.findings.note(number, note)
        tokens, masks = self._tokenize(documents)
        lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
        joined = np.concatenate(tokens, dtype=self.tokenizer.dtype, casting="unsafe")
        return Encoded(joined, lengths, masks if self.has_loss_mask else masks[:0])

    def _format(
        self, conversations: list[Conversation]
    ) -> list[tuple[Formatter, Formatted | BadTextError]]:
        has_own = "tool_use" in self._templates
        names = ["tool_use" if has_own and x.chat.tools else "default" for x in conversations]
        found = {}
        for name in set(names):
            formatter, chats = self._formatter(name), (x.chat for x in conversations)
            own = [chat for chat, each in zip(chats, names) if each == name]
            results = formatter.format(own, with_texts=self._train_on == "all")
            found[name] = zip(itertools.repeat(formatter), results)
        return [next(found[name]) for name in names]

    def _formatter(self, name: str) -> Formatter:
        """It is made on first use, so that a warm start runs no template."""
        with _making:
            if name not in self._formatters:
                self._formatters[name] = Formatter(
                    self._templates[name],
                    self.tokenizer,
                    special=self._special,
                    prompt=self._train_on is None,
                )
            return self._formatters[name]

    def _document(
        self, conversation: Conversation, formatter: Formatter, found: Formatted | BadTextError
    ) -> _Document:
        if isinstance(found, BadTextError):
            raise found
        try:
            found.text.encode()
        except UnicodeEncodeError as error:  # JSON can hold half of a surrogate pair
            raise BadTextError.of_record(f"cannot be tokenized ({error.reason})") from None
        is_target = conversation.is_target
        if self._train_on == "all":
            left_out = [x[1:] for x in (*found.turns, *found.texts) if not is_target[x[0]]]
            edges = spans.all_but(left_out, len(found.text))
        else:
            edges = [edge for x in found.turns if is_target[x[0]] for edge in x[1:]]
        return _Document(found.text, edges, formatter if found.is_disguised else None)

    def _tokenize(self, documents: list[_Document]) -> tuple[list[np.ndarray], np.ndarray]:
        texts = ["" if x.formatter else x.text for x in documents]
        tokens = self.tokenizer.encode(texts)
        edges = [[] if x.formatter else x.edges for x in documents]
        mask = spans.loss_mask(self.tokenizer, texts, tokens, edges)
        if not any(each.formatter for each in documents):
            return tokens, mask
        masks = np.split(mask, np.cumsum([len(each) for each in tokens[:-1]], dtype=int))
        for i, (text, own_edges, formatter) in enumerate(documents):
            if formatter is not None:
                renamed, real_ids = formatter.control.renamed
                own = renamed.encode([text])
                tokens[i] = real_ids[own[0]]
                masks[i] = spans.loss_mask(renamed, [text], own, [own_edges])
        return tokens, np.concatenate(masks)


_making = threading.Lock()


class ChatEncoder(ConversationEncoder):
    def _conversations(self, example: Any, notes: list[str]) -> list[Conversation]:
        *first, last = self._columns
        parts = [self._reader.column(example, x, x if x == "system" else USER) for x in first]
        is_prompt = self._train_on is None
        role = ASSISTANT if first and not is_prompt else USER if is_prompt else None
        messages, weights = _joined(*parts, self._reader.column(example, last, role))
        if not messages:
            raise BadTextError.of_record("has no messages")
        if is_prompt and messages[-1]["role"] == ASSISTANT:
            notes.append(
                f"With train_on=None, the prompt of {RECORD} ends with the assistant's own answer. "
                "Use map to take that off."
            )
        answers = [i for i, message in enumerate(messages) if message["role"] == ASSISTANT]
        wanted = {"assistant": answers, "last": answers[-1:], "all": range(len(messages))}
        chat = Chat(messages, self._reader.tools(example))
        if self._train_on is None:
            return [Conversation(chat, [False] * len(messages))]
        return [_with_targets(chat, weights, wanted[self._train_on])]


class PreferenceEncoder(ConversationEncoder):
    """Its columns are the prompt's, the chosen answer's and the rejected answer's."""

    sides = ("chosen", "rejected")

    def _conversations(self, example: Any, notes: list[str]) -> list[Conversation]:
        name, *names = self._columns
        sides = [self._reader.column(example, each, ASSISTANT) for each in names]
        prompt = Part([], [])
        if name != "prompt" or example.get(name) is not None:
            prompt = self._reader.column(example, name, USER) if name else prompt
        pairs = zip(*(side.messages[:-1] for side in sides))
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        # Some datasets have the prompt in a column, and again at the start of both sides.
        if not prompt.messages or prompt.messages[-1] in sides[0].messages[:shared]:
            is_whole = len(prompt.messages) <= shared
            prompt = Part([], []) if is_whole else prompt.without_last(shared)
            start = len(prompt.messages) + shared
        else:
            start = len(prompt.messages)
            for side, each in zip(sides, names):
                if side.messages and side.messages[0]["role"] != ASSISTANT:
                    raise BadTextError(
                        f"{each!r} of {RECORD} starts with neither its prompt nor an answer. To "
                        "use only the messages of both sides, pass prompt=None"
                    )
        if not start:
            raise BadTextError.of_record(
                f"has no prompt: {names[0]!r} and {names[1]!r} start with no message in common"
            )
        if sides[0].messages == sides[1].messages:
            notes.append(f"The two answers of {RECORD} are the same, so they teach nothing.")
        tools, found = self._reader.tools(example), []
        for messages, weights in (_joined(prompt, side) for side in sides):
            answers = [i for i in range(start, len(messages)) if messages[i]["role"] == ASSISTANT]
            found.append(_with_targets(Chat(messages, tools), weights, answers))
        return found


def _joined(*parts: Part) -> Part:
    if len(parts) == 1:
        return parts[0]
    return Part([x for p in parts for x in p.messages], [x for p in parts for x in p.weights])


def _with_targets(chat: Chat, weights: list[int], wanted: Sequence[int]) -> Conversation:
    is_target = [False] * len(weights)
    for number in wanted:
        is_target[number] = bool(weights[number])
    if not any(is_target):
        reason = "its weights are 0" if wanted else "it has no answer of the assistant's"
        raise BadTextError.of_record(f"has no target, since {reason}")
    return Conversation(chat, is_target)


def _checked_size(conversation: Conversation) -> int:
    messages, size = conversation.chat.messages, sum(map(len, texts_in(conversation.chat.tools)))
    for message in messages:
        is_plain = len(message) == 2 and type(message.get("content")) is str
        size += len(message["content"]) if is_plain else sum(map(len, texts_in(message)))
    if size > MOST_CHARACTERS or len(messages) > MOST_MESSAGES:
        raise BadTextError.of_record(
            f"has {len(messages):,} messages of {size:,} characters, but the most are "
            f"{MOST_MESSAGES:,} and {MOST_CHARACTERS:,}"
        )
    return size
