"""The same records in each format that has columns."""

import gzip
import json

import pyarrow
from pyarrow import parquet

import hostglobal as hg

COUNTS = (20, 0, 7, 21)
RECORDS = [
    {
        "id": i,
        "score": None if i % 7 == 3 else i * 37 % 10 / 2,
        "episode": f"e{i // 6}",
        "meta": None if i % 11 == 5 else {"lang": ["en", "de", "fr"][i % 3]},
        "text": "é" + "word " * (i % 9),
        "tokens": [i + 1] * (2 + i % 5),
    }
    for i in range(sum(COUNTS))
]
FORMATS = ("parquet", "jsonl", "jsonl.gz", "table", "list")


def write(folder, form):
    """The source, and its items for the model."""
    if form in ("table", "list"):
        source = hg.sources.of(RECORDS if form == "list" else pyarrow.Table.from_pylist(RECORDS))
        return source, [(record, (None, i)) for i, record in enumerate(RECORDS)]
    paths = [folder / f"{number}.{form}" for number in range(len(COUNTS))]
    items, schema = items_in(paths), pyarrow.Table.from_pylist(RECORDS).schema
    for path in paths:
        own = [record for record, (file, _) in items if file == str(path)]
        text = "".join(f"{json.dumps(record)}\n" for record in own).encode() + b"\n"
        if form == "parquet":
            parquet.write_table(pyarrow.Table.from_pylist(own, schema), path, 4)
        else:
            path.write_bytes(gzip.compress(text) if form == "jsonl.gz" else text)
    return getattr(hg.sources, form.partition(".")[0])(folder / f"*.{form}"), items


def items_in(paths):
    places = [(str(path), i) for path, count in zip(paths, COUNTS) for i in range(count)]
    return list(zip(RECORDS, places))


def ids(source):
    return [int(example["id"]) for example in source]
