"""The public face of conversations and of preference pairs."""

from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError
from hostglobal.data.sources.adapters import as_finite_reader
from hostglobal.data.sources.of_text import Tokenized, drops_bad_records, kept_columns, text_columns
from hostglobal.data.text.chat.conversations import ChatColumns, Columns, PairColumns
from hostglobal.data.text.chat.dropped import DROPPED_TEXT
from hostglobal.data.text.chat.encoder import ConversationEncoder
from hostglobal.data.text.chat.structs import json_paths_of
from hostglobal.data.text.chat.templates import load_templates
from hostglobal.data.text.tokenizer import SentencePiece, load_tokenizer


def chats(
    source: Any,
    *,
    tokenizer: Any,
    template: Any = None,
    variables: Mapping[str, Any] | None = None,
    column: str | Sequence[str] = "messages",
    train_on: str | None = "assistant",
    special: str = "error",
    bad: str = "error",
    keep: Sequence[str] = (),
    allow: str | Sequence[str] | None = None,
) -> Tokenized:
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

    Raises:
      ConfigError: There is no template, or its turns cannot be told apart.
      SourceError: A record is bad, or the template runs or grows without end.

    Example:
      >>> records = hg.sources.jsonl("data/chats.jsonl")
      >>> chats = hg.sources.chats(records, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    kept = kept_columns(keep, ("tokens", "loss_mask"))
    if train_on is not None:
        arguments.one_of("train_on", train_on, ("assistant", "last", "all"))
    encoder = _encoder(
        source,
        ChatColumns,
        text_columns(column),
        train_on=train_on,
        tokenizer=tokenizer,
        template=template,
        variables=variables,
        special=special,
        bad=bad,
        allow=allow,
    )
    return Tokenized(encoder, kept)


def preferences(
    source: Any,
    *,
    tokenizer: Any,
    template: Any = None,
    variables: Mapping[str, Any] | None = None,
    prompt: str | None = "prompt",
    chosen: str = "chosen",
    rejected: str = "rejected",
    special: str = "error",
    bad: str = "error",
    keep: Sequence[str] = (),
    allow: str | Sequence[str] | None = None,
) -> Tokenized:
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

    Raises:
      ConfigError: There is no template, or its turns cannot be told apart.
      SourceError: A record is bad, or the template runs or grows without end.

    Example:
      >>> pairs = [{"prompt": "2 + 2?", "chosen": "4", "rejected": "5"}]
      >>> pairs = hg.sources.preferences(pairs, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    kept = kept_columns(keep, PairColumns.sides)
    names = ["" if prompt is None else prompt, chosen, rejected]
    if not all(isinstance(each, str) for each in names) or len(set(names)) < 3:
        raise ConfigError(f"prompt, chosen and rejected must name three columns, not {names}.")
    encoder = _encoder(
        source,
        PairColumns,
        names,
        train_on="assistant",
        tokenizer=tokenizer,
        template=template,
        variables=variables,
        special=special,
        bad=bad,
        allow=allow,
    )
    return Tokenized(encoder, kept)


def _encoder(
    source: Any,
    columns_class: type[Columns],
    names: Sequence[str],
    *,
    train_on: str | None,
    tokenizer: Any,
    template: Any,
    variables: Any,
    special: str,
    bad: str,
    allow: Any,
) -> ConversationEncoder:
    """Checks the arguments that `chats` and `preferences` share, and opens what they name."""
    arguments.one_of("special", special, ("error", "text", "token"))
    drops = drops_bad_records(bad)
    allowed = arguments.allowed(allow, [DROPPED_TEXT])

    texts = as_finite_reader(source, "the source of messages")
    loaded = load_tokenizer(tokenizer)
    if isinstance(loaded, SentencePiece):
        raise ConfigError(
            "a SentencePiece model cannot read the special tokens that a chat template writes. "
            "Give the model's tokenizer.json, or its name on the hub."
        )
    templates = load_templates(tokenizer, template, variables)
    return ConversationEncoder(
        texts,
        loaded,
        templates,
        columns_class(names, train_on, templates["default"].source),
        special=special,
        drops=drops,
        allows_dropped=DROPPED_TEXT in allowed,
        json_paths=json_paths_of(source),
    )
