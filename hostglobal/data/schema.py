"""The one rule by which the files of a source get the same columns and types.

A leaf needs one dtype in every batch, but a file may say less than others do: what is always null
in it has no type there, its structs may lack fields, and its numbers may be narrower.

Each format states the `ColumnType`s that each file has by itself, and `settle` gives those that
they have in common. Where formats differ, that is an argument of `settle`. A file's column is then
read as `read_as` says. Converting the values is left to the format.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from hostglobal.base.errors import SourceError

Name = TypeVar("Name", str, tuple[str, ...])  # of a column, or the keys down to a value of JSON

_NUMBERS = {
    *("int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
}


@dataclasses.dataclass(frozen=True)
class ColumnType:
    """The type of a column, or of a part of one, in words that all formats share.

    Attributes:
      kind: `"null"`, `"struct"`, `"list"`, `"map"`, the name of a dtype, or any other word. Types
        of one kind give the same Python objects.
      name: What errors call it.
      parts: The types within it: a struct's fields, or the `"item"` of a list.
      fits_float: Whether it is 64-bit integers that are all small enough for a float64 to hold.
      stays_as_written: Whether it is integers that become its kind of float only in a batch. Until
        then they are `IntegerAmongFloats`.
      stored: The format's own type, which this module only carries along.
    """

    kind: str
    name: str
    parts: Mapping[str, "ColumnType"] = dataclasses.field(default_factory=dict)
    fits_float: bool = False
    stays_as_written: bool = False
    stored: Any = None


def plain_type(kind: str) -> ColumnType:
    """A type with no parts, which is named for its kind."""
    return ColumnType(kind, name=kind)


NULL = plain_type("null")
TEXT = plain_type("str")
FLOAT = plain_type("float64")
SMALL_INTEGER = ColumnType("int64", name="int64", fits_float=True)


def settle(
    files: Sequence[tuple[str, Mapping[Name, ColumnType]]],
    *,
    missing_columns: Literal["refuse", "null"] = "refuse",
    conflicts: Literal["refuse", "text"] = "refuse",
) -> dict[Name, ColumnType]:
    """The type of each column of a source, in the order in which the columns first appear.

    A null takes any type, structs take each other's fields, and numbers take the narrowest type
    that holds every value of both.

    Args:
      files: The name of each file, and the types that it has by itself. One file may stand for all
        that have the same types.
      missing_columns: What a column is in a file that lacks it. A table states its columns, so one
        with others is likely the wrong file. A record of JSON may leave out any key.
      conflicts: What a column is if no one type holds its values. Those of CSV were written as
        text, so nothing is lost by leaving them so. Typed files have no such way out.

    Raises:
      SourceError: The files differ in a way that these arguments refuse.
    """
    first_file, first_types = files[0]
    common = dict(first_types)
    for file, types in files[1:]:
        unshared = types.keys() ^ common.keys()
        if unshared and missing_columns == "refuse":
            raise SourceError(
                f"{first_file} and {file} differ in the columns {sorted(unshared)}. Pass "
                "columns= with those that all files have."
            )

        for column, own in types.items():
            so_far = common.setdefault(column, own)
            if so_far is own:
                continue
            if not _conflict(so_far, own):
                common[column] = _widened(so_far, own)
            elif conflicts == "text":
                common[column] = TEXT
            else:
                raise _conflict_error(column, file, own, so_far, files)
    return common


def read_as(own: ColumnType, common: ColumnType) -> ColumnType:
    """The type that a file's column is read as, given the `common` one from `settle`.

    It differs from the common type where that keeps a value as it was written: fields stay in the
    file's own order, and nested integers stay integers.
    """
    return _widened(own, common, within=())


def _conflict(one: ColumnType, other: ColumnType) -> bool:
    """Whether no one type holds the values of both."""
    if one.kind == other.kind:
        shared = one.parts.keys() & other.parts.keys()
        return any(_conflict(one.parts[name], other.parts[name]) for name in shared)
    if "null" in (one.kind, other.kind) or one.name == other.name:
        return False
    return _wider_number(one, other) is None


def _widened(
    own: ColumnType, other: ColumnType, within: tuple[str, ...] | None = None
) -> ColumnType:
    """`own`, with the fields and the wider numbers of `other`, with which it does not conflict.

    `within` has the kinds of the types around it, outermost first. If that is given, integers that
    must stay as written are marked so.
    """
    if own.kind == "null":
        return other

    if own.kind != other.kind:
        wider = _wider_number(own, other)
        if wider is None:
            return own
        becomes_float = "int" in own.kind and "float" in wider.kind
        if becomes_float and within is not None and _may_be_printed(within):
            return dataclasses.replace(wider, stays_as_written=True, stored=own.stored)
        return wider

    if not other.parts:
        has_long_integers = own.fits_float and not other.fits_float
        return other if has_long_integers else own

    within_parts = None if within is None else (*within, own.kind)
    parts = dict(own.parts)
    for name, other_part in other.parts.items():
        parts[name] = _widened(parts.get(name, other_part), other_part, within_parts)
    if all(part is own.parts.get(name) for name, part in parts.items()):
        return own
    return dataclasses.replace(own, name=_nested_name(own.kind, parts), parts=parts)


def _wider_number(one: ColumnType, other: ColumnType) -> ColumnType | None:
    """The narrowest type of number that holds every value of both, if there is one."""
    if one.kind not in _NUMBERS or other.kind not in _NUMBERS:
        return None
    dtype = np.result_type(one.kind, other.kind)

    # numpy falls back on float64, which would round a long id.
    for number in (one, other):
        may_be_long = number.kind in ("int64", "uint64") and not number.fits_float
        if may_be_long and dtype.kind == "f":
            return None
    return plain_type(dtype.name)


def _may_be_printed(within: tuple[str, ...]) -> bool:
    """Whether a number in such a place may be printed, as those of a tool call are.

    Then `8080` must not become `8080.0`. A column, or an array of numbers, needs one dtype instead.
    JSON has no types to mark, so json_numbers.py applies this rule to each value as it is read.
    """
    is_field = within[-1:] == ("struct",)
    is_in_listed_struct = ("list", "struct") in itertools.pairwise(within)
    return is_field or is_in_listed_struct


def _nested_name(kind: str, parts: Mapping[str, ColumnType]) -> str:
    if kind == "list":
        return f"list<{parts['item'].name}>"
    fields = ", ".join(f"{name}: {part.name}" for name, part in parts.items())
    return f"{kind}<{fields}>"


def _conflict_error(
    column: Name,
    file: str,
    own: ColumnType,
    so_far: ColumnType,
    files: Sequence[tuple[str, Mapping[Name, ColumnType]]],
) -> SourceError:
    """The error for a file's column that conflicts with the type of the files before it."""
    # Perhaps no single file conflicts with it, but only what several have in common.
    other_file = "the files before"
    other = so_far
    for name, types in files:
        if _conflict(types.get(column, NULL), own):
            other_file = name
            other = types[column]
            break
    return SourceError(
        f"column {column!r} is {other.name} in {other_file}, but {own.name} in {file}. Write them "
        "alike, or leave it out with columns=."
    )
