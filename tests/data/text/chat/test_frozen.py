"""Tokens of chats and of pairs, a hub model's chat settings, and a state on them: all version 1.
Then version 2 of the tokens, with a kept column. The fixtures are never edited.
"""

import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers

import hostglobal as hg
from hostglobal.data.examples.json_types import IntegerAmongFloats
from hostglobal.data.text import kept_columns
from hostglobal.data.text.chat.encoder import ConversationEncoder
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.planner import Planner
from hostglobal.data.text.tokenizer import Tokenizer
from tests.data.text.chat.chatml import END
from tests.data.text.chat.conversations import pieces
from tests.helpers import FIXTURES, make_mesh
from tests.io.cache.test_entries import freeze_stamps

FOLDER, MODEL = FIXTURES / "chats_v1", "HuggingFaceTB/SmolLM2-135M-Instruct"
SECOND_FOLDER = FIXTURES / "chats_v2"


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


def second_sources(monkeypatch):
    monkeypatch.setattr(Tokenizer, "library_digest", property(lambda _: "any version"))
    freeze_stamps(monkeypatch)
    # A kept column is copied to the cache only if its file cannot be read by range.
    records = hg.sources.jsonl(SECOND_FOLDER / "data.jsonl.gz")
    chats = hg.sources.chats(
        records, tokenizer=MODEL, column=["prompt", "chosen"], keep=["meta.score"]
    )
    return chats, hg.sources.preferences(records, tokenizer=MODEL)


@pytest.mark.parametrize("is_warm", [True, False])
def test_the_second_versions_entries_are_used_as_they_are(cache_folder, monkeypatch, is_warm):
    part = "" if is_warm else "tokenizers"
    shutil.copytree(SECOND_FOLDER / "cache" / part, cache_folder / part)
    if is_warm:
        monkeypatch.setattr(Encoder, "encode", None)
        monkeypatch.setattr(ConversationEncoder, "matches_released", None)
        monkeypatch.setattr(kept_columns, "_encode", None)
    chats, pairs = second_sources(monkeypatch)

    (tokenizer_file,) = (SECOND_FOLDER / "cache/tokenizers").glob("?" * 32 + ".json")
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_file))
    prompts = [
        f"<|im_start|>system\nBe kind{END}\n<|im_start|>user\n2+2?{END}\n<|im_start|>assistant\n",
        f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\n",
    ]
    chosen = [[prompts[0], "4" + END, "\n"], [prompts[1], "Hello" + END, "\n"]]
    rejected = [[prompts[0], "5" + END, "\n"], [prompts[1], "No" + END, "\n"]]
    assert [pieces(each, tokenizer) for each in chats] == chosen
    assert [pieces(each["chosen"], tokenizer) for each in pairs] == chosen
    assert [pieces(each["rejected"], tokenizer) for each in pairs] == rejected

    scores = [each["meta.score"] for each in chats]
    assert scores == [3, 0.5]
    assert type(scores[0]) is IntegerAmongFloats
