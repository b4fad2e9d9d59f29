"""JSON's values come as they were written, from files of JSON and from Arrow's columns of it."""

import gzip
import json
import tracemalloc

import datasets
import jax
import numpy as np
import pandas
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import hostglobal as hg
from hostglobal.data.formats.arrow.common_types import as_one_batch
from hostglobal.data.sources.source import dataset_of
from tests.data.text.corpus import encoder, write_jsonl, write_tokenizer
from tests.helpers import make_mesh, whole_of
from tests.writers import compressed

LONG_ID = 1_790_000_000_000_000_001
ARGUMENTS = [
    {"port": 8080, "to": "a", "body": "b", "sizes": [1, 2], "grid": [[1], [2.5]]},
    {"port": 2.5, "body": "c", "to": "d", "sizes": [1, 2.5], "flags": [True, 1], "none": None},
]


def printed(value):
    """A value as JSON, which shows the order of keys and whether a number is a float."""
    return json.dumps(value, default=lambda numbers: numbers.tolist())


def write_tables(folder, *columns):
    """A source of one Parquet file for each column, which is named x."""
    for number, column in enumerate(columns):
        parquet.write_table(pa.table({"x": column}), folder / f"{number}.parquet")
    return hg.sources.parquet(folder / "*.parquet")


def test_nested_numbers_and_keys_are_as_written(tmp_path):
    records = [{"calls": [each], "call": {"port": each["port"]}} for each in ARGUMENTS]
    source = hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", records))
    assert printed(list(source)) == json.dumps(records)


def test_nested_integers_among_floats_lift_as_floats_on_any_hosts(tmp_path, run_hosts):
    # The first batch has only integers, and so has the first host's half of the second.
    numbers = [1, 2, 3, 4, 5, 6, 7, 0.5]
    records = [{"meta": {"w": n, "v": [n, 1]}, "boxes": [{"xy": [n, 1]}]} for n in numbers]
    path = write_jsonl(tmp_path / "a.jsonl", records)

    def host():
        mesh = make_mesh(data=2)
        found = []
        for batch in hg.Loader(hg.sources.jsonl(path), batch_size=4, mesh=mesh):
            leaves = jax.tree.leaves(batch)
            found.append([(leaf.dtype.name, whole_of(leaf).tolist()) for leaf in leaves])
        return found

    def batch_of(some):
        pairs = ("float32", [[n, 1] for n in some])
        return [pairs, pairs, ("float32", some)]

    assert [host(), *run_hosts(host)] == [[batch_of(numbers[:4]), batch_of(numbers[4:])]] * 3
    assert hg.sources.jsonl(path).read_batch([0, 1])["meta"]["w"].dtype == np.float64


@pytest.mark.parametrize(
    "nest", [lambda n: n, lambda n: [n], lambda n: [n, 0.5], lambda n: {"of": n}]
)
@pytest.mark.parametrize("long_id", [LONG_ID, -LONG_ID, 2**53 + 1, 2**70 + 1])
def test_a_float_in_another_file_rounds_no_long_integer(tmp_path, nest, long_id):
    write_jsonl(tmp_path / "a.jsonl", [{"id": nest(long_id)}])
    write_jsonl(tmp_path / "b.jsonl", [{"id": nest(5.0)}])
    assert printed(hg.sources.jsonl(tmp_path / "*.jsonl")[0]["id"]) == json.dumps(nest(long_id))


def test_long_ids_beside_a_float_are_exact_in_filters_and_batches(tmp_path):
    ids = [LONG_ID - 1, LONG_ID, 5.0]
    records = [{"id": each} for each in ids]
    for given in (hg.sources.jsonl(write_jsonl(tmp_path / "a", records)), records, {"id": ids}):
        source = hg.sources.of(given)
        assert printed(source.read_batch([0, 1, 2])["id"]) == json.dumps(ids)
        assert len(source.filter([("id", "==", LONG_ID)])) == 1


def test_structs_keep_their_own_files_order_and_still_stack(tmp_path):
    rows = [{"to": 1, "body": {"z": 2, "a": 3}}, {"body": {"a": 4, "z": 5}, "to": 6}]
    source = write_tables(tmp_path, rows[:1], rows[1:])
    parts = [hg.sources.parquet(tmp_path / f"{number}.parquet") for number in range(2)]
    for each in (source, hg.sources.concat(parts)):
        seen = []

        def note(example, rng, seen=seen):
            seen.append(printed(example["x"]))
            return example

        options = {"batch_size": 2, "mesh": make_mesh(data=2)}
        (batch,) = hg.Loader(each, **options)
        assert batch["x"]["body"]["a"].tolist() == [3, 4]
        list(hg.Loader(each, transform=note, **options))
        assert set(seen) == set(map(json.dumps, rows))


def test_a_structs_integers_stay_so_beside_a_file_of_floats(tmp_path):
    def column(number, kind):
        call = pa.struct({"n": kind, "sizes": pa.list_(kind)})
        row = {"calls": [{"n": number, "sizes": [number]}], "w": number}
        return pa.array([row], pa.struct({"calls": pa.list_(call), "w": kind}))

    source = write_tables(tmp_path, column(3, pa.int32()), column(2.5, pa.float64()))
    assert printed(source[0]["x"]) == '{"calls": [{"n": 3, "sizes": [3]}], "w": 3}'
    assert printed(source.read_batch([0, 1])["x"]["w"]) == "[3.0, 2.5]"
    assert [shard.key.respelled for shard in dataset_of(source).shards] == [("x",), ()]


@pytest.mark.parametrize(("fields", "respelled"), [("ab", ()), ("ba", ("x",))])
def test_only_a_struct_out_of_order_is_respelled(tmp_path, fields, respelled):
    from_parquet = write_tables(tmp_path, [[dict.fromkeys(fields, 1)]])
    feather.write_feather(parquet.read_table(tmp_path / "0.parquet"), tmp_path / "0.arrow")
    for source in (from_parquet, hg.sources.arrow(tmp_path / "0.arrow")):
        assert dataset_of(source).shards[0].key.respelled == respelled


def test_hugging_faces_json_comes_as_values(tmp_path):
    records = [
        {"calls": ARGUMENTS, "meta": {"z": 1}, "text": "one"},
        {"calls": [], "meta": {"z": 2}, "text": None},
    ]
    features = {"calls": datasets.List(datasets.Json())}
    features |= dict.fromkeys(["meta", "text"], datasets.Json())
    dataset = datasets.Dataset.from_list(records, datasets.Features(features))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    table = dataset.data.table
    for source in (
        hg.sources.parquet(tmp_path / "a.parquet"),
        hg.sources.arrow(tmp_path / "saved"),
        hg.sources.of(table),
        hg.sources.of(table.to_pandas(types_mapper=pandas.ArrowDtype)),
    ):
        assert printed(list(source)) == json.dumps(records)
        assert dataset_of(source).schema.json_paths == {("calls",), ("meta",), ("text",)}
        assert len(source.filter([("meta.z", "==", 2)])) == 1

    partition = {"meta": "full", "*": "host"}
    (batch,) = hg.Loader(table, batch_size=2, mesh=make_mesh(data=2), partition=partition)
    assert batch["meta"]["z"].tolist() == [1, 2]


def test_json_stays_values_in_a_type_that_must_be_cast():
    column = pa.array(['{"a": 1}'], pa.string_view()).cast(pa.json_(pa.string_view()))
    batch = as_one_batch([pa.record_batch({"x": column})])
    assert list(hg.sources.of(batch)) == [{"x": {"a": 1}}]


def test_a_data_frames_dicts_gain_no_keys_and_its_gaps_are_none():
    records = [{"calls": [ARGUMENTS[0]], "tools": ["f"]}, {"calls": [ARGUMENTS[1]]}]
    source = hg.sources.of(pandas.DataFrame(records))
    assert printed(list(source)) == json.dumps([records[0], records[1] | {"tools": None}])


def test_a_data_frame_of_arrows_structs_keeps_their_integers():
    calls = pa.list_(pa.struct({"y": pa.int64(), "x": pa.int64()}))
    table = pa.table({"calls": pa.array([[{"y": 1}], [{"x": 2}]], calls)})
    source = hg.sources.of(table.to_pandas(types_mapper=pandas.ArrowDtype))
    assert printed(source[0]["calls"]) == '[{"y": 1, "x": null}]'
    assert dataset_of(source).schema.fills_nulls


# Files that are one object.

RECORDS = [{"n": 1, "text": 'a "], \\'}, {"n": 2, "text": "é}"}, {"n": 3, "text": "[{,"}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.json.gz"])
@pytest.mark.parametrize("indent", [None, 2])
def test_records_under_a_key_are_refused_until_it_is_named(tmp_path, name, indent):
    whole = {"info": {"data": 1}, "data": RECORDS, "Rest": RECORDS[:1]}
    content = json.dumps(whole, indent=indent, ensure_ascii=False).encode()
    path = tmp_path / name
    path.write_bytes(compressed(content, path.suffix))
    with pytest.raises(hg.SourceError, match=f"{name} is one JSON object.*field='data'"):
        hg.sources.jsonl(path)
    assert list(hg.sources.jsonl(path, field="data")) == RECORDS
    assert list(hg.sources.jsonl(path, field="Rest")) == RECORDS[:1]
    assert list(hg.sources.jsonl(path, field=False)) == [whole]


def test_each_field_of_a_file_has_its_own_tokens(tmp_path):
    path = write_jsonl(tmp_path / "a.json", [{"Train": [{"text": "a"}], "test": [{"text": "b"}]}])
    tokenizer = write_tokenizer(tmp_path)
    for field, text in (("Train", "a"), ("test", "b")):
        texts = hg.sources.jsonl(path, field=field)
        (document,) = hg.sources.tokenized(texts, tokenizer=tokenizer, eos=None)
        assert document["tokens"].tolist() == encoder()(text)

    (tmp_path / "a.yaml").write_text("source: {kind: jsonl, path: a.json, field: Train}")
    options = {"batch_size": 1, "mesh": make_mesh(data=1), "partition": "host"}
    (batch,) = hg.load_config(tmp_path / "a.yaml").loader(**options)
    assert batch["text"].value.tolist() == ["a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"Data": [{"n": 1}]}', "has no field 'data'. Did you mean \"Data\""),
        ('{"data": {"n": 1}}', "is not a list"),
        ('[{"n": 1}]', "leave out field="),
        ('{"data": [{"n": 1}]}\n{"data": [{"n": 2}]}', "line 2: .*Extra data"),
        ('{"data": [{"n": 1}], "more": [', "Expecting ',' or '}'"),
        ('{"other": 1 "data": [{"n": 1}]}', "has no field"),
        ('{"data": [{"n": 1}] [{"n": 2}]}', "Expecting ','"),
        ('{"data": ["text"]}', "a record is an object"),
    ],
)
def test_a_field_that_does_not_hold_the_records_is_named(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(hg.SourceError, match=message):
        hg.sources.jsonl(tmp_path / "a.json", field="data")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "list"])
def test_a_table_that_pandas_wrote_whole_is_refused(tmp_path, orient):
    frame = pandas.DataFrame(RECORDS)
    path = tmp_path / "a.json"
    is_dict = orient == "list"
    path.write_text(json.dumps(frame.to_dict(orient)) if is_dict else frame.to_json(orient=orient))
    with pytest.raises(hg.SourceError, match="looks like a table") as refusal:
        hg.sources.jsonl(path)

    # Only this orient has a list of records, so only its error may suggest a field.
    if orient == "table":
        assert "field='data'" in str(refusal.value)
        assert [row["n"] for row in hg.sources.jsonl(path, field="data")] == [1, 2, 3]
        return
    assert "field='" not in str(refusal.value)
    assert 'orient="records", lines=True' in str(refusal.value)
    frame.to_json(path, orient="records", lines=True)
    assert list(hg.sources.jsonl(path)) == RECORDS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"messages": [{"role": "user", "content": "Hi"}]}'),
        ("a.json", '{"id": 1, "tags": ["a", "b"], "meta": {"by": "me"}}'),
        ("a.json", '[{"data": [{"n": 1}]}]'),
        ("a.jsonl", '{"text": "Hi", "spans": [{"start": 0}]}'),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1, 2]}'),
    ],
)
def test_one_record_is_not_taken_for_a_table(tmp_path, caplog, name, text):
    (tmp_path / name).write_text(text)
    (example,) = hg.sources.jsonl(tmp_path / name)
    assert printed(example) == text.strip("[]")
    assert not caplog.text


def test_a_short_file_is_a_table_only_if_it_is_unlike_the_others(tmp_path):
    write_jsonl(tmp_path / "a.json", [{"spans": RECORDS}] * 2)
    write_jsonl(tmp_path / "b.json", [{"spans": RECORDS}])
    assert len(hg.sources.jsonl(tmp_path / "*.json")) == 3
    write_jsonl(tmp_path / "c.json", [{"data": RECORDS}])
    with pytest.raises(hg.SourceError, match="c.json is one JSON object"):
        hg.sources.jsonl(tmp_path / "*.json")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_indented_objects_are_a_record_each(tmp_path, count, line_end):
    text = "\n".join(json.dumps(record, indent=2) for record in RECORDS[:count])
    (tmp_path / "a.json").write_text("\ufeff" + text, newline=line_end)
    assert list(hg.sources.jsonl(tmp_path / "a.json")) == RECORDS[:count]


# Records that swell when they are parsed.


@pytest.mark.parametrize("form", [b'{"a": [%b{}]}', b'[{"a": [%b{}]}]', b'{\n"a": [%b{}]}'])
def test_a_record_of_millions_of_objects_is_refused_before_it_is_parsed(tmp_path, form):
    content = form % (b"{}," * 5_000_000)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(content, 1))
    tracemalloc.start()
    try:
        with pytest.raises(hg.SourceError, match="a.jsonl.gz, line 1: .*millions of values"):
            hg.sources.jsonl(tmp_path / "a.jsonl.gz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 150e6  # the objects alone would take 360 MB


def test_a_text_that_only_looks_like_millions_of_objects_is_read(tmp_path):
    text = '"' + "{}," * 5_000_000
    assert hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", [text]))[0] == {"text": text}
