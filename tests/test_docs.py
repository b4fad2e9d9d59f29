"""Runs the manual's examples, and holds its API page against the code.

On a page, a block that starts with `# NAME` is saved as that file. The other Python blocks run as
one program on real hosts. Then each command that is ours runs. It must print the lines of the text
block that directly follows it, if there is one, and succeed unless its comment says that it fails.
"""

import importlib.util
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys

import jax
import pytest

import hostglobal as hg
from hostglobal.cli import main
from hostglobal.config.schema import TRAIN_EVAL_OVERLAP
from tests.data.text import corpus
from tests.helpers import ROOT, make_mesh, warnings_of_subprocesses
from tools import api_page

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
OPTIONAL = {"with_tf_data.py": "tensorflow", "with_torch.py": "torch", "with_flax.py": "flax"}
ENTRIES = [each for names in api_page.SECTIONS.values() for each in api_page.entries(names)]
# Those that take arguments, and have no error of their own.
NEVER_RAISE = r"hg\.(BatchAxes|OnHost|checkpoint\.\w+|\w+\.save|\w+\.load)"


def examples(page):
    """A page's named files, its program, and its commands, each with the output that it shows."""
    text = page.read_text()
    files = {}
    program = ""
    for language, body in re.findall(r"^```(python|yaml|text)\n(.*?)^```", text, re.M | re.S):
        named = re.match(r"# (\S+\.\w+)\n", body)
        if named:
            files[named[1]] = body[named.end() :]
        elif language != "text":
            assert language == "python", "name the file of a YAML block"
            program += body
    commands = []
    for body, output in re.findall(r"```sh\n([^`]*)```(?:\n\n```text\n([^`]*)```)?", text):
        for line in body.splitlines():
            if line.startswith(("hostglobal", "pytest", "python ")):
                commands.append((line, output))
    return files, program, commands


def cases():
    for page in PAGES:
        files, program, commands = examples(page)
        other_commands = []
        for line, output in commands:
            # A script for another library may have to be skipped, so it is a case of its own.
            script = line.split()[-1]
            if script.startswith("with_"):
                yield pytest.param(page, files, "", [(line, output)], id=f"{page.stem}-{script}")
            else:
                other_commands.append((line, output))
        if other_commands or program:
            yield pytest.param(page, files, program, other_commands, id=page.stem)


@pytest.fixture(scope="module")
def sample_data(tmp_path_factory):
    files, _, _ = examples(ROOT / "docs/how-to/sample-data.md")
    (script,) = files.values()
    folder = tmp_path_factory.mktemp("a")
    subprocess.run([sys.executable, "-c", script], cwd=folder)
    return folder / "data"


def run(words, capsys):
    """The exit code, and what was printed. Only what needs a new process gets one."""
    if words[0] == "hostglobal" and words[1] != "launch":
        return main(words[1:]), "".join(capsys.readouterr())
    command = [sys.executable, *(words[1:] if words[0] == "python" else ["-m", *words])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(("page", "files", "program", "commands"), list(cases()))
def test_the_examples_run(
    request, run_hosts, tmp_path, cache_folder, monkeypatch, capsys, page, files, program, commands
):
    def host():
        os.chdir(tmp_path)
        no_mesh = jax.set_mesh(make_mesh())
        with no_mesh:
            pass  # leaving it again undoes whatever the examples set
        exec(compile(program, "the page's examples", "exec"), {"__name__": "examples"})
        no_mesh.__exit__(None, None, None)

    monkeypatch.chdir(tmp_path)
    has_data = page.parent.name in ("how-to", "reference") and page.stem != "sample-data"
    if has_data and "data/" in "".join([program, *files.values()]):
        shutil.copytree(request.getfixturevalue("sample_data"), tmp_path / "data")
    for cache in (cache_folder, tmp_path / "cache"):
        corpus.stand_in_for_the_hub(cache)
    for name, body in files.items():
        (tmp_path / name).write_text(body)
    warnings = warnings_of_subprocesses(tmp_path, monkeypatch)
    if program:
        run_hosts(host, hosts=2, devices=2)
    for line, output in commands:
        words = shlex.split(line, comments=True)
        if words[-1] in OPTIONAL and not importlib.util.find_spec(OPTIONAL[words[-1]]):
            pytest.skip(f"{OPTIONAL[words[-1]]} is not installed")
        code, printed = run(words, capsys)
        assert bool(code) == line.endswith("# this fails"), printed
        assert [x for x in output.splitlines() if x != "..." and x not in printed] == [], printed
    if page.name == "README.md":
        assert warnings.read_text() == ""


def test_the_api_page_is_up_to_date_and_has_every_public_name():
    assert api_page.PAGE.read_text() == api_page.page(), "run `make generated`"
    listed = [thing for _, thing in ENTRIES]
    for module in (hg, hg.sources, hg.images, hg.video, hg.testing, hg.checkpoint):
        things = {name: getattr(module, name) for name in module.__all__}
        assert not [
            name for name, x in things.items() if x not in listed and not inspect.ismodule(x)
        ]


@pytest.mark.parametrize(("title", "thing"), ENTRIES, ids=[title for title, _ in ENTRIES])
def test_a_docstring_has_a_summary_each_argument_and_what_it_raises(title, thing):
    sections = api_page.sections_of(thing)
    assert sections[0].kind.value == "text" and sections[0].value.split("\n\n")[0].endswith(".")
    found = {each.kind.value: each.value for each in sections}
    described = [each.name.lstrip("*") for each in found.get("parameters", ())]
    signature = api_page.signature_of(thing)
    assert described == list(signature.parameters if signature else ())
    assert "raises" in found or not described or re.fullmatch(NEVER_RAISE, title)
    known = {*hg.__all__, *hg.testing.__all__, "IndexError"}
    assert {str(each.annotation) for each in found.get("raises", ())} <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
    for path in re.findall(r"`((?:pipelines|configs|tests|tools)/[\w/.]+)`", text):
        assert (ROOT / path).exists()


def test_every_page_is_in_the_sites_menu_and_on_its_first_page():
    menu, first = ((ROOT / name).read_text() for name in ("mkdocs.yml", "docs/index.md"))
    for page in (str(x.relative_to(ROOT / "docs")) for x in (ROOT / "docs").glob("*/*.md")):
        assert page in menu and page in first


def test_the_page_of_refusals_has_every_name_for_allow():
    arguments = re.findall(r"^\| `allow` \|(.*)", api_page.PAGE.read_text(), re.M)
    name = r"[a-z]+(?:-[a-z]+)+"
    taken = set(re.findall(rf'"({name})(?::DIGEST)?"', " ".join(arguments))) | {TRAIN_EVAL_OVERLAP}

    page = (ROOT / "docs/reference/refusals.md").read_text()
    table = page.partition("## Names for `allow`")[2].partition("\n## ")[0]
    assert set(re.findall(rf"`({name})(?::DIGEST)?`", table)) == taken
