"""The kinds of value that a file may have. It gives all of them as text."""

import contextlib
import inspect
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, WithJsonSchema

from hostglobal.base.arguments import MOST_ROWS
from hostglobal.config.document import NUMBER_OR_FLAG
from hostglobal.data.formats.records.tokens import token_dtype

_MOST_DEVICES = 1 << 30
VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")


def lower(value: Any) -> Any:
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
    return None if lower(value) in ("none", "null") else value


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


def _check_function(name: str) -> str:
    if not re.fullmatch(r"(?!\d)\w+(\.\w+)*:\w+(\.\w+)*", name) or ".py:" in name:
        raise ValueError(f"found {name!r:.80}. Name a function as package.module:function.")
    return name


def _check_dtype(name: str) -> str:
    return token_dtype(name).str


def _by_position(schedule: Any) -> Any:
    if not isinstance(schedule, dict):
        return schedule
    positions: dict[int, Any] = {}
    for key, value in schedule.items():
        if type(position := _whole(key)) is not int or not 0 <= position <= 1 << 62:
            raise ValueError(
                f"a schedule's keys are positions, such as 0 or 1e6, not {key!r:.40}. Write what "
                "holds at the start as {0: ...}."
            )
        if position in positions:
            raise ValueError(f"has the position {position} twice. Keep one of them.")
        positions[position] = value
    if 0 not in positions:
        raise ValueError("a schedule starts at position 0. Add the value to start with.")
    return {str(position): value for position, value in positions.items()}


def _numbered(schedule: dict[str, Any]) -> dict[int, Any]:
    return {int(position): value for position, value in schedule.items()}


def _token(value: Any) -> Any:
    """Digits are an id."""
    if isinstance(value, list | dict):
        raise ValueError('a token is its text or its id. Put one such as "[SEP]" in quotes.')
    if lower(value) in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError(
            f"found {value}, but it takes a token, or null for none. For that word, write its id."
        )
    is_id = isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 12
    return int(value) if is_id else _null(value)


def _name_or_flag(value: Any) -> Any:
    """`true` and `false` are flags, unless they are in quotes."""
    if type(value) is str and lower(value) in ("true", "false"):
        return lower(value) == "true"
    return value


def default_of(function: Callable[..., Any], name: str) -> Any:
    """The default of a function's argument, for the key that stands for it.

    Editors show it, and checks may read it. It is never passed on: see `Model.given`.
    """
    default = inspect.signature(function).parameters[name].default
    if isinstance(default, str | int | float | tuple | None):
        return default
    return Field(default_factory=lambda: default)  # a marker, which the schema cannot show


def typed(tree: Any) -> Any:
    """Values of no known type, as YAML reads them: numbers and flags, unless they are in quotes."""
    if isinstance(tree, dict):
        return {key: typed(part) for key, part in tree.items()}
    if isinstance(tree, list):
        return list(map(typed, tree))
    if type(tree) is str and NUMBER_OR_FLAG.fullmatch(tree):
        return yaml.safe_load(tree.lower())
    return str(tree) if isinstance(tree, str) else tree


def numbers(tree: Any) -> Any:
    """A mapping's values, at any depth, as the numbers that they are written as."""
    if isinstance(tree, dict) and tree:
        return {key: numbers(part) for key, part in tree.items()}
    if lower(tree) in ("true", "false"):
        return lower(tree) == "true"
    with contextlib.suppress(ValueError, TypeError):
        return int(tree)
    with contextlib.suppress(ValueError, AttributeError):
        return float(lower(tree).replace(".inf", "inf").replace(".nan", "nan"))
    raise ValueError(
        f"found {tree!r:.40}, but each leaf needs a number, true or false to pad with."
    )


ByPosition, Numbered = BeforeValidator(_by_position), AfterValidator(_numbered)
Lower, Null = BeforeValidator(lower), BeforeValidator(_null)
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1, le=1 << 62), BeforeValidator(_whole)]
Rows = Annotated[int, Field(ge=1, le=MOST_ROWS), BeforeValidator(_whole)]
Size = Annotated[int, BeforeValidator(_whole), AfterValidator(_check_size)]
Sizes = Annotated[dict[Text, Size], AfterValidator(_check_sizes)]
TEXTS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
Texts = Annotated[list[Text], BeforeValidator(_listed), WithJsonSchema(TEXTS)]
Allow = Annotated[Texts | None, Null]
Names = Annotated[Texts, Field(min_length=1)]
Place = Annotated[Text, AfterValidator(_check_variables)]
# One path is not made a list, since a glob that is given alone is checked for several splits.
Places = Annotated[
    Annotated[Place, Tag("<constant>")] | Annotated[list[Place], Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list) else "<constant>"),
]
NameOrFlag = Annotated[str | bool, BeforeValidator(_name_or_flag)]


_COUNTS = {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "integer"}}]}
Lengths = Annotated[
    list[Annotated[Positive, Field(le=1 << 31)]],
    Field(min_length=1),
    BeforeValidator(_listed),
    WithJsonSchema(_COUNTS),
]
FunctionName = Annotated[str, AfterValidator(_check_function)]
Dtype = Annotated[str, AfterValidator(_check_dtype)]
Whole = Annotated[int, BeforeValidator(_whole)]
Token = Annotated[int | str | None, BeforeValidator(_token)]


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    def given(self, *left_out: str) -> dict[str, Any]:
        """The keys that the file sets, as arguments. Python supplies the defaults of the rest."""
        return {key: getattr(self, key) for key in self.model_fields_set.difference(left_out)}
