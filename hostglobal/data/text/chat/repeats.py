"""Joins a prompt to the messages of the next column, which may have that prompt again.

UltraChat, for one, has its first question both in `prompt` and at the start of `messages`. Others
have their last question in both, or the whole conversation before the last answer.
"""

from typing import Any

from hostglobal.data.text.chat.messages import (
    ASSISTANT,
    SYSTEM_ROLES,
    USER,
    Message,
    Part,
    image_count,
    text_of,
)
from hostglobal.data.text.findings import UnusableRecordError


def joined_once(prompt: Part, later: Part, name: str, *, is_question: bool) -> Part:
    """`prompt` and then `later`, with the messages that both have only once.

    Args:
      prompt: The messages of the columns so far.
      later: Those of the next column.
      name: That column's name.
      is_question: Whether the name of the prompt's last column says that it has the question.
    """
    # An answer goes on from its prompt, even if a later question is the same as an earlier one.
    if not later.messages or later.messages[0]["role"] == ASSISTANT:
        return prompt.followed_by(later)
    prompt_system, prompt_turns = _split_after_system(prompt)
    later_system, later_turns = _split_after_system(later)
    if not prompt_turns.messages or not later_turns.messages:
        return prompt.followed_by(later)

    # Either may start with a system message that the other lacks, so those are not compared.
    turns = _overlapped(prompt_turns, later_turns)
    if turns is None:
        asks_again = prompt.last_role() == USER and later_turns.messages[0]["role"] == USER
        if is_question and asks_again:
            raise UnusableRecordError.of_column(
                name,
                "starts with neither its prompt nor an answer. To use only "
                f'its messages, pass column="{name}". To use both questions, join them with map.',
            )
        return prompt.followed_by(later)

    if not later_system.messages:
        return prompt_system.followed_by(turns)
    later_text = "\n".join(map(text_of, later_system.messages))
    if not all(text_of(message).strip() in later_text for message in prompt_system.messages):
        raise UnusableRecordError.of_column(
            name,
            "repeats its prompt, but with another system message. Use map to keep one of them, or "
            "to join them.",
        )
    return later_system.followed_by(turns)


def _overlapped(prompt: Part, later: Part) -> Part | None:
    """One conversation of both, or None if `later` does not repeat the end of `prompt`."""
    prompt_turns = list(map(_essence, prompt.messages))
    later_turns = list(map(_essence, later.messages))

    # `later` may have the whole prompt. What comes before that is context, and so is no target.
    for start in range(len(later_turns) - len(prompt_turns) + 1):
        stop = start + len(prompt_turns)
        if later_turns[start:stop] != prompt_turns:
            continue
        weights = list(later.weights)
        messages = list(later.messages)
        messages[start:stop] = map(_with_images, prompt.messages, messages[start:stop])
        for number in later.answers():
            is_masked_in_prompt = start <= number < stop and not prompt.weights[number - start]
            if number < start or is_masked_in_prompt:
                weights[number] = 0
        return Part(messages, weights)

    # Or it may start with just the last question.
    if prompt.last_role() == USER and prompt_turns[-1] == later_turns[0]:
        question = _with_images(prompt.messages[-1], later.messages[0])
        later = later._replace(messages=[question, *later.messages[1:]])
        return prompt.without_last(1).followed_by(later)
    return None


def unify_copies(prompt: Part, sides: list[Part], shared_count: int) -> None:
    """Makes a pair's copies of its prompt equal, where only some have images or are in parts.

    The `sides` start with `shared_count` messages in common, which may end as the prompt does.
    """
    for back in range(1, min(len(prompt.messages), shared_count) + 1):
        in_prompt = prompt.messages[-back]
        number = shared_count - back
        if _essence(in_prompt) != _essence(sides[0].messages[number]):
            return
        for side in sides:
            side.messages[number] = _with_images(in_prompt, side.messages[number])
        prompt.messages[-back] = sides[0].messages[number]


def _with_images(earlier: Message, later: Message) -> Message:
    """The later copy of a message, unless that lacks images which the earlier has."""
    return earlier if image_count([earlier]) > image_count([later]) else later


def _essence(message: Message) -> tuple[Any, ...]:
    """What two copies of a message share, though one is trimmed or is written in parts."""
    return message["role"], text_of(message).strip(), message.get("tool_calls")


def _split_after_system(part: Part) -> tuple[Part, Part]:
    """The system messages that `part` starts with, and the rest."""
    count = 0
    while count < len(part.messages) and part.messages[count]["role"] in SYSTEM_ROLES:
        count += 1
    system = Part(part.messages[:count], part.weights[:count])
    return system, Part(part.messages[count:], part.weights[count:])
