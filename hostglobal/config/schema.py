"""What a configuration file may say, and what to tell its writer when it says something else."""

import contextlib
import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, WithJsonSchema

from hostglobal.arguments import MOST_ROWS
from hostglobal.config.document import Document, Keys
from hostglobal.errors import suggest
from hostglobal.order.blocks import Blocks
from hostglobal.plan.layout import MOST_AXES
from hostglobal.plan.partitions import KINDS
from hostglobal.sources.formats.tokens import token_dtype

_MOST_DEVICES = 1 << 30
VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_IN_CODE_ONLY = {
    "with_valid": "It changes the loop, so it is set in code: config.loader(with_valid=True).",
    "transform": "It is a function, so it is set in code: config.loader(transform=...).",
}


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _whole(value: Any) -> Any:
    """Takes `1e3` and `0x10` for the whole numbers that they are."""
    if isinstance(value, str) and len(value) < 100:
        with contextlib.suppress(InvalidOperation):
            number = Decimal(value)
            if number.is_finite() and number.adjusted() < 30 and number == int(number):
                return int(number)
        with contextlib.suppress(ValueError):
            return int(value, 0)
    return value


def _null(value: Any) -> Any:
    return None if _lower(value) in ("none", "null") else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) and value else value


def _check_size(size: int) -> int:
    if not 1 <= size <= _MOST_DEVICES and size != -1:
        raise ValueError(
            f"an axis has a size from 1 to 2**30, or -1 to take what remains, not {size}."
        )
    return size


def _check_sizes(sizes: dict[str, int]) -> dict[str, int]:
    if list(sizes.values()).count(-1) > 1:
        raise ValueError("only one axis can be -1. Give the others their sizes.")
    return sizes


def _check_variables(path: str) -> str:
    if "${" in VARIABLE.sub("", path):
        raise ValueError("write a variable as ${NAME}, with no default or space in the braces.")
    return path


def _check_dtype(name: str) -> str:
    return token_dtype(name).str


Lower, Null = BeforeValidator(_lower), BeforeValidator(_null)
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1, le=1 << 62), BeforeValidator(_whole)]
Rows = Annotated[int, Field(ge=1, le=MOST_ROWS), BeforeValidator(_whole)]
Size = Annotated[int, BeforeValidator(_whole), AfterValidator(_check_size)]
Sizes = Annotated[dict[Text, Size], AfterValidator(_check_sizes)]
_TEXTS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
Texts = Annotated[list[Text], BeforeValidator(_listed), WithJsonSchema(_TEXTS)]
Place = Annotated[Text, AfterValidator(_check_variables)]
Places = Annotated[list[Place], BeforeValidator(_listed), WithJsonSchema(_TEXTS)]


class _Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ArraysSource(_Model):
    """Numpy's own files."""

    kind: Annotated[Literal["arrays"], Lower]
    path: Place
    """A folder of .npy files, or an .npz."""


class ImagesSource(_Model):
    """A folder of images for each class."""

    kind: Annotated[Literal["images"], Lower]
    path: Place


class _Files(_Model):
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
    dtype: Annotated[str, AfterValidator(_check_dtype)] | None = None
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


class TfdsSource(_Model):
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
    kind = _lower(value.get("kind")) if isinstance(value, dict) else None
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


class MixSource(_Model):
    """Several sources, interleaved for ever."""

    kind: Annotated[Literal["mix"], Lower]
    sources: dict[Text, Annotated[FileSource, Discriminator(_kind)]] = Field(min_length=1)
    weights: dict[Text, Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None = None
    """For each of the sources. They are equal by default."""

    @pydantic.model_validator(mode="after")
    def _weighs_each(self) -> Self:
        if self.weights is not None and set(self.weights) != set(self.sources):
            raise ValueError(
                f"weights names {sorted(self.weights)}, but sources names {sorted(self.sources)}. "
                "Give one weight for each source."
            )
        return self


Source = Annotated[FileSource | Annotated[MixSource, Tag("kind: mix")], Discriminator(_kind)]
_SOURCES: dict[str, type[_Model]] = {
    "kind: arrays": ArraysSource,
    "kind: tokens": TokensSource,
    "kind: tfds": TfdsSource,
    "kind: parquet": ParquetSource,
    "kind: jsonl": JsonlSource,
    "kind: records": RecordsSource,
    "kind: tars": TarsSource,
    "kind: images": ImagesSource,
    "kind: documents": DocumentsSource,
    "kind: mix": MixSource,
}


class BlocksShuffle(_Model):
    """A shuffle that reads few blocks at a time."""

    lanes: Annotated[Positive, AfterValidator(lambda lanes: Blocks(lanes).lanes)]
    """A power of two: four times the largest number of hosts."""
    size: Annotated[Positive | None, Null] = None
    """The examples in a block, for a source that has no blocks of its own."""


class Settings(_Model):
    """A hostglobal configuration."""

    mesh: Sizes = Field({"data": -1}, min_length=1)
    """The size of each axis, in order. -1 takes the remaining devices."""
    dcn_mesh: Sizes = {}
    """Axes across slices. One that mesh has too is multiplied; the others come first."""
    axis_types: Annotated[Literal["auto", "explicit"], Lower] = "auto"
    partition: Any = "full"
    """A kind, a list of axes for each dimension, or a mapping of those in which "*" is the rest."""
    batch_axes: Texts | None = None
    """The axes over which "batch" splits rows; data and fsdp by default."""
    seq_axes: Texts | None = None
    """The axes over which "batch" splits dimension 1; seq by default."""
    holds: Annotated[Annotated[Literal["examples", "blocks"], Lower] | None, Null] = None
    """Whether a host supplies whole rows, or only its own piece of each dimension."""
    source: Source | None = None
    batch_size: Annotated[Rows | None, Null] = None
    """The global number of rows."""
    shuffle: Annotated[
        Annotated[bool, Tag("a flag")] | Annotated[BlocksShuffle, Tag("by blocks")],
        Discriminator(lambda value: "by blocks" if isinstance(value, dict) else "a flag"),
    ] = False
    """true, false, or {lanes: 256} for data that is read a block at a time."""
    seed: Count = 0
    epochs: Annotated[Positive | None, Null] = 1
    """null repeats for ever."""
    remainder: Annotated[Literal["error", "drop", "pad"], Lower] = "error"
    read_threads: Positive = 1
    prefetch: Count = 2
    check: Annotated[Literal["none", "shapes", "sampled", "all"], Lower] = "sampled"
    timeout: float = Field(600.0, gt=0)
    """Seconds that one step may be waited for."""
    name: Text = "input"
    """Pairs iterators across hosts."""


def json_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema()
    partition = {"$ref": "#/$defs/Partition"}
    schema["properties"]["partition"] |= partition
    schema["$defs"]["Partition"] = {
        "anyOf": [
            {
                "enum": [
                    spell(kind) for spell in (str.lower, str.upper, str.title) for kind in KINDS
                ]
            },
            {"type": "array", "items": {"anyOf": [{"type": "null"}, _TEXTS]}},
            {"type": "object", "additionalProperties": partition},
        ]
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def validate(document: Document) -> Settings:
    try:
        settings = Settings.model_validate(document.data)
    except pydantic.ValidationError as failure:
        # A misspelt key is also a missing one, and the misspelling is the better thing to report.
        problem = min(failure.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise document.error(*_explain(problem)) from None
    if (axes := len(settings.dcn_mesh | settings.mesh)) > MOST_AXES:
        raise document.error(["mesh"], f"has {axes} axes, but the most is {MOST_AXES}. Use fewer.")
    return settings


def _explain(problem: Any) -> tuple[Keys, str]:
    keys = tuple(
        key for key in problem["loc"] if key not in (*_SOURCES, "[key]", "a flag", "by blocks")
    )
    kind, found, context = problem["type"], problem["input"], problem.get("ctx", {})
    if kind == "extra_forbidden":
        models = _SOURCES | {"by blocks": BlocksShuffle}
        model = models.get(problem["loc"][-2], Settings) if len(keys) > 1 else Settings
        advice = _IN_CODE_ONLY.get(keys[-1]) or suggest(keys[-1], model.model_fields)
        if model is not Settings and keys[-1] in Settings.model_fields:
            advice = "It belongs at the top level: remove its indentation."
        if model is Settings and any(keys[-1] in each.model_fields for each in _SOURCES.values()):
            advice = "It belongs under `source`: indent it."
        return keys, f"unknown key. {advice}"
    if kind == "missing":
        return keys, "is missing. Add it."
    if kind == "value_error":
        return keys, str(context["error"])
    if kind.startswith("union_tag"):
        kinds = [
            tag.removeprefix("kind: ") for tag in _SOURCES if len(keys) == 1 or "mix" not in tag
        ]
        if not isinstance(found, dict) or "kind" not in found:
            return keys, f"needs to be a mapping with a `kind`, one of: {', '.join(kinds)}."
        return (*keys, "kind"), f"cannot be {found['kind']!r}. {suggest(found['kind'], kinds)}"
    if found == "" and ":" in str(keys[-1]):
        return keys, "has no value. Put a space after the colon."
    if found == "":
        return keys, "has no value. Give it one, or remove the line."
    if keys == ("epochs",):
        return keys, f"cannot be {found!r}. Give a whole number from 1, or null to repeat for ever."
    if kind == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return keys, f"cannot be {found!r}. {suggest(found, choices)}"
    wanted = problem["msg"].partition(", unable to")[0].replace("Input should", "it should")
    wanted = wanted.replace("a valid dictionary", "a mapping, such as {name: value}")
    return keys, f"found {found!r:.80}, but {wanted[0].lower()}{wanted[1:]}."
