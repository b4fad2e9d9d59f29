"""What becomes of a conversation when its template leaves some of the text out.

Many templates leave out the reasoning of earlier turns by design. Such a turn is sound as context,
but as a target it would teach the model to answer without reasoning. Any other loss changes what
the conversation says, so the record is bad. `allow="dropped-text"` waives both rules.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hostglobal.data.text.chat.conversations import Conversation
from hostglobal.data.text.findings import UnusableRecordError

DROPPED_TEXT = "dropped-text"  # its name in `allow`

# Kinds of text, in the words of errors and warnings. The others are such as "tool messages".
REASONING_TEXT = "reasoning"
TOOL_CALLS = "tool calls"
TOOL_SCHEMAS = "the schemas of tools"
ASSISTANTS_TEXT = "some of the assistant's text"


class Dropped(NamedTuple):
    """Text that a template leaves out."""

    message: int  # 0 for schemas, which belong to no message
    kind: str


def targets_that_remain(
    conversation: Conversation, dropped: Sequence[Dropped], template_name: str
) -> list[bool]:
    """For each message, whether it is still a target. It raises if the record is bad."""
    messages = conversation.chat.messages
    is_target = list(conversation.is_target)
    lost_targets = []
    for loss in dropped:
        was_target = conversation.is_target[loss.message]
        if loss.kind == REASONING_TEXT:
            if was_target:
                is_target[loss.message] = False
                lost_targets.append(loss)
            continue
        # A remark beside a call matters only if the model is to learn that turn.
        is_remark = loss.kind == ASSISTANTS_TEXT and "tool_calls" in messages[loss.message]
        if was_target or not is_remark:
            raise _refusal(loss, template_name)

    # A template that drops even the last turn's reasoning has no place for any.
    if lost_targets and (lost_targets[-1].message == len(messages) - 1 or not any(is_target)):
        raise _refusal(lost_targets[-1], template_name)
    return is_target


def _refusal(dropped: Dropped, template_name: str) -> UnusableRecordError:
    before = f"{template_name} leaves out {dropped.kind}, as in "
    if dropped.kind != TOOL_SCHEMAS:
        before += f"message {dropped.message} of "
    return UnusableRecordError(
        before,
        after=", so the model would never see that text. Pass another template, or "
        f'allow="{DROPPED_TEXT}" to train without it.',
    )
