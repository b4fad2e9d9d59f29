"""From a record's columns, as datasets write them, to checked messages in OpenAI's form."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.errors import suggest
from hostglobal.examples.columns import paths_in, value_in
from hostglobal.text.findings import RECORD, BadTextError

Message = dict[str, Any]

ASSISTANT, USER, TOOL = "assistant", "user", "tool"
REASONING = ("reasoning_content", "thinking", "reasoning")  # the first that a message has counts
_ROLES = (ASSISTANT, USER, "system", "developer", TOOL)
_SHAREGPT = {"human": USER, "function_call": ASSISTANT}
_SHAREGPT |= dict.fromkeys(("gpt", "chatgpt", "bot", "model"), ASSISTANT)
_SHAREGPT |= dict.fromkeys(("observation", "function_response", "function"), TOOL)
_PLAIN = (str, int, float, bool, type(None))


class Chat(NamedTuple):
    """What a template is given."""

    messages: list[Message]
    tools: list[Any] | None = None


class Part(NamedTuple):
    """The messages of one column."""

    messages: list[Message]
    weights: list[int]  # 1, or 0 for a message that is never a target

    def without_last(self, count: int) -> "Part":
        return Part(self.messages[:-count], self.weights[:-count])


class MessageReader:
    """`template` is searched for roles of its own. `fills_nulls` is as a `Layout` has it."""

    def __init__(self, template: str, *, fills_nulls: bool) -> None:
        self._template, self._fills_nulls = template, fills_nulls

    def tools(self, example: Any) -> list[Any] | None:
        tools = plain(example.get("tools"), drops_nulls=self._fills_nulls)
        try:
            tools = _from_json(tools) if tools else []
            tools = [_from_json(each) for each in ([tools] if type(tools) is dict else tools)]
        except (ValueError, TypeError):
            tools = [None]
        if not all(type(each) is dict for each in tools):
            found = f"{example['tools']!r:.60}"
            raise BadTextError(f"'tools' of {RECORD} is {found}, not a list of JSON schemas")
        return tools or None

    def column(self, example: Any, name: str, role_of_text: str | None) -> Part:
        """Plain text is one message with `role_of_text`, or if that is None, an error."""
        try:
            value = value_in(example, name)
        except KeyError:
            choices = suggest(name, paths_in(example))
            advice = "If every record has another name for it, pass that name instead"
            raise BadTextError.of_record(f"has no column {name!r}. {choices} {advice}") from None
        if role_of_text == "system" and (value is None or (isinstance(value, str) and not value)):
            return Part([], [])
        if isinstance(value, str | bytes):
            value = _messages_in(plain(value), name, role_of_text)
        if isinstance(value, Mapping):
            value = [value]
        if not isinstance(value, Sequence | np.ndarray) or not np.iterable(value):
            found = "null" if value is None else f"{value!r:.60}"
            raise BadTextError(f"{name!r} of {RECORD} is {found}, not a list of messages")
        part = Part([], [])
        for number, each in enumerate(value):
            try:
                message = self._message(each)
                part.weights.append(_weight(message.pop("weight", 1)))
            except (ValueError, BadTextError) as error:
                problem = str(error).removeprefix(f"{RECORD} ")
                raise BadTextError(f"message {number} in {name!r} of {RECORD} {problem}") from None
            part.messages.append(message)
        return part

    def _message(self, given: Any) -> Message:
        is_usual = type(given) is dict and len(given) == 2 and type(given.get("content")) is str
        if is_usual and type(role := given.get("role")) is str and role in _ROLES:
            return dict(given)
        if not isinstance(given, Mapping):
            raise ValueError(f"is {given!r:.60}, not a dict with a role and content")
        message = _present(plain(given, drops_nulls=self._fills_nulls))
        if "role" not in message and "from" in message:
            _from_sharegpt(message)
        self._check_role(message)
        if "function_call" in message:
            message.setdefault("tool_calls", [message.pop("function_call")])
        if calls := _parsed(message.pop("tool_calls", None) or [], "tool_calls"):
            if message["role"] != ASSISTANT:
                raise ValueError("has tool_calls, which only the assistant can make")
            message["tool_calls"] = list(map(_call, calls if type(calls) is list else [calls]))
        if message.pop("tool_responses", None):
            raise ValueError("has tool_responses. Give each as a message with the role 'tool'")
        reasoning = [message.pop(key) for key in REASONING if key in message]
        if reasoning and type(reasoning[0]) is not str:
            raise ValueError(f"has {reasoning[0]!r:.60} for its reasoning, which is not text")
        if reasoning:  # templates read it by any of these
            message |= dict.fromkeys(REASONING[:2], reasoning[0])
        if "content" in message:
            message["content"] = _content(message["content"], message["role"])
        elif not calls and not reasoning:
            raise ValueError(f"has no content, but only {list(message)}")
        return message

    def _check_role(self, message: Message) -> None:
        if "role" not in message:
            raise ValueError(f"has no 'role' or 'from', but only {list(message)!r:.80}")
        role = message["role"] = TOOL if message["role"] == "function" else message["role"]
        is_quoted = any(f"{quote}{role}{quote}" in self._template for quote in "'\"")
        means_assistant = type(role) is str and _SHAREGPT.get(role) == ASSISTANT
        if role not in _ROLES and (means_assistant or not is_quoted):
            advice = suggest(_SHAREGPT.get(str(role), role), _ROLES).removesuffix(".")
            raise ValueError(f"has the role {role!r:.40}. {advice}")


def plain(value: Any, *, drops_nulls: bool = False) -> Any:
    """A copy in JSON's types alone, so that a template can reach no other object."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist(), drops_nulls=drops_nulls)
    if isinstance(value, Mapping):
        kept = ((key, x) for key, x in value.items() if x is not None or not drops_nulls)
        return {str(key): plain(x, drops_nulls=drops_nulls) for key, x in kept}
    if isinstance(value, list | tuple):
        return [plain(each, drops_nulls=drops_nulls) for each in value]
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    raise BadTextError.of_record(f"has {value!r:.60}, which is not text or JSON")


def texts_in(value: Any) -> Iterator[str]:
    """Every key and every text, at any depth."""
    if type(value) is str:
        yield value
    elif type(value) is dict:
        yield from value
        yield from texts_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from texts_in(each)


def _messages_in(text: str, name: str, role: str | None) -> Any:
    """Text is JSON only if it starts as a list of messages does."""
    start = "".join(text[:200].split())
    if role is not None and not start.startswith(
        tuple(f'[{{"{key}":' for key in ("role", "content", "from", "value"))
    ):
        return [{"role": role, "content": text}]
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadTextError(
            f"{name!r} of {RECORD} is {text!r:.60}, which is no JSON for a list of messages "
            f'({error}). For plain text, name its columns, as in ["prompt", "completion"]'
        ) from None


def _from_json(value: Any) -> Any:
    return json.loads(value) if type(value) is str else value


def _parsed(value: Any, name: str) -> Any:
    try:
        return _from_json(value)
    except ValueError as error:
        raise ValueError(f"has {value!r:.60} for {name}, which is not JSON ({error})") from None


def _present(node: Message) -> Message:
    return {key: value for key, value in node.items() if value is not None}


def _from_sharegpt(message: Message) -> None:
    speaker = message.pop("from")
    message["role"] = _SHAREGPT.get(str(speaker), speaker)
    if "value" in message:
        message["tool_calls" if speaker == "function_call" else "content"] = message.pop("value")


def _weight(value: Any) -> int:
    if value not in (0, 1):
        raise ValueError(f"has the weight {value!r:.40}, but a weight is 0 or 1")
    return int(value)


def _call(given: Any) -> Message:
    function = given.get("function") or given if type(given) is dict else None
    if type(function) is not dict or type(function.get("name")) is not str:
        raise ValueError(f"has the tool call {given!r:.80}, which names no function")
    arguments = function.get("arguments")
    arguments = {} if arguments in (None, "") else arguments
    if type(_parsed(arguments, "arguments")) is not dict:
        raise ValueError(f"has {arguments!r:.60} for arguments, which is no JSON object")
    if function is given:
        others = {key: x for key, x in given.items() if key not in ("name", "arguments")}
        given, function = others | {"type": "function"}, {"name": given["name"]}
    return _present(given) | {"function": _present(function) | {"arguments": arguments}}


def _content(content: Any, role: str) -> Any:
    """Text, or a list of text parts. A tool's reply may be any JSON."""
    has_types = type(content) is list and all(type(x) is dict and "type" in x for x in content)
    if has_types and (role != TOOL or all(part["type"] == "text" for part in content)):
        for part in content:
            if part["type"] != "text" or type(part.get("text")) is not str:
                raise ValueError(f"has the part {part!r:.60}, but only text can be tokenized")
        return list(map(_present, content)) or ""
    if type(content) is str:
        return content
    if role != TOOL:
        raise ValueError(f"has {content!r:.60} for its content, which is not text")
    return json.dumps(content, ensure_ascii=False)
