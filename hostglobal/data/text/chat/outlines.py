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

from hostglobal.data.text.chat.messages import REASONING, Message

PLACEHOLDER = re.compile(r"HGTEXT(\d{1,9})X")
CONTENT, THOUGHT, CALL_NAME, ARGUMENTS = "content", "reasoning", "call name", "arguments"

Owner = tuple[int, str]  # a message's number, and one of those four parts of it

# What a template may do to a text: trim it in one of these ways, and then escape it.
_TRIMS: list[Callable[[str], str]] = [str, str.strip, str.lstrip, str.rstrip]
_TRIMS += [lambda text: text.strip("\n"), lambda text: text.lstrip("\n")]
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
    With them, those marks stay, and so do spaces at a text's ends, empty texts, and the arguments
    of tool calls.

    Attributes:
      texts: What each placeholder stands for.
      owners: Whose each of those texts is.
    """

    def __init__(self, messages: list[Message], marks: re.Pattern[str] | None = None) -> None:
        self.texts: list[str] = []
        self.owners: list[Owner] = []
        self._marks = marks
        self.messages = [self._message(number, each) for number, each in enumerate(messages)]

    def _message(self, number: int, given: Message) -> Message:
        message = dict(given)
        if thought := given.get(REASONING[0]):
            message |= dict.fromkeys(REASONING[:2], self._text(thought, (number, THOUGHT)))
        content, owner = given.get("content"), (number, CONTENT)
        if type(content) is list:
            message["content"] = [x | {"text": self._text(x["text"], owner)} for x in content]
        elif content or (content is not None and "tool_calls" not in given):
            message["content"] = self._text(content, owner)
        if "tool_calls" in given:
            message["tool_calls"] = [self._call(number, each) for each in given["tool_calls"]]
        return message

    def _call(self, number: int, call: Message) -> Message:
        function = call["function"]
        outlined = {"name": self._text(function["name"], (number, CALL_NAME))}
        if self._marks is None:
            outlined["arguments"] = self._values(function["arguments"], (number, ARGUMENTS))
        return call | {"function": function | outlined}

    def _values(self, node: Any, owner: Owner) -> Any:
        if type(node) is dict:
            return {key: self._values(value, owner) for key, value in node.items()}
        if type(node) is list:
            return [self._values(each, owner) for each in node]
        return self._text(node, owner) if type(node) is str else node

    def _text(self, text: str, owner: Owner) -> str:
        if self._marks is None:
            return self._placeholder(text, owner)
        pieces = self._marks.split(text)
        pieces[::2] = [self._piece(x, owner) if x.strip() else x for x in pieces[::2]]
        return "".join(pieces)

    def _piece(self, text: str, owner: Owner) -> str:
        core, start = text.strip(), len(text) - len(text.lstrip())
        return text[:start] + self._placeholder(core, owner) + text[start + len(core) :]

    def _placeholder(self, text: str, owner: Owner) -> str:
        self.texts.append(text)
        self.owners.append(owner)
        return placeholder(len(self.texts) - 1)


class Rendered(NamedTuple):
    """A rendered outline: glue, a placeholder, glue, and so on."""

    glue: list[str]
    numbers: list[int]  # of the placeholders, which are one fewer

    @classmethod
    def of(cls, text: str) -> "Rendered":
        pieces = PLACEHOLDER.split(text)
        return cls(pieces[::2], list(map(int, pieces[1::2])))

    def align(self, texts: list[str], real: str) -> list[int] | None:
        """Where each glue starts in `real`; or None if that is not this with the texts put in."""
        starts, at = [0], len(self.glue[0])
        if not real.startswith(self.glue[0]):
            return None
        for number, glue in zip(self.numbers, self.glue[1:]):
            for escape, trim in _CHANGES:
                text = escape(trim(texts[number]))
                if real.startswith(text, at) and real.startswith(glue, at + len(text)):
                    break
            else:
                return None
            starts.append(at + len(text))
            at = starts[-1] + len(glue)
        return starts if at == len(real) else None
