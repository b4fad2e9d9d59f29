"""What a file may say of the steps that turn one source into another."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Tag

from hostglobal.base.errors import suggest
from hostglobal.config.values import (
    Allow,
    Count,
    FunctionName,
    Lower,
    Model,
    NameOrFlag,
    Names,
    Null,
    Place,
    Positive,
    Text,
    Texts,
    Token,
    Whole,
    default_of,
    typed,
)
from hostglobal.data.sources.of_text import Pack
from hostglobal.data.sources.source import Source
from hostglobal.data.text.planner import check_packing
from hostglobal.data.views import conditions
from hostglobal.data.views.split import check_sizes
from hostglobal.sources import chats, preferences, tokenized


def as_conditions(given: Any, file_named: Callable[[str], Any]) -> Any:
    """A file's conditions, with each value marked to be parsed as its column's type."""

    def value(item: Any) -> Any:
        if isinstance(item, dict) and isinstance(item.get("file"), str) and len(item) == 1:
            return file_named(item["file"])
        if isinstance(item, list):
            return list(map(value, item))
        return conditions.Unparsed(item) if isinstance(item, str) else item

    if not isinstance(given, list) or not given:
        return given
    if isinstance(given[0], str):
        return [*given[:2], *map(value, given[2:])]
    return [as_conditions(each, file_named) for each in given]


def _check_conditions(given: Any) -> Any:
    conditions.parse(as_conditions(given, lambda _: []))
    return given


def _check_sizes(sizes: dict[str, float]) -> dict[str, float]:
    check_sizes(sizes)
    return sizes


def _check_step(step: int) -> int:
    if not step:
        raise ValueError("cannot be 0. Leave it out to take every example.")
    return step


def _as_function(value: Any) -> Any:
    return {"function": value} if isinstance(value, str) else value


class Tokenizing(Model):
    tokenizer: Place
    """A name on the hub, or the path of a tokenizer.json or of its folder."""
    special: Annotated[Literal["error", "text", "token"], Lower] = default_of(tokenized, "special")
    """What a special token's text within a record is."""
    bad: Annotated[Literal["error", "drop"], Lower] = default_of(tokenized, "bad")
    """What becomes of a record that cannot be tokenized."""
    keep: Texts = default_of(tokenized, "keep")
    """Columns to pass on, such as an id."""


class Tokenize(Tokenizing):
    """Text to tokens, which the cache keeps."""

    eos: Token
    """The text or id of a token to end each document with, or null."""
    bos: Token = default_of(tokenized, "bos")
    """The same, to start each with. Leave it out for what the tokenizer adds; null is none."""
    column: Names = default_of(tokenized, "column")
    """The key of the text, or several, which are joined."""
    train_on: Annotated[Names | None, Null] = default_of(tokenized, "train_on")
    """The columns whose tokens are targets. It adds loss_mask."""
    joined: Annotated[bool | None, Null] = default_of(tokenized, "joined")
    """Tokenize the columns' text as one; by default, if the tokenizer changes text at a joint."""

    @pydantic.model_validator(mode="after")
    def _trains_on_columns(self) -> Self:
        columns = [self.column] if isinstance(self.column, str) else self.column
        for name in self.train_on or ():
            if name not in columns:
                raise ValueError(
                    f"train_on names {name!r}, but column does not. {suggest(name, columns)}"
                )
        return self


class ByTemplate(Tokenizing):
    template: Annotated[Text | None, Null] = default_of(chats, "template")
    """A Jinja file, or its text, in place of the tokenizer's own."""
    variables: Annotated[dict[Text, Any] | None, BeforeValidator(typed)] = default_of(
        chats, "variables"
    )
    """More for the template to see."""
    allow: Allow = None
    """dropped-text, for a template that leaves out a tool's call, a reply or reasoning."""


class Chat(ByTemplate):
    """Conversations to tokens and a loss mask, by a chat template."""

    column: Names = default_of(chats, "column")
    """The key of the messages, or several, which are joined."""
    train_on: Annotated[Literal["assistant", "last", "all"] | None, Null, Lower] = default_of(
        chats, "train_on"
    )
    """The messages that are targets. null gives prompts for generation."""


class Preferences(ByTemplate):
    """A prompt with a better and a worse answer, to tokens and a loss mask for each."""

    prompt: Annotated[Text | None, Null] = default_of(preferences, "prompt")
    chosen: Text = default_of(preferences, "chosen")
    rejected: Text = default_of(preferences, "rejected")


class Packing(Model):
    """Documents to rows of one length."""

    seq_len: Positive
    method: Annotated[Literal["concat", "fit"] | None, Null, Lower] = default_of(Pack, "method")
    """concat splits documents where rows end; fit, the default with a mask, keeps them whole."""
    too_long: Annotated[Literal["error", "split", "truncate", "drop"], Lower] = default_of(
        Pack, "too_long"
    )
    """What fit does with a document that no row holds."""
    max_segments: Annotated[Positive | None, Null] = default_of(Pack, "max_segments")
    """The most documents that fit puts in a row."""
    pad_id: Whole = default_of(Pack, "pad_id")
    column: Text = default_of(Pack, "column")
    mask: Annotated[NameOrFlag | None, Null] = default_of(Pack, "mask")
    """The column that flags targets, or false for none; by default, loss_mask or labels."""
    keep: Texts = default_of(Pack, "keep")
    """Columns to pass on, as a list with a value for each segment."""

    @pydantic.model_validator(mode="after")
    def _is_possible(self) -> Self:
        check_packing(self.seq_len, self.method, self.too_long, self.max_segments, self.pad_id)
        return self


class Select(Model):
    """A slice of the examples."""

    start: Annotated[Whole | None, Null] = None
    stop: Annotated[Whole | None, Null] = None
    step: Annotated[Annotated[Whole, AfterValidator(_check_step)] | None, Null] = None


class Function(Model):
    """A pure function of one example."""

    function: FunctionName
    version: Annotated[str | int | None, Null] = None
    """What derives from the function is cached only if it has one."""


class Split(Model):
    """One side of a split."""

    sizes: Annotated[dict[Text, float], AfterValidator(_check_sizes)]
    """Each side's share. They add up to 1."""
    by: Annotated[Text | None, Null]
    """A column whose equal values stay on one side, whatever files are added; null, by position."""
    seed: Count = default_of(Source.split, "seed")
    take: Annotated[Text | None, Null] = None
    """The side to read; by default, the one named as the loader is."""

    @pydantic.model_validator(mode="after")
    def _takes_a_side(self) -> Self:
        if self.take is not None and self.take not in self.sizes:
            raise ValueError(
                f"take is {self.take!r}, which is not a side of the split. "
                f"{suggest(self.take, self.sizes)}"
            )
        return self


class Windows(Model):
    """Consecutive examples, stacked."""

    size: Positive
    by: Annotated[Text | None, Null] = default_of(Source.windows, "by")
    """A column whose changes no window crosses."""
    stride: Positive = default_of(Source.windows, "stride")
    across_files: Annotated[bool | None, Null] = default_of(Source.windows, "across_files")
    """Whether a window may go on into the next file."""
    allow: Allow = None
    """scattered-runs, for a value of `by` that comes back after another's."""


class Step(Model):
    """One step, named after its function."""

    select: Select | None = None
    filter: Annotated[
        Annotated[Annotated[list[Any] | None, AfterValidator(_check_conditions)], Tag("<list>")]
        | Annotated[Function, Tag("<function>")],
        Discriminator(lambda value: "<function>" if isinstance(value, dict) else "<list>"),
        BeforeValidator(lambda value: _as_function(value) if ":" in str(value) else value),
    ] = None
    """Conditions, each as [column, operator, value]; or a function."""
    map: Annotated[Function | None, BeforeValidator(_as_function)] = None
    split: Split | None = None
    windows: Windows | None = None
    tokenize: Tokenize | None = None
    chat: Chat | None = None
    preferences: Preferences | None = None
    pack: Packing | None = None

    @pydantic.model_validator(mode="after")
    def _is_one(self) -> Self:
        if len(self.model_fields_set) != 1 or self.settings is None:
            raise ValueError(
                "a step is one name and its settings, such as `- select: {stop: 1000}`. Start each "
                "step with a dash, and indent its settings further."
            )
        return self

    @property
    def name(self) -> str:
        return next(iter(self.model_fields_set))

    @property
    def settings(self) -> Any:
        return getattr(self, self.name)


class WithSteps(Model):
    then: list[Step] = []
    """Steps, in order. A mix's follow those of each of its parts."""
