"""From files and a cold cache to tokens: time beside datatrove, bytes, and memory."""

import functools
import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
from unittest import mock

import hostglobal as hg
from benchmarks.text import TOKENIZER, python_source, web_lengths, write_documents
from benchmarks.timing import compare, in_turns, per_call
from tests.buckets import Bucket

CORES = len(os.sched_getaffinity(0))
FILES = 8
DATATROVE = '''
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import readers
from datatrove.pipeline.tokens import MegatronDocumentTokenizer
import tokenizers

class Tokenize(MegatronDocumentTokenizer):
    """As published, it cannot use tokenizers 1.x, which is many times as fast as 0.2x."""

    # On Python 3.11 a cached_property has a lock, which a worker would be sent while it is held.
    @property
    def tokenizer(self):
        if "loaded" not in vars(self):
            self.loaded = self.load()
        return self.loaded

    def load(self):
        loaded = tokenizers.Tokenizer.from_file(tokenizer)
        if not hasattr(loaded, "compile"):
            return MegatronDocumentTokenizer.tokenizer.func(self)
        template = [{"seq": "A"}, {"ids": [50256]}]
        loaded.post_processor = tokenizers.processors.TemplateProcessing(template)
        return loaded.compile()

kind, files, tokenizer, out, workers = sys.argv[1:]
steps = [
    (readers.ParquetReader if kind == "parquet" else readers.JsonlReader)(files),
    Tokenize(f"{out}/tokens", tokenizer_name_or_path=tokenizer, batch_size=1000),
]
count = int(workers)
LocalPipelineExecutor(steps, count, count, f"{out}/logs", start_method="fork").run()
'''


def write(path, texts):
    """Writes records in the format that the path's suffix names."""
    import pyarrow.parquet

    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        table = pyarrow.table({"id": range(len(texts)), "text": texts})
        pyarrow.parquet.write_table(table, path, 1000)
        return
    lines = [json.dumps({"id": i, "text": text}) for i, text in enumerate(texts)]
    content = "\n".join(lines).encode()
    path.write_bytes(gzip.compress(content, 4) if path.suffix == ".gz" else content)


def prepare(folder, source, *options):
    """The command, in a new process and on an empty cache. It gives what that prints."""
    config = folder / "data.yaml"
    config.write_text(json.dumps({"source": source}))
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "hostglobal", "prepare", config, "--set", f"cache={cache}"]
        return subprocess.run([*command, *options], check=True, capture_output=True).stdout.decode()


def beside_datatrove(rounds, folder, texts):
    """Each as a command, with its start. Both write Megatron's files, with an end token."""
    tokenizer = str(folder / "tokenizer.json")

    def theirs(kind, files, workers):
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-c", DATATROVE, kind, files, tokenizer, out, str(workers)]
            subprocess.run(command, check=True, capture_output=True)
            bins = [entry for entry in os.scandir(f"{out}/tokens") if ".bin" in entry.name]
            return sum(entry.stat().st_size for entry in bins)

    results = []
    for suffix in ("jsonl", "jsonl.gz", "parquet"):
        for i in range(FILES):
            write(folder / suffix / f"{i}.{suffix}", texts[i:] + texts[:i])
        kind = suffix.removesuffix(".gz")
        files = str(folder / suffix)
        tokenize = {"tokenizer": tokenizer, "eos": "<|endoftext|>"}
        source = {"kind": kind, "paths": files, "then": [{"tokenize": tokenize}]}
        own = functools.partial(prepare, folder, source)
        count = theirs(kind, files, CORES) // 2  # a token has two bytes
        assert f"made {count:,} tokens" in own()

        # These are slow, so one sample chooses the peer's setting, and none warms up.
        choices = {n: per_call(functools.partial(theirs, kind, files, n), 1) for n in {1, CORES}}
        seconds = {workers: sampler() for workers, sampler in choices.items()}
        workers = min(seconds, key=seconds.get)
        peer = f"datatrove, workers={workers}"
        samples = in_turns({"hostglobal": per_call(own, 1), peer: choices[workers]}, rounds, warm=0)
        work = f"prepare {count / 1e6:.0f} million tokens of {suffix}"
        results += compare(work, samples, {peer: 2})
    return results


def bytes_fetched(folder):
    (folder / "store").mkdir()
    bucket = Bucket(folder / "store")
    files = folder / "jsonl.gz"
    steps = [
        {"filter": [["id", ">=", 1000]]},
        {"tokenize": {"tokenizer": str(folder), "eos": 0}},
        {"pack": {"seq_len": 2048}},
    ]
    try:
        source = {"kind": "jsonl", "paths": bucket.upload(files, "text"), "then": steps}
        with mock.patch.dict(os.environ, bucket.environment):
            prepare(folder, source)
        share = bucket.proxy.bytes() / sum(path.stat().st_size for path in files.iterdir())
    finally:
        bucket.close()
    return (
        f"a cold prepare of .jsonl.gz, with a filter and packing, fetches {share:.3f} of its size"
    )


def peak_memory(folder, source):
    """In a process of its own, so that the peak is that of this command's largest process."""

    def measure():
        prepare(folder, source)
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024

    return hg.testing.run_hosts(measure, hosts=1)[0]


def memory(folder):
    write_documents(folder / "many", web_lengths(10**7))
    documents = {"kind": "documents", "paths": str(folder / "many")}
    text = {"kind": "jsonl", "paths": str(folder / "jsonl.gz")}
    tokenize = {"tokenize": {"tokenizer": str(folder), "eos": 0}}
    concat = {"pack": {"seq_len": 2048}}
    fit = {"pack": {"seq_len": 2048, "method": "fit", "too_long": "split"}}
    sources = {
        "tokenizing": text | {"then": [tokenize]},
        'packing 10^7 documents of one file by "concat"': documents | {"then": [concat]},
        'the same by "fit"': documents | {"then": [fit]},
    }
    return [
        f"{name} peaks at {peak_memory(folder, source):.0f} MiB" for name, source in sources.items()
    ]


def run(rounds, folder):
    import tokenizers

    loaded = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
    mib = 48 if hasattr(loaded, "compile") else 6  # 0.2x is far slower
    texts = python_source(mib << 20)
    loaded.save(str(folder / "tokenizer.json"))
    results = beside_datatrove(min(rounds, 3), folder, texts)
    return results, [bytes_fetched(folder), *memory(folder)]
