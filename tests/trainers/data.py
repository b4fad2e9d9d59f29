"""The data that both trainers read, and the batches that they should get of it."""

import contextlib
import io
import json

import jax
import numpy as np

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.loader.rolling.waves import Waves
from tests.data.text.chat.conversations import CHATML, assistant, spec_with, user
from tests.data.text.corpus import PARAGRAPHS, write_jsonl, write_tokenizer
from tests.helpers import make_mesh

LENGTH = 32
VOCABULARY = 512
FILE = f"""
source:
  kind: jsonl
  paths: data.jsonl
  then:
    - STEP
    - split: {{sizes: {{train: 0.9, eval: 0.1}}, by: id}}
    - pack: {{seq_len: {LENGTH}, method: fit, too_long: drop}}
batch_size: 8
loaders: {{train: {{shuffle: true, epochs: null}}, eval: {{}}}}
"""
STEPS = {
    "text": "tokenize: {tokenizer: tokenizer.json, eos: 1}",
    "chats": "chat: {tokenizer: tokenizer.json, template: chat.jinja}",
}
ROLLING_FILE = f"""
source:
  kind: jsonl
  paths: train/*.jsonl
  rolling: {{files: 2}}
  then: &steps
    - tokenize: {{tokenizer: tokenizer.json, eos: 1, special: text, bad: error}}
    - pack: {{seq_len: {LENGTH}, method: fit, too_long: drop}}
batch_size: 8
loaders:
  train: {{shuffle: true}}
  eval: {{source: {{kind: jsonl, paths: eval.jsonl, then: *steps}}}}
"""
MIX_FILE = f"""
source:
  kind: mix
  sources: {{low: {{kind: jsonl, paths: low.jsonl}}, high: {{kind: jsonl, paths: high.jsonl}}}}
  then: &steps
    - tokenize: {{tokenizer: tokenizer.json, eos: 1}}
    - pack: {{seq_len: {LENGTH}, method: fit, too_long: drop}}
batch_size: 8
loaders:
  train: {{shuffle: true, epochs: null}}
  eval: {{source: {{kind: jsonl, paths: eval.jsonl, then: *steps}}}}
"""


def write(folder, kind="text"):
    write_tokenizer(folder, spec_with([], special=["<|im_start|>", "<|im_end|>"], merges=60))
    (folder / "chat.jinja").write_text(CHATML)
    texts = [" ".join(each.split())[: 5 + number % 30] for number, each in enumerate(PARAGRAPHS)]
    records = [
        {"id": number, "text": text, "messages": [user(text[:3]), assistant(text[3:9])]}
        for number, text in enumerate(texts[:300])
    ]
    write_jsonl(folder / "data.jsonl", records)
    (folder / "data.yaml").write_text(FILE.replace("STEP", STEPS[kind]))
    return folder / "data.yaml"


def write_rolling(folder):
    """40 waves of about a step each, which is more than any test reads ahead."""
    path = write(folder)
    records = notes(folder / "data.jsonl")
    for number in range(80):
        write_jsonl(folder / f"train/{number}.jsonl", records[number : number + 200 : 20])
    write_jsonl(folder / "eval.jsonl", records[280:])
    path.write_text(ROLLING_FILE)
    return path


def waves_read(path, steps):
    """For each of the first steps, the numbers of the waves that it has rows of."""
    with hg.load_config(path).loader("train", mesh=make_mesh(data=1)) as loader:
        return [sorted({row["wave"] for row in loader.describe(step)}) for step in range(steps)]


def note_waves(folder):
    """Has this host add the number of each wave that it builds to a file of its own."""
    make_wave = Waves._make_wave
    path = folder / f"waves-{jax.process_index()}-of-{jax.process_count()}"

    def noted(waves, number):
        with open(path, "a") as file:
            print(number, file=file)
        return make_wave(waves, number)

    Waves._make_wave = noted


def assert_built_only_from_the_present_wave(path, folder, hosts, steps_restored, steps):
    """Each host of a resumed run must have built its waves once each, and none that came before."""
    read = waves_read(path, steps)
    present = read[steps_restored - 1][-1]
    last = read[-1][-1]
    assert 0 < present < last
    for host in range(hosts):
        built = notes(folder / f"waves-{host}-of-{hosts}")
        assert built == list(range(present, present + len(built))) and last in built


def batches(path, name, steps=None, overrides=()):
    """Those of our own loader, on one device."""
    options = {"mesh": make_mesh(data=1), "remainder": "pad", "with_valid": True}
    with hg.load_config(path, overrides=overrides).loader(name, **options) as loader:
        return [jax.device_get(next(loader)[0]) for _ in range(steps or len(loader))]


def note(path, tree):
    """Adds a line to a file, so that it outlives a host that is killed. Call it on every host."""
    whole = jax.tree.map(lambda x: np.asarray(x).tolist(), hg.to_numpy(tree))
    if jax.process_index() == 0:
        with open(path, "a") as file:
            print(json.dumps(whole), file=file)


def notes(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write_mix(folder):
    """A mix of the records with low ids and those with high ones."""
    path = write(folder)
    records = notes(folder / "data.jsonl")
    write_jsonl(folder / "low.jsonl", records[:140])
    write_jsonl(folder / "high.jsonl", records[140:280])
    write_jsonl(folder / "eval.jsonl", records[280:])
    path.write_text(MIX_FILE)
    return path


def steer(loader, step):
    """Makes each kind of change before any checkpoint is resumed from, and one just after."""
    if step == 1:
        loader.set_weights({"low": 3, "high": 1})
    if step == 2:
        loader.exclude([row["records"][0] for row in loader.describe(7)])
    if step in (2, 3, 4):
        loader.skip(1)


def steered_run(path, steps):
    """The batches of our own loader under `steer`, and what it has seen after each."""
    batches = []
    seen = []
    with hg.load_config(path).loader("train", mesh=make_mesh(data=1)) as loader:
        for step in range(steps):
            steer(loader, step)
            batches.append(jax.device_get(next(loader)))
            seen.append(loader.seen())
    assert not batches[4]["segment_ids"][:, 0].any()  # step 7 of the data
    return batches, seen


def seen_in(path, checkpoint):
    """What `hostglobal seen` says of a checkpoint."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["seen", str(path), str(checkpoint), "--loader", "train", "--json"]) == 0
    return {part.pop("part"): part for part in json.loads(printed.getvalue())["parts"]}
