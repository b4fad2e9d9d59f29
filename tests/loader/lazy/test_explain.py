"""What `explain` and `show` say of `Lazy` leaves."""

import json

import numpy as np
import pytest
import zarr

from hostglobal.cli import main

SOURCE = """
import zarr
import hostglobal as hg

def field(record):
    return {"t": hg.Lazy(zarr.open_array("t.zarr"))[record["time"]]}
"""
CONFIG = """
mesh: {data: 2, lat: 4}
partition: {t: [data, lat]}
batch_size: 8
source: {kind: jsonl, paths: times.jsonl, then: [map: "lazy_fields:field"]}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lazy_fields.py").write_text(SOURCE)
    (tmp_path / "fields.yaml").write_text(CONFIG)
    (tmp_path / "times.jsonl").write_text("".join(f'{{"time": {time}}}\n' for time in range(16)))

    def run(chunks, *command):
        values = np.arange(16 * 32 * 20, dtype=np.float32).reshape(16, 32, 20)
        zarr.create_array("t.zarr", data=values, chunks=chunks, overwrite=True)
        main([command[0], "fields.yaml", *command[1:]])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("chunks", "times", "note"),
    [
        ((1, 8, 20), 1, None),
        ((1, 4, 7), 1, None),
        ((1, 32, 20), 4, "[1, 32, 20] in the Array in a Lazy, defeat its split: a host fetches 4"),
        ((1, 12, 20), 3, "defeat its split: a host fetches 3 times"),
        ((4, 8, 20), 4, "have 4 times the bytes that one example needs"),
    ],
)
def test_explain_gives_the_bytes_fetched_and_names_chunks_that_waste_them(run, chunks, times, note):
    facts = json.loads(run(chunks, "explain", "--hosts=8", "--json"))
    (leaf,) = facts["leaves"]
    held_bytes = 4 * 8 * 20 * 4
    assert leaf["host"][0]["shape"] == [4, 8, 20]
    assert (leaf["lazy"]["held_bytes"], leaf["lazy"]["fetched_bytes"]) == (
        held_bytes,
        times * held_bytes,
    )
    assert [note in text for text in facts["notes"]] == ([True] if note else [])


def test_the_texts_of_explain_and_show(run):
    text = run((1, 32, 20), "explain", "--hosts=8")
    assert "only their own blocks: 0 B a step are repeats" in text
    assert text.split("and fetches about\n")[1].split()[:4] == ["t", "[1,", "32,", "20]"]
    assert "t: float32[32, 20] [5120.0, 5121.0," in run((1, 32, 20), "show", "--step=1")
