"""Imports point only down the layers that docs/reference/architecture.md lists."""

import ast
import re

from tests.helpers import ROOT

PACKAGE = ROOT / "hostglobal"

# From the bottom up. A name is a folder or a module, and the longest name that fits a file counts.
LAYERS = [
    ["base"],
    ["io.storage"],
    ["io.cache"],
    ["io.storage.listing"],
    ["data.lazy"],
    ["data.examples", "data.media", "data.video"],
    ["data"],
    ["data.formats"],
    ["data.formats.records"],
    ["data.formats.arrow"],
    ["data.formats.fields", "data.formats.robots"],
    ["data.views"],
    ["data.text"],
    ["data.sources"],
    ["sources", "images", "video"],
    ["arrays.plan"],
    ["arrays"],
    ["arrays.placement"],
    ["stream.agreement"],
    ["stream"],
    ["loader.order"],
    ["loader"],
    ["loader.explaining", "loader.results"],
    ["config", "testing"],
    ["integrations"],
    ["cli", "checkpoint"],
    [""],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def layer_of(parts):
    while ".".join(parts) not in HEIGHTS:
        parts = parts[:-1]
    return ".".join(parts)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = layer_of(path.relative_to(PACKAGE).with_suffix("").parts)
        for name in imports(path):
            package, *parts = name.split(".")
            other = layer_of(parts)
            if package == "hostglobal" and other != own and HEIGHTS[other] >= HEIGHTS[own]:
                upward.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert not upward, "\n".join(upward)


def test_private_jax_has_one_home():
    users = [path.name for path in PACKAGE.rglob("*.py") if "jax._src" in path.read_text()]
    assert users == ["_jax.py"]


def test_the_architecture_page_names_real_modules_and_what_is_in_them():
    page = (ROOT / "docs/reference/architecture.md").read_text()
    modules = [path.as_posix() for path in [*PACKAGE.rglob("*.py"), *ROOT.glob("tests/*.py")]]
    for name in re.findall(r"`([\w/]+\.py)`", page):
        assert any(module.endswith(f"/{name}") for module in modules), name

    definitions = re.findall(r"`(\w+)`, in `([\w/]+\.py)`", page)
    assert len(definitions) >= 10
    for name, module in definitions:
        assert re.search(rf"^(class|def) {name}\b", (PACKAGE / module).read_text(), re.M), name


def test_the_architecture_page_lists_every_folder_of_the_cache():
    page = (ROOT / "docs/reference/architecture.md").read_text()
    folders = set()
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text()
        folders.update(re.findall(r'\bKind\("([\w-]+)"', text))
        if "formats" in path.parts:
            folders.update(re.findall(r'^    name = "(\w+)"$', text, re.M))
    listed = re.findall(r"`([\w-]+)`", " ".join(re.findall(r"^\| (`.*?) \|", page, re.M)))
    assert len(folders) > 20 and folders <= set(listed)


def test_docstrings_and_comments_name_real_modules():
    modules = [path.as_posix() for path in [*PACKAGE.rglob("*.py"), *ROOT.glob("tests/**/*.py")]]
    missing = []
    for path in PACKAGE.rglob("*.py"):
        for name in re.findall(r"(?<![\w.-])[a-z_][\w/]*\.py\b", path.read_text()):
            if not any(module.endswith(f"/{name}") for module in modules):
                missing.append(f"{path.relative_to(PACKAGE)} names {name}")
    assert not missing
