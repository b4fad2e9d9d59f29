"""Runs the manual's examples.

On a page, a block that starts with `# NAME` is saved as that file. The other Python blocks run as
one program on real hosts. Then each command that is ours runs, and must print the text block
that directly follows it, if there is one.
"""

import importlib.util
import inspect
import os
import re
import shlex
import subprocess
import sys

import jax
import pytest

import hostglobal as hg
from tests.helpers import ROOT, make_mesh
from tests.text import corpus

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = {"with_tf_data.py": "tensorflow", "with_torch.py": "torch", "with_flax.py": "flax"}


def examples(page):
    text, files, program = page.read_text(), {}, ""
    for language, body in re.findall(r"^```(python|yaml)\n(.*?)^```", text, re.M | re.S):
        if named := re.match(r"# (\S+\.\w+)\n", body):
            files[named[1]] = body
        else:
            assert language == "python", "name the file of a YAML block"
            program += body
    commands = [
        (line, output)
        for body, output in re.findall(r"```sh\n([^`]*)```(?:\n\n```text\n([^`]*)```)?", text)
        for line in body.splitlines()
        if line.startswith(("hostglobal", "pytest"))
    ]
    return files, program, commands


def cases():
    for page in PAGES:
        files, program, commands = examples(page)
        # A script that the page saves and launches needs nothing that its program leaves behind.
        alone = [each for each in commands if each[0].endswith(".py")]
        for command in alone:
            yield pytest.param(files, "", [command], id=f"{page.stem}-{command[0].split()[-1]}")
        if (rest := [each for each in commands if each not in alone]) or program:
            yield pytest.param(files, program, rest, id=page.stem)


@pytest.mark.parametrize(("files", "program", "commands"), list(cases()))
def test_the_examples_run(run_hosts, tmp_path, cache_folder, files, program, commands):
    def host():
        os.chdir(tmp_path)
        os.environ["HOSTGLOBAL_CACHE"] = str(cache_folder)
        with (no_mesh := jax.set_mesh(make_mesh())):
            pass  # leaving it again undoes whatever the examples set
        exec(compile(program, "the page's examples", "exec"), {"__name__": "examples"})
        no_mesh.__exit__(None, None, None)

    if any(re.search("data/docs/|SmolLM2", body) for body in (program, *files.values())):
        corpus.write_texts(tmp_path / "data")
        corpus.stand_in_for_the_hub(cache_folder)
    for name, body in files.items():
        (tmp_path / name).write_text(body)
    if program:
        run_hosts(host, hosts=2, devices=2)
    for line, output in commands:
        words = shlex.split(line, comments=True)
        if words[-1] in OPTIONAL and not importlib.util.find_spec(OPTIONAL[words[-1]]):
            pytest.skip(f"{OPTIONAL[words[-1]]} is not installed")
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 240}
        done = subprocess.run([sys.executable, "-m", *words], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        assert output in done.stdout


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def test_the_api_page_has_every_public_name_with_its_real_signature():
    text = " ".join((ROOT / "docs/api.md").read_text().split())
    modules = {"hg": hg} | {f"hg.{n}": getattr(hg, n) for n in ("sources", "testing", "checkpoint")}
    for prefix, module in modules.items():
        for name in module.__all__:
            assert f"{prefix}.{name}" in text
            if f"{prefix}.{name}(" in text:
                assert f"{prefix}.{name}{signature(getattr(module, name))}" in text
    for name, method in inspect.getmembers(hg.sources.of([1]), inspect.ismethod):
        assert name.startswith("_") or f"{name}{signature(method)}" in text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
