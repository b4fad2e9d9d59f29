"""Tells messages that are stored as JSON text from plain text that happens to look like them.

An answer to "write a conversation as JSON" has the same characters as a stored conversation, so
the text alone cannot say which it is. Its column can: by its name, or else by what the column has
in the other records of the same file. No other file has a say.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from hostglobal.data.text.chat.messages import is_plain_text

_SPEAKER_KEYS = ("role", "from")
_USUAL_SPEAKERS = ("system", "user", "assistant", "human", "gpt")
_SPEECH_KEYS = ("content", "value", "tool_calls", "function_call")


class TextCounts(NamedTuple):
    """How many of a column's texts are of each kind. Broken JSON is of neither."""

    conversations: int
    plain_texts: int


def count_texts(values: Iterable[Any]) -> TextCounts:
    """Sorts the values of one column. Those that are empty, or are no text, say nothing."""
    conversations = 0
    plain_texts = 0
    for value in values:
        if not isinstance(value, str | bytes) or not value.strip():
            continue
        # Bytes that are no UTF-8 make their own record bad, and no other.
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if is_plain_text(text):
            plain_texts += 1
        elif _is_conversation(text):
            conversations += 1
    return TextCounts(conversations, plain_texts)


def _is_conversation(text: str) -> bool:
    """Whether a text that starts as a list of objects is JSON, and starts with a message."""
    try:
        first = json.loads(text)[0]
    except (ValueError, RecursionError):
        return False
    speakers = [first[key] for key in _SPEAKER_KEYS if key in first]
    # Messages whose text has an unknown key must be refused, and not be trained on as text.
    if any(speaker in _USUAL_SPEAKERS for speaker in speakers):
        return True
    return bool(speakers) and any(key in first for key in _SPEECH_KEYS)
