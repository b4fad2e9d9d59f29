"""A shard's key has nothing of other parts, and entries under its released spelling are used."""

import json
import shutil

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.tokenizer import Tokenizer
from hostglobal.io.cache.keys import text_of
from tests.data import joined
from tests.helpers import FIXTURES
from tests.io.cache.corpus import files_of
from tests.io.cache.test_entries import freeze_stamps

RELEASED = FIXTURES / "joined_keys"


@pytest.mark.parametrize("has_manifests", [True, False])
def test_what_a_release_cached_for_a_concat_and_a_zip_is_used(
    has_manifests, cache_folder, monkeypatch
):
    shutil.copytree(RELEASED / "cache", cache_folder)
    if not has_manifests:
        shutil.rmtree(cache_folder / "manifests")
    freeze_stamps(monkeypatch)
    monkeypatch.setattr(Tokenizer, "library_digest", property(lambda _: "any version"))
    monkeypatch.setattr(Encoder, "encode", None)
    folders = [cache_folder / kind for kind in ("views", "kept", "packed")]
    frozen = list(map(files_of, folders))

    expected = json.loads((RELEASED / "examples.json").read_text())
    for _ in range(2):  # the second start goes by what the first one noted
        for name, source in joined.sources(FIXTURES).items():
            examples = [{key: np.asarray(row[key]).tolist() for key in row} for row in source]
            assert examples == expected[name]
    assert list(map(files_of, folders)) == frozen


def shout(example):
    return {"text": example["text"].upper()}


def parts_in(folder, count):
    parts = []
    for number in range(count):
        path = folder / f"{number:03}.jsonl"
        if not path.exists():
            path.write_text(json.dumps({"text": f"part {number}", f"key {number}": 0}))
        parts.append(hg.sources.jsonl(path))
    return parts


def test_adding_a_part_to_a_concat_tokenizes_only_that_part(tmp_path, cache_folder):
    def tokenize(count):
        texts = hg.sources.concat(parts_in(tmp_path, count)).map(shout, version=1)
        hg.sources.tokenized(texts, tokenizer=FIXTURES / "text_v1/tokenizer.json", eos=0)
        return len(list(cache_folder.glob("tokenized/*.bin")))

    assert [tokenize(count) for count in (2, 3, 5)] == [2, 3, 5]


def test_a_key_does_not_grow_with_the_parts_of_a_concat(tmp_path):
    def first_key(count):
        texts = hg.sources.concat(parts_in(tmp_path, count)).map(shout, version=1)
        return text_of(dataset_of(texts).shard(0).derived_key("any step"))

    assert first_key(2) == first_key(20)
