"""The schemas of a record's tools: reading them, and seeing whether the model gets to see them.

A schema describes a function that the assistant may call. Many templates ignore them. A model that
was trained so would learn to call functions that it was never told of, so `SchemaCheck` finds such
conversations, and dropped.py decides what becomes of them.
"""

import json
from typing import Any

from hostglobal.data.text.chat.messages import ASSISTANT, TOOL, Chat, plain, text_of
from hostglobal.data.text.chat.outlines import placeholder
from hostglobal.data.text.chat.renderer import Renderer
from hostglobal.data.text.findings import UnusableRecordError

Schema = dict[str, Any]

_PROBE_NAME = placeholder(999_999_999)  # which no conversation has
_ANSWERS_KEPT = 2048


def schemas_in(value: Any, name: str) -> list[Schema]:
    """The schemas in the value of the column `name`. The list, or each schema, may be JSON text."""
    if value is None:
        return []
    schemas = plain(value)
    try:
        schemas = _from_json(schemas) if schemas else []
        if type(schemas) is dict:
            schemas = [schemas]
        schemas = [_from_json(schema) for schema in schemas]
        are_objects = all(type(schema) is dict for schema in schemas)
    except (ValueError, TypeError):
        are_objects = False
    if not are_objects:
        raise UnusableRecordError.of_column(
            name,
            f"is {value!r:.60}, not a list of JSON schemas. Use map to mend that column, or to "
            "take it out.",
        )
    return list(schemas)


def with_functions(tools: list[Schema], functions: list[Schema]) -> list[Schema]:
    """`tools`, and then each of OpenAI's older `functions` that they lack, in a tool's form."""
    known_functions = [_function_of(tool) for tool in tools]
    joined = list(tools)
    for schema in functions:
        function = _function_of(schema)
        if function not in known_functions:
            joined.append({"type": "function", "function": function})
    return joined


class SchemaCheck:
    """Finds the conversations whose schemas one template, with one set of variables, leaves out."""

    def __init__(self, renderer: Renderer, *, prompt: bool) -> None:
        self._renderer = renderer
        self._prompt = prompt
        self._answers: dict[tuple[bool, tuple[str, ...]], bool] = {}  # of `_prints_schemas`

    def are_left_out(self, chat: Chat, text: str) -> bool:
        """Whether `text`, which is the rendering of `chat`, lacks one of its schemas."""
        if not chat.tools:
            return False
        functions = [_function_of(tool) for tool in chat.tools]
        if self._prints_schemas(chat, chat.tools[0]):
            return not all(_is_in(function.get("name"), text) for function in functions)

        # Some datasets also spell the schemas out in a message, and then nothing is lost.
        instructions = "\n".join(
            text_of(message)
            for message in chat.messages
            if message["role"] not in (ASSISTANT, TOOL)
        )
        for function in functions:
            phrases = [function[key] for key in ("name", "description") if function.get(key)]
            if not phrases or not all(_is_in(phrase, instructions) for phrase in phrases):
                return True
        return False

    def _prints_schemas(self, chat: Chat, tool: Schema) -> bool:
        """Whether the template prints a tool, which is seen by giving it a made-up name.

        The real name would prove nothing, since a call or a question may have it too. Some
        templates print tools only beside certain roles, so each sequence of roles is tried once.
        """
        function = _function_of(tool)
        is_wrapped = function is not tool
        key = (is_wrapped, tuple(message["role"] for message in chat.messages))
        known_answer = self._answers.get(key)
        if known_answer is not None:
            return known_answer

        renamed = function | {"name": _PROBE_NAME}
        if is_wrapped:
            renamed = tool | {"function": renamed}
        probe = chat._replace(tools=[renamed])
        (text,) = self._renderer.render([probe], prompt=self._prompt)
        # A template that refuses the made-up tool does look at its tools.
        prints = isinstance(text, UnusableRecordError) or _PROBE_NAME in text
        if len(self._answers) < _ANSWERS_KEPT:
            self._answers[key] = prints
        return prints


def _function_of(tool: Schema) -> Schema:
    """The part of a schema that has its name. OpenAI's form wraps that, and others do not."""
    function = tool.get("function")
    return function if type(function) is dict else tool


def _is_in(phrase: Any, text: str) -> bool:
    """Whether `text` has a name or a description, as it is or escaped. A missing one is no loss."""
    if type(phrase) is not str or phrase.strip() in text:
        return True
    quoted_forms = (json.dumps(phrase), json.dumps(phrase, ensure_ascii=False), repr(phrase))
    return any(quoted[1:-1] in text for quoted in quoted_forms)


def _from_json(value: Any) -> Any:
    return json.loads(value) if type(value) is str else value
