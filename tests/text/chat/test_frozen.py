"""Tokens of chats and of pairs, a hub model's chat settings, and a state on them: all version 1.

The fixture is never edited.
"""

import json
import shutil

import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.text.encoding import Encoder
from hostglobal.text.planner import Planner
from hostglobal.text.tokenizer import Tokenizer
from tests.cache.test_entries import freeze_stamps
from tests.helpers import FIXTURES, make_mesh

FOLDER, MODEL = FIXTURES / "chats_v1", "HuggingFaceTB/SmolLM2-135M-Instruct"


def loaders(monkeypatch):
    monkeypatch.setattr(Tokenizer, "library_digest", property(lambda _: "any version"))
    freeze_stamps(monkeypatch)
    records, side = hg.sources.jsonl(FOLDER / "data.jsonl"), {"tokens": 0, "loss_mask": False}
    chats = hg.sources.chats(records, tokenizer=MODEL, column="chosen", bad="drop")
    pairs = hg.sources.preferences(records, tokenizer=MODEL, bad="drop")
    options = {"batch_size": 2, "mesh": make_mesh(data=2), "shuffle": True, "epochs": None}
    pad = hg.Pad({"chosen": side, "rejected": side}, lengths=[64])
    return [
        hg.Loader(hg.Pack(chats, seq_len=64, method="fit"), **options),
        hg.Loader(pairs, pad=pad, **options),
    ]


@pytest.mark.parametrize("is_warm", [True, False])
def test_frozen_states_restore_on_their_cache_or_on_a_new_one(cache_folder, monkeypatch, is_warm):
    part = "" if is_warm else "tokenizers"
    shutil.copytree(FOLDER / "cache" / part, cache_folder / part)
    if is_warm:
        monkeypatch.setattr(Encoder, "encode", None)
        monkeypatch.setattr(Planner, "_plan", None)
    frozen = json.loads((FOLDER / "run.json").read_text())
    for loader, run in zip(loaders(monkeypatch), frozen, strict=True):
        loader.set_state(run["state"])
        np.testing.assert_equal(jax.device_get(next(loader)), run["next"])
