"""Gives messages the form that a template takes, which is learnt by rendering made-up ones.

Some templates take content only as text and others only as parts, and likewise a tool call's
arguments as an object or as JSON text. Given the other, many print Python's `repr` or nothing.
"""

import functools
import json
from typing import Any

from hostglobal.data.text.chat.messages import ASSISTANT, TOOL, USER, Chat, Message
from hostglobal.data.text.chat.outlines import placeholder
from hostglobal.data.text.chat.renderer import Renderer

_TEXT, _CALL_ID = placeholder(0), "call00001"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": _PARAMETERS}}
]


def said(role: str, content: Any = "text") -> Message:
    reply = {"tool_call_id": _CALL_ID, "name": "f"} if role == TOOL else {}
    return {"role": role, "content": content} | reply


def called(name: str = "f", arguments: Any = None) -> Message:
    function = {"name": name, "arguments": arguments or {"a": "b"}}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return said(ASSISTANT, "") | {"tool_calls": [call]}


def lead_ins(role: str) -> list[list[Message]]:
    """Messages that may come before one with this role, the likeliest first."""
    exchange = [said(USER), said(ASSISTANT)]
    if role in (USER, ASSISTANT):
        return [[] if role == USER else [said(USER)]]
    if role in ("system", "developer"):
        return [[], exchange]
    return [[said(USER), called()], exchange, []]


class Forms:
    """The forms that a template takes, when it sees a record's `variables`."""

    def __init__(self, renderer: Renderer, variables: dict[str, Any] | None) -> None:
        self._renderer = renderer
        self._variables = variables
        self._takes = functools.cache(self._learn_if_it_takes)

    def fitted(self, messages: list[Message]) -> list[Message]:
        """What the template takes as it is stays so, and gives the tokens of `transformers`."""
        return list(map(self._fitted, messages))

    def probe(self, messages: list[Message], *, prompt: bool = False) -> str | None:
        """The text of made-up messages, or None if the template refuses them."""
        return self._render(self.fitted(messages), prompt=prompt)

    def _render(self, messages: list[Message], *, prompt: bool = False) -> str | None:
        for tools in (None, _TOOLS):  # some templates need tools
            (text,) = self._renderer.render([Chat(messages, tools, self._variables)], prompt=prompt)
            if isinstance(text, str):
                return text
        return None

    def _fitted(self, message: Message) -> Message:
        role = message["role"]
        content: Any = message.get("content")
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._fitted_call, message["tool_calls"]))}
        if content is None:
            if self._takes_no_content:
                return message
            message = message | {"content": (content := "")}
        has_parts = isinstance(content, list)
        if self._takes(role, has_parts) or not self._takes(role, not has_parts):
            return message
        other = "".join(part["text"] for part in content) if has_parts else _as_parts(content)
        return message | {"content": other}

    def _fitted_call(self, call: Message) -> Message:
        arguments = call["function"]["arguments"]
        takes_objects, takes_text = self._argument_forms
        if type(arguments) is str and not takes_text:
            arguments = json.loads(arguments)
        elif type(arguments) is dict and takes_text and not takes_objects:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _learn_if_it_takes(self, role: str, as_parts: bool) -> bool:
        message = said(role, _as_parts(_TEXT) if as_parts else _TEXT)
        for before in lead_ins(role):
            after = [said(USER)] if not before and role != USER else []
            text = self._render([*self.fitted(before), message, *self.fitted(after)]) or ""
            if _TEXT in text:
                return not any(f"text{q}: {q}{_TEXT}" in text for q in "'\"")
        return False

    def _render_call(self, message: Message) -> str | None:
        if "content" in message:
            message = message | {"content": self._fitted(said(ASSISTANT, ""))["content"]}
        return self._render([self._fitted(said(USER)), message])

    @functools.cached_property
    def _argument_forms(self) -> tuple[bool, bool]:
        """Whether it takes objects, and whether text."""
        forms = arguments, text = {"a": _TEXT}, json.dumps({"a": _TEXT})
        from_object, from_text = (self._render_call(called("f", x)) or "" for x in forms)
        if _TEXT in from_object and repr(arguments) not in from_object:
            return True, from_text.replace(" ", "") == from_object.replace(" ", "")
        return False, text in from_text

    @functools.cached_property
    def _takes_no_content(self) -> bool:
        calls = list(map(self._fitted_call, called()["tool_calls"]))
        return self._render_call({"role": ASSISTANT, "tool_calls": calls}) is not None


def _as_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}]
