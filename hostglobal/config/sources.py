"""What a file may say under `source`."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Discriminator, Field, Tag

from hostglobal.config.values import (
    ByPosition,
    Count,
    Dtype,
    Lower,
    Model,
    Null,
    Numbered,
    Place,
    Places,
    Positive,
    Text,
    Texts,
    Token,
    Whole,
    lower,
)
from hostglobal.errors import suggest
from hostglobal.loading.mix import weight_schedule
from hostglobal.text.planner import check_packing

Names = Annotated[Texts, Field(min_length=1)]
Weights = dict[Text, Annotated[float, Field(ge=0, allow_inf_nan=False)]]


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


class _Source(Model):
    tokenize: Annotated[Tokenize | None, Null] = None
    """In a mix, it applies to each part that has none of its own; null there opts out."""
    pack: Annotated[Packing | None, Null] = None
    """It follows tokenize, and applies to a mix's parts in the same way."""


class ArraysSource(_Source):
    """Numpy's own files."""

    kind: Annotated[Literal["arrays"], Lower]
    path: Place
    """A folder of .npy files, or an .npz."""


class ImagesSource(_Source):
    """A folder of images for each class."""

    kind: Annotated[Literal["images"], Lower]
    path: Place


class _Files(_Source):
    paths: Places = []
    """A file, a glob, or a list of those; local, or URLs."""
    path: Places = []
    """Another name for paths."""

    @pydantic.model_validator(mode="after")
    def _has_files(self) -> Self:
        if bool(self.paths) == bool(self.path):
            raise ValueError("name the files once, as `paths`.")
        return self


class TokensSource(_Files):
    """Flat files of tokens."""

    kind: Annotated[Literal["tokens"], Lower]
    seq_len: Positive
    dtype: Dtype | None = None
    """Of the tokens in a raw file, such as uint16."""
    eod_id: Annotated[Count | None, Null] = None
    """The token that ends a document. It adds segment_ids and positions."""
    bos_id: Annotated[Count | None, Null] = None
    """The token that starts a document. It adds segment_ids and positions."""
    vocab_size: Annotated[Positive | None, Null] = None
    """A bound on every token, which finds a wrong dtype."""


class _Columns(_Files):
    columns: Annotated[Annotated[Texts, Field(min_length=1)] | None, Null] = None
    """Those to read; all by default."""


class ParquetSource(_Columns):
    """Parquet files."""

    kind: Annotated[Literal["parquet"], Lower]


class JsonlSource(_Columns):
    """JSON lines, or one array to a file; plain, .gz or .zst."""

    kind: Annotated[Literal["jsonl"], Lower]


class RecordsSource(_Files):
    """TFRecord or ArrayRecord files of tf.train.Example."""

    kind: Annotated[Literal["records"], Lower]
    raw: bool = False
    """Give each record's bytes."""


class TarsSource(_Files):
    """WebDataset's tars."""

    kind: Annotated[Literal["tars"], Lower]


class DocumentsSource(_Files):
    """Megatron's .idx and .bin files."""

    kind: Annotated[Literal["documents"], Lower]


class TfdsSource(_Source):
    """A dataset that TFDS has prepared."""

    kind: Annotated[Literal["tfds"], Lower]
    path: Place | None = None
    """The folder that has dataset_info.json."""
    name: Text | None = None
    """The dataset's name, in place of path."""
    data_dir: Place | None = None
    """TFDS's root folder, to go with name."""
    split: Text

    @pydantic.model_validator(mode="after")
    def _has_folder(self) -> Self:
        if bool(self.path) == bool(self.name) or (self.name and not self.data_dir):
            raise ValueError("give either `path`, or `name` and `data_dir`.")
        return self


def _kind(value: Any) -> str | None:
    kind = lower(value.get("kind")) if isinstance(value, dict) else None
    return f"kind: {kind}" if isinstance(kind, str) else None


FileSource = (
    Annotated[ArraysSource, Tag("kind: arrays")]
    | Annotated[TokensSource, Tag("kind: tokens")]
    | Annotated[TfdsSource, Tag("kind: tfds")]
    | Annotated[ParquetSource, Tag("kind: parquet")]
    | Annotated[JsonlSource, Tag("kind: jsonl")]
    | Annotated[RecordsSource, Tag("kind: records")]
    | Annotated[TarsSource, Tag("kind: tars")]
    | Annotated[ImagesSource, Tag("kind: images")]
    | Annotated[DocumentsSource, Tag("kind: documents")]
)


class TokenizedSource(_Source, Tokenize):
    """The long way to write `tokenize`."""

    kind: Annotated[Literal["tokenized"], Lower]
    source: Annotated[FileSource, Discriminator(_kind)]


Part = FileSource | Annotated[TokenizedSource, Tag("kind: tokenized")]


def _is_schedule(weights: Any) -> str:
    has_stages = isinstance(weights, dict) and any(type(x) is dict for x in weights.values())
    return "<schedule>" if has_stages else "<constant>"


class MixSource(_Source):
    """Several sources, interleaved for ever."""

    kind: Annotated[Literal["mix"], Lower]
    sources: dict[Text, Annotated[Part, Discriminator(_kind)]] = Field(min_length=1)
    weights: Annotated[
        Annotated[Weights | None, Tag("<constant>")]
        | Annotated[dict[str, Weights], ByPosition, Numbered, Tag("<schedule>")],
        Discriminator(_is_schedule),
    ] = None
    """For each of the sources, or those by position. They are equal by default."""

    @pydantic.field_validator("weights")
    @classmethod
    def _weighs_each(cls, weights: Any, info: pydantic.ValidationInfo) -> Any:
        if "sources" in info.data:
            weight_schedule(info.data["sources"], weights)
        return weights

    @pydantic.model_validator(mode="after")
    def _suits_each_part(self) -> Self:
        for name, part in self.sources.items():
            for key, kinds in _ALREADY_DONE.items():
                if getattr(self, key) and part.kind in kinds and key not in part.model_fields_set:
                    raise ValueError(
                        f"its `{key}` would apply to {name!r}, of kind {part.kind}, which needs "
                        f"none. Write `{key}: null` there."
                    )
        return self


_ALREADY_DONE = {"tokenize": ("tokens", "documents", "tokenized"), "pack": ("tokens",)}
Source = Annotated[Part | Annotated[MixSource, Tag("kind: mix")], Discriminator(_kind)]
SOURCES: dict[str, type[Model]] = {
    "kind: arrays": ArraysSource,
    "kind: tokens": TokensSource,
    "kind: tfds": TfdsSource,
    "kind: parquet": ParquetSource,
    "kind: jsonl": JsonlSource,
    "kind: records": RecordsSource,
    "kind: tars": TarsSource,
    "kind: images": ImagesSource,
    "kind: documents": DocumentsSource,
    "kind: tokenized": TokenizedSource,
    "kind: mix": MixSource,
}
