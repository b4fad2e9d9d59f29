"""Follows the recipe "Adding a view" of CONTRIBUTING.md, in a copy of the package."""

import json
import re
import shutil
import subprocess
import sys

import jsonschema
import yaml

from tests.data.text.corpus import write_jsonl
from tests.helpers import ROOT

RUN = """
batch_size: 2
partition: {id: full, text: host}
source: {kind: jsonl, paths: "*.jsonl", then: [wordy: {words: 3}]}
"""
PROGRAM = """
import contextlib, io, json
import hostglobal as hg
from hostglobal.cli import filling, main

def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        main(words)
    return out.getvalue()

filling._GROUP_BYTES = 1
PREFIX = ["source.then=[prefix: {words: so}]"]
print(json.dumps({
    "share": printed("prepare", "run.yaml", "--share", "0/2", "--workers", "1"),
    "prepare": printed("prepare", "run.yaml", "--workers", "1"),
    "python": [int(example["id"]) for example in hg.sources.jsonl("*.jsonl").wordy(3)],
    "yaml": [batch["id"].tolist() for batch in hg.load_config("run.yaml").loader()],
    "changed": hg.sources.jsonl("*.jsonl").prefix("a b").wordy(6)[0]["text"],
    "changed in yaml": next(hg.load_config("run.yaml", overrides=PREFIX).loader())["text"].value[0],
    "schema": printed("schema"),
    "explain": printed("explain", "run.yaml", "--hosts", "2", "--steps", "1", "--json"),
    "mistake": printed("prepare", "run.yaml", "--set", "source.then=[wordy: {word: 3}]"),
}))
"""


def test_a_view_is_one_new_file(tmp_path, monkeypatch):
    recipe = (ROOT / "CONTRIBUTING.md").read_text().partition("## Adding a view")[2]
    shutil.copytree(ROOT / "hostglobal", tmp_path / "hostglobal")
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", recipe, re.DOTALL):
        (tmp_path / "hostglobal/data/views" / name).write_text(code)

    (tmp_path / "run.yaml").write_text(RUN)
    for file, ids in (("a.jsonl", [1, 3, 4]), ("b.jsonl", [2, 5, 6])):
        write_jsonl(tmp_path / file, [{"id": i, "text": "word " * i} for i in ids])
    monkeypatch.chdir(tmp_path)  # where `python -c` looks first
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)

    assert results["python"] == [3, 4, 5, 6]
    assert results["yaml"] == [[3, 4], [5, 6]]
    assert results["changed"] == "a b word word word word "
    assert results["changed in yaml"] == "so word "
    assert "indexed 1 files, selected from 1," in results["share"]
    assert "indexed 1 files, selected from 1," in results["prepare"]
    assert re.search(r"wordy +4 examples", results["prepare"])
    assert json.loads(results["explain"])["stages"][-1]["epochs"] == {"source": 0.5}
    assert 'wordy.word: unknown key. Did you mean "words"' in results["mistake"]

    schema = json.loads(results["schema"])
    described = schema["$defs"]["WordyStep"]["properties"]["words"]["description"]
    assert described == "The fewest that a text may have."
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(yaml.safe_load(RUN))
    assert not validator.is_valid(yaml.safe_load(RUN.replace("words: 3", "words: 0")))
