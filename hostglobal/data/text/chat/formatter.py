"""From conversations to their text, and the spans of that text which are the assistant's turns.

A `Formatter` renders a conversation twice: as it is, and as an outline (outlines.py). It finds the
turns in the outline (turns.py), and carries them over by lining up the two renderings. Most
conversations share a few outlines, so all but the real rendering and the lining up is remembered.

A variable such as `enable_thinking` can change where a turn starts, so each template has a
formatter for each set of variables. `Formatters` gives each conversation to the right one.
"""

import collections
import functools
import json
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hostglobal.base.errors import ConfigError
from hostglobal.data.text.chat.control_tokens import ControlTokens, any_of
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
from hostglobal.data.text.chat.outlines import CONTENT, REASONING, Outline, RenderedOutline
from hostglobal.data.text.chat.records import VARIABLES
from hostglobal.data.text.chat.renderer import Renderer
from hostglobal.data.text.chat.schemas import SchemaCheck
from hostglobal.data.text.chat.templates import DEFAULT, TOOL_USE, Template
from hostglobal.data.text.chat.turns import LostTurnError, Turns, find_turns
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.data.text.tokenizer import Tokenizer

_FORMATTERS_KEPT = 32
_OUTLINES_KEPT = 2048  # by each formatter
_LARGEST_OUTLINE_KEPT = 1 << 14  # bytes

Span = tuple[int, int, int]  # a message's number, and a start and a stop in a text
_Choice = tuple[str, str]  # a template's name, and variables as JSON, or "" for none

# It is no attribute of `Formatters`, since those are pickled.
_making = threading.Lock()


class Formatted(NamedTuple):
    """One conversation, as a template prints it."""

    text: str
    turns: list[Span]  # of the assistant
    texts: list[Span]  # of every message's own text, if they were asked for
    dropped: list[Dropped]
    disguised: ControlTokens | None = None  # if the text needs their `renamed` tokenizer


class Formatters:
    """The formatters of a model's templates. Any thread may use it.

    Each is made on first use, so that a warm start runs no template. The arguments are as for
    `Formatter`.
    """

    def __init__(
        self, templates: Mapping[str, Template], tokenizer: Tokenizer, *, special: str, prompt: bool
    ) -> None:
        self._templates = templates
        self._tokenizer = tokenizer
        self._special = special
        self._prompt = prompt
        self._renderers: dict[str, Renderer] = {}  # a template's formatters share its process
        self._controls: dict[frozenset[str], ControlTokens] = {}
        self._formatters: dict[_Choice, Formatter] = {}  # the last is the latest that was used

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_renderers": {}, "_controls": {}, "_formatters": {}}

    def close(self) -> None:
        """Ends the templates' processes."""
        self._formatters.clear()
        self._controls.clear()
        while self._renderers:
            _, renderer = self._renderers.popitem()
            renderer.close()

    def format(
        self, chats: Sequence[Chat], *, with_texts: bool
    ) -> list[Formatted | UnusableRecordError]:
        """What `Formatter.format` gives for each conversation."""
        has_tool_template = TOOL_USE in self._templates
        rows_by_choice: dict[_Choice, list[int]] = collections.defaultdict(list)
        for row, chat in enumerate(chats):
            name = TOOL_USE if has_tool_template and chat.tools else DEFAULT
            variables = json.dumps(chat.variables) if chat.variables else ""
            rows_by_choice[name, variables].append(row)

        results: dict[int, Formatted | UnusableRecordError] = {}
        for choice, rows in rows_by_choice.items():
            try:
                formatter = self._formatter(choice)
            except UnusableRecordError as error:
                results |= dict.fromkeys(rows, error)
                continue
            formatted = formatter.format([chats[row] for row in rows], with_texts=with_texts)
            results.update(zip(rows, formatted))
        return [results[row] for row in range(len(chats))]

    def _formatter(self, choice: _Choice) -> "Formatter":
        """The formatter for a choice. Records may all differ in variables, so few are kept."""
        with _making:
            formatter = self._formatters.pop(choice, None)
            if formatter is None:
                formatter = self._new_formatter(*choice)
            self._formatters[choice] = formatter
            if len(self._formatters) > _FORMATTERS_KEPT:
                least_recent = next(iter(self._formatters))
                del self._formatters[least_recent]
            return formatter

    def _new_formatter(self, name: str, variables: str) -> "Formatter":
        if name not in self._renderers:
            self._renderers[name] = Renderer(self._templates[name])
        try:
            return Formatter(
                self._renderers[name],
                self._tokenizer,
                json.loads(variables) if variables else None,
                self._control_tokens,
                special=self._special,
                prompt=self._prompt,
            )
        except ConfigError as error:
            if not variables:
                raise
            # The template may be sound with other variables, so only these records are bad.
            raise UnusableRecordError(f"with the {VARIABLES} of ", f", {error}") from None

    def _control_tokens(self, tokens: frozenset[str]) -> ControlTokens:
        """The object for some tokens. It is shared, since it may hold a copy of the tokenizer."""
        if tokens not in self._controls:
            self._controls[tokens] = ControlTokens(self._tokenizer, tokens)
        return self._controls[tokens]


class _Layout(NamedTuple):
    """All that follows from an outline, whatever its texts."""

    rendered: RenderedOutline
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
        self._remembered_layout = functools.lru_cache(_OUTLINES_KEPT)(self._layout)
        self._delimiters = Delimiters(self._forms, tokenizer.added, renderer.name)
        if prompt and not self._delimiters.prompt_has_header:
            raise ConfigError(f"{renderer.name} has no generation prompt. Pass another template.")

        # Not every token between turns is marked as special. But messages are meant to have marks.
        between_turns = self._delimiters.tags_between_turns() - set(renderer.marks)
        tokens = {*tokenizer.special, *between_turns.intersection(tokenizer.added)}
        self._control = control_tokens(frozenset(tokens))

    def format(
        self, chats: Sequence[Chat], *, with_texts: bool
    ) -> list[Formatted | UnusableRecordError]:
        """Each conversation's text and turns, or why its record is bad."""
        results: dict[int, Formatted | UnusableRecordError] = {}
        prepared: dict[int, Chat] = {}
        disguised_rows = set()
        for row, chat in enumerate(chats):
            try:
                if self._needs_disguise(chat):
                    chat = self._control.disguised(chat)
                    disguised_rows.add(row)
                prepared[row] = Chat(self._forms.fitted(chat.messages), chat.tools, chat.variables)
            except UnusableRecordError as error:
                results[row] = error

        texts = self._renderer.render(list(prepared.values()), prompt=self._prompt)
        for (row, chat), text in zip(prepared.items(), texts):
            if isinstance(text, UnusableRecordError):
                results[row] = text
                continue
            try:
                formatted = self._locate(chat, text, with_texts)
                if self._schemas.are_left_out(chat, text):
                    formatted.dropped.append(Dropped(0, TOOL_SCHEMAS))
                if row in disguised_rows:
                    swapped = self._control.swapped(formatted.text)
                    formatted = formatted._replace(text=swapped, disguised=self._control)
                results[row] = formatted
            except UnusableRecordError as error:
                results[row] = error
        return [results[row] for row in range(len(chats))]

    def _needs_disguise(self, chat: Chat) -> bool:
        """Whether it has a control token that is to be text. It raises if that is an error."""
        if self._special == "token":
            return False
        forgery = self._control.first_in(chat)
        if forgery is not None and self._special == "error":
            token, part = forgery
            raise UnusableRecordError.of_part(
                part,
                f"has the special token {token!r}, which could forge a turn. "
                'With special="text" it is ordinary text, and with special="token" that token.',
            )
        return forgery is not None

    def _locate(self, chat: Chat, text: str, with_texts: bool) -> Formatted:
        """Finds the turns in `text`, by the first outline of the conversation that lines up."""
        sought = "the messages' text, which it changes"
        dropped: list[Dropped] = []

        # An outline without marks is tried first, since more conversations share it.
        for marks in (None, self._marks):
            outline = Outline(chat.messages, marks)
            key = pickle.dumps((outline.messages, outline.owners, chat.tools, chat.variables))
            is_small = len(key) < _LARGEST_OUTLINE_KEPT
            layout = self._remembered_layout(key) if is_small else self._layout(key)
            if layout is None:
                continue

            # To leave out a blank text loses nothing.
            dropped = [loss for number, loss in layout.dropped if outline.texts[number].strip()]
            glue_starts = layout.rendered.align(outline.texts, text)
            if glue_starts is None:
                continue
            if isinstance(layout.turns, LostTurnError):
                sought = layout.turns.sought
                continue

            text += layout.turns.appended
            turns = self._turn_spans(layout.turns, glue_starts, text)
            texts = _text_spans(outline, layout.rendered, glue_starts) if with_texts else []
            return Formatted(text, turns, texts, dropped)

        # A prompt has no mask, and so needs no turns.
        if self._prompt:
            return Formatted(text, turns=[], texts=[], dropped=dropped)
        raise UnusableRecordError(
            before="in ",
            after=f", as {self._renderer.name} prints it, it is not certain where to find "
            f"{sought}. Use map to rewrite such records, or pass another template.",
        )

    def _turn_spans(self, turns: Turns, glue_starts: list[int], text: str) -> list[Span]:
        """Where the turns lie in `text`, given where each glue starts there."""
        opening = self._delimiters.opening
        spans = []
        for message, (first_glue, start_offset), (last_glue, stop_offset) in turns.turns:
            start = glue_starts[first_glue] + start_offset
            stop = glue_starts[last_glue] + stop_offset
            if text.startswith(opening, start, stop - 1):
                start += len(opening)
            spans.append((message, start, stop))
        return spans

    def _layout(self, key: bytes) -> _Layout | None:
        """What follows from a pickled outline, or None if the template cannot render that."""
        messages, owners, tools, variables = pickle.loads(key)
        (text,) = self._renderer.render([Chat(messages, tools, variables)], prompt=self._prompt)
        if isinstance(text, UnusableRecordError):
            return None
        rendered = RenderedOutline.of(text)
        has_false_placeholder = max(rendered.numbers, default=-1) >= len(owners)
        if has_false_placeholder:
            return None

        turns: Turns | LostTurnError = Turns([], appended="")
        if not self._prompt:
            try:
                turns = find_turns(messages, owners, rendered, self._delimiters)
            except LostTurnError as error:
                turns = error.with_traceback(None)  # which would keep its frames' data alive

        dropped = []
        printed = set(rendered.numbers)
        for number, (message, part) in enumerate(owners):
            if number not in printed:
                kind = self._kind_of_text(messages[message], part)
                dropped.append((number, Dropped(message, kind)))
        return _Layout(rendered, turns, dropped)

    def _kind_of_text(self, message: Message, part: str) -> str:
        """What to call a text in that part of an outline's message."""
        if part == REASONING:
            return REASONING_TEXT
        if part != CONTENT:
            return TOOL_CALLS
        if message["role"] != ASSISTANT:
            return f"{message['role']} messages"
        # What a template cuts out of an answer at marks such as `</think>` is its reasoning.
        return REASONING_TEXT if self._marks.search(text_of(message)) else ASSISTANTS_TEXT


def _text_spans(outline: Outline, rendered: RenderedOutline, glue_starts: list[int]) -> list[Span]:
    """Where each message's own texts lie, which is between one glue and the next."""
    spans = []
    for i, number in enumerate(rendered.numbers):
        message, _ = outline.owners[number]
        spans.append((message, glue_starts[i] + len(rendered.glue[i]), glue_starts[i + 1]))
    return spans
