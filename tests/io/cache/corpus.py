"""A small corpus of text, what it must tokenize to, and ways to watch and harm its cache."""

import collections
import contextlib
import os
from unittest import mock

import numpy as np

import hostglobal as hg
from hostglobal.data.formats.records import by_record
from hostglobal.data.text.encoding import Encoder
from hostglobal.data.text.planner import Planner
from tests.data.text.corpus import PARAGRAPHS, encoder, write_jsonl, write_tokenizer

RECORDS = [{"q": PARAGRAPHS[i][:40], "a": PARAGRAPHS[i + 1][:200]} for i in range(24)]
YAML = """
batch_size: 2
source:
  kind: jsonl
  paths: "*.jsonl"
  then:
    - tokenize: {tokenizer: tokenizer.json, eos: 0, column: [q, a], train_on: a}
    - pack: {seq_len: 256, method: fit}
"""


def write(folder):
    for i in range(2):
        write_jsonl(folder / f"{i}.jsonl", RECORDS[12 * i : 12 * i + 12])
    write_tokenizer(folder)
    (folder / "run.yaml").write_text(YAML)
    return folder / "run.yaml"


def documents(folder):
    options = {"eos": 0, "column": ["q", "a"], "train_on": "a"}
    texts = hg.sources.jsonl(folder / "*.jsonl")
    return hg.sources.tokenized(texts, tokenizer=folder / "tokenizer.json", **options)


def assert_right(source):
    """Against the tokenizer's library, on one text at a time."""
    encode = encoder()
    for record, found in zip(RECORDS, source, strict=True):
        question, answer = encode(record["q"]), [*encode(record["a"]), 0]
        assert found["tokens"].tolist() == question + answer
        assert found["loss_mask"].tolist() == [False] * len(question) + [True] * len(answer)


def all_rows(documents):
    rows = hg.Pack(documents, seq_len=256, method="fit")
    return rows.read_batch(np.arange(len(rows)))


@contextlib.contextmanager
def builds():
    """Counts the files that are indexed, tokenized and packed."""
    counts = collections.Counter()

    def counting(owner, name, what):
        def counted(*args, real=getattr(owner, name)):  # noqa: B008
            counts[what] += 1
            return real(*args)

        return mock.patch.object(owner, name, counted)

    with (
        counting(by_record, "_index", "indexed"),
        counting(Encoder, "encode", "tokenized"),
        counting(Planner, "_plan", "packed"),
    ):
        yield counts


def files_of(cache):
    return {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}


def overwrite(path, at, content):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(content)


HARMS = {
    "zeroed": lambda path, size: path.write_bytes(bytes(size)),
    "a zeroed page": lambda path, size: overwrite(path, size // 2, bytes(min(256, size // 2))),
    "a flipped bit": lambda path, size: overwrite(
        path, size - 2, bytes([path.read_bytes()[-2] ^ 1])
    ),
    "cut": lambda path, size: os.truncate(path, size // 2),
    "emptied": lambda path, size: os.truncate(path, 0),
    "deleted": lambda path, size: path.unlink(),
}
