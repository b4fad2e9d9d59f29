"""Functions that a YAML file names, in modules beside it."""

import importlib
import sys

import pytest

import hostglobal as hg
from hostglobal.config import functions
from hostglobal.config.config import section_of
from tests.helpers import logged, make_mesh

# In each, NUMBER stands for what its folder's transform is to give.
MODULE = {"transforms.py": "def f(x, rng): return NUMBER"}
SIBLING = {"numbers_here.py": "N = NUMBER"}
EVERYTHING = SIBLING | {
    "transforms.py": """
import numbers_here, steps.inner.last
from spaced.deep import N

def make():
    def f(x, rng):
        from later import N as late
        return [numbers_here.N, steps.inner.last.N, steps.N, steps.same.N, N, late]
    return f

f = make()
""",
    "later.py": "N = NUMBER",
    "spaced/deep.py": "from numbers_here import N",
    "steps/__init__.py": "from .inner.last import N\nfrom steps.inner import last as same",
    "steps/inner/__init__.py": "",
    "steps/inner/last.py": "from numbers_here import N",
}


@pytest.fixture(autouse=True)
def fresh_imports(tmp_path, monkeypatch):
    for name in ("path", "meta_path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setattr(functions, "_folders", [])
    before = set(sys.modules)
    yield
    new = {name: sys.modules[name] for name in sys.modules.keys() - before}
    places = {name: f"{x} {getattr(x, '__path__', '')}" for name, x in new.items()}
    for name, place in places.items():
        if str(tmp_path) in place:
            del sys.modules[name]


@pytest.fixture
def project(tmp_path):
    def write(number, files, transform="transforms:f"):
        folder = tmp_path / str(number)
        for name, text in (files | {"run.yaml": f"transform: {transform}"}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text.replace("NUMBER", str(number)))
        return folder / "run.yaml"

    return write


def numbers(path, **options):
    options |= {"source": range(2), "batch_size": 2, "mesh": make_mesh(data=1)}
    with hg.load_config(path).loader(**options) as loader:
        return set(next(loader).ravel().tolist())


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (MODULE, "transforms:f"),
        (EVERYTHING, "transforms:f"),
        ({"steps/__init__.py": "", "steps/one.py": MODULE["transforms.py"]}, "steps.one:f"),
        ({"steps/one.py": MODULE["transforms.py"]}, "steps.one:f"),
    ],
)
def test_each_file_gets_the_modules_beside_it_every_time(project, files, name):
    paths = [project(number, files, name) for number in (1, 2, 3)]
    assert [numbers(path) for path in paths * 2] == [{1}, {2}, {3}] * 2


def test_workers_import_the_same_modules_as_their_host(project):
    uses = "import numbers_here\nclass F:\n  def __call__(s, x, rng): return numbers_here.N * s.by"
    paths = [project(number, EVERYTHING) for number in (1, 2)]
    paths.append(project(3, SIBLING | {"third.py": f"{uses}\nf = F()"}, "third:f"))
    for path in paths:
        section_of(hg.load_config(path)).open_transform()
    sys.modules["third"].f.by = 10  # workers get a copy of an object, as it is on the host
    assert [numbers(path, workers=1) for path in paths] == [{1}, {2}, {30}]


def test_a_module_runs_once_and_keeps_its_name_unless_another_folder_has_it(project, capsys):
    files = {"numbers_here.py": "print('ran NUMBER')\nN = NUMBER"}
    text = "import numbers_here\nBY = 1\ndef f(x, rng): return numbers_here.N * BY"
    paths = [project(n, files | {f"mine{n}.py": text}, f"mine{n}:f") for n in (1, 2)]
    assert [numbers(path) for path in paths] == [{1}, {2}]
    for name in ("mine1", "mine2"):
        module = importlib.import_module(name)
        assert module.f.__module__ == name
        module.BY = 10
    assert [numbers(path) for path in paths] == [{10}, {20}]
    assert capsys.readouterr().out == "ran 1\nran 2\n"


def test_a_sibling_that_is_imported_late_is_not_taken_from_a_later_folder(project):
    text = "def f(x, rng):\n  import numbers_here\n  return numbers_here.N"
    paths = [project(1, MODULE), project(2, SIBLING | {"transforms.py": text})]
    paths.append(project(3, SIBLING | {"third.py": text}, "third:f"))
    found = [section_of(hg.load_config(path)).open_transform() for path in paths]
    assert [function(0, None) for function in reversed(found)] == [3, 2, 1]


def test_a_module_that_pythons_path_has_too_is_refused_unless_it_is_a_copy(project):
    sys.path.insert(0, str(project(1, MODULE).parent))
    path = project(2, MODULE)
    with pytest.raises(hg.ConfigError, match="/2, and on Python's path, in .*/1, .* Rename"):
        numbers(path)
    assert numbers(project(3, {"renamed.py": MODULE["transforms.py"]}, "renamed:f")) == {3}

    path.with_name("transforms.py").write_text(MODULE["transforms.py"].replace("NUMBER", "1"))
    with logged() as lines:
        assert numbers(path) == {1}
    assert not lines


def test_a_folder_on_pythons_path_does_not_lend_its_files_modules(project):
    text = "import json\ndef f(x, rng): return json.loads('NUMBER')"
    files = {"transforms.py": text, "json/notes.txt": ""}
    sys.path.insert(0, str(project(1, files).parent))  # as the script's own folder is
    with logged() as lines:
        assert [numbers(project(number, files)) for number in (1, 2)] == [{1}, {2}]
    assert not lines


def test_a_function_that_its_own_module_lacks_is_not_taken_from_another(project):
    assert numbers(project(1, MODULE)) == {1}
    with pytest.raises(hg.ConfigError, match="transform: transforms:f cannot be imported"):
        numbers(project(2, {"transforms.py": ""}))
    with pytest.raises(hg.ConfigError, match="two arguments"):
        numbers(project(3, {"transforms.py": "def f(x): pass"}))
