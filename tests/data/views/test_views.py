"""Splits, groups, maps, zips and kept columns."""

import collections
import datetime
import os
from decimal import Decimal

import grain
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from tests import writers
from tests.data.text.corpus import write_tokenizer
from tests.data.views import data, model
from tests.helpers import logged, make_mesh, whole_of

HALVES = {"a": 0.5, "b": 0.5}
FROZEN_A = [0, 4, 6, 10, 11]  # of the ids 0 to 11, by their text
ONLY_IDS = {"id": "full", "*": "skip"}


def load(source, **options):
    defaults = {"mesh": make_mesh(data=1), "batch_size": 2, "partition": ONLY_IDS}
    return hg.Loader(source, **defaults | options)


def ids(loader):
    return [i for batch in loader for i in whole_of(batch["id"]).tolist()]


def test_where_a_split_puts_an_example_is_frozen():
    numbers = hg.sources.of({"id": np.arange(12)})
    assert data.ids(numbers.split(HALVES, by="id")["a"]) == FROZEN_A
    assert data.ids(numbers.split({"y": 0.7, "x": 0.3}, by="id", seed=5)["x"]) == [2]
    assert data.ids(numbers.split(HALVES, by=None)["a"]) == [1, 2, 5, 6, 10, 11]
    assert data.ids(
        hg.sources.of({"id": np.arange(5000)}).split({"a": 0.001, "b": 0.999}, by=None)["a"]
    ) == [593, 2034, 2370, 2811, 3079]
    assert [i for i in range(12) if model.side_of(i, HALVES) == "a"] == FROZEN_A


def test_a_value_goes_by_its_text_whatever_its_type():
    forms = [
        int,
        float,
        str,
        np.uint8,
        np.float32,
        Decimal,
        lambda i: str(i).encode(),
        np.atleast_1d,
    ]
    for form in forms:
        source = hg.sources.of([{"id": i, "key": form(i)} for i in range(12)])
        assert data.ids(source.split(HALVES, by="key")["a"]) == FROZEN_A
    values = [np.float32(0.1), 0.1, "0.1", -0.0, 0, True, datetime.date(2024, 1, 2)]
    groups = hg.sources.of([{"key": value} for value in values]).groups("key")
    assert {name: len(x) for name, x in groups.items()} == {
        "0": 2,
        "0.1": 3,
        "2024-01-02": 1,
        "True": 1,
    }


def test_without_a_column_the_sizes_are_exact(tmp_path):
    sizes = {"train": 0.6, "eval": 0.1, "test": 0.3}
    sides, expected = (
        data.write(tmp_path, "jsonl")[0].split(sizes, by=None, seed=3),
        model.exact_sides(48, sizes, 3),
    )
    assert {name: len(side) for name, side in sides.items()} == {"train": 29, "eval": 5, "test": 14}
    for name, side in sides.items():
        assert data.ids(side) == [i for i in range(48) if expected[i] == name]


def test_held_out_rows_never_appear_and_new_files_move_nobody(tmp_path):
    def sides():
        found = hg.sources.jsonl(tmp_path / "*.jsonl").split(
            {"train": 0.8, "eval": 0.2}, by="id", seed=3
        )
        return found["train"], data.ids(found["eval"])

    writers.write_jsonl(tmp_path / "m.jsonl", range(10))
    train, held_out = sides()
    assert len(held_out) == 2
    seen = collections.Counter(ids(load(train, shuffle=True, epochs=3)))
    assert seen == {i: 3 for i in range(10) if i not in held_out}
    writers.write_jsonl(tmp_path / "a.jsonl", range(10, 50))
    assert [i for i in sides()[1] if i < 10] == held_out


REFUSED = [
    (lambda x: x.split({"a": 0.5, "b": 0.6}, by=None), "add up to 1.1"),
    (lambda x: x.split({"a": 1, "b": 0}, by=None), "above 0"),
    (
        lambda x: x.split(HALVES, by="score"),
        r"'score' is null in record (3 of .*0|4 of .*[23])\.",
    ),
    (lambda x: x.split(HALVES, by="tokens"), "takes a number or text"),
    (lambda x: x.groups("di"), 'Did you mean "id"|The choices are: id'),
    (lambda x: x.split({"a": 1e-9, "b": 1 - 1e-9}, by="id"), "leaves none for 'a'"),
    (lambda x: x.split(HALVES, by="id")["a"][1:].map(dict).split(HALVES, by="id"), "another seed"),
    (
        lambda x: hg.Pack(x, seq_len=4)[1:].split(HALVES, by=None),
        "packed rows share data.*Split the source first",
    ),
    (lambda x: x.windows(2).split(HALVES, by=None), "windows share data"),
    (
        lambda x: x.select([0, 0, 1, 1]).split(HALVES, by=None),
        "repeats record 0 of .*, at the indices 0 and 1",
    ),
    (lambda x: hg.sources.concat([x, x]).split(HALVES, by=None), "repeats"),
    (lambda x: x[5:5], r"\[5:5\] keeps none of 48"),
    (lambda x: x.select([]), "no indices"),
    (lambda x: x.windows(7, by="episode", across_files=False), "with one 'episode' has 6"),
    (lambda x: hg.sources.zip([x, x[1:]]), r"have \[48, 47\]"),
    (lambda x: hg.sources.zip([x, x[::-1]])[0], "two of the zip's sources give"),
    (lambda x: hg.sources.zip([x, range(48)])[0], "source 1 gives a int"),
    (lambda x: hg.sources.concat(x), "takes a list"),
    (lambda x: x.filter([("id", ">", 0)], version=1), "version is for a function"),
    (lambda x: x.map("upper"), "expected a function"),
    (lambda x: hg.Pack(x, seq_len=4, keep=["di"]), "keep names 'di'"),
    (lambda x: hg.Pack(x, seq_len=4, keep=["inputs"]), "has already"),
    (lambda x: load(x[::-1], shuffle=hg.Blocks(2, 4)), "do not ascend"),
    (lambda x: hg.sources.of(grain.MapDataset.range(3).repeat()), "infinite"),
]


def test_what_would_leak_or_be_empty_is_refused(tmp_path):
    source, _ = data.write(tmp_path, "parquet")
    for make, message in REFUSED:
        with pytest.raises(hg.HostGlobalError, match=message):
            make(source)
    with pytest.raises(IndexError):
        source.select([48])


def test_a_slice_of_a_huge_source_takes_no_memory():
    view = hg.sources.of(range(10**15))[7::3][10**13 :]
    assert (len(view), view[1]) == (len(range(7 + 3 * 10**13, 10**15, 3)), 10 + 3 * 10**13)


def test_a_view_of_a_shuffled_grain_dataset_is_the_same_in_every_epoch():
    source = hg.sources.of(grain.MapDataset.range(20).shuffle(1).map(lambda i: {"id": i}))
    found = ids(load(source.filter([("id", "<", 6)]), epochs=3))
    assert sorted(found) == sorted([*range(6)] * 3)


def test_views_of_a_subclass_have_what_it_gives():
    class Doubled(hg.Pack):
        def __getitem__(self, index):
            return super().__getitem__(index) if isinstance(index, slice) else {"id": 2 * index}

    assert data.ids(Doubled([[1] * 6], seq_len=1)[1:].filter([("id", "<", 7)])) == [2, 4, 6]


@pytest.mark.parametrize("suffix", [x for x in writers.FORMATS if x not in ("jsonl.zst", "tar.gz")])
def test_every_format_has_views(tmp_path, suffix):
    source = writers.read(writers.write(tmp_path, suffix), suffix)
    view = source.filter(lambda x: writers.id_of(x) % 3, version=1)[4:].split(HALVES, by=None)["b"]
    kept = [i for i in range(48) if i % 3][4:]
    expected = [i for i, side in zip(kept, model.exact_sides(len(kept), HALVES)) if side == "b"]
    options = {"shuffle": hg.Blocks(2, 3), "transform": writers.id_of, "partition": "full"}
    assert sorted(np.ravel(list(load(view, **options)))) == expected
    if suffix not in ("idx", "u16"):
        assert writers.id_of(source.groups("id")["31"][0]) == 31


def test_images_are_grouped_by_label_without_being_read(tmp_path, cache_folder):
    for name in ("ant/1.jpg", "ant/2.jpg", "bee/1.jpg"):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(name.encode())
    source = hg.sources.images(tmp_path / "data")
    path.unlink()
    groups = source.groups("label")
    assert ({k: len(x) for k, x in groups.items()}, groups["1"].classes) == (
        {"0": 2, "1": 1},
        ["ant", "bee"],
    )
    assert len(list(cache_folder.glob("views/*"))) == 1
    loader = load(groups["0"], partition={"label": "full", "*": "skip"}, check="shapes")
    assert loader.describe(0)[1]["records"] == [
        {"file": str(tmp_path / "data/ant/2.jpg"), "record": 0}
    ]
    assert loader.find(tmp_path / "data/ant/2.jpg", 0) == [{"step": 0, "row": 1}]
    path.write_bytes(b"back")
    relabelled = hg.sources.images(tmp_path / "data", classes=["bee", "ant"])
    assert len(relabelled.groups("label")["1"]) == 2


def test_a_zip_merges_keys_and_is_filtered_by_any_of_its_sources(tmp_path):
    texts, _ = data.write(tmp_path, "parquet")
    scores = [{"id": i, "rank": -i} for i in range(48)]
    for number, own in enumerate((scores[:30], scores[30:])):
        parquet.write_table(pyarrow.Table.from_pylist(own), tmp_path / f"{number}.scores", 10)
    for other in (hg.sources.parquet(tmp_path / "*.scores"), {"rank": -np.arange(48)}):
        view = hg.sources.zip([texts, other]).filter([("rank", "<", -17), ("episode", "<=", "e5")])
        assert [(x["id"], x["rank"]) for x in view] == [(i, -i) for i in range(18, 36)]
        loader = load(view, shuffle=hg.Blocks(2))
        assert load(view).describe(7)[0]["records"][0]["record"] == 5
        assert sorted(ids(loader)) == list(range(18, 36))


def test_a_state_follows_what_a_view_gives_and_not_how_it_is_written(tmp_path):
    source, _ = data.write(tmp_path, "parquet")
    state = load(source.filter([("id", "<", 10)]).map(lambda x: {"id": x["id"] + 1})).get_state()
    load(source.filter(lambda x: x["id"] <= 9).map(lambda y: {"id": 1 + y["id"]}, 2)).set_state(
        state
    )
    for other in (
        source.filter([("id", "<", 11), ("id", "!=", 9)]).map(lambda x: {"id": x["id"] + 1}),
        source.filter([("id", "<", 10)]).map(lambda x: {"id": x["id"] + 2}),
    ):
        with pytest.raises(hg.StateError):
            load(other).set_state(state)
    assert source[:9].fingerprint != source[1:10].fingerprint


def test_a_state_follows_a_view_of_a_class_with_no_fingerprint():
    class Own:
        def __init__(self, first):
            self.first = first

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"id": self.first + index}

    state = load(hg.sources.of(Own(0))[2:]).get_state()
    with logged() as lines:
        load(hg.sources.of(Own(0))[2:]).set_state(state)
    assert lines == []
    with pytest.raises(hg.StateError):
        load(hg.sources.of(Own(1))[2:]).set_state(state)


@pytest.mark.parametrize("options", [{}, {"workers": 1}], ids=str)
@pytest.mark.parametrize("form", ["parquet", "list"])
def test_a_map_runs_in_the_workers_and_its_failures_name_their_records(tmp_path, form, options):
    def function(example):
        example["id"] += 100
        return {"id": example["id"], "pid": os.getpid() + 0 // int(example["id"] - 125)}

    view = hg.sources.concat([data.write(tmp_path, form)[0][20:].map(function)] * 2)
    with load(view, partition="full", batch_size=4, **options) as loader:
        assert (next(loader)["pid"] == os.getpid()).all() == (not options)
        with pytest.raises(ZeroDivisionError) as raised:
            next(loader)
    assert "index 5" + ", record 5 of" * (form == "parquet") in " ".join(raised.value.__notes__)
    with load(view, batch_size=8, skip_bad=1, with_valid=True, **options) as loader:
        assert next(loader)[0]["id"].tolist() == [120, 121, 122, 123, 124, 0, 126, 127]


def test_keep_may_be_added_in_the_middle_of_a_run_and_needs_no_memory_for_blocks(tmp_path):
    values = {
        "text": ["a b c", "d e"],
        "id": ["x", None],
        "number": pyarrow.array([1, 2], pyarrow.int16()),
        "image": [b"\xff" * 50_000, b""],
        "when": [datetime.datetime(2024, 1, 2, 3), None],
        "meta": [{"box": [0.5, 1]}, {"box": []}],
    }
    parquet.write_table(pyarrow.table(values), tmp_path / "a.parquet")
    texts, names = hg.sources.parquet(tmp_path / "a.parquet"), [*values][1:]
    expected, options = list(texts), {"tokenizer": write_tokenizer(tmp_path), "eos": 0}

    def loader(keep):
        rows = hg.Pack(hg.sources.tokenized(texts, **options), seq_len=16, keep=keep)
        partition = {"*": "full"} | dict.fromkeys(keep, "host")
        return load(rows, batch_size=1, partition=partition, shuffle=True, epochs=None)

    hg.configure(memory="20kB")
    next(before := loader([]))
    (after := loader(["id", "meta.box"])).set_state(before.get_state())
    assert next(after)["id"].value[0] == ["x", None]
    for found, example in zip(hg.sources.tokenized(texts, keep=names, **options), expected):
        assert repr([found[name] for name in names]) == repr([example[name] for name in names])


@pytest.mark.parametrize("form", ["parquet", "jsonl", "list"])
def test_a_zip_checks_the_ids_of_the_text_behind_tokens(tmp_path, form):
    texts = data.write(tmp_path, form)[0]
    documents = hg.sources.tokenized(texts, tokenizer=write_tokenizer(tmp_path), eos=0)[1:]
    scores = [{"id": record["id"], "new": record["id"] % 2} for record in data.RECORDS[1:]]
    assert len(hg.sources.zip([documents, scores]).filter([("new", "==", 1)])) == 24
    scores[30], scores[31] = scores[31], scores[30]
    with pytest.raises(hg.SourceError, match="give 'id', as 31 and 32"):
        hg.sources.zip([documents, scores])


def test_a_newcomers_mistakes_are_named(tmp_path):
    source = data.write(tmp_path, "jsonl")[0]
    with pytest.raises(hg.ConfigError, match="by must be the name of a column"):
        source.split({"a": 0.5, "b": 0.5}, by=["id", "score"])
    with pytest.raises(KeyError, match="while reading record 1 of .*2.jsonl"):
        source.map(lambda x: x["txet"])[21]
    with pytest.raises(TypeError, match="indexed by example"):
        source["id"]
