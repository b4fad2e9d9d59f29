"""Where each message's text lies in a rendered conversation.

Searching for the text would go wrong whenever an answer repeats its question, or quotes a header.
So we also render an *outline*: the same messages, with a placeholder for each text. What lies
between the placeholders is the template's own *glue*. If putting the texts back gives the real
rendering, character for character, then the place of every text and of all glue is certain.
"""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hostglobal.data.text.chat.messages import REASONING_KEY, Message, is_image, with_reasoning

# It has only letters and digits, which no template escapes or trims.
PLACEHOLDER = re.compile(r"HGTEXT(\d{1,9})X")

# The parts of a message that a text may be in.
CONTENT = "content"
REASONING = "reasoning"
CALL_NAME = "call name"
ARGUMENTS = "arguments"

Owner = tuple[int, str]  # a message's number, and one of those four parts of it

# What a template may do to a text: trim it in one of these ways, and then escape it. The first of
# each, `str`, leaves it as it is.
_TRIMS: list[Callable[[str], str]] = [
    str,
    str.strip,
    str.lstrip,
    str.rstrip,
    lambda text: text.strip("\n"),
    lambda text: text.lstrip("\n"),
]
_ESCAPES: list[Callable[[str], str]] = [
    str,
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1],
]
_CHANGES = list(itertools.product(_ESCAPES, _TRIMS))


def placeholder(number: int) -> str:
    return f"HGTEXT{number}X"


class Outline:
    """A conversation with placeholders.

    Without `marks`, every text has a placeholder, which suits a template that never looks inside.
    Others do, as to cut an answer at `</think>`. For those, an outline keeps such `marks`, and also
    the spaces at a text's ends, empty texts, and the arguments of tool calls.

    Attributes:
      messages: The messages, with placeholders.
      texts: What each placeholder stands for.
      owners: Whose each of those texts is.
    """

    def __init__(self, messages: list[Message], marks: re.Pattern[str] | None = None) -> None:
        self.texts: list[str] = []
        self.owners: list[Owner] = []
        self._marks = marks
        self.messages = [self._message(number, message) for number, message in enumerate(messages)]

    # Each of these gives the outline of one piece of a conversation.

    def _message(self, number: int, given: Message) -> Message:
        reasoning = given.get(REASONING_KEY)
        if reasoning:
            message = with_reasoning(given, self._text(reasoning, (number, REASONING)))
        else:
            message = dict(given)

        # Templates ask whether a message with calls has any content, so an empty one stays empty.
        content = given.get("content")
        owner = (number, CONTENT)
        if type(content) is list:
            message["content"] = [self._part(part, owner) for part in content]
        elif content or (content is not None and "tool_calls" not in given):
            message["content"] = self._text(content, owner)

        if "tool_calls" in given:
            message["tool_calls"] = [self._call(number, call) for call in given["tool_calls"]]
        return message

    def _part(self, part: Message, owner: Owner) -> Message:
        # What a template writes for an image is glue.
        return part if is_image(part) else part | {"text": self._text(part["text"], owner)}

    def _call(self, number: int, call: Message) -> Message:
        function = call["function"]
        outlined = {"name": self._text(function["name"], (number, CALL_NAME))}
        if self._marks is None:
            outlined["arguments"] = self._json(function["arguments"], (number, ARGUMENTS))
        return call | {"function": function | outlined}

    def _json(self, value: Any, owner: Owner) -> Any:
        if type(value) is dict:
            return {key: self._json(item, owner) for key, item in value.items()}
        if type(value) is list:
            return [self._json(item, owner) for item in value]
        return self._text(value, owner) if type(value) is str else value

    def _text(self, text: str, owner: Owner) -> str:
        if self._marks is None:
            return self._placeholder(text, owner)
        pieces = self._marks.split(text)  # every second one is a mark
        pieces[::2] = [self._between_marks(piece, owner) for piece in pieces[::2]]
        return "".join(pieces)

    def _between_marks(self, text: str, owner: Owner) -> str:
        core = text.strip()
        if not core:
            return text
        start = len(text) - len(text.lstrip())
        return text[:start] + self._placeholder(core, owner) + text[start + len(core) :]

    def _placeholder(self, text: str, owner: Owner) -> str:
        self.texts.append(text)
        self.owners.append(owner)
        return placeholder(len(self.texts) - 1)


class RenderedOutline(NamedTuple):
    """An outline as a template prints it: glue, a placeholder, glue, and so on."""

    glue: list[str]
    numbers: list[int]  # of the placeholders, which are one fewer

    @classmethod
    def of(cls, text: str) -> "RenderedOutline":
        pieces = PLACEHOLDER.split(text)
        return cls(glue=pieces[::2], numbers=list(map(int, pieces[1::2])))

    def align(self, texts: list[str], real: str) -> list[int] | None:
        """Where each glue starts in `real`; or None if that is not this with the texts put in."""
        if not real.startswith(self.glue[0]):
            return None
        glue_starts = [0]
        offset = len(self.glue[0])

        for number, glue in zip(self.numbers, self.glue[1:]):
            # Some form of the text must come next, and then the glue.
            for escape, trim in _CHANGES:
                text = escape(trim(texts[number]))
                if real.startswith(text, offset) and real.startswith(glue, offset + len(text)):
                    break
            else:
                return None
            glue_starts.append(offset + len(text))
            offset += len(text) + len(glue)
        return glue_starts if offset == len(real) else None
