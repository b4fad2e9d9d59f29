"""`find`: the steps and rows that have a record."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hostglobal as hg
from tests import writers
from tests.helpers import make_mesh


def load(source, **options):
    return hg.Loader(source, mesh=make_mesh(data=1), prefetch=0, **options)


@settings(max_examples=30)
@given(
    st.sampled_from([False, True, hg.Blocks(4, size=3)]),
    st.dictionaries(st.integers(1, 40), st.integers(3, 9), max_size=2),
    st.sampled_from(["drop", "pad"]),
    st.integers(0, 6),
    st.integers(0, 14),
)
def test_find_gives_the_rows_of_the_batches(shuffle, sizes, remainder, record, steps):
    parts = {"a": np.arange(7), "b": np.arange(100, 111)}
    mix = hg.Mix(parts, weights={0: {"a": 1}, 5: {"a": 2, "b": 3}}, max_epochs={"a": 2.5, "b": 3})
    options = {"shuffle": shuffle, "remainder": remainder, "with_valid": True}
    loader = load(mix, batch_size={0: 6} | sizes, **options)
    assert loader.find(None, record, steps) == [
        {"step": step, "row": row}
        for step, (batch, valid) in zip(range(steps), loader)
        for row, value in enumerate(np.asarray(batch)[valid])
        if value % 100 == record
    ]


def test_find_takes_a_files_record_and_refuses_another_file(tmp_path):
    source = writers.read(writers.write(tmp_path, "jsonl"), "jsonl")
    loader = load(source, batch_size=16, shuffle=True, epochs=2, transform=writers.id_of)
    found, batches = loader.find(tmp_path / "00001.jsonl", 3), list(loader)
    assert [batches[x["step"]][x["row"]] for x in found] == [23, 23]
    assert loader.find(tmp_path / "00001.jsonl", 7) == []
    with pytest.raises(hg.ConfigError, match="reads no file '/.*/00001.jsonl'"):
        loader.find("00001.jsonl", 3)


def test_find_searches_a_trillion_steps():
    loader = load(range(10**15), batch_size=4096, shuffle=True, epochs=None)
    found = loader.find(None, 12345, steps=10**12)
    assert len(found) in (4, 5)
    assert {loader.describe(x["step"])[x["row"]]["index"] for x in found} == {12345}
