"""The fast parser of JSON gives what Python's does, so no released example changes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostglobal.data.formats.json_parser import parse_json, parts_of
from tests.helpers import outcome

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(VALUES, st.booleans())
def test_any_value_is_parsed_alike(value, is_ascii):
    data = json.dumps(value, ensure_ascii=is_ascii).encode(errors="surrogatepass")
    assert repr(parse_json(data)) == repr(json.loads(data))


@given(
    st.lists(st.text('\\"[]{},: é') | st.just({"a": [1, "]"]}), min_size=1), st.integers(1000, 1024)
)
def test_an_arrays_items_are_found_wherever_a_chunk_ends(items, padding):
    data = json.dumps(items).replace("[", "[" + " " * padding, 1).encode()
    found = [json.loads(data[start:stop]) for start, stop in parts_of(data, 0)]
    assert repr(found) == repr(json.loads(data))


@pytest.mark.parametrize(
    "data",
    [
        *(b"-0", b"-0.0", b"1E5", b"1e400", b"0.1234567890123456789012", b"9" * 5000, b"01", b"1."),
        *(b'{"a": 1, "b": 2, "a": 3}', b'"\\ud800"', b'"\x01"', b'"\xff"', b"[1,]", b"{} {}"),
        *(b"\xef\xbb\xbf{}", b"[" * 300 + b"]" * 300, b"-NaN", b"\x0c1"),
    ],
    ids=lambda data: repr(data[:12]),
)
def test_odd_text_is_parsed_or_refused_alike(data):
    assert repr(outcome(lambda: parse_json(data))) == repr(outcome(lambda: json.loads(data)))
