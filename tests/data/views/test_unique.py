"""`unique`, against a Python set."""

import pickle
import random
import shutil

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.views import unique
from tests.data.text import corpus
from tests.data.views import chains, data, model
from tests.helpers import make_mesh


def firsts(values):
    seen = set()
    indices = []
    for index, value in enumerate(values):
        if value not in seen:
            seen.add(value)
            indices.append(index)
    return indices


def write(folder, **texts_by_file):
    """Each letter is a text, whose id is its file's name and its place there."""
    for name, texts in texts_by_file.items():
        ids = [f"{name}{number}" for number in range(len(texts))]
        table = pyarrow.table({"id": ids, "text": list(texts)})
        parquet.write_table(table, folder / f"{name}.parquet")
    return hg.sources.parquet(folder / "*.parquet")


def ids(source):
    return [example["id"] for example in source]


@pytest.mark.parametrize("form", data.FORMATS)
def test_the_first_example_of_each_value_is_kept_in_any_view(tmp_path, form):
    root, all_items = data.write(tmp_path, form)
    for seed in range(4):
        source, items = chains.chain(random.Random(seed), root, all_items)
        for by in ("id", "episode", "len(text)"):
            kept = firsts(model.value_of(example, by) for example, _ in items)
            assert ids(source.unique(by)) == [items[index][0]["id"] for index in kept]


def test_repeats_are_found_across_the_pieces_of_a_long_file(tmp_path, monkeypatch):
    monkeypatch.setattr(unique, "_COMPARED_AT_ONCE", 7)
    texts = [str(number) for number in np.random.default_rng(0).integers(4000, size=7000)]
    kept = write(tmp_path, a=texts)[5::2].unique("text")
    assert kept.column("id").tolist() == [f"a{5 + 2 * i}" for i in firsts(texts[5::2])]


def test_tokens_are_unique_by_their_text_or_by_themselves(tmp_path):
    texts = write(tmp_path, a=["one", "two", "one"], b=["two", "three"])
    tokenizer = corpus.write_tokenizer(tmp_path)
    documents = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=corpus.END)
    for by in ("text", "tokens"):
        assert documents.unique(by).column("id").tolist() == ["a0", "a1", "b1"]
    assert documents.column("len(tokens)").tolist() == [len(each["tokens"]) for each in documents]


def test_values_are_equal_by_what_they_hold():
    equal_values = [
        [7, 7.0, np.int8(7)],
        ["7", np.str_("7")],
        [b"7"],
        ["7\0"],
        [2**60],
        [2**60 + 1],
        [0.5, np.float32(0.5)],
        [float("inf")],
        [[1, 2], np.array([1, 2]), np.array([1.0, 2.0])],
        [[[1], [2]]],
        [["a", "b"]],
        [["a', 'b"]],
        [{"a": 1, "b": "x"}, {"b": "x", "a": 1, "c": None}],
        [np.datetime64("2024-01-02"), np.datetime64("2024-01-02T00:00")],
        # numpy would print these two alike.
        [np.zeros(2000)],
        [np.eye(2000)[1000]],
    ]
    records = [{"id": i, "x": value} for i, values in enumerate(equal_values) for value in values]
    assert ids(hg.sources.of(records).unique("x")) == list(range(len(equal_values)))


def test_what_has_no_value_to_compare_is_refused():
    source = hg.sources.of([{"x": 1.0, "y": object()}, {"x": np.nan, "y": object()}])
    with pytest.raises(hg.SourceError, match="'x' is null in example 1"):
        source.unique("x")
    assert len(source.filter([("x", "!=", None)]).unique("x")) == 1
    with pytest.raises(hg.SourceError, match="cannot compare a value of type object"):
        source.unique("y")
    with pytest.raises(hg.SourceError, match="no such column"):
        source.unique("z")


def test_a_files_entry_depends_on_earlier_files_and_on_no_later_one(tmp_path, cache_folder):
    assert ids(write(tmp_path, b="xyx", c="zy").unique("text")) == ["b0", "b1", "c0"]
    entries = set((cache_folder / "views").iterdir())
    assert ids(write(tmp_path, d="xw").unique("text")) == ["b0", "b1", "c0", "d1"]
    assert len(set((cache_folder / "views").iterdir()) - entries) == 1
    assert ids(write(tmp_path, a="z").unique("text")) == ["a0", "b0", "b1", "d1"]
    assert ids(write(tmp_path, a="wxy").unique("text")) == ["a0", "a1", "a2", "c0"]


def test_a_warm_start_reads_nothing_and_a_lost_entry_is_built_again(
    tmp_path, cache_folder, monkeypatch
):
    source = write(tmp_path, a="xy", b="x", c="zy")
    source.unique("text")
    with monkeypatch.context() as patch:
        patch.setattr(unique, "_rows_of", None)
        view = pickle.loads(pickle.dumps(source.unique("text")))
    shutil.rmtree(cache_folder / "views")
    assert ids(view) == ["a0", "a1", "c0"]


def test_too_many_examples_are_refused_before_any_is_read():
    with pytest.raises(hg.ConfigError, match="memory for 204,522,252 examples.* to 6009MiB"):
        hg.sources.of(range(300_000_000)).unique("x")

    source = hg.sources.of({"x": np.arange(100) % 3})
    hg.configure(memory="2099B")
    with pytest.raises(hg.ConfigError, match="memory for 99 examples.* to 1MiB"):
        source.unique("x")
    hg.configure(memory="1MiB")
    assert len(source.unique("x")) == 3


def test_it_is_a_step_in_yaml_but_not_within_a_rolling(tmp_path):
    write(tmp_path, a="xy", b="yz")
    path = tmp_path / "data.yaml"
    source = "kind: parquet, paths: '*.parquet', then: [unique: {by: text}]"
    path.write_text(f"batch_size: 3\npartition: host\nsource: {{{source}}}")
    with hg.load_config(path).loader(mesh=make_mesh(data=1)) as loader:
        assert list(next(loader)["id"].value) == ["a0", "a1", "b1"]

    def wave(paths):
        return hg.sources.parquet(paths).unique("text")

    rolling = hg.Rolling(tmp_path / "*.parquet", wave)
    options = {"batch_size": 1, "epochs": None, "partition": "host", "mesh": make_mesh(data=1)}
    refusal = pytest.raises(hg.ConfigError, match="unique looks at all the files together")
    with refusal, hg.Loader(rolling, **options) as loader:
        next(loader)
