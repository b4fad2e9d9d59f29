"""Entries and states for CSV, text, Arrow and MDS, and a listing of the hub: all version 1.

The fixture is never edited.
"""

import json
import shutil

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cache import hub_listings
from hostglobal.cache.entries import Entries
from hostglobal.storage.requests import Url
from tests.cache.test_entries import freeze_stamps
from tests.helpers import FIXTURES, make_mesh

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
