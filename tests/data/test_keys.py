"""A shard's key has nothing of other parts, and entries under its released spelling are used."""

import json
import os
import shutil

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.sources.source import dataset_of
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.tokenizer import Tokenizer
from hostglobal.data.views import versioned
from hostglobal.io.cache.entries import Kind
from hostglobal.io.cache.keys import text_of
from tests.data import joined
from tests.data.text.corpus import write_jsonl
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


def with_the_variable(example):
    return {"text": example["text"], "value": int(os.getenv("VALUE"))}


@pytest.mark.parametrize("searched", [32, 1])
def test_a_functions_samples_are_found_under_their_released_keys(searched, tmp_path, monkeypatch):
    def values_with(value):
        monkeypatch.setenv("VALUE", str(value))
        inner = hg.sources.concat(parts_in(tmp_path, 40))
        mapped = hg.sources.concat([inner]).map(with_the_variable, version=1)
        return list(mapped.groups("value"))

    monkeypatch.setattr(versioned, "_SEARCHED_SHARDS", searched)
    with monkeypatch.context() as as_released:
        as_released.setattr(Kind, "name_of", Kind.released_name_of)
        as_released.setattr(versioned, "_hash_of_key", versioned._hash_of_released_key)
        assert [values_with(2), values_with(7)] == [["2"], ["7"]]
    assert [values_with(7), values_with(5), values_with(2)] == [["7"], ["5"], ["2"]]


def test_blocks_that_are_cut_before_a_filter_are_not_taken_for_those_cut_after_it(tmp_path):
    def rows_by_block(second_part):
        first_part = hg.sources.jsonl(tmp_path / "long.jsonl")
        kept = hg.sources.concat([first_part, second_part]).filter([("is_kept", "==", True)])
        view = hg.sources.concat([kept, table]).filter([("id", ">=", 0)])
        return dataset_of(view).blocks.rows.tolist()

    records = [{"id": number, "is_kept": number % 2 == 0} for number in range(3000)]
    write_jsonl(tmp_path / "long.jsonl", records)
    parquet.write_table(pyarrow.Table.from_pylist(records[:1]), tmp_path / "one.parquet")
    table = hg.sources.parquet(tmp_path / "one.parquet")
    plain = hg.sources.jsonl(write_jsonl(tmp_path / "one.jsonl", records[:1]))

    assert rows_by_block(plain) == [1024, 476, 1, 1]
    assert rows_by_block(table) == [512, 512, 476, 1, 1]
