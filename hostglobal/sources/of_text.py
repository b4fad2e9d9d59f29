"""The public face of tokenizing and packing."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hostglobal import arguments
from hostglobal.errors import ConfigError, suggest
from hostglobal.examples.reader import Reader
from hostglobal.sources.adapters import as_finite_reader
from hostglobal.sources.source import Source
from hostglobal.text.chat.encoder import ChatEncoder, PreferenceEncoder
from hostglobal.text.chat.templates import Template, load_templates
from hostglobal.text.documents import Documents
from hostglobal.text.encoding import Encoder, TextEncoder
from hostglobal.text.packed import PackedReader
from hostglobal.text.planner import check_packing
from hostglobal.text.tokenized import TokenizedReader
from hostglobal.text.tokenizer import SentencePiece, Tokenizer, load_tokenizer

logger = logging.getLogger("hostglobal")


class Tokenized(Source):
    """What `tokenized`, `chats` and `preferences` give."""

    def __init__(self, encoder: Encoder, keep: Sequence[str]) -> None:
        self._all = TokenizedReader(encoder, keep)
        super().__init__(self._all.without_empty())

    @functools.cached_property
    def summary(self) -> dict[str, int]:
        """The counts of `documents`, `tokens` and `targets`, and of records that were `dropped`."""
        files = self._all.files
        return {
            "documents": len(self),
            "tokens": int(files.counts.sum()),
            "targets": sum(map(files.targets, range(len(files.counts)))),
            "dropped": len(self._all) - len(self),
        }


def tokenized(
    source: Any,
    *,
    tokenizer: Any,
    eos: str | int | None,
    bos: str | int | None = None,
    column: str | Sequence[str] = "text",
    train_on: str | Sequence[str] | None = None,
    joined: bool = False,
    bad: str = "error",
    keep: Sequence[str] = (),
) -> Tokenized:
    """Tokenizes a source of text, into a source of `{"tokens": int32[n]}`.

    It does all the work at once, and keeps the tokens in the cache. It needs the `text` extra. The
    result's `summary` counts its `documents`, `tokens` and `targets`, and the records that were
    `dropped`.

    Args:
      source: Its examples are dicts with text, or plain strings.
      tokenizer: A model on Hugging Face's hub, as `NAME` or `NAME@REVISION`; the path of a
        `tokenizer.json`, of its folder, or of a SentencePiece `.model`; or a
        `tokenizers.Tokenizer`.
      eos: The text or id of the token that ends each document, or None. Nothing else is added.
      bos: The same, for a token that starts each.
      column: The key of the text. Of a list, such as `["prompt", "answer"]`, each is tokenized
        alone, and the tokens are joined.
      train_on: The columns whose tokens, with the closing `eos`, are targets. It adds
        `"loss_mask"`, with a flag for each token.
      joined: Whether to join the columns' text first, and tokenize it as one. A token that spans a
        joint is a target if either side is.
      bad: What becomes of a text that is null or cannot be tokenized: `"error"` or `"drop"`.
      keep: Columns of `source` to pass on, such as an id. You may add one in the middle of a run.

    Raises:
      ConfigError: An argument is invalid, such as an `eos` that the tokenizer lacks.
      SourceError: The tokenizer cannot be loaded, or a text is bad.

    Example:
      >>> documents = hg.sources.tokenized(texts, tokenizer="openai-community/gpt2", eos=0)
    """
    kept = _kept(keep, ("tokens", "loss_mask"))
    columns, drops = _columns(column), _drops(bad)
    if not isinstance(joined, bool):
        raise ConfigError(f"joined must be True or False, but is {joined!r}.")
    targets = arguments.names("train_on", train_on)
    for name in targets or ():
        if name not in columns:
            raise ConfigError(
                f"train_on names {name!r}, but column does not. {suggest(name, columns)}"
            )
    texts, loaded = as_finite_reader(source, "the source of text"), load_tokenizer(tokenizer)
    ends = loaded.id_of("bos", bos), loaded.id_of("eos", eos)
    if len(columns) > 1 and not joined:
        _warn_of_joints(loaded)
    return Tokenized(
        TextEncoder(texts, loaded, columns, targets, *ends, joined=joined, drops=drops), kept
    )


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
) -> Tokenized:
    """A source of `{"tokens", "loss_mask"}`, one for each conversation of `source`.

    The tokens are those of `apply_chat_template` in `transformers`. The mask covers what the model
    must generate in each of the assistant's turns, through the token that ends the turn.

    Args:
      source: Its examples have messages in OpenAI's or ShareGPT's form, and perhaps `"tools"`.
      tokenizer: As for `tokenized`. A name on the hub or a folder also gives the template, and the
        names of the special tokens.
      template: A Jinja file, or its text, in place of the tokenizer's own.
      variables: More for the template to see, such as `{"enable_thinking": False}`.
      column: The key of the messages. Several, such as `["prompt", "completion"]`, are joined, and
        plain text is then the user's, or in the last column the assistant's.
      train_on: `"assistant"`, `"last"` or `"all"`. None gives prompts for generation, which end
        with the assistant's header and have no mask.
      special: What a special token's text in a message is: an `"error"`, ordinary `"text"`, or
        that `"token"`.
      bad: What becomes of a record that is malformed or has no target: `"error"` or `"drop"`.
      keep: Columns of `source` to pass on, such as an id.

    Raises:
      ConfigError: There is no template, or its turns cannot be told apart.
      SourceError: A record is bad, or the template runs or grows without end.

    Example:
      >>> records = hg.sources.jsonl("data/chats.jsonl")
      >>> chats = hg.sources.chats(records, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    kept, columns = _kept(keep, ("tokens", "loss_mask")), _columns(column)
    if train_on is not None:
        arguments.one_of("train_on", train_on, ("assistant", "last", "all"))
    options = _chat_options(special, bad)
    opened = _open_chats(source, tokenizer, template, variables)
    return Tokenized(ChatEncoder(*opened, columns, train_on=train_on, **options), kept)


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
) -> Tokenized:
    """A source of `{"chosen": {"tokens", "loss_mask"}, "rejected": {...}}`, one for each pair.

    Each side is the prompt and one answer, as `chats` would give it, and only the answer is a
    target. Nothing is cut, so filter by `len(chosen.tokens)` and `len(rejected.tokens)`.

    Args:
      source: Each of its columns has messages or plain text.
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

    Raises:
      ConfigError: There is no template, or its turns cannot be told apart.
      SourceError: A record is bad, or the template runs or grows without end.

    Example:
      >>> pairs = [{"prompt": "2 + 2?", "chosen": "4", "rejected": "5"}]
      >>> pairs = hg.sources.preferences(pairs, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    kept = _kept(keep, PreferenceEncoder.sides)
    columns = ["" if prompt is None else prompt, chosen, rejected]
    if not all(isinstance(each, str) for each in columns) or len(set(columns)) < 3:
        raise ConfigError(f"prompt, chosen and rejected must name three columns, not {columns}.")
    options = _chat_options(special, bad)
    opened = _open_chats(source, tokenizer, template, variables)
    return Tokenized(PreferenceEncoder(*opened, columns, train_on="assistant", **options), kept)


class Pack(Source):
    """A source of rows of one length, each filled with one or more documents.

    A row has `inputs`, `targets`, `segment_ids`, `positions` and `loss_mask`. It is a source like
    any other, and has the same views.

    Args:
      documents: A source whose `column` is a list of integers, or a list of such lists.
      seq_len: The length of a row.
      method: `"concat"` fills rows in order, and splits documents where rows end. `"fit"` keeps
        documents whole.
      too_long: For `"fit"`, what becomes of a document of more than `seq_len` + 1 tokens:
        `"error"`, `"split"`, `"truncate"` or `"drop"`.
      max_segments: For `"fit"`, the most documents in a row.
      pad_id: The token that fills the rest of a row.
      column: The key of the tokens.
      mask: The column that has a 1 for each token that is a target, and a 0 for the others. It is
        `"loss_mask"` if the documents have that. In a column named `"labels"`, all values but -100
        are targets.
      keep: Columns of the documents, or of their text, to pass on. In a row, each is a list with a
        value for each segment. Use it in the transform, or give it the partition `"host"`.

    Attributes:
      summary: The counts of `documents` and `rows`; the share of places that are filled, as `fill`;
        and how many documents were `split`, `truncated`, `dropped`, or `empty`, with fewer than two
        tokens.

    Raises:
      ConfigError: An argument is invalid.
      SourceError: A document is too long or is no list of tokens, or there is nothing to pack.

    Example:
      >>> rows = hg.Pack([[1, 2, 9], [3, 4, 9]], seq_len=5)
    """

    def __init__(
        self,
        documents: Any,
        *,
        seq_len: int,
        method: str = "concat",
        too_long: str = "error",
        max_segments: int | None = None,
        pad_id: int = 0,
        column: str = "tokens",
        mask: str | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        packing = check_packing(seq_len, method, too_long, max_segments, pad_id)
        if not isinstance(column, str) or not isinstance(mask, str | None):
            raise ConfigError(f"column and mask are names of columns, not {column!r} and {mask!r}.")
        kept = _kept(keep, ("inputs", "targets", "segment_ids", "positions", "loss_mask"))
        reader = as_finite_reader(documents, "the source of documents")
        super().__init__(rows := PackedReader(Documents(reader, column, mask), packing, kept))
        self.summary = rows.summary


def _open_chats(
    source: Any, tokenizer: Any, template: Any, variables: Any
) -> tuple[Reader, Tokenizer, dict[str, Template]]:
    texts, loaded = as_finite_reader(source, "the source of messages"), load_tokenizer(tokenizer)
    if isinstance(loaded, SentencePiece):
        raise ConfigError(
            "a SentencePiece model cannot read the special tokens that a chat template writes. "
            "Give the model's tokenizer.json, or its name on the hub."
        )
    return texts, loaded, load_templates(tokenizer, template, variables)


def _chat_options(special: str, bad: str) -> dict[str, Any]:
    arguments.one_of("special", special, ("error", "text", "token"))
    return {"special": special, "drops": _drops(bad)}


def _drops(bad: str) -> bool:
    arguments.one_of("bad", bad, ("error", "drop"))
    return bad == "drop"


def _columns(column: Any) -> list[str]:
    columns = [column] if isinstance(column, str) else column
    if not isinstance(columns, Sequence) or not columns or {*map(type, columns)} != {str}:
        raise ConfigError(f"column must be a name or a list of names, but is {column!r}.")
    return list(columns)


def _warn_of_joints(tokenizer: Tokenizer) -> None:
    for first in ("Answer:", "Answer: ", "Answer:\n"):
        try:
            *apart, whole = tokenizer.encode([first, "Paris", f"{first}Paris"])
        except Exception:  # a vocabulary with no token for what it lacks
            return
        if (found := tokenizer.decode(np.concatenate(apart))) != tokenizer.decode(whole):
            logger.warning(
                "This tokenizer changes the text where columns meet: %r and 'Paris' come out as "
                "%r. Pass joined=True, to tokenize them as one text.",
                *(first, found),
            )
            return


def _kept(keep: Any, taken: Sequence[str]) -> list[str]:
    names = (arguments.names("keep", keep) or []) if keep is not None and len(keep) else []
    for name in set(names) & set(taken):
        raise ConfigError(f"keep names {name!r}, which the result has already. Leave it out.")
    return names
