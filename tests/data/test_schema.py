"""The rule that settles types, apart from any format."""

import pytest

import hostglobal as hg
from hostglobal.data import schema
from hostglobal.data.schema import ColumnType, plain_type


def struct(**fields):
    return ColumnType("struct", "a struct", parts=fields)


def list_of(item):
    return ColumnType("list", "a list", parts={"item": item})


def settled(*types, **options):
    files = [(f"file {number}", {"x": own}) for number, own in enumerate(types)]
    return schema.settle(files, **options)["x"]


@pytest.mark.parametrize(
    ("one", "other", "common"),
    [
        ("int8", "uint8", "int16"),
        ("int16", "float32", "float32"),
        ("int32", "float32", "float64"),
        ("null", "bool", "bool"),
        ("int64", "float64", "str"),
        ("int8", "uint64", "str"),
        ("bool", "int8", "str"),
    ],
)
def test_a_column_takes_the_narrowest_type_that_holds_every_value(one, other, common):
    types = [plain_type(one), plain_type(other)]
    assert settled(*types, conflicts="text").kind == common
    assert settled(*reversed(types), conflicts="text").kind == common


def test_one_long_integer_keeps_small_ones_from_becoming_floats():
    assert settled(schema.SMALL_INTEGER, schema.FLOAT) == schema.FLOAT
    with pytest.raises(hg.SourceError, match="'x' is int64 in file 1, but float64 in file 2"):
        settled(schema.SMALL_INTEGER, plain_type("int64"), schema.FLOAT)


def test_a_missing_column_is_refused_unless_it_is_said_to_be_null():
    files = [("a", {"y": schema.TEXT}), ("b", {"x": schema.FLOAT, "y": schema.TEXT})]
    assert list(schema.settle(files, missing_columns="null")) == ["y", "x"]
    with pytest.raises(hg.SourceError, match=r"a and b differ in the columns \['x'\]"):
        schema.settle(files)


def test_a_file_keeps_the_order_of_its_fields_and_its_nested_integers():
    integer = plain_type("int32")
    own = struct(port=integer, joints=list_of(integer))
    other = struct(more=schema.TEXT, joints=list_of(schema.FLOAT), port=schema.FLOAT)

    fields = schema.read_as(own, settled(other, own)).parts
    assert list(fields) == ["port", "joints", "more"]
    assert fields["port"].stays_as_written
    assert fields["joints"].parts["item"] == schema.FLOAT
