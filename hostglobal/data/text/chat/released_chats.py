"""Whether the tokens of chats that release 0.1 stored are what today's rules would give.

That release ignored the columns `system`, `functions` and `chat_template_kwargs`, and every flag
but `weight`. It gave each column of text its own turn, took for messages any text that started like
their JSON, gave a repeated prompt twice, trained on answers in a prompt, and left the last answer
in a prompt for generation. It only warned of text that a template drops, and not even that of
schemas. Its formats also sorted the keys of a struct, and made floats of some of JSON's integers.
Wherever that leaves a doubt, the answer here is no, which costs only time.
"""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.json_types import IntegerAmongFloats
from hostglobal.data.text.chat.conversations import ChatColumns, Columns, PairColumns
from hostglobal.data.text.chat.dropped import TOOL_SCHEMAS
from hostglobal.data.text.chat.formatter import Formatters
from hostglobal.data.text.chat.messages import (
    ASSISTANT,
    FLAGS,
    TOOL,
    USER,
    Part,
    PlainText,
    is_transcript,
    listed,
)
from hostglobal.data.text.chat.records import (
    FUNCTIONS,
    SYSTEM,
    SYSTEM_NAMES,
    TOOLS,
    VARIABLES,
    Record,
    ShardRecords,
)
from hostglobal.data.text.findings import DROPPED, UnusableRecordError
from hostglobal.data.text.released_tokens import ReleasedEntry
from hostglobal.data.text.tokenizer import Tokenizer

_NEW_FLAGS = frozenset(FLAGS) - {"weight"}


def released_key(
    columns: Columns, tokenizer: Tokenizer, templates_digest: str, special: str
) -> list[Any]:
    """The encoder's key, as that release had it."""
    encoder_name = "PreferenceEncoder" if isinstance(columns, PairColumns) else "ChatEncoder"
    how = [encoder_name, 1, columns.names, columns.train_on, special, templates_digest]
    return [tokenizer.digest, how]


def is_still_right(
    shard: Shard[Dataset],
    released: ReleasedEntry,
    columns: Columns,
    formatters: Formatters,
    *,
    allows_dropped: bool,
) -> bool:
    """Whether no changed rule applies to a shard. It renders only the records that have tools.

    Args:
      shard: The records.
      released: What is stored for them.
      columns: How they are read today.
      formatters: How they are rendered.
      allows_dropped: Whether a template may leave text out, as it could then.
    """
    drops_text = any(note.startswith(DROPPED) for note in released.summary.get("notes", ()))
    if drops_text and not allows_dropped:
        return False
    # Where no record could be used, the stored reasons are the error, and their advice has changed.
    if not released.summary["tokens"]:
        return False

    is_respelled = shard.key is not None and bool(shard.key.respelled)
    # Beside a file of structs, a file of JSON lost its nulls too.
    lost_nulls = shard.dataset.schema.fills_nulls and not shard.fills_nulls
    for record in ShardRecords(shard, columns.names):
        try:
            messages = _given_messages(record, columns)
            if _is_read_otherwise(record, messages, columns):
                return False
            if is_respelled or lost_nulls:
                printed = _printed_as_json(record, messages)
                if _was_misprinted(printed, is_struct=shard.fills_nulls, lost_nulls=lost_nulls):
                    return False
            if _loses_schemas(record, columns, formatters):
                return False
        except RecursionError:
            return False
    return True


def _given_messages(record: Record, columns: Columns) -> list[Any]:
    """The messages of all its columns as they are written, but for a column that is bad."""
    messages = []
    for name in filter(None, columns.names):
        try:
            messages += listed(record.column(name), name, USER)
        except UnusableRecordError:
            continue
    return messages


def _is_read_otherwise(record: Record, messages: list[Any], columns: Columns) -> bool:
    """Whether a changed rule gives a record other messages or other targets."""
    unnamed_keys = [key for key in (*SYSTEM_NAMES, FUNCTIONS) if key not in columns.names]
    if not all(_is_empty(record.get(key)) for key in (VARIABLES, *unnamed_keys)):
        return True
    # A NaN, which now counts as null, made a record bad. So did a number, with the wrong advice.
    if any(isinstance(record.example.get(key), Number) for key in (TOOLS, *columns.names)):
        return True
    if any(map(_is_new_form, messages)):
        return True

    if isinstance(columns, ChatColumns):
        return _todays_reading(record, columns) != _released_reading(record, columns)
    return _has_text_like_json(record, columns) or _lacks_a_question(record, columns)


def _is_empty(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # as JSON's empty list is read
        return value.size == 0
    return value is None or (isinstance(value, str | dict | list) and not value)


def _has_text_like_json(record: Record, columns: Columns) -> bool:
    """Whether a pair has text that was taken for messages, and is now plain or is in doubt."""
    for name in filter(None, columns.names):
        try:
            record.column(name)
        except UnusableRecordError:  # it has no such column
            continue
        try:
            if type(columns.value_of(record, name)) is PlainText:
                return True
        except UnusableRecordError:
            return True
    return False


def _loses_schemas(record: Record, columns: Columns, formatters: Formatters) -> bool:
    """Whether the template leaves out the schemas of a record's tools."""
    if _is_empty(record.get(TOOLS)):
        return False
    try:
        conversations = columns.conversations(record, [])
    except UnusableRecordError:
        return False
    chats = [chat for chat, _ in conversations if chat.tools]
    for formatted in formatters.format(chats, with_texts=False):
        if isinstance(formatted, UnusableRecordError):
            continue
        if any(dropped.kind == TOOL_SCHEMAS for dropped in formatted.dropped):
            return True
    return False


def _is_new_form(message: Any) -> bool:
    """Whether a message has a form that was refused, or was not understood."""
    if not isinstance(message, Mapping):
        return isinstance(message, str | bytes)
    if any(message.get(flag) is not None for flag in _NEW_FLAGS):
        return True
    content = message.get("content", message.get("value"))
    if type(content) is not list:
        return is_transcript(content)
    parts = [part for part in content if isinstance(part, Mapping)]
    return any(key == "value" or key in FLAGS for part in parts for key in part)


def _todays_reading(record: Record, columns: ChatColumns) -> tuple[list[Any], list[bool]] | None:
    """A record's messages, and which are targets; or None if it is bad."""
    try:
        (conversation,) = columns.conversations(record, [])
    except UnusableRecordError:
        return None
    return conversation.chat.messages, conversation.is_target


def _released_reading(record: Record, columns: ChatColumns) -> tuple[list[Any], list[bool]] | None:
    """As `_todays_reading`, by the release's rule that each column has messages of its own."""
    *prompt_names, last_name = columns.names
    roles: list[str | None] = [SYSTEM if name == SYSTEM else USER for name in prompt_names]
    if columns.train_on is None:
        roles.append(USER)
    else:
        roles.append(ASSISTANT if prompt_names else None)

    whole = Part([], [])
    try:
        for name, role in zip([*prompt_names, last_name], roles):
            value = record.column(name)
            is_empty = value is None or (isinstance(value, str) and not value)
            if role != SYSTEM or not is_empty:
                whole = whole.followed_by(columns.reader.part(value, name, role))
    except UnusableRecordError:
        return None

    numbers = range(len(whole.messages))
    answers = whole.answers()
    choices = {"assistant": answers, "last": answers[-1:], "all": numbers, None: ()}
    wanted = set(choices[columns.train_on])
    is_target = [number in wanted and bool(whole.weights[number]) for number in numbers]
    is_bad = not whole.messages or (columns.train_on is not None and not any(is_target))
    return None if is_bad else (whole.messages, is_target)


def _lacks_a_question(record: Record, columns: Columns) -> bool:
    """Whether a pair shares only a system message, which was then taken for its prompt."""
    try:
        columns.conversations(record, [])
    except UnusableRecordError:
        messages = _given_messages(record, columns)
        dicts = [message for message in messages if type(message) is dict]
        return any(message.get("role", message.get("from")) == SYSTEM for message in dicts)
    return False


def _printed_as_json(record: Record, messages: list[Any]) -> list[Any]:
    """The values of a record that a template may print whole: tools, calls and tools' replies."""
    values = [record.get(TOOLS)]
    for message in messages:
        if isinstance(message, Mapping):
            values += [message.get("tool_calls"), message.get("function_call")]
            if message.get("role", TOOL) in (TOOL, "function"):  # ShareGPT's have no role
                values += [message.get("content"), message.get("value")]
    return values


def _was_misprinted(value: Any, is_struct: bool, lost_nulls: bool) -> bool:
    """Whether the release gave `value` a float for an integer, sorted its keys, or lost a null."""
    if isinstance(value, Mapping):
        if is_struct and list(value) != sorted(value):
            return True
        if lost_nulls and any(item is None for item in value.values()):
            return True
        value = list(value.values())
    if isinstance(value, list):
        return any(_was_misprinted(item, is_struct, lost_nulls) for item in value)
    return isinstance(value, IntegerAmongFloats)
