"""From conversations in JSONL, on a cold cache, to tokens and loss masks.

`transformers` needs an older `tokenizers`, so this runs in a process that has the one in `oracles`.
"""

import functools
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np

import hostglobal as hg
from benchmarks.timing import allocated_mib, compare, fastest, in_turns, per_call

MODEL, COUNT = "HuggingFaceTB/SmolLM2-135M-Instruct", 50_000
ORACLES = Path(sys.prefix) / "oracles"


def write_chats(path, count, turns=None):
    """One to four turns, cut from Python's manual: questions of about 100 characters, and answers
    of about 300.
    """
    rng, text = np.random.default_rng(0), " ".join(" ".join(topics.values()).split())

    def message(role, median):
        start, size = rng.integers(len(text) - 9000), min(9000, int(median * rng.lognormal(0, 0.7)))
        return {"role": role, "content": text[start : start + size]}

    with path.open("w") as file:
        for _ in range(count):
            pairs = range(turns or rng.integers(1, 5))
            messages = [message(*x) for _ in pairs for x in (("user", 100), ("assistant", 300))]
            print(json.dumps({"messages": messages}), file=file)
    return path


def ours(path, tokenizer):
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, HOSTGLOBAL_CACHE=cache),
    ):
        return hg.sources.chats(hg.sources.jsonl(path), tokenizer=tokenizer).summary


def theirs(path, tokenizer, template, processes, *, counts=False):
    import datasets

    def tokenize(batch):
        options = {"chat_template": template, "return_assistant_tokens_mask": True}
        found = tokenizer.apply_chat_template(batch["messages"], **options)
        return {key: found[key] for key in ("input_ids", "assistant_masks")}

    with tempfile.TemporaryDirectory() as cache:
        records = datasets.Dataset.from_json(str(path), cache_dir=cache)
        done = records.map(tokenize, batched=True, num_proc=processes, remove_columns="messages")
        return sum(map(len, done["input_ids"])) if counts else None


def beside_datasets(rounds, folder):
    import datasets
    import tokenizers
    import transformers

    datasets.disable_progress_bars()
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)
    template = (ORACLES / "trl/chat_templates/smollm2_training.jinja").read_text()
    peer = functools.partial(theirs, folder / "chats.jsonl", loaded, template)
    own = functools.partial(ours, folder / "chats.jsonl", folder)
    counts = [None, *range(2, os.cpu_count() + 1)]
    best, sampler = fastest({n: per_call(functools.partial(peer, n), 1) for n in counts})
    assert own()["tokens"] == peer(best, counts=True)
    name = f"datasets.map, num_proc={best}, both with tokenizers {tokenizers.__version__}"
    samples = in_turns({"hostglobal": per_call(own, 1), name: sampler}, min(rounds, 3))
    return compare(f"masking {COUNT:,} conversations", samples, {name: 2})


def run(rounds, folder):
    import huggingface_hub

    huggingface_hub.snapshot_download(MODEL, allow_patterns="tokenizer*.json", local_dir=folder)
    whole = write_chats(folder / "chats.jsonl", COUNT)
    paths = os.pathsep.join([str(ORACLES), str(Path(__file__).parents[1])])
    command = [sys.executable, "-m", "benchmarks.chats", str(rounds), folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    results = pickle.loads((folder / "results").read_bytes())
    files = {n: write_chats(folder / f"{n}.jsonl", 20_000 // n, n) for n in (5, 500)}
    samplers = {
        f"{n} turns": per_call(functools.partial(ours, x, folder), 1) for n, x in files.items()
    }
    samples = in_turns(samplers | {"all": per_call(lambda: ours(whole, folder), 1)}, min(rounds, 3))
    results += compare("20,000 turns, 500 to a chat", samples, {"5 turns": 0.8}, ours="500 turns")
    tenth = write_chats(folder / "tenth.jsonl", COUNT // 10)
    peaks = [allocated_mib(functools.partial(ours, x, folder)) for x in (tenth, whole)]
    return results, [
        f"{COUNT:,} conversations take {np.median(samples['all']):.1f} s with this tokenizers",
        "A tenth of the conversations allocate {:.0f} MiB, and all {:.0f}".format(*peaks),
    ]


if __name__ == "__main__":
    found = beside_datasets(int(sys.argv[1]), Path(sys.argv[2]))
    (Path(sys.argv[2]) / "results").write_bytes(pickle.dumps(found))
