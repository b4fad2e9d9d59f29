"""What the commands load. Each test needs a Python that has imported nothing yet."""

import subprocess
import sys

from tests.data.text.corpus import write_jsonl, write_tokenizer
from tests.helpers import ROOT

RUN = """
partition: {tokens: [data], "*": batch}
batch_size: {budget: 512}
pad: {values: {tokens: 0}, lengths: [16, 64]}
remainder: pad
transform: plain:same
source:
  kind: jsonl
  paths: "*.jsonl"
  then:
    - split: {sizes: {train: 0.5, eval: 0.5}, by: id}
    - tokenize: {tokenizer: tokenizer.json, eos: 0}
    - select: {start: 1}
    - map: {function: "plain:same", version: 1}
loaders: {train: {}, eval: {}}
"""


def last_line_of(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()[-1]


def test_help_loads_only_the_standard_library():
    script = """
import contextlib, sys
before = set(sys.modules)
from hostglobal.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert last_line_of(script) == "{'hostglobal'}"


def test_neither_prepare_nor_its_workers_load_jax(tmp_path):
    for file in range(2):
        records = [{"id": f"{file}-{i}", "text": "the end " * (i % 5 + 1)} for i in range(40)]
        write_jsonl(tmp_path / f"{file}.jsonl", records)
    write_tokenizer(tmp_path)
    (tmp_path / "plain.py").write_text("def same(example, rng=None): return example")
    # Workers get their parent's path, so one that imported JAX would die of this.
    (tmp_path / "jax.py").write_text("import os; os._exit(1)")
    (tmp_path / "run.yaml").write_text(RUN)
    script = """
import sys
from hostglobal.cli import filling, main
filling._GROUP_BYTES = 1
sys.path.insert(0, sys.argv[1])
assert main(["prepare", f"{sys.argv[1]}/run.yaml", "--workers", "2"]) == 0
print("jax" in sys.modules)
"""
    assert last_line_of(script, tmp_path) == "False"
