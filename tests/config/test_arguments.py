"""A file's keys reach Python's arguments, and an error's advice can be followed in the file."""

import inspect
import re
import sys

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import filling, main
from hostglobal.config import schema, sources
from hostglobal.config.config import section_of
from hostglobal.config.steps import STEP_MODELS
from hostglobal.data.sources.source import Source
from tests.data.text.chat.conversations import assistant, call, user
from tests.data.text.corpus import END, encoder, tiny_spec, write_jsonl, write_tokenizer


def open_source(config):
    return section_of(config).open().source


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "run.yaml").write_text(f"batch_size: 8\n{text}")
        return hg.load_config(tmp_path / "run.yaml")

    write_tokenizer(tmp_path)
    return load


@pytest.fixture
def opened(load, tmp_path):
    def opened(steps, *files):
        for number, records in enumerate(files):
            write_jsonl(tmp_path / f"{number}.jsonl", records)
        return open_source(load(f"source: {{kind: jsonl, paths: '*.jsonl', then: [{steps}]}}"))

    return opened


@pytest.mark.parametrize(
    ("model", "function"),
    [
        (STEP_MODELS["tokenize"], hg.sources.tokenized),
        (STEP_MODELS["chat"], hg.sources.chats),
        (STEP_MODELS["preferences"], hg.sources.preferences),
        (STEP_MODELS["pack"], hg.Pack),
        (STEP_MODELS["split"], Source.split),
        (STEP_MODELS["windows"], Source.windows),
        (sources.SOURCE_MODELS["concat"], hg.sources.concat),
        (sources.SOURCE_MODELS["zip"], hg.sources.zip),
        (sources.MixSource, hg.Mix),
        (schema.Settings, hg.Loader),
        (schema.Settings, hg.GlobalIterator),
    ],
    ids=lambda each: each.__name__,
)
def test_every_argument_is_a_key(model, function):
    _, *names = inspect.signature(function).parameters
    assert set(names) - {"with_valid"} <= set(model.model_fields)


def test_the_defaults_of_a_file_are_those_of_a_loader():
    arguments = inspect.signature(hg.Loader).parameters
    shared = (arguments.keys() & schema.Settings.model_fields) - {"source", "batch_size", "mesh"}
    in_a_file = {name: schema.Settings.model_fields[name].default for name in shared}
    assert in_a_file == {name: arguments[name].default for name in shared}


@pytest.mark.parametrize(("more", "start"), [("", [1]), (", bos: null", []), (", bos: 0", [0])])
def test_an_absent_bos_is_the_tokenizers_own_and_null_is_none(opened, tmp_path, more, start):
    text = {"Sequence": {"id": "A", "type_id": 0}}
    adds_a_start = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|pad|>", "type_id": 0}}, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<|pad|>": {"id": "<|pad|>", "ids": [1], "tokens": ["<|pad|>"]}},
    }
    write_tokenizer(tmp_path, tiny_spec() | {"post_processor": adds_a_start})
    source = opened(f"tokenize: {{tokenizer: tokenizer.json, eos: 0{more}}}", ["Hello"])
    assert source[0]["tokens"].tolist() == [*start, *encoder()("Hello"), 0]


def test_a_mask_chooses_the_method_unless_the_file_turns_it_off(opened):
    records = [{"tokens": [1, 2, 3, 4], "loss_mask": [0, 0, 1, 1], "false": [0, 1, 0, 0]}] * 2

    def masks(more):
        rows = opened(f"pack: {{seq_len: 4{more}}}", records)
        return [row["loss_mask"].astype(int).tolist() for row in rows]

    assert masks("") == [[0, 1, 1, 0], [0, 1, 1, 0]]
    assert masks(", method: concat") == [[0, 1, 1, 0], [1, 1, 0, 0]]
    assert masks(", mask: false") == [[1, 1, 1, 1], [1, 1, 0, 0]]
    assert masks(", mask: 'false'") == [[1, 0, 0, 0], [1, 0, 0, 0]]


DROPS_CALLS = "'{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}'"
WITH_A_CALL = [user("Hi"), assistant("So", tool_calls=[call(1, "look", city="Oslo")])]
REFUSED = {
    "special": ("tokenize: {tokenizer: tokenizer.json, eos: 0MORE}", [[f"a{END}b"]]),
    "mask": ("pack: {seq_len: 4MORE}", [[{"tokens": [1, 2, 3], "attention_mask": [1, 1, 0]}]]),
    "across_files": ("windows: {size: 2, by: runMORE}", [[{"run": 1}] * 2] * 2),
    "scattered-runs": ("windows: {size: 2, by: runMORE}", [[{"run": x} for x in (1, 1, 2, 1)]]),
    "dropped-text": (
        f"chat: {{tokenizer: tokenizer.json, template: {DROPS_CALLS}MORE}}",
        [[{"messages": WITH_A_CALL}]],
    ),
}


@pytest.mark.parametrize("fix", REFUSED)
def test_a_refusal_says_what_to_write_and_prepare_agrees_file_by_file(
    opened, tmp_path, monkeypatch, fix
):
    monkeypatch.setattr(filling, "_GROUP_BYTES", 1)
    monkeypatch.setenv("RAYON_NUM_THREADS", "2")  # so that it is put back afterwards
    prepare = ["prepare", str(tmp_path / "run.yaml"), "--workers", "1"]
    step, files = REFUSED[fix]
    with pytest.raises((hg.ConfigError, hg.SourceError)) as raised:
        opened(step.replace("MORE", ""), *files)
    assert main(prepare) == 1

    note = raised.value.__notes__[-1]
    assert "run.yaml:2" in note
    advice = next(each for each in re.findall("`(.*?)`", note) if fix in each)
    assert len(opened(step.replace("MORE", f", {advice}"), *files))
    assert main(prepare) == 0


def test_a_zip_and_a_concat_take_allow(load, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    write_jsonl(tmp_path / "b.jsonl", [{"score": 1}, {"score": 2}])
    spec = tiny_spec()
    vocabulary = spec["model"]["vocab"]
    swapped = vocabulary | {"a": vocabulary["b"], "b": vocabulary["a"]}
    write_tokenizer(tmp_path, spec | {"model": spec["model"] | {"vocab": swapped}}, "other.json")
    tokens = "{kind: jsonl, paths: a.jsonl, then: [tokenize: {tokenizer: %s.json, eos: 0}]}"
    for kind, parts, name in (
        ("zip", "{kind: jsonl, paths: a.jsonl}, {kind: jsonl, paths: b.jsonl}", "unchecked-rows"),
        ("concat", f"{tokens % 'tokenizer'}, {tokens % 'other'}", "mixed-tokenizers"),
    ):
        text = f"source:\n  kind: {kind}\n  sources: [{parts}]"
        with pytest.raises((hg.ConfigError, hg.SourceError), match=name):
            open_source(load(text))
        assert len(open_source(load(f"{text}\n  allow: {name}")))


def test_a_glob_over_two_splits_is_refused_unless_it_is_in_a_list(load, tmp_path, capsys):
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", ["a"])
    with pytest.raises(hg.SourceError, match="several splits"):
        load("source: {kind: jsonl, paths: '*.jsonl'}").loader()
    assert main(["prepare", str(tmp_path / "run.yaml")]) == 1
    assert "several splits" in capsys.readouterr().err
    assert len(open_source(load("source: {kind: jsonl, paths: ['*.jsonl']}"))) == 2


def test_a_loader_and_wrap_each_take_their_own_names_from_allow(load, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.save(tmp_path / "x.npy", np.arange(8))
    noise = "import random\ndef add(example, rng): return example['x'] + random.random()"
    (tmp_path / "unseeded_noise.py").write_text(noise)
    text = "source: {kind: arrays, path: x.npy}\ntransform: unseeded_noise:add"
    explain = ["explain", str(tmp_path / "run.yaml"), "--hosts", "1"]
    with pytest.raises(hg.ConfigError, match='`allow: "random-transform"`, at the top level'):
        load(text).loader()
    assert main(explain) == 1

    config = load(f"{text}\nallow: [random-transform, equal-leaves, changed-data:0123abcd]")
    assert next(config.loader()).shape == next(config.wrap([np.arange(8)])).shape == (8,)
    assert main(explain) == 0
    with pytest.raises(hg.ConfigError, match=':2: allow: .*Did you mean "equal-leaves"'):
        load("allow: equal-leafs")
