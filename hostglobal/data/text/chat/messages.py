"""From a column's value, as datasets write it, to checked messages in OpenAI's form."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import suggest
from hostglobal.data.text.chat import transcripts
from hostglobal.data.text.findings import RECORD, BadTextError

Message = dict[str, Any]

ASSISTANT, USER, TOOL = "assistant", "user", "tool"
REASONING = ("reasoning_content", "thinking", "reasoning")  # the first that a message has counts
_ROLES = (ASSISTANT, USER, "system", "developer", TOOL)
_SHAREGPT = {"human": USER, "function_call": ASSISTANT}
_SHAREGPT |= dict.fromkeys(("gpt", "chatgpt", "bot", "model"), ASSISTANT)
_SHAREGPT |= dict.fromkeys(("observation", "function_response", "function"), TOOL)
_PLAIN = (str, int, float, bool, type(None))

# Datasets' ways to say whether a message has a loss, each with the value which says that it has.
FLAGS = dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "train", "training"), 1)
FLAGS["masked"] = 0

# How a list of messages starts, as JSON with no spaces.
_JSON_STARTS = tuple(f'[{{"{key}":' for key in ("role", "content", "from", "value"))


class PlainText(str):
    """Text that its column shows to be plain, though it starts as the JSON of messages does."""

    __slots__ = ()


class Chat(NamedTuple):
    """What a template is given."""

    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None  # the record's own


class Part(NamedTuple):
    """The messages of one column."""

    messages: list[Message]
    weights: list[int]  # 1, or 0 for a message that is never a target

    def followed_by(self, other: "Part") -> "Part":
        if not self.messages:
            return other
        return Part(self.messages + other.messages, self.weights + other.weights)

    def without_last(self, count: int) -> "Part":
        return Part(self.messages[:-count], self.weights[:-count])

    def answers(self) -> list[int]:
        """The numbers of the assistant's messages."""
        return [i for i, message in enumerate(self.messages) if message["role"] == ASSISTANT]

    def last_role(self) -> str | None:
        return self.messages[-1]["role"] if self.messages else None


class MessageReader:
    """Checks messages, and gives them one form. `template` is searched for roles of its own."""

    def __init__(self, template: str) -> None:
        self._template = template

    def part(self, value: Any, name: str, role_of_text: str | None) -> Part:
        """The messages in the value of the column `name`. For plain text, see `listed`."""
        part = Part([], [])
        for number, given in enumerate(listed(value, name, role_of_text)):
            if _is_usual(given):
                part.messages.append(dict(given))
                part.weights.append(1)
                continue
            try:
                message = self._message(given)
                part.weights.append(_pop_weight(message))
            except (ValueError, BadTextError) as error:
                # Such as a list of numbers, or an object, where an answer's text belongs.
                if role_of_text is not None and number == 0 and not _is_like_a_message(given):
                    raise _not_text(value, name) from None
                problem = str(error).removeprefix(f"{RECORD} ")
                raise BadTextError(f"message {number} in {name!r} of {RECORD} {problem}") from None
            part.messages.append(message)
        return part

    def _message(self, given: Any) -> Message:
        """A message in OpenAI's form. Its `ValueError` goes on from the message's name."""
        message = plain(given)
        if type(message) is str and message.lstrip().startswith("{"):
            message = _parsed(message, "the whole message")
        if type(message) is not dict:
            raise ValueError(f"is {given!r:.60}, not a dict with a role and content")
        message = _present(message)
        if "role" not in message and "from" in message:
            _from_sharegpt(message)
        self._check_role(message)

        if "function_call" in message:
            message.setdefault("tool_calls", [message.pop("function_call")])
        calls = _parsed(message.pop("tool_calls", None) or [], "tool_calls")
        if calls:
            if message["role"] != ASSISTANT:
                raise ValueError("has tool_calls, which only the assistant can make")
            message["tool_calls"] = list(map(_call, calls if type(calls) is list else [calls]))
        if message.pop("tool_responses", None):
            raise ValueError("has tool_responses. Give each as a message with the role 'tool'.")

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
        if message["role"] == "function":
            message["role"] = TOOL
        role = message["role"]
        is_quoted = any(f"{quote}{role}{quote}" in self._template for quote in "'\"")
        means_assistant = type(role) is str and _SHAREGPT.get(role) == ASSISTANT
        if role not in _ROLES and (means_assistant or not is_quoted):
            choices = suggest(_SHAREGPT.get(str(role), role), _ROLES)
            raise ValueError(f"has the role {role!r:.40}. {choices} Use map to rename it.")


def listed(value: Any, name: str, role_of_text: str | None) -> Any:
    """The messages in the value of the column `name`, as they are written.

    Plain text is one message with `role_of_text`. If that is None, text must be a whole
    conversation, as JSON or as a transcript.
    """
    if type(value) is list:
        return value
    if role_of_text is not None and is_plain_text(value):
        return [{"role": role_of_text, "content": plain(value)}]
    if isinstance(value, str | bytes):
        value = _messages_in(plain(value), name)
    if isinstance(value, Mapping):
        return [value]
    if not isinstance(value, Sequence | np.ndarray) or not np.iterable(value):
        if role_of_text is not None and value is not None:
            raise _not_text(value, name)
        found = "null" if value is None else f"{value!r:.60}"
        raise BadTextError(f"{name!r} of {RECORD} is {found}, not a list of messages")
    return value


def is_plain_text(value: Any) -> bool:
    """Whether `value` is `PlainText`, or text that does not start as the JSON of messages does."""
    if type(value) is PlainText:
        return True
    if not isinstance(value, str | bytes):
        return False
    start = "".join(plain(value)[:200].split())
    return not start.startswith(_JSON_STARTS)


def text_of(message: Message) -> str:
    """The content of a checked message, as one text."""
    content = message.get("content", "")
    return content if type(content) is str else "".join(part["text"] for part in content)


def plain(value: Any) -> Any:
    """A copy in JSON's types alone, so that a template can reach no other object."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    raise BadTextError.of_record(
        f"has {value!r:.60}, which is not text or JSON. Use map to make it so."
    )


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


def _is_usual(given: Any) -> bool:
    """Whether a message has just a known role and a text, and so needs no more checks."""
    if type(given) is not dict or len(given) != 2 or type(given.get("content")) is not str:
        return False
    role = given.get("role")
    return type(role) is str and role in _ROLES


def _is_like_a_message(given: Any) -> bool:
    """Whether `given` was meant as a message, sound or not."""
    if isinstance(given, Mapping):
        return "role" in given or "from" in given
    return isinstance(given, str) and given.lstrip().startswith("{")


def _not_text(value: Any, name: str) -> BadTextError:
    """The error for a number or the like, in a column that may have plain text."""
    function = "json.dumps" if isinstance(value, Mapping | list) else "str"
    example = ""
    if "." not in name:
        example = f', as in source.map(lambda x: x | {{"{name}": {function}(x["{name}"])}})'
    return BadTextError(
        f"{name!r} of {RECORD} is {value!r:.60}, which is neither text nor messages with a 'role'. "
        f"Use map to make it text{example}."
    )


def _messages_in(text: str, name: str) -> Any:
    """The messages of a whole conversation, which is written as a transcript or as JSON."""
    if transcripts.is_transcript(text):
        return transcripts.messages_of(text)
    try:
        return json.loads(text)
    except ValueError as error:
        problem = (
            f"{name!r} of {RECORD} is {text!r:.60}, which is no JSON for a list of messages "
            f"({error})"
        )
    if is_plain_text(text):
        problem += '. For plain text, name its columns, as in column=["prompt", "completion"].'
    raise BadTextError(problem)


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


def _pop_weight(node: Message) -> int:
    """Takes the flags out of a message or a part. It gives 0 if any says that there is no loss."""
    weight = 1
    for flag in [key for key in node if key in FLAGS]:
        value = node.pop(flag)
        if value not in (0, 1):
            raise ValueError(
                f"has {value!r:.40} for {flag!r}, but a weight is 0 or 1, or false or true. Use "
                "map to mend that key, or to take it out."
            )
        if value != FLAGS[flag]:
            weight = 0
    return weight


def _call(given: Any) -> Message:
    """A tool call in OpenAI's form. Its arguments stay an object, or stay JSON text."""
    function = given.get("function") or given if type(given) is dict else None
    if type(function) is not dict or type(function.get("name")) is not str:
        raise ValueError(f"has the tool call {given!r:.80}, which names no function")
    arguments = function.get("arguments")
    arguments = {} if arguments in (None, "") else arguments
    if type(_parsed(arguments, "arguments")) is not dict:
        raise ValueError(f"has {arguments!r:.60} for arguments, which is no JSON object")
    if function is given:
        others = {key: x for key, x in given.items() if key not in ("name", "arguments")}
        function = {"name": given["name"]}
        given = others | {"type": "function"}
    return _present(given) | {"function": _present(function) | {"arguments": arguments}}


def _content(content: Any, role: str) -> Any:
    """Text, or a list of text parts. A tool's reply may be any JSON."""
    has_types = type(content) is list and all(type(x) is dict and "type" in x for x in content)
    if has_types and (role != TOOL or all(part["type"] == "text" for part in content)):
        return list(map(_text_part, content)) or ""
    if type(content) is str:
        return content
    if role != TOOL:
        raise ValueError(
            f"has {content!r:.60} for its content, which is not text. Use map to make it text."
        )
    return json.dumps(content, ensure_ascii=False)


def _text_part(given: Message) -> Message:
    """A part of a message's content, with its text under the key `text`."""
    part = _present(given)
    if "text" not in part and "value" in part:
        part["text"] = part.pop("value")
    if part.get("type") != "text" or type(part.get("text")) is not str:
        raise ValueError(
            f"has the part {given!r:.60}, but only text can be tokenized. Use map to rewrite such "
            "parts."
        )
    if not _pop_weight(part):
        raise ValueError(
            "has a part with no loss, but only a whole message can have none. Use map to move "
            "that flag to the message, or to take it out."
        )
    return part
