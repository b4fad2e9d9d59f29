"""The kinds of value that a file may have, as types for pydantic.

A file gives every scalar as text (see yaml_data.py), so each type here says how that is converted.
A `BeforeValidator` gets the text, and passes on what it does not recognise, for pydantic to refuse.
An `AfterValidator` gets the converted value.
"""

import contextlib
import dataclasses
import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, NoReturn

import pydantic
import yaml
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, WithJsonSchema

from hostglobal.base.arguments import MOST_ROWS
from hostglobal.config.document import VARIABLE
from hostglobal.config.yaml_data import NUMBER_OR_FLAG
from hostglobal.data.formats.records.tokens import token_dtype

_MOST_DEVICES = 1 << 30


class Model(pydantic.BaseModel):
    """A mapping in a file. The docstrings of its fields describe its keys in the schema."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        defer_build=True,  # only a whole file is validated, so no other model needs a validator
    )

    def given(self, *left_out: str) -> dict[str, Any]:
        """The keys that the file sets, as arguments. Python supplies the defaults of the rest."""
        return {key: getattr(self, key) for key in self.model_fields_set.difference(left_out)}


# Words and names.


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_null(value: Any) -> Any:
    return None if lower(value) in ("none", "null") else value


def _as_list(value: Any) -> Any:
    """Takes one value for a list of one."""
    return [value] if isinstance(value, str) and value else value


def _as_name_or_flag(value: Any) -> Any:
    """Takes `true` and `false` for flags, unless they are in quotes."""
    if type(value) is str and lower(value) in ("true", "false"):
        return lower(value) == "true"
    return value


def _as_token(value: Any) -> Any:
    """Takes digits for a token's id, and other text for the token itself."""
    if isinstance(value, list | dict):
        raise ValueError('a token is its text or its id. Put one such as "[SEP]" in quotes.')
    if lower(value) in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError(
            f"found {value}, but it takes a token, or null for none. For that word, write its id."
        )
    is_id = isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 12
    return int(value) if is_id else _as_null(value)


TEXTS_SCHEMA = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}

Lower = BeforeValidator(lower)  # for a choice, which may be written in any case
Null = BeforeValidator(_as_null)  # for a value that may be None, as Python's users write it too
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(_as_list), WithJsonSchema(TEXTS_SCHEMA)]
Names = Annotated[Texts, Field(min_length=1)]
NameOrFlag = Annotated[str | bool, BeforeValidator(_as_name_or_flag)]
Token = Annotated[int | str | None, BeforeValidator(_as_token)]
Dtype = Annotated[str, AfterValidator(lambda name: token_dtype(name).str)]


# Whole numbers.


def _as_whole(value: Any) -> Any:
    """Takes `1e3` and `0x10` for the whole numbers that they are."""
    if not isinstance(value, str) or len(value) >= 100:
        return value
    with contextlib.suppress(InvalidOperation):
        number = Decimal(value)
        # The size is checked first, since 1e999999999 would take minutes to turn into an int.
        if number.is_finite() and number.adjusted() < 30 and number == int(number):
            return int(number)
    with contextlib.suppress(ValueError):
        return int(value, 0)
    return value


def _check_axis_size(size: int) -> int:
    if not 1 <= size <= _MOST_DEVICES and size != -1:
        raise ValueError(
            f"an axis has a size from 1 to 2**30, or -1 to take what remains, not {size}."
        )
    return size


def _check_one_takes_the_rest(sizes: dict[str, int]) -> dict[str, int]:
    if list(sizes.values()).count(-1) > 1:
        raise ValueError("only one axis can be -1. Give the others their sizes.")
    return sizes


_LENGTHS_SCHEMA = {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "integer"}}]}

Whole = Annotated[int, BeforeValidator(_as_whole)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_as_whole)]
Positive = Annotated[int, Field(ge=1, le=1 << 62), BeforeValidator(_as_whole)]
Rows = Annotated[int, Field(ge=1, le=MOST_ROWS), BeforeValidator(_as_whole)]
Lengths = Annotated[
    list[Annotated[Positive, Field(le=1 << 31)]],
    Field(min_length=1),
    BeforeValidator(_as_list),
    WithJsonSchema(_LENGTHS_SCHEMA),
]
_AxisSize = Annotated[Whole, AfterValidator(_check_axis_size)]
AxisSizes = Annotated[dict[Text, _AxisSize], AfterValidator(_check_one_takes_the_rest)]


# The size of windows.


def _as_range(written: dict[str, int]) -> range:
    """Takes `{start: -2, stop: 50}` for a range of offsets, as Python counts one."""
    if "stop" not in written or written.get("step") == 0:
        raise ValueError("a range has a `stop`, and may have a `start` and a `step` that is not 0.")
    return range(written.get("start", 0), written["stop"], written.get("step", 1))


def _check_offsets(value: Any) -> Any:
    is_range = isinstance(value, dict) and value.keys() <= {"start", "stop", "step"}
    if not is_range and not isinstance(value, list):
        raise ValueError(
            f"found {value!r:.80}, but offsets are a list, such as [-1, 0], or a range, such as "
            "{start: 0, stop: 50}."
        )
    return value


_Range = Annotated[dict[Literal["start", "stop", "step"], Whole], AfterValidator(_as_range)]
_Offsets = Annotated[
    Annotated[list[Whole], Tag("<list>")] | Annotated[_Range, Tag("<mapping>")],
    Discriminator(lambda value: "<mapping>" if isinstance(value, dict) else "<list>"),
    BeforeValidator(_check_offsets),
]
WindowSize = Annotated[
    Annotated[Positive, Tag("<constant>")] | Annotated[dict[Text, _Offsets], Tag("<mapping>")],
    Discriminator(lambda value: "<mapping>" if isinstance(value, dict) else "<constant>"),
]


# Schedules, which map positions to values. Their keys are text while pydantic checks the values,
# since an error would show a key that is a number as an index into a list.


def _check_positions(schedule: Any) -> Any:
    """Checks the keys of a schedule, and writes each in plain digits."""
    if not isinstance(schedule, dict):
        return schedule
    by_position: dict[str, Any] = {}
    for key, value in schedule.items():
        position = _as_whole(key)
        if type(position) is not int or not 0 <= position <= 1 << 62:
            raise ValueError(
                f"a schedule's keys are positions, such as 0 or 1e6, not {key!r:.40}. Write what "
                "holds at the start as {0: ...}."
            )
        if str(position) in by_position:
            raise ValueError(f"has the position {position} twice. Keep one of them.")
        by_position[str(position)] = value
    if "0" not in by_position:
        raise ValueError("a schedule starts at position 0. Add the value to start with.")
    return by_position


def _with_numbers_as_keys(schedule: dict[str, Any]) -> dict[int, Any]:
    return {int(position): value for position, value in schedule.items()}


ByPosition = BeforeValidator(_check_positions)
Numbered = AfterValidator(_with_numbers_as_keys)


# Paths and functions. They are only looked for when the data is opened.


def _check_variables(path: str) -> str:
    if "${" in VARIABLE.sub("", path):
        raise ValueError("write a variable as ${NAME}, with no default or space in the braces.")
    return path


def is_function_name(value: Any) -> bool:
    """Whether it has the form `package.module:function`."""
    return re.fullmatch(r"(?!\d)\w+(\.\w+)*:\w+(\.\w+)*", str(value)) is not None


def _check_function_name(name: str) -> str:
    if not is_function_name(name) or ".py:" in name:
        raise ValueError(f"found {name!r:.80}. Name a function as package.module:function.")
    return name


@dataclasses.dataclass(frozen=True)
class NamedFunction:
    """Stands for a function among a step's arguments, until it is imported."""

    name: str
    key: str  # under which the step has it

    def __call__(self, *args: Any) -> NoReturn:
        """Lets a step's checks take it for a function."""
        raise TypeError(f"{self.name} has not been imported.")


def _as_named_function(name: str, info: pydantic.ValidationInfo) -> NamedFunction:
    return NamedFunction(name, str(info.field_name))


Place = Annotated[Text, AfterValidator(_check_variables)]
# One path is not made a list, since a glob that is given alone is checked for several splits.
Places = Annotated[
    Annotated[Place, Tag("<constant>")] | Annotated[list[Place], Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list) else "<constant>"),
]
FunctionName = Annotated[str, AfterValidator(_check_function_name)]
Function = Annotated[FunctionName, AfterValidator(_as_named_function)]


# Values whose type only their text shows.


def _as_yaml_reads(tree: Any) -> Any:
    """Converts the numbers and flags in a tree, unless they are in quotes."""
    if isinstance(tree, dict):
        return {key: _as_yaml_reads(child) for key, child in tree.items()}
    if isinstance(tree, list):
        return [_as_yaml_reads(child) for child in tree]
    if type(tree) is str and NUMBER_OR_FLAG.fullmatch(tree):
        return yaml.safe_load(tree.lower())
    return str(tree) if isinstance(tree, str) else tree


def _as_numbers(tree: Any) -> Any:
    """Converts each value of a mapping, at any depth, to the number or flag that it must be."""
    if isinstance(tree, dict) and tree:
        return {key: _as_numbers(child) for key, child in tree.items()}
    if isinstance(tree, str):
        text = lower(tree)
        if text in ("true", "false"):
            return text == "true"
        with contextlib.suppress(ValueError):
            return int(text)
        with contextlib.suppress(ValueError):
            return float(text.replace(".inf", "inf").replace(".nan", "nan"))
    raise ValueError(
        f"found {tree!r:.40}, but each leaf needs a number, true or false to pad with."
    )


Anything = Annotated[Any, BeforeValidator(_as_yaml_reads)]
PadValues = Annotated[dict[Text, Any], Field(min_length=1), AfterValidator(_as_numbers)]
