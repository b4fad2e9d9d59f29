"""The steps that tokenize conversations, and their public faces: `chats` and `preferences`.

As in of_text.py, each step only checks its arguments. The two differ just in the `Columns` by which
a record gives its conversations, and the work is in data/text/chat/.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError
from hostglobal.data.dataset import Dataset
from hostglobal.data.sources.of_text import (
    WAYS_PAST_BAD_TEXT,
    Bad,
    Special,
    check_keep,
    function_of,
    kept_columns,
    text_columns,
)
from hostglobal.data.step import Step
from hostglobal.data.text.chat.conversations import ChatColumns, Columns, PairColumns
from hostglobal.data.text.chat.dropped import DROPPED_TEXT
from hostglobal.data.text.chat.encoder import ConversationEncoder
from hostglobal.data.text.chat.image_encoder import ImageConversationEncoder
from hostglobal.data.text.chat.templates import load_templates
from hostglobal.data.text.images.slots import IMAGES, ImageSlots
from hostglobal.data.text.tokenized import DOCUMENT_COLUMNS, tokenized_by
from hostglobal.data.text.tokenizer import SentencePiece, load_tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chat(Step):
    """A source of `{"tokens", "loss_mask"}`, one for each conversation of `source`.

    The tokens are those of `apply_chat_template` in `transformers`. The mask covers what the model
    must generate in each of the assistant's turns, through the token that ends the turn.

    Args:
      source: Its examples have messages in OpenAI's or ShareGPT's form. The columns
        `"system"` or `"system_prompt"`, `"tools"` or `"functions"`, and `"chat_template_kwargs"`
        are used where a record has them.
      tokenizer: As for `tokenized`. A name on the hub or a folder also gives the template, and the
        names of the special tokens.
      template: A Jinja file, or its text, in place of the tokenizer's own.
      variables: More for the template to see, such as `{"enable_thinking": False}`. A
        record's own `"chat_template_kwargs"` win over these.
      column: The key of the messages. Several, such as `["prompt", "completion"]`, are joined. The
        last is then the answer, and the others are its prompt, whose plain texts make one turn.
        A prompt that the last column repeats is used once.
      train_on: `"assistant"`, `"last"` or `"all"`. None gives prompts for generation, which leave
        off the last answer, end with the assistant's header, and have no mask.
      special: What a special token's text in a message is: an `"error"`, ordinary `"text"`, or
        that `"token"`.
      bad: What becomes of a record that is malformed or has no target: `"error"` or `"drop"`.
      keep: Columns of `source` to pass on, such as an id.
      allow: `"dropped-text"` accepts a template that leaves out a tool's schema, call or
        reply, or reasoning. Such turns are then targets.
      images: How images become tokens, as an `hg.ImageSlots`. Each example then has `"images"` too,
        a list of their encoded bytes.

    Raises:
      ConfigError: There is no template, or its turns cannot be told apart.
      SourceError: A record is bad, or the template runs or grows without end.

    Example:
      >>> records = hg.sources.jsonl("data/chats.jsonl")
      >>> chats = hg.sources.chats(records, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    """

    tokenizer: arguments.Tokenizer
    template: arguments.Template = None
    variables: Mapping[str, Any] | None = None
    column: str | Sequence[str] = "messages"
    train_on: Literal["assistant", "last", "all"] | None = "assistant"
    special: Special = "error"
    bad: Bad = "error"
    keep: arguments.AnyColumns = ()
    allow: str | Sequence[str] | None = None
    images: ImageSlots | None = None

    name = "chat"
    is_method = False
    treats_files_alone = True

    def __post_init__(self) -> None:
        check_keep(self.keep, taken=DOCUMENT_COLUMNS)
        if self.train_on is not None:
            arguments.one_of("train_on", self.train_on, ("assistant", "last", "all"))
        text_columns(self.column)
        _check_shared_arguments(self)

    def ways_to_go_on(self, result: Dataset | None) -> dict[str, str]:
        return WAYS_PAST_BAD_TEXT

    def apply(self, dataset: Dataset) -> Dataset:
        return _tokenized(self, dataset, ChatColumns, text_columns(self.column), self.train_on)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preferences(Step):
    """A source of `{"chosen": {"tokens", "loss_mask"}, "rejected": {...}}`, one for each pair.

    Each side is the prompt and one answer, as `chats` would give it, and only the answer is a
    target. Nothing is cut, so filter by `len(chosen.tokens)` and `len(rejected.tokens)`.

    Args:
      source: Each of its columns has messages or plain text, or both sides are whole transcripts
        with `Human:` and `Assistant:`. It may have the other columns that `chats` uses.
      tokenizer: As for `chats`.
      template: The same.
      variables: The same.
      prompt: The key of the prompt. If that is None, or there is no `"prompt"`, the prompt is the
        messages that both sides begin with. A prompt that both sides repeat is used once.
      chosen: The key of the better answer.
      rejected: The key of the worse answer.
      special: As for `chats`.
      bad: The same.
      keep: The same.
      allow: The same.
      images: The same. Both sides have the same images, and the pair has one list of them.

    Raises:
      ConfigError: There is no template, or its turns cannot be told apart.
      SourceError: A record is bad, or the template runs or grows without end.

    Example:
      >>> pairs = [{"prompt": "2 + 2?", "chosen": "4", "rejected": "5"}]
      >>> pairs = hg.sources.preferences(pairs, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    """

    tokenizer: arguments.Tokenizer
    template: arguments.Template = None
    variables: Mapping[str, Any] | None = None
    prompt: str | None = "prompt"
    chosen: str = "chosen"
    rejected: str = "rejected"
    special: Special = "error"
    bad: Bad = "error"
    keep: arguments.AnyColumns = ()
    allow: str | Sequence[str] | None = None
    images: ImageSlots | None = None

    name = "preferences"
    is_method = False
    treats_files_alone = True

    def __post_init__(self) -> None:
        check_keep(self.keep, taken=PairColumns.sides)
        names = self._column_names()
        if not all(isinstance(name, str) for name in names) or len(set(names)) < 3:
            raise ConfigError(f"prompt, chosen and rejected must name three columns, not {names}.")
        _check_shared_arguments(self)

    def _column_names(self) -> list[str]:
        return ["" if self.prompt is None else self.prompt, self.chosen, self.rejected]

    def ways_to_go_on(self, result: Dataset | None) -> dict[str, str]:
        return WAYS_PAST_BAD_TEXT

    def apply(self, dataset: Dataset) -> Dataset:
        return _tokenized(self, dataset, PairColumns, self._column_names(), train_on="assistant")


chats = function_of(Chat, "chats", label="the source of messages")
preferences = function_of(Preferences, "preferences", label="the source of messages")


def _check_shared_arguments(step: Chat | Preferences) -> None:
    arguments.one_of("special", step.special, get_args(Special))
    arguments.one_of("bad", step.bad, get_args(Bad))
    arguments.allowed(step.allow, [DROPPED_TEXT])
    if step.images is None:
        return
    if not isinstance(step.images, ImageSlots):
        raise ConfigError(
            'images must say how images become tokens, as hg.ImageSlots(token="<image>", '
            f"expand=64) does, but is {step.images!r:.80}."
        )
    check_keep(step.keep, taken=[IMAGES])


def _tokenized(
    step: Chat | Preferences,
    texts: Dataset,
    columns_type: type[Columns],
    names: Sequence[str],
    train_on: str | None,
) -> Dataset:
    """Opens the tokenizer and the templates that a step names, and tokenizes by them."""
    tokenizer = load_tokenizer(step.tokenizer)
    if isinstance(tokenizer, SentencePiece):
        raise ConfigError(
            "a SentencePiece model cannot read the special tokens that a chat template writes. "
            "Give the model's tokenizer.json, or its name on the hub."
        )
    templates = load_templates(step.tokenizer, step.template, step.variables)
    takes_images = step.images is not None
    columns = columns_type(names, train_on, templates["default"].source, takes_images=takes_images)
    options: dict[str, Any] = {
        "special": step.special,
        "drops": step.bad == "drop",
        "allows_dropped": DROPPED_TEXT in arguments.allowed(step.allow, [DROPPED_TEXT]),
        "keep": kept_columns(step.keep),
    }
    if step.images is None:
        encoder = ConversationEncoder(tokenizer, templates, columns, **options)
    else:
        encoder = ImageConversationEncoder(step.images, tokenizer, templates, columns, **options)
    return tokenized_by(texts, encoder, options["keep"])
