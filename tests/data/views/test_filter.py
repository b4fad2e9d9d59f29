"""Conditions, and what is cached of functions."""

import datetime
import functools
import importlib
import sys
from decimal import Decimal

import cftime
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.views.condition_values import Unparsed
from tests.data.text.corpus import write_jsonl, write_tokenizer
from tests.data.views import data
from tests.helpers import logged, make_mesh
from tests.io.cache.corpus import HARMS, builds, files_of

DAY = datetime.datetime(2024, 5, 1)
COLUMNS = {
    "id": [0, 1, 2],
    "f32": pyarrow.array([0.1, 0.5, None], pyarrow.float32()),
    "u8": pyarrow.array([0, 255, None], pyarrow.uint8()),
    "big": [2**60, 2**60 + 1, None],
    "flag": [True, False, None],
    "name": ["7", "b", None],
    "kind": pyarrow.array(["x", "y", None]).dictionary_encode(),
    "raw": [b"a", b"\xff", None],
    "when": [DAY, DAY.replace(year=2025), None],
    "price": [Decimal("0.10"), Decimal("2.50"), None],
    "a.b": [1, 2, 3],
    "a": [{"b": 3, "c": [1]}, {"b": 2, "c": []}, None],
}


@pytest.fixture(params=["parquet", "list"])
def source(request, tmp_path):
    parquet.write_table(pyarrow.table(COLUMNS), tmp_path / "a.parquet")
    source = hg.sources.parquet(tmp_path / "a.parquet")
    return source if request.param == "parquet" else hg.sources.of(list(source))


KEPT = [
    (("f32", "==", 0.1), [0]),
    (("f32", "<=", Unparsed("1e-1")), [0]),
    (("f32", "in", [0.1, 1]), [0]),
    (("u8", ">", -1), [0, 1]),
    (("u8", "<", 254.5), [0]),
    (("u8", "<", float("inf")), [0, 1]),
    (("u8", "!=", 0.5), [0, 1, 2]),
    (("u8", "not in", [256, -1, 255.0]), [0, 2]),
    (("u8", "not in", [None, 0]), [1]),
    (("u8", "not in", []), [0, 1, 2]),
    (("big", "==", float(2**60)), [0]),
    (("big", ">", Unparsed(2**60)), [1]),
    (("flag", "==", Unparsed("False")), [1]),
    (("flag", "!=", True), [1, 2]),
    (("name", "=", Unparsed("7")), [0]),
    (("name", "==", None), [2]),
    (("name", "NOT IN", {"b"}), [0, 2]),
    (("kind", "in", np.array(["y"])), [1]),
    (("raw", "==", "a"), [0]),
    (("when", ">", DAY), [1]),
    (("when", "<", Unparsed("2025-01-01")), [0]),
    (("when", "<", "2024-05-01T00:00:01"), [0]),
    (("when", "in", ["2025-05-01"]), [1]),
    (("price", "==", 0.1), [0]),
    (("a.b", "==", 3), [2]),
    (("len(a.c)", "==", 0), [1]),
    (("len(raw)", "!=", None), [0, 1]),
]


def test_each_condition_keeps_the_rows_that_it_says(source):
    for condition, expected in KEPT:
        assert data.ids(source.filter([condition])) == expected, condition


REFUSED = [
    ([("f32", ">=", "3")], "'f32' is of type float32 in (record|example) 0.*with '3'"),
    ([("f32", "!=", Unparsed("high"))], "cannot be compared"),
    ([("name", "not in", ["a", 7])], "cannot be compared with 7"),
    ([("flag", "==", 1)], "cannot be compared"),
    ([("u8", "==", True)], "cannot be compared"),
    ([("when", "!=", DAY.replace(tzinfo=datetime.UTC))], "cannot be compared"),
    ([("when", "<", "2025-01-01T00:00:00Z")], "Give a time with no time zone"),
    ([("when", "<", "01/02/2025")], "such as 2024-05-01T00:00:00"),
    ([("a", "!=", 1)], "len\\(a\\)"),
    ([("len(id)", ">", 0)], "needs text or a list"),
    ([("nmae", "!=", "x")], "no example has the column 'nmae'. Did you mean \"name\""),
    ([("a.d", "!=", 1)], "no example has the column 'a.d'"),
    ([("id", "=>", 1)], "no operator"),
    ([("id", "<", None)], "nulls have no order"),
    ([("name", "in", "abc")], "needs a list"),
    ([("id", "==", [1])], 'use "in"'),
    ([("id", ">")], "a condition is"),
    ([], "list of conditions"),
    ("id > 3", "list of conditions"),
    ([("id", ">", 0), ("u8", "<", 9), ("id", "<", 9)], r"\('u8', '<', 9\) keeps none of the 2 "),
    ([[("id", ">", 5)], [("id", "<", 0)]], r"'>', 5\) keeps none of the 3.*; and \('id', '<'"),
    (lambda example: False, "keeps none of 3"),
]


def test_a_mismatch_is_an_error_and_never_an_empty_view_on_a_warm_cache_too(source):
    for rule, message in REFUSED * 2:
        with pytest.raises(hg.HostGlobalError, match=message):
            source.filter(rule)


def test_a_key_may_be_absent_from_some_files(tmp_path):
    write_jsonl(tmp_path / "0.jsonl", [{"id": 0, "meta": {}}])
    write_jsonl(tmp_path / "1.jsonl", [{"id": 1, "meta": {"n": 2}}, {"id": 2, "meta": {"n": 2.5}}])
    source = hg.sources.jsonl(tmp_path / "*.jsonl")
    assert data.ids(source.filter([("meta.n", "!=", 2)])) == [0, 2]


@pytest.mark.parametrize(
    "content", [b"3\n5\n", b"\xef\xbb\xbf3\r\n\r\n 5 \r\n", b"3\r5", b"3.0\n5e0\n\x1a"]
)
def test_a_file_is_a_list_of_values_that_are_parsed_as_the_column_is(tmp_path, content):
    (path := tmp_path / "ids.txt").write_bytes(content)
    source, _ = data.write(tmp_path, "parquet")
    assert data.ids(source.filter([("id", "in", {"file": path})])) == [3, 5]
    path.write_bytes(content.replace(b"5", b"6"))
    assert data.ids(source.filter([("id", "in", {"file": path})])) == [3, 6]
    path.write_text("3\n5\n", "utf-16")
    with pytest.raises(hg.SourceError, match="ids.txt is not UTF-8"):
        source.filter([("id", "in", {"file": path})])


LIMIT = 0


def below_global(example):
    return example["id"] < LIMIT


def below(example, limit=0):
    return example["id"] < limit


class Below:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, example):
        return example["id"] < self.limit


def by_global(limit):
    global LIMIT
    LIMIT = limit
    return lambda example: below_global(example)


def by_membership(values):
    return lambda example: example["id"] in values


FUNCTIONS = {
    "closure": lambda limit: lambda example: example["id"] < limit,
    "default": lambda limit: lambda example, limit=limit: example["id"] < limit,
    "partial": lambda limit: functools.partial(below, limit=limit),
    "object": Below,
    "method": lambda limit: Below(limit).__call__,
    "a helper's global": by_global,
    "set": lambda limit: by_membership(set(range(limit))),
    "array": lambda limit: by_membership(np.append(np.full(5000, -1), np.arange(limit))),
    "text": lambda limit: [lambda x: x["id"] < 3, lambda x: x["id"] <= 4][limit == 5],
    "no source": lambda limit: eval(f"lambda x: x['id'] < {limit}"),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_function_with_another_value_gives_the_new_result(tmp_path, cache_folder, kind):
    source, _ = data.write(tmp_path, "jsonl")
    with logged() as lines:
        for limit in (3, 5):
            assert data.ids(source.filter(FUNCTIONS[kind](limit), version=1)) == list(range(limit))
        before = files_of(cache_folder)
        assert len(source.filter(FUNCTIONS[kind](3), version=1)) == 3
    assert (lines, files_of(cache_folder)) == ([], before)
    assert len(list(cache_folder.glob("views/*"))) == 2 * len(data.COUNTS)


def test_a_function_is_cached_only_with_a_version_and_by_the_code_that_runs(
    tmp_path, cache_folder, monkeypatch
):
    source, _ = data.write(tmp_path, "jsonl")
    assert len(source.filter(functools.partial(below, limit=2))) == 2
    assert not (cache_folder / "views").exists()
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "edited_rule.py").write_text("def rule(x): return x['id'] < 3\n")
    module = importlib.import_module("edited_rule")
    monkeypatch.delitem(sys.modules, "edited_rule")
    path.write_text("def rule(x): return x['id'] < 10\n")
    assert len(source.filter(module.rule, 1)) == 3
    assert len(source.filter(importlib.import_module("edited_rule").rule, 1)) == 10


def test_a_function_that_fails_or_returns_nothing_names_its_record(tmp_path):
    source = data.write(tmp_path, "jsonl")[0][22:]
    for function in (lambda x: 1 / (int(x["id"]) - 23), lambda x: None if x["id"] == 23 else True):
        for view in (source.filter, lambda f: source.map(f).filter(bool)):
            with pytest.raises((ZeroDivisionError, TypeError)) as raised:
                view(function)
            assert (
                "record 3 of" in raised.value.__notes__[0]
                and "2.jsonl" in raised.value.__notes__[0]
            )


def test_text_is_tokenized_once_and_filtered_often_or_only_where_it_is_kept(tmp_path):
    def tokenized(source):
        return hg.sources.tokenized(source, tokenizer=write_tokenizer(tmp_path), eos=0)

    texts, _ = data.write(tmp_path, "parquet")
    documents = tokenized(texts)
    with builds() as built:
        view = tokenized(texts).filter([("id", "<", 9)]).filter([("len(tokens)", "<", 9)])
        assert len(hg.Pack(view.split({"a": 0.5, "b": 0.5}, by="id")["a"], seq_len=4))
    assert "tokenized" not in built
    assert [len(x["tokens"]) for x in view] == [
        n for x in documents[:9] if (n := len(x["tokens"])) < 9
    ]
    broken = hg.sources.of([{"text": "a"}, {"text": None}, {"text": 7}])
    assert len(tokenized(broken[:1])) == 1
    with pytest.raises(hg.SourceError, match="'text' of example 2 is 7"):
        tokenized(broken.filter([("text", "!=", None)]))


def test_a_block_with_no_kept_example_is_neither_fetched_nor_counted(tmp_path):
    # A cache samples the rows of a whole source once. Opened again, the source holds no block.
    assert data.write(tmp_path, "parquet")[0].fingerprint
    source = hg.sources.parquet(tmp_path / "*.parquet")
    blocks, loads = source._dataset.blocks.decoded, []
    view, load = source.filter([("id", "in", [0, 1, 46, 45])]), blocks.load
    blocks.load = lambda block: loads.append(block) or load(block)
    hg.configure(memory=int(4 * blocks.sizes.max()))
    options = {"batch_size": 2, "mesh": make_mesh(data=1), "partition": {"id": "full", "*": "skip"}}
    options["check"] = "shapes"  # or the first loader would sample rows of the whole source
    with pytest.raises(hg.ConfigError, match="decoded blocks"):
        hg.Loader(source, shuffle=True, **options)
    assert sorted(
        i for x in hg.Loader(view, shuffle=True, **options) for i in x["id"].tolist()
    ) == [0, 1, 45, 46]
    assert set(loads) == {0, 11}


@pytest.mark.parametrize("harm", ["zeroed", "a flipped bit", "cut", "deleted"])
def test_harm_to_a_views_index_or_to_kept_columns_changes_nothing(tmp_path, cache_folder, harm):
    def read():
        texts = hg.sources.parquet(tmp_path / "*.parquet")
        documents = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=0, keep="id")
        return data.ids(documents.filter([("id", ">", 10), ("id", "!=", 30)]))

    data.write(tmp_path, "parquet")
    tokenizer, found = write_tokenizer(tmp_path), [*range(11, 30), *range(31, 48)]
    assert read() == found
    for path in [*cache_folder.glob("views/*"), *cache_folder.glob("kept/*")]:
        if (size := path.stat().st_size) > 1:
            HARMS[harm](path, size)
    assert read() == found


def test_a_helper_that_a_function_imports_for_itself_is_in_its_key(tmp_path, monkeypatch):
    def keep(example):
        from helper_of_a_filter import is_good

        return is_good(example)

    monkeypatch.syspath_prepend(tmp_path)
    source = data.write(tmp_path, "jsonl")[0]
    for limit in (3, 30):
        (tmp_path / "helper_of_a_filter.py").write_text(f"is_good = lambda x: x['id'] < {limit}")
        assert len(source.filter(keep, version=1)) == limit
        del sys.modules["helper_of_a_filter"]


@pytest.mark.parametrize(
    ("name", "content", "form"),
    [
        ("ids.json", '["e1", "e2"]', "JSON"),
        ("ids.txt", '[\n  "e1",\n  "e2"\n]\n', "JSON"),
        ("ids.txt", '"e1"\n"e2"\n', "JSON Lines"),
        ("ids.jsonl", '{"id": "e1"}\n{"id": "e2"}\n', "JSON Lines"),
        ("ids.csv", "e1,leaked\ne2,leaked\n", "a table of several columns"),
    ],
)
def test_a_file_of_values_in_another_form_is_refused(tmp_path, name, content, form):
    source = hg.sources.of(data.RECORDS)
    (tmp_path / name).write_text(content)
    rule = [("episode", "not in", {"file": tmp_path / name})]
    with pytest.raises(hg.SourceError, match=f"{name} is {form}, but .* one on each line"):
        source.filter(rule)

    (tmp_path / name).write_text("e1\ne2\n")
    assert data.ids(source.filter(rule)) == [*range(6), *range(18, 48)]


def test_a_bare_value_may_have_quotes_or_brackets(tmp_path):
    titles = ['"Heroes"', "[untitled]", "{8F2A}", "a, b", "kept"]
    (tmp_path / "titles.txt").write_text("\n".join(titles[:4]))
    source = hg.sources.of([{"title": title} for title in titles])
    kept = source.filter([("title", "not in", {"file": tmp_path / "titles.txt"})])
    assert list(kept) == [{"title": "kept"}]


def test_a_list_that_leaves_nothing_out_gets_no_message(tmp_path):
    source = data.write(tmp_path, "parquet")[0]
    with logged() as lines:
        assert len(source.filter([("episode", "not in", ["of another corpus"])])) == 48
    assert lines == []


def test_yamls_text_none_is_refused_only_where_it_must_mean_a_null():
    def kept(values, written=Unparsed("None")):  # noqa: B008
        source = hg.sources.of([{"licence": value} for value in values])
        return [example["licence"] for example in source.filter([("licence", "!=", written)])]

    with pytest.raises(hg.ConfigError, match="write a null as null"):
        kept(["MIT", None])
    assert kept(["MIT", None], written=None) == ["MIT"]
    assert kept(["MIT", "None", None]) == ["MIT", None]
    assert kept(["MIT"]) == ["MIT"]


def test_numpys_times_are_compared_with_iso_text_without_rounding():
    days = np.array(["2024-01-01", "2024-01-02"], "datetime64[D]")
    source = hg.sources.of([{"id": i, "day": day} for i, day in enumerate(days)])
    assert data.ids(source.filter([("day", "<", "2024-01-02T00:00:00")])) == [0]
    assert data.ids(source.filter([("day", "in", ["2024-01-01T12:00", "2024-01-02"])])) == [1]
    for text in ("now", "2024-01-02T00:00:00+01:00"):
        with pytest.raises(hg.ConfigError, match="cannot be compared"):
            source.filter([("day", "<", text)])


def cftime_of(day):
    return cftime.DatetimeAllLeap(*map(int, day.split("-")))


@pytest.mark.parametrize("spell", [np.datetime64, str, cftime_of])
def test_a_year_or_a_month_is_refused_where_it_could_be_all_of_it_or_its_start(spell):
    days = ["2019-12-31", "2020-02-01", "2020-02-29", "2021-01-01"]
    source = hg.sources.of([{"day": spell(day)} for day in days])
    for unclear in [("<=", "2020"), (">", "2020-02"), ("!=", "2020"), ("not in", ["2020-02"])]:
        with pytest.raises(hg.ConfigError, match="all of that period, or only its first instant"):
            source.filter([("day", *unclear)])
    assert len(source.filter([("day", ">=", "2020"), ("day", "<", "2021")])) == 2


def test_a_column_of_months_takes_a_month():
    for months in (np.array(["2020-01", "2020-02"], "datetime64[M]"), ["2020-01", "2020-02"]):
        assert len(hg.sources.of({"month": months}).filter([("month", "<=", "2020-01")])) == 1
