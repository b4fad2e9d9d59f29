"""Gives messages the form that a template takes, which is learnt by rendering made-up ones.

Some templates take content only as text and others only as parts, and likewise a tool call's
arguments as an object or as JSON text. Given the other, many print Python's `repr` or nothing.
`said`, `called` and `lead_ins` make up the messages, here and for delimiters.py.
"""

import functools
import json
from typing import Any, NamedTuple

from hostglobal.data.text.chat.messages import (
    ASSISTANT,
    SYSTEM_ROLES,
    TOOL,
    USER,
    Chat,
    Message,
    is_image,
)
from hostglobal.data.text.chat.outlines import placeholder
from hostglobal.data.text.chat.renderer import Renderer

_TEXT = placeholder(0)
_CALL_ID = "call00001"  # some templates insist on nine letters and digits
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": _PARAMETERS}}
]


def said(role: str, content: Any = "text") -> Message:
    """A made-up message. A tool's replies to the call that `called` makes."""
    message = {"role": role, "content": content}
    if role == TOOL:
        message |= {"tool_call_id": _CALL_ID, "name": "f"}
    return message


def called(name: str = "f", arguments: Any = None) -> Message:
    """A made-up message of the assistant's that only calls a tool."""
    function = {"name": name, "arguments": arguments or {"a": "b"}}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return said(ASSISTANT, "") | {"tool_calls": [call]}


def lead_ins(role: str) -> list[list[Message]]:
    """Each list of messages that may come before one with this role, the likeliest first."""
    if role == USER:
        return [[]]
    if role == ASSISTANT:
        return [[said(USER)]]
    exchange = [said(USER), said(ASSISTANT)]
    if role in SYSTEM_ROLES:
        return [[], exchange]
    return [[said(USER), called()], exchange, []]


class _ArgumentForms(NamedTuple):
    """How a template takes the arguments of a call."""

    takes_objects: bool
    takes_text: bool


class Forms:
    """The forms that a template takes, when it sees a record's `variables`."""

    def __init__(self, renderer: Renderer, variables: dict[str, Any] | None) -> None:
        self._renderer = renderer
        self._variables = variables
        self._takes_content = functools.cache(self._learn_if_it_takes_content)

    def fitted(self, messages: list[Message]) -> list[Message]:
        """The messages, in forms that the template takes.

        What it takes as it is stays so, and gives the tokens of `transformers`.
        """
        return list(map(self._fitted_message, messages))

    def probe(self, messages: list[Message], *, prompt: bool = False) -> str | None:
        """The text of made-up messages, or None if the template refuses them."""
        return self._render(self.fitted(messages), prompt=prompt)

    def _fitted_message(self, message: Message) -> Message:
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._fitted_call, message["tool_calls"]))}

        content: Any = message.get("content")
        if content is None:
            if self._takes_no_content:
                return message
            content = ""
            message = message | {"content": content}

        # The form is changed only if that helps.
        role = message["role"]
        has_parts = isinstance(content, list)
        if has_parts and any(map(is_image, content)):
            return message
        if self._takes_content(role, has_parts) or not self._takes_content(role, not has_parts):
            return message
        if has_parts:
            return message | {"content": "".join(part["text"] for part in content)}
        return message | {"content": _as_parts(content)}

    def _fitted_call(self, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        takes_objects, takes_text = self._argument_forms
        if type(arguments) is str and not takes_text:
            arguments = json.loads(arguments)
        elif type(arguments) is dict and takes_text and not takes_objects:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    # Experiments, each of which is made when a message first needs its answer.

    def _learn_if_it_takes_content(self, role: str, as_parts: bool) -> bool:
        """Whether it prints the text of a message with this role, when that is in this form."""
        message = said(role, _as_parts(_TEXT) if as_parts else _TEXT)
        for before in lead_ins(role):
            # Many templates print a system message only as a part of the first question.
            after = [said(USER)] if not before and role != USER else []
            text = self._render([*self.fitted(before), message, *self.fitted(after)]) or ""
            if _TEXT in text:
                prints_raw_parts = f"text': '{_TEXT}" in text or f'text": "{_TEXT}' in text
                return not prints_raw_parts
        return False

    @functools.cached_property
    def _argument_forms(self) -> _ArgumentForms:
        as_object = {"a": _TEXT}
        as_text = json.dumps(as_object)
        from_object = self._render_call(called("f", as_object)) or ""
        from_text = self._render_call(called("f", as_text)) or ""

        takes_objects = _TEXT in from_object and repr(as_object) not in from_object
        if not takes_objects:
            return _ArgumentForms(takes_objects=False, takes_text=as_text in from_text)
        # Then text must give the same, and not be quoted a second time.
        gives_the_same = from_text.replace(" ", "") == from_object.replace(" ", "")
        return _ArgumentForms(takes_objects=True, takes_text=gives_the_same)

    @functools.cached_property
    def _takes_no_content(self) -> bool:
        """Whether a message with calls may lack the key `content`."""
        calls = list(map(self._fitted_call, called()["tool_calls"]))
        return self._render_call({"role": ASSISTANT, "tool_calls": calls}) is not None

    def _render_call(self, message: Message) -> str | None:
        """The text of a question and of a message whose calls stay in the form that they have."""
        if "content" in message:
            empty_content = self._fitted_message(said(ASSISTANT, ""))["content"]
            message = message | {"content": empty_content}
        return self._render([self._fitted_message(said(USER)), message])

    def _render(self, messages: list[Message], *, prompt: bool = False) -> str | None:
        for tools in (None, _TOOLS):  # some templates need tools
            (text,) = self._renderer.render([Chat(messages, tools, self._variables)], prompt=prompt)
            if isinstance(text, str):
                return text
        return None


def _as_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}]
