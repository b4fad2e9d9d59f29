"""The same records give the same tokens and masks from every format, as far as it stores them."""

import json
import random

import datasets
import pandas
import pyarrow
import pytest
from pyarrow import feather, parquet

import hostglobal as hg
from tests.data.text.chat.chatml import END, TOKENIZER, chats, targets
from tests.data.text.chat.conversations import CHATML, assistant, call, pieces, reply, user
from tests.data.text.corpus import write_jsonl

TEMPLATE = "{{ tools | tojson }}{{ mood }}" + CHATML


def calling(**arguments):
    return {"messages": [user("a"), assistant("", tool_calls=[call(1, "f", **arguments)])]}


def printed(*all_arguments):
    return [[f"<call>f{arguments}</call>{END}"] for arguments in all_arguments]


def random_records(seed):
    """Only what a struct can store: keys have one order, and each key has one type."""
    rng = random.Random(seed)
    values = {"to": "é", "port": 8080, "body": [1, 2], "share": 2.5, "on": True}
    values["inner"] = {"z": 1, "a": "x"}

    def record(number):
        # The first record has every key, since it sets the struct's order.
        def has():
            return number == 0 or rng.random() < 0.5

        arguments = {key: value for key, value in values.items() if has()}
        if "share" in arguments and number:
            arguments["share"] = 3.0
        messages = [*calling(**arguments)["messages"], reply(1, "f", "r"), assistant("b")]
        if has():
            messages[1]["loss"] = False
        columns = {"system": "s", "chat_template_kwargs": {"mood": "calm"}}
        columns["tools"] = [{"name": "f", "limits": {"most": 9, **({"least": 1} if has() else {})}}]
        return {"messages": messages} | {name: each for name, each in columns.items() if has()}

    return [record(number) for number in range(12)]


@pytest.mark.parametrize("seed", range(2))
def test_every_format_gives_the_tokens_and_masks_of_the_list(tmp_path, seed):
    records = random_records(seed)
    table = pyarrow.Table.from_pylist(records)
    parquet.write_table(table, tmp_path / "a.parquet")
    feather.write_feather(table, tmp_path / "a.arrow")
    sources = {
        "jsonl": hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", records)),
        "parquet": hg.sources.parquet(tmp_path / "a.parquet"),
        "arrow": hg.sources.arrow(tmp_path / "a.arrow"),
        "table": table,
        "dataset": datasets.Dataset.from_list(records),
        "frame of records": pandas.DataFrame(records),
        "frame of a file": pandas.read_parquet(tmp_path / "a.parquet"),
    }

    def found(source):
        return [pieces(each, TOKENIZER) for each in chats(source, template=TEMPLATE)]

    expected = found(records)
    every_argument = json.dumps(records[0]["messages"][1]["tool_calls"][0]["function"]["arguments"])
    assert every_argument.replace("\\u00e9", "é") in expected[0][0]
    for name, source in sources.items():
        assert found(source) == expected, name


def test_json_keeps_its_numbers_and_nulls_beside_other_records_and_other_files(tmp_path):
    records = [calling(n=3), calling(n=2.5), calling(n=[1, 2.5]), calling(n=None)]
    expected = printed('{"n": 3}', '{"n": 2.5}', '{"n": [1, 2.5]}', '{"n": null}')
    lines = hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", records))
    table = pyarrow.Table.from_pylist([calling(x=1), calling(y=2)])
    both = hg.sources.concat([lines, table])
    assert targets(chats(both)) == expected + printed('{"x": 1}', '{"y": 2}')

    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    dataset = datasets.Dataset.from_list(records, features=features)
    parquet.write_table(dataset.data.table, tmp_path / "a.parquet")
    for source in (dataset, hg.sources.parquet(tmp_path / "a.parquet")):
        assert targets(chats(source)) == expected


def test_a_data_frames_whole_floats_stay_floats_where_pandas_widened_nothing():
    frame = pyarrow.Table.from_pylist([calling(x=2.0), calling(x=3.0)]).to_pandas()
    assert targets(chats(frame)) == printed('{"x": 2.0}', '{"x": 3.0}')


def test_an_integer_that_pandas_rounded_is_refused_and_its_table_is_not():
    table = pyarrow.Table.from_pylist([calling(id=2**60 + 1), calling(y="a")])
    with pytest.raises(hg.SourceError, match="pandas may have rounded.* Arrow table"):
        chats(table.to_pandas())
    assert targets(chats(table)) == printed(f'{{"id": {2**60 + 1}}}', '{"y": "a"}')


def test_a_struct_loses_its_nulls_beside_a_file_that_stores_json(tmp_path):
    structs = pyarrow.Table.from_pylist([calling(a=1), calling(b=2)])
    parquet.write_table(structs, tmp_path / "structs.parquet")
    texts = pyarrow.array([[json.dumps(message) for message in calling(c=None)["messages"]]])
    as_json = pyarrow.table({"messages": texts.cast(pyarrow.list_(pyarrow.json_()))})
    parquet.write_table(as_json, tmp_path / "json.parquet")

    parts = [hg.sources.parquet(tmp_path / f"{name}.parquet") for name in ("structs", "json")]
    both = hg.sources.concat(parts)
    assert targets(chats(both)) == printed('{"a": 1}', '{"b": 2}', '{"c": null}')
    assert targets(chats(parts[0])) == printed('{"a": 1}', '{"b": 2}')
