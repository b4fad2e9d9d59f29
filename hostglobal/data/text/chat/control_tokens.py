"""Control tokens: those that end and start turns, so that a message which had one could forge some.

Such a message is refused, unless the user asks for the token to be ordinary text. That is hard,
since the template writes the very same characters where it does mean the token. So:

1. In the messages, each control token gets a *disguise*, whose first character is a private one.
2. The conversation is rendered. Now the template's tokens are real, and the messages' disguised.
3. The two are swapped. A disguise is as long as its token, so every span stays where it is.
4. The text goes to a tokenizer that knows its control tokens only by their disguises.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hostglobal.data.text.chat.messages import Chat, Message, is_image, texts_in
from hostglobal.data.text.chat.records import TOOLS, VARIABLES
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.data.text.tokenizer import Tokenizer

# Unicode's last plane is for private use.
_PRIVATE_START = 0x100000
_PRIVATE_COUNT = 0xFFFE
_PRIVATE_AS_JSON = re.compile(r"\\udb[c-f][0-9a-f]\\ud")


class ControlTokens:
    """Finds and disguises some `tokens` of a tokenizer."""

    def __init__(self, tokenizer: Tokenizer, tokens: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._disguises = {token: _disguise_of(token) for token in tokens if token}
        self._pattern = any_of(self._disguises)

    def first_in(self, chat: Chat) -> tuple[str, str] | None:
        """A control token, and the name of the message or the column that has it; or None."""
        for number, message in enumerate(chat.messages):
            text = message.get("content")
            if len(message) > 2 or type(text) is not str:
                # A token may be cut between two parts, or lie under any other key.
                parts = [part.get("text", "\n") for part in text] if type(text) is list else []
                text = "\n".join(["".join(parts), *texts_in(message)])
            match = self._pattern.search(text)
            if match:
                return match[0], f"message {number}"

        for name, value in ((TOOLS, chat.tools), (VARIABLES, chat.variables)):
            match = self._pattern.search("\n".join(texts_in(value))) if value else None
            if match:
                return match[0], repr(name)
        return None

    def disguised(self, chat: Chat) -> Chat:
        """The conversation, with a disguise in place of each control token."""
        # Text that looked like a disguise already would become a real token in the swap.
        without_tokens = self._replaced(chat, lambda _: "")
        if any(self._swap_pattern.search(text) for text in texts_in(without_tokens)):
            raise UnusableRecordError.of_record(
                "has a special token beside a private-use character"
            )

        # A token may be cut between two parts, so they are joined.
        messages = []
        for message in chat.messages:
            if type(message.get("content")) is list:
                message = message | {"content": _with_texts_joined(message["content"])}
            messages.append(message)
        joined = chat._replace(messages=messages)
        return Chat(*self._replaced(joined, lambda match: self._disguises[match[0]]))

    def swapped(self, text: str) -> str:
        """From a rendering of disguised messages, the text for the `renamed` tokenizer."""
        # If the template has printed a disguise as JSON's escapes, it cannot be swapped back.
        escape = _PRIVATE_AS_JSON.search(text)
        if escape:
            raise UnusableRecordError.of_record(
                f"has a special token that is escaped as {escape[0]}"
            )
        return self._swap_pattern.sub(lambda match: self._swaps[match[0]], text)

    @functools.cached_property
    def renamed(self) -> tuple[Tokenizer, np.ndarray]:
        """A tokenizer whose control tokens are the disguises, and the real id for each of its."""
        return self._tokenizer.renamed(self._disguises)

    @functools.cached_property
    def _swaps(self) -> dict[str, str]:
        """Each token's disguise, and each disguise's token."""
        return self._disguises | {disguise: token for token, disguise in self._disguises.items()}

    @functools.cached_property
    def _swap_pattern(self) -> re.Pattern[str]:
        return any_of(self._swaps)

    def _replaced(self, value: Any, replace: Callable[[re.Match[str]], str]) -> Any:
        """A copy of some JSON, with each control token in its texts and its keys replaced."""
        if type(value) is str:
            return self._pattern.sub(replace, value)
        if type(value) is dict:
            return dict(self._replaced(list(value.items()), replace))
        if isinstance(value, list | tuple):
            return [self._replaced(item, replace) for item in value]
        return value


def _with_texts_joined(parts: list[Message]) -> list[Message]:
    """The parts, with one for each run of texts between the images."""
    joined: list[Message] = []
    for are_images, run in itertools.groupby(parts, key=is_image):
        if are_images:
            joined += run
        else:
            joined.append({"type": "text", "text": "".join(part["text"] for part in run)})
    return joined


def _disguise_of(token: str) -> str:
    return chr(_PRIVATE_START + ord(token[0]) % _PRIVATE_COUNT) + token[1:]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of some texts. It has one group, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first))
    matches_nothing = "(?!)"
    return re.compile(f"({choices or matches_nothing})")
