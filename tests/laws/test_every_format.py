"""The same records give the same examples, views, tokens and masks from every format.

The list of records is the oracle. A format is only given records that it can store.
"""

import json
import random

import pandas
import pyarrow as pa
import pytest

import hostglobal as hg
from tests.laws import records as laws

COUNT = 24
FILTERS = [
    [("score", ">=", 2)],
    [("id", ">", 2**60 + 11)],
    [("note", "==", None)],
    [("meta.rank", "in", [1, 3]), ("len(text)", ">", 8)],
    [[("len(messages)", "==", 2)], [("meta.by", "!=", "me")]],
]


def random_records(rng, make_arguments):
    records = []
    for number in range(COUNT):
        record = {
            "id": 2**60 + number,
            "text": laws.random_text(rng),
            "answer": laws.random_text(rng),
            "score": rng.choice([1, 2, 2.5]),
            "meta": {"rank": rng.randint(1, 3), "by": rng.choice(["me", "you"])},
            "messages": laws.random_messages(rng, make_arguments),
        }
        if number % 3:
            record["note"] = [laws.random_text(rng)]
        records.append(record)
    return records


def table_of(records, *, has_json):
    """Its messages are JSON, or else structs."""
    messages = [record["messages"] for record in records]
    if has_json:
        texts = [list(map(json.dumps, each)) for each in messages]
        column = pa.array(texts).cast(pa.list_(pa.json_()))
    else:
        column = pa.array(messages, laws.messages_type(pa.struct(laws.ARGUMENT_TYPES)))
    others = {
        "id": pa.int64(),
        "text": pa.string(),
        "answer": pa.string(),
        "score": pa.float64(),
        "meta": pa.struct({"rank": pa.int64(), "by": pa.string()}),
        "note": pa.list_(pa.string()),
    }
    return pa.Table.from_pylist(records, pa.schema(others)).append_column("messages", column)


def sources_of(records, folder, *, has_json):
    """Each format's source, by name."""
    table = table_of(records, has_json=has_json)
    sources = {"DataFrame": hg.sources.of(pandas.DataFrame(records))}
    for kind, written in (("jsonl", records), ("parquet", table), ("arrow", table)):
        first = laws.write(folder / f"0.{kind}", written[:10])
        second = laws.write(folder / f"1.{kind}", written[10:])
        sources[kind] = getattr(hg.sources, kind)([first, second])
    return sources


def without_nulls(value):
    """A struct cannot tell a null from a key that is absent."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def facts_of(source, tokenizer, *, has_json):
    """All that must not depend on the format."""

    def ids_of(view):
        return [int(example["id"]) for example in view]

    def shown(example):
        columns = [example.get(name) for name in ("id", "text", "meta", "note", "messages")]
        return float(example["score"]), laws.printed(
            columns if has_json else without_nulls(columns)
        )

    facts = {"examples": list(map(shown, source))}
    for conditions in FILTERS:
        facts[f"filter {conditions}"] = ids_of(source.filter(conditions))
    for by in ("id", "text", None):
        facts[f"split by {by}"] = ids_of(source.split({"a": 0.5, "b": 0.5}, by=by)["a"])
    facts["groups"] = {name: ids_of(view) for name, view in source.groups("score").items()}
    facts["texts"] = laws.text_tokens(
        source, tokenizer, column=["text", "answer"], train_on="answer"
    )
    facts["chats"] = laws.chat_tokens(source, tokenizer)
    return facts


@pytest.mark.parametrize(("seed", "has_json"), [(0, False), (1, True)])
def test_the_same_records_give_the_same_from_every_format(tmp_path, seed, has_json):
    make_arguments = laws.free_arguments if has_json else laws.typed_arguments
    records = random_records(random.Random(seed), make_arguments)
    tokenizer = laws.byte_tokenizer(tmp_path)
    expected = facts_of(hg.sources.of(records), tokenizer, has_json=has_json)

    differences = []
    for name, source in sources_of(records, tmp_path, has_json=has_json).items():
        found = facts_of(source, tokenizer, has_json=has_json)
        differences += [(name, fact) for fact in expected if found[fact] != expected[fact]]
    assert differences == []
