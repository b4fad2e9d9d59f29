"""Tokens and plans of version 1, a survey of masks, and a state. No fixture is ever edited."""

import json
import shutil

import jax
import numpy as np

import hostglobal as hg
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.planner import Planner
from hostglobal.data.text.tokenizer import Tokenizer
from hostglobal.io.cache.entries import Entries
from tests.helpers import FIXTURES, in_version_3, make_mesh
from tests.io.cache.test_entries import freeze_stamps, frozen_source

FOLDER = FIXTURES / "text_v1"


def load(monkeypatch):
    options = {"tokenizer": FOLDER / "tokenizer.json", "eos": 0, "train_on": "text"}
    documents = hg.sources.tokenized(frozen_source(monkeypatch, "parquet"), **options)
    fit = hg.Pack(documents, seq_len=16, method="fit", too_long="split")
    weights = {0: {"concat": 1}, 3: {"concat": 1, "fit": 2}, 100: {"fit": 1}}
    concat = hg.Pack(documents, seq_len=16, method="concat")
    mix = hg.Mix({"concat": concat, "fit": fit}, weights=weights)
    options = {"mesh": make_mesh(data=2), "shuffle": True, "allow": "repeated-documents"}
    return hg.Loader(mix, batch_size={0: 2, 4: 4}, epochs=None, **options)


def check_restores(loader):
    frozen = json.loads((FOLDER / "run.json").read_text())
    loader.set_state(frozen["state"])
    assert loader.get_state() == in_version_3(frozen["state"])
    np.testing.assert_equal(jax.device_get(next(loader)), frozen["next"])


def test_frozen_entries_are_used_as_they_are(cache_folder, monkeypatch):
    shutil.copytree(FOLDER / "cache", cache_folder)
    monkeypatch.setattr(Encoder, "encode", None)
    monkeypatch.setattr(Planner, "_plan", None)
    check_restores(load(monkeypatch))


def test_a_frozen_state_restores_on_an_empty_cache(monkeypatch):
    check_restores(load(monkeypatch))


def test_damaged_frozen_tokens_are_not_used_from_a_read_only_cache(cache_folder, monkeypatch):
    shutil.copytree(FOLDER / "cache", cache_folder)
    (cache_folder / "drafts").write_text("a file, so that not even root can write")
    (path,) = cache_folder.glob("tokenized/*.bin")
    path.write_bytes(path.read_bytes()[::-1])
    check_restores(load(monkeypatch))


def surveyed_and_adopted(monkeypatch, **options):
    monkeypatch.setattr(Tokenizer, "library_digest", property(lambda _: "any version"))
    freeze_stamps(monkeypatch)
    records = hg.sources.jsonl(FIXTURES / "masks_v1/data.jsonl")
    tokenizer = FOLDER / "tokenizer.json"
    documents = hg.sources.tokenized(records, tokenizer=tokenizer, eos=0, **options)
    return hg.Pack(records, seq_len=2), documents


def test_a_frozen_survey_and_a_frozen_verdict_are_used_as_they_are(cache_folder, monkeypatch):
    shutil.copytree(FIXTURES / "masks_v1/cache", cache_folder)
    monkeypatch.setattr(Entries, "build", None)
    (row,), (document,) = surveyed_and_adopted(monkeypatch)
    assert row["loss_mask"].tolist() == [False, True]
    vocabulary = json.loads((FOLDER / "tokenizer.json").read_text())["model"]["vocab"]
    assert document["tokens"].tolist() == [vocabulary["7"], 0]
