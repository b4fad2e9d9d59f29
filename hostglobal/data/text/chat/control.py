"""Control tokens: those that end and start turns, so that a message which had one could forge some.

To encode one as ordinary text, it gets a *disguise* of the same length while the conversation is
rendered. Then the two swap, and the text goes to a tokenizer that knows only the disguises.
"""

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from hostglobal.data.text.chat.messages import Chat, text_of, texts_in
from hostglobal.data.text.chat.records import TOOLS, VARIABLES
from hostglobal.data.text.findings import BadTextError
from hostglobal.data.text.tokenizer import Tokenizer

_PRIVATE_USE = 0x100000  # Unicode's last plane


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, tokens: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._disguises = {x: chr(_PRIVATE_USE + ord(x[0]) % 0xFFFE) + x[1:] for x in tokens if x}
        self._pattern = any_of(self._disguises)

    def first_in(self, chat: Chat) -> tuple[str, str] | None:
        """A control token, and the name of the message or the column that has it."""
        for number, message in enumerate(chat.messages):
            content = message.get("content")
            if len(message) > 2 or type(content) is not str:
                parts = [part["text"] for part in content] if type(content) is list else []
                content = "\n".join(["".join(parts), *texts_in(message)])
            match = self._pattern.search(content)
            if match:
                return match[0], f"message {number}"

        for name, value in ((TOOLS, chat.tools), (VARIABLES, chat.variables)):
            match = self._pattern.search("\n".join(texts_in(value))) if value else None
            if match:
                return match[0], repr(name)
        return None

    def disguised(self, chat: Chat) -> Chat:
        """The conversation, with a disguise in place of each control token."""
        if any(self._swaps[1].search(text) for text in texts_in(self._rewritten(chat, ""))):
            raise BadTextError.of_record("has a special token beside a private-use character")

        # A token may be cut between two parts, so they are joined.
        messages = []
        for message in chat.messages:
            if type(message.get("content")) is list:
                message = message | {"content": [{"type": "text", "text": text_of(message)}]}
            messages.append(message)
        return Chat(*self._rewritten([messages, chat.tools, chat.variables], None))

    def swapped(self, text: str) -> str:
        """From a rendering of disguised messages, the text for `renamed`."""
        swaps, pattern = self._swaps
        if json_escape := re.search(r"\\udb[c-f][0-9a-f]\\ud", text):
            raise BadTextError.of_record(f"has a special token that is escaped as {json_escape[0]}")
        return pattern.sub(lambda found: swaps[found[0]], text)

    @functools.cached_property
    def renamed(self) -> tuple[Tokenizer, np.ndarray]:
        """A tokenizer whose control tokens are the disguises, and the real id for each of its."""
        return self._tokenizer.renamed(self._disguises)

    @functools.cached_property
    def _swaps(self) -> tuple[dict[str, str], re.Pattern[str]]:
        swaps = self._disguises | {disguise: x for x, disguise in self._disguises.items()}
        return swaps, any_of(swaps)

    def _rewritten(self, node: Any, replacement: str | None) -> Any:
        """With that in place of each control token, or with None, its disguise."""
        if type(node) is str:
            disguises = self._disguises
            return self._pattern.sub(lambda x: disguises[x[0]] if replacement is None else "", node)
        if type(node) is dict:
            return dict(self._rewritten(list(node.items()), replacement))
        if isinstance(node, list | tuple):
            return [self._rewritten(each, replacement) for each in node]
        return node


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """It has one group, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
