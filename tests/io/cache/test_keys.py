"""Whatever is changed on a warm cache, the result is that of a cold one."""

import os

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from benchmarks.text import write_documents
from tests import writers
from tests.data.text.corpus import tiny_spec, write_jsonl, write_tokenizer
from tests.helpers import FIXTURES, outcome

IDS = [list(range(1, n)) for n in (4, 9, 3, 14, 5, 3)]
RECORDS = [
    {"text": f"The end {i}", "title": "Of it " * i, "tokens": ids, "other": ids[::-1][:4]}
    | {"loss_mask": [x % 2 for x in ids], "flags": [x % 3 == 0 for x in ids]}
    for i, ids in enumerate(IDS)
]


def tokenized(folder, tokenizer="tokenizer.json", **options):
    texts, options = hg.sources.jsonl(folder / "a.jsonl"), {"eos": 0} | options
    return hg.sources.tokenized(texts, tokenizer=folder / tokenizer, **options)


def packed(folder, kind="jsonl", columns=None, **options):
    source = getattr(hg.sources, kind)(folder / f"a.{kind}", columns=columns)
    return hg.Pack(source, **{"seq_len": 8, "method": "concat"} | options)


def packed_text(folder, **options):
    return hg.Pack(tokenized(folder, **options), seq_len=8, method="concat")


def packed_windows(folder, **options):
    source = hg.sources.tokens(folder / "a.u16", **{"seq_len": 4, "dtype": "uint16"} | options)
    return hg.Pack(source, seq_len=6, column="inputs", mask=None)


def tokenized_tfds(folder, split):
    source = hg.sources.tfds(FIXTURES / "tfds/squares", split=split)
    return hg.sources.tokenized(source, tokenizer=folder / "tokenizer.json", eos=0)


def columns(folder, **options):
    return hg.sources.parquet(folder / "a.parquet", **options)


def records(folder, **options):
    return hg.sources.records(folder / "a.tfrecord", **options)


def array_records(folder, **options):
    return hg.sources.records(folder / "a.array_record", **options)


def tokenized_text(folder, kind, name="a.csv", **options):
    source = getattr(hg.sources, kind)(folder / name, **options)
    return hg.sources.tokenized(source, tokenizer=folder / "tokenizer.json", eos=0)


BOTH, FIT = {"column": ["text", "title"]}, {"method": "fit", "too_long": "split"}
OF_TEXT = [
    *({}, {"eos": 1}, {"eos": None}, {"bos": 0}, {"bos": 0, "eos": None}, {"column": "title"}),
    *({"tokenizer": "lower.json"}, {"tokenizer": "fewer.json"}, {"train_on": "text"}, BOTH),
    *({"column": ["title", "text"]}, BOTH | {"train_on": "text"}, BOTH | {"train_on": "title"}),
]
OF_PACKING = [
    *({}, {"seq_len": 7}, {"pad_id": -1}, {"mask": "flags"}, {"columns": ["tokens"]}, FIT),
    *({"column": "other", "columns": ["other"]}, FIT | {"max_segments": 1}),
    *(FIT | {"too_long": each} for each in ("truncate", "drop", "error")),
]
SETTINGS = {
    tokenized: OF_TEXT,
    packed_text: OF_TEXT,
    packed: [*OF_PACKING, *(each | {"kind": "parquet"} for each in OF_PACKING)],
    packed_windows: [{}, {"seq_len": 5}, {"dtype": "uint8"}],
    tokenized_tfds: [{"split": each} for each in ("train[:4]", "train[1:5]", "train[:5]")],
    columns: [{}, {"columns": ["text"]}, {"columns": ["text", "tokens"]}],
    tokenized_text: [
        *({"kind": "text", "by": each} for each in ("line", "paragraph", "file")),
        *(
            {"kind": "csv", "header": each, "delimiter": ","}
            for each in (["text", "x"], ["x", "text"])
        ),
        {"kind": "csv", "header": ["text", "x"], "delimiter": ";"},
        *({"kind": each, "name": "a.jsonl"} for each in ("jsonl", "text")),
    ],
    records: [{}, {"raw": True}],
    array_records: [{}, {"raw": True}],
}


@pytest.fixture
def folder(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet", 2)
    np.arange(30 * 256, 0, -257, dtype=np.uint16).tofile(tmp_path / "a.u16")
    writers.write_tfrecord(tmp_path / "a.tfrecord", range(3))
    writers.write_array_record(tmp_path / "a.array_record", range(3))
    (tmp_path / "a.csv").write_text("a,b;c\nd,e;f\n\ng,h;i\n")
    write_tokenizer(tmp_path)
    write_tokenizer(tmp_path, tiny_spec() | {"normalizer": {"type": "Lowercase"}}, "lower.json")
    write_tokenizer(tmp_path, tiny_spec(2), "fewer.json")
    return tmp_path


def result(make, cache):
    def read():
        hg.configure(cache=cache)
        source = make()
        return repr([list(source), source.fingerprint, source.fingerprint.sample])

    return str(outcome(read))


@pytest.mark.parametrize("make", SETTINGS, ids=lambda make: make.__name__)
def test_each_setting_gives_on_a_warm_cache_what_it_does_on_a_cold_one(folder, make):
    found = []
    for i, options in enumerate(SETTINGS[make]):
        opened = lambda options=options: make(folder, **options)  # noqa: E731
        found.append(result(opened, folder / "warm"))
        assert found[-1] == result(opened, folder / f"cold-{i}")
        assert found[-1].startswith("[[") or options.get("too_long") == "error"
    assert len(set(found)) == len(found)  # so each is a setting that matters


@pytest.mark.parametrize("change", ["size", "time", "place", "companion"])
def test_a_changed_file_gives_on_a_warm_cache_what_it_does_on_a_cold_one(tmp_path, change):
    def write(name, lengths, time):
        tokens = np.arange(sum(lengths), dtype=np.uint16)
        write_documents(tmp_path / name, np.array(lengths), tokens)
        os.utime(tmp_path / f"{name}.bin", (time, time))
        os.utime(tmp_path / f"{name}.idx", (0, 0) if change != "companion" else (lengths[0],) * 2)
        return lambda: hg.Pack(hg.sources.documents(tmp_path / name), seq_len=4)

    before = result(write("a", [3, 5], 0), tmp_path / "warm")
    lengths = [5, 4] if change == "size" else [5, 3]
    make = write("b" if change == "place" else "a", lengths, int(change == "time"))
    assert before != result(make, tmp_path / "warm") == result(make, tmp_path / "cold")
