"""What a file may say of the steps that turn one source into another."""

from typing import Annotated, Literal, Self

import pydantic

from hostglobal.config.values import Lower, Model, Names, Null, Place, Positive, Text, Token, Whole
from hostglobal.errors import suggest
from hostglobal.text.planner import check_packing


class Tokenize(Model):
    """Text to tokens, which the cache keeps."""

    tokenizer: Place
    """A name on the hub, or the path of a tokenizer.json."""
    eos: Token
    """The text or id of a token to end each document with, or null."""
    bos: Token = None
    """The same, to start each with."""
    column: Names = ["text"]
    """The key of the text, or several, which are joined."""
    train_on: Annotated[Names | None, Null] = None
    """The columns whose tokens are targets. It adds loss_mask."""

    @pydantic.model_validator(mode="after")
    def _trains_on_columns(self) -> Self:
        for name in set(self.train_on or ()) - set(self.column):
            raise ValueError(
                f"train_on names {name!r}, but column does not. {suggest(name, self.column)}"
            )
        return self


class Packing(Model):
    """Documents to rows of one length."""

    seq_len: Positive
    method: Annotated[Literal["concat", "fit"], Lower] = "concat"
    """concat splits documents where rows end; fit keeps them whole."""
    too_long: Annotated[Literal["error", "split", "truncate", "drop"], Lower] = "error"
    """What fit does with a document that no row holds."""
    max_segments: Annotated[Positive | None, Null] = None
    """The most documents that fit puts in a row."""
    pad_id: Whole = 0
    column: Text = "tokens"
    mask: Annotated[Text | None, Null] = None
    """The column that flags targets; loss_mask, if there is one."""

    @pydantic.model_validator(mode="after")
    def _is_possible(self) -> Self:
        check_packing(self.seq_len, self.method, self.too_long, self.max_segments, self.pad_id)
        return self


class WithSteps(Model):
    tokenize: Annotated[Tokenize | None, Null] = None
    """In a mix, it applies to each part that has none of its own; null there opts out."""
    pack: Annotated[Packing | None, Null] = None
    """It follows tokenize, and applies to a mix's parts in the same way."""
