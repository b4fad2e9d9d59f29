"""Text, schedules and several loaders, from a file and on the command line."""

import json
import re
import sys

import jax
import jsonschema
import numpy as np
import pytest
import yaml

import hostglobal as hg
from hostglobal.cli import main
from tests import writers
from tests.data.text import corpus
from tests.data.text.corpus import END, PARAGRAPHS
from tests.helpers import ROOT, make_mesh

RUN = """
mesh: {data: -1, model: 4}
partition: batch
batch_size: {0: 4, 1_0: 8}
shuffle: true
source:
  kind: mix
  sources:
    web:
      kind: parquet
      paths: docs/*.parquet
      then:
        - &tokenize
          tokenize: {tokenizer: openai-community/gpt2, bos: <|endoftext|>, eos: <|endoftext|>}
        - pack: {seq_len: 32}
    code:
      kind: jsonl
      paths: ${DATA}/code/*.jsonl.zst
      then: [*tokenize, pack: {seq_len: 32, method: fit, too_long: split}]
  weights: {0: {web: 0.7, code: 0.3}, 2e1: {web: 0.4, code: 0.6}}
loaders:
  eval:
    batch_size: 16
    shuffle: false
    allow: train-eval-overlap
    source:
      kind: parquet
      paths: docs/0.parquet
      then: [tokenize: {tokenizer: t, eos: 0}, pack: {seq_len: 8}]
    remainder: pad
"""
CODE = ["a\x1b[2J\nrow 9: \u202efake", *PARAGRAPHS[:9]]


@pytest.fixture
def path(tmp_path, cache_folder, monkeypatch):
    corpus.write_parquet(tmp_path / "docs/0.parquet", PARAGRAPHS[:30])
    plain = corpus.write_jsonl(tmp_path / "code/0.jsonl", CODE)
    (tmp_path / "code/0.jsonl.zst").write_bytes(writers.compressed(plain.read_bytes(), ".zst"))
    corpus.stand_in_for_the_hub(cache_folder)
    (tmp_path / "t").mkdir()
    corpus.write_tokenizer(tmp_path / "t")
    monkeypatch.setenv("DATA", str(tmp_path))
    (tmp_path / "run.yaml").write_text(RUN)
    return tmp_path / "run.yaml"


def printed(capsys, *args):
    assert main(list(map(str, args))) == 0
    return capsys.readouterr().out


def test_a_file_gives_the_batches_of_the_code_that_it_stands_for(path):
    def pack(source, **options):
        ends = {"bos": END, "eos": END}
        documents = hg.sources.tokenized(source, tokenizer=path.parent / "t", **ends)
        return hg.Pack(documents, seq_len=32, **options)

    parts = {"web": pack(PARAGRAPHS[:30]), "code": pack(CODE, method="fit", too_long="split")}
    mix = hg.Mix(parts, weights={0: {"web": 7, "code": 3}, 20: {"web": 2, "code": 3}})
    options = {"mesh": make_mesh(data=1), "shuffle": True, "epochs": None}
    config = hg.load_config(path)
    for _, found, expected in zip(
        range(6), config.loader(), hg.Loader(mix, batch_size={0: 4, 10: 8}, **options)
    ):
        np.testing.assert_equal(jax.device_get(found), jax.device_get(expected))
    assert config.batch_size == {0: 4, 10: 8}


def test_a_named_loader_overrides_the_top_level(path, capsys):
    batches = list(hg.load_config(path).loader("eval", with_valid=True))
    targets = [t for batch, _ in batches for t in batch["targets"][batch["loss_mask"]].tolist()]
    assert targets == [t for text in PARAGRAPHS[:30] for t in [*corpus.encoder()(text), 0][1:]]
    assert batches[0][0]["inputs"].shape == (16, 8)
    shown = printed(capsys, "show", path, "--loader", "eval", "--step", 1, "--set", "batch_size=2")
    assert shown.startswith("step 1: 2 rows")
    with pytest.raises(hg.ConfigError, match='loaders: has no .evl.. Did you mean "eval"'):
        hg.load_config(path).loader("evl")


def test_show_prints_each_documents_text_as_text_with_no_mesh(path, capsys):
    only_code = "--set", "source.weights={web: 0, code: 1}", "--set", "mesh.model=1024"
    lines = printed(capsys, "show", path, "--step", 0, "--set", "batch_size=200", *only_code)
    place = f"  {path.parent}/code/0.jsonl.zst, record 0, tokens 0:"
    text = rf"    {END}⟦a\x1b[2J\nrow 9: \u202efake{END}⟧"
    assert re.search(re.escape(place) + r"\d+\n" + re.escape(text), lines)
    assert all(line.isprintable() for line in lines.split("\n"))
    assert len(re.findall(r"^row \d+: position", lines, re.M)) == 200


def test_the_spans_that_describe_gives_are_the_tokens_of_the_batch(path, capsys):
    loader, encode = hg.load_config(path).loader(), corpus.encoder()
    loader.seek(3)
    batch, described = jax.device_get(next(loader)), loader.describe(3)
    assert json.loads(printed(capsys, "show", path, "--step", 3, "--json")) == described
    for i, row in enumerate(described):
        texts = {"web": PARAGRAPHS, "code": CODE}[row["part"]]
        spans = [[0, *encode(texts[x["record"]]), 0][slice(*x["span"])] for x in row["records"]]
        assert batch["targets"][i][batch["loss_mask"][i]].tolist() == [
            t for x in spans for t in x[1:]
        ]


def test_explain_says_where_stages_begin_and_the_epochs_by_then(path, capsys):
    arguments = "explain", path, "--hosts", 2, "--devices", 4, "--steps", 10
    stages = json.loads(printed(capsys, *arguments, "--json"))["stages"]
    found = [(each["step"], each["position"], each["batch_size"]) for each in stages]
    assert found == [(0, 0, 4), (3, 12, 8), (4, 20, 8), (10, 68, 8)]
    loader = hg.load_config(path).loader()
    loader.seek(10)
    assert stages[-1]["epochs"] == {name: x["epochs"] for name, x in loader.stats.parts.items()}
    assert re.search(
        r"\n4 +20 +8 +code 60.0%, web 40.0% +code 0\.\d\d", printed(capsys, *arguments)
    )


def test_prepare_leaves_nothing_for_any_loader_to_build(path, capsys, cache_folder):
    parts = r"code: .* full, from 10 documents.*\n(  .*\n)+web: .*\n(  .*\n)+eval: "
    assert re.search(parts, printed(capsys, "prepare", path))
    before = sorted(cache_folder.rglob("*"))
    next(hg.load_config(path).loader())
    next(hg.load_config(path).loader("eval", with_valid=True))
    assert sorted(cache_folder.rglob("*")) == before


def test_a_transform_is_imported_only_when_a_loader_is_built(path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path.parent / "my_steps.py").write_text("def first(row, rng): return row['inputs'][:2]")
    config = hg.load_config(path, overrides=["transform=my_steps:first"])
    assert "my_steps" not in sys.modules
    assert next(config.loader()).shape == (4, 2)
    with pytest.raises(hg.ConfigError, match="transform: my_steps:last cannot be imported"):
        hg.load_config(path, overrides=["transform=my_steps:last"]).loader()


def test_a_null_eos_adds_no_token(path):
    source = "{kind: jsonl, paths: code/0.jsonl, then: [tokenize: {tokenizer: t, eos: ~}]}"
    config = hg.load_config(path, overrides=[f"source={source}", "partition=host", "shuffle=no"])
    found = next(config.loader(remainder="drop"))["tokens"].value
    assert found[1].tolist() == corpus.encoder()(CODE[1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{0: 4, 1_0: 8}", "{1: 4}", ":4: batch_size: a schedule starts at position 0"),
        ("1_0: 8", "10k: 8", ":4: batch_size: .*positions.*'10k'"),
        ("1_0: 8", "0e0: 8", "position 0 twice"),
        ("1_0: 8", "10: 0", ":4: batch_size.10: found"),
        ("web: 0.4", "wbe: 0.4", ':20: source.weights: .* at position 20 .*Did you mean "web"'),
        ("web: 0.4", "web: -1", ":20: source.weights.20.web: found '-1'"),
        (", eos: <|endoftext|>", "", ":14: .*tokenize.eos: is missing. .*or null"),
        ("eos: <|endoftext|>", "eos: [SEP]", ":14: .*tokenize.eos: .*in quotes"),
        ("bos: <|endoftext|>", "bos: false", ":14: .*tokenize.bos: .*null for none"),
        ("bos: <", "boss: <", ':14: .*tokenize.boss: unknown key. Did you mean "bos"'),
        ("bos: <", "pack: <", ":14: .*tokenize.pack: .*start it with a dash"),
        ("pack: {seq_len: 32}", "pack: 32", r":15: .*web.then\[1\].pack: found '32', .*a mapping"),
        ("32}", "32, method: concat, too_long: drop}", ':15: .*pack: method "concat"'),
        ("  weights:", "  seq_len: 32\n  weights:", r":20: .*`then: \[pack: {seq_len: ...}\]`"),
        ("  weights:", "  pack: {}\n  weights:", r":20: source.pack: .*`then: \[pack: ...\]`"),
        ("kind: jsonl", "kind: jsonl\n      tokenize: {}", r":18: .*`then: \[tokenize: ...\]`"),
        ("kind: jsonl", "kind: tokenized", r":17: .*code.kind: .*then: \[tokenize: {tokenizer"),
        ("shuffle: true", "pack: {}", r":5: pack: .*under `source`, write `then: \[pack"),
        ("  weights:", "  then: [*tokenize]\n  weights:", "'web', which needs none.* Move the"),
        ("remainder: pad", "remainder: padd", ':30: loaders.eval.remainder: .*Did you mean "pad"'),
        ("remainder: pad", "loaders: {}", ":30: loaders.eval.loaders: cannot be nested"),
        ("shuffle: true", "transform: a/b.py", ":5: transform: .*package.module:function"),
    ],
)
def test_a_mistake_names_its_line_key_and_fix(tmp_path, old, new, message):
    assert old in RUN
    (tmp_path / "run.yaml").write_text(RUN.replace(old, new))
    with pytest.raises(hg.ConfigError, match=message):
        hg.load_config(tmp_path / "run.yaml")


def test_the_schema_takes_the_file_and_checks_its_loaders():
    schema, data = json.loads((ROOT / "configs/schema.json").read_text()), yaml.safe_load(RUN)
    data = json.loads(json.dumps(data))
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(data)
    with pytest.raises(jsonschema.ValidationError):
        validator.validate(data | {"loaders": {"eval": {"remainder": 3}}})
