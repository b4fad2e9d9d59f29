"""Wrote `tests/fixtures/release_3/`, once, on commit 35c2557. No test calls it."""

import contextlib
import gzip
import json
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import jax
import pyarrow
from pyarrow import parquet

import hostglobal as hg
from hostglobal.integrations import trainers
from tests.data.text.chat.conversations import CHATML, assistant, call, spec_with, user
from tests.data.text.corpus import write_jsonl
from tests.release import streams_3
from tests.release.streams import FIXTURES, SAVED_AFTER, record
from tests.release.streams_2 import WORDS, WORKING_DIRECTORY, described
from tests.release.streams_3 import FOLDER, STREAMS, WERE_WRONG, WITH_OLD_RULES, load


def row(i):
    return {
        "id": i,
        "text": " ".join(WORDS[(i + j * j) % 8] for j in range(1 + 3 * i % 10)),
        "answer": f" {WORDS[i % 8]}",
        "score": i / 4,
        "episode": i // 6,
        "meta": {"tag": WORDS[i % 5]},
    }


ROWS = [row(i) for i in range(30)]
FILES = [ROWS[:18], ROWS[18:]]


def write_tables(data):
    for number, rows in enumerate(FILES):
        table = pyarrow.Table.from_pylist(rows)
        parquet.write_table(table, data / f"table-{number}.parquet", row_group_size=5)
        write_jsonl(data / f"lines-{number}.jsonl", rows)
        folder = data / "hive" / f"lang={('de', 'en')[number]}"
        folder.mkdir(parents=True)
        parquet.write_table(table.select(["id"]), folder / "0.parquet")
        name, new_writer = [("file", pyarrow.ipc.new_file), ("stream", pyarrow.ipc.new_stream)][
            number
        ]
        with new_writer(data / f"{name}.arrow", table.schema) as writer:
            writer.write_table(table, 5)

    cells = [["id", "text", "rank"], *([str(x["id"]), x["text"], str(x["id"] % 7)] for x in ROWS)]
    (data / "rows.csv").write_text("".join(",".join(line) + "\n" for line in cells))
    tabbed = "".join("\t".join(line) + "\n" for line in cells)
    (data / "rows.tsv.gz").write_bytes(gzip.compress(tabbed.encode(), mtime=0))
    prose = "".join(x["text"] + ("\n\n" if x["id"] % 3 == 1 else "\n") for x in ROWS)
    (data / "prose.txt").write_text(prose)
    shutil.copytree(FIXTURES / "mds/plain", data / "mds")


def write_texts(data):
    def turns(i, **more):
        return [user(WORDS[i % 8]), assistant(f"{i}", **more), user("so?"), assistant(WORDS[i % 5])]

    def with_a_call(i):
        return [user("go"), assistant("", tool_calls=[call(1, "f", n=2.5 if i == 7 else i)])]

    def labelled(i):
        tokens = list(range(i + 1, i + 7))
        return {"tokens": tokens, "labels": [-100, -100, *tokens[2:]]}

    records = {
        "chats": lambda i: {"messages": turns(i)[: 2 + i % 2 * 2]},
        "pairs": lambda i: {"prompt": WORDS[i % 8], "chosen": f"{i}", "rejected": "no"},
        "with_system": lambda i: {"system": "Be brief", "messages": turns(i)},
        "calls": lambda i: {"messages": with_a_call(i)},
        "without_loss": lambda i: {"messages": turns(i, loss=False)},
        "labelled": labelled,
        "special": lambda i: {"text": f"{WORDS[i % 8]}<eos> then {i}"},
    }
    for name, make in records.items():
        write_jsonl(data / f"{name}.jsonl", map(make, range(12)))


def write_tokenizers(data):
    spec = spec_with([], special=["<bos>", "<eos>", "<|im_start|>", "<|im_end|>"], merges=30)
    start = {"SpecialToken": {"id": "<bos>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    start_token = {"id": "<bos>", "ids": [spec["model"]["vocab"]["<bos>"]], "tokens": ["<bos>"]}
    adding = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {"<bos>": start_token},
    }
    specs = {"plain": spec, "chat": spec, "adds_bos": spec | {"post_processor": adding}}
    for name, each in specs.items():
        (data / name).mkdir()
        (data / name / "tokenizer.json").write_text(json.dumps(each))
    (data / "chat/chat_template.jinja").write_text(CHATML)


def facts_of(source, options):
    loader = load(source, options)
    facts = {"described": described(loader)} | record(loader)
    if not isinstance(source, hg.Mix):
        facts |= {"length": len(source), "fingerprint": str(source.fingerprint)}
    return facts | {"summary": getattr(source, "summary", {})}


def write_trainers_state(config):
    """MaxText saves it as JSON, and AXLearn as an array of text, which it pads with spaces."""
    with config.loader("mix_by_tokens") as loader:
        stream = trainers.InStep(loader)
        for _ in range(SAVED_AFTER):
            next(stream)
        (FOLDER / "maxtext_state.json").write_text(json.dumps(stream.state()))
        (FOLDER / "axlearn_state.txt").write_bytes(bytes(trainers.as_array(stream.state())).strip())


def write_half_of_the_results(folder):
    """Two hosts are killed in their sixth step, once their second commit is in place."""

    def die(step):
        if step == 5:
            time.sleep(3)
            os.kill(os.getpid(), signal.SIGKILL)

    with contextlib.suppress(hg.testing.HostExitError):
        hg.testing.run_hosts(streams_3.write_results, args=(folder, FOLDER / "data", die))


def write_fixture(scratch):
    os.environ["HOSTGLOBAL_CACHE"] = str(scratch / "cache")
    (FOLDER / "data").mkdir()
    for write in (write_tables, write_texts, write_tokenizers):
        write(FOLDER / "data")

    streams_3.lay_out(scratch)
    data = WORKING_DIRECTORY / "data"
    changed = {name: (make, {}) for name, (make, _) in WITH_OLD_RULES.items()}
    every = STREAMS | changed | WERE_WRONG
    frozen = {name: facts_of(make(data), options) for name, (make, options) in every.items()}
    write_trainers_state(hg.load_config(WORKING_DIRECTORY / "loaders.yaml"))
    shutil.copytree(scratch / "cache", FOLDER / "cache")
    write_half_of_the_results(FOLDER / "results")
    lines = [f"{json.dumps(k)}:{json.dumps(v, separators=(',', ':'))}" for k, v in frozen.items()]
    (FOLDER / "streams.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        write_fixture(Path(temporary))
