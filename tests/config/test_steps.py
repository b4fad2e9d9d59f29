"""`then:`, and the commands on a file that has it."""

import json

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import main
from tests.data.text.corpus import encoder, write_tokenizer
from tests.data.views import data, model
from tests.io.cache.corpus import builds

SIZES = {"train": 0.75, "eval": 0.25}
MIX = """
batch_size: 8
shuffle: true
partition: {"*": full, id: host}
source:
  kind: mix
  sources:
    web:
      kind: parquet
      paths: "*.parquet"
      then:
        - tokenize: {tokenizer: tokenizer.json, eos: 0, bos: 0}
        - filter: [[score, ">=", 1], [id, not in, {file: bad.txt}]]
    code:
      kind: jsonl
      paths: "*.jsonl"
      then:
        - select: {start: -20}
        - tokenize: {tokenizer: tokenizer.json, eos: 0, bos: 0}
  then:
    - split: {sizes: {train: 0.75, eval: 0.25}, by: id}
    - pack: {seq_len: 16, keep: id}
  unit: tokens
loaders: {train: {}, eval: {epochs: 1, remainder: pad}}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "run.yaml").write_text(text)
        return hg.load_config(tmp_path / "run.yaml")

    for form in ("parquet", "jsonl"):
        data.write(tmp_path, form)
    write_tokenizer(tmp_path)
    (tmp_path / "bad.txt").write_text("1\n2\n")
    return load


def kept(side):
    web = [x for x in data.RECORDS if (x["score"] or 0) >= 1 and x["id"] not in (1, 2)]
    parts = {"web": web, "code": data.RECORDS[-20:]}
    return {
        k: [x for x in own if model.side_of(x["id"], SIZES) == side] for k, own in parts.items()
    }


def ids_in(loader):
    return {int(i) for batch, _ in loader for row in batch["id"].value for i in row}


def test_each_loader_takes_the_side_of_its_name(load):
    config, options = load(MIX), {"epochs": 1, "remainder": "pad", "with_valid": True}
    loaders = [
        ("train", config.loader("train", **options)),
        ("train", config.loader(**options)),
        ("eval", config.loader("eval", **options)),
        ("eval", config.loader(name="eval", **options)),
    ]
    for side, loader in loaders:
        assert ids_in(loader) == {x["id"] for own in kept(side).values() for x in own}
    with pytest.raises(
        hg.ConfigError, match=r"run.yaml:21: source.then\[0\].split: has no side 'val'"
    ):
        load(MIX.replace("eval: {epochs", "val: {epochs")).loader("val")


def test_prepare_builds_every_side_and_says_what_each_step_keeps(load, tmp_path, capsys):
    config = load(MIX)
    assert main(["prepare", str(tmp_path / "run.yaml")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    own = kept("eval")["web"]
    tokens = sum(len(encoder()(x["text"])) + 2 for x in own)
    start = next(i for i, line in enumerate(lines) if line.startswith("eval.web:"))
    assert lines[start + 1] == "parquet 48 examples"
    assert lines[start + 4] == f"split eval {len(own)} examples {tokens} tokens"
    with builds() as built:
        config.loader("eval", with_valid=True), config.loader("train"), config.loader()
    assert not built
    assert main(["prepare", str(tmp_path / "run.yaml"), "--check"]) == 0


def test_find_show_and_explain_see_through_the_steps(load, tmp_path, capsys):
    loader, file = load(MIX).loader("train"), str(tmp_path / "run.yaml")
    wanted = kept("train")["code"][-1]["id"]
    rows = [(step, *x) for step in range(20) for x in enumerate(next(loader)["id"].value)]
    assert main(["find", file, "--where", f"id={wanted}", "--steps", "20", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {(x["file"][-7:], x["record"]) for x in found} == {
        ("3.jsonl", wanted - 27),
        ("parquet", wanted - 27),
    }
    places = sorted((at["step"], at["row"]) for x in found for at in x["found"])
    assert places == [(step, row) for step, row, ids in rows if wanted in ids] != []
    assert main(["show", file, "--step", str(places[0][0])]) == 0
    assert f"record {wanted - 27}, tokens" in capsys.readouterr().out
    assert main(["find", file, "--where", "id=1", "--where", "episode=e0"]) == 0
    assert capsys.readouterr().out.count("a view may leave it out") == 2
    for where, message in (("id=99", "no record matches"), ("di=1", "no example has the column")):
        assert main(["find", file, "--where", where]) == 1
        assert message in capsys.readouterr().err
    assert main(["explain", file, "--hosts", "2", "--loader", "eval"]) == 0


def test_functions_windows_concat_and_zip(load, tmp_path, capsys):
    (tmp_path / "step_rules.py").write_text(
        "def odd(x): return x['id'] > 40\ndef only_id(x): return {'id': x['id']}\n"
    )
    config = load("""
        batch_size: 1
        mesh: {data: 1, model: -1}
        partition: {id: replicated, "*": skip}
        source:
          kind: concat
          sources:
            - kind: zip
              sources:
                - {kind: parquet, paths: "*.parquet", columns: id}
                - {kind: jsonl, paths: "*.jsonl"}
              then: [filter: [[[episode, ==, e0]], [[meta, ==, null], [id, <, 0]]]]
            - kind: jsonl
              paths: "*.jsonl"
              then: [filter: {function: "step_rules:odd", version: 1}]
          then:
            - map: step_rules:only_id
            - windows: {size: 3, stride: 3}
    """)
    assert np.ravel([x["id"] for x in config.loader()]).tolist() == [*range(6), *range(41, 47)]
    assert main(["show", str(tmp_path / "run.yaml"), "--step", "1"]) == 0
    assert "[3, 4, 5]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("[filtr: []]", r'then\[0\].filtr: unknown key. Did you mean "filter"'),
        ("[filter: [[id, >=, 3]]]", "Put an operator in quotes"),
        ("[filter: [[id, !=, 3]]]", "Put an operator in quotes"),
        ("[filter: [[id, is, 3]]]", "no operator"),
        ("[filter: [id, in]]", "a condition is"),
        ("[filter: id > 3]", "valid list"),
        ("[filter: {version: 1}]", "function: is missing"),
        ("[{select: {stop: 1}, windows: {size: 2}}]", "a step is one name"),
        ("[{split: null, sizes: {a: 1}}]", "indent it further"),
        ("[select: {stpo: 1}]", 'Did you mean "stop"'),
        ("[select: {step: 0}]", "cannot be 0"),
        ("[split: {sizes: {a: 90, b: 10}, by: id}]", "add up to 100"),
        ("[split: {sizes: {a: 1}, by: id, take: b}]", "take is 'b'"),
        ("[split: {sizes: {train: 1}}]", "split.by: is missing. .*`by: id`.*`by: null`"),
        ("[map: not a name]", "package.module:function"),
        ("[], filter: []", r"It is a step: write `then"),
        ("[filter: [[score, '>', high]]]", r"then\[0\].filter: .*cannot be compared with 'high'"),
        (
            "[split: {sizes: {a: 0.5, b: 0.5}, by: null}]",
            "no side 'train', which a loader with no name takes",
        ),
    ],
)
def test_a_mistake_in_a_step_is_named_with_its_line(load, steps, message):
    with pytest.raises(hg.ConfigError, match=f"run.yaml:2: .*{message}"):
        load(f"batch_size: 8\nsource: {{kind: jsonl, paths: '*.jsonl', then: {steps}}}").loader()


def test_prepare_refuses_a_function_whose_result_a_run_could_not_find(tmp_path, capsys):
    data.write(tmp_path, "jsonl")
    text = "batch_size: 1\nsource: {kind: jsonl, paths: '*.jsonl', then: [filter: builtins:len]}"
    (tmp_path / "bare.yaml").write_text(text)
    assert main(["prepare", str(tmp_path / "bare.yaml")]) == 1
    assert "only if it has a version" in capsys.readouterr().err
