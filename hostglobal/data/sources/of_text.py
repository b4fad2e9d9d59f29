"""The steps that tokenize and pack, and their public faces: `tokenized` and `Pack`.

Each step is a dataclass whose fields and docstring are those that users see, in Python and in YAML.
It only checks its arguments, and hands the work to data/text/. The public function and class are
made from the steps, so that no argument is written twice.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, get_args

from hostglobal.base import arguments
from hostglobal.base.collector import collecting_seldom
from hostglobal.base.errors import ConfigError, suggest
from hostglobal.data.dataset import Dataset
from hostglobal.data.sources.adapters import as_finite_dataset
from hostglobal.data.sources.source import Source, described_by
from hostglobal.data.step import Step
from hostglobal.data.text import planner
from hostglobal.data.text.documents import Documents
from hostglobal.data.text.encoding import AS_TOKENIZER, TextEncoder
from hostglobal.data.text.packed import PackedDataset
from hostglobal.data.text.rows import ROW_COLUMNS
from hostglobal.data.text.tokenized import DOCUMENT_COLUMNS, tokenized_by
from hostglobal.data.text.tokenizer import load_tokenizer
from hostglobal.data.within_waves import apply_step

Arguments = ParamSpec("Arguments")
Special = Literal["error", "text", "token"]
Bad = Literal["error", "drop"]
WAYS_PAST_BAD_TEXT = {"special": "text", "bad": "drop"}


class StepFunction(Protocol[Arguments]):
    """For type checkers: a function of a source, and of a step's arguments."""

    def __call__(
        self, source: Any, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Source: ...


def function_of(
    step_type: Callable[Arguments, Step], name: str, label: str
) -> StepFunction[Arguments]:
    """The function of `hg.sources` that applies a step. `label` is what errors call its source."""

    @described_by(step_type, "source")
    def function(source: Any, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Source:
        step = step_type(*args, **kwargs)
        with collecting_seldom():
            return Source(apply_step(step, as_finite_dataset(source, label), stated=kwargs))

    function.__name__ = function.__qualname__ = name
    function.__module__ = "hostglobal.sources"  # where pickle looks for it
    return function


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokenize(Step):
    """Tokenizes a source of text, into a source of `{"tokens": int32[n]}`.

    It does all the work at once, and keeps the tokens in the cache. It needs the `text` extra. The
    result's `summary` counts its `documents`, `tokens` and `targets`, and the records that were
    `dropped`.

    Args:
      source: Its examples are dicts with text, or plain strings.
      tokenizer: A model on Hugging Face's hub, as `NAME` or `NAME@REVISION`; the path of a
        `tokenizer.json`, of its folder, or of a SentencePiece `.model`; or a
        `tokenizers.Tokenizer`.
      eos: The text or id of the token that ends each document, or None.
      bos: The same, for a token that starts each. By default, it is whatever the tokenizer itself
        puts before a text, such as Llama's `<s>`.
      column: The key of the text. Of a list, such as `["prompt", "answer"]`, each is tokenized
        alone, and the tokens are joined.
      train_on: The columns whose tokens, with the closing `eos`, are targets. It adds
        `"loss_mask"`, with a flag for each token.
      joined: Whether to join the columns' text first, and tokenize it as one. A token that spans a
        joint is a target if either side is. By default, it is on if the tokenizer would otherwise
        change the text at a joint, as T5's does by adding a space.
      special: What a special token's text in a document, such as `</s>`, is: an `"error"`, ordinary
        `"text"`, or that `"token"`.
      bad: What becomes of a text that is null, cannot be tokenized, or is an error by `special`:
        `"error"` or `"drop"`.
      keep: Columns of `source` to pass on, such as an id. You may add one in the middle of a run.

    Raises:
      ConfigError: An argument is invalid, such as an `eos` that the tokenizer lacks.
      SourceError: The tokenizer cannot be loaded, or a text is bad.

    Example:
      >>> gpt2 = "openai-community/gpt2"
      >>> documents = hg.sources.tokenized(texts, tokenizer=gpt2, eos="<|endoftext|>")
    """

    tokenizer: arguments.Tokenizer
    eos: arguments.Token
    bos: arguments.Token = AS_TOKENIZER
    column: str | Sequence[str] = "text"
    train_on: str | Sequence[str] | None = None
    joined: bool | None = None
    special: Special = "error"
    bad: Bad = "error"
    keep: arguments.AnyColumns = ()

    name = "tokenize"
    is_method = False
    treats_files_alone = True

    def __post_init__(self) -> None:
        check_keep(self.keep, taken=DOCUMENT_COLUMNS)
        columns = text_columns(self.column)
        arguments.one_of("bad", self.bad, get_args(Bad))
        arguments.one_of("special", self.special, get_args(Special))
        if not isinstance(self.joined, bool | None):
            raise ConfigError(f"joined must be True, False or None, but is {self.joined!r}.")
        for name in arguments.names("train_on", self.train_on) or ():
            if name not in columns:
                raise ConfigError(
                    f"train_on names {name!r}, but column does not. {suggest(name, columns)}"
                )

    def ways_to_go_on(self, result: Dataset | None) -> dict[str, str]:
        return WAYS_PAST_BAD_TEXT

    def apply(self, dataset: Dataset) -> Dataset:
        encoder = TextEncoder(
            load_tokenizer(self.tokenizer),
            text_columns(self.column),
            train_on=arguments.names("train_on", self.train_on),
            bos=self.bos,
            eos=self.eos,
            joined=self.joined,
            special=self.special,
            drops=self.bad == "drop",
        )
        return tokenized_by(dataset, encoder, kept_columns(self.keep))


tokenized = function_of(Tokenize, "tokenized", label="the source of text")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Packing(Step):
    """A source of rows of one length, each filled with one or more documents.

    A row has `inputs`, `targets`, `segment_ids`, `positions` and `loss_mask`. It is a source like
    any other, and has the same views.

    Args:
      documents: A source whose `column` is a list of integers, or a list of such lists.
      seq_len: The length of a row.
      method: `"concat"` fills rows in order, and splits documents where rows end. `"fit"` keeps
        documents whole. The default is `"fit"` for documents with a mask, and otherwise `"concat"`.
      too_long: For `"fit"`, what becomes of a document of more than `seq_len` + 1 tokens:
        `"error"`, `"split"`, `"truncate"` or `"drop"`.
      max_segments: For `"fit"`, the most documents in a row.
      pad_id: The token that fills the rest of a row.
      column: The key of the tokens.
      mask: The column that has a 1 for each token that is a target, and a 0 for the others; or that
        repeats the targets, and has -100 for the others. By default it is `"loss_mask"`, or else
        `"labels"`, if the documents have that. With False, every token is a target.
      keep: Columns of the documents, or of their text, to pass on. In a row, each is a list with a
        value for each segment. Use it in the transform, or give it the partition `"host"`.
      align: Columns of the documents, or of their text, that have a number or an array for each
        token. Value i belongs to token i. In a row, each lines up with `targets`, and is 0 where
        there is padding. They are copied to the cache.
      max_images: The most images in a row; by default, as many as fit. Documents with images are
        packed by `"fit"`, and never cut. One with more than this counts as too long. A row's
        `"images"` is one list, in the order of their tokens.

    Attributes:
      summary: The counts of `documents` and `rows`; the share of places that are filled, as `fill`;
        and how many documents were `split`, `truncated`, `dropped`, or `empty`, with fewer than two
        tokens. With images, it also counts those, and has the `most_images` in a row.

    Raises:
      ConfigError: An argument is invalid.
      SourceError: A document is too long or is no list of tokens; there is nothing to pack, or no
        target; an aligned column has not one value for each token; or `mask` is not given, and
        another column leaves out a target, or shows that a document is padded or packed already.

    Example:
      >>> rows = hg.Pack([[1, 2, 9], [3, 4, 9]], seq_len=5)
    """

    seq_len: arguments.Positive
    method: Literal["concat", "fit"] | None = None
    too_long: Literal["error", "split", "truncate", "drop"] = "error"
    max_segments: arguments.Positive | None = None
    pad_id: int = 0
    column: str = "tokens"
    mask: str | Literal[False] | None = None
    keep: arguments.AnyColumns = ()
    align: arguments.AnyColumns = ()
    max_images: arguments.Positive | None = None

    name = "pack"
    is_method = False
    treats_files_alone = True
    joins_records = True

    def __post_init__(self) -> None:
        self._checked_options()
        if not isinstance(self.column, str):
            raise ConfigError(f"column must be the name of a column, but is {self.column!r}.")
        if self.mask is not False and not isinstance(self.mask, str | None):
            raise ConfigError(
                f"mask must be the name of a column, False or None, but is {self.mask!r}."
            )
        check_keep(self.keep, taken=ROW_COLUMNS)
        check_keep(self.align, taken=[*ROW_COLUMNS, *kept_columns(self.keep)], argument="align")

    def _checked_options(self) -> planner.PackOptions:
        return planner.check_packing(
            self.seq_len,
            self.method,
            self.too_long,
            self.max_segments,
            self.pad_id,
            self.max_images,
        )

    def ways_to_go_on(self, result: Dataset | None) -> dict[str, str]:
        # With no method given, only the documents show whether it is "fit".
        method = result.method if isinstance(result, PackedDataset) else self.method
        return {"too_long": "drop"} if method == "fit" else {}

    def apply(self, dataset: Dataset) -> Dataset:
        aligned = list(dict.fromkeys(kept_columns(self.align, "align")))
        documents = Documents(dataset, self.column, self.mask, aligned)
        return PackedDataset(documents, self._checked_options(), kept_columns(self.keep))


def _constructor_of(
    step_type: Callable[Arguments, Step],
) -> Callable[Concatenate[Source, Any, Arguments], None]:
    """The `__init__` of a source that applies a step to its `documents`."""

    def construct(
        self: Source, documents: Any, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        step = step_type(*args, **kwargs)
        with collecting_seldom():
            dataset = as_finite_dataset(documents, "the source of documents")
            Source.__init__(self, apply_step(step, dataset, stated=kwargs))

    return described_by(step_type, "self", "documents")(construct)  # type: ignore[return-value]


class Pack(Source):
    __doc__ = Packing.__doc__
    __init__ = _constructor_of(Packing)


# Arguments that several steps have, here and in of_chats.py.


def text_columns(column: Any) -> list[str]:
    """Checks the argument `column`, and gives it as a list."""
    columns = [column] if isinstance(column, str) else column
    is_list = isinstance(columns, Sequence) and len(columns) > 0
    if not is_list or not all(type(name) is str for name in columns):
        raise ConfigError(f"column must be a name or a list of names, but is {column!r}.")
    return list(columns)


def kept_columns(keep: Any, argument: str = "keep") -> list[str]:
    """The argument `keep`, or one like it, as a list."""
    if keep is None or len(keep) == 0:
        return []
    return arguments.names(argument, keep) or []


def check_keep(keep: Any, taken: Sequence[str], argument: str = "keep") -> None:
    """Raises if the argument `keep`, or one like it, names a key that the result has `taken`."""
    clashes = [name for name in kept_columns(keep, argument) if name in taken]
    if clashes:
        raise ConfigError(
            f"{argument} names {clashes[0]!r}, which the result has already. Leave it out."
        )
