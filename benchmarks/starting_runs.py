"""One start of one loader, in a process of its own. starting.py runs this, and reads its report.

A peer runs it in its own environment, so nothing is imported until it is known whose turn it is.
Each loader is a function that imports all that it will need, and returns a function that starts it.
That lets the imports be timed apart, even those that a library would put off until its first batch.

All make the same thing of a folder of Parquet files: batches of shuffled rows, cut from documents
that are laid end to end. A batch has `inputs`, `targets` and `positions`.
"""

import importlib
import json
import math
import os
import sys
import time
from pathlib import Path

LENGTH = 2048
ROWS = 32
EOS = 50256
STEP_SECONDS = 0.05
LEAVES = ("inputs", "targets", "positions")


def hostglobal(job):
    import jax
    import pyarrow.parquet  # noqa: F401
    import tokenizers  # noqa: F401

    import hostglobal as hg
    from hostglobal import Loader, Pack, Rolling, sources

    jax.set_mesh(hg.make_mesh({"data": -1}))

    def rows(files):
        texts = sources.parquet(files)
        documents = sources.tokenized(
            texts, tokenizer=job["tokenizer"], eos=EOS, special="text", bad="drop"
        )
        return Pack(documents, seq_len=LENGTH, method="concat")

    def start(files):
        source = Rolling(f"{job['corpus']}/*.parquet", rows, files=files)
        loader = Loader(source, batch_size=ROWS, shuffle=True, epochs=None)
        if "state" in job:
            loader.set_state(job["state"])
        return loader

    return start


def zephon(job):
    import numpy as np
    import pyarrow.parquet  # noqa: F401
    import tokenizers
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    has_transformers = tokenizers.__version__.startswith("0.")
    if has_transformers:
        from transformers import AutoTokenizer, GPT2Tokenizer  # noqa: F401

    def start(runner, threads, fetched_at_once, shuffle):
        if has_transformers:
            tokenizer = {"tokenizer_id": os.path.dirname(job["tokenizer"])}
        else:
            tokenizer = {"tokenizer": CompiledTokenizer(job["tokenizer"])}
        # A block is as large as a row group, so that a fetch decodes only one or two of those.
        order = {"file": {"shuffle_within_shard": True}, "block": {"shuffle_block_size": 1000}}
        dataset = Dataset.from_path("text", job["corpus"])
        work = StaticMixtureWorkSource([dataset], {"text": 1.0}, **order[shuffle])
        pipeline = (
            Pipeline(work)
            .fetch(parallelism=threads, max_batch=fetched_at_once)
            .tokenize(
                **tokenizer,
                field="text",
                special_tokens="eos",
                add_attention_mask=False,
                parallelism=threads,
            )
            .pack_flat(LENGTH + 1, algorithm="wrap")
            .batch(ROWS)
            .options(runner=runner, auto_validation="off")
        )
        for batch in pipeline:
            leaves = batch.to_training(dtype=np.int32)
            yield shifted(leaves["input_ids"], leaves["positions"])

    return start


def litdata(job):
    import pyarrow.parquet  # noqa: F401
    from litdata.pipeline import Pipeline
    from litdata.streaming.item_loader import ParquetLoader

    importlib.import_module(job["setting"]["library"])

    def start(library, lanes, threads):
        pipeline = Pipeline.from_path(
            job["corpus"], num_lanes=lanes, item_loader=ParquetLoader(columns=["text"])
        )
        pipeline = (
            pipeline.tokenize(litdata_tokenizer(library, job["tokenizer"]), eos_token_id=EOS)
            .pack(LENGTH + 1, drop_remainder=True)
            .batch(ROWS, drop_last=True)
            .with_runtime(runner="auto", num_workers=threads)
        )
        for batch in pipeline:
            yield shifted(batch["input_ids"], batch["position_ids"])

    return start


def litdata_tokenizer(library, path):
    """The tokenizer, by one of the libraries for which litdata has a fast path."""
    module = importlib.import_module(library)
    if library == "tokenizers":
        return module.Tokenizer.from_file(path).compile()
    if library == "fastokens":
        return module.Tokenizer.from_file(path)
    return module.Tokenizer(path)


class CompiledTokenizer:
    """`tokenizers` 1.x, which `transformers` cannot use, in the shape that Zephon calls."""

    name_or_path = None
    eos_token = eos_token_id = pad_token = pad_token_id = EOS

    def __init__(self, path):
        import tokenizers

        self._compiled = tokenizers.Tokenizer.from_file(path).compile()

    def __deepcopy__(self, memo):
        return self  # Zephon's threads then share it, and the words that it has seen

    def __call__(self, texts, **options):
        import numpy as np

        encodings = self._compiled.encode_batch(texts, add_special_tokens=False)
        return {"input_ids": [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]}


def shifted(tokens, positions):
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "positions": positions[:, :-1]}


def peak_mib():
    """The most memory that this process has had. Unlike `getrusage`, it leaves out its parent's."""
    with open("/proc/self/status") as status:
        line = next(line for line in status if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def train(batches, steps):
    """A loop whose step is a sleep. It gives its last batch, its seconds, and those in `next`."""
    in_next = 0.0
    began = time.perf_counter()
    for _ in range(steps):
        asked = time.perf_counter()
        batch = next(batches)
        in_next += time.perf_counter() - asked
        time.sleep(STEP_SECONDS)
    return batch, time.perf_counter() - began, in_next


def main(job):
    """Does a job, and writes its report, and its first and last batches, to the job's folder."""
    report = {}

    def note(event):
        # The parent read the same clock, so that Python's own start counts too.
        report[event] = time.monotonic() - job["launched_at"]

    start = {"hostglobal": hostglobal, "zephon": zephon, "litdata": litdata}[job["loader"]](job)
    import numpy as np

    note("imports")
    batches = start(**job["setting"])
    first = next(batches)
    np.asarray(first["inputs"])  # waits until a JAX array is ready
    note("first batch")

    last = first
    if "tokens" in job:
        for _ in range(math.ceil(job["tokens"] / (ROWS * LENGTH)) - 1):
            last = next(batches)
        np.asarray(last["inputs"])
        note("tokens")
    if "steps" in job:
        last, report["loop"], report["in next"] = train(batches, job["steps"])
    report["peak"] = peak_mib()
    if job.get("saves_state"):
        report["state"] = batches.get_state()
        last = next(batches)  # with which a restore must begin

    folder = Path(job["folder"])
    np.savez(folder / "batches", **{name: np.stack([first[name], last[name]]) for name in LEAVES})
    (folder / "report.json").write_text(json.dumps(report))
    batches.close()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
