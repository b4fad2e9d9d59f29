"""A file's key has how the settled schema changes its values, and nothing else of other files."""

import json
import shutil

import pyarrow as pa
import pytest
from pyarrow import csv

import hostglobal as hg
from hostglobal.data.text.tokenizer import Tokenizer
from tests import writers
from tests.data.formats import widened
from tests.helpers import FIXTURES
from tests.io.cache.corpus import files_of
from tests.io.cache.test_entries import freeze_stamps
from tests.laws.records import write

TOKENIZER = FIXTURES / "text_v1/tokenizer.json"
RELEASED = FIXTURES / "widened_keys"


def printed(example):
    return {"text": " ".join(f"{key}={value}" for key, value in example.items())}


@pytest.fixture
def add_file(tmp_path, cache_folder):
    """Adds a file of one record, tokenizes all the files, and says how many that took work for."""

    def add(name, record, *, function=printed, **options):
        path = tmp_path / name
        kind = path.suffix[1:]
        if kind == "jsonl":
            write(path, [record])
        elif kind == "csv":
            csv.write_csv(pa.Table.from_pylist([record]), path)
        else:
            write(path, pa.table({key: pa.array([value]) for key, value in record.items()}))

        before = set(cache_folder.glob("tokenized/*.bin"))
        texts = getattr(hg.sources, kind)(tmp_path / f"*.{kind}", **options)
        if function is not None:
            texts = texts.map(function, version=1)
        hg.sources.tokenized(texts, tokenizer=TOKENIZER, eos=0)
        return len(set(cache_folder.glob("tokenized/*.bin")) - before)

    return add


@pytest.mark.parametrize("kind", widened.FORMATS)
def test_a_new_file_redoes_only_those_whose_numbers_it_widens(add_file, kind):
    one = 1 if kind in ("jsonl", "csv") else pa.scalar(1, pa.int32())
    assert add_file(f"b.{kind}", {"x": 0.5, "y": one}) == 1
    assert add_file(f"c.{kind}", {"x": one, "y": one}) == 1
    assert add_file(f"d.{kind}", {"x": 0.5, "y": 0.5}) == 3  # the 1 of the others becomes 1.0
    assert add_file(f"a.{kind}", {"x": one, "y": one}) == 1


@pytest.mark.parametrize("kind", ["csv", "parquet", "arrow"])
def test_a_first_file_with_its_columns_in_another_order_redoes_no_other(add_file, kind):
    assert add_file(f"b.{kind}", {"x": 0.5, "y": "b"}) == 1
    assert add_file(f"a.{kind}", {"y": "a", "x": None}) == 1


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_type_for_a_column_of_nulls_redoes_nothing_but_a_new_field_does(add_file, kind):
    assert add_file(f"a.{kind}", {"note": None, "meta": {"x": 1}}) == 1
    assert add_file(f"b.{kind}", {"note": "b", "meta": {"x": 1}}) == 1
    assert add_file(f"c.{kind}", {"note": "c", "meta": {"x": 1, "y": 2}}) == 3


def test_floats_in_a_key_that_is_not_read_redo_nothing(add_file):
    assert add_file("a.jsonl", {"text": "a", "x": 1}, columns=["text"]) == 1
    assert add_file("b.jsonl", {"text": "b", "x": 0.5}, columns=["text"]) == 1


def test_an_extra_key_redoes_the_other_files_once_and_only_after_a_map(add_file):
    assert [add_file(f"{name}.jsonl", {"text": name}) for name in "abc"] == [1, 1, 1]
    # The others' examples gain a None, which a function can see.
    assert add_file("d.jsonl", {"text": "d", "extra": 1}) == 4
    assert add_file("e.jsonl", {"text": "e", "extra": 0.5}) == 2  # itself, and the 1 of d

    assert add_file("f.jsonl", {"text": "f"}, function=None) == 6
    assert add_file("g.jsonl", {"text": "g", "more": 1}, function=None) == 1


@pytest.mark.parametrize("has_manifests", [True, False])
def test_what_a_release_cached_under_the_types_of_all_files_is_used(
    has_manifests, cache_folder, monkeypatch
):
    shutil.copytree(RELEASED / "cache", cache_folder)
    if not has_manifests:
        shutil.rmtree(cache_folder / "manifests")
    freeze_stamps(monkeypatch)
    monkeypatch.setattr(Tokenizer, "library_digest", property(lambda _: "any version"))
    monkeypatch.setattr(Tokenizer, "encode", None)
    frozen_views = files_of(cache_folder / "views")

    expected = json.loads((RELEASED / "tokens.json").read_text())
    for _ in range(2):  # the second start goes by what the first one noted
        assert {kind: widened.tokens_of(FIXTURES, kind) for kind in widened.FORMATS} == expected
    assert files_of(cache_folder / "views") == frozen_views


@pytest.mark.parametrize("suffix", ["tfrecord", "array_record"])
def test_raw_records_and_parsed_ones_do_not_share_their_tokens(tmp_path, suffix):
    folder = writers.write(tmp_path / "data", suffix, [3, 4])

    def documents(paths, *, raw):
        texts = hg.sources.records(paths, raw=raw)[1:]
        return hg.sources.tokenized(texts, tokenizer=TOKENIZER, eos=0, bad="drop")

    with pytest.raises(hg.SourceError, match="is a bytes, not a dict"):
        documents(folder / f"00000.{suffix}", raw=True)
    assert len(documents(folder, raw=False)) == 6
    with pytest.raises(hg.SourceError, match="is a bytes, not a dict"):
        documents(folder, raw=True)
