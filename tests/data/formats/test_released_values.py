"""What release 0.1 cached and saved is used where its values were right, and only there.

That release wrote the fixture's `released_cache` and `release.json`, which has a state and one side
of a split for each source. `jsonl-facts` are entries of version 1. None of them is ever edited.
"""

import json
import re
import shutil

import pytest

import hostglobal as hg
from hostglobal.data.formats.records.by_record import RecordDataset
from hostglobal.data.formats.records.jsonl import JsonFormat
from hostglobal.data.sources.source import dataset_of
from tests.helpers import FIXTURES, make_mesh
from tests.release.streams_2 import WORKING_DIRECTORY, copy_with_fixed_times

FOLDER = FIXTURES / "json_values_v1"
RELEASED = json.loads((FOLDER / "release.json").read_text())
DATA = WORKING_DIRECTORY / "data"
SOURCES = {
    "ids": lambda: hg.sources.jsonl(DATA / "ids-*.jsonl"),  # long ids, and a file with 5.0
    "json": lambda: hg.sources.parquet(DATA / "json.parquet"),  # ids in a column of JSON
    "scores": lambda: hg.sources.jsonl(DATA / "scores.jsonl"),  # nested integers among floats
}


@pytest.fixture(autouse=True)
def released_cache(tmp_path, cache_folder, monkeypatch):
    if not WORKING_DIRECTORY.exists():
        pytest.skip(f"the frozen entries are of files in {WORKING_DIRECTORY}")
    copy_with_fixed_times(FOLDER / "data", tmp_path / "data")
    copy_with_fixed_times(FOLDER / "released_cache", cache_folder)
    monkeypatch.chdir(tmp_path)


def side_of(source):
    return [int(example["n"]) for example in source.split({"a": 0.5, "b": 0.5}, by="id")["a"]]


def load(source, **options):
    partition = {"n": "full", "*": "host"}
    return hg.Loader(source, batch_size=4, mesh=make_mesh(data=2), partition=partition, **options)


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("ids", [*(1_790_000_000_000_000_001 + 1000 * n for n in range(23)), 5]),
        ("json", [f"doc{n}" for n in range(24)]),
    ],
)
def test_what_was_made_of_wrong_values_is_not_used(name, ids):
    expected = side_of(hg.sources.of([{"id": each, "n": n} for n, each in enumerate(ids)]))
    source = SOURCES[name]()
    assert side_of(source) == expected != RELEASED[name]["side"]

    with load(source) as loader, pytest.raises(hg.StateError) as refusal:
        loader.set_state(RELEASED[name]["state"])
    with load(source, allow=re.search(r"changed-data:\w+", str(refusal.value))[0]) as loader:
        loader.set_state(RELEASED[name]["state"])
        assert next(loader)["id"].value.tolist() == ids[4:8]


def test_what_was_made_of_equal_values_is_used(monkeypatch):
    monkeypatch.setattr(RecordDataset.shard_type, "stream", None)  # which a new split would read by
    source = SOURCES["scores"]()
    assert side_of(source) == RELEASED["scores"]["side"]
    assert dataset_of(source).shards[0].key.respelled == ("meta",)
    with load(source) as loader:
        loader.set_state(RELEASED["scores"]["state"])
        assert next(loader)["meta"]["score"].value.tolist() == [1, 1.25, 1.5, 1.75]


def test_an_old_index_lets_no_table_pass_for_a_record():
    with pytest.raises(hg.SourceError, match="field='data'"):
        hg.sources.jsonl(DATA / "table.json")


def test_a_file_is_scanned_again_only_if_it_has_floats_and_only_once(cache_folder, monkeypatch):
    monkeypatch.setattr(JsonFormat, "scan", None)
    assert len(hg.sources.jsonl(DATA / "ids-*.jsonl", columns=["n"])) == 24
    shutil.copytree(FOLDER / "jsonl-facts", cache_folder / "jsonl-facts")
    assert side_of(SOURCES["ids"]()) != RELEASED["ids"]["side"]
