"""From a record's columns to its conversations, and to which of their messages are targets.

`ChatColumns` makes one conversation of a record, and `PairColumns` makes two. Both then add what
the record has beside its messages: a system message, tools, and variables for the template.
"""

import abc
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from hostglobal.data.text.chat.messages import (
    ASSISTANT,
    SYSTEM_ROLES,
    TOOL,
    USER,
    Chat,
    MessageReader,
    Part,
    PlainText,
    awaits_answer,
    is_plain_text,
    is_transcript,
    messages_of_transcript,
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
from hostglobal.data.text.chat.repeats import joined_once, unify_copies
from hostglobal.data.text.chat.schemas import schemas_in, with_functions
from hostglobal.data.text.findings import RECORD, UnusableRecordError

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
    """What a template is given, and which of it the model is to learn."""

    chat: Chat
    is_target: list[bool]  # for each message


class Columns(abc.ABC):
    """The columns that hold a record's messages, and how they make conversations.

    Attributes:
      names: The columns, as the user named them.
      train_on: As `chats` takes it.
      reader: Checks the messages of one column.
    """

    sides: tuple[str, ...] = ()  # if a record makes several conversations, their names

    def __init__(
        self,
        names: Sequence[str],
        train_on: str | None,
        template: str,
        *,
        takes_images: bool = False,
    ) -> None:
        self.names = names
        self.train_on = train_on
        self._takes_images = takes_images
        self.reader = MessageReader(template, takes_images=takes_images)

    @abc.abstractmethod
    def conversations(self, record: Record, notes: list[str]) -> list[Conversation]:
        """A record's conversations. It adds to `notes` what deserves a warning."""

    def value_of(self, record: Record, name: str, *, is_optional: bool = False) -> Any:
        """The value of a column that may have plain text or messages."""
        return self._marked_if_plain(record, name, record.column(name, is_optional=is_optional))

    def _marked_if_plain(self, record: Record, name: str, value: Any) -> Any:
        """`value`, but as `PlainText` if it only looks like the JSON of messages."""
        if not isinstance(value, str | bytes) or is_plain_text(value):
            return value
        if self._holds_messages(record, name):
            return value
        return PlainText(plain(value))

    def _holds_messages(self, record: Record, name: str) -> bool:
        """Whether a column's JSON text is messages. See records.py for the idea."""
        meaning = _meaning_of(name)
        if meaning in _MESSAGES_NAMES:
            return True
        if meaning in _ALPACA_NAMES:
            instructions = [other for other in self.names if _meaning_of(other) == _INSTRUCTION]
            if any(is_plain_text(record.column(other)) for other in instructions):
                return False

        # The name says nothing, so the rest of the file must.
        counts = record.text_counts(name)
        if counts.plain_texts >= counts.conversations:
            return False
        if counts.plain_texts:
            raise UnusableRecordError.of_column(
                name,
                "could be messages as JSON, or plain text: its file has "
                f"{counts.conversations:,} like the one and {counts.plain_texts:,} like the other. "
                "Use map to make each value of that column a list of messages.",
            )
        return True

    def _system_beside(self, record: Record, part: Part) -> Part:
        """What the record's `system` column, under any of its names, puts before these messages."""
        added = Part([], [])
        for name in SYSTEM_NAMES:
            value = record.get(name)
            if value is None or name in self.names:
                continue
            system = self._system(self._marked_if_plain(record, name, value), name)
            opening = added.messages or part.messages
            if not opening or opening[0]["role"] not in SYSTEM_ROLES:
                added = added.followed_by(system)
                continue

            # Many datasets have the same text in both places.
            opening_text = text_of(opening[0])
            if not all(text_of(message).strip() in opening_text for message in system.messages):
                raise UnusableRecordError.of_record(
                    f"has a {name!r} column, and starts with another system message. Use map to "
                    "keep one of them, or to join them."
                )
        return added

    def _system(self, value: Any, name: str) -> Part:
        """The messages of a column for the system, which are none if it is null or empty."""
        if value is None or (isinstance(value, str) and not value):
            return Part([], [])
        return self.reader.part(value, name, SYSTEM)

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
        """A record's own variables for the template, from an object or from its JSON."""
        if value is None:
            return {}
        given = plain(value)
        if type(given) is str:
            try:
                given = json.loads(given or "{}")
            except ValueError:
                given = None
        if type(given) is not dict:
            raise UnusableRecordError.of_column(VARIABLES, f"is {value!r:.60}, not a JSON object")

        variables = {name: setting for name, setting in given.items() if setting is not None}
        for name in _NOT_VARIABLES:
            setting = variables.pop(name, None)
            is_done_anyway = name == "add_generation_prompt" and self.train_on is None
            if setting and not is_done_anyway:
                raise UnusableRecordError.of_column(
                    VARIABLES,
                    f"sets {name!r}, which is no variable of a template. Use map to take it out.",
                )
        return variables


class ChatColumns(Columns):
    """A record is one conversation. Of several columns, all but the last are its prompt."""

    def conversations(self, record: Record, notes: list[str]) -> list[Conversation]:
        part = self._for_generation(record) if self.train_on is None else self._for_training(record)
        if not part.messages:
            raise UnusableRecordError.of_record("has no messages")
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
        """The whole conversation."""
        *prompt_names, last_name = self.names
        if not prompt_names:
            return self.reader.part(record.column(last_name), last_name, None)

        completion = self.reader.part(self.value_of(record, last_name), last_name, ASSISTANT)
        starts_with_answer = 0 in completion.answers()
        prompt = self._prompt(record, prompt_names, needs_question=starts_with_answer)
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
            raise UnusableRecordError.of_record("has no prompt, but only the assistant's answer")
        return part

    def _ends_with_answer_text(self, record: Record) -> bool:
        """Whether the last column has an answer as plain text, rather than more of the prompt."""
        *prompt_names, last_name = self.names
        if not prompt_names or _meaning_of(last_name) in (*_QUESTION_NAMES, *_INPUT_NAMES):
            return False
        value = self.value_of(record, last_name, is_optional=True)
        if _meaning_of(last_name) in _ANSWER_NAMES:
            return value is None or is_plain_text(value)

        # Under any other name, text after a question could be either.
        if is_plain_text(value):
            before = self._prompt(record, prompt_names, needs_question=False)
            if before.last_role() == USER:
                raise UnusableRecordError.of_part(
                    f"with train_on=None, {last_name!r}",
                    "could be the answer, or more of the prompt. Leave an answer out of column=, "
                    "or use map to join a prompt.",
                )
        return False

    def _prompt(self, record: Record, names: Sequence[str], *, needs_question: bool) -> Part:
        """The messages of these columns. Plain texts that follow each other are one user's turn."""
        prompt = Part([], [])
        texts: list[str] = []  # which wait to become one turn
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
                part = self.reader.part(value, name, USER)
                # Answers in a prompt are examples to follow, and no targets. A history's are.
                if self.train_on != "all" and meaning != _HISTORY:
                    part = Part(part.messages, [0] * len(part.messages))
            prompt = self._joined(_with_question(prompt, texts), part, name)
            texts = []
        prompt = _with_question(prompt, texts)

        # A null is passed over only where another column has the question.
        if null_names and needs_question and prompt.last_role() not in (USER, TOOL):
            raise UnusableRecordError.of_column(null_names[-1], "is null, not a list of messages")
        return prompt

    def _history(self, value: Any, name: str) -> Part:
        """Earlier turns, from pairs of a question and its answer."""
        pairs = plain(value)
        if type(pairs) is str:
            try:
                pairs = json.loads(pairs or "[]")
            except ValueError as error:
                raise UnusableRecordError.of_column(name, f"is no JSON ({error})") from None

        messages = []
        for pair in pairs:
            if type(pair) is not list or len(pair) != 2:
                raise UnusableRecordError.of_column(
                    name, f"has {pair!r:.60}, not a question and its answer"
                )
            messages.append({"role": USER, "content": pair[0]})
            messages.append({"role": ASSISTANT, "content": pair[1]})
        return self.reader.part(messages, name, None)


class PairColumns(Columns):
    """A record is two conversations, which have one prompt and differ in their answers.

    Its `names` are of the prompt's column, or "" for none; the chosen answer's; and the other's.
    """

    sides = ("chosen", "rejected")

    def conversations(self, record: Record, notes: list[str]) -> list[Conversation]:
        prompt, chosen, rejected = self._parts(record)
        prompt, prompt_length = self._unshared_prompt(record, prompt, chosen, rejected)
        if chosen.messages == rejected.messages:
            notes.append(f"The two answers of {RECORD} are the same, so they teach nothing.")

        # Only the answers after the prompt are targets.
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
            prompt = self._marked_if_plain(record, prompt_name, record.get(prompt_name))
        elif prompt_name:
            prompt = self.value_of(record, prompt_name)
        has_prompt = prompt is not None or prompt_name not in ("", "prompt")

        # One side alone could be an answer that quotes a transcript.
        are_transcripts = is_transcript(chosen) and is_transcript(rejected)
        if are_transcripts:
            chosen = messages_of_transcript(chosen)
            rejected = messages_of_transcript(rejected)
        if prompt is not None and awaits_answer(prompt):
            prompt = messages_of_transcript(prompt)[:-1]
            # The space after "Assistant:" belongs to the transcript's form.
            chosen = _stripped(chosen)
            rejected = _stripped(rejected)

        prompt_part = self.reader.part(prompt, prompt_name, USER) if has_prompt else Part([], [])
        return (
            prompt_part,
            self.reader.part(chosen, chosen_name, ASSISTANT),
            self.reader.part(rejected, rejected_name, ASSISTANT),
        )

    def _unshared_prompt(
        self, record: Record, prompt: Part, chosen: Part, rejected: Part
    ) -> tuple[Part, int]:
        """What must go before each side, and how many messages then come before the answers."""
        # A side's last message is its answer, even if both have the same.
        shared_count = 0
        for one, other in zip(chosen.messages[:-1], rejected.messages[:-1]):
            if one != other:
                break
            shared_count += 1
        if self._takes_images:
            unify_copies(prompt, [chosen, rejected], shared_count)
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
                raise UnusableRecordError.of_column(
                    name,
                    "starts with neither its prompt nor an answer. To use only the messages of "
                    "both sides, pass prompt=None.",
                )
        return prompt, len(prompt.messages)

    def _no_prompt(self, record: Record) -> UnusableRecordError:
        """The error for a pair with no question, which guesses the column that has it."""
        _, chosen_name, rejected_name = self.names
        used = (*self.names, *IMPLIED_COLUMNS)
        others = [name for name in record.column_names() if name not in used]
        likely = [name for name in others if name in (*_QUESTION_NAMES, *_INPUT_NAMES)]
        advice = "Name the prompt's column with prompt="
        if likely:
            advice += f', as in prompt="{likely[0]}"'
        return UnusableRecordError.of_record(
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
    if not lines:
        # Blank text still makes a turn, where the answer would otherwise follow no question.
        if not texts or prompt.last_role() == USER:
            return prompt
        lines = texts[:1]
    question = {"role": USER, "content": "\n".join(lines)}
    return prompt.followed_by(Part([question], [1]))


def _with_targets(chat: Chat, weights: list[int], wanted: Sequence[int]) -> Conversation:
    """A conversation whose targets are the `wanted` messages, but for those of weight 0."""
    is_target = [False] * len(weights)
    for number in wanted:
        is_target[number] = bool(weights[number])
    if not wanted:
        raise UnusableRecordError.of_record(
            "has no target, since it has no answer of the assistant's"
        )
    if not any(is_target):
        raise UnusableRecordError.of_record(
            "has no target, since its answers are in the prompt, or are marked as having no loss"
        )
    return Conversation(chat, is_target)
