"""Follows "Adding a format" in CONTRIBUTING.md on a copy of the package, and uses the result."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np

from tests.helpers import ROOT

# One process uses the format in every way, since starting it is most of the test's time.
PROGRAM = """
import contextlib, io, json

import hostglobal as hg
from hostglobal.cli import main


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(line.split()) == 0
    return printed.getvalue()


results = {
    "one share": command("prepare vectors.yaml --share 0/2 --workers 1"),
    "the rest": command("prepare vectors.yaml"),
    "schema": json.loads(command("schema")),
    "explain": command("explain vectors.yaml --hosts 2"),
    "python": hg.sources.fvecs("vectors")[3:].read_batch([0, 4])["vector"].tolist(),
}
with hg.load_config("vectors.yaml").loader() as loader:
    results["yaml"] = next(loader)["vector"].tolist()
print(json.dumps(results))
"""


def follow_the_recipe(folder):
    """Copies the package into a folder, and saves each block of the recipe where it says."""
    shutil.copytree(ROOT / "hostglobal", folder / "hostglobal")
    page = (ROOT / "CONTRIBUTING.md").read_text()
    recipe = page.split("\n## Adding a format\n")[1].split("\n## ")[0]
    blocks = dict(re.findall(r"^```\w+\n# (\S+)\n(.*?)^```", recipe, re.MULTILINE | re.DOTALL))

    public_names = folder / "hostglobal/sources.py"
    added_lines = blocks.pop("hostglobal/sources.py")
    public_names.write_text(public_names.read_text().replace("__all__", added_lines + "__all__", 1))
    for name, text in blocks.items():
        assert not (folder / name).exists()  # no other file of the package is edited
        (folder / name).write_text(text)


def write_fvecs(path, vectors):
    length = np.array(vectors.shape[1], "<i4").tobytes()
    path.write_bytes(b"".join(length + vector.tobytes() for vector in vectors))


def test_a_format_that_follows_the_recipe_works_everywhere(tmp_path):
    follow_the_recipe(tmp_path)
    vectors = np.arange(24, dtype="<f4").reshape(8, 3)
    (tmp_path / "vectors").mkdir()
    write_fvecs(tmp_path / "vectors/a.fvecs", vectors[:5])
    write_fvecs(tmp_path / "vectors/b.fvecs", vectors[5:])

    environment = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_NUM_CPU_DEVICES": "2"}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, timeout=120
    )
    results = json.loads(printed)

    assert results["python"] == [[9, 10, 11], [21, 22, 23]]
    assert results["yaml"] == vectors[:4].tolist()
    assert "float32[4, 3]" in results["explain"]
    assert "indexed 1 file" in results["one share"]
    assert "indexed 1 file" in results["the rest"]
    keys = results["schema"]["$defs"]["FvecsSource"]["properties"]
    assert keys["dimensions"]["description"] == "The length that every vector must have."
