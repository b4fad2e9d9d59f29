"""A mix's keys in a file, and what the commands make of them."""

import json
import re

import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import main

RUN = """\
batch_size: 8
source:
  kind: mix
  sources:
    a: {kind: tokens, paths: a.npy, seq_len: 4}
    b: {kind: tokens, paths: b.npy, seq_len: 4}
  temperature: 2
  unit: tokens
  max_epochs: {a: 2}
  label: domain
  exact: true
loaders: {eval: {epochs: 1, remainder: pad, allow: train-eval-overlap}}
"""


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4 * 9 + 1))
    np.save(tmp_path / "b.npy", np.arange(4 * 81 + 1))
    (tmp_path / "run.yaml").write_text(RUN)
    return tmp_path / "run.yaml"


def test_a_files_keys_reach_the_mix(path):
    loader = hg.load_config(path).loader()
    assert sorted(next(loader)["domain"].tolist()) == [0] * 2 + [1] * 6
    assert {"unit": "tokens", "exact": True}.items() <= loader.get_state()["fingerprint"].items()
    loader.seek(100)
    figures = {"examples": 18, "epochs": 2, "tokens": 72, "rests_at": 70, "label": 0}
    assert loader.stats.parts["a"] == figures | {"tokens_are_estimated": False}


def test_epochs_caps_each_part_at_that_or_less(path, capsys):
    config = hg.load_config(path)
    batches = config.loader("eval", with_valid=True)
    assert np.bincount(np.concatenate([x["domain"][v] for x, v in batches])).tolist() == [9, 81]
    assert len(config.loader(epochs=3, remainder="drop")) == (18 + 243) // 8
    assert main(["run", str(path), "--set", "source.max_epochs=12", "--set", "prefetch=0"]) == 0
    assert capsys.readouterr().out.startswith("135 steps")


def test_explain_gives_tokens_and_where_a_part_rests(path, capsys):
    assert main(["explain", str(path), "--hosts", "1", "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["stages"]
    assert (first["shares"], second["shares"]) == ({"a": 0.25, "b": 0.75}, {"b": 1})
    assert (second["position"], second["rests"]) == (70, ["a"])
    assert main(["explain", str(path), "--hosts", "1"]) == 0
    assert re.search(r"\n8 +70 +8 +b 100.0% .* a 72, b 208 +a\n", capsys.readouterr().out)
    assert main(["explain", str(path), "--hosts", "1", "--leaf", "x=int32"]) == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{a: 2}", "{aa: 2}", ':9: source.max_epochs: .*Did you mean "a"'),
        ("{a: 2}", "{a: 0}", ":9: source.max_epochs.a: found '0'"),
        ("unit: tokens", "weights: {a: 1, b: 1}", ":7: source.temperature: .*only one"),
        ("unit: tokens", "unit: token", ':8: source.unit: .*Did you mean "tokens"'),
    ],
)
def test_a_mistake_names_its_line_and_key(path, old, new, message):
    path.write_text(RUN.replace(old, new))
    with pytest.raises(hg.ConfigError, match=message):
        hg.load_config(path)
