"""Makes the keys of a mapping in YAML from the arguments of a function, or of a `Step`.

An argument's annotation decides what a file may give for it, and its line under `Args:` describes
it to editors. So a format or a step is defined once, in Python.
"""

import collections.abc
import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from numpy.typing import DTypeLike
from pydantic import Field, create_model

from hostglobal.base import arguments
from hostglobal.config import values
from hostglobal.config.images import ImagesValue
from hostglobal.data.text.images.slots import ImageSlots

Base = TypeVar("Base", bound=values.Model)
Fields = dict[str, Any]  # for each key, its type and its `Field`, as `create_model` takes them

# For each annotation that an argument may have, what a file may give for it.
_BY_ANNOTATION: dict[Any, Any] = {
    bool: bool,
    int: values.Whole,
    float: float,
    str: values.Text,
    arguments.Count: values.Count,
    arguments.Positive: values.Positive,
    DTypeLike: values.Dtype,
    Sequence[str]: values.Names,
    Mapping[str, str]: dict[str, values.Text],
    Mapping[str, float]: dict[values.Text, float],
    Mapping[str, Any]: dict[values.Text, values.Anything],
    str | int: str | int,
    str | bool: values.NameOrFlag,
    str | Literal[False]: values.NameOrFlag,
    str | Sequence[str]: values.Texts,
    bool | Sequence[str]: bool | list[str],
}
_BY_ANNOTATION |= {
    annotation | None: Annotated[value | None, values.Null]
    for annotation, value in _BY_ANNOTATION.items()
}

# These may be None, or be empty, as they are.
_BY_ANNOTATION |= {
    Any: values.Anything,
    arguments.Tokenizer: values.Place,
    arguments.Template: _BY_ANNOTATION[str | None],
    arguments.Token: values.Token,
    arguments.AnyColumns: values.Texts,
    arguments.WindowSize: values.WindowSize,
    ImageSlots | None: ImagesValue,
}

# An entry of a docstring's section: a name, and text that may go on in lines indented further.
_DESCRIBED_ARGUMENT = re.compile(r"^  (\w+): (.*(?:\n    .*)*)", re.MULTILINE)


def fields_of(function: Callable[..., Any], docstring: str) -> Fields:
    """Gives a field for each argument of a function or a dataclass, described by `docstring`."""
    annotations = typing.get_type_hints(function, include_extras=True)
    descriptions = dict(_DESCRIBED_ARGUMENT.findall(docstring))
    fields = {}
    for name, parameter in inspect.signature(function).parameters.items():
        description = " ".join(descriptions.get(name, "").split())
        fields[name] = _value_for(annotations[name]), _field(parameter, description)
    return fields


def make_model(title: str, base: type[Base], docstring: str, fields: Fields) -> type[Base]:
    """Makes a subclass of `base` with more fields, which a docstring's first line describes."""
    return create_model(
        title,
        __base__=base,
        __doc__=docstring.partition("\n")[0],
        __module__=base.__module__,
        # It has no source code, and pydantic's search for that would take most of the time to load.
        __cls_kwargs__={"use_attribute_docstrings": False},
        **fields,
    )


def default_of(function: Callable[..., Any], name: str) -> Any:
    """Gives the default of an argument, for a key that is written by hand to stand for it."""
    return inspect.signature(function).parameters[name].default


def _value_for(annotation: Any) -> Any:
    """Gives the type of what a file may write for one argument."""
    if annotation in _BY_ANNOTATION:
        return _BY_ANNOTATION[annotation]
    if typing.get_origin(annotation) is collections.abc.Callable:
        return values.Function
    if typing.get_origin(annotation) is Literal:
        return Annotated[annotation, values.Lower]

    members = typing.get_args(annotation)
    if type(None) in members and typing.get_origin(members[0]) is Literal:
        return Annotated[annotation, values.Null, values.Lower]
    return annotation  # such as `list[int]`, which pydantic converts from text by itself


def _field(parameter: inspect.Parameter, description: str) -> Any:
    """Gives an argument's `Field`. Its default is only shown, never passed: see `Model.given`."""
    default = parameter.default
    if default is parameter.empty:
        return Field(description=description)
    if isinstance(default, str | int | float | tuple | None):
        return Field(default, description=description)
    # Any other is a marker, which JSON cannot show. The schema leaves out what a factory makes.
    return Field(default_factory=lambda: default, description=description)
