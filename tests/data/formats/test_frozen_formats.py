"""Entries and states for CSV, text, Arrow and MDS, and a listing of the hub.

All are of version 1, but for a second index of CSV. The fixtures are never edited.
"""

import json
import shutil

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.io.cache import hub_listings
from hostglobal.io.cache.entries import Entries
from hostglobal.io.storage.requests import Url
from tests.helpers import FIXTURES, make_mesh
from tests.io.cache.test_entries import freeze_stamps

FOLDER = FIXTURES / "formats_v1"
PATHS = {
    "csv": FOLDER / "rows.csv",
    "text": FOLDER / "rows.csv",
    "arrow": FOLDER / "rows.arrow",
    "mds": FIXTURES / "mds/plain",
}


def load(kind):
    source = getattr(hg.sources, kind)(PATHS[kind])

    def number(example, rng):
        return len(example["text"]) if kind == "text" else example["id"]

    shuffle = True if kind == "mds" else hg.Blocks(1)
    options = {"batch_size": 4, "mesh": make_mesh(data=2), "epochs": None}
    return hg.Loader(source, shuffle=shuffle, transform=number, **options)


@pytest.mark.parametrize("kind", PATHS)
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_frozen_state_restores_on_its_cache_or_on_a_new_one(
    cache_folder, monkeypatch, kind, is_warm
):
    freeze_stamps(monkeypatch)
    if is_warm:
        shutil.copytree(FOLDER / "cache", cache_folder)
        monkeypatch.setattr(Entries, "build", None)
    run, loader = json.loads((FOLDER / "run.json").read_text())[kind], load(kind)
    loader.set_state(run["state"])
    assert np.asarray(next(loader)).tolist() == run["next"]


def test_a_frozen_listing_of_the_hub_is_used_with_no_request(cache_folder):
    shutil.copytree(FOLDER / "cache", cache_folder)
    found = hub_listings.list_below(Url.parse("hf://datasets/lab/corpus/data"), deep=True)
    file = found["a.jsonl"]()
    assert (list(found), file.size) == (["a.jsonl"], 9)
    assert file._place.revision == "c" * 40


CSV = FIXTURES / "csv_v1_v2"


def column_of(name, column, **options):
    return [row[column] for row in hg.sources.csv(CSV / "data" / name, **options)]


def test_a_frozen_index_of_csv_of_version_2_is_used_as_it_is(cache_folder, monkeypatch):
    freeze_stamps(monkeypatch)
    shutil.copytree(CSV / "cache_v2", cache_folder)
    monkeypatch.setattr(Entries, "build", None)
    assert column_of("flags.csv", "flag") == [True, False, True, True]
    assert column_of("commas.csv", "price") == [1.5, 2.25]
    assert column_of("gaps.csv", "id") == [1, 2, 3]


def test_a_released_index_of_csv_lets_no_file_past_a_later_rule(cache_folder, monkeypatch):
    freeze_stamps(monkeypatch)
    shutil.copytree(CSV / "cache_v1", cache_folder)
    assert column_of("flags.csv", "flag") == [True, False, True, True]
    assert column_of("commas.csv", "price", delimiter=";") == [1.5, 2.25]
    assert column_of("gaps.csv", "text", columns=["text"]) == ["a", "b", "a"]
    # The cache also has this view, with the numbers that its rows had beside an empty one.
    view = hg.sources.csv(CSV / "data/gaps.csv").filter([("text", "==", "a")])
    assert [row["id"] for row in view] == [1, 3]

    for name, options, message in [
        ("joined.tsv", {}, "quoting=False"),
        ("joined.tsv", {"columns": ["id"]}, "quoting=False"),
        ("title.csv", {}, "seems to be a title"),
        ("total.csv", {}, "has 'Total'"),
    ]:
        with pytest.raises(hg.SourceError, match=message):
            hg.sources.csv(CSV / "data" / name, **options)


def test_a_state_from_when_booleans_were_text_names_the_argument_that_restores_it():
    def restored(**options):
        source = hg.sources.csv(CSV / "data/flags.csv", **options)
        mesh = make_mesh(data=1)
        loader = hg.Loader(source, batch_size=2, partition="host", shuffle=True, mesh=mesh)
        loader.set_state(run["state"])
        return loader

    run = json.loads((CSV / "run.json").read_text())
    with pytest.raises(hg.StateError, match="types={'flag': 'str'}"):
        restored()
    assert list(next(restored(types={"flag": "str"}))["flag"].value) == run["next"]
