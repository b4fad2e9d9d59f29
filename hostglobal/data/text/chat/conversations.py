"""From a record's columns to its conversations, and to which of their messages are targets.

`ChatColumns` makes one conversation of a record, and `PairColumns` makes two. Both then add what
the record has beside its messages: a system message, tools, and variables for the template.
"""

import abc
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from hostglobal.data.text.chat import transcripts
from hostglobal.data.text.chat.messages import (
    ASSISTANT,
    TOOL,
    USER,
    Chat,
    MessageReader,
    Part,
    PlainText,
    is_plain_text,
    plain,
    text_of,
)
from hostglobal.data.text.chat.records import (
    FUNCTIONS,
    IMPLIED_COLUMNS,
    SYSTEM,
    SYSTEM_NAMES,
    TOOLS,
    VARIABLES,
    Record,
)
from hostglobal.data.text.chat.repeats import SYSTEM_ROLES, joined_once
from hostglobal.data.text.chat.schemas import schemas_in, with_functions
from hostglobal.data.text.findings import RECORD, BadTextError

# What the usual names of columns say about their plain text.
_QUESTION_NAMES = ("instruction", "prompt", "question", "query")  # which cannot be null
_INPUT_NAMES = ("input", "context")
_ANSWER_NAMES = ("completion", "output", "response", "answer", "solution", "target", "chosen")
_HISTORY = "history"
_MESSAGES_NAMES = ("messages", "conversation", "conversations", _HISTORY)  # never plain JSON
_INSTRUCTION = "instruction"
_ALPACA_NAMES = ("input", "output")  # always plain beside a plain instruction

# Arguments of `apply_chat_template` that would change which text is rendered.
_NOT_VARIABLES = ("messages", "chat_template", "add_generation_prompt", "continue_final_message")


class Conversation(NamedTuple):
    chat: Chat
    is_target: list[bool]  # for each message


class Columns(abc.ABC):
    """The columns that hold a record's messages, and how they make conversations.

    Attributes:
      names: The columns, as the user named them.
      train_on: As `chats` takes it.
    """

    sides: tuple[str, ...] = ()  # if a record makes several conversations, their names

    def __init__(self, names: Sequence[str], train_on: str | None, template: str) -> None:
        self.names = names
        self.train_on = train_on
        self.dataset = MessageReader(template)

    @abc.abstractmethod
    def conversations(self, record: Record, notes: list[str]) -> list[Conversation]:
        """A record's conversations. It adds to `notes` what deserves a warning."""

    def value_of(self, record: Record, name: str, *, is_optional: bool = False) -> Any:
        """The value of a column that may have plain text or messages."""
        return self._settled(record, name, record.column(name, is_optional=is_optional))

    def _settled(self, record: Record, name: str, value: Any) -> Any:
        """`value`, but as `PlainText` if it only looks like the JSON of messages."""
        if not isinstance(value, str | bytes) or is_plain_text(value):
            return value
        if self._holds_messages(record, name):
            return value
        return PlainText(plain(value))

    def _holds_messages(self, record: Record, name: str) -> bool:
        """Whether a column's JSON text is messages. See `json_text` for the idea."""
        meaning = _meaning_of(name)
        if meaning in _MESSAGES_NAMES:
            return True
        if meaning in _ALPACA_NAMES:
            instructions = [each for each in self.names if _meaning_of(each) == _INSTRUCTION]
            if any(is_plain_text(record.column(each)) for each in instructions):
                return False

        counts = record.text_counts(name)
        if counts.plain_texts >= counts.conversations:
            return False
        if counts.plain_texts:
            raise BadTextError(
                f"{name!r} of {RECORD} could be messages as JSON, or plain text: its file has "
                f"{counts.conversations:,} like the one and {counts.plain_texts:,} like the other. "
                "Use map to make each value of that column a list of messages."
            )
        return True

    def _system_beside(self, record: Record, part: Part) -> Part:
        """What the record's `system` column, under any of its names, puts before these messages."""
        added = Part([], [])
        for name in SYSTEM_NAMES:
            value = record.get(name)
            if value is None or name in self.names:
                continue
            system = self._system(self._settled(record, name, value), name)
            opening = added.messages or part.messages
            if not opening or opening[0]["role"] not in SYSTEM_ROLES:
                added = added.followed_by(system)
                continue

            # Many datasets have the same text in both places.
            opening_text = text_of(opening[0])
            if not all(text_of(message).strip() in opening_text for message in system.messages):
                raise BadTextError.of_record(
                    f"has a {name!r} column, and starts with another system message. Use map to "
                    "keep one of them, or to join them."
                )
        return added

    def _system(self, value: Any, name: str) -> Part:
        if value is None or (isinstance(value, str) and not value):
            return Part([], [])
        return self.dataset.part(value, name, SYSTEM)

    def _chat(self, record: Record, part: Part) -> Chat:
        """These messages, with the record's tools and variables."""
        variables = self._variables(record.get(VARIABLES))
        # `apply_chat_template` takes the tools among its other arguments.
        tools = schemas_in(variables.pop(TOOLS, None) or record.get(TOOLS), TOOLS)
        functions = record.get(FUNCTIONS)
        if functions is not None and FUNCTIONS not in self.names:
            tools = with_functions(tools, schemas_in(functions, FUNCTIONS))
        return Chat(part.messages, tools or None, variables or None)

    def _variables(self, value: Any) -> dict[str, Any]:
        if value is None:
            return {}
        given = plain(value)
        if type(given) is str:
            try:
                given = json.loads(given or "{}")
            except ValueError:
                given = None
        if type(given) is not dict:
            raise BadTextError(f"{VARIABLES!r} of {RECORD} is {value!r:.60}, not a JSON object")

        variables = {name: each for name, each in given.items() if each is not None}
        for name in _NOT_VARIABLES:
            setting = variables.pop(name, None)
            is_done_anyway = name == "add_generation_prompt" and self.train_on is None
            if setting and not is_done_anyway:
                raise BadTextError(
                    f"{VARIABLES!r} of {RECORD} sets {name!r}, which is no variable of a template. "
                    "Use map to take it out."
                )
        return variables


class ChatColumns(Columns):
    """A record is one conversation. Of several columns, all but the last are its prompt."""

    def conversations(self, record: Record, notes: list[str]) -> list[Conversation]:
        part = self._for_generation(record) if self.train_on is None else self._for_training(record)
        if not part.messages:
            raise BadTextError.of_record("has no messages")
        part = self._system_beside(record, part).followed_by(part)
        chat = self._chat(record, part)

        if self.train_on is None:
            return [Conversation(chat, [False] * len(part.messages))]
        if self.train_on == "all":
            return [_with_targets(chat, part.weights, range(len(part.messages)))]
        answers = part.answers()
        wanted = answers[-1:] if self.train_on == "last" else answers
        return [_with_targets(chat, part.weights, wanted)]

    def _for_training(self, record: Record) -> Part:
        *prompt_names, last_name = self.names
        if not prompt_names:
            return self.dataset.part(record.column(last_name), last_name, None)

        completion = self.dataset.part(self.value_of(record, last_name), last_name, ASSISTANT)
        has_own_question = completion.answers()[:1] != [0]
        prompt = self._prompt(record, prompt_names, needs_question=not has_own_question)
        return self._joined(prompt, completion, last_name)

    def _joined(self, prompt: Part, later: Part, name: str) -> Part:
        """`prompt`, and then the messages of the column `name`, which may repeat it."""
        if not prompt.messages:
            return later
        previous_name = self.names[self.names.index(name) - 1]
        is_question = _meaning_of(previous_name) in _QUESTION_NAMES
        return joined_once(prompt, later, name, is_question=is_question)

    def _for_generation(self, record: Record) -> Part:
        """The conversation up to its last answer, which the model is to give."""
        names = self.names[:-1] if self._ends_with_answer_text(record) else self.names
        part = self._prompt(record, names, needs_question=True)
        had_messages = bool(part.messages)
        while part.last_role() == ASSISTANT:
            part = part.without_last(1)
        if had_messages and not part.messages:
            raise BadTextError.of_record("has no prompt, but only the assistant's answer")
        return part

    def _ends_with_answer_text(self, record: Record) -> bool:
        """Whether the last column has an answer as plain text, rather than more of the prompt."""
        *prompt_names, last_name = self.names
        if not prompt_names or _meaning_of(last_name) in (*_QUESTION_NAMES, *_INPUT_NAMES):
            return False
        value = self.value_of(record, last_name, is_optional=True)
        if _meaning_of(last_name) in _ANSWER_NAMES:
            return value is None or is_plain_text(value)

        if is_plain_text(value):
            before = self._prompt(record, prompt_names, needs_question=False)
            if before.last_role() == USER:
                raise BadTextError(
                    f"with train_on=None, {last_name!r} of {RECORD} could be the answer, or more "
                    "of the prompt. Leave an answer out of column=, or use map to join a prompt."
                )
        return False

    def _prompt(self, record: Record, names: Sequence[str], *, needs_question: bool) -> Part:
        """The messages of these columns. Plain texts that follow each other are one user's turn."""
        prompt = Part([], [])
        texts: list[str] = []
        null_names = []
        for name in names:
            meaning = _meaning_of(name)
            is_optional = meaning not in _QUESTION_NAMES
            value = self.value_of(record, name, is_optional=is_optional)
            if meaning in SYSTEM_NAMES:
                part = self._system(value, name)
            elif value is None and is_optional:
                null_names.append(name)
                continue
            elif _is_history(value, meaning):
                part = self._history(value, name)
            elif is_plain_text(value):
                texts.append(plain(value))
                continue
            else:
                part = self.dataset.part(value, name, USER)
                if self.train_on != "all" and meaning != _HISTORY:
                    part = Part(part.messages, [0] * len(part.messages))
            prompt = self._joined(_with_question(prompt, texts), part, name)
            texts = []
        prompt = _with_question(prompt, texts)

        # A null is passed over only where another column has the question.
        if null_names and needs_question and prompt.last_role() not in (USER, TOOL):
            raise BadTextError(f"{null_names[-1]!r} of {RECORD} is null, not a list of messages")
        return prompt

    def _history(self, value: Any, name: str) -> Part:
        """Earlier turns, from pairs of a question and its answer."""
        pairs = plain(value)
        if type(pairs) is str:
            try:
                pairs = json.loads(pairs or "[]")
            except ValueError as error:
                raise BadTextError(f"{name!r} of {RECORD} is no JSON ({error})") from None

        messages = []
        for pair in pairs:
            if type(pair) is not list or len(pair) != 2:
                raise BadTextError(
                    f"{name!r} of {RECORD} has {pair!r:.60}, not a question and its answer"
                )
            messages.append({"role": USER, "content": pair[0]})
            messages.append({"role": ASSISTANT, "content": pair[1]})
        return self.dataset.part(messages, name, None)


class PairColumns(Columns):
    """Its columns are the prompt's, or "" for none; the chosen answer's; and the rejected one's."""

    sides = ("chosen", "rejected")

    def conversations(self, record: Record, notes: list[str]) -> list[Conversation]:
        prompt, chosen, rejected = self._parts(record)
        prompt, prompt_length = self._unshared_prompt(record, prompt, chosen, rejected)
        if chosen.messages == rejected.messages:
            notes.append(f"The two answers of {RECORD} are the same, so they teach nothing.")

        conversations = []
        for side in (chosen, rejected):
            part = prompt.followed_by(side)
            system = self._system_beside(record, part)
            part = system.followed_by(part)
            answer_start = len(system.messages) + prompt_length
            answers = [number for number in part.answers() if number >= answer_start]
            conversations.append(_with_targets(self._chat(record, part), part.weights, answers))
        return conversations

    def _parts(self, record: Record) -> tuple[Part, Part, Part]:
        """The messages of the prompt's column, which may be none, and of each side."""
        prompt_name, chosen_name, rejected_name = self.names
        chosen = self.value_of(record, chosen_name)
        rejected = self.value_of(record, rejected_name)
        prompt = None
        if prompt_name == "prompt":  # the default, which records need not have
            prompt = self._settled(record, prompt_name, record.get(prompt_name))
        elif prompt_name:
            prompt = self.value_of(record, prompt_name)
        has_prompt = prompt is not None or prompt_name not in ("", "prompt")

        # One side alone could be an answer that quotes a transcript.
        are_transcripts = transcripts.is_transcript(chosen) and transcripts.is_transcript(rejected)
        if are_transcripts:
            chosen = transcripts.messages_of(chosen)
            rejected = transcripts.messages_of(rejected)
        if prompt is not None and transcripts.awaits_answer(prompt):
            prompt = transcripts.messages_of(prompt)[:-1]
            # The space after "Assistant:" belongs to the transcript's form.
            chosen = _stripped(chosen)
            rejected = _stripped(rejected)

        return (
            self.dataset.part(prompt, prompt_name, USER) if has_prompt else Part([], []),
            self.dataset.part(chosen, chosen_name, ASSISTANT),
            self.dataset.part(rejected, rejected_name, ASSISTANT),
        )

    def _unshared_prompt(
        self, record: Record, prompt: Part, chosen: Part, rejected: Part
    ) -> tuple[Part, int]:
        """What must go before each side, and how many messages then come before the answers."""
        shared_count = 0
        for one, other in zip(chosen.messages[:-1], rejected.messages[:-1]):
            if one != other:
                break
            shared_count += 1
        shared = chosen.messages[:shared_count]

        if not prompt.messages:
            if all(message["role"] == SYSTEM for message in shared):
                raise self._no_prompt(record)
            return prompt, shared_count

        # Some datasets have the prompt in a column, and again at the start of both sides.
        if prompt.messages[-1] in shared:
            prompt = prompt.without_last(shared_count)
            return prompt, len(prompt.messages) + shared_count

        for side, name in zip((chosen, rejected), self.names[1:]):
            if side.messages and side.messages[0]["role"] != ASSISTANT:
                raise BadTextError(
                    f"{name!r} of {RECORD} starts with neither its prompt nor an answer. To use "
                    "only the messages of both sides, pass prompt=None."
                )
        return prompt, len(prompt.messages)

    def _no_prompt(self, record: Record) -> BadTextError:
        _, chosen_name, rejected_name = self.names
        used = (*self.names, *IMPLIED_COLUMNS)
        others = [name for name in record.column_names() if name not in used]
        likely = [name for name in others if name in (*_QUESTION_NAMES, *_INPUT_NAMES)]
        advice = "Name the prompt's column with prompt="
        if likely:
            advice += f', as in prompt="{likely[0]}"'
        return BadTextError.of_record(
            f"has no prompt: {chosen_name!r} and {rejected_name!r} start with no question in "
            f"common. {advice}."
        )


def _meaning_of(name: str) -> str:
    """The part of a column's name that says what it holds."""
    return name.rpartition(".")[2].lower()


def _stripped(value: Any) -> Any:
    """Text without the spaces at its ends, and still plain if it was. Any other value stays."""
    if type(value) is PlainText:
        return PlainText(value.strip())
    return value.strip() if isinstance(value, str) else value


def _is_history(value: Any, meaning: str) -> bool:
    """Whether `value` is pairs of a question and an answer. Under that name, it may be JSON."""
    if isinstance(value, str):
        start = "".join(value[:200].split())
        return meaning == _HISTORY and (not start or start.startswith(("[[", "[]")))
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and isinstance(value[0], list | tuple)


def _with_question(prompt: Part, texts: list[str]) -> Part:
    """`prompt`, and then one turn of the user's that has these texts, each on its own line."""
    lines = [text for text in texts if text.strip()]
    if not lines and (not texts or prompt.last_role() == USER):
        return prompt
    question = {"role": USER, "content": "\n".join(lines or texts[:1])}
    return prompt.followed_by(Part([question], [1]))


def _with_targets(chat: Chat, weights: list[int], wanted: Sequence[int]) -> Conversation:
    """The targets are the `wanted` messages, but for those of weight 0."""
    is_target = [False] * len(weights)
    for number in wanted:
        is_target[number] = bool(weights[number])
    if not wanted:
        raise BadTextError.of_record("has no target, since it has no answer of the assistant's")
    if not any(is_target):
        raise BadTextError.of_record(
            "has no target, since its answers are in the prompt, or are marked as having no loss"
        )
    return Conversation(chat, is_target)
