"""From conversations to their text, and the spans of that text which are targets."""

import functools
import pickle
from collections.abc import Sequence
from typing import NamedTuple

from hostglobal.errors import ConfigError
from hostglobal.text.chat.control import ControlTokens, any_of
from hostglobal.text.chat.delimiters import Delimiters
from hostglobal.text.chat.forms import Forms
from hostglobal.text.chat.messages import ASSISTANT, Chat
from hostglobal.text.chat.outlines import CONTENT, THOUGHT, Outline, Rendered
from hostglobal.text.chat.renderer import Renderer
from hostglobal.text.chat.templates import Template
from hostglobal.text.chat.turns import LostTurnError, Turns, find_turns
from hostglobal.text.findings import RECORD, BadTextError
from hostglobal.text.tokenizer import Tokenizer

_OUTLINES_KEPT, _KEPT_BYTES = 2048, 1 << 14  # most conversations share a few outlines


class Formatted(NamedTuple):
    text: str
    turns: list[tuple[int, int, int]]  # of the assistant: a message's number, a start and a stop
    texts: list[tuple[int, int, int]]  # the same for every message's own text, if asked for
    dropped: list[str]  # what the template left out
    is_disguised: bool  # so that the text needs `ControlTokens.renamed`


class _Shape(NamedTuple):
    """All that follows from an outline."""

    rendered: Rendered
    turns: Turns | LostTurnError
    dropped: list[tuple[int, str]]  # the number of a placeholder, and a name for its text


class Formatter:
    """With `prompt`, it adds the assistant's header, and finds no turns."""

    def __init__(
        self, template: Template, tokenizer: Tokenizer, *, special: str, prompt: bool
    ) -> None:
        self._special, self._prompt, self._name = special, prompt, template.name
        self._renderer = renderer = Renderer(template)
        self._forms, self._marks = Forms(renderer), any_of(renderer.marks)
        self._delimiters = delimiters = Delimiters(self._forms, tokenizer.added, template.name)
        if prompt and not delimiters.prompt_has_header:
            raise ConfigError(f"{template.name} has no generation prompt. Pass another template.")
        between = delimiters.tags_between_turns() - set(renderer.marks)
        tokens = {*tokenizer.special, *between.intersection(tokenizer.added)}
        self.control = ControlTokens(tokenizer, tokens)
        self._known_shape = functools.lru_cache(_OUTLINES_KEPT)(self._shape)

    def close(self) -> None:
        self._renderer.close()

    def format(self, chats: Sequence[Chat], *, with_texts: bool) -> list[Formatted | BadTextError]:
        found: dict[int, Formatted | BadTextError] = {}
        ready: dict[int, tuple[Chat, bool]] = {}
        for i, chat in enumerate(chats):
            try:
                ready[i] = self._prepared(chat)
            except BadTextError as error:
                found[i] = error
        texts = self._renderer.render([chat for chat, _ in ready.values()], prompt=self._prompt)
        for (i, (chat, is_disguised)), text in zip(ready.items(), texts):
            try:
                if isinstance(text, BadTextError):
                    raise text
                located = self._locate(chat, text, with_texts)
                if is_disguised:
                    located = located._replace(text=self.control.swapped(located.text))
                found[i] = located._replace(is_disguised=True) if is_disguised else located
            except BadTextError as error:
                found[i] = error
        return [found[i] for i in range(len(chats))]

    def _prepared(self, chat: Chat) -> tuple[Chat, bool]:
        """As the template is to get it, and whether some of it is disguised."""
        found = None if self._special == "token" else self.control.first_in(chat)
        if found and self._special == "error":
            raise BadTextError(
                f"{found[1]} of {RECORD} has the special token {found[0]!r}, which could forge a "
                'turn. With special="text" it is ordinary text, and with special="token" that token'
            )
        chat = self.control.disguised(chat) if found else chat
        return Chat(self._forms.fitted(chat.messages), chat.tools), found is not None

    def _locate(self, chat: Chat, text: str, with_texts: bool) -> Formatted:
        lost = "the messages' text, which it changes"
        for marks in (None, self._marks):
            outline = Outline(chat.messages, marks)
            key = pickle.dumps((outline.messages, outline.owners, chat.tools))
            shape = self._known_shape(key) if len(key) < _KEPT_BYTES else self._shape(key)
            if shape is None or (starts := shape.rendered.align(outline.texts, text)) is None:
                continue
            if isinstance(shape.turns, LostTurnError):
                lost = str(shape.turns)
                continue
            text += shape.turns.appended
            opening, turns, texts = self._delimiters.opening, [], []
            for message, (first, before), (last, after) in shape.turns.turns:
                start, stop = starts[first] + before, starts[last] + after
                is_opened = text.startswith(opening, start, stop - 1)
                turns.append((message, start + len(opening) * is_opened, stop))
            if with_texts:
                each = zip(shape.rendered.numbers, shape.rendered.glue, starts, starts[1:])
                texts = [(outline.owners[n][0], a + len(glue), b) for n, glue, a, b in each]
            dropped = [name for number, name in shape.dropped if outline.texts[number]]
            return Formatted(text, turns, texts, dropped, False)
        if self._prompt:
            return Formatted(text, [], [], [], False)
        raise BadTextError(
            f"in {RECORD}, as {self._name} prints it, it is not certain where to find {lost}"
        )

    def _shape(self, key: bytes) -> _Shape | None:
        messages, owners, tools = pickle.loads(key)
        (text,) = self._renderer.render([Chat(messages, tools)], prompt=self._prompt)
        if isinstance(text, BadTextError):
            return None
        rendered = Rendered.of(text)
        if max(rendered.numbers, default=-1) >= len(owners):
            return None
        turns: Turns | LostTurnError = Turns([], "")
        try:
            if not self._prompt:
                turns = find_turns(messages, owners, rendered, self._delimiters)
        except LostTurnError as error:
            turns = error.with_traceback(None)
        missing = sorted(set(range(len(owners))) - set(rendered.numbers))
        names = [_name_of(messages[owners[n][0]]["role"], owners[n][1]) for n in missing]
        return _Shape(rendered, turns, list(zip(missing, names)))


def _name_of(role: str, part: str) -> str:
    if part == CONTENT:
        return "some of the assistant's text" if role == ASSISTANT else f"{role} messages"
    return "reasoning" if part == THOUGHT else "tool calls"
