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

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT = 50_000
ORACLES = Path(sys.prefix) / "oracles"


def write_chats(path, count, turns=None):
    """Writes conversations of one to four turns, cut from Python's manual.

    Questions have about 100 characters, and answers about 300.
    """
    rng = np.random.default_rng(0)
    words = " ".join(topics.values()).split()
    text = " ".join(words)

    def message(role, median):
        start = rng.integers(len(text) - 9000)
        size = min(9000, int(median * rng.lognormal(0, 0.7)))
        return {"role": role, "content": text[start : start + size]}

    with path.open("w") as file:
        for _ in range(count):
            messages = []
            for _ in range(turns or rng.integers(1, 5)):
                messages.append(message("user", median=100))
                messages.append(message("assistant", median=300))
            print(json.dumps({"messages": messages}), file=file)
    return path


def ours(path, tokenizer):
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, HOSTGLOBAL_CACHE=cache),
    ):
        return hg.sources.chats(hg.sources.jsonl(path), tokenizer=tokenizer).summary


def theirs(path, tokenizer, template, processes, *, counts=False):
    """The same with Hugging Face's libraries. With `counts`, it returns the number of tokens."""
    import datasets

    def tokenize(batch):
        options = {"chat_template": template, "return_assistant_tokens_mask": True}
        encoded = tokenizer.apply_chat_template(batch["messages"], **options)
        return {key: encoded[key] for key in ("input_ids", "assistant_masks")}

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
    choices = [None, *range(2, os.cpu_count() + 1)]
    processes, sampler = fastest({n: per_call(functools.partial(peer, n), 1) for n in choices})
    assert own()["tokens"] == peer(processes, counts=True)
    name = f"datasets.map, num_proc={processes}, both with tokenizers {tokenizers.__version__}"
    samples = in_turns({"hostglobal": per_call(own, 1), name: sampler}, min(rounds, 3))
    return compare(f"masking {COUNT:,} conversations", samples, {name: 2})


def beside_datasets_in_a_process(rounds, folder):
    """Runs this module as a program, with the older libraries first on its path."""
    paths = os.pathsep.join([str(ORACLES), str(Path(__file__).parents[1])])
    command = [sys.executable, "-m", "benchmarks.chats", str(rounds), folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    return pickle.loads((folder / "results").read_bytes())


def run(rounds, folder):
    import huggingface_hub

    huggingface_hub.snapshot_download(MODEL, allow_patterns="tokenizer*.json", local_dir=folder)
    whole = write_chats(folder / "chats.jsonl", COUNT)
    results = beside_datasets_in_a_process(rounds, folder)

    samplers = {}
    for turns in (5, 500):
        path = write_chats(folder / f"{turns}.jsonl", 20_000 // turns, turns)
        samplers[f"{turns} turns"] = per_call(functools.partial(ours, path, folder), 1)
    samplers["all"] = per_call(lambda: ours(whole, folder), 1)
    samples = in_turns(samplers, min(rounds, 3))
    results += compare("20,000 turns, 500 to a chat", samples, {"5 turns": 0.8}, ours="500 turns")

    tenth = write_chats(folder / "tenth.jsonl", COUNT // 10)
    tenth_mib = allocated_mib(lambda: ours(tenth, folder))
    whole_mib = allocated_mib(lambda: ours(whole, folder))
    return results, [
        f"{COUNT:,} conversations take {np.median(samples['all']):.1f} s with this tokenizers",
        f"A tenth of the conversations allocate {tenth_mib:.0f} MiB, and all {whole_mib:.0f}",
    ]


def main():
    rounds = int(sys.argv[1])
    folder = Path(sys.argv[2])
    (folder / "results").write_bytes(pickle.dumps(beside_datasets(rounds, folder)))


if __name__ == "__main__":
    main()
