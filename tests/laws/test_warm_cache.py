"""A warm cache gives what an empty one does, after any edit of a setting, a function or a file.

A *setup* has one value for each of some things that a user can change. A walk starts from a random
setup, and changes each thing in turn, on one cache. After each edit, every step's examples,
fingerprint and summary, or the refusal, must be those of an empty cache. One edit at a time is what
finds a value that a key leaves out.
"""

import csv
import os
import random
import sys
import types

import pyarrow
import pytest
from pyarrow import feather, parquet

import hostglobal as hg
from hostglobal.base.errors import HostGlobalError
from tests.data.text.chat.conversations import CHATML, assistant, spec_with, user
from tests.data.text.corpus import END, write_jsonl, write_tokenizer

FILE_EDITS = {
    # These keep a file's size, and the time never changes.
    "word": ["cat", "Dog", "hen"],
    "first score": [1, 4],
    # These change the schema that is settled for all files.
    "third file": [None, "alike", "float scores", "extra column"],
}
VIEW_EDITS = {
    "conditions": [None, [("score", ">=", 2)], [("score", ">", 2)], [("id", "not in", [3, 14])]],
    "filter's code": ["x['id'] % 5 != LEFT_OUT", "x['id'] % 4 != LEFT_OUT", "is_long(x)"],
    "filter's constant": [0, 1],
    "map's code": ["x['text']", "x['text'].upper()", "shout(x['text'])", "str(x['score'])"],
    "helpers' code": ["'!'", "'?!'"],
    "split": [{"by": "id"}, {"by": "id", "seed": 1}, {"by": None}, {"by": None, "seed": 1}],
    "share": [0.75, 0.6],
    "slice": [slice(None), slice(1, None), slice(None, None, 2)],
}
TOKEN_EDITS = {
    "tokenizer": [{}, {"normalizer": {"type": "Lowercase"}}],
    "special": ["text", "token"],
}
PACKING_EDITS = {
    "keep": [[], ["id"], ["score"]],
    "length filter": [None, [("len(tokens)", ">", 12)]],
    "seq_len": [64, 12],
    "packing": [
        {"method": "concat"},
        {"method": "fit", "too_long": "split"},
        {"method": "fit", "too_long": "truncate", "max_segments": 2},
    ],
    "mask": [{}, {"mask": False}],
}
TEXT_EDITS = {
    "ends": [{"eos": 0}, {"eos": None}, {"eos": 0, "bos": 1}, {"eos": 0, "bos": None}],
    "text columns": [
        {},
        {"column": ["title", "text"], "joined": False},
        {"column": ["title", "text"], "joined": True},
        {"column": ["title", "text"], "train_on": "text"},
    ],
}
CHAT_EDITS = {
    "template": [CHATML, "{{ greeting }}" + CHATML, CHATML.replace("}}\n", "}}:\n")],
    "variables": [{"greeting": "hi"}, {"greeting": "ho"}],
    "train_on": ["assistant", "last", "all", None],
}
COLUMN_EDITS = {"options": [{}, {"columns": ["id", "score", "title", "text", "messages"]}]}
CSV_EDITS = {"options": [{}, {"types": {"score": "float"}}, {"types": {"score": "string"}}]}

# A walk has only the steps whose edits it has, and then tokenizes.
WALKS = {
    "jsonl files": ("jsonl", FILE_EDITS | COLUMN_EDITS),
    "parquet files": ("parquet", FILE_EDITS | COLUMN_EDITS),
    "arrow files": ("arrow", FILE_EDITS | COLUMN_EDITS),
    "csv files": ("csv", FILE_EDITS | CSV_EDITS),
    "views": ("jsonl", VIEW_EDITS),
    "packed text": ("parquet", TOKEN_EDITS | TEXT_EDITS | PACKING_EDITS),
    "chats": ("jsonl", TOKEN_EDITS | CHAT_EDITS),
}
UNEDITED = {
    **{name: values[0] for name, values in (FILE_EDITS | TOKEN_EDITS | TEXT_EDITS).items()},
    "options": {},
    "keep": ["score"],
}

RULES = """
LEFT_OUT = {filter's constant}
def is_long(x): return len(x['text']) + len({helpers' code}) > 12
def shout(text): return text + {helpers' code}
def keeps(x): return {filter's code}
def changed(x): return x | dict(text={map's code})
"""


def records_of(setup, file):
    records = []
    for number in range(10 * file, 10 * file + 10):
        text = f"The {setup['word'] if file == 0 else 'end'}" + " ran" * (number % 4)
        text += END if number % 7 == 0 else ""
        score = setup["first score"] if number == 1 else number % 3 + 2
        record = {"id": number, "score": score, "title": f"Of {number} t", "text": text}
        record["messages"] = [user("Who?"), assistant("I"), user("And?"), assistant(text)]
        if file == 2 and setup["third file"] == "float scores":
            record["score"] += 0.5
        if file == 2 and setup["third file"] == "extra column":
            record["more"] = 1
        records.append(record)
    return records


def write(path, records):
    if path.suffix == ".jsonl":
        write_jsonl(path, records)
    elif path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path, 4, compression="none")
    elif path.suffix == ".arrow":
        feather.write_feather(pyarrow.Table.from_pylist(records), path, "uncompressed")
    else:
        with path.open("w", newline="") as file:
            columns = [name for name in records[0] if name != "messages"]
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(records)


def lay_out(folder, kind, setup):
    """Writes the files that an edit has changed, each with the same time as before."""
    for file in range(3):
        path = folder / f"{file}.{kind}"
        if file == 2 and setup["third file"] is None:
            path.unlink(missing_ok=True)
            continue
        draft = folder / f"new.{kind}"
        write(draft, records_of(setup, file))
        if not path.exists() or path.read_bytes() != draft.read_bytes():
            os.utime(draft, (1_700_000_000, 1_700_000_000))
            draft.replace(path)
        draft.unlink(missing_ok=True)
    spec = spec_with([], special=["<|im_start|>", "<|im_end|>"], merges=60)
    write_tokenizer(folder, spec | setup["tokenizer"])


def with_views(source, setup, monkeypatch):
    # The user's module, as a new run would import it. Its functions keep their version.
    rules = types.ModuleType("rules")
    monkeypatch.setitem(sys.modules, "rules", rules)
    exec(RULES.format_map(setup), vars(rules))

    if setup["conditions"]:
        source = source.filter(setup["conditions"])
    source = source.filter(rules.keeps, version=1).map(rules.changed, version=1)
    sizes = {"train": setup["share"], "eval": round(1 - setup["share"], 2)}
    return source.split(sizes, **setup["split"])["train"][setup["slice"]]


def steps_of(folder, kind, setup, monkeypatch):
    """The source after each step."""
    source = getattr(hg.sources, kind)(folder / f"*.{kind}", **setup["options"])
    yield source
    if "split" in setup:
        source = with_views(source, setup, monkeypatch)
        yield source

    common = {key: setup[key] for key in ("keep", "special")}
    common["tokenizer"] = folder / "tokenizer.json"
    if "template" in setup:
        source = hg.sources.chats(source, **common, **{key: setup[key] for key in CHAT_EDITS})
    else:
        source = hg.sources.tokenized(source, **common, **setup["ends"], **setup["text columns"])
    yield source

    if "packing" in setup:
        if setup["length filter"]:
            source = source.filter(setup["length filter"])
        packing = setup["packing"] | setup["mask"]
        yield hg.Pack(source, seq_len=setup["seq_len"], keep=setup["keep"], **packing)


def plain(value):
    return (value.dtype.str, value.tolist()) if hasattr(value, "dtype") else value


def results(steps, cache):
    hg.configure(cache=cache)
    found = []
    try:
        for source in steps:
            summary = getattr(source, "summary", None)
            examples = [{key: plain(value) for key, value in each.items()} for each in source]
            found.append(repr([examples, source.fingerprint, summary]))
    except HostGlobalError as error:
        # Files are taken in a random order, so the message may name any that is at fault.
        found.append(f"refused: {type(error).__name__}")
    return found


def walk(folder, monkeypatch, kind, edits, seed):
    """Checks the law after each edit. Gives the results of the last step."""
    rng = random.Random(seed)
    setup = UNEDITED | {name: rng.choice(values) for name, values in edits.items()}
    if "third file" in edits:
        setup["third file"] = None  # so that it is added on the way

    last_results = []
    for number, name in enumerate([None, *rng.sample(list(edits), len(edits))]):
        edited = dict(setup)
        if name is not None:
            edited[name] = rng.choice([value for value in edits[name] if value != setup[name]])
        lay_out(folder, kind, edited)
        warm = results(steps_of(folder, kind, edited, monkeypatch), folder / "warm")
        cold = results(steps_of(folder, kind, edited, monkeypatch), folder / f"cold-{number}")
        assert warm == cold, f"after an edit of {name!r}, in {edited}"

        if not cold[-1].startswith("refused"):  # a user would undo such an edit
            setup = edited
            last_results.append(cold[-1])
    return last_results


@pytest.mark.parametrize("name", WALKS)
def test_a_warm_cache_gives_what_an_empty_one_does(tmp_path, monkeypatch, name):
    found = walk(tmp_path, monkeypatch, *WALKS[name], seed=name)
    assert len(set(found)) >= 3  # so the edits changed the result, and were not all refused
