"""Streams that the third release (commit 35c2557) could make, through its public API alone.

`python -m tests.release.write_3`, run on that commit, wrote everything in
`tests/fixtures/release_3/` except `loaders.yaml` and `.gitattributes`. That folder never changes.
The programs here may take only the edits that the changelog gives users.
"""

import shutil

import numpy as np

import hostglobal as hg
from tests.release.streams import FIXTURES, mesh
from tests.release.streams_2 import copy_with_fixed_times

FOLDER = FIXTURES / "release_3"
OPTIONS = {"batch_size": 4, "shuffle": True, "seed": 5, "epochs": None}
ON_HOST = {"partition": "host"}
SIZES = {"train": 0.75, "eval": 0.25}


# Sources. Each function takes the folder of data.


def table(data, **options):
    return hg.sources.parquet(data / "table-*.parquet", **options)


def lines(data):
    return hg.sources.jsonl(data / "lines-*.jsonl")


def tokenize(data, source, **options):
    options = {"tokenizer": data / "plain", "eos": "<eos>"} | options
    return hg.sources.tokenized(source, **options)


def chats(data, name="chats.jsonl", **options):
    return hg.sources.chats(hg.sources.jsonl(data / name), tokenizer=data / "chat", **options)


def pairs(data):
    return hg.sources.preferences(hg.sources.jsonl(data / "pairs.jsonl"), tokenizer=data / "chat")


def is_long(example):
    return len(example["text"]) > 12


def doubled(example):
    return {"id": example["id"], "text": 2 * example["text"]}


def chain(data):
    texts = table(data).filter([("score", ">=", 1)]).split(SIZES, by="id")["train"]
    documents = tokenize(data, texts).filter([("len(tokens)", ">", 3)])
    return hg.Pack(documents, seq_len=16, keep=["id"])


def mix_by_tokens(data, **options):
    parts = {
        "table": hg.Pack(tokenize(data, table(data)[:10]), seq_len=16),
        "lines": hg.Pack(
            tokenize(data, lines(data)[10:]), seq_len=16, method="fit", too_long="split"
        ),
        "short": hg.Pack(tokenize(data, table(data)[20:22]), seq_len=16),
    }
    weights = {0: {"table": 1, "lines": 1, "short": 2}, 10: {"table": 1, "lines": 3, "short": 2}}
    caps = {"short": 1, "table": 1.5}
    return hg.Mix(parts, weights=weights, unit="tokens", max_epochs=caps, label="part", **options)


def mix_of_documents(data):
    parts = {"long": tokenize(data, table(data).map(doubled, version=1))}
    parts["short"] = tokenize(data, lines(data))
    return hg.Mix(parts, temperature=2, unit="tokens")


def many_stages(**options):
    """Without `exact`, each of these stages rounds the rare part down."""
    parts = {"common": np.arange(100), "other": np.arange(200, 230), "rare": np.arange(900, 909)}
    weights = {2 * i: {"common": 5 + i % 3, "other": 3, "rare": 1} for i in range(40)}
    return hg.Mix(parts, weights=weights, **options)


SIDE = {"tokens": 0, "loss_mask": False}
PAD_CHATS = {"pad": hg.Pad(SIDE, lengths=(64, 128))}
PAD_TOKENS = {"pad": hg.Pad({"tokens": 0}, lengths=(8, 16, 32, 128))}
BUDGET = PAD_TOKENS | {"batch_size": hg.Budget(256, multiple=2)}

# For each stream: how to make its source, and what its loader needs beyond OPTIONS.
STREAMS = {
    "csv": (lambda d: hg.sources.csv(d / "rows.csv"), ON_HOST),
    "tsv_with_types": (lambda d: hg.sources.csv(d / "rows.tsv.gz", types={"id": "str"}), ON_HOST),
    "text_by_line": (lambda d: hg.sources.text(d / "prose.txt"), ON_HOST),
    "text_by_paragraph": (lambda d: hg.sources.text(d / "prose.txt", by="paragraph"), ON_HOST),
    "arrow_file": (lambda d: hg.sources.arrow(d / "file.arrow"), ON_HOST),
    "arrow_stream": (lambda d: hg.sources.arrow(d / "stream.arrow"), ON_HOST),
    "mds": (lambda d: hg.sources.mds(d / "mds", columns=["id", "text"]), ON_HOST),
    "folder_column": (lambda d: hg.sources.parquet(d / "hive", columns=["id", "lang"]), ON_HOST),
    "blocks_of_arrow": (
        lambda d: hg.sources.arrow([d / "file.arrow", d / "stream.arrow"]),
        ON_HOST | {"shuffle": hg.Blocks(2)},
    ),
    "slice": (lambda d: table(d)[3:25:2], ON_HOST),
    "select": (lambda d: lines(d).select([7, 7, 1, 20, 3, 15]), ON_HOST),
    "filter": (
        lambda d: table(d).filter([[("meta.tag", "in", ["a", "in"])], [("id", "<", 4)]]),
        ON_HOST,
    ),
    "filter_by_function": (lambda d: lines(d).filter(is_long, version=1), ON_HOST),
    "map": (lambda d: lines(d).map(doubled), ON_HOST),
    "split_by_id": (lambda d: lines(d).split(SIZES, by="id", seed=2)["eval"], ON_HOST),
    "split_by_position": (lambda d: table(d).split(SIZES, by=None)["train"], ON_HOST),
    "groups": (lambda d: hg.Mix(table(d, columns=["id", "episode"]).groups("episode")), {}),
    "windows": (
        lambda d: table(d, columns=["id", "episode"]).windows(3, by="episode", stride=2),
        {},
    ),
    "concat": (
        lambda d: hg.sources.concat(
            [
                table(d, columns=["id", "text"])[:9],
                hg.sources.csv(d / "rows.csv", columns=["id", "text"]),
            ]
        ),
        ON_HOST,
    ),
    "zip": (
        lambda d: hg.sources.zip(
            [lines(d), hg.sources.csv(d / "rows.csv", columns=["id", "rank"])]
        ),
        ON_HOST,
    ),
    "blocks_of_a_filter": (
        lambda d: table(d).filter([("score", ">=", 2)]),
        ON_HOST | {"shuffle": hg.Blocks(2)},
    ),
    "chain": (chain, {"partition": {"*": "full", "id": "host"}}),
    "tokenized_csv": (lambda d: tokenize(d, hg.sources.csv(d / "rows.csv"), keep=["id"]), ON_HOST),
    "joined": (
        lambda d: tokenize(d, lines(d), column=["text", "answer"], train_on="answer", joined=True),
        ON_HOST,
    ),
    "mix_by_tokens": (mix_by_tokens, {}),
    "mix_of_documents": (mix_of_documents, PAD_TOKENS),
    "many_stages": (lambda _, **options: many_stages(**options), {}),
    "many_exact_stages": (lambda _: many_stages(exact=True), {}),
    "chats": (chats, PAD_CHATS),
    "chats_last": (lambda d: chats(d, train_on="last"), PAD_CHATS),
    "packed_chats": (lambda d: hg.Pack(chats(d), seq_len=128, method="fit"), {}),
    "pairs": (pairs, {"pad": hg.Pad({"chosen": SIDE, "rejected": SIDE}, lengths=(64,))}),
    "budget": (lambda d: tokenize(d, lines(d)), BUDGET),
}

# Streams that a default has changed since. Each function takes the edit that spells the old rule.
WITH_OLD_RULES = {
    "cut_chats": (lambda d, **edit: hg.Pack(chats(d), seq_len=32, **edit), {"method": "concat"}),
    "unused_labels": (
        lambda d, **edit: hg.Pack(hg.sources.jsonl(d / "labelled.jsonl"), seq_len=8, **edit),
        {"mask": False},
    ),
    "no_start_token": (
        lambda d, **edit: hg.Pack(
            tokenize(d, lines(d), tokenizer=d / "adds_bos", **edit), seq_len=16
        ),
        {"bos": None},
    ),
    "end_token_in_text": (
        lambda d, **edit: hg.Pack(
            tokenize(d, hg.sources.jsonl(d / "special.jsonl"), **edit), seq_len=8
        ),
        {"special": "token"},
    ),
}

# Streams whose released examples were wrong. They go on by `changed-data`.
WERE_WRONG = {
    "system_column": (lambda d: chats(d, "with_system.jsonl"), PAD_CHATS),
    "whole_numbers_in_calls": (lambda d: chats(d, "calls.jsonl"), PAD_CHATS),
    "turn_without_loss": (lambda d: chats(d, "without_loss.jsonl"), PAD_CHATS),
}


def load(source, options=(), **more):
    return hg.Loader(source, mesh=mesh(), **OPTIONS | dict(options) | more)


def open_stream(name, data):
    make, options = STREAMS[name]
    return load(make(data), options)


def lay_out(folder):
    """Copies the data and the YAML file. Git keeps no times, so they are set here."""
    copy_with_fixed_times(FOLDER / "data", folder / "data")
    shutil.copy(FOLDER / "loaders.yaml", folder)


def write_results(folder, data, after_step=lambda step: None):
    """A job of 8 steps that commits after every other one. Its first notes are all None."""
    rows = table(data, columns=["id", "text"])
    options = {"partition": {"id": "full", "text": "host"}, "remainder": "pad", "with_valid": True}
    loader = load(rows, options, epochs=1, shuffle=False)
    with hg.Results(folder, loader, every=2, version="v1") as results:
        for step, (batch, valid) in enumerate(results):
            own_ids = hg.own_rows(batch["id"], valid).tolist()
            notes = [f"#{number}" if number >= 8 else None for number in own_ids]
            results.write(batch | {"half": batch["id"].astype("bfloat16") / 2, "note": notes})
            after_step(step)
    return results.summary
