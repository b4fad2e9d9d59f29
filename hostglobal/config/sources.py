"""What a file may say of one source. Each format's keys are the arguments of its function."""

import functools
import inspect
import operator
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from numpy.typing import DTypeLike
from pydantic import BeforeValidator, Discriminator, Field, Tag

from hostglobal.base import arguments
from hostglobal.config.steps import WithSteps
from hostglobal.config.values import (
    Allow,
    Count,
    Dtype,
    Lower,
    Model,
    NameOrFlag,
    Names,
    Null,
    Place,
    Places,
    Positive,
    Text,
    Texts,
    lower,
)
from hostglobal.data.sources.registry import FORMATS

# For each annotation that a format's argument may have, what a file may give for it.
_VALUES: dict[Any, Any] = {
    bool: bool,
    str: Text,
    arguments.Count: Count,
    arguments.Positive: Positive,
    Sequence[str]: Names,
    str | Sequence[str]: Texts,
    DTypeLike: Dtype,
    Mapping[str, str]: dict[str, Text],
    str | bool: NameOrFlag,
    bool | Sequence[str]: bool | list[str],
}
_VALUES |= {given | None: Annotated[value | None, Null] for given, value in _VALUES.items()}


class _Folder(WithSteps):
    path: Place


class _Files(WithSteps):
    paths: Places = []
    """A file, a folder, a glob, or a list of those; local, or URLs."""
    path: Places = []
    """Another name for paths."""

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


def _model_of(kind: str, function: Callable[..., Any]) -> type[Model]:
    first, *options = inspect.signature(function).parameters.values()
    base = _Tfds if kind == "tfds" else _Files if first.name == "paths" else _Folder
    text, types = inspect.getdoc(function) or "", typing.get_type_hints(function, None, None, True)
    described = dict(re.findall(r"^  (\w+): (.*(?:\n    .*)*)", text, re.MULTILINE))
    fields: dict[str, Any] = {"kind": (Annotated[Literal[kind], Lower], ...)}
    for option in (each for each in options if each.name not in base.model_fields):
        default = ... if option.default is option.empty else option.default
        about = " ".join(described[option.name].split())
        kind_of_value = types[option.name]
        value = _VALUES.get(kind_of_value) or Annotated[kind_of_value, Lower]  # a `Literal`
        fields[option.name] = value, Field(default, description=about)
    name, summary = f"{kind.title()}Source", text.partition("\n")[0]
    return pydantic.create_model(name, __base__=base, __doc__=summary, **fields)


def kind_of(value: Any) -> str | None:
    kind = lower(value.get("kind")) if isinstance(value, dict) else None
    return f"kind: {kind}" if isinstance(kind, str) else None


def _one_of(models: dict[str, type[Model]]) -> Any:
    return functools.reduce(operator.or_, (Annotated[x, Tag(tag)] for tag, x in models.items()))


_FORMATS = {f"kind: {kind}": _model_of(kind, function) for kind, function in FORMATS.items()}


def _listed(sources: Any) -> Any:
    return (
        list(sources.values()) if isinstance(sources, dict) and "kind" not in sources else sources
    )


class ConcatSource(WithSteps):
    """Several sources, one after another."""

    kind: Annotated[Literal["concat"], Lower]
    sources: Annotated["list[_Inner]", Field(min_length=1), BeforeValidator(_listed)]
    allow: Allow = None
    """mixed-tokenizers, for parts in which one id stands for different text."""


class ZipSource(WithSteps):
    """Equally long sources, with their keys merged."""

    kind: Annotated[Literal["zip"], Lower]
    sources: Annotated["list[_Inner]", Field(min_length=1), BeforeValidator(_listed)]
    allow: Allow = None
    """unchecked-rows, for files that share no column by which to check that rows line up."""


PARTS: dict[str, type[Model]] = _FORMATS | {
    "kind: concat": ConcatSource,
    "kind: zip": ZipSource,
}
if TYPE_CHECKING:
    Part = Any
    _Inner = Any
else:
    Part = _one_of(PARTS)
    _Inner = Annotated[Part, Discriminator(kind_of)]
for _model in (ConcatSource, ZipSource):
    _model.model_rebuild()
