"""Conversations with images: how full rows are, and how many bytes are read for them.

The conversations have 0 to 4 photographs of varied size, whose tokens are Qwen2-VL's. TRL's
collator needs an older `tokenizers`, so it runs in a process that has the libraries in `oracles`.
"""

import functools
import importlib.util
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.text.images import files
from hostglobal.io.storage.files import metering
from tests.buckets import Bucket
from tests.data.text.images import processors
from tests.data.text.images.pictures import slots_of_the_manual
from tests.data.text.images.test_processors import write_model

COUNT = 6000
PHOTOGRAPHS = 200  # which the conversations share
SEQ_LEN = 4096
COLLATED = 256  # conversations, in batches of `TRL_BATCH`
TRL_BATCH = 8
MEMORY = 160 << 20  # for row groups, which is less than half of what all would take


def write_photographs(folder, rng):
    """JPEGs with sides from 100 to 640 pixels, which compress about as photographs do."""
    names = []
    for number in range(PHOTOGRAPHS):
        width, height = rng.integers(100, 641, 2).tolist()
        coarse = rng.integers(0, 256, (height // 8, width // 8, 3), np.uint8)
        names.append(f"{number}.jpg")
        Image.fromarray(coarse).resize((width, height)).save(folder / names[-1])
    return names


def write_chats(folder):
    """Writes the photographs, and JSONL with their paths. It gives the records."""
    rng = np.random.default_rng(0)
    names = write_photographs(folder, rng)
    text = " ".join(" ".join(topics.values()).split())

    def words(median):
        start = rng.integers(len(text) - 1000)
        size = min(1000, int(median * rng.lognormal(0, 0.7)))
        return {"type": "text", "text": text[start : start + size]}

    records = []
    for _ in range(COUNT):
        images = rng.choice(names, rng.integers(0, 5), replace=False).tolist()
        question = {"role": "user", "content": [*[{"type": "image"}] * len(images), words(80)]}
        answer = {"role": "assistant", "content": [words(200)]}
        records.append({"messages": [question, answer], "images": images})
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return records


def chats_of(records, folder):
    slots = slots_of_the_manual()["qwen2_vl"]
    return hg.sources.chats(records, tokenizer=folder / "model", images=slots)


def collate_as_trl(folder):
    """The tokens of each conversation, and the places in all batches, from TRL's own collator."""
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    collator = DataCollatorForVisionLanguageModeling(
        processors.processor_of("qwen2_vl", str(folder / "model"))
    )
    lines = (folder / "chats.jsonl").read_text().splitlines()[:COLLATED]
    lengths = []
    places = 0
    for first in range(0, COLLATED, TRL_BATCH):
        examples = list(map(json.loads, lines[first : first + TRL_BATCH]))
        for example in examples:
            example["images"] = [Image.open(folder / name) for name in example["images"]]
        mask = collator(examples)["attention_mask"]
        lengths += mask.sum(1).tolist()
        places += mask.numel()
    return {"lengths": lengths, "places": places}


def fill_beside_trl(chats, folder):
    for max_images in (8, 12, 16, None):
        summary = hg.Pack(chats, seq_len=SEQ_LEN, max_images=max_images).summary
        tokens = summary["fill"] * summary["rows"] * SEQ_LEN
        rows_for_images = math.ceil(summary["images"] / (max_images or math.inf))
        allowed = tokens / max(tokens, rows_for_images * SEQ_LEN)
        yield (
            f"With max_images={max_images}, rows of {SEQ_LEN} are {summary['fill']:.1%} full, "
            f"where that allows {allowed:.1%}"
        )

    # A batch of the collator's is as long as its longest conversation.
    lengths = chats.column("len(tokens)")
    padded = lengths[:COLLATED].reshape(-1, TRL_BATCH).max(axis=1).sum() * TRL_BATCH
    how = "by its rule; to run it, install torch and accelerate"
    if all(map(importlib.util.find_spec, ["torch", "accelerate"])):
        paths = os.pathsep.join([str(processors.ORACLES), *sys.path])
        environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "benchmarks.vision", folder]
        subprocess.run(command, env=environment, check=True)
        theirs = json.loads((folder / "trl.json").read_text())
        assert theirs == {"lengths": lengths[:COLLATED].tolist(), "places": padded}
        how = "with the same number of tokens for each conversation"
    fill = lengths[:COLLATED].sum() / padded
    yield f"Batches of {TRL_BATCH} from TRL's collator are {fill:.1%} full, {how}"


def bytes_to_count(folder):
    names = [str(path) for path in folder.glob("*.jpg")]
    with metering() as meter:
        sizes = files.measure_files([files.ImageFile(name, name) for name in names])
    total = sum(size.nbytes for size in sizes)
    return (
        f"Counting sizes reads {meter.nbytes / total:.1%} of JPEGs of {total // len(names):,} bytes"
    )


def only_tokens(row, rng):
    return row["inputs"]


def an_epoch(url, folder):
    hg.configure(memory=MEMORY)
    rows = hg.Pack(chats_of(hg.sources.parquet(url), folder), seq_len=SEQ_LEN, max_images=16)
    options = {"shuffle": hg.Blocks(4), "remainder": "pad", "with_valid": True}
    mesh = hg.make_mesh({"data": -1})
    for _ in hg.Loader(rows, batch_size=8, transform=only_tokens, mesh=mesh, **options):
        pass
    return rows.summary["fill"]


def from_a_bucket(records, folder):
    """Parquet that has the images in it, in row groups of 100, as the hub's datasets do."""
    (folder / "tables").mkdir()
    read = functools.cache(lambda name: {"bytes": (folder / name).read_bytes(), "path": name})
    rows = [record | {"images": list(map(read, record["images"]))} for record in records]
    for number in range(4):
        table = pyarrow.Table.from_pylist(rows[number::4])
        path = folder / f"tables/{number}.parquet"
        parquet.write_table(table, path, row_group_size=100, use_dictionary=False)
    size = sum(path.stat().st_size for path in (folder / "tables").iterdir())

    (folder / "store").mkdir()
    bucket = Bucket(folder / "store")
    try:
        with mock.patch.dict(os.environ, bucket.environment):
            url = bucket.upload(folder / "tables", "tables")
            epoch = functools.partial(an_epoch, url, folder)
            chats_of(hg.sources.parquet(url), folder)  # so that tokenizing is not counted
            for hosts in (1, 2):
                bucket.proxy.reset()
                fill, *_ = hg.testing.run_hosts(epoch, hosts=hosts)
                yield (
                    f"An epoch of {size / 1e6:.0f} MB of Parquet, by 4 lanes on {hosts} host(s) "
                    f"of {MEMORY >> 20} MiB, fetches {bucket.proxy.bytes() / size:.2f} times "
                    f"that; rows are {fill:.1%} full"
                )
    finally:
        bucket.close()


def run(rounds, folder):
    """Its figures are counts, which do not vary, so it has no rounds and no comparisons of time."""
    write_model(folder / "model", "qwen2_vl")
    records = write_chats(folder)
    with mock.patch.dict(os.environ, HOSTGLOBAL_CACHE=str(folder / "cache")):
        start = time.perf_counter()
        chats = chats_of(hg.sources.jsonl(folder / "chats.jsonl"), folder)
        seconds = time.perf_counter() - start
        return [], [
            f"{COUNT:,} conversations with {chats.summary['images']:,} images take {seconds:.1f} s",
            *fill_beside_trl(chats, folder),
            bytes_to_count(folder),
            *from_a_bucket(records, folder),
        ]


if __name__ == "__main__":
    Path(sys.argv[1], "trl.json").write_text(json.dumps(collate_as_trl(Path(sys.argv[1]))))
