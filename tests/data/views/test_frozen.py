"""Tokens of version 2; views, kept columns and token counts of version 1; and a state on them.

Also the checks of version 1. The fixtures are never edited.
"""

import json
import shutil

import jax
import numpy as np

import hostglobal as hg
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.tokenizer import Tokenizer
from tests.helpers import FIXTURES, make_mesh
from tests.io.cache.corpus import files_of
from tests.io.cache.test_entries import freeze_stamps, frozen_source

FOLDER = FIXTURES / "views_v1"


def with_first_id(row, rng):
    return row | {"id": np.ravel(row["id"])[0]}


def load(monkeypatch):
    # Only a property hides the true digest, which a tokenizer that was loaded earlier has cached.
    monkeypatch.setattr(Tokenizer, "library_digest", property(lambda _: "any version"))
    texts = frozen_source(monkeypatch, "parquet")
    documents = hg.sources.tokenized(texts, tokenizer=FIXTURES / "text_v1/tokenizer.json", eos=0)
    views = {
        "filter": documents.filter([("id", "not in", [1])]),
        "split": documents.split({"a": 0.5, "b": 0.5}, by="id", seed=0)["a"],
        "exact split": documents.split({"a": 0.5, "b": 0.5}, by=None)["b"],
        "group": documents.groups("id")["2"],
        "slice": documents[1:],
    }
    parts = {name: hg.Pack(view, seq_len=8, keep=["id"]) for name, view in views.items()}
    options = {"mesh": make_mesh(data=2), "shuffle": True, "transform": with_first_id}
    return hg.Loader(hg.Mix(parts, unit="tokens"), batch_size=10, epochs=None, **options)


def check_restores(loader):
    frozen = json.loads((FOLDER / "run.json").read_text())
    loader.set_state(frozen["state"])
    np.testing.assert_equal(jax.device_get(next(loader)), frozen["next"])


def test_frozen_entries_are_used_as_they_are(cache_folder, monkeypatch):
    shutil.copytree(FOLDER / "cache", cache_folder)
    folders = [cache_folder / name for name in ("views", "kept", "token_counts", "packed")]
    frozen = list(map(files_of, folders))
    assert all(frozen)
    monkeypatch.setattr(Encoder, "encode", None)
    check_restores(load(monkeypatch))
    assert list(map(files_of, folders)) == frozen


def test_a_frozen_state_restores_on_an_empty_cache(monkeypatch):
    check_restores(load(monkeypatch))


def is_odd(example):
    return example["id"] % 2


def checked_views(monkeypatch):
    """The lengths of views that between them make every kind of check."""
    freeze_stamps(monkeypatch)
    log = hg.sources.jsonl(FIXTURES / "checks_v1/log-*.jsonl")
    views = [
        log.filter(is_odd, version=1),
        log.windows(2, by="user", across_files=True),
        hg.sources.zip([log, hg.sources.jsonl(FIXTURES / "checks_v1/scores.jsonl")]),
        hg.sources.concat([log[:2], log[2:]]).split({"a": 0.5, "b": 0.5}, by=None)["a"],
    ]
    return list(map(len, views))


def test_frozen_checks_are_not_made_again(cache_folder, monkeypatch):
    shutil.copytree(FIXTURES / "checks_v1/checks", cache_folder / "checks")
    frozen = files_of(cache_folder / "checks")
    assert checked_views(monkeypatch) == [3, 3, 6, 3]

    # The fixture has every check but that of the order of times.
    present = files_of(cache_folder / "checks")
    (added,) = present.keys() - frozen.keys()
    assert present.pop(added).endswith(b'{"column":null,"index":null}')
    assert present == frozen


def frozen_log(monkeypatch):
    freeze_stamps(monkeypatch)
    return hg.sources.jsonl(FIXTURES / "checks_v1/log-*.jsonl")


def shaped_windows(log):
    options = {"by": "user", "across_files": True}
    return {
        "padded": log.windows({"id": [-1, 1]}, edge="pad", **options),
        "fitting": log.windows({"id": [0, -1]}, **options),
    }


def test_frozen_windows_keep_their_entries_and_fingerprints(cache_folder, monkeypatch):
    shutil.copytree(FIXTURES / "windows_v1/views", cache_folder / "views")
    frozen = files_of(cache_folder / "views")
    log = frozen_log(monkeypatch)

    # The entries of these were written before windows had a summary.
    plain = log.windows(2, stride=2)
    assert plain.summary == {"windows": 2, "examples": 6, "unused": 2}

    expected = json.loads((FIXTURES / "windows_v1/windows.json").read_text())
    for name, windows in shaped_windows(log).items():
        assert [window["id"].tolist() for window in windows] == expected[name]["ids"]
        assert windows._dataset.identity.metadata_digest == expected[name]["digest"]
    assert files_of(cache_folder / "views") == frozen
