"""From conversations to their text, and the spans of that text which are targets."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hostglobal.base.errors import ConfigError
from hostglobal.data.text.chat.control import ControlTokens, any_of
from hostglobal.data.text.chat.delimiters import Delimiters
from hostglobal.data.text.chat.dropped import (
    ASSISTANTS_TEXT,
    REASONING_TEXT,
    TOOL_CALLS,
    TOOL_SCHEMAS,
    Dropped,
)
from hostglobal.data.text.chat.forms import Forms
from hostglobal.data.text.chat.messages import ASSISTANT, Chat, Message, text_of
from hostglobal.data.text.chat.outlines import CONTENT, THOUGHT, Outline, Rendered
from hostglobal.data.text.chat.renderer import Renderer
from hostglobal.data.text.chat.schemas import SchemaCheck
from hostglobal.data.text.chat.turns import LostTurnError, Turns, find_turns
from hostglobal.data.text.findings import RECORD, BadTextError
from hostglobal.data.text.tokenizer import Tokenizer

_OUTLINES_KEPT, _KEPT_BYTES = 2048, 1 << 14  # most conversations share a few outlines


class Formatted(NamedTuple):
    text: str
    turns: list[tuple[int, int, int]]  # of the assistant: a message's number, a start and a stop
    texts: list[tuple[int, int, int]]  # the same for every message's own text, if asked for
    dropped: list[Dropped]
    disguised: ControlTokens | None = None  # if the text needs their `renamed` tokenizer


class _Shape(NamedTuple):
    """All that follows from an outline."""

    rendered: Rendered
    turns: Turns | LostTurnError
    dropped: list[tuple[int, Dropped]]  # each with the number of its placeholder


class Formatter:
    """Formats the conversations that have one template and one set of variables.

    Args:
      renderer: The template's process.
      tokenizer: Whose added tokens may delimit turns.
      variables: The records' own, if they have any.
      control_tokens: Gives the `ControlTokens` for a set of tokens.
      special: As `chats` takes it.
      prompt: Whether to add the assistant's header, and find no turns.
    """

    def __init__(
        self,
        renderer: Renderer,
        tokenizer: Tokenizer,
        variables: dict[str, Any] | None,
        control_tokens: Callable[[frozenset[str]], ControlTokens],
        *,
        special: str,
        prompt: bool,
    ) -> None:
        self._renderer = renderer
        self._special = special
        self._prompt = prompt
        self._forms = Forms(renderer, variables)
        self._schemas = SchemaCheck(renderer, prompt=prompt)
        self._marks = any_of(renderer.marks)
        self._delimiters = Delimiters(self._forms, tokenizer.added, renderer.name)
        if prompt and not self._delimiters.prompt_has_header:
            raise ConfigError(f"{renderer.name} has no generation prompt. Pass another template.")

        between_turns = self._delimiters.tags_between_turns() - set(renderer.marks)
        tokens = {*tokenizer.special, *between_turns.intersection(tokenizer.added)}
        self._control = control_tokens(frozenset(tokens))
        self._known_shape = functools.lru_cache(_OUTLINES_KEPT)(self._shape)

    def format(self, chats: Sequence[Chat], *, with_texts: bool) -> list[Formatted | BadTextError]:
        """Each conversation's text and turns, or why its record is bad."""
        results: dict[int, Formatted | BadTextError] = {}
        ready: dict[int, tuple[Chat, bool]] = {}
        for i, chat in enumerate(chats):
            try:
                ready[i] = self._prepared(chat)
            except BadTextError as error:
                results[i] = error

        texts = self._renderer.render([chat for chat, _ in ready.values()], prompt=self._prompt)
        for (i, (chat, is_disguised)), text in zip(ready.items(), texts):
            try:
                if isinstance(text, BadTextError):
                    raise text
                formatted = self._locate(chat, text, with_texts)
                if self._schemas.are_left_out(chat, text):
                    dropped = [*formatted.dropped, Dropped(0, TOOL_SCHEMAS)]
                    formatted = formatted._replace(dropped=dropped)
                if is_disguised:
                    swapped = self._control.swapped(formatted.text)
                    formatted = formatted._replace(text=swapped, disguised=self._control)
                results[i] = formatted
            except BadTextError as error:
                results[i] = error
        return [results[i] for i in range(len(chats))]

    def _prepared(self, chat: Chat) -> tuple[Chat, bool]:
        """The conversation as the template is to get it, and whether some of it is disguised."""
        forgery = None if self._special == "token" else self._control.first_in(chat)
        if forgery and self._special == "error":
            token, place = forgery
            raise BadTextError(
                f"{place} of {RECORD} has the special token {token!r}, which could forge a turn. "
                'With special="text" it is ordinary text, and with special="token" that token.'
            )
        if forgery:
            chat = self._control.disguised(chat)
        fitted = Chat(self._forms.fitted(chat.messages), chat.tools, chat.variables)
        return fitted, forgery is not None

    def _locate(self, chat: Chat, text: str, with_texts: bool) -> Formatted:
        """Finds the turns in `text`, by the first outline of the conversation that lines up."""
        lost = "the messages' text, which it changes"
        dropped: list[Dropped] = []
        for marks in (None, self._marks):
            outline = Outline(chat.messages, marks)
            key = pickle.dumps((outline.messages, outline.owners, chat.tools, chat.variables))
            shape = self._known_shape(key) if len(key) < _KEPT_BYTES else self._shape(key)
            if shape is None:
                continue
            dropped = [each for number, each in shape.dropped if outline.texts[number].strip()]
            starts = shape.rendered.align(outline.texts, text)
            if starts is None:
                continue
            if isinstance(shape.turns, LostTurnError):
                lost = str(shape.turns)
                continue

            text += shape.turns.appended
            turns = self._turn_spans(shape.turns, starts, text)
            texts = _text_spans(outline, shape.rendered, starts) if with_texts else []
            return Formatted(text, turns, texts, dropped)

        if self._prompt:
            return Formatted(text, [], [], dropped)
        raise BadTextError(
            f"in {RECORD}, as {self._renderer.name} prints it, it is not certain where to find "
            f"{lost}. Use map to rewrite such records, or pass another template."
        )

    def _turn_spans(self, turns: Turns, starts: list[int], text: str) -> list[tuple[int, int, int]]:
        """Where the turns lie in `text`, given where each glue `starts` there."""
        opening = self._delimiters.opening
        spans = []
        for message, (first_glue, start_offset), (last_glue, stop_offset) in turns.turns:
            start = starts[first_glue] + start_offset
            stop = starts[last_glue] + stop_offset
            if text.startswith(opening, start, stop - 1):
                start += len(opening)
            spans.append((message, start, stop))
        return spans

    def _shape(self, key: bytes) -> _Shape | None:
        """What follows from a pickled outline, or None if the template cannot render that."""
        messages, owners, tools, variables = pickle.loads(key)
        (text,) = self._renderer.render([Chat(messages, tools, variables)], prompt=self._prompt)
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

        dropped = []
        for number in sorted(set(range(len(owners))) - set(rendered.numbers)):
            message, part = owners[number]
            dropped.append((number, Dropped(message, self._kind_of(messages[message], part))))
        return _Shape(rendered, turns, dropped)

    def _kind_of(self, message: Message, part: str) -> str:
        """What to call a text in that part of an outline's message."""
        if part != CONTENT:
            return REASONING_TEXT if part == THOUGHT else TOOL_CALLS
        if message["role"] != ASSISTANT:
            return f"{message['role']} messages"
        # What a template cuts out of an answer at marks such as `</think>` is its reasoning.
        return REASONING_TEXT if self._marks.search(text_of(message)) else ASSISTANTS_TEXT


def _text_spans(
    outline: Outline, rendered: Rendered, starts: list[int]
) -> list[tuple[int, int, int]]:
    """Where each message's own texts lie, given where each glue `starts`."""
    spans = []
    for i, number in enumerate(rendered.numbers):
        message, _ = outline.owners[number]
        spans.append((message, starts[i] + len(rendered.glue[i]), starts[i + 1]))
    return spans
