"""From a column's value, as datasets write it, to checked messages in OpenAI's form.

Datasets write messages in many ways: as OpenAI or as ShareGPT do, as JSON text, as a transcript, or
as one plain text. `listed` finds the messages in a value, and `MessageReader` checks each and gives
it the one form that the rest of this package knows. That has only JSON's types, and these keys:

- `role`;
- `content`, which is text or a list of parts, and may be absent beside calls or reasoning. A part
  is text, or an `ImagePart`, which has no image in it, but knows where it came from;
- any `tool_calls`, each with a `function` that has a `name` and `arguments`;
- any reasoning, under each key that templates read it by.

Other keys stay, since a template may want them. Nothing is guessed: what does not fit is an error.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.errors import suggest
from hostglobal.data.text.findings import UnexpectedImageError, UnusableRecordError

Message = dict[str, Any]

ASSISTANT = "assistant"
USER = "user"
TOOL = "tool"
SYSTEM_ROLES = ("system", "developer")
_ROLES = (ASSISTANT, USER, *SYSTEM_ROLES, TOOL)
_ROLE_OF_SPEAKER = {  # as ShareGPT's datasets name them
    "human": USER,
    "gpt": ASSISTANT,
    "chatgpt": ASSISTANT,
    "bot": ASSISTANT,
    "model": ASSISTANT,
    "function_call": ASSISTANT,
    "observation": TOOL,
    "function_response": TOOL,
    "function": TOOL,
}

REASONING_KEY = "reasoning_content"  # which every checked message with reasoning has
_REASONING_KEYS = (REASONING_KEY, "thinking", "reasoning")  # the first that a message has counts

_JSON_SCALARS = (str, int, float, bool, type(None))

# Datasets' ways to say whether a message has a loss, each with the value which says that it has.
FLAGS = {
    "weight": 1,
    "loss_weight": 1,
    "loss": 1,
    "loss_mask": 1,
    "train": 1,
    "training": 1,
    "masked": 0,
}

_IMAGE_TYPES = ("image", "image_url", "input_image")  # of parts
IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "value")  # where a part has its own
_MEDIA_KEYS = ("images", "image", "image_url", "videos", "audios")  # beside a text, as Ollama has
_PART_KEYS = {"type", "text", "index", "detail", *IMAGE_KEYS}

# How a list of messages starts, as JSON with no spaces.
_JSON_STARTS = ('[{"role":', '[{"content":', '[{"from":', '[{"value":')

# A transcript is a conversation in one text, with one of these names before each turn.
_HUMAN_NAME = "Human:"
_ASSISTANT_NAME = "Assistant:"
_SEPARATORS = ("\n\n", "\n", " ")  # before a speaker's name; the first that a text uses counts


class PlainText(str):
    """Text that its column shows to be plain, though it starts as the JSON of messages does."""

    __slots__ = ()


class ImagePart(dict[str, Any]):
    """An image in a message's content. All are equal, so that copies of a prompt are.

    Attributes:
      origin: The name of its column, and the numbers of its message and of the part there. It is
        None for one that was not written as a part.
      index: Which of the record's images the part says that it is, if it says.
    """

    def __init__(self, origin: tuple[str, int, int] | None = None, index: Any = None) -> None:
        super().__init__(type="image")
        self.origin = origin
        self.index = index


class Chat(NamedTuple):
    """What a template is given."""

    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None  # the record's own


class Part(NamedTuple):
    """Some consecutive messages of a conversation, such as those of one column."""

    messages: list[Message]
    weights: list[int]  # 1, or 0 for a message that is never a target

    def followed_by(self, other: "Part") -> "Part":
        if not self.messages:
            return other
        return Part(self.messages + other.messages, self.weights + other.weights)

    def without_last(self, count: int) -> "Part":
        """All but its last `count` messages, which are at least one."""
        return Part(self.messages[:-count], self.weights[:-count])

    def answers(self) -> list[int]:
        """The numbers of the assistant's messages."""
        return [i for i, message in enumerate(self.messages) if message["role"] == ASSISTANT]

    def last_role(self) -> str | None:
        return self.messages[-1]["role"] if self.messages else None


class MessageReader:
    """Checks messages, and gives them one form. `template` is searched for roles of its own."""

    def __init__(self, template: str, *, takes_images: bool = False) -> None:
        self._template = template
        self._takes_images = takes_images

    def part(self, value: Any, name: str, role_of_text: str | None) -> Part:
        """The messages in the value of the column `name`. For plain text, see `listed`."""
        part = Part([], [])
        for number, given in enumerate(listed(value, name, role_of_text)):
            if _is_usual(given):
                part.messages.append(dict(given))
                part.weights.append(1)
                continue
            try:
                message = self._message(given, name, number)
                part.weights.append(_pop_weight(message))
            except UnusableRecordError as error:
                # Such as a list of numbers, or an object, where an answer's text belongs.
                if role_of_text is not None and number == 0 and not _is_like_a_message(given):
                    raise _not_text(value, name) from None
                raise error.within(f"message {number} in {name!r}") from None
            part.messages.append(message)
        return part

    def _message(self, given: Any, name: str, number: int) -> Message:
        """One message in the checked form. The caller says in any error which message it is."""
        _refuse_media_in(given)  # first, since bytes would only make the record bad
        message = plain(_without_binary_images(given))
        if type(message) is str and message.lstrip().startswith("{"):
            message = _parsed(message, "the whole message")
            _refuse_media_in(message)
        if type(message) is not dict:
            raise UnusableRecordError.of_record(
                f"is {given!r:.60}, not a dict with a role and content"
            )
        message = _without_nulls(message)
        if "role" not in message and "from" in message:
            _from_sharegpt(message)
        self._settle_role(message)
        has_calls = _settle_calls(message)
        has_reasoning = _settle_reasoning(message)

        if "content" in message:
            message["content"] = self._content(message["content"], message["role"], name, number)
        elif not has_calls and not has_reasoning:
            raise UnusableRecordError.of_record(f"has no content, but only {list(message)}")
        return message

    def _content(self, content: Any, role: str, name: str, number: int) -> Any:
        """A message's content as text, or as a list of parts. A tool's reply may be any JSON."""
        if type(content) is str:
            return content
        if not _is_list_of_parts(content, role):
            if role != TOOL:
                raise UnusableRecordError.of_record(
                    f"has {content!r:.60} for its content, which is not text. Use map to make it "
                    "text."
                )
            return json.dumps(content, ensure_ascii=False)

        parts: list[Message] = []
        for part_number, part in enumerate(content):
            if part["type"] not in _IMAGE_TYPES:
                parts.append(_text_part(part))
            elif self._takes_images:
                parts.append(ImagePart((name, number, part_number), part.get("index")))
            else:
                raise UnexpectedImageError
        return parts or ""

    def _settle_role(self, message: Message) -> None:
        """Checks a message's role, and changes OpenAI's older name for a tool."""
        if "role" not in message:
            raise UnusableRecordError.of_record(
                f"has no 'role' or 'from', but only {list(message)!r:.80}"
            )
        if message["role"] == "function":
            message["role"] = TOOL
        role = message["role"]
        if role in _ROLES:
            return

        # A template may have roles of its own. But the assistant's turns are found by its usual
        # name, so under any other they would silently be no targets.
        is_templates_own = any(f"{quote}{role}{quote}" in self._template for quote in "'\"")
        usual_name = _ROLE_OF_SPEAKER.get(str(role), role)
        if usual_name == ASSISTANT or not is_templates_own:
            choices = suggest(usual_name, _ROLES)
            raise UnusableRecordError.of_record(
                f"has the role {role!r:.40}. {choices} Use map to rename it."
            )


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
        shown = "null" if value is None else f"{value!r:.60}"
        raise UnusableRecordError.of_column(name, f"is {shown}, not a list of messages")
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
    """The content of a checked message, as one text, and without its images."""
    content = message.get("content", "")
    return content if type(content) is str else "".join(part.get("text", "") for part in content)


def is_image(part: Message) -> bool:
    """Whether a part of a checked message is an image, rather than text."""
    return bool(part["type"] == "image")


def image_count(messages: Sequence[Message]) -> int:
    contents = [message.get("content") for message in messages]
    return sum(is_image(part) for content in contents if type(content) is list for part in content)


def is_filled(value: Any) -> bool:
    """Whether a value could be an image or the like. A null, a number or an empty one cannot."""
    if isinstance(value, Mapping):
        return any(map(is_filled, value.values()))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.ndim > 0 and value.size > 0
    if isinstance(value, list | tuple | np.ndarray):
        return np.iterable(value) and any(map(is_filled, value))
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "null")
    if isinstance(value, bytes):
        return bool(value)
    return value is not None and not isinstance(value, int | float | np.number | np.bool_)


def with_reasoning(message: Message, reasoning: str) -> Message:
    """A copy of a message that has some reasoning, under each key that templates read it by."""
    return message | {REASONING_KEY: reasoning, "thinking": reasoning}


def plain(value: Any) -> Any:
    """A copy in JSON's types alone, so that a template can reach no other object."""
    if type(value) in _JSON_SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return str.__str__(value)  # whatever a subclass's own `__str__` does
    if isinstance(value, int):
        return int(value)
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    raise UnusableRecordError.of_record(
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
        for item in value:
            yield from texts_in(item)


# Transcripts.


def is_transcript(value: Any) -> bool:
    """Whether `value` is a text that starts with the human's turn, and has an assistant's."""
    if not isinstance(value, str) or not value.lstrip().startswith(_HUMAN_NAME):
        return False
    return any(separator + _ASSISTANT_NAME in value for separator in _SEPARATORS)


def awaits_answer(value: Any) -> bool:
    """Whether `value` is a transcript that stops where the assistant's answer would start."""
    return is_transcript(value) and value.rstrip().endswith(_ASSISTANT_NAME)


def messages_of_transcript(transcript: str) -> list[Message]:
    """A transcript's turns. Speakers alternate, so a turn may quote its own speaker's name."""
    separator = next(space for space in _SEPARATORS if space + _ASSISTANT_NAME in transcript)
    text = transcript.lstrip()
    messages = []
    start = len(_HUMAN_NAME)
    role = USER
    while True:
        next_name = _ASSISTANT_NAME if role == USER else _HUMAN_NAME
        stop = text.find(separator + next_name, start)
        content = text[start:] if stop < 0 else text[start:stop]
        messages.append({"role": role, "content": content.strip()})
        if stop < 0:
            return messages
        start = stop + len(separator + next_name)
        role = ASSISTANT if role == USER else USER


# The steps of reading a column, and one message.


def _is_usual(given: Any) -> bool:
    """Whether a message has just a known role and a text, and so needs no more checks."""
    if type(given) is not dict or len(given) != 2 or type(given.get("content")) is not str:
        return False
    role = given.get("role")
    return type(role) is str and role in _ROLES


def _refuse_media_in(node: Any) -> None:
    """Raises if a message or a part of text has an image or the like under a key of its own."""
    if not isinstance(node, Mapping):
        return
    for key in _MEDIA_KEYS:
        if key in node and is_filled(node[key]):
            raise UnexpectedImageError.of_record(
                f"has {key!r} beside its text, where nothing reads it. Use map to make each image "
                'a part of the content, {"type": "image", "image": ...}, and pass '
                "images=hg.ImageSlots(...). To train on the text alone, take that key out."
            )


def _is_like_a_message(given: Any) -> bool:
    """Whether `given` was meant as a message, sound or not."""
    if isinstance(given, Mapping):
        return "role" in given or "from" in given
    return isinstance(given, str) and given.lstrip().startswith("{")


def _not_text(value: Any, name: str) -> UnusableRecordError:
    """The error for a number or the like, in a column that may have plain text."""
    function = "json.dumps" if isinstance(value, Mapping | list) else "str"
    example = ""
    if "." not in name:
        example = f', as in source.map(lambda x: x | {{"{name}": {function}(x["{name}"])}})'
    return UnusableRecordError.of_column(
        name,
        f"is {value!r:.60}, which is neither text nor messages with a 'role'. "
        f"Use map to make it text{example}.",
    )


def _messages_in(text: str, name: str) -> Any:
    """The messages of a whole conversation, which is written as a transcript or as JSON."""
    if is_transcript(text):
        return messages_of_transcript(text)
    try:
        return json.loads(text)
    except ValueError as error:
        problem = f"is {text!r:.60}, which is no JSON for a list of messages ({error})"
    if is_plain_text(text):
        problem += '. For plain text, name its columns, as in column=["prompt", "completion"].'
    raise UnusableRecordError.of_column(name, problem)


def _parsed(value: Any, name: str) -> Any:
    """A value of a message, which may be written as JSON text. Errors call it `name`."""
    try:
        return json.loads(value) if type(value) is str else value
    except ValueError as error:
        raise UnusableRecordError.of_record(
            f"has {value!r:.60} for {name}, which is not JSON ({error})"
        ) from None


def _without_nulls(node: Message) -> Message:
    return {key: value for key, value in node.items() if value is not None}


def _from_sharegpt(message: Message) -> None:
    """Renames a message's `from` and `value`."""
    speaker = message.pop("from")
    message["role"] = _ROLE_OF_SPEAKER.get(str(speaker), speaker)
    if "value" in message:
        key = "tool_calls" if speaker == "function_call" else "content"
        message[key] = message.pop("value")


def _settle_calls(message: Message) -> bool:
    """Gives a message's calls, if it has any, their checked form. It says whether it has."""
    if "function_call" in message:  # OpenAI's older form
        message.setdefault("tool_calls", [message.pop("function_call")])

    calls = _parsed(message.pop("tool_calls", None) or [], "tool_calls")
    if calls:
        if message["role"] != ASSISTANT:
            raise UnusableRecordError.of_record("has tool_calls, which only the assistant can make")
        if type(calls) is not list:
            calls = [calls]
        message["tool_calls"] = list(map(_call, calls))

    # A template would print these within the assistant's turn, where they would be targets.
    if message.pop("tool_responses", None):
        raise UnusableRecordError.of_record(
            "has tool_responses. Give each as a message with the role 'tool'."
        )
    return bool(calls)


def _settle_reasoning(message: Message) -> bool:
    """Puts a message's reasoning, if it has any, under the usual keys. It says whether it has."""
    given = [message.pop(key) for key in _REASONING_KEYS if key in message]
    if not given:
        return False
    reasoning = given[0]
    if type(reasoning) is not str:
        raise UnusableRecordError.of_record(
            f"has {reasoning!r:.60} for its reasoning, which is not text"
        )
    message.update(with_reasoning({}, reasoning))
    return True


def _pop_weight(node: Message) -> int:
    """Takes the flags out of a message or a part. It gives 0 if any says that there is no loss."""
    weight = 1
    for flag in [key for key in node if key in FLAGS]:
        value = node.pop(flag)
        if value not in (0, 1):
            raise UnusableRecordError.of_record(
                f"has {value!r:.40} for {flag!r}, but a weight is 0 or 1, or false or true. Use "
                "map to mend that key, or to take it out."
            )
        if value != FLAGS[flag]:
            weight = 0
    return weight


def _call(given: Any) -> Message:
    """A tool call in OpenAI's form. Its arguments stay an object, or stay JSON text."""
    # OpenAI wraps the name and the arguments in a `function`, and others do not.
    function = None
    if type(given) is dict:
        function = given.get("function") or given
    if type(function) is not dict or type(function.get("name")) is not str:
        raise UnusableRecordError.of_record(
            f"has the tool call {given!r:.80}, which names no function"
        )

    arguments = function.get("arguments")
    if arguments in (None, ""):
        arguments = {}
    if type(_parsed(arguments, "arguments")) is not dict:
        raise UnusableRecordError.of_record(
            f"has {arguments!r:.60} for arguments, which is no JSON object"
        )

    call = given
    if function is given:
        call = {key: value for key, value in given.items() if key not in ("name", "arguments")}
        call["type"] = "function"
        function = {"name": given["name"]}
    function = _without_nulls(function) | {"arguments": arguments}
    return _without_nulls(call) | {"function": function}


def _without_binary_images(given: Any) -> Any:
    """A message as it is written, but for the values in its image parts that are not JSON."""
    if not isinstance(given, Mapping):
        return given
    key = "value" if given.get("content") is None else "content"
    content: Any = given.get(key)
    is_list = isinstance(content, list | tuple | np.ndarray) and np.iterable(content)
    if not is_list or not any(map(_is_written_as_image, content)):
        return given

    parts = []
    for part in content:
        if _is_written_as_image(part):
            part = {name: item for name, item in part.items() if _is_json(item)}
        parts.append(part)
    return {**given, key: parts}


def _is_written_as_image(part: Any) -> bool:
    return isinstance(part, Mapping) and str(part.get("type")) in _IMAGE_TYPES


def _is_json(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:  # which would make a long list
        return False
    try:
        plain(value)
    except UnusableRecordError:
        return False
    return True


def _is_list_of_parts(content: Any, role: str) -> bool:
    if type(content) is not list:
        return False
    if not all(type(part) is dict and "type" in part for part in content):
        return False
    # A tool may well reply with a list of objects that have a "type".
    return role != TOOL or all(
        part["type"] == "text" or _is_only_an_image(part) for part in content
    )


def _is_only_an_image(part: Message) -> bool:
    """Whether it is an image part, and not a tool's account of some image, with more keys."""
    return part["type"] in _IMAGE_TYPES and _without_nulls(part).keys() <= _PART_KEYS


def _text_part(given: Message) -> Message:
    """A part of a message's content, with its text under the key `text`."""
    part = _without_nulls(given)
    if "text" not in part and "value" in part:
        part["text"] = part.pop("value")
    if part.get("type") != "text" or type(part.get("text")) is not str:
        raise UnusableRecordError.of_record(
            f"has the part {given!r:.60}, which is neither text nor an image. Use map to rewrite "
            "such parts."
        )
    _refuse_media_in(part)
    if not _pop_weight(part):
        raise UnusableRecordError.of_record(
            "has a part with no loss, but only a whole message can have none. Use map to move "
            "that flag to the message, or to take it out."
        )
    return part
