"""Adding a file changes no example or token of another, beyond a wider type that keeps its value.

Each file is opened alone, which is the oracle, and then beside one with other types and keys.
"""

import csv
import random

import numpy as np
import pyarrow as pa
import pytest

import hostglobal as hg
from tests.laws import records as laws

COUNT = 12
LONG_ID = 1_790_000_000_000_000_001


def exact(value):
    """Python's own values, which compare exactly whatever their types. Null fields are left out."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: exact(part) for key, part in value.items() if part is not None}
    return list(map(exact, value)) if isinstance(value, list) else value


def as_text(example):
    return {"text": laws.printed(exact(example["call"]))}


def facts_of(source, tokenizer, *, has_chats):
    """A list for each thing that must not change, with an item for each example."""
    side = source.split({"a": 0.5, "b": 0.5}, by="id")["a"]
    on_that_side = {example["text"] for example in side}
    facts = {
        "examples": [exact(example) for example in source],
        "sides": [example["text"] in on_that_side for example in source],
        "texts": laws.text_tokens(source, tokenizer),
    }
    if has_chats:
        facts["chats"] = laws.chat_tokens(source, tokenizer)
        facts["printed"] = laws.text_tokens(source.map(as_text), tokenizer)
    return facts


def check_neither_changes(opener, paths, tokenizer, *, has_chats):
    alone = {path: facts_of(opener(path), tokenizer, has_chats=has_chats) for path in paths}
    for first, second in (paths, paths[::-1]):
        together = facts_of(opener([first, second]), tokenizer, has_chats=has_chats)
        for fact, found in together.items():
            assert found == alone[first][fact] + alone[second][fact], fact


def test_in_json_lines(tmp_path):
    rng = random.Random(0)
    paths = []
    for name, ids, numbers in (("a", LONG_ID, [1, 8080]), ("b", 5.0, [2.5, 3.0, None])):

        def arguments(rng, numbers=numbers, name=name):
            return {"n": rng.choice(numbers), "list": rng.choices(numbers, k=2), name: 1}

        records = [
            {
                "id": ids + number,
                "text": f"{name}{number} {laws.random_text(rng)}",
                "score": rng.choice(numbers),
                "vector": rng.choices(numbers, k=2),
                "call": {"port": rng.choice(numbers), "ids": [ids]},
                "messages": laws.random_messages(rng, arguments),
                f"only in {name}": number,
            }
            for number in range(COUNT)
        ]
        paths.append(laws.write(tmp_path / f"{name}.jsonl", records))
    check_neither_changes(hg.sources.jsonl, paths, laws.byte_tokenizer(tmp_path), has_chats=True)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_in_tables(tmp_path, kind):
    rng = random.Random(1)
    files = [
        ("a", pa.int32(), [1, 8080], ["to", "n", "list"]),
        ("b", pa.float64(), [2.5, 3.0], ["list", "more", "n", "to"]),
    ]
    paths = []
    for name, number_type, numbers, keys in files:
        types = {"list": pa.list_(number_type)}
        call_type = pa.struct({key: types.get(key, number_type) for key in keys})

        def arguments(rng, numbers=numbers, keys=keys):
            return {key: rng.choice(numbers) for key in keys} | {"list": numbers}

        records = [
            {
                "id": number + COUNT * len(paths),
                "text": f"{name}{number} {laws.random_text(rng)}",
                "note": "b" if name == "b" else None,
                "call": arguments(rng) | {"list": None},
                "messages": laws.random_messages(rng, arguments),
            }
            for number in range(COUNT)
        ]
        schema = {
            "id": number_type,
            "text": pa.string() if name == "a" else pa.large_string(),
            "note": pa.null() if name == "a" else pa.string(),
            "call": call_type,
            "messages": laws.messages_type(call_type),
        }
        table = pa.Table.from_pylist(records, pa.schema(schema))
        paths.append(laws.write(tmp_path / f"{name}.{kind}", table))
    opener = getattr(hg.sources, kind)
    check_neither_changes(opener, paths, laws.byte_tokenizer(tmp_path), has_chats=True)


# The cells of a column in one file, and in another.
CELLS = {
    "integers and floats": (["1", "8080"], ["2.5", "1e3"]),
    "long integers and floats": ([str(LONG_ID), str(LONG_ID + 1)], ["5.0"]),
    "integers and gaps": (["1", str(LONG_ID)], [""]),
    "floats and words": (["1.50", "2"], ["one", "1.50"]),
    "booleans and words": (["True", "False"], ["maybe"]),
    "booleans and integers": (["true", "false"], ["1", "2"]),
    "codes and integers": (["007", "010"], ["7"]),
    "gaps and words": ([""], ["one"]),
}


def write_csv(path, rng, cells):
    rows = [
        [f"{path.stem}-{number}", f"{path.stem}{number} {laws.random_text(rng)}", rng.choice(cells)]
        for number in range(COUNT)
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["id", "text", "x"], *rows])
    return [cell for _, _, cell in rows]


@pytest.mark.parametrize("name", CELLS)
def test_in_csv(tmp_path, name):
    rng = random.Random(name)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    cells = [cell for path, some in zip(paths, CELLS[name]) for cell in write_csv(path, rng, some)]
    tokenizer = laws.byte_tokenizer(tmp_path)
    first, second = (facts_of(hg.sources.csv(path), tokenizer, has_chats=False) for path in paths)
    together = facts_of(hg.sources.csv(paths), tokenizer, has_chats=False)

    assert together["sides"] == first["sides"] + second["sides"]
    assert together["texts"] == first["texts"] + second["texts"]
    # Text is the widest type, and keeps a value if it is the cell as it was written.
    alone = first["examples"] + second["examples"]
    for example, before, cell in zip(together["examples"], alone, cells, strict=True):
        if cell:
            assert example in (before, before | {"x": cell})
        else:
            assert example.get("x") in (None, "")  # a gap, among numbers or among texts
