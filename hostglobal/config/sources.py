"""What a file may say of a source: one of a format, a concat or a zip of those, or a mix.

A source's `kind` names its function in `hg.sources`, and its other keys are that function's
arguments. Only the first argument is written out here, since it has several forms. pydantic tells
the kinds apart by a *tag*, such as "kind: jsonl".
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Discriminator, Field, Tag

from hostglobal.config.signatures import Fields, default_of, fields_of, make_model
from hostglobal.config.steps import WithSteps
from hostglobal.config.values import (
    ByPosition,
    Count,
    Lower,
    Model,
    Null,
    Numbered,
    Place,
    Places,
    Positive,
    Text,
    lower,
)
from hostglobal.data.sources import of_sources
from hostglobal.data.sources.registry import FORMATS
from hostglobal.loader.mix import Mix, checked_max_epochs, checked_temperature
from hostglobal.loader.rolling.source import Rolling
from hostglobal.loader.weights import weight_schedule

# The function of each kind of source but a mix.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **FORMATS,
    "concat": of_sources.concat,
    "zip": of_sources.zip,
}
# The keys that make a function's first argument, or that are no argument at all.
NOT_OPTIONS = ("kind", "then", "path", "paths", "sources", "rolling")


class _Folder(WithSteps):
    path: Place


class InWaves(Model):
    """Builds the source a few files at a time, as the run comes to them."""

    files: Positive = default_of(Rolling, "files")
    """The most files in a wave. More mix better, and fewer start sooner."""
    seed: Count = default_of(Rolling, "seed")
    """It decides which files make each wave."""


class _Files(WithSteps):
    paths: Places = []
    """A file, a folder, a glob, or a list of those; local, or URLs."""
    path: Places = []
    """Another name for paths."""
    rolling: Annotated[InWaves | None, Null] = None
    """Such as {files: 16}: its steps, and its mix's, are applied to one wave of files at a time."""

    @pydantic.model_validator(mode="after")
    def _has_files(self) -> Self:
        if bool(self.paths) == bool(self.path):
            raise ValueError("name the files once, as `paths`.")
        return self


class _Tfds(WithSteps):
    path: Place | None = None
    """The folder that has dataset_info.json."""
    name: Text | None = None
    """The dataset's name, in place of path."""
    data_dir: Place | None = None
    """TFDS's root folder, to go with name."""

    @pydantic.model_validator(mode="after")
    def _has_folder(self) -> Self:
        if bool(self.path) == bool(self.name) or (self.name and not self.data_dir):
            raise ValueError("give either `path`, or `name` and `data_dir`.")
        return self


def _as_list_of_sources(sources: Any) -> Any:
    """Takes a mapping of sources, as a mix has, for the list of them."""
    if isinstance(sources, dict) and "kind" not in sources:
        return list(sources.values())
    return sources


class _Several(WithSteps):
    sources: Annotated["list[_Part]", Field(min_length=1), BeforeValidator(_as_list_of_sources)]

    @pydantic.model_validator(mode="after")
    def _has_no_waves(self) -> Self:
        if any(is_rolling(source) for source in self.sources):
            raise ValueError(
                "one of its sources has `rolling`, but it needs all their lengths. Make them the "
                "parts of a mix, or list all the files in one source."
            )
        return self


def is_rolling(source: Any) -> bool:
    """Whether a source's settings have `rolling`."""
    return getattr(source, "rolling", None) is not None


def _model_of(kind: str, function: Callable[..., Any]) -> type[WithSteps]:
    docstring = inspect.getdoc(function) or ""
    fields = fields_of(function, docstring)
    first_argument = next(iter(fields))
    bases: dict[str, type[WithSteps]] = {"paths": _Files, "dataset": _Files, "sources": _Several}
    base = _Tfds if kind == "tfds" else bases.get(first_argument, _Folder)

    del fields[first_argument]
    keys: Fields = {"kind": (Annotated[Literal[kind], Lower], ...)}
    keys |= {name: field for name, field in fields.items() if name not in base.model_fields}
    return make_model(f"{kind.title()}Source", base, docstring, keys)


def tag_of(kind: str) -> str:
    return f"kind: {kind}"


def _tag_of_source(value: Any) -> str | None:
    kind = lower(value.get("kind")) if isinstance(value, dict) else None
    return tag_of(kind) if isinstance(kind, str) else None


def _one_of(models: dict[str, type[WithSteps]]) -> Any:
    """Gives the type of a source that has one of these kinds."""
    tagged = [Annotated[model, Tag(tag_of(kind))] for kind, model in models.items()]
    return Annotated[functools.reduce(operator.or_, tagged), Discriminator(_tag_of_source)]


_PART_MODELS = {kind: _model_of(kind, function) for kind, function in FUNCTIONS.items()}
if TYPE_CHECKING:
    _Part = Any
else:
    _Part = _one_of(_PART_MODELS)


_Weights = dict[Text, Annotated[float, Field(ge=0, allow_inf_nan=False)]]
_AboveZero = Annotated[float, Field(gt=0, allow_inf_nan=False)]

# For a step, the kinds of source and the other steps that leave nothing for it to do.
_ALREADY_DONE = {
    "tokenize": ("tokens", "documents", "tokenize", "chat", "preferences", "pack"),
    "pack": ("tokens", "pack"),
}


def _tag_of_weights(weights: Any) -> str:
    if isinstance(weights, dict) and any(isinstance(value, dict) for value in weights.values()):
        return "<schedule>"
    return "<constant>"


class MixSource(WithSteps):
    """Several sources, interleaved evenly."""

    kind: Annotated[Literal["mix"], Lower]
    sources: dict[Text, _Part] = Field(min_length=1)
    weights: Annotated[
        Annotated[_Weights | None, Tag("<constant>")]
        | Annotated[dict[str, _Weights], ByPosition, Numbered, Tag("<schedule>")],
        Discriminator(_tag_of_weights),
    ] = None
    """For each of the sources, or those by position. They are equal by default."""
    temperature: Annotated[_AboveZero | None, Null] = None
    """In place of weights, weighs each part by its size to the power 1 / temperature."""
    unit: Annotated[Literal["examples", "tokens", "targets"], Lower] = default_of(Mix, "unit")
    """What weights and sizes count."""
    max_epochs: Annotated[
        Annotated[_AboveZero | None, Null, Tag("<constant>")]
        | Annotated[dict[Text, _AboveZero], Tag("<mapping>")],
        Discriminator(lambda value: "<mapping>" if isinstance(value, dict) else "<constant>"),
    ] = None
    """After how many epochs a part rests: one number for all parts, or one for some by name."""
    label: Annotated[Text | None, Null] = None
    """A key to add to each example, with its part's number."""
    exact: bool = default_of(Mix, "exact")
    """Carry what rounding leaves a part owed into the next stage."""

    # These run the checks of `Mix` itself. `info.data` has the keys above that were valid.

    @pydantic.field_validator("weights")
    @classmethod
    def _weighs_each(cls, weights: Any, info: pydantic.ValidationInfo) -> Any:
        if "sources" in info.data:
            weight_schedule(info.data["sources"], weights)
        return weights

    @pydantic.field_validator("temperature")
    @classmethod
    def _replaces_weights(cls, temperature: Any, info: pydantic.ValidationInfo) -> Any:
        checked_temperature(temperature, info.data.get("weights"))
        return temperature

    @pydantic.field_validator("max_epochs")
    @classmethod
    def _caps_its_parts(cls, max_epochs: Any, info: pydantic.ValidationInfo) -> Any:
        if "sources" in info.data:
            checked_max_epochs(info.data["sources"], max_epochs)
        return max_epochs

    @pydantic.model_validator(mode="after")
    def _suits_each_part(self) -> Self:
        """Refuses a step of the mix that one of its parts has had already."""
        step_names = [entry.as_step().name for entry in self.then]
        for part_name, part in self.sources.items():
            previous = part.then[-1].as_step().name if part.then else part.kind
            for name in step_names:
                if previous in _ALREADY_DONE.get(name, ()):
                    raise ValueError(
                        f"its step `{name}` would apply to {part_name!r}, which needs none after "
                        f"`{previous}`. Move the step to the `then` of each part that needs it."
                    )
                previous = name
        return self


SOURCE_MODELS: dict[str, type[WithSteps]] = _PART_MODELS | {"mix": MixSource}
if TYPE_CHECKING:
    AnySource = Any
else:
    AnySource = _one_of(SOURCE_MODELS)
