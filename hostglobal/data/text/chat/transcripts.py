"""Conversations that are written as one text, with `Human:` or `Assistant:` before each turn."""

from typing import Any

_HUMAN = "Human:"
_ASSISTANT = "Assistant:"
_SEPARATORS = ("\n\n", "\n", " ")  # before a speaker's name; the first that a text uses counts


def is_transcript(value: Any) -> bool:
    """Whether `value` is a text that starts with the human's turn, and has an assistant's."""
    if not isinstance(value, str) or not value.lstrip().startswith(_HUMAN):
        return False
    return any(separator + _ASSISTANT in value for separator in _SEPARATORS)


def awaits_answer(value: Any) -> bool:
    """Whether `value` is a transcript that stops where the assistant's answer would start."""
    return is_transcript(value) and value.rstrip().endswith(_ASSISTANT)


def messages_of(transcript: str) -> list[dict[str, Any]]:
    """A transcript's turns. Speakers alternate, so a turn may quote its own speaker's name."""
    separator = next(each for each in _SEPARATORS if each + _ASSISTANT in transcript)
    text = transcript.lstrip()
    messages = []
    start = len(_HUMAN)
    role = "user"
    while True:
        next_name = _ASSISTANT if role == "user" else _HUMAN
        stop = text.find(separator + next_name, start)
        content = text[start:] if stop < 0 else text[start:stop]
        messages.append({"role": role, "content": content.strip()})
        if stop < 0:
            return messages
        start = stop + len(separator + next_name)
        role = "assistant" if role == "user" else "user"
